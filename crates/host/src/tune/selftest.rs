//! Tries each setting of one interface in turn, through the journal, and undoes it at once.

use std::path::Path;
use std::rc::Rc;

use shortwire_base::Result;
use shortwire_model::selftest::{Moved, Outcome, SettingTrial};
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Irq, Nic, Values};
use shortwire_model::tune::{Change, Plan};

use super::journal::Journal;
use super::machine::Machine;
use super::prepare::Prepared;
use super::revert;
use super::values::switch;

pub const KNOBS: [Knob; 29] = {
    use Knob::*;
    [
        Channels,
        RxRing,
        TxRing,
        PauseAutoneg,
        PauseRx,
        PauseTx,
        Lro,
        Ntuple,
        Gro,
        Rxhash,
        AdaptiveRx,
        AdaptiveTx,
        RxUsecs,
        TxUsecs,
        RxFrames,
        TxFrames,
        RssTable,
        Rule,
        HashUdp4,
        HashUdp6,
        HashTcp4,
        HashTcp6,
        Irq,
        Xps,
        Rps,
        Rfs,
        ThreadedNapi,
        DeferIrqs,
        GroFlushTimeout,
    ]
};
/// It steers only the discard port, and to a queue that every NIC has.
const HARMLESS_RULE: &str = "udp4 dst-port 9 queue 0";

/// Holds the journal, so that nothing else tunes the host meanwhile.
pub struct Tester {
    journal: Journal,
    interface: String,
    at_start: Machine,
    values_at_start: Vec<(Key, String)>,
}

fn all_values(machine: &Machine) -> Vec<(Key, String)> {
    let mut keys = machine.rules();
    for knob in KNOBS.into_iter().chain([Knob::TxIrq]) {
        if knob.is_per_queue() {
            keys.extend(machine.keys(knob));
        } else if knob != Knob::Rule {
            keys.push(knob.key());
        }
    }
    let mut values = Vec::new();
    for key in keys {
        if let Ok(value) = machine.read(&key) {
            values.push((key, value));
        }
    }
    values
}

/// Half of a size, or else twice it.
fn other_size(now: u64, least: u64, limits: &Option<Values>, names: &[&str]) -> Option<u64> {
    let most = names
        .iter()
        .filter_map(|name| limits.as_ref()?.get(*name).copied())
        .max()?;
    [now / 2, now.saturating_mul(2)]
        .into_iter()
        .find(|size| (least..=most).contains(size))
}

/// A value that the setting doesn't have now, and that any driver with that setting should take.
fn other_value(machine: &Machine, nic: &Nic, knob: Knob, now: &str) -> Option<String> {
    let either =
        |first: &str, second: &str| Some(if now == first { second } else { first }.to_owned());
    let size = |least, limits, names| {
        Some(other_size(now.parse().ok()?, least, limits, names)?.to_string())
    };
    match knob {
        Knob::Channels => size(1, &nic.channels, &["max_combined", "max_rx"]),
        Knob::RxRing => size(256, &nic.rings, &["max_rx"]),
        Knob::TxRing => size(256, &nic.rings, &["max_tx"]),
        Knob::RxUsecs | Knob::TxUsecs => either("0", "20"),
        Knob::RxFrames | Knob::TxFrames | Knob::Rfs | Knob::DeferIrqs => either("16", "32"),
        Knob::RssTable if nic.default_table_queues() > 1 => either("0", "default"),
        Knob::RssTable => None,
        Knob::Rule => Some(HARMLESS_RULE.into()),
        Knob::HashUdp4 | Knob::HashUdp6 | Knob::HashTcp4 | Knob::HashTcp6 => either("sdfn", "sd"),
        Knob::Irq | Knob::Xps | Knob::Rps => {
            let cpus = machine
                .host
                .cpus
                .iter()
                .filter(|cpu| cpu.is_isolated != Some(true));
            cpus.map(|cpu| cpu.id.to_string()).find(|cpu| cpu != now)
        }
        Knob::GroFlushTimeout => either("20000ns", "40000ns"),
        _ => Some(switch(now == "off")),
    }
}

/// What must be set first, on at least some drivers.
fn preconditions(knob: Knob) -> &'static [(Knob, &'static str)] {
    match knob {
        Knob::PauseRx | Knob::PauseTx => &[(Knob::PauseAutoneg, "off")],
        Knob::RxUsecs | Knob::RxFrames => &[(Knob::AdaptiveRx, "off")],
        Knob::TxUsecs | Knob::TxFrames => &[(Knob::AdaptiveTx, "off")],
        Knob::Rule => &[(Knob::Ntuple, "on")],
        _ => &[],
    }
}

/// Every change is optional, so that one which the driver doesn't offer is no error.
fn trial_plan(interface: &str, key: Key, value: String) -> Plan {
    let optional = |key, value| Change {
        optional: true,
        ..Change::new(key, value)
    };
    let mut changes = Vec::new();
    for &(knob, value) in preconditions(key.knob) {
        changes.push(optional(knob.key(), value.into()));
    }
    changes.push(optional(key, value));
    Plan {
        interface: Some(interface.into()),
        changes,
        ..Plan::default()
    }
}

fn free_rule_location(nic: &Nic) -> usize {
    let rules = nic.flow_rules.as_deref().unwrap_or_default();
    let is_free = |location: &usize| rules.iter().all(|rule| rule.location as usize != *location);
    (0..).find(is_free).unwrap_or(0)
}

impl Tester {
    pub fn new(state_dir: &Path, interface: &str) -> Result<Self> {
        Self::with(Journal::lock_when_settled(state_dir)?, interface)
    }

    pub(super) fn with(journal: Journal, interface: &str) -> Result<Self> {
        let at_start = Machine::open(Rc::clone(&journal.kernel), Some(interface))?;
        let allowed = at_start.kernel.check_writable(None);
        allowed
            .map_err(|error| error.reworded(|why| format!("cannot test {interface}: {why}.")))?;
        journal.check_is_settled()?;
        Ok(Self {
            journal,
            interface: interface.into(),
            values_at_start: all_values(&at_start),
            at_start,
        })
    }

    pub fn nic(&self) -> (Nic, Vec<Irq>) {
        (
            self.at_start.nic().cloned().unwrap_or_default(),
            self.at_start.host.irqs.clone(),
        )
    }

    fn machine(&self) -> Result<Machine> {
        Machine::open(Rc::clone(&self.journal.kernel), Some(&self.interface))
    }

    /// Runs `trial`, and says whether the link went down meanwhile.
    pub fn watching_link<T>(&mut self, trial: impl FnOnce(&mut Self) -> T) -> (T, bool) {
        let changes = self.at_start.carrier_changes();
        let outcome = trial(self);
        (outcome, self.at_start.carrier_changes() != changes)
    }

    /// The settings that are not as they were at the start.
    pub fn differences(&self) -> Result<Vec<Moved>> {
        let machine = self.machine()?;
        let mut differences = Vec::new();
        for (key, old) in &self.values_at_start {
            let now = machine.read(key).ok();
            if now.as_ref() != Some(old) {
                differences.push(Moved {
                    key: key.clone(),
                    old: old.clone(),
                    now,
                });
            }
        }
        Ok(differences)
    }

    /// Runs `trial` with every setting in the journal, and then puts back those that it has
    /// disturbed.
    pub fn guarding<T>(&mut self, trial: impl FnOnce() -> T) -> Result<T> {
        self.journal.guard(&self.at_start, &self.values_at_start)?;
        let outcome = trial();
        revert::undo_last(&mut self.journal, true, &mut revert::document("revert"))?;
        Ok(outcome)
    }

    fn apply_and_undo(&mut self, plan: &Plan, trial: &mut SettingTrial) -> Result<()> {
        let earlier = self.journal.transactions.len();
        let applied = Prepared::on(Rc::clone(&self.journal.kernel), plan)
            .and_then(|prepared| prepared.apply(&mut self.journal, None, |_| Ok(())));
        let is_ours = |moved: &Moved| {
            plan.changes
                .iter()
                .any(|change| change.key.knob == moved.key.knob)
        };
        match applied {
            Ok(tuning) => {
                let mut changed = tuning.settings.iter().map(|setting| setting.key.knob);
                if changed.any(|knob| knob == trial.key.knob) {
                    trial.outcome = Outcome::Works;
                    trial.side_effects = self.differences()?;
                    trial
                        .side_effects
                        .retain(|moved| moved.now.is_some() && !is_ours(moved));
                }
            }
            Err(error) => {
                trial.outcome = Outcome::Refused;
                trial.error = Some(error.to_string());
            }
        }
        if self.journal.transactions.len() > earlier {
            revert::undo_last(&mut self.journal, true, &mut revert::document("revert"))?;
        }
        Ok(())
    }

    pub fn try_setting(&mut self, knob: Knob) -> SettingTrial {
        let machine = &self.at_start;
        let nic = machine.nic().cloned().unwrap_or_default();
        let key = match knob {
            Knob::Rule => knob.at(free_rule_location(&nic)),
            _ if knob.is_per_queue() => knob.at(0),
            _ => knob.key(),
        };
        let old = machine.read(&key).ok();
        let value = old
            .as_ref()
            .and_then(|old| other_value(machine, &nic, knob, old));
        let mut trial = SettingTrial {
            key: key.clone(),
            old,
            value: value.clone(),
            outcome: Outcome::NotOffered,
            error: None,
            reset_link: false,
            side_effects: Vec::new(),
        };
        let Some(value) = value else { return trial };

        let plan = trial_plan(&self.interface, key, value);
        let (undone, reset_link) =
            self.watching_link(|tester| tester.apply_and_undo(&plan, &mut trial));
        if let Err(error) = undone {
            trial.outcome = Outcome::NotRestored;
            trial.error = Some(error.to_string());
        }
        SettingTrial {
            reset_link,
            ..trial
        }
    }
}
