//! What sysfs and /proc say about the interfaces.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Nic, Pcie};

use super::tree::Tree;
use super::vectors::{self, Identity, MOST_QUEUES};
use super::{ethtool_text, tables};
use crate::case::total;
use crate::drivers::counters;

/// The interfaces that a saved tree has any trace of.
pub fn saved(tree: &Tree) -> Vec<Nic> {
    let mut counters = tree
        .parse(
            "interface counters",
            &format!("{}/dev", tree.net),
            tables::devices,
        )
        .unwrap_or_default();
    let is_interface = |name: &String| name != "bonding_masters";
    let mut names: Vec<String> = tree
        .list("sys/class/net")
        .into_iter()
        .filter(is_interface)
        .chain(counters.keys().cloned())
        .chain(ethtool_text::interfaces(tree))
        .collect();
    names.sort();
    names.dedup();
    let nic = |name: String| {
        let folder = format!("sys/class/net/{name}");
        let statistic = |name: String| {
            Some((
                name.clone(),
                tree.value(&format!("{folder}/statistics/{name}"))?,
            ))
        };
        let mut nic = Nic {
            index: tree.value(&format!("{folder}/ifindex")),
            is_up: tree
                .value::<String>(&format!("{folder}/operstate"))
                .map(|state| matches!(state.as_str(), "up" | "unknown")),
            mtu: tree.value(&format!("{folder}/mtu")),
            counters: counters.remove(&name).unwrap_or_default(),
            lower: tree
                .list(&folder)
                .iter()
                .filter_map(|entry| Some(entry.strip_prefix("lower_")?.to_owned()))
                .collect(),
            name,
            ..Nic::default()
        };
        nic.counters.extend(
            tree.list(&format!("{folder}/statistics"))
                .into_iter()
                .filter_map(statistic),
        );
        ethtool_text::read(tree, &mut nic);
        let kinds = [
            ("bonding", "bond"),
            ("802.1Q VLAN Support", "vlan"),
            ("veth", "veth"),
            ("bridge", "bridge"),
            ("tun", "tun"),
            ("team", "team"),
            ("dummy", "dummy"),
            ("vxlan", "vxlan"),
        ];
        let by_driver = kinds
            .iter()
            .find(|(driver, _)| nic.driver.as_deref() == Some(driver))
            .map(|(_, kind)| *kind);
        let is_virtual = tree.exists(&format!("sys/devices/virtual/net/{}", nic.name))
            || (!nic.lower.is_empty() && nic.driver.is_none());
        nic.kind = (nic.name == "lo")
            .then_some("loopback")
            .or(by_driver)
            .or(is_virtual.then_some("virtual"))
            .map(Into::into);
        nic
    };
    names.into_iter().map(nic).collect()
}

fn pcie(tree: &Tree, device: &str) -> Option<Pcie> {
    let speed = |name: &str| {
        let text = tree.text(&format!("{device}/{name}_link_speed")).ok()?;
        text.split_whitespace()
            .next()?
            .parse::<f64>()
            .ok()
            .filter(|speed| (1.0..1e4).contains(speed))
            .map(|speed| speed * 1e9)
    };
    // A virtual function reports 0 or 255 lanes.
    let lanes = |name: &str| {
        tree.value(&format!("{device}/{name}_link_width"))
            .filter(|lanes| (1..=32).contains(lanes))
    };
    Some(Pcie {
        lanes: lanes("current")?,
        max_lanes: lanes("max")?,
        transfers_per_s: speed("current")?,
        max_transfers_per_s: speed("max")?,
    })
}

fn add_queues(tree: &Tree, folder: &str, nic: &mut Nic) {
    let indexes = |prefix| {
        tree.numbered::<usize>(&format!("{folder}/queues"), prefix)
            .into_iter()
            .filter(|&index| index < MOST_QUEUES)
    };
    let mask = |path: String| CpuSet::from_mask(&tree.text(&path).ok()?);
    let mut receiving: Vec<usize> = indexes("rx-").collect();
    let channels = nic
        .channels
        .iter()
        .flat_map(|counts| ["rx", "combined"].map(|kind| counts.get(kind)));
    // From Linux 5.3 to 6.0, mlx5 shows as many again for zero-copy AF_XDP
    // (`mlx5e_update_netdev_queues`).
    if receiving.len() as u64 == total(channels.flatten().copied()).saturating_mul(2) {
        receiving.truncate(receiving.len() / 2);
    }
    for index in receiving {
        let queue = vectors::queue(nic, index);
        (queue.has_rx, queue.rps_cpus) =
            (true, mask(format!("{folder}/queues/rx-{index}/rps_cpus")));
        queue.rfs_flows = tree.value(&format!("{folder}/queues/rx-{index}/rps_flow_cnt"));
    }
    for index in indexes("tx-") {
        let queue = vectors::queue(nic, index);
        (queue.has_tx, queue.xps_cpus) =
            (true, mask(format!("{folder}/queues/tx-{index}/xps_cpus")));
    }
}

/// Adds an interface's queues, device and sysctls, and returns what ties it to its IRQs.
pub fn add_details(tree: &Tree, nic: &mut Nic) -> Identity {
    let setting = |name: &str| {
        let of = |interface: &str| {
            tree.value::<u64>(&format!("proc/sys/net/ipv4/conf/{interface}/{name}"))
        };
        // The kernel takes the larger of the two.
        of(&nic.name).map(|own| own.max(of("all").unwrap_or(0)))
    };
    (nic.rp_filter, nic.accept_local) = (setting("rp_filter"), setting("accept_local"));
    let Some(folder) = tree
        .class_net
        .as_ref()
        .map(|class| format!("{class}/{}", nic.name))
    else {
        return Identity::default();
    };
    add_queues(tree, &folder, nic);
    nic.is_threaded = tree
        .value::<u8>(&format!("{folder}/threaded"))
        .map(|state| state != 0);
    let has_queue_list = !nic.queues.is_empty();
    if nic.kind.is_some() {
        return Identity {
            has_queue_list,
            ..Identity::default()
        };
    }
    let virtio = tree
        .link_name(&folder, "device")
        .filter(|name| name.starts_with("virtio"));
    let device = format!(
        "{folder}/device{}",
        if virtio.is_some() { "/.." } else { "" }
    );
    nic.speed_bits_per_s = tree
        .value::<u32>(&format!("{folder}/speed"))
        .filter(|speed| (1..10_000_000).contains(speed))
        .map(|speed| u64::from(speed) * 1_000_000);
    (nic.node, nic.pcie) = (
        tree.value(&format!("{device}/numa_node")),
        pcie(tree, &device),
    );
    nic.driver = nic
        .driver
        .take()
        .or_else(|| tree.link_name(&format!("{folder}/device"), "driver"));
    nic.bus_address = nic.bus_address.take().or_else(|| {
        tree.link_name(&folder, "device")
            .filter(|name| name.contains(':'))
    });
    let legacy_irq = tree.value(&format!("{device}/irq")).filter(|&irq| irq != 0);
    Identity {
        virtio,
        msi_irqs: tree.numbered(&format!("{device}/msi_irqs"), ""),
        legacy_irq,
        has_queue_list,
    }
}

/// Whether a driver's counter is a queue's packets: if so, whether received ones, and the queue's
/// number.
fn queue_counter(name: &str) -> Option<(bool, usize)> {
    let name = name.trim().to_ascii_lowercase();
    let (before, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let index = rest[..rest.len() - after.len()].parse().ok()?;
    let shapes = [
        "D_queue_#_packets",
        "D-#.packets",
        "D-#.D_packets",
        "D#_packets",
        "queue_#_D_cnt",
        "D_packets[#]",
        "[#]: D_ucast_packets",
        "Dq#: D_pkts",
        "D_#_packets",
        "D queue #: ucast pkts D",
    ];
    let shape = format!("{before}#{after}");
    ["rx", "tx"]
        .into_iter()
        .find(|way| shapes.iter().any(|known| known.replace('D', way) == shape))
        .map(|way| (way == "rx", index))
}

/// Takes the queues' packet counts from the driver's counters, where netlink had none.
pub fn add_queue_counts(nic: &mut Nic) {
    for (name, &count) in nic
        .driver_counters
        .iter()
        .flatten()
        .filter(|(name, _)| name.ends_with(['s', 't', 'x', ']']))
    {
        let Some((is_rx, index)) = queue_counter(name) else {
            continue;
        };
        if let Ok(at) = nic.queues.binary_search_by_key(&index, |queue| queue.index) {
            let queue = &mut nic.queues[at];
            if is_rx {
                &mut queue.rx_packets
            } else {
                &mut queue.tx_packets
            }
            .get_or_insert(count);
        }
    }
}

pub fn add_drops(nic: &mut Nic) {
    let totals = nic
        .driver_counters
        .iter()
        .flatten()
        .map(|(name, &count)| (name.as_str(), count));
    nic.driver_drops = counters::losses(nic, totals)
        .into_iter()
        .map(|loss| (loss.name, loss.count))
        .collect();
}

/// A saved host may lack the interface's folder, and still have that of its device or of its IRQs.
pub fn find_node(tree: &Tree, nic: &Nic) -> Option<usize> {
    let of_device = || {
        tree.value(&format!(
            "sys/bus/pci/devices/{}/numa_node",
            nic.bus_address.as_ref()?
        ))
    };
    let of_irq = || tree.value(&format!("proc/irq/{}/node", nic.queues.first()?.rx_irq?));
    of_device().or_else(of_irq)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_driver_names_its_queue_counters_differently() {
        for name in [
            "rx_queue_12_packets",
            "rx-12.packets",
            "rx12_packets",
            "queue_12_rx_cnt",
            "rx_packets[12]",
            "[12]: rx_ucast_packets",
            "rx Queue 12: ucast pkts rx",
        ] {
            assert_eq!(
                (
                    super::queue_counter(name),
                    super::queue_counter(&name.replace("rx", "tx"))
                ),
                (Some((true, 12)), Some((false, 12)))
            );
        }
        for name in [
            "rx_queue_0_xdp_packets",
            "rx_packets",
            "rx_64_byte_packets",
            "rx_prio3_packets",
            "rx0_bytes",
        ] {
            assert_eq!(super::queue_counter(name), None, "{name}");
        }
    }
}
