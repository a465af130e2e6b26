//! What the probes of `explain` cost.

use shortwire_testbed::{Bed, Process, SERVER_IP};

use crate::contestant::SHORTWIRE;
use crate::summary::Summary;

/// The result of one round.
struct Probed {
    /// The figure with probes over the figure without.
    ratio: f64,
    /// The share of the messages that `explain` followed.
    matched: f64,
}

fn print_row(name: &str, rounds: &[Probed]) {
    let summarize = |figure: fn(&Probed) -> f64| {
        let values: Vec<f64> = rounds.iter().map(figure).collect();
        Summary::of(&values).expect("there was a round")
    };
    let ratio = summarize(|round| round.ratio).ratio_cells();
    let least_matched = 100.0 * summarize(|round| round.matched).low;
    println!("| {name} | {ratio} | {least_matched:.2}% |");
}

fn probed_round_trip(flags: &str) -> Probed {
    let line = format!("{SHORTWIRE} explain --lab --duration 2s --json --quiet {flags}");
    let explained = Process::spawn(&line)
        .finish_undisturbed()
        .expect_status(0)
        .json();
    Probed {
        ratio: 1.0 + explained["overhead"].as_f64().expect("overhead"),
        matched: explained["matched"].as_f64().expect("matched"),
    }
}

fn rate_at_full_load(bed: &Bed) -> f64 {
    let line =
        format!("{SHORTWIRE} load {SERVER_IP} --flows 256 --cpus 0 --duration 2s --json --quiet");
    let run = bed.client.spawn(&line).finish_undisturbed().json();
    run["transactions_per_s"].as_f64().expect("a rate")
}

/// Compares a server's rate while it is watched with the mean of its rates just before and after.
fn probed_rate(bed: &Bed) -> Probed {
    let before = rate_at_full_load(bed);
    let mut explain = bed
        .server
        .spawn(&format!("{SHORTWIRE} explain --port 4321 --json"));
    explain.wait_for_output("watching");
    let during = rate_at_full_load(bed);
    let explained = explain.interrupt().json();
    let after = rate_at_full_load(bed);
    Probed {
        ratio: during / before.midpoint(after),
        matched: explained["matched"].as_f64().expect("a share"),
    }
}

pub fn run(rounds: usize) {
    println!("| Probed, against unprobed | Ratio | Range | Least matched |\n|---|--:|--:|--:|");
    for flags in ["", "--tcp", "--detail", "--spin --server-args --spin"] {
        let results: Vec<Probed> = (0..rounds).map(|_| probed_round_trip(flags)).collect();
        let command = format!("explain --lab {flags}");
        print_row(
            &format!("p50 round trip, `{}`", command.trim_end()),
            &results,
        );
    }
    let bed = Bed::new().expect("the benchmark needs root");
    let mut server = bed.server.spawn(&format!("{SHORTWIRE} serve --cpus 1"));
    server.wait_for_output("listening on");
    let results: Vec<Probed> = (0..rounds).map(|_| probed_rate(&bed)).collect();
    print_row("transactions/s at full load, `explain --port`", &results);
}
