//! Servers and loads under faults for a number of minutes. It fails if memory or descriptors grow,
//! or counts don't balance.

use std::fs;
use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use shortwire_testbed::{Bed, CLIENT_IP, Certificates, Process, Redis, SERVER_IP, Signal, Unbound};

use Server::{Accelerated, Foreign, Ours, Restarted};

const SHORTWIRE: &str = env!("CARGO_BIN_EXE_shortwire");
const MAX_CLIENT_KIB: u64 = 20_000_000 / 1024;
/// A worker has its own frames, ledger and histograms.
const SECOND_WORKER_KIB: u64 = 5_000_000 / 1024;
/// Longer than the timeout, so that requests are lost and come late.
const OUTAGE: Duration = Duration::from_millis(1500);
const CALM: Duration = Duration::from_secs(2);
const MEMORY_SLACK_KIB: u64 = 1024;
/// The connections that are open at one moment vary.
const DESCRIPTOR_SLACK: u64 = 8;

/// The start of a message of the native protocol.
const MAGIC: [u8; 3] = [0xf5, 0x57, 1];

/// What answers a load.
#[derive(Clone, Copy, PartialEq)]
enum Server {
    /// `serve`, with these flags.
    Ours(&'static str),
    /// The same, restarted now and then.
    Restarted(&'static str),
    Accelerated,
    /// Unbound or Redis, which only the faults of the link reach.
    Foreign,
}

/// A server and the load on it.
struct Scenario {
    port: u16,
    server: Server,
    load_flags: &'static str,
}

const fn scenario(port: u16, server: Server, load_flags: &'static str) -> Scenario {
    Scenario {
        port,
        server,
        load_flags,
    }
}

const SOURCES: &str = "198.19.0.0/16";
const SCENARIOS: [Scenario; 10] = [
    scenario(5000, Ours(""), "--flows 16"),
    scenario(5001, Restarted(""), "--source 198.19.0.0/16"),
    scenario(5002, Ours("--io io-uring"), "--io io-uring --flows 4"),
    scenario(
        5003,
        Ours("--io af-packet --interface eth0"),
        "--io af-xdp --flows 4 --workers 2",
    ),
    scenario(5004, Restarted("--tcp"), "--tcp --flows 4"),
    scenario(5005, Restarted("--tcp"), "--tcp --connection-per-request"),
    scenario(5006, Accelerated, "--flows 4"),
    scenario(
        853,
        Foreign,
        "--protocol dns --tls --requests-per-connection 100",
    ),
    scenario(443, Foreign, "--protocol dns --https"),
    scenario(Redis::TLS_PORT, Foreign, "--protocol redis --tls --flows 4"),
];

impl Scenario {
    /// A connection, or TLS, costs each end about ten times what a datagram does.
    fn rate(&self) -> u64 {
        if self.load_flags.contains("--connection-per-request") || self.server == Foreign {
            500
        } else {
            5000
        }
    }

    fn max_client_kib(&self) -> u64 {
        if self.load_flags.contains("--workers 2") {
            MAX_CLIENT_KIB + SECOND_WORKER_KIB
        } else {
            MAX_CLIENT_KIB
        }
    }

    fn address(&self) -> String {
        format!("{SERVER_IP}:{}", self.port)
    }

    fn log(&self, folder: &Path) -> PathBuf {
        folder.join(self.port.to_string())
    }

    fn serve(&self, bed: &Bed) -> Option<Process> {
        let (launcher, flags) = match self.server {
            Ours(flags) | Restarted(flags) => (String::new(), flags),
            Accelerated => (
                format!(
                    "{SHORTWIRE} accelerate --interface eth0 --port {} --",
                    self.port
                ),
                "--workers 1",
            ),
            Foreign => return None,
        };
        let mut server = bed.server.spawn(&format!(
            "{launcher} {SHORTWIRE} serve --json --listen {} {flags}",
            self.address()
        ));
        server.wait_for_output("listening on");
        Some(server)
    }

    fn load(&self, bed: &Bed, minutes: u64, folder: &Path) -> Process {
        let mut files = String::new();
        if self.server == Foreign {
            files += "--insecure";
        }
        if self.load_flags.contains("dns") {
            files += &format!(" --queries {}", folder.join("queries").display());
        }
        bed.client.spawn(&format!(
            "{SHORTWIRE} load {} {files} --rate {} --duration {minutes}m --cpus none --json \
             --quiet --jsonl {} {}",
            self.address(),
            self.rate(),
            self.log(folder).display(),
            self.load_flags
        ))
    }
}

/// A process, and what it held at each calm moment.
struct Watched {
    process: Process,
    memory_kib: Vec<u64>,
    descriptors: Vec<u64>,
}

impl Watched {
    fn new(process: Process) -> Self {
        Self {
            process,
            memory_kib: Vec::new(),
            descriptors: Vec::new(),
        }
    }

    fn sample(&mut self) {
        let folder = format!("/proc/{}/fd", self.process.pid());
        let descriptors = fs::read_dir(folder).map_or(0, Iterator::count);
        let memory = self.process.status_field("VmRSS");
        self.memory_kib.push(memory.expect("it is still running"));
        self.descriptors.push(descriptors as u64);
    }

    fn is_flat(&self) -> bool {
        Trend::of(&self.memory_kib).is_within(MEMORY_SLACK_KIB)
            && Trend::of(&self.descriptors).is_within(DESCRIPTOR_SLACK)
    }

    /// The table's cells for its memory and its descriptors.
    fn cells(&self) -> String {
        let memory = Trend::of(&self.memory_kib);
        let descriptors = Trend::of(&self.descriptors);
        format!(
            "{:.1} to {:.1} MiB | {} to {}",
            memory.early as f64 / 1024.0,
            memory.late as f64 / 1024.0,
            descriptors.early,
            descriptors.late
        )
    }
}

/// The medians of the second and the last quarter of some samples.
struct Trend {
    early: u64,
    late: u64,
}

impl Trend {
    fn of(samples: &[u64]) -> Self {
        let median_of_quarter = |quarter: usize| {
            let start = quarter * samples.len() / 4;
            let end = (quarter + 1) * samples.len() / 4;
            let mut values = samples[start..end].to_vec();
            values.sort_unstable();
            values[values.len() / 2]
        };
        Self {
            early: median_of_quarter(1),
            late: median_of_quarter(3),
        }
    }

    fn is_within(&self, slack: u64) -> bool {
        self.late <= self.early + slack
    }
}

/// A scenario that is running.
struct Pair {
    scenario: &'static Scenario,
    server: Option<Watched>,
    client: Watched,
    /// The replies of the servers that have been stopped.
    earlier_replies: u64,
}

/// Stops a server, and returns how many replies it sent.
fn stop_server(server: Process) -> u64 {
    let totals = server.interrupt().expect_status(0).json();
    totals["replies"].as_u64().expect("replies")
}

impl Pair {
    fn restart_server(mut self, bed: &Bed) -> Self {
        if let Some(mut server) = self.server.take() {
            self.earlier_replies += stop_server(server.process);
            server.process = self.scenario.serve(bed).expect("it is ours");
            self.server = Some(server);
        }
        self
    }

    /// Waits for the load to end, prints the table's row, and returns whether all is well.
    fn finish(self, minutes: u64, folder: &Path) -> bool {
        let Self {
            scenario,
            server,
            client,
            earlier_replies,
        } = self;
        let trends = format!(
            "{} | {}",
            client.cells(),
            server.as_ref().map_or(" | ".into(), Watched::cells)
        );
        let is_flat = client.is_flat() && server.as_ref().is_none_or(Watched::is_flat);
        let max_kib = scenario.max_client_kib();
        let is_small = client.memory_kib.iter().all(|&kib| kib <= max_kib);

        let run = client.process.finish_undisturbed().expect_status(0).json();
        let replies = server.map_or(u64::MAX, |server| {
            earlier_replies + stop_server(server.process)
        });
        let due = scenario.rate() * 60 * minutes;
        let is_balanced =
            intervals_add_up(&run, &scenario.log(folder)) && balances(&run, replies, due);
        let answered = 100.0 * count(&run, "received") as f64 / due as f64;

        let flags = scenario.load_flags;
        let remark = match scenario.server {
            Restarted(_) => ", server restarted",
            Accelerated => ", server accelerated",
            _ => "",
        };
        println!("| `{flags}`{remark} | {due} | {answered:.1}% | {trends} |");
        if !is_small {
            eprintln!("That client held more than {max_kib} KiB.");
        }
        if !is_balanced {
            eprintln!(
                "These don't balance: {} {}",
                run["counts"], run["generator"]
            );
        }
        is_flat && is_balanced && is_small && answered > 50.0
    }
}

fn count(document: &Value, name: &str) -> u64 {
    document["counts"][name].as_u64().expect(name)
}

/// Whether each count of the run is the sum of that count over the intervals in its log.
fn intervals_add_up(run: &Value, log: &Path) -> bool {
    let lines = fs::read_to_string(log).expect("its log");
    let intervals: Vec<Value> = lines
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|line| line["kind"] == "interval")
        .collect();
    let mut names = run["counts"].as_object().expect("counts").keys();
    names.all(|name| {
        let sum: u64 = intervals.iter().map(|interval| count(interval, name)).sum();
        sum == count(run, name)
    })
}

/// Whether the run accounts for every request that was due, and for no more than was replied.
fn balances(run: &Value, replies: u64, due: u64) -> bool {
    let sent = count(run, "sent");
    let received = count(run, "received");
    let missed = run["generator"]["missed"].as_u64().expect("missed");
    let accounted = sent + count(run, "send_errors") + missed;
    sent == received + count(run, "lost")
        && accounted.abs_diff(due) <= 1
        && received + count(run, "late") <= replies
        && count(run, "duplicated") == 0
}

/// A link that goes down loses its routes.
fn route_sources(bed: &Bed) {
    bed.server
        .must(&format!("ip route replace {SOURCES} via {CLIENT_IP}"));
}

fn take_link_down(bed: &Bed, rng: &mut fastrand::Rng) {
    let host = if rng.bool() { &bed.client } else { &bed.server };
    host.must("ip link set eth0 down");
    sleep(OUTAGE);
    host.must("ip link set eth0 up");
    route_sources(bed);
}

fn restart_servers(bed: &Bed, pairs: &mut Vec<Pair>) {
    for mut pair in std::mem::take(pairs) {
        if matches!(pair.scenario.server, Restarted(_)) {
            pair = pair.restart_server(bed);
        }
        pairs.push(pair);
    }
}

/// Stops one end of each pair for the length of an outage.
fn pause(pairs: &[Pair], end: fn(&Pair) -> Option<&Watched>) {
    for watched in pairs.iter().filter_map(end) {
        watched.process.signal(Signal::STOP);
    }
    sleep(OUTAGE);
    for watched in pairs.iter().filter_map(end) {
        watched.process.signal(Signal::CONT);
    }
}

/// Sends each server random bytes, which may begin as a real message does.
fn send_garbage(bed: &Bed, rng: &mut fastrand::Rng) {
    bed.client.enter(|| {
        let socket = UdpSocket::bind("0.0.0.0:0").expect("a socket");
        for scenario in SCENARIOS.iter().cycle().take(600) {
            let mut bytes: Vec<u8> = (0..rng.usize(..2000)).map(|_| rng.u8(..)).collect();
            let prefix = rng.usize(..4).min(bytes.len());
            bytes[..prefix].copy_from_slice(&MAGIC[..prefix]);
            let target = scenario.address();
            // A server may well have hung up already.
            let _ = match scenario.server {
                Foreign => continue,
                Restarted("--tcp") => {
                    TcpStream::connect(target).and_then(|mut stream| stream.write(&bytes))
                }
                _ => socket.send_to(&bytes, target),
            };
        }
    });
}

/// Causes each kind of fault in turn until shortly before the loads end, and returns how many.
fn inject_faults(bed: &Bed, pairs: &mut Vec<Pair>, watch: &mut Watched, minutes: u64) -> usize {
    let began = Instant::now();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut faults = 0;
    while began.elapsed() + 5 * CALM < Duration::from_secs(60 * minutes) {
        sleep(CALM);
        watch.sample();
        for pair in pairs.iter_mut() {
            pair.server.iter_mut().for_each(Watched::sample);
            pair.client.sample();
        }
        match faults % 5 {
            0 => take_link_down(bed, &mut rng),
            1 => restart_servers(bed, pairs),
            2 => pause(pairs, |pair| pair.server.as_ref()),
            3 => pause(pairs, |pair| Some(&pair.client)),
            _ => send_garbage(bed, &mut rng),
        }
        faults += 1;
    }
    faults
}

fn main() {
    let minutes: u64 = match std::env::args().skip(1).find(|arg| arg != "--bench") {
        Some(text) => text.parse().expect("a number of minutes"),
        None => 20,
    };
    let bed = Bed::with_queues(2).expect("the soak needs root");
    let folder = tempfile::tempdir().expect("a temporary folder");
    bed.client.must("ethtool -K eth0 tx off");
    bed.server.must("ethtool -K eth0 tx off");

    bed.client
        .must(&format!("ip route add local {SOURCES} dev lo"));
    route_sources(&bed);
    fs::write(
        folder.path().join("queries"),
        "www.example.test\nno.example.test\n",
    )
    .expect("room for a small file");
    let certificates = Certificates::make();
    let _unbound = Unbound::start_encrypted(
        &bed.server,
        "",
        &certificates,
        "server",
        "incoming-num-tcp: 200",
    );
    let _redis = Redis::start(
        &bed.server,
        "",
        &format!(
            "{} --tls-auth-clients no",
            Redis::tls_options(&certificates)
        ),
    );
    let store = folder.path().join("store");
    let mut watch = Watched::new(bed.server.spawn(&format!(
        "{SHORTWIRE} watch --port 5000,5001 --tcp-port 5004 --store {}",
        store.display()
    )));

    // The servers start first, so that the loads begin and end together.
    let servers = SCENARIOS.map(|scenario| scenario.serve(&bed));
    let mut pairs = Vec::new();
    for (scenario, server) in SCENARIOS.iter().zip(servers) {
        pairs.push(Pair {
            scenario,
            server: server.map(Watched::new),
            client: Watched::new(scenario.load(&bed, minutes, folder.path())),
            earlier_replies: 0,
        });
    }
    let faults = inject_faults(&bed, &mut pairs, &mut watch, minutes);

    println!("{minutes} minutes, {faults} faults.\n");
    println!(
        "| Load | Requests due | Answered | Its memory | Its descriptors | Server's memory | \
         Server's descriptors |"
    );
    println!("|---|--:|--:|---|---|---|---|");
    println!(
        "| `watch` of three of the servers | | | {} | | |",
        watch.cells()
    );
    let mut is_sound = watch.is_flat();
    for pair in pairs {
        is_sound &= pair.finish(minutes, folder.path());
    }
    assert!(is_sound, "the soak failed");
}
