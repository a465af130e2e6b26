//! What the tests share: running the command, scripted peers, and reading its documents.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;
use shortwire_testbed::{Finished, Host, Process};
pub use shortwire_testbed::{assert_timing, assert_timing_eq, despite_steal};

pub const SHORTWIRE: &str = env!("CARGO_BIN_EXE_shortwire");
/// What a limit of 20 MB leaves beside the code of a release build.
pub const MAX_DATA_KIB: u64 = 11_000;

pub fn spawn(args: &str) -> Process {
    Process::spawn(&format!("{SHORTWIRE} {args}"))
}

pub fn shortwire(args: &str) -> Finished {
    spawn(args).finish()
}

/// The document of a run that must succeed.
#[track_caller]
pub fn run(args: &str) -> Value {
    shortwire(&format!("{args} --json")).expect_status(0).json()
}

#[track_caller]
pub fn run_in(host: &Host, args: &str) -> Value {
    host.run(&format!("{SHORTWIRE} {args} --json"))
        .expect_status(0)
        .json()
}

/// Like [`run`], for a run that a delay of the whole machine could make fail.
#[track_caller]
pub fn run_timed(args: &str) -> Value {
    let finished = shortwire(&format!("{args} --json"));
    finished.expect_timing_status(0).json()
}

#[track_caller]
pub fn run_timed_in(host: &Host, args: &str) -> Value {
    let finished = host.run(&format!("{SHORTWIRE} {args} --json"));
    finished.expect_timing_status(0).json()
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is not a count"))
}

/// Checks the named counts, and that every other one is 0.
#[track_caller]
pub fn assert_counts(run: &Value, expected: &[(&str, u64)]) {
    for (name, count) in run["counts"].as_object().unwrap() {
        let wanted = expected
            .iter()
            .find(|(known, _)| known == name)
            .map_or(0, |(_, count)| *count);
        assert_eq!(number(count), wanted, "{name} in {}", run["counts"]);
    }
}

#[track_caller]
pub fn assert_all_answered(run: &Value, count: u64) {
    assert_counts(run, &[("sent", count), ("received", count)]);
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

/// Like [`assert_mentions`], for words that follow from a measured time.
#[track_caller]
pub fn assert_timing_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert_timing!(text.contains(part), "{part:?} is not in: {text}");
    }
}

pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
}

impl Server {
    /// On loopback, with one worker unless `args` say otherwise.
    pub fn start(args: &str) -> Self {
        Self::await_port(spawn(&format!(
            "serve --json --listen 127.0.0.1:0 --workers 1 {args}"
        )))
    }

    pub fn start_in(host: &Host, args: &str) -> Self {
        Self::await_port(host.spawn(&format!("{SHORTWIRE} serve --json {args}")))
    }

    pub fn await_port(mut process: Process) -> Self {
        let rest = process.wait_for_output("listening on ");
        let address = rest.split(' ').next().unwrap().parse().unwrap();
        Self { process, address }
    }

    pub fn stop(self) -> Value {
        self.process.interrupt().expect_status(0).json()
    }
}

/// A UDP peer on loopback that does what a test tells it to with each datagram.
pub struct Peer {
    pub address: SocketAddr,
    done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// One datagram that a [`Peer`] got, numbered from 0.
pub struct Arrival<'a> {
    pub number: usize,
    pub bytes: &'a [u8],
    pub from: SocketAddr,
    pub socket: &'a UdpSocket,
}

impl Arrival<'_> {
    pub fn reply(&self, bytes: &[u8]) {
        self.reply_to(self.from, bytes);
    }

    pub fn reply_to(&self, to: SocketAddr, bytes: &[u8]) {
        self.socket.send_to(bytes, to).unwrap();
    }
}

impl Peer {
    pub fn start(mut behave: impl FnMut(&Arrival<'_>) + Send + 'static) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(20)))
            .unwrap();
        let address = socket.local_addr().unwrap();
        let done = Arc::new(AtomicBool::new(false));
        let stop = Arc::clone(&done);
        let thread = thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            let mut number = 0;
            while !stop.load(Ordering::Relaxed) {
                if let Ok((len, from)) = socket.recv_from(&mut buffer) {
                    behave(&Arrival {
                        number,
                        bytes: &buffer[..len],
                        from,
                        socket: &socket,
                    });
                    number += 1;
                }
            }
        });
        Self {
            address,
            done,
            thread: Some(thread),
        }
    }

    /// An echo server that ignores the datagrams whose number `drops` picks.
    pub fn dropping(drops: impl Fn(usize) -> bool + Send + 'static) -> Self {
        Self::start(move |got| {
            if !drops(got.number) {
                got.reply(got.bytes);
            }
        })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.done.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

/// A socket that talks to `server`, and doesn't wait for ever.
pub fn udp_to(server: SocketAddr) -> UdpSocket {
    let any = if server.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    };
    let socket = UdpSocket::bind(any).unwrap();
    socket.connect(server).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(10)))
        .unwrap();
    socket
}

/// A request of the native protocol, built from docs/library.md rather than by our own code.
pub fn native_request(len: u32, reply_len: u32) -> Vec<u8> {
    let mut message = [
        &[0xf5, 0x57, 1, 0],
        &len.to_be_bytes(),
        &[0, 0, 0, 7],
        &reply_len.to_be_bytes(),
        &[0; 4],
        &[0, 0, 0, 9],
    ]
    .map(|part| *part)
    .concat();
    message.resize(len as usize, b'p');
    message
}

/// The user and system time that a process has used, in clock ticks.
pub fn cpu_ticks(process: &Process) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    // The name in brackets may have spaces. After it, utime and stime are the 12th and 13th fields.
    let (_, after_name) = stat.rsplit_once(')').unwrap();
    let times = after_name.split_whitespace().skip(11).take(2);
    times.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

/// The first two CPUs that we may use. With only one, the test is reported as skipped.
pub fn two_cpus() -> Option<[usize; 2]> {
    let cpus = shortwire_sys::cpu::allowed()
        .unwrap()
        .first_chunk()
        .copied();
    if cpus.is_none() {
        shortwire_testbed::skip("it needs two CPUs");
    }
    cpus
}

/// The stage of an `explain` document with this side and name.
#[track_caller]
pub fn stage<'a>(explained: &'a Value, side: &str, name: &str) -> &'a Value {
    let stages = explained["stages"].as_array().unwrap();
    let found = stages
        .iter()
        .find(|stage| stage["side"] == side && stage["name"] == name);
    found.unwrap_or_else(|| panic!("no {side} {name} in {}", stage_table(explained)))
}

pub fn stage_table(explained: &Value) -> String {
    let row = |stage: &Value| {
        format!(
            "{} {} {} {}\n",
            stage["side"], stage["name"], stage["typical_ns"], stage["tail_ns"]
        )
    };
    explained["stages"]
        .as_array()
        .unwrap()
        .iter()
        .map(row)
        .collect()
}

/// Runs `explain` under the steal guard, and returns its document. The stage at `place` (column,
/// side and name) must show the planted delay to within 15%, and no other stage may show it.
pub fn planted_in(
    place: (&str, &str, &str),
    planted_ns: u64,
    explain: impl Fn() -> Value,
) -> Value {
    despite_steal(|| {
        let explained = explain();
        assert_planted(&explained, place, planted_ns);
        explained
    })
}

fn assert_planted(explained: &Value, (column, side, name): (&str, &str, &str), planted_ns: u64) {
    let planted = stage(explained, side, name);
    let table = stage_table(explained);
    assert_timing!(
        number(&planted[column]).abs_diff(planted_ns) <= planted_ns * 15 / 100,
        "{side} {name}, {column}:\n{table}"
    );
    let stages = explained["stages"].as_array().unwrap();
    for other in stages.iter().filter(|other| *other != planted) {
        // A virtual CPU that the delay leaves idle is really slower to wake.
        let limit = if other["group"] == "wakeup" {
            planted_ns / 2
        } else {
            planted_ns * 15 / 100
        };
        assert_timing!(
            number(&other[column]) < limit,
            "{column} of {}:\n{table}",
            other["name"]
        );
    }
}

/// Checks that a document reports drops for this one reason, and returns their number.
#[track_caller]
pub fn only_drops(explained: &Value, reason: &str, place: &str) -> u64 {
    let [drop] = &explained["kernel_drops"].as_array().unwrap()[..] else {
        panic!("{}", explained["kernel_drops"])
    };
    assert!(
        drop["reason"] == reason && drop["place"].as_str().unwrap().contains(place),
        "{drop}"
    );
    number(&drop["count"])
}

/// The command that runs a Python program.
pub fn python(program: &str) -> String {
    format!("python3 -u -c {}", shlex::try_quote(program).unwrap())
}

/// The finding of a `doctor` document with this id.
#[track_caller]
pub fn finding<'a>(doctor: &'a Value, id: &str) -> &'a Value {
    let found = doctor["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|finding| finding["id"] == id);
    found.unwrap_or_else(|| {
        panic!(
            "no {id} in {:#}\n{}",
            doctor["findings"], doctor["checks_skipped"]
        )
    })
}

pub fn has_finding(doctor: &Value, id: &str) -> bool {
    doctor["findings"]
        .as_array()
        .unwrap()
        .iter()
        .any(|finding| finding["id"] == id)
}

/// A folder that shell commands run in, with `sw` for the program.
pub struct Folder(pub tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn line(&self, script: &str) -> String {
        let script = format!(
            "cd {}; sw() {{ {SHORTWIRE} \"$@\"; }}; {script}",
            self.0.path().display()
        );
        format!(
            "bash -e -o pipefail -c {}",
            shlex::try_quote(&script).unwrap()
        )
    }

    pub fn run(&self, script: &str) -> Finished {
        Process::spawn(&self.line(script)).finish()
    }

    #[track_caller]
    pub fn must(&self, script: &str) -> Finished {
        self.run(script).expect_status(0)
    }
}

pub fn free_port() -> u16 {
    UdpSocket::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

pub fn has_gro(host: &Host) -> bool {
    host.must("ethtool -k eth0")
        .contains("generic-receive-offload: on")
}
