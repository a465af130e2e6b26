//! The time and memory that a very large host's saved tree takes.

use std::time::Instant;

use shortwire_experiment::statistics::median;
use shortwire_testbed::{Process, write_large_host};

use crate::contestant::SHORTWIRE;

pub fn run(rounds: usize) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let [first, second] = [1, 2].map(|second| {
        let root = folder.path().join(second.to_string());
        write_large_host(&root, 1152, 4000, second);
        root.display().to_string()
    });
    println!("| 1,152 CPUs and 4,000 IRQs | Time | Peak memory |\n|---|--:|--:|");
    print_row(
        "snapshot --from DIR --json",
        &format!("snapshot --from {first}"),
        rounds,
    );
    print_row(
        "doctor --from DIR LATER",
        &format!("doctor --from {first} {second}"),
        rounds,
    );
}

fn print_row(name: &str, args: &str, rounds: usize) {
    let mut seconds = Vec::new();
    let mut megabytes = Vec::new();
    for _ in 0..rounds {
        let started = Instant::now();
        let process = Process::spawn(&format!("{SHORTWIRE} {args} --json"));
        let (finished, peak_kib) = process.finish_with_peak_memory();
        finished.expect_status(0);
        seconds.push(started.elapsed().as_secs_f64());
        megabytes.push(peak_kib as f64 * 1024.0 / 1e6);
    }
    let seconds = median(&seconds).unwrap_or(f64::NAN);
    let megabytes = median(&megabytes).unwrap_or(f64::NAN);
    println!("| `{name}` | {seconds:.2} s | {megabytes:.0} MB |");
}
