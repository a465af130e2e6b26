//! A distribution of times, summarised.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ParseError;

/// A percentile, held exactly: in floating point, 99.9% of 1,000 is a little more than 999.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Percentile(u64);

const DECIMALS: usize = 7;
const PER_PERCENT: u64 = 10u64.pow(DECIMALS as u32);

impl Percentile {
    /// Those that every result has: p50, p90, p99 and p99.9.
    pub const FIXED: [Self; 4] = [
        Self(50 * PER_PERCENT),
        Self(90 * PER_PERCENT),
        Self(99 * PER_PERCENT),
        Self(999 * PER_PERCENT / 10),
    ];

    /// The place of this percentile among `count` sorted samples, from 1 (the nearest-rank method).
    pub fn rank(self, count: u64) -> u64 {
        (u128::from(self.0) * u128::from(count))
            .div_ceil(100 * u128::from(PER_PERCENT))
            .max(1) as u64
    }

    /// Its name as a JSON field: `p99_9`.
    pub fn field(self) -> String {
        self.to_string().replace('.', "_")
    }
}

impl fmt::Display for Percentile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!(
            "p{}.{:0DECIMALS$}",
            self.0 / PER_PERCENT,
            self.0 % PER_PERCENT
        );
        formatter.pad(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl FromStr for Percentile {
    type Err = ParseError;

    /// Reads `99.9`, `p99.9` or `p99_9`.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text
            .trim()
            .trim_start_matches(['p', 'P'])
            .trim_end_matches('%');
        let (whole, fraction) = text.split_once(['.', '_']).unwrap_or((text, ""));
        match format!("{whole}{fraction:0<DECIMALS$}").parse() {
            Ok(value)
                if !whole.is_empty()
                    && fraction.len() <= DECIMALS
                    && value <= 100 * PER_PERCENT =>
            {
                Ok(Self(value))
            }
            _ => Err(ParseError(format!(
                "write a percentile from 0 to 100 with up to {DECIMALS} decimals, such as 99.99"
            ))),
        }
    }
}

/// Nanoseconds. `min`, `mean`, `stddev` and `max` are exact to the nanosecond, and percentiles to
/// 0.1%.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    pub min: u64,
    pub mean: u64,
    pub stddev: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
    pub max: u64,
    /// The further percentiles that the user asked for, by field name.
    #[serde(flatten)]
    pub extra: BTreeMap<String, u64>,
}

impl Latency {
    /// Every percentile that it holds, lowest first.
    pub fn percentiles(&self) -> Vec<(Percentile, u64)> {
        let mut sorted = BTreeMap::new();
        for (field, &ns) in &self.extra {
            if let Ok(percentile) = field.parse::<Percentile>() {
                sorted.insert(percentile, ns);
            }
        }
        let fixed = [self.p50, self.p90, self.p99, self.p99_9];
        sorted.extend(Percentile::FIXED.into_iter().zip(fixed));
        sorted.into_iter().collect()
    }

    /// Every field by its name, in the order for showing them.
    pub fn fields(&self) -> Vec<(String, u64)> {
        let mut fields = vec![
            ("min".to_owned(), self.min),
            ("mean".to_owned(), self.mean),
            ("stddev".to_owned(), self.stddev),
        ];
        for (percentile, ns) in self.percentiles() {
            fields.push((percentile.field(), ns));
        }
        fields.push(("max".to_owned(), self.max));
        fields
    }
}

/// A point of a percentile curve.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quantile {
    pub percentile: f64,
    pub ns: u64,
}

/// One bar of a histogram: the samples from `from_ns` up to, but not including, `to_ns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Bin {
    pub from_ns: u64,
    pub to_ns: u64,
    pub count: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_exact() {
        let [p50, _, p99, p99_9] = Percentile::FIXED;
        assert_eq!(
            (p99_9.rank(1000), p99.rank(101), p50.rank(u64::MAX)),
            (999, 100, 1 << 63)
        );
    }

    #[test]
    fn names_read_back() {
        for (text, field) in [
            ("99.99", "p99_99"),
            ("P99_9", "p99_9"),
            ("100", "p100"),
            ("0", "p0"),
            ("50.0", "p50"),
        ] {
            let percentile: Percentile = text.parse().unwrap();
            assert_eq!(
                (percentile.field().as_str(), field.parse()),
                (field, Ok(percentile))
            );
        }
        for bad in ["", "p", "101", "999", "9.99999999", "-1", "1.2.3"] {
            assert!(bad.parse::<Percentile>().is_err(), "{bad}");
        }
    }
}
