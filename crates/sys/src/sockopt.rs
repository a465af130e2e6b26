//! Socket options that `socket2` lacks.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::c_int;

use crate::check;

/// An option whose value is a C `int`.
#[derive(Clone, Copy, Debug)]
pub struct IntOption(c_int, c_int);

pub const BUSY_POLL: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_BUSY_POLL);
pub const BUSY_POLL_BUDGET: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET);
pub const PREFER_BUSY_POLL: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_PREFER_BUSY_POLL);
pub const INCOMING_CPU: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_INCOMING_CPU);
pub const INCOMING_NAPI_ID: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID);
pub const RECEIVE_BUFFER_FORCE: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_RCVBUFFORCE);
pub const SEND_BUFFER_FORCE: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_SNDBUFFORCE);
pub const PASS_CREDENTIALS: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_PASSCRED);
pub const TIMESTAMP: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_TIMESTAMPNS);
pub const TIMESTAMPING: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_TIMESTAMPING);
pub const PRIORITY: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_PRIORITY);
pub const V4_TOS: IntOption = IntOption(libc::SOL_IP, libc::IP_TOS);
pub const V6_TOS: IntOption = IntOption(libc::SOL_IPV6, libc::IPV6_TCLASS);
pub const V4_MTU_DISCOVER: IntOption = IntOption(libc::SOL_IP, libc::IP_MTU_DISCOVER);
pub const V4_PACKET_INFO: IntOption = IntOption(libc::SOL_IP, libc::IP_PKTINFO);
pub const V4_RECEIVE_ERRORS: IntOption = IntOption(libc::SOL_IP, libc::IP_RECVERR);
pub const V4_RECEIVE_TOS: IntOption = IntOption(libc::SOL_IP, libc::IP_RECVTOS);
pub const V6_PACKET_INFO: IntOption = IntOption(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO);
pub const V6_RECEIVE_ERRORS: IntOption = IntOption(libc::SOL_IPV6, libc::IPV6_RECVERR);
pub const V6_RECEIVE_TOS: IntOption = IntOption(libc::SOL_IPV6, libc::IPV6_RECVTCLASS);
pub const V4_TTL: IntOption = IntOption(libc::SOL_IP, libc::IP_TTL);
pub const V6_TTL: IntOption = IntOption(libc::SOL_IPV6, libc::IPV6_UNICAST_HOPS);
pub const V4_RECEIVE_TTL: IntOption = IntOption(libc::SOL_IP, libc::IP_RECVTTL);
pub const V6_RECEIVE_TTL: IntOption = IntOption(libc::SOL_IPV6, libc::IPV6_RECVHOPLIMIT);
pub const KEEPALIVE: IntOption = IntOption(libc::SOL_SOCKET, libc::SO_KEEPALIVE);
pub const KEEPALIVE_IDLE: IntOption = IntOption(libc::SOL_TCP, libc::TCP_KEEPIDLE);
pub const KEEPALIVE_INTERVAL: IntOption = IntOption(libc::SOL_TCP, libc::TCP_KEEPINTVL);
pub const KEEPALIVE_COUNT: IntOption = IntOption(libc::SOL_TCP, libc::TCP_KEEPCNT);
pub const UDP_GRO: IntOption = IntOption(libc::SOL_UDP, libc::UDP_GRO);
pub const UDP_SEGMENT: IntOption = IntOption(libc::SOL_UDP, libc::UDP_SEGMENT);

impl IntOption {
    pub const fn new(level: c_int, name: c_int) -> Self {
        Self(level, name)
    }

    /// For an option that holds bytes: whether it has any.
    pub fn has_bytes(self, fd: BorrowedFd<'_>) -> bool {
        let mut bytes = [0u8; 64];
        // Only when it is given no room does SO_GET_FILTER say how long the filter is.
        let is_filter = (self.0, self.1) == (libc::SOL_SOCKET, libc::SO_GET_FILTER);
        let mut len = if is_filter {
            0
        } else {
            bytes.len() as libc::socklen_t
        };
        let pointer = bytes.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `len` bytes.
        let read =
            check(unsafe { libc::getsockopt(fd.as_raw_fd(), self.0, self.1, pointer, &mut len) });
        // An eBPF filter can't be read back.
        read.map_or(is_filter, |_| len > 0)
    }

    pub fn set(self, fd: BorrowedFd<'_>, value: c_int) -> io::Result<()> {
        set(fd, self.0, self.1, &value)
    }

    pub fn get(self, fd: BorrowedFd<'_>) -> io::Result<c_int> {
        // SAFETY: any bytes are a valid int.
        unsafe { get(fd, self.0, self.1, 0) }
    }
}

pub(crate) fn set<T>(fd: BorrowedFd<'_>, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let pointer = std::ptr::from_ref(value).cast();
    // SAFETY: the kernel reads at most the given size from `value`, which outlives the call.
    check(unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, pointer, size_of::<T>() as _) })
        .map(drop)
}

/// Reads an option over `value`. An older kernel may fill only the front of it.
///
/// # Safety
/// Any bytes must be a valid `T`.
pub(crate) unsafe fn get<T>(
    fd: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    mut value: T,
) -> io::Result<T> {
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes into `value`, and the caller vouches for any
    // bytes.
    check(unsafe {
        libc::getsockopt(
            fd.as_raw_fd(),
            level,
            name,
            (&raw mut value).cast(),
            &mut len,
        )
    })?;
    Ok(value)
}

/// `IP_MULTICAST_IF`, by the link's index.
pub fn set_v4_multicast_link(fd: BorrowedFd<'_>, link_index: u32) -> io::Result<()> {
    // struct ip_mreqn: two addresses, and the index.
    set(fd, libc::SOL_IP, libc::IP_MULTICAST_IF, &[0, 0, link_index])
}

/// The id of the socket's network namespace.
pub fn namespace_cookie(fd: BorrowedFd<'_>) -> io::Result<u64> {
    // SAFETY: any bytes are a valid integer.
    unsafe { get(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, 0) }
}

/// Packets that the kernel dropped at this socket, nearly always for a full buffer. It wraps at 32
/// bits.
pub fn drops(fd: BorrowedFd<'_>) -> io::Result<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    // SAFETY: any bytes are a valid array of integers.
    let info = unsafe { get(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, [0u32; DROPS + 1]) }?;
    Ok(info[DROPS])
}

/// The memory of the packets that this socket has sent and the host still holds.
pub fn unsent_bytes(fd: BorrowedFd<'_>) -> io::Result<u32> {
    const UNSENT: usize = libc::SK_MEMINFO_WMEM_ALLOC as usize;
    // SAFETY: any bytes are a valid array of integers.
    let info = unsafe { get(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, [0u32; UNSENT + 1]) }?;
    Ok(info[UNSENT])
}

/// The TOS of the packet that completed an accepted connection's handshake.
pub fn handshake_tos(fd: BorrowedFd<'_>, is_ipv4: bool) -> io::Result<u8> {
    const VALUE_AT: usize = size_of::<libc::cmsghdr>() / size_of::<c_int>();
    let (switch, name) = if is_ipv4 {
        (V4_RECEIVE_TOS, libc::IP_PKTOPTIONS)
    } else {
        (V6_RECEIVE_TOS, libc::IPV6_2292PKTOPTIONS)
    };
    switch.set(fd, 1)?;
    // SAFETY: any bytes are a valid array of integers.
    let control = unsafe { get(fd, switch.0, name, [0 as c_int; 2 * VALUE_AT]) };
    // Left on, it would have IPv6 clone every segment (tcp_v6_do_rcv).
    switch.set(fd, 0)?;
    Ok(control?[VALUE_AT] as u8)
}
