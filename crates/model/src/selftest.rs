//! The document of `tune selftest`: what one NIC and its driver really do.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::names::{Io, XdpMode};
use crate::setting::Key;
use crate::snapshot::{Irq, Nic};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Selftest {
    pub version: u32,
    pub started_at: String,
    /// As it was before.
    pub nic: Nic,
    pub irqs: Vec<Irq>,
    pub settings: Vec<SettingTrial>,
    pub datapaths: Vec<DatapathTrial>,
    /// The settings that are not as they were at the start.
    pub left_changed: Vec<Moved>,
    pub host: Host,
    pub error: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Works,
    /// The driver has no such setting, or doesn't let it be changed.
    NotOffered,
    Refused,
    /// It could not be undone, and the test ended there.
    NotRestored,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SettingTrial {
    pub key: Key,
    pub old: Option<String>,
    pub value: Option<String>,
    pub outcome: Outcome,
    pub error: Option<String>,
    /// Whether the link went down, in the change or in its undoing.
    pub reset_link: bool,
    /// What else changed with it.
    pub side_effects: Vec<Moved>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moved {
    pub key: Key,
    pub old: String,
    pub now: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DatapathTrial {
    pub io: Io,
    pub xdp_mode: Option<XdpMode>,
    /// `Works` or `Refused`.
    pub outcome: Outcome,
    pub error: Option<String>,
    pub reset_link: bool,
    pub zero_copy: Option<bool>,
    /// With a target: the requests, and the replies. Without, the datapath was only opened.
    pub sent: Option<u64>,
    pub received: Option<u64>,
}
