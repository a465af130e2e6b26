//! The `io-uring` datapath: the same sockets as `mmsg`, with one system call for all of them.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;

use shortwire_base::parameter::IO;
use shortwire_base::{Context, Error, Result};
use shortwire_sys::message::{RingReceiver, RingSender};
use shortwire_sys::stop::Stop;
use socket2::Socket;

use super::server::{Listener, Sharing, addresses};
use super::transmit::{Destination, Transmitter};
use super::{DropCounter, errors};
use crate::outbox::Outbox;
use crate::report::DropSampler;
use crate::seam::{Datapath, Message, Requester, Responder, Room, Wait};
use crate::sockets::{self, canonical};
use crate::{Flows, MAX_DATAGRAM, Options, Report};

/// A server's one socket, or a client's flows.
pub struct Uring {
    receiver: RingReceiver,
    sending: Sending,
    /// The address of each socket, and the target if they are a client's.
    locals: Vec<SocketAddr>,
    target: Option<SocketAddr>,
    /// Empty where another worker counts the drops of a socket that we share.
    drops: Vec<DropCounter>,
    sampler: DropSampler,
    batch: usize,
}

/// What sending needs, apart from the received batch that stays borrowed meanwhile.
struct Sending {
    sockets: Rc<[Socket]>,
    ring: RingSender,
    outbox: Outbox<Destination>,
    transmitter: Transmitter,
    /// A client's requests that never left.
    failures: Option<Vec<(u64, &'static str)>>,
    /// The ring itself failed, which the next receive reports.
    broken: Option<io::Error>,
    report: Report,
}

impl Sending {
    #[inline]
    fn flush(&mut self) {
        let failed = &mut |token, reason| {
            if let Some(failures) = &mut self.failures {
                failures.push((token, reason));
            }
        };
        if let Err(error) = self.transmitter.send_by_ring(
            &mut self.ring,
            &self.sockets,
            &self.outbox,
            &mut self.report,
            failed,
        ) {
            self.broken = Some(error);
        }
        self.outbox.clear();
    }
}

fn setup_error(cause: &io::Error) -> Error {
    let fix = match cause.raw_os_error() {
        Some(libc::EPERM | libc::ENOSYS) => format!(
            "The sysctl kernel.io_uring_disabled or a container's seccomp filter forbids it: use \
             {IO} mmsg."
        ),
        Some(libc::ENOMEM) => "Its rings are locked in memory: raise `ulimit -l`.".to_owned(),
        _ => format!("It needs Linux 6.1, and 6.9 for busy polling: use {IO} mmsg."),
    };
    Error::cannot("set up io_uring", cause, &fix)
}

impl Uring {
    fn new(
        sockets: Vec<Socket>,
        target: Option<SocketAddr>,
        transmitter: Transmitter,
        report: Report,
        options: &Options,
        stop: &Stop,
    ) -> Result<Self> {
        let locals = sockets
            .iter()
            .map(|socket| sockets::local_address(socket).map(canonical))
            .collect::<Result<Vec<_>>>()?;
        let with_ancillary =
            locals[0].ip().is_unspecified() || report.gro || options.needs_ancillary();
        let sockets: Rc<[Socket]> = sockets.into();
        let batch = options.batch;
        let rings = || -> io::Result<_> {
            let mut receiver = RingReceiver::new(
                Rc::clone(&sockets),
                batch,
                target.is_none(),
                with_ancillary,
                stop,
            )?;
            if let Some(duration) = options.busy_poll {
                receiver.set_busy_poll(duration.as_micros() as u32)?;
            }
            Ok((receiver, RingSender::new(batch)?))
        };
        let (receiver, ring) = rings().map_err(|cause| setup_error(&cause))?;
        let outbox = Outbox::new(batch, MAX_DATAGRAM);
        let failures = target.is_some().then(|| Vec::with_capacity(batch));
        let drops = vec![DropCounter::default(); sockets.len()];
        let sending = Sending {
            sockets,
            ring,
            outbox,
            transmitter,
            failures,
            broken: None,
            report,
        };
        Ok(Self {
            receiver,
            sending,
            locals,
            target,
            drops,
            sampler: DropSampler::default(),
            batch,
        })
    }

    pub fn serve(listener: Listener, options: &Options, stop: &Stop) -> Result<Self> {
        let transmitter = Transmitter::new(options.batch, listener.shortcut, options.priority);
        let mut new = Self::new(
            vec![listener.socket],
            None,
            transmitter,
            listener.report,
            options,
            stop,
        )?;
        if listener.sharing == Sharing::Other {
            new.drops.clear();
        }
        Ok(new)
    }

    pub fn connect(flows: &Flows, options: &Options, stop: &Stop) -> Result<Self> {
        let (sockets, report) = super::connect_all(flows, options)?;
        Self::new(
            sockets,
            Some(flows.target),
            Transmitter::new(options.batch, None, None),
            report,
            options,
            stop,
        )
    }

    fn sample_drops(&mut self) {
        let Sending {
            sockets, report, ..
        } = &mut self.sending;
        for (drops, socket) in self.drops.iter_mut().zip(sockets.iter()) {
            drops.sample(socket, report);
        }
    }
}

impl Datapath for Uring {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        let Sending {
            sockets,
            report,
            broken,
            ..
        } = &mut self.sending;
        if let Some(error) = broken.take() {
            return Err(error).doing("send through io_uring");
        }
        let on_error = |index: usize, error| {
            if !errors::may_be_icmp(&error) {
                return Err(error);
            }
            errors::drain_queue(sockets[index].as_fd(), report);
            Ok(())
        };
        let count = self
            .receiver
            .receive(wait.timeout_ns(), on_error)
            .doing("receive through io_uring")?;
        if count > 0 && self.target.is_none() && self.sampler.is_due() {
            self.sample_drops();
        }
        Ok(count > 0)
    }

    #[inline]
    fn flush(&mut self) {
        self.sending.flush();
    }

    fn report(&mut self) -> Report {
        self.sample_drops();
        let Sending {
            sockets, report, ..
        } = &mut self.sending;
        for socket in sockets.iter() {
            errors::drain_queue(socket.as_fd(), report);
        }
        sockets::describe(&sockets[0], report);
        report.clone()
    }
}

impl Responder for Uring {
    #[inline]
    fn answer(&mut self, mut respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>) {
        for (_, incoming) in self.receiver.messages() {
            if super::drops_echo(&incoming, &mut self.sending.report) {
                continue;
            }
            let (about, to) = addresses(&incoming, self.locals[0]);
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

impl Requester for Uring {
    #[inline]
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        for (flow, incoming) in self.receiver.messages() {
            let about = Message {
                payload: &[],
                peer: self.target.unwrap_or(incoming.peer),
                local: self.locals[flow],
                flow,
                tos: incoming.ancillary.tos,
                stamp_ns: incoming.ancillary.stamp_ns,
            };
            super::for_each_datagram(&incoming, |payload| visit(&Message { payload, ..about }));
        }
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn batches_across_flows(&self) -> bool {
        true
    }

    #[inline]
    fn room(&self, _flow: usize) -> Room {
        if self.sending.outbox.is_full() {
            Room::Full
        } else {
            Room::Yes
        }
    }

    #[inline]
    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        fill(self.sending.outbox.space(len));
        let to = Destination {
            flow,
            ..Destination::default()
        };
        self.sending.outbox.commit(len, token, to);
    }

    #[inline]
    fn take_failures(&mut self, mut failed: impl FnMut(u64, &'static str)) {
        while let Some((token, reason)) = self.sending.failures.as_mut().and_then(Vec::pop) {
            failed(token, reason);
        }
    }

    fn source_port(&self, flow: usize) -> Option<u16> {
        let address = sockets::local_address(&self.sending.sockets[flow]).ok()?;
        Some(address.port())
    }

    fn saw_icmp(&self) -> bool {
        self.sending.report.icmp.total() > 0
    }
}
