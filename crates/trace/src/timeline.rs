//! Divides one message's time among the steps, so that they always add up to the whole.

use std::collections::BTreeMap;

use shortwire_model::names::Side;
use shortwire_sys::trace::{Event, Task};

use crate::activity::Spent;
use crate::step::{Leg, SLOTS, Slot, Slots, Step};

/// One message's way.
#[derive(Clone, Debug)]
pub struct Sample {
    pub total_ns: u64,
    pub ns: [u64; SLOTS],
    cpus: [u16; SLOTS],
    /// The slots whose end was observed. The time of any other is in the next of these.
    pub seen: Slots,
    /// Who kept it waiting for a CPU longest.
    pub holder: Option<Holder>,
    pub socket: u64,
    /// The process that read it, or 0.
    pub process: u32,
    /// What the server's thread did, where the message took long enough for that to be known.
    pub handler: Option<Box<Handler>>,
}

#[derive(Clone, Debug, Default)]
pub struct Handler {
    pub until_read: Spent,
    pub until_reply: Spent,
    /// Whether it slept, or read or answered other requests, between this one's read and its
    /// reply.
    pub set_it_aside: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub task: Task,
    pub side: Side,
    pub ns: u64,
    /// The part of the wait for which no holder is known.
    pub unknown_ns: u64,
}

const NO_CPU: u16 = u16::MAX;

impl Sample {
    /// The CPU that a slot ended on.
    pub fn cpu(&self, slot: Slot) -> Option<u16> {
        Some(self.cpus[slot.0]).filter(|&cpu| cpu != NO_CPU)
    }
}

#[derive(Clone, Debug)]
pub struct Timeline {
    pub sample: Sample,
    start_ns: u64,
    /// Each observed slot, and when it ended.
    ends: Vec<(Slot, u64)>,
}

impl Timeline {
    pub fn new(start_ns: u64) -> Self {
        let sample = Sample {
            total_ns: 0,
            ns: [0; SLOTS],
            cpus: [NO_CPU; SLOTS],
            seen: Slots::default(),
            holder: None,
            socket: 0,
            process: 0,
            handler: None,
        };
        Self {
            sample,
            start_ns,
            ends: Vec::new(),
        }
    }

    pub fn end_ns(&self) -> u64 {
        self.start_ns + self.sample.total_ns
    }

    /// Ends `slot` at `ns`. A time before the last one can't belong to this message, and is left
    /// out.
    pub fn mark(&mut self, slot: Slot, ns: u64, cpu: Option<u16>) {
        if let Some(length) = ns.checked_sub(self.end_ns()) {
            self.sample.ns[slot.0] += length;
            self.sample.total_ns += length;
            self.sample.cpus[slot.0] = cpu.unwrap_or(NO_CPU);
            self.sample.seen.add(slot);
            self.ends.push((slot, ns));
        }
    }

    /// Moves up to `ns` from one slot to another, and returns how much that was.
    pub fn transfer(&mut self, ns: u64, from: Slot, to: Slot) -> u64 {
        let ns = ns.min(self.sample.ns[from.0]);
        self.sample.ns[from.0] -= ns;
        self.sample.ns[to.0] += ns;
        ns
    }

    /// Gives the time between two moments to `slot`, from whichever slots had it.
    pub fn carve(&mut self, from_ns: u64, to_ns: u64, slot: Slot) {
        let mut start = self.start_ns;
        for index in 0..self.ends.len() {
            let (owner, end) = self.ends[index];
            let overlap_ns = end.min(to_ns).saturating_sub(start.max(from_ns));
            self.transfer(overlap_ns, owner, slot);
            start = end;
        }
    }

    /// Gives `leg` the part of a thread's wait for its CPU that fell between two moments. `run`
    /// ended the wait, and `holds` has the `Held` events of that time.
    pub fn carve_wait<'a>(
        &mut self,
        run: &Event,
        holds: impl Iterator<Item = &'a Event>,
        from_ns: u64,
        to_ns: u64,
        leg: Leg,
    ) {
        let start = run.since_ns.max(from_ns);
        let end = run.ns.min(to_ns);
        if start >= end {
            return;
        }
        let woken = if run.wake.slept {
            run.wake.woken_ns.clamp(start, end)
        } else {
            start
        };
        self.carve(start, woken, leg.at(Step::Wakeup));
        self.carve(woken, end, leg.at(Step::ContextSwitch));
        self.sample.cpus[leg.at(Step::ContextSwitch).0] = run.cpu;

        let overlap =
            |since_ns: u64, until_ns: u64| until_ns.min(end).saturating_sub(since_ns.max(start));
        let mut held = BTreeMap::from([(run.task, overlap(run.wake.held_since_ns, run.ns))]);
        for hold in holds {
            if hold.cpu == run.cpu && hold.ns < run.ns && hold.thread != run.thread {
                *held.entry(hold.task).or_default() += overlap(hold.since_ns, hold.ns);
            }
        }
        let unknown_ns = (end - start).saturating_sub(held.values().sum());
        if let Some((task, ns)) = held.into_iter().max_by_key(|(_, ns)| *ns)
            && self
                .sample
                .holder
                .is_none_or(|holder| holder.ns + holder.unknown_ns < ns + unknown_ns)
        {
            self.sample.holder = Some(Holder {
                task,
                side: leg.at(Step::Wakeup).side(),
                ns,
                unknown_ns,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_steps_add_up_whatever_is_marked_and_carved(
            marks in prop::collection::vec(0..2000u64, 0..SLOTS),
            carvings in prop::collection::vec((0..2000u64, 0..2000u64, 0..SLOTS), 0..8),
        ) {
            let mut timeline = Timeline::new(100);
            for (slot, &ns) in marks.iter().enumerate() {
                timeline.mark(Slot(slot), ns, None);
            }
            for (from, to, slot) in carvings {
                timeline.carve(from, to, Slot(slot));
            }
            let whole = marks.into_iter().max().unwrap_or(0).saturating_sub(100);
            prop_assert_eq!(timeline.sample.ns.iter().sum::<u64>(), whole);
            prop_assert_eq!(timeline.sample.total_ns, whole);
        }
    }
}
