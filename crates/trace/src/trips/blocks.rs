//! Alternates probed and unprobed round trips, in blocks short enough that both meet the same
//! conditions.

use shortwire_measure::client::{Config, Trip};
use shortwire_measure::{Distribution, nanos};
use shortwire_model::latency::Latency;
use shortwire_model::run::Run;
use shortwire_sys::clock;

/// A probed block ends after this many trips or after `LONGEST_NS`, whichever comes first, since
/// its events must fit the ring. An unprobed block is half as long.
const MOST_TRIPS: u64 = 1000;
const LONGEST_NS: u64 = 100_000_000;
/// A short run still gets several blocks of each kind.
const FEWEST_BLOCKS: u64 = 8;
/// The first trips of a block meet cold caches, and threads that the probes don't know yet.
const SETTLING_TRIPS: u64 = 2;
const MOST_RATIOS: usize = 1 << 16;

pub struct Blocks {
    pub timeout_ns: u64,
    most_trips: u64,
    longest_ns: u64,
    begun: u64,
    deadline_ns: u64,
    trips: u64,
    trips_in_block: u64,
    block_ns: Vec<u64>,
    last_probed_median: Option<u64>,
    /// Each probed block's median over that of the unprobed block after it.
    ratios: Vec<f64>,
    probed: Distribution,
    unprobed: Distribution,
}

impl Blocks {
    pub fn new(config: &Config) -> Self {
        let timeout_ns = nanos(config.timeout);
        Self {
            timeout_ns,
            most_trips: config.count.map_or(MOST_TRIPS, |count| {
                (count / FEWEST_BLOCKS).clamp(2, MOST_TRIPS)
            }),
            longest_ns: config.duration.map_or(LONGEST_NS, |duration| {
                (nanos(duration) / FEWEST_BLOCKS).min(LONGEST_NS)
            }),
            begun: 0,
            deadline_ns: 0,
            trips: 0,
            trips_in_block: 0,
            block_ns: Vec::with_capacity(MOST_TRIPS as usize),
            last_probed_median: None,
            ratios: Vec::new(),
            probed: Distribution::new(timeout_ns),
            unprobed: Distribution::new(timeout_ns),
        }
    }

    pub fn trips(&self) -> u64 {
        self.trips
    }

    pub fn is_probed(&self) -> bool {
        self.begun % 2 == 1
    }

    pub fn next_is_probed(&self) -> bool {
        !self.is_probed()
    }

    fn share(&self, of_probed: u64) -> u64 {
        if self.is_probed() {
            of_probed
        } else {
            of_probed / 2
        }
    }

    pub fn is_over(&self) -> bool {
        // A block has a few trips however slow they are, so that the probes are not switched on or
        // off before every trip.
        let is_late = self.trips_in_block >= self.share(8) && clock::now_ns() >= self.deadline_ns;
        self.begun == 0 || self.trips_in_block >= self.share(self.most_trips) || is_late
    }

    pub fn begin(&mut self) {
        self.block_ns.sort_unstable();
        let median = self.block_ns.get(self.block_ns.len() / 2).copied();
        if self.is_probed() {
            self.last_probed_median = median;
        } else if let Some(probed) = self.last_probed_median
            && let Some(unprobed) = median
            && self.ratios.len() < MOST_RATIOS
        {
            self.ratios.push(probed as f64 / unprobed as f64);
        }
        self.block_ns.clear();
        self.begun += 1;
        self.trips_in_block = 0;
        self.deadline_ns = clock::now_ns() + self.share(self.longest_ns);
    }

    /// Says whether the trip is one to take stages from.
    pub fn record(&mut self, trip: &Trip) -> bool {
        self.trips += 1;
        self.trips_in_block += 1;
        let Some(received_ns) = trip.received_ns else {
            return false;
        };
        if self.trips_in_block <= SETTLING_TRIPS.min(self.most_trips / 8) {
            return false;
        }
        let rtt_ns = received_ns - trip.sent_ns;
        self.block_ns.push(rtt_ns);
        if self.is_probed() {
            self.probed.record(rtt_ns, 1);
        } else {
            self.unprobed.record(rtt_ns, 1);
        }
        self.is_probed()
    }

    /// Probed and unprobed, with the percentiles that `run` has.
    pub fn round_trips(&self, run: &Run) -> [Option<Latency>; 2] {
        let percentiles: Vec<_> = run
            .figures
            .rtt_ns
            .iter()
            .flat_map(Latency::percentiles)
            .map(|(percentile, _)| percentile)
            .collect();
        [&self.probed, &self.unprobed].map(|times| times.summary(&percentiles))
    }

    pub fn overhead(&self) -> Option<f64> {
        let mut ratios = self.ratios.clone();
        ratios.sort_by(f64::total_cmp);
        ratios.get(ratios.len() / 2).map(|ratio| ratio - 1.0)
    }
}
