//! A run's figures over time, in a number of points that grows only with the logarithm of its length.

use shortwire_model::run::{Figures, Interval, Moment};

use crate::tally::{Shape, Tally};

/// After each so many moments, one takes in twice as many intervals.
const MOMENTS_PER_DOUBLING: usize = 200;

#[derive(Default)]
pub struct Timeline {
    pub moments: Vec<Moment>,
    /// The moment that is being gathered: its start, its number of intervals, and their samples.
    open: Option<(u64, usize, Tally)>,
}

fn moment(start_ns: u64, figures: &Figures) -> Moment {
    let rtt = figures.rtt_ns.as_ref();
    Moment {
        start_ns,
        duration_ns: figures.duration_ns,
        transactions_per_s: figures.transactions_per_s,
        failure: figures.failure,
        p50_ns: rtt.map(|rtt| rtt.p50),
        p99_ns: rtt.map(|rtt| rtt.p99),
        max_ns: rtt.map(|rtt| rtt.max),
    }
}

impl Timeline {
    pub fn add(&mut self, interval: &Interval, samples: &Tally, shape: &Shape, is_last: bool) {
        let wanted = 1 << (self.moments.len() / MOMENTS_PER_DOUBLING);
        if wanted == 1 {
            return self.moments.push(moment(interval.start_ns, &interval.figures));
        }
        let (start_ns, intervals, tally) =
            self.open.get_or_insert_with(|| (interval.start_ns, 0, Tally::new(shape)));
        tally.absorb(&mut samples.clone());
        *intervals += 1;
        if *intervals == wanted || is_last {
            let duration_ns = interval.start_ns + interval.figures.duration_ns - *start_ns;
            self.moments.push(moment(*start_ns, &tally.figures(shape, duration_ns, duration_ns)));
            self.open = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_few_moments_that_cover_all_of_it() {
        let shape = Shape { highest_ns: 4000, ..Shape::default() };
        let mut timeline = Timeline::default();
        for second in 0..3001 {
            let mut tally = Tally::new(&shape);
            tally.rtt.record(second + 1, false);
            let interval =
                Interval { version: 1, start_ns: second * 10, figures: tally.figures(&shape, 10, 10) };
            timeline.add(&interval, &tally, &shape, second == 3000);
        }
        assert_eq!(timeline.moments.len(), 801);
        assert_eq!(timeline.moments.iter().map(|moment| moment.duration_ns).sum::<u64>(), 30_010);
        assert!(
            timeline
                .moments
                .iter()
                .all(|moment| moment.max_ns == Some((moment.start_ns + moment.duration_ns) / 10))
        );
    }
}
