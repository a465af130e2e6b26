//! Any service whose reply repeats an id from the request. The request comes from a file.

use serde::{Deserialize, Serialize};
use shortwire_base::Result;
use shortwire_datapath::stream::{Framing, MAX_MESSAGE};

use super::{Answer, IdSpace, Protocol, Reply, Request};
use crate::{refuse, require};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    pub bytes: Vec<u8>,
    pub id_offset: usize,
    pub id_size: usize,
    pub reply_id_offset: usize,
}

impl Payload {
    pub(crate) fn check(&self, is_tcp: bool, reply_size: Option<usize>) -> Result<()> {
        let Self { id_offset, id_size, .. } = *self;
        refuse(&[
            (![1, 2, 4, 8].contains(&id_size), "--id-size is 1, 2, 4 or 8 bytes."),
            (
                self.bytes.len().max(reply_size.unwrap_or(0)) > MAX_MESSAGE,
                "a message can be 1MiB at most over TCP, and 65507 bytes over UDP.",
            ),
            (
                is_tcp && reply_size.is_none(),
                "over TCP, --protocol payload needs --reply-size to tell where a reply ends.",
            ),
            (
                !is_tcp && reply_size.is_some(),
                "over UDP, the server decides how long a reply to a --payload is: drop --reply-size.",
            ),
            (
                self.reply_id_offset.saturating_add(id_size) > reply_size.unwrap_or(MAX_MESSAGE),
                "the id would end after the reply: check --reply-id-offset and --reply-size.",
            ),
        ])?;
        require(id_offset.saturating_add(id_size) <= self.bytes.len(), || {
            format!(
                "an id of {id_size} bytes at offset {id_offset} doesn't fit a payload of {} bytes. Check --id-offset and --id-size.",
                self.bytes.len()
            )
        })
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
        Self { payload, reply_len, first_id: fastrand::u64(..) }
    }
}

impl Protocol for Client {
    fn id_space(&self) -> IdSpace {
        match 8 * self.payload.id_size as u32 {
            64 => IdSpace::From(self.first_id),
            32 => IdSpace::Wrapping(32),
            bits if self.reply_len.is_some() => IdSpace::Bits(bits),
            bits => IdSpace::Scarce(bits),
        }
    }

    fn framing(&self) -> Framing {
        self.reply_len.map_or(Framing::Any, Framing::Fixed)
    }

    fn request_len(&self, _ordinal: u64) -> usize {
        self.payload.bytes.len()
    }

    fn write(&self, request: Request, out: &mut [u8]) {
        let Payload { id_offset, id_size, .. } = self.payload;
        out.copy_from_slice(&self.payload.bytes);
        out[id_offset..][..id_size].copy_from_slice(&request.id.to_be_bytes()[8 - id_size..]);
    }

    fn read(&self, message: &[u8]) -> Reply {
        let Payload { reply_id_offset, id_size, .. } = self.payload;
        message.get(reply_id_offset..reply_id_offset + id_size).map_or(Reply::Invalid("truncated"), |id| {
            Reply::Answer(Answer {
                id: id.iter().fold(0, |id, &byte| id << 8 | u64::from(byte)),
                ..Answer::default()
            })
        })
    }

    fn explain(&self, _message: &[u8]) -> Option<String> {
        Some(format!(
            "It doesn't repeat the id at offset {}. Check --id-offset, --id-size and --reply-id-offset.",
            self.payload.reply_id_offset
        ))
    }
}
