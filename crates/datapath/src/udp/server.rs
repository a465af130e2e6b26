//! One worker's UDP socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use shortwire_sys::message::{Ancillary, Incoming, Receiver};
use shortwire_sys::{sockopt, stop::Stop};
use socket2::Socket;

use super::transmit::{Destination, Transmitter};
use super::{DropCounter, errors};
use crate::outbox::Outbox;
use crate::report::DropSampler;
use crate::seam::{Datapath, Message, Responder, Wait};
use crate::sockets::{self, canonical};
use crate::waiter::{Read, Solo};
use crate::{Context, Io, MAX_DATAGRAM, Options, Report, Result};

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
    solo: Solo,
    batched: bool,
    last_try_was_empty: bool,
    last_count: usize,
    /// GRO makes each receive dearer and helps only under load, so it starts with the first backlog.
    gro_is_deferred: bool,
    sampler: DropSampler,
    /// `None` where another worker counts the drops of a socket that we share.
    drops: Option<DropCounter>,
}

/// What sending needs, apart from the received batch that stays borrowed meanwhile.
struct Sending {
    socket: Socket,
    outbox: Outbox<Destination>,
    transmitter: Transmitter,
    report: Report,
}

impl Sending {
    #[inline]
    fn flush(&mut self) {
        self.transmitter.send(
            self.socket.as_fd(),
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
    pub(super) shortcut: Option<Arc<Mutex<()>>>,
    gro_is_deferred: bool,
    pub(super) report: Report,
}

impl Listener {
    /// Workers that share the socket must share `turn`.
    pub fn new(
        socket: Socket,
        address: SocketAddr,
        sharing: Sharing,
        turn: Arc<Mutex<()>>,
        options: &Options,
    ) -> io::Result<Self> {
        let mut report = Report { io: options.io, ..Report::default() };
        if address.ip().is_unspecified() {
            let option = if address.is_ipv4() { sockopt::V4_PACKET_INFO } else { sockopt::V6_PACKET_INFO };
            option.set(socket.as_fd(), 1)?;
        }
        // With don't-fragment forced, an unconnected socket's packets need no IP ID (ip_select_ident_segs).
        report.ip_id_shortcut =
            options.ip_id_shortcut && (canonical(address).is_ipv4() || address.ip().is_unspecified());
        if report.ip_id_shortcut {
            sockopt::V4_MTU_DISCOVER.set(socket.as_fd(), libc::IP_PMTUDISC_DO)?;
        }
        let defers = sharing == Sharing::None && options.io == Io::Mmsg;
        super::enable_offloads(&socket, options, defers, &mut report);
        Ok(Self {
            socket,
            sharing,
            shortcut: report.ip_id_shortcut.then_some(turn),
            gro_is_deferred: defers && report.gro,
            report,
        })
    }
}

/// Describes a message that came to a socket bound to `bound`, and says where its reply goes.
#[inline]
pub(super) fn addresses(incoming: &Incoming<'_>, bound: SocketAddr) -> (Message<'static>, Destination) {
    let Ancillary { local, tos, stamp_ns, .. } = incoming.ancillary;
    let to = Destination { flow: 0, peer: Some(incoming.peer), source: local, tos: tos.unwrap_or(0) };
    let local = local.map_or(bound, |ip| (ip.to_canonical(), bound.port()).into());
    (Message { payload: &[], peer: canonical(incoming.peer), local, flow: 0, tos, stamp_ns }, to)
}

impl UdpServer {
    pub fn new(listener: Listener, options: &Options, stop: &Stop) -> Result<Self> {
        let Listener { socket, sharing, shortcut, gro_is_deferred, report } = listener;
        let address = sockets::local_address(&socket)?;
        let batch = super::batch(options);
        let with_ancillary = address.ip().is_unspecified()
            || (report.gro && !gro_is_deferred)
            || options.tos
            || options.timestamps;
        let transmitter = Transmitter::new(batch, shortcut);
        Ok(Self {
            receiver: Receiver::new(batch, true, with_ancillary),
            sending: Sending { socket, outbox: Outbox::new(batch, MAX_DATAGRAM), transmitter, report },
            address: canonical(address),
            solo: Solo::new(stop),
            batched: batch > 1,
            last_try_was_empty: false,
            sampler: DropSampler::default(),
            gro_is_deferred,
            last_count: 0,
            drops: (sharing != Sharing::Other).then(DropCounter::default),
        })
    }

    fn sample_drops(&mut self) {
        if let Some(drops) = &mut self.drops {
            drops.sample(&self.sending.socket, &mut self.sending.report);
        }
    }
}

impl Datapath for UdpServer {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        let Sending { socket, report, .. } = &mut self.sending;
        if self.gro_is_deferred && self.last_count >= BACKLOG {
            self.gro_is_deferred = false;
            self.receiver.add_ancillary();
            report.gro = sockopt::UDP_GRO.set(socket.as_fd(), 1).is_ok();
        }
        let Some(read) = self.solo.next(socket.as_fd(), wait).doing("wait for requests")? else {
            return Ok(false);
        };
        // A spinning worker that just found nothing will find one datagram at most. Asking for one spares the
        // second, fruitless look that recvmmsg takes before it returns.
        let many = self.batched && !self.last_try_was_empty;
        let count =
            super::receive(&mut self.receiver, socket, read, many, report).doing("receive requests")?;
        self.last_try_was_empty = count == 0 && read == Read::Try;
        self.last_count = count;
        if count > 0 {
            self.solo.note_traffic();
            if self.sampler.is_due() {
                self.sample_drops();
            }
        }
        Ok(count > 0)
    }

    #[inline]
    fn flush(&mut self) {
        self.sending.flush();
    }

    fn report(&mut self) -> Report {
        self.sample_drops();
        let Sending { socket, report, .. } = &mut self.sending;
        errors::drain_queue(socket.as_fd(), &mut report.icmp);
        sockets::describe(socket, report);
        report.clone()
    }
}

impl Responder for UdpServer {
    #[inline]
    fn answer(&mut self, mut respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>) {
        for incoming in self.receiver.messages() {
            let (about, to) = addresses(&incoming, self.address);
            super::for_each_datagram(&incoming, |payload| {
                if self.sending.outbox.is_full() {
                    self.sending.flush();
                }
                if let Some(len) =
                    respond(&Message { payload, ..about }, self.sending.outbox.space(MAX_DATAGRAM))
                {
                    self.sending.outbox.commit(len, 0, to);
                }
            });
        }
    }
}
