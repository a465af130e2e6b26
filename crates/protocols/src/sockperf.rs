//! sockperf's messages: a big-endian u64 sequence, u16 flags and u32 length, then any payload.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::SIZE;
use shortwire_datapath::stream::{Frame, Framing};

use crate::bytes::{be_u32, be_u64, check_length, padding};
use crate::codec::use_echo;
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request};
use crate::{Protocol, Sizes};

pub const HEADER: usize = 14;
/// The low byte of the flags, which holds all that are defined.
pub const FLAGS_AT: usize = 9;
pub const FROM_CLIENT: u8 = 1;
pub const WANTS_REPLY: u8 = 2;
pub const WARM_UP: u8 = 4;
const LENGTH_AT: usize = 10;

/// The flags of a whole message, or why it is none.
#[inline]
pub fn flags(message: &[u8]) -> Result<u8, &'static str> {
    let declared = be_u32(message, LENGTH_AT).ok_or("truncated")?;
    check_length(message.len(), declared as usize).map(|()| message[FLAGS_AT])
}

pub const FRAMING: Framing = Framing::Header(|bytes| match be_u32(bytes, LENGTH_AT) {
    None => Frame::Unknown,
    Some(len) if (len as usize) < HEADER => Frame::Bad("bad_length"),
    Some(len) => Frame::Length(len as usize),
});

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec(pub Sizes);

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 11111,
        takes: &[SIZE],
        udp_flows: Some(1),
        tcp_flows: Some(1),
        served_as: Some(Protocol::Sockperf),
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> shortwire_base::Result<Self> {
        inputs
            .equal_sizes("sockperf")?
            .check_holds_header("sockperf", HEADER)
            .map(Self)
    }

    fn codec(&self, _: Context) -> Client {
        Client::new(self.0.request)
    }

    fn sizes(&self) -> Option<Sizes> {
        Some(self.0)
    }
}

pub struct Client {
    request: Arc<[u8]>,
}

impl Client {
    pub fn new(len: usize) -> Self {
        let mut request = padding(len).to_vec();
        // Our warm-up needs replies, so it doesn't use sockperf's warm-up flag.
        request[8..LENGTH_AT].copy_from_slice(&[0, FROM_CLIENT | WANTS_REPLY]);
        request[LENGTH_AT..HEADER].copy_from_slice(&(len as u32).to_be_bytes());
        Self {
            request: request.into(),
        }
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(IdSpace::From(1))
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
        out.copy_from_slice(&self.request);
        out[..8].copy_from_slice(&request.id.to_be_bytes());
    }

    #[inline]
    fn read(&self, message: &[u8]) -> Reply {
        match (flags(message), be_u64(message, 0)) {
            (Err(reason), _) => Reply::Invalid(reason),
            (Ok(flags), _) if flags & FROM_CLIENT != 0 => Reply::Invalid("not_a_reply"),
            (_, Some(id)) if message[LENGTH_AT..] == self.request[LENGTH_AT..] => {
                Reply::Answer(Answer {
                    id,
                    ..Answer::default()
                })
            }
            _ => Reply::Invalid("payload_differs"),
        }
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        (message.get(8..HEADER)? == &self.request[8..HEADER]).then(use_echo)
    }
}
