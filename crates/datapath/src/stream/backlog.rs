//! Writing to a connection whose socket buffer may be full.

use std::collections::VecDeque;
use std::io;

use super::connection::ByteStream;
use crate::outbox::{Entry, Outbox};
use crate::waiter::is_transient;

/// The token of bytes that belong to no one request.
const NO_TOKEN: u64 = u64::MAX;

/// What the stream has not taken yet.
#[derive(Default)]
pub struct Backlog {
    bytes: VecDeque<u8>,
    /// For each message, how many of its bytes are still here, and its token.
    messages: VecDeque<(usize, u64)>,
}

/// A stream that is full has taken 0 bytes.
#[inline]
fn write(stream: &mut impl ByteStream, bytes: &[u8]) -> io::Result<usize> {
    match stream.write_bytes(bytes) {
        Err(error) if is_transient(&error) => Ok(0),
        result => result,
    }
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// The number of messages that wait.
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn memory(&self) -> usize {
        self.bytes.capacity() + self.messages.capacity() * size_of::<(usize, u64)>()
    }

    /// Gives back the memory of an empty buffer that is larger than `kept_bytes`.
    pub fn trim(&mut self, kept_bytes: usize) {
        if self.is_empty() && self.memory() > kept_bytes {
            *self = Self::default();
        }
    }

    /// Adds a message of `len` bytes, which `fill` writes, for [`Self::resume`] to send.
    pub fn push(&mut self, len: usize, token: u64, fill: impl FnOnce(&mut [u8])) {
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        fill(&mut self.bytes.make_contiguous()[start..]);
        if len > 0 {
            self.messages.push_back((len, token));
        }
    }

    /// Forgets the messages that wait, and keeps the memory.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.messages.clear();
    }

    /// Writes `run`, which are neighbouring entries of `outbox`, and keeps whatever the stream
    /// doesn't take.
    #[inline]
    pub fn send<To>(
        &mut self,
        stream: &mut impl ByteStream,
        outbox: &Outbox<To>,
        run: &[Entry<To>],
    ) -> io::Result<()> {
        let bytes = outbox.bytes(run);
        let result = if self.is_empty() {
            write(stream, bytes)
        } else {
            Ok(0)
        };
        let written = *result.as_ref().unwrap_or(&0);
        if written < bytes.len() {
            let cut = run[0].start + written;
            self.bytes.extend(&bytes[written..]);
            for entry in run.iter().filter(|entry| entry.end > cut) {
                let unsent_len = entry.end - entry.start.max(cut);
                self.messages.push_back((unsent_len, entry.token));
            }
        }
        result.map(drop)
    }

    /// As [`Self::send`], for bytes in which the requests can't be told apart.
    pub fn send_bytes(&mut self, stream: &mut impl ByteStream, bytes: &[u8]) -> io::Result<()> {
        let written = if self.is_empty() {
            write(stream, bytes)?
        } else {
            0
        };
        if written < bytes.len() {
            self.bytes.extend(&bytes[written..]);
            self.messages.push_back((bytes.len() - written, NO_TOKEN));
        }
        Ok(())
    }

    /// Writes more of what waits, and says whether the stream took any.
    pub fn resume(&mut self, stream: &mut impl ByteStream) -> io::Result<bool> {
        let written = write(stream, self.bytes.make_contiguous())?;
        self.bytes.drain(..written);
        let mut left = written;
        while left > 0
            && let Some((len, _)) = self.messages.front_mut()
        {
            let taken = left.min(*len);
            *len -= taken;
            left -= taken;
            if *len == 0 {
                self.messages.pop_front();
            }
        }
        Ok(written > 0)
    }

    /// Gives up on the messages that wait, and returns their tokens.
    pub fn abandon(&mut self) -> impl Iterator<Item = u64> + use<> {
        std::mem::take(self)
            .messages
            .into_iter()
            .map(|(_, token)| token)
            .filter(|&token| token != NO_TOKEN)
    }
}
