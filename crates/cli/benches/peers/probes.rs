//! What the probes of `explain` cost.

use shortwire_testbed::Process;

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
}
