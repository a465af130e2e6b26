//! What a transaction costs a client's worker, alone and beside a second one.
//!
//! The server is `xdp`, which on veth runs on the sender's CPU. So each worker has a CPU to itself.

use shortwire_model::units::show_duration;
use shortwire_testbed::{Bed, SERVER_IP};

use crate::contestant::SHORTWIRE;
use crate::summary::{Summary, show_rounded_rate};

const PAIRS_IN_A_ROUND: usize = 3;

/// The CPU time of a transaction, and the rate.
fn measure(bed: &Bed, io: &str, workers: usize) -> [f64; 2] {
    let (flows, last_cpu) = (128 * workers, workers - 1);
    let line = format!(
        "{SHORTWIRE} load {SERVER_IP} --io {io} --cpus 0-{last_cpu} --flows {flows} --size 100 \
         --spin --duration 300ms --json --quiet"
    );
    let run = bed
        .client
        .spawn(&line)
        .finish_undisturbed()
        .expect_status(0)
        .json();
    assert_eq!(
        [&run["counts"]["lost"], &run["generator"]["handed_over"]],
        [0, 0]
    );
    ["cpu_ns_per_transaction", "transactions_per_s"].map(|name| run[name].as_f64().expect(name))
}

pub fn run(rounds: usize) {
    let bed = Bed::with_queues(2).expect("the benchmark needs root");
    let mut server = bed
        .server
        .spawn(&format!("{SHORTWIRE} serve --listen {SERVER_IP} --io xdp"));
    server.wait_for_output("listening on");
    println!(
        "| Client | One worker | Two workers | CPU for each, one | CPU for each, two | Ratio | \
         Range |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for io in ["af-packet", "af-xdp"] {
        let pairs: Vec<_> = (0..rounds * PAIRS_IN_A_ROUND)
            .map(|_| [1, 2].map(|workers| measure(&bed, io, workers)))
            .collect();
        let summary = |figure: &dyn Fn(&[[f64; 2]; 2]) -> f64| {
            Summary::of(&pairs.iter().map(figure).collect::<Vec<_>>()).expect("there was a round")
        };
        let costs = [0, 1].map(|at| show_duration(summary(&|pair| pair[at][0]).median));
        let rates = [0, 1].map(|at| show_rounded_rate(summary(&|pair| pair[at][1]).median));
        let ratio = summary(&|[one, two]| two[0] / one[0]).ratio_cells();
        println!(
            "| `{io}` | {}/s | {} | {ratio} |",
            rates.join("/s | "),
            costs.join(" | ")
        );
    }
}
