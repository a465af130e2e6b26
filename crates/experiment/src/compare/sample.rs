//! What one trial measured, taken from a run's result.

use shortwire_measure::client::Outcome;
use shortwire_model::Host;
use shortwire_model::condition::Metric;
use shortwire_model::explain::{Explain, Stage};
use shortwire_model::latency::{Percentile, Quantile};
use shortwire_model::names::{Io, Side};
use shortwire_model::run::Run;

/// Failures may take this share of the requests above a stored percentile. That moves p99 to p99.1
/// at most.
const TOLERATED: f64 = 0.1;

/// A trial's p99. Whatever the metric is, a variant is flagged if this gets worse.
#[derive(Clone, Copy, Debug, Default)]
pub enum Tail {
    /// The workload has no round trips: it is one-way, or a command of the user's.
    #[default]
    NotMeasured,
    /// Too many requests got no useful answer for p99 to be given.
    Unanswered,
    Nanos(f64),
}

impl Tail {
    fn from_reading(p99_ns: Option<f64>) -> Self {
        p99_ns.map_or(Self::Unanswered, Self::Nanos)
    }

    fn of_run(run: &Run, read: impl Fn(&Metric) -> Option<f64>) -> Self {
        if run.setup.one_way {
            return Self::NotMeasured;
        }
        let name = if run.setup.rate_per_s.is_some() {
            "response_ns.p99"
        } else {
            "rtt_ns.p99"
        };
        Self::from_reading(read(&Metric::named(name)))
    }
}

/// The typical time that a trial's round trips spent in one stage.
#[derive(Clone, Debug)]
pub struct StageTime {
    pub side: Side,
    pub name: String,
    pub ns: f64,
}

/// One trial of one variant.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The metric. `None` if too many requests went unanswered for it to be given.
    pub value: Option<f64>,
    /// The share of the requests that failed.
    pub failure: Option<f64>,
    pub tail: Tail,
    pub curve: Vec<Quantile>,
    pub stages: Vec<StageTime>,
    pub io: Option<Io>,
    pub server_io: Option<Io>,
    pub server_host: Option<Host>,
    /// Why nothing answered, if so.
    pub error: Option<String>,
    pub notes: Vec<String>,
}

/// The share of the requests that may fail before a document's figure for `metric` misleads.
fn tolerated_failure(metric: &Metric) -> f64 {
    const MANY: u64 = 1 << 40;
    let path = metric.path();
    let Some(&field) = path.last() else {
        return 1.0;
    };
    if let Ok(percentile) = field.parse::<Percentile>() {
        let share_below = percentile.rank(MANY) as f64 / MANY as f64;
        return TOLERATED * (1.0 - share_below);
    }
    if matches!(field, "mean" | "stddev" | "max") {
        0.0
    } else {
        1.0
    }
}

/// Reads `metric` from a document. Its times cover only the answered requests, so they are used
/// only if few enough failed.
fn read_stored(
    document: &impl serde::Serialize,
    metric: &Metric,
    failure: Option<f64>,
) -> Option<f64> {
    let json = serde_json::to_value(document).ok()?;
    let value = metric.read(&json).value()?;
    let is_trustworthy = failure.unwrap_or(0.0) <= tolerated_failure(metric);
    is_trustworthy.then_some(value)
}

impl Sample {
    /// Everything but the value, the tail and the stages.
    fn circumstances_of(run: &Run) -> Self {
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

    /// Of a `ping` or a `load` that has just run.
    pub fn of_outcome(outcome: &Outcome, metric: &Metric) -> Self {
        let read = |metric: &Metric| outcome.reading(metric).value();
        let mut sample = Self {
            value: read(metric),
            tail: Tail::of_run(&outcome.run, read),
            ..Self::circumstances_of(&outcome.run)
        };
        if outcome.ends_in_outage {
            // However quick it was until then, a server that stops answering has lost the round.
            if !metric.is_share() {
                sample.value = None;
            }
            sample.error = None;
            sample.notes.push(
                "Some rounds ended in an outage: the server answered at first, and not at the end."
                    .into(),
            );
        }
        sample
    }

    /// Of a `ping` or a `load` that was saved in a file.
    pub fn of_saved(run: &Run, metric: &Metric) -> Self {
        let ended_in_outage = run.error.is_some() && run.outage.is_some_and(|share| share > 0.0);
        let read = |metric: &Metric| match metric.path()[0] {
            "failure" => run.weighted_failure(),
            "loss" => run.weighted_loss(),
            _ if ended_in_outage && !metric.is_share() => None,
            "response_ns" => read_stored(run, metric, run.weighted_failure_of_due()),
            _ => read_stored(run, metric, run.weighted_failure()),
        };
        Self {
            value: read(metric),
            tail: Tail::of_run(run, read),
            ..Self::circumstances_of(run)
        }
    }

    /// Of `explain --port`.
    pub fn of_watch(explain: &Explain, metric: &Metric) -> Self {
        // `unanswered` counts only requests that the server read, so the kernel's drops are added.
        let dropped: u64 = explain.kernel_drops.iter().map(|drop| drop.count).sum();
        let failure = explain.port.as_ref().map(|port| {
            let failed = port.unanswered.unwrap_or(0) + dropped;
            (failed as f64 / port.arrived.max(1) as f64).min(1.0)
        });
        let value = if metric.path() == ["failure"] {
            failure
        } else {
            read_stored(explain, metric, failure)
        };
        let p99_ns = read_stored(explain, &Metric::named("port.time_ns.p99"), failure);
        Self {
            value,
            failure,
            tail: Tail::from_reading(p99_ns),
            server_host: Some(explain.host.clone()),
            error: explain.error.clone(),
            notes: explain.notes.clone(),
            ..Self::default()
        }
    }

    pub fn with_stages(self, stages: &[Stage]) -> Self {
        let time = |stage: &Stage| StageTime {
            side: stage.side,
            name: stage.name.clone(),
            ns: stage.typical_ns as f64,
        };
        Self {
            stages: stages.iter().map(time).collect(),
            ..self
        }
    }
}
