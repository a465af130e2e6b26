//! The document of `compare`. docs/compare.md defines each field.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::checked::Checked;
use crate::latency::Quantile;
use crate::names::{Better, Io, Side, Verdict};
use crate::run::Ending;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    pub version: u32,
    pub name: String,
    pub description: Option<String>,
    pub metric: String,
    pub better: Better,
    /// A ratio this close to 1 is `same`.
    pub margin: f64,
    /// That all the intervals of one kind hold at once.
    pub confidence: f64,
    /// False for saved results.
    pub interleaved: bool,
    /// Those that every variant finished.
    pub rounds: usize,
    pub rounds_planned: usize,
    pub ended: Ending,
    /// `lab`, `lab on loopback`, an SSH destination or a target. `None` for this host alone.
    pub place: Option<String>,
    pub started_at: String,
    /// The first is the baseline.
    pub variants: Vec<Variant>,
    pub skipped: Vec<Skipped>,
    pub host: Host,
    pub server_host: Option<Host>,
    /// Each teardown that failed, and each setting that could not be reverted. `error` has them
    /// too.
    #[serde(default)]
    pub restore_failures: Vec<String>,
    /// For each `--fail-if`, an outcome for each variant that it is about.
    #[serde(default)]
    pub conditions: Vec<Checked>,
    pub error: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

/// What a variant really ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    pub client: Option<String>,
    pub command: Option<String>,
    pub server: Option<String>,
    pub settings: BTreeMap<String, String>,
    pub client_settings: BTreeMap<String, String>,
    pub setup: Vec<String>,
    pub ready: Vec<String>,
    pub teardown: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Variant {
    pub name: String,
    pub value: Option<f64>,
    /// To the baseline. All of it is `None` for the baseline itself.
    #[serde(flatten)]
    pub contrast: Contrast,
    /// To the variant that this one builds on, where the experiment names one.
    pub step: Option<Step>,
    /// Each round's. `None` where the metric fell on a request with no useful answer.
    pub values: Vec<Option<f64>>,
    /// Means over the rounds, as is the curve.
    pub failure: Option<f64>,
    pub tail_ns: Option<f64>,
    pub rtt_curve: Vec<Quantile>,
    pub stages: Vec<StageChange>,
    pub io: Option<Io>,
    pub server_io: Option<Io>,
    pub recipe: Recipe,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Contrast {
    pub difference: Option<f64>,
    pub difference_interval: Option<[f64; 2]>,
    pub ratio: Option<f64>,
    pub ratio_interval: Option<[f64; 2]>,
    pub verdict: Option<Verdict>,
    /// With `unclear`: about how many more would settle it.
    pub more_rounds: Option<usize>,
    /// What the verdict hides.
    pub flags: Vec<Flag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    LosesPackets,
    WorsensTail,
}

impl std::fmt::Display for Flag {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::LosesPackets => "has more failed requests",
            Self::WorsensTail => "worsens the tail",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub versus: String,
    #[serde(flatten)]
    pub contrast: Contrast,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageChange {
    pub name: String,
    pub side: Side,
    pub typical_ns: f64,
    /// To the variant's `versus`, or else to the baseline.
    pub difference_ns: Option<f64>,
    pub difference_interval_ns: Option<[f64; 2]>,
    pub changed: bool,
}

impl Variant {
    pub fn rounds_without_value(&self) -> usize {
        self.values.iter().filter(|value| value.is_none()).count()
    }

    /// The contrast that the experiment is about.
    pub fn main_contrast(&self) -> &Contrast {
        self.step
            .as_ref()
            .map_or(&self.contrast, |step| &step.contrast)
    }
}
