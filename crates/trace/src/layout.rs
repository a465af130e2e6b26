//! Decides which steps make up each stage, from what the probes really saw.

use std::ops::RangeInclusive;

use shortwire_model::names::{Group, Side};

use crate::step::{Slot, Slots, Step};
use crate::timeline::Sample;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: &'static str,
    pub side: Side,
    pub group: Group,
    pub slots: Vec<Slot>,
}

impl Column {
    fn new(slots: Vec<Slot>) -> Self {
        let first = slots[0];
        let last = slots[slots.len() - 1];
        let leading = [
            Step::Network,
            Step::Application,
            Step::Wakeup,
            Step::SocketQueue,
        ]
        .into_iter()
        .find(|&step| slots.iter().any(|slot| slot.step() == step));
        let (name, group) = match (leading, first.step(), last.step()) {
            _ if slots.len() == 1 => (last.step().name(), last.step().group()),
            (Some(Step::Network), ..) => ("network", Group::Network),
            // On a server, a run of steps that includes the application is named after it.
            (Some(Step::Application), ..) if first.side() == Side::Server => {
                ("application", Group::Application)
            }
            (_, Step::Softirq | Step::IpInput, _) => ("receive", Group::Receive),
            (_, _, Step::IpOutput) => ("send", Group::Send),
            (leading, _, last) => {
                let step = leading.unwrap_or(last);
                (step.name(), step.group())
            }
        };
        Self {
            name,
            group,
            side: if name == "network" {
                Side::Network
            } else {
                last.side()
            },
            slots,
        }
    }

    pub fn ns(&self, sample: &Sample) -> u64 {
        self.slots.iter().map(|slot| sample.ns[slot.0]).sum()
    }
}

pub struct Layout {
    pub columns: Vec<Column>,
    /// What a sample must have seen to be divided this way.
    required: Slots,
}

impl Layout {
    /// A step's end counts as observed if most `samples` have it. Each of `carved` is a stage whose
    /// time was taken out of the others.
    pub fn new(path: RangeInclusive<Slot>, carved: &[Vec<Slot>], samples: &[Sample]) -> Self {
        let slots = || (path.start().0..=path.end().0).map(Slot);
        let is_common = |slot: &Slot| {
            let seen = samples.iter().filter(|sample| sample.seen.has(*slot));
            2 * seen.count() > samples.len()
        };
        let required: Slots = slots().filter(is_common).collect();
        let in_sequence: Vec<Slot> = slots()
            .filter(|slot| !carved.iter().any(|stage| stage.contains(slot)))
            .collect();
        let runs = in_sequence
            .split_inclusive(|&slot| required.has(slot))
            .filter(|run| run.iter().any(|&slot| required.has(slot)));
        // A retransmission stage that is always empty is left out. An empty wake-up stage stays,
        // since it tells the reader that no thread had to be woken.
        let is_used = |stage: &&Vec<Slot>| {
            let first = stage[0];
            let has_time = || samples.iter().any(|sample| sample.ns[first.0] > 0);
            path.contains(&first) && (first.step() != Step::Retransmission || has_time())
        };
        let mut runs: Vec<Vec<Slot>> = runs
            .map(<[_]>::to_vec)
            .chain(carved.iter().filter(is_used).cloned())
            .collect();
        runs.sort();
        let mut columns: Vec<Column> = Vec::new();
        for column in runs.into_iter().map(Column::new) {
            // The network, and the client's application, come twice on the way.
            match columns
                .iter_mut()
                .find(|known| (known.side, known.name) == (column.side, column.name))
            {
                Some(known) => known.slots.extend(column.slots),
                None => columns.push(column),
            }
        }
        Self { columns, required }
    }

    pub fn fits(&self, sample: &Sample) -> bool {
        if !sample.seen.includes(self.required) {
            return false;
        }
        let covered_ns: u64 = self.columns.iter().map(|column| column.ns(sample)).sum();
        covered_ns == sample.total_ns
    }
}
