//! What the server and the client have in common: their settings, and how those reach the datapath
//! and documents.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{
    BATCH, BUSY_POLL, CONGESTION, GRO, GSO, IO, QDISC_BYPASS, TCP, XDP_MODE, ZERO_COPY,
};
use shortwire_base::{Error, Result, require};
use shortwire_datapath::stream::Framing;
use shortwire_datapath::{self as datapath, Options, Reasons, Report, open};
use shortwire_engine::internal::Pinning;
use shortwire_model::names::{Io, Switch, Transport, XdpMode};
use shortwire_model::units::Cpus;
use shortwire_model::{Breakdown, DatapathSetup};

use crate::nanos;

/// The documents and the datapath crate each have their own type for these, since neither knows the
/// other.
const DATAPATHS: [(Io, datapath::Io); 7] = [
    (Io::Auto, datapath::Io::Auto),
    (Io::Socket, datapath::Io::Socket),
    (Io::Mmsg, datapath::Io::Mmsg),
    (Io::IoUring, datapath::Io::IoUring),
    (Io::AfPacket, datapath::Io::AfPacket),
    (Io::AfXdp, datapath::Io::AfXdp),
    (Io::Xdp, datapath::Io::Xdp),
];
const XDP_MODES: [(XdpMode, datapath::XdpMode); 3] = [
    (XdpMode::Auto, datapath::XdpMode::Auto),
    (XdpMode::Native, datapath::XdpMode::Native),
    (XdpMode::Generic, datapath::XdpMode::Generic),
];

fn paired<A: PartialEq, B: Copy>(pairs: &[(A, B)], key: A) -> B {
    pairs
        .iter()
        .find(|pair| pair.0 == key)
        .expect("every variant is listed")
        .1
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Common {
    pub transport: Transport,
    pub io: Io,
    pub interface: Option<String>,
    pub cpus: Cpus,
    pub workers: Option<usize>,
    pub spin: bool,
    pub busy_poll: Option<Duration>,
    pub batch: Option<usize>,
    pub gso: Switch,
    pub gro: Switch,
    pub xdp_mode: XdpMode,
    pub zero_copy: Switch,
    pub qdisc_bypass: Switch,
    /// `None` for the automatic choice.
    pub congestion: Option<String>,
    pub priority: Option<u32>,
}

impl Common {
    /// The datapath's options, checked. `framing` applies over TCP, and `batch` unless the user
    /// chose one.
    pub(crate) fn options(&self, framing: Framing, batch: usize) -> Result<Options> {
        let batch = self.batch.unwrap_or(batch);
        let mut options = open::resolve(&Options {
            io: paired(&DATAPATHS, self.io),
            xdp_mode: paired(&XDP_MODES, self.xdp_mode),
            zero_copy: self.zero_copy != Switch::Off,
            qdisc_bypass: self.qdisc_bypass != Switch::Off,
            framing: (self.transport == Transport::Tcp).then_some(framing),
            interface: self.interface.clone(),
            batch,
            busy_poll: self.busy_poll.filter(|duration| !duration.is_zero()),
            gso: self.gso != Switch::Off,
            gro: self.gro != Switch::Off,
            congestion: self.congestion()?,
            priority: self.priority,
            ..Options::default()
        })?;
        if options.io == datapath::Io::Socket && self.transport == Transport::Udp {
            require!(
                self.batch.is_none_or(|batch| batch <= 1),
                "{IO} socket moves one datagram at a time. Drop {BATCH}, or use {IO} mmsg."
            );
            options.batch = 1;
        }
        self.check_switches(&options)?;
        Ok(options)
    }

    /// Refuses a switch that the datapath doesn't have.
    fn check_switches(&self, options: &Options) -> Result<()> {
        if self.gso == Switch::On || self.gro == Switch::On {
            require!(
                matches!(options.io, datapath::Io::Mmsg | datapath::Io::IoUring)
                    && options.batch > 1,
                "{GSO} on and {GRO} on need UDP, {IO} mmsg or io-uring, and a {BATCH} of more \
                 than 1."
            );
        }
        require!(
            self.xdp_mode == XdpMode::Auto || self.io.uses_xdp(),
            "{XDP_MODE} needs {IO} af-xdp or xdp."
        );
        require!(
            self.zero_copy != Switch::On || self.io == Io::AfXdp,
            "{ZERO_COPY} needs {IO} af-xdp."
        );
        match self.qdisc_bypass {
            Switch::On => require!(self.io.is_bypass(), "{QDISC_BYPASS} needs {IO} af-packet."),
            Switch::Off => require!(
                !self.io.uses_xdp(),
                "XDP has no way through the qdisc: use {IO} af-packet."
            ),
            Switch::Auto => {}
        }
        Ok(())
    }

    /// Whoever spins wants the last microsecond, and Reno does the least work for each ACK.
    fn congestion(&self) -> Result<Option<String>> {
        let name = self
            .congestion
            .as_deref()
            .map(|name| name.trim().to_lowercase());
        match (self.transport, name.as_deref()) {
            (Transport::Udp, None) | (Transport::Tcp, Some("system")) => Ok(None),
            (Transport::Udp, Some(_)) => Err(Error::invalid(format!("{CONGESTION} needs {TCP}."))),
            (Transport::Tcp, None | Some("auto")) => Ok(self.spin.then(|| "reno".into())),
            (Transport::Tcp, Some(name)) => Ok(Some(name.into())),
        }
    }

    pub(crate) fn pinning(&self) -> Pinning {
        match &self.cpus {
            Cpus::Auto => Pinning::Allowed,
            Cpus::None => Pinning::None,
            Cpus::List(cpus) => Pinning::To(cpus.clone()),
        }
    }

    pub(crate) fn setup(&self, options: &Options, report: &Report) -> DatapathSetup {
        let has_workers = self.io != Io::Xdp;
        DatapathSetup {
            spin: self.spin && has_workers,
            busy_poll_ns: options.busy_poll.filter(|_| has_workers).map(nanos),
            batch: has_workers.then_some(options.batch),
            gso: report.gso,
            gro: report.gro,
            interface: options.interface.clone(),
            receive_buffer_bytes: report.receive_buffer_bytes,
            congestion: report.congestion.clone(),
            xdp_mode: report
                .xdp_mode
                .map(|mode| paired(&XDP_MODES.map(|(name, mode)| (mode, name)), mode)),
            zero_copy: report.zero_copy,
            qdisc_bypass: report.qdisc_bypass,
            queues: report.queues,
            priority: self.priority,
        }
    }

    /// Says where something that the user asked for had no effect.
    pub(crate) fn notes(&self, report: &Report, had_traffic: bool) -> Vec<String> {
        let mut notes = Vec::new();
        if self.busy_poll.is_some_and(|duration| !duration.is_zero())
            && had_traffic
            && !report.can_busy_poll
        {
            notes.push(format!(
                "{BUSY_POLL} had no effect: the packets came from a device with no queue to poll, \
                 such as loopback or a plain veth."
            ));
        }
        for (name, wanted, ran) in [
            ("UDP GSO", self.gso, report.gso),
            ("UDP GRO", self.gro, report.gro),
            ("Zero-copy", self.zero_copy, report.zero_copy == Some(true)),
        ] {
            if wanted == Switch::On && !ran {
                notes.push(format!("{name} was off: this kernel or device refused it."));
            }
        }
        notes
    }
}

pub(crate) fn io_name(io: datapath::Io) -> Io {
    paired(&DATAPATHS.map(|(name, io)| (io, name)), io)
}

/// `None` on a datapath that has no rings.
pub(crate) fn rings(report: &Report) -> Option<Breakdown> {
    if report.rings.is_empty() {
        return None;
    }
    let rings = report.rings.iter();
    Some(
        rings
            .map(|(name, count)| (name.to_string(), *count))
            .collect(),
    )
}

/// The reports of all workers as one.
pub(crate) fn merged<'a>(mut reports: impl Iterator<Item = &'a Report>) -> Option<Report> {
    let mut all = reports.next()?.clone();
    reports.for_each(|report| all.merge(report));
    Some(all)
}

pub(crate) fn breakdown(reasons: &Reasons) -> Breakdown {
    reasons
        .iter()
        .map(|(reason, count)| (reason.to_owned(), count))
        .collect()
}
