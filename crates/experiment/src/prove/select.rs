//! Which of a plan's changes earn their place. It sees only sets of changes and their rounds.
//!
//! A first experiment tries each change alone, and leaves each out of the whole. Whatever helped in
//! either way is a candidate. Fresh experiments then drop the weakest candidate until each that is
//! left helps the others.

use shortwire_base::Result;
use shortwire_model::compare::Contrast;
use shortwire_model::names::Verdict;
use shortwire_model::tune::Evidence;

use crate::compare::{Column, Judge};

/// Indexes of changes, rising.
pub type Set = Vec<usize>;

pub trait Trials {
    /// Whether these changes can be made without the rest.
    fn can_apply(&mut self, set: &Set) -> Result<bool>;
    /// Runs one interleaved experiment, and returns a column for each set.
    fn play(&mut self, sets: &[Set]) -> Result<Vec<Column>>;
}

#[derive(Debug, Default)]
pub struct Proof {
    pub kept: Set,
    pub evidence: Vec<Evidence>,
    /// The last experiment. Its first column is the host as it was.
    pub columns: Vec<Column>,
}

/// One experiment, with a column for each set that could be applied. The first set is empty.
struct Played {
    sets: Vec<Set>,
    columns: Vec<Column>,
}

impl Played {
    fn new(trials: &mut impl Trials, wanted: impl IntoIterator<Item = Set>) -> Result<Self> {
        let mut sets = vec![Set::new()];
        for set in wanted {
            if !sets.contains(&set) && trials.can_apply(&set)? {
                sets.push(set);
            }
        }
        Ok(Self {
            columns: trials.play(&sets)?,
            sets,
        })
    }

    fn contrast(&self, with: &Set, without: &Set, judge: &Judge) -> Option<Contrast> {
        let column = |wanted: &Set| {
            self.sets
                .iter()
                .position(|set| set == wanted)
                .map(|at| &self.columns[at])
        };
        Some(column(with)?.against(column(without)?, judge))
    }
}

fn without(set: &Set, change: usize) -> Set {
    set.iter()
        .copied()
        .filter(|&other| other != change)
        .collect()
}

pub fn helps(contrast: &Contrast) -> bool {
    contrast.verdict == Some(Verdict::Better) && contrast.flags.is_empty()
}

/// The whole set, and then the set without each of its changes in turn.
fn whole_and_all_but_one(set: &Set) -> Vec<Set> {
    let mut sets = vec![set.clone()];
    sets.extend(set.iter().map(|&change| without(set, change)));
    sets
}

/// A change that the others can't be applied without has no `together`, and stays a candidate.
fn is_candidate(Evidence { alone, together }: &Evidence) -> bool {
    together.as_ref().is_none_or(helps) || alone.as_ref().is_some_and(helps)
}

/// Of the changes that were not shown to help the others, the one with the least gain.
fn weakest(kept: &Set, evidence: &[Evidence], judge: &Judge) -> Option<usize> {
    let mut doubtful = Vec::new();
    for &change in kept {
        if let Some(contrast) = &evidence[change].together
            && !helps(contrast)
        {
            let gain = contrast
                .difference
                .map_or(f64::MIN, |difference| judge.merit(difference));
            doubtful.push((change, gain));
        }
    }
    let (change, _) = doubtful
        .into_iter()
        .min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    Some(change)
}

pub fn prove(changes: usize, judge: Judge, trials: &mut impl Trials) -> Result<Proof> {
    let all: Set = (0..changes).collect();
    let nothing = Set::new();
    let each_alone = all.iter().map(|&change| vec![change]);
    let mut played = Played::new(trials, each_alone.chain(whole_and_all_but_one(&all)))?;
    // No correction for multiple tests, since a false candidate still has to pass the next
    // experiment.
    let lenient = Judge { family: 1, ..judge };
    let mut evidence = Vec::new();
    let mut kept = Set::new();
    for &change in &all {
        let found = Evidence {
            alone: played.contrast(&vec![change], &nothing, &lenient),
            together: played.contrast(&all, &without(&all, change), &lenient),
        };
        if is_candidate(&found) {
            kept.push(change);
        }
        evidence.push(found);
    }

    while !kept.is_empty() {
        played = Played::new(trials, whole_and_all_but_one(&kept))?;
        let strict = Judge {
            family: kept.len(),
            ..judge
        };
        for &change in &kept {
            evidence[change].together = played.contrast(&kept, &without(&kept, change), &strict);
        }
        if let Some(change) = weakest(&kept, &evidence, &judge) {
            kept = without(&kept, change);
            continue;
        }
        // Each helps the others. Together they must also beat the host as it was.
        let overall = played.contrast(&kept, &nothing, &lenient);
        if !overall.as_ref().is_some_and(helps) {
            kept.clear();
        }
        break;
    }
    Ok(Proof {
        kept,
        evidence,
        columns: played.columns,
    })
}

#[cfg(test)]
mod tests {
    use shortwire_model::names::Better;

    use super::*;
    use crate::compare::Sample;

    /// A host whose round trip follows from the changes, with 3% of noise. `None` if they can't be
    /// made.
    struct Model(fn(&dyn Fn(usize) -> bool) -> Option<f64>, fastrand::Rng);

    impl Trials for Model {
        fn can_apply(&mut self, set: &Set) -> Result<bool> {
            Ok(self.0(&|change| set.contains(&change)).is_some())
        }

        fn play(&mut self, sets: &[Set]) -> Result<Vec<Column>> {
            let column = |set: &Set| {
                let level = self.0(&|change| set.contains(&change)).unwrap();
                let samples = (0..10).map(|_| Sample {
                    value: Some(level * (1.0 + 0.1 * self.1.f64())),
                    ..Sample::default()
                });
                Column {
                    samples: samples.collect(),
                    ..Column::default()
                }
            };
            Ok(sets.iter().map(column).collect())
        }
    }

    fn kept(changes: usize, host: fn(&dyn Fn(usize) -> bool) -> Option<f64>) -> Set {
        let judge = Judge {
            better: Better::Lower,
            margin: 0.02,
            is_share: false,
            is_paired: true,
            is_linear: false,
            family: 1,
        };
        prove(
            changes,
            judge,
            &mut Model(host, fastrand::Rng::with_seed(3)),
        )
        .unwrap()
        .kept
    }

    fn by(applies: bool, factor: f64) -> f64 {
        if applies { factor } else { 1.0 }
    }

    #[test]
    fn only_what_helps_is_kept() {
        assert_eq!(kept(3, |has| Some(by(has(0), 0.8) * by(has(2), 1.3))), [0]);
        assert_eq!(kept(6, |_| Some(1.0)), [0; 0]);
    }

    #[test]
    fn a_change_that_harms_alone_is_kept_with_the_one_that_it_needs() {
        assert_eq!(
            kept(3, |has| Some(if has(0) && has(2) {
                0.5
            } else {
                by(has(0), 16.0)
            })),
            [0, 2]
        );
    }

    #[test]
    fn of_two_that_do_the_same_one_is_kept() {
        assert_eq!(kept(2, |has| Some(by(has(0) || has(1), 0.7))).len(), 1);
    }

    #[test]
    fn a_change_that_another_needs_stays_only_with_that_one() {
        assert_eq!(
            kept(2, |has| (has(0) || !has(1)).then(|| by(has(1), 0.7))),
            [0, 1]
        );
        assert_eq!(kept(2, |has| (has(0) || !has(1)).then_some(1.0)), [0; 0]);
    }
}
