//! How packets are spread over a NIC's queues, and from there over CPUs.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Nic, Queue};

use super::{
    Checked, Report, Rule, SATURATED, critical_if, few, hardware, interfaces, need, need_of,
    percent, quoted, some, warning_if,
};
use crate::case::{Case, total};
use crate::placement::{receive_groups, rss_limit, transmit_cpus};

/// With fewer packets than this for each queue, an empty one may be chance.
const TELLING_PACKETS: u64 = 100;

fn receive_queues(nic: &Nic) -> Vec<&Queue> {
    nic.queues.iter().filter(|queue| queue.has_rx).collect()
}

/// The receive queues that got nothing, if there was enough traffic to tell. Interrupts stand in
/// for packets.
fn unused(case: &Case<'_>, nic: &Nic) -> Option<CpuSet> {
    let queues = receive_queues(nic);
    let interrupts = |queue: &Queue| {
        Some(total(
            case.interrupts(queue.rx_irq?)?
                .into_iter()
                .map(|(_, count)| count),
        ))
    };
    let counts: Vec<u64> = queues
        .iter()
        .map(|queue| case.queue_packets(nic, queue)[0].or_else(|| interrupts(queue)))
        .collect::<Option<_>>()?;
    let whole = total(counts.iter().copied());
    // A queue that is polled without a pause raises almost no interrupts.
    let may_be_polled = |queue: &Queue| {
        let cpu = queue.rx_irq.and_then(|irq| case.irq_cpu(irq));
        case.queue_packets(nic, queue)[0].is_none()
            && cpu.is_some_and(|cpu| case.softirq(cpu) >= SATURATED)
    };
    // A stray ARP or SSH packet doesn't make a queue used.
    let idle = queues
        .iter()
        .zip(&counts)
        .filter(|(queue, _)| !may_be_polled(queue))
        .filter(|(_, count)| **count <= whole / queues.len() as u64 / 100)
        .map(|(queue, _)| queue.index);
    Some(
        if whole >= TELLING_PACKETS * queues.len() as u64
            && case.is_busy(case.nic_counter(nic, "rx_packets"))
        {
            idle.collect()
        } else {
            CpuSet::default()
        },
    )
}

/// The CPUs that process a NIC's packets, and the highest softirq share among them.
fn working_cpus(case: &Case<'_>, nic: &Nic, idle: &CpuSet) -> (CpuSet, f64) {
    let of_queue = |queue: &&Queue| {
        let irq = queue.rx_irq.and_then(|irq| case.irq_cpu(irq));
        irq.into_iter()
            .chain(queue.rps_cpus.iter().flat_map(CpuSet::iter))
            .collect::<Vec<_>>()
    };
    let cpus: CpuSet = receive_queues(nic)
        .iter()
        .filter(|queue| !idle.contains(queue.index))
        .flat_map(of_queue)
        .collect();
    let softirq = cpus.iter().map(|cpu| case.softirq(cpu)).fold(0.0, f64::max);
    (cpus, softirq)
}

fn spreading<'a>(case: &Case<'a>) -> Result<impl Iterator<Item = &'a Nic> + use<'a>, String> {
    Ok(hardware(case)?.filter(|nic| receive_queues(nic).len() > 1))
}

pub static NO_PORTS: Rule = Rule {
    id: "hash-without-ports",
    when: "A NIC hashes UDP by address alone. It is a warning if UDP traffic leaves half of its \
           queues idle.",
    remedy: "`ethtool -N IF rx-flow-hash udp4 sdfn`, and the same for `udp6`.",
    why: "Clients that share an address, as behind a NAT or a tunnel or in a benchmark, all land \
          on one queue.",
    cost: "Fragments have no ports, so they may be reordered against whole datagrams.",
    applies_outside: true,
    check: no_ports,
};

fn no_ports(case: &Case<'_>, report: &mut Report) -> Checked {
    report.each(spreading(case)?, |nic, report| {
        let fields = need_of(
            nic.hash_fields
                .as_ref()
                .filter(|fields| fields.values().any(|letters| !letters.is_empty())),
            case,
            "hash fields",
            nic,
        )?;
        let flows: Vec<&str> = ["udp4", "udp6"]
            .into_iter()
            .filter(|flow| {
                fields
                    .get(*flow)
                    .is_some_and(|letters| letters.contains('s') && !letters.contains('f'))
            })
            .collect();
        if !flows.is_empty() {
            let (queues, idle) = (
                receive_queues(nic).len(),
                unused(case, nic).unwrap_or_default().len(),
            );
            let is_udp = case
                .counter("UdpInDatagrams")
                .zip(case.counter("UdpInErrors"))
                .map(|(read, lost)| read.saturating_add(lost))
                > case.counter("TcpInSegs");
            let is_harmful = is_udp && 2 * idle >= queues;
            let harm = if is_harmful {
                format!(", and {idle} of its {queues} queues got almost no traffic")
            } else {
                String::new()
            };
            let commands: Vec<String> = flows
                .iter()
                .map(|flow| {
                    format!(
                        "`ethtool -N {} rx-flow-hash {flow} sdfn`",
                        quoted(&nic.name)
                    )
                })
                .collect();
            let summary = format!(
                "{} hashes {} by address alone{harm}.",
                nic.name,
                flows.join(" and ")
            );
            report
                .find(
                    warning_if(is_harmful),
                    summary,
                    commands.join(" and ") + ".",
                )
                .about(&nic.name)
                .count("queues", queues)
                .count("idle_queues", idle);
        }
        Ok(())
    })
}

pub static IDLE: Rule = Rule {
    id: "idle-queues",
    when: "The RSS table leaves receive queues out, or queues get nothing while others are busy. \
           It is a warning if a busy queue's CPU is saturated.",
    remedy: "`ethtool -X IF default`. If the table is even, the traffic has too few flows.",
    why: "An idle queue's CPU takes none of the load.",
    cost: "Someone may have kept those queues free on purpose: for ntuple rules, or to stay on \
           one NUMA node.",
    applies_outside: true,
    check: idle,
};

fn idle(case: &Case<'_>, report: &mut Report) -> Checked {
    report.each(spreading(case)?, |nic, report| {
        idle_queues_of(case, nic, report)
    })
}

fn idle_queues_of(case: &Case<'_>, nic: &Nic, report: &mut Report) -> Checked {
    let (queues, measured) = (receive_queues(nic), unused(case, nic));
    need_of(
        (measured.is_some() || nic.rss_table.is_some()).then_some(()),
        case,
        "RSS table",
        nic,
    )?;
    let reserved: CpuSet = nic
        .flow_rules
        .iter()
        .flatten()
        .filter_map(|rule| Some(rule.queue? as usize))
        .collect();
    let could_serve = |index: &usize| *index < rss_limit(nic) && !reserved.contains(*index);
    let is_left_out = |index: &usize| {
        nic.rss_table
            .as_ref()
            .is_some_and(|table| !table.contains(index))
    };
    let left_out: CpuSet = queues
        .iter()
        .map(|queue| queue.index)
        .filter(could_serve)
        .filter(is_left_out)
        .collect();
    let measured = measured.unwrap_or_default();
    let starved: CpuSet = measured.iter().filter(could_serve).collect();
    let (_, softirq) = working_cpus(case, nic, &measured);

    let (name, count) = (&nic.name, queues.len());
    let (idle, summary, fix) = if !left_out.is_empty() {
        let summary = format!(
            "{name} has {count} receive queues, and its RSS table sends nothing to queue \
             {left_out}."
        );
        (
            left_out,
            summary,
            format!("`ethtool -X {} default`.", quoted(name)),
        )
    } else if 2 * starved.len() >= count || (softirq >= SATURATED && !starved.is_empty()) {
        let summary = format!(
            "{name} has {count} receive queues, and queue {starved} got almost no traffic."
        );
        let fix = "The traffic probably has too few flows. Have the clients use more source \
                   ports, or see `hash-without-ports`.";
        (starved, summary, fix.into())
    } else {
        return Ok(());
    };
    report
        .find(warning_if(softirq >= SATURATED), summary, fix)
        .about(name)
        .count("queues", count)
        .count("idle_queues", idle.len())
        .value("softirq", case.before.map(|_| softirq));
    Ok(())
}

pub static TOO_FEW: Rule = Rule {
    id: "more-cores-than-queues",
    when: "Every queue that a NIC can use has a CPU of its own, one of those is saturated, and \
           other CPUs have no share of the work.",
    remedy: "More channels if the NIC has them, and otherwise RPS to the spare CPUs of the same \
             node.",
    why: "The queues' CPUs are the limit, while the others can't help.",
    cost: "Changing the channels interrupts traffic, and may reset the IRQs' CPUs. RPS adds a \
           hand-over to each packet. If the server has one socket, more CPUs will fight over it \
           and throughput can collapse: give it SO_REUSEPORT too.",
    applies_outside: true,
    check: too_few,
};

fn rps_commands(case: &Case<'_>, nic: &Nic, idle: &CpuSet, spare: &CpuSet) -> String {
    let (queues, receiving): (Vec<usize>, Vec<usize>) = receive_queues(nic)
        .iter()
        .filter(|queue| !idle.contains(queue.index))
        .filter_map(|queue| Some((queue.index, case.irq_cpu(queue.rx_irq?)?)))
        .unzip();
    let pairs = queues
        .into_iter()
        .zip(receive_groups(case.now, &receiving, spare.iter()))
        .filter(|(_, cpus)| cpus.len() > 1)
        .map(|(queue, cpus)| format!("{queue}:{}", CpuSet::from_iter(cpus).mask()))
        .collect::<Vec<_>>();
    if pairs.is_empty() {
        return "Move half of its IRQs to the other node, and then give each queue RPS within its \
                own node."
            .into();
    }
    format!(
        "`for p in {}; do echo ${{p#*:}} > /sys/class/net/{}/queues/rx-${{p%:*}}/rps_cpus; done`.",
        pairs.join(" "),
        quoted(&nic.name)
    )
}

fn too_few(case: &Case<'_>, report: &mut Report) -> Checked {
    super::need_two(case).and_then(|_| {
        need(
            case.loads.values().find_map(|load| load.softirq),
            case.now,
            "CPU times",
        )
    })?;
    report.each(super::busy_hardware(case)?, |nic, report| {
        let irqs = need_of(case.receive_irqs(nic), case, "IRQ placement", nic)?;
        let idle = unused(case, nic).unwrap_or_default();
        let (cpus, softirq) = working_cpus(case, nic, &idle);
        let used = receive_queues(nic).len() - idle.len();
        let spare: CpuSet = case
            .now
            .cpus
            .iter()
            .filter(|cpu| {
                !cpus.contains(cpu.id)
                    && cpu.is_isolated != Some(true)
                    && case.softirq(cpu.id) < 0.3
            })
            .map(|cpu| cpu.id)
            .collect();
        // Stacked IRQs, and queues that could be used, have cheaper cures.
        let is_spread =
            cpus.len() >= used.min(irqs.len()) && idle.iter().all(|index| index >= rss_limit(nic));
        if softirq >= SATURATED && is_spread && !spare.is_empty() {
            let most = nic
                .channels
                .as_ref()
                .and_then(|channels| channels.get("max_combined"))
                .map_or(0, |&most| most as usize)
                .min(rss_limit(nic));
            let fix = match most > used {
                true => format!(
                    "`ethtool -L {} combined {}`, then spread the IRQs.",
                    quoted(&nic.name),
                    most.min(cpus.len() + spare.len())
                ),
                false => rps_commands(case, nic, &idle, &spare),
            };
            let summary = format!(
                "{} feeds {} from {}, at up to {} in softirqs. CPU {spare} could help.",
                nic.name,
                some(cpus.len(), "CPU"),
                some(used, "queue"),
                percent(softirq)
            );
            report
                .find(critical_if(true), summary, fix)
                .about(&nic.name)
                .count("queues", used)
                .count("spare_cpus", spare.len())
                .value("softirq", softirq);
        }
        Ok(())
    })
}

pub static NO_XPS: Rule = Rule {
    id: "xps-missing",
    when: "A NIC has several transmit queues, and none is tied to a CPU. It is a warning if the \
           profile has 5% in the qdisc lock.",
    remedy: "Give each CPU its own transmit queue, in `xps_cpus`.",
    why: "Any CPU then sends on any queue, and they wait for each other's lock. On 20 cores that \
          has cost four fifths of the throughput.",
    cost: "A flow whose thread moves may change its queue.",
    applies_outside: true,
    check: no_xps,
};

fn no_xps(case: &Case<'_>, report: &mut Report) -> Checked {
    report.each(
        hardware(case)?.filter(|_| case.now.cpus.len() > 1),
        |nic, report| {
            let queues: Vec<&Queue> = nic.queues.iter().filter(|queue| queue.has_tx).collect();
            if queues.len() < 2 {
                return Ok(());
            }
            let masks: Vec<&CpuSet> = need_of(
                queues.iter().map(|queue| queue.xps_cpus.as_ref()).collect(),
                case,
                "XPS masks",
                nic,
            )?;
            if masks.iter().all(|cpus| cpus.is_empty()) {
                let pairs: Vec<String> = queues
                    .iter()
                    .zip(transmit_cpus(&case.now.cpus, queues.len()))
                    .filter(|(_, cpus)| !cpus.is_empty())
                    .map(|(queue, cpus)| format!("{}:{}", queue.index, cpus.mask()))
                    .collect();
                let fix = format!(
                    "`for p in {}; do echo ${{p#*:}} > \
                     /sys/class/net/{}/queues/tx-${{p%:*}}/xps_cpus; done`.",
                    pairs.join(" "),
                    quoted(&nic.name)
                );
                let (lock, summary) = (
                    case.profiled("qdisc_lock"),
                    format!(
                        "None of the {} transmit queues of {} is tied to a CPU.",
                        queues.len(),
                        nic.name
                    ),
                );
                report
                    .find(warning_if(lock >= Some(0.05)), summary, fix)
                    .about(&nic.name)
                    .count("queues", queues.len())
                    .value("qdisc_lock_share", lock);
            }
            Ok(())
        },
    )
}

pub static HALF_RFS: Rule = Rule {
    id: "rfs-half-configured",
    when: "Only one of `net.core.rps_sock_flow_entries` and the queues' `rps_flow_cnt` is set.",
    remedy: "Set both, or neither.",
    why: "RFS needs both tables. With one it steers nothing, and the global one is still written \
          on every receive.",
    cost: "RFS helps only connected sockets, and adds about 2 µs where it hands a packet over.",
    applies_outside: true,
    check: half_rfs,
};

fn half_rfs(case: &Case<'_>, report: &mut Report) -> Checked {
    let flows = |nic: &Nic| nic.queues.iter().filter_map(|queue| queue.rfs_flows).max();
    let (with, without): (Vec<&Nic>, Vec<&Nic>) = interfaces(case)?
        .filter(|nic| flows(nic).is_some())
        .partition(|nic| flows(nic) > Some(0));
    need(
        (with.len() + without.len() > 0).then_some(()),
        case.now,
        "RFS settings",
    )?;
    let global = need(
        case.now.sysctls.get("net.core.rps_sock_flow_entries"),
        case.now,
        "net.core.rps_sock_flow_entries",
    )?;
    let names = |nics: &[&Nic]| {
        few(
            &nics.iter().map(|nic| nic.name.clone()).collect::<Vec<_>>(),
            ", ",
        )
    };
    let hardware: Vec<&Nic> = without
        .into_iter()
        .filter(|nic| nic.kind.is_none())
        .collect();
    let (summary, fix) = match (global, &with[..], hardware.first()) {
        (0, [_, ..], _) => (
            format!(
                "The queues of {} have RFS tables, but the global one is off.",
                names(&with)
            ),
            "`sysctl -w net.core.rps_sock_flow_entries=32768`.".into(),
        ),
        (1.., [], Some(nic)) => (
            format!(
                "The global RFS table is on, but no queue of {} has one.",
                names(&hardware)
            ),
            format!(
                "`echo {} | tee /sys/class/net/{}/queues/rx-*/rps_flow_cnt`, or `sysctl -w \
                 net.core.rps_sock_flow_entries=0`.",
                (global / receive_queues(nic).len().max(1) as u64).max(1),
                quoted(&nic.name)
            ),
        ),
        _ => return Ok(()),
    };
    report
        .find(warning_if(false), summary, fix)
        .count("rps_sock_flow_entries", *global)
        .count("interfaces_with_tables", with.len());
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info, Warning};

    use super::super::fixture::Host;
    use super::*;

    #[test]
    fn hash_without_ports() {
        let mut host = Host::healthy();
        host.now.nics[0]
            .hash_fields
            .as_mut()
            .unwrap()
            .insert("udp4".into(), "sd".into());
        host.only("hash-without-ports", Info);
        assert_eq!(
            host.use_queues(0..1)
                .finding("hash-without-ports", Warning)
                .evidence["idle_queues"],
            3.into()
        );
    }

    #[test]
    fn idle_queues() {
        let mut host = Host::healthy();
        host.now.nics[0].rss_table = Some(vec![0, 1, 0, 1]);
        assert!(host.only("idle-queues", Info).summary.contains("queue 2-3"));
        host.use_queues(0..2)
            .load(0..2, 0.95, 0.0)
            .finding("idle-queues", Warning);
        assert!(
            host.doctor()
                .checks_passed
                .contains(&"more-cores-than-queues".into())
        );
    }

    #[test]
    fn more_cores_than_queues() {
        assert_eq!(
            Host::healthy()
                .load(0..4, 0.95, 0.0)
                .finding("more-cores-than-queues", Critical)
                .evidence["spare_cpus"],
            4.into()
        );
    }

    #[test]
    fn xps_missing() {
        let mut host = Host::healthy();
        host.now.nics[0]
            .queues
            .iter_mut()
            .for_each(|queue| queue.xps_cpus = Some(CpuSet::default()));
        assert!(
            host.only("xps-missing", Info)
                .fix
                .contains("0:11 1:22 2:44 3:88;")
        );
        host.profile("qdisc_lock", 0.4).only("xps-missing", Warning);
    }

    #[test]
    fn rfs_half_configured() {
        let mut host = Host::healthy();
        host.now.nics[0].queues[0].rfs_flows = Some(4096);
        host.only("rfs-half-configured", Info);
        host.now
            .sysctls
            .insert("net.core.rps_sock_flow_entries".into(), 32_768);
        host.assert_calm();
        host.now.nics[0].queues[0].rfs_flows = Some(0);
        host.only("rfs-half-configured", Info);
    }
}
