//! The document of `serve`. docs/formats.md defines each field.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::{Io, Steer, Transport};
use crate::{Breakdown, DatapathSetup, Host};

/// The counts of one worker, or of all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Served {
    /// `None` for echo over TCP, which has no message boundaries.
    pub requests: Option<u64>,
    pub replies: Option<u64>,
    pub request_bytes: u64,
    pub dropped: u64,
    pub drops: Breakdown,
    pub connections: Option<u64>,
    pub connections_closed: Option<Breakdown>,
    pub icmp_errors: Breakdown,
    /// The kernel's counters for the rings of `af-packet` and `af-xdp`.
    pub rings: Option<Breakdown>,
    pub cpu_ns: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Worker {
    pub cpu: Option<usize>,
    #[serde(flatten)]
    pub served: Served,
}

/// What really ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Setup {
    pub steer: Steer,
    pub work_ns: u64,
    pub ip_id_shortcut: bool,
    /// Whether a peer got a connected socket of its own.
    pub peer_socket: bool,
    pub keep_dscp: bool,
    pub max_reply_bytes: Option<usize>,
    #[serde(flatten)]
    pub datapath: DatapathSetup,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Serve {
    pub version: u32,
    pub listen: String,
    pub transport: Transport,
    pub protocol: String,
    pub io: Io,
    pub started_at: String,
    pub duration_ns: u64,
    #[serde(flatten)]
    pub total: Served,
    pub workers: Vec<Worker>,
    pub setup: Setup,
    pub host: Host,
    pub notes: Vec<String>,
}
