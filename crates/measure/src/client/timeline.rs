//! A run's figures over time, in a number of points that grows only with the logarithm of its
//! length.

use shortwire_model::counts::Counts;
use shortwire_model::run::{Interval, Moment};

use crate::distribution::Distribution;
use crate::tally::{Shape, Tally, per_s};

/// After each so many moments, one takes in twice as many intervals.
const MOMENTS_PER_DOUBLING: usize = 200;

pub struct Timeline {
    pub moments: Vec<Moment>,
    /// These belong to the moment that is being gathered.
    intervals: usize,
    duration_ns: u64,
    counts: Counts,
    rtt: Distribution,
}

impl Timeline {
    pub fn new(shape: &Shape) -> Self {
        let rtt = Distribution::new(shape.highest_ns);
        Self {
            moments: Vec::new(),
            intervals: 0,
            duration_ns: 0,
            counts: Counts::default(),
            rtt,
        }
    }

    pub fn add(&mut self, interval: &Interval, samples: &Tally, is_last: bool) {
        self.intervals += 1;
        self.duration_ns += interval.figures.duration_ns;
        self.counts += samples.counts;
        samples.rtt.add_to(&mut self.rtt);
        if self.intervals == 1 << (self.moments.len() / MOMENTS_PER_DOUBLING) || is_last {
            self.close(interval.start_ns + interval.figures.duration_ns);
        }
    }

    fn close(&mut self, end_ns: u64) {
        let duration_ns = std::mem::take(&mut self.duration_ns);
        let counts = std::mem::take(&mut self.counts);
        let rtt = self.rtt.summary(&[]);
        self.moments.push(Moment {
            start_ns: end_ns - duration_ns,
            duration_ns,
            transactions_per_s: per_s(counts.received, duration_ns).filter(|_| counts.is_settled()),
            failure: counts.failure(),
            p50_ns: rtt.as_ref().map(|rtt| rtt.p50),
            p99_ns: rtt.as_ref().map(|rtt| rtt.p99),
            max_ns: rtt.as_ref().map(|rtt| rtt.max),
        });
        self.rtt.clear();
        self.intervals = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_few_moments_that_cover_all_of_it() {
        let shape = Shape {
            highest_ns: 4000,
            ..Shape::default()
        };
        let mut timeline = Timeline::new(&shape);
        for second in 0..3001 {
            let mut tally = Tally::new(&shape);
            tally.rtt.record(0, second + 1, false);
            let interval = Interval {
                version: 1,
                start_ns: second * 10,
                figures: tally.figures(&shape, 10, 10),
            };
            timeline.add(&interval, &tally, second == 3000);
        }
        assert_eq!(timeline.moments.len(), 801);
        assert_eq!(
            timeline
                .moments
                .iter()
                .map(|moment| moment.duration_ns)
                .sum::<u64>(),
            30_010
        );
        assert!(
            timeline
                .moments
                .iter()
                .all(|moment| moment.max_ns == Some((moment.start_ns + moment.duration_ns) / 10))
        );
    }
}
