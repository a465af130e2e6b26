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

#[derive(Clone, Copy, Debug)]
pub struct Judge {
    pub better: Better,
    pub margin: f64,
    pub is_share: bool,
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
    match values.iter().all(|&value| value > 0.0) {
        true => mean(
            &values
                .iter()
                .map(|value| (value / first).ln())
                .collect::<Vec<_>>(),
        )
        .map(|log| first * log.exp()),
        false => mean(values),
    }
}

impl Judge {
    pub fn risk(&self) -> f64 {
        (1.0 - CONFIDENCE) / self.family.max(1) as f64
    }

    /// `same` is the range of differences that don't matter.
    fn verdict(&self, [low, high]: [f64; 2], same: [f64; 2]) -> Verdict {
        match () {
            () if same[0] <= low && high <= same[1] => Verdict::Same,
            () if low <= 0.0 && 0.0 <= high => Verdict::Unclear,
            () if (low > 0.0) == (self.better == Better::Higher) => Verdict::Better,
            () => Verdict::Worse,
        }
    }

    fn of_values(&self, base: &[f64], other: &[f64]) -> Option<Contrast> {
        // Drift multiplies both sides of a round alike, so ratios are steady where differences are
        // not.
        let uses_ratios =
            !self.is_linear && !self.is_share && base.iter().chain(other).all(|&value| value > 0.0);
        let [xs, ys] = [base, other].map(|values| {
            values
                .iter()
                .map(|&value| if uses_ratios { value.ln() } else { value })
                .collect::<Vec<_>>()
        });
        let estimate = match self.is_paired {
            true => Estimate::of(&ys.iter().zip(&xs).map(|(y, x)| y - x).collect::<Vec<_>>())?,
            false => Estimate::of(&ys)?.minus(Estimate::of(&xs)?),
        };
        let level = if uses_ratios {
            centre(base)
        } else {
            mean(base)
        }?;
        let to_difference = |change: f64| {
            if uses_ratios {
                level * change.exp_m1()
            } else {
                change
            }
        };
        let slack =
            (self.margin * level.abs()).max(if self.is_share { NEGLIGIBLE_SHARE } else { 0.0 });
        let interval_of = |estimate: Estimate| {
            estimate
                .interval(self.risk())
                .map(|ends| ends.map(to_difference))
                .filter(|ends| ends[1].is_finite())
        };
        let judge = |estimate| {
            interval_of(estimate).map_or(Verdict::Unclear, |interval| {
                self.verdict(interval, [-slack, slack])
            })
        };
        // An interval of differences can reach further down than a count or a share can.
        let floor = if other.iter().all(|&value| value >= 0.0) {
            0.0
        } else {
            f64::MIN
        };
        let to_ratio = |difference: f64| (1.0 + difference / level).max(floor);
        let (difference, verdict, rounds) = (
            to_difference(estimate.mean),
            judge(estimate),
            base.len().min(other.len()),
        );
        let mut totals =
            std::iter::successors(Some(rounds + 1), |total| Some(total + 1 + total / 20))
                .take_while(|&total| total < MOST_ROUNDS);
        let settles = |total: &usize| {
            judge(estimate.scaled(*total as f64 / rounds as f64)) != Verdict::Unclear
        };
        Some(Contrast {
            difference: Some(difference),
            difference_interval: interval_of(estimate),
            ratio: (level > 0.0).then(|| to_ratio(difference)),
            ratio_interval: interval_of(estimate)
                .filter(|_| level > 0.0)
                .map(|ends| ends.map(to_ratio)),
            verdict: Some(verdict),
            more_rounds: (verdict == Verdict::Unclear && rounds > 1)
                .then(|| totals.find(settles))
                .flatten()
                .map(|total| total - rounds),
            flags: Vec::new(),
        })
    }

    /// Whether one side wins more rounds than chance would let it. It needs no figure for a round
    /// that was lost.
    fn sign_test(&self, base: &[Option<f64>], other: &[Option<f64>]) -> Verdict {
        let merit = |value: &Option<f64>| {
            value.map(|value| {
                if self.better == Better::Lower {
                    -value
                } else {
                    value
                }
            })
        };
        let count = |wanted| {
            base.iter()
                .zip(other)
                .filter(|(x, y)| merit(y).partial_cmp(&merit(x)) == Some(wanted))
                .count() as u64
        };
        let [wins, losses] = [Ordering::Greater, Ordering::Less].map(count);
        match Binomial::new(0.5, wins + losses) {
            Ok(chance) if self.is_paired && 2.0 * chance.cdf(wins.min(losses)) <= self.risk() => {
                if wins > losses {
                    Verdict::Better
                } else {
                    Verdict::Worse
                }
            }
            _ => Verdict::Unclear,
        }
    }

    /// A round with no value is worse than any that has one. Such rounds are left out of the
    /// figures, but not of the verdict.
    pub fn contrast(&self, base: &[Option<f64>], other: &[Option<f64>]) -> Contrast {
        let (xs, ys): (Vec<f64>, Vec<f64>) = match self.is_paired {
            true => base
                .iter()
                .zip(other)
                .filter_map(|(x, y)| x.zip(*y))
                .unzip(),
            false => (
                base.iter().flatten().copied().collect(),
                other.iter().flatten().copied().collect(),
            ),
        };
        let mut contrast = self.of_values(&xs, &ys).unwrap_or_default();
        let missing =
            |values: &[Option<f64>]| values.iter().filter(|value| value.is_none()).count();
        let (theirs, ours, verdict) = (
            missing(base),
            missing(other),
            contrast.verdict.unwrap_or_default(),
        );
        let is_empty =
            |gaps: usize, values: &[Option<f64>]| values.len() > 2 && gaps == values.len();
        let by_signs = self.sign_test(base, other);
        contrast.verdict = Some(match (theirs, ours) {
            (0, 0) => verdict,
            _ if by_signs == Verdict::Worse
                || (ours >= theirs && verdict == Verdict::Worse)
                || (theirs == 0 && is_empty(ours, other)) =>
            {
                Verdict::Worse
            }
            (_, 0)
                if by_signs == Verdict::Better
                    || verdict == Verdict::Better
                    || is_empty(theirs, base) =>
            {
                Verdict::Better
            }
            _ => Verdict::Unclear,
        });
        contrast.more_rounds = contrast.more_rounds.filter(|_| theirs + ours == 0);
        contrast
    }
}
