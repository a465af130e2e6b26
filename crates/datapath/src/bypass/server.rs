//! One worker's server on a wire.

use std::net::IpAddr;
use std::sync::Arc;

use super::wire::{Failures, Outlet, Wire};
use crate::seam::{Datapath, Message, Responder, Wait};
use crate::{Context, Options, Reasons, Report, Result};

pub struct FrameServer<W> {
    wire: W,
    /// Sorted. The wire may also bring packets that are only passing through this host.
    addresses: Arc<[IpAddr]>,
    batch: usize,
    keeps_tos: bool,
    drops: Reasons,
    failures: Failures,
}

impl<W: Wire> FrameServer<W> {
    pub fn new(wire: W, addresses: Arc<[IpAddr]>, options: &Options) -> Self {
        Self {
            wire,
            addresses,
            batch: options.batch,
            keeps_tos: options.tos,
            drops: Reasons::default(),
            failures: Failures::default(),
        }
    }
}

impl<W: Wire> Datapath for FrameServer<W> {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        self.wire.fetch(self.batch, wait, &mut self.failures).doing("receive requests")
    }

    #[inline]
    fn flush(&mut self) {
        self.wire.flush(&mut self.failures);
    }

    fn report(&mut self) -> Report {
        self.flush();
        let mut report = Report {
            receive_drops: self.drops.clone(),
            send_failures: self.failures.counts.clone(),
            ..Report::default()
        };
        self.wire.describe(&mut report);
        report
    }
}

impl<W: Wire> Responder for FrameServer<W> {
    #[inline]
    fn answer(&mut self, mut respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>) {
        let mtu = self.wire.mtu();
        self.wire.visit(|frame, outlet| {
            let datagram = match frame.parse() {
                Ok(datagram) => datagram,
                Err(reason) => return self.drops.add(reason, 1),
            };
            let message = datagram.message(self.keeps_tos);
            if self.addresses.binary_search(&message.local.ip()).is_err() {
                return;
            }
            match outlet.space() {
                Ok(out) => {
                    if let Some(len) =
                        datagram.reply(out, mtu, self.keeps_tos, |reply| respond(&message, reply))
                    {
                        outlet.commit(len, 0);
                    }
                }
                // With nowhere to put a reply, the request never reaches the handler.
                Err(reason) => self.drops.add(reason, 1),
            }
        });
    }
}
