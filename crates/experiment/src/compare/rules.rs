//! How an experiment is judged, and the document that says what it showed.

use std::time::SystemTime;

use shortwire_base::parameter::METRIC;
use shortwire_base::parameter::{BETTER, STAGES};
use shortwire_base::{Error, Result};
use shortwire_measure::client::Mode;
use shortwire_measure::{this_host, timestamp};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::compare::Comparison;
use shortwire_model::condition::Metric;
use shortwire_model::names::Better;

use super::experiment::DEFAULT_ROUNDS;
use super::experiment::Experiment;
use super::variant::{Measurement, Syntax, VariantSpec};
use super::{CONFIDENCE, Column, DEFAULT_MARGIN, Judge, analyse};

/// The most notes of single trials to pass on.
const MOST_NOTES: usize = 8;

/// What the user says when running an experiment, which goes before its file.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub rounds: Option<usize>,
    pub metric: Option<String>,
    pub better: Option<Better>,
    pub margin: Option<f64>,
}

pub struct Rules {
    pub metric: Metric,
    pub judge: Judge,
    pub rounds: usize,
}

/// What the trials noted, each kind once.
fn gather_notes(columns: &[Column]) -> Vec<String> {
    // Most hold figures that differ in each round.
    let kind = |note: &str| {
        note.chars()
            .filter(|c| c.is_alphabetic())
            .take(30)
            .collect::<String>()
    };
    let mut notes: Vec<(&String, Vec<&str>)> = Vec::new();
    for column in columns {
        for note in column
            .samples
            .iter()
            .flat_map(|sample| sample.error.iter().chain(&sample.notes))
        {
            match notes
                .iter_mut()
                .find(|(known, _)| kind(known) == kind(note))
            {
                Some((_, names)) if names.last() == Some(&column.name.as_str()) => {}
                Some((_, names)) => names.push(&column.name),
                None => notes.push((note, vec![&column.name])),
            }
        }
    }
    let with_variants = |(note, names): (&String, Vec<&str>)| {
        let has_figures = note.contains(|c: char| c.is_ascii_digit());
        match names.len() {
            all if all == columns.len() && has_figures => {
                format!("In every variant, for example: {note}")
            }
            all if all == columns.len() => note.clone(),
            1 => format!("In {:?}: {note}", names[0]),
            some => format!("In {:?} and {} more: {note}", names[0], some - 1),
        }
    };
    notes
        .into_iter()
        .take(MOST_NOTES)
        .map(with_variants)
        .collect()
}

fn has_stages(variant: &VariantSpec) -> bool {
    match &variant.measurement {
        Measurement::Traffic(spec, _) => matches!(spec.client.mode, Mode::Ping { .. }),
        Measurement::Watch(_) => true,
        Measurement::Command(_) => false,
    }
}

fn metric_of(
    variant: &VariantSpec,
    experiment: &Experiment,
    overrides: &Overrides,
) -> Result<Metric> {
    match (&overrides.metric, &experiment.metric) {
        (None, Some(written)) => variant
            .metric(Some(&written.value))
            .map_err(|error| written.blame(error)),
        (name, _) => variant
            .metric(name.as_deref())
            .map_err(|error| error.at(METRIC.to_string())),
    }
}

impl Rules {
    pub fn new(metric: Metric, overrides: &Overrides, experiment: &Experiment) -> Result<Self> {
        let better = overrides
            .better
            .or(experiment.better)
            .or(metric.better())
            .ok_or_else(|| {
                Error::invalid(format!(
                    "say which way is good for {:?}, with {BETTER} lower or higher, or the key \
                     `better`.",
                    metric.name()
                ))
            })?;
        let margin = overrides
            .margin
            .or(experiment.margin)
            .unwrap_or(DEFAULT_MARGIN);
        let judge = Judge {
            better,
            margin,
            is_share: metric.is_share(),
            is_paired: true,
            is_linear: false,
            family: 1,
        };
        let rounds = overrides
            .rounds
            .or(experiment.rounds)
            .unwrap_or(DEFAULT_ROUNDS);
        Ok(Self {
            metric,
            judge,
            rounds,
        })
    }

    /// Also finds every mistake that needs no host to be found.
    pub fn of(
        experiment: &Experiment,
        overrides: &Overrides,
        wants_stages: bool,
        syntax: &dyn Syntax,
    ) -> Result<Self> {
        let mut below = experiment.base.clone();
        let mut first_metric = None;
        for variant in &experiment.variants {
            let spec = VariantSpec::new(below.then(&variant.recipe), &variant.name, syntax)?;
            let metric = metric_of(&spec, experiment, overrides)?;
            if *first_metric.get_or_insert(metric.clone()) != metric {
                return Err(variant.name.blame(
                    "this variant's client measures something else than the first one's. Give a \
                     `metric` that both have",
                ));
            }
            if wants_stages && !has_stages(&spec) {
                return Err(Error::invalid(format!(
                    "{STAGES} needs a client that is a ping or an explain."
                )));
            }
            if experiment.is_ladder {
                below = spec.recipe;
            }
        }
        Self::new(
            first_metric.unwrap_or_else(|| Metric::named("value")),
            overrides,
            experiment,
        )
    }

    pub fn document(&self, name: &str, columns: &[Column], started: SystemTime) -> Comparison {
        let mut samples = columns.iter().flat_map(|column| &column.samples);
        Comparison {
            version: DOCUMENT_VERSION,
            name: name.into(),
            metric: self.metric.name(),
            better: self.judge.better,
            margin: self.judge.margin,
            confidence: CONFIDENCE,
            interleaved: self.judge.is_paired,
            rounds: columns
                .iter()
                .map(|column| column.samples.len())
                .min()
                .unwrap_or(0),
            rounds_planned: self.rounds,
            started_at: timestamp(started),
            variants: analyse(columns, self.judge),
            host: this_host(),
            server_host: samples.find_map(|sample| sample.server_host.clone()),
            notes: gather_notes(columns),
            ..Comparison::default()
        }
    }
}
