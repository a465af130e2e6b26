//! Gathers the workers' tallies into intervals. The total is the sum of the intervals, so the two
//! always agree.
//!
//! Each worker has two tallies. Once a second it swaps them and sends the full one here, and never
//! waits: while the collector is held up, say by a full pipe, the worker's interval just grows
//! longer.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::run::{Interval, Moment};

use super::timeline::Timeline;
use crate::tally::{Shape, Tally};

const INTERVAL_NS: u64 = 1_000_000_000;
/// The last interval takes in a remainder shorter than this.
const SHORTEST_NS: u64 = INTERVAL_NS / 10;

/// The samples behind an interval's figures.
pub struct Samples<'a>(pub(crate) &'a Tally);

struct Slice {
    worker: usize,
    tally: Box<Tally>,
    start: u64,
    end: u64,
    is_last: bool,
}

/// A worker's link to the collector.
pub struct Reporter {
    worker: usize,
    slices: SyncSender<Slice>,
    spares: Receiver<Box<Tally>>,
    start: u64,
    next_cut: u64,
    deadline: u64,
}

impl Reporter {
    /// Starts the intervals of a run that will send until `deadline`.
    pub fn begin(&mut self, now: u64, deadline: u64) {
        self.start = now;
        self.next_cut = now;
        self.deadline = deadline;
        self.plan_cut(now);
    }

    fn plan_cut(&mut self, now: u64) {
        self.next_cut += ((now - self.next_cut) / INTERVAL_NS + 1) * INTERVAL_NS;
        if self.next_cut + SHORTEST_NS > self.deadline {
            self.next_cut = u64::MAX;
        }
    }

    #[inline]
    pub fn next_cut(&self) -> u64 {
        self.next_cut
    }

    /// Ends an interval by swapping `tally` for an empty one. Returns false if none is back yet.
    #[cold]
    pub fn cut(&mut self, tally: &mut Box<Tally>, now: u64) -> bool {
        self.plan_cut(now);
        let Ok(spare) = self.spares.try_recv() else {
            return false;
        };
        self.send(std::mem::replace(tally, spare), now, false);
        true
    }

    pub fn finish(self, tally: Box<Tally>, end: u64) {
        self.send(tally, end, true);
    }

    fn send(&self, tally: Box<Tally>, end: u64, is_last: bool) {
        // The channel has room for every tally there is, and its receiver outlives the workers.
        let _ = self.slices.send(Slice {
            worker: self.worker,
            tally,
            start: self.start,
            end,
            is_last,
        });
    }
}

pub struct Collector {
    slices: Receiver<Slice>,
    spares: Vec<SyncSender<Box<Tally>>>,
}

impl Collector {
    pub fn new(workers: usize, shape: &Shape) -> (Self, Vec<Reporter>) {
        let (sender, slices) = sync_channel(2 * workers);
        let link = |worker| {
            let (spare_sender, spares) = sync_channel(1);
            let _ = spare_sender.send(Box::new(Tally::for_worker(shape)));
            let reporter = Reporter {
                worker,
                slices: sender.clone(),
                spares,
                start: 0,
                next_cut: u64::MAX,
                deadline: 0,
            };
            (spare_sender, reporter)
        };
        let (spares, reporters) = (0..workers).map(link).unzip();
        (Self { slices, spares }, reporters)
    }

    /// Shows each interval to `observe` until every worker has ended, and returns the total.
    pub fn run(
        self,
        shape: &Shape,
        mut observe: impl FnMut(&Interval, &Samples<'_>),
    ) -> (Tally, Vec<Moment>) {
        let mut timeline = Timeline::new(shape);
        let mut total = Tally::new(shape);
        let mut current = Tally::new(shape);
        let mut running = self.spares.len();
        // The emptied tallies of the workers that have reported for this interval.
        let mut held: Vec<(usize, Box<Tally>)> = Vec::with_capacity(running);
        let mut origin = None;
        // The present interval, from the origin.
        let (mut from, mut to) = (0, 0);
        for mut slice in self.slices {
            current.absorb(&mut slice.tally);
            let origin = *origin.get_or_insert(slice.start);
            to = to.max(slice.end.saturating_sub(origin));
            if slice.is_last {
                running -= 1;
                held.retain(|(worker, _)| *worker != slice.worker);
            } else {
                held.push((slice.worker, slice.tally));
            }
            if held.len() == running {
                for (worker, spare) in held.drain(..) {
                    // A worker that has ended no longer wants its spare.
                    let _ = self.spares[worker].send(spare);
                }
                let figures = current.figures(shape, to - from, to - from);
                let interval = Interval {
                    version: DOCUMENT_VERSION,
                    start_ns: from,
                    figures,
                };
                observe(&interval, &Samples(&current));
                timeline.add(&interval, &current, running == 0);
                total.absorb(&mut current);
                from = to;
            }
        }
        (total, timeline.moments)
    }
}
