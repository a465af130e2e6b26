//! The trials of a search for the highest rate.

use std::time::Duration;

use shortwire_base::{Error, Result};
use shortwire_measure::client::{Config, Mode, Outcome};
use shortwire_measure::{HORIZON_TIMEOUTS, nanos};
use shortwire_model::condition::Condition;
use shortwire_model::names::Pacing;
use shortwire_model::search::Trial;
use shortwire_model::units::show_count;
use shortwire_remote::jobs::sleep_until;
use shortwire_sys::{clock, stop::Stop};

use super::{RunSpec, Topology};
use crate::capacity::{self, Trials};

pub const TRIAL_DURATION: Duration = Duration::from_secs(2);
const SETTLE_TRIES: usize = 20;
const SETTLE_PAUSE_NS: u64 = 100_000_000;

/// What a search looks for.
#[derive(Clone, Debug, Default)]
pub struct Search {
    pub objectives: Vec<Condition>,
    pub pacing: Pacing,
}

fn queries_in_file(spec: &RunSpec) -> Option<u64> {
    Some(spec.client.protocol.queries()?.count())
}

struct SearchTrials<'a, F> {
    topology: &'a mut Topology,
    spec: &'a RunSpec,
    pacing: Pacing,
    stop: &'a Stop,
    /// Each trial goes on in the query file where the last one ended, or a resolver would answer
    /// from its cache.
    next_query: u64,
    trials: usize,
    /// The trial that reached the end of the query file, where 0 is the one with a full window.
    wrapped_in: Option<usize>,
    report: F,
}

impl<F: FnMut(&Trial, &Outcome)> Trials for SearchTrials<'_, F> {
    fn run(&mut self, rate_per_s: Option<f64>) -> Result<Outcome> {
        let mode = match rate_per_s {
            Some(per_s) => Mode::Rate {
                per_s,
                pacing: self.pacing,
            },
            None => Mode::Window(None),
        };
        let client = Config {
            mode,
            first_query: self.next_query,
            ..self.spec.client.clone()
        };
        let outcome = self
            .topology
            .run(&self.spec.with_client(client), self.stop)?;
        self.next_query = self.next_query.max(outcome.next_query);
        if queries_in_file(self.spec).is_some_and(|queries| self.next_query > queries) {
            self.wrapped_in.get_or_insert(self.trials);
        }
        self.trials += 1;
        Ok(outcome)
    }

    /// Sends single requests until one is answered, which shows that the server's queue has
    /// drained.
    fn settle(&mut self) -> Result<()> {
        let count = Some(self.topology.generators.len().max(1) as u64);
        let probe = Config {
            count,
            duration: None,
            warmup: Duration::ZERO,
            background: None,
            is_probe: true,
            ..self.spec.client.clone()
        };
        if self.spec.client.source_ports.is_some() {
            // The next trial has the same ports, and knows nothing of the ids that this one used.
            sleep_until(
                clock::now_ns() + HORIZON_TIMEOUTS * nanos(self.spec.client.timeout),
                self.stop,
            )?;
        }
        let mut error = None;
        for _ in 0..SETTLE_TRIES {
            let run = self
                .topology
                .run(&self.spec.with_client(probe.clone()), self.stop)?
                .run;
            if self.stop.is_raised() || run.figures.counts.received > 0 {
                return Ok(());
            }
            error = run.error;
            // A probe that is refused at once must not use up the tries within a moment.
            sleep_until(clock::now_ns() + SETTLE_PAUSE_NS, self.stop)?;
        }
        Err(Error::failed(error.unwrap_or_default()))
    }

    fn report(&mut self, trial: &Trial, outcome: &Outcome) {
        (self.report)(trial, outcome);
    }
}

impl Topology {
    /// Finds the highest rate. `report` is told of each trial as it ends.
    pub fn search(
        &mut self,
        spec: &RunSpec,
        search: &Search,
        stop: &Stop,
        report: impl FnMut(&Trial, &Outcome),
    ) -> Result<Outcome> {
        let mut trials = SearchTrials {
            topology: self,
            spec,
            pacing: search.pacing,
            stop,
            next_query: 0,
            trials: 0,
            wrapped_in: None,
            report,
        };
        let duration = spec.client.duration.unwrap_or(TRIAL_DURATION);
        let mut outcome = capacity::find_max(&search.objectives, duration, &mut trials)?;
        if let Some((trial, queries)) = trials.wrapped_in.zip(queries_in_file(spec)) {
            let when = if trial == 0 {
                "before the first trial".into()
            } else {
                format!("in trial {trial}")
            };
            outcome.run.notes.push(format!(
                "The query file wrapped {when}: the search used {} queries, and the file has {}. \
                 A caching resolver may have answered the repeats from its cache, which overstates \
                 the rate.",
                show_count(trials.next_query),
                show_count(queries)
            ));
        }
        Ok(outcome)
    }
}
