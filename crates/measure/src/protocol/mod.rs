//! Wire formats. A protocol builds requests and recognises replies, and touches no socket and no clock.

pub mod dns;
pub mod echo;
pub mod native;
pub mod ntp;
pub mod payload;
pub mod radius;
pub mod snmp;
pub mod sockperf;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_datapath::stream::Framing;

/// No protocol has more kinds of answer.
pub const MAX_ANSWER_KINDS: usize = 24;

/// A shared secret, a password or a community. It is never shown, and is serialised only for a generator's agent.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub Vec<u8>);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

/// What a protocol needs to know to build one request.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What the reply must repeat.
    pub id: u64,
    /// No other request of this worker has the same.
    pub seq: u64,
    /// Its place in the run over all workers, from 0 at the start of the warm-up and again at its end.
    pub ordinal: u64,
    /// False during the warm-up, and for a probe. Such a request should leave no trace in a server's cache.
    pub counted: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    pub id: u64,
    /// An index into [`Protocol::answer_kinds`].
    pub kind: usize,
    /// Whether the answer is of no use to whoever asked.
    pub refused: bool,
    pub server_time_ns: Option<u64>,
    /// Names the counter in which the server counted the request, or is 0.
    pub epoch: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Answer(Answer),
    /// How many of our counted requests the server has seen.
    Census {
        epoch: u32,
        seen: u64,
    },
    /// It answers nothing, for this reason.
    Invalid(&'static str),
}

/// The values that a request's id can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdSpace {
    /// 64 bits, counting up from this value. They never repeat.
    From(u64),
    /// So many bits that counting through them outlasts any horizon.
    Wrapping(u32),
    /// So few bits that a busy flow needs further source ports, to use no id twice within the horizon.
    Scarce(u32),
    /// So few bits that they are reused as soon as their request can get no first reply. It suits a stream, which
    /// delivers nothing twice.
    Bits(u32),
}

pub trait Protocol {
    fn id_space(&self) -> IdSpace;

    /// How to find the replies in a TCP stream.
    fn framing(&self) -> Framing;

    fn request_len(&self, ordinal: u64) -> usize;

    /// Fills `out`, which has the length that [`Self::request_len`] gave.
    fn write(&self, request: Request, out: &mut [u8]);

    fn read(&self, message: &[u8]) -> Reply;

    /// Says why a message that [`Self::read`] accepted doesn't fit the very request that its id points at, if so.
    fn misfit(&self, _message: &[u8], _seq: u64, _ordinal: u64) -> Option<&'static str> {
        None
    }

    /// Whether a request whose connection ends before its reply is asked again on the next one.
    fn asks_again(&self) -> bool {
        false
    }

    /// What most often makes a server of this protocol ignore a request.
    fn silence_hint(&self) -> Option<&'static str> {
        None
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &[]
    }

    /// The message that asks the server for a [`Reply::Census`].
    fn census_request(&self) -> Option<Vec<u8>> {
        None
    }

    /// Says what kind of server would send this invalid message, and what to do about it.
    fn explain(&self, message: &[u8]) -> Option<String>;
}

// A method that is left out here would silently get its default.
#[deny(clippy::missing_trait_methods)]
impl Protocol for Box<dyn Protocol> {
    fn id_space(&self) -> IdSpace {
        (**self).id_space()
    }

    fn framing(&self) -> Framing {
        (**self).framing()
    }

    fn request_len(&self, ordinal: u64) -> usize {
        (**self).request_len(ordinal)
    }

    fn write(&self, request: Request, out: &mut [u8]) {
        (**self).write(request, out)
    }

    fn read(&self, message: &[u8]) -> Reply {
        (**self).read(message)
    }

    fn misfit(&self, message: &[u8], seq: u64, ordinal: u64) -> Option<&'static str> {
        (**self).misfit(message, seq, ordinal)
    }

    fn asks_again(&self) -> bool {
        (**self).asks_again()
    }

    fn silence_hint(&self) -> Option<&'static str> {
        (**self).silence_hint()
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        (**self).answer_kinds()
    }

    fn census_request(&self) -> Option<Vec<u8>> {
        (**self).census_request()
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        (**self).explain(message)
    }
}

const USE_ECHO: &str =
    "The server sends requests back unchanged, so it is a plain echo server: use --protocol echo.";

/// Fills requests past their header. It changes from byte to byte, so that a reply with shifted or zeroed bytes
/// is noticed.
pub fn padding(len: usize) -> Arc<[u8]> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

#[inline]
fn be_u32(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[inline]
fn be_u64(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Why a message of `len` bytes whose header says `declared` is refused, if it is.
#[inline]
pub fn check_length(len: usize, declared: usize) -> Result<(), &'static str> {
    match len.cmp(&declared) {
        std::cmp::Ordering::Less => Err("truncated"),
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Greater => Err("oversize"),
    }
}
