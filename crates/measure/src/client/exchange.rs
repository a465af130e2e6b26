//! A worker's hot path: turns the schedule into requests, and replies into counts and times.

use std::collections::VecDeque;

use shortwire_datapath::Reasons;
use shortwire_datapath::seam::{Message, Requester, Room};
use shortwire_datapath::stream::CONNECTION_CLOSED;
use shortwire_sys::clock;

use super::plan::Plan;
use super::schedule::{Next, Schedule};
use crate::ids::Ids;
use crate::ledger::{Fate, Ledger, NO_FLOW};
use crate::protocol::{Answer, Protocol, Reply, Request};
use crate::tally::Tally;

/// How much of the first invalid message is kept to explain it.
const STRANGER_BYTES: usize = 256;

/// Why a request that was due could not be queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// No connection has room: the server or the network is pushing back.
    Backpressure,
    /// Every id is taken by a request that may still be answered.
    NoFreeId,
    TooManyInFlight,
    /// Every connection has ended, and new ones are being made.
    Reconnecting,
    /// The same, but the last try of each failed. It has the reason of one.
    Unreachable(&'static str),
    /// Every connection has closed for good.
    Disconnected,
}

impl Obstacle {
    /// Whether it is the doing of the server or the network.
    pub fn is_remote(self) -> bool {
        !matches!(self, Self::NoFreeId | Self::TooManyInFlight)
    }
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
    pub stranger: Option<Vec<u8>>,
    /// The server's counter for our requests, as the first counted reply named it.
    pub epoch: Option<u32>,
    /// The server's count of our requests, or `Some(None)` if it said that it has none.
    pub census: Option<Option<u64>>,
    pub longest_lag_ns: u64,
    pub obstacle: Option<Obstacle>,
    /// Counted requests that were asked again, each time counted.
    pub resent: u64,
}

/// Everything but the datapath, which stays borrowed while a batch is read.
pub struct Books<P> {
    pub protocol: P,
    pub ledger: Ledger,
    ids: Ids,
    pub tally: Box<Tally>,
    pub seen: Observations,
    pub counting: bool,
    is_probe: bool,
    times_responses: bool,
    /// Workers take turns through a query file: this worker's first ordinal, and the step to its next.
    ordinals: (u64, u64),
}

impl<P: Protocol> Books<P> {
    #[inline]
    fn ordinal(&self, seq: u64) -> u64 {
        self.ordinals.0.wrapping_add(self.ledger.ordinal(seq).wrapping_mul(self.ordinals.1))
    }

    /// The place in the query file after the last counted request.
    pub fn next_query(&self) -> u64 {
        let last = self.ledger.next_seq().checked_sub(1).filter(|&seq| self.ledger.is_counted(seq));
        last.map_or(0, |seq| self.ordinal(seq).saturating_add(1))
    }

    #[inline]
    fn request(&self, id: u64, seq: u64) -> Request {
        Request {
            id,
            seq,
            ordinal: self.ordinal(seq),
            counted: self.ledger.is_counted(seq) && !self.is_probe,
        }
    }

    /// `wall_ns` is `now` on the clock of the kernel's stamps.
    #[inline]
    fn take(&mut self, message: &Message<'_>, now: u64, wall_ns: u64) {
        let answer = match self.protocol.read(message.payload) {
            Reply::Answer(answer) => answer,
            Reply::Census { epoch, seen } => {
                self.seen.census = Some((epoch != 0 && self.seen.epoch == Some(epoch)).then_some(seen));
                return;
            }
            Reply::Invalid(reason) => return self.reject(message, reason),
        };
        let seq = self.ids.find(message.flow, answer.id, self.ledger.next_seq());
        if seq < self.ledger.next_seq()
            && let Some(reason) = self.protocol.misfit(message.payload, seq, self.ordinal(seq))
        {
            return self.reject(message, reason);
        }
        match self.ledger.reply(seq, message.flow, now, &mut self.tally.counts) {
            Fate::Received { rtt_ns, response_ns } => {
                self.record(&answer, rtt_ns, response_ns);
                self.ledger.annotate(answer.kind, answer.refused);
                self.seen.last_received_ns = Some(now);
                // A stamp from the future, or from before the request, means that the wall clock was set.
                let delay = message.stamp_ns.and_then(|stamp| wall_ns.checked_sub(stamp));
                if let Some(delay) = delay.filter(|&delay| delay <= rtt_ns) {
                    self.tally.receive_delay.record(delay, 1);
                }
            }
            Fate::Noted => {}
            Fate::Unmatched(reason) => return self.reject(message, reason),
        }
        self.seen.answered = true;
        if answer.epoch != 0 && self.seen.epoch.is_none() {
            self.seen.epoch = Some(answer.epoch);
        }
    }

    #[inline]
    fn record(&mut self, answer: &Answer, rtt_ns: u64, response_ns: u64) {
        let tally = &mut *self.tally;
        tally.counts.refused += u64::from(answer.refused);
        tally.answers[answer.kind] += 1;
        tally.rtt.record(rtt_ns, answer.refused);
        if self.times_responses {
            tally.response.record(response_ns, answer.refused);
            self.seen.longest_lag_ns = self.seen.longest_lag_ns.max(response_ns - rtt_ns);
        }
        self.seen.last_server_time_ns = answer.server_time_ns;
        if let Some(ns) = answer.server_time_ns {
            tally.server_time.record(ns, 1);
        }
    }

    #[cold]
    fn reject(&mut self, message: &Message<'_>, reason: &'static str) {
        self.seen
            .stranger
            .get_or_insert_with(|| message.payload.iter().copied().take(STRANGER_BYTES).collect());
        if self.counting {
            self.tally.counts.invalid += 1;
            self.seen.invalid.add(reason, 1);
        }
    }
}

/// What one call of [`Exchange::send`] did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sent {
    pub attempts: u64,
    pub departed_ns: u64,
    pub obstacle: Option<Obstacle>,
}

pub struct Exchange<D, P> {
    pub datapath: D,
    pub books: Books<P>,
    flows: usize,
    /// The flows use this source port and those after it. Where ids are scarce, they move on as those run out.
    first_port: usize,
    /// The flow whose turn it is, and how many requests it has had in this turn.
    turn: (usize, usize),
    requests_per_turn: usize,
    /// The most requests to stamp with one send time: those that one system call carries.
    requests_per_flush: u64,
    stamped: bool,
    /// Whether requests outlive their connection, and those that wait for a new one.
    asks_again: bool,
    to_resend: VecDeque<u64>,
}

/// The token of a message that is no request.
const NO_REQUEST: u64 = u64::MAX;

impl<D: Requester, P: Protocol> Exchange<D, P> {
    pub fn new(datapath: D, protocol: P, plan: &Plan, worker: usize) -> Self {
        let flows = plan.share(plan.flows as u64, worker) as usize;
        // A flow gets several requests in a row only where the window holds that many for every flow anyway.
        let at_once = plan
            .window
            .map_or(0, |window| plan.config.count.map_or(window, |count| window.min(count as usize)));
        let requests_per_turn = (at_once / plan.flows).clamp(1, datapath.batch());
        let stride = plan.config.queries_between + 1;
        let spans_batch = flows == 1 || datapath.batches_across_flows();
        Self {
            asks_again: protocol.asks_again() && !plan.config.connection_per_request,
            to_resend: VecDeque::new(),
            books: Books {
                ledger: Ledger::new(flows * plan.ports_per_flow, plan.timeout_ns),
                ids: Ids::new(protocol.id_space(), flows * plan.ports_per_flow, plan.id_hold_ns()),
                protocol,
                tally: Box::new(Tally::new(&plan.shape)),
                seen: Observations::default(),
                counting: false,
                is_probe: plan.config.is_probe,
                times_responses: plan.shape.has_response,
                ordinals: (plan.config.first_query + stride * worker as u64, stride * plan.cpus.len() as u64),
            },
            flows,
            first_port: 0,
            turn: (0, 0),
            requests_per_turn,
            requests_per_flush: if spans_batch { datapath.batch() } else { requests_per_turn } as u64,
            stamped: plan.options.timestamps,
            datapath,
        }
    }

    /// Accounts for the batch that the datapath has just received, at `now`.
    #[inline]
    pub fn read(&mut self, now: u64) {
        let wall_ns = if self.stamped { clock::wall_ns() } else { 0 };
        self.datapath.read(|message| self.books.take(message, now, wall_ns));
    }

    /// The datapath's flow that the next request will use.
    #[inline]
    pub fn port(&self) -> usize {
        self.first_port + self.turn.0
    }

    #[inline]
    fn pass_turn(&mut self) {
        self.turn = (if self.turn.0 + 1 == self.flows { 0 } else { self.turn.0 + 1 }, 0);
    }

    /// The flow whose turn it is, or the next one that has room.
    #[inline]
    fn pick_flow(&mut self) -> Result<usize, Obstacle> {
        let mut obstacle = Obstacle::Disconnected;
        for _ in 0..self.flows {
            match self.datapath.room(self.port()) {
                Room::Yes => return Ok(self.port()),
                Room::Full => obstacle = Obstacle::Backpressure,
                Room::Reconnecting if obstacle != Obstacle::Backpressure => obstacle = Obstacle::Reconnecting,
                Room::Unreachable(reason) if obstacle == Obstacle::Disconnected => {
                    obstacle = Obstacle::Unreachable(reason);
                }
                _ => {}
            }
            self.pass_turn();
        }
        Err(obstacle)
    }

    /// Whether the server takes no connection.
    pub fn is_cut_off(&mut self) -> bool {
        matches!(self.pick_flow(), Err(Obstacle::Unreachable(_) | Obstacle::Disconnected))
    }

    /// Fails the request that is due, since there is no connection for it. Holding it back would hide the outage.
    #[cold]
    pub fn turn_away(&mut self, schedule: &mut Schedule, now: u64, reason: &'static str) {
        let Books { ledger, tally, seen, .. } = &mut self.books;
        let seq = ledger.next_seq();
        ledger.issue(0, schedule.advance(now));
        ledger.depart(now);
        ledger.fail(seq, &mut tally.counts);
        ledger.stalls.note_turned_away();
        seen.send_errors.add(reason, ledger.is_counted(seq).into());
    }

    #[inline]
    fn queue_one(&mut self, schedule: &mut Schedule, now: u64) -> Result<(), Obstacle> {
        let flow = self.pick_flow()?;
        let books = &mut self.books;
        if books.ledger.is_full() {
            return Err(Obstacle::TooManyInFlight);
        }
        let seq = books.ledger.next_seq();
        let Some(id) = books.ids.assign(flow, seq, now, |holder| books.ledger.awaits(holder)) else {
            self.first_port = books.ids.rested_ports(self.flows, seq).unwrap_or(self.first_port);
            self.pass_turn();
            return Err(Obstacle::NoFreeId);
        };
        let request = books.request(id, seq);
        self.datapath.queue(flow, seq, books.protocol.request_len(request.ordinal), |out| {
            books.protocol.write(request, out)
        });
        books.ledger.issue(flow, schedule.advance(now));
        if books.ids.is_spent(flow) {
            self.first_port = books.ids.rested_ports(self.flows, seq).unwrap_or(self.first_port);
        }
        self.turn.1 += 1;
        if self.turn.1 == self.requests_per_turn {
            self.pass_turn();
        }
        Ok(())
    }

    /// Sends one flush of what is due at `now`: at most `limit` requests, and none whose slot starts at `end` or later.
    #[inline]
    pub fn send(&mut self, schedule: &mut Schedule, now: u64, limit: u64, end: u64) -> Sent {
        let mut sent = Sent::default();
        let one_flow_only = self.flows > 1 && !self.datapath.batches_across_flows();
        while sent.attempts < limit.min(self.requests_per_flush)
            && matches!(schedule.next(self.books.ledger.in_flight()), Next::At(time) if time <= now)
            && schedule.end_of_slot() < end
        {
            if let Err(obstacle) = self.queue_one(schedule, now) {
                // With requests queued, a lack of room may only mean that it is time to flush.
                sent.obstacle = Some(obstacle).filter(|_| sent.attempts == 0);
                break;
            }
            sent.attempts += 1;
            if one_flow_only && self.turn.1 == 0 {
                break;
            }
        }
        if sent.attempts > 0 {
            sent.departed_ns = clock::now_ns();
            self.books.ledger.depart(sent.departed_ns);
            self.datapath.flush();
        }
        sent
    }

    /// Settles the requests that never left, and those of connections that have ended. Says whether any never left.
    #[inline]
    pub fn settle_failures(&mut self) -> bool {
        let mut any = false;
        self.datapath.take_failures(|seq, reason| {
            if self.asks_again && reason == CONNECTION_CLOSED {
                return;
            }
            let Books { ledger, tally, seen, .. } = &mut self.books;
            let before = tally.counts.send_errors;
            ledger.fail(seq, &mut tally.counts);
            seen.send_errors.add(reason, tally.counts.send_errors - before);
            any = true;
        });
        while let Some(flow) = self.datapath.take_closed() {
            if self.asks_again {
                self.to_resend.extend(self.books.ledger.detach_flow(flow));
            } else {
                self.books.ledger.lose_flow(flow, &mut self.books.tally.counts);
            }
        }
        if !self.to_resend.is_empty() {
            self.resend();
        }
        any
    }

    /// Asks again what was in flight on connections that have ended, as far as there is room.
    #[cold]
    fn resend(&mut self) {
        let now = clock::now_ns();
        let mut is_queued = false;
        while let Some(&seq) = self.to_resend.front() {
            if !self.books.ledger.is_in_flight(seq) {
                self.to_resend.pop_front();
                continue;
            }
            let flow = match self.pick_flow() {
                Ok(flow) => flow,
                // It may only be that the datapath's batch is full.
                Err(_) if std::mem::take(&mut is_queued) => {
                    self.datapath.flush();
                    continue;
                }
                Err(Obstacle::Unreachable(_) | Obstacle::Disconnected) => {
                    self.books.ledger.lose_flow(NO_FLOW, &mut self.books.tally.counts);
                    self.to_resend.clear();
                    break;
                }
                Err(_) => break,
            };
            let books = &mut self.books;
            let Some(id) = books.ids.assign(flow, seq, now, |holder| books.ledger.awaits(holder)) else {
                break;
            };
            let request = books.request(id, seq);
            let len = books.protocol.request_len(request.ordinal);
            self.datapath.queue(flow, seq, len, |out| books.protocol.write(request, out));
            books.ledger.reissue(seq, flow);
            books.seen.resent += u64::from(books.ledger.is_counted(seq));
            self.to_resend.pop_front();
            is_queued = true;
        }
        if is_queued {
            self.datapath.flush();
        }
    }

    /// Asks the server how many of our requests it saw. Returns false if the protocol has no such question.
    pub fn ask_for_census(&mut self) -> bool {
        let (Some(message), Ok(flow)) = (self.books.protocol.census_request(), self.pick_flow()) else {
            return false;
        };
        self.datapath.queue(flow, NO_REQUEST, message.len(), |out| out.copy_from_slice(&message));
        self.datapath.flush();
        true
    }
}
