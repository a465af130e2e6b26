//! shortwire's own protocol. docs/library.md is its specification.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{PROTOCOL, SIZE};
use shortwire_datapath::stream::{Frame, Framing};

use crate::bytes::{be_u32, be_u64, check_length, padding};
use crate::codec::use_echo;
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request};
use crate::{Protocol, Sizes};

pub const MAGIC: [u8; 2] = [0xf5, 0x57];
pub const VERSION: u8 = 1;
/// Magic, version, flags and length. These, and the `REPLY` flag, are the same in every version.
pub const PREFIX: usize = 8;
pub const HEADER: usize = 24;

pub const REPLY: u8 = 0x01;
/// In a request: time me. In a reply: the time is here.
pub const TIMED: u8 = 0x02;
/// Count this request in its session.
pub const COUNTED: u8 = 0x04;
/// Asks for, or carries, the session's count.
pub const CENSUS: u8 = 0x08;
/// The server would not send a reply as long as was asked.
pub const SHORTENED: u8 = 0x10;
/// Send no reply.
pub const ONE_WAY: u8 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub flags: u8,
    pub len: u32,
    /// A request's session, or a reply's epoch.
    pub session_or_epoch: u32,
    /// The reply length that a request asks for, or the server's time in a reply.
    pub size_or_time: u32,
    /// In a census reply, the count.
    pub id: u64,
}

impl Header {
    /// Reads the header of a whole message, or says why it has none.
    #[inline(always)]
    pub fn parse(message: &[u8]) -> Result<Self, &'static str> {
        let header = message
            .first_chunk::<HEADER>()
            .filter(|header| header.starts_with(&[MAGIC[0], MAGIC[1], VERSION]));
        let parsed = header.and_then(|header| {
            Some(Self {
                flags: header[3],
                len: be_u32(header, 4)?,
                session_or_epoch: be_u32(header, 8)?,
                size_or_time: be_u32(header, 12)?,
                id: be_u64(header, 16)?,
            })
        });
        parsed
            .filter(|header| header.len as usize == message.len())
            .ok_or_else(|| Self::fault(message))
    }

    #[cold]
    fn fault(message: &[u8]) -> &'static str {
        match be_u32(message, 4) {
            _ if !message.starts_with(&MAGIC) => "malformed",
            Some(_) if message[2] != VERSION => "other_version",
            Some(len) => check_length(message.len(), len as usize)
                .err()
                .unwrap_or("truncated"),
            None => "truncated",
        }
    }

    #[inline(always)]
    pub fn write(&self, out: &mut [u8]) {
        // Whole words, so that a checksum can read them back without waiting for smaller stores to
        // land.
        let middle = u64::from(self.session_or_epoch) << 32 | u64::from(self.size_or_time);
        let words = [prefix(self.flags, self.len), middle, self.id];
        let (chunks, _) = out[..HEADER].as_chunks_mut();
        for (to, word) in chunks.iter_mut().zip(words) {
            *to = word.to_be_bytes();
        }
    }
}

#[inline]
pub fn prefix(flags: u8, len: u32) -> u64 {
    u64::from(u32::from_be_bytes([MAGIC[0], MAGIC[1], VERSION, flags])) << 32 | u64::from(len)
}

/// A message of `len` bytes that the server neither counts nor answers.
pub fn one_way(len: usize) -> Vec<u8> {
    let mut message = padding(len).to_vec();
    Header {
        flags: ONE_WAY,
        len: len as u32,
        session_or_epoch: 0,
        size_or_time: HEADER as u32,
        id: 0,
    }
    .write(&mut message);
    message
}

pub const FRAMING: Framing = Framing::Header(|bytes| match be_u32(bytes, 4) {
    _ if bytes.iter().zip(MAGIC).any(|(byte, magic)| *byte != magic) => Frame::Bad("malformed"),
    None => Frame::Unknown,
    Some(len) if (len as usize) < PREFIX => Frame::Bad("bad_length"),
    Some(len) => Frame::Length(len as usize),
});

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec(pub Sizes);

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 4321,
        takes: &[SIZE],
        udp_flows: Some(1),
        tcp_flows: Some(1),
        served_as: Some(Protocol::Native),
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> shortwire_base::Result<Self> {
        inputs
            .sizes()?
            .check_holds_header("native", HEADER)
            .map(Self)
    }

    fn codec(&self, context: Context) -> Client {
        Client::new(self.0.request, self.0.reply, context.timed_every)
    }

    fn sizes(&self) -> Option<Sizes> {
        Some(self.0)
    }
}

pub struct Client {
    request: Arc<[u8]>,
    reply_len: usize,
    session: u32,
    first_id: u64,
    /// One request in this many asks for the server's time, which costs the server a clock read.
    timed_every: u64,
}

impl Client {
    pub fn new(request_len: usize, reply_len: usize, timed_every: u64) -> Self {
        Self {
            request: padding(request_len),
            reply_len,
            session: fastrand::u32(..),
            first_id: fastrand::u64(..),
            timed_every,
        }
    }

    /// A reply repeats the request's padding as far as both reach, and is zero from there on.
    #[inline]
    fn has_our_padding(&self, message: &[u8]) -> bool {
        let shared = message.len().min(self.request.len());
        message[HEADER..shared] == self.request[HEADER..shared]
            && message[shared..].iter().all(|&byte| byte == 0)
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(IdSpace::From(self.first_id))
    }

    fn framing(&self) -> Framing {
        FRAMING
    }

    #[inline]
    fn request_len(&self, _: Request) -> usize {
        self.request.len()
    }

    #[inline]
    fn write(&self, request: Request, out: &mut [u8]) {
        let mut flags = if request.counted { COUNTED } else { 0 };
        if !request.wants_reply {
            flags |= ONE_WAY;
        } else if request.ordinal.is_multiple_of(self.timed_every) {
            flags |= TIMED;
        }
        out.copy_from_slice(&self.request);
        Header {
            flags,
            len: out.len() as u32,
            session_or_epoch: self.session,
            size_or_time: self.reply_len as u32,
            id: request.id,
        }
        .write(out);
    }

    #[inline]
    fn read(&self, message: &[u8]) -> Reply {
        let header = match Header::parse(message) {
            Ok(header) => header,
            Err(reason) => return Reply::Invalid(reason),
        };
        let has = |flag| header.flags & flag != 0;
        let epoch = header.session_or_epoch;
        let expected_len = if has(SHORTENED) {
            self.request.len()
        } else {
            self.reply_len
        };
        if !has(REPLY) {
            Reply::Invalid("not_a_reply")
        } else if has(CENSUS) {
            Reply::Census {
                epoch,
                seen: header.id,
            }
        } else if message.len() != expected_len || !self.has_our_padding(message) {
            Reply::Invalid("payload_differs")
        } else {
            let server_time_ns = has(TIMED).then_some(header.size_or_time.into());
            Reply::Answer(Answer {
                id: header.id,
                kind: 0,
                refused: has(SHORTENED),
                server_time_ns,
                epoch,
            })
        }
    }

    fn census_request(&self) -> Option<Vec<u8>> {
        let mut message = vec![0; HEADER];
        let len = HEADER as u32;
        Header {
            flags: CENSUS,
            len,
            session_or_epoch: self.session,
            size_or_time: len,
            id: 0,
        }
        .write(&mut message);
        Some(message)
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        match *message.strip_prefix(&MAGIC)? {
            [VERSION, flags, ..] => (flags & REPLY == 0).then(use_echo),
            [theirs, _, ..] => Some(format!(
                "The server speaks version {theirs} of the native protocol, and this client \
                 version {VERSION}. Run the same release at both ends, or use {PROTOCOL} echo on \
                 both."
            )),
            _ => None,
        }
    }
}
