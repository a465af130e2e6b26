//! Follows TCP data by its sequence numbers. A request is the data of one read, from when its
//! segment came, and its reply is the next data sent.

use std::collections::{HashMap, VecDeque};

use shortwire_sys::trace::Event;

use super::evidence::{Exchange, Rhythm, Tally};
use super::request::{Request, Threads};

/// For each connection, unread and in hand.
const MOST_SEGMENTS: usize = 4096;
/// A segment of this size may have been cut off by the MTU, so that the next one is more of the
/// same message.
const FULL_SEGMENT: u32 = 1200;
/// A header and a body that are written apart follow each other within this time.
const SECOND_WRITE_NS: u64 = 1_000_000;

/// Whether sequence number `a` comes before `b`.
fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

struct Segment {
    start: u32,
    end: u32,
    request: Request,
}

/// The last data that was sent.
#[derive(Clone, Copy)]
struct Sent {
    ns: u64,
    end: u32,
    is_full: bool,
    /// Whether it was the first of its reply.
    is_first: bool,
}

#[derive(Default)]
struct Connection {
    unread: VecDeque<Segment>,
    /// How far the reads and peeks have come.
    read_until: Option<u32>,
    in_hand: VecDeque<Request>,
    is_balanced: bool,
    sent: Option<Sent>,
    has_sent_since_read: bool,
    rhythm: Rhythm,
    last_ns: u64,
}

impl Connection {
    fn continues_last_reply(&self, ns: u64) -> bool {
        let Some(sent) = self.sent else {
            return false;
        };
        let is_second_write = sent.is_first && ns.saturating_sub(sent.ns) < SECOND_WRITE_NS;
        self.in_hand.is_empty() && (sent.is_full || is_second_write)
    }
}

#[derive(Default)]
pub struct Connections {
    all: HashMap<u32, Connection>,
    pub tally: Tally,
}

impl Connections {
    fn of(&mut self, flow: u32, ns: u64) -> &mut Connection {
        let connection = self.all.entry(flow).or_default();
        connection.last_ns = ns;
        connection
    }

    pub fn arrive(&mut self, arrival: &Event, request: Request) {
        let unread = &mut self.of(arrival.flow, arrival.ns).unread;
        let start = arrival.id;
        let end = arrival.id.wrapping_add(arrival.length);
        // A repeat changes nothing, and a segment that came late goes where it belongs.
        let at = unread.partition_point(|segment| precedes(segment.start, start));
        if unread.len() < MOST_SEGMENTS
            && unread.get(at).is_none_or(|segment| segment.start != start)
        {
            unread.insert(
                at,
                Segment {
                    start,
                    end,
                    request,
                },
            );
        }
    }

    pub fn enqueue(&mut self, event: &Event) {
        let latest = self.of(event.flow, event.ns).unread.iter_mut().rev();
        for segment in latest.take_while(|segment| segment.request.queued.is_none()) {
            segment.request.queued = Some(event.into());
        }
    }

    /// The requests that a read took, as far as we saw them come. `None` if it only took what a
    /// peek had shown.
    pub fn read(&mut self, read: &Event) -> Option<Vec<Request>> {
        let connection = self.of(read.flow, read.ns);
        let end = read.id.wrapping_add(read.length);
        // A mark beyond what a peek can show is that of an earlier connection from the same port.
        let peeked_until = connection
            .read_until
            .filter(|until| until.wrapping_sub(read.id) < 1 << 24);
        let start = peeked_until.unwrap_or(read.id);
        if !precedes(start, end) {
            return None;
        }
        connection.read_until = Some(end);
        connection.is_balanced = read.is_balanced;
        if std::mem::take(&mut connection.has_sent_since_read) {
            // What was sent has answered the whole batch.
            connection.in_hand.clear();
        }

        let unread = &mut connection.unread;
        while unread
            .front()
            .is_some_and(|segment| !precedes(start, segment.end))
        {
            unread.pop_front();
        }
        let left_more = unread
            .back()
            .is_some_and(|segment| precedes(end, segment.end));
        let mut requests = Vec::new();
        let mut goes_on = false;
        for segment in unread
            .iter()
            .take_while(|segment| precedes(segment.start, end))
        {
            if !goes_on {
                requests.push(Request {
                    left_more,
                    ..segment.request
                });
            }
            goes_on = segment.end.wrapping_sub(segment.start) >= FULL_SEGMENT;
        }
        Some(requests)
    }

    pub fn hand_over(&mut self, request: Request) {
        let in_hand = &mut self.of(request.flow, request.last_ns()).in_hand;
        // A header and a body that are read apart are one request.
        let is_same = in_hand
            .back()
            .is_some_and(|last| last.arrived == request.arrived);
        if !is_same && in_hand.len() < MOST_SEGMENTS {
            in_hand.push_back(request);
        }
    }

    /// Without probes on the socket, a request is in hand from its arrival.
    pub fn hand_over_unread(&mut self, request: Request) {
        let connection = self.of(request.flow, request.arrived.ns);
        if std::mem::take(&mut connection.has_sent_since_read) {
            connection.in_hand.clear();
        }
        self.hand_over(request);
    }

    pub fn answer(&mut self, reply: &Event, threads: &Threads) -> Option<Request> {
        let connection = self.of(reply.flow, reply.ns);
        let end = reply.id.wrapping_add(reply.length);
        if connection
            .sent
            .is_some_and(|sent| sent.end.wrapping_sub(end) < 1 << 24)
        {
            // This is a retransmission.
            return None;
        }
        let is_first = !connection.continues_last_reply(reply.ns);
        connection.sent = Some(Sent {
            ns: reply.ns,
            end,
            is_full: reply.length >= FULL_SEGMENT,
            is_first,
        });
        if !is_first {
            return None;
        }
        let rhythm = connection.rhythm;
        connection.rhythm.note(reply.ns);
        connection.has_sent_since_read = true;
        let is_balanced = connection.is_balanced;
        let newest = connection.in_hand.back().copied();
        let oldest = connection.in_hand.pop_front();
        let (Some(request), Some(newest)) = (oldest, newest) else {
            self.tally.orphans += 1;
            return None;
        };

        // Data that came in parts is complete with the last, so that is what the reply must follow
        // from.
        let is_alone = newest.arrived == request.arrived;
        let exchange = Exchange {
            request: &newest,
            reply,
            pickup: newest.pickup(threads),
            rhythm,
            is_alone,
        };
        self.tally
            .count((is_alone && is_balanced) || exchange.is_caused() || exchange.is_only_match());
        Some(request)
    }

    pub fn forget_before(&mut self, ns: u64) {
        self.all.retain(|_, connection| connection.last_ns >= ns);
    }
}
