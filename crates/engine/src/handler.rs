//! What a server's author implements.

use std::net::SocketAddr;
use std::time::Duration;

use shortwire_datapath::seam::Message;

/// Answers requests. Each worker owns one, so it needs no locks. It should not block or do I/O.
///
/// A function or closure with the signature of [`Handler::handle`] is a handler.
pub trait Handler: Send + 'static {
    /// Writes the reply to `request` at the start of `reply`, or declines.
    ///
    /// `reply` is at least as long as the request, and holds leftovers of earlier replies: write
    /// every byte that you send. A reply longer than its request is sent only within
    /// [`crate::Builder::max_reply`]. On the datapaths that can't fragment, `reply` ends where
    /// the MTU does.
    fn handle(&mut self, request: &Request<'_>, reply: &mut [u8]) -> Verdict;
}

impl<F: FnMut(&Request<'_>, &mut [u8]) -> Verdict + Send + 'static> Handler for F {
    #[inline]
    fn handle(&mut self, request: &Request<'_>, reply: &mut [u8]) -> Verdict {
        self(request, reply)
    }
}

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Send this many bytes of the reply buffer.
    Reply(usize),
    /// Send nothing, and count the request under this reason in [`crate::WorkerStats::drops`].
    Drop(&'static str),
}

/// One datagram.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub(crate) payload: &'a [u8],
    pub(crate) peer: SocketAddr,
    pub(crate) local: SocketAddr,
    pub(crate) received_ns: u64,
}

impl<'a> Request<'a> {
    /// Makes a request, to test a handler without a network.
    pub fn new(payload: &'a [u8], peer: SocketAddr, local: SocketAddr) -> Self {
        Self {
            payload,
            peer,
            local,
            received_ns: shortwire_sys::clock::now_ns(),
        }
    }

    #[inline]
    pub(crate) fn from_message(message: &Message<'a>, received_ns: u64) -> Self {
        Self {
            payload: message.payload,
            peer: message.peer,
            local: message.local,
            received_ns,
        }
    }

    /// The UDP payload.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// The time since the worker fetched the batch that this request is in. It reads the clock.
    #[inline]
    pub fn age(&self) -> Duration {
        Duration::from_nanos(shortwire_sys::clock::now_ns() - self.received_ns)
    }

    /// The sender. An IPv4 client of a dual-stack server has an IPv4 address here.
    #[inline]
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// The address that the request was sent to, which the reply leaves from.
    #[inline]
    pub fn local(&self) -> SocketAddr {
        self.local
    }
}
