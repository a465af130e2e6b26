//! `budget` against published figures.

use shortwire_testbed::Bed;

use crate::support::*;

#[test]
fn line_rates_are_the_published_ones() {
    for (args, per_s, ns) in [
        ("--link 10G --frame 64", 14_880_952.0, 67.2),
        ("--link 10GbE --frame 1518", 812_744.0, 1230.4),
        ("--link '10 Gbit/s' --payload 100", 7_530_120.0, 132.8),
        ("--link 10g --payload 100 --ipv6 --vlan", 6_578_947.0, 152.0),
        ("--link 1000Mbps --payload 0", 1_488_095.0, 672.0),
        ("--link 1G --payload 1448 --tcp", 81_274.0, 12_304.0),
    ] {
        let budget = run(&format!("budget {args}"));
        assert_eq!(
            (
                budget["packets_per_s"].as_f64(),
                budget["ns_per_packet"].as_f64()
            ),
            (Some(per_s), Some(ns)),
            "{args}"
        );
    }
    assert_mentions(
        &shortwire("budget --link 10G --frame 64").stdout,
        &["14,880,952", "67.2 ns"],
    );
    for bad in [
        "--link 10 --frame 64",
        "--link 10G",
        "--link 10G --frame 0",
        "--link 10G --frame 64 --payload 1",
        "--link 10G --frame 64 --vlan",
        "--link 1G --payload 1MiB",
    ] {
        shortwire(&format!("budget {bad}")).expect_status(2);
    }
}

#[test]
fn measuring_gives_every_cost_and_datapath() {
    if Bed::new().and(two_cpus()).is_none() {
        return;
    }
    let budget = run("budget --link 10G --payload 100 --measure");
    let costs = budget["costs"].as_array().unwrap();
    let time = |name: &str| {
        costs.iter().find(|cost| cost["name"] == name).unwrap()["time_ns"]
            .as_f64()
            .unwrap()
    };
    assert!(
        time("l1_hit") < time("memory") && time("locked_operation") < time("cross_core_wakeup"),
        "{costs:?}"
    );
    for datapath in budget["datapaths"].as_array().unwrap() {
        let [cores, per_s] = ["cores", "transactions_per_s"].map(|name| {
            datapath[name]
                .as_f64()
                .unwrap_or_else(|| panic!("{datapath}"))
        });
        assert!((cores * per_s - 7_530_120.0).abs() < 1.0);
    }
}
