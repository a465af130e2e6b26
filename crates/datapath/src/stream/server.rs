//! One worker's TCP listener and connections.
//!
//! A connection is either reading, or waiting to write what its peer has not taken. It never does
//! both, so a peer that sends without reading holds up only itself.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use shortwire_base::{Context, Result};
use shortwire_sys::poll::{EXCLUSIVE, READABLE, WRITABLE};
use shortwire_sys::{clock, sockopt, stop::Stop};
use socket2::Socket;

use super::connection::{Connection, Writer};
use super::framing::Framing;
use super::reader::{Outcome, Reader};
use super::{CONNECTION_CLOSED, MAX_MESSAGE, close_reason};
use crate::outbox::Outbox;
use crate::seam::{Datapath, Message, Responder, Wait};
use crate::sockets::{self, canonical};
use crate::waiter::{Read, Watch};
use crate::{DSCP_BITS, Options, Report};

const LISTENER: usize = usize::MAX / 2;
/// The memory that a worker spends on part-read messages and unread replies, over all its
/// connections.
const BUFFER_BUDGET: usize = 32 << 20;
/// A spinning worker with one connection reads it directly, and asks epoll about the listener this
/// seldom.
const READS_PER_EPOLL: u32 = 128;

/// An accepted connection, and the server's accounts of it.
struct Client {
    connection: Connection,
    peer: SocketAddr,
    local: SocketAddr,
    /// The events that epoll watches for, or 0 if it is not in the set.
    watched: u32,
    /// Its share of `StreamServer::buffered`.
    memory: usize,
    /// Since when it has held bytes without finishing a message.
    stuck_since: Option<u64>,
}

pub struct StreamServer {
    listener: Socket,
    /// Given up for a moment to accept and close a connection when no descriptor is left.
    spare: Option<Socket>,
    watch: Watch,
    clients: Vec<Option<Client>>,
    free_slots: Vec<usize>,
    /// The only connection, while a spinning worker reads it directly.
    direct: Option<usize>,
    direct_reads: u32,
    framing: Framing,
    reader: Reader,
    outbox: Outbox<()>,
    buffered: usize,
    stall_ns: u64,
    keeps_dscp: bool,
    priority: Option<u32>,
    /// Set while some connection holds bytes or memory.
    next_sweep: Option<u64>,
    report: Report,
}

/// Writes the replies in `outbox`, and says whether the connection took them all. An error is the
/// reason to close it.
#[inline]
fn write_replies(
    writer: &mut Writer<Socket>,
    outbox: &mut Outbox<()>,
) -> std::result::Result<bool, &'static str> {
    let written = writer.send(outbox, outbox.entries());
    outbox.clear();
    match written {
        Ok(()) => Ok(!writer.has_unsent()),
        Err(error) => Err(close_reason(&error)),
    }
}

impl StreamServer {
    pub fn new(listener: Socket, framing: Framing, options: &Options, stop: &Stop) -> Result<Self> {
        let watch = Watch::new(options, stop).doing("watch the listener")?;
        listener
            .set_nonblocking(true)
            .doing("set the listener's options")?;
        // Accepted sockets inherit this, so a peer that vanished doesn't hold its descriptor for
        // good.
        listener
            .set_keepalive(true)
            .doing("set the listener's options")?;
        watch
            .epoll
            .add(listener.as_fd(), LISTENER as u64, READABLE | EXCLUSIVE)
            .doing("watch the listener")?;
        Ok(Self {
            spare: Some(listener.try_clone().doing("reserve a descriptor")?),
            listener,
            watch,
            clients: Vec::new(),
            free_slots: Vec::new(),
            direct: None,
            direct_reads: 0,
            framing,
            reader: Reader::new(options.timestamps),
            outbox: Outbox::new(options.batch, MAX_MESSAGE),
            buffered: 0,
            stall_ns: options.stall_timeout.as_nanos() as u64,
            keeps_dscp: options.tos,
            priority: options.priority,
            next_sweep: None,
            report: Report {
                io: options.io,
                ..Report::default()
            },
        })
    }

    /// Takes one connection. The listener stays ready if there are more, for us or for another
    /// worker.
    #[cold]
    fn accept(&mut self) {
        let (socket, peer) = match self.listener.accept() {
            Ok(accepted) => accepted,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                // Left in the queue, it would keep the listener ready and this worker spinning.
                self.spare = None;
                if self.listener.accept().is_ok() {
                    self.report.connections += 1;
                    self.report.closed.add("descriptor_limit", 1);
                }
                self.spare = self.listener.try_clone().ok();
                return;
            }
            // The connection ended before we got to it, or another worker took it.
            Err(_) => return,
        };
        self.report.connections += 1;
        let (Some(peer), Ok(local)) = (peer.as_socket(), sockets::local_address(&socket)) else {
            return self.report.closed.add("error", 1);
        };
        let mut tos = 0;
        if self.keeps_dscp {
            let asked = sockopt::handshake_tos(socket.as_fd(), canonical(peer).is_ipv4());
            tos = asked.unwrap_or(0) & DSCP_BITS;
        }
        // A connection doesn't inherit its listener's priority.
        if (tos != 0 || self.priority.is_some())
            && sockets::mark(socket.as_fd(), tos, self.priority).is_err()
        {
            return self.report.closed.add("error", 1);
        }
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.clients.push(None);
            self.clients.len() - 1
        });
        self.clients[slot] = Some(Client {
            connection: Connection::new(socket),
            peer: canonical(peer),
            local: canonical(local),
            watched: 0,
            memory: 0,
            stuck_since: None,
        });
        if let Some(other) = self.direct.take() {
            self.update(other, false);
        }
        self.update(slot, false);
    }

    #[cold]
    fn close(&mut self, slot: usize, reason: &'static str) {
        let Some(client) = self.clients[slot].take() else {
            return;
        };
        sockets::describe(client.connection.socket(), &mut self.report);
        let unsent = client.connection.unsent_messages();
        self.report
            .send_failures
            .add(CONNECTION_CLOSED, unsent as u64);
        self.report.closed.add(reason, 1);
        self.buffered -= client.memory;
        self.free_slots.push(slot);
        if self.direct == Some(slot) {
            self.direct = None;
        }
    }

    /// Brings a connection's epoll events, memory account and stall clock into line with its
    /// buffers.
    #[inline]
    fn update(&mut self, slot: usize, progressed: bool) {
        let Some(client) = &mut self.clients[slot] else {
            return;
        };
        let blocked = client.connection.has_unsent();
        if blocked {
            self.direct = None;
        }
        let events = match (blocked, self.direct) {
            (true, _) => WRITABLE,
            // Being in an epoll set would make each arriving packet run a callback.
            (false, Some(_)) => 0,
            (false, None) => READABLE,
        };
        let epoll = &self.watch.epoll;
        let fd = client.connection.as_fd();
        let old_events = std::mem::replace(&mut client.watched, events);
        let changed = match (old_events, events) {
            (old, new) if old == new => Ok(()),
            (0, _) => epoll.add(fd, slot as u64, events),
            (_, 0) => epoll.remove(fd),
            _ => epoll.change(fd, slot as u64, events),
        };
        if changed.is_err() {
            return self.close(slot, "error");
        }

        let holds_bytes = blocked || !client.connection.undelivered().is_empty();
        if progressed || !holds_bytes {
            client.stuck_since = None;
        }
        if holds_bytes && client.stuck_since.is_none() {
            let now = clock::now_ns();
            client.stuck_since = Some(now);
            self.next_sweep.get_or_insert(now + self.stall_ns / 4);
        }

        self.buffered -= client.memory;
        client.memory = client.connection.memory();
        self.buffered += client.memory;
        if self.buffered > BUFFER_BUDGET {
            self.free_memory();
        }
    }

    fn trim_buffers(&mut self, kept_bytes: usize) {
        self.buffered = 0;
        for client in self.clients.iter_mut().flatten() {
            client.connection.trim(kept_bytes);
            client.memory = client.connection.memory();
            self.buffered += client.memory;
        }
    }

    /// The slots of the connections that hold bytes, each with the time since which it has.
    fn stuck(&self) -> impl Iterator<Item = (u64, usize)> {
        let slots = self.clients.iter().enumerate();
        slots.filter_map(|(slot, client)| Some((client.as_ref()?.stuck_since?, slot)))
    }

    /// Closes the connections that have been stuck longest, until a quarter of the budget is free.
    #[cold]
    fn free_memory(&mut self) {
        // Small buffers go too, or enough idle connections would fill the budget for good.
        self.trim_buffers(0);
        let mut stuck: Vec<_> = self.stuck().collect();
        stuck.sort_unstable();
        for (_, slot) in stuck {
            if self.buffered > BUFFER_BUDGET / 4 * 3 {
                self.close(slot, "buffer_limit");
            }
        }
    }

    #[cold]
    fn close_stalled(&mut self, now: u64) {
        for slot in 0..self.clients.len() {
            if let Some(client) = &self.clients[slot]
                && let Some(since) = client.stuck_since
                && now - since >= self.stall_ns
            {
                self.close(slot, "stalled");
            }
        }
        self.trim_buffers(super::KEPT_BYTES);
        let any_stuck = self.stuck().next().is_some();
        self.next_sweep = any_stuck.then_some(now + self.stall_ns / 4);
    }

    /// The slot or listener to serve next.
    #[inline]
    fn pick(&mut self, mut wait: Wait) -> Result<Option<usize>> {
        if let Some(due) = self.next_sweep {
            let now = clock::now_ns();
            if now >= due {
                self.close_stalled(now);
                return Ok(None);
            }
            wait = Wait::For(wait.timeout_ns().unwrap_or(u64::MAX).min(due - now));
        }
        if let Some(slot) = self.direct {
            if wait.timeout_ns() != Some(0) {
                self.direct = None;
                self.update(slot, false);
            } else {
                self.direct_reads = self.direct_reads.wrapping_add(1);
                if !self.direct_reads.is_multiple_of(READS_PER_EPOLL) {
                    return Ok(Some(slot));
                }
            }
        }
        self.watch.next(wait).doing("wait for requests")
    }
}

impl Datapath for StreamServer {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        let Some(slot) = self.pick(wait)? else {
            return Ok(false);
        };
        if slot == LISTENER {
            self.accept();
            return Ok(false);
        }
        let is_alone = self.clients.len() - self.free_slots.len() == 1;
        let Some(Client { connection, .. }) = &mut self.clients[slot] else {
            return Ok(false);
        };
        if connection.has_unsent() {
            let resumed = connection.resume_sending();
            // Requests may have been left undelivered when the connection blocked.
            let unblocked = !connection.has_unsent();
            match resumed {
                Ok(progressed) => self.update(slot, progressed),
                Err(error) => self.close(slot, close_reason(&error)),
            }
            self.reader.read_nothing(slot);
            return Ok(unblocked);
        }
        let read = if self.direct == Some(slot) {
            Read::Try
        } else {
            Read::Ready
        };
        match connection.read(&mut self.reader, slot, read) {
            Ok(Outcome::Bytes) => {
                self.direct = (is_alone && wait == Wait::No).then_some(slot);
                return Ok(true);
            }
            Ok(Outcome::Nothing) => {}
            Ok(Outcome::End) if connection.undelivered().is_empty() => self.close(slot, "by_peer"),
            Ok(Outcome::End) => self.close(slot, "truncated"),
            Err(error) => self.close(slot, close_reason(&error)),
        }
        Ok(false)
    }

    /// [`Responder::answer`] has written the replies already. What is left is to finish the read
    /// behind them.
    #[inline]
    fn flush(&mut self) {
        if let Some(slot) = self.reader.take_peeked_source()
            && let Some(client) = &mut self.clients[slot]
            && let Err(error) = client.connection.discard_peeked(&mut self.reader)
        {
            self.close(slot, close_reason(&error));
        }
    }

    fn report(&mut self) -> Report {
        let mut report = self.report.clone();
        sockets::describe(&self.listener, &mut report);
        for client in self.clients.iter().flatten() {
            sockets::describe(client.connection.socket(), &mut report);
            let unsent = client.connection.unsent_messages();
            report.send_failures.add(CONNECTION_CLOSED, unsent as u64);
            let reason = if client.stuck_since.is_some() {
                "stalled"
            } else {
                "server_stopped"
            };
            report.closed.add(reason, 1);
        }
        report
    }
}

impl Responder for StreamServer {
    #[inline]
    fn answer(&mut self, mut respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>) {
        let slot = self.reader.source;
        let Some(Client {
            connection,
            peer,
            local,
            ..
        }) = &mut self.clients[slot]
        else {
            return;
        };
        let about = Message {
            payload: &[],
            peer: *peer,
            local: *local,
            flow: 0,
            tos: None,
            stamp_ns: self.reader.stamp.software_ns,
        };
        let mut progressed = false;
        let mut writable = Ok(true);
        let framed = connection.deliver(self.reader.bytes(), self.framing, |payload, writer| {
            progressed = true;
            let request = Message { payload, ..about };
            if let Some(len) = respond(&request, self.outbox.space(MAX_MESSAGE))
                && len > 0
            {
                self.outbox.commit(len, 0, ());
            }
            if self.outbox.is_full() {
                writable = write_replies(writer, &mut self.outbox);
            }
            writable == Ok(true)
        });
        if !self.outbox.entries().is_empty() {
            writable = write_replies(connection.writer(), &mut self.outbox);
        }
        match framed.and(writable) {
            Ok(_) => self.update(slot, progressed),
            Err(reason) => self.close(slot, reason),
        }
    }
}
