//! What `watch` saw of one port in some stretch of time. Tallies add up without loss, so seconds
//! become minutes, and minutes a chart.

use serde::{Deserialize, Serialize};

use crate::Breakdown;
use crate::history::Percentiles;

/// As in sys/bpf/watch.h. The last bucket takes whatever is over nine minutes.
const BUCKETS: usize = 128;

/// Where a bucket begins. There are four to each power of two, from 256 ns.
pub fn bucket_start_ns(bucket: usize) -> u64 {
    let (octave, quarter) = (bucket.min(BUCKETS) / 4, bucket.min(BUCKETS) as u64 % 4);
    match octave {
        0 => 64 * quarter,
        _ => (32 * (4 + quarter)) << octave,
    }
}

/// A histogram of times. The store holds it field by field, so a change needs a migration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    pub sum_ns: f64,
    pub max_ns: u64,
    /// By bucket, up to the last that has any.
    pub counts: Vec<u64>,
}

impl Times {
    pub fn new(sum_ns: u64, max_ns: u64, mut counts: Vec<u64>) -> Self {
        let last = counts.iter().rposition(|&count| count > 0);
        counts.truncate(last.map_or(0, |last| last + 1));
        // The kernel goes on counting while it is read, so a maximum may belong to the next look.
        let bounds = last.map(|last| (bucket_start_ns(last), bucket_start_ns(last + 1) - 1));
        Self {
            sum_ns: sum_ns as f64,
            max_ns: bounds.map_or(0, |(low, high)| if max_ns < low { high } else { max_ns }),
            counts,
        }
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().copied().fold(0, u64::saturating_add)
    }

    pub fn record(&mut self, ns: u64, weight: u64) {
        let bucket = (1..BUCKETS)
            .take_while(|&next| bucket_start_ns(next) <= ns)
            .count();
        self.counts.resize(self.counts.len().max(bucket + 1), 0);
        self.counts[bucket] += weight;
        self.sum_ns += ns as f64 * weight as f64;
        self.max_ns = self.max_ns.max(ns);
    }

    pub fn add(&mut self, other: &Self) {
        self.counts
            .resize(self.counts.len().max(other.counts.len()), 0);
        for (sum, count) in self.counts.iter_mut().zip(&other.counts) {
            *sum = sum.saturating_add(*count);
        }
        self.sum_ns += other.sum_ns;
        self.max_ns = self.max_ns.max(other.max_ns);
    }

    /// The middle of the bucket that holds it, which is within 13% of the truth.
    pub fn percentile(&self, percent: f64) -> Option<u64> {
        let rank = (self.count() as f64 * percent / 100.0).ceil().max(1.0) as u64;
        let mut so_far = 0u64;
        let bucket = self.counts.iter().position(|&count| {
            so_far = so_far.saturating_add(count);
            so_far >= rank
        })?;
        let middle_ns = bucket_start_ns(bucket).midpoint(bucket_start_ns(bucket + 1));
        Some(middle_ns.min(self.max_ns))
    }

    pub fn percentiles(&self) -> Option<Percentiles> {
        Some(Percentiles {
            p50: self.percentile(50.0)?,
            p90: self.percentile(90.0)?,
            p99: self.percentile(99.0)?,
            p99_9: self.percentile(99.9)?,
            max: self.max_ns,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub recorded_ns: u64,
    /// The part of that in which messages could be seen. Only drops cover the rest.
    pub probed_ns: u64,
    pub requests: u64,
    pub replies: u64,
    /// By the kernel's reason.
    pub drops: Breakdown,
    pub stalls: u64,
    pub stalled_ns: u64,
    /// From arrival to read.
    pub wait: Times,
    /// From read to reply, where those were paired.
    pub reply: Times,
    /// From arrival to reply where those were paired, and elsewhere to the read.
    pub time: Times,
}

impl Tally {
    pub fn dropped(&self) -> u64 {
        self.drops.values().copied().fold(0, u64::saturating_add)
    }

    pub fn add(&mut self, other: &Self) {
        for (sum, count) in [
            (&mut self.recorded_ns, other.recorded_ns),
            (&mut self.probed_ns, other.probed_ns),
            (&mut self.requests, other.requests),
            (&mut self.replies, other.replies),
            (&mut self.stalls, other.stalls),
            (&mut self.stalled_ns, other.stalled_ns),
        ] {
            *sum = sum.saturating_add(count);
        }
        for (reason, count) in &other.drops {
            let sum = self.drops.entry(reason.clone()).or_default();
            *sum = sum.saturating_add(*count);
        }
        self.wait.add(&other.wait);
        self.reply.add(&other.reply);
        self.time.add(&other.time);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_buckets_have_no_holes() {
        let starts = [0, 3, 4, 5, 8, 12].map(bucket_start_ns);
        assert_eq!(starts, [0, 192, 256, 320, 512, 1024]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn parts_add_up_to_percentiles_within_13_percent_and_the_exact_maximum(
            parts in prop::collection::vec(prop::collection::vec(256..1u64 << 36, 1..40), 1..5),
        ) {
            let mut sum = Times::default();
            for part in &parts {
                let mut times = Times::default();
                part.iter().for_each(|&ns| times.record(ns, 1));
                sum.add(&times);
            }
            let mut all = parts.concat();
            all.sort_unstable();
            let found = sum.percentiles().unwrap();
            let median = all[all.len().div_ceil(2) - 1];
            prop_assert!(found.p50.abs_diff(median) <= median * 13 / 100);
            prop_assert_eq!(Some(&found.max), all.last());
        }
    }
}
