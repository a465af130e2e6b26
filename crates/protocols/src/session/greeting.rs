//! A session that logs in, if there is a login, and then passes bytes on unchanged.

use shortwire_datapath::stream::session::{Buffers, Fault, Session, Stage};

use crate::Secret;

const MAX_REPLY: usize = 4096;

/// A request whose reply is one line.
#[derive(Clone, Debug)]
pub struct Greeting {
    pub request: Secret,
    /// Says what is wrong with the reply. That never repeats the request.
    pub check: fn(&[u8]) -> Result<(), String>,
}

pub struct Greeter {
    greeting: Option<Greeting>,
    /// What has come of the reply, until it is whole.
    reply: Option<Vec<u8>>,
}

impl Greeter {
    pub fn new(greeting: Option<Greeting>) -> Self {
        Self {
            greeting,
            reply: None,
        }
    }
}

impl Session for Greeter {
    fn begin(&mut self, out: &mut Buffers) -> Result<(), Fault> {
        if let Some(greeting) = &self.greeting {
            out.wire.extend(&greeting.request.0);
            self.reply = Some(Vec::new());
        }
        Ok(())
    }

    fn receive(&mut self, bytes: &[u8], out: &mut Buffers) -> Result<(), Fault> {
        let (Some(greeting), Some(reply)) = (&self.greeting, &mut self.reply) else {
            out.replies.extend_from_slice(bytes);
            return Ok(());
        };
        reply.extend(bytes);
        if reply.contains(&b'\n') || reply.len() > MAX_REPLY {
            (greeting.check)(reply).map_err(|message| Fault::Broken {
                reason: "login_refused",
                message,
            })?;
            self.reply = None;
        }
        Ok(())
    }

    fn send(&mut self, requests: &[u8], out: &mut Buffers) -> Result<(), Fault> {
        out.wire.extend_from_slice(requests);
        Ok(())
    }

    fn expire(&mut self, _: &mut Buffers) -> Result<(), Fault> {
        Ok(())
    }

    fn end(&mut self, _: &mut Buffers) {}

    fn stage(&self) -> Stage {
        match self.reply {
            Some(_) => Stage::Starting,
            None => Stage::Open { room: usize::MAX },
        }
    }
}
