//! What only a running kernel can say, through netlink and the ethtool ioctl.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::OnceLock;

use shortwire_model::snapshot::{
    Audit, Chain, Firewall, FirewallQueue, FlowRule, Neighbour, Nic, Offload, Qdisc, Socket,
};
use shortwire_sys::ethtool::{self, Block, Device, FLOW_TYPES};
use shortwire_sys::iptables::{self, QueueTarget};
use shortwire_sys::netlink::{self, Link, Netlink};

use super::tree::Tree;
use super::{tables, vectors};
use crate::drivers::counters;

/// Those that bear on small packets. The kernel has about sixty.
const OFFLOADS: [&str; 11] = [
    "rx-gro",
    "rx-gro-hw",
    "rx-gro-list",
    "rx-lro",
    "rx-hashing",
    "rx-ntuple-filter",
    "rx-checksum",
    "rx-udp-gro-forwarding",
    "tx-generic-segmentation",
    "tx-tcp-segmentation",
    "tx-udp-segmentation",
];

pub fn nics(tree: &Tree, netlink: &Netlink, links: &[Link]) -> Vec<Nic> {
    let names: HashMap<u32, &String> = links.iter().map(|link| (link.index, &link.name)).collect();
    let mut lower: HashMap<u32, Vec<String>> = HashMap::new();
    for link in links {
        link.master
            .into_iter()
            .for_each(|master| lower.entry(master).or_default().push(link.name.clone()));
        if let Some((parent, None)) = link
            .parent
            .filter(|_| !matches!(link.kind.as_deref(), Some("veth" | "netkit")))
        {
            lower.entry(link.index).or_default().extend(
                names
                    .get(&parent)
                    .filter(|_| parent != link.index)
                    .map(|&name| name.clone()),
            );
        }
    }
    let all_qdiscs = tree.need("qdiscs", "the qdiscs", netlink.all_qdiscs());
    let mut qdiscs: HashMap<u32, Vec<Qdisc>> = HashMap::new();
    for netlink::Qdisc {
        link_index,
        kind,
        is_root,
        drops,
        backlog_bytes,
    } in all_qdiscs.iter().flatten().cloned()
    {
        qdiscs.entry(link_index).or_default().push(Qdisc {
            kind,
            is_root,
            drops: drops.into(),
            backlog_bytes: backlog_bytes.into(),
        });
    }
    let nic = |link: &Link| Nic {
        name: link.name.clone(),
        index: Some(link.index),
        kind: link
            .kind
            .clone()
            .or_else(|| link.is_loopback.then(|| "loopback".into())),
        is_up: Some(link.is_running),
        is_promiscuous: Some(link.is_promiscuous),
        mtu: Some(link.mtu as u64),
        lower: lower.remove(&link.index).unwrap_or_default(),
        qdiscs: all_qdiscs
            .is_some()
            .then(|| qdiscs.remove(&link.index).unwrap_or_default()),
        counters: link
            .statistics
            .iter()
            .map(|&(name, count)| (name.into(), count))
            .collect(),
        ..Nic::default()
    };
    links.iter().map(nic).collect()
}

fn hash_fields(device: &Device) -> io::Result<BTreeMap<String, String>> {
    let known = FLOW_TYPES.iter().filter_map(|&(name, code)| {
        Some((
            name.to_owned(),
            shortwire_sys::ethtool::hash_letters(device.hash_fields(code).ok()?),
        ))
    });
    Some(known.collect::<BTreeMap<_, _>>())
        .filter(|fields| !fields.is_empty())
        .ok_or(io::ErrorKind::Unsupported.into())
}

pub fn flow_rule((location, rule): (u32, ethtool::FlowRule)) -> FlowRule {
    let ethtool::FlowRule {
        flow_type,
        source,
        destination,
        source_port,
        destination_port,
        queue,
    } = rule;
    FlowRule {
        location,
        flow_type: flow_type.map(Into::into),
        source,
        destination,
        source_port,
        destination_port,
        queue,
    }
}

/// Adds what the driver says. A virtual interface lacks most of it, which is not worth a mention.
pub fn ask_driver(tree: &Tree, nic: &mut Nic) {
    let Ok(device) = Device::open(&nic.name) else {
        return;
    };
    let (name, is_hardware) = (nic.name.clone(), nic.kind.is_none());
    let note = |what: &str, error: &io::Error| {
        let reason = match error.kind() {
            io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput => {
                "its driver doesn't say".into()
            }
            io::ErrorKind::PermissionDenied => "it needs root".into(),
            _ => crate::cause(error),
        };
        is_hardware.then(|| tree.mark_absent(format!("{what} of {name}"), reason));
    };
    let block = |what: &str, block: Block| {
        let values = device
            .get(block)
            .inspect_err(|error| note(what, error))
            .ok()?;
        Some(
            block
                .fields()
                .iter()
                .zip(values)
                .map(|(&name, value)| (name.into(), value.into()))
                .collect(),
        )
    };
    (nic.channels, nic.rings) = (
        block("channels", ethtool::CHANNELS),
        block("rings", ethtool::RINGS),
    );
    (nic.coalescing, nic.pause) = (
        block("coalescing", ethtool::COALESCING),
        block("pause settings", ethtool::PAUSE),
    );
    if let Ok((driver, bus)) = device.driver() {
        (nic.driver, nic.bus_address) = (Some(driver), Some(bus).filter(|bus| bus.contains(':')));
    }
    nic.offloads = device
        .features()
        .inspect_err(|error| note("offloads", error))
        .ok()
        .map(|features| {
            let wanted = features
                .into_iter()
                .filter(|feature| OFFLOADS.contains(&feature.name.as_str()));
            wanted
                .map(|feature| {
                    (
                        feature.name,
                        Offload {
                            is_on: feature.is_on,
                            is_fixed: feature.is_fixed,
                        },
                    )
                })
                .collect()
        });
    let table = device
        .rss_table()
        .inspect_err(|error| note("RSS table", error))
        .ok()
        .filter(|table| !table.is_empty());
    nic.rss_table = table.map(|table| table.into_iter().map(|queue| queue as usize).collect());
    nic.hash_fields = hash_fields(&device)
        .inspect_err(|error| note("hash fields", error))
        .ok();
    nic.flow_rules = device
        .flow_rules()
        .inspect_err(|error| note("ntuple rules", error))
        .ok()
        .map(|rules| rules.into_iter().map(flow_rule).collect());
    nic.picks_rule_locations = device.picks_rule_locations().unwrap_or(false);
    nic.rss_queues = device
        .rss_queues()
        .ok()
        .filter(|&queues| queues > 0)
        .map(|queues| queues as usize);
    if is_hardware {
        nic.firmware = device.firmware().ok().filter(|version| !version.is_empty());
        let counters = device
            .statistics()
            .inspect_err(|error| note("counters", error));
        nic.driver_counters = counters.ok().map(counters::with_unique_names);
        let standard = nic
            .index
            .and_then(|index| netlink::device_drops(index).ok());
        for (name, count) in standard.into_iter().flatten() {
            nic.driver_counters
                .get_or_insert_default()
                .insert(name.into(), count);
        }
    }
}

/// Adds the IRQs and packet counts that the driver has registered for its queues.
pub fn ask_queues(nic: &mut Nic) {
    for found in nic
        .index
        .and_then(|index| netlink::device_queues(index).ok())
        .unwrap_or_default()
    {
        let queue = vectors::queue(nic, found.index);
        match found.is_rx {
            true => {
                (queue.has_rx, queue.rx_irq, queue.rx_packets) = (true, found.irq, found.packets)
            }
            false => {
                (queue.has_tx, queue.tx_irq, queue.tx_packets) = (true, found.irq, found.packets)
            }
        }
    }
}

/// Asking for the rules would load the module, and a snapshot changes nothing.
fn has_nftables(tree: &Tree) -> bool {
    static IS_BUILT_IN: OnceLock<bool> = OnceLock::new();
    let is_built_in = || {
        tree.lines("proc/kallsyms")
            .is_ok_and(|mut symbols| symbols.any(|line| line.ends_with(" nft_do_chain")))
    };
    !tree.exists("proc/modules")
        || tree.exists("sys/module/nf_tables")
        || *IS_BUILT_IN.get_or_init(is_built_in)
}

/// The queues that have a reader, and those that `rules` send to in vain.
fn queues(tree: &Tree, rules: &[(QueueTarget, u64)]) -> Vec<FirewallQueue> {
    let lines = tree.lines(&format!("{}/netfilter/nfnetlink_queue", tree.net));
    let read = lines
        .map(|mut lines| tables::firewall_queues(&mut lines))
        .unwrap_or_default();
    let mut queues: BTreeMap<u16, FirewallQueue> = read
        .into_iter()
        .map(|queue| (queue.number, queue))
        .collect();
    for (target, packets) in rules.iter().filter(|(target, _)| !target.bypasses) {
        // A rule spreads its flows over its queues, and has one counter for all.
        for number in target.first..=target.first.saturating_add(target.count - 1) {
            let queue = queues.entry(number).or_insert(FirewallQueue {
                number,
                ..FirewallQueue::default()
            });
            if !queue.has_reader {
                queue.drops = queue
                    .drops
                    .saturating_add(packets / u64::from(target.count));
            }
        }
    }
    queues.into_values().collect()
}

pub fn firewall(tree: &Tree) -> Option<Firewall> {
    let (chains, rules) = if has_nftables(tree) {
        tree.need("firewall", "the nftables rules", netlink::nftables())?
    } else {
        Default::default()
    };
    let chain = |netlink::Chain {
                     path,
                     hook,
                     drops_by_default,
                 }| {
        let [family, table, name] = path.clone();
        (
            path,
            Chain {
                family,
                table,
                name,
                hook: hook.map(Into::into),
                drops_by_default,
                ..Chain::default()
            },
        )
    };
    let mut chains: BTreeMap<[String; 3], Chain> = chains.into_iter().map(chain).collect();
    let mut queue_rules = Vec::new();
    for rule in rules {
        queue_rules.extend(rule.queue.map(|target| (target, rule.packets.unwrap_or(0))));
        if let Some(chain) = chains.get_mut(&rule.chain) {
            chain.rules += 1;
            chain.dropped.extend(
                rule.packets
                    .filter(|_| rule.drops)
                    .map(|packets| (rule.handle, packets)),
            );
            chain.uncounted_drop_rules += usize::from(rule.drops && rule.packets.is_none());
        }
    }
    let mut legacy_tables = Vec::new();
    for family in ["ip", "ip6"] {
        for name in tree
            .text(&format!("{}/{family}_tables_names", tree.net))
            .unwrap_or_default()
            .lines()
        {
            legacy_tables.push(format!("{family}table_{name}"));
            let table = iptables::Table::read(name, family == "ip6");
            queue_rules.extend(table.iter().flat_map(iptables::Table::queue_rules));
        }
    }
    Some(Firewall {
        chains: chains.into_values().collect(),
        legacy_tables,
        queues: queues(tree, &queue_rules),
    })
}

pub fn unresolved_neighbours(tree: &Tree, netlink: &Netlink) -> Option<Vec<Neighbour>> {
    let found = tree.need(
        "neighbours",
        "the neighbour table",
        netlink.unresolved_neighbours(),
    )?;
    Some(
        found
            .into_iter()
            .map(|(address, is_awaited)| Neighbour {
                address: Some(address),
                is_awaited,
            })
            .collect(),
    )
}

/// Asking may load a module, so it is done only where a finding could need the sizes.
pub fn add_buffer_sizes(tree: &Tree, sockets: &mut [Socket]) {
    let is_strained = |socket: &Socket| {
        socket
            .drops
            .is_some_and(|drops| drops > 0 || socket.queued > 0 || socket.unsent > 0)
    };
    if !sockets.iter().any(is_strained) {
        return;
    }
    let Some(sizes) = tree.need(
        "buffer sizes",
        "the sockets' buffers",
        netlink::udp_buffers(),
    ) else {
        return;
    };
    for socket in sockets {
        let buffers = sizes.get(&socket.inode);
        socket.receive_buffer_bytes = buffers.map(|buffers| buffers.receive.into());
        socket.send_buffer_bytes = buffers.map(|buffers| buffers.send.into());
    }
}

pub fn audit(tree: &Tree) -> Option<Audit> {
    let netlink::Audit {
        is_enabled,
        rules,
        skips_tasks,
    } = tree.need("audit", "the audit status", netlink::audit())?;
    Some(Audit {
        is_enabled,
        rules,
        skips_tasks,
    })
}
