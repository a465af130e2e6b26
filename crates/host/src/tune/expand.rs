//! Turns a change into the value of each queue or CPU that it covers, and checks that the host can
//! take them.

use std::io;

use shortwire_base::{Error, Result};
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::Values;
use shortwire_model::units::Cpus;

use super::machine::Machine;
use super::values::show_cpus;
use crate::cause;
use crate::placement::{rss_limit, transmit_cpus};

/// Where the driver picks the locations, a rule is known by what it says.
fn rule_anywhere(machine: &Machine, key: &Key, value: &str) -> Option<(Key, String)> {
    let (name, state) = match value {
        "off" => (machine.rule_at(key.index? as u32).ok()??, "off"),
        rule => (rule.to_owned(), "on"),
    };
    Some((
        Key {
            name,
            ..Knob::Rule.key()
        },
        state.into(),
    ))
}

/// It goes by the queues that there are now, so call it after any change of channels.
pub fn expand(machine: &Machine, key: &Key, value: &str) -> Result<Vec<(Key, String)>> {
    if key.knob == Knob::Rule && machine.picks_rule_locations() {
        return Ok(rule_anywhere(machine, key, value).into_iter().collect());
    }
    if !key.knob.is_per_queue() && !key.knob.is_per_cpu() {
        return Ok(vec![(key.clone(), value.into())]);
    }
    let knobs: &[Knob] = if key.knob == Knob::Irq {
        &[Knob::Irq, Knob::TxIrq]
    } else {
        std::slice::from_ref(&key.knob)
    };
    let keys = knobs.iter().flat_map(|&knob| {
        machine
            .indexes(knob)
            .into_iter()
            .map(move |index| knob.at(index))
    });
    let keys: Vec<Key> = keys
        .filter(|one| key.index.is_none() || one.index == key.index)
        .collect();
    if keys.is_empty() {
        let what = if key.knob.is_per_cpu() {
            "online CPU"
        } else if matches!(key.knob, Knob::Irq | Knob::TxIrq) {
            "IRQ"
        } else {
            "queue"
        };
        return Err(Error::invalid(format!(
            "{} names no {what}. `shortwire snapshot` lists them.",
            machine.name(key)
        )));
    }
    let spread = (value == "auto").then(|| transmit_cpus(&machine.host.cpus, keys.len()));
    let in_turn = match (key.knob, key.index, value.parse()) {
        (Knob::Irq | Knob::TxIrq, None, Ok(Cpus::List(cpus))) => Some(cpus),
        _ => None,
    };
    let one = |(place, one): (usize, Key)| {
        let value = match (&spread, &in_turn) {
            (Some(sets), _) => show_cpus(&sets[place]),
            (_, Some(cpus)) => cpus[one.index.unwrap_or(0) % cpus.len()].to_string(),
            _ if value == "hint" => {
                let hint = machine
                    .irq(&one)
                    .and_then(|irq| machine.host.irq(irq)?.affinity_hint.as_ref());
                hint.ok_or_else(|| {
                    Error::invalid(format!(
                        "the driver gives no hint for {}. List the CPUs instead.",
                        machine.name(&one)
                    ))
                })?
                .to_string()
            }
            _ => value.into(),
        };
        Ok((one, value))
    };
    keys.into_iter().enumerate().map(one).collect()
}

/// Checks a value against the limits that the host states. `queues` is their number once the plan
/// is through.
pub fn check_range(machine: &Machine, key: &Key, value: &str, queues: usize) -> Result<()> {
    let limit = |values: Option<&Option<Values>>, names: &[&str]| {
        names
            .iter()
            .filter_map(|name| values?.as_ref()?.get(*name).copied())
            .find(|&most| most > 0)
    };
    let (nic, set) = (machine.nic(), value.parse::<CpuSet>().unwrap_or_default());
    let most = match key.knob {
        Knob::Channels => limit(nic.map(|nic| &nic.channels), &["max_combined", "max_rx"]),
        Knob::RxRing => limit(nic.map(|nic| &nic.rings), &["max_rx"]),
        Knob::TxRing => limit(nic.map(|nic| &nic.rings), &["max_tx"]),
        _ => None,
    };
    let takes_cpus = matches!(key.knob, Knob::Irq | Knob::TxIrq | Knob::Xps | Knob::Rps);
    let problem = if let Some(most) =
        most.filter(|&most| value.parse::<u64>().is_ok_and(|wanted| wanted > most))
    {
        format!("the most that it takes is {most}")
    } else if let Some(cpu) = set
        .iter()
        .find(|&cpu| takes_cpus && machine.host.cpu(cpu).is_none())
    {
        format!("CPU {cpu} is not online")
    } else if let Some(queue) = set
        .iter()
        .filter(|_| key.knob == Knob::RssTable)
        .chain(key.index.filter(|_| key.knob.is_per_queue()))
        .find(|&queue| queue >= queues)
    {
        format!(
            "there is no queue {queue}, only 0 to {}",
            queues.saturating_sub(1)
        )
    } else if let Some(limit) = nic.map(rss_limit)
        && key.knob == Knob::RssTable
        && set.iter().any(|queue| queue >= limit)
    {
        format!("its table can name only queues 0 to {}", limit - 1)
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "cannot set {} to {value}: {problem}.",
        machine.name(key)
    )))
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
