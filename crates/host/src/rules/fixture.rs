//! Two samples of a made-up host, one second apart, for tests to break.

use std::ops::Range;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::{Doctor, Finding, Severity};
use shortwire_model::drops::{Flows, Traced, TracedDrop, Traffic};
use shortwire_model::names::Goal;
use shortwire_model::profile::{Cost, Profile};
use shortwire_model::snapshot::*;

use crate::doctor::{Extras, diagnose};

const SECOND: u64 = 1_000_000_000;
/// What each queue receives.
const PACKETS: u64 = 50_000;

pub struct Host {
    pub before: Snapshot,
    pub now: Snapshot,
    pub goal: Goal,
    pub traced: Option<Traced>,
    pub conntrack_drops: Option<u64>,
    profile: Option<Profile>,
}

fn values<const N: usize>(pairs: [(&str, u64); N]) -> Values {
    pairs
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .collect()
}

fn one(cpu: usize) -> Option<CpuSet> {
    Some(CpuSet::from_iter([cpu]))
}

fn nic(queues: usize) -> Nic {
    let queue = |index: usize| {
        let irq = Some(100 + index as u32);
        Queue {
            index,
            has_rx: true,
            has_tx: true,
            rx_irq: irq,
            tx_irq: irq,
            rx_packets: Some(0),
            tx_packets: Some(0),
            rps_cpus: Some(CpuSet::default()),
            rfs_flows: Some(0),
            xps_cpus: one(index),
        }
    };
    Nic {
        name: "eth0".into(),
        index: Some(2),
        driver: Some("ixgbe".into()),
        node: Some(0),
        is_up: Some(true),
        speed_bits_per_s: Some(10_000_000_000),
        pcie: Some(Pcie {
            lanes: 8,
            max_lanes: 8,
            transfers_per_s: 5e9,
            max_transfers_per_s: 5e9,
        }),
        queues: (0..queues).map(queue).collect(),
        coalescing: Some(values([("rx_usecs", 0)])),
        pause: Some(values([("rx", 0), ("tx", 0)])),
        offloads: Some([("rx-gro".into(), Offload::default())].into()),
        rss_table: Some((0..128).map(|entry| entry % queues.min(16)).collect()),
        hash_fields: Some([("udp4".into(), "sdfn".into())].into()),
        qdiscs: Some(vec![Qdisc {
            kind: "mq".into(),
            is_root: true,
            drops: 77,
            backlog_bytes: 0,
        }]),
        rp_filter: Some(0),
        counters: values([
            ("rx_packets", 0),
            ("rx_bytes", 0),
            ("tx_packets", 0),
            ("rx_dropped", 9),
            ("rx_missed_errors", 500),
            ("rx_fifo_errors", 0),
            ("rx_otherhost_dropped", 0),
        ]),
        driver_counters: Some(Values::new()),
        ..Nic::default()
    }
}

fn first_sample(cpus: usize, queues: usize, node: fn(usize) -> usize) -> Snapshot {
    let cpu = |id| Cpu {
        id,
        node: Some(node(id)),
        idle_states: Some(Vec::new()),
        time: Some(CpuTime::default()),
        softnet: Some(Softnet::default()),
        ..Cpu::default()
    };
    let thread = |cpu: usize| Thread {
        id: 10 + cpu as u32,
        allowed_cpus: one(cpu),
        last_cpu: Some(cpu),
        cpu_ns: Some(0),
        wait_ns: Some(0),
        turns: Some(0),
        ..Thread::default()
    };
    Snapshot {
        uptime_ns: Some(100 * SECOND),
        cpus: (0..cpus).map(cpu).collect(),
        nics: vec![nic(queues)],
        irqs: (0..queues)
            .map(|queue| Irq {
                number: 100 + queue as u32,
                ..Irq::default()
            })
            .collect(),
        counters: values([
            ("UdpInDatagrams", 0),
            ("UdpInErrors", 0),
            ("UdpNoPorts", 40),
            ("Udp6NoPorts", 0),
            ("UdpRcvbufErrors", 7000),
            ("TcpInSegs", 0),
            ("UdpInCsumErrors", 0),
            ("UdpSndbufErrors", 0),
            ("IpInReceives", 0),
            ("IpInDelivers", 0),
            ("IpInAddrErrors", 0),
            ("IpOutDiscards", 0),
            ("IpReasmReqds", 0),
            ("IpReasmFails", 0),
        ]),
        processes: vec![Process {
            pid: 7,
            name: "server".into(),
            cgroup: Some("/pod/main".into()),
            threads: (0..queues).map(thread).collect(),
        }],
        firewall: Some(Firewall::default()),
        incomplete_datagrams: Some(0),
        unresolved_neighbours: Some(Vec::new()),
        audit: Some(Audit::default()),
        sysctls: values([("net.core.rps_sock_flow_entries", 0)]),
        ..Snapshot::default()
    }
}

impl Host {
    /// Eight CPUs on two nodes. Four queues feed four pinned workers, and its only drops are
    /// history.
    pub fn healthy() -> Self {
        Self::new(8, 4, |cpu| cpu / 4)
    }

    pub fn new(cpus: usize, queues: usize, node: fn(usize) -> usize) -> Self {
        let before = first_sample(cpus, queues, node);
        let mut host = Self {
            now: Snapshot {
                uptime_ns: Some(101 * SECOND),
                ..before.clone()
            },
            before,
            goal: Goal::Throughput,
            traced: None,
            conntrack_drops: None,
            profile: None,
        };
        for thread in &mut host.now.processes[0].threads {
            thread.cpu_ns = Some(SECOND / 4);
        }
        let packets = PACKETS * queues as u64;
        host.place_irqs(|queue| queue)
            .use_queues(0..queues)
            .sockets(queues)
            .load(0..cpus, 0.0, 0.0)
            .load(0..queues, 0.2, 0.25);
        host.raise("UdpInDatagrams", packets)
            .raise("IpInReceives", packets)
            .raise("IpInDelivers", packets)
            .raise_nic("rx_packets", packets)
            .raise_nic("tx_packets", packets)
            .raise_nic("rx_bytes", 142 * packets);
        host
    }

    pub fn both(&mut self, change: impl Fn(&mut Snapshot)) -> &mut Self {
        change(&mut self.before);
        change(&mut self.now);
        self
    }

    pub fn raise(&mut self, counter: &str, by: u64) -> &mut Self {
        *self.now.counters.get_mut(counter).unwrap() += by;
        self
    }

    pub fn raise_nic(&mut self, counter: &str, by: u64) -> &mut Self {
        *self.now.nics[0].counters.get_mut(counter).unwrap() += by;
        self
    }

    pub fn raise_driver(&mut self, counter: &str, by: u64) -> &mut Self {
        for (snapshot, count) in [(&mut self.before, 900), (&mut self.now, 900 + by)] {
            snapshot.nics[0]
                .driver_counters
                .as_mut()
                .unwrap()
                .insert(counter.into(), count);
        }
        self
    }

    /// Adds incoming packets for our own address to what the probes saw dropped.
    pub fn trace(&mut self, reason: &str, place: &str, traffic: Traffic, count: u64) -> &mut Self {
        let (reason, place) = (reason.into(), Some(place.into()));
        let drop = TracedDrop {
            reason,
            place,
            traffic,
            is_incoming: true,
            is_ours: true,
            is_outer: false,
            count,
        };
        self.traced.get_or_insert_default().drops.push(drop);
        self
    }

    pub fn place_irqs(&mut self, cpu_of_queue: impl Fn(usize) -> usize) -> &mut Self {
        for (queue, irq) in self.now.irqs.iter_mut().enumerate() {
            irq.affinity = one(cpu_of_queue(queue));
        }
        self
    }

    pub fn use_queues(&mut self, used: Range<usize>) -> &mut Self {
        for queue in &mut self.now.nics[0].queues {
            let is_used = used.contains(&queue.index);
            queue.rx_packets = Some(if is_used { PACKETS } else { 0 });
        }
        self
    }

    /// A CPU that has softirq time also handles packets.
    pub fn load(
        &mut self,
        cpus: impl IntoIterator<Item = usize>,
        softirq: f64,
        system: f64,
    ) -> &mut Self {
        let [softirq_ns, system_ns] = [softirq, system].map(|share| (share * SECOND as f64) as u64);
        for cpu in cpus {
            self.now.cpus[cpu].time = Some(CpuTime {
                softirq_ns,
                system_ns,
                idle_ns: SECOND - softirq_ns - system_ns,
                ..CpuTime::default()
            });
            self.now.cpus[cpu].softnet.as_mut().unwrap().processed =
                if softirq > 0.0 { PACKETS } else { 0 };
        }
        self
    }

    pub fn sockets(&mut self, count: usize) -> &mut Self {
        let socket = |inode| Socket {
            inode,
            address: "0.0.0.0:53".parse().ok(),
            drops: Some(0),
            group_size: count,
            owners: vec![7],
            ..Socket::default()
        };
        self.both(|snapshot| snapshot.sockets = Some((1..=count as u64).map(socket).collect()))
    }

    pub fn unpin(&mut self) -> &mut Self {
        let all: CpuSet = (0..self.now.cpus.len()).collect();
        for thread in &mut self.now.processes[0].threads {
            thread.allowed_cpus = Some(all.clone());
        }
        self
    }

    pub fn profile(&mut self, group: &str, share: f64) -> &mut Self {
        self.profile = Some(Profile {
            samples: 1000,
            groups: vec![Cost {
                name: group.into(),
                share,
                ..Cost::default()
            }],
            ..Profile::default()
        });
        self
    }

    pub fn doctor(&self) -> Doctor {
        diagnose(
            Some(&self.before),
            &self.now,
            self.goal,
            Extras {
                traced: self.traced.clone().map(Ok),
                flows: Some(Ok(Flows::default())),
                conntrack_drops: self.conntrack_drops,
                profile: self.profile.clone(),
            },
        )
        .unwrap()
    }

    #[track_caller]
    pub fn finding(&self, id: &str, severity: Severity) -> Finding {
        let findings = self.doctor().findings;
        findings
            .iter()
            .find(|finding| finding.id == id && finding.severity == severity)
            .unwrap_or_else(|| panic!("{findings:#?}"))
            .clone()
    }

    #[track_caller]
    pub fn only(&self, id: &str, severity: Severity) -> Finding {
        assert_eq!(
            self.doctor().findings.len(),
            1,
            "{:#?}",
            self.doctor().findings
        );
        self.finding(id, severity)
    }

    #[track_caller]
    pub fn assert_calm(&self) {
        assert_eq!(self.doctor().findings, []);
    }

    #[track_caller]
    pub fn assert_no_problem(&self) {
        assert_eq!(
            self.doctor().counts.problems,
            0,
            "{:#?}",
            self.doctor().findings
        );
    }
}
