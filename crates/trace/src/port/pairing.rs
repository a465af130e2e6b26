//! Finds the request that a UDP reply answers, without knowing the protocol. When in doubt, it says
//! so.

use std::collections::{BTreeMap, HashMap};

use shortwire_sys::trace::Event;

use super::evidence::{Exchange, Rhythm, Tally};
use super::request::{Request, Threads};

/// The flow, the id, and the order of reading.
pub type Key = (u32, u32, u64);

/// The id of a payload that the probes could not read.
const UNREADABLE: u32 = 0;
/// The most requests to weigh for one reply.
const MOST_CANDIDATES: usize = 1024;
/// After this many replies that repeat their request's id, one that repeats none answers nothing
/// that we saw.
const PROOF_OF_IDS: u64 = 8;

/// The last that one client was sent.
#[derive(Clone, Copy, Default)]
struct Client {
    rhythm: Rhythm,
    serial: u16,
    digest: u32,
}

#[derive(Default)]
pub struct Pairing {
    waiting: BTreeMap<Key, Request>,
    added: u64,
    clients: HashMap<u32, Client>,
    /// The last reply to anyone, for a client that has had none.
    last: Client,
    by_id: u64,
    by_flow: u64,
    pub tally: Tally,
}

/// Whether two bytes have moved as a counter or a clock would, in either byte order. The other
/// side's may well match.
fn counts_on(last: u16, now: u16) -> bool {
    now.wrapping_sub(last) <= 16 || now.swap_bytes().wrapping_sub(last.swap_bytes()) <= 128
}

/// Whether what the reply repeats of the request can't be chance.
fn repeats(request: &Request, reply: &Event, last: Client) -> bool {
    let is_known = request.has_known_id && reply.has_known_id;
    let is_echo = request.digest == reply.digest && reply.digest != last.digest;
    reply.id != UNREADABLE
        && request.id == reply.id
        && (is_known || is_echo || !counts_on(last.serial, reply.serial))
}

/// Picks among requests that look alike, newest first. `in_order` allows the oldest of a batch.
fn choose(candidates: &[(Key, &Request)], reply: &Event, in_order: bool) -> Option<Key> {
    let (_, newest) = candidates.first()?;
    let batch: Vec<Key> = candidates
        .iter()
        .filter(|(_, request)| request.burst == newest.burst)
        .map(|(key, _)| *key)
        .collect();
    // A thread that has not slept since it read is answering what it read, and has passed over
    // anything older.
    let is_clear = (newest.is_answered_at_once(reply) || batch.len() == candidates.len())
        && (in_order || batch.len() == 1);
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

    fn of_client(
        &self,
        flow: u32,
        ids: [u32; 2],
    ) -> impl DoubleEndedIterator<Item = (Key, &Request)> {
        self.waiting
            .range((flow, ids[0], 0)..=(flow, ids[1], u64::MAX))
            .map(|(key, request)| (*key, request))
    }

    /// Newest first.
    fn candidates(&self, flow: u32, ids: [u32; 2]) -> Vec<(Key, &Request)> {
        let mut found: Vec<_> = self
            .of_client(flow, ids)
            .rev()
            .take(MOST_CANDIDATES)
            .collect();
        found.sort_by_key(|((.., order), _)| std::cmp::Reverse(*order));
        found
    }

    /// The requests that `reply` may answer, and whether they are taken to be answered in order.
    fn matches(&self, reply: &Event) -> (Vec<(Key, &Request)>, bool) {
        let any_id = [0, u32::MAX];
        if reply.id == UNREADABLE {
            return (self.candidates(reply.flow, any_id), true);
        }
        let mut same_id = self.candidates(reply.flow, [reply.id; 2]);
        if same_id
            .iter()
            .any(|(_, request)| request.digest == reply.digest)
        {
            same_id.retain(|(_, request)| request.digest == reply.digest);
            return (same_id, true);
        }
        // Where ids don't tell requests apart, one that could not be read is as likely.
        let unreadable = self.candidates(reply.flow, [UNREADABLE; 2]);
        if !unreadable.is_empty()
            && same_id
                .first()
                .is_none_or(|(_, request)| !request.has_known_id)
        {
            (unreadable, true)
        } else if same_id.is_empty() && self.by_id < PROOF_OF_IDS.max(self.by_flow) {
            (self.candidates(reply.flow, any_id), false)
        } else {
            (same_id, true)
        }
    }

    pub fn answer(&mut self, reply: &Event, threads: &Threads) -> Option<Request> {
        let (candidates, in_order) = self.matches(reply);
        let chosen = choose(&candidates, reply, in_order);
        let newest = candidates.first().map(|(key, _)| *key);
        let is_alone = self.of_client(reply.flow, [0, u32::MAX]).nth(1).is_none();

        let client = self.clients.entry(reply.flow).or_insert(Client {
            rhythm: Rhythm::default(),
            ..self.last
        });
        let last = *client;
        client.rhythm.note(reply.ns);
        client.serial = reply.serial;
        client.digest = reply.digest;
        self.last = *client;

        // One of them is answered even if we can't say which, and must not count as unanswered.
        let Some(request) = chosen.or(newest).and_then(|key| self.remove(key)) else {
            self.tally.orphans += 1;
            return None;
        };
        let exchange = Exchange {
            request: &request,
            reply,
            pickup: request.pickup(threads),
            rhythm: last.rhythm,
            is_alone,
        };
        let is_proven =
            repeats(&request, reply, last) || exchange.is_caused() || exchange.is_only_match();
        self.tally.count(chosen.is_some() && is_proven);
        if request.id != UNREADABLE && reply.id != UNREADABLE {
            if request.id == reply.id {
                self.by_id += 1;
            } else {
                self.by_flow += 1;
            }
        }
        chosen.map(|_| request)
    }

    /// Gives up on the requests that were read before `ns`, and counts the measured ones among
    /// them.
    pub fn expire_before(&mut self, ns: u64) -> u64 {
        self.clients
            .retain(|_, client| client.rhythm.last_ns.is_some_and(|last_ns| last_ns >= ns));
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
