//! The lines of `ping --sizes` and `load --find-max`.

use shortwire_model::latency::Latency;
use shortwire_model::names::Limiter;
use shortwire_model::run::Run;
use shortwire_model::search::Search;
use shortwire_model::search::Trial;
use shortwire_model::sweep::Sweep;
use shortwire_model::units::{show_count, show_rate, show_share};

use super::{bar, duration, fact, table};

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
    super::run::setup(&first)
        .into_iter()
        .chain(sweep.remote.iter().flat_map(super::run::far_host))
        .collect()
}

pub fn sweep(sweep: &Sweep) -> Vec<String> {
    let median = |run: &Run| {
        run.figures
            .rtt_ns
            .as_ref()
            .map_or(0.0, |rtt| rtt.p50 as f64)
    };
    let longest = sweep.runs.iter().map(median).fold(1.0, f64::max);
    let mut rows = vec![
        [
            "Bytes", "Answered", "Failed", "min", "mean", "p50", "p99", "max",
        ]
        .map(String::from)
        .to_vec(),
    ];
    for run in &sweep.runs {
        let figures = &run.figures;
        let picks: [fn(&Latency) -> u64; 5] = [
            |rtt| rtt.min,
            |rtt| rtt.mean,
            |rtt| rtt.p50,
            |rtt| rtt.p99,
            |rtt| rtt.max,
        ];
        let counts = [
            format!(
                "{:>9}",
                show_count(run.setup.size_bytes.unwrap_or(0) as u64)
            ),
            show_count(figures.counts.received),
            share(figures.failure),
        ];
        rows.push(
            counts
                .into_iter()
                .chain(picks.map(|pick| time(&figures.rtt_ns, pick)))
                .collect(),
        );
    }
    rows[0][0] = format!("{:>9}", rows[0][0]);
    let bars = std::iter::once("p50".into())
        .chain(sweep.runs.iter().map(|run| bar(median(run) / longest, 24)));
    let mut lines = sweep_facts(sweep);
    lines.push(String::new());
    lines.extend(
        table(&rows)
            .into_iter()
            .zip(bars)
            .map(|(row, bar)| format!("{row}  {bar}")),
    );
    lines.push("Full round trips (not halved) of the answered requests.".into());
    lines
}

pub fn trial_progress(trial: &Trial) -> String {
    let verdict = trial
        .fault
        .as_ref()
        .map_or("passed".into(), |fault| format!("failed: {fault}"));
    format!(
        "{:>11}/s: response p99 {:>8}, {verdict}",
        show_rate(trial.rate_per_s),
        time(&trial.response_ns, |response| response.p99)
    )
}

pub fn search(run: &Run, search: &Search) -> Vec<String> {
    let mut lines = super::run::setup(run);
    lines.retain(|line| !line.starts_with("Traffic"));
    lines.extend(run.remote.iter().flat_map(super::run::far_host));
    lines.push(fact("Objectives", search.slo.join(", ")));
    let mut trials: Vec<&Trial> = search.trials.iter().collect();
    trials.sort_by(|a, b| a.rate_per_s.total_cmp(&b.rate_per_s));
    let mut rows = vec![
        [
            &format!("{:>10}", "Rate/s"),
            "Answered/s",
            "Failed",
            "p50",
            "p99",
            "Passed",
        ]
        .map(String::from)
        .to_vec(),
    ];
    let mut faults = vec![""];
    for alike in trials.chunk_by(|a, b| a.rate_per_s == b.rate_per_s) {
        let shown = alike
            .iter()
            .rev()
            .max_by_key(|trial| {
                (
                    trial.fault.is_some(),
                    trial.response_ns.as_ref().map(|response| response.p99),
                )
            })
            .unwrap_or(&alike[0]);
        rows.push(vec![
            format!("{:>10}", show_rate(shown.rate_per_s)),
            shown.transactions_per_s.map_or("-".into(), show_rate),
            share(shown.failure),
            time(&shown.response_ns, |response| response.p50),
            time(&shown.response_ns, |response| response.p99),
            format!(
                "{} of {}",
                alike.iter().filter(|trial| trial.fault.is_none()).count(),
                alike.len()
            ),
        ]);
        faults.push(shown.fault.as_deref().unwrap_or_default());
    }
    if rows.len() > 1 {
        lines.push(String::new());
        lines.extend(
            table(&rows)
                .into_iter()
                .zip(faults)
                .map(|(row, fault)| format!("{row}  {fault}")),
        );
        lines.push(
            "Response times, from when a request was due, of the worst trial at each rate.".into(),
        );
    }
    if let Some([low, high]) = search.range_per_s {
        lines.push(String::new());
        lines.push(fact(
            "Maximum",
            format!(
                "{} requests/s passed {} trials in a row, and a trial at {}/s did not",
                show_rate(low),
                search.confirmations,
                show_rate(high)
            ),
        ));
        lines.push(fact(
            "Limited by",
            match run.limited_by {
                Some(Limiter::Generator) => {
                    "the generator, so the server may do more. Add --workers or --generators, or \
                     use a faster --io."
                }
                _ => "the server, or the network on the way to it",
            },
        ));
    }
    lines
}
