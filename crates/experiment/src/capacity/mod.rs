//! `load --find-max`: the highest rate that meets every objective.

mod grade;
mod search;

use std::time::Duration;

use shortwire_base::parameter::DURATION;
use shortwire_base::{Error, Result};
use shortwire_measure::client::Outcome;
use shortwire_model::condition::Condition;
use shortwire_model::names::Limiter;
use shortwire_model::run::Ending;
use shortwire_model::search::{Search, Trial};
use shortwire_model::units::show_rate;

use grade::{Graded, is_about_failure};
use search::{CONFIRMATIONS, Grade, RateFinder};

const DEFAULT_SLO: &str = "failure<0.1%";
const INTERRUPTED: &str = "the search was interrupted.";
/// The lowest rate to try is the one that sends this many in a trial.
const FEWEST_REQUESTS: f64 = 10.0;
/// The first rate, as a share of what a full window gets.
const START: f64 = 0.75;

/// What the search needs of the command line.
pub trait Trials {
    /// With a full window if there is no rate.
    fn run(&mut self, rate_per_s: Option<f64>) -> Result<Outcome>;
    /// Waits until the server has worked off what a trial left with it, and fails if it never
    /// answers again.
    fn settle(&mut self) -> Result<()>;
    fn report(&mut self, trial: &Trial, outcome: &Outcome);
}

/// Who was to blame in most of the five nearest failures above `rate`. A single trial would not do,
/// since either end may have stalled in it.
fn limiter_above(rate: f64, mut limits: Vec<(f64, Limiter)>) -> Limiter {
    limits.retain(|(failed, _)| *failed > rate);
    limits.sort_by(|a, b| a.0.total_cmp(&b.0));
    limits.truncate(5);
    let ours = limits
        .iter()
        .filter(|(_, limiter)| *limiter == Limiter::Generator)
        .count();
    if 2 * ours > limits.len() {
        Limiter::Generator
    } else {
        Limiter::Server
    }
}

/// Says so if single trials fall on the wrong side of the range.
fn unsteadiness(trials: &[Trial], [low, high]: [f64; 2]) -> Option<String> {
    let rates = |passed: bool| {
        trials
            .iter()
            .filter(move |trial| trial.fault.is_none() == passed)
            .map(|trial| trial.rate_per_s)
    };
    let failed = rates(false).reduce(f64::min).filter(|&rate| rate <= low);
    let passed = rates(true).reduce(f64::max).filter(|&rate| rate > high);
    let mut exceptions = Vec::new();
    if let Some(rate) = failed.map(show_rate) {
        exceptions.push(format!(
            "a trial failed at only {rate} a second, though that rate passed when repeated"
        ));
    }
    if let Some(rate) = passed.map(show_rate) {
        exceptions.push(format!("a trial passed at as much as {rate} a second"));
    }
    if exceptions.is_empty() {
        return None;
    }
    Some(format!(
        "The limit is not sharp: {}. A longer {DURATION} gives a steadier result.",
        exceptions.join(", and ")
    ))
}

fn is_cut_short(outcome: &Outcome) -> bool {
    matches!(
        outcome.run.ended,
        Ending::Interrupted | Ending::Disconnected
    ) || outcome.run.partial
}

/// The rate that a run with a full window reached, unless that run failed.
fn first_estimate(outcome: &Outcome, trials: &mut impl Trials) -> Option<f64> {
    if is_cut_short(outcome) {
        return None;
    }
    // A slow server may need longer than the timeout for a full window. The search then starts at
    // its lowest rate.
    let has_recovered = (outcome.is_swamped() || outcome.ends_in_outage) && trials.settle().is_ok();
    if outcome.run.error.is_some() && !has_recovered {
        return None;
    }
    outcome.run.figures.transactions_per_s
}

fn no_rate_passed(search: &Search, lowest: f64) -> String {
    let last = search.trials.last();
    let rate = show_rate(last.map_or(lowest, |trial| trial.rate_per_s));
    let fault = last.and_then(|trial| trial.fault.as_deref());
    format!(
        "no rate down to {rate} a second met {} in {} trials in a row. In the last trial, {}.",
        search.slo.join(" and "),
        search.confirmations,
        fault.unwrap_or_default()
    )
}

/// What the trials have shown so far.
struct History {
    slos: Vec<Condition>,
    search: Search,
    last: Outcome,
    /// Who was to blame at each rate that failed.
    limits: Vec<(f64, Limiter)>,
    /// The latest trial at each rate that has passed its confirmations. One may be the result.
    confirmed: Vec<(f64, Outcome)>,
}

impl History {
    fn try_rate(&mut self, rate: f64, trials: &mut impl Trials) -> Result<Grade> {
        self.last = trials.run(Some(rate))?;
        if is_cut_short(&self.last) {
            let error = self.last.run.error.take();
            return Err(Error::failed(error.unwrap_or(INTERRUPTED.into())));
        }
        let Graded {
            trial,
            grade,
            limiter,
        } = grade::grade(&self.last, rate, &self.slos);
        trials.report(&trial, &self.last);
        self.search.trials.push(trial);

        let latest_first = self.search.trials.iter().rev();
        let passes_in_a_row = latest_first
            .take_while(|trial| trial.rate_per_s == rate && trial.fault.is_none())
            .count();
        if passes_in_a_row >= CONFIRMATIONS {
            self.confirmed.retain(|(other, _)| *other != rate);
            self.confirmed.push((rate, self.last.clone()));
        }
        if grade != Grade::Passed {
            self.limits.push((rate, limiter));
            if let Err(error) = trials.settle() {
                let rate = show_rate(rate);
                return Err(Error::failed(format!(
                    "the server stopped answering at {rate} requests a second: {error}"
                )));
            }
        }
        Ok(grade)
    }

    /// The result of a search that confirmed a rate. It may have failed after that.
    fn into_success(mut self, range: [f64; 2], ending: Result<()>) -> Outcome {
        let [max_rate, _] = range;
        let was_interrupted = self.last.run.ended == Ending::Interrupted;
        let at_max_rate = self
            .confirmed
            .into_iter()
            .find(|(rate, _)| *rate == max_rate);
        let mut outcome = at_max_rate.map_or(self.last, |(_, outcome)| outcome);
        let run = &mut outcome.run;
        run.limited_by = Some(limiter_above(max_rate, self.limits));
        run.max_rate_per_s = Some(max_rate);
        match ending {
            Ok(()) => run.notes.extend(unsteadiness(&self.search.trials, range)),
            Err(_) if was_interrupted => {
                let note = "The search was interrupted before it had checked the lower rates.";
                run.notes.push(note.into());
            }
            Err(error) => run.error = Some(error.to_string()),
        }
        self.search.range_per_s = Some(range);
        run.search = Some(self.search);
        outcome
    }

    fn into_failure(mut self, error: String) -> Outcome {
        self.last.run.error = Some(error);
        self.last.run.search = Some(self.search);
        self.last
    }
}

/// Returns the last trial at the rate that it found, with the search's own fields filled in.
pub fn find_max(
    slos: &[Condition],
    trial_duration: Duration,
    trials: &mut impl Trials,
) -> Result<Outcome> {
    let mut slos = slos.to_vec();
    if !slos.iter().any(is_about_failure) {
        slos.extend(DEFAULT_SLO.parse());
    }
    let search = Search {
        slo: slos.iter().map(|slo| slo.text().into()).collect(),
        confirmations: CONFIRMATIONS,
        ..Search::default()
    };
    let mut history = History {
        slos,
        search,
        last: trials.run(None)?,
        limits: Vec::new(),
        confirmed: Vec::new(),
    };
    let Some(estimate) = first_estimate(&history.last, trials) else {
        let error = history.last.run.error.take();
        return Ok(history.into_failure(error.unwrap_or(INTERRUPTED.into())));
    };

    let lowest = (FEWEST_REQUESTS / trial_duration.as_secs_f64()).max(1.0);
    let mut finder = RateFinder::new(lowest, |rate| history.try_rate(rate, trials));
    let ending = finder.run(START * estimate);
    if let Some(range) = finder.range() {
        return Ok(history.into_success(range, ending));
    }
    let error = match ending {
        Ok(()) => no_rate_passed(&history.search, lowest),
        Err(error) => error.to_string(),
    };
    Ok(history.into_failure(error))
}
