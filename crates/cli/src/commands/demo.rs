//! `shortwire demo`: two contests in the lab, run through the same command lines that it prints.

use shortwire_experiment::statistics::{median, range};
use shortwire_measure::{Family, Result};

use shortwire_model::{Contest, Contestant, DOCUMENT_VERSION, Demo, Document};
use shortwire_sys::{cpu, stop::Stop};

use crate::Status;
use crate::args::OutputArgs;
use crate::output::Output;
use crate::stage::Stage;

const ROUNDS: usize = 5;

struct Match {
    name: &'static str,
    metric: &'static str,
    /// The name and command line of the baseline and of the challenger.
    sides: [(&'static str, &'static str); 2],
}

const NAIVE: (&str, &str) = (
    "naive",
    "shortwire load --lab --size 100 --io socket --cpus none --server-args '--io socket --cpus none --ip-id-shortcut off'",
);
const THROUGHPUT: &str = "Transactions, 100 bytes over UDP (more is better)";

const MATCHES: &[Match] = &[
    Match {
        name: "Median round trip, 32 bytes over UDP (less is better)",
        metric: "rtt_ns.p50",
        sides: [
            ("blocking", "shortwire ping --lab"),
            ("spinning", "shortwire ping --lab --spin --server-args --spin"),
        ],
    },
    Match {
        name: THROUGHPUT,
        metric: "transactions_per_s",
        sides: [NAIVE, ("tuned", "shortwire load --lab --size 100 --spin --server-args --spin")],
    },
];

/// Two ends that spin on one CPU only wait for each other's time slices.
const MATCHES_ON_ONE_CPU: &[Match] = &[Match {
    name: THROUGHPUT,
    metric: "transactions_per_s",
    sides: [NAIVE, ("tuned", "shortwire load --lab --size 100")],
}];

fn play(lab: &mut Stage, game: &Match, stop: &Stop) -> Result<Contest> {
    let mut values = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        // Each side goes first in turn, so that a drift in the machine's speed favours neither.
        for side in [round % 2, 1 - round % 2] {
            values[side].push(super::trial::run(lab, game.sides[side].1, game.metric, stop)?);
        }
    }
    let ratios: Vec<f64> =
        values[1].iter().zip(&values[0]).map(|(challenger, baseline)| challenger / baseline).collect();
    let [baseline, challenger] = [0, 1].map(|side| Contestant {
        name: game.sides[side].0.into(),
        command: game.sides[side].1.into(),
        value: median(&values[side]).unwrap_or(f64::NAN),
    });
    Ok(Contest {
        name: game.name.into(),
        metric: game.metric.into(),
        baseline,
        challenger,
        ratio: median(&ratios).unwrap_or(f64::NAN),
        ratio_range: range(&ratios).unwrap_or([f64::NAN; 2]),
    })
}

pub fn run(args: &OutputArgs) -> Result<Status> {
    let output = Output::prepare(args)?;
    let mut lab = Stage::lab(Family::Any)?;
    let stop = super::stop_on_signals()?;
    let mut notes: Vec<String> = lab.fallback_note().into_iter().collect();
    let has_one_cpu = cpu::allowed().is_ok_and(|cpus| cpus.len() == 1);
    if has_one_cpu {
        notes.push(
            "Spinning was left out: it needs a CPU for each end, and this process may use only one.".into(),
        );
    }
    let mut contests = Vec::new();
    for game in if has_one_cpu { MATCHES_ON_ONE_CPU } else { MATCHES } {
        output.progress(&format!("measuring {} against {} ...", game.sides[1].0, game.sides[0].0));
        contests.push(play(&mut lab, game, &stop)?);
    }
    let demo = Demo {
        version: DOCUMENT_VERSION,
        lab: Default::default(),
        rounds: ROUNDS,
        contests,
        notes: notes.clone(),
    };
    output.deliver(&Document::Demo(demo), &notes)?;
    Ok(Status::Done)
}
