//! The counters of real drivers, and saved hosts that leave something unsaid.

use std::fs;

use serde_json::Value;

use crate::doctor_saved::captures;
use crate::support::*;

const RISE: u64 = 5000;
const RING: &str = "larger ring";
const PORT: &str = "PCIe";

/// A counter of lost packets, and a word of its fix.
type Loss = (&'static str, &'static str);

/// Each capture, its driver, and its counters.
const LOSSES: [(&str, &str, &[Loss]); 14] = [
    (
        "bnx2",
        "bnx2",
        &[("rx_fw_discards", RING), ("rx_discards", PORT)],
    ),
    (
        "bnxt_en",
        "bnxt_en",
        &[
            ("[3]: rx_discards", RING),
            ("rx_total_ring_discards", RING),
            ("rx_stat_discard", PORT),
        ],
    ),
    ("e1000e", "e1000e", &[("rx_missed_errors", RING)]),
    ("ena", "ena", &[]),
    (
        "fsl_dpaa2_eth",
        "fsl_dpaa2_eth",
        &[
            ("[hw] rx nobuffer discards", RING),
            ("[hw] rx discarded frames", "manual"),
        ],
    ),
    (
        "i40e",
        "i40e",
        &[("rx_dropped", RING), ("port.rx_dropped", PORT)],
    ),
    (
        "i40e-v2.3.2k",
        "i40e",
        &[("rx_dropped", RING), ("port.rx_dropped", PORT)],
    ),
    ("iavf", "iavf", &[("rx_discards", RING)]),
    (
        "ice",
        "ice",
        &[("rx_dropped", RING), ("rx_dropped.nic", PORT)],
    ),
    (
        "mlx5_core",
        "mlx5_core",
        &[("rx_out_of_buffer", RING), ("rx_discards_phy", PORT)],
    ),
    ("r8169", "r8169", &[("rx_missed", RING)]),
    (
        "sfc",
        "sfc",
        &[("port_rx_nodesc_drops", RING), ("port_rx_overflow", PORT)],
    ),
    ("virtio_net", "virtio_net", &[]),
    ("vmxnet3", "vmxnet3", &[("pkts rx OOB", RING)]),
];

fn capture(name: &str) -> Option<String> {
    Some(fs::read_to_string(captures()?.join("ethtool-statistics").join(name)).unwrap())
}

fn raised(capture: &str, is_raised: impl Fn(&str) -> bool) -> String {
    let line = |line: &str| match line.rsplit_once(": ") {
        Some((name, count)) if is_raised(name.trim()) => {
            format!("{name}: {}\n", count.parse::<u64>().unwrap() + RISE)
        }
        _ => format!("{line}\n"),
    };
    capture.lines().map(line).collect()
}

fn diagnose(driver: Option<&str>, samples: [&str; 2]) -> Value {
    let folder = Folder::new();
    for (root, sample) in ["1", "2"].into_iter().zip(samples) {
        fs::create_dir_all(folder.path(&format!("{root}/sos_commands/networking"))).unwrap();
        folder.write(
            &format!("{root}/sos_commands/networking/ethtool_-S_eth0"),
            sample,
        );
        if let Some(driver) = driver {
            folder.write(
                &format!("{root}/sos_commands/networking/ethtool_-i_eth0"),
                format!("driver: {driver}\n"),
            );
        }
    }
    folder.must("sw doctor --from 1 2 --json").json()
}

#[test]
fn a_rise_in_a_real_drivers_drop_counter_is_lost_once_under_its_name() {
    for (name, driver, losses) in LOSSES {
        let Some(before) = capture(name) else { return };
        for (counter, fix) in losses {
            let after = raised(&before, |name| name == *counter);
            // vmxnet3 has its name once for each queue.
            let queues = before
                .lines()
                .filter(|line| line.trim().starts_with(&format!("{counter}:")))
                .count();
            for driver in [Some(driver), None] {
                let doctor = diagnose(driver, [&before, &after]);
                assert_eq!(
                    doctor["lost"]["nic"],
                    RISE * queues as u64,
                    "{name} {counter} {driver:?}"
                );
                assert_mentions(
                    finding(&doctor, "nic-drop")["summary"].as_str().unwrap(),
                    &[counter],
                );
                if driver.is_some() {
                    assert_mentions(
                        finding(&doctor, "nic-drop")["fix"].as_str().unwrap(),
                        &[fix],
                    );
                }
            }
        }
    }
}

#[test]
fn no_real_driver_has_a_finding_for_its_history_or_its_traffic() {
    let words = [
        "drop",
        "discard",
        "miss",
        "nodesc",
        "noskb",
        "out_of_buffer",
        "overflow",
        "OOB",
        "pause",
        "xoff",
        "pfc",
        "Queue#",
    ];
    let harmless = [
        "xdp_drop",
        "dp_di_dropped",
        "smbus",
        "admin_q_pause",
        "missed_irqs",
        "arq_overflows",
    ];
    for (name, driver, _) in LOSSES {
        let Some(before) = capture(name) else { return };
        let has = |name: &str, words: &[&str]| words.iter().any(|word| name.contains(word));
        let busy = raised(&before, |name| !has(name, &words) || has(name, &harmless));
        for (driver, after) in [
            (Some(driver), &before),
            (Some(driver), &busy),
            (None, &busy),
        ] {
            assert_eq!(
                diagnose(driver, [&before, after])["findings"],
                serde_json::json!([]),
                "{name}"
            );
        }
    }
}

#[test]
fn mlx5s_two_names_for_a_pause_frame_count_once() {
    let Some(before) = capture("mlx5_core") else {
        return;
    };
    let after = raised(&before, |name| {
        ["rx_pause_ctrl_phy", "rx_global_pause"].contains(&name)
    });
    let doctor = diagnose(Some("mlx5_core"), [&before, &after]);
    assert_eq!(finding(&doctor, "pause-frames")["evidence"]["frames"], RISE);
}

/// Twelve CPUs on two nodes, and four queues whose IRQs have fired on CPUs 6 to 9. It has no sysfs.
fn bare_host() -> Folder {
    let folder = Folder::new();
    folder.must("mkdir -p host/proc host/sos_commands/processor host/sos_commands/networking");
    let mut interrupts: String = (0..12).map(|cpu| format!("  CPU{cpu}")).collect();
    for queue in 0..4 {
        let counts: String = (0..12)
            .map(|cpu| if cpu == 6 + queue { " 90000" } else { " 0" })
            .collect();
        interrupts += &format!(
            "\n {}:{counts}  PCI-MSI-edge  eth0-TxRx-{queue}",
            60 + queue
        );
    }
    folder.write("host/proc/interrupts", interrupts + "\n");
    folder.write(
        "host/sos_commands/processor/lscpu",
        "NUMA node0 CPU(s): 0-5\nNUMA node1 CPU(s): 6-11\n",
    );
    folder
}

/// The change of the IRQs, and the notes.
fn plan(folder: &Folder) -> (Value, String) {
    let plan = folder
        .must("sw tune plan --from host --interface eth0 --goal latency --json")
        .json();
    let irq = plan["changes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|change| change["key"] == "irq")
        .unwrap();
    (irq.clone(), plan["notes"].to_string())
}

#[test]
fn a_plan_keeps_off_the_cpus_that_the_command_line_isolates() {
    let folder = bare_host();
    assert_mentions(&plan(&folder).1, &["unknown whether any CPUs are isolated"]);
    for line in [
        "isolcpus=2-9",
        "isolcpus=managed_irq,domain,2-9",
        "ro nohz_full=2-9 quiet",
    ] {
        folder.write("host/proc/cmdline", format!("{line}\n"));
        assert_eq!(plan(&folder).0["value"], "10-11", "{line}");
    }
}

#[test]
fn a_plan_says_when_it_does_not_know_the_nics_node() {
    let folder = bare_host();
    let (irq, notes) = plan(&folder);
    assert!(
        irq["value"] == "6-9" && !irq["reason"].as_str().unwrap().contains("node"),
        "{irq}"
    );
    assert_mentions(
        &notes,
        &["unknown which CPUs are on the NUMA node of eth0", "node 1"],
    );

    folder.must("mkdir -p host/proc/irq/60; echo 0 >host/proc/irq/60/node");
    let (irq, notes) = plan(&folder);
    assert!(
        irq["value"] == "1-4" && !notes.contains("NUMA"),
        "{irq} {notes}"
    );
}

#[test]
fn mlx5s_queues_for_zero_copy_are_not_taken_for_channels() {
    let folder = bare_host();
    folder.must(
        "for n in 0 1 2 3 4 5 6 7; do q=host/sys/class/net/eth0/queues/rx-$n; mkdir -p $q; echo 0 \
         >$q/rps_cpus; done",
    );
    let channels =
        "Pre-set maximums:\nCombined:\t12\nCurrent hardware settings:\nRX:\t0\nCombined:\t4\n";
    folder.write("host/sos_commands/networking/ethtool_-l_eth0", channels);
    let snapshot = folder.must("sw snapshot --from host --json").json();
    assert_eq!(snapshot["nics"][0]["queues"].as_array().unwrap().len(), 4);
}
