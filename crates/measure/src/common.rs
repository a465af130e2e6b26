//! What the server and the client have in common: their settings, and how those reach the datapath and documents.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use shortwire_datapath::stream::Framing;
use shortwire_datapath::{self as datapath, Error, Options, Reasons, Report, Result, open};
use shortwire_engine::internal::Pinning;
use shortwire_model::names::{Io, Protocol, Switch, Transport};
use shortwire_model::units::Cpus;
use shortwire_model::{Breakdown, Host};
use shortwire_sys::clock;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Common {
    pub transport: Transport,
    pub protocol: Protocol,
    pub io: Io,
    pub interface: Option<String>,
    pub cpus: Cpus,
    pub workers: Option<usize>,
    pub spin: bool,
    pub busy_poll: Option<Duration>,
    pub batch: Option<usize>,
    pub gso: Switch,
    pub gro: Switch,
    /// `None` for the automatic choice.
    pub congestion: Option<String>,
}

impl Common {
    /// The datapath's options, checked. `framing` applies over TCP, and `batch` unless the user chose one.
    pub(crate) fn options(&self, framing: Framing, batch: usize) -> Result<Options> {
        let batch = self.batch.unwrap_or(batch);
        let wants_offload = self.gso == Switch::On || self.gro == Switch::On;
        let mut options = open::resolve(&Options {
            io: match self.io {
                Io::Auto => datapath::Io::Auto,
                Io::Socket => datapath::Io::Socket,
                Io::Mmsg => datapath::Io::Mmsg,
            },
            framing: (self.transport == Transport::Tcp).then_some(framing),
            interface: self.interface.clone(),
            batch,
            busy_poll: self.busy_poll.filter(|duration| !duration.is_zero()),
            gso: self.gso != Switch::Off,
            gro: self.gro != Switch::Off,
            congestion: self.congestion()?,
            ..Options::default()
        })?;
        if options.io == datapath::Io::Socket && self.transport == Transport::Udp {
            if self.batch.is_some_and(|batch| batch > 1) {
                return Err(Error::invalid(
                    "--io socket moves one datagram at a time. Drop --batch, or use --io mmsg.",
                ));
            }
            options.batch = 1;
        }
        if wants_offload && (options.io != datapath::Io::Mmsg || options.batch == 1) {
            return Err(Error::invalid(
                "--gso on and --gro on need UDP, --io mmsg and a --batch of more than 1.",
            ));
        }
        Ok(options)
    }

    /// Whoever spins wants the last microsecond, and Reno does the least work for each ACK.
    fn congestion(&self) -> Result<Option<String>> {
        match (self.transport, self.congestion.as_deref().map(|name| name.trim().to_lowercase()).as_deref()) {
            (Transport::Udp, None) | (Transport::Tcp, Some("system")) => Ok(None),
            (Transport::Udp, Some(_)) => Err(Error::invalid("--congestion needs --tcp.")),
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

    /// Says where something that the user asked for had no effect.
    pub(crate) fn notes(&self, report: &Report, had_traffic: bool) -> Vec<String> {
        let mut notes = Vec::new();
        if self.busy_poll.is_some_and(|duration| !duration.is_zero()) && had_traffic && !report.can_busy_poll
        {
            notes.push("--busy-poll had no effect: the packets came from a device with no queue to poll, such as loopback or a plain veth.".into());
        }
        for (name, wanted, ran) in [("GSO", self.gso, report.gso), ("GRO", self.gro, report.gro)] {
            if wanted == Switch::On && !ran {
                notes.push(format!("UDP {name} was off: this kernel or device refused it."));
            }
        }
        notes
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Any,
    V4,
    V6,
}

/// The first address of `host` in `family`.
pub fn resolve(host: &str, port: u16, family: Family) -> Result<SocketAddr> {
    let mut addresses = (host, port).to_socket_addrs().map_err(|cause| {
        Error::cannot(format_args!("resolve {host:?}"), &cause, "Check the spelling, or give an IP address.")
    })?;
    let version = if family == Family::V4 { 4 } else { 6 };
    addresses
        .find(|address| family == Family::Any || address.is_ipv4() == (family == Family::V4))
        .ok_or_else(|| Error::invalid(format!("{host} has no IPv{version} address. Drop --ipv{version}.")))
}

pub(crate) fn io_name(io: datapath::Io) -> Io {
    match io {
        datapath::Io::Auto => Io::Auto,
        datapath::Io::Socket => Io::Socket,
        datapath::Io::Mmsg => Io::Mmsg,
    }
}

pub(crate) fn breakdown(reasons: &Reasons) -> Breakdown {
    reasons.iter().map(|(reason, count)| (reason.to_owned(), count)).collect()
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

pub(crate) fn this_host() -> Host {
    Host {
        shortwire: env!("CARGO_PKG_VERSION").into(),
        kernel: shortwire_sys::kernel_release(),
        clock: "CLOCK_MONOTONIC".into(),
        clock_source: clock::source(),
    }
}
