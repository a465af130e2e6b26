//! One client worker on a wire.

use std::net::SocketAddr;
use std::sync::Arc;

use shortwire_base::{Context, Result};

use super::handover::Handover;
use super::wire::{Failures, Outlet, Wire};
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::{Options, Reasons, Report};
use shortwire_frame::{Address, Datagram, Template, Visitor};

/// How often a worker that has finished looks whether the others have too.
const LINGER_NS: u64 = 1_000_000;

/// Our end of one flow.
pub struct Sender {
    pub address: SocketAddr,
    pub template: Template,
}

#[derive(Clone, Copy)]
pub struct Owner {
    pub worker: u16,
    pub flow: u16,
}

/// The flows of all workers, and whose each port is.
pub struct Directory {
    senders: Vec<Vec<Sender>>,
    first_port: u16,
    owners: Vec<Option<Owner>>,
}

impl Directory {
    pub fn new(senders: Vec<Vec<Sender>>) -> Self {
        let ports = || senders.iter().flatten().map(|sender| sender.address.port());
        let (first_port, last_port) = (ports().min().unwrap_or(0), ports().max().unwrap_or(0));
        let mut owners = vec![None; usize::from(last_port - first_port) + 1];
        for (worker, own) in (0..).zip(&senders) {
            for (flow, sender) in (0..=u16::MAX).zip(own) {
                owners[usize::from(sender.address.port() - first_port)] =
                    Some(Owner { worker, flow });
            }
        }
        Self {
            senders,
            first_port,
            owners,
        }
    }

    #[inline]
    fn owner(&self, port: u16) -> Option<(usize, usize)> {
        let owner = (*self
            .owners
            .get(usize::from(port.wrapping_sub(self.first_port)))?)?;
        Some((owner.worker.into(), owner.flow.into()))
    }
}

pub struct FrameClient<W> {
    wire: W,
    directory: Arc<Directory>,
    worker: usize,
    /// Set if a reply can come to another worker than its own.
    handover: Option<Handover>,
    handed_over: u64,
    /// Whether the batch is what other workers have handed to us.
    reads_handover: bool,
    target: SocketAddr,
    batch: usize,
    wants_tos: bool,
    drops: Reasons,
    failures: Failures,
}

impl<W: Wire> FrameClient<W> {
    pub fn new(
        wire: W,
        directory: Arc<Directory>,
        worker: usize,
        handover: Option<Handover>,
        target: SocketAddr,
        options: &Options,
    ) -> Self {
        let failures = Failures {
            tokens: Some(Vec::with_capacity(2 * options.batch)),
            ..Failures::default()
        };
        Self {
            wire,
            directory,
            worker,
            handover,
            handed_over: 0,
            reads_handover: false,
            target,
            batch: options.batch,
            wants_tos: options.tos,
            drops: Reasons::default(),
            failures,
        }
    }

    #[inline]
    fn has_handover(&self) -> bool {
        self.handover
            .as_ref()
            .is_some_and(|handover| handover.waiting() > 0)
    }

    #[cold]
    fn read_handover(&mut self, visit: &mut impl FnMut(&Message<'_>)) {
        let Some(handover) = &mut self.handover else {
            return;
        };
        for _ in 0..handover.waiting().min(self.batch) {
            if let Some((port, payload)) = handover.take()
                && let Some((worker, flow)) = self.directory.owner(port)
            {
                let local = self.directory.senders[worker][flow].address;
                visit(&Message {
                    payload,
                    peer: self.target,
                    local,
                    flow,
                    tos: None,
                    stamp_ns: None,
                });
            }
        }
    }

    /// The other workers' replies may come to our queues for as long as those run.
    fn outlast_the_others(&mut self) {
        if let Some(handover) = &mut self.handover {
            handover.finish();
        }
        while self
            .handover
            .as_ref()
            .is_some_and(Handover::is_anyone_running)
        {
            match self.receive(Wait::For(LINGER_NS)) {
                Ok(true) => self.read(|_| {}),
                Ok(false) => {}
                Err(_) => return,
            }
        }
    }
}

impl<W: Wire> Datapath for FrameClient<W> {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        // The two take turns, so that neither can starve the other.
        self.reads_handover = !self.reads_handover && self.has_handover();
        if self.reads_handover {
            return Ok(true);
        }
        self.wire
            .fetch(self.batch, wait, &mut self.failures)
            .doing("receive replies")
    }

    #[inline]
    fn flush(&mut self) {
        self.wire.flush(&mut self.failures);
    }

    fn report(&mut self) -> Report {
        self.outlast_the_others();
        let mut report = Report {
            receive_drops: self.drops.clone(),
            send_failures: self.failures.counts.clone(),
            handed_over: self.handed_over,
            ..Report::default()
        };
        self.wire.describe(&mut report);
        report
    }
}

/// Turns a datagram into a message for `take`.
pub struct Read<F> {
    pub take: F,
    pub with_tos: bool,
}

impl<F: FnOnce(Message<'_>) -> std::result::Result<(), &'static str>> Visitor for Read<F> {
    #[inline(always)]
    fn visit<A: Address>(self, datagram: Datagram<'_, A>) -> std::result::Result<(), &'static str> {
        (self.take)(datagram.message(self.with_tos))
    }
}

impl<W: Wire> Requester for FrameClient<W> {
    #[inline]
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        if self.reads_handover {
            return self.read_handover(&mut visit);
        }
        let directory = &*self.directory;
        let mut take = |message: Message<'_>| {
            let port = message.local.port();
            let (worker, flow) = directory.owner(port).ok_or("other_sender")?;
            // As a connected socket would, we take replies from the target alone.
            if message.peer != self.target
                || directory.senders[worker][flow].address.ip() != message.local.ip()
            {
                return Err("other_sender");
            }
            if worker == self.worker {
                visit(&Message { flow, ..message });
                return Ok(());
            }
            self.handed_over += 1;
            let is_passed = self
                .handover
                .as_ref()
                .is_some_and(|handover| handover.pass(worker, port, message.payload));
            if is_passed {
                Ok(())
            } else {
                Err("socket_buffer_full")
            }
        };
        self.wire.visit(|frame, _| {
            let read = Read {
                take: &mut take,
                with_tos: self.wants_tos,
            };
            if let Err(reason) = frame.parse(read) {
                self.drops.add(reason, 1);
            }
        });
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn batches_across_flows(&self) -> bool {
        true
    }

    /// A full ring is a failed send, as a socket's full buffer is.
    #[inline]
    fn room(&self, _flow: usize) -> Room {
        Room::Yes
    }

    #[inline]
    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        let Sender { address, template } = &self.directory.senders[self.worker][flow];
        let fits = len <= template.max_payload(self.wire.mtu());
        let outlet = self.wire.outlet(flow);
        let space = if fits {
            outlet.space()
        } else {
            Err("too_large")
        };
        match space {
            Ok(out) => {
                let frame_len = template.request(out, address.port(), len, fill);
                outlet.commit(frame_len, token);
            }
            Err(reason) => self.failures.add(token, reason),
        }
    }

    #[inline]
    fn take_failures(&mut self, mut failed: impl FnMut(u64, &'static str)) {
        while let Some((token, reason)) = self.failures.tokens.as_mut().and_then(Vec::pop) {
            failed(token, reason);
        }
    }
}
