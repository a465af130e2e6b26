//! The settings that `tune` can change: their keys, and the values that each takes. docs/tune.md
//! lists them.

mod facts;
mod syntax;

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ParseError;
pub use crate::names::Knob;
use crate::names::Weakening;
use facts::{Facts, RP_FILTER_WEAKENS, Request, Scope, Turn, Weakens};
use syntax::{RULE_NEEDS_LOCATION, whole_number};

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

/// The sysctls under `net.ipv4` that count for the whole host. The kernel shows them only in its
/// first network namespace.
const HOST_WIDE_SYSCTLS: [&str; 4] = ["tcp_low_latency", "tcp_mem", "udp_mem", "tcp_max_orphans"];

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
        matches!(Facts::of(self).scope, Scope::Queue | Scope::QueueIrq)
    }

    pub fn is_per_cpu(self) -> bool {
        Facts::of(self).scope == Scope::Cpu
    }

    pub fn needs_interface(self) -> bool {
        match Facts::of(self).scope {
            Scope::Interface | Scope::Queue | Scope::QueueIrq | Scope::RuleLocation => true,
            Scope::Cpu | Scope::Sysctl | Scope::UdpPort | Scope::Module | Scope::Thread => false,
        }
    }

    /// Whether the driver carries it out, on a request of `ethtool`. Any of those may disturb other
    /// settings.
    pub fn is_drivers(self) -> bool {
        Facts::of(self).request.is_some()
    }

    pub fn is_pause(self) -> bool {
        Facts::of(self).request == Some(Request::Pause)
    }

    pub fn is_coalescing(self) -> bool {
        Facts::of(self).request == Some(Request::Coalescing)
    }

    /// Whether drivers commonly take the link down for it, and rebuild their queues and IRQs.
    pub fn resets_link(self) -> bool {
        Facts::of(self).resets_link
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

    pub fn named(self, name: impl Into<String>) -> Key {
        Key {
            name: name.into(),
            ..self.key()
        }
    }
}

impl Key {
    /// Where a change to `value` comes in an apply or a revert: after those that would undo it or
    /// refuse it.
    pub fn rank(&self, value: &str) -> (isize, Option<usize>) {
        // The usual turns are even numbers, which leaves room between any two.
        let usual_turn = |knob: Knob| 2 * knob as isize;
        let turn = match Facts::of(self.knob).out_of_turn {
            Some((odd, Turn::Before(other))) if value == odd => usual_turn(other) - 1,
            Some((odd, Turn::After(other))) if value == odd => usual_turn(other) + 1,
            _ => usual_turn(self.knob),
        };
        (turn, self.index)
    }

    /// Checks a value, and writes it as reading the setting would.
    pub fn value(&self, text: &str) -> Result<String, ParseError> {
        let text = text.trim().to_lowercase();
        let syntax = Facts::of(self.knob).syntax;
        syntax.normalise(&text, self.index.is_some())
    }

    /// Whether setting it inside a network namespace leaves the rest of the host alone.
    pub fn stays_in_namespace(&self) -> bool {
        match Facts::of(self.knob).scope {
            Scope::Interface | Scope::Queue | Scope::RuleLocation | Scope::UdpPort => true,
            Scope::QueueIrq | Scope::Cpu | Scope::Module | Scope::Thread => false,
            Scope::Sysctl => {
                let is_host_wide = HOST_WIDE_SYSCTLS.iter().any(|end| self.name.ends_with(end));
                self.name.starts_with("net.ipv4.") && !is_host_wide
            }
        }
    }

    /// The protection that `value` turns off, if any.
    pub fn weakening(&self, value: &str) -> Option<Weakening> {
        let weakens = if self.name.ends_with(".rp_filter") {
            RP_FILTER_WEAKENS
        } else {
            Facts::of(self.knob).weakens?
        };
        match weakens {
            Weakens::At(weak, weakening) if value == weak => Some(weakening),
            Weakens::ExceptAt(safe, weakening) if value != safe => Some(weakening),
            _ => None,
        }
    }
}

fn check_sysctl(name: &str) -> Result<&str, ParseError> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    let is_well_formed = name
        .split('.')
        .all(|part| !part.is_empty() && part.chars().all(is_plain));
    let is_listed = SYSCTLS.iter().any(|start| name.starts_with(start));
    let is_guard = GUARDS.iter().any(|guard| name.contains(guard));
    if is_well_formed && is_listed && !is_guard {
        return Ok(name);
    }
    Err(ParseError(format!(
        "{name:?} is not among the sysctls that tune sets: those for buffers, backlogs, busy \
         polling, TCP, UDP and conf.all.rp_filter"
    )))
}

fn is_iptables_module(name: &str) -> bool {
    let Some((family, table)) = name.split_once("table_") else {
        return false;
    };
    matches!(family, "ip" | "ip6")
        && matches!(table, "filter" | "raw" | "mangle" | "nat" | "security")
}

/// The journal knows a thread by its id and its start time, as in `812-40417`.
fn is_thread_name(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_digit() || c == '-')
}

impl FromStr for Key {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (knob, suffix) = match text.trim().split_once('.') {
            Some((knob, suffix)) => (knob, Some(suffix)),
            None => (text, None),
        };
        let knob: Knob = knob
            .parse()
            .map_err(|error| ParseError(format!("there is no setting {knob:?}: {error}")))?;
        let numbered = |range| {
            let index = whole_number(suffix.unwrap_or_default(), range)?;
            Ok(knob.at(index as usize))
        };
        let refusal = |advice: &str| ParseError(advice.into());

        match (Facts::of(knob).scope, suffix) {
            (Scope::Interface | Scope::Queue | Scope::QueueIrq | Scope::Cpu, None) => {
                Ok(knob.key())
            }
            (Scope::Interface, Some(_)) => Err(ParseError(format!(
                "{knob} is one value for the whole interface, so it takes no number"
            ))),
            (Scope::Queue | Scope::QueueIrq | Scope::Cpu, Some(_)) => numbered(0..=8191),
            // Where the driver picks the locations, the journal knows a rule by what it says.
            (Scope::RuleLocation, Some(rule)) if rule.contains([' ', ':']) => Ok(knob.named(rule)),
            (Scope::RuleLocation, _) => {
                numbered(0..=1 << 20).map_err(|_| refusal(RULE_NEEDS_LOCATION))
            }
            (Scope::Sysctl, name) => Ok(knob.named(check_sysctl(name.unwrap_or_default())?)),
            (Scope::UdpPort, _) => {
                numbered(1..=65_535).map_err(|_| refusal("give the UDP port, as in notrack.53"))
            }
            (Scope::Module, Some(name)) if is_iptables_module(name) => Ok(knob.named(name)),
            (Scope::Module, _) => Err(refusal(
                "name a table's module, as in module.iptable_filter",
            )),
            (Scope::Thread, Some(name)) if is_thread_name(name) => Ok(knob.named(name)),
            (Scope::Thread, _) => Err(refusal("`steer --pin` sets it")),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.index {
            Some(index) => index.to_string(),
            None => self.name.clone(),
        };
        formatter.pad(format!("{}.{suffix}", self.knob).trim_end_matches('.'))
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
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            cases: 2000,
            ..ProptestConfig::default()
        })]

        #[test]
        fn an_accepted_value_is_stable_and_plain(
            knob in prop::sample::select(Knob::NAMES),
            index in "(\\.[0-9]{1,2})?",
            text in "(on|off|sd|[0-9]{1,3}(us)?|[-, ;/é]){1,4}",
        ) {
            if let Ok(key) = format!("{knob}{index}").parse::<Key>()
                && let Ok(value) = key.value(&text)
            {
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "-,_ ".contains(c);
                prop_assert!(value.chars().all(is_plain));
                prop_assert_eq!(key.value(&value), Ok(value));
                prop_assert_eq!(key.to_string().parse(), Ok(key));
            }
        }
    }
}
