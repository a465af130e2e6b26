//! Turns samples into two columns that each add up: the typical message and the p99 one.
//!
//! Medians of stages don't add up. Each stage's mean over messages that took about the same time
//! does.

use std::collections::BTreeMap;

use shortwire_measure::Distribution;
use shortwire_model::explain::{Explain, Stage, StageTime};
use shortwire_model::latency::Percentile;
use shortwire_model::names::Side;
use shortwire_model::units::show_share;

use crate::layout::{Column, Layout};
use crate::step::{SLOTS, Slot};
use crate::timeline::Sample;

/// Enough to put 400 messages in the p99 column.
const CAPACITY: usize = 40_000;

/// An even sample of any number of messages, in bounded memory.
#[derive(Default)]
pub struct Reservoir {
    pub samples: Vec<Sample>,
    pub offered: u64,
}

impl Reservoir {
    pub fn offer(&mut self, sample: Sample) {
        self.offered += 1;
        if self.samples.len() < CAPACITY {
            self.samples.push(sample);
        } else if let Some(place) = self.samples.get_mut(fastrand::u64(..self.offered) as usize) {
            *place = sample;
        }
    }
}

/// Up to `most` neighbours among `sorted` whose mean stays within 1% of `target`, and none of which
/// is far from it.
fn band<'a, 'b>(sorted: &'b [&'a Sample], target: u64, most: usize) -> &'b [&'a Sample] {
    let Some(centre) =
        (0..sorted.len()).min_by_key(|&index| sorted[index].total_ns.abs_diff(target))
    else {
        return sorted;
    };
    let mut low = centre;
    let mut high = centre;
    let mut sum = sorted[centre].total_ns;
    while high - low + 1 < most {
        let count = (high - low + 2) as u64;
        let error = |index: usize| {
            let ns = sorted.get(index)?.total_ns;
            let error = ((sum + ns) / count).abs_diff(target);
            (ns.abs_diff(target) <= target / 4 && error <= target / 100).then_some((error, index))
        };
        let neighbours = [error(low.wrapping_sub(1)), error(high + 1)];
        let Some((_, next)) = neighbours.into_iter().flatten().min() else {
            break;
        };
        low = low.min(next);
        high = high.max(next);
        sum += sorted[next].total_ns;
    }
    &sorted[low..=high]
}

pub struct Waterfall<'a> {
    layout: &'a Layout,
    /// Those that fit the layout, quickest first.
    pub matched: Vec<&'a Sample>,
    typical: Vec<&'a Sample>,
    pub tail: Vec<&'a Sample>,
}

fn mean(column: &Column, samples: &[&Sample]) -> u64 {
    let count = samples.len().max(1) as u64;
    (samples.iter().map(|sample| column.ns(sample)).sum::<u64>() + count / 2) / count
}

/// The CPU on which a column's first part ended, and whether the message came there from another
/// CPU of that host.
fn placement(column: &Column, sample: &Sample) -> Option<(u16, bool)> {
    if column.side == Side::Network {
        return None;
    }
    let slots = column.slots.chunk_by(|a, b| a.0 + 2 >= b.0).next()?;
    let cpu = slots.iter().rev().find_map(|&slot| sample.cpu(slot))?;
    let previous_cpu = (0..slots[0].0)
        .rev()
        .map(Slot)
        .take_while(|slot| slot.side() == slots[0].side())
        .find_map(|slot| sample.cpu(slot));
    Some((cpu, previous_cpu.is_some_and(|previous| previous != cpu)))
}

/// The names of a column's steps, each once.
fn step_names(column: &Column) -> Vec<String> {
    let mut names = Vec::with_capacity(SLOTS);
    for slot in &column.slots {
        let name = slot.step().name().to_owned();
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

impl<'a> Waterfall<'a> {
    /// `targets` are the median and p99 of all messages, where `samples` are only some of them.
    pub fn new(
        layout: &'a Layout,
        samples: impl Iterator<Item = &'a Sample>,
        targets: Option<[u64; 2]>,
    ) -> Self {
        let mut matched: Vec<&Sample> = samples.filter(|sample| layout.fits(sample)).collect();
        matched.sort_by_key(|sample| sample.total_ns);
        let count = matched.len();
        let [p50, _, p99, _] = Percentile::FIXED.map(|percentile| {
            matched
                .get(percentile.rank(count as u64) as usize - 1)
                .map_or(0, |sample| sample.total_ns)
        });
        let [p50, p99] = targets.unwrap_or([p50, p99]);
        let typical = band(&matched, p50, count / 10).to_vec();
        let tail = band(&matched, p99, count / 100).to_vec();
        Self {
            layout,
            matched,
            typical,
            tail,
        }
    }

    fn columns(&self) -> &[Column] {
        if self.matched.is_empty() {
            &[]
        } else {
            &self.layout.columns
        }
    }

    pub fn times(&self) -> Vec<StageTime> {
        let time = |column: &Column| StageTime {
            name: column.name.into(),
            typical_ns: mean(column, &self.typical),
            tail_ns: mean(column, &self.tail),
        };
        self.columns().iter().map(time).collect()
    }

    fn stage(&self, column: &Column) -> Stage {
        let longest = self.matched.last().map_or(0, |sample| sample.total_ns);
        let mut times = Distribution::new(longest);
        let mut cpus = BTreeMap::<u16, u64>::new();
        let mut changes = 0;
        for sample in &self.matched {
            times.record(column.ns(sample), 1);
            if let Some((cpu, changed)) = placement(column, sample) {
                *cpus.entry(cpu).or_default() += 1;
                changes += u64::from(changed);
            }
        }
        let commonest_cpu = cpus.iter().max_by_key(|(_, count)| **count);
        Stage {
            name: column.name.into(),
            side: column.side,
            group: column.group,
            covers: step_names(column),
            typical_ns: mean(column, &self.typical),
            tail_ns: mean(column, &self.tail),
            cpu: commonest_cpu.map(|(&cpu, _)| cpu.into()),
            cpu_change: (!cpus.is_empty()).then(|| changes as f64 / self.matched.len() as f64),
            time_ns: times.summary(&[]),
            histogram: times.bins(),
        }
    }

    pub fn stages(&self) -> Vec<Stage> {
        self.columns()
            .iter()
            .map(|column| self.stage(column))
            .collect()
    }
}

/// Fills in the sums over `document.stages`.
pub fn add_up(document: &mut Explain, is_whole: bool) {
    let stages = &document.stages;
    if is_whole && !stages.is_empty() {
        document.typical_ns = Some(stages.iter().map(|stage| stage.typical_ns).sum());
        document.tail_ns = Some(stages.iter().map(|stage| stage.tail_ns).sum());
    }
    document.cpu_changes = stages
        .iter()
        .filter_map(|stage| stage.cpu_change)
        .reduce(|a, b| a + b);
}

/// Says why the columns deserve less trust than usual, if they do.
pub fn caveat(document: &Explain) -> Option<String> {
    match (document.samples, document.matched) {
        (_, Some(share @ ..0.9)) => Some(format!(
            "Only {} of the messages could be followed all the way, and the stages describe those.",
            show_share(share)
        )),
        (samples @ 1..100, _) => Some(format!(
            "With only {samples} messages, the p99 column is the slowest of them."
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::step::{FIRST, LAST};
    use crate::timeline::Timeline;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_column_adds_up_to_its_percentile(
            parts in prop::collection::vec(
                (1000..2000u64, prop_oneof![5 => 0..900u64, 1 => 0..900_000u64]),
                1..600,
            ),
        ) {
            let sample = |&(first, second): &(u64, u64)| {
                let mut timeline = Timeline::new(0);
                timeline.mark(FIRST, first, None);
                timeline.mark(LAST, first + second, None);
                timeline.sample
            };
            let samples: Vec<Sample> = parts.iter().map(sample).collect();
            let layout = Layout::new(FIRST..=LAST, &[], &samples);
            let times = Waterfall::new(&layout, samples.iter(), None).times();
            let mut totals: Vec<u64> = samples.iter().map(|sample| sample.total_ns).collect();
            totals.sort_unstable();
            let [p50, _, p99, _] =
                Percentile::FIXED.map(|at| totals[at.rank(totals.len() as u64) as usize - 1]);
            let typical_ns: u64 = times.iter().map(|time| time.typical_ns).sum();
            let tail_ns: u64 = times.iter().map(|time| time.tail_ns).sum();
            prop_assert!(typical_ns.abs_diff(p50) <= p50 / 100 + 2);
            prop_assert!(tail_ns.abs_diff(p99) <= p99 / 100 + 2);
        }
    }
}
