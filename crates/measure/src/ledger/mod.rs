//! Decides the fate of each request from ids and times alone.
//!
//! A request is counted when its fate is decided, so `sent` equals `received + lost` at every
//! moment. Memory follows what is in flight or lost, never the length of the run.

pub mod outages;
mod overdue;
pub mod stalls;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use shortwire_model::counts::Counts;

use outages::Outages;
use overdue::Overdue;
use stalls::Stalls;

/// A reply counts as late for this many timeouts after its request was sent.
pub const HORIZON_TIMEOUTS: u64 = 5;
/// Larger than any batch, and small enough to stay in the cache.
const LEAST_RING: usize = 4096;
const MOST_RING: usize = 1 << 18;
/// The most requests that a worker keeps track of at once: 128 MB, if they really are all in
/// flight.
pub const MAX_IN_FLIGHT: usize = 4 << 20;
/// The flow of a request whose connection has ended, until it is sent again on another.
pub const NO_FLOW: usize = u16::MAX as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    InFlight,
    Unsent,
    /// Lost with its connection.
    Cut,
    /// Answered, or timed out.
    #[default]
    Decided,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    seq: u64,
    sent_ns: u64,
    due_ns: u64,
    /// How much later the next request left.
    gap_us: u32,
    flow: u16,
    state: State,
    is_resent: bool,
}

/// What a reply turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The first reply to a counted request, in time.
    Received { rtt_ns: u64, response_ns: u64 },
    /// Late, a duplicate, or part of the warm-up. There is nothing to time.
    Noted,
    /// It matches no request, for this reason. The caller counts it.
    Unmatched(&'static str),
}

/// How a counted request ended, for the raw log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Received {
        rtt_ns: u64,
        kind: u8,
        is_refused: bool,
    },
    Lost,
    Unsent,
}

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub ordinal: u64,
    pub flow: u32,
    pub due_ns: u64,
    pub sent_ns: u64,
    pub disposition: Disposition,
}

#[inline]
fn log_fate(
    log: &mut Option<Vec<Record>>,
    entry: Entry,
    first_counted: u64,
    disposition: Disposition,
) {
    if let Some(log) = log
        && let Some(ordinal) = entry.seq.checked_sub(first_counted)
    {
        log.push(Record {
            ordinal,
            flow: entry.flow.into(),
            due_ns: entry.due_ns,
            sent_ns: entry.sent_ns,
            disposition,
        });
    }
}

pub struct Ledger {
    /// The latest requests, by sequence number. Its length is a power of two.
    ring: Box<[Entry]>,
    /// Requests that were still in flight when the ring came round to them, oldest first.
    stragglers: VecDeque<Entry>,
    overdue: Overdue,
    /// The ring's first entry that may be in flight.
    oldest: u64,
    /// The first request that has no send time yet.
    undeparted: u64,
    /// The number that the next request gets.
    next: u64,
    /// The first request after the warm-up.
    first_counted: u64,
    in_flight: usize,
    /// For each flow, the latest request that has had a reply.
    latest_answered: Vec<u64>,
    timeout_ns: u64,
    /// Requests that left before this moment timed out while the client was not running.
    excused_before_ns: u64,
    pub outages: Outages,
    pub stalls: Stalls,
    /// First replies that came in time, those of the warm-up too.
    pub answered: u64,
    /// Gets each counted request as its fate is decided, if it is set.
    pub log: Option<Vec<Record>>,
}

impl Ledger {
    /// `window` is the number in flight to expect, or 0.
    pub fn new(flows: usize, window: usize, timeout_ns: u64) -> Self {
        let ring_len = (2 * window)
            .next_power_of_two()
            .clamp(LEAST_RING, MOST_RING);
        Self {
            ring: vec![Entry::default(); ring_len].into(),
            stragglers: VecDeque::new(),
            overdue: Overdue::default(),
            oldest: 0,
            undeparted: 0,
            next: 0,
            first_counted: u64::MAX,
            in_flight: 0,
            latest_answered: vec![0; flows],
            timeout_ns,
            excused_before_ns: 0,
            outages: Outages::default(),
            stalls: Stalls::default(),
            answered: 0,
            log: None,
        }
    }

    #[inline]
    fn slot(&self, seq: u64) -> usize {
        seq as usize & (self.ring.len() - 1)
    }

    /// Ends the warm-up. Requests from before it are still followed, but never counted.
    pub fn start_counting(&mut self) {
        self.first_counted = self.next;
    }

    #[inline]
    pub fn next_seq(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn is_counted(&self, seq: u64) -> bool {
        seq >= self.first_counted
    }

    /// A request's place among the counted ones, or among those of the warm-up.
    #[inline]
    pub fn ordinal(&self, seq: u64) -> u64 {
        seq.checked_sub(self.first_counted).unwrap_or(seq)
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn counted_in_flight(&self) -> u64 {
        let in_ring = self.ring.iter().filter(|entry| entry.seq >= self.oldest);
        let all = self.stragglers.iter().chain(in_ring);
        all.filter(|entry| entry.state == State::InFlight && entry.seq >= self.first_counted)
            .count() as u64
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.stragglers.len() >= MAX_IN_FLIGHT
    }

    /// Records the request numbered [`Self::next_seq`]. Follow each batch with [`Self::depart`].
    #[inline]
    pub fn issue(&mut self, flow: usize, due_ns: u64) {
        let ring_len = self.ring.len();
        let slot = &mut self.ring[self.slot(self.next)];
        if self.next - self.oldest == ring_len as u64 {
            if slot.state == State::InFlight {
                // One lost request holds the front for a whole timeout, and the answered ones would
                // pile up behind it.
                if self.stragglers.len() > ring_len + 2 * self.in_flight {
                    self.stragglers
                        .retain(|entry| entry.state == State::InFlight);
                }
                self.stragglers.push_back(*slot);
            }
            self.oldest += 1;
        }
        *slot = Entry {
            seq: self.next,
            due_ns,
            flow: flow as u16,
            state: State::InFlight,
            ..Entry::default()
        };
        self.next += 1;
        self.in_flight += 1;
    }

    /// Sets the send time of every request issued since the last call.
    #[inline]
    pub fn depart(&mut self, now: u64) {
        if let Some(previous) = self.undeparted.checked_sub(1) {
            let previous = &mut self.ring[self.slot(previous)];
            previous.gap_us = (now.saturating_sub(previous.sent_ns) / 1000)
                .try_into()
                .unwrap_or(u32::MAX);
        }
        self.outages.note_departure(now);
        self.stalls.note_departure(now);
        for seq in self.undeparted..self.next {
            self.ring[self.slot(seq)].sent_ns = now;
        }
        self.undeparted = self.next;
    }

    #[inline]
    fn entry(&mut self, seq: u64) -> Option<&mut Entry> {
        if seq < self.next && self.next - seq <= self.ring.len() as u64 {
            return Some(&mut self.ring[self.slot(seq)]);
        }
        let position = self
            .stragglers
            .binary_search_by_key(&seq, |entry| entry.seq)
            .ok()?;
        self.stragglers.get_mut(position)
    }

    /// Whether a first reply to this request could still be recognised, so that its id must not be
    /// reused.
    #[inline]
    pub fn awaits(&mut self, seq: u64) -> bool {
        self.is_in_flight(seq) || self.overdue.contains(seq)
    }

    /// Records that a request never left.
    pub fn fail(&mut self, seq: u64, counts: &mut Counts) {
        if let Some(entry) = self.entry(seq)
            && entry.state == State::InFlight
        {
            entry.state = State::Unsent;
            let entry = *entry;
            log_fate(
                &mut self.log,
                entry,
                self.first_counted,
                Disposition::Unsent,
            );
            self.in_flight -= 1;
            counts.send_errors += u64::from(seq >= self.first_counted);
        }
    }

    fn in_flight_on(&mut self, flow: usize) -> impl Iterator<Item = &mut Entry> {
        // The open entries run from the oldest one's slot, and may wrap around the ring's end.
        let (first, open) = (self.slot(self.oldest), (self.next - self.oldest) as usize);
        let (wrapped, straight) = self.ring.split_at_mut(first);
        let in_ring = straight.iter_mut().chain(wrapped).take(open);
        let all = self.stragglers.iter_mut().chain(in_ring);
        all.filter(move |entry| entry.state == State::InFlight && usize::from(entry.flow) == flow)
    }

    /// Gives up at once on the requests of a connection that has ended.
    #[cold]
    pub fn lose_flow(&mut self, flow: usize, counts: &mut Counts) {
        let cut = |entry: &mut Entry| {
            entry.state = State::Cut;
            *entry
        };
        for entry in self.in_flight_on(flow).map(cut).collect::<Vec<_>>() {
            self.count_loss(entry, counts);
        }
    }

    /// Moves the requests of a connection that has ended to [`NO_FLOW`], and returns them in order.
    #[cold]
    pub fn detach_flow(&mut self, flow: usize) -> Vec<u64> {
        let detach = |entry: &mut Entry| {
            entry.flow = NO_FLOW as u16;
            entry.seq
        };
        let mut detached: Vec<u64> = self.in_flight_on(flow).map(detach).collect();
        detached.sort_unstable();
        detached
    }

    #[inline]
    pub fn is_in_flight(&mut self, seq: u64) -> bool {
        self.entry(seq)
            .is_some_and(|entry| entry.state == State::InFlight)
    }

    /// Records that a request goes out again on `flow`. Its round trip and its timeout still run
    /// from the first time.
    pub fn reissue(&mut self, seq: u64, flow: usize) {
        if let Some(entry) = self.entry(seq) {
            entry.flow = flow as u16;
            entry.is_resent = true;
        }
    }

    fn count_loss(&mut self, entry: Entry, counts: &mut Counts) {
        self.in_flight -= 1;
        log_fate(&mut self.log, entry, self.first_counted, Disposition::Lost);
        if self.is_counted(entry.seq) {
            counts.sent += 1;
            counts.lost += 1;
            self.stalls.note_loss(entry.sent_ns);
        }
    }

    /// The client was not running for `absent_ns`, until `now`. What times out because of that is
    /// no outage.
    #[inline]
    pub fn note_absence(&mut self, absent_ns: u64, now: u64) {
        if 2 * absent_ns >= self.timeout_ns {
            self.excused_before_ns = now;
        }
    }

    /// Settles a request that had no answer, now that all before it are settled.
    #[cold]
    fn retire_failure(&mut self, entry: Entry, counts: &mut Counts) {
        if entry.state == State::InFlight {
            self.overdue.insert(
                entry.seq,
                entry.sent_ns + HORIZON_TIMEOUTS * self.timeout_ns,
            );
            self.count_loss(entry, counts);
        }
        if self.is_counted(entry.seq) && entry.sent_ns >= self.excused_before_ns {
            let has_successor = entry.seq + 1 < self.undeparted;
            let next_sent_ns =
                has_successor.then(|| entry.sent_ns + 1000 * u64::from(entry.gap_us));
            self.outages
                .note_failure(entry.seq, entry.sent_ns, next_sent_ns);
        }
    }

    /// Gives up on the requests whose timeout has passed. Call it before [`Self::reply`], with the
    /// same time.
    #[inline]
    pub fn expire(&mut self, now: u64, counts: &mut Counts) {
        loop {
            let straggling = !self.stragglers.is_empty();
            let entry = match self.stragglers.front_mut() {
                Some(entry) => entry,
                None if self.oldest < self.next => &mut self.ring[self.slot(self.oldest)],
                None => break,
            };
            if entry.state != State::Decided {
                let failed = *entry;
                if entry.state == State::InFlight {
                    if now <= entry.sent_ns + self.timeout_ns {
                        break;
                    }
                    entry.state = State::Decided;
                }
                self.retire_failure(failed, counts);
            }
            if straggling {
                self.stragglers.pop_front();
            } else {
                self.oldest += 1;
            }
        }
        self.overdue.forget(now);
    }

    /// Until when a late reply to any of the lost requests would still be recognised.
    pub fn horizon_ns(&self) -> Option<u64> {
        self.overdue.last_horizon_ns()
    }

    /// No request times out before this moment.
    #[inline]
    pub fn next_expiry(&self) -> Option<u64> {
        let mut in_ring = (self.oldest..self.next).map(|seq| &self.ring[self.slot(seq)]);
        let first = match self.stragglers.front() {
            Some(entry) => entry,
            None => in_ring.find(|entry| entry.state == State::InFlight)?,
        };
        Some(first.sent_ns + self.timeout_ns + 1)
    }

    /// Matches a reply that came in on `flow` at `now`.
    #[inline]
    pub fn reply(&mut self, seq: u64, flow: usize, now: u64, counts: &mut Counts) -> Fate {
        if seq >= self.next {
            return Fate::Unmatched("unknown_id");
        }
        let counted = seq >= self.first_counted;
        let entry = match self.entry(seq) {
            Some(entry) if entry.flow as usize != flow || entry.state == State::Unsent => {
                return Fate::Unmatched("unknown_id");
            }
            Some(entry) if entry.state == State::InFlight => {
                entry.state = State::Decided;
                *entry
            }
            _ => return self.reply_after_decision(seq, counted, counts),
        };
        self.in_flight -= 1;
        self.answered += 1;
        let latest = &mut self.latest_answered[flow];
        let reordered = seq < *latest;
        *latest = seq.max(*latest);
        if !counted {
            return Fate::Noted;
        }
        counts.sent += 1;
        counts.received += 1;
        counts.reordered += u64::from(reordered && !entry.is_resent);
        let rtt_ns = now - entry.sent_ns;
        let disposition = Disposition::Received {
            rtt_ns,
            kind: 0,
            is_refused: false,
        };
        log_fate(&mut self.log, entry, self.first_counted, disposition);
        Fate::Received {
            rtt_ns,
            response_ns: now - entry.due_ns,
        }
    }

    /// Adds to the log what kind of answer the request got that was last received.
    #[inline]
    pub fn annotate(&mut self, answer_kind: usize, refused: bool) {
        if let Some(log) = &mut self.log
            && let Some(record) = log.last_mut()
            && let Disposition::Received {
                kind, is_refused, ..
            } = &mut record.disposition
        {
            *kind = answer_kind as u8;
            *is_refused = refused;
        }
    }

    #[cold]
    fn reply_after_decision(&mut self, seq: u64, counted: bool, counts: &mut Counts) -> Fate {
        if self.overdue.remove(seq) {
            counts.late += u64::from(counted);
        } else if counted && self.overdue.is_forgotten(seq) {
            return Fate::Unmatched("past_horizon");
        } else {
            counts.duplicated += u64::from(counted);
        }
        Fate::Noted
    }
}
