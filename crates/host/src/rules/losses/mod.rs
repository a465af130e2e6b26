//! The rules about lost packets. `accounting` says how many each cause has lost, and these put it
//! into words.

mod conntrack;
mod delivery;
mod devices;
mod firewall;
mod flows;
mod nic;
mod others;
mod routing;

use shortwire_model::doctor::Severity;
use shortwire_model::drops::Cause;
use shortwire_model::snapshot::Socket;

use super::{Rule, few, need, need_two};
use crate::case::{Case, process_name, socket_name};

/// In path order, after the faults that show as losses elsewhere.
pub static RULES: [&Rule; 19] = [
    &flows::STALE_NAT,
    &flows::WRONG_ADDRESS,
    &routing::NEIGHBOUR,
    &nic::NIC,
    &nic::ALLOWANCE,
    &devices::BACKLOG,
    &routing::WRONG_MAC,
    &routing::REASSEMBLY,
    &routing::FORWARDING,
    &firewall::FIREWALL,
    &firewall::QUEUE,
    &conntrack::FULL,
    &conntrack::NAT,
    &delivery::NO_LISTENER,
    &delivery::RECEIVE_BUFFER,
    &delivery::SEND_BUFFER,
    &devices::QDISC,
    &others::OTHER,
    &others::UNEXPLAINED,
];

/// Lost packets, beside the traffic that they were part of.
#[derive(Clone, Copy)]
struct Loss {
    packets: u64,
    traffic: Option<u64>,
}

impl Loss {
    fn incoming(case: &Case<'_>, packets: u64) -> Self {
        Self {
            packets,
            traffic: case.traffic(true),
        }
    }

    /// What is lost on the way out is not in the interfaces' counts.
    fn outgoing(case: &Case<'_>, packets: u64) -> Self {
        Self {
            packets,
            traffic: case.traffic(false).map(|sent| sent.saturating_add(packets)),
        }
    }

    /// For a cause that works in both directions.
    fn of(case: &Case<'_>, cause: Cause, packets: u64) -> Self {
        let outgoing = case.traced_where(cause, |drop| !drop.is_incoming);
        if outgoing > packets / 2 {
            Self::outgoing(case, packets)
        } else {
            Self::incoming(case, packets)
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

/// Two samples that have this counter. Around a container the probes stand in for the counters.
fn need_counter(case: &Case<'_>, name: &str) -> super::Checked {
    need_two(case)?;
    if case.is_outer {
        return case
            .probes()
            .map(drop)
            .ok_or_else(|| case.why_no_probes().into());
    }
    need(case.counter(name), case.now, "protocol counters").map(drop)
}

/// A command that raises `sysctl`.
fn doubled(case: &Case<'_>, sysctl: &str, at_least: u64) -> String {
    match case.now.sysctls.get(sysctl) {
        Some(value) => format!(
            "`sysctl -w {sysctl}={}`",
            value.saturating_mul(2).max(at_least)
        ),
        // Any number might be lower than what it has. A container does not see the host's.
        None => format!("`sysctl -w {sysctl}=N` on the host, with twice its present value,"),
    }
}

/// `UDP 0.0.0.0:53 of nsd (pid 7)`.
fn owned_name(case: &Case<'_>, socket: &Socket) -> String {
    let owners: Vec<String> = case.owners(socket).map(process_name).collect();
    match owners.is_empty() {
        true => socket_name(socket),
        false => format!("{} of {}", socket_name(socket), few(&owners, ", ")),
    }
}

/// The same, with the size of one of its buffers where that is known.
fn name_with_buffer(case: &Case<'_>, socket: &Socket, bytes: Option<u64>) -> String {
    let buffer = bytes.map(|bytes| format!(", whose buffer holds {}", super::some(bytes, "byte")));
    owned_name(case, socket) + &buffer.unwrap_or_default()
}

/// The UDP sockets whose send buffer was at least half full in either sample, fullest first.
fn blocked_senders<'a>(case: &Case<'a>) -> Vec<&'a Socket> {
    let default_bytes = case.now.sysctls.get("net.core.wmem_default").copied();
    let is_blocked = |socket: &&Socket| {
        let bytes = socket.send_buffer_bytes.or(default_bytes);
        case.unsent(socket) > 0 && bytes.is_some_and(|bytes| case.unsent(socket) >= bytes / 2)
    };
    let mut sockets: Vec<&Socket> = case
        .now
        .sockets
        .iter()
        .flatten()
        .filter(is_blocked)
        .collect();
    sockets.sort_by_key(|socket| std::cmp::Reverse(case.unsent(socket)));
    sockets
}

/// The UDP socket that has this port, if there is one.
fn udp_socket_on<'a>(case: &Case<'a>, port: u16) -> Option<&'a Socket> {
    let has_port = |socket: &&Socket| socket.address.is_some_and(|address| address.port() == port);
    case.now
        .sockets
        .iter()
        .flatten()
        .filter(|socket| socket.drops.is_some())
        .find(has_port)
}
