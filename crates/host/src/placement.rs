//! Which CPUs serve which queues. `doctor` and the planner both go by this, so that their advice agrees.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Cpu, Nic, Snapshot};

/// The most queues that the table of these drivers' NICs can name.
pub fn rss_limit(nic: &Nic) -> usize {
    if nic.driver.as_deref() == Some("ixgbe") && nic.rss_table.as_ref().is_none_or(|table| table.len() <= 128)
    {
        16
    } else {
        usize::MAX
    }
}

/// `xps=auto`: each CPU sends on one queue. Where queues are too few, the threads of a core share one.
pub fn transmit_cpus(cpus: &[Cpu], queues: usize) -> Vec<CpuSet> {
    let core = |cpu: &Cpu| {
        cpu.siblings
            .as_ref()
            .filter(|_| queues < cpus.len())
            .and_then(|siblings| siblings.iter().next())
            .unwrap_or(cpu.id)
    };
    let cores: Vec<usize> = cpus.iter().map(core).collect::<CpuSet>().iter().collect();
    let mut sets = vec![Vec::new(); queues];
    for cpu in cpus.iter().filter(|_| queues > 0) {
        sets[cores.binary_search(&core(cpu)).unwrap_or(0) % queues].push(cpu.id);
    }
    sets.into_iter().map(CpuSet::from_iter).collect()
}

/// For RPS: each of the `receiving` CPUs, followed by its helpers. A `spare` CPU joins its sibling, or else the
/// smallest group of its node.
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
        let near = groups.iter_mut().filter(|group| node(group[0]) == node(cpu));
        if let Some(group) = near.min_by_key(|group| (!group.iter().any(is_sibling), group.len())) {
            group.push(cpu);
        }
    }
    groups
}
