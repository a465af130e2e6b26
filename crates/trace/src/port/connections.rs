//! Follows TCP data. A request is whatever waits on a connection, and its reply is the next data sent on it.

use std::collections::HashMap;

use shortwire_sys::trace::Event;

use super::request::Request;

#[derive(Default)]
struct Connection {
    arriving: Option<Request>,
    queued: Option<Request>,
    handled: Option<Request>,
    /// The next read only takes away what a peek has shown.
    was_peeked: bool,
    last_ns: u64,
}

#[derive(Default)]
pub struct Connections(HashMap<u32, Connection>);

impl Connections {
    fn of(&mut self, flow: u32, ns: u64) -> &mut Connection {
        let connection = self.0.entry(flow).or_default();
        connection.last_ns = ns;
        connection
    }

    /// Says whether it begins a request, rather than joining one that waits.
    pub fn arrive(&mut self, request: Request) -> bool {
        let connection = self.of(request.flow, request.arrived.ns);
        // A segment that was never queued was a repeat, or came out of order.
        let is_first = connection.queued.is_none();
        connection.arriving = Some(request).filter(|_| is_first);
        is_first
    }

    pub fn enqueue(&mut self, event: &Event) {
        let connection = self.of(event.flow, event.ns);
        let arrived =
            connection.arriving.take().map(|request| Request { queued: Some(event.into()), ..request });
        connection.queued = connection.queued.or(arrived);
    }

    pub fn read(&mut self, event: &Event) -> Option<Request> {
        let connection = self.of(event.flow, event.ns);
        let only_discards = std::mem::replace(&mut connection.was_peeked, event.peeked) && !event.peeked;
        connection.queued.take_if(|_| !only_discards)
    }

    pub fn hand_over(&mut self, request: Request) {
        self.of(request.flow, request.last_ns()).handled = Some(request);
    }

    pub fn answer(&mut self, reply: &Event) -> Option<Request> {
        self.0.get_mut(&reply.flow)?.handled.take()
    }

    pub fn forget_before(&mut self, ns: u64) {
        self.0.retain(|_, connection| connection.last_ns >= ns);
    }
}
