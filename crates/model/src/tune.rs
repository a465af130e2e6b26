//! The documents of `tune` and `steer`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::compare::{Comparison, Contrast};
use crate::cpu_set::CpuSet;
use crate::names::{Goal, Transport, Weakening};
use crate::setting::Key;

/// Users edit it, so all but a change's key and value may be left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Plan {
    pub version: u32,
    pub interface: Option<String>,
    pub goal: Option<Goal>,
    /// A change that weakens security in any other way is refused.
    #[serde(default)]
    pub allow: Vec<Weakening>,
    pub changes: Vec<Change>,
    #[serde(default)]
    pub skipped: Vec<Skipped>,
    #[serde(default)]
    pub notes: Vec<String>,
    /// From `tune prove`: the last experiment, in which the changes that were kept ran together.
    pub proof: Option<Box<Comparison>>,
}

/// What a change did in the experiments of `tune prove`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    /// Against the host as it was. `None` if it can't be made without another change.
    pub alone: Option<Contrast>,
    /// The others with it, against the others without it. `None` if they need it.
    pub together: Option<Contrast>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    pub key: Key,
    pub value: String,
    /// If the driver turns out not to offer it, it is left out, and the rest of the plan goes on.
    #[serde(default)]
    pub optional: bool,
    /// The rest is for the reader, and is ignored when the plan is applied.
    pub old: Option<String>,
    pub reason: Option<String>,
    pub risk: Option<String>,
    #[serde(default)]
    pub resets_link: bool,
    pub evidence: Option<Evidence>,
}

impl Change {
    pub fn new(key: Key, value: String) -> Self {
        Self {
            key,
            value,
            optional: false,
            old: None,
            reason: None,
            risk: None,
            resets_link: false,
            evidence: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub key: Key,
    pub reason: String,
    pub evidence: Option<Evidence>,
}

/// What `tune apply`, `revert`, `confirm` or `status` did or found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tuning {
    pub version: u32,
    pub command: String,
    /// Whether this command changed the host.
    pub changed: bool,
    pub settings: Vec<Tuned>,
    /// The time left to confirm in.
    pub reverts_in_ns: Option<u64>,
    /// From `status`: the SO_REUSEPORT groups that have a program. `None` if that could not be
    /// seen.
    pub steering: Option<Vec<SteeredGroup>>,
    pub error: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SteeredGroup {
    pub name: String,
    pub port: u16,
    pub transport: Transport,
    pub sockets: usize,
    /// Whether `steer` attached the program.
    pub is_ours: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tuned {
    pub interface: Option<String>,
    pub key: Key,
    pub old: String,
    /// `None` if the apply was cut short.
    pub applied: Option<String>,
    pub current: Option<String>,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Applied,
    /// An apply or a revert was cut short.
    Unfinished,
    /// Someone else has changed it since.
    Drifted,
    Restored,
    /// Its interface, queue or thread is no longer there.
    Gone,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Steered {
    pub version: u32,
    pub port: u16,
    pub transport: Transport,
    pub changed: bool,
    pub replaced_program: bool,
    /// Empty after `--undo`.
    pub sockets: Vec<SteeredSocket>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SteeredSocket {
    pub name: String,
    pub inode: u64,
    pub cpus: CpuSet,
    pub pinned_threads: Vec<u32>,
}
