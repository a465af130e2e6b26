//! Turns a change into the value of each queue or CPU that it covers, and checks that the host can
//! take them.

use std::io;

use shortwire_base::{Error, Result};
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::units::Cpus;

use super::machine::Machine;
use super::values::{show_cpus, stated_limit};
use crate::cause;
use crate::placement::{rss_limit, transmit_cpus};

/// Where the driver picks the locations, a rule is known by what it says.
fn rule_anywhere(machine: &Machine, key: &Key, value: &str) -> Option<(Key, String)> {
    let (name, state) = match value {
        "off" => (machine.rule_at(key.index? as u32).ok()??, "off"),
        rule => (rule.to_owned(), "on"),
    };
    Some((Knob::Rule.named(name), state.into()))
}

/// It goes by the queues that there are now, so call it after any change of channels.
pub fn expand(machine: &Machine, key: &Key, value: &str) -> Result<Vec<(Key, String)>> {
    if key.knob == Knob::Rule && machine.picks_rule_locations() {
        return Ok(rule_anywhere(machine, key, value).into_iter().collect());
    }
    if !key.knob.is_per_queue() && !key.knob.is_per_cpu() {
        return Ok(vec![(key.clone(), value.into())]);
    }
    let keys = covered_keys(machine, key)?;
    if key.knob == Knob::Xps && value == "auto" {
        let sets = transmit_cpus(&machine.host.cpus, keys.len());
        return Ok(keys.into_iter().zip(sets.iter().map(show_cpus)).collect());
    }
    let cpus_in_turn = match (key.knob, key.index, value.parse()) {
        (Knob::Irq | Knob::TxIrq, None, Ok(Cpus::List(cpus))) => Some(cpus),
        _ => None,
    };
    let mut expanded = Vec::new();
    for one in keys {
        let value = if let Some(cpus) = &cpus_in_turn {
            cpus[one.index.unwrap_or(0) % cpus.len()].to_string()
        } else if matches!(key.knob, Knob::Irq | Knob::TxIrq) && value == "hint" {
            affinity_hint(machine, &one)?.to_string()
        } else {
            value.into()
        };
        expanded.push((one, value));
    }
    Ok(expanded)
}

/// A key for each queue or CPU that `key` stands for. `irq` covers the transmit IRQs too.
fn covered_keys(machine: &Machine, key: &Key) -> Result<Vec<Key>> {
    let mut keys = machine.keys(key.knob);
    if key.knob == Knob::Irq {
        keys.extend(machine.keys(Knob::TxIrq));
    }
    if key.index.is_some() {
        keys.retain(|one| one.index == key.index);
    }
    if !keys.is_empty() {
        return Ok(keys);
    }
    let what = match key.knob {
        Knob::Irq | Knob::TxIrq => "IRQ",
        knob if knob.is_per_cpu() => "online CPU",
        _ => "queue",
    };
    Err(Error::invalid(format!(
        "{} names no {what}. `shortwire snapshot` lists them.",
        machine.name(key)
    )))
}

fn affinity_hint<'a>(machine: &'a Machine, key: &Key) -> Result<&'a CpuSet> {
    let irq = machine.irq(key).and_then(|number| machine.host.irq(number));
    match irq.and_then(|irq| irq.affinity_hint.as_ref()) {
        Some(hint) => Ok(hint),
        None => Err(Error::invalid(format!(
            "the driver gives no hint for {}. List the CPUs instead.",
            machine.name(key)
        ))),
    }
}

/// Checks a value against the limits that the host states. `queues` is their number once the plan
/// is through.
pub fn check_range(machine: &Machine, key: &Key, value: &str, queues: usize) -> Result<()> {
    match range_problem(machine, key, value, queues) {
        None => Ok(()),
        Some(problem) => Err(Error::invalid(format!(
            "cannot set {} to {value}: {problem}.",
            machine.name(key)
        ))),
    }
}

fn range_problem(machine: &Machine, key: &Key, value: &str, queues: usize) -> Option<String> {
    if let Some(most) = largest_value(machine, key.knob)
        && value.parse::<u64>().is_ok_and(|wanted| wanted > most)
    {
        return Some(format!("the most that it takes is {most}"));
    }

    // CPUs, or for an RSS table queues.
    let listed = value.parse::<CpuSet>().unwrap_or_default();
    if matches!(key.knob, Knob::Irq | Knob::TxIrq | Knob::Xps | Knob::Rps)
        && let Some(cpu) = listed.iter().find(|&cpu| machine.host.cpu(cpu).is_none())
    {
        return Some(format!("CPU {cpu} is not online"));
    }

    let missing_queue = match key.knob {
        Knob::RssTable => listed.iter().find(|&queue| queue >= queues),
        knob if knob.is_per_queue() => key.index.filter(|&queue| queue >= queues),
        _ => None,
    };
    if let Some(queue) = missing_queue {
        let last = queues.saturating_sub(1);
        return Some(format!("there is no queue {queue}, only 0 to {last}"));
    }

    if key.knob == Knob::RssTable
        && let Some(limit) = machine.nic().map(rss_limit)
        && listed.iter().any(|queue| queue >= limit)
    {
        return Some(format!("its table can name only queues 0 to {}", limit - 1));
    }
    None
}

fn largest_value(machine: &Machine, knob: Knob) -> Option<u64> {
    let nic = machine.nic()?;
    match knob {
        Knob::Channels => stated_limit(&nic.channels, &["max_combined", "max_rx"]),
        Knob::RxRing => stated_limit(&nic.rings, &["max_rx"]),
        Knob::TxRing => stated_limit(&nic.rings, &["max_tx"]),
        _ => None,
    }
}

/// The current value, or why the host has no such setting.
pub fn current(machine: &Machine, key: &Key) -> Result<String> {
    machine.read(key).map_err(|error| {
        let why = match (error.kind(), machine.file(key)) {
            (io::ErrorKind::NotFound, Some(path)) if key.knob == Knob::Sysctl => {
                format!(
                    "there is no {path}. Inside a network namespace, the host's own sysctls don't \
                     show"
                )
            }
            (io::ErrorKind::NotFound, Some(path)) => format!("there is no {path}"),
            (io::ErrorKind::NotFound, None) if key.knob == Knob::Irqbalance => {
                "irqbalance doesn't run".into()
            }
            _ if key.knob == Knob::Irqbalance => cause(&error),
            (io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput, None) => {
                "its driver doesn't have that setting".into()
            }
            _ => cause(&error),
        };
        Error::failed(format!("cannot read {}: {why}.", machine.name(key)))
    })
}

pub fn check_writable(machine: &Machine, key: &Key) -> Result<()> {
    let mut checked = machine.kernel.check_writable(machine.file(key).as_deref());
    if key.knob == Knob::Module && checked.is_ok() {
        checked =
            super::services::check_unused(&key.name).map_err(|error| Error::failed(cause(&error)));
    }
    checked.map_err(|error| {
        error.reworded(|why| format!("cannot change {}: {why}.", machine.name(key)))
    })
}
