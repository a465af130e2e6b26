//! The sweep of `ping --sizes`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::run::{Remote, Run};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sweep {
    pub version: u32,
    /// One for each size, in the order given.
    pub runs: Vec<Run>,
    pub remote: Option<Remote>,
    pub error: Option<String>,
    pub notes: Vec<String>,
}
