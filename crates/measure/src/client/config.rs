//! What the user asked of `ping` or `load`.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use shortwire_model::latency::Percentile;
use shortwire_model::names::Pacing;

use crate::{Common, Queries};

/// When requests are sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// One in flight, and at most one for each interval.
    Ping { interval: Duration },
    /// A number in flight over all flows. `None` takes the default.
    Window(Option<usize>),
    /// On a schedule, whatever the replies do.
    Rate { per_s: f64, pacing: Pacing },
}

#[derive(Clone, Debug)]
pub struct Config {
    pub common: Common,
    pub mode: Mode,
    pub flows: Option<usize>,
    pub source_ports: Option<RangeInclusive<u16>>,
    pub size: Option<usize>,
    pub reply_size: Option<usize>,
    pub queries: Option<Arc<Queries>>,
    /// The run ends at whichever of these two comes first. With neither it lasts 10 s.
    pub count: Option<u64>,
    pub duration: Option<Duration>,
    pub warmup: Duration,
    pub timeout: Duration,
    pub timestamps: bool,
    pub percentiles: Vec<Percentile>,
}
