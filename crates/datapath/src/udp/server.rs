//! One worker's UDP socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use shortwire_base::{Context, Result};
use shortwire_sys::message::{Ancillary, Incoming, Receiver};
use shortwire_sys::{sockopt, stop::Stop};
use socket2::Socket;

use super::peer_socket::{PeerSocket, Source, Streak};
use super::transmit::{Destination, Shortcut, Transmitter};
use super::{DropCounter, errors};
use crate::outbox::Outbox;
use crate::report::DropSampler;
use crate::seam::{Datapath, Message, Responder, Wait};
use crate::sockets::{self, canonical};
use crate::waiter::{Read, SingleSocket};
use crate::{DSCP_BITS, Io, MAX_DATAGRAM, Options, Report};

/// A batch of this many shows that requests are queueing up.
const BACKLOG: usize = 8;

/// Whether other workers read the same socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    None,
    First,
    Other,
}

pub struct UdpServer {
    receiver: Receiver,
    sending: Sending,
    address: SocketAddr,
    waiter: SingleSocket,
    batched: bool,
    last_try_was_empty: bool,
    /// Whether the batch is one request that the listener was waiting for.
    is_lone_request: bool,
    last_count: usize,
    /// GRO makes each receive slower and helps only under load, so it starts with the first
    /// backlog.
    gro_is_deferred: bool,
    sampler: DropSampler,
    /// `None` where another worker counts the drops of a socket that we share.
    drops: Option<DropCounter>,
    peer_drops: DropCounter,
    streak: Streak,
    /// Set while a peer socket may be opened.
    peer_options: Option<Options>,
}

/// What sending needs, apart from the received batch that stays borrowed meanwhile.
struct Sending {
    socket: Socket,
    peer_socket: Option<PeerSocket>,
    /// Replies leave by the socket that their requests came to.
    source: Source,
    outbox: Outbox<Destination>,
    transmitter: Transmitter,
    report: Report,
}

#[inline]
fn choose<'a>(listener: &'a Socket, peer: &'a Option<PeerSocket>, source: Source) -> &'a Socket {
    match (source, peer) {
        (Source::Peer, Some(peer)) => &peer.socket,
        _ => listener,
    }
}

impl Sending {
    #[inline]
    fn flush(&mut self) {
        self.transmitter.send(
            choose(&self.socket, &self.peer_socket, self.source).as_fd(),
            &self.outbox,
            self.outbox.entries(),
            &mut self.report,
            &mut |_, _| {},
        );
        self.outbox.clear();
    }
}

/// A worker's socket, with the options that must be in force before the first request can arrive.
pub struct Listener {
    pub(super) socket: Socket,
    pub(super) sharing: Sharing,
    /// Set while the IP ID shortcut is on.
    pub(super) shortcut: Option<Shortcut>,
    gro_is_deferred: bool,
    pub(super) report: Report,
}

impl Listener {
    pub fn new(
        socket: Socket,
        address: SocketAddr,
        sharing: Sharing,
        options: &Options,
    ) -> io::Result<Self> {
        let mut report = Report {
            io: options.io,
            ..Report::default()
        };
        if address.ip().is_unspecified() {
            let option = if address.is_ipv4() {
                sockopt::V4_PACKET_INFO
            } else {
                sockopt::V6_PACKET_INFO
            };
            option.set(socket.as_fd(), 1)?;
        }
        // With don't-fragment forced, an unconnected socket's packets need no IP ID
        // (ip_select_ident_segs).
        report.ip_id_shortcut = options.ip_id_shortcut
            && (canonical(address).is_ipv4() || address.ip().is_unspecified());
        if report.ip_id_shortcut {
            sockopt::V4_MTU_DISCOVER.set(socket.as_fd(), libc::IP_PMTUDISC_DO)?;
        }
        let defers = options.defers_gro && sharing == Sharing::None && options.io == Io::Mmsg;
        super::enable_offloads(&socket, options, defers, &mut report);
        let gro_is_deferred = defers && std::mem::take(&mut report.gro);
        let shortcut = match sharing {
            _ if !report.ip_id_shortcut => None,
            Sharing::None => Some(Shortcut::Suspend),
            Sharing::First | Sharing::Other => Some(Shortcut::GiveUp),
        };
        Ok(Self {
            socket,
            sharing,
            shortcut,
            gro_is_deferred,
            report,
        })
    }
}

/// Describes a message that came to a socket bound to `bound`, and says where its reply goes.
#[inline]
pub(super) fn addresses(
    incoming: &Incoming<'_>,
    bound: SocketAddr,
) -> (Message<'static>, Destination) {
    let Ancillary {
        local,
        tos,
        stamp_ns,
        ..
    } = incoming.ancillary;
    let to = Destination {
        flow: 0,
        peer: Some(incoming.peer),
        source: local,
        tos: tos.unwrap_or(0) & DSCP_BITS,
    };
    let local = match local {
        Some(ip) => SocketAddr::new(ip.to_canonical(), bound.port()),
        None => bound,
    };
    let about = Message {
        payload: &[],
        peer: canonical(incoming.peer),
        local,
        flow: 0,
        tos,
        stamp_ns,
    };
    (about, to)
}

impl UdpServer {
    pub fn new(listener: Listener, options: &Options, stop: &Stop) -> Result<Self> {
        let Listener {
            socket,
            sharing,
            shortcut,
            gro_is_deferred,
            report,
        } = listener;
        let address = sockets::local_address(&socket)?;
        let batch = super::batch(options);
        let with_ancillary = address.ip().is_unspecified()
            || (report.gro && !gro_is_deferred)
            || options.needs_ancillary();
        let transmitter = Transmitter::new(batch, shortcut, options.priority);
        Ok(Self {
            receiver: Receiver::new(batch, true, with_ancillary),
            sending: Sending {
                socket,
                peer_socket: None,
                source: Source::Listener,
                outbox: Outbox::new(batch, MAX_DATAGRAM),
                transmitter,
                report,
            },
            address: canonical(address),
            waiter: SingleSocket::new(stop),
            batched: batch > 1,
            last_try_was_empty: false,
            is_lone_request: false,
            sampler: DropSampler::default(),
            gro_is_deferred,
            last_count: 0,
            drops: (sharing != Sharing::Other).then(DropCounter::default),
            peer_drops: DropCounter::default(),
            streak: Streak::default(),
            peer_options: options.peer_socket.then(|| options.clone()),
        })
    }

    fn sample_drops(&mut self) {
        if let Some(drops) = &mut self.drops {
            drops.sample(&self.sending.socket, &mut self.sending.report);
        }
        if let Some(peer) = &self.sending.peer_socket {
            self.peer_drops
                .sample(&peer.socket, &mut self.sending.report);
        }
    }

    /// Connects the peer socket to `to`. If the kernel refuses, the listener goes on serving that
    /// peer.
    #[cold]
    fn connect_peer_socket(&mut self, to: Destination) {
        let Sending {
            socket,
            peer_socket,
            report,
            ..
        } = &mut self.sending;
        let (Some(peer), Ok(mut local)) = (to.peer, sockets::local_address(socket)) else {
            return;
        };
        if let Some(ip) = to.source {
            local.set_ip(ip);
        }
        if let Some(options) = self.peer_options.take() {
            *peer_socket = PeerSocket::open(socket, local, &options);
        }
        if let Some(connected) = peer_socket
            && connected.local == local
        {
            report.peer_socket |= connected.connect(peer);
        }
    }
}

impl Datapath for UdpServer {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        let Sending {
            socket,
            peer_socket,
            source,
            report,
            ..
        } = &mut self.sending;
        if self.gro_is_deferred && self.last_count >= BACKLOG {
            self.gro_is_deferred = false;
            self.receiver.add_ancillary();
            report.gro = sockopt::UDP_GRO.set(socket.as_fd(), 1).is_ok();
        }
        let read = match peer_socket {
            Some(peer) => {
                let (next_source, is_likely) = peer.next();
                *source = next_source;
                Some(if is_likely { Read::Try } else { Read::Guess })
            }
            None => self
                .waiter
                .next(socket.as_fd(), wait)
                .doing("wait for requests")?,
        };
        let Some(read) = read else { return Ok(false) };
        let socket = choose(socket, peer_socket, *source);
        // A spinning worker that just found nothing will find one datagram at most. Asking for one
        // spares the second, fruitless look that recvmmsg takes before it returns.
        let many = self.batched && !self.last_try_was_empty;
        let count = super::receive(&mut self.receiver, socket, read, many, report)
            .doing("receive requests")?;
        if let Some(peer) = peer_socket {
            peer.note(*source, count > 0);
        }
        self.is_lone_request = count == 1 && self.last_try_was_empty && *source == Source::Listener;
        self.last_try_was_empty = count == 0 && wait == Wait::No;
        self.last_count = count;
        if count > 0 {
            self.waiter.note_traffic();
            if self.sampler.is_due() {
                self.sample_drops();
            }
        }
        Ok(count > 0)
    }

    #[inline]
    fn flush(&mut self) {
        let sender = match self.sending.outbox.entries().first() {
            Some(reply) if self.is_lone_request => Some(reply.to),
            _ => None,
        };
        self.sending.flush();
        if let Some(to) = self.streak.extend(sender) {
            self.connect_peer_socket(to);
        }
    }

    fn report(&mut self) -> Report {
        self.sample_drops();
        let Sending {
            socket,
            peer_socket,
            report,
            ..
        } = &mut self.sending;
        errors::drain_queue(socket.as_fd(), report);
        if let Some(peer) = peer_socket {
            errors::drain_queue(peer.socket.as_fd(), report);
        }
        sockets::describe(socket, report);
        report.clone()
    }
}

impl Responder for UdpServer {
    #[inline]
    fn answer(&mut self, mut respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>) {
        let (address, connected_to) = match (self.sending.source, &self.sending.peer_socket) {
            (Source::Peer, Some(socket)) => (canonical(socket.local), Some(socket.peer)),
            _ => (self.address, None),
        };
        for incoming in self.receiver.messages() {
            if super::drops_echo(&incoming, &mut self.sending.report) {
                continue;
            }
            let (about, mut to) = addresses(&incoming, address);
            if to.peer == connected_to {
                to.peer = None;
            }
            super::for_each_datagram(&incoming, |payload| {
                if self.sending.outbox.is_full() {
                    self.sending.flush();
                }
                let reply = self.sending.outbox.space(MAX_DATAGRAM);
                if let Some(len) = respond(&Message { payload, ..about }, reply) {
                    self.sending.outbox.commit(len, 0, to);
                }
            });
        }
    }
}
