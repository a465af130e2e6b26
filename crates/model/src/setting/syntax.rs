//! The forms that a setting's value takes, and how each is checked.

use std::ops::RangeInclusive;

use crate::ParseError;
use crate::cpu_set::CpuSet;
use crate::snapshot::FlowRule;
use crate::units::{Cpus, parse_duration, show_cpus};

pub const RULE_NEEDS_LOCATION: &str = "give the rule's location, as in rule.0";
/// In the order in which they are read back.
const HASH_LETTERS: &str = "mvtsdfn";

pub enum Syntax {
    /// `on` or `off`.
    Switch,
    Number(RangeInclusive<u64>),
    /// One or more, with spaces between them.
    Numbers,
    /// `off`, or the size of an RFS table.
    FlowCount,
    /// A list such as `0-3,8`, or one of these words.
    CpuList(&'static [&'static str]),
    /// A list or `hint`. For all queues the order counts: each gets the next CPU.
    IrqCpus,
    /// A list or `off`, and for all queues also `auto`.
    XpsCpus,
    /// `off`, or an ntuple rule.
    FlowRule,
    HashFields,
    BanOrAllow,
    Nanoseconds,
    MicrosecondsOrOff,
    GovernorName,
}

impl Syntax {
    /// Checks `text`, which is trimmed and in lower case, and returns it as it would be read back.
    /// `has_index` says that the key names one queue, CPU or location.
    pub fn normalise(self, text: &str, has_index: bool) -> Result<String, ParseError> {
        match self {
            Self::Switch => switch(text),
            Self::Number(range) => Ok(whole_number(text, range)?.to_string()),
            Self::Numbers => numbers(text),
            Self::FlowCount => flow_count(text),
            Self::CpuList(words) => cpu_list(text, words),
            Self::IrqCpus => match text.parse() {
                Ok(Cpus::List(list)) if !has_index => Ok(show_cpus(&list)),
                _ => cpu_list(text, &["hint"]),
            },
            Self::XpsCpus if has_index => cpu_list(text, &["off"]),
            Self::XpsCpus => cpu_list(text, &["auto", "off"]),
            Self::FlowRule if !has_index => Err(ParseError(RULE_NEEDS_LOCATION.into())),
            Self::FlowRule if text == "off" => Ok(text.into()),
            Self::FlowRule => Ok(text.parse::<FlowRule>()?.to_string()),
            Self::HashFields => hash_fields(text),
            Self::BanOrAllow if matches!(text, "ban" | "allow") => Ok(text.into()),
            Self::BanOrAllow => Err(ParseError("write ban or allow".into())),
            Self::Nanoseconds => time(text, 1, "ns"),
            Self::MicrosecondsOrOff if text == "off" => Ok(text.into()),
            Self::MicrosecondsOrOff => time(text, 1000, "us"),
            Self::GovernorName => governor_name(text),
        }
    }
}

pub fn whole_number(text: &str, range: RangeInclusive<u64>) -> Result<u64, ParseError> {
    match text.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => {
            let (least, most) = range.into_inner();
            Err(ParseError(format!(
                "write a whole number from {least} to {most}"
            )))
        }
    }
}

fn switch(text: &str) -> Result<String, ParseError> {
    match text {
        "on" | "true" | "yes" | "1" => Ok("on".into()),
        "off" | "false" | "no" | "0" => Ok("off".into()),
        _ => Err(ParseError("write on or off".into())),
    }
}

fn numbers(text: &str) -> Result<String, ParseError> {
    let mut numbers = Vec::new();
    for word in text.split_whitespace() {
        numbers.push(whole_number(word, 0..=i64::MAX as u64)?.to_string());
    }
    if numbers.is_empty() {
        return Err(ParseError("write a number".into()));
    }
    Ok(numbers.join(" "))
}

fn flow_count(text: &str) -> Result<String, ParseError> {
    if matches!(text, "off" | "0") {
        return Ok("0".into());
    }
    // The kernel rounds it up to a power of two.
    let flows = whole_number(text, 1..=1 << 24)?;
    Ok(flows.next_power_of_two().to_string())
}

fn cpu_list(text: &str, words: &[&str]) -> Result<String, ParseError> {
    if words.contains(&text) {
        return Ok(text.into());
    }
    if let Ok(cpus) = text.parse::<CpuSet>()
        && !cpus.is_empty()
    {
        return Ok(cpus.to_string());
    }
    let others: String = words.iter().map(|word| format!(", or {word}")).collect();
    Err(ParseError(format!("write a list such as 0-3,8{others}")))
}

fn hash_fields(text: &str) -> Result<String, ParseError> {
    if text.is_empty() || !text.chars().all(|letter| HASH_LETTERS.contains(letter)) {
        return Err(ParseError(
            "write the letters of `ethtool -N`: sd for addresses, sdfn with the ports".into(),
        ));
    }
    let in_order = HASH_LETTERS.chars().filter(|&letter| text.contains(letter));
    Ok(in_order.collect())
}

/// Converts a time to a whole number of `unit`, the one that the kernel counts it in.
fn time(text: &str, unit_ns: u128, unit: &str) -> Result<String, ParseError> {
    let count = parse_duration(text)?.as_nanos() / unit_ns;
    let count = whole_number(&count.to_string(), 0..=1_000_000_000)?;
    Ok(format!("{count}{unit}"))
}

fn governor_name(text: &str) -> Result<String, ParseError> {
    if text.is_empty() || !text.chars().all(|c| c.is_ascii_lowercase() || c == '_') {
        return Err(ParseError("write a name such as performance".into()));
    }
    Ok(text.into())
}
