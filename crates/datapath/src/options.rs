//! What a caller can ask of a datapath.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::stream::Framing;
use crate::stream::session::Sessions;

/// The largest UDP payload, which only IPv6 reaches.
pub const MAX_DATAGRAM: usize = 65_527;
/// The most messages that `sendmmsg` takes (`UIO_MAXIOV`).
pub const MAX_BATCH: usize = 1024;

/// The rest of a TOS byte is ECN, which each direction has for itself.
pub const DSCP_BITS: u8 = 0xfc;

/// The largest UDP payload that can be sent to `peer`.
pub fn max_udp_payload(peer: SocketAddr) -> usize {
    if peer.ip().to_canonical().is_ipv4() {
        MAX_DATAGRAM - 20
    } else {
        MAX_DATAGRAM
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    /// The fastest that needs no privilege and bypasses no firewall.
    #[default]
    Auto,
    /// One system call for each message.
    Socket,
    /// `recvmmsg` and `sendmmsg`, with GSO and GRO.
    Mmsg,
    IoUring,
    AfPacket,
    AfXdp,
    /// A server inside the kernel: see [`crate::Reflector`].
    Xdp,
}

/// Where an XDP program runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum XdpMode {
    /// Native where the driver has it. On veth, whichever is faster and safe.
    #[default]
    Auto,
    /// In the driver.
    Native,
    /// In the kernel's own receive path, with any driver.
    Generic,
}

impl XdpMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Native => "native",
            Self::Generic => "generic",
        }
    }
}

impl Io {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Socket => "socket",
            Self::Mmsg => "mmsg",
            Self::IoUring => "io-uring",
            Self::AfPacket => "af-packet",
            Self::AfXdp => "af-xdp",
            Self::Xdp => "xdp",
        }
    }

    /// Whether it goes past the kernel's UDP stack, and so past the firewall.
    pub fn is_bypass(self) -> bool {
        matches!(self, Self::AfPacket | Self::AfXdp | Self::Xdp)
    }
}

/// How requests are divided among a server's workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Steer {
    /// All workers read one socket.
    Shared,
    /// A socket each, chosen by a hash of the addresses and ports.
    #[default]
    Hash,
    /// A socket each, chosen by the CPU that received the packet.
    Cpu,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub io: Io,
    /// Lets a client on `Mmsg` take io_uring instead, where it has that.
    pub prefers_ring: bool,
    /// Set for TCP, and `None` for UDP.
    pub framing: Option<Framing>,
    pub interface: Option<String>,
    /// The most messages to receive or send in one go.
    pub batch: usize,
    pub busy_poll: Option<Duration>,
    pub gso: bool,
    pub gro: bool,
    /// A server may leave GRO off until requests queue up.
    pub defers_gro: bool,
    /// Lets a UDP server skip the kernel's shared IP ID counter.
    pub ip_id_shortcut: bool,
    /// Lets a sole UDP worker connect a second socket to a peer that sends alone. That worker must
    /// spin.
    pub peer_socket: bool,
    /// Whether to ask the kernel for each message's receive stamp.
    pub timestamps: bool,
    /// Whether to learn each request's TOS, whose DSCP its reply then keeps.
    pub tos: bool,
    /// Whether a UDP server marks its replies, and drops what has that mark.
    pub breaks_echo_loops: bool,
    /// The TOS of a client's requests.
    pub request_tos: u8,
    /// `SO_PRIORITY`, which picks the band or class of this host's qdisc.
    pub priority: Option<u32>,
    /// How many routers a request to a multicast group may cross, plus one.
    pub multicast_ttl: u8,
    pub xdp_mode: XdpMode,
    /// Whether `af-xdp` uses zero-copy where the driver has it.
    pub zero_copy: bool,
    /// Whether `af-packet` hands frames straight to the driver.
    pub qdisc_bypass: bool,
    /// The TCP congestion control, where it is not to be the host's default.
    pub congestion: Option<String>,
    /// How long a TCP server lets a connection hold part of a message, or replies that it doesn't
    /// read.
    pub stall_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            io: Io::Auto,
            prefers_ring: false,
            framing: None,
            interface: None,
            batch: 64,
            busy_poll: None,
            gso: true,
            gro: true,
            defers_gro: true,
            ip_id_shortcut: true,
            peer_socket: false,
            timestamps: false,
            tos: false,
            breaks_echo_loops: false,
            request_tos: 0,
            priority: None,
            multicast_ttl: 1,
            xdp_mode: XdpMode::Auto,
            zero_copy: true,
            qdisc_bypass: true,
            congestion: None,
            stall_timeout: Duration::from_secs(10),
        }
    }
}

impl Options {
    /// Whether each datagram must come with control messages, on any address.
    pub(crate) fn needs_ancillary(&self) -> bool {
        self.tos || self.timestamps || self.breaks_echo_loops
    }
}

/// Where a server listens.
#[derive(Clone, Debug)]
pub struct Listen {
    /// `[::]` takes IPv4 too, and falls back to `0.0.0.0` on a host without IPv6.
    pub address: SocketAddr,
    /// One entry for each worker: the CPU that it is pinned to, if any.
    pub cpus: Vec<Option<usize>>,
    pub steer: Steer,
}

impl Listen {
    /// The CPUs of the workers that are pinned, in worker order.
    pub(crate) fn pinned_cpus(&self) -> Vec<usize> {
        self.cpus.iter().flatten().copied().collect()
    }
}

/// The flows of one client worker.
#[derive(Clone, Debug)]
pub struct Flows {
    pub target: SocketAddr,
    pub count: usize,
    /// The source port of the first flow, which the others follow. `None` takes any that are free.
    pub first_port: Option<u16>,
    /// The source addresses, which the flows take in turn. With none, the kernel picks one.
    pub sources: Vec<IpAddr>,
    /// The longest request or reply to expect.
    pub largest_message: usize,
    pub connect_timeout: Duration,
    /// After this long, a request has been counted as lost.
    pub request_timeout: Duration,
    /// A hint that a good share of the flows will have a request in flight at all times.
    pub are_busy: bool,
    /// How many replies may be waiting to be read at once. `None` if that is not known.
    pub most_in_flight: Option<usize>,
    /// Each flow's share of the window, if there is one.
    pub depth: Option<usize>,
    pub reuse: Reuse,
    /// Set if TCP connections need TLS or a login.
    pub sessions: Option<Arc<dyn Sessions>>,
}

/// How many requests a TCP connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Unlimited,
    /// This many. The next connection is made before it is needed.
    UpTo(u64),
    /// One, for which it is made. So the request waits for the handshake.
    Never,
}

impl Flows {
    /// One flow to `target`, with nothing special about it.
    pub fn to(target: SocketAddr, largest_message: usize, timeout: Duration) -> Self {
        Self {
            target,
            count: 1,
            first_port: None,
            sources: Vec::new(),
            largest_message,
            connect_timeout: timeout,
            request_timeout: timeout,
            are_busy: false,
            most_in_flight: None,
            depth: None,
            reuse: Reuse::Unlimited,
            sessions: None,
        }
    }

    /// What a flow binds to. The address or the port is zero where any will do.
    pub(crate) fn source(&self, flow: usize) -> SocketAddr {
        let ip = match (self.sources.len(), self.target) {
            (0, SocketAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            (0, SocketAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            (count, _) => self.sources[flow % count],
        };
        SocketAddr::new(ip, self.first_port.map_or(0, |first| first + flow as u16))
    }
}
