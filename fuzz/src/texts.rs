//! What comes from users, from hosts and from stored files.

use std::fs;
use std::sync::LazyLock;

use shortwire_host::doctor::{Extras, diagnose};
use shortwire_host::{read, tune};
use shortwire_model::condition::Condition;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::gate::Gate;
use shortwire_model::names::Goal;
use shortwire_model::prefix::Prefix;
use shortwire_model::setting::Key;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::{Document, units};
use shortwire_protocols::dns::Queries;
use shortwire_protocols::snmp::Oid;
use shortwire_report::{csv, html, text};
use tempfile::TempDir;

pub fn arguments(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = (
        units::parse_duration(&text),
        units::parse_rate(&text),
        units::parse_link_speed(&text),
        units::parse_count(&text),
    );
    let _ = (
        units::parse_sizes(&text),
        units::parse_dscp(&text),
        units::parse_ports(&text),
        units::parse_margin(&text),
    );
    let _ = (
        text.parse::<Endpoint>(),
        text.parse::<units::Cpus>(),
        text.parse::<Oid>(),
        CpuSet::from_mask(&text),
    );
    if text.contains(['<', '>']) {
        let _ = text.parse::<Condition>();
    }
    let _ = (
        units::parse_byte_range(&text),
        units::parse_factor(&text),
        text.parse::<Gate>(),
    );
    if let Ok(prefix) = text.parse::<Prefix>() {
        assert!(
            prefix
                .spread(bytes.len())
                .into_iter()
                .all(|ip| prefix.contains(ip))
        );
    }
    if let Some((Ok(key), value)) = text
        .split_once('=')
        .map(|(key, value)| (key.parse::<Key>(), value))
    {
        // A plan holds values in this form, and is checked again when it is applied.
        if let Ok(value) = key.value(value) {
            assert_eq!(key.value(&value), Ok(value));
        }
    }
}

pub fn queries(bytes: &[u8]) {
    let _ = Queries::parse(bytes);
}

pub fn experiments(bytes: &[u8]) {
    let _ =
        shortwire_experiment::compare::file::parse(&String::from_utf8_lossy(bytes), "file", "name");
}

fn judge(snapshot: &Snapshot) {
    for goal in [Goal::Latency, Goal::Throughput] {
        let _ = diagnose(Some(snapshot), snapshot, goal, Extras::default());
        for nic in snapshot.nics.iter().take(2) {
            let request = tune::Request {
                interface: nic.name.clone(),
                goal,
                cpus: None,
                port: Some(53),
                is_host_wide: true,
                allow: Vec::new(),
            };
            let _ = tune::plan(snapshot, &request).map(|plan| tune::shell_script(&plan, snapshot));
        }
    }
}

/// A small host. Each input is added to one of its files.
const TREE: [(&str, &str); 14] = [
    (
        "proc/interrupts",
        "  CPU0 CPU1\n 24: 1 2 PCI-MSI eth0-TxRx-0\n",
    ),
    ("proc/softirqs", "  CPU0 CPU1\nNET_RX: 1 2\n"),
    ("proc/stat", "cpu 1 2 3 4 5 6 7 8\ncpu0 1 2 3 4 5 6 7 8\n"),
    ("proc/net/softnet_stat", "00000001 00000000 00000000\n"),
    ("proc/net/snmp", "Udp: InDatagrams NoPorts\nUdp: 1 2\n"),
    (
        "proc/net/dev",
        "a\nb\n eth0: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16\n",
    ),
    (
        "proc/net/udp",
        "sl\n 1: 00000000:0035 00000000:0000 07 00000000:00000000 00:0 0 0 0 99 2 0 5\n",
    ),
    ("proc/net/udp6", "sl\n"),
    (
        "proc/net/stat/nf_conntrack",
        "entries drop\n00000001 00000002\n",
    ),
    ("sys/devices/system/cpu/online", "0-1"),
    ("sys/class/net/eth0/queues/rx-0/rps_cpus", "0"),
    (
        "sos_commands/networking/ethtool_-S_eth0",
        "NIC statistics:\n rx_queue_0_packets: 1\n",
    ),
    (
        "sos_commands/networking/ethtool_-l_eth0",
        "Pre-set maximums:\nCombined: 4\n",
    ),
    (
        "sos_commands/networking/ethtool_-x_eth0",
        "RX flow hash indirection table\n 0: 0 1\n",
    ),
];

static ROOT: LazyLock<TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir_in("/dev/shm").expect("a temporary folder");
    for (name, contents) in TREE {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().expect("it is in a folder"))
            .and_then(|()| fs::write(path, contents))
            .expect("room for a small file");
    }
    root
});

pub fn host(bytes: &[u8]) {
    let [file, kept, more @ ..] = bytes else {
        return;
    };
    let (name, contents) = TREE[usize::from(*file) % TREE.len()];
    let write =
        |bytes: &[u8]| fs::write(ROOT.path().join(name), bytes).expect("room for a small file");
    write(
        &[
            &contents.as_bytes()[..contents.len().min((*kept).into())],
            more,
        ]
        .concat(),
    );
    read::from_folder(ROOT.path(), ROOT.path(), None)
        .iter()
        .for_each(judge);
    write(contents.as_bytes());
}

pub fn documents(bytes: &[u8]) {
    let Ok(document) = serde_json::from_slice::<Document>(bytes) else {
        return;
    };
    assert!(!text::document(&document).contains('\x1b'));
    let documents = std::slice::from_ref(&document);
    assert!(!html::page(documents).contains("<script"));
    csv::fields(documents).expect("memory takes every write");
    match &document {
        Document::Snapshot(snapshot) => judge(snapshot),
        Document::Plan(plan) => _ = tune::shell_script(plan, &Snapshot::default()),
        _ => {}
    }
}
