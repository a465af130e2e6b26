//! One connection with its buffers, for the server and both clients.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use shortwire_sys::message::{Stamp, Take, receive_into, send_bytes};
use socket2::Socket;

use super::backlog::Backlog;
use super::framing::{Framing, Inbox};
use super::open_failure;
use super::reader::{Outcome, Reader};
use crate::outbox::{Entry, Outbox};
use crate::waiter::Read;
use crate::{Options, sockets};

#[cfg(test)]
mod tests;

/// What carries a connection's bytes. Its descriptor is the one to wait on.
///
/// A call that can make no progress fails with `EAGAIN`.
pub trait ByteStream: AsFd {
    /// Writes without blocking, and returns how many bytes were taken.
    fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<usize>;

    /// Reads or peeks, as `take` says. Returns the length, which is 0 once the peer has closed its
    /// side, and the kernel's receive stamp if `stamped` asks for it.
    fn read_bytes(
        &mut self,
        buffer: &mut [u8],
        take: Take,
        stamped: bool,
    ) -> io::Result<(usize, Stamp)>;
}

/// Plain TCP.
impl ByteStream for Socket {
    #[inline]
    fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<usize> {
        send_bytes(Socket::as_fd(self), bytes)
    }

    #[inline]
    fn read_bytes(
        &mut self,
        buffer: &mut [u8],
        take: Take,
        stamped: bool,
    ) -> io::Result<(usize, Stamp)> {
        receive_into(Socket::as_fd(self), buffer, take, stamped)
    }
}

/// A stream, the bytes read from it that are not delivered yet, and the messages that it has not
/// taken yet.
pub struct Connection<S = Socket> {
    inbox: Inbox,
    writer: Writer<S>,
}

/// The sending half of a connection. It can be used while a received message is still borrowed.
pub struct Writer<S> {
    stream: S,
    backlog: Backlog,
}

impl<S: ByteStream> Writer<S> {
    /// As [`Connection::send`].
    #[inline]
    pub fn send<To>(&mut self, outbox: &Outbox<To>, run: &[Entry<To>]) -> io::Result<()> {
        self.backlog.send(&mut self.stream, outbox, run)
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.backlog.is_empty()
    }
}

impl<S: ByteStream> Connection<S> {
    pub fn new(stream: S) -> Self {
        Self {
            inbox: Inbox::default(),
            writer: Writer {
                stream,
                backlog: Backlog::default(),
            },
        }
    }

    /// Fills `reader` from this connection, which the caller knows as `source`.
    #[inline]
    pub fn read(&mut self, reader: &mut Reader, source: usize, read: Read) -> io::Result<Outcome> {
        reader.read(source, &mut self.writer.stream, read)
    }

    /// Takes the bytes that `reader` only peeked at off the stream.
    #[inline]
    pub fn discard_peeked(&mut self, reader: &mut Reader) -> io::Result<()> {
        reader.discard(&mut self.writer.stream)
    }

    /// Delivers each whole message of what waited plus `fresh`, until `deliver` returns false. An
    /// error is the reason why the stream can't be framed.
    #[inline]
    pub fn deliver(
        &mut self,
        fresh: &[u8],
        framing: Framing,
        mut deliver: impl FnMut(&[u8], &mut Writer<S>) -> bool,
    ) -> Result<(), &'static str> {
        self.inbox
            .deliver(fresh, framing, |payload| deliver(payload, &mut self.writer))
    }

    /// The bytes that were read but not delivered. After a bad frame, they begin with it.
    #[inline]
    pub fn undelivered(&self) -> &[u8] {
        self.inbox.bytes()
    }

    pub fn drop_undelivered(&mut self) {
        self.inbox = Inbox::default();
    }

    #[inline]
    pub fn writer(&mut self) -> &mut Writer<S> {
        &mut self.writer
    }

    /// Writes `run`, which are neighbouring entries of `outbox`, and keeps whatever the stream
    /// doesn't take.
    #[inline]
    pub fn send<To>(&mut self, outbox: &Outbox<To>, run: &[Entry<To>]) -> io::Result<()> {
        self.writer.send(outbox, run)
    }

    /// As [`Self::send`], for what a session has made of the requests.
    pub fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer
            .backlog
            .send_bytes(&mut self.writer.stream, bytes)
    }

    /// Writes more of the unsent messages, and says whether the stream took any bytes.
    pub fn resume_sending(&mut self) -> io::Result<bool> {
        self.writer.backlog.resume(&mut self.writer.stream)
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.writer.has_unsent()
    }

    /// The number of messages that are not wholly written.
    pub fn unsent_messages(&self) -> usize {
        self.writer.backlog.len()
    }

    /// Gives up on the unsent messages, and returns their tokens.
    pub fn abandon_unsent(&mut self) -> impl Iterator<Item = u64> + use<S> {
        self.writer.backlog.abandon()
    }

    /// Exchanges the unsent messages with `other`. This lets a caller queue messages before there
    /// is a connection, and keep their buffer after it.
    pub fn swap_unsent(&mut self, other: &mut Backlog) {
        std::mem::swap(&mut self.writer.backlog, other);
    }

    /// The bytes that its buffers have allocated.
    #[inline]
    pub fn memory(&self) -> usize {
        self.inbox.memory() + self.writer.backlog.memory()
    }

    /// Gives back the memory of each empty buffer that is larger than `kept_bytes`.
    pub fn trim(&mut self, kept_bytes: usize) {
        self.inbox.trim(kept_bytes);
        self.writer.backlog.trim(kept_bytes);
    }
}

impl<S: ByteStream> AsFd for Connection<S> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.writer.stream.as_fd()
    }
}

impl Connection<Socket> {
    /// Opens a socket that is not connected yet. An error is the reason under which the request is
    /// counted.
    pub fn open(target: SocketAddr, options: &Options) -> Result<Self, &'static str> {
        let socket = sockets::open(target, options).map_err(|error| open_failure(&error))?;
        Ok(Self::new(socket))
    }

    pub fn socket(&self) -> &Socket {
        &self.writer.stream
    }

    /// Makes closing send a reset, so that the source port is not left in TIME_WAIT.
    pub fn reset_on_close(&self) -> io::Result<()> {
        self.socket().set_linger(Some(Duration::ZERO))
    }

    /// Starts the handshake without waiting for it. The socket becomes writable when it ends.
    pub fn start_connect(&self, target: SocketAddr) -> io::Result<()> {
        self.socket().set_nonblocking(true)?;
        match self.socket().connect(&target.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            result => result,
        }
    }
}
