//! Turns replies into counts and times.

use std::collections::VecDeque;

use shortwire_datapath::Reasons;
use shortwire_datapath::seam::Message;
use shortwire_protocols::{Answer, Codec, Reply, Request};

use super::sender::Obstacle;
use crate::client::workload::{Ordinals, Pace, Workload};
use crate::ids::Ids;
use crate::ledger::{Fate, Ledger, NO_FLOW};
use crate::tally::Tally;

/// How much of the first invalid message is kept to explain it.
const FIRST_INVALID_BYTES: usize = 256;

/// How many of our counted requests the server has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census {
    /// Names the server's counter. It is 0 if the server has none for us.
    pub epoch: u32,
    pub seen: u64,
}

/// What the replies showed, beyond the tally.
#[derive(Debug, Default)]
pub struct Observations {
    /// Whether any reply ever matched a request, also late or in the warm-up.
    pub answered: bool,
    pub last_received_ns: Option<u64>,
    pub last_server_time_ns: Option<u64>,
    pub invalid: Reasons,
    pub send_errors: Reasons,
    /// The start of the first invalid message.
    pub first_invalid: Option<Vec<u8>>,
    /// What the first refused answer said, beyond its kind.
    pub first_refusal: Option<String>,
    /// The server's counter for our requests, as the first counted reply named it.
    pub epoch: Option<u32>,
    /// The server's answer to our latest question about its count.
    pub census: Option<Census>,
    pub longest_lag_ns: u64,
    pub obstacle: Option<Obstacle>,
    /// Counted requests that were asked again, each time counted.
    pub resent: u64,
}

pub struct Accounting<C> {
    pub codec: C,
    pub ledger: Ledger,
    pub ids: Ids,
    pub tally: Box<Tally>,
    pub seen: Observations,
    /// Requests that wait for another connection.
    pub to_resend: VecDeque<u64>,
    /// False during the warm-up.
    pub is_counting: bool,
    is_one_way: bool,
    is_probe: bool,
    has_answer_kinds: bool,
    times_responses: bool,
    ordinals: Ordinals,
}

impl<C: Codec> Accounting<C> {
    pub fn new(codec: C, workload: &Workload) -> Self {
        let ports = workload.flows * workload.ports_per_flow;
        let window = match workload.pace {
            Pace::Closed { window, .. } => window,
            Pace::Open { .. } => 0,
        };
        Self {
            ledger: Ledger::new(ports, window, workload.timeout_ns),
            ids: Ids::new(
                codec.matching(),
                ports,
                workload.id_hold_ns,
                workload.most_per_hold,
            ),
            codec,
            tally: Box::new(Tally::for_worker(&workload.shape)),
            seen: Observations::default(),
            to_resend: VecDeque::new(),
            is_counting: false,
            is_one_way: workload.is_one_way,
            is_probe: workload.is_probe,
            has_answer_kinds: !workload.shape.answer_kinds.is_empty(),
            times_responses: workload.shape.has_response,
            ordinals: workload.ordinals,
        }
    }

    #[inline]
    fn ordinal(&self, seq: u64) -> u64 {
        let Ordinals { first, step } = self.ordinals;
        first.wrapping_add(self.ledger.ordinal(seq).wrapping_mul(step))
    }

    /// The place in the query file after the last counted request.
    pub fn next_query(&self) -> u64 {
        match self.ledger.next_seq().checked_sub(1) {
            Some(last) if self.ledger.is_counted(last) => self.ordinal(last).saturating_add(1),
            _ => 0,
        }
    }

    /// Gives request `seq` an id on `flow`, or returns `None` if none is free just now.
    #[inline]
    pub fn request(&mut self, flow: usize, seq: u64, now: u64) -> Option<Request> {
        let id = self
            .ids
            .assign(flow, seq, now, |holder| self.ledger.awaits(holder))?;
        Some(self.describe(seq, id))
    }

    #[inline]
    fn describe(&self, seq: u64, id: u64) -> Request {
        Request {
            id,
            seq,
            ordinal: self.ordinal(seq),
            counted: self.ledger.is_counted(seq) && !self.is_probe,
            wants_reply: true,
        }
    }

    /// `wall_ns` is `now` on the clock of the kernel's stamps.
    #[inline]
    pub fn take(&mut self, message: &Message<'_>, now: u64, wall_ns: u64) {
        let answer = match self.codec.read(message.payload) {
            Reply::Answer(answer) => answer,
            Reply::Census { epoch, seen } => {
                self.seen.census = Some(Census { epoch, seen });
                return;
            }
            Reply::Unheard(id) => return self.take_back(message.flow, id),
            Reply::Invalid(reason) => return self.reject(message, reason),
        };
        // In a flood, only the greeting has an answer, and the ledger doesn't follow that.
        if !self.is_one_way
            && let Err(reason) = self.settle(&answer, message, now, wall_ns)
        {
            return self.reject(message, reason);
        }
        self.seen.answered = true;
        if answer.epoch != 0 && self.seen.epoch.is_none() {
            self.seen.epoch = Some(answer.epoch);
        }
    }

    /// Settles the request that `answer` belongs to, or says why there is none.
    #[inline]
    fn settle(
        &mut self,
        answer: &Answer,
        message: &Message<'_>,
        now: u64,
        wall_ns: u64,
    ) -> Result<(), &'static str> {
        let seq = self
            .ids
            .find(message.flow, answer.id, self.ledger.next_seq());
        if seq < self.ledger.next_seq()
            && let Some(reason) = self
                .codec
                .mismatch(message.payload, self.describe(seq, answer.id))
        {
            return Err(reason);
        }
        match self
            .ledger
            .reply(seq, message.flow, now, &mut self.tally.counts)
        {
            Fate::Received {
                rtt_ns,
                response_ns,
            } => {
                self.record(answer, rtt_ns, response_ns);
                if answer.refused && self.seen.first_refusal.is_none() {
                    self.seen.first_refusal = self.codec.explain_refusal(message.payload);
                }
                self.ledger.annotate(answer.kind, answer.refused);
                self.seen.last_received_ns = Some(now);
                // A stamp from the future, or from before the request, means that the wall clock
                // was set.
                let delay = message
                    .stamp_ns
                    .and_then(|stamp| wall_ns.checked_sub(stamp));
                if let Some(delay) = delay.filter(|&delay| delay <= rtt_ns) {
                    self.tally.receive_delay.record(delay, 1);
                }
                Ok(())
            }
            Fate::Noted => Ok(()),
            Fate::Unmatched(reason) => Err(reason),
        }
    }

    #[inline]
    fn record(&mut self, answer: &Answer, rtt_ns: u64, response_ns: u64) {
        let tally = &mut *self.tally;
        tally.counts.refused += u64::from(answer.refused);
        let class = if self.has_answer_kinds {
            answer.kind
        } else {
            answer.refused.into()
        };
        tally.rtt.record(class, rtt_ns, answer.refused);
        if self.times_responses {
            tally
                .response
                .record(answer.refused.into(), response_ns, answer.refused);
            self.seen.longest_lag_ns = self.seen.longest_lag_ns.max(response_ns - rtt_ns);
        }
        self.seen.last_server_time_ns = answer.server_time_ns;
        if let Some(ns) = answer.server_time_ns {
            tally.server_time.record(ns, 1);
        }
    }

    #[cold]
    fn take_back(&mut self, flow: usize, id: u64) {
        let seq = self.ids.find(flow, id, self.ledger.next_seq());
        if self.ledger.is_in_flight(seq) {
            self.ledger.reissue(seq, NO_FLOW);
            self.to_resend.push_back(seq);
        }
    }

    #[cold]
    fn reject(&mut self, message: &Message<'_>, reason: &'static str) {
        if self.seen.first_invalid.is_none() {
            let kept = message.payload.len().min(FIRST_INVALID_BYTES);
            self.seen.first_invalid = Some(message.payload[..kept].to_vec());
        }
        if self.is_counting && !self.is_one_way {
            self.tally.counts.invalid += 1;
            self.seen.invalid.add(reason, 1);
        }
    }

    #[inline]
    pub fn has_resends(&self) -> bool {
        !self.to_resend.is_empty()
    }

    pub fn record_handshake(&mut self, ns: u64, is_resumed: bool) {
        let times = if is_resumed {
            &mut self.tally.resumed_handshakes
        } else {
            &mut self.tally.full_handshakes
        };
        times.record(ns, 1);
    }

    /// Records that request `seq` never left.
    #[cold]
    pub fn fail(&mut self, seq: u64, reason: &'static str) {
        let before = self.tally.counts.send_errors;
        self.ledger.fail(seq, &mut self.tally.counts);
        self.seen
            .send_errors
            .add(reason, self.tally.counts.send_errors - before);
    }
}
