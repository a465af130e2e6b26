//! Applies a prepared plan as one transaction: journalled before each change, and rolled back if
//! one fails.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::SET;
use shortwire_base::{Error, Result};
use shortwire_model::setting::{Key, Knob};
use shortwire_model::tune::Tuning;
use shortwire_sys::clock;

use super::expand::current;
use super::journal::{Entry, Journal, Transaction};
use super::machine::in_any_order;
use super::prepare::Prepared;
use super::revert::{self, MOST_SWEEPS};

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

impl Watchdog {
    fn after_ns(self) -> u64 {
        self.after.as_nanos() as u64
    }

    fn deadline_from_now(self) -> u64 {
        clock::uptime_ns().saturating_add(self.after_ns())
    }
}

/// The settings of one ethtool request depend on each other, in ways that differ between drivers.
fn share_a_request(first: Knob, second: Knob) -> bool {
    (first.is_pause() && second.is_pause()) || (first.is_coalescing() && second.is_coalescing())
}

/// The transaction that an apply has begun.
fn newest(journal: &mut Journal) -> &mut Transaction {
    journal
        .transactions
        .last_mut()
        .expect("the apply has begun a transaction")
}

/// Undoes what an apply had done when it met `error`, and returns the error to report.
fn roll_back(journal: &mut Journal, error: &Error) -> Error {
    for entry in &mut newest(journal).entries {
        entry.applied = None;
    }
    let message = match revert::undo_last(journal, true, &mut revert::document("apply")) {
        Ok(()) => format!("{error} Nothing is changed."),
        Err(again) => format!("{error} Undoing the earlier steps failed too: {again}"),
    };
    Error::failed(message)
}

impl Prepared {
    /// `arm` starts the watchdog for the transaction whose id it is given. It is called before any
    /// change.
    pub fn apply(
        mut self,
        journal: &mut Journal,
        watchdog: Option<Watchdog>,
        arm: impl FnOnce(u64) -> Result<()>,
    ) -> Result<Tuning> {
        let mut tuning = revert::document("apply");
        if self.preview.changes.is_empty() {
            journal.check_is_whole()?;
            tuning.notes = self.notes_on_left_out();
            return Ok(tuning);
        }
        journal.check_is_settled()?;

        let mut transaction = Transaction::on(&self.machine);
        transaction.steered = self.steered;
        if let Some(watchdog) = watchdog {
            arm(transaction.id)?;
            transaction.deadline_ns = Some(watchdog.deadline_from_now());
            transaction.confirms_itself = watchdog.confirms_itself;
        }
        journal.transactions.push(transaction);
        let made = self.make_changes(journal).and_then(|()| {
            // The time to confirm counts from the last change.
            newest(journal).deadline_ns = watchdog.map(Watchdog::deadline_from_now);
            journal.save()
        });
        if let Err(error) = made {
            return Err(roll_back(journal, &error));
        }

        tuning.settings = revert::settings(newest(journal), &self.machine);
        tuning.notes = self.notes_on_left_out();
        if tuning.settings.is_empty() {
            journal.transactions.pop();
            journal.save()?;
            return Ok(tuning);
        }
        for setting in &tuning.settings {
            tuning.notes.extend(self.rule_note(&setting.key));
        }
        if self.irqbalance_will_interfere() {
            tuning.notes.push(format!(
                "irqbalance runs, so the IRQs won't stay where they are put. Add {SET} \
                 irqbalance=ban, or stop it."
            ));
        }
        tuning.changed = true;
        tuning.reverts_in_ns = watchdog.map(Watchdog::after_ns);
        Ok(tuning)
    }

    fn make_changes(&mut self, journal: &mut Journal) -> Result<()> {
        let first_new_queue = self.machine.queues().len();
        self.remember_old_values(newest(journal));
        for sweep in 1..=MOST_SWEEPS {
            self.sweep(journal, first_new_queue)?;
            let Some(undone) = self.find_undone(sweep == 1)? else {
                break;
            };
            if sweep == MOST_SWEEPS {
                return Err(Error::failed(format!(
                    "{undone}. Leave out one of the two."
                )));
            }
        }
        for entry in &mut newest(journal).entries {
            let now = self.machine.read(&entry.key);
            entry.applied = Some(now.unwrap_or_else(|_| revert::REMOVED.into()));
        }
        Ok(())
    }

    /// Every old value is taken before the first change, since one change can move another.
    fn remember_old_values(&self, transaction: &mut Transaction) {
        let mut keys = Vec::new();
        for at in 0..self.changes.len() {
            let targets = self.targets(at).unwrap_or_default();
            keys.extend(targets.into_iter().map(|(key, _)| key));
        }
        let changes = &self.preview.changes;
        if changes.iter().any(|change| change.key.knob.is_drivers()) {
            keys.extend(SIDE_EFFECTS.map(Knob::key));
            keys.extend(self.machine.rules());
            for knob in QUEUE_SIDE_EFFECTS {
                keys.extend(self.machine.keys(knob));
            }
        }
        // Unless we change one of them, the pause settings are the outcome of negotiation, which is
        // not ours to put back.
        if changes.iter().any(|change| change.key.knob.is_pause()) {
            keys.extend([Knob::PauseAutoneg, Knob::PauseRx, Knob::PauseTx].map(Knob::key));
        }
        let mut seen = HashSet::new();
        for key in keys {
            if seen.insert(key.to_string())
                && let Ok(old) = self.machine.read(&key)
            {
                transaction.entries.push(Entry::new(key, old));
            }
        }
    }

    /// Goes over all the changes once, and stops at the first that fails.
    fn sweep(&mut self, journal: &mut Journal, first_new_queue: usize) -> Result<()> {
        let knobs: Vec<Knob> = self.changes.iter().map(|(key, _)| key.knob).collect();
        let steps: Vec<usize> = (0..knobs.len()).collect();
        for request in
            steps.chunk_by(|&first, &second| share_a_request(knobs[first], knobs[second]))
        {
            let failures = in_any_order(request, |&at| {
                self.make_change(journal, at, first_new_queue)
            });
            if let Some(failure) = failures.into_iter().next() {
                return Err(failure);
            }
        }
        Ok(())
    }

    /// Sets what differs of one change. Queues from `first_new_queue` on have come with this apply.
    fn make_change(
        &mut self,
        journal: &mut Journal,
        at: usize,
        first_new_queue: usize,
    ) -> Result<()> {
        let key = self.changes[at].0.clone();
        let mut targets = self.targets(at)?;
        targets.retain(|(target, value)| !self.machine.has(target, value));
        if targets.is_empty() || self.is_left_out(&key) {
            return Ok(());
        }
        for (target, _) in &targets {
            let is_new = target.knob.is_per_queue()
                && target.index.is_some_and(|queue| queue >= first_new_queue);
            self.claim(newest(journal), target, is_new)?;
        }
        journal.save()?;

        let table_follows = self.touches(Knob::RssTable);
        for (target, value) in &targets {
            let Err(refusal) = self.machine.set(target, value, table_follows) else {
                continue;
            };
            if refusal.is_not_offered && self.optional.contains(&key) {
                self.leave_out(newest(journal), key);
                return Ok(());
            }
            return Err(Error::failed(format!("{}.", refusal.message)));
        }
        Ok(())
    }

    /// Records a value that we are about to change.
    fn claim(&self, transaction: &mut Transaction, key: &Key, is_new: bool) -> Result<()> {
        let entries = &mut transaction.entries;
        if let Some(entry) = entries.iter_mut().find(|entry| entry.key == *key) {
            entry.is_ours = true;
            return Ok(());
        }
        let old = current(&self.machine, key)?;
        entries.push(Entry {
            is_ours: true,
            is_new,
            ..Entry::new(key.clone(), old)
        });
        Ok(())
    }

    /// Gives up an optional change that was claimed, and that the driver then refused.
    fn leave_out(&mut self, transaction: &mut Transaction, key: Key) {
        for entry in &mut transaction.entries {
            if entry.key == key {
                entry.is_ours = false;
            }
        }
        let why = "the driver doesn't let it be changed.";
        self.left_out.push((key, why.into()));
    }

    /// The first value that a later step has undone. Affinities count only in the first sweep:
    /// irqbalance and servers move them at any time, and `status` shows that.
    fn find_undone(&self, counts_affinities: bool) -> Result<Option<String>> {
        for (at, (key, _)) in self.changes.iter().enumerate() {
            let is_affinity = matches!(key.knob, Knob::Irq | Knob::TxIrq | Knob::Pin);
            if self.is_left_out(key) || (is_affinity && !counts_affinities) {
                continue;
            }
            for (target, value) in self.targets(at)? {
                if let Ok(now) = self.machine.read(&target)
                    && now != self.machine.spelling(&target, &value)
                {
                    let name = self.machine.name(&target);
                    return Ok(Some(format!(
                        "{name} did not stay at {value}: a later step made it {now}"
                    )));
                }
            }
        }
        Ok(None)
    }

    fn notes_on_left_out(&self) -> Vec<String> {
        self.left_out
            .iter()
            .map(|(key, why)| format!("{key} is left out: {why}"))
            .collect()
    }

    fn rule_note(&self, key: &Key) -> Option<String> {
        let rule = &key.name;
        if key.knob != Knob::Rule || rule.is_empty() {
            return None;
        }
        let location = self.machine.location_of(rule).ok()??;
        Some(format!(
            "The driver picks each rule's location, and has put `{rule}` at {location}."
        ))
    }

    /// False if a ban was asked for and left out, since that has a note of its own.
    fn irqbalance_will_interfere(&self) -> bool {
        let moves_irqs = self.touches(Knob::Irq) || self.touches(Knob::TxIrq);
        moves_irqs
            && !self.sets(Knob::Irqbalance, "ban")
            && !self.is_left_out(&Knob::Irqbalance.key())
            && self.machine.host.runs_irqbalance == Some(true)
    }
}
