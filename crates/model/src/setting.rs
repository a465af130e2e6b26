//! The settings that `tune` can change: their keys, and the values that each takes. docs/tune.md
//! lists them.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ParseError;
use crate::cpu_set::CpuSet;
pub use crate::names::Knob;
use crate::names::Weakening;
use crate::snapshot::FlowRule;
use crate::units::{Cpus, parse_duration, show_cpus};

/// The sysctls that may be set, by the start of their name.
const SYSCTLS: [&str; 16] = [
    "net.core.busy_",
    "net.core.dev_weight",
    "net.core.gro_normal_batch",
    "net.core.netdev_",
    "net.core.optmem_max",
    "net.core.rmem_",
    "net.core.rps_sock_flow_entries",
    "net.core.somaxconn",
    "net.core.wmem_",
    "net.ipv4.udp_",
    "net.ipv4.tcp_",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.conf.all.rp_filter",
    "net.ipv4.ip_early_demux",
    "net.netfilter.nf_conntrack_max",
    "net.netfilter.nf_conntrack_udp_timeout",
];

/// Those among them that guard the host, and have nothing to do with speed.
const GUARDS: [&str; 7] = [
    "syncookies",
    "l3mdev",
    "rfc1337",
    "challenge_ack",
    "fastopen",
    "fwmark",
    "ratelimit",
];

/// A knob, for all its queues or CPUs (`rps`), for one (`rps.3`), or with a name
/// (`sysctl.net.core.rmem_max`).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Key {
    pub knob: Knob,
    pub index: Option<usize>,
    pub name: String,
}

impl Knob {
    pub fn is_per_queue(self) -> bool {
        matches!(
            self,
            Self::Irqbalance | Self::Irq | Self::TxIrq | Self::Xps | Self::Rps | Self::Rfs
        )
    }

    pub fn is_per_cpu(self) -> bool {
        matches!(self, Self::CStateLimit | Self::Governor)
    }

    pub fn needs_interface(self) -> bool {
        !self.is_per_cpu()
            && !matches!(
                self,
                Self::Sysctl | Self::Notrack | Self::Module | Self::Pin
            )
    }

    /// Whether the driver carries it out, on a request of `ethtool`. Any of those may disturb other
    /// settings.
    pub fn is_drivers(self) -> bool {
        self as usize <= Self::HashTcp6 as usize
    }

    pub fn is_pause(self) -> bool {
        matches!(self, Self::PauseAutoneg | Self::PauseRx | Self::PauseTx)
    }

    pub fn is_coalescing(self) -> bool {
        (Self::AdaptiveRx as usize..=Self::TxFrames as usize).contains(&(self as usize))
    }

    /// Whether drivers commonly take the link down for it, and rebuild their queues and IRQs.
    pub fn resets_link(self) -> bool {
        matches!(
            self,
            Self::Channels
                | Self::RxRing
                | Self::TxRing
                | Self::PauseAutoneg
                | Self::PauseRx
                | Self::PauseTx
                | Self::Lro
                | Self::Ntuple
        )
    }

    pub fn key(self) -> Key {
        Key {
            knob: self,
            index: None,
            name: String::new(),
        }
    }

    pub fn at(self, index: usize) -> Key {
        Key {
            index: Some(index),
            ..self.key()
        }
    }
}

fn whole(text: &str, least: u64, most: u64) -> Result<u64, ParseError> {
    let number = text
        .parse()
        .ok()
        .filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| ParseError(format!("write a whole number from {least} to {most}")))
}

fn cpus(text: &str, words: &[&str]) -> Result<String, ParseError> {
    match text.parse::<CpuSet>() {
        _ if words.contains(&text) => Ok(text.into()),
        Ok(cpus) if !cpus.is_empty() => Ok(cpus.to_string()),
        _ => Err(ParseError(format!(
            "write a list such as 0-3,8{}",
            words
                .iter()
                .map(|word| format!(", or {word}"))
                .collect::<String>()
        ))),
    }
}

/// A time with its unit, as a whole number of the kernel's.
fn time(text: &str, unit_ns: u128, unit: &str) -> Result<String, ParseError> {
    let count = parse_duration(text)?.as_nanos() / unit_ns;
    Ok(format!(
        "{}{unit}",
        whole(&count.to_string(), 0, 1_000_000_000)?
    ))
}

impl Key {
    /// Where a change to `value` comes in an apply or a revert: after those that would undo it or
    /// refuse it.
    pub fn rank(&self, value: &str) -> (isize, Option<usize>) {
        let place = |knob: Knob| 2 * knob as isize;
        let place = match (self.knob, value) {
            // A rule may name a queue that is about to go, and a veth's NAPI goes with its GRO.
            (Knob::Rule | Knob::ThreadedNapi, "off") => place(Knob::Channels) - 1,
            // sfc sends pause frames only if it obeys them too (`efx_ethtool_set_pauseparam`).
            (Knob::PauseTx, "off") => place(Knob::PauseRx) - 1,
            // Intel's drivers refuse a new time while they adapt (`ice_set_rc_coalesce`).
            (Knob::AdaptiveRx | Knob::AdaptiveTx, "on") => place(Knob::TxFrames) + 1,
            (knob, _) => place(knob),
        };
        (place, self.index)
    }

    /// Checks a value, and writes it as reading the setting would.
    pub fn value(&self, text: &str) -> Result<String, ParseError> {
        use Knob::*;
        let text = text.trim().to_lowercase();
        let (text, is_one) = (text.as_str(), self.index.is_some());
        let number = |least, most| whole(text, least, most).map(|number| number.to_string());
        match self.knob {
            Channels => number(1, 8192),
            RxRing | TxRing => number(1, 1 << 20),
            RxUsecs | TxUsecs | RxFrames | TxFrames | DeferIrqs => number(0, 1_000_000),
            RpFilter => number(0, 2),
            // The kernel rounds it up to a power of two.
            Rfs if matches!(text, "off" | "0") => Ok("0".into()),
            Rfs => whole(text, 1, 1 << 24).map(|flows| flows.next_power_of_two().to_string()),
            PauseAutoneg | PauseRx | PauseTx | Lro | Ntuple | Gro | Rxhash | AdaptiveRx
            | AdaptiveTx | ThreadedNapi | Notrack | Module => match text {
                "on" | "true" | "yes" | "1" => Ok("on".into()),
                "off" | "false" | "no" | "0" => Ok("off".into()),
                _ => Err(ParseError("write on or off".into())),
            },
            Rule if !is_one => Err(ParseError("give the rule's location, as in rule.0".into())),
            Rule if text == "off" => Ok(text.into()),
            Rule => text.parse::<FlowRule>().map(|rule| rule.to_string()),
            Irqbalance if matches!(text, "ban" | "allow") => Ok(text.into()),
            Irqbalance => Err(ParseError("write ban or allow".into())),
            Pin => cpus(text, &[]),
            RssTable => cpus(text, &["default"]),
            HashUdp4 | HashUdp6 | HashTcp4 | HashTcp6 => {
                match text.chars().all(|letter| "mvtsdfn".contains(letter)) && !text.is_empty() {
                    true => Ok("mvtsdfn"
                        .chars()
                        .filter(|&letter| text.contains(letter))
                        .collect()),
                    false => Err(ParseError(
                        "write the letters of `ethtool -N`: sd for addresses, sdfn with the ports"
                            .into(),
                    )),
                }
            }
            // For all queues the order counts: each gets the next CPU.
            Irq | TxIrq => match text.parse() {
                Ok(Cpus::List(list)) if !is_one => Ok(show_cpus(&list)),
                _ => cpus(text, &["hint"]),
            },
            Xps => cpus(text, if is_one { &["off"] } else { &["auto", "off"] }),
            Rps => cpus(text, &["off"]),
            GroFlushTimeout => time(text, 1, "ns"),
            CStateLimit if text == "off" => Ok(text.into()),
            CStateLimit => time(text, 1000, "us"),
            Governor
                if !text.is_empty() && text.chars().all(|c| c.is_ascii_lowercase() || c == '_') =>
            {
                Ok(text.into())
            }
            Governor => Err(ParseError("write a name such as performance".into())),
            Sysctl => {
                let numbers = text
                    .split_whitespace()
                    .map(|word| whole(word, 0, i64::MAX as u64).map(|number| number.to_string()));
                Some(numbers.collect::<Result<Vec<_>, _>>()?.join(" "))
                    .filter(|text| !text.is_empty())
                    .ok_or_else(|| ParseError("write a number".into()))
            }
        }
    }

    /// Whether setting it inside a network namespace leaves the rest of the host alone.
    pub fn stays_in_namespace(&self) -> bool {
        match self.knob {
            Knob::Irq | Knob::TxIrq | Knob::Irqbalance => false,
            // The kernel shows the few host-wide ones among these only in its first namespace.
            Knob::Sysctl => {
                self.name.starts_with("net.ipv4.")
                    && !["tcp_low_latency", "tcp_mem", "udp_mem", "tcp_max_orphans"]
                        .iter()
                        .any(|name| self.name.ends_with(name))
            }
            knob => knob.needs_interface() || knob == Knob::Notrack,
        }
    }

    /// The protection that `value` turns off, if any.
    pub fn weakening(&self, value: &str) -> Option<Weakening> {
        match (self.knob, value) {
            (Knob::Notrack, "on") => Some(Weakening::ConntrackBypass),
            (Knob::Module, "off") => Some(Weakening::ModuleUnload),
            _ => ((self.knob == Knob::RpFilter || self.name.ends_with(".rp_filter"))
                && value != "1")
                .then_some(Weakening::NoSourceValidation),
        }
    }
}

impl FromStr for Key {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (knob, rest) = text
            .trim()
            .split_once('.')
            .map_or((text, None), |(knob, rest)| (knob, Some(rest)));
        let knob: Knob = knob
            .parse()
            .map_err(|error| ParseError(format!("there is no setting {knob:?}: {error}")))?;
        match (knob, rest) {
            (Knob::Sysctl, name) => {
                let name = name.unwrap_or_default();
                let is_plain = name.split('.').all(|part| {
                    !part.is_empty()
                        && part
                            .chars()
                            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
                });
                let is_allowed = SYSCTLS.iter().any(|start| name.starts_with(start))
                    && !GUARDS.iter().any(|guard| name.contains(guard));
                match is_plain && is_allowed {
                    true => Ok(Self {
                        name: name.into(),
                        ..knob.key()
                    }),
                    false => Err(ParseError(format!(
                        "{name:?} is not among the sysctls that tune sets: those for buffers, \
                         backlogs, busy polling, TCP, UDP and conf.all.rp_filter"
                    ))),
                }
            }
            // Where the driver picks the locations, the journal knows a rule by what it says.
            (Knob::Rule, Some(rule)) if rule.contains([' ', ':']) => Ok(Self {
                name: rule.into(),
                ..knob.key()
            }),
            (Knob::Rule, location) => whole(location.unwrap_or_default(), 0, 1 << 20)
                .map(|at| knob.at(at as usize))
                .map_err(|_| ParseError("give the rule's location, as in rule.0".into())),
            (Knob::Notrack, port) => whole(port.unwrap_or_default(), 1, 65_535)
                .map(|port| knob.at(port as usize))
                .map_err(|_| ParseError("give the UDP port, as in notrack.53".into())),
            (Knob::Module, name) => {
                let is_table = |name: &&str| {
                    name.split_once("table_").is_some_and(|(family, table)| {
                        ["ip", "ip6"].contains(&family)
                            && ["filter", "raw", "mangle", "nat", "security"].contains(&table)
                    })
                };
                name.filter(is_table)
                    .map(|name| Self {
                        name: name.into(),
                        ..knob.key()
                    })
                    .ok_or_else(|| {
                        ParseError("name a table's module, as in module.iptable_filter".into())
                    })
            }
            (Knob::Pin, thread) => {
                let thread =
                    thread.filter(|thread| thread.chars().all(|c| c.is_ascii_digit() || c == '-'));
                thread
                    .map(|name| Self {
                        name: name.into(),
                        ..knob.key()
                    })
                    .ok_or_else(|| ParseError("`steer --pin` sets it".into()))
            }
            (_, None) => Ok(knob.key()),
            (_, Some(index)) if knob.is_per_queue() || knob.is_per_cpu() => {
                whole(index, 0, 8191).map(|index| knob.at(index as usize))
            }
            _ => Err(ParseError(format!(
                "{knob} is one value for the whole interface, so it takes no number"
            ))),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = self
            .index
            .map_or(self.name.clone(), |index| index.to_string());
        formatter.pad(format!("{}.{part}", self.knob).trim_end_matches('.'))
    }
}

impl TryFrom<String> for Key {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_are_written_as_they_read_back() {
        for (key, text, value) in [
            ("GRO", " Off", "off"),
            ("rps.2", "3,1,2", "1-3"),
            ("irq", "3,1,2", "3,1-2"),
            ("rfs", "3000", "4096"),
            ("hash_udp4", "fnsd", "sdfn"),
            ("c-state-limit", "1ms", "1000us"),
        ] {
            assert_eq!(key.parse::<Key>().unwrap().value(text).unwrap(), value);
        }
    }

    #[test]
    fn no_key_leads_out_of_the_network_sysctls() {
        for key in [
            "sysctl",
            "sysctl.kernel.core_pattern",
            "sysctl.net.ipv4.tcp_/../../kernel/x",
            "sysctl.net.ipv4.conf.all.forwarding",
            "sysctl.net.ipv4.conf...rp_filter",
            "sysctl.net.ipv4.conf.default.rp_filter",
            "sysctl.net.ipv4.tcp_syncookies",
            "gro.1",
            "rps.../x",
        ] {
            assert!(key.parse::<Key>().is_err(), "{key}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn an_accepted_value_is_stable_and_plain(knob in prop::sample::select(Knob::NAMES), index in "(\\.[0-9]{1,2})?", text in "(on|off|sd|[0-9]{1,3}(us)?|[-, ;/é]){1,4}") {
            if let Ok((value, key)) = format!("{knob}{index}").parse::<Key>().and_then(|key| Ok((key.value(&text)?, key))) {
                prop_assert!(value.chars().all(|c| c.is_ascii_alphanumeric() || "-,_ ".contains(c)));
                prop_assert_eq!((key.value(&value), key.to_string().parse()), (Ok(value), Ok(key)));
            }
        }
    }
}
