//! Which CPUs serve which queues. `doctor` and the planner both go by this, so that their advice
//! agrees.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::{Cpu, Nic, Snapshot};

use crate::delta::{Extras, HostDelta};
use crate::drivers;

/// The most queues that its RSS table can name, however many queues the NIC has.
pub fn rss_limit(nic: &Nic) -> usize {
    let stated = nic.rss_queues.filter(|&limit| limit < nic.receive_queues());
    let entries = nic.rss_table.as_ref().map_or(0, Vec::len);
    stated
        .unwrap_or_else(|| (drivers::of(nic).most_rss_queues)(entries))
        .max(1)
}

/// The NUMA node to keep a NIC's work on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    /// The NIC's own, or the only one.
    Known(usize),
    /// The NIC's node is unknown, and its IRQs are all on this one now.
    AsNow(usize),
    Unknown,
}

impl Home {
    pub fn of(host: &Snapshot, nic: &Nic) -> Self {
        let nodes: CpuSet = host.cpus.iter().filter_map(|cpu| cpu.node).collect();
        let own_node = nic.node.filter(|&node| nodes.contains(node));
        if let Some(node) = own_node.or(nodes.only()) {
            return Self::Known(node);
        }
        let extras = Extras::default();
        let irqs = HostDelta::new(None, host, Goal::Latency, &extras)
            .receive_irqs(nic)
            .unwrap_or_default();
        let used: CpuSet = irqs
            .values()
            .filter_map(|&cpu| host.cpu(cpu)?.node)
            .collect();
        used.only().map_or(Self::Unknown, Self::AsNow)
    }

    pub fn has(self, cpu: &Cpu) -> bool {
        match self {
            Self::Known(node) | Self::AsNow(node) => cpu.node == Some(node),
            Self::Unknown => true,
        }
    }

    pub fn is_the_nics(self) -> bool {
        matches!(self, Self::Known(_))
    }

    /// What a plan must say if it could not go by the NIC's own node.
    pub fn doubt(self, nic: &Nic) -> Option<String> {
        let outcome = match self {
            Self::Known(_) => return None,
            Self::AsNow(node) => format!("prefers node {node}, where its IRQs are now"),
            Self::Unknown => "may put its IRQs far from it".into(),
        };
        Some(format!(
            "It is unknown which CPUs are on the NUMA node of {}, so the plan {outcome}.",
            nic.name
        ))
    }
}

/// `xps=auto`: each CPU sends on one queue. Where queues are too few, the threads of a core share
/// one.
pub fn transmit_cpus(cpus: &[Cpu], queues: usize) -> Vec<CpuSet> {
    if queues == 0 {
        return Vec::new();
    }
    let core = |cpu: &Cpu| match &cpu.siblings {
        Some(siblings) if queues < cpus.len() => siblings.iter().next().unwrap_or(cpu.id),
        _ => cpu.id,
    };
    let cores: Vec<usize> = cpus.iter().map(core).collect::<CpuSet>().iter().collect();
    let mut sets = vec![Vec::new(); queues];
    for cpu in cpus {
        let position = cores.binary_search(&core(cpu)).unwrap_or(0);
        sets[position % queues].push(cpu.id);
    }
    sets.into_iter().map(CpuSet::from_iter).collect()
}

/// For RPS: each of the `receiving` CPUs, followed by its helpers. A `spare` CPU joins its sibling,
/// or else the smallest group of its node.
pub fn receive_groups(
    host: &Snapshot,
    receiving: &[usize],
    spare: impl Iterator<Item = usize>,
) -> Vec<Vec<usize>> {
    let node = |cpu: usize| host.cpu(cpu).and_then(|cpu| cpu.node);
    let mut groups: Vec<Vec<usize>> = receiving.iter().map(|&cpu| vec![cpu]).collect();
    for cpu in spare {
        let siblings = host.cpu(cpu).and_then(|cpu| cpu.siblings.as_ref());
        let is_sibling = |other: &usize| siblings.is_some_and(|siblings| siblings.contains(*other));
        let near = groups
            .iter_mut()
            .filter(|group| node(group[0]) == node(cpu));
        if let Some(group) = near.min_by_key(|group| (!group.iter().any(is_sibling), group.len())) {
            group.push(cpu);
        }
    }
    groups
}
