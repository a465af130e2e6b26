//! Making, ending and replacing a client's connections.

use std::cmp::Reverse;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;

use shortwire_sys::clock;
use shortwire_sys::poll::{READABLE, WRITABLE};

use super::StreamClient;
use crate::seam::Wait;
use crate::stream::connection::Connection;
use crate::stream::reconnect::State;
use crate::stream::session::Stage;
use crate::stream::{CONNECTION_CLOSED, close_reason, connect_failure};
use crate::waiter::Picker;
use crate::{Reuse, sockets};

impl StreamClient {
    /// Brings a flow's timer and its place in the epoll sets into line with its state.
    #[cold]
    pub(super) fn update_watch(&mut self, index: usize) {
        let flow = &self.flows[index];
        if let Some(due_ns) = flow.reconnect.due_ns() {
            self.timers.push(Reverse((due_ns, index)));
        }
        let (epoll, events_for_reading) = match &self.picker {
            Picker::Many(watch) => (&watch.epoll, Some(READABLE)),
            _ => (&self.spare_watch.epoll, None),
        };
        let events = match flow.reconnect.state {
            State::Connecting { .. } => Some(WRITABLE),
            _ if !flow.is_readable() => None,
            _ if flow.connection.has_unsent() => Some(READABLE | WRITABLE),
            State::Open => events_for_reading,
            _ => Some(READABLE),
        };
        let fd = flow.connection.as_fd();
        // It is not always in the set.
        let _ = epoll.remove(fd);
        if let Some(events) = events
            && let Err(error) = epoll.add(fd, index as u64, events)
        {
            self.close(index, close_reason(&error), false);
        }
        self.note_room(index);
    }

    fn abandon_unsent(&mut self, index: usize) {
        for token in self.flows[index].connection.abandon_unsent() {
            self.report.send_failures.add(CONNECTION_CLOSED, 1);
            self.failures.push((token, CONNECTION_CLOSED));
        }
    }

    /// A server that closes a connection has often answered part of what was asked, so it is still
    /// read to its end.
    #[cold]
    pub(super) fn stop_writing(&mut self, index: usize, error: &io::Error) {
        let flow = &mut self.flows[index];
        // Reads now end as soon as nothing is left. It fails if the peer has reset the connection,
        // which does the same.
        let _ = flow.connection.socket().shutdown(Shutdown::Both);
        if !matches!(
            flow.reconnect.state,
            State::Starting { .. } | State::Draining(_)
        ) {
            flow.reconnect.state = State::Draining(close_reason(error));
        }
        self.abandon_unsent(index);
        self.update_watch(index);
    }

    /// Ends a connection that the server or a fault has cut short.
    #[cold]
    pub(super) fn close(&mut self, index: usize, reason: &'static str, may_reconnect: bool) {
        let flow = &mut self.flows[index];
        // It fails if the peer has already reset the connection.
        let _ = flow.connection.socket().shutdown(Shutdown::Both);
        let stage = flow.session.as_ref().map(|session| session.stage());
        let reason = match (flow.reconnect.state, stage) {
            (State::Starting { .. }, _) => return self.fail_to_start(index, reason),
            (_, Some(Stage::Ending(first_reason))) | (State::Draining(first_reason), _) => {
                first_reason
            }
            _ => reason,
        };
        let was_in_reply = !flow.connection.undelivered().is_empty();
        self.report.cut_replies += u64::from(was_in_reply && may_reconnect);
        flow.connection.drop_undelivered();
        flow.was_cut = true;
        if !may_reconnect || (!self.has_delivered && flow.session.is_none()) {
            flow.reconnect.state = State::Closed;
        } else {
            self.await_redial(index);
        }
        self.abandon_unsent(index);
        self.report.closed.add(reason, 1);
        self.newly_closed.push(index);
        self.update_watch(index);
    }

    /// After a connection that the server has ended.
    fn await_redial(&mut self, index: usize) {
        let reconnect = &mut self.flows[index].reconnect;
        if self.is_opening {
            reconnect.park();
            self.parked.push(index);
        } else {
            reconnect.note_ended(clock::now_ns());
        }
    }

    fn fail_to_start(&mut self, index: usize, reason: &'static str) {
        self.report.failed_sessions.add(reason, 1);
        self.abandon_unsent(index);
        self.note_failure(index, reason);
    }

    fn note_failure(&mut self, index: usize, reason: &'static str) {
        self.flows[index]
            .reconnect
            .note_failure(reason, clock::now_ns());
        self.update_watch(index);
    }

    /// Replaces a connection that takes no more requests, as soon as it has had their replies.
    #[cold]
    pub(super) fn retire(&mut self, index: usize) {
        let flow = &mut self.flows[index];
        match flow.reconnect.state {
            // This is called again once those are written.
            State::Open if flow.queued > 0 => {}
            State::Open | State::Retiring { .. } if flow.outstanding == 0 => self.replace(index),
            State::Open => {
                let until_ns = clock::now_ns() + self.wanted.request_timeout.as_nanos() as u64;
                flow.reconnect.state = State::Retiring { until_ns };
                self.update_watch(index);
            }
            _ => {}
        }
    }

    fn replace(&mut self, index: usize) {
        let ending = self.end_session(index);
        self.abandon_unsent(index);
        let flow = &mut self.flows[index];
        // Connections in TIME_WAIT would soon use up the source ports.
        let _ = flow.connection.reset_on_close();
        flow.was_cut = ending.is_some();
        if flow.was_cut || flow.outstanding > 0 {
            self.newly_closed.push(index);
        }
        if let Some(reason) = ending {
            self.report.closed.add(reason, 1);
            self.await_redial(index);
            return self.update_watch(index);
        }
        flow.reconnect.park();
        if self.has_demand {
            self.dial(index);
        } else {
            self.parked.push(index);
            self.update_watch(index);
        }
    }

    /// Starts a handshake, and doesn't wait for it: the other flows go on meanwhile.
    pub(super) fn dial(&mut self, index: usize) {
        match self.start_connect(index) {
            Ok(()) => self.update_watch(index),
            Err(reason) => self.note_failure(index, reason),
        }
    }

    /// An error is the reason under which requests are counted.
    fn start_connect(&mut self, index: usize) -> Result<(), &'static str> {
        let (source, target) = (self.wanted.source(index), self.wanted.target);
        // This closes the old socket before the bind, since it may hold the source port.
        self.flows[index].connection = Connection::open(target, &self.options)?;
        let connection = &self.flows[index].connection;
        let dialled_ns = clock::now_ns();
        let start = || {
            sockets::bind_source(connection.socket(), source)?;
            if source.port() != 0 {
                connection.reset_on_close()?;
            }
            connection.start_connect(target)
        };
        start().map_err(|error| self.keep_connect_error(index, error))?;
        let until_ns = dialled_ns + self.wanted.connect_timeout.as_nanos() as u64;
        let flow = &mut self.flows[index];
        flow.dialled_ns = dialled_ns;
        flow.queued = 0;
        flow.reconnect.state = State::Connecting { until_ns };
        Ok(())
    }

    /// Keeps the first such error in words, and returns the reason under which it is counted.
    fn keep_connect_error(&mut self, index: usize, error: io::Error) -> &'static str {
        let (source, target) = (self.wanted.source(index), self.wanted.target);
        self.connect_error
            .get_or_insert_with(|| match error.kind() {
                io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied => {
                    sockets::source_error(source, &error)
                }
                _ => sockets::connect_error(source.ip(), target, &error, &self.options),
            });
        connect_failure(error)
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
        if flow.session.is_some() {
            self.begin_session(index);
        } else {
            self.note_opened(index);
        }
        Ok(())
    }

    /// The connection is ready for requests.
    pub(super) fn note_opened(&mut self, index: usize) {
        let flow = &mut self.flows[index];
        flow.reconnect.note_opened(clock::now_ns());
        flow.outstanding = 0;
        flow.requests_left = match self.wanted.reuse {
            Reuse::UpTo(requests) => requests,
            _ => u64::MAX,
        };
        self.report.connections += 1;
        self.report.reconnects += u64::from(flow.was_cut);
        self.update_watch(index);
    }

    fn on_timer(&mut self, index: usize) {
        match self.flows[index].reconnect.state {
            State::Waiting { .. } => self.dial(index),
            State::Connecting { .. } => {
                let timeout = io::Error::from_raw_os_error(libc::ETIMEDOUT);
                let reason = self.keep_connect_error(index, timeout);
                self.note_failure(index, reason);
            }
            State::Starting { .. } => self.close(index, super::sessions::TIMED_OUT, true),
            State::Retiring { .. } => self.replace(index),
            _ => {}
        }
    }

    /// Starts the handshakes that are due, and gives up on what is overdue. Returns `wait`,
    /// shortened to end when the next thing is due.
    #[cold]
    pub(super) fn run_timers(&mut self, wait: Wait) -> Wait {
        let now = clock::now_ns();
        while let Some(&Reverse((due_ns, index))) = self.timers.peek() {
            let is_current = self.flows[index].reconnect.due_ns() == Some(due_ns);
            if is_current && due_ns > now {
                break;
            }
            self.timers.pop();
            if is_current {
                self.on_timer(index);
            }
        }
        let next_due_ns = self.timers.peek().map(|&Reverse((due_ns, _))| due_ns);
        wait.at_most(next_due_ns.map(|due_ns| due_ns.saturating_sub(now)))
    }

    /// Handles an event of a flow that needs more than reading, and says whether it can be read.
    #[cold]
    pub(super) fn handle_event(&mut self, index: usize) -> bool {
        let flow = &mut self.flows[index];
        if matches!(flow.reconnect.state, State::Connecting { .. }) {
            if let Err(error) = self.finish_connect(index) {
                let reason = self.keep_connect_error(index, error);
                self.note_failure(index, reason);
            }
            return false;
        }
        if flow.is_readable() && flow.connection.has_unsent() {
            match flow.connection.resume_sending() {
                Ok(_) if flow.connection.has_unsent() => {}
                Ok(_) => self.update_watch(index),
                Err(error) => self.stop_writing(index, &error),
            }
        }
        self.flows[index].is_readable()
    }
}
