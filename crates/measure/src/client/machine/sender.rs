//! Turns the schedule into requests on the flows, and settles those that never left.

use shortwire_datapath::seam::{Requester, Room};
use shortwire_datapath::stream::CONNECTION_CLOSED;
use shortwire_protocols::{Codec, Request};

use super::accounting::Accounting;
use super::schedule::{Schedule, Stretch};
use crate::client::workload::Workload;
use crate::ledger::NO_FLOW;

/// The token of a message whose failure is not counted. A request's token is its sequence number.
const UNCOUNTED: u64 = u64::MAX;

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

pub struct Sender {
    flows: usize,
    /// The flows use this source port and those after it. Where ids are scarce, they move on as
    /// those run out.
    first_port: usize,
    /// The flow whose turn it is, and how many requests it has had in this turn.
    turn: usize,
    sent_in_turn: usize,
    requests_per_turn: usize,
    /// The most requests to stamp with one send time: those that one system call carries.
    requests_per_flush: u64,
    /// Whether a flush ends with the turn of its flow.
    flushes_each_turn: bool,
    is_one_way: bool,
    has_handshakes: bool,
    /// Whether requests outlive their connection.
    asks_again: bool,
}

#[inline]
fn queue_request(
    link: &mut impl Requester,
    codec: &impl Codec,
    flow: usize,
    token: u64,
    request: Request,
) {
    let len = codec.request_len(request);
    link.queue(flow, token, len, |out| codec.write(request, out));
}

impl Sender {
    pub fn new(workload: &Workload, link: &impl Requester, codec: &impl Codec) -> Self {
        let requests_per_turn = workload.requests_per_turn.clamp(1, link.batch());
        let flushes_each_turn = workload.flows > 1 && !link.batches_across_flows();
        let requests_per_flush = if flushes_each_turn {
            requests_per_turn
        } else {
            link.batch()
        };
        Self {
            flows: workload.flows,
            first_port: 0,
            turn: 0,
            sent_in_turn: 0,
            requests_per_turn,
            requests_per_flush: requests_per_flush as u64,
            flushes_each_turn,
            is_one_way: workload.is_one_way,
            has_handshakes: workload.has_handshakes,
            asks_again: codec.asks_again() && workload.reconnects,
        }
    }

    /// The datapath's flow that the next request will use.
    #[inline]
    pub fn flow(&self) -> usize {
        self.first_port + self.turn
    }

    #[inline]
    fn pass_turn(&mut self) {
        self.turn = if self.turn + 1 == self.flows {
            0
        } else {
            self.turn + 1
        };
        self.sent_in_turn = 0;
    }

    /// The flow whose turn it is, or the next one that has room.
    #[inline]
    fn pick_flow(&mut self, link: &impl Requester) -> Result<usize, Obstacle> {
        // Of the flows' obstacles, the one that is soonest overcome.
        let mut obstacle = Obstacle::Disconnected;
        for _ in 0..self.flows {
            match link.room(self.flow()) {
                Room::Yes => return Ok(self.flow()),
                Room::Full => obstacle = Obstacle::Backpressure,
                Room::Reconnecting if obstacle != Obstacle::Backpressure => {
                    obstacle = Obstacle::Reconnecting
                }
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
    pub fn is_cut_off(&mut self, link: &impl Requester) -> bool {
        matches!(
            self.pick_flow(link),
            Err(Obstacle::Unreachable(_) | Obstacle::Disconnected)
        )
    }

    #[cold]
    fn move_to_rested_ports(&mut self, accounting: &mut Accounting<impl Codec>, seq: u64) {
        if let Some(first_port) = accounting.ids.rested_ports(self.flows, seq) {
            self.first_port = first_port;
        }
    }

    #[inline]
    fn queue_round_trip(
        &mut self,
        link: &mut impl Requester,
        accounting: &mut Accounting<impl Codec>,
        schedule: &mut Schedule,
        now: u64,
    ) -> Result<(), Obstacle> {
        let flow = self.pick_flow(link)?;
        if accounting.ledger.is_full() {
            return Err(Obstacle::TooManyInFlight);
        }
        let seq = accounting.ledger.next_seq();
        let Some(request) = accounting.request(flow, seq, now) else {
            self.move_to_rested_ports(accounting, seq);
            self.pass_turn();
            return Err(Obstacle::NoFreeId);
        };
        queue_request(link, &accounting.codec, flow, seq, request);
        accounting.ledger.issue(flow, schedule.advance(now));
        if accounting.ids.is_spent(flow) {
            self.move_to_rested_ports(accounting, seq);
        }
        Ok(())
    }

    /// The server does the counting, so the ledger doesn't follow it.
    #[inline]
    fn queue_one_way(
        &mut self,
        link: &mut impl Requester,
        accounting: &Accounting<impl Codec>,
        stretch: &mut Stretch,
        now: u64,
    ) -> Result<(), Obstacle> {
        let flow = self.pick_flow(link)?;
        let seq = stretch.attempts;
        let counted = accounting.is_counting;
        let request = Request {
            id: seq,
            seq,
            ordinal: seq,
            counted,
            wants_reply: false,
        };
        let token = if counted { seq } else { UNCOUNTED };
        queue_request(link, &accounting.codec, flow, token, request);
        stretch.schedule.advance(now);
        Ok(())
    }

    /// Queues one flush of what is due at `now`, and says whether there was any.
    #[inline]
    pub fn queue_due(
        &mut self,
        link: &mut impl Requester,
        accounting: &mut Accounting<impl Codec>,
        stretch: &mut Stretch,
        now: u64,
    ) -> Result<bool, Obstacle> {
        let mut most = self.requests_per_flush;
        let mut requests_per_turn = self.requests_per_turn;
        // Each connection keeps its own share of the window, however its replies come.
        if self.flushes_each_turn
            && let Some((flow, room)) = link.emptiest_flow()
        {
            self.turn = flow;
            self.sent_in_turn = 0;
            requests_per_turn = room.min(link.batch());
            most = requests_per_turn as u64;
        }
        let mut queued = 0;
        while queued < most && stretch.is_due(now, accounting.ledger.in_flight()) {
            let outcome = if self.is_one_way {
                self.queue_one_way(link, accounting, stretch, now)
            } else {
                self.queue_round_trip(link, accounting, &mut stretch.schedule, now)
            };
            match outcome {
                Ok(()) => {}
                // With requests queued, a lack of room may only mean that it is time to flush.
                Err(_) if queued > 0 => break,
                Err(obstacle) => return Err(obstacle),
            }
            queued += 1;
            stretch.attempts += 1;
            self.sent_in_turn += 1;
            if self.sent_in_turn >= requests_per_turn {
                self.pass_turn();
                if self.flushes_each_turn {
                    break;
                }
            }
        }
        Ok(queued > 0)
    }

    /// Queues a message that is no request of the run, if a flow has room.
    pub fn queue_aside(&mut self, link: &mut impl Requester, message: &[u8]) {
        if let Ok(flow) = self.pick_flow(link) {
            link.queue(flow, UNCOUNTED, message.len(), |out| {
                out.copy_from_slice(message)
            });
        }
    }

    /// Settles the requests that never left, and those of connections that have ended. Says whether
    /// any never left.
    #[inline]
    pub fn settle_failures(
        &mut self,
        link: &mut impl Requester,
        accounting: &mut Accounting<impl Codec>,
    ) -> bool {
        let mut has_failures = false;
        link.take_failures(|token, reason| {
            if self.asks_again && reason == CONNECTION_CLOSED {
                return;
            }
            has_failures = true;
            if !self.is_one_way {
                accounting.fail(token, reason);
            } else if token != UNCOUNTED {
                accounting.seen.send_errors.add(reason, 1);
            }
        });
        while self.has_handshakes
            && let Some((ns, is_resumed)) = link.take_handshake()
        {
            accounting.record_handshake(ns, is_resumed);
        }
        while let Some(flow) = link.take_closed() {
            accounting.ids.forget_flow(flow);
            if self.asks_again {
                let detached = accounting.ledger.detach_flow(flow);
                accounting.to_resend.extend(detached);
            } else {
                accounting
                    .ledger
                    .lose_flow(flow, &mut accounting.tally.counts);
            }
        }
        has_failures
    }

    /// Queues again what was in flight on connections that have ended, as far as there is room.
    /// Says whether there was any.
    #[cold]
    pub fn queue_resends(
        &mut self,
        link: &mut impl Requester,
        accounting: &mut Accounting<impl Codec>,
        now: u64,
    ) -> bool {
        link.set_demand(true);
        let mut has_queued = false;
        while let Some(&seq) = accounting.to_resend.front() {
            if !accounting.ledger.is_in_flight(seq) {
                accounting.to_resend.pop_front();
                continue;
            }
            let flow = match self.pick_flow(link) {
                Ok(flow) => flow,
                Err(Obstacle::Unreachable(_) | Obstacle::Disconnected) => {
                    accounting
                        .ledger
                        .lose_flow(NO_FLOW, &mut accounting.tally.counts);
                    accounting.to_resend.clear();
                    break;
                }
                Err(_) => break,
            };
            let Some(request) = accounting.request(flow, seq, now) else {
                break;
            };
            queue_request(link, &accounting.codec, flow, seq, request);
            accounting.ledger.reissue(seq, flow);
            accounting.seen.resent += u64::from(accounting.ledger.is_counted(seq));
            accounting.to_resend.pop_front();
            has_queued = true;
        }
        has_queued
    }
}
