//! The traits between the workers and the datapaths. Nothing here allocates per message.

use shortwire_base::parameter::IO;
use shortwire_base::{Error, Result};

pub use shortwire_frame::Message;

use crate::{Report, Stamps};

/// How long [`Datapath::receive`] may sleep. It may return sooner, and does so when the worker is
/// told to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    No,
    /// At most this many nanoseconds.
    For(u64),
    Forever,
}

impl Wait {
    pub(crate) fn timeout_ns(self) -> Option<u64> {
        match self {
            Self::No => Some(0),
            Self::For(ns) => Some(ns),
            Self::Forever => None,
        }
    }

    /// Shortens the wait to `limit_ns`, if there is a limit.
    pub(crate) fn at_most(self, limit_ns: Option<u64>) -> Self {
        match (self, limit_ns) {
            (Self::No, _) | (_, None) => self,
            (Self::For(ns), Some(limit_ns)) => Self::For(ns.min(limit_ns)),
            (Self::Forever, Some(limit_ns)) => Self::For(limit_ns),
        }
    }
}

pub trait Datapath {
    /// Fetches a batch and says whether it holds anything. If it does, read or answer it before the
    /// next call.
    fn receive(&mut self, wait: Wait) -> Result<bool>;

    /// Starts sending all that is queued. Whether a message left may be known only later.
    fn flush(&mut self);

    /// Settles the sends that are still open, within a bounded time, and says what happened so far.
    fn report(&mut self) -> Report;
}

/// The server's side.
pub trait Responder: Datapath {
    /// Offers each message of the batch a buffer for its reply. `respond` returns the reply's
    /// length, or declines. The reply goes back to the peer, from the address that was asked.
    /// Follow it with a flush.
    fn answer(&mut self, respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>);
}

/// Whether a flow can take a request now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Yes,
    /// Earlier requests are still waiting to be written.
    Full,
    /// The connection has ended, and a new one is being made.
    Reconnecting,
    /// The same, but the last try failed, for this reason.
    Unreachable(&'static str),
    /// The connection has ended for good.
    Closed,
}

/// The client's side.
pub trait Requester: Datapath {
    /// Visits each message of the batch.
    fn read(&mut self, visit: impl FnMut(&Message<'_>));

    /// The most requests that one flush hands to the kernel at once.
    fn batch(&self) -> usize;

    /// Whether one system call can carry requests of different flows.
    fn batches_across_flows(&self) -> bool {
        false
    }

    fn room(&self, flow: usize) -> Room;

    /// Queues a request of `len` bytes, which `fill` writes. The flow must have room.
    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8]));

    /// Visits the token of each request that is now known never to have left, with the reason.
    fn take_failures(&mut self, failed: impl FnMut(u64, &'static str));

    /// A flow whose connection has ended, so that no more replies can come on it. Each ending is
    /// given once.
    fn take_closed(&mut self) -> Option<usize> {
        None
    }

    /// A connection that has less than its share of the window in flight, and how much less.
    fn emptiest_flow(&mut self) -> Option<(usize, usize)> {
        None
    }

    /// How long a TLS handshake took, and whether it resumed a session. Each is given once.
    fn take_handshake(&mut self) -> Option<(u64, bool)> {
        None
    }

    /// Says whether a connection that has carried its share of requests needs a successor.
    fn set_demand(&mut self, _has_more_requests: bool) {}

    /// A flow's source port, on kernel sockets.
    fn source_port(&self, _flow: usize) -> Option<u16> {
        None
    }

    /// Turns the stamping of a flow on or off.
    fn set_stamping(&mut self, _flow: usize, _on: bool) -> Result<()> {
        Err(Error::failed(format!(
            "only {IO} socket and mmsg can ask the kernel for timestamps."
        )))
    }

    /// The stamps since the last call. With one request in flight, they are those of its round
    /// trip.
    fn take_stamps(&mut self, _flow: usize) -> Stamps {
        Stamps::default()
    }

    /// Whether an ICMP error has come back.
    fn saw_icmp(&self) -> bool {
        false
    }
}
