//! The search of `load --find-max`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::counts::Counts;
use crate::latency::Latency;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Search {
    pub slo: Vec<String>,
    /// The confirmed rate, and the lowest above it that failed.
    pub range_per_s: Option<[f64; 2]>,
    /// The trials in a row that a rate must pass.
    pub confirmations: usize,
    /// In the order in which they ran. By rate, they are the curve of latency against load.
    pub trials: Vec<Trial>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Trial {
    pub rate_per_s: f64,
    pub transactions_per_s: Option<f64>,
    pub counts: Counts,
    /// Requests that were due but never attempted count here too.
    pub failure: Option<f64>,
    pub rtt_ns: Option<Latency>,
    pub response_ns: Option<Latency>,
    /// Why it failed. `None` if it passed.
    pub fault: Option<String>,
}
