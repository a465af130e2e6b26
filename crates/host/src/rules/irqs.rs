//! Which CPUs take a NIC's interrupts.

use std::collections::BTreeMap;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Cpu, Nic};

use super::{
    Checked, Report, Rule, SATURATED, critical_if, hardware, missing, need_of, percent, plural,
    warning_if,
};
use crate::delta::HostDelta;

/// A command that deals the IRQs out over `cpus`, a thread of each core first.
fn spread(delta: &HostDelta<'_>, irqs: &BTreeMap<u32, usize>, mut cpus: Vec<&Cpu>) -> String {
    cpus.sort_by_key(|cpu| {
        cpu.siblings
            .as_ref()
            .and_then(|siblings| siblings.iter().position(|id| id == cpu.id))
    });
    let pairs: Vec<String> = irqs
        .keys()
        .zip(cpus.iter().cycle())
        .map(|(irq, cpu)| format!("{irq}:{}", cpu.id))
        .collect();
    let irqbalance = if delta.now.runs_irqbalance == Some(true) {
        " Stop irqbalance first, or it will move them again."
    } else {
        ""
    };
    format!(
        "`for p in {}; do echo ${{p#*:}} > /proc/irq/${{p%:*}}/smp_affinity_list; \
         done`.{irqbalance}",
        pairs.join(" ")
    )
}

/// The CPUs that may take interrupts, on one node if it is given.
fn usable<'a>(delta: &HostDelta<'a>, node: Option<usize>) -> Vec<&'a Cpu> {
    let may_be_on_node = |cpu: &Cpu| node.is_none() || cpu.node.is_none() || cpu.node == node;
    delta
        .now
        .cpus
        .iter()
        .filter(|cpu| cpu.is_isolated != Some(true) && may_be_on_node(cpu))
        .collect()
}

fn placed(delta: &HostDelta<'_>, nic: &Nic) -> Result<(BTreeMap<u32, usize>, CpuSet), String> {
    let irqs = need_of(delta.receive_irqs(nic), delta, "IRQ placement", nic)?;
    let cpus = irqs.values().copied().collect();
    Ok((irqs, cpus))
}

fn highest_softirq(delta: &HostDelta<'_>, cpus: &CpuSet) -> f64 {
    cpus.iter()
        .map(|cpu| delta.softirq(cpu))
        .fold(0.0, f64::max)
}

pub static STACKED: Rule = Rule {
    id: "irqs-stacked",
    when: "A NIC's receive IRQs use at most half as many CPUs as its node offers them. It is \
           critical if a CPU that has several is saturated while others, on any node, are not.",
    remedy: "Give each IRQ a CPU of its own.",
    why: "Each queue's packets are processed on the CPU of its interrupt, so queues that share \
          one are no faster than one queue.",
    cost: "More CPUs are interrupted, which disturbs what runs there.",
    applies_outside: true,
    check: stacked,
};

fn stacked(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let nics = hardware(delta)?.filter(|nic| nic.queues.len() != 1);
    report.for_each_nic(nics, |nic, report| stacked_on(delta, nic, report))
}

/// The CPUs that take more than one of `irqs`.
fn shared_cpus(irqs: &BTreeMap<u32, usize>) -> CpuSet {
    let mut irqs_on_cpu: BTreeMap<usize, usize> = BTreeMap::new();
    for &cpu in irqs.values() {
        *irqs_on_cpu.entry(cpu).or_default() += 1;
    }
    irqs_on_cpu.retain(|_, count| *count > 1);
    irqs_on_cpu.into_keys().collect()
}

fn stacked_on(delta: &HostDelta<'_>, nic: &Nic, report: &mut Report) -> Checked {
    let (irqs, cpus) = placed(delta, nic)?;
    let softirq = highest_softirq(delta, &shared_cpus(&irqs));
    let everywhere = usable(delta, None);
    let spare = everywhere
        .iter()
        .filter(|cpu| !cpus.contains(cpu.id) && delta.softirq(cpu.id) < 0.3)
        .count();
    let is_harmful =
        softirq >= SATURATED && spare > 0 && delta.is_busy(delta.nic_counter(nic, "rx_packets"));
    // If the NIC's node is unknown, take that of its IRQs, which may be kept there on purpose.
    let home = nic
        .node
        .or_else(|| delta.now.cpu(cpus.iter().next()?)?.node);
    let local = usable(delta, home);
    let is_stacked = 2 * cpus.len() <= irqs.len().min(local.len());
    if !is_harmful && !is_stacked {
        return Ok(());
    }

    let harm = if is_harmful {
        format!(
            ", which spend up to {} in softirqs while {} have little",
            percent(softirq),
            plural(spare, "other CPU")
        )
    } else {
        String::new()
    };
    let summary = format!(
        "The {} of {} are on only {} ({cpus}){harm}.",
        plural(irqs.len(), "receive IRQ"),
        nic.name,
        plural(cpus.len(), "CPU")
    );
    let targets = if local.len() > cpus.len() {
        local
    } else {
        everywhere
    };
    let fix = spread(delta, &irqs, targets);
    report
        .add_finding(critical_if(is_harmful), summary, fix)
        .about(&nic.name)
        .count("irqs", irqs.len())
        .count("cpus", cpus.len())
        .value("softirq", delta.before.map(|_| softirq));
    Ok(())
}

pub static WRONG_NODE: Rule = Rule {
    id: "irqs-wrong-node",
    when: "Most of a NIC's receive IRQs are on another NUMA node than the NIC. It is a warning if \
           those CPUs are saturated.",
    remedy: "Move the IRQs to the NIC's node, and the server with them.",
    why: "Every descriptor and packet then crosses between the sockets, which adds about 2 µs to \
          a round trip.",
    cost: "Only that node's CPUs share the work.",
    applies_outside: true,
    check: wrong_node,
};

fn wrong_node(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let nodes: CpuSet = delta.now.cpus.iter().filter_map(|cpu| cpu.node).collect();
    // A kernel without NUMA has no nodes to show, but a saved tree may only have left them out.
    if nodes.len() == 1 || (nodes.is_empty() && delta.now.taken_at.is_some()) {
        return Ok(());
    }
    if nodes.is_empty() {
        return Err(missing(delta.now, "NUMA nodes"));
    }
    report.for_each_nic(hardware(delta)?, |nic, report| {
        let node = need_of(nic.node, delta, "NUMA node", nic)?;
        let (irqs, cpus) = placed(delta, nic)?;
        let irq_nodes = irqs.values().filter_map(|&cpu| delta.now.cpu(cpu)?.node);
        let far = irq_nodes.filter(|&there| there != node).count();
        let local = usable(delta, Some(node));
        // With more queues than local CPUs, some must go elsewhere.
        let has_room = local.iter().any(|cpu| !cpus.contains(cpu.id));
        if 2 * far > irqs.len() && has_room {
            let summary = format!(
                "{} is on node {node}, but {far} of its {} are on other nodes (CPU {cpus}).",
                nic.name,
                plural(irqs.len(), "receive IRQ")
            );
            let severity = warning_if(highest_softirq(delta, &cpus) >= SATURATED);
            report
                .add_finding(severity, summary, spread(delta, &irqs, local))
                .about(&nic.name)
                .count("irqs", irqs.len())
                .count("far_irqs", far)
                .count("node", node);
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info};

    use super::super::fixture::Host;

    #[test]
    fn irqs_stacked() {
        let mut host = Host::healthy();
        assert!(
            host.place_irqs(|_| 0)
                .finding("irqs-stacked", Info)
                .fix
                .contains("100:0 101:1 102:2 103:3;")
        );
        host.load(0..1, 0.99, 0.0).finding("irqs-stacked", Critical);
    }

    #[test]
    fn irqs_wrong_node() {
        assert_eq!(
            Host::healthy()
                .place_irqs(|queue| 4 + queue)
                .finding("irqs-wrong-node", Info)
                .evidence["far_irqs"],
            4.into()
        );
    }
}
