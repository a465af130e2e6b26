//! Which CPUs take a NIC's interrupts.

use std::collections::BTreeMap;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Cpu, Nic};

use super::{
    Checked, Report, Rule, SATURATED, critical_if, hardware, need, need_of, percent, some,
    warning_if,
};
use crate::case::Case;

/// A command that deals the IRQs out over `cpus`, a thread of each core first.
fn spread(case: &Case<'_>, irqs: &BTreeMap<u32, usize>, mut cpus: Vec<&Cpu>) -> String {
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
    let irqbalance = if case.now.runs_irqbalance == Some(true) {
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
fn usable<'a>(case: &Case<'a>, node: Option<usize>) -> Vec<&'a Cpu> {
    case.now
        .cpus
        .iter()
        .filter(|cpu| {
            cpu.is_isolated != Some(true)
                && (node.is_none() || cpu.node.is_none() || cpu.node == node)
        })
        .collect()
}

fn placed(case: &Case<'_>, nic: &Nic) -> Result<(BTreeMap<u32, usize>, CpuSet), String> {
    let irqs = need_of(case.receive_irqs(nic), case, "IRQ placement", nic)?;
    let cpus = irqs.values().copied().collect();
    Ok((irqs, cpus))
}

fn highest_softirq(case: &Case<'_>, cpus: &CpuSet) -> f64 {
    cpus.iter().map(|cpu| case.softirq(cpu)).fold(0.0, f64::max)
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

fn stacked(case: &Case<'_>, report: &mut Report) -> Checked {
    report.each(
        hardware(case)?.filter(|nic| nic.queues.len() != 1),
        |nic, report| {
            let (irqs, cpus) = placed(case, nic)?;
            let mut on_cpu: BTreeMap<usize, usize> = BTreeMap::new();
            irqs.values()
                .for_each(|&cpu| *on_cpu.entry(cpu).or_default() += 1);
            let shared: CpuSet = on_cpu
                .into_iter()
                .filter(|(_, count)| *count > 1)
                .map(|(cpu, _)| cpu)
                .collect();
            let (softirq, everywhere) = (highest_softirq(case, &shared), usable(case, None));
            let spare = everywhere
                .iter()
                .filter(|cpu| !cpus.contains(cpu.id) && case.softirq(cpu.id) < 0.3)
                .count();
            let is_harmful = softirq >= SATURATED
                && spare > 0
                && case.is_busy(case.nic_counter(nic, "rx_packets"));
            // Where a tree doesn't give the NIC's node, its IRQs may have been kept to it on
            // purpose.
            let home = nic.node.or_else(|| case.now.cpu(cpus.iter().next()?)?.node);
            let local = usable(case, home);
            if is_harmful || 2 * cpus.len() <= irqs.len().min(local.len()) {
                let harm = if is_harmful {
                    format!(
                        ", which spend up to {} in softirqs while {} have little",
                        percent(softirq),
                        some(spare, "other CPU")
                    )
                } else {
                    String::new()
                };
                let summary = format!(
                    "The {} of {} are on only {} ({cpus}){harm}.",
                    some(irqs.len(), "receive IRQ"),
                    nic.name,
                    some(cpus.len(), "CPU")
                );
                let fix = spread(
                    case,
                    &irqs,
                    if local.len() > cpus.len() {
                        local
                    } else {
                        everywhere
                    },
                );
                report
                    .find(critical_if(is_harmful), summary, fix)
                    .about(&nic.name)
                    .count("irqs", irqs.len())
                    .count("cpus", cpus.len())
                    .value("softirq", case.before.map(|_| softirq));
            }
            Ok(())
        },
    )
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

fn wrong_node(case: &Case<'_>, report: &mut Report) -> Checked {
    let nodes: CpuSet = case.now.cpus.iter().filter_map(|cpu| cpu.node).collect();
    // A kernel without NUMA has no nodes to show, but a saved tree may only have left them out.
    if nodes.len() == 1 || (nodes.is_empty() && case.now.taken_at.is_some()) {
        return Ok(());
    }
    need((!nodes.is_empty()).then_some(()), case.now, "NUMA nodes")?;
    report.each(hardware(case)?, |nic, report| {
        let (node, (irqs, cpus)) = (
            need_of(nic.node, case, "NUMA node", nic)?,
            placed(case, nic)?,
        );
        let far = irqs
            .values()
            .filter(|&&id| {
                case.now
                    .cpu(id)
                    .and_then(|cpu| cpu.node)
                    .is_some_and(|there| there != node)
            })
            .count();
        let local = usable(case, Some(node));
        // With more queues than local CPUs, some must go elsewhere.
        let has_room = local.iter().any(|cpu| !cpus.contains(cpu.id));
        if 2 * far > irqs.len() && has_room {
            let summary = format!(
                "{} is on node {node}, but {far} of its {} are on other nodes (CPU {cpus}).",
                nic.name,
                some(irqs.len(), "receive IRQ")
            );
            let severity = warning_if(highest_softirq(case, &cpus) >= SATURATED);
            report
                .find(severity, summary, spread(case, &irqs, local))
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
