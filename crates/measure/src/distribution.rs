//! Times in fixed memory: an HDR histogram, and exact sums beside it.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use shortwire_model::latency::{Bin, Latency, Percentile, Quantile};

/// Percentiles are right to 0.1%.
const SIGNIFICANT_DIGITS: u8 = 3;
/// The bounds of a small histogram's bars within each decade, in tenths.
const STEPS: [u64; 6] = [10, 15, 20, 30, 50, 70];
/// The points of a curve below p90, as the percentage of the samples that are slower.
const CURVE_BODY: [u64; 9] = [100, 90, 75, 60, 50, 40, 30, 20, 15];
/// The same within each further decade: of a thousand samples, of ten thousand, and so on.
const CURVE_TAIL: [u64; 6] = [100, 70, 50, 30, 20, 15];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Packed", into = "Packed")]
pub struct Distribution {
    histogram: Histogram<u64>,
    /// The histogram's upper bound, until [`Self::allocate`] has given it its memory.
    unallocated_ns: Option<u64>,
    min: u64,
    max: u64,
    sum: u128,
    sum_of_squares: u128,
}

/// A distribution on its way to another host, with nothing rounded.
#[derive(Serialize, Deserialize)]
struct Packed {
    highest_ns: u64,
    buckets: Vec<(u64, u64)>,
    extremes: [u64; 2],
    sums: [u128; 2],
}

impl From<Distribution> for Packed {
    fn from(whole: Distribution) -> Self {
        let buckets = whole
            .histogram
            .iter_recorded()
            .map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value()))
            .collect();
        Self {
            highest_ns: whole.unallocated_ns.unwrap_or(whole.histogram.high()),
            buckets,
            extremes: [whole.min, whole.max],
            sums: [whole.sum, whole.sum_of_squares],
        }
    }
}

impl From<Packed> for Distribution {
    fn from(packed: Packed) -> Self {
        let [min, max] = packed.extremes;
        let [sum, sum_of_squares] = packed.sums;
        let mut histogram = histogram_up_to(packed.highest_ns);
        for (ns, count) in packed.buckets {
            histogram.saturating_record_n(ns, count);
        }
        Self {
            histogram,
            unallocated_ns: None,
            min,
            max,
            sum,
            sum_of_squares,
        }
    }
}

fn histogram_up_to(highest_ns: u64) -> Histogram<u64> {
    Histogram::new_with_max(highest_ns.max(2), SIGNIFICANT_DIGITS).expect("the bounds are valid")
}

impl Distribution {
    /// Samples above `highest_ns` keep the mean and the maximum exact, but count as `highest_ns` in
    /// percentiles.
    pub fn new(highest_ns: u64) -> Self {
        Self {
            histogram: histogram_up_to(0),
            unallocated_ns: Some(highest_ns),
            min: u64::MAX,
            max: 0,
            sum: 0,
            sum_of_squares: 0,
        }
    }

    /// Takes its memory, and touches every page. The first sample does that otherwise, in the
    /// middle of the run.
    #[cold]
    pub fn allocate(&mut self) {
        if let Some(highest_ns) = self.unallocated_ns.take() {
            self.histogram = histogram_up_to(highest_ns);
            std::hint::black_box(&mut self.histogram).reset();
        }
    }

    #[inline]
    pub fn record(&mut self, ns: u64, times: u64) {
        if self.unallocated_ns.is_some() {
            self.allocate();
        }
        self.histogram.saturating_record_n(ns, times);
        self.min = self.min.min(ns);
        self.max = self.max.max(ns);
        let total = u128::from(ns) * u128::from(times);
        self.sum += total;
        self.sum_of_squares = self
            .sum_of_squares
            .saturating_add(total.saturating_mul(ns.into()));
    }

    /// Adds a distribution that was made with the same `highest_ns`.
    pub fn add(&mut self, other: &Self) {
        if !other.histogram.is_empty() {
            self.allocate();
            self.histogram
                .add(&other.histogram)
                .expect("both have the same bounds");
            self.min = self.min.min(other.min);
            self.max = self.max.max(other.max);
            self.sum += other.sum;
            self.sum_of_squares = self.sum_of_squares.saturating_add(other.sum_of_squares);
        }
    }

    /// Moves everything out of `other`.
    pub fn absorb(&mut self, other: &mut Self) {
        self.add(other);
        other.clear();
    }

    pub fn clear(&mut self) {
        if !self.histogram.is_empty() {
            self.histogram.reset();
            self.min = u64::MAX;
            self.max = 0;
            self.sum = 0;
            self.sum_of_squares = 0;
        }
    }

    pub fn count(&self) -> u64 {
        self.histogram.len()
    }

    pub fn histogram(&self) -> &Histogram<u64> {
        &self.histogram
    }

    /// The value of each bucket that has samples, and their number. A value is never below its
    /// samples.
    fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let buckets = self.histogram.iter_recorded();
        buckets.map(|bucket| {
            (
                bucket.value_iterated_to().clamp(self.min, self.max),
                bucket.count_at_value(),
            )
        })
    }

    /// The `rank`th smallest sample, from 1.
    pub fn at_rank(&self, rank: u64) -> Option<u64> {
        let mut seen = 0;
        for (value, count) in self.buckets() {
            seen += count;
            if seen >= rank {
                return Some(value);
            }
        }
        None
    }

    pub fn summary(&self, extra: &[Percentile]) -> Option<Latency> {
        let count = u128::from(self.count());
        let at = |percentile: Percentile| {
            self.at_rank(percentile.rank(self.count()))
                .unwrap_or(self.max)
        };
        let floor = self.sum.checked_div(count)?;
        let remainder = self.sum % count;
        // Centred in integers first: in floating point, two huge and nearly equal sums would
        // cancel.
        let centred = self
            .sum_of_squares
            .saturating_sub(floor.saturating_mul(self.sum + remainder));
        let variance = centred as f64 / count as f64 - (remainder as f64 / count as f64).powi(2);
        let [p50, p90, p99, p99_9] = Percentile::FIXED.map(at);
        let extra = extra
            .iter()
            .filter(|percentile| !Percentile::FIXED.contains(percentile));
        Some(Latency {
            min: self.min,
            mean: ((self.sum + count / 2) / count) as u64,
            stddev: variance.max(0.0).sqrt().round() as u64,
            p50,
            p90,
            p99,
            p99_9,
            max: self.max,
            extra: extra
                .map(|&percentile| (percentile.field(), at(percentile)))
                .collect(),
        })
    }

    /// Points from the minimum on, each with a smaller share of slower samples, for as long as
    /// there are any.
    pub fn curve(&self) -> Vec<Quantile> {
        let count = self.count();
        // Each point has `slower` samples above it, out of every `of`.
        let mut shares: Vec<(u64, u64)> = CURVE_BODY.map(|slower| (slower, 100)).into();
        for decade in 1..10 {
            shares.extend(CURVE_TAIL.map(|slower| (slower, 100 * 10u64.pow(decade))));
        }
        let mut curve = Vec::new();
        for (slower, of) in shares {
            let above = (u128::from(count) * u128::from(slower) / u128::from(of)) as u64;
            if above == 0 {
                break;
            }
            let Some(ns) = self.at_rank((count - above).max(1)) else {
                break;
            };
            let percentile = (100 * (of - slower)) as f64 / of as f64;
            curve.push(Quantile { percentile, ns });
        }
        curve
    }

    /// Six bars to a decade, from the one that holds the minimum to the one that holds the maximum.
    pub fn bins(&self) -> Vec<Bin> {
        let mut bounds = vec![0];
        for decade in 0..17 {
            bounds.extend(STEPS.map(|step| step * 10u64.pow(decade)));
        }
        let all = bounds.windows(2).map(|pair| Bin {
            from_ns: pair[0],
            to_ns: pair[1],
            count: 0,
        });
        let mut bins: Vec<Bin> = all
            .filter(|bin| bin.to_ns > self.min && bin.from_ns <= self.max)
            .collect();
        for (value, count) in self.buckets() {
            let index = bins.partition_point(|bin| bin.to_ns <= value);
            bins[index].count += count;
        }
        bins
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn figures_are_right_after_a_hundred_billion_samples() {
        let (mut total, mut part) = (
            Distribution::new(1_000_000_000),
            Distribution::new(1_000_000_000),
        );
        part.record(900_000_000, 980_000_000);
        part.record(900_000_100, 10_000_000);
        part.record(1_000_000_000, 10_000_000);
        (0..100).for_each(|_| total.add(&part));
        let summary = total.summary(&[]).unwrap();
        assert_eq!(total.count(), 100_000_000_000);
        assert_eq!(
            (summary.min, summary.mean, summary.stddev, summary.max),
            (900_000_000, 901_000_001, 9_949_874, 1_000_000_000)
        );
        assert!((900_000_000..900_900_000).contains(&summary.p99));
        assert_eq!(summary.p99_9, 1_000_000_000);
    }

    #[test]
    fn a_tiny_spread_around_a_large_mean_survives() {
        let mut times = Distribution::new(1 << 40);
        times.record(600_000_000_000, 50_000_000_000);
        times.record(600_000_000_006, 50_000_000_000);
        assert_eq!(times.summary(&[]).unwrap().stddev, 3);
    }

    #[test]
    fn no_samples_give_no_figures() {
        let times = Distribution::new(1000);
        assert_eq!((times.summary(&[]), times.bins()), (None, Vec::new()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn percentiles_are_within_a_thousandth_of_the_sorted_samples(
            mut samples in prop::collection::vec(0u64..50_000_000, 1..300),
        ) {
            let mut times = Distribution::new(50_000_000);
            samples.iter().for_each(|&ns| times.record(ns, 1));
            samples.sort_unstable();
            let summary = times.summary(&["12.5".parse().unwrap()]).unwrap();
            for (percentile, value) in summary.percentiles() {
                let exact = samples[percentile.rank(samples.len() as u64) as usize - 1];
                prop_assert!((exact..=exact + exact / 1000).contains(&value));
                prop_assert!(value <= summary.max);
            }
            let binned: u64 = times.bins().iter().map(|bin| bin.count).sum();
            prop_assert_eq!(binned, samples.len() as u64);
        }
    }
}
