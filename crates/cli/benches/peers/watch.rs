//! What `watch` costs a server and its host, and the size and the speed of its store.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use shortwire_model::history::{Incident, Service, Step};
use shortwire_model::moment::{Moment, SECOND_NS};
use shortwire_model::names::Transport;
use shortwire_model::tally::Tally;
use shortwire_model::units::{show_duration, show_share};
use shortwire_monitor::store::{self, Entry, Limits, Origin, Store};
use shortwire_sys::clock;
use shortwire_testbed::{Bed, DnsProgram, DnsServer, Process, SERVER_IP};

use crate::contestant::SHORTWIRE;
use crate::summary::Summary;

/// Probes are the whole host's, so watched and unwatched can't run side by side. They take short
/// turns instead, and a round is the median of this many.
const TURNS: usize = 5;
const ALONE: &str = "--duration 1s --warmup 100ms";
/// The warm-up outlasts what `watch` does only once, at its start.
const WATCHED: &str = "--duration 1s --warmup 2500ms";
/// One window, and the rest after it.
const EXPLAINED: &str = "--duration 3s --warmup 100ms";
const IDLE_TIME: Duration = Duration::from_secs(60);
const DAY_S: u64 = 86_400;
const DAYS: u64 = 14;

fn start(bed: &Bed, command: &str) -> Process {
    let mut process = bed.server.spawn(&format!("{SHORTWIRE} {command} --json"));
    process.wait_for_output("watching");
    process
}

/// On sockets the client would be the slower end, and would pass the probes too.
fn rate(bed: &Bed, nsd: &DnsServer, timing: &str) -> f64 {
    let line = format!(
        "{SHORTWIRE} load {SERVER_IP} --protocol dns --queries {} --io af-xdp --xdp-mode generic \
         --spin --flows 256 --cpus 0 {timing} --json --quiet",
        nsd.queries().display()
    );
    let run = bed.client.spawn(&line).finish_undisturbed().json();
    run["transactions_per_s"].as_f64().expect("a rate")
}

/// Each rate under `command`, over the mean of the rates just before and after.
fn print_throughput(
    name: &str,
    command: &str,
    timing: &str,
    bed: &Bed,
    nsd: &DnsServer,
    rounds: usize,
) {
    let mut before = rate(bed, nsd, ALONE);
    let mut turn = || {
        let probes = start(bed, command);
        let during = rate(bed, nsd, timing);
        probes.interrupt();
        let after = rate(bed, nsd, ALONE);
        during / std::mem::replace(&mut before, after).midpoint(after)
    };
    let mut round = || {
        Summary::of(&[(); TURNS].map(|()| turn()))
            .expect("a turn")
            .median
    };
    let ratios: Vec<f64> = (0..rounds).map(|_| round()).collect();
    let ratio = Summary::of(&ratios).expect("a round");
    println!(
        "| a saturated NSD's rate under `{name}`, to its rate alone | {:.2} ({:.2}-{:.2}) |",
        ratio.median, ratio.low, ratio.high
    );
}

/// With that of its threads that have ended, which /proc gives only in ticks of 10 ms.
fn cpu_time(process: &Process) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    let (_, after_name) = stat.rsplit_once(')').unwrap();
    let ticks = after_name.split_whitespace().skip(11).take(2);
    Duration::from_millis(
        10 * ticks
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum::<u64>(),
    )
}

fn print_cpu_and_memory(command: &str, bed: &Bed, nsd: &DnsServer) {
    let watch = start(bed, command);
    let megabytes = |field: &str| watch.status_field(field).unwrap() as f64 * 1024.0 / 1e6;
    sleep(Duration::from_secs(2));
    let before = cpu_time(&watch);
    sleep(IDLE_TIME);
    let share = (cpu_time(&watch) - before).div_duration_f64(IDLE_TIME);
    println!("| CPU of `watch` on an idle host | {} |", show_share(share));
    let sizes = [(); 3].map(|()| {
        rate(bed, nsd, "--duration 20s");
        format!("{:.1}", megabytes("VmRSS"))
    });
    println!(
        "| its memory after 20, 40 and 60 s of full load, and its peak | {} and {:.1} MB |",
        sizes.join(", "),
        megabytes("VmHWM")
    );
}

/// A busy port's second, with times from 2 µs to 30 ms.
fn busy_second(random: &mut fastrand::Rng) -> Tally {
    let mut tally = Tally {
        recorded_ns: SECOND_NS,
        probed_ns: SECOND_NS,
        requests: random.u64(90_000..110_000),
        replies: random.u64(90_000..110_000),
        ..Tally::default()
    };
    for _ in 0..1500 {
        let [wait_ns, reply_ns] =
            [(); 2].map(|()| (2e3 * 15e3f64.powf(random.f64().powi(4))) as u64);
        tally.wait.record(wait_ns, 64);
        tally.reply.record(reply_ns, 64);
        tally.time.record(wait_ns + reply_ns, 64);
    }
    tally
}

/// Every second of `DAYS` that end now, with an incident in each hour.
fn write_store(folder: &Path) {
    let services = [(53, Transport::Udp), (6379, Transport::Tcp)]
        .map(|(port, transport)| Service { port, transport });
    let limits = Limits {
        keep: Duration::from_secs(DAYS * DAY_S),
        max_size: u64::MAX,
    };
    let origin = Origin {
        services: services.into(),
        ..Origin::default()
    };
    let mut store = Store::open(folder, limits, origin).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let samples: Vec<Tally> = (0..200).map(|_| busy_second(&mut random)).collect();
    let mut second = |at_s: u64| Entry::Second {
        start_ns: at_s * SECOND_NS,
        end_ns: (at_s + 1) * SECOND_NS,
        tallies: services
            .map(|service| (service, random.choice(&samples).unwrap().clone()))
            .into(),
    };
    let now_s = clock::wall_ns() / SECOND_NS;
    for hour_s in (now_s - DAYS * DAY_S..now_s).step_by(3600) {
        let mut entries: Vec<Entry> = (hour_s..hour_s + 3600).map(&mut second).collect();
        let evidence = Step {
            histogram: Vec::new(),
            ..Step::new(hour_s * SECOND_NS, services[0], &samples[0])
        };
        let incident = Box::new(Incident {
            started_at: Moment::utc(hour_s * SECOND_NS),
            service: services[0],
            seconds: vec![evidence; 12],
            ..Incident::default()
        });
        entries.push(Entry::Incident {
            id: hour_s as i64,
            incident,
        });
        store.write(&entries).unwrap();
    }
    store.close().unwrap();
}

fn print_store(rounds: usize) {
    let folder = tempfile::tempdir().unwrap();
    write_store(folder.path());
    let [path, ..] = store::files(folder.path());
    let megabytes = path.metadata().unwrap().len() as f64 / 1e6;
    println!("| the store after {DAYS} days of two busy ports | {megabytes:.0} MB |");
    let line = format!(
        "{SHORTWIRE} history --since {DAYS}d --store {}",
        folder.path().display()
    );
    let time_ns = |_| {
        let began = Instant::now();
        Process::spawn(&line).finish().expect_status(0);
        began.elapsed().as_nanos() as f64
    };
    let times = Summary::of(&(0..rounds).map(time_ns).collect::<Vec<_>>()).expect("a round");
    println!(
        "| `history` over all of them | {} |",
        show_duration(times.median)
    );
}

pub fn run(rounds: usize) {
    println!("| | Median (range) |\n|---|--:|");
    let bed = Bed::new().expect("the benchmark needs root");
    let nsd = DnsServer::start(&bed.server, DnsProgram::Nsd, "taskset -c 1", 53);
    let folder = tempfile::tempdir().unwrap();
    let watch = format!(
        "watch --port 53 --tcp-port 6379 --store {}",
        folder.path().display()
    );
    print_throughput("watch", &watch, WATCHED, &bed, &nsd, rounds);
    print_throughput(
        "explain --port",
        "explain --port 53",
        EXPLAINED,
        &bed,
        &nsd,
        rounds,
    );
    print_cpu_and_memory(&watch, &bed, &nsd);
    print_store(rounds);
}
