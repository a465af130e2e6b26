//! Counts each native client's requests, so that it can tell loss on the way out from loss on the
//! way back.
//!
//! A session's requests may reach any worker. A shared directory gives each session a slot and an
//! epoch, and is written only when a new session appears. Each worker counts in its own row, and a
//! census adds the rows up. The table has a fixed size. A session that is pushed out comes back
//! with a new epoch, which tells its client that the count is incomplete.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

const WAYS: usize = 4;
const SLOTS: usize = 4096;

#[derive(Default)]
struct Counter {
    epoch: AtomicU32,
    count: AtomicU64,
}

/// Aligned so that no two workers' rows share a cache line.
#[repr(align(128))]
struct Row([Counter; SLOTS]);

/// A word of the directory: a session in the high half, and its epoch in the low one.
#[derive(Clone, Copy)]
struct Entry(u64);

impl Entry {
    fn new(session: u32, epoch: u32) -> Self {
        Self(u64::from(session) << 32 | u64::from(epoch))
    }

    #[inline(always)]
    fn session(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    fn epoch(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn is_free(self) -> bool {
        self.epoch() == 0
    }
}

/// The slots that a session may take, each with the entry that was read there.
type Bucket = [(usize, Entry); WAYS];

pub struct Sessions {
    /// An [`Entry`] for each slot.
    directory: [AtomicU64; SLOTS],
    /// Starts at random, so that a restarted server doesn't repeat an epoch.
    next_epoch: AtomicU32,
    rows: Vec<Row>,
}

impl Sessions {
    pub fn new(workers: usize) -> Self {
        Self {
            directory: [const { AtomicU64::new(0) }; SLOTS],
            next_epoch: AtomicU32::new(fastrand::u32(..)),
            rows: (0..workers)
                .map(|_| Row(std::array::from_fn(|_| Counter::default())))
                .collect(),
        }
    }

    /// The session's slot and epoch, or else the entries of its bucket as they were read.
    #[inline(always)]
    fn find(&self, session: u32) -> Result<(usize, u32), Bucket> {
        let first = session as usize % (SLOTS / WAYS) * WAYS;
        let mut bucket = [(0, Entry(0)); WAYS];
        for (seen, slot) in bucket.iter_mut().zip(first..) {
            let entry = Entry(self.directory[slot].load(Relaxed));
            if entry.session() == session && !entry.is_free() {
                return Ok((slot, entry.epoch()));
            }
            *seen = (slot, entry);
        }
        Err(bucket)
    }

    /// Replaces the bucket's oldest session. Workers that race pick the same victim, so only one
    /// succeeds.
    #[cold]
    fn try_insert(&self, session: u32, bucket: Bucket) {
        let epoch = self.next_epoch.fetch_add(1, Relaxed);
        let age = |entry: Entry| {
            if entry.is_free() {
                u32::MAX
            } else {
                epoch.wrapping_sub(entry.epoch())
            }
        };
        // Among free slots this takes the first, which is found soonest.
        let oldest = bucket
            .into_iter()
            .rev()
            .max_by_key(|&(_, entry)| age(entry));
        if let Some((slot, old)) = oldest {
            let new = Entry::new(session, epoch);
            let _ = self.directory[slot].compare_exchange(old.0, new.0, Relaxed, Relaxed);
        }
    }

    /// Counts one request, and returns the session's epoch.
    #[inline(always)]
    pub fn count(&self, worker: usize, session: u32) -> u32 {
        let (slot, epoch) = loop {
            match self.find(session) {
                Ok(found) => break found,
                Err(bucket) => self.try_insert(session, bucket),
            }
        };
        // Only this worker writes here, so a load and a store do without a locked instruction.
        let counter = &self.rows[worker].0[slot];
        let before = if counter.epoch.load(Relaxed) == epoch {
            counter.count.load(Relaxed)
        } else {
            0
        };
        counter.count.store(before + 1, Relaxed);
        counter.epoch.store(epoch, Relaxed);
        epoch
    }

    /// The session's epoch and its count over all workers. Both are 0 if the session is unknown.
    pub fn census(&self, session: u32) -> (u32, u64) {
        let Ok((slot, epoch)) = self.find(session) else {
            return (0, 0);
        };
        let counters = self
            .rows
            .iter()
            .map(|row| &row.0[slot])
            .filter(|counter| counter.epoch.load(Relaxed) == epoch);
        let count = counters.map(|counter| counter.count.load(Relaxed)).sum();
        (epoch, count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_census_adds_up_every_worker() {
        let sessions = Sessions::new(3);
        std::thread::scope(|scope| {
            for worker in 0..3 {
                let sessions = &sessions;
                scope.spawn(move || {
                    (0..50_000).for_each(|request| _ = sessions.count(worker, request % 500))
                });
            }
        });
        assert!((0..500).all(|session| sessions.census(session).1 == 300));
        assert_eq!(sessions.census(501), (0, 0));
    }

    #[test]
    fn a_session_that_was_pushed_out_comes_back_with_a_new_epoch() {
        let sessions = Sessions::new(1);
        let epoch = sessions.count(0, 7);
        (1000..100_000).for_each(|session| _ = sessions.count(0, session));
        assert_eq!(sessions.census(7), (0, 0));
        assert_ne!(sessions.count(0, 7), epoch);
        assert_eq!(sessions.census(7).1, 1);
    }
}
