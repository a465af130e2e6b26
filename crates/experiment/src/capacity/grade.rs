//! Whether one trial of the search passed, and if not, why and through whose fault.

use shortwire_measure::client::Outcome;
use shortwire_model::checked::Checked;
use shortwire_model::condition::{Condition, Reading};
use shortwire_model::names::Limiter;
use shortwire_model::search::Trial;
use shortwire_model::units::{show_count, show_share};

use super::search::Grade;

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

pub fn is_about_failure(slo: &Condition) -> bool {
    matches!(slo.metric.path()[..], ["failure" | "loss"])
}

pub struct Graded {
    pub trial: Trial,
    pub grade: Grade,
    /// Who is to blame, if the trial failed.
    pub limiter: Limiter,
}

struct Grader<'a> {
    outcome: &'a Outcome,
    slos: &'a [Condition],
    /// The requests that were due, and never attempted.
    missed: u64,
    /// The share of the due requests that failed, the missed ones too.
    failure: Option<f64>,
}

impl Grader<'_> {
    fn check(&self, slo: &Condition) -> Checked {
        let reading = if is_about_failure(slo) {
            self.failure.map_or(Reading::Missing, Reading::Value)
        } else {
            self.outcome.reading(&slo.metric)
        };
        slo.check_as_goal(reading)
    }

    fn explain(&self, unmet: &Condition) -> String {
        let counts = self.outcome.run.figures.counts;
        // An objective on loss is judged by all that failed, of which some may never have been
        // lost.
        if unmet.metric.path() == ["loss"]
            && let Some(share) = self.failure
            && counts.lost < counts.failures() + self.missed
        {
            return format!(
                "{} failed ({} lost, {} refused, {} never sent)",
                show_share(share),
                show_count(counts.lost),
                show_count(counts.refused),
                show_count(counts.send_errors + self.missed)
            );
        }
        self.check(unmet).explanation
    }

    /// Why the trial failed, if it did.
    fn fault(&self) -> Option<String> {
        let outcome = self.outcome;
        if let Some(unmet) = self.slos.iter().find(|slo| !self.check(slo).holds) {
            return Some(self.explain(unmet));
        }
        if outcome.ends_in_outage {
            return Some("it ended in an outage".into());
        }
        if outcome.arrears() > MAX_ARREARS {
            let arrears = show_share(outcome.arrears());
            return Some(format!("the replies fell behind the requests by {arrears}"));
        }
        let attempts = outcome.run.figures.counts.attempts();
        if self.missed as f64 > MAX_MISSED * attempts as f64 {
            let cause = if outcome.was_held_back() {
                "full buffers or lost connections kept requests from being sent"
            } else {
                "the generator fell behind"
            };
            return Some(cause.into());
        }
        None
    }

    /// The requests that failed through the generator's own fault.
    fn failures_of_generator(&self) -> u64 {
        let run = &self.outcome.run;
        let counts = run.figures.counts;
        // Full buffers and refused connections are the server's doing, though they keep a request
        // from being sent.
        let refused = run.send_errors_by_reason.get("connection_refused");
        let held_back = if self.outcome.was_held_back() {
            self.missed
        } else {
            0
        };
        let forced = refused.unwrap_or(&0) + held_back;
        let dropped_here = run.generator.drops.values().sum::<u64>().min(counts.lost);
        (self.missed + counts.send_errors + dropped_here).saturating_sub(forced)
    }

    fn limiter(&self) -> Limiter {
        let run = &self.outcome.run;
        let failed_little = self
            .failure
            .is_some_and(|share| share <= NEGLIGIBLE_FAILURE);
        let mut on_failure = self.slos.iter().filter(|slo| is_about_failure(slo));
        let was_only_slow = failed_little && on_failure.all(|slo| self.check(slo).holds);
        let is_generator = if was_only_slow {
            let is_saturated = run.generator.busy.is_some_and(|busy| busy >= SATURATED);
            is_saturated && self.outcome.arrears() <= MAX_ARREARS
        } else {
            2 * self.failures_of_generator() >= run.figures.counts.failures() + self.missed
        };
        if is_generator {
            Limiter::Generator
        } else {
            Limiter::Server
        }
    }
}

pub fn grade(outcome: &Outcome, rate_per_s: f64, slos: &[Condition]) -> Graded {
    let run = &outcome.run;
    let failure = run.weighted_failure_of_due();
    let grader = Grader {
        outcome,
        slos,
        missed: run.generator.missed.unwrap_or(0),
        failure,
    };
    let fault = grader.fault();
    let shortfall = failure.unwrap_or(1.0).max(outcome.arrears());
    let grade = match fault {
        None => Grade::Passed,
        Some(_) if shortfall > OVERLOAD => Grade::Overloaded,
        Some(_) => Grade::Failed,
    };
    let trial = Trial {
        rate_per_s,
        transactions_per_s: outcome.served_per_s(),
        counts: run.figures.counts,
        failure,
        rtt_ns: run.figures.rtt_ns.clone(),
        response_ns: run.figures.response_ns.clone(),
        fault,
    };
    Graded {
        trial,
        grade,
        limiter: grader.limiter(),
    }
}
