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
        let value = ["off", "on"]
            .iter()
            .position(|word| *word == value)
            .map(|state| state as u64)
            .or_else(|| value.parse().ok())?;
        Some((
            format!(
                "{prefix}{}",
                name.to_lowercase()
                    .replace([' ', '-'], "_")
                    .replace("autonegotiate", "autoneg")
            ),
            value,
        ))
    };
    unless_empty(
        fields(limits)
            .filter_map(|field| entry("max_", field))
            .chain(fields(current).filter_map(|field| entry("", field)))
            .collect(),
    )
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
        label.trim().parse::<usize>().ok().and(
            queues
                .split_whitespace()
                .map(|queue| queue.parse().ok())
                .collect::<Option<Vec<usize>>>(),
        )
    };
    // Without the key that follows it, the table may have been cut short.
    let (table, _) = text.split_once("RSS hash")?;
    Some(table.lines().filter_map(row).flatten().collect::<Vec<_>>())
        .filter(|table| !table.is_empty())
}

/// From `RX flow hash indirection table for eth0 with 16 RX ring(s):`.
fn rss_queues(text: &str) -> Option<usize> {
    text.split_once(" RX ring(s)")?
        .0
        .rsplit(' ')
        .next()?
        .parse()
        .ok()
        .filter(|&queues| queues > 0)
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

pub fn read(tree: &Tree, nic: &mut Nic) {
    let name = nic.name.clone();
    let whole_lines = |path: String| {
        tree.lines(&path)
            .map(|lines| {
                lines
                    .take(1 << 20)
                    .map(|line| line + "\n")
                    .collect::<String>()
            })
            .unwrap_or_default()
    };
    let text = |flag: char| whole_lines(format!("{FOLDER}/ethtool_-{flag}_{name}"));
    let about = text('i');
    let field = |wanted: &str| {
        fields(&about)
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value.to_owned())
    };
    (nic.driver, nic.bus_address) = (
        field("driver"),
        field("bus-info").filter(|address| address.contains(':')),
    );
    [nic.channels, nic.rings, nic.coalescing, nic.pause] =
        ['l', 'g', 'c', 'a'].map(|flag| block(&text(flag)));
    (nic.offloads, nic.rss_table) = (offloads(&text('k')), rss_table(&text('x')));
    nic.rss_queues = rss_queues(&text('x'));
    nic.firmware = field("firmware-version").filter(|version| !version.is_empty());
    let counter = |(name, value): (&str, &str)| Some((name.to_owned(), value.parse().ok()?));
    nic.driver_counters = unless_empty(with_unique_names(
        fields(&text('S')).filter_map(counter).collect(),
    ));
    let letters = |flow: &str| {
        Some((
            flow.to_owned(),
            hash_letters(&whole_lines(format!(
                "{FOLDER}/ethtool_-n_{name}_rx-flow-hash_{flow}"
            )))?,
        ))
    };
    nic.hash_fields = unless_empty(
        ["tcp4", "udp4", "tcp6", "udp6"]
            .into_iter()
            .filter_map(letters)
            .collect(),
    );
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
        fn no_text_gives_an_empty_reading(text in "((RX|é|RSS hash|Current hardware settings|[0-9]{1,21}|on)(: |:\t| |\n)){0,20}") {
            prop_assert!(block(&text).is_none_or(|values| !values.is_empty()) && rss_table(&text).is_none_or(|table| !table.is_empty()));
        }
    }
}
