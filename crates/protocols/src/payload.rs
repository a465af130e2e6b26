//! Any service whose reply repeats an id from the request. The request comes from a file.

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{
    ID_OFFSET, ID_SIZE, PAYLOAD, PROTOCOL, REPLY_ID_OFFSET, REPLY_SIZE, SIZE,
};
use shortwire_base::{Error, Result, require};
use shortwire_datapath::stream::{Framing, MAX_MESSAGE};
use shortwire_model::names::Transport;

use crate::Protocol;
use crate::inputs::check_fits_a_message;
use crate::spec::{FEW_CONNECTIONS, MANY_PORTS};
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    pub bytes: Vec<u8>,
    pub id_offset: usize,
    pub id_size: usize,
    pub reply_id_offset: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    payload: Payload,
    /// Set over TCP.
    reply_len: Option<usize>,
}

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 4321,
        takes: &[PAYLOAD, SIZE],
        udp_flows: Some(MANY_PORTS),
        tcp_flows: Some(FEW_CONNECTIONS),
        served_as: Some(Protocol::Echo),
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> Result<Self> {
        let Some(payload) = inputs.payload else {
            return Err(Error::invalid(format!(
                "{PROTOCOL} payload needs {PAYLOAD} FILE and {ID_OFFSET} N."
            )));
        };
        let Payload {
            id_offset,
            id_size,
            reply_id_offset,
            ..
        } = payload;
        let len = payload.bytes.len();
        let reply_len = inputs.reply_size;
        require!(
            inputs.size.is_none(),
            "a request is as long as its {PAYLOAD}: drop {SIZE}."
        );
        require!(
            [1, 2, 4, 8].contains(&id_size),
            "{ID_SIZE} is 1, 2, 4 or 8 bytes."
        );
        check_fits_a_message(len.max(reply_len.unwrap_or(0)))?;
        match inputs.transport {
            Transport::Tcp => require!(
                reply_len.is_some(),
                "over TCP, {PROTOCOL} payload needs {REPLY_SIZE} to tell where a reply ends."
            ),
            Transport::Udp => require!(
                reply_len.is_none(),
                "over UDP, the server decides how long a reply to a {PAYLOAD} is: drop \
                 {REPLY_SIZE}."
            ),
        }
        require!(
            reply_id_offset.saturating_add(id_size) <= reply_len.unwrap_or(MAX_MESSAGE),
            "the id would end after the reply: check {REPLY_ID_OFFSET} and {REPLY_SIZE}."
        );
        require!(
            id_offset.saturating_add(id_size) <= len,
            "an id of {id_size} bytes at offset {id_offset} doesn't fit a payload of {len} bytes. \
             Check {ID_OFFSET} and {ID_SIZE}."
        );
        Ok(Self { payload, reply_len })
    }

    fn codec(&self, _: Context) -> Client {
        Client::new(self.payload.clone(), self.reply_len)
    }
}

pub struct Client {
    payload: Payload,
    /// Set over TCP.
    reply_len: Option<usize>,
    first_id: u64,
}

impl Client {
    pub fn new(payload: Payload, reply_len: Option<usize>) -> Self {
        Self {
            payload,
            reply_len,
            first_id: fastrand::u64(..),
        }
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(match 8 * self.payload.id_size as u32 {
            64 => IdSpace::From(self.first_id),
            32 => IdSpace::Wrapping(32),
            bits if self.reply_len.is_some() => IdSpace::Bits(bits),
            bits => IdSpace::Scarce(bits),
        })
    }

    fn framing(&self) -> Framing {
        self.reply_len.map_or(Framing::Any, Framing::Fixed)
    }

    fn request_len(&self, _: Request) -> usize {
        self.payload.bytes.len()
    }

    fn write(&self, request: Request, out: &mut [u8]) {
        let Payload {
            id_offset, id_size, ..
        } = self.payload;
        out.copy_from_slice(&self.payload.bytes);
        out[id_offset..][..id_size].copy_from_slice(&request.id.to_be_bytes()[8 - id_size..]);
    }

    fn read(&self, message: &[u8]) -> Reply {
        let Payload {
            reply_id_offset,
            id_size,
            ..
        } = self.payload;
        message
            .get(reply_id_offset..reply_id_offset + id_size)
            .map_or(Reply::Invalid("truncated"), |id| {
                Reply::Answer(Answer {
                    id: id.iter().fold(0, |id, &byte| id << 8 | u64::from(byte)),
                    ..Answer::default()
                })
            })
    }

    fn explain(&self, _message: &[u8]) -> Option<String> {
        Some(format!(
            "It doesn't repeat the id at offset {}. Check {ID_OFFSET}, {ID_SIZE} and \
             {REPLY_ID_OFFSET}.",
            self.payload.reply_id_offset
        ))
    }
}
