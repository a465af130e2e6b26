//! What the user asked of `ping` or `load`.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_model::latency::Percentile;
use shortwire_model::names::Pacing;

use super::Content;
use crate::Common;

/// When requests are sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    /// One in flight, and at most one for each interval.
    Ping { interval: Duration },
    /// A number in flight over all flows. `None` takes the default.
    Window(Option<usize>),
    /// On a schedule, whatever the replies do.
    Rate { per_s: f64, pacing: Pacing },
}

impl Default for Mode {
    fn default() -> Self {
        Self::Window(None)
    }
}

/// Bulk traffic beside the requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Background {
    /// `None` for the run's own target.
    pub to: Option<SocketAddr>,
    /// `None` for as much as the link takes.
    pub bits_per_s: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    pub common: Common,
    pub mode: Mode,
    pub content: Content,
    pub flows: Option<usize>,
    pub source_ports: Option<RangeInclusive<u16>>,
    /// The run ends at whichever of these two comes first. With neither it lasts 10 s.
    pub count: Option<u64>,
    pub duration: Option<Duration>,
    pub warmup: Duration,
    pub timeout: Duration,
    pub timestamps: bool,
    pub percentiles: Vec<Percentile>,
    pub dscp: Option<u8>,
    pub multicast_ttl: Option<u8>,
    pub connection_per_request: bool,
    pub one_way: bool,
    pub background: Option<Background>,
    /// Where in the query file to start, and how many lines to leave to other generators after each of ours.
    pub first_query: u64,
    pub queries_between: u64,
    /// The run only asks whether the server answers, so its requests are those of a warm-up.
    pub is_probe: bool,
}
