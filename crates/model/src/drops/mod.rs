//! What `doctor`'s probes see, and which of the kernel's drops do harm.

mod reasons;

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use reasons::explain;

use crate::names::Transport;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KernelDrop {
    /// The kernel's name for it, such as `NO_SOCKET`.
    pub reason: String,
    pub meaning: Option<String>,
    /// The kernel function that dropped it.
    pub place: Option<String>,
    /// If not, it was a reply.
    pub is_request: bool,
    /// Whether nobody misses such a packet, as with a TCP segment that came twice.
    #[serde(default)]
    pub is_routine: bool,
    pub count: u64,
}

/// Why packets are lost. Each reason and each counter of the kernel belongs to one, so nothing
/// counts twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// Nobody misses the packet.
    Routine,
    /// Routine, unless the packet was for one of our own addresses.
    Stray,
    Device,
    Backlog,
    Xdp,
    TcIngress,
    WrongMac,
    Malformed,
    SourceValidation,
    NotForwarded,
    NoRoute,
    Reassembly,
    Firewall,
    /// NFQUEUE.
    Queue,
    Ipsec,
    UnknownProtocol,
    Checksum,
    NoListener,
    SocketFilter,
    ReceiveBuffer,
    AcceptQueue,
    TcpBuffer,
    TcpAuthentication,
    Memory,
    TooBig,
    Neighbour,
    NeighbourTable,
    TcEgress,
    Qdisc,
    /// It does harm, and no counter has it.
    Other,
}

/// What a dropped packet was, in the order of `enum traffic` in the probes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Traffic {
    /// ARP, ICMP, routing protocols, and whatever is not IP.
    Control,
    #[default]
    Udp,
    /// From a well-known port to a client's.
    UdpReply,
    /// Or broadcast.
    UdpMulticast,
    TcpOpening,
    TcpData,
    TcpEmpty,
    OtherIp,
}

impl Traffic {
    pub fn is_udp(self) -> bool {
        matches!(self, Self::Udp | Self::UdpReply | Self::UdpMulticast)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TracedDrop {
    pub reason: String,
    /// The kernel function.
    pub place: Option<String>,
    pub traffic: Traffic,
    pub is_incoming: bool,
    /// Whether it was for one of the namespace's own addresses.
    pub is_ours: bool,
    /// Whether it was the container's packet, dropped by the host around it.
    pub is_outer: bool,
    pub count: u64,
}

impl TracedDrop {
    pub fn meaning(&self) -> Option<&'static str> {
        explain(&self.reason, self.place.as_deref()).1
    }

    /// Never [`Cause::Stray`].
    pub fn cause(&self) -> Cause {
        use Cause::*;
        let cause = explain(&self.reason, self.place.as_deref()).0;
        // The counters of these include every kind of packet.
        let is_on_every_path = matches!(
            cause,
            Backlog | TcIngress | TcEgress | Qdisc | Firewall | Queue
        );
        let harms_multicast = matches!(
            cause,
            Device | Checksum | ReceiveBuffer | Memory | SourceValidation
        );
        match (self.traffic, cause) {
            _ if is_on_every_path => cause,
            (Traffic::Control, _) => Routine,
            (Traffic::UdpMulticast, _) if !harms_multicast => Routine,
            // The last segments of a connection often come after its end.
            (Traffic::TcpData | Traffic::TcpEmpty, NoListener) => Routine,
            (_, Stray | WrongMac) if !self.is_ours => Routine,
            (_, Stray) => Other,
            _ => cause,
        }
    }
}

/// Requests that were turned away from one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortDrops {
    /// If not, no socket had the port.
    pub by_firewall: bool,
    pub transport: Transport,
    pub port: u16,
    pub count: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traced {
    pub drops: Vec<TracedDrop>,
    pub ports: Vec<PortDrops>,
}

/// Where a UDP flow was seen, in the order of `enum sighting` in the probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Sighting {
    Received,
    Sent,
    /// Dropped, since its next hop did not answer.
    NoNeighbour,
    /// Quoted in an ICMP "unreachable".
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub sighting: Sighting,
    pub packets: u64,
}

/// A conntrack entry that sends a UDP flow to another address than the one asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Translation {
    pub client: SocketAddr,
    pub asked: SocketAddr,
    pub backend: SocketAddr,
    /// The client as the backend sees it.
    pub sender: SocketAddr,
    /// Whether it has ever had a reply.
    pub was_answered: bool,
    /// Whether the entry is in the host around a container.
    pub is_outer: bool,
}

/// The UDP flows at the start of a sample, and how NAT treats the busiest of those that got no
/// reply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flows {
    pub seen: Vec<Flow>,
    pub translations: Vec<Translation>,
}
