//! Saved results as variants. Their rounds are not paired, and whatever drifted between them is in
//! the difference.

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde_json::Value;
use shortwire_base::parameter::METRIC;
use shortwire_base::{Error, Result};
use shortwire_model::compare::{Comparison, Recipe};
use shortwire_model::condition::{Metric, Reading};
use shortwire_model::run::Run;

use super::experiment::Experiment;
use super::variant::RunKind;
use super::{Column, Overrides, Rules, Sample};

const NOT_INTERLEAVED: &str = "These results were not interleaved, so any drift of the machines \
                               between them counts as a difference. An experiment file runs them \
                               in turn.";

/// What makes two runs unlike, by JSON pointer.
const CIRCUMSTANCES: [(&str, &[&str]); 3] = [
    (
        "datapath",
        &[
            "/io",
            "/setup/spin",
            "/setup/busy_poll_ns",
            "/setup/batch",
            "/setup/gso",
            "/setup/gro",
            "/setup/xdp_mode",
            "/setup/zero_copy",
            "/setup/congestion",
            "/server/io",
            "/server/setup/spin",
        ],
    ),
    (
        "environment",
        &[
            "/host/hostname",
            "/host/kernel",
            "/host/shortwire",
            "/host/clock_source",
            "/setup/cpus",
            "/setup/interface",
            "/lab/network",
            "/lab/link_bits_per_s",
            "/server/host/hostname",
            "/server/host/kernel",
        ],
    ),
    (
        "traffic",
        &[
            "/command",
            "/target",
            "/transport",
            "/protocol",
            "/setup/size_bytes",
            "/setup/flows",
            "/setup/workers",
            "/setup/window",
            "/setup/rate_per_s",
            "/setup/timeout_ns",
            "/server/setup/work_ns",
        ],
    ),
];

pub fn column(name: &str, runs: &[Run], metric: &Metric) -> Column {
    let words = runs
        .first()
        .map(|run| run.host.command_line.iter().skip(1).map(String::as_str));
    let recipe = Recipe {
        client: words.and_then(|words| shlex::try_join(words).ok()),
        ..Recipe::default()
    };
    Column {
        name: name.into(),
        recipe,
        versus: None,
        samples: runs
            .iter()
            .map(|run| Sample::of_saved(run, metric))
            .collect(),
    }
}

pub fn warnings(groups: &[(String, Vec<Run>)]) -> Vec<String> {
    let documents: Vec<Vec<Value>> = groups
        .iter()
        .map(|(_, runs)| {
            runs.iter()
                .filter_map(|run| serde_json::to_value(run).ok())
                .collect()
        })
        .collect();
    let mut notes = vec![NOT_INTERLEAVED.to_owned()];
    if groups.iter().any(|(_, runs)| runs.len() < 2) {
        notes.push(
            "One run has no spread to judge it by. Give a folder or a JSON lines file with \
             several runs for each variant."
                .into(),
        );
    }
    for (what, pointers) in CIRCUMSTANCES {
        let difference = |pointer: &&str| {
            let show = |run: &Value| {
                run.pointer(pointer)
                    .filter(|value| !value.is_null())
                    .map_or("none".into(), |value| value.to_string().replace('"', ""))
            };
            let values: Vec<BTreeSet<String>> = documents
                .iter()
                .map(|runs| runs.iter().map(show).collect())
                .collect();
            let shown: Vec<String> = values
                .iter()
                .map(|set| set.iter().cloned().collect::<Vec<_>>().join(" or "))
                .collect();
            values
                .iter()
                .any(|set| set.len() > 1 || *set != values[0])
                .then(|| {
                    format!(
                        "{} ({})",
                        pointer[1..].replace('/', "."),
                        shown.join(" against ")
                    )
                })
        };
        let differences: Vec<String> = pointers.iter().filter_map(difference).collect();
        notes.extend(
            (!differences.is_empty())
                .then(|| format!("They differ in their {what}: {}.", differences.join(", "))),
        );
    }
    notes
}

/// The runs of one variant: those of its files, less a search's own trials.
pub fn repeats(name: &str, files: Vec<Vec<Run>>) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for mut found in files {
        if found.iter().any(|run| run.search.is_some()) {
            found.retain(|run| run.search.is_some());
        }
        runs.append(&mut found);
    }
    let load = |run: &Run| {
        (
            run.setup.size_bytes,
            run.search.is_none().then_some(run.setup.rate_per_s),
        )
    };
    match runs.first() {
        None => Err(Error::invalid(format!("{name:?} holds no .json file."))),
        Some(first) if runs.iter().any(|run| load(run) != load(first)) => {
            Err(Error::invalid(format!(
                "the runs in {name:?} differ in size or rate, so they are no repeats. Give each \
                 kind a file or folder of its own."
            )))
        }
        Some(_) => Ok(runs),
    }
}

/// Each of `variants` has a name, and at least one run.
pub fn compare(variants: &[(String, Vec<Run>)], overrides: &Overrides) -> Result<Comparison> {
    let first = &variants[0].1[0];
    let kind = RunKind {
        is_search: first.search.is_some(),
        is_ping: first.command == "ping",
        is_paced: first.setup.rate_per_s.is_some(),
        is_one_way: first.setup.one_way,
    };
    let usual = kind.usual_metric();
    let parsed = overrides
        .metric
        .as_deref()
        .unwrap_or(usual)
        .parse::<Metric>();
    let metric = parsed.map_err(|error| Error::invalid(error.0).at(METRIC.to_string()))?;
    let mut rules = Rules::new(metric, overrides, &Experiment::default())?;
    rules.judge.is_paired = false;

    let has_metric = |run: &Run| {
        serde_json::to_value(run).is_ok_and(|run| rules.metric.read(&run) != Reading::Missing)
    };
    for (name, runs) in variants {
        if !runs
            .iter()
            .any(|run| has_metric(run) || run.error.is_some())
        {
            let metric = rules.metric.name();
            return Err(Error::invalid(format!(
                "{name:?} doesn't have {metric}. Choose another {METRIC}."
            )));
        }
    }
    let columns: Vec<Column> = variants
        .iter()
        .map(|(name, runs)| column(name, runs, &rules.metric))
        .collect();
    let mut document = rules.document("saved runs", &columns, SystemTime::now());
    document.notes.splice(0..0, warnings(variants));
    Ok(Comparison {
        rounds_planned: document.rounds,
        ..document
    })
}
