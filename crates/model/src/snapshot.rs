//! A host at one moment, as plain data. docs/doctor.md defines each field.
//!
//! Counters are totals since boot. What could not be read is `None`, and `absent` says why.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cpu_set::CpuSet;
use crate::names::Transport;

pub type Values = BTreeMap<String, u64>;

/// Every field has a default, so that a snapshot still opens when later releases have added some.
macro_rules! data {
    ($($(#[$doc:meta])* pub struct $name:ident $fields:tt)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default)]
        pub struct $name $fields
    )+};
}

data! {
    pub struct Snapshot {
        pub version: u32,
        pub taken_at: Option<String>,
        pub uptime_ns: Option<u64>,
        pub boot_id: Option<String>,
        pub hostname: Option<String>,
        pub kernel: Option<String>,
        /// The inode of its network namespace.
        pub namespace: Option<u32>,
        /// The online ones.
        pub cpus: Vec<Cpu>,
        pub offline_cpus: Option<CpuSet>,
        pub nics: Vec<Nic>,
        /// Those of the NICs' queues, by rising number.
        pub irqs: Vec<Irq>,
        /// By the names that `nstat` uses, such as `UdpNoPorts`.
        pub counters: Values,
        pub conntrack: Option<Conntrack>,
        /// Datagrams that wait for the rest of their fragments.
        pub incomplete_datagrams: Option<u64>,
        /// Those that have not answered ARP or IPv6's neighbour discovery.
        pub unresolved_neighbours: Option<Vec<Neighbour>>,
        /// Whether IPVS is loaded, which forwards packets without counting them.
        pub has_ipvs: bool,
        /// UDP sockets and TCP listeners.
        pub sockets: Option<Vec<Socket>>,
        /// Their owners.
        pub processes: Vec<Process>,
        /// The cgroups that put a CPU quota on those.
        pub cgroups: Vec<Cgroup>,
        pub firewall: Option<Firewall>,
        pub audit: Option<Audit>,
        pub runs_irqbalance: Option<bool>,
        pub sysctls: Values,
        /// Around a container: the host's end of its veth, and the NICs and firewall beyond.
        pub outer: Option<Box<Snapshot>>,
        pub absent: Vec<Absent>,
    }

    pub struct Absent {
        pub what: String,
        pub reason: String,
    }

    pub struct Cpu {
        pub id: usize,
        pub node: Option<usize>,
        /// The threads of its core, itself included.
        pub siblings: Option<CpuSet>,
        pub is_isolated: Option<bool>,
        pub governor: Option<String>,
        pub idle_states: Option<Vec<IdleState>>,
        pub time: Option<CpuTime>,
        pub softnet: Option<Softnet>,
        pub net_rx_softirqs: Option<u64>,
    }

    pub struct IdleState {
        pub name: String,
        pub exit_latency_ns: u64,
        pub is_disabled: bool,
        pub entries: Option<u64>,
    }

    pub struct CpuTime {
        pub user_ns: u64,
        pub system_ns: u64,
        pub irq_ns: u64,
        pub softirq_ns: u64,
        pub steal_ns: u64,
        pub idle_ns: u64,
    }

    /// These wrap at 32 bits, and cover every namespace.
    pub struct Softnet {
        pub processed: u64,
        pub dropped: u64,
        pub squeezed: u64,
    }

    pub struct Nic {
        pub name: String,
        pub index: Option<u32>,
        /// `veth`, `bond`, `loopback` and so on. `None` for hardware, also a hypervisor's.
        pub kind: Option<String>,
        pub driver: Option<String>,
        pub firmware: Option<String>,
        pub bus_address: Option<String>,
        pub node: Option<usize>,
        pub is_up: Option<bool>,
        pub is_promiscuous: Option<bool>,
        pub mtu: Option<u64>,
        pub speed_bits_per_s: Option<u64>,
        /// The interfaces under a bond, a bridge or a VLAN.
        pub lower: Vec<String>,
        pub pcie: Option<Pcie>,
        pub queues: Vec<Queue>,
        /// These four have ethtool's names for their fields.
        pub channels: Option<Values>,
        pub rings: Option<Values>,
        pub coalescing: Option<Values>,
        pub pause: Option<Values>,
        pub offloads: Option<BTreeMap<String, Offload>>,
        pub rss_table: Option<Vec<usize>>,
        /// How many of its receive queues that table may name.
        pub rss_queues: Option<usize>,
        /// By flow type, in the letters of `ethtool -N`: `sd` for addresses and `fn` for ports.
        pub hash_fields: Option<BTreeMap<String, String>>,
        pub flow_rules: Option<Vec<FlowRule>>,
        /// Whether a new rule goes wherever the driver likes.
        pub picks_rule_locations: bool,
        pub qdiscs: Option<Vec<Qdisc>>,
        pub is_threaded: Option<bool>,
        pub rp_filter: Option<u64>,
        pub accept_local: Option<u64>,
        pub counters: Values,
        pub driver_counters: Option<Values>,
        /// Those of them that count lost packets, with each loss under one name.
        pub driver_drops: Values,
    }

    pub struct Pcie {
        pub lanes: u64,
        pub max_lanes: u64,
        pub transfers_per_s: f64,
        pub max_transfers_per_s: f64,
    }

    /// The receive and the transmit queue of one number.
    pub struct Queue {
        pub index: usize,
        pub has_rx: bool,
        pub has_tx: bool,
        pub rx_irq: Option<u32>,
        pub tx_irq: Option<u32>,
        pub rx_packets: Option<u64>,
        pub tx_packets: Option<u64>,
        pub rps_cpus: Option<CpuSet>,
        pub rfs_flows: Option<u64>,
        pub xps_cpus: Option<CpuSet>,
    }

    pub struct Offload {
        pub is_on: bool,
        pub is_fixed: bool,
    }

    pub struct FlowRule {
        pub location: u32,
        pub flow_type: Option<String>,
        pub source: Option<IpAddr>,
        pub destination: Option<IpAddr>,
        pub source_port: Option<u16>,
        pub destination_port: Option<u16>,
        /// `None` drops the packet.
        pub queue: Option<u32>,
    }

    pub struct Qdisc {
        pub kind: String,
        pub is_root: bool,
        pub drops: u64,
        pub backlog_bytes: u64,
    }

    pub struct Irq {
        pub number: u32,
        pub name: String,
        /// By CPU, for the 64 that took most and those that it is aimed at.
        pub counts: BTreeMap<usize, u64>,
        pub total: u64,
        pub affinity: Option<CpuSet>,
        pub effective_affinity: Option<CpuSet>,
        pub affinity_hint: Option<CpuSet>,
    }

    pub struct Conntrack {
        pub entries: Option<u64>,
        pub max_entries: Option<u64>,
        pub drops: Option<u64>,
        pub evictions: Option<u64>,
        /// New flows whose entry clashed with another.
        pub failed_inserts: Option<u64>,
    }

    pub struct Neighbour {
        pub address: Option<IpAddr>,
        /// Whether it is being asked now, so that packets wait for it. If not, the kernel has given
        /// up.
        pub is_awaited: bool,
    }

    pub struct Socket {
        pub inode: u64,
        pub transport: Transport,
        pub address: Option<SocketAddr>,
        pub is_connected: bool,
        /// Bytes waiting to be read. For a TCP listener, connections waiting to be accepted.
        pub queued: u64,
        /// For UDP: bytes that it has sent and that have not left yet.
        pub unsent: u64,
        /// The limits of those two. They are read only when some UDP socket has a queue or has
        /// dropped packets.
        pub receive_buffer_bytes: Option<u64>,
        pub send_buffer_bytes: Option<u64>,
        /// Whether its owner may get the same packets from an AF_PACKET socket, and only holds the
        /// port with this.
        pub is_tapped: bool,
        /// Whether `accelerate` takes its packets past the kernel, which then counts none of them.
        pub is_accelerated: bool,
        pub drops: Option<u64>,
        /// The number of sockets that listen on its address: more than 1 with SO_REUSEPORT.
        pub group_size: usize,
        pub owners: Vec<u32>,
    }

    pub struct Process {
        pub pid: u32,
        pub name: String,
        pub cgroup: Option<String>,
        pub threads: Vec<Thread>,
    }

    pub struct Thread {
        pub id: u32,
        pub name: String,
        pub allowed_cpus: Option<CpuSet>,
        pub last_cpu: Option<usize>,
        pub cpu_ns: Option<u64>,
        /// Its time on a run queue, and the number of turns that it got.
        pub wait_ns: Option<u64>,
        pub turns: Option<u64>,
    }

    pub struct Cgroup {
        pub path: String,
        pub quota_cpus: f64,
        pub periods: u64,
        pub throttled_periods: u64,
        pub throttled_ns: u64,
    }

    pub struct Firewall {
        pub chains: Vec<Chain>,
        /// Tables of the older iptables backend, whose rules are not read.
        pub legacy_tables: Vec<String>,
        pub queues: Vec<FirewallQueue>,
    }

    /// An NFQUEUE that has a reader, or that a rule sends to.
    pub struct FirewallQueue {
        pub number: u16,
        pub has_reader: bool,
        pub waiting: u64,
        /// What its reader had no room for. Without one, all that rules have sent and not let pass.
        pub drops: u64,
    }

    pub struct Chain {
        pub family: String,
        pub table: String,
        pub name: String,
        pub hook: Option<String>,
        pub drops_by_default: bool,
        pub rules: usize,
        /// The packets of each rule that drops and counts, by its handle.
        pub dropped: BTreeMap<u64, u64>,
        pub uncounted_drop_rules: usize,
    }

    pub struct Audit {
        pub is_enabled: bool,
        pub rules: usize,
        pub skips_tasks: bool,
    }
}

impl Snapshot {
    pub fn cpu(&self, id: usize) -> Option<&Cpu> {
        self.cpus
            .binary_search_by_key(&id, |cpu| cpu.id)
            .ok()
            .map(|index| &self.cpus[index])
    }

    pub fn irq(&self, number: u32) -> Option<&Irq> {
        self.irqs
            .binary_search_by_key(&number, |irq| irq.number)
            .ok()
            .map(|index| &self.irqs[index])
    }

    pub fn process(&self, pid: u32) -> Option<&Process> {
        self.processes
            .binary_search_by_key(&pid, |process| process.pid)
            .ok()
            .map(|index| &self.processes[index])
    }

    /// Why something is missing, if that was recorded.
    pub fn why_absent(&self, what: &str) -> Option<&str> {
        self.absent
            .iter()
            .find(|absent| absent.what == what)
            .map(|absent| absent.reason.as_str())
    }
}

impl Nic {
    pub fn receive_queues(&self) -> usize {
        self.queues.iter().filter(|queue| queue.has_rx).count()
    }

    /// The number of queues that its default table deals packets to.
    pub fn default_table_queues(&self) -> usize {
        self.rss_queues.unwrap_or_else(|| self.receive_queues())
    }

    pub fn offload(&self, name: &str) -> Option<bool> {
        Some(self.offloads.as_ref()?.get(name)?.is_on)
    }
}

impl Irq {
    /// The CPUs that it fires on, or else those that it may fire on.
    pub fn cpus(&self) -> Option<&CpuSet> {
        self.effective_affinity
            .as_ref()
            .filter(|cpus| !cpus.is_empty())
            .or(self.affinity.as_ref())
    }
}
