//! The output of `ethtool` as a sosreport saves it. A live host is asked through the ioctl instead.

use std::collections::BTreeMap;

use shortwire_model::snapshot::{Nic, Offload, Values};

use super::tables::unless_empty;
use super::tree::Tree;
use crate::drivers::counters::with_unique_names;

const FOLDER: &str = "sos_commands/networking";

pub fn interfaces(tree: &Tree) -> Vec<String> {
    let interface = |file: &String| {
        ["ethtool_-i_", "ethtool_-S_"]
            .iter()
            .find_map(|start| file.strip_prefix(start))
            .map(String::from)
    };
    tree.list(FOLDER).iter().filter_map(interface).collect()
}

fn fields(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines()
        .filter_map(|line| line.rsplit_once(": ").or_else(|| line.rsplit_once(":\t")))
        .map(|(name, value)| (name.trim(), value.trim()))
}

/// Channels, rings, coalescing or pause, by the names that the ioctl's reader gives them.
fn block(text: &str) -> Option<Values> {
    let text = text
        .replace("Adaptive RX:", "adaptive_rx:")
        .replace("  TX: ", "\nadaptive_tx: ");
    let (limits, current) = text
        .split_once("Current hardware settings")
        .unwrap_or(("", &text));
    let entry = |prefix: &str, (name, value): (&str, &str)| {
        let value = match value {
            "off" => 0,
            "on" => 1,
            number => number.parse().ok()?,
        };
        let name = name
            .to_lowercase()
            .replace([' ', '-'], "_")
            .replace("autonegotiate", "autoneg");
        Some((format!("{prefix}{name}"), value))
    };
    let limits = fields(limits).filter_map(|field| entry("max_", field));
    let current = fields(current).filter_map(|field| entry("", field));
    unless_empty(limits.chain(current).collect())
}

fn offloads(text: &str) -> Option<BTreeMap<String, Offload>> {
    let kernel_names = [
        ("generic-receive-offload", "rx-gro"),
        ("large-receive-offload", "rx-lro"),
        ("ntuple-filters", "rx-ntuple-filter"),
        ("receive-hashing", "rx-hashing"),
        ("generic-segmentation-offload", "tx-generic-segmentation"),
        ("rx-checksumming", "rx-checksum"),
    ];
    let entry = |(name, state): (&str, &str)| {
        let name = kernel_names
            .iter()
            .find(|(shown, _)| *shown == name)
            .map_or(name, |(_, own)| own);
        let offload = Offload {
            is_on: state.starts_with("on"),
            is_fixed: state.contains("[fixed]"),
        };
        (offload.is_on || state.starts_with("off")).then(|| (name.to_owned(), offload))
    };
    unless_empty(fields(text).filter_map(entry).collect())
}

fn rss_table(text: &str) -> Option<Vec<usize>> {
    let row = |line: &str| {
        let (label, queues) = line.split_once(": ")?;
        label.trim().parse::<usize>().ok()?;
        queues
            .split_whitespace()
            .map(|queue| queue.parse().ok())
            .collect::<Option<Vec<usize>>>()
    };
    // Without the key that follows it, the table may have been cut short.
    let (table, _) = text.split_once("RSS hash")?;
    let entries: Vec<usize> = table.lines().filter_map(row).flatten().collect();
    (!entries.is_empty()).then_some(entries)
}

/// From `RX flow hash indirection table for eth0 with 16 RX ring(s):`.
fn rss_queues(text: &str) -> Option<usize> {
    let (before, _) = text.split_once(" RX ring(s)")?;
    let queues = before.rsplit(' ').next()?.parse().ok()?;
    (queues > 0).then_some(queues)
}

fn hash_letters(text: &str) -> Option<String> {
    let words = [
        ("L2DA", 'm'),
        ("VLAN tag", 'v'),
        ("L3 proto", 't'),
        ("IP SA", 's'),
        ("IP DA", 'd'),
        ("L4 bytes 0", 'f'),
        ("L4 bytes 2", 'n'),
    ];
    text.contains("use these fields").then(|| {
        words
            .iter()
            .filter(|(word, _)| text.contains(word))
            .map(|(_, letter)| letter)
            .collect()
    })
}

/// The complete lines of a saved command's output. Empty if the file is missing.
fn saved_output(tree: &Tree, file: &str) -> String {
    match tree.lines(&format!("{FOLDER}/{file}")) {
        Ok(lines) => lines.take(1 << 20).map(|line| line + "\n").collect(),
        Err(_) => String::new(),
    }
}

pub fn read(tree: &Tree, nic: &mut Nic) {
    let name = nic.name.clone();
    let text = |flag: char| saved_output(tree, &format!("ethtool_-{flag}_{name}"));
    let about = text('i');
    let field = |wanted: &str| {
        fields(&about)
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value.to_owned())
    };
    nic.driver = field("driver");
    nic.bus_address = field("bus-info").filter(|address| address.contains(':'));
    nic.channels = block(&text('l'));
    nic.rings = block(&text('g'));
    nic.coalescing = block(&text('c'));
    nic.pause = block(&text('a'));
    nic.offloads = offloads(&text('k'));
    nic.rss_table = rss_table(&text('x'));
    nic.rss_queues = rss_queues(&text('x'));
    nic.firmware = field("firmware-version").filter(|version| !version.is_empty());
    let counter = |(name, value): (&str, &str)| Some((name.to_owned(), value.parse().ok()?));
    nic.driver_counters = unless_empty(with_unique_names(
        fields(&text('S')).filter_map(counter).collect(),
    ));
    let mut hash_fields = BTreeMap::new();
    for flow in ["tcp4", "udp4", "tcp6", "udp6"] {
        let output = saved_output(tree, &format!("ethtool_-n_{name}_rx-flow-hash_{flow}"));
        if let Some(letters) = hash_letters(&output) {
            hash_fields.insert(flow.to_owned(), letters);
        }
    }
    nic.hash_fields = unless_empty(hash_fields);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn limits_and_settings_are_told_apart() {
        let rings = block(
            "Pre-set maximums:\nRX:\t\t4096\nRX Mini:\tn/a\nCurrent hardware \
             settings:\nRX:\t\t512\n",
        )
        .unwrap();
        assert_eq!(
            rings,
            Values::from([("max_rx".into(), 4096), ("rx".into(), 512)])
        );
        let coalescing = block("Adaptive RX: on  TX: off\nrx-usecs: 50\n").unwrap();
        assert_eq!(
            ["adaptive_rx", "adaptive_tx", "rx_usecs"].map(|name| coalescing[name]),
            [1, 0, 50]
        );
        assert_eq!(
            rss_table(
                "table for eth0 with 4 RX ring(s):\n  0:   0  1\n  2:   2  0\nRSS hash \
                 key:\n6d:5a\n"
            ),
            Some(vec![0, 1, 2, 0])
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_text_gives_an_empty_reading(
            text in "((RX|é|RSS hash|Current hardware settings|[0-9]{1,21}|on)(: |:\t| |\n)){0,20}"
        ) {
            prop_assert!(block(&text).is_none_or(|values| !values.is_empty()));
            prop_assert!(rss_table(&text).is_none_or(|table| !table.is_empty()));
        }
    }
}
