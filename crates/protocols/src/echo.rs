//! Any server that sends back what it gets. The id is the first 8 bytes, or the first 1 or 2 of a
//! shorter request.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::SIZE;
use shortwire_base::require;
use shortwire_datapath::stream::Framing;

use crate::bytes::padding;
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request};
use crate::{Protocol, Sizes};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec(pub Sizes);

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 4321,
        takes: &[SIZE],
        udp_flows: Some(1),
        tcp_flows: Some(1),
        served_as: Some(Protocol::Echo),
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> shortwire_base::Result<Self> {
        let sizes = inputs.equal_sizes("echo")?;
        require!(sizes.request >= 1, "{SIZE} must be at least 1.");
        Ok(Self(sizes))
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
    id_len: usize,
    first_id: u64,
}

impl Client {
    pub fn new(len: usize) -> Self {
        let id_len = if len >= 8 { 8 } else { len.min(2) };
        Self {
            request: padding(len),
            id_len,
            first_id: fastrand::u64(..),
        }
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(if self.id_len == 8 {
            IdSpace::From(self.first_id)
        } else {
            IdSpace::Bits(8 * self.id_len as u32)
        })
    }

    fn framing(&self) -> Framing {
        Framing::Fixed(self.request.len())
    }

    #[inline]
    fn request_len(&self, _: Request) -> usize {
        self.request.len()
    }

    #[inline]
    fn write(&self, request: Request, out: &mut [u8]) {
        out.copy_from_slice(&self.request);
        out[..self.id_len].copy_from_slice(&request.id.to_be_bytes()[8 - self.id_len..]);
    }

    #[inline]
    fn read(&self, message: &[u8]) -> Reply {
        match message.split_at_checked(self.id_len) {
            Some((id, rest)) if *rest == self.request[self.id_len..] => {
                let id = id.iter().fold(0, |id, &byte| id << 8 | u64::from(byte));
                Reply::Answer(Answer {
                    id,
                    ..Answer::default()
                })
            }
            _ => Reply::Invalid("payload_differs"),
        }
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        let rest = message.get(self.id_len..).filter(|rest| !rest.is_empty())?;
        let is_cut_short =
            message.len() < self.request.len() && self.request[self.id_len..].starts_with(rest);
        is_cut_short.then(|| format!("The server cuts replies short: try a smaller {SIZE}."))
    }
}
