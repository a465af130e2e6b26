//! Finds the request that a UDP reply answers, without knowing the protocol. When in doubt, it says so.

use std::collections::BTreeMap;

use shortwire_sys::trace::Event;

use super::request::Request;

/// The flow, the id, and the order of reading.
type Key = (u32, u32, u64);

/// The most requests to weigh for one reply.
const MOST_CANDIDATES: usize = 1024;
/// After this many replies that repeat their request's id, one that repeats none answers nothing that we saw.
const PROOF_OF_IDS: u64 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub by_id: u64,
    /// The part of `by_id` where the id changes from reply to reply, or the reply repeats the request.
    pub proven: u64,
    pub by_flow: u64,
    /// Replies with several requests that they might answer, and with none.
    pub ambiguous: u64,
    pub orphans: u64,
}

#[derive(Default)]
pub struct Pairing {
    waiting: BTreeMap<Key, Request>,
    added: u64,
    last_id: u32,
    pub tally: Tally,
}

/// Picks among requests that look alike, newest first. `in_order` allows the oldest of a batch.
fn choose(candidates: &[(Key, &Request)], reply: &Event, in_order: bool) -> Option<Key> {
    let (_, newest) = candidates.first()?;
    let batch: Vec<Key> =
        candidates.iter().filter(|(_, request)| request.burst == newest.burst).map(|(key, _)| *key).collect();
    // A thread that has not slept since it read is answering what it read, and has passed over anything older.
    let is_prompt =
        newest.read.is_some_and(|read| read.thread == reply.thread) && newest.sleeps == reply.sleeps;
    let is_clear = (is_prompt || batch.len() == candidates.len()) && (in_order || batch.len() == 1);
    batch.last().copied().filter(|_| is_clear)
}

impl Pairing {
    pub fn add(&mut self, request: Request) -> Key {
        self.added += 1;
        let key = (request.flow, request.id, self.added);
        self.waiting.insert(key, request);
        key
    }

    pub fn remove(&mut self, key: Key) -> Option<Request> {
        self.waiting.remove(&key)
    }

    fn candidates(&self, flow: u32, ids: [u32; 2]) -> Vec<(Key, &Request)> {
        let range = self.waiting.range((flow, ids[0], 0)..=(flow, ids[1], u64::MAX));
        let mut found: Vec<_> =
            range.rev().take(MOST_CANDIDATES).map(|(key, request)| (*key, request)).collect();
        found.sort_by_key(|((.., order), _)| std::cmp::Reverse(*order));
        found
    }

    pub fn answer(&mut self, reply: &Event) -> Option<Request> {
        let mut candidates = self.candidates(reply.flow, [reply.id; 2]);
        let has_id = reply.id != 0 && !candidates.is_empty();
        let is_echo = has_id && candidates.iter().any(|(_, request)| request.digest == reply.digest);
        if is_echo {
            candidates.retain(|(_, request)| request.digest == reply.digest);
        } else if !has_id && self.tally.by_id < PROOF_OF_IDS.max(self.tally.by_flow) {
            candidates = self.candidates(reply.flow, [0, u32::MAX]);
        }
        let (chosen, newest) = (choose(&candidates, reply, has_id), candidates.first().map(|(key, _)| *key));
        let id_changed = std::mem::replace(&mut self.last_id, reply.id) != reply.id;
        let tally = &mut self.tally;
        match (chosen, newest) {
            (Some(_), _) if has_id => {
                (tally.by_id, tally.proven) =
                    (tally.by_id + 1, tally.proven + u64::from(is_echo || id_changed))
            }
            (Some(_), _) => tally.by_flow += 1,
            (None, Some(_)) => tally.ambiguous += 1,
            (None, None) => tally.orphans += 1,
        }
        // One of them is answered even if we can't say which, and must not count as unanswered.
        self.remove(chosen.or(newest)?).filter(|_| chosen.is_some())
    }

    /// Gives up on the requests that were read before `ns`, and counts the measured ones among them.
    pub fn expire_before(&mut self, ns: u64) -> u64 {
        self.waiting
            .extract_if(.., |_, request| request.last_ns() < ns)
            .filter(|(_, request)| request.is_measured)
            .count() as u64
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn awaits_measured(&self) -> bool {
        self.waiting.values().any(|request| request.is_measured)
    }
}
