//! What the user asked of `serve`.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{
    IO, IP_ID_SHORTCUT, KEEP_DSCP, MAX_REPLY, PEER_SOCKET, PROTOCOL, SPIN, STALL_TIMEOUT, TCP,
    WORK, WORKERS,
};
use shortwire_base::{Error, Result, require};
use shortwire_datapath::Options;
use shortwire_datapath::stream::{Framing, MAX_MESSAGE};
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::{Io, Steer, Switch, Transport};
use shortwire_protocols::{Protocol, native, sockperf};

use crate::Family;
use crate::common::Common;

/// A worker can't be stopped in the middle of a request.
const MAX_WORK: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub common: Common,
    pub protocol: Protocol,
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

    fn framing(&self) -> Result<Framing> {
        match self.protocol {
            Protocol::Native => Ok(native::FRAMING),
            Protocol::Echo => Ok(Framing::Any),
            Protocol::Sockperf => Ok(sockperf::FRAMING),
            other => Err(Error::invalid(format!(
                "shortwire has no {} server: {PROTOCOL} {other} is for measuring yours. It serves \
                 native, echo and sockperf.",
                other.name().to_uppercase()
            ))),
        }
    }

    fn is_tcp(&self) -> bool {
        self.common.transport == Transport::Tcp
    }

    fn check_combinations(&self) -> Result<()> {
        let common = &self.common;
        require!(self.work <= MAX_WORK, "{WORK} can be 1s at most.");
        if let Some(max_reply) = self.max_reply {
            require!(
                self.protocol == Protocol::Native,
                "{MAX_REPLY} needs {PROTOCOL} native: other replies are as long as their requests."
            );
            require!(max_reply <= MAX_MESSAGE, "{MAX_REPLY} can be 1MiB at most.");
        }
        if let Some(timeout) = self.stall_timeout {
            require!(
                self.is_tcp(),
                "{STALL_TIMEOUT} applies to connections, so it needs {TCP}."
            );
            require!(
                timeout >= Duration::from_millis(1),
                "{STALL_TIMEOUT} must be at least 1ms."
            );
        }
        if common.io == Io::Xdp {
            require!(
                self.keep_dscp != Switch::Off,
                "xdp always keeps the DSCP: drop {KEEP_DSCP}."
            );
            require!(
                self.work.is_zero(),
                "{WORK} needs a worker to keep busy, and xdp has none: use {IO} af-xdp."
            );
        }
        let is_group = self
            .listen
            .host
            .parse::<IpAddr>()
            .is_ok_and(|ip| ip.is_multicast());
        let shares_a_socket =
            self.steer == Steer::Shared || (is_group && common.workers != Some(1));
        if shares_a_socket && !self.is_tcp() && common.priority.is_some() {
            require!(
                self.keep_dscp == Switch::Off,
                "workers that share a socket can't keep both a priority and each DSCP. Use \
                 {WORKERS} 1, or {KEEP_DSCP} off."
            );
        }
        if self.ip_id_shortcut == Switch::On {
            require!(
                !self.is_tcp() && !common.io.is_bypass(),
                "{IP_ID_SHORTCUT} applies only to UDP on kernel sockets."
            );
        }
        Ok(())
    }

    pub(super) fn options(&self) -> Result<Options> {
        let framing = self.framing()?;
        self.check_combinations()?;
        // In a batch, each reply would wait for the work on all the others.
        let batch = if self.work.is_zero() {
            Options::default().batch
        } else {
            1
        };
        let options = self.common.options(framing, batch)?;

        let is_on_sockets = matches!(self.common.io, Io::Auto | Io::Socket | Io::Mmsg);
        let can_have_peer_socket = self.common.spin && is_on_sockets && !self.is_tcp();
        require!(
            can_have_peer_socket || self.peer_socket != Switch::On,
            "{PEER_SOCKET} needs UDP, {SPIN}, and {IO} socket or mmsg."
        );
        Ok(Options {
            tos: self.keep_dscp != Switch::Off,
            breaks_echo_loops: self.protocol == Protocol::Echo && !self.is_tcp(),
            ip_id_shortcut: self.ip_id_shortcut != Switch::Off,
            peer_socket: can_have_peer_socket && self.peer_socket != Switch::Off,
            stall_timeout: self.stall_timeout.unwrap_or(options.stall_timeout),
            ..options
        })
    }

    pub(super) fn address(&self) -> Result<SocketAddr> {
        let port = self.listen.port.unwrap_or(self.protocol.facts().port);
        match self.listen.host.as_str() {
            "" => Ok((Ipv6Addr::UNSPECIFIED, port).into()),
            host => crate::resolve(host, port, Family::Any),
        }
    }
}
