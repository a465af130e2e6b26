//! How the client's loop sees a protocol.

use shortwire_base::parameter::PROTOCOL;
use shortwire_datapath::stream::Framing;

use crate::session::Greeting;

/// No protocol has more kinds of answer.
pub const MAX_ANSWER_KINDS: usize = 24;

/// What a protocol needs to know to build one request.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What the reply must repeat.
    pub id: u64,
    /// No other request of this worker has the same.
    pub seq: u64,
    /// Its place in the run over all workers, from 0 at the start of the warm-up and again at its
    /// end.
    pub ordinal: u64,
    /// False during the warm-up, and for a probe. Such a request should leave no trace in a
    /// server's cache.
    pub counted: bool,
    /// False in a flood, which only the native protocol can send.
    pub wants_reply: bool,
}

impl Request {
    /// A counted request whose id and numbers are all `number`.
    pub fn numbered(number: u64) -> Self {
        Self {
            id: number,
            seq: number,
            ordinal: number,
            counted: true,
            wants_reply: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    pub id: u64,
    /// An index into [`Codec::answer_kinds`].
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
    /// The server has not looked at the request with this id, and never will.
    Unheard(u64),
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
    /// So few bits that a busy flow needs further source ports, to use no id twice within the
    /// horizon.
    Scarce(u32),
    /// So few bits that they are reused as soon as their request can get no first reply. It suits a
    /// stream, which delivers nothing twice.
    Bits(u32),
}

/// How a reply is matched to its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    /// It repeats the request's id.
    ById(IdSpace),
    /// It has no id, and answers the oldest open request of its connection.
    InOrder,
}

/// Writes requests, and recognises replies.
pub trait Codec {
    fn matching(&self) -> Matching;

    /// How to find the replies in a TCP stream.
    fn framing(&self) -> Framing;

    fn request_len(&self, request: Request) -> usize;

    /// Fills `out`, which has the length that [`Self::request_len`] gave.
    fn write(&self, request: Request, out: &mut [u8]);

    fn read(&self, message: &[u8]) -> Reply;

    /// Says why a message that [`Self::read`] accepted doesn't fit the very request that its id
    /// points at, if so.
    fn mismatch(&self, _message: &[u8], _request: Request) -> Option<&'static str> {
        None
    }

    /// Whether a request whose connection ends before its reply is asked again on the next one.
    fn asks_again(&self) -> bool {
        false
    }

    /// What most often makes a server of this protocol ignore a request.
    fn silence_hint(&self) -> Option<String> {
        None
    }

    /// What most often makes a server of this protocol answer late.
    fn lateness_hint(&self) -> Option<String> {
        None
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &[]
    }

    /// The kinds of answer that nearly every run gets.
    fn usual_answers(&self) -> &'static [usize] {
        &[0]
    }

    /// What a refused answer says, where that is more than its kind does.
    fn explain_refusal(&self, _message: &[u8]) -> Option<String> {
        None
    }

    /// The exchange that each connection needs before its first request.
    fn greeting(&self) -> Option<Greeting> {
        None
    }

    /// The message that asks the server for a [`Reply::Census`].
    fn census_request(&self) -> Option<Vec<u8>> {
        None
    }

    /// Says what kind of server would send this invalid message, and what to do about it.
    fn explain(&self, message: &[u8]) -> Option<String>;
}

/// The explanation of a reply that is our own request.
pub(crate) fn use_echo() -> String {
    format!(
        "The server sends requests back unchanged, so it is a plain echo server: use {PROTOCOL} \
         echo."
    )
}
