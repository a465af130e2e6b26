//! One of a client's connections, and what is needed to make it again.

use std::net::SocketAddr;

use crate::stream::connection::Connection;
use crate::stream::reconnect::{Reconnect, State};
use crate::stream::session::Session;

pub struct Flow {
    pub connection: Connection,
    pub session: Option<Box<dyn Session>>,
    pub local: SocketAddr,
    pub reconnect: Reconnect,
    /// When its TCP handshake began.
    pub dialled_ns: u64,
    /// Its requests in the outbox.
    pub queued: usize,
    /// Requests queued less replies read.
    pub outstanding: usize,
    /// How many more requests the connection may carry, and how many of those its session takes
    /// just now.
    pub requests_left: u64,
    pub session_room: usize,
    /// Whether the next connection takes the place of one that the server or a fault ended.
    pub was_cut: bool,
    /// Whether it is in the queue of those below their share of the window.
    pub is_hungry: bool,
}

impl Flow {
    pub fn new(
        connection: Connection,
        local: SocketAddr,
        session: Option<Box<dyn Session>>,
        now: u64,
    ) -> Self {
        Self {
            connection,
            session,
            local,
            reconnect: Reconnect::new(now),
            dialled_ns: now,
            queued: 0,
            outstanding: 0,
            requests_left: 0,
            session_room: usize::MAX,
            was_cut: false,
            is_hungry: false,
        }
    }

    /// Whether it needs nothing but reading.
    #[inline]
    pub fn only_reads(&self) -> bool {
        self.reconnect.state == State::Open && !self.connection.has_unsent()
    }

    #[inline]
    pub fn is_readable(&self) -> bool {
        matches!(
            self.reconnect.state,
            State::Open | State::Starting { .. } | State::Retiring { .. } | State::Draining(_)
        )
    }

    #[inline]
    pub fn takes_requests(&self) -> bool {
        self.only_reads() && self.requests_left > 0 && self.session_room > 0
    }
}
