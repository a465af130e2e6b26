//! Lays one round trip out from the probes' events.
//!
//! One request is in flight, so all events between its departure and its reply are its own. The
//! walk goes backwards from the reply, which leaves out what a late reply to an earlier request
//! caused.

use shortwire_sys::trace::{Event, Point};

use crate::step::{FIRST, LAST, Leg, Slot, Step};
use crate::timeline::Timeline;

/// The events of one end.
#[derive(Clone, Copy)]
struct End<'a> {
    events: &'a [Event],
    is_server: bool,
}

impl<'a> End<'a> {
    fn at(self, point: Point) -> impl DoubleEndedIterator<Item = &'a Event> {
        self.events
            .iter()
            .filter(move |event| event.point == point && event.at_server == self.is_server)
    }

    /// The last event at `point` up to a moment.
    fn last(self, point: Point, until_ns: u64) -> Option<&'a Event> {
        // With a VLAN, a bond or a bridge a packet comes by once for each device. A stage starts at
        // the first.
        let device = match point {
            Point::Queue | Point::Arrive => self.at(point).next().map(|first| first.device),
            _ => None,
        };
        self.at(point).rfind(|event| {
            event.ns <= until_ns && device.is_none_or(|device| event.device == device)
        })
    }
}

/// What the walk found at one end.
#[derive(Clone, Copy, Default)]
struct Found<'a> {
    arrive: Option<&'a Event>,
    enqueue: Option<&'a Event>,
    read: Option<&'a Event>,
    /// The packet that completed the message, and the one that the sending thread queued itself.
    queue: Option<&'a Event>,
    sender: Option<&'a Event>,
}

struct Walk {
    is_tcp: bool,
    cursor_ns: u64,
    /// Latest first.
    marks: Vec<(Slot, u64, Option<u16>)>,
}

impl Walk {
    fn step<'a>(&mut self, end: End<'a>, point: Point, slot: Slot) -> Option<&'a Event> {
        // A spinning reader can have the message before the kernel announces it, and veth passes a
        // packet on before its driver returns. The stage after these then takes no time.
        let may_trail = matches!(point, Point::Enqueue | Point::Transmitted);
        let event = match end.last(point, self.cursor_ns) {
            Some(event) => event,
            None if may_trail => end.at(point).next()?,
            None => return None,
        };
        self.cursor_ns = self.cursor_ns.min(event.ns);
        self.marks.push((slot, self.cursor_ns, Some(event.cpu)));
        Some(event)
    }

    /// `from` is the leg that sent the message.
    fn receiving<'a>(&mut self, end: End<'a>, leg: Leg, from: Leg, found: &mut Found<'a>) {
        self.step(end, Point::Return, leg.at(Step::SyscallReturn));
        found.read = self.step(end, Point::Read, leg.at(Step::Copy));
        found.enqueue = self.step(end, Point::Enqueue, leg.at(Step::TransportInput));
        self.step(end, Point::LocalIn, leg.at(Step::IpInput));
        found.arrive = self.step(end, Point::Arrive, leg.at(Step::Softirq));
        self.step(end, Point::Interrupt, from.at(Step::Network));
    }

    fn sending<'a>(&mut self, end: End<'a>, leg: Leg, found: &mut Found<'a>) {
        self.step(end, Point::Transmitted, leg.at(Step::Driver));
        self.step(end, Point::Transmit, leg.at(Step::Qdisc));
        found.queue = self.step(end, Point::Queue, leg.at(Step::IpOutput));
        self.step(end, Point::LocalOut, leg.at(Step::TransportOutput));
        // TCP's later segments leave on an ACK or a timer, in the name of whichever thread is
        // running.
        found.sender = if self.is_tcp {
            found.queue.and(end.at(Point::Queue).next())
        } else {
            found.queue
        };
        if let Some(sender) = found.sender
            && (1..=self.cursor_ns).contains(&sender.since_ns)
        {
            self.cursor_ns = sender.since_ns;
            self.marks
                .push((leg.at(Step::Application), sender.since_ns, Some(sender.cpu)));
        }
    }
}

/// The events in which `thread` got a CPU.
fn runs_of(events: &[Event], thread: u32) -> impl Iterator<Item = &Event> {
    events
        .iter()
        .filter(move |event| event.point == Point::Run && event.thread == thread)
}

fn holds(events: &[Event]) -> impl Iterator<Item = &Event> {
    events.iter().filter(|event| event.point == Point::Held)
}

/// Takes the waits of an end's thread out of the steps that needed it, from its message's arrival
/// to `until_ns`.
fn carve_waits(
    timeline: &mut Timeline,
    events: &[Event],
    found: Found<'_>,
    leg: Leg,
    until_ns: u64,
) {
    let (Some(sender), Some(arrive)) = (found.sender, found.arrive) else {
        return;
    };
    // TCP holds a packet back while the thread has its socket locked, and that thread then queues
    // it itself.
    let from_ns = match found.enqueue {
        Some(enqueue) if enqueue.thread != sender.thread => enqueue.ns,
        _ => arrive.ns,
    };
    let mut runs = runs_of(events, sender.thread)
        .filter(|run| run.ns > from_ns)
        .peekable();
    if let (Some(first), Some(enqueue), Some(read)) = (runs.peek(), found.enqueue, found.read)
        && first.wake.slept
        && first.ns < read.ns
    {
        timeline.carve(enqueue.ns, first.since_ns, leg.at(Step::SocketQueue));
    }
    for run in runs {
        timeline.carve_wait(run, holds(events), from_ns, until_ns, leg);
    }
}

/// `events` run from the departure until a little after the reply.
pub fn follow(sent_ns: u64, received_ns: u64, events: &[Event], is_tcp: bool) -> Timeline {
    let [client, server] = [false, true].map(|is_server| End { events, is_server });
    let mut at_client = Found::default();
    let mut at_server = Found::default();
    let mut walk = Walk {
        is_tcp,
        cursor_ns: received_ns,
        marks: vec![(LAST, received_ns, None)],
    };
    walk.receiving(client, Leg::Reply, Leg::Server, &mut at_client);
    walk.sending(server, Leg::Server, &mut at_server);
    walk.receiving(server, Leg::Server, Leg::Request, &mut at_server);
    walk.sending(client, Leg::Request, &mut at_client);

    let mut timeline = Timeline::new(sent_ns);
    for (slot, ns, cpu) in walk.marks.into_iter().rev() {
        timeline.mark(slot, ns, cpu);
    }
    carve_waits(&mut timeline, events, at_client, Leg::Reply, received_ns);
    if let Some(sender) = at_server.sender {
        carve_waits(&mut timeline, events, at_server, Leg::Server, sender.ns);
    }
    if let Some(sender) = at_client.sender
        && timeline.sample.seen.has(FIRST)
    {
        for run in runs_of(events, sender.thread) {
            timeline.carve_wait(run, holds(events), sent_ns, sender.ns, Leg::Reply);
        }
    }
    for (end, found, leg) in [
        (client, at_client, Leg::Request),
        (server, at_server, Leg::Server),
    ] {
        if is_tcp
            && let Some(last) = found.queue
            && let Some(first) = end.at(Point::Queue).find(|event| event.id == last.id)
        {
            timeline.carve(first.ns, last.ns, leg.at(Step::Retransmission));
        }
    }
    timeline
}
