//! One client worker's TCP connections. One that the server ends is made again.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;

use shortwire_base::{Context, Error, Result};
use shortwire_sys::poll::{READABLE, WRITABLE};
use shortwire_sys::{clock, stop::Stop};
use socket2::Socket;

use super::backlog::Backlog;
use super::framing::{Framing, Inbox};
use super::reader::{Outcome, Reader};
use super::redial::{Redial, State};
use super::{CONNECTION_CLOSED, MAX_MESSAGE, close_reason, connect_failure};
use crate::outbox::Outbox;
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::waiter::{Picker, Read, Watch};
use crate::{Flows, Options, Report, Stamps, sockets, stamps, udp};

struct Connection {
    socket: Socket,
    local: SocketAddr,
    inbox: Inbox,
    backlog: Backlog,
    redial: Redial,
}

impl Connection {
    /// Whether it needs nothing but reading.
    #[inline]
    fn is_plain(&self) -> bool {
        self.redial.state == State::Open && self.backlog.is_empty()
    }
}

pub struct StreamClient {
    connections: Vec<Connection>,
    flows: Flows,
    options: Options,
    framing: Framing,
    picker: Picker,
    /// Takes over from a single flow's picker while that flow is not plain.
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
        flows: &Flows,
        framing: Framing,
        options: &Options,
        stop: &Stop,
    ) -> Result<Self> {
        let mut connections = Vec::new();
        for port in flows.source_ports() {
            if stop.is_raised() {
                return Err(Error::failed(format!(
                    "interrupted while connecting to {}.",
                    flows.target
                )));
            }
            let socket = sockets::connect(flows, port, options)?;
            let local = sockets::local_address(&socket)?;
            connections.push(Connection {
                socket,
                local,
                inbox: Inbox::default(),
                backlog: Backlog::default(),
                redial: Redial::new(clock::now_ns()),
            });
        }
        let fds = connections
            .iter()
            .map(|connection| connection.socket.as_fd());
        Ok(Self {
            picker: Picker::new(fds, options, stop).doing("watch the connections")?,
            spare_watch: Watch::new(&Options::default(), stop).doing("watch the connections")?,
            report: Report {
                io: options.io,
                connections: connections.len() as u64,
                ..Report::default()
            },
            connections,
            flows: flows.clone(),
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
    fn rewatch(&mut self, flow: usize) {
        let connection = &self.connections[flow];
        self.next_due_ns = self
            .next_due_ns
            .into_iter()
            .chain(connection.redial.due_ns())
            .min();
        let (epoll, when_plain) = match &self.picker {
            Picker::Many(watch) => (&watch.epoll, Some(READABLE)),
            _ => (&self.spare_watch.epoll, None),
        };
        let events = match connection.redial.state {
            State::Open if connection.backlog.is_empty() => when_plain,
            State::Open => Some(READABLE | WRITABLE),
            State::Draining(_) => Some(READABLE),
            State::Connecting { .. } => Some(WRITABLE),
            State::Waiting { .. } | State::Closed => None,
        };
        let fd = connection.socket.as_fd();
        // It is not always in the set.
        let _ = epoll.remove(fd);
        if let Some(Err(error)) = events.map(|events| epoll.add(fd, flow as u64, events)) {
            self.close(flow, close_reason(&error), false);
        }
    }

    fn abandon_backlog(&mut self, flow: usize) {
        let unsent = self.connections[flow].backlog.abandon();
        self.report
            .send_failures
            .add(CONNECTION_CLOSED, unsent.len() as u64);
        self.failures
            .extend(unsent.map(|token| (token, CONNECTION_CLOSED)));
    }

    /// A server that closes a connection has often answered part of what was asked, so it is still
    /// read to its end.
    #[cold]
    fn stop_writing(&mut self, flow: usize, error: &io::Error) {
        let connection = &mut self.connections[flow];
        connection.redial.state = State::Draining(close_reason(error));
        // Reads now end as soon as nothing is left. It fails if the peer has reset the connection,
        // which does the same.
        let _ = connection.socket.shutdown(Shutdown::Both);
        self.abandon_backlog(flow);
        self.rewatch(flow);
    }

    #[cold]
    fn close(&mut self, flow: usize, reason: &'static str, may_redial: bool) {
        let connection = &mut self.connections[flow];
        let reason = if let State::Draining(first) = connection.redial.state {
            first
        } else {
            reason
        };
        // It fails if the peer has reset the connection, which is closed enough.
        let _ = connection.socket.shutdown(Shutdown::Both);
        connection.inbox = Inbox::default();
        if may_redial && self.has_delivered {
            connection.redial.note_ended(clock::now_ns());
        } else {
            connection.redial.state = State::Closed;
        }
        self.abandon_backlog(flow);
        self.report.closed.add(reason, 1);
        self.newly_closed.push(flow);
        self.rewatch(flow);
    }

    /// Starts a handshake, and doesn't wait for it: the other flows go on meanwhile.
    fn dial(&mut self, flow: usize, now: u64) -> io::Result<()> {
        let target = self.flows.target;
        let fresh = sockets::open(target, &self.options).map_err(|error| {
            io::Error::from_raw_os_error(error.os_error.unwrap_or(libc::EINVAL))
        })?;
        let connection = &mut self.connections[flow];
        // The old socket goes first, since it may hold the source port.
        connection.socket = fresh;
        let socket = &connection.socket;
        if let Some(port) = self
            .flows
            .source_ports()
            .nth(flow)
            .filter(|&port| port != 0)
        {
            socket.bind(&SocketAddr::new(connection.local.ip(), port).into())?;
            socket.set_linger(Some(std::time::Duration::ZERO))?;
        }
        socket.set_nonblocking(true)?;
        match socket.connect(&target.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let until_ns = now + self.flows.connect_timeout.as_nanos() as u64;
        connection.redial.state = State::Connecting { until_ns };
        Ok(())
    }

    fn finish_dialling(&mut self, flow: usize) -> io::Result<()> {
        let connection = &mut self.connections[flow];
        if let Some(error) = connection.socket.take_error()? {
            return Err(error);
        }
        // The event may have been for the socket before this one.
        if connection.socket.peer_addr().is_err() {
            return Ok(());
        }
        let local = connection
            .socket
            .local_addr()?
            .as_socket()
            .unwrap_or(connection.local);
        // With nothing on a local port, the kernel may pick that very port as the source.
        if local == self.flows.target {
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        connection.socket.set_nonblocking(false)?;
        connection.local = local;
        connection.redial.note_opened(clock::now_ns());
        self.report.connections += 1;
        self.report.reconnects += 1;
        Ok(())
    }

    fn settle_dialling(&mut self, flow: usize, result: io::Result<()>) {
        if let Err(error) = result {
            self.connections[flow]
                .redial
                .note_failure(connect_failure(&error), clock::now_ns());
        }
        self.rewatch(flow);
    }

    /// Dials the connections that are due, and returns `wait`, shortened to end when the next one
    /// is.
    #[cold]
    fn redial(&mut self, wait: Wait) -> Wait {
        let now = clock::now_ns();
        if self.next_due_ns.take_if(|due_ns| *due_ns <= now).is_some() {
            for flow in 0..self.connections.len() {
                match self.connections[flow].redial.state {
                    State::Waiting { until_ns } if until_ns <= now => {
                        let result = self.dial(flow, now);
                        self.settle_dialling(flow, result);
                    }
                    State::Connecting { until_ns } if until_ns <= now => {
                        self.settle_dialling(
                            flow,
                            Err(io::Error::from_raw_os_error(libc::ETIMEDOUT)),
                        );
                    }
                    _ => {}
                }
            }
            self.next_due_ns = self
                .connections
                .iter()
                .filter_map(|connection| connection.redial.due_ns())
                .min();
        }
        let left_ns = self.next_due_ns.map(|due_ns| due_ns.saturating_sub(now));
        match (wait, left_ns) {
            (Wait::No, _) | (_, None) => wait,
            (Wait::For(ns), Some(left_ns)) => Wait::For(ns.min(left_ns)),
            (Wait::Forever, Some(left_ns)) => Wait::For(left_ns),
        }
    }

    #[inline]
    fn consume(&mut self) {
        let readable = |flow: usize| {
            let connection = &self.connections[flow];
            matches!(connection.redial.state, State::Open | State::Draining(_))
                .then(|| connection.socket.as_fd())
        };
        if let Err(error) = self.reader.consume(readable) {
            self.close(self.reader.source, close_reason(&error), true);
        }
    }

    /// Does what a flow that is not plain was woken for, and says whether it can be read.
    #[cold]
    fn attend(&mut self, flow: usize) -> bool {
        let connection = &mut self.connections[flow];
        match connection.redial.state {
            State::Open => {
                match connection.backlog.resume(connection.socket.as_fd()) {
                    Ok(_) if connection.backlog.is_empty() => self.rewatch(flow),
                    Ok(_) => {}
                    Err(error) => self.stop_writing(flow, &error),
                }
                matches!(
                    self.connections[flow].redial.state,
                    State::Open | State::Draining(_)
                )
            }
            State::Draining(_) => true,
            State::Connecting { .. } => {
                let result = self.finish_dialling(flow);
                self.settle_dialling(flow, result);
                false
            }
            State::Waiting { .. } | State::Closed => false,
        }
    }
}

impl Datapath for StreamClient {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        self.consume();
        let wait = if self.next_due_ns.is_some() {
            self.redial(wait)
        } else {
            wait
        };
        let first = &self.connections[0];
        let picked = match &mut self.picker {
            Picker::One(_) if !first.is_plain() => self
                .spare_watch
                .next(wait)
                .map(|flow| flow.map(|flow| (flow, Read::Ready))),
            picker => picker.next(first.socket.as_fd(), wait),
        };
        let Some((flow, read)) = picked.doing("wait for replies")? else {
            return Ok(false);
        };
        if !self.connections[flow].is_plain() && !self.attend(flow) {
            return Ok(false);
        }
        let connection = &self.connections[flow];
        match self.reader.read(flow, connection.socket.as_fd(), read) {
            Ok(Outcome::Bytes) => {
                self.picker.note_arrival();
                return Ok(true);
            }
            // Stamps in its error queue keep a socket ready.
            Ok(Outcome::Nothing) if read == Read::Ready && self.reader.stamped => {
                udp::drain_queue(connection.socket.as_fd(), &mut self.report);
            }
            Ok(Outcome::Nothing) => {}
            Ok(Outcome::End) => self.close(flow, "by_peer", true),
            Err(error) => self.close(flow, close_reason(&error), true),
        }
        Ok(false)
    }

    #[inline]
    fn flush(&mut self) {
        let mut done = 0;
        while let Some(run) = self.outbox.entries()[done..]
            .chunk_by(|a, b| a.to == b.to)
            .next()
        {
            done += run.len();
            let flow = run[0].to;
            let connection = &mut self.connections[flow];
            if connection.redial.state != State::Open {
                // An earlier write of this same flush has failed.
                self.report
                    .send_failures
                    .add(CONNECTION_CLOSED, run.len() as u64);
                self.failures
                    .extend(run.iter().map(|entry| (entry.token, CONNECTION_CLOSED)));
                continue;
            }
            match connection
                .backlog
                .send(connection.socket.as_fd(), &self.outbox, run)
            {
                Ok(()) if connection.backlog.is_empty() => {}
                Ok(()) => self.rewatch(flow),
                Err(error) => self.stop_writing(flow, &error),
            }
        }
        self.outbox.clear();
        self.picker.note_traffic();
    }

    fn report(&mut self) -> Report {
        self.consume();
        sockets::describe(&self.connections[0].socket, &mut self.report);
        self.report.clone()
    }
}

impl Requester for StreamClient {
    #[inline]
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        let (flow, stamp_ns) = (self.reader.source, self.reader.stamp.software_ns);
        let Connection {
            inbox,
            local,
            redial,
            ..
        } = &mut self.connections[flow];
        let about = Message {
            payload: &[],
            peer: self.flows.target,
            local: *local,
            flow,
            tos: None,
            stamp_ns,
        };
        let framed = inbox.deliver(self.reader.bytes(), self.framing, |payload| {
            visit(&Message { payload, ..about });
            redial.has_delivered = true;
            true
        });
        self.has_delivered |= redial.has_delivered;
        if let Err(reason) = framed {
            // The caller counts it as invalid, and may recognise what kind of server this is.
            visit(&Message {
                payload: inbox.bytes(),
                ..about
            });
            self.close(flow, reason, false);
        }
    }

    fn batch(&self) -> usize {
        self.options.batch
    }

    #[inline]
    fn room(&self, flow: usize) -> Room {
        match &self.connections[flow] {
            Connection { redial, .. } if redial.state != State::Open => redial.room(),
            Connection { backlog, .. } if !backlog.is_empty() || self.outbox.is_full() => {
                Room::Full
            }
            _ => Room::Yes,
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
        Some(self.connections[flow].local.port())
    }

    fn set_stamping(&mut self, flow: usize, on: bool) -> Result<()> {
        self.reader.stamped = true;
        stamps::switch(self.connections[flow].socket.as_fd(), on).doing("ask for timestamps")
    }

    fn take_stamps(&mut self, flow: usize) -> Stamps {
        udp::drain_queue(self.connections[flow].socket.as_fd(), &mut self.report);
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
