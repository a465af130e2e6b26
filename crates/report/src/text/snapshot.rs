//! The outline of a snapshot. Its JSON has the rest.

use std::collections::BTreeMap;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Cpu, Nic, Snapshot, Socket, Values};
use shortwire_model::units::show_count;

use super::{headings, labelled, labelled_list, quantity, table};

const MOST_ROWS: usize = 64;

fn list(label: &str, parts: Vec<String>) -> Vec<String> {
    if parts.is_empty() {
        Vec::new()
    } else {
        labelled(label, parts.join(", "))
    }
}

fn cpus_where(host: &Snapshot, keep: impl Fn(&Cpu) -> bool) -> CpuSet {
    host.cpus
        .iter()
        .filter(|cpu| keep(cpu))
        .map(|cpu| cpu.id)
        .collect()
}

fn cpus(host: &Snapshot) -> Vec<String> {
    let online = cpus_where(host, |_| true);
    let mut parts = vec![format!("{} online ({online})", host.cpus.len())];
    let nodes: CpuSet = host.cpus.iter().filter_map(|cpu| cpu.node).collect();
    if nodes.len() > 1 {
        for node in nodes.iter() {
            let cpus = cpus_where(host, |cpu| cpu.node == Some(node));
            parts.push(format!("node {node} has {cpus}"));
        }
    }
    let first = host.cpus.first();
    if let Some(siblings) = first.and_then(|cpu| cpu.siblings.as_ref()) {
        parts.push(format!("{} to a core", quantity(siblings.len(), "thread")));
    }
    let isolated = cpus_where(host, |cpu| cpu.is_isolated == Some(true));
    if !isolated.is_empty() {
        parts.push(format!("{isolated} isolated"));
    }
    if let Some(offline) = &host.offline_cpus
        && !offline.is_empty()
    {
        parts.push(format!("{offline} offline"));
    }
    if let Some(governor) = first.and_then(|cpu| cpu.governor.as_ref()) {
        parts.push(format!("governor {governor}"));
    }
    list("CPUs", parts)
}

/// An indented table of the headings and at most `MOST_ROWS` rows.
fn short_table(rows: &[Vec<String>]) -> Vec<String> {
    let (shown, hidden) = rows.split_at(rows.len().min(MOST_ROWS + 1));
    let mut lines = table(shown);
    if !hidden.is_empty() {
        lines.push(format!("and {} more", hidden.len()));
    }
    lines.iter().map(|line| format!("  {line}")).collect()
}

fn queues(host: &Snapshot, nic: &Nic) -> Vec<String> {
    if nic.kind.is_some() || nic.queues.is_empty() {
        return Vec::new();
    }
    let show = |value: Option<String>| value.filter(|text| !text.is_empty()).unwrap_or("-".into());
    let cpus = |cpus: Option<&CpuSet>| show(cpus.map(CpuSet::to_string));
    let mut rows = vec![headings(&[
        "Queue", "RX IRQ", "on CPU", "TX IRQ", "Received", "Sent", "RPS", "XPS",
    ])];
    for queue in &nic.queues {
        let affinity = queue.rx_irq.and_then(|irq| host.irq(irq)?.cpus());
        rows.push(vec![
            queue.index.to_string(),
            show(queue.rx_irq.map(|irq| irq.to_string())),
            cpus(affinity),
            show(queue.tx_irq.map(|irq| irq.to_string())),
            show(queue.rx_packets.map(show_count)),
            show(queue.tx_packets.map(show_count)),
            cpus(queue.rps_cpus.as_ref()),
            cpus(queue.xps_cpus.as_ref()),
        ]);
    }
    short_table(&rows)
}

fn nic_device(nic: &Nic) -> Vec<String> {
    let mut parts = Vec::new();
    parts.extend(nic.kind.clone().or(nic.driver.clone()));
    parts.extend(nic.bus_address.clone());
    if nic.is_up == Some(false) {
        parts.push("down".into());
    }
    if !nic.lower.is_empty() {
        parts.push(format!("over {}", nic.lower.join(" ")));
    }
    if let Some(node) = nic.node {
        parts.push(format!("node {node}"));
    }
    if let Some(speed) = nic.speed_bits_per_s {
        parts.push(format!("{} Gbit/s", speed as f64 / 1e9));
    }
    if let Some(link) = &nic.pcie {
        let gigatransfers = link.transfers_per_s / 1e9;
        parts.push(format!("PCIe x{} at {gigatransfers} GT/s", link.lanes));
    }
    parts
}

fn nic_settings(nic: &Nic) -> Vec<String> {
    let value = |values: &Option<Values>, name: &str| values.as_ref()?.get(name).copied();
    let mut parts = Vec::new();
    if let (Some(size), Some(most)) = (value(&nic.rings, "rx"), value(&nic.rings, "max_rx")) {
        parts.push(format!("RX ring {size} of {most}"));
    }
    if let Some(usecs) = value(&nic.coalescing, "rx_usecs") {
        parts.push(format!("rx-usecs {usecs}"));
    }
    if let Some(is_on) = nic.offload("rx-gro") {
        parts.push(format!("GRO {}", if is_on { "on" } else { "off" }));
    }
    if let Some(table) = &nic.rss_table {
        let queues: CpuSet = table.iter().copied().collect();
        parts.push(format!("RSS to queues {queues}"));
    }
    if let Some(fields) = &nic.hash_fields
        && let Some(letters) = fields.get("udp4")
        && !letters.is_empty()
    {
        parts.push(format!("UDP hash {letters}"));
    }
    if let Some(rules) = &nic.flow_rules
        && !rules.is_empty()
    {
        parts.push(quantity(rules.len(), "ntuple rule"));
    }
    if let Some(root) = nic.qdiscs.iter().flatten().find(|qdisc| qdisc.is_root) {
        parts.push(format!("qdisc {}", root.kind));
    }
    parts
}

fn nics(host: &Snapshot) -> Vec<String> {
    let mut lines = Vec::new();
    for nic in &host.nics {
        let mut parts = nic_device(nic);
        parts.extend(nic_settings(nic));
        for (name, &count) in &nic.driver_drops {
            parts.push(format!("{} lost so far ({name})", show_count(count)));
        }
        lines.extend(labelled(&format!("{} ", nic.name), parts.join(", ")));
        lines.extend(queues(host, nic));
    }
    lines
}

fn listeners(host: &Snapshot) -> Vec<String> {
    let mut groups: BTreeMap<String, Vec<&Socket>> = BTreeMap::new();
    for socket in host.sockets.iter().flatten() {
        if socket.is_connected {
            continue;
        }
        let transport = socket.transport.to_string().to_uppercase();
        let address = socket.address.map(|address| address.to_string());
        let name = format!("{transport} {}", address.unwrap_or_default());
        groups.entry(name).or_default().push(socket);
    }
    if groups.is_empty() {
        return Vec::new();
    }
    let mut rows = vec![headings(&["Listener", "Sockets", "Drops", "Process"])];
    for (name, sockets) in groups {
        let owner = match sockets[0].owners.last().and_then(|&pid| host.process(pid)) {
            Some(process) => format!("{} ({})", super::printable(&process.name), process.pid),
            None => "-".into(),
        };
        let drops = sockets
            .iter()
            .filter_map(|socket| socket.drops)
            .reduce(u64::saturating_add);
        let drops = drops.map_or("-".into(), show_count);
        rows.push(vec![name, sockets.len().to_string(), drops, owner]);
    }
    [vec![String::new()], short_table(&rows)].concat()
}

fn system(host: &Snapshot) -> Vec<String> {
    let mut parts = Vec::new();
    if let Some(firewall) = &host.firewall {
        let rules = firewall.chains.iter().map(|chain| chain.rules);
        parts.push(quantity(
            rules.fold(0, usize::saturating_add),
            "nftables rule",
        ));
    }
    if let Some(entries) = host.conntrack.as_ref().and_then(|table| table.entries) {
        parts.push(format!("{} conntrack entries", show_count(entries)));
    }
    if let Some(audit) = &host.audit {
        let state = if audit.is_enabled { "on" } else { "off" };
        parts.push(format!("audit {state}"));
    }
    match host.runs_irqbalance {
        Some(true) => parts.push("irqbalance runs".into()),
        Some(false) => parts.push("no irqbalance".into()),
        None => {}
    }
    list("System", parts)
}

/// What could not be read, with a line for each reason.
fn absent(host: &Snapshot) -> Vec<String> {
    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for gap in &host.absent {
        by_reason.entry(&gap.reason).or_default().push(&gap.what);
    }
    let texts: Vec<String> = by_reason
        .into_iter()
        .map(|(reason, what)| format!("{} ({reason})", what.join(", ")))
        .collect();
    labelled_list("Absent", &texts)
}

pub fn lines(host: &Snapshot) -> Vec<String> {
    let about = [
        host.hostname.clone(),
        host.kernel.as_ref().map(|kernel| format!("Linux {kernel}")),
        host.taken_at.clone(),
    ];
    let mut lines = list("Host", about.into_iter().flatten().collect());
    lines.extend(cpus(host));
    lines.extend(system(host));
    lines.push(String::new());
    lines.extend(nics(host));
    if let Some(outer) = &host.outer {
        lines.push(String::new());
        lines.push("On the host:".into());
        lines.extend(nics(outer));
    }
    lines.extend(listeners(host));
    if !host.absent.is_empty() {
        lines.push(String::new());
        lines.extend(absent(host));
    }
    lines
}
