//! Takes a snapshot: of this host, of a container on it, of a saved tree, or from a file.

mod container;
mod cpus;
mod ethtool_text;
mod interrupts;
mod isolation;
mod live;
mod nics;
mod processes;
mod saved;
mod tables;
mod tree;
mod vectors;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::AsRawFd;
use std::time::SystemTime;

use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::Transport;
use shortwire_model::snapshot::{Conntrack, Irq, Nic, Snapshot, Socket, Values};
use shortwire_sys::namespace::{self, Network};
use shortwire_sys::netlink::{Link, Netlink};

pub use container::Place;
pub(crate) use live::flow_rule;
pub use saved::{SAVED_PARTS, from_document, from_folder};

use crate::cause;
use tree::Tree;
use vectors::{Identity, Vectors};

const SYSCTLS: [&str; 20] = [
    "net.ipv4.ip_forward",
    "net.ipv6.conf.all.forwarding",
    "net.ipv4.conf.all.rp_filter",
    "net.core.busy_poll",
    "net.core.busy_read",
    "net.core.netdev_budget",
    "net.core.netdev_budget_usecs",
    "net.core.netdev_max_backlog",
    "net.core.rmem_default",
    "net.core.rmem_max",
    "net.core.rps_sock_flow_entries",
    "net.core.somaxconn",
    "net.core.wmem_default",
    "net.core.wmem_max",
    "net.ipv4.tcp_fack",
    "net.ipv4.tcp_low_latency",
    "net.ipv4.tcp_tw_recycle",
    "net.netfilter.nf_conntrack_count",
    "net.netfilter.nf_conntrack_max",
    "net.netfilter.nf_conntrack_udp_timeout",
];
/// The counters that are kept, by the start of their names.
const COUNTER_FAMILIES: [&str; 26] = [
    "Udp",
    "IpIn",
    "IpOut",
    "IpForwDatagrams",
    "IpReasm",
    "IpFrag",
    "IpExtInNoRoutes",
    "IpExtInTruncatedPkts",
    "IpExtInMcastPkts",
    "Ip6",
    "TcpIn",
    "TcpOut",
    "TcpRetrans",
    "TcpExtListen",
    "TcpExtIPReversePathFilter",
    "TcpExtPFMemallocDrop",
    "TcpExtTCPBacklogDrop",
    "TcpExtTCPRcvQDrop",
    "TcpExtTCPOFODrop",
    "TcpExtTCPZeroWindowDrop",
    "TcpExtTCPMinTTLDrop",
    "TcpExtTCPMD5",
    "TcpExtTCPAORequired",
    "TcpExtTCPAOBad",
    "TcpExtTCPAOKeyNotFound",
    "TcpExtTCPReqQFullDrop",
];

fn sysctls(tree: &Tree) -> Values {
    let mut values = Values::new();
    for name in SYSCTLS {
        let path = format!("proc/sys/{}", name.replace('.', "/"));
        if let Some(value) = tree.value(&path) {
            values.insert(name.to_owned(), value);
        }
    }
    values
}

fn counters(tree: &Tree) -> Values {
    let path = |name: &str| format!("{}/{name}", tree.net);
    let optional = |name: &str, parse: fn(tables::Lines<'_>) -> Option<Values>| {
        parse(&mut tree.lines(&path(name)).ok()?)
    };
    let all = [
        tree.parse("protocol counters", &path("snmp"), tables::named_rows),
        optional("netstat", tables::named_rows),
        optional("snmp6", tables::pairs),
    ];
    let is_wanted = |name: &str| {
        COUNTER_FAMILIES
            .iter()
            .any(|family| name.starts_with(family))
            && !name.starts_with("UdpLite")
    };
    all.into_iter()
        .flatten()
        .flatten()
        .filter(|(name, _)| is_wanted(name))
        .collect()
}

/// `None` on a live host means that conntrack is not loaded.
fn conntrack_sums(tree: &Tree) -> Option<Values> {
    tree.parse(
        "conntrack",
        &format!("{}/stat/nf_conntrack", tree.net),
        tables::conntrack,
    )
}

fn conntrack(tree: &Tree, sysctls: &Values) -> Option<Conntrack> {
    let entries = sysctls.get("net.netfilter.nf_conntrack_count").copied();
    let max_entries = sysctls.get("net.netfilter.nf_conntrack_max").copied();
    if entries.is_none() && tree.is_live {
        return None;
    }
    let sums = conntrack_sums(tree);
    let sum = |name: &str| sums.as_ref()?.get(name).copied();
    let entries = entries.or(sum("entries"))?;
    Some(Conntrack {
        entries: Some(entries),
        max_entries,
        drops: sum("drop"),
        evictions: sum("early_drop"),
        failed_inserts: sum("insert_failed"),
    })
}

fn incomplete_datagrams(tree: &Tree) -> Option<u64> {
    let count = |name: &str| {
        tables::fragment_queues(&mut tree.lines(&format!("{}/{name}", tree.net)).ok()?)
    };
    Some(count("sockstat")?.saturating_add(count("sockstat6").unwrap_or(0)))
}

fn sockets(tree: &Tree) -> Option<Vec<Socket>> {
    let path = |name: &str| format!("{}/{name}", tree.net);
    let mut sockets = tree.parse("sockets", &path("udp"), |lines| {
        tables::sockets(lines, Transport::Udp)
    })?;
    for (name, transport) in [
        ("udp6", Transport::Udp),
        ("tcp", Transport::Tcp),
        ("tcp6", Transport::Tcp),
    ] {
        if let Ok(mut lines) = tree.lines(&path(name)) {
            sockets.extend(tables::sockets(&mut lines, transport).unwrap_or_default());
        }
    }
    // The kernel's list can repeat an entry while sockets come and go.
    sockets.sort_by_key(|socket| socket.inode);
    sockets.dedup_by_key(|socket| socket.inode);
    set_group_sizes(&mut sockets);
    Some(sockets)
}

/// Tells each listener how many sockets share its address, as with SO_REUSEPORT.
fn set_group_sizes(sockets: &mut [Socket]) {
    let key = |socket: &Socket| (socket.transport == Transport::Tcp, socket.address);
    let mut sizes: HashMap<_, usize> = HashMap::new();
    for socket in sockets.iter().filter(|socket| !socket.is_connected) {
        *sizes.entry(key(socket)).or_default() += 1;
    }
    for socket in sockets {
        socket.group_size = if socket.is_connected {
            1
        } else {
            sizes[&key(socket)]
        };
    }
}

fn affinity(tree: &Tree, irq: u32, name: &str) -> Option<CpuSet> {
    let mask = || CpuSet::from_mask(&tree.text(&format!("proc/irq/{irq}/{name}")).ok()?);
    tree.value(&format!("proc/irq/{irq}/{name}_list"))
        .or_else(mask)
        .filter(|cpus| !cpus.is_empty())
}

/// Without sysfs, virtio NICs can still be matched with their devices by their order on the bus,
/// if there are as many of one as of the other.
fn match_virtio_by_bus_order(nics: &[Nic], identities: &mut [Identity], vectors: &Vectors) {
    let is_unmatched = |&at: &usize| {
        nics[at].driver.as_deref() == Some("virtio_net") && identities[at].virtio.is_none()
    };
    let mut unmatched: Vec<usize> = (0..nics.len()).filter(is_unmatched).collect();
    unmatched.sort_by_key(|&at| &nics[at].bus_address);
    let devices = vectors.virtio_nics();
    if devices.len() == unmatched.len() {
        for (at, device) in unmatched.into_iter().zip(devices) {
            identities[at].virtio = Some(device);
        }
    }
}

/// Completes the interfaces with their queues and IRQs. Where a tree lists none, the IRQs' names
/// reveal them.
fn join_irqs(tree: &Tree, nics: &mut Vec<Nic>, irqs: Vec<Irq>) -> Vec<Irq> {
    let mut vectors = Vectors::new(&irqs);
    let mut identities: Vec<Identity> = nics
        .iter_mut()
        .map(|nic| nics::add_details(tree, nic))
        .collect();
    match_virtio_by_bus_order(nics, &mut identities, &vectors);
    for (nic, identity) in nics.iter_mut().zip(&identities) {
        if nic.kind.is_some() {
            continue;
        }
        if tree.is_live {
            live::ask_queues(nic);
        }
        vectors.assign(nic, identity);
    }
    if !tree.is_live && tree.list("sys/class/net").is_empty() {
        for name in vectors.unclaimed() {
            let mut nic = Nic {
                bus_address: name.strip_prefix("pci:").map(Into::into),
                name,
                ..Nic::default()
            };
            vectors.assign(&mut nic, &Identity::default());
            nics.push(nic);
        }
    }
    for nic in nics.iter_mut() {
        nics::add_queue_counts(nic);
        nics::add_drops(nic);
        if !tree.is_live && nic.node.is_none() && nic.kind.is_none() {
            nic.node = nics::find_node(tree, nic);
        }
    }
    let used: BTreeSet<u32> = nics
        .iter()
        .flat_map(|nic| &nic.queues)
        .flat_map(|queue| [queue.rx_irq, queue.tx_irq])
        .flatten()
        .collect();
    let complete = |irq: Irq| Irq {
        affinity: affinity(tree, irq.number, "smp_affinity"),
        effective_affinity: affinity(tree, irq.number, "effective_affinity"),
        affinity_hint: affinity(tree, irq.number, "affinity_hint"),
        ..irq
    };
    irqs.into_iter()
        .filter(|irq| used.contains(&irq.number))
        .map(complete)
        .collect()
}

/// All that comes from files.
fn from_tree(tree: &Tree, mut nics: Vec<Nic>) -> Snapshot {
    let uptime_s = tree
        .text("proc/uptime")
        .ok()
        .and_then(|text| text.split_whitespace().next()?.parse::<f64>().ok());
    // The counters of a live host come first and together, so that they describe one moment.
    let counters = counters(tree);
    let incomplete_datagrams = incomplete_datagrams(tree);
    let sysctls = sysctls(tree);
    let conntrack = conntrack(tree, &sysctls);
    let sockets = sockets(tree);
    let aimed = |irq| match affinity(tree, irq, "effective_affinity") {
        Some(cpus) if cpus.len() <= 8 => cpus.iter().collect(),
        _ => Vec::new(),
    };
    let interrupts = tree
        .parse("interrupts", "proc/interrupts", |lines| {
            interrupts::parse(lines, aimed)
        })
        .unwrap_or_default();
    let release = || {
        let version = tree.text("proc/version").ok()?;
        version.split_whitespace().nth(2).map(str::to_owned)
    };
    Snapshot {
        version: DOCUMENT_VERSION,
        uptime_ns: uptime_s
            .filter(|seconds| (0.0..1e10).contains(seconds))
            .map(|seconds| (seconds * 1e9) as u64),
        boot_id: tree.value("proc/sys/kernel/random/boot_id"),
        hostname: tree
            .value("proc/sys/kernel/hostname")
            .or_else(|| tree.value("hostname")),
        kernel: tree.value("proc/sys/kernel/osrelease").or_else(release),
        cpus: cpus::read(tree, &interrupts.cpus),
        offline_cpus: tree.value(&format!("{}/offline", cpus::FOLDER)),
        irqs: join_irqs(tree, &mut nics, interrupts.irqs),
        nics,
        counters,
        conntrack,
        incomplete_datagrams,
        has_ipvs: tree.exists(&format!("{}/ip_vs", tree.net)),
        sockets,
        sysctls,
        ..Snapshot::default()
    }
}

/// Keeps one interface and those under it.
fn narrow(nics: &mut Vec<Nic>, interface: &str) -> Result<()> {
    if !nics.iter().any(|nic| nic.name == interface) {
        let names: Vec<&str> = nics.iter().map(|nic| nic.name.as_str()).take(20).collect();
        return Err(Error::invalid(format!(
            "there is no interface {interface:?}. Choose from: {}.",
            names.join(", ")
        )));
    }
    let mut kept = BTreeSet::new();
    let mut pending = vec![interface.to_owned()];
    while let Some(name) = pending.pop() {
        if !kept.insert(name.clone()) {
            continue;
        }
        for nic in nics.iter().filter(|nic| nic.name == name) {
            pending.extend(nic.lower.iter().cloned());
        }
    }
    nics.retain(|nic| kept.contains(&nic.name));
    Ok(())
}

fn failed(action: &str, error: &std::io::Error) -> Error {
    Error::caused_by(error, format!("cannot {action}: {}.", cause(error)))
}

/// Whether /sys shows this namespace's interfaces. After `nsenter --net` it still shows the host's.
fn sysfs_is_ours(tree: &Tree, links: &[Link]) -> bool {
    let address = |mac: [u8; 6]| mac.map(|byte| format!("{byte:02x}")).join(":");
    let agrees = |link: &Link| {
        let path = |name: &str| format!("sys/class/net/{}/{name}", link.name);
        tree.value(&path("ifindex")) == Some(link.index)
            && link
                .mac
                .is_none_or(|mac| tree.value(&path("address")) == Some(address(mac)))
    };
    // A name that is not UTF-8 has escapes here, and so is no path.
    let mut findable = links
        .iter()
        .filter(|link| !link.name.contains('\\'))
        .take(16);
    findable.all(agrees) && tree.list("sys/class/net").len() <= links.len() + 1
}

/// The namespace of the calling thread. `choose` may leave interfaces out, before the time is spent
/// on them.
fn from_kernel(
    choose: impl FnOnce(&mut Vec<Nic>) -> Result<()>,
) -> Result<(Tree, Snapshot, Vec<Link>)> {
    let mut tree = Tree::live();
    let taken_at = SystemTime::now();
    let netlink = Netlink::open().map_err(|error| failed("open a netlink socket", &error))?;
    // The first read of the firewall is slow, so it must not come between the reads of the
    // interfaces' counters and the protocols'.
    let firewall = live::firewall(&tree);
    let links = netlink
        .links()
        .map_err(|error| failed("list the interfaces", &error))?;
    let mut nics = live::nics(&tree, &netlink, &links);
    choose(&mut nics)?;
    let mut own_sysfs = None;
    if !sysfs_is_ours(&tree, &links) {
        own_sysfs = tree.need(
            "queues",
            "this namespace's sysfs",
            namespace::detached_sysfs(),
        );
        tree.class_net = own_sysfs
            .as_ref()
            .map(|sysfs| format!("proc/self/fd/{}/class/net", sysfs.as_raw_fd()));
    }
    for nic in &mut nics {
        live::ask_driver(&tree, nic);
    }
    let snapshot = Snapshot {
        taken_at: Some(
            humantime::format_rfc3339_millis(taken_at.max(SystemTime::UNIX_EPOCH)).to_string(),
        ),
        uptime_ns: Some(shortwire_sys::clock::uptime_ns()),
        namespace: Network::own().ok().map(|network| network.inode),
        firewall,
        unresolved_neighbours: live::unresolved_neighbours(&tree, &netlink),
        ..from_tree(&tree, nics)
    };
    drop(own_sysfs);
    Ok((tree, snapshot, links))
}

/// This namespace, with only `interface`. Its files will be written through /sys, so that must be
/// its own.
pub(crate) fn for_tuning(interface: Option<&str>) -> Result<Snapshot> {
    let (tree, snapshot, links) = from_kernel(|nics| {
        if let Some(name) = interface {
            narrow(nics, name)?;
        }
        nics.retain(|nic| Some(nic.name.as_str()) == interface);
        Ok(())
    })?;
    if interface.is_some() && !sysfs_is_ours(&tree, &links) {
        return Err(Error::failed(
            "/sys shows another network namespace's interfaces. Enter this one with `ip netns \
             exec`.",
        ));
    }
    let is_irqbalance = |pid: u32| {
        tree.value::<String>(&format!("proc/{pid}/comm"))
            .is_some_and(|name| name == "irqbalance")
    };
    Ok(Snapshot {
        runs_irqbalance: Some(tree.numbered("proc", "").into_iter().any(is_irqbalance)),
        ..snapshot
    })
}
