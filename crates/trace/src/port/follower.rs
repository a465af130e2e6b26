//! Takes a port's events in order of time, and makes samples of them. It touches neither the kernel
//! nor a clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shortwire_sys::trace::{Event, Point, Task};

use super::connections::Connections;
use super::evidence::Tally;
use super::pairing::{Key, Pairing};
use super::request::{self, Request, Threads};
use super::sockets::Sockets;
use crate::activity::History;
use crate::step::{Leg, Step};
use crate::timeline::Timeline;
use crate::waterfall::Reservoir;

/// What has been still for this long is forgotten, so that memory stays bounded.
const MEMORY_NS: u64 = 30_000_000_000;
/// A call that began longer ago than this did not send the packet: a timer did.
const LONGEST_SEND_NS: u64 = 1_000_000_000;
const MOST_READERS: usize = 64;

/// A reply, or a train of them, on its way to the driver. `alone` has each reply's timeline from
/// the sending call on, and `whole` from its request's arrival on.
#[derive(Default)]
struct Leaving {
    queued_ns: u64,
    alone: Vec<Timeline>,
    whole: Vec<Timeline>,
    transmitted: Option<(u64, u16)>,
}

#[derive(Default)]
pub struct Findings {
    /// From arrival to reply.
    pub whole: Reservoir,
    /// From arrival to the read.
    pub receiving: Reservoir,
    /// From the sending call on.
    pub sending: Reservoir,
    pub readers: BTreeMap<u64, BTreeSet<Task>>,
    /// Measured requests that were not dropped, and those of them that were handed to the
    /// application.
    pub arrived: u64,
    pub handled: u64,
    pub unanswered: u64,
    /// Reads of datagrams whose arrival we missed.
    pub strangers: u64,
    pub most_in_hand: usize,
}

#[derive(Default)]
pub struct Follower {
    pub is_tcp: bool,
    /// Without probes on the socket, a request goes from its arrival straight to its reply.
    pub sees_reads: bool,
    pub sockets: Sockets,
    connections: Connections,
    pub pairing: Pairing,
    threads: Threads,
    /// It is told of events ahead of the rest, since a span is reported only when it ends.
    pub history: History,
    leaving: HashMap<u64, Leaving>,
    /// By CPU, in case it is dropped next.
    last_arrival: HashMap<u16, (u64, Key)>,
    pub found: Findings,
}

impl Follower {
    pub fn new(is_tcp: bool, sees_reads: bool) -> Self {
        Self {
            is_tcp,
            sees_reads,
            ..Self::default()
        }
    }

    pub fn tally(&self) -> Tally {
        if self.is_tcp {
            self.connections.tally
        } else {
            self.pairing.tally
        }
    }

    /// Requests that arrive after `cut_ns` are followed, but give no sample.
    pub fn take(&mut self, event: &Event, cut_ns: u64) {
        let is_measured = event.ns <= cut_ns;
        match event.point {
            Point::Arrive => self.arrive(event, is_measured),
            Point::Drop if event.at_server => self.note_drop(event),
            Point::Drop => self.note_reply_drop(event),
            Point::Enqueue if self.is_tcp => self.connections.enqueue(event),
            Point::Enqueue => self.enqueue_datagram(event, cut_ns),
            Point::Read if self.is_tcp => self.read_stream(event, is_measured),
            Point::Read => self.read_datagram(event, is_measured),
            Point::Run => self.threads.note_run(event),
            Point::Queue if self.is_tcp => self.reply(event, is_measured),
            Point::Queue => self.reply_train(event, is_measured),
            Point::Transmit => {
                // With a VLAN or a bond it passes again on the lower device, so it is settled only
                // later.
                if let Some(leaving) = self.leaving.get_mut(&event.buffer) {
                    leaving.transmitted = Some((event.ns, event.cpu));
                }
            }
            _ => {}
        }
    }

    fn arrive(&mut self, arrival: &Event, is_measured: bool) {
        let mut request = Request::new(arrival, is_measured);
        if self.is_tcp {
            request.datagrams = 1;
        }
        match (self.sees_reads, self.is_tcp) {
            // How many requests a segment holds shows only when it is read.
            (true, true) => return self.connections.arrive(arrival, request),
            (true, false) => self.sockets.arrive(request),
            (false, _) => {
                for part in request.split() {
                    self.hand_over(Request {
                        burst: arrival.ns,
                        ..part
                    });
                }
            }
        }
        self.found.arrived += u64::from(is_measured) * u64::from(request.datagrams);
    }

    fn note_drop(&mut self, drop: &Event) {
        let unread = self
            .last_arrival
            .remove(&drop.cpu)
            .filter(|(buffer, _)| *buffer == drop.buffer);
        let handed_over = unread.and_then(|(_, key)| self.pairing.remove(key));
        let dropped = handed_over.or_else(|| self.sockets.take_dropped(drop));
        if let Some(request) = dropped.filter(|request| request.is_measured) {
            self.found.arrived -= u64::from(request.datagrams);
            self.found.handled -= u64::from(handed_over.is_some());
        }
    }

    fn note_reply_drop(&mut self, drop: &Event) {
        if let Some(leaving) = self.leaving.get(&drop.buffer)
            && leaving.transmitted.is_none()
        {
            self.leaving.remove(&drop.buffer);
        }
    }

    fn enqueue_datagram(&mut self, event: &Event, cut_ns: u64) {
        let Some((request, read)) = self.sockets.enqueue(event) else {
            return;
        };
        // The read came first, and was counted as one of a datagram whose arrival we missed.
        if read.ns <= cut_ns {
            self.found.strangers = self.found.strangers.saturating_sub(1);
        }
        self.read(request, &read);
    }

    fn read_datagram(&mut self, read: &Event, is_measured: bool) {
        match self.sockets.read(read) {
            Some(mut request) => {
                request.left_more = read.buffer != 0;
                self.read(request, read);
            }
            None => self.found.strangers += u64::from(is_measured),
        }
    }

    fn read(&mut self, request: Request, read: &Event) {
        let request = Request {
            read: Some(read.into()),
            process: read.task.process,
            sleeps: read.sleeps,
            burst: self.threads.note_read(read),
            ..request
        };
        let readers = self.found.readers.entry(read.socket).or_default();
        if readers.len() < MOST_READERS {
            readers.insert(read.task);
        }
        for request in request.split() {
            if request.is_measured {
                self.found
                    .receiving
                    .offer(request.timeline(None, &self.threads, &self.history).sample);
            }
            self.hand_over(request);
        }
    }

    fn read_stream(&mut self, read: &Event, is_measured: bool) {
        let Some(requests) = self.connections.read(read) else {
            return;
        };
        if requests.is_empty() {
            self.found.strangers += u64::from(is_measured);
        }
        for request in requests {
            self.found.arrived += u64::from(request.is_measured);
            self.read(request, read);
        }
    }

    fn hand_over(&mut self, request: Request) {
        self.found.handled += u64::from(request.is_measured);
        match (self.is_tcp, self.sees_reads) {
            (true, true) => return self.connections.hand_over(request),
            (true, false) => return self.connections.hand_over_unread(request),
            (false, _) => {}
        }
        let key = self.pairing.add(request);
        self.found.most_in_hand = self.found.most_in_hand.max(self.pairing.len());
        if !self.sees_reads {
            self.last_arrival
                .insert(request.arrived.cpu, (request.buffer, key));
        }
    }

    /// Only the first datagram's payload is known, and they all leave together.
    fn reply_train(&mut self, train: &Event, is_measured: bool) {
        self.reply(train, is_measured);
        let later = Event {
            id: 0,
            digest: 0,
            has_known_id: false,
            ..*train
        };
        for _ in 1..train.datagrams {
            self.reply(&later, is_measured);
        }
    }

    fn reply(&mut self, reply: &Event, is_measured: bool) {
        self.threads.note_send(reply);
        let request = if self.is_tcp {
            self.connections.answer(reply, &self.threads)
        } else {
            self.pairing.answer(reply, &self.threads)
        };
        // The datagrams of a train share their buffer, and are queued at the same time. At any
        // other time, the buffer has been freed and used again, so the reply that it held is done.
        let leaving = self.leaving.entry(reply.buffer).or_default();
        let mut earlier = None;
        if leaving.queued_ns != reply.ns {
            earlier = Some(std::mem::take(leaving));
            leaving.queued_ns = reply.ns;
        }
        if let Some(request) = request
            && request.is_measured
        {
            let timeline = request.timeline(Some(reply), &self.threads, &self.history);
            leaving.whole.push(timeline);
        }
        let is_from_call =
            reply.since_ns > 0 && reply.ns.saturating_sub(reply.since_ns) < LONGEST_SEND_NS;
        if is_measured && is_from_call {
            let mut timeline = Timeline::new(reply.since_ns);
            request::mark_sending(&mut timeline, reply);
            timeline.sample.socket = reply.socket;
            leaving.alone.push(timeline);
        }
        if let Some(earlier) = earlier {
            self.settle(earlier);
        }
    }

    fn settle(&mut self, leaving: Leaving) {
        let found = &mut self.found;
        for (timelines, samples) in [
            (leaving.whole, &mut found.whole),
            (leaving.alone, &mut found.sending),
        ] {
            for mut timeline in timelines {
                if let Some((ns, cpu)) = leaving.transmitted {
                    timeline.mark(Leg::Server.at(Step::Qdisc), ns, Some(cpu));
                }
                samples.offer(timeline.sample);
            }
        }
    }

    /// Call it now and then. A request that was read more than `timeout_ns` ago counts as
    /// unanswered.
    pub fn tidy(&mut self, now_ns: u64, timeout_ns: u64) {
        let overdue_ns = now_ns.saturating_sub(timeout_ns);
        self.found.unanswered += self.pairing.expire_before(overdue_ns);
        let is_done =
            |leaving: &Leaving| leaving.transmitted.is_some() || leaving.queued_ns < overdue_ns;
        let done: Vec<Leaving> = self
            .leaving
            .extract_if(|_, leaving| is_done(leaving))
            .map(|(_, leaving)| leaving)
            .collect();
        for leaving in done {
            self.settle(leaving);
        }
        let forgotten_ns = now_ns.saturating_sub(MEMORY_NS.max(timeout_ns));
        self.sockets.forget_before(forgotten_ns);
        self.connections.forget_before(forgotten_ns);
        self.threads.forget_before(forgotten_ns);
    }

    /// Call it where events are missing: nothing that is under way can be followed across the gap.
    pub fn start_over(&mut self) {
        self.tidy(u64::MAX, 0);
    }
}
