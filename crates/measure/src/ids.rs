//! Maps the ledger's sequence numbers to the ids on the wire, and back.

use crate::protocol::IdSpace;

/// The most ids that a worker tracks, at 8 bytes each. Past it, several flows draw on one set of ids.
const MAX_TRACKED: usize = 1 << 19;
/// How many ids to try before letting the worker get on with its replies.
const MAX_PROBES: usize = 1024;
const UNUSED: u64 = u64::MAX;

pub enum Ids {
    Counted {
        first: u64,
    },
    /// Ids are taken in turn, skipping those whose request may still get a reply.
    Recycled {
        bits: u32,
        cursors: Vec<usize>,
        holders: Vec<u64>,
    },
}

impl Ids {
    pub fn new(space: IdSpace, flows: usize) -> Self {
        match space {
            IdSpace::From(first) => Self::Counted { first },
            IdSpace::Bits(bits) => {
                let total = Self::capacity(space, flows);
                Self::Recycled { bits, cursors: vec![0; total >> bits], holders: vec![UNUSED; total] }
            }
        }
    }

    /// How many requests can be told apart at once.
    pub fn capacity(space: IdSpace, flows: usize) -> usize {
        match space {
            IdSpace::From(_) => usize::MAX,
            IdSpace::Bits(bits) => (flows << bits).min(MAX_TRACKED),
        }
    }

    /// Gives request `seq` an id, or returns `None` if none is free just now.
    #[inline]
    pub fn assign(&mut self, flow: usize, seq: u64, mut is_awaited: impl FnMut(u64) -> bool) -> Option<u64> {
        match self {
            Self::Counted { first } => Some(first.wrapping_add(seq)),
            Self::Recycled { bits, cursors, holders } => {
                let set = flow % cursors.len();
                (0..MAX_PROBES).find_map(|_| {
                    let id = cursors[set];
                    cursors[set] = (id + 1) & ((1 << *bits) - 1);
                    let holder = &mut holders[set << *bits | id];
                    (*holder == UNUSED || !is_awaited(*holder)).then(|| {
                        *holder = seq;
                        id as u64
                    })
                })
            }
        }
    }

    /// The sequence number behind `id`. An id that was never given out yields one that the ledger doesn't know.
    #[inline]
    pub fn find(&self, flow: usize, id: u64) -> u64 {
        match self {
            Self::Counted { first } => id.wrapping_sub(*first),
            Self::Recycled { bits, cursors, holders } => {
                holders[(flow % cursors.len()) << bits | id as usize]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_that_awaits_its_reply_is_never_reused() {
        let mut ids = Ids::new(IdSpace::Bits(8), 1);
        let held = ids.assign(0, 0, |_| false).unwrap();
        for seq in 1..2000 {
            let id = ids.assign(0, seq, |holder| holder == 0).unwrap();
            assert_eq!((ids.find(0, id), ids.find(0, held)), (seq, 0));
        }
        assert_eq!(ids.assign(0, 2000, |_| true), None);
    }

    #[test]
    fn wide_ids_wrap_around() {
        let mut ids = Ids::new(IdSpace::From(u64::MAX), 1);
        assert_eq!((ids.assign(0, 5, |_| true), ids.find(0, 4)), (Some(4), 5));
    }
}
