//! A condition as a document records it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The outcome of one `--fail-if`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Checked {
    pub condition: String,
    pub holds: bool,
    /// `None` where the metric is missing, or falls on a request with no useful answer.
    pub value: Option<f64>,
    pub explanation: String,
}
