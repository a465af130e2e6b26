//! Checks a whole plan against the host, and works out what it would change. Nothing here changes
//! anything.

use std::rc::Rc;

use shortwire_base::parameter::{ALLOW, INTERFACE};
use shortwire_base::{Error, Result};
use shortwire_model::names::Transport;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::tune::{Change, Plan};

use super::expand::{check_range, check_writable, current, expand};
use super::kernel::{Kernel, Live};
use super::machine::{Machine, is_not_offered};
use super::values::summarise;
use crate::drivers;

/// A plan that has been checked against this host.
pub struct Prepared {
    pub(super) machine: Machine,
    /// In the order in which they are made.
    pub(super) changes: Vec<(Key, String)>,
    pub(super) optional: Vec<Key>,
    /// The optional ones that the host turned out not to offer, and why.
    pub(super) left_out: Vec<(Key, String)>,
    /// Those that would change something, with today's values.
    pub preview: Plan,
    pub(super) steered: Option<(Transport, u16)>,
}

/// The plan's changes in the order in which they must be made. Of two for one key, the later
/// counts.
pub fn checked_changes(plan: &Plan) -> Result<Vec<(Key, String)>> {
    let mut changes: Vec<(Key, String)> = Vec::new();
    for Change { key, value, .. } in &plan.changes {
        let value = key
            .value(value)
            .map_err(|error| Error::invalid(format!("{key} can't be {value:?}: {error}.")))?;
        if key.knob.needs_interface() && plan.interface.is_none() {
            return Err(Error::invalid(format!(
                "{key} is a setting of an interface: name one with {INTERFACE}."
            )));
        }
        if let Some(weakening) = key.weakening(&value)
            && !plan.allow.contains(&weakening)
        {
            return Err(Error::invalid(format!(
                "{key}={value} weakens security, so it needs {ALLOW} {weakening}."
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
    let channels = changes.iter().find(|(key, _)| key.knob == Knob::Channels);
    let wanted = channels.and_then(|(_, count)| count.parse().ok());
    let queues = wanted.unwrap_or(machine.queues().len());
    for (key, value) in changes {
        check_range(machine, key, value, queues)?;
    }
    Ok(wanted)
}

/// Whether a change of `key` sets `target`, which names one queue or CPU.
fn covers(key: &Key, target: &Key) -> bool {
    let has_knob = key.knob == target.knob || (key.knob == Knob::Irq && target.knob == Knob::TxIrq);
    has_knob && key.name == target.name && (key.index.is_none() || key.index == target.index)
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
        if prepared.sets(Knob::Ntuple, "off") {
            // That erases the rules, so each must be one that can be put back.
            for rule in prepared.machine.rules() {
                current(&prepared.machine, &rule)?;
            }
        }
        for at in 0..prepared.changes.len() {
            if let Some(change) = prepared.preview_of(at, queues, plan)? {
                prepared.preview.changes.push(change);
            }
        }
        Ok(prepared)
    }

    pub(super) fn for_steering(self, transport: Transport, port: u16) -> Self {
        Self {
            steered: Some((transport, port)),
            ..self
        }
    }

    pub(super) fn touches(&self, knob: Knob) -> bool {
        self.changes.iter().any(|(key, _)| key.knob == knob)
    }

    pub(super) fn sets(&self, knob: Knob, wanted: &str) -> bool {
        self.changes
            .iter()
            .any(|(key, value)| key.knob == knob && value == wanted)
    }

    pub(super) fn is_left_out(&self, key: &Key) -> bool {
        self.left_out.iter().any(|(missing, _)| missing == key)
    }

    /// The value for each queue or CPU that the change `at` sets, less those that a later change
    /// overrides.
    pub(super) fn targets(&self, at: usize) -> Result<Vec<(Key, String)>> {
        let (key, value) = &self.changes[at];
        let mut targets = expand(&self.machine, key, value)?;
        for (later, _) in &self.changes[at + 1..] {
            targets.retain(|(target, _)| !covers(later, target));
        }
        Ok(targets)
    }

    fn leave_out_what_is_missing(&mut self) {
        for (key, value) in std::mem::take(&mut self.changes) {
            if self.optional.contains(&key)
                && let Some(why) = self.why_not_offered(&key, &value)
            {
                self.left_out.push((key, why));
            } else {
                self.changes.push((key, value));
            }
        }
    }

    fn why_not_offered(&self, key: &Key, value: &str) -> Option<String> {
        let targets = expand(&self.machine, key, value).ok()?;
        let (first, _) = targets.first()?;
        let error = self.machine.read(first).err()?;
        if !is_not_offered(&error) {
            return None;
        }
        Some(current(&self.machine, first).err()?.to_string())
    }

    fn spare_per_queue_coalescing(&mut self) -> Result<()> {
        let has_coalescing = self.changes.iter().any(|(key, _)| key.knob.is_coalescing());
        if !has_coalescing || !self.machine.has_per_queue_coalescing() {
            return Ok(());
        }
        let why = "the queues have different coalescing, which a revert could not put back. Set \
                   it with `ethtool --per-queue`.";
        let coalescing = self
            .changes
            .extract_if(.., |(key, _)| key.knob.is_coalescing());
        for (key, _) in coalescing {
            if !self.optional.contains(&key) {
                let name = self.machine.name(&key);
                return Err(Error::failed(format!("cannot change {name}: {why}")));
            }
            self.left_out.push((key, why.into()));
        }
        Ok(())
    }

    /// `None` if the host has that value already. `queues` is the number that the plan asks for.
    fn preview_of(&self, at: usize, queues: Option<usize>, plan: &Plan) -> Result<Option<Change>> {
        let machine = &self.machine;
        let (key, value) = &self.changes[at];
        let queues_now = match key.knob {
            Knob::Xps => machine.indexes(Knob::Xps).len(),
            _ => machine.indexes(Knob::Rps).len(),
        };
        let queues = queues.unwrap_or(queues_now);
        // A value for queues that don't exist yet can't be checked beforehand.
        let names_new_queue = key.index.is_some_and(|queue| queue >= queues_now);
        let needs_new_queues = key.knob.is_per_queue()
            && queues > queues_now
            && (names_new_queue || key.knob == Knob::Xps);
        let targets = if needs_new_queues {
            Vec::new()
        } else {
            self.targets(at)?
        };

        let mut old = Vec::new();
        let mut differs = queues != queues_now && key.knob.is_per_queue();
        for (target, wanted) in &targets {
            let present = current(machine, target)?;
            if present != machine.spelling(target, wanted) {
                check_writable(machine, target)?;
                differs = true;
            }
            old.push(present);
        }
        if !differs {
            return Ok(None);
        }
        let driver = machine.nic().map(drivers::of);
        let planned = plan.changes.iter().rfind(|change| change.key == *key);
        Ok(planned.map(|planned| Change {
            value: value.clone(),
            old: (!old.is_empty()).then(|| summarise(&old)),
            resets_link: driver.is_some_and(|driver| driver.resets_link_for(key.knob)),
            evidence: None,
            ..planned.clone()
        }))
    }
}
