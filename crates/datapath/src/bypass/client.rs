//! One client worker on a wire. Its flows are consecutive source ports.

use std::net::SocketAddr;

use super::wire::{Failures, Outlet, Wire};
use crate::frame::Template;
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::{Context, Options, Reasons, Report, Result};

pub struct FrameClient<W> {
    wire: W,
    template: Template,
    target: SocketAddr,
    /// The address of flow 0.
    first: SocketAddr,
    flows: usize,
    batch: usize,
    wants_tos: bool,
    drops: Reasons,
    failures: Failures,
}

impl<W: Wire> FrameClient<W> {
    pub fn new(
        wire: W,
        template: Template,
        target: SocketAddr,
        first: SocketAddr,
        flows: usize,
        options: &Options,
    ) -> Self {
        let failures =
            Failures { tokens: Some(Vec::with_capacity(2 * options.batch)), ..Failures::default() };
        Self {
            wire,
            template,
            target,
            first,
            flows,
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
        self.wire.fetch(self.batch, wait, &mut self.failures).doing("receive replies")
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

impl<W: Wire> Requester for FrameClient<W> {
    #[inline]
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        self.wire.visit(|frame, _| match frame.parse() {
            Ok(datagram) => {
                let message = datagram.message(self.wants_tos);
                let flow = usize::from(message.local.port().wrapping_sub(self.first.port()));
                // As a connected socket would, we take replies from the target alone.
                if message.peer == self.target && message.local.ip() == self.first.ip() && flow < self.flows {
                    visit(&Message { flow, ..message });
                } else {
                    self.drops.add("other_sender", 1);
                }
            }
            Err(reason) => self.drops.add(reason, 1),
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
        let fits = len <= self.template.max_payload(self.wire.mtu());
        let outlet = self.wire.outlet(flow);
        match if fits { outlet.space() } else { Err("too_large") } {
            Ok(out) => {
                let len = self.template.request(out, self.first.port() + flow as u16, len, fill);
                outlet.commit(len, token);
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
