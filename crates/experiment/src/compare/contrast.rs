//! One variant against another. A round is the sample, never a packet: packets of one round share
//! its conditions.

use std::cmp::Ordering;

use shortwire_model::compare::Contrast;
use shortwire_model::names::{Better, Verdict};
use statrs::distribution::{Binomial, DiscreteCDF};

use crate::statistics::{Estimate, mean};

pub const CONFIDENCE: f64 = 0.95;
/// Shares that differ by less than this are the same, however large their ratio.
const NEGLIGIBLE_SHARE: f64 = 1e-4;
const MOST_ROUNDS: usize = 100_000;

/// The statistical test that gives a verdict.
#[derive(Clone, Copy, Debug)]
pub struct Judge {
    pub better: Better,
    /// A relative change within this counts as none.
    pub margin: f64,
    /// Whether the metric is a share, such as loss.
    pub is_share: bool,
    /// Whether the values at one index come from the same round. Those of saved runs don't.
    pub is_paired: bool,
    /// Whether to work on differences, as where some value is zero. Otherwise it takes ratios
    /// wherever it can.
    pub is_linear: bool,
    /// How many contrasts share the risk of a wrong verdict (Bonferroni's correction).
    pub family: usize,
}

/// The geometric mean where there is one, so that the ratio of two values is their paired ratio.
pub fn centre(values: &[f64]) -> Option<f64> {
    let first = *values.first()?;
    if !values.iter().all(|&value| value > 0.0) {
        return mean(values);
    }
    let logs: Vec<f64> = values.iter().map(|value| (value / first).ln()).collect();
    Some(first * mean(&logs)?.exp())
}

/// The scale on which a change from the baseline is estimated.
#[derive(Clone, Copy)]
struct Scale {
    is_logarithmic: bool,
    /// The baseline's mean, which is geometric on the logarithmic scale.
    level: f64,
}

impl Scale {
    fn transform(self, values: &[f64]) -> Vec<f64> {
        if self.is_logarithmic {
            values.iter().map(|value| value.ln()).collect()
        } else {
            values.to_vec()
        }
    }

    /// A change on this scale, in the metric's own unit.
    fn difference(self, change: f64) -> f64 {
        if self.is_logarithmic {
            self.level * change.exp_m1()
        } else {
            change
        }
    }
}

fn count_missing(values: &[Option<f64>]) -> usize {
    values.iter().filter(|value| value.is_none()).count()
}

/// Whether there were more than two rounds, and none has a value.
fn lost_every_round(values: &[Option<f64>]) -> bool {
    values.len() > 2 && count_missing(values) == values.len()
}

impl Judge {
    pub fn risk(&self) -> f64 {
        (1.0 - CONFIDENCE) / self.family.max(1) as f64
    }

    /// A value or a difference, with its sign set so that higher is better.
    pub fn merit(&self, value: f64) -> f64 {
        if self.better == Better::Lower {
            -value
        } else {
            value
        }
    }

    fn scale(&self, base: &[f64], other: &[f64]) -> Option<Scale> {
        // Drift multiplies both sides of a round alike, so ratios are steady where differences are
        // not.
        let are_positive = base.iter().chain(other).all(|&value| value > 0.0);
        let is_logarithmic = !self.is_linear && !self.is_share && are_positive;
        let level = if is_logarithmic {
            centre(base)?
        } else {
            mean(base)?
        };
        Some(Scale {
            is_logarithmic,
            level,
        })
    }

    fn estimate_change(&self, base: &[f64], other: &[f64]) -> Option<Estimate> {
        if self.is_paired {
            let changes: Vec<f64> = other.iter().zip(base).map(|(to, from)| to - from).collect();
            Estimate::of(&changes)
        } else {
            Some(Estimate::of(other)?.minus(Estimate::of(base)?))
        }
    }

    /// The confidence interval of the difference, in the metric's own unit.
    fn interval(&self, change: Estimate, scale: Scale) -> Option<[f64; 2]> {
        let [low, high] = change
            .interval(self.risk())?
            .map(|end| scale.difference(end));
        high.is_finite().then_some([low, high])
    }

    fn verdict(&self, change: Estimate, scale: Scale) -> Verdict {
        let Some([low, high]) = self.interval(change, scale) else {
            return Verdict::Unclear;
        };
        let least_slack = if self.is_share { NEGLIGIBLE_SHARE } else { 0.0 };
        let slack = (self.margin * scale.level.abs()).max(least_slack);
        if -slack <= low && high <= slack {
            Verdict::Same
        } else if low <= 0.0 && 0.0 <= high {
            Verdict::Unclear
        } else if (low > 0.0) == (self.better == Better::Higher) {
            Verdict::Better
        } else {
            Verdict::Worse
        }
    }

    /// How many more rounds would give a clear verdict, if the mean and the spread stayed the same.
    fn more_rounds(&self, change: Estimate, scale: Scale, rounds: usize) -> Option<usize> {
        let mut total = rounds + 1;
        while total < MOST_ROUNDS {
            let sharper = change.scaled(total as f64 / rounds as f64);
            if self.verdict(sharper, scale) != Verdict::Unclear {
                return Some(total - rounds);
            }
            total += 1 + total / 20;
        }
        None
    }

    fn of_values(&self, base: &[f64], other: &[f64]) -> Option<Contrast> {
        let scale = self.scale(base, other)?;
        let change = self.estimate_change(&scale.transform(base), &scale.transform(other))?;
        let difference = scale.difference(change.mean);
        let interval = self.interval(change, scale);
        let verdict = self.verdict(change, scale);
        let mut contrast = Contrast {
            difference: Some(difference),
            difference_interval: interval,
            verdict: Some(verdict),
            ..Contrast::default()
        };
        if scale.level > 0.0 {
            // An interval of differences can reach further down than a count or a share can.
            let is_never_negative = other.iter().all(|&value| value >= 0.0);
            let floor = if is_never_negative { 0.0 } else { f64::MIN };
            let to_ratio = |difference: f64| (1.0 + difference / scale.level).max(floor);
            contrast.ratio = Some(to_ratio(difference));
            contrast.ratio_interval = interval.map(|ends| ends.map(to_ratio));
        }
        let rounds = base.len().min(other.len());
        if verdict == Verdict::Unclear && rounds > 1 {
            contrast.more_rounds = self.more_rounds(change, scale, rounds);
        }
        Some(contrast)
    }

    /// Whether one side wins more rounds than chance would let it. It needs no figure for a round
    /// that was lost.
    fn sign_test(&self, base: &[Option<f64>], other: &[Option<f64>]) -> Verdict {
        let mut wins = 0;
        let mut losses = 0;
        for (&theirs, &ours) in base.iter().zip(other) {
            let order = match (ours, theirs) {
                (Some(ours), Some(theirs)) => self.merit(ours).partial_cmp(&self.merit(theirs)),
                (Some(_), None) => Some(Ordering::Greater),
                (None, Some(_)) => Some(Ordering::Less),
                (None, None) => None,
            };
            match order {
                Some(Ordering::Greater) => wins += 1,
                Some(Ordering::Less) => losses += 1,
                _ => {}
            }
        }
        let is_significant = self.is_paired
            && Binomial::new(0.5, wins + losses)
                .is_ok_and(|chance| 2.0 * chance.cdf(u64::min(wins, losses)) <= self.risk());
        if !is_significant {
            Verdict::Unclear
        } else if wins > losses {
            Verdict::Better
        } else {
            Verdict::Worse
        }
    }

    /// The verdict where some rounds have no value. `by_values` is that of the other rounds.
    fn verdict_with_gaps(
        &self,
        base: &[Option<f64>],
        other: &[Option<f64>],
        by_values: Verdict,
    ) -> Verdict {
        let base_gaps = count_missing(base);
        let other_gaps = count_missing(other);
        let by_signs = self.sign_test(base, other);
        let is_worse = by_signs == Verdict::Worse
            || (by_values == Verdict::Worse && other_gaps >= base_gaps)
            || (base_gaps == 0 && lost_every_round(other));
        let looks_better =
            by_signs == Verdict::Better || by_values == Verdict::Better || lost_every_round(base);
        if is_worse {
            Verdict::Worse
        } else if looks_better && other_gaps == 0 {
            Verdict::Better
        } else {
            Verdict::Unclear
        }
    }

    /// A round with no value is worse than any that has one. Such rounds are left out of the
    /// figures, but not of the verdict.
    pub fn contrast(&self, base: &[Option<f64>], other: &[Option<f64>]) -> Contrast {
        let (base_values, other_values): (Vec<f64>, Vec<f64>) = if self.is_paired {
            let rounds = base.iter().zip(other);
            rounds.filter_map(|(base, other)| base.zip(*other)).unzip()
        } else {
            let present = |values: &[Option<f64>]| values.iter().flatten().copied().collect();
            (present(base), present(other))
        };
        let mut contrast = self
            .of_values(&base_values, &other_values)
            .unwrap_or_default();
        let mut verdict = contrast.verdict.unwrap_or_default();
        if count_missing(base) + count_missing(other) > 0 {
            verdict = self.verdict_with_gaps(base, other, verdict);
            contrast.more_rounds = None;
        }
        contrast.verdict = Some(verdict);
        contrast
    }
}
