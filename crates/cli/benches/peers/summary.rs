//! What the tables say about the figures of several rounds.

use shortwire_experiment::statistics::{median, range};
use shortwire_model::units::show_rate;

pub struct Summary {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Summary {
    /// `None` if there are no values.
    pub fn of(values: &[f64]) -> Option<Self> {
        let [low, high] = range(values)?;
        Some(Self {
            median: median(values)?,
            low,
            high,
        })
    }

    /// The cells of the columns "Ratio" and "Range".
    pub fn ratio_cells(&self) -> String {
        format!("{:.2} | {:.2}-{:.2}", self.median, self.low, self.high)
    }
}

/// A rate, rounded to the nearest thousand.
pub fn show_rounded_rate(per_s: f64) -> String {
    show_rate((per_s / 1e3).round() * 1e3)
}
