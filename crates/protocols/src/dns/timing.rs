//! When the queries of a capture came.

use serde::{Deserialize, Serialize};

/// A clock that goes back further than this was set, or the file is several captures in a row.
const MOST_REORDERING_NS: u64 = 1_000_000_000;

/// The time of each query since the first. They never go back.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    offsets_ns: Vec<u64>,
    #[serde(skip)]
    latest_stamp_ns: Option<u64>,
}

impl Timing {
    pub fn push(&mut self, stamp_ns: u64) {
        let latest = self.latest_stamp_ns.get_or_insert(stamp_ns);
        let gap_ns = stamp_ns.saturating_sub(*latest);
        if gap_ns > 0 || *latest - stamp_ns > MOST_REORDERING_NS {
            *latest = stamp_ns;
        }
        self.offsets_ns
            .push(self.duration_ns().saturating_add(gap_ns));
    }

    /// From the first query to the last.
    pub fn duration_ns(&self) -> u64 {
        self.offsets_ns.last().copied().unwrap_or(0)
    }

    /// It is 0 for a capture whose queries all have one time.
    pub fn mean_gap_ns(&self) -> f64 {
        self.duration_ns() as f64 / self.offsets_ns.len().saturating_sub(1).max(1) as f64
    }

    /// The time from query `from` to the one `step` later, in mean gaps. The capture repeats one
    /// mean gap after its end.
    #[inline]
    pub fn gaps_between(&self, from: u64, step: u64) -> f64 {
        let count = self.offsets_ns.len() as u64;
        let (start, end) = (from % count, from % count + step);
        let offset_ns = |ordinal: u64| self.offsets_ns[(ordinal % count) as usize] as f64;
        let within = (offset_ns(end) - offset_ns(start)) / self.mean_gap_ns();
        (end / count * count) as f64 + within
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_survive_reordering_a_clock_that_is_set_back_and_repeating() {
        let mut timing = Timing::default();
        for ms in [5000, 5030, 5029, 5040, 1000, 1010] {
            timing.push(ms * 1_000_000);
        }
        let gaps: Vec<f64> = (0..7).map(|from| timing.gaps_between(from, 1)).collect();
        assert_eq!(gaps, [3.0, 0.0, 1.0, 0.0, 1.0, 1.0, 3.0]);
        assert_eq!(timing.gaps_between(2, 12), 12.0);
    }
}
