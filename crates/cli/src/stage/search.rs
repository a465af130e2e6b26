//! The trials of a search for the highest rate.

use std::time::Duration;

use shortwire_experiment::capacity::{self, Trials};
use shortwire_experiment::errands::sleep_until;
use shortwire_measure::client::{Config, Mode, Outcome};
use shortwire_measure::{Error, HORIZON_TIMEOUTS, Result, nanos};
use shortwire_model::condition::Condition;
use shortwire_model::names::Pacing;
use shortwire_model::series::Trial;
use shortwire_model::units::show_count;
use shortwire_sys::{clock, stop::Stop};

use super::Stage;
use crate::args::ClientArgs;

pub const TRIAL_DURATION: Duration = Duration::from_secs(2);
const SETTLE_TRIES: usize = 20;
const SETTLE_PAUSE_NS: u64 = 100_000_000;

struct Search<'a, F> {
    stage: &'a mut Stage,
    args: &'a ClientArgs,
    config: &'a Config,
    pacing: Pacing,
    stop: &'a Stop,
    /// Each trial goes on in the query file where the last one ended, or a resolver would answer from its cache.
    next_query: u64,
    trials: usize,
    /// The trial that reached the end of the query file, where 0 is the one with a full window.
    wrapped_in: Option<usize>,
    report: F,
}

impl<F: FnMut(&Trial, &Outcome)> Trials for Search<'_, F> {
    fn run(&mut self, rate_per_s: Option<f64>) -> Result<Outcome> {
        let mode = rate_per_s.map_or(Mode::Window(None), |per_s| Mode::Rate { per_s, pacing: self.pacing });
        let outcome = self.stage.run(
            self.args,
            Config { mode, first_query: self.next_query, ..self.config.clone() },
            self.stop,
        )?;
        self.next_query = self.next_query.max(outcome.next_query);
        if self.config.content.queries.as_ref().is_some_and(|queries| self.next_query > queries.count()) {
            self.wrapped_in.get_or_insert(self.trials);
        }
        self.trials += 1;
        Ok(outcome)
    }

    /// A request that is answered has been through the whole queue.
    fn settle(&mut self) -> Result<()> {
        let count = Some(self.stage.generators().max(1) as u64);
        let probe = Config {
            count,
            duration: None,
            warmup: Duration::ZERO,
            background: None,
            is_probe: true,
            ..self.config.clone()
        };
        if self.config.source_ports.is_some() {
            // The next trial has the same ports, and knows nothing of the ids that this one used.
            sleep_until(clock::now_ns() + HORIZON_TIMEOUTS * nanos(self.config.timeout), self.stop)?;
        }
        let mut error = None;
        for _ in 0..SETTLE_TRIES {
            let run = self.stage.run(self.args, probe.clone(), self.stop)?.run;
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

pub fn search(
    stage: &mut Stage,
    args: &ClientArgs,
    config: &Config,
    (slos, pacing): (&[Condition], Pacing),
    stop: &Stop,
    report: impl FnMut(&Trial, &Outcome),
) -> Result<Outcome> {
    let mut search =
        Search { stage, args, config, pacing, stop, next_query: 0, trials: 0, wrapped_in: None, report };
    let mut outcome = capacity::find_max(slos, config.duration.unwrap_or(TRIAL_DURATION), &mut search)?;
    if let Some((trial, queries)) = search.wrapped_in.zip(config.content.queries.as_ref()) {
        let when = if trial == 0 { "before the first trial".into() } else { format!("in trial {trial}") };
        outcome.run.notes.push(format!(
            "The query file wrapped {when}: its {} queries were used up and repeated, so a caching resolver may have answered from its cache, which overstates the rate. The search used {} queries.",
            show_count(queries.count()),
            show_count(search.next_query)
        ));
    }
    Ok(outcome)
}
