//! DNS queries (RFC 1035), over UDP, TCP or HTTP/2.

mod capture;
mod queries;
#[cfg(test)]
mod tests;
mod timing;
mod types;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_datapath::stream::{Frame, Framing};

pub use capture::is_capture;
pub use queries::Queries;
pub use timing::Timing;

use crate::codec::use_echo;
use crate::session::http2::{self, ReplyHeader};
use crate::spec::{FEW_CONNECTIONS, MANY_PORTS};
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request};
use queries::{Query, Rest};
use shortwire_base::parameter::{DNSSEC, EDNS, EDNS_SIZE, HTTPS_PATH, PROTOCOL, QUERIES};
use shortwire_base::{Error, Result, require};
use shortwire_model::names::Transport;

/// No query from a file is this long, and one from a capture is skipped if it is.
pub(crate) const MAX_QUERY: usize = 1232;
const HEADER: usize = 12;
const IS_RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const IS_TRUNCATED: u8 = 0x02;
const RECURSION_DESIRED: u8 = 0x01;

/// The response codes in order, then one kind for any truncated answer, one for the codes of EDNS,
/// and those of HTTP.
const ANSWER_KINDS: [&str; 23] = [
    "NOERROR",
    "FORMERR",
    "SERVFAIL",
    "NXDOMAIN",
    "NOTIMP",
    "REFUSED",
    "YXDOMAIN",
    "YXRRSET",
    "NXRRSET",
    "NOTAUTH",
    "NOTZONE",
    "DSOTYPENI",
    "RCODE12",
    "RCODE13",
    "RCODE14",
    "RCODE15",
    "TRUNCATED",
    "EXTENDED",
    "HTTP_429",
    "HTTP_4XX",
    "HTTP_5XX",
    "HTTP_OTHER",
    "HTTP_RESET",
];
const NOERROR: usize = 0;
const NXDOMAIN: usize = 3;
const TRUNCATED: usize = 16;
const EXTENDED: usize = 17;
const FIRST_HTTP_KIND: usize = 18;
/// The root name and the type of an OPT record.
const OPT: [u8; 3] = [0, 0, 41];

/// RFC 6891.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edns {
    pub udp_size: u16,
    pub wants_dnssec: bool,
}

impl Edns {
    /// The size that avoids fragments on nearly every path (DNS flag day 2020).
    pub const DEFAULT_UDP_SIZE: u16 = 1232;

    fn record(self) -> Vec<u8> {
        let flags = [u8::from(self.wants_dnssec) << 7, 0];
        // The extended code and the version come before the flags, and the length of the options
        // after them.
        [
            &OPT[..],
            &self.udp_size.to_be_bytes(),
            &[0, 0],
            &flags,
            &[0, 0],
        ]
        .concat()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub queries: Arc<Queries>,
    edns: Option<Edns>,
}

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 53,
        takes: &[QUERIES, EDNS],
        udp_flows: Some(MANY_PORTS),
        tcp_flows: Some(FEW_CONNECTIONS),
        served_as: None,
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> Result<Self> {
        let Some(queries) = inputs.queries else {
            return Err(Error::invalid(format!(
                "{PROTOCOL} dns needs {QUERIES} FILE, with a name and a type on each line."
            )));
        };
        require!(
            queries.capture.is_none() || inputs.edns.is_none(),
            "the queries of a capture keep their own EDNS records: drop {EDNS}, {EDNS_SIZE} and \
             {DNSSEC}."
        );
        Ok(Self {
            queries,
            edns: inputs.edns,
        })
    }

    fn codec(&self, context: Context) -> Client {
        let carrier = match context.transport {
            _ if context.is_http => Carrier::Http,
            Transport::Tcp => Carrier::Stream,
            Transport::Udp => Carrier::Datagram,
        };
        Client::new(self.queries.clone(), carrier, self.edns)
    }
}

/// What a message travels in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Datagram,
    /// Each message follows its length in two bytes.
    Stream,
    /// The id goes with the HTTP stream, and the message's own is 0 (RFC 8484, section 4.1).
    Http,
}

impl Carrier {
    /// The number of bytes before a request, and before a reply.
    fn prefixes(self) -> (usize, usize) {
        match self {
            Self::Datagram => (0, 0),
            Self::Stream => (2, 2),
            Self::Http => (http2::REQUEST_HEADER, ReplyHeader::LEN),
        }
    }
}

pub struct Client {
    queries: Arc<Queries>,
    carrier: Carrier,
    request_prefix: usize,
    reply_prefix: usize,
    /// The OPT record or nothing, for each [`queries::Extension`] that a line of the file can ask
    /// for.
    additional: [Vec<u8>; 3],
}

impl Client {
    /// Whether a reply repeats the question that was asked, in any letter case.
    #[inline]
    fn fits(&self, message: &[u8], ordinal: u64) -> bool {
        let Some((header, body)) = self.split(message) else {
            // Only an HTTP error is an answer without a message.
            return self.carrier == Carrier::Http;
        };
        if header[4..6] == [0, 0] {
            // Servers may leave the question out of a refusal.
            return matches!(
                self.read(message),
                Reply::Answer(Answer { refused: true, .. })
            );
        }
        let asked = self.queries.query(ordinal).question;
        let name_len = asked.len() - 4;
        body.get(..asked.len()).is_some_and(|echoed| {
            echoed == asked
                || (echoed[..name_len].eq_ignore_ascii_case(&asked[..name_len])
                    && echoed[name_len..] == asked[name_len..])
        })
    }

    pub fn new(queries: Arc<Queries>, carrier: Carrier, edns: Option<Edns>) -> Self {
        let at_least = edns.unwrap_or(Edns {
            udp_size: Edns::DEFAULT_UDP_SIZE,
            wants_dnssec: false,
        });
        let additional = [
            edns.map(Edns::record).unwrap_or_default(),
            at_least.record(),
            Edns {
                wants_dnssec: true,
                ..at_least
            }
            .record(),
        ];
        let (request_prefix, reply_prefix) = carrier.prefixes();
        Self {
            queries,
            carrier,
            request_prefix,
            reply_prefix,
            additional,
        }
    }

    #[inline]
    fn split<'a>(&self, message: &'a [u8]) -> Option<(&'a [u8; HEADER], &'a [u8])> {
        message.get(self.reply_prefix..)?.split_first_chunk()
    }

    /// A query's flags, and its OPT record or nothing.
    #[inline]
    fn rest_of<'a>(&'a self, query: Query<'a>) -> ([u8; 2], &'a [u8]) {
        match query.rest {
            Rest::Typed(extension) => {
                ([RECURSION_DESIRED, 0], &self.additional[extension as usize])
            }
            Rest::Captured { flags, edns } => (flags, edns),
        }
    }

    #[inline]
    fn read_message(&self, message: &[u8]) -> Reply {
        match self.split(message) {
            None => Reply::Invalid("truncated"),
            Some(([_, _, flags, ..], _)) if flags & IS_RESPONSE == 0 => {
                Reply::Invalid("not_a_reply")
            }
            Some(([_, _, flags, ..], _)) if flags & OPCODE != 0 => Reply::Invalid("malformed"),
            Some((header @ &[high, low, flags, code, ..], body)) => {
                let kind = if flags & IS_TRUNCATED != 0 {
                    TRUNCATED
                } else if has_extended_code(header, body) {
                    EXTENDED
                } else {
                    usize::from(code & 0x0f)
                };
                let id = u16::from_be_bytes([high, low]).into();
                Reply::Answer(Answer {
                    id,
                    kind,
                    refused: !matches!(kind, NOERROR | NXDOMAIN),
                    ..Answer::default()
                })
            }
        }
    }

    fn read_http(&self, message: &[u8]) -> Reply {
        let Some(header) = ReplyHeader::read(message) else {
            return Reply::Invalid("truncated");
        };
        let id = header.tag.into();
        let error = match (header.status, self.read_message(message)) {
            (http2::OK, Reply::Answer(answer)) => return Reply::Answer(Answer { id, ..answer }),
            (http2::OK, invalid) => return invalid,
            (http2::UNHEARD, _) => return Reply::Unheard(id),
            (429, _) => 0,
            (400..500, _) => 1,
            (500..600, _) => 2,
            (http2::RESET, _) => 4,
            _ => 3,
        };
        Reply::Answer(Answer {
            id,
            kind: FIRST_HTTP_KIND + error,
            refused: true,
            ..Answer::default()
        })
    }
}

/// Whether an answer with no records has upper bits of its code in an OPT record, as BADVERS and
/// BADCOOKIE do.
fn has_extended_code(header: &[u8; HEADER], mut body: &[u8]) -> bool {
    if header[6..] != [0, 0, 0, 0, 0, 1] {
        return false;
    }
    if header[5] == 1 {
        while let [len @ 1..64, rest @ ..] = body {
            body = rest.get(usize::from(*len)..).unwrap_or_default();
        }
        body = body.get(5..).unwrap_or_default();
    }
    body.starts_with(&OPT) && body.get(5).is_some_and(|&upper| upper != 0)
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(if self.carrier == Carrier::Datagram {
            IdSpace::Scarce(16)
        } else {
            IdSpace::Bits(16)
        })
    }

    fn framing(&self) -> Framing {
        if self.carrier == Carrier::Http {
            return Framing::Header(|bytes| match ReplyHeader::read(bytes) {
                Some(header) => Frame::Length(ReplyHeader::LEN + usize::from(header.body_len)),
                None => Frame::Unknown,
            });
        }
        Framing::Header(|bytes| match bytes.first_chunk() {
            Some(len) => Frame::Length(2 + usize::from(u16::from_be_bytes(*len))),
            None => Frame::Unknown,
        })
    }

    #[inline]
    fn request_len(&self, request: Request) -> usize {
        let query = self.queries.query(request.ordinal);
        let (_, edns) = self.rest_of(query);
        self.request_prefix + HEADER + query.question.len() + edns.len()
    }

    #[inline]
    fn write(&self, request: Request, out: &mut [u8]) {
        let (prefix, message) = out.split_at_mut(self.request_prefix);
        let mut id = (request.id as u16).to_be_bytes();
        let len = (message.len() as u16).to_be_bytes();
        match self.carrier {
            Carrier::Datagram => {}
            Carrier::Stream => prefix.copy_from_slice(&len),
            Carrier::Http => prefix.copy_from_slice([std::mem::take(&mut id), len].as_flattened()),
        }
        let query = self.queries.query(request.ordinal);
        let (mut flags, edns) = self.rest_of(query);
        // Without recursion a resolver neither asks upstream nor caches, so the counted queries
        // find it as it was.
        if !request.counted {
            flags[0] &= !RECURSION_DESIRED;
        }
        let additional_count = [0, u8::from(!edns.is_empty())];
        let header = [id, flags, [0, 1], [0, 0], [0, 0], additional_count];
        message[..HEADER].copy_from_slice(header.as_flattened());
        let (question, additional) = message[HEADER..].split_at_mut(query.question.len());
        question.copy_from_slice(query.question);
        additional.copy_from_slice(edns);
    }

    #[inline]
    fn read(&self, message: &[u8]) -> Reply {
        match self.carrier {
            Carrier::Http => self.read_http(message),
            _ => self.read_message(message),
        }
    }

    #[inline]
    fn mismatch(&self, message: &[u8], request: Request) -> Option<&'static str> {
        (!self.fits(message, request.ordinal)).then_some("payload_differs")
    }

    /// RFC 7766, section 6.2.4: servers may close at any time, and clients should then ask again.
    fn asks_again(&self) -> bool {
        true
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        match self.carrier {
            Carrier::Http => &ANSWER_KINDS,
            _ => &ANSWER_KINDS[..FIRST_HTTP_KIND],
        }
    }

    fn usual_answers(&self) -> &'static [usize] {
        &[NOERROR, NXDOMAIN]
    }

    fn explain_refusal(&self, message: &[u8]) -> Option<String> {
        let header = ReplyHeader::read(message).filter(|_| self.carrier == Carrier::Http)?;
        let advice = match header.status {
            http2::OK | http2::RESET => return None,
            404 => format!(" Check {HTTPS_PATH}."),
            429 => " The server limits the rate of requests.".into(),
            _ => String::new(),
        };
        Some(format!(
            "The first HTTP error had status {}.{advice}",
            header.status
        ))
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        if self.carrier == Carrier::Http {
            return Some(format!(
                "It has HTTP status 200, but is no answer to the query. Check {HTTPS_PATH}."
            ));
        }
        let (header, _) = self.split(message)?;
        let is_our_query = matches!(header[2..6], [0 | RECURSION_DESIRED, _, 0, 1]);
        is_our_query.then(use_echo)
    }
}
