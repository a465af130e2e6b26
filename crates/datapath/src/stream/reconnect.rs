//! When a client's connection that has ended is made again. It touches no socket and no clock.

use crate::seam::Room;

const MS: u64 = 1_000_000;
/// The pause after a try that failed.
const RETRY_NS: u64 = 20 * MS;
/// A server that takes no connection for this long is not restarting.
const PATIENCE_NS: u64 = 3500 * MS;
/// A connection that lasted this long was not turned away, even if it carried nothing.
const ACCEPTED_NS: u64 = 1000 * MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Open,
    /// It takes no more requests, and is replaced once it has had their replies or at this time.
    Retiring {
        until_ns: u64,
    },
    /// A write failed, for this reason. Replies that came before that are still to be read.
    Draining(&'static str),
    Waiting {
        until_ns: u64,
    },
    Connecting {
        until_ns: u64,
    },
    /// TCP is connected, and the session is not ready yet.
    Starting {
        until_ns: u64,
    },
    /// It is dialled when it is needed.
    Parked,
    Closed,
}

#[derive(Debug)]
pub struct Reconnect {
    pub state: State,
    /// Whether this connection has brought a reply.
    pub has_delivered: bool,
    opened_ns: u64,
    /// Since when every try has failed, and why the last one did.
    failing: Option<(u64, &'static str)>,
}

impl Reconnect {
    pub fn new(now: u64) -> Self {
        Self {
            state: State::Open,
            has_delivered: false,
            opened_ns: now,
            failing: None,
        }
    }

    /// For a connection that is not open.
    pub fn room(&self) -> Room {
        match (self.state, self.failing) {
            (State::Closed, _) => Room::Closed,
            (
                State::Waiting { .. } | State::Connecting { .. } | State::Starting { .. },
                Some((_, reason)),
            ) => Room::Unreachable(reason),
            _ => Room::Reconnecting,
        }
    }

    /// When to dial, or to give up on the try that is under way.
    pub fn due_ns(&self) -> Option<u64> {
        match self.state {
            State::Waiting { until_ns }
            | State::Connecting { until_ns }
            | State::Starting { until_ns }
            | State::Retiring { until_ns } => Some(until_ns),
            _ => None,
        }
    }

    pub fn is_dialling(&self) -> bool {
        matches!(
            self.state,
            State::Connecting { .. } | State::Starting { .. }
        )
    }

    /// Why the last try failed, if it did.
    pub fn failure(&self) -> Option<&'static str> {
        self.failing.map(|(_, reason)| reason)
    }

    pub fn note_opened(&mut self, now: u64) {
        self.state = State::Open;
        self.has_delivered = false;
        self.opened_ns = now;
    }

    /// The connection has done its work, and we have ended it ourselves.
    pub fn park(&mut self) {
        self.failing = None;
        self.state = State::Parked;
    }

    pub fn note_ended(&mut self, now: u64) {
        if self.has_delivered || now - self.opened_ns >= ACCEPTED_NS {
            self.failing = None;
            self.state = State::Waiting { until_ns: now };
        } else {
            self.note_failure(super::CONNECTION_CLOSED, now);
        }
    }

    pub fn note_failure(&mut self, reason: &'static str, now: u64) {
        let since_ns = self.failing.map_or(now, |(since_ns, _)| since_ns);
        self.failing = Some((since_ns, reason));
        self.state = if now - since_ns < PATIENCE_NS {
            State::Waiting {
                until_ns: now + RETRY_NS,
            }
        } else {
            State::Closed
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_answered_is_dialled_at_once_and_one_that_refuses_is_given_up() {
        let mut reconnect = Reconnect::new(0);
        reconnect.has_delivered = true;
        reconnect.note_ended(MS);
        assert_eq!(
            (reconnect.due_ns(), reconnect.room()),
            (Some(MS), Room::Reconnecting)
        );
        reconnect.note_failure("connection_refused", MS);
        assert_eq!(
            (reconnect.due_ns(), reconnect.room()),
            (Some(21 * MS), Room::Unreachable("connection_refused"))
        );
        reconnect.note_opened(3000 * MS);
        reconnect.note_ended(3600 * MS);
        assert_eq!(reconnect.room(), Room::Closed);
    }

    #[test]
    fn idle_connections_that_time_out_are_made_again_for_ever() {
        let mut reconnect = Reconnect::new(0);
        for second in (10..100).step_by(10) {
            reconnect.note_ended(second * 1000 * MS);
            assert_eq!(reconnect.room(), Room::Reconnecting);
            reconnect.note_opened(second * 1000 * MS);
        }
    }
}
