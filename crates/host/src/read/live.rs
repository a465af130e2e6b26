//! What only a running kernel can say, through netlink and the ethtool ioctl.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::OnceLock;

use shortwire_model::snapshot::{
    Audit, Chain, Firewall, FirewallQueue, FlowRule, Neighbour, Nic, Offload, Qdisc, Socket, Values,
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

/// The names of the interfaces under each interface, by its index: the ports of a bond or a bridge,
/// or the parent of a VLAN.
fn lower_interfaces(links: &[Link]) -> HashMap<u32, Vec<String>> {
    let names: HashMap<u32, &String> = links.iter().map(|link| (link.index, &link.name)).collect();
    let mut lower: HashMap<u32, Vec<String>> = HashMap::new();
    for link in links {
        if let Some(master) = link.master {
            lower.entry(master).or_default().push(link.name.clone());
        }
        // What these give as their parent is their peer.
        let is_paired = matches!(link.kind.as_deref(), Some("veth" | "netkit"));
        if !is_paired
            && let Some((parent, None)) = link.parent
            && parent != link.index
            && let Some(&name) = names.get(&parent)
        {
            lower.entry(link.index).or_default().push(name.clone());
        }
    }
    lower
}

pub fn nics(tree: &Tree, netlink: &Netlink, links: &[Link]) -> Vec<Nic> {
    let mut lower = lower_interfaces(links);
    let all_qdiscs = tree.need("qdiscs", "the qdiscs", netlink.all_qdiscs());
    let mut qdiscs: HashMap<u32, Vec<Qdisc>> = HashMap::new();
    for qdisc in all_qdiscs.iter().flatten() {
        qdiscs.entry(qdisc.link_index).or_default().push(Qdisc {
            kind: qdisc.kind.clone(),
            is_root: qdisc.is_root,
            drops: qdisc.drops.into(),
            backlog_bytes: qdisc.backlog_bytes.into(),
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
    let mut fields = BTreeMap::new();
    for &(name, code) in FLOW_TYPES.iter() {
        if let Ok(bits) = device.hash_fields(code) {
            fields.insert(name.to_owned(), ethtool::hash_letters(bits));
        }
    }
    if fields.is_empty() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    Ok(fields)
}

fn settings(device: &Device, block: Block) -> io::Result<Values> {
    let values = device.get(block)?;
    let named = block.fields().iter().zip(values);
    Ok(named
        .map(|(&name, value)| (name.into(), value.into()))
        .collect())
}

fn offloads(device: &Device) -> io::Result<BTreeMap<String, Offload>> {
    let mut offloads = BTreeMap::new();
    for feature in device.features()? {
        if OFFLOADS.contains(&feature.name.as_str()) {
            let offload = Offload {
                is_on: feature.is_on,
                is_fixed: feature.is_fixed,
            };
            offloads.insert(feature.name, offload);
        }
    }
    Ok(offloads)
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

/// The driver's answer. If it gave none, this records why `what` is missing. A virtual interface
/// lacks most of what is asked, which is not worth a mention.
fn answer<T>(tree: &Tree, nic: &Nic, what: &str, result: io::Result<T>) -> Option<T> {
    if let Err(error) = &result
        && nic.kind.is_none()
    {
        let reason = match error.kind() {
            io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput => {
                "its driver doesn't say".into()
            }
            io::ErrorKind::PermissionDenied => "it needs root".into(),
            _ => crate::cause(error),
        };
        tree.mark_absent(format!("{what} of {}", nic.name), reason);
    }
    result.ok()
}

/// Adds what the driver says.
pub fn ask_driver(tree: &Tree, nic: &mut Nic) {
    let Ok(device) = Device::open(&nic.name) else {
        return;
    };
    let block = |block| settings(&device, block);
    nic.channels = answer(tree, nic, "channels", block(ethtool::CHANNELS));
    nic.rings = answer(tree, nic, "rings", block(ethtool::RINGS));
    nic.coalescing = answer(tree, nic, "coalescing", block(ethtool::COALESCING));
    nic.pause = answer(tree, nic, "pause settings", block(ethtool::PAUSE));
    if let Ok((driver, bus)) = device.driver() {
        nic.driver = Some(driver);
        nic.bus_address = bus.contains(':').then_some(bus);
    }
    nic.offloads = answer(tree, nic, "offloads", offloads(&device));
    nic.rss_table = answer(tree, nic, "RSS table", device.rss_table())
        .filter(|table| !table.is_empty())
        .map(|table| table.into_iter().map(|queue| queue as usize).collect());
    nic.hash_fields = answer(tree, nic, "hash fields", hash_fields(&device));
    nic.flow_rules = answer(tree, nic, "ntuple rules", device.flow_rules())
        .map(|rules| rules.into_iter().map(flow_rule).collect());
    nic.picks_rule_locations = device.picks_rule_locations().unwrap_or(false);
    nic.rss_queues = device
        .rss_queues()
        .ok()
        .filter(|&queues| queues > 0)
        .map(|queues| queues as usize);
    if nic.kind.is_none() {
        nic.firmware = device.firmware().ok().filter(|version| !version.is_empty());
        let statistics = answer(tree, nic, "counters", device.statistics());
        nic.driver_counters = statistics.map(counters::with_unique_names);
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
    let Some(index) = nic.index else {
        return;
    };
    for found in netlink::device_queues(index).unwrap_or_default() {
        let queue = vectors::queue(nic, found.index);
        if found.is_rx {
            queue.has_rx = true;
            queue.rx_irq = found.irq;
            queue.rx_packets = found.packets;
        } else {
            queue.has_tx = true;
            queue.tx_irq = found.irq;
            queue.tx_packets = found.packets;
        }
    }
}

/// Whether nftables is loaded or built in. Asking it for its rules would load the module, and a
/// snapshot must not change the host.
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

/// The NFQUEUEs that have a reader, and those without one that `rules` send packets to.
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
    let (found_chains, rules) = if has_nftables(tree) {
        tree.need("firewall", "the nftables rules", netlink::nftables())?
    } else {
        Default::default()
    };
    let mut chains: BTreeMap<[String; 3], Chain> = BTreeMap::new();
    for found in found_chains {
        let [family, table, name] = found.path.clone();
        let chain = Chain {
            family,
            table,
            name,
            hook: found.hook.map(Into::into),
            drops_by_default: found.drops_by_default,
            ..Chain::default()
        };
        chains.insert(found.path, chain);
    }
    let mut queue_rules = Vec::new();
    for rule in rules {
        if let Some(target) = rule.queue {
            queue_rules.push((target, rule.packets.unwrap_or(0)));
        }
        let Some(chain) = chains.get_mut(&rule.chain) else {
            continue;
        };
        chain.rules += 1;
        if !rule.drops {
            continue;
        }
        if let Some(packets) = rule.packets {
            chain.dropped.insert(rule.handle, packets);
        } else {
            chain.uncounted_drop_rules += 1;
        }
    }
    let mut legacy_tables = Vec::new();
    for family in ["ip", "ip6"] {
        let names = tree.text(&format!("{}/{family}_tables_names", tree.net));
        for name in names.unwrap_or_default().lines() {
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
    let neighbour = |(address, is_awaited)| Neighbour {
        address: Some(address),
        is_awaited,
    };
    Some(found.into_iter().map(neighbour).collect())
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
