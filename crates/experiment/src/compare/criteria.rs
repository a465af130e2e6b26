//! How an experiment is judged: by which metric and margin, and over how many rounds.

use shortwire_base::parameter::{BETTER, METRIC, STAGES};
use shortwire_base::{Error, Result};
use shortwire_measure::client::Mode;
use shortwire_model::condition::Metric;
use shortwire_model::names::Better;

use super::experiment::{DEFAULT_ROUNDS, Experiment};
use super::variant::{Measurement, Syntax, VariantSpec};
use super::{DEFAULT_MARGIN, Judge};

/// What the user says when running an experiment. Each overrides the file's own value.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub rounds: Option<usize>,
    pub metric: Option<String>,
    pub better: Option<Better>,
    pub margin: Option<f64>,
}

pub struct Criteria {
    pub metric: Metric,
    pub judge: Judge,
    pub rounds: usize,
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

impl Criteria {
    pub fn new(metric: Metric, overrides: &Overrides, experiment: &Experiment) -> Result<Self> {
        let Some(better) = overrides.better.or(experiment.better).or(metric.better()) else {
            return Err(Error::invalid(format!(
                "say which way is good for {:?}, with {BETTER} lower or higher, or the key \
                 `better`.",
                metric.name()
            )));
        };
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

    /// Parses every variant, to find their common metric and every mistake that shows without a
    /// host. The specs are not kept: [`super::Comparing`] makes its own, because a ladder's lines
    /// depend on which of its steps can run.
    pub fn for_experiment(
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
        let metric = first_metric.unwrap_or_else(|| Metric::named("value"));
        Self::new(metric, overrides, experiment)
    }
}
