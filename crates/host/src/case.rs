//! One or two snapshots, and what follows from them: differences, rates and who is busy.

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
/// A thread that uses this share of a CPU is a worker.
const WORKING: f64 = 0.03;

/// What a counter gained. `None` if it went back, as when its owner was reset, unless it wrapped at
/// 32 bits.
pub fn gain(before: Option<u64>, after: Option<u64>) -> Option<u64> {
    let (before, after) = before.zip(after)?;
    let has_wrapped = (3 << 30..1 << 32).contains(&before) && after < 1 << 30;
    after
        .checked_sub(before)
        .or_else(|| has_wrapped.then(|| after + (1 << 32) - before))
}

/// What was gathered besides the snapshots.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Extras {
    /// What the probes saw, or else why they could not run.
    pub traced: Option<Result<Traced, String>>,
    pub flows: Option<Result<Flows, String>>,
    /// What conntrack dropped during a time that holds all of theirs. The snapshots' counters
    /// cover another.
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

pub struct Worker<'a> {
    pub process: &'a Process,
    pub thread: &'a Thread,
    /// Shares of the sample.
    pub busy: f64,
    pub waiting: Option<f64>,
    pub turns: Option<u64>,
}

/// The sockets that listen on one address, and those of their owners' threads that ran.
pub struct Service<'a> {
    pub name: String,
    pub sockets: Vec<&'a Socket>,
    pub workers: Vec<Worker<'a>>,
}

pub struct Case<'a> {
    pub now: &'a Snapshot,
    pub before: Option<&'a Snapshot>,
    pub goal: Goal,
    pub extras: &'a Extras,
    /// Whether this is the host around the container that was asked about.
    pub is_outer: bool,
    /// What the container received, if so.
    inner_received: Option<u64>,
    pub duration_ns: Option<u64>,
    pub loads: BTreeMap<usize, Load>,
    earlier_nics: HashMap<&'a str, &'a Nic>,
    earlier_sockets: HashMap<u64, &'a Socket>,
    earlier_threads: HashMap<u32, &'a Thread>,
}

/// `UDP 0.0.0.0:53`.
pub fn socket_name(socket: &Socket) -> String {
    let address = socket
        .address
        .map_or("?".into(), |address| address.to_string());
    format!(
        "{} {address}",
        if socket.transport == Transport::Udp {
            "UDP"
        } else {
            "TCP"
        }
    )
}

pub fn process_name(process: &Process) -> String {
    format!("{} (pid {})", process.name, process.pid)
}

/// Its softirq, steal, idle and whole time between two samples.
fn time_spent(before: &Cpu, after: &Cpu) -> Option<[u64; 4]> {
    let parts = |time: &CpuTime| {
        [
            time.softirq_ns,
            time.steal_ns,
            time.idle_ns,
            time.user_ns,
            time.system_ns,
            time.irq_ns,
        ]
    };
    let (before, after) = (parts(before.time.as_ref()?), parts(after.time.as_ref()?));
    let spent: Vec<u64> = after
        .iter()
        .zip(before)
        .map(|(after, before)| after.checked_sub(before))
        .collect::<Option<_>>()?;
    Some([spent[0], spent[1], spent[2], total(spent.iter().copied())])
        .filter(|[.., whole]| *whole >= SHORTEST_CPU_TIME_NS)
}

/// A sum that no file can overflow.
pub fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

fn load(before: &Cpu, after: &Cpu) -> Load {
    let share =
        |part: usize| time_spent(before, after).map(|spent| spent[part] as f64 / spent[3] as f64);
    let [before, after] = [before, after].map(|cpu| {
        cpu.softnet
            .as_ref()
            .map(|net| [net.processed, net.dropped, net.squeezed])
    });
    let [packets, dropped, squeezed] =
        [0, 1, 2].map(|column| gain(before.map(|row| row[column]), after.map(|row| row[column])));
    let busy = share(1)
        .zip(share(2))
        .map(|(steal, idle)| 1.0 - steal - idle);
    Load {
        softirq: share(0),
        steal: share(1),
        busy,
        packets,
        dropped,
        squeezed,
    }
}

impl<'a> Case<'a> {
    pub fn new(
        before: Option<&'a Snapshot>,
        now: &'a Snapshot,
        goal: Goal,
        extras: &'a Extras,
    ) -> Self {
        let pairs = || {
            now.cpus
                .iter()
                .filter_map(|cpu| Some((before?.cpu(cpu.id)?, cpu)))
        };
        let by_uptime = before
            .and_then(|before| now.uptime_ns?.checked_sub(before.uptime_ns?))
            .filter(|&ns| ns > 0);
        let threads = before
            .into_iter()
            .flat_map(|before| &before.processes)
            .flat_map(|process| &process.threads);
        Self {
            now,
            before,
            goal,
            extras,
            is_outer: false,
            inner_received: None,
            duration_ns: by_uptime.or_else(|| {
                pairs()
                    .filter_map(|(before, after)| Some(time_spent(before, after)?[3]))
                    .max()
            }),
            loads: pairs()
                .map(|(before, after)| (after.id, load(before, after)))
                .collect(),
            earlier_nics: before
                .into_iter()
                .flat_map(|before| &before.nics)
                .map(|nic| (nic.name.as_str(), nic))
                .collect(),
            earlier_sockets: before
                .into_iter()
                .flat_map(|before| before.sockets.iter().flatten())
                .map(|socket| (socket.inode, socket))
                .collect(),
            earlier_threads: threads.map(|thread| (thread.id, thread)).collect(),
        }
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

    /// The same interface in the first sample, and not a new one of its name.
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
        let (before, after) = (
            self.earlier(nic)?.driver_counters.as_ref()?,
            nic.driver_counters.as_ref()?,
        );
        let gained = |(name, count): (&'a String, &u64)| {
            Some((
                name.as_str(),
                gain(before.get(name).copied(), Some(*count))?,
            ))
        };
        Some(
            after
                .iter()
                .filter(|(name, _)| wanted(name))
                .filter_map(gained)
                .collect(),
        )
    }

    pub fn driver_losses(&self, nic: &'a Nic) -> Vec<Counted> {
        counters::losses(
            nic,
            self.driver_counters(nic, |_| true).into_iter().flatten(),
        )
    }

    /// A queue's received and sent packets.
    pub fn queue_packets(&self, nic: &Nic, queue: &Queue) -> [Option<u64>; 2] {
        let earlier = self.earlier(nic).and_then(|nic| {
            Some(
                &nic.queues[nic
                    .queues
                    .binary_search_by_key(&queue.index, |queue| queue.index)
                    .ok()?],
            )
        });
        earlier.map_or([None; 2], |earlier| {
            [
                gain(earlier.rx_packets, queue.rx_packets),
                gain(earlier.tx_packets, queue.tx_packets),
            ]
        })
    }

    /// An IRQ's interrupts on each CPU that it fired on.
    pub fn interrupts(&self, number: u32) -> Option<Vec<(usize, u64)>> {
        let (before, after) = (self.before?.irq(number)?, self.now.irq(number)?);
        // A CPU is missing from the first sample if it had taken none, or if the list was cut
        // short.
        let unlisted = (total(before.counts.values().copied()) == before.total).then_some(0);
        let gained = |(&cpu, &count): (&usize, &u64)| {
            Some((
                cpu,
                gain(
                    self.before?
                        .cpu(cpu)
                        .and(before.counts.get(&cpu).copied().or(unlisted)),
                    Some(count),
                )
                .filter(|&count| count > 0)?,
            ))
        };
        (before.name == after.name).then(|| after.counts.iter().filter_map(gained).collect())
    }

    /// The CPU that takes an IRQ now, by the best evidence that there is.
    pub fn irq_cpu(&self, number: u32) -> Option<usize> {
        let irq = self.now.irq(number)?;
        let most = |counts: Vec<(usize, u64)>| {
            let whole = total(counts.iter().map(|(_, count)| *count));
            counts
                .into_iter()
                .find(|(_, count)| *count >= whole - whole / 5)
                .map(|(cpu, _)| cpu)
        };
        let only = |cpus: &Option<CpuSet>| cpus.as_ref()?.only();
        let since_boot =
            || most(irq.counts.clone().into_iter().collect()).filter(|_| self.before.is_none());
        only(&irq.affinity)
            .or_else(|| most(self.interrupts(number)?))
            .or(only(&irq.effective_affinity))
            .or_else(since_boot)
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

    /// Packets that came in, at the interfaces or else at the protocols.
    pub fn received(&self) -> Option<u64> {
        let is_lowest = |nic: &&Nic| nic.lower.is_empty();
        let at_nics = self
            .now
            .nics
            .iter()
            .filter(is_lowest)
            .filter_map(|nic| self.nic_counter(nic, "rx_packets"))
            .reduce(u64::saturating_add);
        at_nics.or_else(|| {
            ["UdpInDatagrams", "UdpNoPorts", "UdpInErrors", "TcpInSegs"]
                .iter()
                .filter_map(|name| self.counter(name))
                .reduce(u64::saturating_add)
        })
    }

    pub fn sent(&self) -> Option<u64> {
        let lowest = self.now.nics.iter().filter(|nic| nic.lower.is_empty());
        let at_nics = lowest
            .filter_map(|nic| self.nic_counter(nic, "tx_packets"))
            .reduce(u64::saturating_add);
        at_nics.or_else(|| {
            ["UdpOutDatagrams", "TcpOutSegs"]
                .iter()
                .filter_map(|name| self.counter(name))
                .reduce(u64::saturating_add)
        })
    }

    /// The traffic that a loss is measured against. A container's loss is as bad however busy its
    /// neighbours are.
    pub fn traffic(&self, is_incoming: bool) -> Option<u64> {
        match (self.is_outer, is_incoming) {
            (true, _) => self.inner_received,
            (false, true) => self.received(),
            (false, false) => self.sent(),
        }
    }

    /// Whether there are enough `packets` for a cost to matter. With no rate to go by, there may
    /// be.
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
            .filter(|(_, load)| load.packets > Some(most / 10))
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
        let profile = self
            .extras
            .profile
            .as_ref()
            .filter(|profile| profile.samples >= 200 && !self.is_outer)?;
        Some(
            profile
                .groups
                .iter()
                .find(|cost| cost.name == group)
                .map_or(0.0, |cost| cost.share),
        )
    }

    pub fn socket_drops(&self, socket: &Socket) -> Option<u64> {
        // One that is new has dropped them all during the sample.
        let before = self
            .earlier_sockets
            .get(&socket.inode)
            .map_or(self.before?.sockets.as_ref().map(|_| 0), |earlier| {
                earlier.drops
            });
        gain(before, socket.drops)
    }

    pub fn had_a_queue(&self, socket: &Socket) -> bool {
        socket.queued > 0
            || self
                .earlier_sockets
                .get(&socket.inode)
                .is_some_and(|earlier| earlier.queued > 0)
    }

    /// The most that it was seen to have waiting to leave.
    pub fn unsent(&self, socket: &Socket) -> u64 {
        socket.unsent.max(
            self.earlier_sockets
                .get(&socket.inode)
                .map_or(0, |earlier| earlier.unsent),
        )
    }

    pub fn owners(&self, socket: &'a Socket) -> impl Iterator<Item = &'a Process> + use<'a> {
        let now = self.now;
        socket
            .owners
            .iter()
            .filter_map(move |&pid| now.process(pid))
    }

    /// Those of a process's threads that ran.
    pub fn workers(&self, process: &'a Process) -> Vec<Worker<'a>> {
        let worker = |thread: &'a Thread| {
            let (earlier, duration_ns) = (self.earlier_threads.get(&thread.id)?, self.duration_ns?);
            let share = |before: Option<u64>, after: Option<u64>| {
                Some(after?.checked_sub(before?)? as f64 / duration_ns as f64)
            };
            let (busy, waiting) = (
                share(earlier.cpu_ns, thread.cpu_ns)?,
                share(earlier.wait_ns, thread.wait_ns),
            );
            (busy >= WORKING).then_some(Worker {
                process,
                thread,
                busy,
                waiting,
                turns: gain(earlier.turns, thread.turns),
            })
        };
        process.threads.iter().filter_map(worker).collect()
    }

    /// The listeners that are at work, busiest first. A process counts once, under the address
    /// where it shows most life.
    pub fn services(&self) -> Vec<Service<'a>> {
        let mut groups: BTreeMap<String, Vec<&Socket>> = BTreeMap::new();
        for socket in self
            .now
            .sockets
            .iter()
            .flatten()
            .filter(|socket| !socket.is_connected)
        {
            groups.entry(socket_name(socket)).or_default().push(socket);
        }
        let mut groups: Vec<(String, Vec<&Socket>)> = groups.into_iter().collect();
        let prefers_udp = self.counter("UdpInDatagrams") >= self.counter("TcpInSegs");
        groups.sort_by_cached_key(|(_, sockets)| {
            let is_alive = sockets
                .iter()
                .any(|socket| self.had_a_queue(socket) || self.socket_drops(socket) > Some(0));
            std::cmp::Reverse((
                (sockets[0].transport == Transport::Udp) == prefers_udp,
                is_alive,
                sockets.len(),
            ))
        });
        let mut taken = BTreeSet::new();
        let service = |(name, sockets): (String, Vec<&'a Socket>)| {
            let owners = sockets
                .iter()
                .flat_map(|socket| self.owners(socket))
                .filter(|process| taken.insert(process.pid));
            let workers: Vec<Worker<'a>> =
                owners.flat_map(|process| self.workers(process)).collect();
            // Where the softirqs take every CPU, the workers hardly run, but their socket
            // overflows.
            let is_overrun = sockets
                .iter()
                .any(|socket| self.had_a_queue(socket) && self.socket_drops(socket) > Some(0));
            (is_overrun || !workers.is_empty()).then_some(Service {
                name,
                sockets,
                workers,
            })
        };
        let mut services: Vec<Service<'a>> = groups.into_iter().filter_map(service).collect();
        services.sort_by(|a, b| b.busy().total_cmp(&a.busy()));
        services
    }
}

impl Service<'_> {
    pub fn busy(&self) -> f64 {
        self.workers.iter().map(|worker| worker.busy).sum()
    }

    /// `UDP 0.0.0.0:53 of nsd (pid 7)`.
    pub fn title(&self) -> String {
        self.workers.first().map_or(self.name.clone(), |worker| {
            format!("{} of {}", self.name, process_name(worker.process))
        })
    }
}

impl Worker<'_> {
    pub fn pinned_cpu(&self) -> Option<usize> {
        self.thread.allowed_cpus.as_ref()?.only()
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
