//! Internal to shortwire: plain data. Documents, units and conditions, and no I/O.

#![forbid(unsafe_code)]

pub mod budget;
pub mod condition;
pub mod cpu_set;
pub mod doctor;
pub mod endpoint;
pub mod explain;
mod flow;
pub mod latency;
pub mod names;
pub mod profile;
pub mod run;
pub mod series;
pub mod serve;
pub mod setting;
pub mod snapshot;
pub mod top;
pub mod tune;
pub mod units;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Text that could not be understood. The message gives the right form.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub String);

/// Counts by name. A name that never occurred is left out.
pub type Breakdown = BTreeMap<String, u64>;

/// Where a document was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub shortwire: String,
    pub kernel: String,
    pub clock: String,
    pub clock_source: Option<String>,
    pub hostname: Option<String>,
    pub command_line: Vec<String>,
}

/// How a datapath really ran. What doesn't apply to it is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// What every command produces. Text, JSON and CSV are views of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Document {
    Run(Box<run::Run>),
    Interval(Box<run::Interval>),
    Sweep(Box<series::Sweep>),
    Serve(Box<serve::Serve>),
    Demo(Demo),
    Explain(Box<explain::Explain>),
    Profile(Box<profile::Profile>),
    Budget(Box<budget::Budget>),
    Snapshot(Box<snapshot::Snapshot>),
    Doctor(Box<doctor::Doctor>),
    Top(Box<top::Top>),
    Plan(Box<tune::Plan>),
    Tuning(Box<tune::Tuning>),
    Steer(Box<tune::Steered>),
}

/// The version of every kind of document. Adding a field doesn't change it.
pub const DOCUMENT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Demo {
    pub version: u32,
    pub lab: run::LabKind,
    pub rounds: usize,
    pub contests: Vec<Contest>,
    pub notes: Vec<String>,
}

/// Two ways to do one job, run in alternating rounds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contest {
    pub name: String,
    pub metric: String,
    pub baseline: Contestant,
    pub challenger: Contestant,
    /// The median over the rounds of challenger / baseline.
    pub ratio: f64,
    pub ratio_range: [f64; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contestant {
    pub name: String,
    /// The command that repeats it.
    pub command: String,
    /// The median over the rounds, in the metric's unit.
    pub value: f64,
}
