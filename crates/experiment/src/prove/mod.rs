//! `tune prove`: tries a plan's changes against a workload, and keeps those that help.

mod select;

use std::time::SystemTime;

use shortwire_base::parameter::{METRIC, ROUNDS};
use shortwire_base::{Error, Result};
use shortwire_model::compare::Comparison;
use shortwire_model::condition::Metric;
use shortwire_model::names::{Better, Goal, Verdict};
use shortwire_model::tune::{Change, Evidence, Plan, Skipped};
use shortwire_model::units::show_share;

use crate::compare::experiment::{Experiment, Recipe, Text, Written};
use crate::compare::variant::{Syntax, VariantSpec, is_ours};
use crate::compare::{
    Admitted, Column, Criteria, Overrides, Testbench, TrialRunner, document, label, rounds,
};
use crate::statistics::mean;
use select::Set;

/// Smaller than an experiment's, since many changes are worth only a few percent each.
const MARGIN: f64 = 0.02;

/// A plan and a workload that have been checked, as far as that needs no host.
pub struct Proving {
    plan: Plan,
    workload: VariantSpec,
    criteria: Criteria,
}

struct Prover<'a> {
    proving: &'a Proving,
    runner: TrialRunner,
    /// Those that the host doesn't have already.
    changes: Vec<Change>,
    progress: &'a dyn Fn(&str),
}

impl Prover<'_> {
    fn admit(&mut self, set: &[usize]) -> Result<Admitted> {
        let written = |&at: &usize| Written {
            value: self.changes[at].clone(),
            place: "the plan".into(),
        };
        let settings = set.iter().map(written).collect();
        // Without a far host the plan is for this one, whichever end of the workload that is.
        let spec = if self.runner.can_start_servers() {
            self.proving.workload.with_settings(settings, Vec::new())
        } else {
            self.proving.workload.with_settings(Vec::new(), settings)
        };
        self.runner.reserve(&spec)?;
        self.runner.admit(spec)
    }

    fn name(&self, set: &Set, largest: &Set) -> String {
        let list = |set: &[usize]| {
            set.iter()
                .map(|&at| label(&self.changes[at]))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let left_out: Set = largest
            .iter()
            .copied()
            .filter(|at| !set.contains(at))
            .collect();
        match set.len() {
            0 => "as it was".into(),
            1 => list(set),
            _ if set == largest => format!("all {} together", set.len()),
            _ => format!("all but {}", list(&left_out)),
        }
    }

    /// Takes out the changes that the host has already.
    fn skip_those_in_force(&mut self) -> Result<Vec<Skipped>> {
        let all: Set = (0..self.changes.len()).collect();
        let in_force = self.admit(&all)?.in_force;
        let idle = self
            .changes
            .extract_if(.., |change| in_force.contains(&label(change)));
        let reason = "the host is set that way already";
        Ok(idle
            .map(|change| Skipped {
                key: change.key,
                reason: reason.into(),
                evidence: None,
            })
            .collect())
    }

    /// Runs the experiments, and adds each change to the `changes` or the `skipped` of `proven`.
    fn sort_into(mut self, proven: &mut Plan) -> Result<()> {
        let started = SystemTime::now();
        let criteria = &self.proving.criteria;
        let proof = select::prove(self.changes.len(), criteria.judge, &mut self);
        let proof = self.runner.with_restore_failures(proof)?;
        let comparison = document::build("tune prove", &proof.columns, criteria, started);
        proven.notes.clone_from(&comparison.notes);
        proven.proof = Some(Box::new(Comparison {
            place: self.runner.place(),
            ..comparison
        }));
        for (at, (change, evidence)) in self.changes.into_iter().zip(proof.evidence).enumerate() {
            if proof.kept.contains(&at) {
                proven.changes.push(Change {
                    evidence: Some(evidence),
                    ..change
                });
            } else {
                let reason = why_dropped(&evidence);
                proven.skipped.push(Skipped {
                    key: change.key,
                    reason,
                    evidence: Some(evidence),
                });
            }
        }
        Ok(())
    }
}

/// Fails if every combination lacks a value in most rounds. "No benefit" would then mislead, since
/// nothing was measured.
fn require_values(columns: &[Column], metric: &Metric) -> Result<()> {
    let has_values = |column: &Column| {
        let with_value = column
            .samples
            .iter()
            .filter(|sample| sample.value.is_some());
        2 * with_value.count() >= column.samples.len()
    };
    if columns.iter().any(has_values) {
        return Ok(());
    }
    let failures: Vec<f64> = columns[0]
        .samples
        .iter()
        .filter_map(|sample| sample.failure)
        .collect();
    let cause = mean(&failures)
        .map(|share| format!(", since {} of the requests failed", show_share(share)));
    Err(Error::failed(format!(
        "with or without the changes, most rounds gave no {}{}. Judge by that first, with \
         {METRIC} failure. The host is as it was.",
        metric.name(),
        cause.unwrap_or_default()
    )))
}

impl select::Trials for Prover<'_> {
    fn can_apply(&mut self, set: &Set) -> Result<bool> {
        let rehearsed = self
            .admit(set)
            .and_then(|admitted| self.runner.rehearse_settings(&admitted));
        // The whole plan must work. A part of it may lack what its changes build on.
        if set.len() == self.changes.len() || !self.runner.restore_failures().is_empty() {
            rehearsed.map(|()| true)
        } else {
            Ok(rehearsed.is_ok())
        }
    }

    fn play(&mut self, sets: &[Set]) -> Result<Vec<Column>> {
        let variants: Vec<Admitted> = sets
            .iter()
            .map(|set| self.admit(set))
            .collect::<Result<_>>()?;
        let largest = sets.iter().max_by_key(|set| set.len()).unwrap_or(&sets[0]);
        let names: Vec<String> = sets.iter().map(|set| self.name(set, largest)).collect();
        let column = |(name, variant): (&String, &Admitted)| Column {
            name: name.clone(),
            recipe: variant.spec.reported.clone(),
            ..Column::default()
        };
        let mut columns: Vec<Column> = names.iter().zip(&variants).map(column).collect();
        (self.progress)(&format!(
            "trying {} of the changes, in {} combinations ...",
            largest.len(),
            sets.len()
        ));

        let stop = self.runner.stop.clone();
        let criteria = &self.proving.criteria;
        let trial = |at: usize, round| {
            self.runner
                .trial(&variants[at], &names[at], round, &criteria.metric)
        };
        rounds::play(&mut columns, criteria.rounds, &stop, trial, self.progress)?;
        if !self.runner.restore_failures().is_empty() {
            Err(Error::interrupted(
                "it was interrupted, so there is no plan.",
            ))
        } else if stop.is_raised() {
            Err(Error::interrupted(
                "it was interrupted, so there is no plan. The host is as it was.",
            ))
        } else {
            require_values(&columns, &criteria.metric).map(|()| columns)
        }
    }
}

fn why_dropped(Evidence { alone, together }: &Evidence) -> String {
    let all = || [alone, together].into_iter().flatten();
    let has = |verdict| all().any(|contrast| contrast.verdict == Some(verdict));
    let harm = all()
        .filter(|contrast| contrast.verdict == Some(Verdict::Better))
        .find_map(|contrast| contrast.flags.first());
    if let Some(flag) = harm {
        format!("it helps, but {flag}")
    } else if has(Verdict::Better) {
        "it helped in one trial, but not beside the other changes or not again".into()
    } else if has(Verdict::Worse) {
        "it makes things worse".into()
    } else if has(Verdict::Unclear) {
        format!("no benefit showed; more {ROUNDS} may find a small one")
    } else {
        "it makes no difference".into()
    }
}

impl Proving {
    /// `line` is one of our own commands, or any that prints a number.
    pub fn new(plan: Plan, line: Text, overrides: &Overrides, syntax: &dyn Syntax) -> Result<Self> {
        let mut workload = Recipe::default();
        let mut defaults = Experiment {
            margin: Some(MARGIN),
            ..Experiment::default()
        };
        if is_ours(&line.value) {
            workload.client.push(line.clone());
        } else {
            workload.command = Some(line.clone());
            defaults.better = plan.goal.map(|goal| {
                if goal == Goal::Latency {
                    Better::Lower
                } else {
                    Better::Higher
                }
            });
        }
        let workload = VariantSpec::new(workload, &line, syntax)?;
        let metric = workload.metric(overrides.metric.as_deref())?;
        let criteria = Criteria::new(metric, overrides, &defaults)?;
        if plan.interface.is_none()
            && let Some(Change { key, .. }) = plan
                .changes
                .iter()
                .find(|change| change.key.knob.needs_interface())
        {
            return Err(Error::invalid(format!(
                "{key} is a setting of an interface, and the plan names none."
            )));
        }
        Ok(Self {
            plan,
            workload,
            criteria,
        })
    }

    /// Returns the plan with only what helped.
    pub fn run(&self, runner: TrialRunner, progress: &dyn Fn(&str)) -> Result<Plan> {
        let mut prover = Prover {
            proving: self,
            runner,
            changes: self.plan.changes.clone(),
            progress,
        };
        let skipped = prover.skip_those_in_force()?;
        let mut proven = Plan {
            changes: Vec::new(),
            skipped,
            notes: Vec::new(),
            proof: None,
            ..self.plan.clone()
        };
        if !prover.changes.is_empty() {
            prover.sort_into(&mut proven)?;
        }
        let needed: Vec<_> = proven
            .changes
            .iter()
            .filter_map(|change| change.key.weakening(&change.value))
            .collect();
        proven.allow.retain(|allowed| needed.contains(allowed));
        Ok(proven)
    }
}
