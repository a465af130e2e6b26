//! Any server that sends back what it gets. The id is the first 8 bytes, or the first 1 or 2 of a shorter request.

use std::sync::Arc;

use shortwire_datapath::stream::Framing;

use super::{Answer, IdSpace, Protocol, Reply, Request, padding};

pub struct Client {
    request: Arc<[u8]>,
    id_len: usize,
    first_id: u64,
}

impl Client {
    pub fn new(len: usize) -> Self {
        let id_len = if len >= 8 { 8 } else { len.min(2) };
        Self { request: padding(len), id_len, first_id: fastrand::u64(..) }
    }
}

impl Protocol for Client {
    fn id_space(&self) -> IdSpace {
        if self.id_len == 8 { IdSpace::From(self.first_id) } else { IdSpace::Bits(8 * self.id_len as u32) }
    }

    fn framing(&self) -> Framing {
        Framing::Fixed(self.request.len())
    }

    #[inline]
    fn request_len(&self, _ordinal: u64) -> usize {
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
                Reply::Answer(Answer { id, ..Answer::default() })
            }
            _ => Reply::Invalid("payload_differs"),
        }
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        (message.len() < self.request.len()
            && message
                .get(self.id_len..)
                .is_some_and(|rest| !rest.is_empty() && self.request[self.id_len..].starts_with(rest)))
        .then(|| "The server cuts replies short: try a smaller --size.".into())
    }
}
