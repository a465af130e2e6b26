//! The CPU's own counters, and the number of transactions to divide them by.

use std::fs;

use shortwire_sys::perf::{Countable, Counter, Scope};

/// One event, counted over several CPUs or threads. It is `None` unless every counter opened.
pub struct Total(Option<Vec<Counter>>);

impl Total {
    pub fn open(what: Countable, scopes: &[Scope]) -> Self {
        Self(
            scopes
                .iter()
                .map(|&scope| Counter::open(what, scope).ok())
                .collect(),
        )
    }

    pub fn read(&self) -> Option<u64> {
        let counters = self.0.as_ref()?;
        if counters.is_empty() {
            return None;
        }
        counters.iter().map(Counter::read).sum()
    }
}

/// A value of /proc/net/snmp, where a line of names comes before each line of values.
fn snmp_value(text: &str, protocol: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().filter_map(|line| line.strip_prefix(protocol));
    let names = lines.next()?.split_whitespace();
    let values = lines.next()?.split_whitespace();
    let (_, value) = names.zip(values).find(|(known, _)| *known == name)?;
    value.parse().ok()
}

/// The UDP datagrams read and TCP segments received so far, in the network namespace of a process
/// or in ours.
pub fn transactions(pid: Option<u32>) -> Option<u64> {
    let process = pid.map_or("self".into(), |pid| pid.to_string());
    let read = |file: &str| fs::read_to_string(format!("/proc/{process}/net/{file}")).ok();
    let snmp = read("snmp")?;
    let snmp6 = read("snmp6").unwrap_or_default();
    let udp6 = snmp6
        .lines()
        .find_map(|line| line.strip_prefix("Udp6InDatagrams")?.trim().parse().ok())
        .unwrap_or(0);
    Some(snmp_value(&snmp, "Udp:", "InDatagrams")? + snmp_value(&snmp, "Tcp:", "InSegs")? + udp6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_by_their_name() {
        let text =
            "Udp: NoPorts InDatagrams\nUdp: 3 40\nUdpLite: InDatagrams\nUdpLite: 9\nTcp: InSegs\n";
        assert_eq!(
            (
                snmp_value(text, "Udp:", "InDatagrams"),
                snmp_value(text, "Tcp:", "InSegs")
            ),
            (Some(40), None)
        );
    }

    /// A virtual machine has no hardware counters, so the kernel's own clock stands in for them.
    #[test]
    fn a_counter_counts_this_thread() {
        let total = Total::open(Countable::TaskClock, &[Scope::Thread(0)]);
        let start = shortwire_sys::clock::thread_cpu_ns();
        while shortwire_sys::clock::thread_cpu_ns() < start + 5_000_000 {}
        // An unprivileged user may not count in the kernel.
        assert!(total.read().map_or(total.0.is_none(), |ns| ns >= 4_000_000));
    }
}
