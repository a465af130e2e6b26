//! Reading from connections, through one buffer that all of a worker's connections share.

use std::io;

use shortwire_sys::message::{Stamp, Take};

use super::connection::ByteStream;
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
        self.source = source;
        self.len = 0;
        self.stamp = Stamp::default();
    }

    /// What the last read only peeked at must have been discarded.
    #[inline]
    pub fn read(
        &mut self,
        source: usize,
        stream: &mut impl ByteStream,
        read: Read,
    ) -> io::Result<Outcome> {
        for _ in 0..read.tries() {
            let take = match read {
                Read::Block => Take::Blocking,
                Read::Try if self.was_idle => Take::Peek,
                _ => Take::Now,
            };
            let result = stream.read_bytes(&mut self.buffer, take, self.stamped);
            self.was_idle = result.is_err();
            match result {
                Ok((0, _)) => return Ok(Outcome::End),
                Ok((len, stamp)) => {
                    self.source = source;
                    self.len = len;
                    self.stamp = stamp;
                    self.only_peeked = take == Take::Peek;
                    return Ok(Outcome::Bytes);
                }
                Err(error) if is_transient(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Outcome::Nothing)
    }

    /// The connection that still holds the last read's bytes, if that read only peeked. It is
    /// given once, and the caller must then [`Self::discard`] them or close the connection.
    #[inline]
    pub fn take_peeked_source(&mut self) -> Option<usize> {
        std::mem::take(&mut self.only_peeked).then_some(self.source)
    }

    /// Takes the bytes that were peeked at off their stream.
    #[inline]
    pub fn discard(&mut self, stream: &mut impl ByteStream) -> io::Result<()> {
        let mut rest = &mut self.buffer[..self.len];
        while !rest.is_empty() {
            let (len, _) = stream.read_bytes(rest, Take::Now, false)?;
            if len == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            rest = &mut rest[len..];
        }
        Ok(())
    }
}
