//! Internal to shortwire: Linux interfaces behind safe types. No other crate of the program has
//! unsafe code.
//!
//! The packet path calls libc and not the kernel directly, so that a preloaded network stack can
//! intercept it.

mod bpf;
pub mod capability;
pub mod cgroup;
pub mod child;
pub mod claim;
pub mod clock;
pub mod connection;
pub mod cpu;
pub mod divert;
pub mod ethtool;
pub mod filter;
pub mod firewall;
pub mod handover;
pub mod iptables;
pub mod limits;
mod mapping;
pub mod message;
pub mod namespace;
pub mod netlink;
pub mod packet;
pub mod perf;
pub mod poll;
pub mod reuseport;
pub mod sockopt;
pub mod stop;
pub mod text;
pub mod trace;
pub mod vector;
pub mod waiting;
pub mod xdp;
pub mod xsk;

use std::io;
use std::net::IpAddr;

/// Turns libc's "negative means look at errno" into a `Result`.
#[inline]
fn check<T: Default + PartialOrd>(returned: T) -> io::Result<T> {
    if returned < T::default() {
        Err(io::Error::last_os_error())
    } else {
        Ok(returned)
    }
}

fn as_v6(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// The address that 4 or 16 bytes stand for.
fn ip_from_bytes(bytes: &[u8]) -> Option<IpAddr> {
    if let Ok(v4) = <[u8; 4]>::try_from(bytes) {
        return Some(v4.into());
    }
    <[u8; 16]>::try_from(bytes).ok().map(IpAddr::from)
}

/// The running kernel's release, as `uname -r` prints it.
pub fn kernel_release() -> String {
    rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned()
}

/// A flag for opening a file: its last name must not be a symbolic link.
pub const NO_FOLLOW: i32 = libc::O_NOFOLLOW;
