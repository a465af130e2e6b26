//! Applies a plan as one transaction: checked whole, journalled before each change, and rolled back
//! if one fails.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::{Error, Result};
use shortwire_model::names::Transport;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::tune::{Change, Plan, Tuning};
use shortwire_sys::clock;

use super::expand::{check_range, check_writable, current, expand};
use super::journal::{Entry, Journal, Transaction};
use super::kernel::{Kernel, Live};
use super::machine::{Machine, Refusal, in_any_order, is_not_offered};
use super::revert::{self, MOST_SWEEPS};
use super::values::summarise;
use crate::drivers;

/// What a request to a driver may change besides what it asks for, for the whole interface and for
/// each queue.
pub const SIDE_EFFECTS: [Knob; 11] = [
    Knob::AdaptiveRx,
    Knob::AdaptiveTx,
    Knob::RxUsecs,
    Knob::TxUsecs,
    Knob::RxFrames,
    Knob::TxFrames,
    Knob::RssTable,
    Knob::HashUdp4,
    Knob::HashUdp6,
    Knob::HashTcp4,
    Knob::HashTcp6,
];
const QUEUE_SIDE_EFFECTS: [Knob; 5] = [Knob::Irq, Knob::TxIrq, Knob::Xps, Knob::Rps, Knob::Rfs];

/// Undoes an apply that is not confirmed in time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Watchdog {
    pub after: Duration,
    /// Otherwise the user does, with `tune confirm`.
    pub confirms_itself: bool,
}

/// A plan that has been checked against this host.
pub struct Prepared {
    machine: Machine,
    /// In the order in which they are made.
    changes: Vec<(Key, String)>,
    optional: Vec<Key>,
    /// The optional ones that the host turned out not to offer, and why.
    left_out: Vec<(Key, String)>,
    /// Those that would change something, with today's values.
    pub preview: Plan,
    steered: Option<(Transport, u16)>,
}

pub fn checked_changes(plan: &Plan) -> Result<Vec<(Key, String)>> {
    let mut changes: Vec<(Key, String)> = Vec::new();
    for Change { key, value, .. } in &plan.changes {
        let value = key
            .value(value)
            .map_err(|error| Error::invalid(format!("{key} can't be {value:?}: {error}.")))?;
        if key.knob.needs_interface() && plan.interface.is_none() {
            return Err(Error::invalid(format!(
                "{key} is a setting of an interface: name one with --interface."
            )));
        }
        if let Some(weakening) = key
            .weakening(&value)
            .filter(|weakening| !plan.allow.contains(weakening))
        {
            return Err(Error::invalid(format!(
                "{key}={value} weakens security, so it needs --allow {weakening}."
            )));
        }
        changes.retain(|(earlier, _)| earlier != key);
        changes.push((key.clone(), value));
    }
    changes.sort_by_key(|(key, value)| key.rank(value));
    Ok(changes)
}

/// Returns the number of queues that the changes ask for, if they do.
pub fn check_ranges(machine: &Machine, changes: &[(Key, String)]) -> Result<Option<usize>> {
    let wanted = changes
        .iter()
        .find(|(key, _)| key.knob == Knob::Channels)
        .and_then(|(_, count)| count.parse().ok());
    let queues = wanted.unwrap_or_else(|| machine.nic().map_or(0, |nic| nic.queues.len()));
    changes
        .iter()
        .try_for_each(|(key, value)| check_range(machine, key, value, queues))
        .map(|()| wanted)
}

/// The values that a change sets, less those that a later change for one queue or CPU overrides.
fn cells(machine: &Machine, changes: &[(Key, String)], at: usize) -> Result<Vec<(Key, String)>> {
    let (mut cells, later) = (
        expand(machine, &changes[at].0, &changes[at].1)?,
        &changes[at + 1..],
    );
    let overrides = |key: &Key, cell: &Key| {
        (key.knob == cell.knob || (key.knob, cell.knob) == (Knob::Irq, Knob::TxIrq))
            && key.name == cell.name
            && (key.index.is_none() || key.index == cell.index)
    };
    cells.retain(|(cell, _)| !later.iter().any(|(key, _)| overrides(key, cell)));
    Ok(cells)
}

/// The settings of one ethtool request depend on each other, in ways that differ between drivers.
fn share_a_request(first: Knob, second: Knob) -> bool {
    (first.is_pause() && second.is_pause()) || (first.is_coalescing() && second.is_coalescing())
}

impl Prepared {
    pub fn new(plan: &Plan) -> Result<Self> {
        Self::on(Rc::new(Live), plan)
    }

    pub(super) fn on(kernel: Rc<dyn Kernel>, plan: &Plan) -> Result<Self> {
        let optional = plan.changes.iter().filter(|change| change.optional);
        let mut prepared = Self {
            changes: checked_changes(plan)?,
            machine: Machine::open(kernel, plan.interface.as_deref())?,
            optional: optional.map(|change| change.key.clone()).collect(),
            left_out: Vec::new(),
            preview: Plan {
                changes: Vec::new(),
                skipped: Vec::new(),
                proof: None,
                ..plan.clone()
            },
            steered: None,
        };
        prepared.leave_out_what_is_missing();
        prepared.spare_per_queue_coalescing()?;
        let queues = check_ranges(&prepared.machine, &prepared.changes)?;
        if prepared
            .changes
            .iter()
            .any(|(key, value)| key.knob == Knob::Ntuple && value == "off")
        {
            // That erases the rules, so each must be one that can be put back.
            prepared
                .machine
                .rules()
                .iter()
                .try_for_each(|key| current(&prepared.machine, key).map(drop))?;
        }
        for at in 0..prepared.changes.len() {
            let change = prepared.preview_of(at, queues, plan)?;
            prepared.preview.changes.extend(change);
        }
        Ok(prepared)
    }

    fn leave_out_what_is_missing(&mut self) {
        for (key, value) in self
            .changes
            .iter()
            .filter(|(key, _)| self.optional.contains(key))
        {
            let cells = expand(&self.machine, key, value).unwrap_or_default();
            if let Some((cell, _)) = cells.first()
                && self
                    .machine
                    .read(cell)
                    .is_err_and(|error| is_not_offered(&error))
                && let Err(error) = current(&self.machine, cell)
            {
                self.left_out.push((key.clone(), error.to_string()));
            }
        }
        self.changes
            .retain(|(key, _)| !self.left_out.iter().any(|(missing, _)| missing == key));
    }

    fn spare_per_queue_coalescing(&mut self) -> Result<()> {
        let has_coalescing = self.changes.iter().any(|(key, _)| key.knob.is_coalescing());
        if !has_coalescing || !self.machine.has_per_queue_coalescing() {
            return Ok(());
        }
        let why = "the queues have different coalescing, which a revert could not put back. Set \
                   it with `ethtool --per-queue`.";
        for (key, _) in self
            .changes
            .extract_if(.., |(key, _)| key.knob.is_coalescing())
        {
            if !self.optional.contains(&key) {
                return Err(Error::failed(format!(
                    "cannot change {}: {why}",
                    self.machine.name(&key)
                )));
            }
            self.left_out.push((key, why.into()));
        }
        Ok(())
    }

    fn is_left_out(&self, key: &Key) -> bool {
        self.left_out.iter().any(|(missing, _)| missing == key)
    }

    /// `None` if the host has that value already. `queues` is the number that the plan asks for.
    fn preview_of(&self, at: usize, queues: Option<usize>, plan: &Plan) -> Result<Option<Change>> {
        let (machine, (key, value)) = (&self.machine, &self.changes[at]);
        let now = machine
            .indexes(if key.knob == Knob::Xps {
                Knob::Xps
            } else {
                Knob::Rps
            })
            .len();
        let queues = queues.unwrap_or(now);
        // What is set for queues that are still to come can only be tried.
        let is_to_come = queues > now
            && (key.index >= Some(now) || key.knob == Knob::Xps)
            && key.knob.is_per_queue();
        let cells = if is_to_come {
            Vec::new()
        } else {
            cells(machine, &self.changes, at)?
        };
        let mut old = Vec::new();
        let mut differs = queues != now && key.knob.is_per_queue();
        for (cell, wanted) in &cells {
            let present = current(machine, cell)?;
            if present != machine.spelling(cell, wanted) {
                check_writable(machine, cell)?;
                differs = true;
            }
            old.push(present);
        }
        let planned = plan.changes.iter().rfind(|change| change.key == *key);
        Ok(planned.filter(|_| differs).map(|planned| Change {
            value: value.clone(),
            old: (!old.is_empty()).then(|| summarise(&old)),
            resets_link: machine
                .nic()
                .is_some_and(|nic| drivers::of(nic).resets_link_for(key.knob)),
            evidence: None,
            ..planned.clone()
        }))
    }

    pub(super) fn for_steering(self, transport: Transport, port: u16) -> Self {
        Self {
            steered: Some((transport, port)),
            ..self
        }
    }

    /// Records a value that we are about to change.
    fn claim(&self, transaction: &mut Transaction, key: &Key, is_new: bool) -> Result<()> {
        match transaction
            .entries
            .iter_mut()
            .find(|entry| entry.key == *key)
        {
            Some(entry) => entry.is_ours = true,
            None => {
                let entry = Entry::new(key.clone(), current(&self.machine, key)?);
                transaction.entries.push(Entry {
                    is_ours: true,
                    is_new,
                    ..entry
                });
            }
        }
        Ok(())
    }

    /// Every old value is taken before the first change, since one change can move another.
    fn remember_old_values(&self, transaction: &mut Transaction) {
        let mut keys = Vec::new();
        for at in 0..self.changes.len() {
            keys.extend(
                cells(&self.machine, &self.changes, at)
                    .into_iter()
                    .flatten()
                    .map(|(key, _)| key),
            );
        }
        let will_change = |is_it: fn(Knob) -> bool| {
            self.preview
                .changes
                .iter()
                .any(|change| is_it(change.key.knob))
        };
        if will_change(Knob::is_drivers) {
            keys.extend(SIDE_EFFECTS.map(Knob::key));
            keys.extend(self.machine.rules());
            for knob in QUEUE_SIDE_EFFECTS {
                keys.extend(
                    self.machine
                        .indexes(knob)
                        .into_iter()
                        .map(|index| knob.at(index)),
                );
            }
        }
        // Otherwise they are the outcome of negotiation, which is not ours to put back.
        if will_change(Knob::is_pause) {
            keys.extend([Knob::PauseAutoneg, Knob::PauseRx, Knob::PauseTx].map(Knob::key));
        }
        let mut seen = HashSet::new();
        for key in keys.into_iter().filter(|key| seen.insert(key.to_string())) {
            transaction
                .entries
                .extend(self.machine.read(&key).ok().map(|old| Entry::new(key, old)));
        }
    }

    /// Sets what differs of one change. Queues from `first_new_queue` on have come with this apply.
    fn make_change(
        &mut self,
        journal: &mut Journal,
        at: usize,
        first_new_queue: usize,
    ) -> std::result::Result<(), Refusal> {
        let (key, last) = (self.changes[at].0.clone(), journal.transactions.len() - 1);
        let failed =
            |error: Error| Refusal::from(error.to_string().trim_end_matches('.').to_owned());
        let mut cells = cells(&self.machine, &self.changes, at).map_err(failed)?;
        cells.retain(|(cell, value)| !self.machine.has(cell, value));
        if cells.is_empty() || self.is_left_out(&key) {
            return Ok(());
        }
        for (cell, _) in &cells {
            let is_new = cell.knob.is_per_queue() && cell.index >= Some(first_new_queue);
            self.claim(&mut journal.transactions[last], cell, is_new)
                .map_err(failed)?;
        }
        journal.save().map_err(failed)?;
        let table_follows = self
            .changes
            .iter()
            .any(|(key, _)| key.knob == Knob::RssTable);
        match cells
            .iter()
            .try_for_each(|(cell, value)| self.machine.set(cell, value, table_follows))
        {
            Err(refusal) if refusal.is_not_offered && self.optional.contains(&key) => {
                let entries = journal.transactions[last].entries.iter_mut();
                entries
                    .filter(|entry| entry.key == key)
                    .for_each(|entry| entry.is_ours = false);
                self.left_out
                    .push((key, "the driver doesn't let it be changed.".into()));
                Ok(())
            }
            other => other,
        }
    }

    /// The first value that a later step has undone. Affinities count only in the first sweep:
    /// irqbalance and servers move them at any time, and `status` shows that.
    fn find_undone(&self, counts_affinities: bool) -> Result<Option<String>> {
        for (at, (key, _)) in self.changes.iter().enumerate() {
            let is_affinity = matches!(key.knob, Knob::Irq | Knob::TxIrq | Knob::Pin);
            if self.is_left_out(key) || (is_affinity && !counts_affinities) {
                continue;
            }
            for (cell, value) in cells(&self.machine, &self.changes, at)? {
                if let Ok(now) = self.machine.read(&cell)
                    && now != self.machine.spelling(&cell, &value)
                {
                    let name = self.machine.name(&cell);
                    return Ok(Some(format!(
                        "{name} did not stay at {value}: a later step made it {now}"
                    )));
                }
            }
        }
        Ok(None)
    }

    fn make_changes(&mut self, journal: &mut Journal) -> Result<()> {
        let last = journal.transactions.len() - 1;
        let first_new_queue = self.machine.nic().map_or(0, |nic| nic.queues.len());
        self.remember_old_values(&mut journal.transactions[last]);
        let steps: Vec<(usize, Knob)> = self
            .changes
            .iter()
            .map(|(key, _)| key.knob)
            .enumerate()
            .collect();
        for sweep in 1..=MOST_SWEEPS {
            for request in
                steps.chunk_by(|(_, first), (_, second)| share_a_request(*first, *second))
            {
                let refusals = in_any_order(request, |&(at, _)| {
                    self.make_change(journal, at, first_new_queue)
                });
                if let Some(refusal) = refusals.first() {
                    return Err(Error::failed(format!("{}.", refusal.message)));
                }
            }
            match self.find_undone(sweep == 1)? {
                None => break,
                Some(undone) if sweep == MOST_SWEEPS => {
                    return Err(Error::failed(format!(
                        "{undone}. Leave out one of the two."
                    )));
                }
                Some(_) => {}
            }
        }
        for entry in &mut journal.transactions[last].entries {
            entry.applied = Some(
                self.machine
                    .read(&entry.key)
                    .unwrap_or_else(|_| revert::REMOVED.into()),
            );
        }
        Ok(())
    }

    /// `arm` starts whatever undoes the transaction of an id if its time passes. It comes before
    /// any change.
    pub fn apply(
        mut self,
        journal: &mut Journal,
        watchdog: Option<Watchdog>,
        arm: impl FnOnce(u64) -> Result<()>,
    ) -> Result<Tuning> {
        let mut tuning = revert::document("apply");
        let revert_after = watchdog.map(|watchdog| watchdog.after);
        if self.preview.changes.is_empty() {
            journal.check_is_whole()?;
            return Ok(Tuning {
                notes: self.notes_on_left_out(),
                ..tuning
            });
        }
        journal.check_is_settled()?;
        let deadline =
            || revert_after.map(|after| clock::uptime_ns().saturating_add(after.as_nanos() as u64));
        let transaction = Transaction::on(&self.machine);
        revert_after.map_or(Ok(()), |_| arm(transaction.id))?;
        journal.transactions.push(Transaction {
            deadline_ns: deadline(),
            confirms_itself: watchdog.is_some_and(|watchdog| watchdog.confirms_itself),
            steered: self.steered,
            ..transaction
        });
        let last = journal.transactions.len() - 1;
        let made = self.make_changes(journal).and_then(|()| {
            journal.transactions[last].deadline_ns = deadline();
            journal.save()
        });
        if let Err(error) = made {
            journal.transactions[last]
                .entries
                .iter_mut()
                .for_each(|entry| entry.applied = None);
            return Err(Error::failed(
                match revert::undo_last(journal, true, &mut tuning) {
                    Ok(()) => format!("{error} Nothing is changed."),
                    Err(again) => format!("{error} Undoing the earlier steps failed too: {again}"),
                },
            ));
        }
        tuning.settings = revert::settings(&journal.transactions[last], Some(&self.machine));
        tuning.notes = self.notes_on_left_out();
        if tuning.settings.is_empty() {
            journal.transactions.pop();
            return journal.save().map(|()| tuning);
        }
        tuning.notes.extend(
            tuning
                .settings
                .iter()
                .filter_map(|setting| self.rule_note(&setting.key)),
        );
        tuning.notes.extend(self.irqbalance_note());
        Ok(Tuning {
            changed: true,
            reverts_in_ns: revert_after.map(|after| after.as_nanos() as u64),
            ..tuning
        })
    }

    fn notes_on_left_out(&self) -> Vec<String> {
        self.left_out
            .iter()
            .map(|(key, why)| format!("{key} is left out: {why}"))
            .collect()
    }

    fn rule_note(&self, key: &Key) -> Option<String> {
        let rule = Some(&key.name).filter(|name| key.knob == Knob::Rule && !name.is_empty())?;
        let location = self.machine.location_of(rule).ok()??;
        Some(format!(
            "The driver picks each rule's location, and has put `{rule}` at {location}."
        ))
    }

    fn irqbalance_note(&self) -> Option<String> {
        let moves_irqs = self
            .changes
            .iter()
            .any(|(key, _)| matches!(key.knob, Knob::Irq | Knob::TxIrq));
        let bans = self
            .changes
            .iter()
            .any(|(key, value)| key.knob == Knob::Irqbalance && value == "ban");
        (moves_irqs
            && !bans
            && !self.is_left_out(&Knob::Irqbalance.key())
            && self.machine.host.runs_irqbalance == Some(true))
        .then(|| {
            "irqbalance runs, so the IRQs won't stay where they are put. Add --set irqbalance=ban, \
             or stop it."
                .into()
        })
    }
}
