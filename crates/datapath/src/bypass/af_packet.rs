//! The `af-packet` wire. The kernel gets a copy of each packet too, which dies at the socket that
//! holds the port.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use shortwire_base::{Context, Result};
use shortwire_sys::packet::{self, Fanout, PacketReceiver, PacketSender};
use shortwire_sys::stop::Stop;
use socket2::Socket;

use super::nic::Nic;
use super::port::Ports;
use super::wire::{Failures, Outlet, Wire};
use crate::report::DropSampler;
use crate::seam::Wait;
use crate::udp::send_failure;
use crate::waiter::Sleeper;
use crate::{Io, Options, Report, sockets};
use shortwire_frame::{Frame, MAX_LINK_HEADER};

pub struct PacketWire {
    receiver: PacketReceiver,
    sender: PacketSender,
    sleeper: Sleeper,
    mtu: usize,
    stamped: bool,
    bypasses_qdisc: bool,
    sampler: DropSampler,
    ring_drops: u64,
    _ports: Arc<Ports>,
    /// The sockets of all that share the link. The kernel renumbers them when one closes, so a
    /// worker that finished early would send the others' packets astray (`__fanout_unlink`).
    _group: Arc<[Socket]>,
}

impl PacketWire {
    pub(super) fn open(
        nic: &Nic,
        ports: Arc<Ports>,
        options: &Options,
        stop: &Stop,
    ) -> Result<Self> {
        let (receiver, sender) = packet::open(nic.link.mtu, ports.range(), options.qdisc_bypass)
            .doing("open a packet socket")?;
        sockets::enlarge_send_buffer(receiver.socket()).doing("set a socket's options")?;
        receiver
            .bind(nic.link.index)
            .doing(format_args!("bind a packet socket to {nic}"))?;
        Ok(Self {
            mtu: nic.link.mtu.min(receiver.max_frame() - MAX_LINK_HEADER),
            receiver,
            sender,
            sleeper: Sleeper::new(stop),
            stamped: options.timestamps,
            bypasses_qdisc: options.qdisc_bypass,
            sampler: DropSampler::default(),
            ring_drops: 0,
            _ports: ports,
            _group: Arc::default(),
        })
    }

    /// Divides the link's packets among `wires`.
    pub(super) fn share(wires: &mut [Self], fanout: &Fanout) -> Result<()> {
        let mut group = None;
        let mut sockets = Vec::new();
        for wire in wires.iter() {
            let joined = wire.receiver.share(group, wires.len(), fanout);
            group = Some(joined.doing("divide the packets among the workers")?);
            let socket = wire.receiver.socket().try_clone();
            sockets.push(socket.doing("hold a packet socket")?);
        }
        let sockets: Arc<[Socket]> = sockets.into();
        // Until it joined, each socket got every packet. Skip those, or each worker would answer
        // them.
        for wire in wires {
            wire.receiver.fetch(usize::MAX);
            wire._group = Arc::clone(&sockets);
        }
        Ok(())
    }

    fn sample_drops(&mut self) {
        self.ring_drops += u64::from(self.receiver.take_drops().unwrap_or(0));
    }
}

impl Outlet for PacketSender {
    #[inline]
    fn space(&mut self) -> std::result::Result<&mut [u8], &'static str> {
        self.space().ok_or("tx_ring_full")
    }

    #[inline]
    fn commit(&mut self, len: usize, token: u64) {
        self.commit(len, token);
    }
}

impl Wire for PacketWire {
    type Outlet = PacketSender;

    #[inline]
    fn fetch(&mut self, most: usize, wait: Wait, _: &mut Failures) -> io::Result<bool> {
        let mut count = self.receiver.fetch(most);
        if count == 0
            && wait != Wait::No
            && self.sleeper.sleep(self.receiver.socket().as_fd(), wait)?
        {
            count = self.receiver.fetch(most);
            if count == 0 {
                // A link that goes down leaves an error, and the socket stays ready until that is
                // read.
                self.receiver.socket().take_error()?;
            }
        }
        if count > 0 && self.sampler.is_due() {
            self.sample_drops();
        }
        Ok(count > 0)
    }

    #[inline]
    fn visit(&mut self, mut visit: impl FnMut(Frame<'_>, &mut PacketSender)) {
        for captured in self.receiver.frames() {
            let frame = Frame {
                bytes: captured.bytes,
                tag: captured.tag,
                may_be_unfinished: captured.checksum_is_pending,
                stamp_ns: self.stamped.then_some(captured.stamp_ns),
            };
            visit(frame, &mut self.sender);
        }
    }

    #[inline]
    fn outlet(&mut self, _flow: usize) -> &mut PacketSender {
        &mut self.sender
    }

    #[inline]
    fn flush(&mut self, failures: &mut Failures) {
        self.sender
            .flush(|token, error| failures.add(token, send_failure(error)));
    }

    #[inline]
    fn mtu(&self) -> usize {
        self.mtu
    }

    fn describe(&mut self, report: &mut Report) {
        self.sample_drops();
        report.io = Io::AfPacket;
        report.qdisc_bypass = Some(self.bypasses_qdisc);
        report.receive_drops.add("rx_ring_full", self.ring_drops);
        report.rings = vec![("rx_ring_full", self.ring_drops)];
    }
}
