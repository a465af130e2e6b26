//! One client worker's TCP connections. This file has the path of requests and replies.

mod flow;
mod lifecycle;
mod sessions;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use shortwire_base::{Context, Error, Result};
use shortwire_sys::{clock, stop::Stop};

use super::connection::Connection;
use super::framing::Framing;
use super::reader::{Outcome, Reader};
use super::reconnect::State;
use super::session::{Buffers, Fault};
use super::{CONNECTION_CLOSED, MAX_MESSAGE, close_reason};
use crate::outbox::Outbox;
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::waiter::{Picker, Read, Watch};
use crate::{Flows, Options, Report, Stamps, sockets, stamps, udp};
use flow::Flow;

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
    /// When each flow is due to be dialled or given up. An entry that its flow has outlived is
    /// skipped.
    timers: BinaryHeap<Reverse<(u64, usize)>>,
    /// The flows that have been below their share of the window for longest come first.
    hungry: VecDeque<usize>,
    is_opening: bool,
    has_demand: bool,
    parked: Vec<usize>,
    connect_error: Option<Error>,
    /// What the last call to a session has left.
    buffers: Buffers,
    fault: Option<Fault>,
    handshakes: Vec<(u64, bool)>,
    next_expiry_ns: u64,
    report: Report,
}

fn interrupted(wanted: &Flows) -> Error {
    Error::failed(format!(
        "interrupted while connecting to {}.",
        wanted.target
    ))
}

/// A flow with a session is left for [`StreamClient::open_sessions`] to connect.
fn new_flow(wanted: &Flows, index: usize, options: &Options) -> Result<Flow> {
    let session = wanted
        .sessions
        .as_ref()
        .map(|sessions| sessions.new_client());
    let socket = match session {
        Some(_) => sockets::open(wanted.target, options)?,
        None => sockets::connect(wanted, index, options)?,
    };
    let local = sockets::local_address(&socket)?;
    Ok(Flow::new(
        Connection::new(socket),
        local,
        session,
        clock::now_ns(),
    ))
}

impl StreamClient {
    pub fn connect(
        wanted: &Flows,
        framing: Framing,
        options: &Options,
        stop: &Stop,
    ) -> Result<Self> {
        let mut flows = Vec::new();
        for index in 0..wanted.count {
            if stop.is_raised() {
                return Err(interrupted(wanted));
            }
            flows.push(new_flow(wanted, index, options)?);
        }
        let fds = flows.iter().map(|flow| flow.connection.as_fd());
        let mut client = Self {
            picker: Picker::new(fds, options, stop).doing("watch the connections")?,
            spare_watch: Watch::new(&Options::default(), stop).doing("watch the connections")?,
            report: Report {
                io: options.io,
                ..Report::default()
            },
            hungry: VecDeque::with_capacity(flows.len()),
            flows,
            wanted: wanted.clone(),
            options: options.clone(),
            framing,
            reader: Reader::new(options.timestamps),
            outbox: Outbox::new(options.batch, MAX_MESSAGE),
            failures: Vec::with_capacity(options.batch),
            newly_closed: Vec::new(),
            has_delivered: false,
            timers: BinaryHeap::new(),
            is_opening: false,
            has_demand: true,
            parked: Vec::new(),
            connect_error: None,
            buffers: Buffers::default(),
            fault: None,
            handshakes: Vec::new(),
            next_expiry_ns: 0,
        };
        for index in 0..wanted.count {
            if wanted.sessions.is_some() {
                client.flows[index].reconnect.park();
                client.update_watch(index);
            } else {
                client.note_opened(index);
            }
        }
        if wanted.sessions.is_some() {
            client.open_sessions(stop)?;
        }
        Ok(client)
    }

    /// Lists a flow for [`Requester::emptiest_flow`], which checks that it really has room.
    #[inline]
    fn note_room(&mut self, index: usize) {
        let flow = &mut self.flows[index];
        if !flow.is_hungry
            && self
                .wanted
                .depth
                .is_some_and(|depth| flow.outstanding < depth)
        {
            flow.is_hungry = true;
            self.hungry.push_back(index);
        }
    }

    /// Follows each write of requests, and each read of replies.
    #[inline]
    fn after_traffic(&mut self, index: usize) {
        if self.flows[index].requests_left == 0 {
            self.retire(index);
        } else {
            self.note_room(index);
        }
    }

    #[cold]
    fn fail_to_write(&mut self, entries: Range<usize>) {
        let run = &self.outbox.entries()[entries];
        self.report
            .send_failures
            .add(CONNECTION_CLOSED, run.len() as u64);
        self.failures
            .extend(run.iter().map(|entry| (entry.token, CONNECTION_CLOSED)));
    }

    /// Writes neighbouring entries of the outbox that are all for one flow.
    #[inline]
    fn write(&mut self, entries: Range<usize>) {
        let run = &self.outbox.entries()[entries.clone()];
        let index = run[0].to;
        let flow = &mut self.flows[index];
        if flow.reconnect.state != State::Open {
            // An earlier write of this same flush has failed.
            return self.fail_to_write(entries);
        }
        flow.queued -= run.len();
        if let Some(session) = &mut flow.session {
            self.fault = session
                .send(self.outbox.bytes(run), &mut self.buffers)
                .err();
            self.after_session(index);
            if matches!(self.flows[index].reconnect.state, State::Draining(_)) {
                self.fail_to_write(entries);
            }
            return;
        }
        match flow.connection.send(&self.outbox, run) {
            Ok(()) if flow.connection.has_unsent() => self.update_watch(index),
            Ok(()) => {}
            Err(error) => self.stop_writing(index, &error),
        }
        self.after_traffic(index);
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
        if self.wanted.sessions.is_some() {
            wait = self.expire_requests(wait);
        }
        if !self.timers.is_empty() {
            wait = self.run_timers(wait);
        }
        // The caller may have requests to ask again.
        if !self.newly_closed.is_empty() {
            wait = Wait::No;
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
                return Ok(self.decode(index));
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
            self.write(done..done + run_len);
            done += run_len;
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
            session,
            outstanding,
            ..
        } = &mut self.flows[index];
        let bytes = match session {
            Some(_) => &self.buffers.replies,
            None => self.reader.bytes(),
        };
        let about = Message {
            payload: &[],
            peer: self.wanted.target,
            local: *local,
            flow: index,
            tos: None,
            stamp_ns: self.reader.stamp.software_ns,
        };
        let mut delivered = 0;
        let framed = connection.deliver(bytes, self.framing, |payload, _| {
            visit(&Message { payload, ..about });
            delivered += 1;
            true
        });
        *outstanding = outstanding.saturating_sub(delivered);
        reconnect.has_delivered |= delivered > std::mem::take(&mut self.buffers.unheard);
        self.has_delivered |= reconnect.has_delivered;
        if let Err(reason) = framed {
            // The caller counts it as invalid, and may recognise what kind of server this is.
            let payload = connection.undelivered();
            visit(&Message { payload, ..about });
            self.buffers = Buffers::default();
            self.close(index, reason, false);
        } else if session.is_some() {
            self.after_session(index);
        } else {
            self.after_traffic(index);
        }
    }

    fn batch(&self) -> usize {
        self.options.batch
    }

    #[inline]
    fn room(&self, flow: usize) -> Room {
        let flow = &self.flows[flow];
        if flow.reconnect.state != State::Open || flow.requests_left == 0 {
            flow.reconnect.room()
        } else if !flow.takes_requests() || self.outbox.is_full() {
            Room::Full
        } else {
            Room::Yes
        }
    }

    #[inline]
    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        fill(self.outbox.space(len));
        self.outbox.commit(len, token, flow);
        let flow = &mut self.flows[flow];
        flow.queued += 1;
        flow.outstanding += 1;
        flow.requests_left -= 1;
        flow.session_room -= 1;
    }

    #[inline]
    fn emptiest_flow(&mut self) -> Option<(usize, usize)> {
        let depth = self.wanted.depth?;
        while let Some(&index) = self.hungry.front() {
            let flow = &mut self.flows[index];
            if flow.outstanding < depth && flow.takes_requests() {
                return Some((index, depth - flow.outstanding));
            }
            flow.is_hungry = false;
            self.hungry.pop_front();
        }
        None
    }

    fn take_handshake(&mut self) -> Option<(u64, bool)> {
        self.handshakes.pop()
    }

    fn set_demand(&mut self, has_more_requests: bool) {
        self.has_demand = has_more_requests;
        while has_more_requests && let Some(index) = self.parked.pop() {
            self.dial(index);
        }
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
