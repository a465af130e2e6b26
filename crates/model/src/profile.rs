//! The document of `profile`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Host;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Profile {
    pub version: u32,
    pub started_at: String,
    pub duration_ns: u64,
    pub pid: Option<u32>,
    pub cpus: Vec<usize>,
    pub frequency_per_s: f64,
    /// Those that found a CPU busy, and with `pid` busy with that process.
    pub samples: u64,
    pub lost_samples: u64,
    /// The number of CPUs that those amount to.
    pub busy_cpus: f64,
    /// Largest first. Their shares add up to 1.
    pub groups: Vec<Cost>,
    /// The commonest, for a flame graph.
    pub stacks: Vec<Stack>,
    /// UDP datagrams read and TCP segments received, in the network namespace.
    pub transactions: Option<u64>,
    pub cpu_ns_per_transaction: Option<f64>,
    pub cycles_per_transaction: Option<f64>,
    pub instructions_per_transaction: Option<f64>,
    pub cache_misses_per_transaction: Option<f64>,
    pub host: Host,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    pub name: String,
    pub samples: u64,
    pub share: f64,
    /// Where the CPU was, most often first: kernel functions, or for `application` processes, and
    /// with `pid` their functions.
    pub hottest: Vec<Hot>,
    pub fix: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hot {
    pub name: String,
    pub share: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stack {
    /// A process, with `pid` its own functions, and then the kernel's, from the outermost in, with
    /// `;` between them.
    pub frames: String,
    pub group: String,
    pub samples: u64,
}
