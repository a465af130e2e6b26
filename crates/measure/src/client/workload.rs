//! One worker's share of a run, as plain numbers.

use crate::pacer::Spacing;
use crate::tally::Shape;

/// When requests are sent.
#[derive(Clone, Debug)]
pub enum Pace {
    /// As replies make room in the window, and at most one in each gap.
    Closed { window: usize, gap_ns: u64 },
    /// On a schedule, whatever the replies do.
    Open {
        per_s: f64,
        spacing: Spacing,
        /// Workers start one gap apart, so that together they send evenly.
        offset_ns: u64,
        /// How much longer this worker's slots are than those of the whole run.
        excess_ns: u64,
    },
}

/// Workers take turns through a query file.
#[derive(Clone, Copy, Debug)]
pub struct Ordinals {
    pub first: u64,
    pub step: u64,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub pace: Pace,
    /// The requests want no reply. The server counts them, and is asked for its count.
    pub is_one_way: bool,
    pub warmup_ns: u64,
    /// The run ends at whichever of these two comes first.
    pub duration_ns: Option<u64>,
    pub count: Option<u64>,
    pub timeout_ns: u64,
    /// A sender that is further behind than this skips requests.
    pub max_lag_ns: u64,
    /// How long a scarce id rests before it is used again.
    pub id_hold_ns: u64,
    /// The most requests that are sent in that time, where a steady rate tells.
    pub most_per_hold: Option<usize>,
    pub flows: usize,
    pub ports_per_flow: usize,
    /// How many requests in a row a flow may get, if a batch holds that many.
    pub requests_per_turn: usize,
    /// Nothing is sent while more than this is in flight.
    pub refill_at: usize,
    pub ordinals: Ordinals,
    /// It only asks whether the server answers, so its requests are those of a warm-up.
    pub is_probe: bool,
    /// Whether a connection that has ended is made again, so that its requests could follow.
    pub reconnects: bool,
    /// Whether requests can be lost on the way out, which the server's count then shows.
    pub is_datagram: bool,
    pub has_handshakes: bool,
    pub spins: bool,
    pub shape: Shape,
}
