//! How packets are spread over a NIC's queues, and from there over CPUs.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Severity;
use shortwire_model::snapshot::{Nic, Queue};

use super::{
    Checked, Report, Rule, SATURATED, busy_hardware, first_few, hardware, interfaces, missing,
    missing_of, need, need_of, need_two, percent, plural, quoted, reaches, warning_if,
};
use crate::delta::{HostDelta, total};
use crate::placement::{receive_groups, rss_limit, transmit_cpus};

/// With fewer packets than this for each queue, an empty one may be chance.
const TELLING_PACKETS: u64 = 100;

fn receive_queues(nic: &Nic) -> Vec<&Queue> {
    nic.queues.iter().filter(|queue| queue.has_rx).collect()
}

/// The receive queues that got almost nothing. Where a queue doesn't count its packets, its
/// interrupts stand in for them. Empty if there was too little traffic to tell.
fn unused(delta: &HostDelta<'_>, nic: &Nic) -> Option<CpuSet> {
    let queues = receive_queues(nic);
    let mut counts = Vec::new();
    for queue in &queues {
        let packets = delta.queue_received(nic, queue);
        counts.push(packets.or_else(|| delta.interrupts(queue.rx_irq?))?);
    }
    let all = total(counts.iter().copied());
    let is_busy = delta.is_busy(delta.nic_counter(nic, "rx_packets"));
    if all < TELLING_PACKETS * queues.len() as u64 || !is_busy {
        return Some(CpuSet::default());
    }
    // A queue that is polled without a pause raises almost no interrupts.
    let may_be_polled = |queue: &Queue| {
        let cpu = queue.rx_irq.and_then(|irq| delta.irq_cpu(irq));
        delta.queue_received(nic, queue).is_none()
            && cpu.is_some_and(|cpu| delta.softirq(cpu) >= SATURATED)
    };
    let mut idle = Vec::new();
    for (queue, count) in queues.iter().zip(counts) {
        // A stray ARP or SSH packet doesn't make a queue used.
        let mean = all / queues.len() as u64;
        if count <= mean / 100 && !may_be_polled(queue) {
            idle.push(queue.index);
        }
    }
    Some(CpuSet::from_iter(idle))
}

/// The CPUs that process a NIC's packets, and the highest softirq share among them.
fn working_cpus(delta: &HostDelta<'_>, nic: &Nic, idle: &CpuSet) -> (CpuSet, f64) {
    let mut cpus = Vec::new();
    for queue in receive_queues(nic) {
        if idle.contains(queue.index) {
            continue;
        }
        cpus.extend(queue.rx_irq.and_then(|irq| delta.irq_cpu(irq)));
        cpus.extend(queue.rps_cpus.iter().flat_map(CpuSet::iter));
    }
    let cpus = CpuSet::from_iter(cpus);
    let softirq = cpus
        .iter()
        .map(|cpu| delta.softirq(cpu))
        .fold(0.0, f64::max);
    (cpus, softirq)
}

fn multiqueue_nics<'a>(
    delta: &HostDelta<'a>,
) -> Result<impl Iterator<Item = &'a Nic> + use<'a>, String> {
    Ok(hardware(delta)?.filter(|nic| receive_queues(nic).len() > 1))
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

fn no_ports(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    report.for_each_nic(multiqueue_nics(delta)?, |nic, report| {
        no_ports_on(delta, nic, report)
    })
}

/// Whether more UDP came in than TCP.
fn is_mostly_udp(delta: &HostDelta<'_>) -> bool {
    let (Some(read), Some(lost)) = (
        delta.counter("UdpInDatagrams"),
        delta.counter("UdpInErrors"),
    ) else {
        return false;
    };
    delta
        .counter("TcpInSegs")
        .is_none_or(|tcp| read.saturating_add(lost) > tcp)
}

fn no_ports_on(delta: &HostDelta<'_>, nic: &Nic, report: &mut Report) -> Checked {
    let fields = need_of(nic.hash_fields.as_ref(), delta, "hash fields", nic)?;
    if fields.values().all(String::is_empty) {
        return Err(missing_of(delta, "hash fields", nic));
    }
    // In ethtool's letters, `s` is the source address and `f` the source port.
    let lacks_ports = |flow: &&str| {
        fields
            .get(*flow)
            .is_some_and(|letters| letters.contains('s') && !letters.contains('f'))
    };
    let flows: Vec<&str> = ["udp4", "udp6"].into_iter().filter(lacks_ports).collect();
    if flows.is_empty() {
        return Ok(());
    }

    let queues = receive_queues(nic).len();
    let idle = unused(delta, nic).unwrap_or_default().len();
    let is_harmful = is_mostly_udp(delta) && 2 * idle >= queues;
    let harm = if is_harmful {
        format!(", and {idle} of its {queues} queues got almost no traffic")
    } else {
        String::new()
    };
    let summary = format!(
        "{} hashes {} by address alone{harm}.",
        nic.name,
        flows.join(" and ")
    );
    let name = quoted(&nic.name);
    let commands: Vec<String> = flows
        .iter()
        .map(|flow| format!("`ethtool -N {name} rx-flow-hash {flow} sdfn`"))
        .collect();
    let fix = commands.join(" and ") + ".";
    report
        .add_finding(warning_if(is_harmful), summary, fix)
        .about(&nic.name)
        .count("queues", queues)
        .count("idle_queues", idle);
    Ok(())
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

fn idle(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    report.for_each_nic(multiqueue_nics(delta)?, |nic, report| {
        idle_queues_of(delta, nic, report)
    })
}

fn idle_queues_of(delta: &HostDelta<'_>, nic: &Nic, report: &mut Report) -> Checked {
    let queues = receive_queues(nic);
    let measured = unused(delta, nic);
    if measured.is_none() && nic.rss_table.is_none() {
        return Err(missing_of(delta, "RSS table", nic));
    }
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
    let (_, softirq) = working_cpus(delta, nic, &measured);

    let name = &nic.name;
    let count = queues.len();
    let (idle, summary, fix) = if !left_out.is_empty() {
        let summary = format!(
            "{name} has {count} receive queues, and its RSS table sends nothing to queue \
             {left_out}."
        );
        let fix = format!("`ethtool -X {} default`.", quoted(name));
        (left_out, summary, fix)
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
        .add_finding(warning_if(softirq >= SATURATED), summary, fix)
        .about(name)
        .count("queues", count)
        .count("idle_queues", idle.len())
        .value("softirq", delta.before.map(|_| softirq));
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

fn rps_commands(delta: &HostDelta<'_>, nic: &Nic, idle: &CpuSet, spare: &CpuSet) -> String {
    let (queues, receiving): (Vec<usize>, Vec<usize>) = receive_queues(nic)
        .iter()
        .filter(|queue| !idle.contains(queue.index))
        .filter_map(|queue| Some((queue.index, delta.irq_cpu(queue.rx_irq?)?)))
        .unzip();
    let pairs = queues
        .into_iter()
        .zip(receive_groups(delta.now, &receiving, spare.iter()))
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

fn too_few(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    let any_softirq = delta.loads.values().find_map(|load| load.softirq);
    need(any_softirq, delta.now, "CPU times")?;
    report.for_each_nic(busy_hardware(delta)?, |nic, report| {
        too_few_on(delta, nic, report)
    })
}

/// The most channels that the NIC can have and RSS can use, or 0 if that is unknown.
fn most_channels(nic: &Nic) -> usize {
    let most = nic
        .channels
        .as_ref()
        .and_then(|channels| channels.get("max_combined"));
    most.map_or(0, |&most| most as usize).min(rss_limit(nic))
}

fn too_few_on(delta: &HostDelta<'_>, nic: &Nic, report: &mut Report) -> Checked {
    let irqs = need_of(delta.receive_irqs(nic), delta, "IRQ placement", nic)?;
    let idle = unused(delta, nic).unwrap_or_default();
    let (cpus, softirq) = working_cpus(delta, nic, &idle);
    let used = receive_queues(nic).len() - idle.len();
    let spare: CpuSet = delta
        .now
        .cpus
        .iter()
        .filter(|cpu| {
            !cpus.contains(cpu.id) && cpu.is_isolated != Some(true) && delta.softirq(cpu.id) < 0.3
        })
        .map(|cpu| cpu.id)
        .collect();
    // Stacked IRQs, and queues that could be used, have cheaper cures.
    let is_spread =
        cpus.len() >= used.min(irqs.len()) && idle.iter().all(|index| index >= rss_limit(nic));
    let needs_more_cpus = softirq >= SATURATED && is_spread && !spare.is_empty();
    if !needs_more_cpus {
        return Ok(());
    }

    let most = most_channels(nic);
    let fix = if most > used {
        format!(
            "`ethtool -L {} combined {}`, then spread the IRQs.",
            quoted(&nic.name),
            most.min(cpus.len() + spare.len())
        )
    } else {
        rps_commands(delta, nic, &idle, &spare)
    };
    let summary = format!(
        "{} feeds {} from {}, at up to {} in softirqs. CPU {spare} could help.",
        nic.name,
        plural(cpus.len(), "CPU"),
        plural(used, "queue"),
        percent(softirq)
    );
    report
        .add_finding(Severity::Critical, summary, fix)
        .about(&nic.name)
        .count("queues", used)
        .count("spare_cpus", spare.len())
        .value("softirq", softirq);
    Ok(())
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

fn no_xps(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    report.for_each_nic(hardware(delta)?, |nic, report| {
        no_xps_on(delta, nic, report)
    })
}

fn no_xps_on(delta: &HostDelta<'_>, nic: &Nic, report: &mut Report) -> Checked {
    let queues: Vec<&Queue> = nic.queues.iter().filter(|queue| queue.has_tx).collect();
    if queues.len() < 2 || delta.now.cpus.len() < 2 {
        return Ok(());
    }
    let masks = queues.iter().map(|queue| queue.xps_cpus.as_ref()).collect();
    let masks: Vec<&CpuSet> = need_of(masks, delta, "XPS masks", nic)?;
    if masks.iter().any(|cpus| !cpus.is_empty()) {
        return Ok(());
    }

    let pairs: Vec<String> = queues
        .iter()
        .zip(transmit_cpus(&delta.now.cpus, queues.len()))
        .filter(|(_, cpus)| !cpus.is_empty())
        .map(|(queue, cpus)| format!("{}:{}", queue.index, cpus.mask()))
        .collect();
    let fix = format!(
        "`for p in {}; do echo ${{p#*:}} > /sys/class/net/{}/queues/tx-${{p%:*}}/xps_cpus; done`.",
        pairs.join(" "),
        quoted(&nic.name)
    );
    let summary = format!(
        "None of the {} transmit queues of {} is tied to a CPU.",
        queues.len(),
        nic.name
    );
    let lock = delta.profiled("qdisc_lock");
    report
        .add_finding(warning_if(reaches(lock, 0.05)), summary, fix)
        .about(&nic.name)
        .count("queues", queues.len())
        .value("qdisc_lock_share", lock);
    Ok(())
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

fn half_rfs(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let flows = |nic: &Nic| nic.queues.iter().filter_map(|queue| queue.rfs_flows).max();
    let (with, without): (Vec<&Nic>, Vec<&Nic>) = interfaces(delta)?
        .filter(|nic| flows(nic).is_some())
        .partition(|nic| flows(nic) != Some(0));
    if with.is_empty() && without.is_empty() {
        return Err(missing(delta.now, "RFS settings"));
    }
    let global = need(
        delta.now.sysctls.get("net.core.rps_sock_flow_entries"),
        delta.now,
        "net.core.rps_sock_flow_entries",
    )?;
    let names = |nics: &[&Nic]| {
        let names: Vec<String> = nics.iter().map(|nic| nic.name.clone()).collect();
        first_few(&names, ", ")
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
        .add_finding(Severity::Info, summary, fix)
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
