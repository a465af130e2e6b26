//! A set of CPUs, which reads and writes as the kernel's lists and masks do.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ParseError;
use crate::units::{CPU_LIMIT, Cpus, show_cpus};

/// In JSON it is a list such as `"0-3,8"`, which stays short on a large host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct CpuSet(Vec<u32>);

impl CpuSet {
    /// Reads hexadecimal groups of 32 bits, as in `00000001,000000ff`.
    pub fn from_mask(text: &str) -> Option<Self> {
        let mut words = Vec::new();
        for group in text.trim().rsplit(',') {
            words.push(u32::from_str_radix(group, 16).ok()?);
        }
        while words.last() == Some(&0) {
            words.pop();
        }
        (words.len() <= CPU_LIMIT / 32).then_some(Self(words))
    }

    pub fn mask(&self) -> String {
        let groups: Vec<String> = self
            .0
            .iter()
            .rev()
            .map(|word| format!("{word:08x}"))
            .collect();
        if groups.is_empty() {
            "0".into()
        } else {
            groups.join(",").trim_start_matches('0').into()
        }
    }

    pub fn contains(&self, cpu: usize) -> bool {
        self.0
            .get(cpu / 32)
            .is_some_and(|word| word >> (cpu % 32) & 1 == 1)
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        let words = self.0.iter().enumerate().filter(|(_, word)| **word != 0);
        words.flat_map(|(index, word)| {
            (0..32)
                .filter(move |bit| word >> bit & 1 == 1)
                .map(move |bit| 32 * index + bit)
        })
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its CPU, if it has just one.
    pub fn only(&self) -> Option<usize> {
        self.iter().next().filter(|_| self.len() == 1)
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut words = Vec::new();
        for cpu in cpus.into_iter().filter(|&cpu| cpu < CPU_LIMIT) {
            words.resize(words.len().max(cpu / 32 + 1), 0);
            words[cpu / 32] |= 1 << (cpu % 32);
        }
        Self(words)
    }
}

impl FromStr for CpuSet {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut ranges = Vec::new();
        for part in text.split(',') {
            let Some(range) = Cpus::range(part) else {
                return Err(ParseError(format!(
                    "write CPUs below {CPU_LIMIT}, as in 0-3,8"
                )));
            };
            ranges.push(range);
        }
        Ok(ranges.into_iter().flatten().collect())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&show_cpus(&self.iter().collect::<Vec<_>>()))
    }
}

impl TryFrom<String> for CpuSet {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn masks_break_at_32_bits() {
        for (cpu, mask) in [
            (0, "1"),
            (31, "80000000"),
            (32, "1,00000000"),
            (63, "80000000,00000000"),
            (64, "1,00000000,00000000"),
        ] {
            assert_eq!(CpuSet::from_iter([cpu]).mask(), mask);
        }
        assert_eq!(
            CpuSet::from_mask(&format!("00,80000000{}\n", ",00000000".repeat(35)))
                .unwrap()
                .only(),
            Some(1151)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn lists_and_masks_read_back(cpus in prop::collection::btree_set(0..1152usize, 0..80)) {
            let set: CpuSet = cpus.iter().copied().collect();
            prop_assert!(set.iter().eq(cpus) && set.to_string().parse() == Ok(set.clone()));
            prop_assert_eq!(CpuSet::from_mask(&set.mask()), Some(set));
        }
    }
}
