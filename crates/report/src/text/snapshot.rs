//! The outline of a snapshot. Its JSON has the rest.

use std::collections::BTreeMap;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Nic, Snapshot, Socket, Values};
use shortwire_model::units::show_count;

use super::{INDENT, fact, labelled, quantity, table, wrap};

const MOST_ROWS: usize = 64;

fn list(label: &str, parts: Vec<String>) -> Vec<String> {
    if parts.is_empty() {
        Vec::new()
    } else {
        labelled(label, parts.join(", "))
    }
}

fn cpus(host: &Snapshot) -> Vec<String> {
    let set = |keep: &dyn Fn(&shortwire_model::snapshot::Cpu) -> bool| {
        host.cpus
            .iter()
            .filter(|cpu| keep(cpu))
            .map(|cpu| cpu.id)
            .collect::<CpuSet>()
    };
    let mut parts = vec![format!("{} online ({})", host.cpus.len(), set(&|_| true))];
    let nodes: CpuSet = host.cpus.iter().filter_map(|cpu| cpu.node).collect();
    parts.extend(
        nodes
            .iter()
            .filter(|_| nodes.len() > 1)
            .map(|node| format!("node {node} has {}", set(&|cpu| cpu.node == Some(node)))),
    );
    let first = host.cpus.first();
    parts.extend(
        first
            .and_then(|cpu| cpu.siblings.as_ref())
            .map(|siblings| format!("{} to a core", quantity(siblings.len(), "thread"))),
    );
    for (name, cpus) in [
        ("isolated", Some(set(&|cpu| cpu.is_isolated == Some(true)))),
        ("offline", host.offline_cpus.clone()),
    ] {
        parts.extend(
            cpus.filter(|cpus| !cpus.is_empty())
                .map(|cpus| format!("{cpus} {name}")),
        );
    }
    parts.extend(
        first
            .and_then(|cpu| cpu.governor.as_ref())
            .map(|governor| format!("governor {governor}")),
    );
    list("CPUs", parts)
}

fn rows(rows: Vec<Vec<String>>) -> Vec<String> {
    let more =
        (rows.len() > MOST_ROWS + 1).then(|| format!("and {} more", rows.len() - MOST_ROWS - 1));
    table(&rows[..rows.len().min(MOST_ROWS + 1)])
        .into_iter()
        .chain(more)
        .map(|line| format!("  {line}"))
        .collect()
}

fn queues(host: &Snapshot, nic: &Nic) -> Vec<String> {
    let show = |value: Option<String>| value.filter(|text| !text.is_empty()).unwrap_or("-".into());
    let cpus = |cpus: Option<&CpuSet>| show(cpus.map(CpuSet::to_string));
    let row = |queue: &shortwire_model::snapshot::Queue| {
        let aimed = queue.rx_irq.and_then(|irq| host.irq(irq)?.cpus());
        let [rx_irq, tx_irq] =
            [queue.rx_irq, queue.tx_irq].map(|irq| show(irq.map(|irq| irq.to_string())));
        let [received, sent] =
            [queue.rx_packets, queue.tx_packets].map(|count| show(count.map(show_count)));
        vec![
            queue.index.to_string(),
            rx_irq,
            cpus(aimed),
            tx_irq,
            received,
            sent,
            cpus(queue.rps_cpus.as_ref()),
            cpus(queue.xps_cpus.as_ref()),
        ]
    };
    let headings = [
        "Queue", "RX IRQ", "on CPU", "TX IRQ", "Received", "Sent", "RPS", "XPS",
    ]
    .map(String::from)
    .to_vec();
    if nic.kind.is_some() || nic.queues.is_empty() {
        Vec::new()
    } else {
        rows(
            [headings]
                .into_iter()
                .chain(nic.queues.iter().map(row))
                .collect(),
        )
    }
}

fn nic(host: &Snapshot, nic: &Nic) -> Vec<String> {
    let value = |values: &Option<Values>, name: &str| values.as_ref()?.get(name).copied();
    let parts = [
        nic.kind.clone().or(nic.driver.clone()),
        nic.bus_address.clone(),
        nic.is_up.filter(|is_up| !is_up).map(|_| "down".into()),
        (!nic.lower.is_empty()).then(|| format!("over {}", nic.lower.join(" "))),
        nic.node.map(|node| format!("node {node}")),
        nic.speed_bits_per_s
            .map(|speed| format!("{} Gbit/s", speed as f64 / 1e9)),
        nic.pcie.as_ref().map(|link| {
            format!(
                "PCIe x{} at {} GT/s",
                link.lanes,
                link.transfers_per_s / 1e9
            )
        }),
        value(&nic.rings, "rx")
            .zip(value(&nic.rings, "max_rx"))
            .map(|(size, most)| format!("RX ring {size} of {most}")),
        value(&nic.coalescing, "rx_usecs").map(|usecs| format!("rx-usecs {usecs}")),
        nic.offload("rx-gro")
            .map(|is_on| format!("GRO {}", if is_on { "on" } else { "off" })),
        nic.rss_table.as_ref().map(|table| {
            format!(
                "RSS to queues {}",
                table.iter().copied().collect::<CpuSet>()
            )
        }),
        nic.hash_fields
            .as_ref()
            .and_then(|fields| fields.get("udp4"))
            .filter(|letters| !letters.is_empty())
            .map(|letters| format!("UDP hash {letters}")),
        nic.flow_rules
            .as_ref()
            .filter(|rules| !rules.is_empty())
            .map(|rules| quantity(rules.len(), "ntuple rule")),
        nic.qdiscs
            .iter()
            .flatten()
            .find(|qdisc| qdisc.is_root)
            .map(|qdisc| format!("qdisc {}", qdisc.kind)),
    ];
    let drops = nic
        .driver_drops
        .iter()
        .map(|(name, &count)| format!("{} lost so far ({name})", show_count(count)));
    let parts: Vec<String> = parts.into_iter().flatten().chain(drops).collect();
    [
        labelled(&format!("{} ", nic.name), parts.join(", ")),
        queues(host, nic),
    ]
    .concat()
}

fn listeners(host: &Snapshot) -> Vec<String> {
    let mut groups: BTreeMap<String, Vec<&Socket>> = BTreeMap::new();
    for socket in host
        .sockets
        .iter()
        .flatten()
        .filter(|socket| !socket.is_connected)
    {
        let address = socket
            .address
            .map(|address| address.to_string())
            .unwrap_or_default();
        groups
            .entry(format!(
                "{} {address}",
                socket.transport.to_string().to_uppercase()
            ))
            .or_default()
            .push(socket);
    }
    let row = |(name, sockets): (String, Vec<&Socket>)| {
        let owner = sockets[0]
            .owners
            .last()
            .and_then(|&pid| host.process(pid))
            .map_or("-".into(), |process| {
                format!("{} ({})", super::printable(&process.name), process.pid)
            });
        let drops = sockets
            .iter()
            .filter_map(|socket| socket.drops)
            .reduce(u64::saturating_add);
        vec![
            name,
            sockets.len().to_string(),
            drops.map_or("-".into(), show_count),
            owner,
        ]
    };
    let headings = ["Listener", "Sockets", "Drops", "Process"]
        .map(String::from)
        .to_vec();
    if groups.is_empty() {
        Vec::new()
    } else {
        [
            vec![String::new()],
            rows(
                [headings]
                    .into_iter()
                    .chain(groups.into_iter().map(row))
                    .collect(),
            ),
        ]
        .concat()
    }
}

pub fn lines(host: &Snapshot) -> Vec<String> {
    let about = [
        host.hostname.clone(),
        host.kernel.as_ref().map(|kernel| format!("Linux {kernel}")),
        host.taken_at.clone(),
    ];
    let mut lines = [
        list("Host", about.into_iter().flatten().collect()),
        cpus(host),
    ]
    .concat();
    let services = [
        host.firewall.as_ref().map(|firewall| {
            quantity(
                firewall
                    .chains
                    .iter()
                    .fold(0, |sum: usize, chain| sum.saturating_add(chain.rules)),
                "nftables rule",
            )
        }),
        host.conntrack
            .as_ref()
            .and_then(|table| table.entries)
            .map(|entries| format!("{} conntrack entries", show_count(entries))),
        host.audit
            .as_ref()
            .map(|audit| format!("audit {}", if audit.is_enabled { "on" } else { "off" })),
        host.runs_irqbalance.map(|runs| {
            if runs {
                "irqbalance runs"
            } else {
                "no irqbalance"
            }
            .into()
        }),
    ];
    lines.extend(list("System", services.into_iter().flatten().collect()));
    lines.push(String::new());
    lines.extend(host.nics.iter().flat_map(|one| nic(host, one)));
    if let Some(outer) = &host.outer {
        lines.extend(
            [String::new(), "On the host:".into()]
                .into_iter()
                .chain(outer.nics.iter().flat_map(|one| nic(outer, one))),
        );
    }
    lines.extend(listeners(host));
    let mut absent: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    host.absent
        .iter()
        .for_each(|gap| absent.entry(&gap.reason).or_default().push(&gap.what));
    lines.extend((!absent.is_empty()).then(String::new));
    for (index, (reason, what)) in absent.into_iter().enumerate() {
        lines.extend(wrap(
            &fact(
                if index == 0 { "Absent" } else { "" },
                format!("{} ({reason})", what.join(", ")),
            ),
            INDENT,
        ));
    }
    lines
}
