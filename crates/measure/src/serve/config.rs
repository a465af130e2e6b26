//! What the user asked of `serve`.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::{Error, Result};
use shortwire_datapath::Options;
use shortwire_datapath::stream::{Framing, MAX_MESSAGE};
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::{Io, Protocol, Steer, Switch, Transport};

use crate::Family;
use crate::common::Common;
use crate::protocol::{native, sockperf};

/// A worker can't be stopped in the middle of a request.
const MAX_WORK: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub common: Common,
    /// An empty host means all addresses, and no port the protocol's own.
    pub listen: Endpoint,
    pub steer: Steer,
    pub work: Duration,
    pub max_reply: Option<usize>,
    pub ip_id_shortcut: Switch,
    pub peer_socket: Switch,
    pub keep_dscp: Switch,
    pub stall_timeout: Option<Duration>,
}

impl Config {
    /// Finds what is wrong with the settings on any host.
    pub fn check(&self) -> Result<()> {
        self.options().map(drop)
    }

    pub(super) fn options(&self) -> Result<Options> {
        let Common { protocol, transport, .. } = self.common;
        let framing = match protocol {
            Protocol::Native => native::FRAMING,
            Protocol::Echo => Framing::Any,
            Protocol::Sockperf => sockperf::FRAMING,
            other => {
                return Err(Error::invalid(format!(
                    "shortwire has no {} server: --protocol {other} is for measuring yours. It serves native, echo and sockperf.",
                    other.to_string().to_uppercase()
                )));
            }
        };
        let is_tcp = transport == Transport::Tcp;
        let is_group = self.listen.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_multicast());
        crate::refuse(&[
            (self.work > MAX_WORK, "--work can be 1s at most."),
            (
                self.max_reply.is_some() && protocol != Protocol::Native,
                "--max-reply needs --protocol native: other replies are as long as their requests.",
            ),
            (self.max_reply > Some(MAX_MESSAGE), "--max-reply can be 1MiB at most."),
            (
                self.stall_timeout.is_some() && !is_tcp,
                "--stall-timeout applies to connections, so it needs --tcp.",
            ),
            (
                self.stall_timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)),
                "--stall-timeout must be at least 1ms.",
            ),
            (
                self.keep_dscp == Switch::Off && self.common.io == Io::Xdp,
                "xdp always keeps the DSCP: drop --keep-dscp.",
            ),
            (
                self.common.priority.is_some()
                    && (self.steer == Steer::Shared || (is_group && self.common.workers != Some(1)))
                    && !is_tcp
                    && self.keep_dscp != Switch::Off,
                "workers that share a socket can't keep both a priority and each DSCP. Use --workers 1, or --keep-dscp off.",
            ),
            (
                self.ip_id_shortcut == Switch::On && (is_tcp || self.common.io.is_bypass()),
                "--ip-id-shortcut applies only to UDP on kernel sockets.",
            ),
            (
                !self.work.is_zero() && self.common.io == Io::Xdp,
                "--work needs a worker to keep busy, and xdp has none: use --io af-xdp.",
            ),
        ])?;
        // In a batch, each reply would wait for the work on all the others.
        let batch = if self.work.is_zero() { Options::default().batch } else { 1 };
        let options = self.common.options(framing, batch)?;
        let is_on_sockets = matches!(self.common.io, Io::Auto | Io::Socket | Io::Mmsg);
        let peer_socket = self.peer_socket != Switch::Off && self.common.spin && is_on_sockets && !is_tcp;
        crate::refuse(&[(
            self.peer_socket == Switch::On && !peer_socket,
            "--peer-socket needs UDP, --spin, and --io socket or mmsg.",
        )])?;
        Ok(Options {
            tos: self.keep_dscp != Switch::Off,
            breaks_echo_loops: protocol == Protocol::Echo && !is_tcp,
            defers_gro: self.common.gro != Switch::On,
            ip_id_shortcut: self.ip_id_shortcut != Switch::Off,
            peer_socket,
            stall_timeout: self.stall_timeout.unwrap_or(options.stall_timeout),
            ..options
        })
    }

    pub(super) fn address(&self) -> Result<SocketAddr> {
        let port = self.listen.port.unwrap_or(self.common.protocol.default_port());
        match self.listen.host.as_str() {
            "" => Ok((Ipv6Addr::UNSPECIFIED, port).into()),
            host => crate::resolve(host, port, Family::Any),
        }
    }
}
