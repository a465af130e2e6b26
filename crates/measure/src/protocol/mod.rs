//! Wire formats. A protocol builds requests and recognises replies, and touches no socket and no clock.

pub mod dns;
pub mod echo;
pub mod native;
pub mod sockperf;

use std::sync::Arc;

use shortwire_datapath::stream::Framing;

/// What a protocol needs to know to build one request.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What the reply must repeat.
    pub id: u64,
    /// Its place in the run over all workers, from 0 at the start of the warm-up and again at its end.
    pub ordinal: u64,
    /// False during the warm-up.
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
    /// So few bits that they must be reused.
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

    /// Whether a message that [`Self::read`] accepted also fits the very request that its id points at.
    fn fits(&self, _message: &[u8], _ordinal: u64) -> bool {
        true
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
