//! What is usual for a port, so that nobody has to set a threshold.

use std::collections::VecDeque;

/// Ten minutes.
const MOST_SECONDS: usize = 600;

/// One figure of each recent second.
#[derive(Default)]
pub struct Usual(VecDeque<u64>);

impl Usual {
    pub fn note(&mut self, value: u64) {
        if self.0.len() == MOST_SECONDS {
            self.0.pop_front();
        }
        self.0.push_back(value);
    }

    /// `None` until it knows `fewest` seconds.
    pub fn percentile(&self, percent: usize, fewest: usize) -> Option<u64> {
        let mut values: Vec<u64> = self.0.iter().copied().collect();
        let last = values
            .len()
            .checked_sub(1)
            .filter(|last| last + 1 >= fewest)?;
        Some(*values.select_nth_unstable(last * percent / 100).1)
    }
}
