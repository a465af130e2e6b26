//! The document of `doctor`.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Number;

use crate::checked::Checked;
use crate::drops::KernelDrop;
use crate::names::Goal;
use crate::profile::Profile;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Doctor {
    pub version: u32,
    pub hostname: Option<String>,
    pub taken_at: Option<String>,
    pub goal: Goal,
    pub samples: usize,
    /// `None` with one sample, and where the samples don't say when they were taken.
    pub duration_ns: Option<u64>,
    pub interfaces: Vec<String>,
    pub received_per_s: Option<f64>,
    pub lost: Lost,
    /// Packets that came in or were sent, and that no cause accounts for. `None` if that could not
    /// be worked out.
    #[serde(default)]
    pub unexplained: Option<u64>,
    /// Most severe first.
    pub findings: Vec<Finding>,
    pub counts: Counts,
    pub checks_passed: Vec<String>,
    pub checks_skipped: Vec<Skipped>,
    /// Every drop that the kernel gave a reason for. `is_request` is set for those that came in.
    pub kernel_drops: Option<Vec<KernelDrop>>,
    pub profile: Option<Profile>,
    pub conditions: Vec<Checked>,
    pub notes: Vec<String>,
}

/// Packets lost during the sample, in path order. `None` where they could not be counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Lost {
    pub nic: Option<u64>,
    pub backlog: Option<u64>,
    pub firewall: Option<u64>,
    pub conntrack: Option<u64>,
    pub no_listener: Option<u64>,
    pub socket_buffer: Option<u64>,
    pub qdisc: Option<u64>,
    /// For any other reason: a bad checksum, source validation, no route and so on.
    pub other: Option<u64>,
    /// Of those that could.
    pub total: Option<u64>,
}

/// A field of [`Lost`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Nic,
    Backlog,
    Firewall,
    Conntrack,
    NoListener,
    SocketBuffer,
    Qdisc,
    Other,
}

impl Lost {
    /// Each place's name and count.
    pub fn places(&self) -> [(&'static str, Option<u64>); 8] {
        [
            ("nic", self.nic),
            ("backlog", self.backlog),
            ("firewall", self.firewall),
            ("conntrack", self.conntrack),
            ("no_listener", self.no_listener),
            ("socket_buffer", self.socket_buffer),
            ("qdisc", self.qdisc),
            ("other", self.other),
        ]
    }

    pub fn at(&mut self, place: Place) -> &mut Option<u64> {
        match place {
            Place::Nic => &mut self.nic,
            Place::Backlog => &mut self.backlog,
            Place::Firewall => &mut self.firewall,
            Place::Conntrack => &mut self.conntrack,
            Place::NoListener => &mut self.no_listener,
            Place::SocketBuffer => &mut self.socket_buffer,
            Place::Qdisc => &mut self.qdisc,
            Place::Other => &mut self.other,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub critical: usize,
    pub warning: usize,
    pub info: usize,
    /// Critical ones and warnings.
    pub problems: usize,
    pub skipped: usize,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    #[default]
    Info,
    Warning,
    Critical,
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Critical => "critical",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub id: String,
    pub severity: Severity,
    /// The interface, socket, process or cgroup that it is about. `None` for the host as a whole.
    pub subject: Option<String>,
    /// Whether it is on the host around the container that was asked about.
    pub is_outer: bool,
    pub summary: String,
    pub evidence: BTreeMap<String, Number>,
    pub why: String,
    pub fix: String,
    pub cost: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub id: String,
    pub reason: String,
}
