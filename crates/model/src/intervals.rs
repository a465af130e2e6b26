//! What is known of a run that was killed: the intervals that its `--jsonl` had by then.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::DOCUMENT_VERSION;
use crate::counts::Counts;
use crate::run::{Interval, Moment};

/// At this many points, the timeline's neighbours are joined.
const MOST_MOMENTS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Intervals {
    pub version: u32,
    pub duration_ns: u64,
    pub counts: Counts,
    pub max_rtt_ns: Option<u64>,
    /// Where a point covers several seconds, its times are those of the slowest.
    pub timeline: Vec<Moment>,
}

/// Gathers intervals, in memory that doesn't grow with their number.
#[derive(Default)]
pub struct Gatherer {
    points: Vec<Point>,
    /// How often the points have been joined in pairs.
    doublings: u32,
}

#[derive(Clone)]
struct Point {
    intervals: u64,
    counts: Counts,
    moment: Moment,
}

impl Point {
    /// `None` if there are no points.
    fn joining(points: &[Self]) -> Option<Self> {
        let (first, rest) = points.split_first()?;
        let mut joined = first.clone();
        for later in rest {
            joined.absorb(later);
        }
        Some(joined)
    }

    fn absorb(&mut self, later: &Self) {
        self.intervals += later.intervals;
        self.counts += later.counts;
        let moment = &mut self.moment;
        let later = &later.moment;
        moment.duration_ns += later.duration_ns;
        moment.transactions_per_s = (moment.duration_ns > 0)
            .then(|| 1e9 * self.counts.received as f64 / moment.duration_ns as f64);
        moment.failure = self.counts.failure();
        moment.p50_ns = moment.p50_ns.max(later.p50_ns);
        moment.p99_ns = moment.p99_ns.max(later.p99_ns);
        moment.max_ns = moment.max_ns.max(later.max_ns);
    }
}

impl Gatherer {
    pub fn add(&mut self, interval: &Interval) {
        let figures = &interval.figures;
        let rtt = figures.rtt_ns.as_ref();
        let moment = Moment {
            start_ns: interval.start_ns,
            duration_ns: figures.duration_ns,
            transactions_per_s: figures.transactions_per_s,
            failure: figures.failure,
            p50_ns: rtt.map(|rtt| rtt.p50),
            p99_ns: rtt.map(|rtt| rtt.p99),
            max_ns: rtt.map(|rtt| rtt.max),
        };
        let point = Point {
            intervals: 1,
            counts: figures.counts,
            moment,
        };
        match self.points.last_mut() {
            Some(last) if last.intervals < 1 << self.doublings => last.absorb(&point),
            _ => self.points.push(point),
        }
        if self.points.len() > MOST_MOMENTS {
            self.join_pairs();
        }
    }

    fn join_pairs(&mut self) {
        self.points = self.points.chunks(2).filter_map(Point::joining).collect();
        self.doublings += 1;
    }

    /// `None` if it has had no interval.
    pub fn finish(self) -> Option<Intervals> {
        let whole = Point::joining(&self.points)?;
        Some(Intervals {
            version: DOCUMENT_VERSION,
            duration_ns: whole.moment.duration_ns,
            counts: whole.counts,
            max_rtt_ns: whole.moment.max_ns,
            timeline: self.points.into_iter().map(|point| point.moment).collect(),
        })
    }
}

#[cfg(test)]
#[test]
fn a_month_of_intervals_keeps_its_counts_and_its_worst_second_in_few_points() {
    use crate::latency::Latency;
    use crate::run::Figures;

    let seconds = 30 * 86_400;
    let mut gatherer = Gatherer::default();
    for second in 0..seconds {
        let figures = Figures {
            duration_ns: 10,
            counts: Counts {
                sent: 3,
                received: 2,
                lost: 1,
                ..Counts::default()
            },
            rtt_ns: Some(Latency {
                max: if second == 77_777 { 900 } else { 5 },
                ..Latency::default()
            }),
            ..Figures::default()
        };
        gatherer.add(&Interval {
            version: 1,
            start_ns: 10 * second,
            figures,
        });
    }
    let whole = gatherer.finish().unwrap();
    assert_eq!(
        (whole.counts.lost, whole.duration_ns, whole.max_rtt_ns),
        (seconds, 10 * seconds, Some(900))
    );
    assert!((MOST_MOMENTS / 2..=MOST_MOMENTS).contains(&whole.timeline.len()));
}
