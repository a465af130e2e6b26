//! One client worker's TCP connections. One that the server ends is made again.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;

use shortwire_base::{Context, Error, Result};
use shortwire_sys::poll::{READABLE, WRITABLE};
use shortwire_sys::{clock, stop::Stop};

use super::connection::Connection;
use super::framing::Framing;
use super::reader::{Outcome, Reader};
use super::reconnect::{Reconnect, State};
use super::{CONNECTION_CLOSED, MAX_MESSAGE, close_reason, connect_failure};
use crate::outbox::Outbox;
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::waiter::{Picker, Read, Watch};
use crate::{Flows, Options, Report, Stamps, sockets, stamps, udp};

/// The outcome of one step of connecting. An error is the reason under which requests are counted.
type Attempt = std::result::Result<(), &'static str>;

/// A connection, and what is needed to make it again.
struct Flow {
    connection: Connection,
    local: SocketAddr,
    reconnect: Reconnect,
}

impl Flow {
    /// Whether it needs nothing but reading.
    #[inline]
    fn only_reads(&self) -> bool {
        self.reconnect.state == State::Open && !self.connection.has_unsent()
    }

    #[inline]
    fn is_readable(&self) -> bool {
        matches!(self.reconnect.state, State::Open | State::Draining(_))
    }
}

pub struct StreamClient {
    flows: Vec<Flow>,
    wanted: Flows,
    options: Options,
    framing: Framing,
    picker: Picker,
    /// Takes over from a single flow's picker while that flow needs more than reading.
    spare_watch: Watch,
    reader: Reader,
    outbox: Outbox<usize>,
    failures: Vec<(u64, &'static str)>,
    newly_closed: Vec<usize>,
    /// A server that closes before its first reply most likely speaks another protocol, and is not
    /// dialled again.
    has_delivered: bool,
    /// No connection is due to be dialled or given up before this.
    next_due_ns: Option<u64>,
    report: Report,
}

impl StreamClient {
    pub fn connect(
        wanted: &Flows,
        framing: Framing,
        options: &Options,
        stop: &Stop,
    ) -> Result<Self> {
        let mut flows = Vec::new();
        for port in wanted.source_ports() {
            if stop.is_raised() {
                return Err(Error::failed(format!(
                    "interrupted while connecting to {}.",
                    wanted.target
                )));
            }
            let socket = sockets::connect(wanted, port, options)?;
            let local = sockets::local_address(&socket)?;
            flows.push(Flow {
                connection: Connection::new(socket),
                local,
                reconnect: Reconnect::new(clock::now_ns()),
            });
        }
        let fds = flows.iter().map(|flow| flow.connection.as_fd());
        Ok(Self {
            picker: Picker::new(fds, options, stop).doing("watch the connections")?,
            spare_watch: Watch::new(&Options::default(), stop).doing("watch the connections")?,
            report: Report {
                io: options.io,
                connections: flows.len() as u64,
                ..Report::default()
            },
            flows,
            wanted: wanted.clone(),
            options: options.clone(),
            framing,
            reader: Reader::new(options.timestamps),
            outbox: Outbox::new(options.batch, MAX_MESSAGE),
            failures: Vec::with_capacity(options.batch),
            newly_closed: Vec::new(),
            has_delivered: false,
            next_due_ns: None,
        })
    }

    /// Brings a flow's timer and its place in the epoll sets into line with its state.
    #[cold]
    fn update_watch(&mut self, index: usize) {
        let flow = &self.flows[index];
        if let Some(due_ns) = flow.reconnect.due_ns() {
            self.next_due_ns = Some(self.next_due_ns.unwrap_or(due_ns).min(due_ns));
        }
        let (epoll, events_for_reading) = match &self.picker {
            Picker::Many(watch) => (&watch.epoll, Some(READABLE)),
            _ => (&self.spare_watch.epoll, None),
        };
        let events = match flow.reconnect.state {
            State::Open if flow.connection.has_unsent() => Some(READABLE | WRITABLE),
            State::Open => events_for_reading,
            State::Draining(_) => Some(READABLE),
            State::Connecting { .. } => Some(WRITABLE),
            State::Waiting { .. } | State::Closed => None,
        };
        let fd = flow.connection.as_fd();
        // It is not always in the set.
        let _ = epoll.remove(fd);
        if let Some(events) = events
            && let Err(error) = epoll.add(fd, index as u64, events)
        {
            self.close(index, close_reason(&error), false);
        }
    }

    fn abandon_unsent(&mut self, index: usize) {
        let unsent = self.flows[index].connection.abandon_unsent();
        self.report
            .send_failures
            .add(CONNECTION_CLOSED, unsent.len() as u64);
        self.failures
            .extend(unsent.map(|token| (token, CONNECTION_CLOSED)));
    }

    /// A server that closes a connection has often answered part of what was asked, so it is still
    /// read to its end.
    #[cold]
    fn stop_writing(&mut self, index: usize, error: &io::Error) {
        let flow = &mut self.flows[index];
        flow.reconnect.state = State::Draining(close_reason(error));
        // Reads now end as soon as nothing is left. It fails if the peer has reset the connection,
        // which does the same.
        let _ = flow.connection.socket().shutdown(Shutdown::Both);
        self.abandon_unsent(index);
        self.update_watch(index);
    }

    #[cold]
    fn close(&mut self, index: usize, reason: &'static str, may_reconnect: bool) {
        let flow = &mut self.flows[index];
        let reason = match flow.reconnect.state {
            State::Draining(first_reason) => first_reason,
            _ => reason,
        };
        // It fails if the peer has already reset the connection.
        let _ = flow.connection.socket().shutdown(Shutdown::Both);
        flow.connection.drop_undelivered();
        if may_reconnect && self.has_delivered {
            flow.reconnect.note_ended(clock::now_ns());
        } else {
            flow.reconnect.state = State::Closed;
        }
        self.abandon_unsent(index);
        self.report.closed.add(reason, 1);
        self.newly_closed.push(index);
        self.update_watch(index);
    }

    /// Starts a handshake, and doesn't wait for it: the other flows go on meanwhile.
    fn start_connect(&mut self, index: usize, now: u64) -> Attempt {
        let target = self.wanted.target;
        let flow = &mut self.flows[index];
        // This closes the old socket before the bind, since it may hold the source port.
        flow.connection = Connection::open(target, &self.options)?;
        let port = self.wanted.source_ports().nth(index).unwrap_or(0);
        if port != 0 {
            let source = SocketAddr::new(flow.local.ip(), port);
            let socket = flow.connection.socket();
            socket.bind(&source.into()).map_err(connect_failure)?;
            flow.connection.reset_on_close().map_err(connect_failure)?;
        }
        flow.connection
            .start_connect(target)
            .map_err(connect_failure)?;
        let until_ns = now + self.wanted.connect_timeout.as_nanos() as u64;
        flow.reconnect.state = State::Connecting { until_ns };
        Ok(())
    }

    fn finish_connect(&mut self, index: usize) -> io::Result<()> {
        let flow = &mut self.flows[index];
        let socket = flow.connection.socket();
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        // The event may have been for the socket before this one.
        if socket.peer_addr().is_err() {
            return Ok(());
        }
        let local = socket.local_addr()?.as_socket().unwrap_or(flow.local);
        // With nothing on a local port, the kernel may pick that very port as the source.
        if local == self.wanted.target {
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        socket.set_nonblocking(false)?;
        flow.local = local;
        flow.reconnect.note_opened(clock::now_ns());
        self.report.connections += 1;
        self.report.reconnects += 1;
        Ok(())
    }

    fn record_attempt(&mut self, index: usize, attempt: Attempt) {
        if let Err(reason) = attempt {
            self.flows[index]
                .reconnect
                .note_failure(reason, clock::now_ns());
        }
        self.update_watch(index);
    }

    /// Starts the handshakes that are due, and gives up on those that are overdue. Returns `wait`,
    /// shortened to end when the next one is due.
    #[cold]
    fn run_timers(&mut self, wait: Wait) -> Wait {
        let now = clock::now_ns();
        if self.next_due_ns.is_some_and(|due_ns| due_ns <= now) {
            for index in 0..self.flows.len() {
                let attempt = match self.flows[index].reconnect.state {
                    State::Waiting { until_ns } if until_ns <= now => {
                        self.start_connect(index, now)
                    }
                    State::Connecting { until_ns } if until_ns <= now => {
                        let timeout = io::Error::from_raw_os_error(libc::ETIMEDOUT);
                        Err(connect_failure(timeout))
                    }
                    _ => continue,
                };
                self.record_attempt(index, attempt);
            }
            let due_times = self.flows.iter().filter_map(|flow| flow.reconnect.due_ns());
            self.next_due_ns = due_times.min();
        }
        wait.at_most(self.next_due_ns.map(|due_ns| due_ns.saturating_sub(now)))
    }

    #[inline]
    fn discard_peeked(&mut self) {
        let Some(index) = self.reader.take_peeked_source() else {
            return;
        };
        let flow = &mut self.flows[index];
        if flow.is_readable()
            && let Err(error) = flow.connection.discard_peeked(&mut self.reader)
        {
            self.close(index, close_reason(&error), true);
        }
    }

    /// Handles an event of a flow that needs more than reading, and says whether it can be read.
    #[cold]
    fn handle_event(&mut self, index: usize) -> bool {
        let flow = &mut self.flows[index];
        match flow.reconnect.state {
            State::Open => {
                match flow.connection.resume_sending() {
                    Ok(_) if flow.connection.has_unsent() => {}
                    Ok(_) => self.update_watch(index),
                    Err(error) => self.stop_writing(index, &error),
                }
                self.flows[index].is_readable()
            }
            State::Draining(_) => true,
            State::Connecting { .. } => {
                let attempt = self.finish_connect(index).map_err(connect_failure);
                self.record_attempt(index, attempt);
                false
            }
            State::Waiting { .. } | State::Closed => false,
        }
    }

    /// The flow to serve next, and how to read it.
    #[inline]
    fn pick(&mut self, wait: Wait) -> io::Result<Option<(usize, Read)>> {
        let first = &self.flows[0];
        if matches!(self.picker, Picker::One(_)) && !first.only_reads() {
            let ready = self.spare_watch.next(wait)?;
            return Ok(ready.map(|index| (index, Read::Ready)));
        }
        self.picker.next(first.connection.as_fd(), wait)
    }
}

impl Datapath for StreamClient {
    #[inline]
    fn receive(&mut self, mut wait: Wait) -> Result<bool> {
        self.discard_peeked();
        if self.next_due_ns.is_some() {
            wait = self.run_timers(wait);
        }
        let Some((index, read)) = self.pick(wait).doing("wait for replies")? else {
            return Ok(false);
        };
        if !self.flows[index].only_reads() && !self.handle_event(index) {
            return Ok(false);
        }
        let connection = &mut self.flows[index].connection;
        match connection.read(&mut self.reader, index, read) {
            Ok(Outcome::Bytes) => {
                self.picker.note_arrival();
                return Ok(true);
            }
            // Stamps in its error queue keep a socket ready.
            Ok(Outcome::Nothing) if read == Read::Ready && self.reader.stamped => {
                udp::drain_queue(connection.socket().as_fd(), &mut self.report);
            }
            Ok(Outcome::Nothing) => {}
            Ok(Outcome::End) => self.close(index, "by_peer", true),
            Err(error) => self.close(index, close_reason(&error), true),
        }
        Ok(false)
    }

    #[inline]
    fn flush(&mut self) {
        let mut done = 0;
        while done < self.outbox.entries().len() {
            // The next requests that are all for one flow leave in one write.
            let rest = &self.outbox.entries()[done..];
            let index = rest[0].to;
            let run_len = rest.iter().take_while(|entry| entry.to == index).count();
            let run = &rest[..run_len];
            done += run_len;

            let flow = &mut self.flows[index];
            if flow.reconnect.state != State::Open {
                // An earlier write of this same flush has failed.
                self.report
                    .send_failures
                    .add(CONNECTION_CLOSED, run.len() as u64);
                self.failures
                    .extend(run.iter().map(|entry| (entry.token, CONNECTION_CLOSED)));
                continue;
            }
            match flow.connection.send(&self.outbox, run) {
                Ok(()) if flow.connection.has_unsent() => self.update_watch(index),
                Ok(()) => {}
                Err(error) => self.stop_writing(index, &error),
            }
        }
        self.outbox.clear();
        self.picker.note_traffic();
    }

    fn report(&mut self) -> Report {
        self.discard_peeked();
        sockets::describe(self.flows[0].connection.socket(), &mut self.report);
        self.report.clone()
    }
}

impl Requester for StreamClient {
    #[inline]
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        let index = self.reader.source;
        let Flow {
            connection,
            local,
            reconnect,
        } = &mut self.flows[index];
        let about = Message {
            payload: &[],
            peer: self.wanted.target,
            local: *local,
            flow: index,
            tos: None,
            stamp_ns: self.reader.stamp.software_ns,
        };
        let framed = connection.deliver(self.reader.bytes(), self.framing, |payload, _| {
            visit(&Message { payload, ..about });
            reconnect.has_delivered = true;
            true
        });
        self.has_delivered |= reconnect.has_delivered;
        if let Err(reason) = framed {
            // The caller counts it as invalid, and may recognise what kind of server this is.
            let payload = connection.undelivered();
            visit(&Message { payload, ..about });
            self.close(index, reason, false);
        }
    }

    fn batch(&self) -> usize {
        self.options.batch
    }

    #[inline]
    fn room(&self, flow: usize) -> Room {
        let flow = &self.flows[flow];
        if flow.reconnect.state != State::Open {
            flow.reconnect.room()
        } else if flow.connection.has_unsent() || self.outbox.is_full() {
            Room::Full
        } else {
            Room::Yes
        }
    }

    #[inline]
    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        fill(self.outbox.space(len));
        self.outbox.commit(len, token, flow);
    }

    #[inline]
    fn take_failures(&mut self, mut failed: impl FnMut(u64, &'static str)) {
        while let Some((token, reason)) = self.failures.pop() {
            failed(token, reason);
        }
    }

    fn source_port(&self, flow: usize) -> Option<u16> {
        Some(self.flows[flow].local.port())
    }

    fn set_stamping(&mut self, flow: usize, on: bool) -> Result<()> {
        self.reader.stamped = true;
        stamps::switch(self.flows[flow].connection.as_fd(), on).doing("ask for timestamps")
    }

    fn take_stamps(&mut self, flow: usize) -> Stamps {
        udp::drain_queue(self.flows[flow].connection.as_fd(), &mut self.report);
        Stamps {
            received: self.reader.stamp,
            ..std::mem::take(&mut self.report.stamps)
        }
    }

    #[inline]
    fn take_closed(&mut self) -> Option<usize> {
        self.newly_closed.pop()
    }
}
