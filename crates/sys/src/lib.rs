//! Internal to shortwire: every unsafe line of the project, behind safe types.
//!
//! The packet path calls libc and not the kernel directly, so that a preloaded network stack can intercept it.

pub mod capability;
pub mod clock;
pub mod cpu;
pub mod ethtool;
pub mod filter;
pub mod limits;
mod mapping;
pub mod message;
pub mod namespace;
pub mod netlink;
pub mod packet;
pub mod poll;
pub mod sockopt;
pub mod stop;
pub mod vector;
pub mod xdp;
pub mod xsk;

use std::io;

/// Turns libc's "negative means look at errno" into a `Result`.
#[inline]
fn check<T: Default + PartialOrd>(returned: T) -> io::Result<T> {
    if returned < T::default() { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// The running kernel's release, as `uname -r` prints it.
pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}
