//! The document of `budget`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::names::Io;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    pub version: u32,
    pub link_bits_per_s: f64,
    pub payload_bytes: Option<usize>,
    /// From the Ethernet header to the checksum, with any padding.
    pub frame_bytes: usize,
    /// With the preamble and the gap between frames.
    pub wire_bytes: usize,
    pub packets_per_s: f64,
    pub ns_per_packet: f64,
    /// These three come with `--measure`.
    pub costs: Option<Vec<Cost>>,
    pub datapaths: Option<Vec<Datapath>>,
    pub host: Option<Host>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    pub name: String,
    pub time_ns: Option<f64>,
    /// Of one packet's budget.
    pub share: Option<f64>,
    /// Why it could not be measured.
    pub skipped: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Datapath {
    pub io: Io,
    /// What one core answered, and the number of such cores that line rate would take.
    pub transactions_per_s: Option<f64>,
    pub cores: Option<f64>,
    pub skipped: Option<String>,
}
