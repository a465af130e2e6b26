//! The rules about lost packets. `accounting` says how many each cause has lost, and these put it
//! into words.

pub mod allowance;
pub mod conntrack;
pub mod delivery;
pub mod devices;
pub mod firewall;
pub mod flows;
pub mod nfqueue;
pub mod nic;
pub mod others;
pub mod routing;

use shortwire_model::doctor::Severity;
use shortwire_model::drops::Cause;
use shortwire_model::snapshot::Socket;

use super::{first_few, need, need_two, plural};
use crate::delta::{HostDelta, process_name, socket_name};

/// Lost packets, beside the traffic that they were part of.
#[derive(Clone, Copy)]
struct Loss {
    packets: u64,
    traffic: Option<u64>,
}

impl Loss {
    fn incoming(delta: &HostDelta<'_>, packets: u64) -> Self {
        Self {
            packets,
            traffic: delta.traffic(true),
        }
    }

    /// What is lost on the way out is not in the interfaces' counts.
    fn outgoing(delta: &HostDelta<'_>, packets: u64) -> Self {
        Self {
            packets,
            traffic: delta
                .traffic(false)
                .map(|sent| sent.saturating_add(packets)),
        }
    }

    /// For a cause that works in both directions.
    fn of(delta: &HostDelta<'_>, cause: Cause, packets: u64) -> Self {
        let outgoing = delta.traced_where(cause, |drop| !drop.is_incoming);
        if outgoing > packets / 2 {
            Self::outgoing(delta, packets)
        } else {
            Self::incoming(delta, packets)
        }
    }

    /// For packets that were surely wanted.
    fn severity(self) -> Severity {
        let is_large = self.packets >= 100
            && self
                .traffic
                .is_some_and(|traffic| self.packets >= traffic / 100);
        if is_large {
            Severity::Critical
        } else {
            Severity::Warning
        }
    }

    /// For packets that may have been strays: any host on a network gets a few of those.
    fn severity_beyond_strays(self) -> Severity {
        let is_few = self.packets < 5
            || self
                .traffic
                .is_some_and(|traffic| self.packets < traffic / 1000);
        if is_few {
            Severity::Info
        } else {
            self.severity()
        }
    }
}

/// Fails unless there are two samples that have this counter. On the host around a container, the
/// probes are needed instead.
fn need_counter(delta: &HostDelta<'_>, name: &str) -> super::Checked {
    need_two(delta)?;
    if !delta.is_outer {
        need(delta.counter(name), delta.now, "protocol counters")?;
    } else if delta.probes().is_none() {
        return Err(delta.why_no_probes().into());
    }
    Ok(())
}

/// A command that raises `sysctl`.
fn doubled(delta: &HostDelta<'_>, sysctl: &str, at_least: u64) -> String {
    match delta.now.sysctls.get(sysctl) {
        Some(value) => format!(
            "`sysctl -w {sysctl}={}`",
            value.saturating_mul(2).max(at_least)
        ),
        // The value is unknown, as the host's is in a container, so any number that we name might
        // lower it.
        None => format!("`sysctl -w {sysctl}=N` on the host, with twice its present value,"),
    }
}

/// `UDP 0.0.0.0:53 of nsd (pid 7)`.
fn owned_name(delta: &HostDelta<'_>, socket: &Socket) -> String {
    let owners: Vec<String> = delta.owners(socket).map(process_name).collect();
    if owners.is_empty() {
        return socket_name(socket);
    }
    format!("{} of {}", socket_name(socket), first_few(&owners, ", "))
}

/// The same, with the size of one of its buffers where that is known.
fn name_with_buffer(delta: &HostDelta<'_>, socket: &Socket, bytes: Option<u64>) -> String {
    let name = owned_name(delta, socket);
    match bytes {
        Some(bytes) => format!("{name}, whose buffer holds {}", plural(bytes, "byte")),
        None => name,
    }
}

/// The UDP sockets whose send buffer was at least half full in either sample, fullest first.
fn blocked_senders<'a>(delta: &HostDelta<'a>) -> Vec<&'a Socket> {
    let default_bytes = delta.now.sysctls.get("net.core.wmem_default").copied();
    let is_blocked = |socket: &&Socket| {
        let bytes = socket.send_buffer_bytes.or(default_bytes);
        delta.unsent(socket) > 0 && bytes.is_some_and(|bytes| delta.unsent(socket) >= bytes / 2)
    };
    let mut sockets: Vec<&Socket> = delta.sockets().filter(is_blocked).collect();
    sockets.sort_by_key(|socket| std::cmp::Reverse(delta.unsent(socket)));
    sockets
}

/// The UDP socket that has this port, if there is one.
fn udp_socket_on<'a>(delta: &HostDelta<'a>, port: u16) -> Option<&'a Socket> {
    let has_port = |socket: &&Socket| socket.address.is_some_and(|address| address.port() == port);
    delta
        .sockets()
        .filter(|socket| socket.drops.is_some())
        .find(has_port)
}
