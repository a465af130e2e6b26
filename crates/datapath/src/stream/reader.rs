//! Reading from connections, through one buffer that all of a worker's connections share.

use std::io;
use std::os::fd::BorrowedFd;

use shortwire_sys::message::{Stamp, Take, discard, receive_into};

use crate::waiter::{Read, is_transient};

/// The most that one read takes from a connection.
const READ_BYTES: usize = 64 * 1024;

pub enum Outcome {
    Bytes,
    Nothing,
    /// The peer has closed its side.
    End,
}

/// A worker that was spinning idle only peeks at what arrives, and takes it off the socket after it
/// has replied. That moves TCP's buffer accounting out of the round trip, for one more call when
/// there is time to spare.
pub struct Reader {
    buffer: Box<[u8]>,
    len: usize,
    /// The connection that the buffer was filled from.
    pub source: usize,
    pub stamp: Stamp,
    pub stamped: bool,
    was_idle: bool,
    only_peeked: bool,
}

impl Reader {
    pub fn new(stamped: bool) -> Self {
        Self {
            buffer: vec![0; READ_BYTES].into(),
            len: 0,
            source: 0,
            stamp: Stamp::default(),
            stamped,
            was_idle: false,
            only_peeked: false,
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// Acts as a read from `source` that brought nothing new.
    pub fn read_nothing(&mut self, source: usize) {
        (self.source, self.len, self.stamp) = (source, 0, Stamp::default());
    }

    /// Call [`Self::consume`] first.
    #[inline]
    pub fn read(&mut self, source: usize, fd: BorrowedFd<'_>, read: Read) -> io::Result<Outcome> {
        for _ in 0..read.tries() {
            let take = match read {
                Read::Block => Take::Blocking,
                Read::Try if self.was_idle => Take::Peek,
                _ => Take::Now,
            };
            let result = receive_into(fd, &mut self.buffer, take, self.stamped);
            self.was_idle = result.is_err();
            match result {
                Ok((0, _)) => return Ok(Outcome::End),
                Ok((len, stamp)) => {
                    (self.source, self.len, self.stamp, self.only_peeked) =
                        (source, len, stamp, take == Take::Peek);
                    return Ok(Outcome::Bytes);
                }
                Err(error) if is_transient(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Outcome::Nothing)
    }

    /// Takes the last read's bytes off their socket, if they are still there. `fd` is that of
    /// [`Self::source`].
    #[inline]
    pub fn consume<'a>(
        &mut self,
        fd: impl FnOnce(usize) -> Option<BorrowedFd<'a>>,
    ) -> io::Result<()> {
        match std::mem::take(&mut self.only_peeked)
            .then(|| fd(self.source))
            .flatten()
        {
            Some(fd) => discard(fd, &mut self.buffer[..self.len]),
            None => Ok(()),
        }
    }
}
