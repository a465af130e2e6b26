//! How often `compare` and `--find-max` are right on this machine. The number of repeats is fixed.

use std::collections::BTreeMap;

use serde_json::Value;
use shortwire_testbed::Process;

use crate::contestant::SHORTWIRE;
use crate::summary::Summary;

fn run(args: &str) -> Value {
    Process::spawn(&format!("{SHORTWIRE} {args} --lab --json --quiet"))
        .finish_undisturbed()
        .expect_status(0)
        .json()
}

pub fn compare(_rounds: usize) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let path = folder.path().join("experiment.toml");
    println!("| Variants | Rounds | Experiments | better | worse | same | unclear |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, [first, second], rounds, repeats) in [
        ("identical", ["0", "0"], 10, 40),
        ("identical", ["100us", "100us"], 100, 3),
        ("`--work 100us` and `110us`", ["100us", "110us"], 20, 10),
    ] {
        let variant = |name: &str, work: &str| {
            format!("[[variant]]\nname = '{name}'\nserver = '--work {work}'\n")
        };
        let text = format!(
            "rounds = {rounds}\nclient = 'ping --duration 50ms --warmup 10ms'\n{}{}",
            variant("a", first),
            variant("b", second)
        );
        std::fs::write(&path, text).expect("room for a small file");
        let mut counts = BTreeMap::<String, usize>::new();
        for _ in 0..repeats {
            let found = run(&format!("compare {}", path.display()));
            let verdict = found["variants"][1]["verdict"].as_str().expect("a verdict");
            *counts.entry(verdict.into()).or_default() += 1;
        }
        let cells = ["better", "worse", "same", "unclear"]
            .map(|verdict| counts.get(verdict).unwrap_or(&0).to_string());
        println!("| {name} | {rounds} | {repeats} | {} |", cells.join(" | "));
    }
}

pub fn find_max(rounds: usize) {
    let rate = |flags: &str, field: &str| {
        let load = format!("load --server-args '--work 100us' --duration 1s {flags}");
        run(&load)[field].as_f64().expect("a rate")
    };
    let mut ratios = Vec::new();
    for _ in 0..rounds {
        let found = rate("--find-max", "max_rate_per_s");
        let with_full_window = rate("", "transactions_per_s");
        ratios.push(found / with_full_window);
    }
    let Summary { median, low, high } = Summary::of(&ratios).expect("there was a round");
    println!(
        "With `--work 100us`, `--find-max` gives {median:.2} ({low:.2}-{high:.2}) of what a full \
         window gets."
    );
}
