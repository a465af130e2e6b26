//! What the probes of `explain` cost.

use shortwire_experiment::statistics::{median, range};
use shortwire_testbed::{Bed, Process, SERVER_IP};

use crate::contestant::SHORTWIRE;

fn row(name: &str, ratios: &[f64], matched: &[f64]) {
    let ([low, high], [least, _]) = range(ratios)
        .zip(range(matched))
        .expect("there was a round");
    let ratio = median(ratios).unwrap_or(f64::NAN);
    println!(
        "| {name} | {ratio:.2} | {low:.2}-{high:.2} | {:.2}% |",
        100.0 * least
    );
}

/// The rate of a server at full load while it is watched, over the mean of its rates just before
/// and after.
fn watched_rate(bed: &Bed) -> (f64, f64) {
    let rate = || {
        let line = format!(
            "{SHORTWIRE} load {SERVER_IP} --flows 256 --cpus 0 --duration 2s --json --quiet"
        );
        bed.client.spawn(&line).finish_undisturbed().json()["transactions_per_s"]
            .as_f64()
            .expect("a rate")
    };
    let before = rate();
    let mut explain = bed
        .server
        .spawn(&format!("{SHORTWIRE} explain --port 4321 --json"));
    explain.wait_for_output("watching");
    let (during, explained) = (rate(), explain.interrupt().json());
    (
        during / before.midpoint(rate()),
        explained["matched"].as_f64().expect("a share"),
    )
}

pub fn run(rounds: usize) {
    println!("| Probed, against unprobed | Ratio | Range | Least matched |\n|---|--:|--:|--:|");
    for flags in ["", "--tcp", "--detail", "--spin --server-args --spin"] {
        let round = |_| {
            let line = format!("{SHORTWIRE} explain --lab --duration 2s --json --quiet {flags}");
            let explained = Process::spawn(&line)
                .finish_undisturbed()
                .expect_status(0)
                .json();
            let [overhead, matched] =
                ["overhead", "matched"].map(|name| explained[name].as_f64().expect(name));
            (1.0 + overhead, matched)
        };
        let (ratios, matched): (Vec<f64>, Vec<f64>) = (0..rounds).map(round).unzip();
        row(
            &format!(
                "p50 round trip, `{}`",
                format!("explain --lab {flags}").trim_end()
            ),
            &ratios,
            &matched,
        );
    }
    let bed = Bed::new().expect("the benchmark needs root");
    let mut server = bed.server.spawn(&format!("{SHORTWIRE} serve --cpus 1"));
    server.wait_for_output("listening on");
    let (ratios, matched): (Vec<f64>, Vec<f64>) = (0..rounds).map(|_| watched_rate(&bed)).unzip();
    row(
        "transactions/s at full load, `explain --port`",
        &ratios,
        &matched,
    );
}
