//! Writing to a connection whose socket buffer may be full.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;

use shortwire_sys::message::send_bytes;

use crate::outbox::{Entry, Outbox};
use crate::waiter::is_transient;

/// What the kernel has not taken yet.
#[derive(Default)]
pub struct Backlog {
    bytes: VecDeque<u8>,
    /// For each message, how many of its bytes are still here, and its token.
    messages: VecDeque<(usize, u64)>,
}

#[inline]
fn write(fd: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    send_bytes(fd, bytes).or_else(|error| {
        if is_transient(&error) {
            Ok(0)
        } else {
            Err(error)
        }
    })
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

    /// Writes `run`, which are neighbouring entries of `outbox`, and keeps whatever the kernel
    /// doesn't take.
    #[inline]
    pub fn send<To>(
        &mut self,
        fd: BorrowedFd<'_>,
        outbox: &Outbox<To>,
        run: &[Entry<To>],
    ) -> io::Result<()> {
        let bytes = outbox.bytes(run);
        let result = if self.is_empty() {
            write(fd, bytes)
        } else {
            Ok(0)
        };
        let written = *result.as_ref().unwrap_or(&0);
        if written < bytes.len() {
            let cut = run[0].start + written;
            self.bytes.extend(&bytes[written..]);
            let unsent = run.iter().filter(|entry| entry.end > cut);
            self.messages
                .extend(unsent.map(|entry| (entry.end - entry.start.max(cut), entry.token)));
        }
        result.map(drop)
    }

    /// Writes more of what waits, and says whether the kernel took any.
    pub fn resume(&mut self, fd: BorrowedFd<'_>) -> io::Result<bool> {
        let written = write(fd, self.bytes.make_contiguous())?;
        self.bytes.drain(..written);
        let mut left = written;
        while let Some((len, _)) = self.messages.front_mut().filter(|_| left > 0) {
            let taken = left.min(*len);
            (*len, left) = (*len - taken, left - taken);
            if *len == 0 {
                self.messages.pop_front();
            }
        }
        Ok(written > 0)
    }

    /// Gives up on the messages that wait, and returns their tokens.
    pub fn abandon(&mut self) -> impl ExactSizeIterator<Item = u64> + use<> {
        std::mem::take(self)
            .messages
            .into_iter()
            .map(|(_, token)| token)
    }
}
