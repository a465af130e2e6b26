//! Internal to shortwire: plain data. Documents, units and conditions, and no I/O.

#![forbid(unsafe_code)]

pub mod accelerate;
pub mod budget;
pub mod checked;
pub mod compare;
pub mod condition;
pub mod counts;
pub mod cpu_set;
pub mod doctor;
mod document;
pub mod drops;
pub mod endpoint;
pub mod explain;
mod flow;
pub mod gate;
pub mod history;
pub mod intervals;
pub mod latency;
pub mod moment;
pub mod names;
pub mod prefix;
pub mod profile;
pub mod run;
pub mod search;
pub mod selftest;
pub mod serve;
pub mod setting;
pub mod snapshot;
pub mod sweep;
pub mod tally;
pub mod text;
pub mod top;
pub mod tune;
pub mod units;
pub mod watch;
pub mod workload;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use document::{Chapter, DOCUMENT_VERSION, Demo, Document, Experiments, Listed, Report};

/// Text that could not be understood. The message gives the right form.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub String);

/// Counts by name. A name that never occurred is left out.
pub type Breakdown = BTreeMap<String, u64>;

/// Where a document was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Host {
    pub shortwire: String,
    pub kernel: String,
    pub clock: String,
    pub clock_source: Option<String>,
    pub hostname: Option<String>,
    pub command_line: Vec<String>,
}

/// How a datapath really ran. What doesn't apply to it is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DatapathSetup {
    pub spin: bool,
    pub busy_poll_ns: Option<u64>,
    pub batch: Option<usize>,
    pub gso: bool,
    pub gro: bool,
    pub interface: Option<String>,
    pub receive_buffer_bytes: Option<usize>,
    pub congestion: Option<String>,
    pub xdp_mode: Option<names::XdpMode>,
    pub zero_copy: Option<bool>,
    pub qdisc_bypass: Option<bool>,
    pub queues: Option<usize>,
    pub priority: Option<u32>,
}
