//! One worker's server on a wire.

use std::net::IpAddr;
use std::sync::Arc;

use shortwire_base::{Context, Result};

use super::wire::{Failures, Outlet, Wire};
use crate::seam::{Datapath, Message, Responder, Wait};
use crate::{DSCP_BITS, Options, Reasons, Report, echo_loop};
use shortwire_frame::{Address, Datagram, Marks, Visitor};

/// The addresses that we answer on. A wire may also bring packets that are only passing through
/// this host.
struct Addresses {
    sorted: Arc<[IpAddr]>,
    /// The last address that matched, which the next packet nearly always has too.
    last: [u8; 16],
    last_len: usize,
}

impl Addresses {
    #[inline(always)]
    fn contain<A: Address>(&mut self, address: &A) -> bool {
        let bytes = address.as_ref();
        (self.last_len == bytes.len() && self.last.starts_with(bytes))
            || self.look_up((*address).into(), bytes)
    }

    #[cold]
    fn look_up(&mut self, address: IpAddr, bytes: &[u8]) -> bool {
        let is_ours = self.sorted.binary_search(&address).is_ok();
        if is_ours {
            self.last_len = bytes.len();
            self.last[..bytes.len()].copy_from_slice(bytes);
        }
        is_ours
    }
}

pub struct FrameServer<W> {
    wire: W,
    addresses: Addresses,
    batch: usize,
    keeps_tos: bool,
    breaks_echo_loops: bool,
    drops: Reasons,
    failures: Failures,
}

impl<W: Wire> FrameServer<W> {
    /// `addresses` must be sorted.
    pub fn new(wire: W, addresses: Arc<[IpAddr]>, options: &Options) -> Self {
        Self {
            wire,
            addresses: Addresses {
                sorted: addresses,
                last: [0; 16],
                last_len: 0,
            },
            batch: options.batch,
            keeps_tos: options.tos,
            breaks_echo_loops: options.breaks_echo_loops,
            drops: Reasons::default(),
            failures: Failures::default(),
        }
    }
}

impl<W: Wire> Datapath for FrameServer<W> {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        self.wire
            .fetch(self.batch, wait, &mut self.failures)
            .doing("receive requests")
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

/// What answering one frame takes.
struct Answer<'a, O, F> {
    addresses: &'a mut Addresses,
    outlet: &'a mut O,
    respond: &'a mut F,
    mtu: usize,
    keeps_tos: bool,
    breaks_echo_loops: bool,
}

impl<O: Outlet, F: FnMut(&Message<'_>, &mut [u8]) -> Option<usize>> Visitor for Answer<'_, O, F> {
    #[inline(always)]
    fn visit<A: Address>(self, datagram: Datagram<'_, A>) -> std::result::Result<(), &'static str> {
        if !self.addresses.contain(datagram.destination()) {
            return Ok(());
        }
        let mut marks = Marks::default();
        if self.keeps_tos {
            marks.tos = datagram.marks().tos & DSCP_BITS;
        }
        if self.breaks_echo_loops {
            if echo_loop::is_reply(datagram.marks().ttl) {
                return Err(echo_loop::FROM_ECHO_SERVER);
            }
            marks.ttl = echo_loop::REPLY_TTL;
        }
        let message = datagram.message(self.keeps_tos);
        // With nowhere to put a reply, the request never reaches the handler.
        let out = self.outlet.space()?;
        let replied = datagram.reply(
            out,
            self.mtu,
            marks,
            #[inline(always)]
            |reply| (self.respond)(&message, reply),
        );
        if let Some(len) = replied {
            self.outlet.commit(len, 0);
        }
        Ok(())
    }
}

impl<W: Wire> Responder for FrameServer<W> {
    #[inline]
    fn answer(&mut self, mut respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>) {
        let mtu = self.wire.mtu();
        let keeps_tos = self.keeps_tos;
        let breaks_echo_loops = self.breaks_echo_loops;
        self.wire.visit(|frame, outlet| {
            let answer = Answer {
                addresses: &mut self.addresses,
                outlet,
                respond: &mut respond,
                mtu,
                keeps_tos,
                breaks_echo_loops,
            };
            if let Err(reason) = frame.parse(answer) {
                self.drops.add(reason, 1);
            }
        });
    }
}
