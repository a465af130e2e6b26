//! Sends an outbox, and gives every datagram in it one outcome: it left, or it failed for a reason.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use shortwire_sys::message::{Outgoing, RingSender, Sender};
use shortwire_sys::sockopt;
use socket2::Socket;

use super::errors;
use crate::outbox::{Entry, Outbox};
use crate::{Report, sockets};

/// `UDP_MAX_SEGMENTS` in include/linux/udp.h, before Linux 6.9 doubled it.
const MAX_SEGMENTS: usize = 64;
const MAX_TRAIN_BYTES: usize = 65_000;
/// GSO can't fragment, so only datagrams that fit Ethernet's MTU over IPv6 are joined.
const MAX_SEGMENT_BYTES: usize = 1452;
/// Each ICMP error can fail one send that has nothing to do with it.
const MAX_ATTEMPTS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    pub flow: usize,
    pub peer: Option<SocketAddr>,
    pub source: Option<IpAddr>,
    pub tos: u8,
}

type Datagram = Entry<Destination>;

/// The IP ID shortcut forbids fragmenting, so it is turned off for a datagram past the MTU. This
/// says whether it comes back afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    Suspend,
    /// For a shared socket. The kernel reads the option several times in a send, and another
    /// worker's must not see it come back on.
    GiveUp,
}

pub struct Transmitter {
    sender: Sender,
    /// The trains that a ring failed to send, by their position.
    refused: Vec<(usize, io::Error)>,
    shortcut: Option<Shortcut>,
    /// The priority of a server's replies.
    priority: Option<u32>,
    /// The socket that was last given a TOS of its own, and that TOS.
    marked: Option<(RawFd, u8)>,
}

/// Cuts datagrams into the runs that can each be one message.
#[inline]
fn trains(mut rest: &[Datagram], gso: bool) -> impl Iterator<Item = &[Datagram]> {
    std::iter::from_fn(move || {
        let first = rest.first()?;
        let mut len = 1;
        let alike = |other: &Datagram| other.to == first.to && other.len() == first.len();
        if gso && rest.get(1).is_some_and(alike) && (1..=MAX_SEGMENT_BYTES).contains(&first.len()) {
            let most = MAX_SEGMENTS.min(MAX_TRAIN_BYTES / first.len());
            len = rest
                .iter()
                .take(most)
                .take_while(|next| alike(next))
                .count();
        }
        let (train, later) = rest.split_at(len);
        rest = later;
        Some(train)
    })
}

#[inline]
fn outgoing<'a>(
    outbox: &'a Outbox<Destination>,
    train: &[Datagram],
    socket_has_tos: bool,
) -> Outgoing<'a> {
    let Destination {
        peer, source, tos, ..
    } = train[0].to;
    Outgoing {
        bytes: outbox.bytes(train),
        peer,
        source,
        tos: if socket_has_tos { 0 } else { tos },
        segment: (train.len() > 1).then(|| train[0].len() as u16),
    }
}

impl Transmitter {
    pub fn new(batch: usize, shortcut: Option<Shortcut>, priority: Option<u32>) -> Self {
        Self {
            sender: Sender::new(batch),
            refused: Vec::with_capacity(batch),
            shortcut,
            priority,
            marked: None,
        }
    }

    /// Sends `datagrams`, which are entries of `outbox`, and passes the token of each that never
    /// left to `failed`.
    #[inline]
    pub fn send(
        &mut self,
        fd: BorrowedFd<'_>,
        outbox: &Outbox<Destination>,
        datagrams: &[Datagram],
        report: &mut Report,
        failed: &mut impl FnMut(u64, &'static str),
    ) {
        if self.priority.is_none() {
            return self.send_all(fd, outbox, datagrams, report, failed);
        }
        // A TOS in a message would replace the socket's priority (ip_cmsg_send), so the socket gets
        // the TOS too.
        for alike in datagrams.chunk_by(|a, b| a.to.tos == b.to.tos) {
            let tos = alike[0].to.tos;
            let wanted = Some((fd.as_raw_fd(), tos));
            if self.marked != wanted {
                let is_marked = sockets::mark(fd, tos, self.priority).is_ok();
                self.marked = if is_marked { wanted } else { None };
            }
            self.send_all(fd, outbox, alike, report, failed);
        }
    }

    #[inline]
    fn send_all(
        &mut self,
        fd: BorrowedFd<'_>,
        outbox: &Outbox<Destination>,
        mut datagrams: &[Datagram],
        report: &mut Report,
        failed: &mut impl FnMut(u64, &'static str),
    ) {
        while !datagrams.is_empty() {
            let gso = report.gso;
            let is_marked = self.marked.is_some();
            let mut offered = 0;
            let messages = trains(datagrams, gso)
                .inspect(|_| offered += 1)
                .map(|train| outgoing(outbox, train, is_marked));
            let done = match self.sender.send(fd, messages) {
                Ok(sent) if sent == offered => return,
                Ok(sent) => {
                    let mut trains = trains(datagrams, gso).map(<[_]>::len);
                    let done = trains.by_ref().take(sent).sum();
                    report.send_retries += trains.next().unwrap_or(0) as u64;
                    done
                }
                Err(error) => {
                    let train = trains(datagrams, gso).next().unwrap_or(datagrams);
                    self.recover(fd, outbox, train, error, report, failed);
                    train.len()
                }
            };
            datagrams = &datagrams[done..];
        }
    }

    /// As [`Self::send`], for all of `outbox` and with each flow on its own socket. It fails only
    /// if the ring does.
    #[inline]
    pub fn send_by_ring(
        &mut self,
        ring: &mut RingSender,
        sockets: &[Socket],
        outbox: &Outbox<Destination>,
        report: &mut Report,
        failed: &mut impl FnMut(u64, &'static str),
    ) -> io::Result<()> {
        if self.priority.is_some() {
            self.send(sockets[0].as_fd(), outbox, outbox.entries(), report, failed);
            return Ok(());
        }
        let gso = report.gso;
        let socket_of = |train: &[Datagram]| &sockets[train[0].to.flow];
        let messages = trains(outbox.entries(), gso)
            .map(|train| (socket_of(train), outgoing(outbox, train, false)));
        ring.send(messages, |position, error| {
            self.refused.push((position, error))
        })?;
        if !self.refused.is_empty() {
            let mut refused = std::mem::take(&mut self.refused);
            for (position, error) in refused.drain(..) {
                if let Some(train) = trains(outbox.entries(), gso).nth(position) {
                    let fd = socket_of(train).as_fd();
                    self.recover(fd, outbox, train, error, report, failed);
                }
            }
            self.refused = refused;
        }
        Ok(())
    }

    /// Settles one train whose send failed with `error`.
    #[cold]
    fn recover(
        &mut self,
        fd: BorrowedFd<'_>,
        outbox: &Outbox<Destination>,
        train: &[Datagram],
        error: io::Error,
        report: &mut Report,
        failed: &mut impl FnMut(u64, &'static str),
    ) {
        let mut fail = |datagram: &Datagram, error: &io::Error, report: &mut Report| {
            let reason = errors::send_failure(error);
            report.send_failures.add(reason, 1);
            failed(datagram.token, reason);
        };
        let message = outgoing(outbox, train, self.marked.is_some());
        let Err(error) = self.retry(fd, message, error, report) else {
            return;
        };
        if train.len() == 1 || !errors::may_be_gso(&error) {
            for datagram in train {
                fail(datagram, &error, report);
            }
            return;
        }
        for single in train.chunks(1) {
            let message = outgoing(outbox, single, self.marked.is_some());
            let sent = self
                .send_one(fd, message)
                .or_else(|error| self.retry(fd, message, error, report));
            match sent {
                // What fails as a train and works alone shows that GSO doesn't work here.
                Ok(()) => report.gso = false,
                Err(error) => fail(&single[0], &error, report),
            }
        }
    }

    fn send_one(&mut self, fd: BorrowedFd<'_>, message: Outgoing<'_>) -> io::Result<()> {
        self.sender.send(fd, std::iter::once(message)).map(drop)
    }

    /// Sends again for as long as the error may belong to an earlier datagram.
    fn retry(
        &mut self,
        fd: BorrowedFd<'_>,
        message: Outgoing<'_>,
        mut error: io::Error,
        report: &mut Report,
    ) -> io::Result<()> {
        for attempt in 0..MAX_ATTEMPTS {
            if !errors::may_be_icmp(&error) {
                break;
            }
            let had_icmp = errors::drain_queue(fd, report);
            if !had_icmp && attempt > 0 {
                break;
            }
            let sent = if error.raw_os_error() == Some(libc::EMSGSIZE) {
                self.send_in_fragments(fd, message, report)
            } else {
                self.send_one(fd, message)
            };
            match sent {
                Ok(()) => return Ok(()),
                Err(again) => error = again,
            }
        }
        Err(error)
    }

    fn send_in_fragments(
        &mut self,
        fd: BorrowedFd<'_>,
        message: Outgoing<'_>,
        report: &mut Report,
    ) -> io::Result<()> {
        let Some(shortcut) = self.shortcut else {
            return self.send_one(fd, message);
        };
        sockopt::V4_MTU_DISCOVER.set(fd, libc::IP_PMTUDISC_WANT)?;
        let sent = self.send_one(fd, message);
        report.ip_id_shortcut = shortcut == Shortcut::Suspend
            && sockopt::V4_MTU_DISCOVER
                .set(fd, libc::IP_PMTUDISC_DO)
                .is_ok();
        sent
    }
}
