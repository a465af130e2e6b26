//! Undoing transactions, and saying how they stand.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use shortwire_base::parameter::FORGET;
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
const WATCHDOG_TRIES: usize = 10;
/// When logind ends the processes of a session, SIGKILL follows SIGTERM after 90 s.
const TIME_BEFORE_KILL_NS: u64 = 60_000_000_000;

/// A step may undo an earlier one, as a reset of the link does. So all are gone over again, up to
/// this often.
pub const MOST_SWEEPS: usize = 3;

/// The step at which undoing a transaction failed.
enum UndoFailure {
    /// The host could not be read, so nothing was tried.
    Open(Error),
    /// Some values were not restored, and the transaction is still in the journal.
    Restore(Error),
    /// All was restored, but the file on disk still has the transaction.
    Save(Error),
}

impl UndoFailure {
    fn into_error(self) -> Error {
        match self {
            Self::Open(error) | Self::Save(error) => error,
            Self::Restore(error) => Error::failed(format!(
                "{error} The journal is kept, so `shortwire tune revert` can try again. With \
                 {FORGET} it gives those up."
            )),
        }
    }
}

/// Whether a request to the driver for something else may change it. That includes irqbalance's
/// bans, since a reset can give a queue a new IRQ.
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

/// An entry's present value, or `None` if the setting is no longer there. Any other failure to read
/// it is an error, so that the journal doesn't forget it.
fn read_entry(machine: &Machine, entry: &Entry) -> std::result::Result<Option<String>, String> {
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
    let interface = match &transaction.interface {
        Some((name, _)) if entry.key.knob.needs_interface() => Some(name.clone()),
        _ => None,
    };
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
pub fn settings(transaction: &Transaction, machine: &Machine) -> Vec<Tuned> {
    let mut settings = Vec::new();
    for entry in &transaction.entries {
        let has_moved = entry
            .applied
            .as_ref()
            .is_some_and(|applied| *applied != entry.old);
        if !entry.is_ours && !has_moved {
            continue;
        }
        let current = read_entry(machine, entry).ok().flatten();
        let state = if entry.applied.is_none() || entry.target.is_some() {
            State::Unfinished
        } else if current.is_none() {
            State::Gone
        } else if current == entry.applied {
            State::Applied
        } else {
            State::Drifted
        };
        settings.push(describe(transaction, entry, current, state));
    }
    settings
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
            if let Some(now) = read_entry(machine, entry)?
                && now != machine.spelling(&entry.key, target)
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

/// Decides what each value is to be after the revert: the old one, or what someone else has set.
fn choose_targets(machine: &Machine, transaction: &mut Transaction, overrides: bool) {
    let may_reset_link = transaction
        .entries
        .iter()
        .any(|entry| entry.is_ours && entry.key.knob.is_drivers());
    for entry in &mut transaction.entries {
        // In a revert that was cut short, its own reset may be what changed a value.
        if entry.target.is_some() && may_reset_link && is_disturbed(entry.key.knob) {
            continue;
        }
        // One value that can't be read must not hold up the others. Restoring it will name the
        // failure.
        let Ok(now) = read_entry(machine, entry) else {
            continue;
        };
        let has_drifted = match (&entry.applied, &now) {
            (Some(applied), Some(now)) => applied != now && applied != REMOVED,
            _ => false,
        };
        let is_touched = entry.is_ours || entry.applied.as_ref() != Some(&entry.old);
        let is_overridden = overrides && is_touched;
        entry.target = if has_drifted && !is_overridden {
            now
        } else {
            Some(entry.old.clone())
        };
    }
}

/// A value that someone else has changed since is kept, unless `overrides` is set.
pub fn undo_last(journal: &mut Journal, overrides: bool, tuning: &mut Tuning) -> Result<()> {
    try_undo_last(journal, overrides, tuning).map_err(UndoFailure::into_error)
}

fn try_undo_last(
    journal: &mut Journal,
    overrides: bool,
    tuning: &mut Tuning,
) -> std::result::Result<(), UndoFailure> {
    let Some(transaction) = journal.transactions.last_mut() else {
        return Ok(());
    };
    let mut machine = machine_of(&journal.kernel, transaction).map_err(UndoFailure::Open)?;
    choose_targets(&machine, transaction, overrides);
    let transaction = transaction.clone();
    // A full disk must not keep the host from being restored.
    let _ = journal.save();
    let failures = restore(&mut machine, &transaction.entries, tuning);
    for entry in transaction.entries.iter().filter(|entry| entry.is_ours) {
        let current = read_entry(&machine, entry);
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
        let error = Error::failed(format!("{}.", failures.join("; ")));
        return Err(UndoFailure::Restore(error));
    }
    journal.transactions.pop();
    journal.save().map_err(UndoFailure::Save)
}

fn note_drift(tuning: &mut Tuning) {
    for kept in &tuning.settings {
        if kept.state != State::Drifted {
            continue;
        }
        let now = kept.current.as_deref().unwrap_or_default();
        tuning.notes.push(format!(
            "{} was left at {now}, which someone else set. Before the apply it was {}.",
            kept.key, kept.old
        ));
    }
}

/// With `forgets`, what can't be restored is dropped from the journal.
pub fn revert(folder: &Path, overrides: bool, forgets: bool) -> Result<Tuning> {
    let mut journal = Journal::read(folder)?;
    let mut tuning = document("revert");
    // With no folder there is nothing to wait for, and no reason to make one.
    if folder.exists() {
        match Journal::lock(folder) {
            Ok(locked) => journal = locked,
            Err(_) if journal.transactions.is_empty() => {}
            Err(error) => return Err(error),
        }
    }
    // A journal that can't be saved must not hold up the older transactions, so only the outcome of
    // the last step is reported.
    let mut outcome = Ok(());
    while !journal.transactions.is_empty() {
        match try_undo_last(&mut journal, overrides, &mut tuning) {
            Ok(()) => outcome = Ok(()),
            Err(UndoFailure::Save(error)) => outcome = Err(error),
            Err(UndoFailure::Open(error) | UndoFailure::Restore(error)) if forgets => {
                tuning
                    .notes
                    .push(format!("Forgotten, and left as it is: {error}"));
                journal.transactions.pop();
                outcome = journal.save();
            }
            Err(failure) => {
                outcome = Err(failure.into_error());
                break;
            }
        }
    }
    tuning.error = outcome.err().map(|error| error.to_string());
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
        if let Some(other) = first
            && entry.applied.as_ref() == Some(&other.old)
        {
            other.old.clone_from(&entry.old);
        }
    }
    journal.transactions.push(ours);
    undo_last(journal, false, tuning)
}

/// Undoes the transaction `id` and no other. It may have been reverted by someone else already.
pub fn revert_one(folder: &Path, id: u64) -> Result<Tuning> {
    let mut journal = Journal::lock(folder)?;
    let mut tuning = document("revert");
    let Some(at) = journal.position(id) else {
        return Ok(tuning);
    };
    undo_at(&mut journal, at, &mut tuning)?;
    note_drift(&mut tuning);
    Ok(tuning)
}

/// Of several applies of one setting, the first has the old value and the last the new one.
fn merge_setting(settings: &mut Vec<Tuned>, mut later: Tuned) {
    let is_same =
        |earlier: &Tuned| earlier.interface == later.interface && earlier.key == later.key;
    if let Some(at) = settings.iter().position(is_same) {
        later.old = settings.remove(at).old;
    }
    settings.push(later);
}

pub fn status(folder: &Path) -> Result<Tuning> {
    let journal = Journal::read(folder)?;
    let mut tuning = document("status");
    for transaction in &journal.transactions {
        let machine = machine_of(&journal.kernel, transaction)?;
        for setting in settings(transaction, &machine) {
            merge_setting(&mut tuning.settings, setting);
        }
        let Some(deadline) = transaction.deadline_ns else {
            continue;
        };
        match deadline.checked_sub(clock::uptime_ns()) {
            Some(left_ns) => tuning.reverts_in_ns = Some(left_ns),
            None => tuning.notes.push(
                "The time to confirm has run out, but the watchdog has not undone everything. Run \
                 `shortwire tune revert`."
                    .into(),
            ),
        }
    }
    let is_lost_pin =
        |setting: &Tuned| setting.key.knob == Knob::Pin && setting.state != State::Applied;
    if tuning.settings.iter().any(is_lost_pin) {
        tuning.notes.push(
            "Pinning has been erased, as it is when a reload replaces the workers. Run \
             `shortwire steer --pin` again."
                .into(),
        );
    }
    tuning.notes.extend(journal.note_on_others());
    Ok(tuning)
}

/// Confirms an apply that was to confirm itself, and says whether one was waiting.
pub fn confirm_own(folder: &Path) -> Result<bool> {
    let mut journal = Journal::lock(folder)?;
    match journal.awaiting_confirmation() {
        Some(transaction) if transaction.confirms_itself => transaction.deadline_ns = None,
        _ => return Ok(false),
    }
    journal.save()?;
    Ok(true)
}

pub fn confirm(folder: &Path) -> Result<Tuning> {
    let nothing = || {
        Error::failed(
            "nothing waits to be confirmed. If the time ran out, `shortwire tune status` shows \
             whether all was undone.",
        )
    };
    if !folder.exists() {
        return Err(nothing());
    }
    let mut journal = Journal::lock(folder)?;
    let transaction = journal.awaiting_confirmation().ok_or_else(nothing)?;
    transaction.deadline_ns = None;
    journal.save()?;
    Ok(Tuning {
        command: "confirm".into(),
        ..status(folder)?
    })
}

/// The watchdog: undoes the transaction `id` once its time is up, and returns as soon as it is
/// confirmed or gone.
pub fn watch(folder: &Path, id: u64, stop: &Stop) -> Result<()> {
    let mut tries = 0;
    let mut last_chance = u64::MAX;
    loop {
        if stop.is_raised() {
            last_chance = last_chance.min(clock::uptime_ns() + TIME_BEFORE_KILL_NS);
        }
        let mut journal = Journal::lock(folder)?;
        let Some(at) = journal.position(id) else {
            return Ok(());
        };
        let Some(deadline) = journal.transactions[at].deadline_ns else {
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
