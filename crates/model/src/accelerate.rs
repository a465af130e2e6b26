//! The document of `accelerate`: which of a program's sockets went past the kernel, and why the
//! others did not.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::names::XdpMode;

/// While a socket is accelerated, its helper holds an abstract Unix name: this, and the inode.
pub const CLAIM_PREFIX: &str = "shortwire-accelerated-";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Acceleration {
    pub version: u32,
    pub started_at: String,
    pub duration_ns: u64,
    pub program: String,
    pub interface: String,
    pub xdp_mode: XdpMode,
    pub zero_copy: bool,
    pub queues: u32,
    pub spin: bool,
    /// The busiest first.
    pub sockets: Vec<Socket>,
    pub host: Host,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Socket {
    pub address: SocketAddr,
    pub peer: Option<SocketAddr>,
    /// Datagrams that went past the kernel.
    pub received: u64,
    pub sent: u64,
    /// Datagrams in both directions. They are not counted for a socket that was left to the kernel
    /// for good.
    pub through_kernel: Option<u64>,
    /// Datagrams that were lost because the program did not read them in time.
    pub drops: u64,
    /// Frames that the kernel would have dropped too, as for a wrong checksum.
    pub bad_frames: u64,
    /// Why the kernel had its traffic, at the end or for a while.
    pub why_not: Option<String>,
}

impl Socket {
    pub fn was_accelerated(&self) -> bool {
        self.received + self.sent > 0
    }
}

/// The inode that a line of /proc/net/unix claims as accelerated.
pub fn claimed_inode(line: &str) -> Option<u64> {
    line.rsplit_once(" @")?
        .1
        .strip_prefix(CLAIM_PREFIX)?
        .parse()
        .ok()
}
