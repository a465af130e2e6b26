//! Reading a driver's own counters: which are losses, and which names stand for one and the same
//! event.

use std::collections::BTreeMap;

use shortwire_model::snapshot::{Nic, Values};

use crate::delta::total;

/// The kernel's own name for packets that found no buffer, which a few drivers report.
const STANDARD_OVERRUNS: &str = "rx-hw-drop-overruns";
/// In the name of a counter that no table knows.
const RING_WORDS: [&str; 7] = [
    "nobuf",
    "no_buf",
    "out_of_buf",
    "nodesc",
    "no_desc",
    "overrun",
    "missed",
];
const DROP_WORDS: [&str; 5] = ["drop", "discard", "overflow", "fifo_err", "fifo_full"];
/// These count what was sent, turned away on purpose, or no packet at all. Intel's
/// `rx_no_buffer_count` only waited.
const OTHER_WORDS: [&str; 14] = [
    "tx",
    "xdp",
    "filter",
    "vlan",
    "mcast",
    "multicast",
    "smbus",
    "mgmt",
    "byte",
    "irq",
    "pause",
    "fdir",
    "tstamp",
    "no_buffer_count",
];

/// Where in the NIC a packet was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Its queue's ring had no free buffer.
    Ring,
    /// Before that: the port's buffer was full, because the card or its bus didn't keep up.
    Port,
    /// After that: the driver could not get memory for it.
    Memory,
    /// Only the counter's name says that it is a loss.
    Unknown,
}

/// One kind of loss, under each name that it may have. A `#` stands for any queue's number.
pub struct Loss {
    pub stage: Stage,
    pub names: &'static [&'static str],
    /// A counter whose presence gives these another meaning.
    pub unless: &'static str,
}

pub const fn loss(stage: Stage, names: &'static [&'static str]) -> Loss {
    Loss {
        stage,
        names,
        unless: "",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counted {
    pub stage: Stage,
    /// The counter's own, or with `*` for the number if it is several queues' sum.
    pub name: String,
    pub count: u64,
}

/// vmxnet3 repeats its names for each queue, under headings such as `Rx Queue#` whose value is the
/// queue's number.
pub fn with_unique_names(counters: Vec<(String, u64)>) -> Values {
    let mut unique = Values::new();
    let mut heading = String::new();
    let mut repeats: BTreeMap<String, usize> = BTreeMap::new();
    for (name, count) in counters {
        if let Some(title) = name.trim().strip_suffix('#') {
            heading = format!("{title} {count}: ");
            continue;
        }
        let name = format!("{heading}{}", name.trim());
        let seen = repeats.entry(name.clone()).or_default();
        *seen += 1;
        let name = if *seen == 1 {
            name
        } else {
            format!("{name} ({seen})")
        };
        unique.insert(name, count);
    }
    unique
}

/// The name with a `#` for each number.
fn shape(name: &str) -> String {
    let mut shape = String::new();
    for c in name.trim().chars() {
        if !c.is_ascii_digit() {
            shape.push(c);
        } else if !shape.ends_with('#') {
            shape.push('#');
        }
    }
    shape
}

/// The counters that are above 0, by shape, so that those of a NIC's queues are summed. Each value
/// is the name to show and the count.
fn by_shape<'a>(counters: impl Iterator<Item = (&'a str, u64)>) -> BTreeMap<String, (String, u64)> {
    let mut sums: BTreeMap<String, (String, u64)> = BTreeMap::new();
    for (name, count) in counters.filter(|(_, count)| *count > 0) {
        let shape = shape(name);
        if let Some((shown, sum)) = sums.get_mut(&shape) {
            *shown = shape.replace('#', "*");
            *sum = sum.saturating_add(count);
        } else {
            sums.insert(shape, (name.trim().into(), count));
        }
    }
    sums
}

fn stage_by_name(name: &str) -> Option<Stage> {
    let name = name.to_lowercase().replace([' ', '-'], "_");
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if has(&OTHER_WORDS) {
        None
    } else if has(&RING_WORDS) {
        Some(Stage::Ring)
    } else {
        has(&DROP_WORDS).then_some(Stage::Unknown)
    }
}

/// What an XDP program drops is dropped on purpose. The device's own counters, which have `hw` in
/// their names, don't include those drops.
fn leave_out_xdp_drops(losses: &mut Vec<Counted>, sums: &BTreeMap<String, (String, u64)>) {
    let of_xdp = sums
        .iter()
        .filter(|(shape, _)| shape.starts_with("rx") && shape.ends_with("xdp_drops"));
    let on_purpose = of_xdp.map(|(_, (_, count))| *count).max().unwrap_or(0);
    for loss in losses.iter_mut().filter(|loss| !loss.name.contains("hw")) {
        loss.count = loss.count.saturating_sub(on_purpose);
    }
    losses.retain(|loss| loss.count > 0);
}

/// The losses among a NIC's `counters`, which are totals or gains. Each packet is in one, and the
/// largest is first.
pub fn losses<'a>(nic: &Nic, counters: impl Iterator<Item = (&'a str, u64)>) -> Vec<Counted> {
    let sums = by_shape(counters);
    let counted = |stage: Stage, shape: &str| {
        sums.get(shape).map(|(name, count)| Counted {
            stage,
            name: name.clone(),
            count: *count,
        })
    };
    // Several names may count one event, so only the largest is kept. `rev` makes the first of them
    // win a tie.
    let largest = |all: Vec<Counted>| all.into_iter().rev().max_by_key(|each| each.count);
    let known = super::of(nic).losses;
    if known.is_empty() {
        let mut all: Vec<Counted> = sums
            .keys()
            .filter_map(|shape| counted(stage_by_name(shape)?, shape))
            .collect();
        if super::of(nic).counts_xdp_as_drops {
            leave_out_xdp_drops(&mut all, &sums);
        }
        all.sort_by_key(|each| each.stage);
        return largest(all).into_iter().collect();
    }

    let has = |name: &str| {
        nic.driver_counters
            .as_ref()
            .is_some_and(|counters| counters.contains_key(name))
    };
    let mut losses: Vec<Counted> = Vec::new();
    for loss in known.iter().filter(|loss| !has(loss.unless)) {
        let candidates = loss
            .names
            .iter()
            .filter_map(|name| counted(loss.stage, name));
        losses.extend(largest(candidates.collect()));
    }
    if !losses.iter().any(|each| each.stage == Stage::Ring) {
        losses.extend(counted(Stage::Ring, STANDARD_OVERRUNS));
    }
    losses.sort_by_key(|each| std::cmp::Reverse(each.count));
    losses
}

/// Whether its counters would show a full ring.
pub fn has_ring_counter(nic: &Nic) -> bool {
    let of_ring = super::of(nic)
        .losses
        .iter()
        .filter(|loss| loss.stage == Stage::Ring);
    let names: Vec<&str> = of_ring.flat_map(|loss| loss.names).copied().collect();
    nic.driver_counters
        .iter()
        .flatten()
        .any(|(name, _)| names.contains(&shape(name).as_str()))
}

/// Pause frames in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pauses {
    pub whole_link: u64,
    /// Priority flow control, which stops one class of traffic.
    pub by_priority: u64,
}

/// Whether a counter is of pause frames of this kind. `direction` is `rx` or `tx`.
fn counts_pauses(name: &str, direction: &str, is_by_priority: bool) -> bool {
    const NO_FRAMES: [&str; 6] = ["duration", "transition", "storm", "time", "event", "xon"];
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    has(&["pause", "xoff", "pfc_frames"])
        && name.contains(direction)
        && !has(&NO_FRAMES)
        && has(&["prio", "pfc"]) == is_by_priority
}

/// A driver may count one frame under several names, so each direction has the largest of its
/// counters.
pub fn pauses<'a>(counters: impl Iterator<Item = (&'a str, u64)>) -> Pauses {
    let sums = by_shape(counters);
    let frames = |is_by_priority: bool| {
        let in_direction = |direction: &str| {
            let matching = sums
                .iter()
                .filter(|(shape, _)| counts_pauses(shape, direction, is_by_priority));
            matching.map(|(_, (_, count))| *count).max().unwrap_or(0)
        };
        total(["rx", "tx"].map(in_direction))
    };
    let by_priority = frames(true);
    // mlx5 has both kinds in its port's counter.
    Pauses {
        whole_link: frames(false).saturating_sub(by_priority),
        by_priority,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lost(driver: &str, counters: &[(&str, u64)]) -> Vec<(Stage, String, u64)> {
        let driver_counters = Some(
            counters
                .iter()
                .map(|&(name, count)| (name.into(), count))
                .collect(),
        );
        let nic = Nic {
            driver: Some(driver.into()),
            driver_counters,
            ..Nic::default()
        };
        losses(&nic, counters.iter().copied())
            .into_iter()
            .map(|each| (each.stage, each.name, each.count))
            .collect()
    }

    #[test]
    fn a_total_and_its_queues_are_one_loss() {
        let queues = [("[0]: rx_discards", 70), ("[11]: rx_discards", 30)];
        assert_eq!(
            lost("bnxt_en", &queues),
            [(Stage::Ring, "[*]: rx_discards".into(), 100)]
        );
        let with_total = [&queues[..], &[("rx_total_ring_discards", 100)]].concat();
        assert_eq!(
            lost("bnxt_en", &with_total),
            [(Stage::Ring, "rx_total_ring_discards".into(), 100)]
        );
        assert_eq!(
            lost("new", &with_total)
                .iter()
                .map(|each| each.2)
                .sum::<u64>(),
            100
        );
    }

    #[test]
    fn one_name_means_what_this_version_of_the_driver_means() {
        assert_eq!(
            lost("i40e", &[("rx_dropped", 9)]),
            [(Stage::Ring, "rx_dropped".into(), 9)]
        );
        assert_eq!(
            lost("i40e", &[("rx_dropped", 9), ("rx_missed_errors", 0)]),
            []
        );
    }

    #[test]
    fn an_unknown_drivers_names_are_taken_at_their_word() {
        let harmless = [
            ("tx_dropped", 9),
            ("rx_xdp_drop", 9),
            ("rx_discard_bytes", 9),
            ("rx_packets", 9),
        ];
        assert_eq!(lost("new", &harmless), []);
        assert_eq!(
            lost("new", &[("Rx Discards", 9)]),
            [(Stage::Unknown, "Rx Discards".into(), 9)]
        );
        let standard = [("rx-hw-drops", 9), (STANDARD_OVERRUNS, 9)];
        for driver in ["virtio_net", "mlx5_core"] {
            assert_eq!(
                lost(driver, &standard),
                [(Stage::Ring, STANDARD_OVERRUNS.into(), 9)]
            );
        }
    }

    #[test]
    fn what_an_xdp_filter_drops_on_virtio_is_no_loss() {
        let filtered = [
            ("rx_drops", 90),
            ("rx0_drops", 90),
            ("rx_xdp_drops", 90),
            ("rx0_xdp_drops", 90),
        ];
        assert_eq!(lost("virtio_net", &filtered), []);
        let with_more = [("rx_drops", 100), ("rx_xdp_drops", 90)];
        assert_eq!(
            lost("virtio_net", &with_more),
            [(Stage::Unknown, "rx_drops".into(), 10)]
        );
    }

    #[test]
    fn a_pause_frame_counts_once() {
        let counters = [
            ("rx_pause_ctrl_phy", 5),
            ("rx_global_pause", 5),
            ("tx_global_pause", 1),
            ("admin_q_pause", 7),
        ];
        assert_eq!(
            pauses(counters.into_iter()),
            Pauses {
                whole_link: 6,
                by_priority: 0
            }
        );
        let counters = [
            ("rx_pause_ctrl_phy", 5),
            ("rx_prio3_pause", 5),
            ("rx_prio3_pause_duration", 900),
        ];
        assert_eq!(
            pauses(counters.into_iter()),
            Pauses {
                whole_link: 0,
                by_priority: 5
            }
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_counter_is_lost_to_another_of_its_name(
            names in prop::collection::vec("(Rx Queue#| a|a|b)", 0..30)
        ) {
            let unique = with_unique_names(names.iter().map(|name| (name.clone(), 1)).collect());
            let counters = names.iter().filter(|name| !name.ends_with('#'));
            prop_assert_eq!(unique.len(), counters.count());
        }
    }
}
