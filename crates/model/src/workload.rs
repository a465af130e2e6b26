//! What a run's document says of source addresses, TLS, caches and captures.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Breakdown;
use crate::latency::Latency;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sources {
    pub prefix: String,
    /// How many of its addresses had a flow.
    pub addresses: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tls {
    pub server_name: String,
    pub is_verified: bool,
    /// These two are those of the first handshake.
    pub version: Option<String>,
    pub cipher: Option<String>,
    /// These two are set for DNS over HTTPS.
    pub http_method: Option<String>,
    pub http_path: Option<String>,
}

/// The requests to Redis or memcached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cache {
    /// The share of the counted requests.
    pub writes: f64,
    pub keys: u64,
    pub key_prefix: String,
    /// The least and the most.
    pub value_size_bytes: [usize; 2],
    pub expiry_ns: u64,
}

/// What was found in a pcap or pcapng file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Capture {
    pub packets: u64,
    pub queries: u64,
    /// From the first query to the last.
    pub duration_ns: u64,
    /// The packets that gave no query.
    pub skipped: Breakdown,
    /// Whether the file ends in the middle of a packet, or is damaged from some point on.
    pub is_cut_off: bool,
}

/// The replies of one kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AnswerTimes {
    pub count: u64,
    /// Of all replies.
    pub share: f64,
    pub rtt_ns: Latency,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HandshakeTimes {
    pub count: u64,
    /// From the start of TCP's handshake to the end of that of TLS.
    pub time_ns: Option<Latency>,
}

/// All TLS handshakes of a run, those before and in its warm-up too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Handshakes {
    pub full: HandshakeTimes,
    pub resumed: HandshakeTimes,
    /// Connections that were made, but never got ready for a request.
    pub failed: u64,
    pub failed_by_reason: Breakdown,
}
