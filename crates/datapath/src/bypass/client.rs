//! One client worker on a wire. Its flows are consecutive source ports.

use std::net::SocketAddr;

use shortwire_base::{Context, Result};

use super::wire::{Failures, Outlet, Wire};
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::{Options, Reasons, Report};
use shortwire_frame::{Address, Datagram, Template, Visitor};

/// Our end of one flow.
pub struct Sender {
    pub address: SocketAddr,
    pub template: Template,
}

pub struct FrameClient<W> {
    wire: W,
    senders: Vec<Sender>,
    target: SocketAddr,
    batch: usize,
    wants_tos: bool,
    drops: Reasons,
    failures: Failures,
}

impl<W: Wire> FrameClient<W> {
    pub fn new(wire: W, senders: Vec<Sender>, target: SocketAddr, options: &Options) -> Self {
        let failures = Failures {
            tokens: Some(Vec::with_capacity(2 * options.batch)),
            ..Failures::default()
        };
        Self {
            wire,
            senders,
            target,
            batch: options.batch,
            wants_tos: options.tos,
            drops: Reasons::default(),
            failures,
        }
    }
}

impl<W: Wire> Datapath for FrameClient<W> {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        self.wire
            .fetch(self.batch, wait, &mut self.failures)
            .doing("receive replies")
    }

    #[inline]
    fn flush(&mut self) {
        self.wire.flush(&mut self.failures);
    }

    fn report(&mut self) -> Report {
        let mut report = Report {
            receive_drops: self.drops.clone(),
            send_failures: self.failures.counts.clone(),
            ..Report::default()
        };
        self.wire.describe(&mut report);
        report
    }
}

/// Turns a datagram into a message for `take`.
struct Read<F> {
    take: F,
    with_tos: bool,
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
        let (target, senders) = (self.target, &self.senders[..]);
        let first_port = senders[0].address.port();
        let mut take = |message: Message<'_>| {
            let flow = usize::from(message.local.port().wrapping_sub(first_port));
            // As a connected socket would, we take replies from the target alone.
            let is_to_us = senders
                .get(flow)
                .is_some_and(|sender| sender.address.ip() == message.local.ip());
            if !is_to_us || message.peer != target {
                return Err("other_sender");
            }
            visit(&Message { flow, ..message });
            Ok(())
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
        let Sender { address, template } = &self.senders[flow];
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
