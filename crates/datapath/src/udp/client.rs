//! One client worker's UDP flows: a connected socket each.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use shortwire_base::{Context, Result};
use shortwire_sys::message::Receiver;
use shortwire_sys::stop::Stop;
use socket2::Socket;

use super::transmit::{Destination, Transmitter};
use super::{DropCounter, errors};
use crate::outbox::Outbox;
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::waiter::{Picker, RoundRobin};
use crate::{Flows, MAX_DATAGRAM, Options, Report, Stamps, sockets, stamps};

struct Flow {
    socket: Socket,
    local: SocketAddr,
    /// Requests sent less replies read: a guess at how much may be waiting.
    owed: usize,
    drops: DropCounter,
}

pub struct UdpClient {
    flows: Vec<Flow>,
    target: SocketAddr,
    /// Set if the target is a multicast group, which the sockets are not connected to.
    group: Option<SocketAddr>,
    picker: Picker,
    receiver: Receiver,
    /// The flow that `receiver` was last filled from.
    current: usize,
    outbox: Outbox<Destination>,
    transmitter: Transmitter,
    failures: Vec<(u64, &'static str)>,
    batch: usize,
    report: Report,
}

impl UdpClient {
    pub fn connect(wanted: &Flows, options: &Options, stop: &Stop) -> Result<Self> {
        let (sockets, report) = super::connect_all(wanted, options)?;
        let mut flows = Vec::with_capacity(sockets.len());
        for socket in sockets {
            flows.push(Flow {
                local: sockets::local_address(&socket)?,
                socket,
                owed: 0,
                drops: DropCounter::default(),
            });
        }
        let batch = super::batch(options);
        let fds = flows.iter().map(|flow| flow.socket.as_fd());
        let picker = if wanted.are_busy && flows.len() > 1 && options.busy_poll.is_none() {
            Picker::Busy(RoundRobin::new(fds, stop))
        } else {
            Picker::new(fds, options, stop).doing("watch the flows")?
        };
        let with_ancillary = report.gro || options.tos || options.timestamps;
        Ok(Self {
            picker,
            flows,
            target: wanted.target,
            group: wanted.target.ip().is_multicast().then_some(wanted.target),
            receiver: Receiver::new(batch, false, with_ancillary),
            current: 0,
            outbox: Outbox::new(batch, MAX_DATAGRAM),
            transmitter: Transmitter::new(batch, None, None),
            failures: Vec::with_capacity(batch),
            batch,
            report,
        })
    }
}

impl Datapath for UdpClient {
    #[inline]
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        let picked = self
            .picker
            .next(self.flows[0].socket.as_fd(), wait)
            .doing("wait for replies")?;
        let Some((index, read)) = picked else {
            return Ok(false);
        };
        let flow = &mut self.flows[index];
        let many = self.batch > 1 && flow.owed > 1;
        let count = super::receive(
            &mut self.receiver,
            &flow.socket,
            read,
            many,
            &mut self.report,
        )
        .doing("receive replies")?;
        if count > 0 {
            flow.owed = flow.owed.saturating_sub(count);
            self.current = index;
            self.picker.note_arrival();
        }
        Ok(count > 0)
    }

    #[inline]
    fn flush(&mut self) {
        let entries = self.outbox.entries();
        for datagrams in entries.chunk_by(|a, b| a.to.flow == b.to.flow) {
            let flow = &mut self.flows[datagrams[0].to.flow];
            flow.owed = flow.owed.saturating_add(datagrams.len());
            let failed = &mut |token, reason| self.failures.push((token, reason));
            self.transmitter.send(
                flow.socket.as_fd(),
                &self.outbox,
                datagrams,
                &mut self.report,
                failed,
            );
        }
        self.outbox.clear();
        self.picker.note_traffic();
    }

    fn report(&mut self) -> Report {
        for flow in &mut self.flows {
            flow.drops.sample(&flow.socket, &mut self.report);
            errors::drain_queue(flow.socket.as_fd(), &mut self.report);
        }
        sockets::describe(&self.flows[0].socket, &mut self.report);
        self.report.clone()
    }
}

impl Requester for UdpClient {
    #[inline]
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        let local = self.flows[self.current].local;
        for incoming in self.receiver.messages() {
            let about = Message {
                payload: &[],
                peer: self.target,
                local,
                flow: self.current,
                tos: incoming.ancillary.tos,
                stamp_ns: incoming.ancillary.stamp_ns,
            };
            super::for_each_datagram(&incoming, |payload| visit(&Message { payload, ..about }));
        }
    }

    fn batch(&self) -> usize {
        self.batch
    }

    #[inline]
    fn room(&self, _flow: usize) -> Room {
        if self.outbox.is_full() {
            Room::Full
        } else {
            Room::Yes
        }
    }

    #[inline]
    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        fill(self.outbox.space(len));
        let to = Destination {
            flow,
            peer: self.group,
            ..Destination::default()
        };
        self.outbox.commit(len, token, to);
    }

    #[inline]
    fn take_failures(&mut self, mut failed: impl FnMut(u64, &'static str)) {
        while let Some((token, reason)) = self.failures.pop() {
            failed(token, reason);
        }
    }

    fn source_port(&self, flow: usize) -> Option<u16> {
        Some(self.flows[flow].local.port())
    }

    fn set_stamping(&mut self, flow: usize, on: bool) -> Result<()> {
        self.receiver.add_ancillary();
        stamps::switch(self.flows[flow].socket.as_fd(), on).doing("ask for timestamps")
    }

    fn take_stamps(&mut self, flow: usize) -> Stamps {
        errors::drain_queue(self.flows[flow].socket.as_fd(), &mut self.report);
        Stamps {
            received: self.receiver.stamp(),
            ..std::mem::take(&mut self.report.stamps)
        }
    }

    fn saw_icmp(&self) -> bool {
        self.report.icmp.total() > 0
    }
}
