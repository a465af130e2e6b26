//! Applies a plan as one transaction: checked whole, journalled before each change, and rolled back if one fails.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_model::names::Transport;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::tune::{Change, Plan, Tuning};
use shortwire_sys::clock;

use super::expand::{check_range, check_writable, current, expand};
use super::journal::{Entry, Journal, Transaction};
use super::machine::Machine;
use super::revert;
use super::values::summarise;
use crate::{Error, Result};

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
    /// Those that would change something, with today's values.
    pub preview: Plan,
    steered: Option<(Transport, u16)>,
}

pub fn checked_changes(plan: &Plan) -> Result<Vec<(Key, String)>> {
    let mut changes: Vec<(Key, String)> = Vec::new();
    for Change { key, value, .. } in &plan.changes {
        let value = key
            .value(value)
            .map_err(|error| Error::Invalid(format!("{key} can't be {value:?}: {error}.")))?;
        if key.knob.needs_interface() && plan.interface.is_none() {
            return Err(Error::Invalid(format!(
                "{key} is a setting of an interface: name one with --interface."
            )));
        }
        if let Some(weakening) = key.weakening(&value).filter(|weakening| !plan.allow.contains(weakening)) {
            return Err(Error::Invalid(format!(
                "{key}={value} weakens security, so it needs --allow {weakening}."
            )));
        }
        changes.retain(|(earlier, _)| earlier != key);
        changes.push((key.clone(), value));
    }
    // A veth's NAPI goes with its GRO, and can't be unthreaded after that.
    changes.sort_by_key(|(key, value)| (!(key.knob == Knob::ThreadedNapi && value == "off"), key.rank()));
    Ok(changes)
}

/// Returns the number of queues that the changes ask for, if they do.
pub fn check_ranges(machine: &Machine, changes: &[(Key, String)]) -> Result<Option<usize>> {
    let wanted =
        changes.iter().find(|(key, _)| key.knob == Knob::Channels).and_then(|(_, count)| count.parse().ok());
    let queues = wanted.unwrap_or_else(|| machine.nic().map_or(0, |nic| nic.queues.len()));
    changes.iter().try_for_each(|(key, value)| check_range(machine, key, value, queues)).map(|()| wanted)
}

/// The values that a change sets, less those that a later change for one queue or CPU overrides.
fn cells(machine: &Machine, changes: &[(Key, String)], at: usize) -> Result<Vec<(Key, String)>> {
    let (mut cells, later) = (expand(machine, &changes[at].0, &changes[at].1)?, &changes[at + 1..]);
    let overrides = |key: &Key, cell: &Key| {
        (key.knob == cell.knob || (key.knob, cell.knob) == (Knob::Irq, Knob::TxIrq))
            && key.name == cell.name
            && (key.index.is_none() || key.index == cell.index)
    };
    cells.retain(|(cell, _)| !later.iter().any(|(key, _)| overrides(key, cell)));
    Ok(cells)
}

impl Prepared {
    pub fn new(plan: &Plan) -> Result<Self> {
        let (changes, machine) = (checked_changes(plan)?, Machine::open(plan.interface.as_deref())?);
        let queues = check_ranges(&machine, &changes)?;
        let mut preview = Plan { changes: Vec::new(), skipped: Vec::new(), proof: None, ..plan.clone() };
        if changes.iter().any(|(key, value)| key.knob == Knob::Ntuple && value == "off") {
            // That erases the rules, so each must be one that can be put back.
            machine
                .indexes(Knob::Rule)
                .into_iter()
                .try_for_each(|at| current(&machine, &Knob::Rule.at(at)).map(drop))?;
        }
        for (at, (key, value)) in changes.iter().enumerate() {
            let now = machine.indexes(if key.knob == Knob::Xps { Knob::Xps } else { Knob::Rps }).len();
            let queues = queues.unwrap_or(now);
            // What is set for queues that are still to come can only be tried.
            let is_to_come =
                queues > now && (key.index >= Some(now) || key.knob == Knob::Xps) && key.knob.is_per_queue();
            let cells = if is_to_come { Vec::new() } else { cells(&machine, &changes, at)? };
            let old: Vec<String> =
                cells.iter().map(|(cell, _)| current(&machine, cell)).collect::<Result<_>>()?;
            let differing: Vec<&Key> = cells
                .iter()
                .zip(&old)
                .filter(|((_, value), old)| value != *old)
                .map(|((cell, _), _)| cell)
                .collect();
            differing.iter().try_for_each(|cell| check_writable(&machine, cell))?;
            if !differing.is_empty() || (queues != now && key.knob.is_per_queue()) {
                let about = plan.changes.iter().rfind(|change| change.key == *key).cloned();
                let (reason, risk) = about.map_or((None, None), |change| (change.reason, change.risk));
                let old = (!old.is_empty()).then(|| summarise(&old));
                preview.changes.push(Change {
                    key: key.clone(),
                    value: value.clone(),
                    old,
                    reason,
                    risk,
                    resets_link: key.knob.resets_link(),
                    evidence: None,
                });
            }
        }
        Ok(Self { machine, changes, preview, steered: None })
    }

    pub(super) fn for_steering(self, transport: Transport, port: u16) -> Self {
        Self { steered: Some((transport, port)), ..self }
    }

    /// Adds those of `keys` that the transaction doesn't have yet.
    fn remember(
        &self,
        transaction: &mut Transaction,
        keys: impl IntoIterator<Item = Key>,
        is_ours: bool,
        is_new: bool,
    ) -> Result<()> {
        for key in keys {
            match transaction.entries.iter_mut().find(|entry| entry.key == key) {
                Some(entry) => entry.is_ours |= is_ours,
                None if is_ours => transaction.entries.push(Entry {
                    old: current(&self.machine, &key)?,
                    key,
                    applied: None,
                    is_ours,
                    is_new,
                    target: None,
                }),
                None => {
                    let old = self.machine.read(&key).ok();
                    transaction.entries.extend(old.map(|old| Entry {
                        key,
                        old,
                        applied: None,
                        is_ours,
                        is_new,
                        target: None,
                    }));
                }
            }
        }
        Ok(())
    }

    fn make_changes(&mut self, journal: &mut Journal) -> Result<()> {
        let (last, queues_before) =
            (journal.transactions.len() - 1, self.machine.nic().map_or(0, |nic| nic.queues.len()));
        // Every old value is taken now, since one change can move another: some drivers tie tx-usecs to rx-usecs.
        for at in 0..self.changes.len() {
            let keys =
                cells(&self.machine, &self.changes, at).unwrap_or_default().into_iter().map(|(key, _)| key);
            self.remember(&mut journal.transactions[last], keys, false, false)?;
        }
        if self.preview.changes.iter().any(|change| change.resets_link) {
            let keys = revert::DISTURBED
                .iter()
                .flat_map(|&knob| self.machine.indexes(knob).into_iter().map(move |index| knob.at(index)));
            self.remember(&mut journal.transactions[last], keys.chain([Knob::RssTable.key()]), false, false)?;
        }
        let mut wanted = Vec::new();
        for at in 0..self.changes.len() {
            let mut cells = cells(&self.machine, &self.changes, at)?;
            wanted.extend_from_slice(&cells);
            cells.retain(|(key, value)| !self.machine.read(key).is_ok_and(|now| now == *value));
            for (key, _) in &cells {
                let is_new = key.knob.is_per_queue() && key.index >= Some(queues_before);
                self.remember(&mut journal.transactions[last], [key.clone()], true, is_new)?;
            }
            if !cells.is_empty() {
                journal.save()?;
            }
            for (key, value) in cells {
                // A table of our own choosing would block the change, and a new one follows anyway.
                if key.knob == Knob::Channels
                    && self.changes.iter().any(|(key, _)| key.knob == Knob::RssTable)
                {
                    self.machine
                        .set(&Knob::RssTable.key(), "default")
                        .map_err(|why| Error::Failed(why + "."))?;
                }
                self.machine.set(&key, &value).map_err(|why| Error::Failed(why + "."))?;
            }
        }
        self.check_that_all_stayed(&wanted)?;
        for entry in &mut journal.transactions[last].entries {
            entry.applied = Some(self.machine.read(&entry.key).unwrap_or_else(|_| revert::REMOVED.into()));
        }
        Ok(())
    }

    /// Affinities are left out: irqbalance and servers move them at any time, and `status` shows that.
    fn check_that_all_stayed(&self, wanted: &[(Key, String)]) -> Result<()> {
        for (key, value) in
            wanted.iter().filter(|(key, _)| !matches!(key.knob, Knob::Irq | Knob::TxIrq | Knob::Pin))
        {
            if let Some(now) = self.machine.read(key).ok().filter(|now| now != value) {
                return Err(Error::Failed(format!(
                    "{} did not stay at {value}: a later step made it {now}. Leave out one of the two.",
                    self.machine.name(key)
                )));
            }
        }
        Ok(())
    }

    /// `arm` starts whatever undoes the transaction of an id if its time passes. It comes before any change.
    pub fn apply(
        mut self,
        journal: &mut Journal,
        watchdog: Option<Watchdog>,
        arm: impl FnOnce(u64) -> Result<()>,
    ) -> Result<Tuning> {
        let mut tuning = revert::document("apply");
        let revert_after = watchdog.map(|watchdog| watchdog.after);
        if journal.transactions.iter().any(|earlier| {
            earlier.entries.iter().any(|entry| entry.applied.is_none() || entry.target.is_some())
        }) {
            return Err(Error::Failed(
                "an earlier apply or revert was cut short. Run `shortwire tune revert` first.".into(),
            ));
        }
        if self.preview.changes.is_empty() {
            return Ok(tuning);
        }
        if journal.transactions.iter().any(|earlier| earlier.deadline_ns.is_some()) {
            return Err(Error::Failed(
                "an earlier apply waits for `shortwire tune confirm` or `shortwire tune revert`.".into(),
            ));
        }
        let deadline =
            || revert_after.map(|after| clock::uptime_ns().saturating_add(after.as_nanos() as u64));
        let (id, interface) =
            (clock::uptime_ns(), self.machine.nic().and_then(|nic| Some((nic.name.clone(), nic.index?))));
        revert_after.map_or(Ok(()), |_| arm(id))?;
        journal.transactions.push(Transaction {
            id,
            interface,
            entries: Vec::new(),
            deadline_ns: deadline(),
            confirms_itself: watchdog.is_some_and(|watchdog| watchdog.confirms_itself),
            steered: self.steered,
        });
        let last = journal.transactions.len() - 1;
        let made = self.make_changes(journal).and_then(|()| {
            journal.transactions[last].deadline_ns = deadline();
            journal.save()
        });
        if let Err(error) = made {
            journal.transactions[last].entries.iter_mut().for_each(|entry| entry.applied = None);
            return Err(Error::Failed(match revert::undo_last(journal, true, &mut tuning) {
                Ok(()) => format!("{error} Nothing is changed."),
                Err(again) => format!("{error} Undoing the earlier steps failed too: {again}"),
            }));
        }
        tuning.settings = revert::settings(&journal.transactions[last], Some(&self.machine));
        tuning.notes.extend(self.irqbalance_note());
        Ok(Tuning {
            changed: true,
            reverts_in_ns: revert_after.map(|after| after.as_nanos() as u64),
            ..tuning
        })
    }

    fn irqbalance_note(&self) -> Option<String> {
        let moves_irqs = self.changes.iter().any(|(key, _)| matches!(key.knob, Knob::Irq | Knob::TxIrq));
        let bans = self.changes.iter().any(|(key, value)| key.knob == Knob::Irqbalance && value == "ban");
        (moves_irqs && !bans && self.machine.host.runs_irqbalance == Some(true))
            .then(|| "irqbalance runs, so the IRQs won't stay where they are put. Add --set irqbalance=ban, or stop it.".into())
    }
}
