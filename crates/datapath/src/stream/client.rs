//! One client worker's TCP connections.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;

use shortwire_sys::poll::{READABLE, WRITABLE};
use shortwire_sys::stop::Stop;
use socket2::Socket;

use super::backlog::Backlog;
use super::framing::{Framing, Inbox};
use super::reader::{Outcome, Reader};
use super::{MAX_MESSAGE, close_reason};
use crate::outbox::Outbox;
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::waiter::{Picker, Read, Watch};
use crate::{Context, Error, Flows, Options, Report, Result, Stamps, sockets, stamps, udp};

struct Connection {
    socket: Socket,
    local: SocketAddr,
    inbox: Inbox,
    backlog: Backlog,
    is_open: bool,
}

pub struct StreamClient {
    connections: Vec<Connection>,
    target: SocketAddr,
    framing: Framing,
    picker: Picker,
    /// Takes over from a single flow's picker while that flow waits to write, or has closed.
    spare_watch: Watch,
    reader: Reader,
    outbox: Outbox<usize>,
    failures: Vec<(u64, &'static str)>,
    newly_closed: Vec<usize>,
    batch: usize,
    report: Report,
}

impl StreamClient {
    pub fn connect(flows: &Flows, framing: Framing, options: &Options, stop: &Stop) -> Result<Self> {
        let mut connections = Vec::new();
        for port in flows.source_ports() {
            if stop.is_raised() {
                return Err(Error::failed(format!("interrupted while connecting to {}.", flows.target)));
            }
            let socket = sockets::connect(flows, port, options)?;
            let local = sockets::local_address(&socket)?;
            connections.push(Connection {
                socket,
                local,
                inbox: Inbox::default(),
                backlog: Backlog::default(),
                is_open: true,
            });
        }
        let fds = connections.iter().map(|connection| connection.socket.as_fd());
        Ok(Self {
            picker: Picker::new(fds, options, stop).doing("watch the connections")?,
            spare_watch: Watch::new(&Options::default(), stop).doing("watch the connections")?,
            report: Report { io: options.io, connections: connections.len() as u64, ..Report::default() },
            connections,
            target: flows.target,
            framing,
            reader: Reader::new(options.timestamps),
            outbox: Outbox::new(options.batch, MAX_MESSAGE),
            failures: Vec::with_capacity(options.batch),
            newly_closed: Vec::new(),
            batch: options.batch,
        })
    }

    /// Brings a flow's place in the epoll sets into line with its state.
    #[cold]
    fn rewatch(&mut self, flow: usize) {
        let connection = &self.connections[flow];
        let (fd, key) = (connection.socket.as_fd(), flow as u64);
        let blocked = !connection.backlog.is_empty();
        let (epoll, otherwise) = match &self.picker {
            Picker::Many(watch) => (&watch.epoll, Some(READABLE)),
            _ => (&self.spare_watch.epoll, None),
        };
        // It is not always in the set.
        let _ = epoll.remove(fd);
        let events = if blocked { Some(READABLE | WRITABLE) } else { otherwise };
        if let Some(Err(error)) =
            events.filter(|_| connection.is_open).map(|events| epoll.add(fd, key, events))
        {
            self.close(flow, close_reason(&error));
        }
    }

    #[cold]
    fn close(&mut self, flow: usize, reason: &'static str) {
        let connection = &mut self.connections[flow];
        connection.is_open = false;
        // It fails if the peer has reset the connection, which is closed enough.
        let _ = connection.socket.shutdown(Shutdown::Both);
        let unsent = connection.backlog.abandon();
        self.report.send_failures.add("connection_closed", unsent.len() as u64);
        self.failures.extend(unsent.map(|token| (token, "connection_closed")));
        self.report.closed.add(reason, 1);
        self.newly_closed.push(flow);
        self.rewatch(flow);
    }

    #[inline]
    fn consume(&mut self) {
        let open = |flow: usize| Some(&self.connections[flow]).filter(|connection| connection.is_open);
        if let Err(error) = self.reader.consume(|flow| Some(open(flow)?.socket.as_fd())) {
            self.close(self.reader.source, close_reason(&error));
        }
    }

    #[cold]
    fn resume(&mut self, flow: usize) {
        let connection = &mut self.connections[flow];
        match connection.backlog.resume(connection.socket.as_fd()) {
            Ok(_) if connection.backlog.is_empty() => self.rewatch(flow),
            Ok(_) => {}
            Err(error) => self.close(flow, close_reason(&error)),
        }
    }
}

impl Datapath for StreamClient {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        self.consume();
        let first = &self.connections[0];
        let picked = match &mut self.picker {
            Picker::One(_) if !first.is_open || !first.backlog.is_empty() => {
                self.spare_watch.next(wait).map(|flow| flow.map(|flow| (flow, Read::Ready)))
            }
            picker => picker.next(first.socket.as_fd(), wait),
        };
        let Some((flow, read)) = picked.doing("wait for replies")? else { return Ok(false) };
        if !self.connections[flow].backlog.is_empty() {
            self.resume(flow);
        }
        let connection = &self.connections[flow];
        if !connection.is_open {
            return Ok(false);
        }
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
            Ok(Outcome::End) => self.close(flow, "by_peer"),
            Err(error) => self.close(flow, close_reason(&error)),
        }
        Ok(false)
    }

    #[inline]
    fn flush(&mut self) {
        let mut done = 0;
        while let Some(run) = self.outbox.entries()[done..].chunk_by(|a, b| a.to == b.to).next() {
            done += run.len();
            let flow = run[0].to;
            let connection = &mut self.connections[flow];
            match connection.backlog.send(connection.socket.as_fd(), &self.outbox, run) {
                Ok(()) if connection.backlog.is_empty() => {}
                Ok(()) => self.rewatch(flow),
                Err(error) => self.close(flow, close_reason(&error)),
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
        let Connection { inbox, local, .. } = &mut self.connections[flow];
        let about = Message { payload: &[], peer: self.target, local: *local, flow, tos: None, stamp_ns };
        let framed = inbox.deliver(self.reader.bytes(), self.framing, |payload| {
            visit(&Message { payload, ..about });
            true
        });
        if let Err(reason) = framed {
            // The caller counts it as invalid, and may recognise what kind of server this is.
            visit(&Message { payload: inbox.bytes(), ..about });
            self.close(flow, reason);
        }
    }

    fn batch(&self) -> usize {
        self.batch
    }

    #[inline]
    fn room(&self, flow: usize) -> Room {
        match &self.connections[flow] {
            Connection { is_open: false, .. } => Room::Closed,
            Connection { backlog, .. } if !backlog.is_empty() || self.outbox.is_full() => Room::Full,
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
        Stamps { received: self.reader.stamp, ..std::mem::take(&mut self.report.stamps) }
    }

    #[inline]
    fn take_closed(&mut self) -> Option<usize> {
        self.newly_closed.pop()
    }
}
