//! Servers and loads under faults for a number of minutes. It fails if memory or descriptors grow,
//! or counts don't balance.

use std::fs;
use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use shortwire_testbed::{Bed, Process, SERVER_IP, Signal};

const SHORTWIRE: &str = env!("CARGO_BIN_EXE_shortwire");
const MAX_CLIENT_KIB: u64 = 20_000_000 / 1024;
/// Longer than the timeout, so that requests are lost and come late.
const OUTAGE: Duration = Duration::from_millis(1500);
const CALM: Duration = Duration::from_secs(2);
const MEMORY_SLACK_KIB: u64 = 1024;
/// The connections that are open at one moment vary.
const DESCRIPTOR_SLACK: u64 = 8;

/// The flags of a server and of its load, and whether that server is restarted.
const PAIRS: [(&str, &str, bool); 6] = [
    ("", "--flows 16", false),
    ("", "--flows 16", true),
    ("--io io-uring", "--io io-uring --flows 4", false),
    (
        "--io af-packet --interface eth0",
        "--io af-xdp --flows 4",
        false,
    ),
    ("--tcp", "--tcp --flows 4", false),
    ("--tcp", "--tcp --connection-per-request", true),
];

/// A process, with its memory in KiB and its descriptors at each calm moment.
struct Watched(Process, Vec<[u64; 2]>);

impl Watched {
    fn look(&mut self) {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", self.0.pid())).map_or(0, Iterator::count);
        self.1.push([
            self.0.status_field("VmRSS").expect("it is still running"),
            descriptors as u64,
        ]);
    }

    /// The medians of the second and the last quarter, and whether they are flat.
    fn trend(&self) -> (String, bool) {
        let quarter = |which: usize, column: usize| {
            let mut values: Vec<u64> = self.1
                [which * self.1.len() / 4..(which + 1) * self.1.len() / 4]
                .iter()
                .map(|look| look[column])
                .collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        let [memory, descriptors] = [0, 1].map(|column| [quarter(1, column), quarter(3, column)]);
        let text = format!(
            "{:.1} to {:.1} MiB | {} to {}",
            memory[0] as f64 / 1024.0,
            memory[1] as f64 / 1024.0,
            descriptors[0],
            descriptors[1]
        );
        (
            text,
            memory[1] <= memory[0] + MEMORY_SLACK_KIB
                && descriptors[1] <= descriptors[0] + DESCRIPTOR_SLACK,
        )
    }
}

/// A connection costs each end about ten times what a datagram does.
fn rate(pair: usize) -> u64 {
    if PAIRS[pair].1.contains("--connection-per-request") {
        500
    } else {
        5000
    }
}

fn port(pair: usize) -> usize {
    5000 + pair
}

fn serve(bed: &Bed, pair: usize) -> Process {
    let mut server = bed.server.spawn(&format!(
        "{SHORTWIRE} serve --json --listen {SERVER_IP}:{} {}",
        port(pair),
        PAIRS[pair].0
    ));
    server.wait_for_output("listening on");
    server
}

fn send_garbage(bed: &Bed, rng: &mut fastrand::Rng) {
    bed.client.enter(|| {
        let socket = UdpSocket::bind("0.0.0.0:0").expect("a socket");
        for (pair, _) in (0..PAIRS.len()).cycle().zip(0..600) {
            let mut bytes: Vec<u8> = (0..rng.usize(..2000)).map(|_| rng.u8(..)).collect();
            bytes
                .iter_mut()
                .zip([0xf5, 0x57, 1])
                .take(rng.usize(..4))
                .for_each(|(byte, magic)| *byte = magic);
            let target = format!("{SERVER_IP}:{}", port(pair));
            // A server may well have hung up already.
            let _ = match PAIRS[pair].0 {
                "--tcp" => TcpStream::connect(target).and_then(|mut stream| stream.write(&bytes)),
                _ => socket.send_to(&bytes, target),
            };
        }
    });
}

fn balances(run: &Value, intervals: &[Value], replies: u64, requests: u64) -> bool {
    let count = |document: &Value, name: &str| document["counts"][name].as_u64().expect(name);
    let [sent, received, lost, late, unsent] =
        ["sent", "received", "lost", "late", "send_errors"].map(|name| count(run, name));
    let mut names = run["counts"].as_object().expect("counts").keys();
    names.all(|name| {
        intervals
            .iter()
            .map(|interval| count(interval, name))
            .sum::<u64>()
            == count(run, name)
    }) && sent == received + lost
        && (sent + unsent + run["generator"]["missed"].as_u64().expect("missed")).abs_diff(requests)
            <= 1
        && received + late <= replies
        && count(run, "duplicated") == 0
}

fn main() {
    let minutes: u64 = std::env::args()
        .skip(1)
        .find(|arg| arg != "--bench")
        .map_or(20, |text| text.parse().expect("a number of minutes"));
    let (bed, folder) = (
        Bed::new().expect("the soak needs root"),
        tempfile::tempdir().expect("a temporary folder"),
    );
    [&bed.client, &bed.server]
        .iter()
        .for_each(|host| _ = host.must("ethtool -K eth0 tx off"));
    let log = |pair: usize| folder.path().join(pair.to_string());
    let mut servers: Vec<Watched> = (0..PAIRS.len())
        .map(|pair| Watched(serve(&bed, pair), Vec::new()))
        .collect();
    let load = |pair: usize| {
        let flags = format!(
            "--rate {} --duration {minutes}m --cpus none --json --quiet --jsonl {} {}",
            rate(pair),
            log(pair).display(),
            PAIRS[pair].1
        );
        Watched(
            bed.client.spawn(&format!(
                "{SHORTWIRE} load {SERVER_IP}:{} {flags}",
                port(pair)
            )),
            Vec::new(),
        )
    };
    let mut clients: Vec<Watched> = (0..PAIRS.len()).map(load).collect();
    let (began, mut rng, mut replies, mut faults) = (
        Instant::now(),
        fastrand::Rng::with_seed(1),
        [0; PAIRS.len()],
        0,
    );
    let mut stop_server = |pair: usize, server: Process| {
        replies[pair] += server.interrupt().expect_status(0).json()["replies"]
            .as_u64()
            .expect("replies")
    };
    let pause = |all: &[Watched]| {
        all.iter()
            .for_each(|watched| watched.0.signal(Signal::STOP));
        sleep(OUTAGE);
        all.iter()
            .for_each(|watched| watched.0.signal(Signal::CONT));
    };
    while began.elapsed() + 5 * CALM < Duration::from_secs(60 * minutes) {
        sleep(CALM);
        servers
            .iter_mut()
            .chain(&mut clients)
            .for_each(Watched::look);
        match faults % 5 {
            0 => {
                let host = if rng.bool() { &bed.client } else { &bed.server };
                host.must("ip link set eth0 down");
                sleep(OUTAGE);
                host.must("ip link set eth0 up");
            }
            1 => {
                for pair in (0..PAIRS.len()).filter(|&pair| PAIRS[pair].2) {
                    let Watched(old, looks) = servers.remove(pair);
                    stop_server(pair, old);
                    servers.insert(pair, Watched(serve(&bed, pair), looks));
                }
            }
            2 => pause(&servers),
            3 => pause(&clients),
            _ => send_garbage(&bed, &mut rng),
        }
        faults += 1;
    }

    println!(
        "{minutes} minutes, {faults} faults.\n\n| Load | Requests due | Answered | Its memory | \
         Its descriptors | Server's memory | Server's descriptors |\n|---|--:|--:|---|---|---|---|"
    );
    let mut is_sound = true;
    for (pair, (client, server)) in clients.into_iter().zip(servers).enumerate() {
        let ((ours, is_client_flat), (theirs, is_server_flat)) = (client.trend(), server.trend());
        let is_small = client.1.iter().all(|[kib, _]| *kib <= MAX_CLIENT_KIB);
        let run = client.0.finish_undisturbed().expect_status(0).json();
        let last = server.0.interrupt().expect_status(0).json()["replies"]
            .as_u64()
            .expect("replies");
        let lines = fs::read_to_string(log(pair)).expect("its log");
        let intervals: Vec<Value> = lines
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["kind"] == "interval")
            .collect();
        let due = rate(pair) * 60 * minutes;
        let is_balanced = balances(&run, &intervals, replies[pair] + last, due);
        let restarted = if PAIRS[pair].2 {
            ", server restarted"
        } else {
            ""
        };
        let answered = 100.0 * run["counts"]["received"].as_f64().expect("received") / due as f64;
        println!(
            "| `{}`{restarted} | {due} | {answered:.1}% | {ours} | {theirs} |",
            PAIRS[pair].1
        );
        if !is_small {
            eprintln!("That client held more than 20 MB.");
        }
        if !is_balanced {
            eprintln!(
                "These don't balance: {} {}",
                run["counts"], run["generator"]
            );
        }
        is_sound &= is_client_flat && is_server_flat && is_balanced && is_small && answered > 50.0;
    }
    assert!(is_sound, "the soak failed");
}
