//! What sysfs and /proc say about the interfaces.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Nic, Pcie, Values};

use super::tree::Tree;
use super::vectors::{self, Identity, MOST_QUEUES};
use super::{ethtool_text, tables};
use crate::delta::total;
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
    let mut nics = Vec::new();
    for name in names {
        let from_proc = counters.remove(&name).unwrap_or_default();
        nics.push(saved_nic(tree, name, from_proc));
    }
    nics
}

/// `counters` are those of /proc/net/dev. Where sysfs has the same ones, its values win.
fn saved_nic(tree: &Tree, name: String, counters: Values) -> Nic {
    let folder = format!("sys/class/net/{name}");
    let mut nic = Nic {
        index: tree.value(&format!("{folder}/ifindex")),
        is_up: tree
            .value::<String>(&format!("{folder}/operstate"))
            .map(|state| matches!(state.as_str(), "up" | "unknown")),
        mtu: tree.value(&format!("{folder}/mtu")),
        counters,
        lower: tree
            .list(&folder)
            .iter()
            .filter_map(|entry| Some(entry.strip_prefix("lower_")?.to_owned()))
            .collect(),
        name,
        ..Nic::default()
    };
    for counter in tree.list(&format!("{folder}/statistics")) {
        if let Some(count) = tree.value(&format!("{folder}/statistics/{counter}")) {
            nic.counters.insert(counter, count);
        }
    }
    ethtool_text::read(tree, &mut nic);
    nic.kind = saved_kind(tree, &nic).map(Into::into);
    nic
}

/// What netlink would give as the interface's kind. `None` for hardware.
fn saved_kind<'a>(tree: &Tree, nic: &'a Nic) -> Option<&'a str> {
    if nic.name == "lo" {
        return Some("loopback");
    }
    match nic.driver.as_deref() {
        Some("bonding") => Some("bond"),
        Some("802.1Q VLAN Support") => Some("vlan"),
        Some(driver @ ("veth" | "bridge" | "tun" | "team" | "dummy" | "vxlan")) => Some(driver),
        None if !nic.lower.is_empty() => Some("virtual"),
        _ if tree.exists(&format!("sys/devices/virtual/net/{}", nic.name)) => Some("virtual"),
        _ => None,
    }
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
        queue.has_rx = true;
        queue.rps_cpus = mask(format!("{folder}/queues/rx-{index}/rps_cpus"));
        queue.rfs_flows = tree.value(&format!("{folder}/queues/rx-{index}/rps_flow_cnt"));
    }
    for index in indexes("tx-") {
        let queue = vectors::queue(nic, index);
        queue.has_tx = true;
        queue.xps_cpus = mask(format!("{folder}/queues/tx-{index}/xps_cpus"));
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
    nic.rp_filter = setting("rp_filter");
    nic.accept_local = setting("accept_local");
    let Some(class_net) = &tree.class_net else {
        return Identity::default();
    };
    let folder = format!("{class_net}/{}", nic.name);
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
    // The PCI function of a virtio NIC is the parent of its device.
    let device = if virtio.is_some() {
        format!("{folder}/device/..")
    } else {
        format!("{folder}/device")
    };
    nic.speed_bits_per_s = tree
        .value::<u32>(&format!("{folder}/speed"))
        .filter(|speed| (1..10_000_000).contains(speed))
        .map(|speed| u64::from(speed) * 1_000_000);
    nic.node = tree.value(&format!("{device}/numa_node"));
    nic.pcie = pcie(tree, &device);
    if nic.driver.is_none() {
        nic.driver = tree.link_name(&format!("{folder}/device"), "driver");
    }
    if nic.bus_address.is_none() {
        nic.bus_address = tree
            .link_name(&folder, "device")
            .filter(|name| name.contains(':'));
    }
    let legacy_irq = tree.value(&format!("{device}/irq")).filter(|&irq| irq != 0);
    Identity {
        virtio,
        msi_irqs: tree.numbered(&format!("{device}/msi_irqs"), ""),
        legacy_irq,
        has_queue_list,
    }
}

/// If a driver's counter is of one queue's packets: whether of received ones, and the queue's
/// number.
fn queue_counter(name: &str) -> Option<(bool, usize)> {
    let name = name.trim().to_ascii_lowercase();
    let (before, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let index = rest[..rest.len() - after.len()].parse().ok()?;
    // `D` stands for the direction, and `#` for the queue's number.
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
    for (name, &count) in nic.driver_counters.iter().flatten() {
        // A quick test first: every shape that `queue_counter` knows ends in one of these.
        if !name.ends_with(['s', 't', 'x', ']']) {
            continue;
        }
        let Some((is_rx, index)) = queue_counter(name) else {
            continue;
        };
        if let Ok(at) = nic.queues.binary_search_by_key(&index, |queue| queue.index) {
            let queue = &mut nic.queues[at];
            let packets = if is_rx {
                &mut queue.rx_packets
            } else {
                &mut queue.tx_packets
            };
            packets.get_or_insert(count);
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
