//! A second socket for a spinning server, connected to the peer that it hears from alone.
//!
//! The kernel keeps the routes of a connected socket in both directions (`udp_v4_early_demux`,
//! `sk_dst_check`), where an unconnected one looks them up for each packet.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use shortwire_sys::poll;
use socket2::Socket;

use super::transmit::Destination;
use crate::{Options, sockets};

/// This many lone requests in a row earn a peer the socket.
const STREAK: u32 = 256;
/// A busy socket leaves the other one unread for this many batches at most.
const LONGEST_TURN: u32 = 8;
/// More batches than a receive buffer holds, so only other peers can keep the listener busy for
/// that long.
const LONGEST_HANDOVER: u32 = 1 << 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Listener,
    Peer,
}

impl Source {
    fn other(self) -> Self {
        if self == Self::Listener {
            Self::Peer
        } else {
            Self::Listener
        }
    }
}

/// Notices a peer that sends alone, one request at a time.
#[derive(Default)]
pub struct Streak {
    sender: Destination,
    length: u32,
}

impl Streak {
    /// Takes the sender of each batch, or `None` if it was no lone request. Says when one has
    /// earned the socket.
    #[inline]
    pub fn extend(&mut self, sender: Option<Destination>) -> Option<Destination> {
        self.length = if sender == Some(self.sender) {
            self.length.saturating_add(1)
        } else {
            0
        };
        self.sender = sender.unwrap_or_default();
        if self.length == STREAK { sender } else { None }
    }
}

/// It stays open until the server stops: closing it could discard a request uncounted.
pub struct PeerSocket {
    pub socket: Socket,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The socket that last had a request.
    favoured: Source,
    turn: u32,
    /// While this is set, the listener may still hold earlier requests of the peer, which must go
    /// first.
    handover: Option<Handover>,
}

#[derive(Default)]
struct Handover {
    peer_is_waiting: bool,
    batches: u32,
}

impl PeerSocket {
    /// Binds beside `listener`. Until [`Self::connect`] it may catch anyone's requests, and answers
    /// those too.
    pub fn open(listener: &Socket, local: SocketAddr, options: &Options) -> Option<Self> {
        let socket = sockets::bind_beside(listener, local, options)?;
        Some(Self {
            socket,
            local,
            peer: local,
            favoured: Source::Listener,
            turn: 0,
            handover: None,
        })
    }

    pub fn connect(&mut self, peer: SocketAddr) -> bool {
        let connected = self.socket.connect(&peer.into()).is_ok();
        if connected {
            self.peer = peer;
            self.handover = Some(Handover::default());
        }
        connected
    }

    /// The socket to read next, and whether that is the likely one.
    #[inline]
    pub fn next(&mut self) -> (Source, bool) {
        if let Some(handover) = &mut self.handover {
            let readable = poll::wait_readable([Some(self.socket.as_fd())], Some(0));
            handover.peer_is_waiting = !matches!(readable, Ok([false]));
            return (Source::Listener, true);
        }
        if self.turn < LONGEST_TURN {
            (self.favoured, true)
        } else {
            (self.favoured.other(), false)
        }
    }

    /// Takes the result of the read that [`Self::next`] asked for.
    #[inline]
    pub fn note(&mut self, source: Source, had_requests: bool) {
        if let Some(handover) = &mut self.handover
            && handover.peer_is_waiting
        {
            handover.batches += 1;
            if !had_requests || handover.batches == LONGEST_HANDOVER {
                self.handover = None;
            }
        }
        self.turn = match (source == self.favoured, had_requests) {
            (true, true) => self.turn.saturating_add(1),
            (true, false) => LONGEST_TURN,
            (false, _) => 0,
        };
        if had_requests {
            self.favoured = source;
        }
    }
}
