//! One or two snapshots of a host, and what changed between them: counters, rates and CPU load.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::drops::{Flows, Traced};
use shortwire_model::names::{Goal, Transport};
use shortwire_model::profile::Profile;
use shortwire_model::snapshot::{Cpu, CpuTime, Nic, Process, Queue, Snapshot, Socket, Thread};

use crate::drivers::counters::{self, Counted};

/// Below this rate nothing on the packet path costs enough to mention.
pub const BUSY_PACKETS_PER_S: f64 = 1000.0;
/// /proc/stat counts in steps of 10 ms, so a share of less time than this is mostly rounding.
const SHORTEST_CPU_TIME_NS: u64 = 200_000_000;

/// How much a counter rose. `None` if it went back, as when its owner was reset. A counter that
/// went from the top quarter of the 32-bit range to the bottom quarter is taken to have wrapped.
pub fn gain(before: Option<u64>, after: Option<u64>) -> Option<u64> {
    let (before, after) = before.zip(after)?;
    if after >= before {
        return Some(after - before);
    }
    let has_wrapped = (3 << 30..1 << 32).contains(&before) && after < 1 << 30;
    has_wrapped.then(|| after + (1 << 32) - before)
}

/// What was gathered besides the snapshots.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Extras {
    /// What the probes saw, or else why they could not run.
    pub traced: Option<Result<Traced, String>>,
    pub flows: Option<Result<Flows, String>>,
    /// What conntrack dropped over a period that covers the whole run of the probes. The counters
    /// in the snapshots cover a different period.
    pub conntrack_drops: Option<u64>,
    pub profile: Option<Profile>,
}

/// Shares of one CPU's time, and the packets that it handled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub softirq: Option<f64>,
    pub busy: Option<f64>,
    pub steal: Option<f64>,
    pub packets: Option<u64>,
    pub dropped: Option<u64>,
    pub squeezed: Option<u64>,
}

/// Two snapshots of a host and what changed between them. With only one, every rate is `None`.
pub struct HostDelta<'a> {
    pub now: &'a Snapshot,
    pub before: Option<&'a Snapshot>,
    pub goal: Goal,
    pub extras: &'a Extras,
    /// Whether this is the host around the container that was asked about.
    pub is_outer: bool,
    /// The packets that the container received, if `is_outer`.
    inner_received: Option<u64>,
    pub duration_ns: Option<u64>,
    pub loads: BTreeMap<usize, Load>,
    earlier_nics: HashMap<&'a str, &'a Nic>,
    earlier_sockets: HashMap<u64, &'a Socket>,
    earlier_threads: HashMap<u32, &'a Thread>,
}

/// `UDP 0.0.0.0:53`.
pub fn socket_name(socket: &Socket) -> String {
    let transport = if socket.transport == Transport::Udp {
        "UDP"
    } else {
        "TCP"
    };
    match socket.address {
        Some(address) => format!("{transport} {address}"),
        None => format!("{transport} ?"),
    }
}

pub fn process_name(process: &Process) -> String {
    format!("{} (pid {})", process.name, process.pid)
}

/// How one CPU spent the time between two samples.
struct TimeSpent {
    softirq_ns: u64,
    steal_ns: u64,
    idle_ns: u64,
    total_ns: u64,
}

/// `None` if a counter went back, or if the time is too short to give shares of.
fn time_spent(before: &Cpu, after: &Cpu) -> Option<TimeSpent> {
    let (before, after) = (before.time.as_ref()?, after.time.as_ref()?);
    let spent = |part: fn(&CpuTime) -> u64| part(after).checked_sub(part(before));
    let softirq_ns = spent(|time| time.softirq_ns)?;
    let steal_ns = spent(|time| time.steal_ns)?;
    let idle_ns = spent(|time| time.idle_ns)?;
    let user_ns = spent(|time| time.user_ns)?;
    let system_ns = spent(|time| time.system_ns)?;
    let irq_ns = spent(|time| time.irq_ns)?;
    let total_ns = total([softirq_ns, steal_ns, idle_ns, user_ns, system_ns, irq_ns]);
    if total_ns < SHORTEST_CPU_TIME_NS {
        return None;
    }
    Some(TimeSpent {
        softirq_ns,
        steal_ns,
        idle_ns,
        total_ns,
    })
}

/// A saturating sum, since a saved snapshot may hold any numbers.
pub fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

fn load(before: &Cpu, after: &Cpu) -> Load {
    let mut load = Load::default();
    if let Some(spent) = time_spent(before, after) {
        let share = |ns: u64| ns as f64 / spent.total_ns as f64;
        load.softirq = Some(share(spent.softirq_ns));
        load.steal = Some(share(spent.steal_ns));
        load.busy = Some(1.0 - share(spent.steal_ns) - share(spent.idle_ns));
    }
    if let (Some(before), Some(after)) = (&before.softnet, &after.softnet) {
        load.packets = gain(Some(before.processed), Some(after.processed));
        load.dropped = gain(Some(before.dropped), Some(after.dropped));
        load.squeezed = gain(Some(before.squeezed), Some(after.squeezed));
    }
    load
}

/// The CPUs that are online in both samples, as they were before and as they are now.
fn cpu_pairs<'a>(
    before: &'a Snapshot,
    now: &'a Snapshot,
) -> impl Iterator<Item = (&'a Cpu, &'a Cpu)> {
    now.cpus
        .iter()
        .filter_map(|cpu| Some((before.cpu(cpu.id)?, cpu)))
}

/// The time between two samples: by the uptime, or else by the CPUs' own times.
fn elapsed_ns(before: &Snapshot, now: &Snapshot) -> Option<u64> {
    if let (Some(start), Some(end)) = (before.uptime_ns, now.uptime_ns)
        && end > start
    {
        return Some(end - start);
    }
    cpu_pairs(before, now)
        .filter_map(|(before, after)| time_spent(before, after))
        .map(|spent| spent.total_ns)
        .max()
}

/// The CPU that took at least four fifths of an IRQ's interrupts.
fn dominant_cpu(counts: &[(usize, u64)]) -> Option<usize> {
    let all = total(counts.iter().map(|(_, count)| *count));
    let (cpu, _) = counts.iter().find(|(_, count)| *count >= all - all / 5)?;
    Some(*cpu)
}

impl<'a> HostDelta<'a> {
    pub fn new(
        before: Option<&'a Snapshot>,
        now: &'a Snapshot,
        goal: Goal,
        extras: &'a Extras,
    ) -> Self {
        let mut delta = Self {
            now,
            before,
            goal,
            extras,
            is_outer: false,
            inner_received: None,
            duration_ns: None,
            loads: BTreeMap::new(),
            earlier_nics: HashMap::new(),
            earlier_sockets: HashMap::new(),
            earlier_threads: HashMap::new(),
        };
        let Some(before) = before else {
            return delta;
        };
        delta.duration_ns = elapsed_ns(before, now);
        for (earlier, cpu) in cpu_pairs(before, now) {
            delta.loads.insert(cpu.id, load(earlier, cpu));
        }
        for nic in &before.nics {
            delta.earlier_nics.insert(&nic.name, nic);
        }
        for socket in before.sockets.iter().flatten() {
            delta.earlier_sockets.insert(socket.inode, socket);
        }
        for thread in before.processes.iter().flat_map(|process| &process.threads) {
            delta.earlier_threads.insert(thread.id, thread);
        }
        delta
    }

    /// The host around a container.
    pub fn outer(&self) -> Option<Self> {
        let before = self.before.and_then(|before| before.outer.as_deref());
        let outer = Self::new(before, self.now.outer.as_deref()?, self.goal, self.extras);
        Some(Self {
            is_outer: true,
            inner_received: self.received(),
            ..outer
        })
    }

    pub fn per_s(&self, count: u64) -> Option<f64> {
        Some(count as f64 * 1e9 / self.duration_ns? as f64)
    }

    /// The gain of a protocol counter, with its IPv6 twin if it has one.
    pub fn counter(&self, name: &str) -> Option<u64> {
        let one = |name: &str| {
            gain(
                self.before?.counters.get(name).copied(),
                self.now.counters.get(name).copied(),
            )
        };
        let twin = name
            .strip_prefix("Udp")
            .and_then(|rest| one(&format!("Udp6{rest}")));
        Some(one(name)?.saturating_add(twin.unwrap_or(0)))
    }

    /// The same interface in the first sample. `None` if it was re-created under its old name.
    pub fn earlier(&self, nic: &Nic) -> Option<&'a Nic> {
        self.earlier_nics
            .get(nic.name.as_str())
            .copied()
            .filter(|earlier| earlier.index == nic.index)
    }

    pub fn nic_counter(&self, nic: &Nic, name: &str) -> Option<u64> {
        gain(
            self.earlier(nic)?.counters.get(name).copied(),
            nic.counters.get(name).copied(),
        )
    }

    /// The gains of the driver's counters whose names are `wanted`.
    pub fn driver_counters(
        &self,
        nic: &'a Nic,
        wanted: impl Fn(&str) -> bool,
    ) -> Option<Vec<(&'a str, u64)>> {
        let before = self.earlier(nic)?.driver_counters.as_ref()?;
        let after = nic.driver_counters.as_ref()?;
        let mut gains = Vec::new();
        for (name, &count) in after {
            if wanted(name)
                && let Some(gained) = gain(before.get(name).copied(), Some(count))
            {
                gains.push((name.as_str(), gained));
            }
        }
        Some(gains)
    }

    pub fn driver_losses(&self, nic: &'a Nic) -> Vec<Counted> {
        let gains = self.driver_counters(nic, |_| true).unwrap_or_default();
        counters::losses(nic, gains.into_iter())
    }

    /// The packets that a queue received.
    pub fn queue_received(&self, nic: &Nic, queue: &Queue) -> Option<u64> {
        gain(self.earlier_queue(nic, queue)?.rx_packets, queue.rx_packets)
    }

    /// The packets that a queue sent.
    pub fn queue_sent(&self, nic: &Nic, queue: &Queue) -> Option<u64> {
        gain(self.earlier_queue(nic, queue)?.tx_packets, queue.tx_packets)
    }

    fn earlier_queue(&self, nic: &Nic, queue: &Queue) -> Option<&'a Queue> {
        let queues = &self.earlier(nic)?.queues;
        let at = queues
            .binary_search_by_key(&queue.index, |queue| queue.index)
            .ok()?;
        Some(&queues[at])
    }

    pub fn earlier_thread(&self, thread: &Thread) -> Option<&'a Thread> {
        self.earlier_threads.get(&thread.id).copied()
    }

    /// An IRQ's interrupts on each CPU that it fired on.
    fn interrupts_by_cpu(&self, number: u32) -> Option<Vec<(usize, u64)>> {
        let first_sample = self.before?;
        let (before, after) = (first_sample.irq(number)?, self.now.irq(number)?);
        if before.name != after.name {
            return None;
        }
        // The first sample leaves a CPU out if it had taken no interrupts, or if the list was cut
        // short. Only a complete list shows that its count was 0.
        let is_complete = total(before.counts.values().copied()) == before.total;
        let count_if_unlisted = is_complete.then_some(0);
        let mut gains = Vec::new();
        for (&cpu, &count) in &after.counts {
            if first_sample.cpu(cpu).is_none() {
                continue;
            }
            let earlier = before.counts.get(&cpu).copied().or(count_if_unlisted);
            if let Some(gained @ 1..) = gain(earlier, Some(count)) {
                gains.push((cpu, gained));
            }
        }
        Some(gains)
    }

    /// An IRQ's interrupts on all CPUs together.
    pub fn interrupts(&self, number: u32) -> Option<u64> {
        let counts = self.interrupts_by_cpu(number)?;
        Some(total(counts.into_iter().map(|(_, count)| count)))
    }

    /// The CPU that takes an IRQ now, by the best evidence that there is.
    pub fn irq_cpu(&self, number: u32) -> Option<usize> {
        let irq = self.now.irq(number)?;
        let only = |cpus: &Option<CpuSet>| cpus.as_ref()?.only();
        let cpu = only(&irq.affinity)
            .or_else(|| dominant_cpu(&self.interrupts_by_cpu(number)?))
            .or(only(&irq.effective_affinity));
        if cpu.is_some() || self.before.is_some() {
            return cpu;
        }
        let since_boot: Vec<(usize, u64)> = irq.counts.clone().into_iter().collect();
        dominant_cpu(&since_boot)
    }

    /// Each of a NIC's receive IRQs, with its CPU. `None` if they are unknown.
    pub fn receive_irqs(&self, nic: &Nic) -> Option<BTreeMap<u32, usize>> {
        let irqs: BTreeSet<u32> = nic.queues.iter().filter_map(|queue| queue.rx_irq).collect();
        let placed: BTreeMap<u32, usize> = irqs
            .iter()
            .filter_map(|&irq| Some((irq, self.irq_cpu(irq)?)))
            .collect();
        (2 * placed.len() > irqs.len()).then_some(placed)
    }

    /// The sum of a counter over the interfaces that have none under them.
    fn sum_at_lowest_nics(&self, counter: &str) -> Option<u64> {
        let lowest = self.now.nics.iter().filter(|nic| nic.lower.is_empty());
        lowest
            .filter_map(|nic| self.nic_counter(nic, counter))
            .reduce(u64::saturating_add)
    }

    /// The sum of those of these protocol counters that the samples have.
    fn sum_at_protocols(&self, counters: &[&str]) -> Option<u64> {
        counters
            .iter()
            .filter_map(|name| self.counter(name))
            .reduce(u64::saturating_add)
    }

    /// Packets that came in, counted at the interfaces or else at the protocols.
    pub fn received(&self) -> Option<u64> {
        let protocols = ["UdpInDatagrams", "UdpNoPorts", "UdpInErrors", "TcpInSegs"];
        self.sum_at_lowest_nics("rx_packets")
            .or_else(|| self.sum_at_protocols(&protocols))
    }

    pub fn sent(&self) -> Option<u64> {
        self.sum_at_lowest_nics("tx_packets")
            .or_else(|| self.sum_at_protocols(&["UdpOutDatagrams", "TcpOutSegs"]))
    }

    /// The traffic that a loss is measured against. On the host around a container this is the
    /// container's own, so that busy neighbours don't make its loss look small.
    pub fn traffic(&self, is_incoming: bool) -> Option<u64> {
        match (self.is_outer, is_incoming) {
            (true, _) => self.inner_received,
            (false, true) => self.received(),
            (false, false) => self.sent(),
        }
    }

    /// Whether there are enough `packets` for a cost to matter. An unknown rate counts as busy.
    pub fn is_busy(&self, packets: Option<u64>) -> bool {
        packets
            .and_then(|packets| self.per_s(packets))
            .is_none_or(|per_s| per_s >= BUSY_PACKETS_PER_S)
    }

    /// The CPUs that did a real part of the receive work.
    pub fn receiving_cpus(&self) -> CpuSet {
        let most = self
            .loads
            .values()
            .filter_map(|load| load.packets)
            .max()
            .unwrap_or(0);
        self.loads
            .iter()
            .filter(|(_, load)| load.packets.unwrap_or(0) > most / 10)
            .map(|(&id, _)| id)
            .collect()
    }

    pub fn softirq(&self, cpu: usize) -> f64 {
        self.loads
            .get(&cpu)
            .and_then(|load| load.softirq)
            .unwrap_or(0.0)
    }

    /// A group's share of the profile, if one was taken.
    pub fn profiled(&self, group: &str) -> Option<f64> {
        let profile = self.extras.profile.as_ref()?;
        if profile.samples < 200 || self.is_outer {
            return None;
        }
        let cost = profile.groups.iter().find(|cost| cost.name == group);
        Some(cost.map_or(0.0, |cost| cost.share))
    }

    /// The sockets of the second sample.
    pub fn sockets(&self) -> impl Iterator<Item = &'a Socket> + use<'a> {
        self.now.sockets.iter().flatten()
    }

    pub fn socket_drops(&self, socket: &Socket) -> Option<u64> {
        let before = match self.earlier_sockets.get(&socket.inode) {
            Some(earlier) => earlier.drops,
            // The socket is new, so all of its drops happened between the samples.
            None if self.before?.sockets.is_some() => Some(0),
            None => None,
        };
        gain(before, socket.drops)
    }

    pub fn has_dropped(&self, socket: &Socket) -> bool {
        self.socket_drops(socket).is_some_and(|drops| drops > 0)
    }

    /// Whether it had unread packets in either sample.
    pub fn had_a_queue(&self, socket: &Socket) -> bool {
        let earlier = self.earlier_sockets.get(&socket.inode);
        socket.queued > 0 || earlier.is_some_and(|earlier| earlier.queued > 0)
    }

    /// The bytes in its send buffer, in whichever sample had more.
    pub fn unsent(&self, socket: &Socket) -> u64 {
        let earlier = self.earlier_sockets.get(&socket.inode);
        socket
            .unsent
            .max(earlier.map_or(0, |earlier| earlier.unsent))
    }

    pub fn owners(&self, socket: &'a Socket) -> impl Iterator<Item = &'a Process> + use<'a> {
        let now = self.now;
        socket
            .owners
            .iter()
            .filter_map(move |&pid| now.process(pid))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_counter_that_goes_back_has_wrapped_or_is_a_gap() {
        let gains = [(5, 9), (0xffff_fffe, 3), (1_000_000, 3), (1 << 40, 3)]
            .map(|(before, after)| super::gain(Some(before), Some(after)));
        assert_eq!(gains, [Some(4), Some(5), None, None]);
    }
}
