//! The lines of `ping --sizes` and `load --find-max`.

use shortwire_model::latency::Latency;
use shortwire_model::names::Limiter;
use shortwire_model::run::Run;
use shortwire_model::search::{Search, Trial};
use shortwire_model::sweep::Sweep;
use shortwire_model::units::{show_count, show_rate, show_share};

use super::{bar, duration, fact, headings, table_with_remarks};

fn time(latency: &Option<Latency>, pick: fn(&Latency) -> u64) -> String {
    latency
        .as_ref()
        .map_or("-".into(), |latency| duration(pick(latency)))
}

fn share(share: Option<f64>) -> String {
    share.map_or("-".into(), show_share)
}

pub fn sweep_progress(run: &Run) -> String {
    format!(
        "{:>9} bytes: p50 {}",
        show_count(run.setup.size_bytes.unwrap_or(0) as u64),
        time(&run.figures.rtt_ns, |rtt| rtt.p50)
    )
}

pub fn sweep_facts(sweep: &Sweep) -> Vec<String> {
    let Some(mut first) = sweep.runs.first().cloned() else {
        return Vec::new();
    };
    first.setup.size_bytes = None;
    let mut lines = super::run::setup(&first);
    if let Some(remote) = &sweep.remote {
        lines.extend(super::run::far_host(remote));
    }
    lines
}

pub fn sweep(sweep: &Sweep) -> Vec<String> {
    let median = |run: &Run| {
        run.figures
            .rtt_ns
            .as_ref()
            .map_or(0.0, |rtt| rtt.p50 as f64)
    };
    let longest = sweep.runs.iter().map(median).fold(1.0, f64::max);
    let bytes = format!("{:>9}", "Bytes");
    let mut rows = vec![headings(&[
        &bytes, "Answered", "Failed", "min", "mean", "p50", "p99", "max",
    ])];
    let mut bars = vec!["p50".to_owned()];
    for run in &sweep.runs {
        let figures = &run.figures;
        let size = show_count(run.setup.size_bytes.unwrap_or(0) as u64);
        rows.push(vec![
            format!("{size:>9}"),
            show_count(figures.counts.received),
            share(figures.failure),
            time(&figures.rtt_ns, |rtt| rtt.min),
            time(&figures.rtt_ns, |rtt| rtt.mean),
            time(&figures.rtt_ns, |rtt| rtt.p50),
            time(&figures.rtt_ns, |rtt| rtt.p99),
            time(&figures.rtt_ns, |rtt| rtt.max),
        ]);
        bars.push(bar(median(run) / longest, 24));
    }
    let mut lines = sweep_facts(sweep);
    lines.push(String::new());
    lines.extend(table_with_remarks(&rows, &bars));
    lines.push("Full round trips (not halved) of the answered requests.".into());
    lines
}

pub fn trial_progress(trial: &Trial) -> String {
    let outcome = trial
        .fault
        .as_ref()
        .map_or("passed".into(), |fault| format!("failed: {fault}"));
    format!(
        "{:>11}/s: response p99 {:>8}, {outcome}",
        show_rate(trial.rate_per_s),
        time(&trial.response_ns, |response| response.p99)
    )
}

/// A trial that failed is worse than any that passed. After that, the higher p99 is worse.
fn badness(trial: &Trial) -> (bool, Option<u64>) {
    let p99 = trial.response_ns.as_ref().map(|response| response.p99);
    (trial.fault.is_some(), p99)
}

/// A row for each rate, from its worst trial.
fn trial_table(trials: &[Trial]) -> Vec<String> {
    let mut trials: Vec<&Trial> = trials.iter().collect();
    trials.sort_by(|a, b| a.rate_per_s.total_cmp(&b.rate_per_s));
    let rate = format!("{:>10}", "Rate/s");
    let mut rows = vec![headings(&[
        &rate,
        "Answered/s",
        "Failed",
        "p50",
        "p99",
        "Passed",
    ])];
    let mut faults = vec![""];
    for alike in trials.chunk_by(|a, b| a.rate_per_s == b.rate_per_s) {
        let worst = alike
            .iter()
            .rev()
            .max_by_key(|trial| badness(trial))
            .unwrap_or(&alike[0]);
        let passed = alike.iter().filter(|trial| trial.fault.is_none()).count();
        rows.push(vec![
            format!("{:>10}", show_rate(worst.rate_per_s)),
            worst.transactions_per_s.map_or("-".into(), show_rate),
            share(worst.failure),
            time(&worst.response_ns, |response| response.p50),
            time(&worst.response_ns, |response| response.p99),
            format!("{passed} of {}", alike.len()),
        ]);
        faults.push(worst.fault.as_deref().unwrap_or_default());
    }
    table_with_remarks(&rows, &faults)
}

pub fn search(run: &Run, search: &Search) -> Vec<String> {
    let mut lines = super::run::setup(run);
    lines.retain(|line| !line.starts_with("Traffic"));
    if let Some(remote) = &run.remote {
        lines.extend(super::run::far_host(remote));
    }
    lines.push(fact("Objectives", search.slo.join(", ")));
    if !search.trials.is_empty() {
        lines.push(String::new());
        lines.extend(trial_table(&search.trials));
        lines.push(
            "Response times, from when a request was due, of the worst trial at each rate.".into(),
        );
    }
    if let Some([low, high]) = search.range_per_s {
        let maximum = format!(
            "{} requests/s passed {} trials in a row, and a trial at {}/s did not",
            show_rate(low),
            search.confirmations,
            show_rate(high)
        );
        let limiter = match run.limited_by {
            Some(Limiter::Generator) => {
                "the generator, so the server may do more. Add --workers or --generators, or use a \
                 faster --io."
            }
            _ => "the server, or the network on the way to it",
        };
        lines.push(String::new());
        lines.push(fact("Maximum", maximum));
        lines.push(fact("Limited by", limiter));
    }
    lines
}
