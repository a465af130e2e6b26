//! DNS queries (RFC 1035), over UDP or TCP.

mod queries;
mod types;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_datapath::stream::{Frame, Framing};

pub use queries::Queries;

use crate::codec::use_echo;
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request};
use shortwire_base::parameter::{EDNS, PROTOCOL, QUERIES};
use shortwire_base::{Error, Result};
use shortwire_model::names::Transport;

const HEADER: usize = 12;
const IS_RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const IS_TRUNCATED: u8 = 0x02;
const RECURSION_DESIRED: u8 = 0x01;

/// The response codes in order, then one kind for any truncated answer, and one for the codes of
/// EDNS.
const ANSWER_KINDS: [&str; 18] = [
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
];
const NOERROR: usize = 0;
const NXDOMAIN: usize = 3;
const TRUNCATED: usize = 16;
const EXTENDED: usize = 17;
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
        runs_over_tcp: true,
        served_as: None,
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> Result<Self> {
        let Some(queries) = inputs.queries else {
            return Err(Error::invalid(format!(
                "{PROTOCOL} dns needs {QUERIES} FILE, with a name and a type on each line."
            )));
        };
        Ok(Self {
            queries,
            edns: inputs.edns,
        })
    }

    fn codec(&self, context: Context) -> Client {
        Client::new(
            self.queries.clone(),
            context.transport == Transport::Tcp,
            self.edns,
        )
    }
}

pub struct Client {
    queries: Arc<Queries>,
    /// Over TCP each message follows its length in two bytes.
    prefix: usize,
    /// The OPT record or nothing, for each [`queries::Extension`] that a line of the file can ask
    /// for.
    additional: [Vec<u8>; 3],
}

impl Client {
    /// Whether a reply repeats the question that was asked, in any letter case.
    #[inline]
    fn fits(&self, message: &[u8], ordinal: u64) -> bool {
        let Some((header, body)) = self.split(message) else {
            return false;
        };
        if header[4..6] == [0, 0] {
            // Servers may leave the question out of a refusal.
            return matches!(
                self.read(message),
                Reply::Answer(Answer { refused: true, .. })
            );
        }
        let (asked, _) = self.queries.query(ordinal);
        let name_len = asked.len() - 4;
        body.get(..asked.len()).is_some_and(|echoed| {
            echoed == asked
                || (echoed[..name_len].eq_ignore_ascii_case(&asked[..name_len])
                    && echoed[name_len..] == asked[name_len..])
        })
    }

    pub fn new(queries: Arc<Queries>, over_tcp: bool, edns: Option<Edns>) -> Self {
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
        Self {
            queries,
            prefix: if over_tcp { 2 } else { 0 },
            additional,
        }
    }

    #[inline]
    fn split<'a>(&self, message: &'a [u8]) -> Option<(&'a [u8; HEADER], &'a [u8])> {
        message.get(self.prefix..)?.split_first_chunk()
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
        Matching::ById(if self.prefix == 0 {
            IdSpace::Scarce(16)
        } else {
            IdSpace::Bits(16)
        })
    }

    fn framing(&self) -> Framing {
        Framing::Header(|bytes| match bytes.first_chunk() {
            Some(len) => Frame::Length(2 + usize::from(u16::from_be_bytes(*len))),
            None => Frame::Unknown,
        })
    }

    #[inline]
    fn request_len(&self, ordinal: u64) -> usize {
        let (question, extension) = self.queries.query(ordinal);
        self.prefix + HEADER + question.len() + self.additional[extension as usize].len()
    }

    #[inline]
    fn write(&self, request: Request, out: &mut [u8]) {
        let (prefix, message) = out.split_at_mut(self.prefix);
        prefix.copy_from_slice(&(message.len() as u16).to_be_bytes()[..self.prefix]);
        let [high, low] = (request.id as u16).to_be_bytes();
        let (asked, extension) = self.queries.query(request.ordinal);
        let record = &self.additional[extension as usize];
        // Without recursion a resolver neither asks upstream nor caches, so the counted queries
        // find it as it was.
        let flags = if request.counted {
            RECURSION_DESIRED
        } else {
            0
        };
        let additional_count = u8::from(!record.is_empty());
        message[..HEADER].copy_from_slice(&[
            high,
            low,
            flags,
            0,
            0,
            1,
            0,
            0,
            0,
            0,
            0,
            additional_count,
        ]);
        let (question, additional) = message[HEADER..].split_at_mut(asked.len());
        question.copy_from_slice(asked);
        additional.copy_from_slice(record);
    }

    #[inline]
    fn read(&self, message: &[u8]) -> Reply {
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

    #[inline]
    fn mismatch(&self, message: &[u8], _seq: u64, ordinal: u64) -> Option<&'static str> {
        (!self.fits(message, ordinal)).then_some("payload_differs")
    }

    /// RFC 7766, section 6.2.4: servers may close at any time, and clients should then ask again.
    fn asks_again(&self) -> bool {
        true
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &ANSWER_KINDS
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        let (header, _) = self.split(message)?;
        let is_our_query = matches!(header[2..6], [0 | RECURSION_DESIRED, 0, 0, 1]);
        is_our_query.then(use_echo)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exchange(change: impl Fn(&mut Vec<u8>)) -> (Reply, bool) {
        let client = Client::new(
            Arc::new(Queries::parse(&b"a.test A\nb.test A"[..]).unwrap()),
            false,
            None,
        );
        let mut message = vec![0; client.request_len(1)];
        client.write(
            Request {
                id: 0x1234,
                seq: 0,
                ordinal: 1,
                counted: true,
                wants_reply: true,
            },
            &mut message,
        );
        assert_eq!(
            message,
            b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01b\x04test\0\0\x01\0\x01"
        );
        message[2] |= IS_RESPONSE;
        change(&mut message);
        (client.read(&message), client.fits(&message, 1))
    }

    fn answer(kind: &str, refused: bool) -> Reply {
        let kind = ANSWER_KINDS.iter().position(|name| *name == kind).unwrap();
        Reply::Answer(Answer {
            id: 0x1234,
            kind,
            refused,
            ..Answer::default()
        })
    }

    #[test]
    fn only_noerror_and_nxdomain_in_full_are_useful() {
        assert_eq!(exchange(|_| {}), (answer("NOERROR", false), true));
        assert_eq!(
            exchange(|reply| reply[3] = 3),
            (answer("NXDOMAIN", false), true)
        );
        assert_eq!(
            exchange(|reply| reply[3] = 2),
            (answer("SERVFAIL", true), true)
        );
        assert_eq!(
            exchange(|reply| reply[2] |= IS_TRUNCATED),
            (answer("TRUNCATED", true), true)
        );
    }

    #[test]
    fn the_question_must_be_ours_in_any_letter_case() {
        assert!(exchange(|reply| reply[13] = b'B').1);
        assert!(!exchange(|reply| reply[13] = b'a').1);
        assert!(!exchange(|reply| reply.truncate(15)).1);
        assert!(!exchange(|reply| reply[5] = 0).1);
        assert!(exchange(|reply| (reply[3], reply[5]) = (5, 0)).1);
    }

    #[test]
    fn the_warm_up_asks_for_no_recursion_and_a_line_can_ask_for_edns() {
        let queries = Queries::parse(&b"a.test A\na.test A E\na.test A D"[..]).unwrap();
        let client = Client::new(Arc::new(queries), false, None);
        let [plain, edns, dnssec] = [0, 1, 2].map(|ordinal| {
            let mut message = vec![0; client.request_len(ordinal)];
            client.write(
                Request {
                    id: 0,
                    seq: 0,
                    ordinal,
                    counted: ordinal > 0,
                    wants_reply: true,
                },
                &mut message,
            );
            message
        });
        assert_eq!(
            [plain[2], edns[2], plain[11], edns[11]],
            [0, RECURSION_DESIRED, 0, 1]
        );
        assert_eq!(edns[plain.len()..], [0, 0, 41, 4, 208, 0, 0, 0, 0, 0, 0]);
        assert_eq!(
            dnssec[plain.len()..],
            [0, 0, 41, 4, 208, 0, 0, 0x80, 0, 0, 0]
        );
    }

    #[test]
    fn badvers_is_not_noerror() {
        let with_opt = |upper: u8| {
            exchange(|reply| {
                reply[11] = 1;
                reply.extend([0, 0, 41, 4, 208, upper, 0, 0, 0, 0, 0]);
            })
            .0
        };
        assert_eq!(
            [with_opt(0), with_opt(1)],
            [answer("NOERROR", false), answer("EXTENDED", true)]
        );
    }
}
