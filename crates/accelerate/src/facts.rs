//! What the kernel says of a socket that the library has shown us.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, c_int};
use shortwire_preload::shared::{Slot, option};
use shortwire_sys::handover;
use shortwire_sys::sockopt::{self, IntOption};
use socket2::{Protocol, Socket};

/// Options that libc has no name for.
const SO_TIMESTAMP_NEW: c_int = 63;
const SO_TIMESTAMPING_NEW: c_int = 65;
const SO_RCVMARK: c_int = 75;
const SO_RCVPRIORITY: c_int = 82;
const IP_CHECKSUM: c_int = 23;

/// Those that the library follows.
const FOLLOWED: [(c_int, c_int, u32); 9] = [
    (SOL_IPV6, libc::IPV6_V6ONLY, option::IS_V6_ONLY),
    (SOL_IP, libc::IP_PKTINFO, option::V4_PACKET_INFO),
    (SOL_IP, libc::IP_RECVTOS, option::V4_TOS),
    (SOL_IP, libc::IP_RECVTTL, option::V4_TTL),
    (SOL_IPV6, libc::IPV6_RECVPKTINFO, option::V6_PACKET_INFO),
    (SOL_IPV6, libc::IPV6_RECVTCLASS, option::V6_TOS),
    (SOL_IPV6, libc::IPV6_RECVHOPLIMIT, option::V6_TTL),
    (SOL_SOCKET, libc::SO_TIMESTAMP, option::STAMP_US),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS, option::STAMP_NS),
];

/// Those that change what a read gives in a way that only the kernel knows.
const UNSUPPORTED: [(c_int, c_int, &str); 16] = [
    (SOL_SOCKET, libc::SO_TIMESTAMPING, "SO_TIMESTAMPING"),
    (SOL_SOCKET, SO_TIMESTAMPING_NEW, "SO_TIMESTAMPING"),
    (SOL_SOCKET, SO_TIMESTAMP_NEW, "SO_TIMESTAMP_NEW"),
    (SOL_SOCKET, SO_TIMESTAMP_NEW + 1, "SO_TIMESTAMPNS_NEW"),
    (SOL_SOCKET, SO_RCVMARK, "SO_RCVMARK"),
    (SOL_SOCKET, SO_RCVPRIORITY, "SO_RCVPRIORITY"),
    (SOL_IP, libc::IP_RECVORIGDSTADDR, "IP_RECVORIGDSTADDR"),
    (SOL_IP, libc::IP_PASSSEC, "IP_PASSSEC"),
    (SOL_IP, libc::IP_TRANSPARENT, "IP_TRANSPARENT"),
    (SOL_IP, IP_CHECKSUM, "IP_CHECKSUM"),
    (SOL_IPV6, libc::IPV6_RECVORIGDSTADDR, "IPV6_RECVORIGDSTADDR"),
    (SOL_IPV6, libc::IPV6_FLOWINFO, "IPV6_FLOWINFO"),
    (SOL_IPV6, libc::IPV6_2292PKTINFO, "IPV6_2292PKTINFO"),
    (SOL_IPV6, libc::IPV6_2292HOPLIMIT, "IPV6_2292HOPLIMIT"),
    (SOL_UDP, libc::UDP_ENCAP, "UDP_ENCAP"),
    (SOL_UDP, libc::UDP_NO_CHECK6_RX, "UDP_NO_CHECK6_RX"),
];

/// The same for what is sent: numbers, and then options that hold bytes.
const FOR_SENDING: [(c_int, c_int); 9] = [
    (SOL_SOCKET, libc::SO_MARK),
    (SOL_SOCKET, libc::SO_NO_CHECK),
    (SOL_SOCKET, libc::SO_DONTROUTE),
    (SOL_IP, libc::IP_UNICAST_IF),
    (SOL_IPV6, libc::IPV6_UNICAST_IF),
    (SOL_IPV6, libc::IPV6_FLOWINFO_SEND),
    (SOL_UDP, libc::UDP_CORK),
    (SOL_UDP, libc::UDP_SEGMENT),
    (SOL_UDP, libc::UDP_NO_CHECK6_TX),
];
const HEADERS_FOR_SENDING: [(c_int, c_int); 4] = [
    (SOL_IP, libc::IP_OPTIONS),
    (SOL_IPV6, libc::IPV6_HOPOPTS),
    (SOL_IPV6, libc::IPV6_DSTOPTS),
    (SOL_IPV6, libc::IPV6_RTHDR),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub inode: u64,
    pub cookie: u64,
    pub namespace: u64,
    /// As the program sees it, which may be a mapped address.
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
    /// The link that it is bound to, or 0.
    pub link_index: u32,
    pub shares_port: bool,
    /// Whether it gets every group that the host has joined (`IP_MULTICAST_ALL`).
    pub takes_all_groups: bool,
    /// An option that it uses, and for which the kernel has to keep it.
    pub unsupported: Option<&'static str>,
    /// As in [`Slot`].
    options: u32,
    tos: [u16; 2],
    ttl: [u16; 2],
}

/// An option that this kernel or this kind of socket lacks is not set.
fn number(fd: BorrowedFd<'_>, level: c_int, name: c_int) -> Option<c_int> {
    IntOption::new(level, name).get(fd).ok()
}

fn is_set(fd: BorrowedFd<'_>, level: c_int, name: c_int) -> bool {
    number(fd, level, name).is_some_and(|value| value != 0)
}

fn unsupported(fd: BorrowedFd<'_>) -> io::Result<Option<&'static str>> {
    let others = [
        (
            IntOption::new(SOL_SOCKET, libc::SO_GET_FILTER).has_bytes(fd),
            "a socket filter",
        ),
        (
            number(fd, SOL_SOCKET, libc::SO_PEEK_OFF).is_some_and(|offset| offset >= 0),
            "SO_PEEK_OFF",
        ),
        (handover::raises_signals(fd)?, "O_ASYNC"),
    ];
    let listed = UNSUPPORTED.map(|(level, name, label)| (is_set(fd, level, name), label));
    Ok(listed
        .into_iter()
        .chain(others)
        .find(|(is_used, _)| *is_used)
        .map(|(_, label)| label))
}

fn options(fd: BorrowedFd<'_>, is_ipv6: bool) -> u32 {
    let may_fragment = [
        libc::IP_PMTUDISC_DONT,
        libc::IP_PMTUDISC_INTERFACE,
        libc::IP_PMTUDISC_OMIT,
    ]
    .contains(&number(fd, SOL_IP, libc::IP_MTU_DISCOVER).unwrap_or(libc::IP_PMTUDISC_WANT));
    let is_paced = number(fd, SOL_SOCKET, libc::SO_MAX_PACING_RATE).is_some_and(|rate| rate != -1);
    let needs_kernel = is_paced
        || FOR_SENDING
            .into_iter()
            .any(|(level, name)| is_set(fd, level, name))
        || HEADERS_FOR_SENDING
            .into_iter()
            .any(|(level, name)| IntOption::new(level, name).has_bytes(fd));
    let others = [
        (is_ipv6, option::IS_IPV6),
        (may_fragment, option::MAY_FRAGMENT),
        (needs_kernel, option::SENDS_THROUGH_KERNEL),
    ];
    let followed = FOLLOWED.map(|(level, name, bit)| (is_set(fd, level, name), bit));
    followed
        .into_iter()
        .chain(others)
        .filter(|(holds, _)| *holds)
        .map(|(_, bit)| bit)
        .sum()
}

impl Facts {
    /// It closes the socket, which would otherwise keep its port after the program.
    pub fn read(fd: OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(fd);
        let fd = socket.as_fd();
        let is_udp =
            socket.protocol()? == Some(Protocol::UDP) && socket.r#type()? == socket2::Type::DGRAM;
        let local = socket
            .local_addr()?
            .as_socket()
            .filter(|_| is_udp)
            .ok_or(io::ErrorKind::InvalidInput)?;
        let (inode, cookie) = handover::socket_ids(fd)?;
        let both =
            |options: [IntOption; 2]| options.map(|option| option.get(fd).unwrap_or(0) as u16);
        let all_groups = [
            (SOL_IP, libc::IP_MULTICAST_ALL),
            (SOL_IPV6, libc::IPV6_MULTICAST_ALL),
        ];
        Ok(Self {
            inode,
            cookie,
            namespace: sockopt::namespace_cookie(fd)?,
            local,
            peer: socket.peer_addr().ok().and_then(|peer| peer.as_socket()),
            link_index: number(fd, SOL_SOCKET, libc::SO_BINDTOIFINDEX).unwrap_or(0) as u32,
            shares_port: socket.reuse_port()?,
            takes_all_groups: all_groups
                .into_iter()
                .all(|(level, name)| number(fd, level, name) != Some(0)),
            unsupported: unsupported(fd)?,
            options: options(fd, local.is_ipv6()),
            tos: both([sockopt::V4_TOS, sockopt::V6_TOS]),
            ttl: both([sockopt::V4_TTL, sockopt::V6_TTL]),
        })
    }

    pub fn ip(&self) -> IpAddr {
        self.local.ip().to_canonical()
    }

    pub fn plain_peer(&self) -> Option<SocketAddr> {
        self.peer
            .map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port()))
    }

    pub fn is_v6_only(&self) -> bool {
        self.options & option::IS_V6_ONLY != 0
    }

    pub fn wants_stamps(&self) -> bool {
        self.options & (option::STAMP_US | option::STAMP_NS) != 0
    }

    /// `more_options` are those that the helper decides.
    pub fn publish(&self, slot: &Slot, more_options: u32) {
        slot.local.set(Some(self.ip()));
        slot.local_port.set(self.local.port());
        slot.peer.set(self.peer.map(|peer| peer.ip()));
        slot.peer_port.set(self.peer.map_or(0, |peer| peer.port()));
        for version in 0..2 {
            slot.tos[version].set(self.tos[version]);
            slot.ttl[version].set(self.ttl[version]);
        }
        slot.options.set(self.options | more_options);
    }
}
