//! The values of settings, as plans and journals write them.

use std::io;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{FlowRule, Nic, Values};
use shortwire_sys::ethtool::{self, FLOW_TYPES, HASH_FIELDS, StoredRule, hash_letters};

use crate::{drivers, read};

pub fn bad_value<T>(_: T) -> io::Error {
    io::ErrorKind::InvalidData.into()
}

pub fn numbers(text: &str, separator: char) -> io::Result<Vec<u32>> {
    text.split(separator)
        .map(|number| number.parse().map_err(bad_value))
        .collect()
}

pub fn show_rule(rule: StoredRule) -> String {
    match rule {
        StoredRule::Plain(rule) => read::flow_rule((0, rule)).to_string(),
        StoredRule::Raw(words) => {
            let words: Vec<String> = words.iter().map(u32::to_string).collect();
            format!("raw:{}", words.join(","))
        }
    }
}

pub fn parse_rule(text: &str) -> io::Result<StoredRule> {
    if let Some(words) = text.strip_prefix("raw:") {
        return numbers(words, ',').map(StoredRule::Raw);
    }
    let rule: FlowRule = text.parse().map_err(bad_value)?;
    let mut flow_types = FLOW_TYPES.iter().map(|(name, _)| *name);
    Ok(StoredRule::Plain(ethtool::FlowRule {
        flow_type: flow_types.find(|name| rule.flow_type.as_deref() == Some(name)),
        source: rule.source,
        destination: rule.destination,
        source_port: rule.source_port,
        destination_port: rule.destination_port,
        queue: rule.queue,
    }))
}

/// An RSS table in its shortest form: `default`, a list of the queues that it takes in turn, or
/// else every entry.
pub fn show_table(table: &[usize], nic: &Nic) -> String {
    let queues = nic.default_table_queues();
    let is_in_blocks = table
        .iter()
        .enumerate()
        .all(|(at, &queue)| queue == at * queues / table.len());
    // If this driver's default were written back entry by entry, the kernel would take it for the
    // user's table, which keeps the number of queues from changing.
    if is_in_blocks && drivers::of(nic).has_table_in_blocks {
        return "default".into();
    }
    let used: CpuSet = table.iter().copied().collect();
    let turn: Vec<usize> = used.iter().collect();
    let is_dealt_in_turn = table.iter().eq(turn.iter().cycle().take(table.len()));
    if !is_dealt_in_turn {
        let entries: Vec<String> = table.iter().map(usize::to_string).collect();
        format!("table:{}", entries.join(","))
    } else if used.iter().eq(0..queues.min(table.len())) {
        "default".into()
    } else {
        used.to_string()
    }
}

/// The first of the fields `names` that is above 0. Drivers report 0 for what they don't have.
pub fn stated_limit(values: &Option<Values>, names: &[&str]) -> Option<u64> {
    let values = values.as_ref()?;
    let mut limits = names.iter().filter_map(|name| values.get(*name).copied());
    limits.find(|&limit| limit > 0)
}

/// One number, unless the directions differ.
pub fn show_channels(rx: u32, tx: u32, combined: u32) -> String {
    match [rx, tx, combined] {
        [0, 0, count] => count.to_string(),
        [count, other, 0] if count == other => count.to_string(),
        _ => format!("{rx}:{tx}:{combined}"),
    }
}

/// It fails on a field that has no letter, such as IPv6's flow label, since a revert would lose
/// that.
pub fn show_hash(bits: u32) -> io::Result<String> {
    match HASH_FIELDS.iter().fold(bits, |left, (_, bit)| left & !bit) {
        0 => Ok(hash_letters(bits)),
        _ => Err(io::Error::other(
            "it hashes a field that could not be put back",
        )),
    }
}

pub fn show_cpus(cpus: &CpuSet) -> String {
    if cpus.is_empty() {
        "off".into()
    } else {
        cpus.to_string()
    }
}

pub fn switch(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

/// One value for all queues or CPUs, or else each in turn.
pub fn summarise(values: &[String]) -> String {
    if values.iter().all(|value| *value == values[0]) {
        values.first().cloned().unwrap_or_default()
    } else {
        values.join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_of_the_flow_label_is_not_taken_for_one_without() {
        assert_eq!(show_hash(0xf0).unwrap(), "sdfn");
        assert!(show_hash(0xf0 | 1 << 9).is_err());
    }
}
