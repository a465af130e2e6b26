//! Turns each variant's samples into its entry of the document.

use shortwire_model::compare::{Contrast, Flag, Recipe, StageChange, Step, Variant};
use shortwire_model::latency::Quantile;
use shortwire_model::names::{Better, Side, Verdict};

use super::contrast::{Judge, centre};
use super::{Sample, Tail};
use crate::statistics::{Estimate, mean};

/// A stage counts as changed if its interval excludes zero, and the change is more than this share
/// of the round trip.
const NOTABLE_SHARE: f64 = 0.01;
/// A tail is flagged if its verdict is `worse`, and it grew by more than this.
const TAIL_MARGIN: f64 = 0.1;
/// Loss that comes in bursts is too noisy for a verdict. So it is also flagged if it is above twice
/// the other variant's, plus this.
const NOTABLE_FAILURE: f64 = 0.001;

type StageName<'a> = (Side, &'a str);

/// One variant's samples. The results are a table, with a row for each round and a column for each
/// variant.
#[derive(Clone, Debug, Default)]
pub struct Column {
    pub name: String,
    pub recipe: Recipe,
    /// The index of a column that this one is judged against, besides the baseline.
    pub versus: Option<usize>,
    pub samples: Vec<Sample>,
}

impl Column {
    /// The figures of the rounds that have one.
    fn present(&self, pick: impl Fn(&Sample) -> Option<f64>) -> Vec<f64> {
        self.samples.iter().filter_map(pick).collect()
    }

    fn values(&self) -> Vec<Option<f64>> {
        self.samples.iter().map(|sample| sample.value).collect()
    }

    fn failures(&self) -> Vec<Option<f64>> {
        let failures = self.present(|sample| sample.failure);
        failures.into_iter().map(Some).collect()
    }

    fn mean_failure(&self) -> Option<f64> {
        mean(&self.present(|sample| sample.failure))
    }

    /// The p99 of each round that measured one. As in [`Self::values`], `None` is a lost round.
    fn tails(&self) -> Vec<Option<f64>> {
        let mut tails = Vec::new();
        for sample in &self.samples {
            match sample.tail {
                Tail::NotMeasured => {}
                Tail::Unanswered => tails.push(None),
                Tail::Nanos(ns) => tails.push(Some(ns)),
            }
        }
        tails
    }

    fn mean_tail_ns(&self) -> Option<f64> {
        let tails: Option<Vec<f64>> = self.tails().into_iter().collect();
        centre(&tails?)
    }

    fn loses_more_than(&self, base: &Self, judge: &Judge) -> bool {
        let judge = Judge {
            is_share: true,
            ..*judge
        };
        let contrast = judge.contrast(&base.failures(), &self.failures());
        if contrast.verdict == Some(Verdict::Worse) {
            return true;
        }
        match (self.mean_failure(), base.mean_failure()) {
            (Some(ours), Some(theirs)) => ours > 2.0 * theirs + NOTABLE_FAILURE,
            _ => false,
        }
    }

    fn has_worse_tail_than(&self, base: &Self, judge: &Judge) -> bool {
        let contrast = judge.contrast(&base.tails(), &self.tails());
        contrast.verdict == Some(Verdict::Worse)
            && contrast.ratio.is_none_or(|ratio| ratio > 1.0 + TAIL_MARGIN)
    }

    /// The verdict on the metric, with flags for any harm that the metric hides.
    pub fn against(&self, base: &Self, judge: &Judge) -> Contrast {
        let mut contrast = judge.contrast(&base.values(), &self.values());
        if contrast.verdict == Some(Verdict::Worse) {
            return contrast;
        }
        let judge_of_harm = Judge {
            better: Better::Lower,
            margin: TAIL_MARGIN,
            is_share: false,
            is_linear: false,
            ..*judge
        };
        if self.loses_more_than(base, &judge_of_harm) {
            contrast.flags.push(Flag::LosesPackets);
        }
        if self.has_worse_tail_than(base, &judge_of_harm) {
            contrast.flags.push(Flag::WorsensTail);
        }
        contrast
    }

    /// The mean of one point of the rounds' curves, if every round reached it.
    fn curve_point(&self, index: usize) -> Option<Quantile> {
        let mut times = Vec::new();
        for sample in &self.samples {
            times.push(sample.curve.get(index)?.ns as f64);
        }
        let ns = centre(&times)? as u64;
        Some(Quantile {
            ns,
            ..self.samples[0].curve[index]
        })
    }

    fn curve(&self) -> Vec<Quantile> {
        (0..).map_while(|index| self.curve_point(index)).collect()
    }

    /// Each round's time in a stage. It is `None` for a trial that has no stages at all, and 0 for
    /// one that has only others.
    fn times_in(&self, (side, name): StageName<'_>) -> Vec<Option<f64>> {
        let time = |sample: &Sample| {
            if sample.stages.is_empty() {
                return None;
            }
            let mut ns = 0.0;
            for stage in &sample.stages {
                if stage.side == side && stage.name == name {
                    ns += stage.ns;
                }
            }
            Some(ns)
        };
        self.samples.iter().map(time).collect()
    }

    fn stage_changes(
        &self,
        base: Option<&Self>,
        names: &[StageName<'_>],
        judge: &Judge,
    ) -> Vec<StageChange> {
        let total = |sample: &Sample| sample.stages.iter().map(|stage| stage.ns).sum();
        let totals: Vec<f64> = self.samples.iter().map(total).collect();
        let notable_ns = NOTABLE_SHARE * mean(&totals).unwrap_or(0.0);
        let risk = judge.risk() / names.len() as f64;

        let mut changes = Vec::new();
        for &(side, name) in names {
            let ours = self.times_in((side, name));
            let measured: Vec<f64> = ours.iter().flatten().copied().collect();
            let Some(typical_ns) = mean(&measured) else {
                continue;
            };
            let theirs = base.map(|base| base.times_in((side, name)));
            let mut differences = Vec::new();
            for pair in ours.into_iter().zip(theirs.unwrap_or_default()) {
                if let (Some(ours), Some(theirs)) = pair {
                    differences.push(ours - theirs);
                }
            }
            let estimate = Estimate::of(&differences);
            let interval = estimate.and_then(|estimate| estimate.interval(risk));
            let changed = interval.is_some_and(|[low, high]| {
                let excludes_zero = low * high > 0.0;
                excludes_zero && low.midpoint(high).abs() > notable_ns
            });
            changes.push(StageChange {
                name: name.into(),
                side,
                typical_ns,
                difference_ns: estimate.map(|estimate| estimate.mean),
                difference_interval_ns: interval,
                changed,
            });
        }
        changes
    }
}

/// Every stage that any trial had, in path order.
fn stage_names(columns: &[Column]) -> Vec<StageName<'_>> {
    let mut names = Vec::new();
    for sample in columns.iter().flat_map(|column| &column.samples) {
        // A new stage goes after all those that come before it in this trial.
        let mut next = 0;
        for stage in &sample.stages {
            let name = (stage.side, stage.name.as_str());
            match names.iter().position(|known| *known == name) {
                Some(at) => next = next.max(at + 1),
                None => {
                    names.insert(next, name);
                    next += 1;
                }
            }
        }
    }
    names
}

/// The first column is the baseline.
pub fn analyse(columns: &[Column], judge: Judge) -> Vec<Variant> {
    let lacks_logarithm = |sample: &Sample| sample.value.is_some_and(|value| value <= 0.0);
    let mut samples = columns.iter().flat_map(|column| &column.samples);
    let judge = Judge {
        family: columns.len().saturating_sub(1),
        is_linear: judge.is_share || samples.any(lacks_logarithm),
        ..judge
    };
    let average = if judge.is_linear { mean } else { centre };
    let names = stage_names(columns);

    let mut variants = Vec::new();
    for (index, column) in columns.iter().enumerate() {
        let baseline = (index > 0).then(|| &columns[0]);
        let versus = column.versus.map(|at| &columns[at]);
        let contrast = baseline.map(|baseline| column.against(baseline, &judge));
        let step = versus.map(|versus| Step {
            versus: versus.name.clone(),
            contrast: column.against(versus, &judge),
        });
        let stages = if judge.is_paired {
            column.stage_changes(versus.or(baseline), &names, &judge)
        } else {
            Vec::new()
        };
        variants.push(Variant {
            name: column.name.clone(),
            value: average(&column.present(|sample| sample.value)),
            contrast: contrast.unwrap_or_default(),
            step,
            values: column.values(),
            failure: column.mean_failure(),
            tail_ns: column.mean_tail_ns(),
            rtt_curve: column.curve(),
            stages,
            io: column.samples.first().and_then(|sample| sample.io),
            server_io: column.samples.first().and_then(|sample| sample.server_io),
            recipe: column.recipe.clone(),
        });
    }
    variants
}
