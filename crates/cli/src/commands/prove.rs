//! `shortwire tune prove`.

use std::time::SystemTime;

use shortwire_experiment::compare::file::{Experiment, Recipe, Written};
use shortwire_experiment::compare::{Column, rounds};
use shortwire_experiment::prove::{self, Set};
use shortwire_experiment::statistics::mean;
use shortwire_measure::{Error, Result};
use shortwire_model::Document;
use shortwire_model::compare::Comparison;
use shortwire_model::condition::Metric;
use shortwire_model::names::{Better, Goal, Verdict};
use shortwire_model::tune::{Change, Evidence, Plan, Skipped};
use shortwire_model::units::show_share;

use crate::Status;
use crate::arena::experiment::Rules;
use crate::arena::{self, Admitted, Arena, Entrant};
use crate::args::ProveArgs;
use crate::args::tune::TuneArgs;
use crate::files::{documents, registry};
use crate::output::Output;
use crate::stage::Stage;

/// Smaller than an experiment's, since many changes are worth only a few percent each.
const MARGIN: f64 = 0.02;

struct Prover<'a> {
    arena: Arena,
    workload: Recipe,
    changes: Vec<Change>,
    rules: Rules,
    output: &'a Output,
}

fn written<T>(value: T, place: &str) -> Written<T> {
    Written { value, place: place.into() }
}

fn label(change: &Change) -> String {
    format!("{}={}", change.key, change.value)
}

impl Prover<'_> {
    fn admit(&mut self, set: &[usize]) -> Result<Admitted> {
        let (mut recipe, settings) = (
            self.workload.clone(),
            set.iter().map(|&at| written(self.changes[at].clone(), "the plan")).collect(),
        );
        // Without --ssh the plan is for this host, whichever end of the workload that is.
        *if self.arena.stage.host().is_some() { &mut recipe.settings } else { &mut recipe.client_settings } =
            settings;
        let entrant = Entrant::new(recipe, &written(String::new(), "--workload"))?;
        self.arena.claim(&entrant)?;
        self.arena.admit(entrant)
    }

    fn name(&self, set: &Set, largest: &Set) -> String {
        let list =
            |set: &[usize]| set.iter().map(|&at| label(&self.changes[at])).collect::<Vec<_>>().join(", ");
        match set.len() {
            0 => "as it was".into(),
            1 => list(set),
            _ if set == largest => format!("all {} together", set.len()),
            _ => format!(
                "all but {}",
                list(&largest.iter().copied().filter(|at| !set.contains(at)).collect::<Vec<_>>())
            ),
        }
    }
}

/// Where every combination lacks a value in most rounds, "no benefit" would be a claim about nothing.
fn require_values(columns: &[Column], metric: &Metric) -> Result<()> {
    let has_values = |column: &Column| {
        2 * column.samples.iter().filter(|sample| sample.value.is_some()).count() >= column.samples.len()
    };
    if columns.iter().any(has_values) {
        return Ok(());
    }
    let failures: Vec<f64> = columns[0].samples.iter().filter_map(|sample| sample.failure).collect();
    let cause = mean(&failures).map(|share| format!(", since {} of the requests failed", show_share(share)));
    Err(Error::failed(format!(
        "with or without the changes, most rounds gave no {}{}. Judge by that first, with --metric failure. The host is as it was.",
        metric.name(),
        cause.unwrap_or_default()
    )))
}

impl prove::Arena for Prover<'_> {
    fn can_apply(&mut self, set: &Set) -> Result<bool> {
        let rehearsed = self.admit(set).and_then(|admitted| self.arena.rehearse_settings(&admitted));
        // The whole plan must work. A part of it may lack what its changes build on.
        if set.len() == self.changes.len() || self.arena.is_spoilt() {
            rehearsed.map(|()| true)
        } else {
            Ok(rehearsed.is_ok())
        }
    }

    fn play(&mut self, sets: &[Set]) -> Result<Vec<Column>> {
        let entrants: Vec<Admitted> = sets.iter().map(|set| self.admit(set)).collect::<Result<_>>()?;
        let largest = sets.iter().max_by_key(|set| set.len()).unwrap_or(&sets[0]);
        let names: Vec<String> = sets.iter().map(|set| self.name(set, largest)).collect();
        let column = |(name, admitted): (&String, &Admitted)| Column {
            name: name.clone(),
            recipe: admitted.entrant.described.clone(),
            ..Column::default()
        };
        let mut columns: Vec<Column> = names.iter().zip(&entrants).map(column).collect();
        self.output.progress(&format!(
            "trying {} of the changes, in {} combinations ...",
            largest.len(),
            sets.len()
        ));
        let (stop, Self { arena, rules, output, .. }) = (self.arena.stop.clone(), self);
        let trial = |index: usize, round| arena.trial(&entrants[index], &names[index], round, &rules.metric);
        rounds::play(&mut columns, rules.rounds, &stop, trial, |line| output.progress(line))?;
        if arena.is_spoilt() {
            Err(Error::failed("it was interrupted, so there is no plan."))
        } else if stop.is_raised() {
            Err(Error::failed("it was interrupted, so there is no plan. The host is as it was."))
        } else {
            require_values(&columns, &rules.metric).map(|()| columns)
        }
    }
}

fn why_dropped(Evidence { alone, together }: &Evidence) -> String {
    let all = || [alone, together].into_iter().flatten();
    let has = |verdict| all().any(|contrast| contrast.verdict == Some(verdict));
    match all()
        .filter(|contrast| contrast.verdict == Some(Verdict::Better))
        .find_map(|contrast| contrast.flags.first())
    {
        Some(flag) => format!("it helps, but {flag}"),
        None if has(Verdict::Better) => {
            "it helped in one trial, but not beside the other changes or not again".into()
        }
        None if has(Verdict::Worse) => "it makes things worse".into(),
        None if has(Verdict::Unclear) => "no benefit showed; more --rounds may find a small one".into(),
        None => "it makes no difference".into(),
    }
}

pub fn run(tune: &TuneArgs, args: &ProveArgs) -> Result<Status> {
    let (mut plan, output) = (documents::plan(&args.plan)?, Output::prepare(&args.output)?);
    registry::reads_words("--workload", &args.workload)?;
    let (line, is_ours) = (written(args.workload.clone(), "--workload"), arena::is_ours(&args.workload));
    let workload = if is_ours {
        Recipe { client: vec![line.clone()], ..Recipe::default() }
    } else {
        Recipe { command: Some(line.clone()), ..Recipe::default() }
    };
    let by_goal = plan
        .goal
        .filter(|_| !is_ours)
        .map(|goal| if goal == Goal::Latency { Better::Lower } else { Better::Higher });
    let metric = Entrant::new(workload.clone(), &line)?.metric(args.judge.metric.as_deref())?;
    let rules = Rules::new(
        metric,
        &args.judge,
        &Experiment { better: by_goal, margin: Some(MARGIN), ..Experiment::default() },
    )?;
    plan.allow.extend(&args.judge.allow);
    let mut arena = Arena::new(Stage::open(None, &tune.ssh, &[])?, tune.state_dir.clone())?;
    if plan.interface.is_none()
        && let Some(change) = plan.changes.iter().find(|change| change.key.knob.needs_interface())
    {
        return Err(Error::invalid(format!(
            "{} is a setting of an interface, and the plan names none.",
            change.key
        )));
    }
    (arena.interfaces, arena.allow) = ([plan.interface.clone(), plan.interface.clone()], plan.allow.clone());

    let mut prover =
        Prover { arena, workload, changes: std::mem::take(&mut plan.changes), rules, output: &output };
    let in_force = prover.admit(&(0..prover.changes.len()).collect::<Vec<_>>())?.in_force;
    let is_in_force = |change: &mut Change| in_force.contains(&label(change));
    let idle = prover.changes.extract_if(.., is_in_force).map(|change| Skipped {
        key: change.key,
        reason: "the host is set that way already".into(),
        evidence: None,
    });
    let mut proven = Plan { skipped: idle.collect(), notes: Vec::new(), proof: None, ..plan };
    if !prover.changes.is_empty() {
        let (started, judge) = (SystemTime::now(), prover.rules.judge);
        let proof = prove::prove(prover.changes.len(), judge, &mut prover);
        let proof = prover.arena.with_restore_failures(proof)?;
        let comparison = prover.rules.document("tune prove", &proof.columns, started);
        proven.notes.clone_from(&comparison.notes);
        proven.proof = Some(Box::new(Comparison { place: prover.arena.stage.place(), ..comparison }));
        for (at, (change, evidence)) in prover.changes.into_iter().zip(proof.evidence).enumerate() {
            match proof.kept.contains(&at) {
                true => proven.changes.push(Change { evidence: Some(evidence), ..change }),
                false => proven.skipped.push(Skipped {
                    key: change.key,
                    reason: why_dropped(&evidence),
                    evidence: Some(evidence),
                }),
            }
        }
    }
    proven.allow.retain(|allowed| {
        proven.changes.iter().any(|change| change.key.weakening(&change.value) == Some(*allowed))
    });
    let notes = proven.notes.clone();
    output.deliver(&Document::Plan(Box::new(proven)), &notes).map(|()| Status::Done)
}
