//! The client's CPU time for each DNS query, against dnsperf's. It is the whole process's, start-up
//! included.

use shortwire_experiment::statistics::{median, range};
use shortwire_model::units::{show_duration, show_rate};
use shortwire_testbed::{Bed, Nsd, SERVER_IP};

use crate::contestant::{SHORTWIRE, number_after, thread_napi};

const NAMES: usize = 1000;
const QUERIES: usize = 300_000;

/// The CPU time for each query, and the queries a second.
fn cost(bed: &Bed, client: &str) -> [f64; 2] {
    let line = format!(
        "bash -c 'TIMEFORMAT=\"user %3U system %3S real %3R\"; time taskset -c 0 {client}'"
    );
    let finished = bed
        .client
        .spawn(&line)
        .finish_undisturbed()
        .expect_status(0);
    let answered = number_after(&finished.stdout, "Queries completed:")
        .or_else(|| number_after(&finished.stdout, "\"NOERROR\":"));
    assert_eq!(answered, Some(QUERIES as f64), "{}", finished.stdout);
    let [user, system, real] =
        ["user ", "system ", "real "].map(|name| number_after(&finished.stderr, name).expect(name));
    [
        1e9 * (user + system) / QUERIES as f64,
        QUERIES as f64 / real,
    ]
}

pub fn run(rounds: usize) {
    for (is_threaded, title) in [
        (
            false,
            "The server's kernel work on the client's CPU, as veth has it",
        ),
        (
            true,
            "The server's kernel work on its own CPU (threaded NAPI)",
        ),
    ] {
        println!("{title}:\n");
        table(rounds, is_threaded);
        println!();
    }
}

fn table(rounds: usize, is_threaded: bool) {
    let bed = Bed::new().expect("the benchmark needs root");
    bed.server.must("ethtool -K eth0 tx off");
    if is_threaded {
        bed.server.must("ethtool -K eth0 gro on");
        thread_napi(&bed);
    }
    let nsd = Nsd::start_on(
        &bed.server,
        "taskset -c 1",
        53,
        &(0..NAMES)
            .map(|name| format!("host{name} A 192.0.2.1\n"))
            .collect::<String>(),
    );
    // Names of mixed length, as real ones are, so that GSO finds few to join.
    let queries: String = (0..NAMES)
        .map(|line| {
            format!(
                "host{}.example.test A\n",
                line * 7 % [10, NAMES, 100][line % 3]
            )
        })
        .collect();
    let path = nsd.file("queries", &queries).display().to_string();
    let dnsperf = |window| {
        (
            format!("dnsperf `-q {window}`"),
            format!(
                "dnsperf -s {SERVER_IP} -d {path} -n {} -q {window}",
                QUERIES / NAMES
            ),
        )
    };
    let ours = |io| {
        let flags =
            format!("--protocol dns --queries {path} --count {QUERIES} --warmup 0 --json --quiet");
        (
            format!("shortwire, `{io}`"),
            format!("{SHORTWIRE} load {SERVER_IP} --io {io} {flags}"),
        )
    };
    let clients = [
        &[100, 200].map(dnsperf)[..],
        &["socket", "mmsg", "io-uring", "af-packet", "af-xdp"].map(ours),
    ]
    .concat();
    let costs: Vec<Vec<[f64; 2]>> = (0..rounds)
        .map(|_| clients.iter().map(|(_, line)| cost(&bed, line)).collect())
        .collect();
    let middle = |client: usize, column: usize| {
        median(
            &costs
                .iter()
                .map(|round| round[client][column])
                .collect::<Vec<_>>(),
        )
        .unwrap_or(f64::NAN)
    };
    let best = usize::from(middle(1, 0) < middle(0, 0));
    println!("| Client | Queries/s | CPU for each | Ratio | Range |\n|---|--:|--:|--:|--:|");
    for (client, (name, _)) in clients
        .iter()
        .enumerate()
        .filter(|(client, _)| *client != 1 - best)
    {
        let ratios: Vec<f64> = costs
            .iter()
            .map(|round| round[client][0] / round[best][0])
            .collect();
        let (ratio, [low, high]) = median(&ratios)
            .zip(range(&ratios))
            .expect("there was a round");
        let rate = show_rate((middle(client, 1) / 1e3).round() * 1e3);
        println!(
            "| {name} | {rate} | {} | {ratio:.2} | {low:.2}-{high:.2} |",
            show_duration(middle(client, 0))
        );
    }
}
