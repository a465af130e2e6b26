//! Turns each variant's rounds into its entry of the document.

use shortwire_measure::client::Outcome;
use shortwire_model::Host;
use shortwire_model::compare::{Contrast, Flag, Recipe, StageChange, Step, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::explain::{Explain, Stage};
use shortwire_model::latency::{Percentile, Quantile};
use shortwire_model::names::{Better, Io, Side, Verdict};
use shortwire_model::run::Run;

use super::contrast::{Judge, centre};
use crate::statistics::{Estimate, mean};

/// A stage has changed if it surely has, and by this share of the whole.
const NOTABLE_SHARE: f64 = 0.01;
/// A tail is flagged if it surely is worse, and by more than this.
const TAIL_MARGIN: f64 = 0.1;

/// Loss that comes in bursts passes no test, so it is also flagged at twice the other's and this
/// much more.
const NOTABLE_FAILURE: f64 = 0.001;
/// Failures may take this share of the room above a stored percentile, which moves p99 to p99.1 at
/// most.
const TOLERATED: f64 = 0.1;

/// One trial of one variant.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub value: Option<f64>,
    pub failure: Option<f64>,
    /// `Some(None)` if p99 fell on a request with no useful answer.
    pub tail_ns: Option<Option<f64>>,
    pub curve: Vec<Quantile>,
    pub stages: Vec<(Side, String, f64)>,
    pub io: Option<Io>,
    pub server_io: Option<Io>,
    pub server_host: Option<Host>,
    /// Why nothing answered, if so.
    pub error: Option<String>,
    pub notes: Vec<String>,
}

/// A stored percentile covers the answered requests, so it stands only while the others are too few
/// to reach it.
fn stored(document: &impl serde::Serialize, metric: &Metric, failure: Option<f64>) -> Option<f64> {
    let path = metric.path();
    let percentile = path
        .last()
        .and_then(|field| field.parse::<Percentile>().ok());
    let room = match (percentile, &path[..]) {
        (Some(percentile), _) => {
            TOLERATED * (1.0 - percentile.rank(1 << 40) as f64 / (1u64 << 40) as f64)
        }
        (None, [.., "mean" | "stddev" | "max"]) => 0.0,
        _ => 1.0,
    };
    metric
        .read(&serde_json::to_value(document).ok()?)
        .value()
        .filter(|_| failure.unwrap_or(0.0) <= room)
}

impl Sample {
    fn about(run: &Run) -> Self {
        Self {
            failure: run.weighted_failure(),
            curve: run.rtt_curve.clone(),
            io: Some(run.io),
            server_io: run.server.as_ref().map(|server| server.io),
            server_host: run.server.as_ref().map(|server| server.host.clone()),
            error: run.error.clone(),
            notes: run.notes.clone(),
            ..Self::default()
        }
    }

    fn tail_metric(run: &Run) -> Option<Metric> {
        (!run.setup.one_way).then(|| {
            Metric::named(if run.setup.rate_per_s.is_some() {
                "response_ns.p99"
            } else {
                "rtt_ns.p99"
            })
        })
    }

    pub fn of_outcome(outcome: &Outcome, metric: &Metric) -> Self {
        let tail_ns = Self::tail_metric(&outcome.run).map(|tail| outcome.reading(&tail).value());
        let mut sample = Self {
            value: outcome.reading(metric).value(),
            tail_ns,
            ..Self::about(&outcome.run)
        };
        if outcome.ends_in_outage {
            // However quick it was until then, a server that stops answering has lost the round.
            sample.value = sample.value.filter(|_| metric.is_share());
            sample.error = None;
            sample.notes.push(
                "Some rounds ended in an outage: the server answered at first, and not at the end."
                    .into(),
            );
        }
        sample
    }

    pub fn of_saved(run: &Run, metric: &Metric) -> Self {
        let read = |metric: &Metric| match metric.path()[0] {
            "failure" => run.weighted_failure(),
            "loss" => run.weighted_loss(),
            _ if run.error.is_some() && run.outage > Some(0.0) && !metric.is_share() => None,
            "response_ns" => stored(run, metric, run.weighted_failure_of_due()),
            _ => stored(run, metric, run.weighted_failure()),
        };
        Self {
            value: read(metric),
            tail_ns: Self::tail_metric(run).as_ref().map(read),
            ..Self::about(run)
        }
    }

    /// Of `explain --port`.
    pub fn of_watch(explain: &Explain, metric: &Metric) -> Self {
        // The unanswered are only those that the server read.
        let dropped: u64 = explain.kernel_drops.iter().map(|drop| drop.count).sum();
        let failure = explain.port.as_ref().map(|port| {
            ((port.unanswered.unwrap_or(0) + dropped) as f64 / port.arrived.max(1) as f64).min(1.0)
        });
        Self {
            value: if metric.path() == ["failure"] {
                failure
            } else {
                stored(explain, metric, failure)
            },
            failure,
            tail_ns: Some(stored(explain, &Metric::named("port.time_ns.p99"), failure)),
            server_host: Some(explain.host.clone()),
            error: explain.error.clone(),
            notes: explain.notes.clone(),
            ..Self::default()
        }
    }

    pub fn with_stages(self, stages: &[Stage]) -> Self {
        Self {
            stages: stages
                .iter()
                .map(|stage| (stage.side, stage.name.clone(), stage.typical_ns as f64))
                .collect(),
            ..self
        }
    }
}

/// One variant's rounds.
#[derive(Clone, Debug, Default)]
pub struct Column {
    pub name: String,
    pub recipe: Recipe,
    /// The column that it is a step from.
    pub versus: Option<usize>,
    pub samples: Vec<Sample>,
}

impl Column {
    fn all<T>(&self, pick: impl Fn(&Sample) -> Option<T>) -> Vec<T> {
        self.samples.iter().filter_map(pick).collect()
    }

    fn values(&self) -> Vec<Option<f64>> {
        self.all(|sample| Some(sample.value))
    }

    fn failure(&self) -> Option<f64> {
        mean(&self.all(|sample| sample.failure))
    }

    pub fn against(&self, base: &Self, judge: &Judge) -> Contrast {
        let mut contrast = judge.contrast(&base.values(), &self.values());
        if contrast.verdict != Some(Verdict::Worse) {
            let strict = Judge {
                better: Better::Lower,
                margin: TAIL_MARGIN,
                is_share: false,
                is_linear: false,
                ..*judge
            };
            let failures = |column: &Self| column.all(|sample| sample.failure.map(Some));
            let loses = Judge {
                is_share: true,
                ..strict
            }
            .contrast(&failures(base), &failures(self))
            .verdict
                == Some(Verdict::Worse)
                || self
                    .failure()
                    .zip(base.failure())
                    .is_some_and(|(ours, theirs)| ours > 2.0 * theirs + NOTABLE_FAILURE);
            let tail = strict.contrast(
                &base.all(|sample| sample.tail_ns),
                &self.all(|sample| sample.tail_ns),
            );
            let worsens = tail.verdict == Some(Verdict::Worse)
                && tail.ratio.is_none_or(|ratio| ratio > 1.0 + TAIL_MARGIN);
            contrast.flags.extend(
                [
                    loses.then_some(Flag::LosesPackets),
                    worsens.then_some(Flag::WorsensTail),
                ]
                .into_iter()
                .flatten(),
            );
        }
        contrast
    }

    /// The percentiles that every round reached.
    fn curve(&self) -> Vec<Quantile> {
        let point = |at: usize| {
            let points: Vec<Quantile> = self
                .samples
                .iter()
                .map(|sample| sample.curve.get(at).copied())
                .collect::<Option<_>>()?;
            Some(Quantile {
                ns: centre(
                    &points
                        .iter()
                        .map(|point| point.ns as f64)
                        .collect::<Vec<_>>(),
                )? as u64,
                ..points[0]
            })
        };
        (0..).map_while(point).collect()
    }

    /// A trial that has other stages spent no time in this one.
    fn stage(&self, (side, name): (Side, &str)) -> Vec<Option<f64>> {
        let time = |sample: &Sample| {
            sample
                .stages
                .iter()
                .filter(|stage| stage.0 == side && stage.1 == name)
                .fold(0.0, |sum, stage| sum + stage.2)
        };
        self.all(|sample| Some((!sample.stages.is_empty()).then(|| time(sample))))
    }

    fn stages(
        &self,
        base: Option<&Self>,
        names: &[(Side, &str)],
        judge: &Judge,
    ) -> Vec<StageChange> {
        let whole = mean(&self.all(|sample| Some(sample.stages.iter().map(|stage| stage.2).sum())))
            .unwrap_or(0.0);
        let change = |&name: &(Side, &str)| {
            let ours = self.stage(name);
            let pairs = base
                .map(|base| base.stage(name))
                .into_iter()
                .flatten()
                .zip(&ours);
            let estimate = Estimate::of(
                &pairs
                    .filter_map(|(theirs, ours)| Some((*ours)? - theirs?))
                    .collect::<Vec<_>>(),
            );
            let interval =
                estimate.and_then(|estimate| estimate.interval(judge.risk() / names.len() as f64));
            Some(StageChange {
                name: name.1.into(),
                side: name.0,
                typical_ns: mean(&ours.into_iter().flatten().collect::<Vec<_>>())?,
                difference_ns: estimate.map(|estimate| estimate.mean),
                difference_interval_ns: interval,
                changed: interval.is_some_and(|[low, high]| {
                    low * high > 0.0 && low.midpoint(high).abs() > NOTABLE_SHARE * whole
                }),
            })
        };
        names.iter().filter_map(change).collect()
    }
}

/// Every stage that any trial had, in path order.
fn stage_names(columns: &[Column]) -> Vec<(Side, &str)> {
    let mut names = Vec::new();
    for sample in columns.iter().flat_map(|column| &column.samples) {
        let mut next = 0;
        for name in sample
            .stages
            .iter()
            .map(|stage| (stage.0, stage.1.as_str()))
        {
            let at = names
                .iter()
                .position(|known| *known == name)
                .unwrap_or_else(|| {
                    names.insert(next, name);
                    next
                });
            next = next.max(at + 1);
        }
    }
    names
}

/// The first column is the baseline.
pub fn analyse(columns: &[Column], judge: Judge) -> Vec<Variant> {
    let is_linear = judge.is_share
        || columns
            .iter()
            .flat_map(|column| &column.samples)
            .any(|sample| sample.value.is_some_and(|value| value <= 0.0));
    let (judge, names) = (
        Judge {
            family: columns.len().saturating_sub(1),
            is_linear,
            ..judge
        },
        stage_names(columns),
    );
    let variant = |(index, column): (usize, &Column)| {
        let base = (index > 0).then(|| &columns[0]);
        Variant {
            name: column.name.clone(),
            value: (if is_linear { mean } else { centre })(&column.all(|sample| sample.value)),
            contrast: base
                .map(|base| column.against(base, &judge))
                .unwrap_or_default(),
            step: column.versus.map(|at| Step {
                versus: columns[at].name.clone(),
                contrast: column.against(&columns[at], &judge),
            }),
            values: column.values(),
            failure: column.failure(),
            tail_ns: column
                .all(|sample| sample.tail_ns)
                .into_iter()
                .collect::<Option<Vec<_>>>()
                .and_then(|tails| centre(&tails)),
            rtt_curve: column.curve(),
            stages: if judge.is_paired {
                column.stages(
                    column.versus.map(|at| &columns[at]).or(base),
                    &names,
                    &judge,
                )
            } else {
                Vec::new()
            },
            io: column.samples.first().and_then(|sample| sample.io),
            server_io: column.samples.first().and_then(|sample| sample.server_io),
            recipe: column.recipe.clone(),
        }
    };
    columns.iter().enumerate().map(variant).collect()
}
