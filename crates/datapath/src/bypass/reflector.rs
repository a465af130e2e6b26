//! The `xdp` datapath: a server that answers inside the kernel, on the CPU that takes each packet.

use std::net::SocketAddr;

use shortwire_base::{Context, Result};
use shortwire_sys::xdp::{Answers, COUNTERS, Program, Protocol, Selection};

use super::nic::Nic;
use super::port::Ports;
use super::program::Attached;
use crate::{Io, Options, Reasons, Report};

/// A frame is a page at most, less the kernel's own use of it.
const MAX_MTU: usize = 3498;

pub struct Reflector {
    /// On the interface, or on each member of a bond.
    attached: Vec<Attached>,
    ports: Ports,
}

#[derive(Clone, Debug)]
pub struct CpuCounts {
    pub cpu: usize,
    pub requests: u64,
    pub request_bytes: u64,
    /// Handed to the driver, which doesn't say whether they left.
    pub replies: u64,
    pub drops: Reasons,
}

impl CpuCounts {
    fn new(cpu: usize, counts: [u64; COUNTERS.len()]) -> Self {
        let [requests, request_bytes, replies, drop_counts @ ..] = counts;
        let [_, _, _, drop_reasons @ ..] = COUNTERS;
        let mut drops = Reasons::default();
        for (reason, count) in drop_reasons.into_iter().zip(drop_counts) {
            drops.add(reason, count);
        }
        Self {
            cpu,
            requests,
            request_bytes,
            replies,
            drops,
        }
    }
}

impl Reflector {
    /// Answers from now until it is dropped.
    pub fn start(
        address: SocketAddr,
        options: &Options,
        protocol: Protocol,
        max_reply: usize,
    ) -> Result<Self> {
        let (nic, addresses) = Nic::for_server(address, options)?;
        let ports = Ports::listen(address)?;
        let selection = Selection {
            mac: nic.mac,
            addresses,
            ports: ports.range(),
        };
        let answers = Answers {
            protocol,
            max_reply: max_reply as u32,
            mtu: nic.link.mtu.min(MAX_MTU) as u32,
            finishes_checksums: nic.may_get_unfinished_checksums(),
        };
        let mut attached = Vec::new();
        for device in nic.devices()? {
            let program = Program::reflect(&selection, answers);
            attached.push(Attached::new(program, &device, options.xdp_mode, false)?);
        }
        Ok(Self { attached, ports })
    }

    pub fn address(&self) -> SocketAddr {
        self.ports.first
    }

    /// Stops answering. Returns what ran, and the counts of each CPU that saw a packet.
    pub fn finish(self) -> Result<(Report, Vec<CpuCounts>)> {
        let mut report = Report {
            io: Io::Xdp,
            xdp_mode: Some(self.attached[0].mode),
            ..Report::default()
        };
        report
            .receive_drops
            .add("reached_kernel", self.ports.reached_kernel());
        let mut counters: Vec<[u64; COUNTERS.len()]> = Vec::new();
        for attached in self.attached {
            let own = attached
                .detach()
                .counters()
                .doing("read the XDP program's counters")?;
            counters.resize(own.len(), [0; COUNTERS.len()]);
            let sums = counters.as_flattened_mut().iter_mut();
            for (sum, count) in sums.zip(own.as_flattened()) {
                *sum += count;
            }
        }
        let mut busy_cpus = Vec::new();
        for (cpu, counts) in counters.into_iter().enumerate() {
            if counts.iter().any(|&count| count > 0) {
                busy_cpus.push(CpuCounts::new(cpu, counts));
            }
        }
        Ok((report, busy_cpus))
    }
}
