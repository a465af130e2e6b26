//! Maps the ledger's sequence numbers to the ids on the wire, and back.

use std::collections::VecDeque;

use shortwire_protocols::{IdSpace, Matching};

/// The most recycled ids that a worker tracks, at 8 bytes each. Past it, several flows draw on one
/// set of ids.
const MAX_TRACKED: usize = 1 << 19;
/// How many ids to try before letting the worker get on with its replies.
const MAX_PROBES: usize = 1024;
/// Resting ids are released in this many steps for each hold.
const RELEASE_STEPS: u64 = 64;
const UNUSED: u64 = u64::MAX;

/// The ids of one source port that were given out within the hold.
#[derive(Clone, Default)]
struct Port {
    /// The low half of each one's sequence number, oldest first.
    holders: VecDeque<u32>,
    next_id: usize,
}

/// Ids that rest for a time after their request, answered or not. Memory follows the rate, at 4
/// bytes a request.
pub struct Resting {
    per_port: usize,
    ports: Vec<Port>,
    hold_ns: u64,
    /// Every request before each of these sequence numbers had its id by that time.
    marks: VecDeque<(u64, u64)>,
    next_mark_ns: u64,
    released_below: u64,
}

/// The latest sequence number up to `seq` with this low half.
#[inline]
fn widen(low: u32, seq: u64) -> u64 {
    seq - u64::from((seq as u32).wrapping_sub(low))
}

impl Resting {
    #[cold]
    fn mark(&mut self, seq: u64, now: u64) {
        self.marks.push_back((seq, now));
        self.next_mark_ns = now + self.hold_ns / RELEASE_STEPS;
        while let Some((below, _)) = self
            .marks
            .pop_front_if(|(_, time)| *time + self.hold_ns <= now)
        {
            self.released_below = below;
        }
    }

    /// Frees the ids of a port that have rested long enough, and returns how many are now free.
    #[inline]
    fn release(&mut self, port: usize, seq: u64) -> usize {
        let holders = &mut self.ports[port].holders;
        while holders
            .pop_front_if(|low| widen(*low, seq) < self.released_below)
            .is_some()
        {}
        self.per_port - holders.len()
    }

    #[inline]
    fn assign(&mut self, port: usize, seq: u64, now: u64) -> Option<u64> {
        if now >= self.next_mark_ns {
            self.mark(seq, now);
        }
        if self.release(port, seq) == 0 {
            return None;
        }
        let Port { holders, next_id } = &mut self.ports[port];
        holders.push_back(seq as u32);
        let id = *next_id;
        *next_id = (id + 1) & (self.per_port - 1);
        Some(id as u64)
    }

    #[inline]
    fn find(&self, port: usize, id: u64, next_seq: u64) -> u64 {
        let Port { holders, next_id } = &self.ports[port];
        let age = next_id.wrapping_sub(1).wrapping_sub(id as usize) & (self.per_port - 1);
        holders
            .len()
            .checked_sub(age + 1)
            .map_or(UNUSED, |at| widen(holders[at], next_seq))
    }
}

pub enum Ids {
    Counted {
        first: u64,
        mask: u64,
    },
    Resting(Resting),
    /// Ids are taken in turn, skipping those whose request may still get a reply.
    Recycled {
        bits: u32,
        cursors: Vec<usize>,
        holders: Vec<u64>,
    },
    /// No ids. For each connection, the requests that have had no reply, oldest first.
    InOrder(Vec<VecDeque<u64>>),
}

impl Ids {
    /// `flows` are the datapath's: a source port or a connection each. `most_per_hold` is how many
    /// requests can be sent within one hold, if that is known.
    pub fn new(
        matching: Matching,
        flows: usize,
        hold_ns: u64,
        most_per_hold: Option<usize>,
    ) -> Self {
        let Matching::ById(space) = matching else {
            return Self::InOrder(vec![VecDeque::new(); flows]);
        };
        match space {
            IdSpace::From(first) => Self::Counted {
                first,
                mask: u64::MAX,
            },
            IdSpace::Wrapping(bits) => Self::Counted {
                first: fastrand::u64(..),
                mask: (1 << bits) - 1,
            },
            IdSpace::Scarce(bits) => Self::Resting(Resting {
                per_port: 1 << bits,
                // From a fixed port, the run before this one may still have replies on their way.
                ports: vec![
                    Port {
                        next_id: fastrand::usize(..1 << bits),
                        ..Port::default()
                    };
                    flows
                ],
                hold_ns,
                marks: VecDeque::with_capacity(RELEASE_STEPS as usize + 2),
                next_mark_ns: 0,
                released_below: 0,
            }),
            IdSpace::Bits(bits) => {
                let most_sets = Self::capacity(matching, flows) >> bits;
                // Flows don't divide evenly among the sets, so one may get twice its share.
                let sets = most_per_hold
                    .map_or(most_sets, |most| ((most >> (bits - 1)) + 1).min(most_sets));
                Self::Recycled {
                    bits,
                    cursors: vec![0; sets],
                    holders: vec![UNUSED; sets << bits],
                }
            }
        }
    }

    /// How many requests can be told apart at once.
    pub fn capacity(matching: Matching, flows: usize) -> usize {
        match matching {
            Matching::InOrder | Matching::ById(IdSpace::From(_) | IdSpace::Wrapping(_)) => {
                usize::MAX
            }
            Matching::ById(IdSpace::Scarce(bits)) => flows << bits,
            Matching::ById(IdSpace::Bits(bits)) => (flows << bits).min(MAX_TRACKED),
        }
    }

    /// Gives request `seq` an id, or returns `None` if none is free just now.
    #[inline]
    pub fn assign(
        &mut self,
        flow: usize,
        seq: u64,
        now: u64,
        mut is_awaited: impl FnMut(u64) -> bool,
    ) -> Option<u64> {
        match self {
            Self::Counted { first, mask } => Some(first.wrapping_add(seq) & *mask),
            Self::Resting(resting) => resting.assign(flow, seq, now),
            Self::Recycled {
                bits,
                cursors,
                holders,
            } => {
                let set = flow % cursors.len();
                for _ in 0..MAX_PROBES {
                    let id = cursors[set];
                    cursors[set] = (id + 1) & ((1 << *bits) - 1);
                    let holder = &mut holders[set << *bits | id];
                    if *holder == UNUSED || !is_awaited(*holder) {
                        *holder = seq;
                        return Some(id as u64);
                    }
                }
                None
            }
            Self::InOrder(open) => {
                open[flow].push_back(seq);
                Some(0)
            }
        }
    }

    /// The connection of `flow` has ended, so its next reply answers none of the earlier requests.
    pub fn forget_flow(&mut self, flow: usize) {
        if let Self::InOrder(open) = self {
            open[flow].clear();
        }
    }

    #[inline]
    pub fn is_spent(&self, flow: usize) -> bool {
        match self {
            Self::Resting(resting) => resting.ports[flow].holders.len() == resting.per_port,
            _ => false,
        }
    }

    /// The first of `count` neighbouring ports to move to. It prefers early ones, so that few are
    /// ever used.
    #[cold]
    pub fn rested_ports(&mut self, count: usize, seq: u64) -> Option<usize> {
        let Self::Resting(resting) = self else {
            return None;
        };
        // Ports with half of their ids free are best. Failing that, one free id will do.
        for least_free in [resting.per_port / 2, 1] {
            for first in (0..resting.ports.len()).step_by(count) {
                if (first..first + count).all(|port| resting.release(port, seq) >= least_free) {
                    return Some(first);
                }
            }
        }
        None
    }

    /// The sequence number behind `id`. An id that was never given out yields one that the ledger
    /// doesn't know.
    #[inline]
    pub fn find(&mut self, flow: usize, id: u64, next_seq: u64) -> u64 {
        match self {
            Self::Counted { first, mask } => {
                let last = next_seq.wrapping_sub(1);
                last.wrapping_sub(first.wrapping_add(last).wrapping_sub(id) & *mask)
            }
            Self::Resting(resting) => resting.find(flow, id, next_seq),
            Self::Recycled {
                bits,
                cursors,
                holders,
            } => holders[(flow % cursors.len()) << *bits | id as usize],
            Self::InOrder(open) => open[flow].pop_front().unwrap_or(UNUSED),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn an_id_that_awaits_its_reply_is_never_reused() {
        let mut ids = Ids::new(Matching::ById(IdSpace::Bits(8)), 1, 0, None);
        let held = ids.assign(0, 0, 0, |_| false).unwrap();
        for seq in 1..2000 {
            let id = ids.assign(0, seq, 0, |holder| holder == 0).unwrap();
            assert_eq!(
                (ids.find(0, id, seq + 1), ids.find(0, held, seq + 1)),
                (seq, 0)
            );
        }
        assert_eq!(ids.assign(0, 2000, 0, |_| true), None);
    }

    #[test]
    fn a_slow_run_keeps_few_ids_and_still_reuses_none_within_the_hold() {
        const FLOWS: usize = 7;
        for (most_per_hold, sets) in [(100, 1), (300, 3), (700, 6), (1500, FLOWS)] {
            let matching = Matching::ById(IdSpace::Bits(8));
            let mut ids = Ids::new(matching, FLOWS, 0, Some(most_per_hold));
            assert!(matches!(&ids, Ids::Recycled { holders, .. } if holders.len() == sets << 8));
            let requests = 0..most_per_hold as u64;
            let flow = |seq: u64| seq as usize % FLOWS;
            let given: Vec<u64> = requests
                .clone()
                .map(|seq| ids.assign(flow(seq), seq, 0, |_| false).unwrap())
                .collect();
            for (seq, id) in requests.zip(given) {
                assert_eq!(ids.find(flow(seq), id, most_per_hold as u64), seq);
            }
        }
    }

    #[test]
    fn counted_ids_wrap_around() {
        let mut ids = Ids::new(Matching::ById(IdSpace::From(u64::MAX)), 1, 0, None);
        assert_eq!(
            (ids.assign(0, 5, 0, |_| true), ids.find(0, 4, 6)),
            (Some(4), 5)
        );
        assert!(ids.find(0, 5, 6) >= 6);
        let (mut ids, seq) = (
            Ids::new(Matching::ById(IdSpace::Wrapping(30)), 1, 0, None),
            5 << 30,
        );
        let id = ids.assign(0, seq, 0, |_| true).unwrap();
        assert!(id < 1 << 30 && ids.find(0, id, seq + 1000) == seq);
    }

    #[test]
    fn a_scarce_id_rests_for_the_whole_hold_and_nearly_all_are_used() {
        const HOLD: u64 = 6400;
        let (mut ids, mut used) = (
            Ids::new(Matching::ById(IdSpace::Scarce(8)), 5, HOLD, None),
            HashMap::new(),
        );
        let (first_seq, mut port) = (u64::from(u32::MAX) - 5000, 0);
        let mut seq = first_seq;
        for now in 0..20 * HOLD {
            match ids.assign(port, seq, now, |_| false) {
                Some(id) => {
                    assert!(
                        used.insert((port, id), (now, seq))
                            .is_none_or(|(then, _)| now - then >= HOLD)
                    );
                    seq += 1;
                }
                None => port = ids.rested_ports(1, seq).unwrap_or(port),
            }
            if now % 1000 == 0 {
                let mut recent = used.iter().filter(|(_, (then, _))| now - then < HOLD);
                assert!(
                    recent.all(|(&(port, id), &(_, holder))| ids.find(port, id, seq) == holder)
                );
            }
        }
        assert!(seq - first_seq > 19 * 5 * 256, "{}", seq - first_seq);
    }
}
