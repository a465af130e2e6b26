//! Names that a process holds in its network namespace. They go when it ends, however that happens.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fs, io};

/// An abstract Unix socket, which is never read.
pub struct Name(#[expect(dead_code, reason = "it is only held open")] UnixDatagram);

impl Name {
    /// Fails with `AddrInUse` if it is held already.
    pub fn take(name: &str) -> io::Result<Self> {
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?).map(Self)
    }
}

/// What follows `prefix` in each name that is held.
pub fn held(prefix: &str) -> io::Result<Vec<String>> {
    let table = fs::read("/proc/thread-self/net/unix")?;
    let marker = format!(" @{prefix}");
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| Some(line.split_once(&marker)?.1.into()))
        .collect())
}
