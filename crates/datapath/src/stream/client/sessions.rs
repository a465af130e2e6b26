//! Connections whose bytes pass through a session.

use shortwire_base::parameter::{FLOWS, HTTPS, TLS};
use shortwire_base::{Error, ErrorKind, Result};
use shortwire_sys::{clock, stop::Stop};

use super::StreamClient;
use crate::seam::{Datapath, Requester, Wait};
use crate::stream::reconnect::State;
use crate::stream::session::{Buffers, Fault, Session, Stage};

pub const TIMED_OUT: &str = "handshake_timed_out";

/// The first connections are made one after another, so that no handshake waits for another's
/// arithmetic. One that takes longer than this is waiting for the network, and the next may start.
const PATIENCE_NS: u64 = 2_000_000;
/// That wait is shorter where it would add up to more than this.
const TOTAL_PATIENCE_NS: u64 = 10_000_000_000;
const MOST_STARTING: usize = 64;
const LEAST_EXPIRY_NS: u64 = 100_000_000;

impl StreamClient {
    /// Makes each flow's first connection. Any failure ends that.
    pub(super) fn open_sessions(&mut self, stop: &Stop) -> Result<()> {
        // A server may close the first ones as idle meanwhile. They are parked, since dialling them
        // all at once would overflow its queue, and get one more turn.
        self.is_opening = true;
        self.open_in_turn((0..self.flows.len()).collect(), stop)?;
        let closed = std::mem::take(&mut self.parked);
        self.open_in_turn(closed, stop)?;
        self.is_opening = false;
        self.set_demand(true);
        Ok(())
    }

    fn open_in_turn(&mut self, mut waiting: Vec<usize>, stop: &Stop) -> Result<()> {
        let patience_ns = PATIENCE_NS.min(TOTAL_PATIENCE_NS / self.flows.len() as u64);
        let mut starting: Vec<usize> = Vec::new();
        let mut next_dial_ns = 0;
        while !waiting.is_empty() || !starting.is_empty() {
            if stop.is_raised() {
                return Err(super::interrupted(&self.wanted));
            }
            let now = clock::now_ns();
            let may_overlap = now >= next_dial_ns && starting.len() < MOST_STARTING;
            if let Some(index) = waiting.pop_if(|_| starting.is_empty() || may_overlap) {
                self.dial(index);
                starting.push(index);
                next_dial_ns = now + patience_ns;
            } else if self.receive(Wait::For(patience_ns))? {
                self.read(|_| {});
            }
            self.newly_closed.clear();
            if let Some(error) = self.opening_error(&starting) {
                return Err(error);
            }
            starting.retain(|&index| self.flows[index].reconnect.is_dialling());
        }
        Ok(())
    }

    fn opening_error(&mut self, starting: &[usize]) -> Option<Error> {
        if let Some(error) = self.connect_error.take() {
            return Some(error);
        }
        let cause = match self.report.fault.take() {
            Some(message) => message,
            None => {
                let failure = |&index: &usize| self.flows[index].reconnect.failure();
                let reason = starting.iter().find_map(failure)?;
                self.explain_failed_start(reason, self.report.connections)
            }
        };
        let message = format!("cannot talk to {}: {cause}", self.wanted.target);
        Some(Error::new(ErrorKind::Unreachable, message))
    }

    fn explain_failed_start(&self, reason: &str, opened: u64) -> String {
        let what = match reason {
            "no_free_socket" => {
                return format!(
                    "this host has no socket left. Raise `ulimit -n`, or use fewer {FLOWS}."
                );
            }
            TIMED_OUT => {
                "it took the TCP connection, but did not finish the handshake in time".into()
            }
            _ => format!(
                "the connection ended during the handshake ({})",
                reason.replace('_', " ")
            ),
        };
        if opened == 0 {
            return format!(
                "{what}. Check the port, and whether it needs {TLS}, {HTTPS} or neither."
            );
        }
        format!(
            "after {opened} connections, {what}. Raise the server's limit on connections (in \
             Unbound, incoming-num-tcp), or use fewer {FLOWS}."
        )
    }

    pub(super) fn begin_session(&mut self, index: usize) {
        let flow = &mut self.flows[index];
        let until_ns = flow.dialled_ns + self.wanted.connect_timeout.as_nanos() as u64;
        flow.reconnect.state = State::Starting { until_ns };
        self.update_watch(index);
        self.drive(index, |session, out| session.begin(out));
    }

    /// Passes what the reader holds to its flow's session, and says whether replies came out. If
    /// so, [`Self::after_session`] is due once they are delivered.
    pub(super) fn decode(&mut self, index: usize) -> bool {
        let Some(session) = &mut self.flows[index].session else {
            return true;
        };
        self.buffers.replies.clear();
        self.fault = session
            .receive(self.reader.bytes(), &mut self.buffers)
            .err();
        let has_replies = !self.buffers.replies.is_empty();
        if !has_replies {
            self.after_session(index);
        }
        has_replies
    }

    fn drive(
        &mut self,
        index: usize,
        call: impl FnOnce(&mut dyn Session, &mut Buffers) -> std::result::Result<(), Fault>,
    ) {
        if let Some(session) = &mut self.flows[index].session {
            self.fault = call(&mut **session, &mut self.buffers).err();
            self.after_session(index);
        }
    }

    /// Acts on all that a call to a session has left, except for replies.
    pub(super) fn after_session(&mut self, index: usize) {
        let flow = &mut self.flows[index];
        flow.outstanding = flow
            .outstanding
            .saturating_sub(std::mem::take(&mut self.buffers.given_up));
        if let Some(handshake) = self.buffers.handshake.take() {
            self.handshakes
                .push((clock::now_ns() - flow.dialled_ns, handshake.is_resumed));
            self.report.handshake.get_or_insert(handshake);
        }
        if let Some(complaint) = self.buffers.complaint.take() {
            self.report.fault.get_or_insert(complaint);
        }
        self.write_session_bytes(index);
        match self.fault.take() {
            None => self.follow_stage(index),
            Some(Fault::Closed) => self.close(index, "by_peer", true),
            Some(Fault::Broken { reason, message }) => {
                self.report.fault.get_or_insert(message);
                self.close(index, reason, self.has_delivered);
            }
        }
    }

    fn write_session_bytes(&mut self, index: usize) {
        if self.buffers.wire.is_empty() {
            return;
        }
        let connection = &mut self.flows[index].connection;
        let had_unsent = connection.has_unsent();
        let written = connection.send_bytes(&self.buffers.wire);
        self.buffers.wire.clear();
        match written {
            Ok(()) if connection.has_unsent() && !had_unsent => self.update_watch(index),
            Ok(()) => {}
            Err(error) => self.stop_writing(index, &error),
        }
    }

    fn follow_stage(&mut self, index: usize) {
        let flow = &mut self.flows[index];
        let Some(session) = &flow.session else {
            return;
        };
        let is_starting = matches!(flow.reconnect.state, State::Starting { .. });
        match session.stage() {
            Stage::Starting => {}
            Stage::Ending(reason) if is_starting => self.close(index, reason, true),
            Stage::Ending(_) => self.retire(index),
            Stage::Open { room } => {
                flow.session_room = room.saturating_sub(flow.queued);
                if is_starting {
                    self.note_opened(index);
                } else {
                    self.after_traffic(index);
                }
            }
        }
    }

    /// Takes leave of the server. Returns the reason if it was the server that asked for that.
    pub(super) fn end_session(&mut self, index: usize) -> Option<&'static str> {
        let flow = &mut self.flows[index];
        let session = flow.session.as_mut()?;
        let stage = session.stage();
        session.end(&mut self.buffers);
        // The connection is closed whether this arrives or not.
        let _ = flow.connection.send_bytes(&self.buffers.wire);
        self.buffers.wire.clear();
        match stage {
            Stage::Ending(reason) => Some(reason),
            _ => None,
        }
    }

    /// Has the sessions give up on the requests that have timed out. Returns `wait`, shortened to
    /// end when that is next due.
    pub(super) fn expire_requests(&mut self, wait: Wait) -> Wait {
        let now = clock::now_ns();
        if now >= self.next_expiry_ns {
            let timeout_ns = self.wanted.request_timeout.as_nanos() as u64;
            self.next_expiry_ns = now + timeout_ns.max(LEAST_EXPIRY_NS);
            for index in 0..self.flows.len() {
                let flow = &self.flows[index];
                if flow.outstanding > 0 && flow.reconnect.state == State::Open {
                    self.drive(index, |session, out| session.expire(out));
                }
            }
        }
        wait.at_most(Some(self.next_expiry_ns - now))
    }
}
