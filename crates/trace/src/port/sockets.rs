//! Follows datagrams from their arrival, through a UDP socket, to the read that takes each.
//!
//! No probe names the datagram that a read took. But a socket is first in, first out, and each
//! event says what is at the end of its queue, which keeps our copy of the queue in step.

use std::collections::{HashMap, HashSet, VecDeque};

use shortwire_sys::trace::Event;

use super::request::{Moment, Request};

/// The kernel takes up to this many packets through each layer together (net.core.gro_normal_batch
/// is 8).
const MOST_ARRIVING: usize = 256;
/// A packet that is this much older than the next one was forwarded, or went where we don't look.
const STALE_NS: u64 = 100_000;
/// A spinning reader can take a datagram before the kernel announces it.
const TRAILING_NS: u64 = 20_000;

#[derive(Default)]
struct Socket {
    /// `None` stands for a datagram whose arrival we missed.
    queue: VecDeque<(u64, Option<Request>)>,
    buffers: HashSet<u64>,
    /// Whether all that the socket held before we began has been read.
    is_in_step: bool,
    early_read: Option<Event>,
    /// Whether it has asked for trains whole (UDP_GRO). For any other socket, the kernel splits
    /// them.
    takes_trains: bool,
}

impl Socket {
    fn pop(&mut self) -> Option<Request> {
        let (buffer, request) = self.queue.pop_front()?;
        self.buffers.remove(&buffer);
        request
    }
}

#[derive(Default)]
pub struct Sockets {
    /// By CPU.
    arriving: HashMap<u16, VecDeque<Request>>,
    sockets: HashMap<u64, Socket>,
    /// Whether any socket was seen to take a train whole, and so reads less often than datagrams
    /// come.
    pub took_trains: bool,
}

impl Sockets {
    pub fn arrive(&mut self, request: Request) {
        let arriving = self.arriving.entry(request.arrived.cpu).or_default();
        while arriving.len() >= MOST_ARRIVING
            || arriving
                .front()
                .is_some_and(|old| old.arrived.ns + STALE_NS < request.arrived.ns)
        {
            arriving.pop_front();
        }
        arriving.push_back(request);
    }

    pub fn take_dropped(&mut self, drop: &Event) -> Option<Request> {
        let arriving = self.arriving.get_mut(&drop.cpu)?;
        arriving.remove(
            arriving
                .iter()
                .rposition(|request| request.buffer == drop.buffer)?,
        )
    }

    /// Returns the request and its read, if that has come already.
    pub fn enqueue(&mut self, event: &Event) -> Option<(Request, Event)> {
        let arriving = self.arriving.entry(event.cpu).or_default();
        let is_this = |request: &Request| request.buffer == event.buffer && event.buffer != 0;
        arriving.drain(..arriving.iter().rposition(is_this).unwrap_or(0));
        let queued = |request, ns| Request {
            queued: Some(Moment { ns, ..event.into() }),
            socket: event.socket,
            ..request
        };
        let mut request = arriving.pop_front();
        let socket = self.sockets.entry(event.socket).or_default();
        if let Some(train) = request
            && train.datagrams > 1
        {
            socket.takes_trains |= train.buffer == event.buffer;
            self.took_trains |= socket.takes_trains;
            if !socket.takes_trains {
                // Each part has a new buffer, which only its own event tells.
                let mut parts = train.split().map(|part| Request { buffer: 0, ..part });
                request = parts.next();
                for part in parts {
                    arriving.push_front(part);
                }
            }
        }
        if let Some(read) = socket.early_read.take()
            && event.buffer == 0
            && event.ns.saturating_sub(read.ns) < TRAILING_NS
        {
            return request.map(|request| (queued(request, read.ns), read));
        }
        let buffer = match request {
            Some(request) if request.buffer != 0 => request.buffer,
            _ => event.buffer,
        };
        let request = request.map(|request| queued(request, event.ns));
        socket.buffers.insert(buffer);
        socket.queue.push_back((buffer, request));
        None
    }

    /// The request that a read took, if we saw it come.
    pub fn read(&mut self, event: &Event) -> Option<Request> {
        let socket = self.sockets.entry(event.socket).or_default();
        // The buffer that is now first in the kernel's queue, or 0 if that is empty.
        let next = event.buffer;
        let gone = match next {
            0 => Some(socket.queue.len()),
            _ if socket.buffers.contains(&next) => {
                socket.queue.iter().position(|(buffer, _)| *buffer == next)
            }
            _ => None,
        };
        socket.is_in_step |= gone.is_some();
        socket.early_read = (next == 0 && socket.queue.is_empty()).then_some(*event);
        // Where the next buffer is unknown, a queue that is in step has lost just its first.
        let gone = gone.unwrap_or(usize::from(socket.is_in_step));
        let mut request = None;
        for _ in 0..gone {
            request = socket.pop();
        }
        request
    }

    /// Forgets sockets that nobody reads any more.
    pub fn forget_before(&mut self, ns: u64) {
        self.sockets.retain(|_, socket| {
            let newest = socket.queue.iter().rev().find_map(|(_, request)| *request);
            newest.is_some_and(|newest| newest.last_ns() >= ns)
        });
    }
}
