//! Summaries over rounds, and confidence intervals.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// A mean, with what its confidence interval needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub mean: f64,
    pub standard_error: f64,
    /// The degrees of freedom.
    pub freedom: f64,
}

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

impl Estimate {
    /// From fewer than two values it has no interval.
    pub fn of(values: &[f64]) -> Option<Self> {
        let mean = mean(values)?;
        let count = values.len() as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Some(Self {
            mean,
            standard_error: (squares / (count - 1.0) / count).sqrt(),
            freedom: count - 1.0,
        })
    }

    /// The difference of two independent means, by Welch's method.
    pub fn minus(self, other: Self) -> Self {
        let [ours, theirs] = [self, other].map(|estimate| estimate.standard_error.powi(2));
        let welch = (ours + theirs).powi(2)
            / (ours.powi(2) / self.freedom + theirs.powi(2) / other.freedom);
        let least = self.freedom.min(other.freedom);
        Self {
            mean: self.mean - other.mean,
            standard_error: (ours + theirs).sqrt(),
            freedom: if least < 1.0 { 0.0 } else { welch.max(least) },
        }
    }

    /// Student's, which misses the true mean with the probability `risk`.
    pub fn interval(self, risk: f64) -> Option<[f64; 2]> {
        let student = StudentsT::new(0.0, 1.0, self.freedom).ok()?;
        let half = student.inverse_cdf(1.0 - risk / 2.0) * self.standard_error;
        half.is_finite()
            .then_some([self.mean - half, self.mean + half])
    }

    /// What it would be from `factor` times as many values of the same kind.
    pub fn scaled(self, factor: f64) -> Self {
        Self {
            standard_error: self.standard_error / factor.sqrt(),
            freedom: (self.freedom + 1.0) * factor - 1.0,
            ..self
        }
    }
}

/// The median, or `None` of nothing.
pub fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(values.len() / 2)? + sorted[(values.len() - 1) / 2]) / 2.0)
}

/// The lowest and the highest, or `None` of nothing.
pub fn range(values: &[f64]) -> Option<[f64; 2]> {
    Some([
        values.iter().copied().reduce(f64::min)?,
        values.iter().copied().reduce(f64::max)?,
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_of_odd_even_and_empty_lists() {
        assert_eq!(
            (
                median(&[9.0, 1.0, 2.0]),
                median(&[4.0, 1.0, 2.0, 9.0]),
                median(&[])
            ),
            (Some(2.0), Some(3.0), None)
        );
        assert_eq!(range(&[2.0, 9.0, 1.0]), Some([1.0, 9.0]));
    }
}
