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

/// A reply or a train of them on its way to the driver: alone, and as the end of each request's
/// way.
#[derive(Default)]
struct Leaving {
    queued_ns: u64,
    alone: Vec<Timeline>,
    whole: Vec<Timeline>,
    transmitted: Option<(u64, u16)>,
}

#[derive(Default)]
pub struct Findings {
    /// From arrival to reply, up to the read, and from the sending call on.
    pub whole: Reservoir,
    pub receiving: Reservoir,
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
            Point::Drop
                if self
                    .leaving
                    .get(&event.buffer)
                    .is_some_and(|leaving| leaving.transmitted.is_none()) =>
            {
                self.leaving.remove(&event.buffer);
            }
            Point::Enqueue if self.is_tcp => self.connections.enqueue(event),
            Point::Enqueue => {
                if let Some((request, read)) = self.sockets.enqueue(event) {
                    self.found.strangers = self
                        .found
                        .strangers
                        .saturating_sub(read.ns.le(&cut_ns).into());
                    self.read(request, &read);
                }
            }
            Point::Read if self.is_tcp => self.read_stream(event, is_measured),
            Point::Read => match self.sockets.read(event) {
                Some(request) => self.read(
                    Request {
                        left_more: event.buffer != 0,
                        ..request
                    },
                    event,
                ),
                None => self.found.strangers += u64::from(is_measured),
            },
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
            (false, _) => request.split().for_each(|part| {
                self.hand_over(Request {
                    burst: arrival.ns,
                    ..part
                })
            }),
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
        for _ in 1..train.datagrams {
            self.reply(
                &Event {
                    id: 0,
                    digest: 0,
                    has_known_id: false,
                    ..*train
                },
                is_measured,
            );
        }
    }

    fn reply(&mut self, reply: &Event, is_measured: bool) {
        self.threads.note_send(reply);
        let request = match self.is_tcp {
            true => self.connections.answer(reply, &self.threads),
            false => self.pairing.answer(reply, &self.threads),
        };
        let whole = request
            .filter(|request| request.is_measured)
            .map(|request| request.timeline(Some(reply), &self.threads, &self.history));
        let alone = (is_measured
            && reply.since_ns > 0
            && reply.ns.saturating_sub(reply.since_ns) < LONGEST_SEND_NS)
            .then(|| {
                let mut timeline = Timeline::new(reply.since_ns);
                request::mark_sending(&mut timeline, reply);
                timeline.sample.socket = reply.socket;
                timeline
            });
        // The datagrams of a train share their buffer. Otherwise it has been freed, and is used
        // again.
        let leaving = self.leaving.entry(reply.buffer).or_default();
        let earlier = (leaving.queued_ns != reply.ns).then(|| {
            std::mem::replace(
                leaving,
                Leaving {
                    queued_ns: reply.ns,
                    ..Leaving::default()
                },
            )
        });
        leaving.whole.extend(whole);
        leaving.alone.extend(alone);
        earlier.into_iter().for_each(|earlier| self.settle(earlier));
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
        done.into_iter().for_each(|leaving| self.settle(leaving));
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
