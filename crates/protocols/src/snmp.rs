//! SNMPv2c's GET (RFC 3416). The request is encoded once, and replies are read in place.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{OID, PROTOCOL, SECRET_FILE};
use shortwire_base::require;
use shortwire_datapath::stream::Framing;
use shortwire_model::ParseError;

use crate::codec::use_echo;
use crate::spec::MANY_PORTS;
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request, Secret};

const MAX_OIDS: usize = 100;
const MAX_ARCS: usize = 128;
const INTEGER: u8 = 0x02;
const OCTET_STRING: u8 = 0x04;
const NULL: u8 = 0x05;
const OBJECT_IDENTIFIER: u8 = 0x06;
const SEQUENCE: u8 = 0x30;
const GET: u8 = 0xa0;
const RESPONSE: u8 = 0xa2;
/// The first of the three exceptions that stand in for a value.
const NO_SUCH_OBJECT: u8 = 0x80;
const VERSION_2C: [u8; 1] = [1];
const ID_BITS: u32 = 30;
/// With this bit set, an id always takes four bytes, and is positive.
const ID_MARK: u32 = 1 << ID_BITS;
const SYS_UP_TIME: [u8; 8] = [0x2b, 6, 1, 2, 1, 1, 3, 0];

/// The error statuses that a GET can have, one for the rest, then the exceptions.
const ANSWER_KINDS: [&str; 9] = [
    "NO_ERROR",
    "TOO_BIG",
    "NO_SUCH_NAME",
    "GEN_ERR",
    "AUTHORIZATION_ERROR",
    "OTHER_ERROR",
    "NO_SUCH_OBJECT",
    "NO_SUCH_INSTANCE",
    "END_OF_MIB_VIEW",
];
/// The error statuses of the first five kinds.
const STATUSES: [u64; 5] = [0, 1, 2, 5, 16];
const OTHER_ERROR: usize = 5;
const FIRST_EXCEPTION: usize = 6;

/// An object identifier, as BER has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Oid(Vec<u8>);

/// Appends a number in base 128. Every digit but the last has its top bit set.
fn push_arc(out: &mut Vec<u8>, arc: u64) {
    for place in (0..=arc.max(1).ilog2() / 7).rev() {
        let digit = (arc >> (7 * place)) as u8 & 0x7f;
        out.push(if place > 0 { digit | 0x80 } else { digit });
    }
}

impl FromStr for Oid {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let arcs: Option<Vec<u32>> = text
            .trim()
            .trim_start_matches('.')
            .split('.')
            .map(|arc| arc.parse().ok())
            .collect();
        let (first, rest) = match arcs.as_deref().filter(|arcs| arcs.len() <= MAX_ARCS) {
            Some(&[top @ 0..=2, next, ref rest @ ..]) if top == 2 || next < 40 => {
                (40 * u64::from(top) + u64::from(next), rest)
            }
            _ => {
                return Err(ParseError(
                    "write an OID in numbers, such as 1.3.6.1.2.1.1.3.0. `snmptranslate -On` \
                     converts a name"
                        .into(),
                ));
            }
        };
        let mut bytes = Vec::new();
        push_arc(&mut bytes, first);
        for &arc in rest {
            push_arc(&mut bytes, arc.into());
        }
        Ok(Self(bytes))
    }
}

fn encode(tag: u8, value: &[u8]) -> Vec<u8> {
    let len = value.len().to_be_bytes();
    let digits = &len[len.iter().take_while(|&&byte| byte == 0).count()..];
    match value.len() {
        short @ ..0x80 => [&[tag, short as u8], value].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8], digits, value].concat(),
    }
}

/// A run of BER values.
struct Values<'a>(&'a [u8]);

impl<'a> Values<'a> {
    fn next(&mut self) -> Option<(u8, &'a [u8])> {
        let (&[tag, first], rest) = self.0.split_first_chunk()?;
        let (len, rest) = match first {
            ..=0x7f => (first.into(), rest),
            0x81..=0x84 => rest
                .split_at_checked((first & 7).into())
                .map(|(digits, rest)| (number(digits), rest))?,
            _ => return None,
        };
        let (value, rest) = rest.split_at_checked(len as usize)?;
        self.0 = rest;
        Some((tag, value))
    }

    fn take(&mut self, wanted: u8) -> Option<&'a [u8]> {
        self.next()
            .filter(|(tag, _)| *tag == wanted)
            .map(|(_, value)| value)
    }
}

fn number(digits: &[u8]) -> u64 {
    digits
        .iter()
        .fold(0, |number, &digit| number << 8 | u64::from(digit))
}

struct Pdu<'a> {
    tag: u8,
    id: u64,
    status: u64,
    bindings: Values<'a>,
}

fn parse(message: &[u8]) -> Option<Pdu<'_>> {
    let mut whole = Values(Values(message).take(SEQUENCE)?);
    whole
        .take(INTEGER)
        .filter(|version| *version == VERSION_2C)?;
    whole.take(OCTET_STRING)?;
    let (tag, fields) = whole.next()?;
    let mut fields = Values(fields);
    let id = fields.take(INTEGER)?;
    let status = fields.take(INTEGER)?;
    let _error_index = fields.take(INTEGER)?;
    Some(Pdu {
        tag,
        id: number(id),
        status: number(status),
        bindings: Values(fields.take(SEQUENCE)?),
    })
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    community: Option<Secret>,
    oids: Vec<Oid>,
}

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 161,
        takes: &[SECRET_FILE, OID],
        udp_flows: Some(MANY_PORTS),
        tcp_flows: None,
        served_as: None,
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> shortwire_base::Result<Self> {
        require!(
            inputs.oids.len() <= MAX_OIDS,
            "a GET can have {MAX_OIDS} OIDs at most."
        );
        Ok(Self {
            community: inputs.secret,
            oids: inputs.oids,
        })
    }

    fn codec(&self, _: Context) -> Client {
        Client::new(self.community.as_ref(), &self.oids)
    }
}

pub struct Client {
    request: Vec<u8>,
    id_at: usize,
    oids: Vec<Oid>,
}

impl Client {
    pub fn new(community: Option<&Secret>, oids: &[Oid]) -> Self {
        let oids = if oids.is_empty() {
            vec![Oid(SYS_UP_TIME.into())]
        } else {
            oids.to_vec()
        };
        let binding = |oid: &Oid| {
            encode(
                SEQUENCE,
                &[encode(OBJECT_IDENTIFIER, &oid.0), encode(NULL, &[])].concat(),
            )
        };
        let bindings = encode(SEQUENCE, &oids.iter().flat_map(binding).collect::<Vec<_>>());
        let fields = [
            encode(INTEGER, &[0; 4]),
            encode(INTEGER, &[0]),
            encode(INTEGER, &[0]),
            bindings,
        ]
        .concat();
        let community = encode(
            OCTET_STRING,
            community.map_or(b"public", |secret| &secret.0),
        );
        let request = encode(
            SEQUENCE,
            &[
                encode(INTEGER, &VERSION_2C),
                community,
                encode(GET, &fields),
            ]
            .concat(),
        );
        Self {
            id_at: request.len() - fields.len() + 2,
            request,
            oids,
        }
    }

    /// The index in [`ANSWER_KINDS`], or `None` if the reply is not about the OIDs that were asked
    /// for.
    fn kind(&self, pdu: Pdu<'_>) -> Option<usize> {
        if pdu.status != 0 {
            let known = STATUSES.iter().position(|&status| status == pdu.status);
            return Some(known.unwrap_or(OTHER_ERROR));
        }
        let mut bindings = pdu.bindings;
        let mut kind = 0;
        for oid in &self.oids {
            let mut binding = Values(bindings.take(SEQUENCE)?);
            binding
                .take(OBJECT_IDENTIFIER)
                .filter(|name| *name == oid.0)?;
            if let exception @ 0..3 = binding.next()?.0.wrapping_sub(NO_SUCH_OBJECT) {
                kind = FIRST_EXCEPTION + usize::from(exception);
            }
        }
        bindings.0.is_empty().then_some(kind)
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(IdSpace::Wrapping(ID_BITS))
    }

    fn framing(&self) -> Framing {
        Framing::Any
    }

    fn request_len(&self, _: Request) -> usize {
        self.request.len()
    }

    fn write(&self, request: Request, out: &mut [u8]) {
        out.copy_from_slice(&self.request);
        out[self.id_at..][..4].copy_from_slice(&(request.id as u32 | ID_MARK).to_be_bytes());
    }

    fn read(&self, message: &[u8]) -> Reply {
        match parse(message) {
            None => Reply::Invalid("malformed"),
            Some(pdu) if pdu.tag != RESPONSE => Reply::Invalid("not_a_reply"),
            Some(pdu) if pdu.id >> ID_BITS != 1 => Reply::Invalid("unknown_id"),
            Some(pdu) => {
                let id = pdu.id - u64::from(ID_MARK);
                let answer = |kind| {
                    Reply::Answer(Answer {
                        id,
                        kind,
                        refused: kind != 0,
                        ..Answer::default()
                    })
                };
                self.kind(pdu)
                    .map_or(Reply::Invalid("payload_differs"), answer)
            }
        }
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &ANSWER_KINDS
    }

    fn silence_hint(&self) -> Option<String> {
        Some(format!(
            "A wrong community is a likely cause, since an agent ignores those requests. It comes \
             from {SECRET_FILE} or SHORTWIRE_SECRET."
        ))
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        // Whatever it is, its bytes may hold the community, so they are never shown.
        Some(match parse(message) {
            Some(pdu) if pdu.tag == GET => use_echo(),
            _ => format!("It is no SNMPv2c response to our GET. Check {PROTOCOL} and the port."),
        })
    }
}
