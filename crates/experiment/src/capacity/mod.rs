//! `load --find-max`: the highest rate that meets every objective.

mod search;

use std::time::Duration;

use shortwire_base::parameter::DURATION;
use shortwire_base::{Error, Result};
use shortwire_measure::client::Outcome;
use shortwire_model::condition::{Condition, Reading};
use shortwire_model::names::Limiter;
use shortwire_model::run::Ending;
use shortwire_model::search::Search;
use shortwire_model::search::Trial;
use shortwire_model::units::{show_count, show_rate, show_share};

use search::Grade;

const DEFAULT_SLO: &str = "failure<0.1%";
/// A server that falls behind by more than this share of a trial's requests would drop them in a
/// longer one.
const MAX_ARREARS: f64 = 0.005;
/// Whatever the objectives allow, a rate that the generator missed by this share was not tried.
const MAX_MISSED: f64 = 0.02;
/// No stall explains a shortfall of this share.
const OVERLOAD: f64 = 0.15;
/// So few failures say nothing of why a trial was slow.
const NEGLIGIBLE_FAILURE: f64 = 0.001;
const SATURATED: f64 = 0.95;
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

fn is_about_failure(slo: &Condition) -> bool {
    matches!(slo.metric.path()[..], ["failure" | "loss"])
}

fn judge(outcome: &Outcome, rate_per_s: f64, slos: &[Condition]) -> (Trial, Grade, Limiter) {
    let (run, counts) = (&outcome.run, outcome.run.figures.counts);
    let missed = run.generator.missed.unwrap_or(0);
    let failure = run.weighted_failure_of_due();
    let check = |slo: &Condition| match is_about_failure(slo) {
        true => slo.check_as_goal(failure.map_or(Reading::Missing, Reading::Value)),
        false => slo.check_as_goal(outcome.reading(&slo.metric)),
    };
    let (unmet, arrears) = (slos.iter().find(|slo| !check(slo).holds), outcome.arrears());
    // An objective on loss is judged by all that failed, of which some may never have been lost.
    let explain = |slo: &Condition| match (slo.metric.path().as_slice(), failure) {
        (["loss"], Some(share)) if counts.lost < counts.failures() + missed => format!(
            "{} failed ({} lost, {} refused, {} never sent)",
            show_share(share),
            show_count(counts.lost),
            show_count(counts.refused),
            show_count(counts.send_errors + missed)
        ),
        _ => check(slo).explanation,
    };
    let fault = (unmet.map(explain))
        .or_else(|| {
            outcome
                .ends_in_outage
                .then(|| "it ended in an outage".into())
        })
        .or_else(|| {
            (arrears > MAX_ARREARS).then(|| {
                format!(
                    "the replies fell behind the requests by {}",
                    show_share(arrears)
                )
            })
        })
        .or_else(|| {
            (missed as f64 > MAX_MISSED * counts.attempts() as f64).then(|| {
                let held_back = "full buffers or lost connections kept requests from being sent";
                if outcome.was_held_back() {
                    held_back
                } else {
                    "the generator fell behind"
                }
                .into()
            })
        });
    let grade = match fault {
        None => Grade::Passed,
        Some(_) if failure.unwrap_or(1.0).max(arrears) > OVERLOAD => Grade::Overloaded,
        Some(_) => Grade::Failed,
    };
    // Full buffers and refused connections are the server's doing, though they keep a request from
    // being sent.
    let forced = run
        .send_errors_by_reason
        .get("connection_refused")
        .unwrap_or(&0)
        + if outcome.was_held_back() { missed } else { 0 };
    let dropped_here = run.generator.drops.values().sum::<u64>().min(counts.lost);
    let ours = (missed + counts.send_errors + dropped_here).saturating_sub(forced);
    let is_ours = match failure {
        Some(..=NEGLIGIBLE_FAILURE)
            if !slos
                .iter()
                .any(|slo| is_about_failure(slo) && !check(slo).holds) =>
        {
            run.generator.busy >= Some(SATURATED) && arrears <= MAX_ARREARS
        }
        _ => 2 * ours >= counts.failures() + missed,
    };
    let trial = Trial {
        rate_per_s,
        transactions_per_s: outcome.served_per_s(),
        counts,
        failure,
        rtt_ns: run.figures.rtt_ns.clone(),
        response_ns: run.figures.response_ns.clone(),
        fault,
    };
    (
        trial,
        grade,
        if is_ours {
            Limiter::Generator
        } else {
            Limiter::Server
        },
    )
}

/// Who failed the nearest few trials above `rate`. A single one may have met a stall on either
/// side.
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
    let exceptions = [
        failed.map(|rate| {
            format!(
                "a trial failed at only {} a second, though that rate passed when repeated",
                show_rate(rate)
            )
        }),
        passed.map(|rate| format!("a trial passed at as much as {} a second", show_rate(rate))),
    ];
    let exceptions: Vec<String> = exceptions.into_iter().flatten().collect();
    (!exceptions.is_empty()).then(|| {
        format!(
            "The limit is not sharp: {}. A longer {DURATION} gives a steadier result.",
            exceptions.join(", and ")
        )
    })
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
    let mut search = Search {
        slo: slos.iter().map(|slo| slo.text().into()).collect(),
        confirmations: search::CONFIRMATIONS,
        ..Search::default()
    };
    let mut last = trials.run(None)?;
    let is_cut_short = |outcome: &Outcome| {
        matches!(
            outcome.run.ended,
            Ending::Interrupted | Ending::Disconnected
        ) || outcome.run.partial
    };
    // A slow server may need longer than the timeout for a full window. The search then starts at
    // its lowest rate.
    let has_recovered = (last.is_swamped() || last.ends_in_outage)
        && !is_cut_short(&last)
        && trials.settle().is_ok();
    let is_usable = has_recovered || (last.run.error.is_none() && !is_cut_short(&last));
    let Some(estimate) = last.run.figures.transactions_per_s.filter(|_| is_usable) else {
        last.run
            .error
            .get_or_insert("the search was interrupted.".into());
        last.run.search = Some(search);
        return Ok(last);
    };
    let lowest = (FEWEST_REQUESTS / trial_duration.as_secs_f64()).max(1.0);
    // Who was to blame at each rate that failed, and the latest trial at each rate that may be the
    // result.
    let mut limits: Vec<(f64, Limiter)> = Vec::new();
    let mut confirming: Vec<(f64, Outcome)> = Vec::new();
    let mut searching = search::Search::new(lowest, |rate: f64| {
        last = trials.run(Some(rate))?;
        if is_cut_short(&last) {
            return Err(Error::failed(
                last.run
                    .error
                    .take()
                    .unwrap_or("the search was interrupted.".into()),
            ));
        }
        let (trial, grade, limiter) = judge(&last, rate, &slos);
        trials.report(&trial, &last);
        search.trials.push(trial);
        let latest = search.trials.iter().rev();
        let passes = latest
            .take_while(|trial| trial.rate_per_s == rate && trial.fault.is_none())
            .count();
        if passes >= search::CONFIRMATIONS {
            confirming.retain(|(other, _)| *other != rate);
            confirming.push((rate, last.clone()));
        }
        if grade != Grade::Passed {
            limits.push((rate, limiter));
            trials.settle().map_err(|error| {
                let rate = show_rate(rate);
                Error::failed(format!(
                    "the server stopped answering at {rate} requests a second: {error}"
                ))
            })?;
        }
        Ok(grade)
    });
    let ending = searching.run(START * estimate);
    let range = searching.range();
    let was_interrupted = last.run.ended == Ending::Interrupted;

    if let Some((_, outcome)) = confirming
        .into_iter()
        .find(|(rate, _)| Some(*rate) == range.map(|[low, _]| low))
    {
        last = outcome;
    }
    let run = &mut last.run;
    match (range, ending) {
        (Some(range @ [low, _]), ending) => {
            run.limited_by = Some(limiter_above(low, limits));
            run.max_rate_per_s = Some(low);
            match ending {
                Ok(()) => run.notes.extend(unsteadiness(&search.trials, range)),
                Err(_) if was_interrupted => {
                    run.notes.push(
                        "The search was interrupted before it had checked the lower rates.".into(),
                    );
                }
                Err(error) => run.error = Some(error.to_string()),
            }
            search.range_per_s = Some(range);
        }
        (None, Ok(())) => {
            let fault = search
                .trials
                .last()
                .and_then(|trial| trial.fault.as_deref())
                .unwrap_or_default();
            run.error = Some(format!(
                "no rate down to {} a second met {} in {} trials in a row. In the last trial, \
                 {fault}.",
                show_rate(
                    search
                        .trials
                        .last()
                        .map_or(lowest, |trial| trial.rate_per_s)
                ),
                search.slo.join(" and "),
                search.confirmations
            ));
        }
        (None, Err(error)) => run.error = Some(error.to_string()),
    }
    run.search = Some(search);
    Ok(last)
}
