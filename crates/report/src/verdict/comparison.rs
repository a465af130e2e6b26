//! What an experiment comes down to: its winner, its loser, or why it has neither.

use shortwire_model::compare::{Comparison, Contrast, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::names::{Better, Verdict};

use super::Summary;
use crate::words::{self, change, metric_name, quantity};

/// A comparison that has a baseline and at least one other variant.
struct Results<'a> {
    comparison: &'a Comparison,
    baseline: &'a Variant,
    others: &'a [Variant],
    metric: Metric,
    /// The metric as a reader would say it.
    what: String,
}

impl Results<'_> {
    fn with(&self, verdict: Verdict) -> impl Iterator<Item = &Variant> {
        self.others
            .iter()
            .filter(move |variant| variant.main_contrast().verdict == Some(verdict))
    }

    /// The variant with this verdict that changed most.
    fn largest(&self, verdict: Verdict) -> Option<&Variant> {
        let size = |variant: &Variant| match variant.main_contrast().ratio {
            Some(ratio) => ratio.ln().abs(),
            None => f64::MAX,
        };
        self.with(verdict)
            .max_by(|a, b| size(a).total_cmp(&size(b)))
    }

    /// Of the variants that beat the baseline, the one with the best value.
    fn best(&self) -> Option<&Variant> {
        let sign = if self.comparison.better == Better::Lower {
            1.0
        } else {
            -1.0
        };
        let cost = |variant: &Variant| sign * variant.value.unwrap_or(0.0);
        self.others
            .iter()
            .filter(|variant| variant.contrast.verdict == Some(Verdict::Better))
            .min_by(|a, b| cost(a).total_cmp(&cost(b)))
    }

    fn sentence(&self, variant: &Variant, contrast: &Contrast, versus: &str) -> String {
        let verdict = contrast.verdict.unwrap_or_default();
        let mut text = format!("\"{}\" is {verdict} than \"{versus}\"", variant.name);
        let [change, interval] = change(contrast, &self.metric);
        if change != "-" {
            text += &format!(": {change} the {} ({interval})", self.what);
        }
        text.push('.');
        for flag in &contrast.flags {
            text += &format!(" It also {flag}.");
        }
        let gaps: usize = self
            .comparison
            .variants
            .iter()
            .filter(|side| side.name == variant.name || side.name == versus)
            .map(Variant::rounds_without_value)
            .sum();
        if gaps > 0 {
            text += &format!(
                " The figures leave out {} with no value, which the verdict counts as the worst.",
                quantity(gaps, "trial")
            );
        }
        text
    }

    /// A variant against the step before it, or against the baseline if it is no step.
    fn step(&self, variant: &Variant) -> String {
        let versus = words::versus(variant, self.baseline);
        self.sentence(variant, variant.main_contrast(), versus)
    }

    fn with_winner(&self, best: &Variant) -> Summary {
        let mut text = self.sentence(best, &best.contrast, &self.baseline.name);
        // In a ladder, the steps below it may have made all the gain.
        if let Some(step) = &best.step
            && step.versus != self.baseline.name
        {
            text += &format!(
                " That includes the steps before it. Against \"{}\" alone: {}.",
                step.versus,
                words::judgement(&step.contrast)
            );
        }
        let worst = self.largest(Verdict::Worse);
        if let Some(worst) = worst
            && worst.name != best.name
        {
            text += &format!(" {}", self.step(worst));
        }
        if best.contrast.flags.is_empty() && worst.is_none() {
            Summary::good(text)
        } else {
            Summary::plain(text)
        }
    }

    /// What went wrong, although no step is better or worse.
    fn problem(&self) -> Option<String> {
        let what = &self.what;
        // Steps that are each too small to count can add up.
        for variant in self.others.iter().rev() {
            if variant.contrast.verdict == Some(Verdict::Worse) {
                return Some(self.sentence(variant, &variant.contrast, &self.baseline.name));
            }
        }
        for variant in &self.comparison.variants {
            if variant.rounds_without_value() > 0 {
                let rounds = quantity(variant.rounds_without_value(), "round");
                let why = if variant.failure.is_some_and(|share| share > 0.0) {
                    ", since too many requests failed"
                } else {
                    ""
                };
                return Some(format!(
                    "There is no verdict: {rounds} of \"{}\" gave no {what}{why}.",
                    variant.name
                ));
            }
        }
        for variant in self.others {
            if let Some(flag) = variant.main_contrast().flags.first() {
                return Some(format!(
                    "No difference in the {what} has shown, but \"{}\" {flag}.",
                    variant.name
                ));
            }
        }
        None
    }

    fn no_difference(&self) -> String {
        let what = &self.what;
        let margin = format!("{}%", (1e4 * self.comparison.margin).round() / 100.0);
        if self.with(Verdict::Same).count() == self.others.len() {
            return format!(
                "No difference: the {what} changes by less than {margin} of its value{}.",
                words::smallest_change(&self.metric)
            );
        }
        let mut text = format!(
            "No difference in the {what} has shown, but the rounds vary too much to rule out one \
             of {margin} or more."
        );
        let more_rounds = self
            .with(Verdict::Unclear)
            .filter_map(|variant| variant.main_contrast().more_rounds)
            .max();
        if let Some(more) = more_rounds {
            text += &format!(" About {} may settle it.", quantity(more, "more round"));
        }
        text
    }
}

pub fn summary(comparison: &Comparison) -> Summary {
    let (baseline, others) = match comparison.variants.split_first() {
        Some((baseline, others)) if !others.is_empty() => (baseline, others),
        _ => return Summary::plain("Nothing was compared.".into()),
    };
    let results = Results {
        comparison,
        baseline,
        others,
        metric: Metric::named(&comparison.metric),
        what: metric_name(&comparison.metric),
    };
    if let Some(best) = results.best() {
        return results.with_winner(best);
    }
    match (
        results.largest(Verdict::Worse),
        results.largest(Verdict::Better),
    ) {
        (Some(worse), Some(better)) => {
            Summary::plain(format!("{} {}", results.step(worse), results.step(better)))
        }
        (None, Some(better)) => Summary::good(results.step(better)),
        (Some(worse), None) => Summary::bad(results.step(worse)),
        (None, None) => match results.problem() {
            Some(problem) => Summary::bad(problem),
            None => Summary::plain(results.no_difference()),
        },
    }
}
