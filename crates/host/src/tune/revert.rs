//! Undoing transactions, and saying how they stand.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::setting::Knob;
use shortwire_model::tune::{State, Tuned, Tuning};
use shortwire_sys::clock;
use shortwire_sys::stop::Stop;

use super::apply::SIDE_EFFECTS;
use super::journal::{Entry, Journal, Transaction};
use super::kernel::Kernel;
use super::machine::{Machine, in_any_order};
use crate::cause;

/// What a queue's setting has become once our change of channels has taken the queue away.
pub const REMOVED: &str = "removed";
const JOURNAL_IS_KEPT: &str = " The journal is kept, so `shortwire tune revert` can try again. \
                               With --forget it gives those up.";
const WATCHDOG_TRIES: usize = 10;
/// When logind ends the processes of a session, SIGKILL follows SIGTERM after 90 s.
const TIME_BEFORE_KILL_NS: u64 = 60_000_000_000;

/// A step may undo an earlier one, as a reset of the link does. So all are gone over again, up to
/// this often.
pub const MOST_SWEEPS: usize = 3;

/// Whether a request to the driver for something else may change it. A queue's new IRQ has no ban
/// from irqbalance.
fn is_disturbed(knob: Knob) -> bool {
    knob.is_per_queue() || knob.is_pause() || knob == Knob::Rule || SIDE_EFFECTS.contains(&knob)
}

pub fn document(command: &str) -> Tuning {
    Tuning {
        version: DOCUMENT_VERSION,
        command: command.into(),
        ..Tuning::default()
    }
}

/// The host, with the transaction's interface if that still exists.
fn machine_of(kernel: &Rc<dyn Kernel>, transaction: &Transaction) -> Result<Machine> {
    let name = match transaction.interface {
        Some((_, index)) => kernel.interface_name(index)?,
        None => None,
    };
    Machine::open(Rc::clone(kernel), name.as_deref())
}

/// `None` only if it is no longer there. One that merely can't be read now must not be forgotten.
fn look(machine: &Machine, entry: &Entry) -> std::result::Result<Option<String>, String> {
    match machine.read(&entry.key) {
        _ if entry.key.knob.needs_interface() && machine.nic().is_none() => Ok(None),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!(
            "cannot read {}: {}",
            machine.name(&entry.key),
            cause(&error)
        )),
        Ok(value) => Ok(Some(value)),
    }
}

fn describe(
    transaction: &Transaction,
    entry: &Entry,
    current: Option<String>,
    state: State,
) -> Tuned {
    let interface = transaction
        .interface
        .clone()
        .filter(|_| entry.key.knob.needs_interface())
        .map(|(name, _)| name);
    Tuned {
        interface,
        key: entry.key.clone(),
        old: entry.old.clone(),
        applied: entry.applied.clone(),
        current,
        state,
    }
}

/// What we changed, or a reset changed for us, as it stands now.
pub fn settings(transaction: &Transaction, machine: Option<&Machine>) -> Vec<Tuned> {
    let shown = transaction.entries.iter().filter(|entry| {
        entry.is_ours
            || entry
                .applied
                .as_ref()
                .is_some_and(|applied| *applied != entry.old)
    });
    let one = |entry: &Entry| {
        let current = machine.and_then(|machine| look(machine, entry).ok().flatten());
        let state = match &current {
            _ if entry.applied.is_none() || entry.target.is_some() => State::Unfinished,
            None => State::Gone,
            _ if current == entry.applied => State::Applied,
            _ => State::Drifted,
        };
        describe(transaction, entry, current, state)
    };
    shown.map(one).collect()
}

/// Brings each value to its target, in the order of an apply, since a reset undoes what comes after
/// it.
fn restore(machine: &mut Machine, entries: &[Entry], tuning: &mut Tuning) -> Vec<String> {
    let mut order: Vec<(&Entry, &str)> = entries
        .iter()
        .map(|entry| (entry, entry.target.as_deref().unwrap_or(&entry.old)))
        .collect();
    order.sort_by_key(|(entry, target)| (!entry.is_new, entry.key.rank(target)));
    let table_follows = entries.iter().any(|entry| entry.key.knob == Knob::RssTable);
    let mut failures = Vec::new();
    for _ in 0..MOST_SWEEPS {
        let mut has_restored = false;
        failures = in_any_order(&order, |&(entry, target)| {
            if look(machine, entry)?.is_some_and(|now| now != machine.spelling(&entry.key, target))
            {
                tuning.changed = true;
                machine
                    .set(&entry.key, target, table_follows)
                    .map_err(|refusal| refusal.message)?;
                has_restored = true;
            }
            Ok(())
        });
        if !has_restored {
            break;
        }
    }
    failures
}

/// A value that someone else has changed since is kept, unless `overrides` is set.
pub fn undo_last(journal: &mut Journal, overrides: bool, tuning: &mut Tuning) -> Result<()> {
    let Some(transaction) = journal.transactions.last_mut() else {
        return Ok(());
    };
    let mut machine = machine_of(&journal.kernel, transaction)?;
    let resets = transaction
        .entries
        .iter()
        .any(|entry| entry.is_ours && entry.key.knob.is_drivers());
    for entry in &mut transaction.entries {
        // In a revert that was cut short, its own reset may be what changed a value.
        if entry.target.is_some() && resets && is_disturbed(entry.key.knob) {
            continue;
        }
        // One value that can't be read must not hold up the others. Restoring it will name the
        // failure.
        let Ok(now) = look(&machine, entry) else {
            continue;
        };
        let is_touched = entry.is_ours || entry.applied.as_ref() != Some(&entry.old);
        let is_theirs = |now: &String| {
            entry
                .applied
                .as_ref()
                .is_some_and(|applied| applied != now && applied != REMOVED)
        };
        entry.target = Some(
            now.filter(|now| is_theirs(now) && !(overrides && is_touched))
                .unwrap_or_else(|| entry.old.clone()),
        );
    }
    let transaction = transaction.clone();
    // A full disk must not keep the host from being restored.
    let _ = journal.save();
    let failures = restore(&mut machine, &transaction.entries, tuning);
    for entry in transaction.entries.iter().filter(|entry| entry.is_ours) {
        let current = look(&machine, entry);
        let state = match &current {
            Ok(None) => State::Gone,
            Ok(Some(now)) if now == machine.spelling(&entry.key, &entry.old) => State::Restored,
            Ok(now) if *now == entry.target => State::Drifted,
            _ => State::Failed,
        };
        tuning
            .settings
            .push(describe(&transaction, entry, current.ok().flatten(), state));
    }
    if !failures.is_empty() {
        return Err(Error::failed(format!(
            "{}.{JOURNAL_IS_KEPT}",
            failures.join("; ")
        )));
    }
    journal.transactions.pop();
    journal.save()
}

fn note_drift(tuning: &mut Tuning) {
    for kept in tuning
        .settings
        .iter()
        .filter(|setting| setting.state == State::Drifted)
    {
        let now = kept.current.as_deref().unwrap_or_default();
        tuning.notes.push(format!(
            "{} was left at {now}, which someone else set. Before the apply it was {}.",
            kept.key, kept.old
        ));
    }
}

/// With `forgets`, what can't be restored is dropped from the journal.
pub fn revert(folder: &Path, overrides: bool, forgets: bool) -> Result<Tuning> {
    let (mut journal, mut tuning) = (Journal::read(folder)?, document("revert"));
    // With no folder there is nothing to wait for, and no reason to make one.
    if folder.exists() {
        journal = Journal::lock(folder).or_else(|error| {
            if journal.transactions.is_empty() {
                Ok(journal)
            } else {
                Err(error)
            }
        })?;
    }
    let mut unsaved = None;
    while let left @ 1.. = journal.transactions.len() {
        match undo_last(&mut journal, overrides, &mut tuning).map_err(|error| error.to_string()) {
            // It was undone, and a journal that can't be saved must not hold up the older ones.
            result if journal.transactions.len() < left => unsaved = result.err(),
            Err(error) if forgets => {
                tuning.notes.push(format!(
                    "Forgotten, and left as it is: {}",
                    error.trim_end_matches(JOURNAL_IS_KEPT)
                ));
                journal.transactions.pop();
                unsaved = journal.save().err().map(|error| error.to_string());
            }
            result => {
                tuning.error = result.err();
                break;
            }
        }
    }
    tuning.error = tuning.error.take().or(unsaved);
    note_drift(&mut tuning);
    tuning.notes.extend(journal.note_on_others());
    Ok(tuning)
}

/// Undoes one transaction that need not be the last.
pub fn undo_at(journal: &mut Journal, at: usize, tuning: &mut Tuning) -> Result<()> {
    let ours = journal.transactions.remove(at);
    // A later apply of the same setting took our value for the original one.
    for entry in &ours.entries {
        let later = journal.transactions[at..]
            .iter_mut()
            .filter(|later| later.interface == ours.interface || !entry.key.knob.needs_interface());
        let first = later
            .flat_map(|later| &mut later.entries)
            .find(|other| other.key == entry.key);
        first
            .filter(|other| Some(&other.old) == entry.applied.as_ref())
            .into_iter()
            .for_each(|other| other.old.clone_from(&entry.old));
    }
    journal.transactions.push(ours);
    undo_last(journal, false, tuning)
}

/// Undoes the transaction `id` and no other. It may have been reverted by someone else already.
pub fn revert_one(folder: &Path, id: u64) -> Result<Tuning> {
    let (mut journal, mut tuning) = (Journal::lock(folder)?, document("revert"));
    let Some(at) = journal
        .transactions
        .iter()
        .position(|transaction| transaction.id == id)
    else {
        return Ok(tuning);
    };
    undo_at(&mut journal, at, &mut tuning)?;
    note_drift(&mut tuning);
    Ok(tuning)
}

pub fn status(folder: &Path) -> Result<Tuning> {
    let (journal, mut tuning) = (Journal::read(folder)?, document("status"));
    for transaction in &journal.transactions {
        for mut setting in settings(
            transaction,
            Some(&machine_of(&journal.kernel, transaction)?),
        ) {
            // Of several applies, the first has the old value and the last the new one.
            if let Some(at) = tuning.settings.iter().position(|earlier| {
                (&earlier.interface, &earlier.key) == (&setting.interface, &setting.key)
            }) {
                setting.old = tuning.settings.remove(at).old;
            }
            tuning.settings.push(setting);
        }
        let left_ns = transaction
            .deadline_ns
            .map(|deadline| deadline.checked_sub(clock::uptime_ns()));
        tuning.reverts_in_ns = left_ns.flatten().or(tuning.reverts_in_ns);
        let is_overdue = left_ns == Some(None);
        tuning.notes.extend(is_overdue.then(|| {
            "The time to confirm has run out, but the watchdog has not undone everything. Run \
             `shortwire tune revert`."
                .into()
        }));
    }
    if tuning
        .settings
        .iter()
        .any(|setting| setting.key.knob == Knob::Pin && setting.state != State::Applied)
    {
        tuning.notes.push(
            "Pinning has been erased, as it is when a reload replaces the workers. Run `shortwire \
             steer --pin` again."
                .into(),
        );
    }
    tuning.notes.extend(journal.note_on_others());
    Ok(tuning)
}

/// Confirms an apply that was to confirm itself, and says whether one was waiting.
pub fn confirm_own(folder: &Path) -> Result<bool> {
    let mut journal = Journal::lock(folder)?;
    let waiting = journal
        .transactions
        .iter_mut()
        .rfind(|transaction| transaction.deadline_ns.is_some());
    let Some(transaction) =
        waiting.filter(|transaction| transaction.confirms_itself && transaction.is_whole())
    else {
        return Ok(false);
    };
    transaction.deadline_ns = None;
    journal.save().map(|()| true)
}

pub fn confirm(folder: &Path) -> Result<Tuning> {
    let nothing = || {
        Error::failed(
            "nothing waits to be confirmed. If the time ran out, `shortwire tune status` shows \
             whether all was undone.",
        )
    };
    let mut journal = if folder.exists() {
        Journal::lock(folder)?
    } else {
        return Err(nothing());
    };
    journal
        .transactions
        .iter_mut()
        .rfind(|transaction| transaction.deadline_ns.is_some())
        .filter(|transaction| transaction.is_whole())
        .and_then(|transaction| transaction.deadline_ns.take())
        .ok_or_else(nothing)?;
    journal.save()?;
    Ok(Tuning {
        command: "confirm".into(),
        ..status(folder)?
    })
}

/// The watchdog: undoes the transaction `id` once its time is up, and returns as soon as it is
/// confirmed or gone.
pub fn watch(folder: &Path, id: u64, stop: &Stop) -> Result<()> {
    let (mut tries, mut last_chance) = (0, u64::MAX);
    loop {
        if stop.is_raised() {
            last_chance = last_chance.min(clock::uptime_ns() + TIME_BEFORE_KILL_NS);
        }
        let mut journal = Journal::lock(folder)?;
        let at = journal
            .transactions
            .iter()
            .position(|transaction| transaction.id == id);
        let Some((at, deadline)) =
            at.and_then(|at| Some((at, journal.transactions[at].deadline_ns?)))
        else {
            return Ok(());
        };
        if clock::uptime_ns() >= deadline.min(last_chance) {
            tries += 1;
            match undo_at(&mut journal, at, &mut document("revert")) {
                Err(_) if tries < WATCHDOG_TRIES => {}
                result => return result,
            }
        }
        drop(journal);
        std::thread::sleep(Duration::from_millis(if tries == 0 { 100 } else { 1000 }));
    }
}
