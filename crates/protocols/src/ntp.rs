//! NTP's client mode (RFC 5905). The id is the transmit timestamp, which the reply repeats as its
//! origin.

use serde::{Deserialize, Serialize};
use shortwire_base::Result;
use shortwire_datapath::stream::Framing;

use crate::bytes::be_u64;
use crate::codec::use_echo;
use crate::spec::MANY_PORTS;
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request};

const PACKET: usize = 48;
const VERSION_4: u8 = 4 << 3;
const MODE: u8 = 7;
const CLIENT: u8 = 3;
const SERVER: u8 = 4;
const LEAP_UNKNOWN: u8 = 3;
const REFERENCE_AT: usize = 12;
const ORIGIN_AT: usize = 24;
const TRANSMIT_AT: usize = 40;

const ANSWER_KINDS: [&str; 6] = [
    "TIME",
    "UNSYNCHRONIZED",
    "KOD_RATE",
    "KOD_DENY",
    "KOD_RSTR",
    "KOD_OTHER",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec;

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 123,
        takes: &[],
        udp_flows: Some(MANY_PORTS),
        tcp_flows: None,
        served_as: None,
    };
    type Codec = Client;

    fn new(_: Inputs) -> Result<Self> {
        Ok(Self)
    }

    fn codec(&self, _: Context) -> Client {
        Client::default()
    }
}

pub struct Client {
    first_id: u64,
}

impl Default for Client {
    fn default() -> Self {
        // Far from zero, which means "no time".
        Self {
            first_id: fastrand::u64(1 << 62..1 << 63),
        }
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(IdSpace::From(self.first_id))
    }

    fn framing(&self) -> Framing {
        Framing::Fixed(PACKET)
    }

    fn request_len(&self, _: Request) -> usize {
        PACKET
    }

    fn write(&self, request: Request, out: &mut [u8]) {
        out.fill(0);
        out[0] = VERSION_4 | CLIENT;
        out[TRANSMIT_AT..].copy_from_slice(&request.id.to_be_bytes());
    }

    fn read(&self, message: &[u8]) -> Reply {
        let Some(id) = be_u64(message, ORIGIN_AT).filter(|_| message.len() >= PACKET) else {
            return Reply::Invalid("truncated");
        };
        if message[0] & MODE != SERVER {
            return Reply::Invalid("not_a_reply");
        }
        let kind = match (message[1], &message[REFERENCE_AT..][..4]) {
            (1..16, _) if message[0] >> 6 != LEAP_UNKNOWN => 0,
            // ntpd says with these two codes that it has no time yet, and chrony with none.
            (1.., _) | (0, [0, 0, 0, 0] | b"INIT" | b"STEP") => 1,
            (0, b"RATE") => 2,
            (0, b"DENY") => 3,
            (0, b"RSTR") => 4,
            (0, _) => 5,
        };
        Reply::Answer(Answer {
            id,
            kind,
            refused: kind != 0,
            ..Answer::default()
        })
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &ANSWER_KINDS
    }

    fn silence_hint(&self) -> Option<String> {
        Some(
            "An NTP server ignores hosts that it doesn't allow, and clients past its rate limit."
                .into(),
        )
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        (message.len() == PACKET && message[0] == VERSION_4 | CLIENT).then(use_echo)
    }
}
