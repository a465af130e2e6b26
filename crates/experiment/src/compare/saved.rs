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
use super::{Column, Criteria, Overrides, Sample, document};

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
    let command_line = |run: &Run| {
        let arguments = run.host.command_line.iter().skip(1);
        shlex::try_join(arguments.map(String::as_str)).ok()
    };
    let recipe = Recipe {
        client: runs.first().and_then(command_line),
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

fn show_field(run: &Value, pointer: &str) -> String {
    match run.pointer(pointer) {
        None | Some(Value::Null) => "none".into(),
        Some(value) => value.to_string().replace('"', ""),
    }
}

/// Such as `setup.spin (true against false)`, unless the field is the same in every run.
fn difference_at(pointer: &str, variants: &[Vec<Value>]) -> Option<String> {
    let mut values: Vec<BTreeSet<String>> = Vec::new();
    for runs in variants {
        values.push(runs.iter().map(|run| show_field(run, pointer)).collect());
    }
    if values.iter().all(|set| set.len() <= 1 && *set == values[0]) {
        return None;
    }
    let shown: Vec<String> = values
        .into_iter()
        .map(|set| Vec::from_iter(set).join(" or "))
        .collect();
    let field = pointer[1..].replace('/', ".");
    Some(format!("{field} ({})", shown.join(" against ")))
}

pub fn warnings(groups: &[(String, Vec<Run>)]) -> Vec<String> {
    let to_json = |run: &Run| serde_json::to_value(run).ok();
    let mut documents: Vec<Vec<Value>> = Vec::new();
    for (_, runs) in groups {
        documents.push(runs.iter().filter_map(to_json).collect());
    }
    let mut notes = vec![NOT_INTERLEAVED.to_owned()];
    if groups.iter().any(|(_, runs)| runs.len() < 2) {
        notes.push(
            "One run has no spread to judge it by. Give a folder or a JSON lines file with \
             several runs for each variant."
                .into(),
        );
    }
    for (what, pointers) in CIRCUMSTANCES {
        let differences: Vec<String> = pointers
            .iter()
            .filter_map(|pointer| difference_at(pointer, &documents))
            .collect();
        if !differences.is_empty() {
            let differences = differences.join(", ");
            notes.push(format!("They differ in their {what}: {differences}."));
        }
    }
    notes
}

fn has_same_load(a: &Run, b: &Run) -> bool {
    let has_same_rate = match (&a.search, &b.search) {
        (None, None) => a.setup.rate_per_s == b.setup.rate_per_s,
        // The rate of a search is its result.
        (Some(_), Some(_)) => true,
        _ => false,
    };
    has_same_rate && a.setup.size_bytes == b.setup.size_bytes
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
    let Some(first) = runs.first() else {
        return Err(Error::invalid(format!("{name:?} holds no .json file.")));
    };
    if !runs.iter().all(|run| has_same_load(run, first)) {
        return Err(Error::invalid(format!(
            "the runs in {name:?} differ in size or rate, so they are no repeats. Give each kind \
             a file or folder of its own."
        )));
    }
    Ok(runs)
}

/// Each of `variants` has a name, and at least one run.
pub fn compare(variants: &[(String, Vec<Run>)], overrides: &Overrides) -> Result<Comparison> {
    let (_, baseline) = &variants[0];
    let first = &baseline[0];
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
    let mut criteria = Criteria::new(metric, overrides, &Experiment::default())?;
    criteria.judge.is_paired = false;

    let has_metric = |run: &Run| {
        serde_json::to_value(run).is_ok_and(|run| criteria.metric.read(&run) != Reading::Missing)
    };
    for (name, runs) in variants {
        if !runs
            .iter()
            .any(|run| has_metric(run) || run.error.is_some())
        {
            let metric = criteria.metric.name();
            return Err(Error::invalid(format!(
                "{name:?} doesn't have {metric}. Choose another {METRIC}."
            )));
        }
    }
    let columns: Vec<Column> = variants
        .iter()
        .map(|(name, runs)| column(name, runs, &criteria.metric))
        .collect();
    let mut document = document::build("saved runs", &columns, &criteria, SystemTime::now());
    document.notes.splice(0..0, warnings(variants));
    Ok(Comparison {
        rounds_planned: document.rounds,
        ..document
    })
}
