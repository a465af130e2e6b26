//! Real drivers, eight CPUs on two nodes, and older kernels, in QEMU.

use serde_json::Value;
use shortwire_testbed::{Guest, Process, VIRTIO_IP};

use crate::support::*;

pub fn boot(series: &str) -> Option<Guest> {
    Guest::boot(series, 8, &[SHORTWIRE, "ethtool", "nft", "ip"])
}

#[track_caller]
pub fn json(guest: &mut Guest, args: &str) -> Value {
    guest
        .run(&format!("shortwire {args} --json"))
        .expect_status(0)
        .json()
}

/// Starts our server, which `stop` ends.
pub fn serve(guest: &mut Guest, args: &str) {
    guest.must(&format!(
        "shortwire serve --json {args} >/tmp/served 2>/tmp/serving & echo $! >/tmp/server; until \
         grep -q listening /tmp/serving; do kill -0 $! || {{ cat /tmp/serving >&2; exit 1; }}; \
         sleep 0.1; done"
    ));
}

pub fn stop(guest: &mut Guest) -> Value {
    guest
        .run(
            "kill $(cat /tmp/server); until tail -n 1 /tmp/served | grep -q '^}'; do sleep 0.1; \
             done; cat /tmp/served; rm /tmp/serv*",
        )
        .json()
}

/// Keeps the guest busy from 512 source ports, until it is dropped.
fn load(guest: &Guest) -> Process {
    let mut load = guest.outside.spawn(&format!(
        "{SHORTWIRE} load {VIRTIO_IP} --flows 512 --rate 1500 --batch 1 --duration 10m"
    ));
    load.wait_for_progress();
    load
}

/// Aims each receive queue's IRQ at the CPU that a shell expression of `$queue` gives.
fn place_irqs(guest: &mut Guest, cpu: &str) {
    guest.must(&format!(
        "awk '/-input/ {{ sub(\":\", \"\", $1); sub(\".*input.\", \"\", $NF); print $1, $NF }}' \
         /proc/interrupts |
         while read irq queue; do echo $(({cpu})) >/proc/irq/$irq/smp_affinity_list; done"
    ));
}

/// The command that a finding's fix starts with.
fn apply_fix(guest: &mut Guest, finding: &Value) {
    guest.must(finding["fix"].as_str().unwrap().split('`').nth(1).unwrap());
}

fn check_snapshot(guest: &mut Guest) {
    let snapshot = json(guest, "snapshot");
    let cpus = snapshot["cpus"].as_array().unwrap();
    assert_eq!(
        (cpus.len(), &cpus[5]["node"], &cpus[5]["siblings"]),
        (8, &1.into(), &"4-5".into())
    );
    let nic = |name: &str| {
        snapshot["nics"]
            .as_array()
            .unwrap()
            .iter()
            .find(|nic| nic["name"] == name)
            .unwrap()
    };
    let (virtio, e1000e) = (nic("eth0"), nic("eth1"));
    assert_eq!(
        (
            &virtio["driver"],
            &virtio["node"],
            &virtio["channels"]["combined"]
        ),
        (&"virtio_net".into(), &1.into(), &8.into())
    );
    let interrupts = guest.must("cat /proc/interrupts");
    let irq = |ending: String| {
        interrupts
            .lines()
            .find(|line| line.ends_with(&ending))
            .unwrap()
            .split(':')
            .next()
            .unwrap()
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    for index in 0..8 {
        let queue = &virtio["queues"][index];
        assert_eq!(
            [&queue["rx_irq"], &queue["tx_irq"]].map(number),
            ["input", "output"].map(|way| irq(format!("-{way}.{index}")))
        );
        assert!(queue["rx_packets"].is_u64(), "{queue}");
    }
    assert_eq!(
        [
            &e1000e["queues"][0]["rx_irq"],
            &e1000e["queues"][0]["tx_irq"]
        ]
        .map(number),
        ["rx", "tx"].map(|way| irq(format!("eth1-{way}-0")))
    );
    let shown = guest
        .must("ethtool -g eth1; ethtool -c eth1")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert_mentions(
        &shown,
        &[
            &format!("settings: RX: {}", e1000e["rings"]["rx"]),
            &format!("rx-usecs: {}", e1000e["coalescing"]["rx_usecs"]),
        ],
    );
    assert_eq!(virtio["rss_table"].as_array().unwrap().len(), 128);
}

#[test]
fn planted_faults_are_found_on_real_drivers_and_their_fixes_work() {
    let Some(mut guest) = boot("6.1") else { return };
    check_snapshot(&mut guest);
    let doctor = |guest: &mut Guest| json(guest, "doctor --interface eth0 --duration 1s");
    assert_eq!(doctor(&mut guest)["counts"]["problems"], 0);

    guest.must("ethtool -K eth0 rxhash on; ethtool -N eth0 rx-flow-hash udp4 sdfn");
    serve(&mut guest, "--steer shared");
    let _load = load(&guest);
    assert_eq!(
        finding(&doctor(&mut guest), "shared-socket")["evidence"]["cpus"],
        8
    );

    place_irqs(&mut guest, "0");
    guest.must(
        "ethtool -X eth0 equal 2; for queue in /sys/class/net/eth0/queues/tx-*; do echo 0 \
         >$queue/xps_cpus; done",
    );
    let planted = doctor(&mut guest);
    let evidence = [
        ("irqs-stacked", "cpus", 1),
        ("irqs-wrong-node", "far_irqs", 8),
        ("idle-queues", "idle_queues", 6),
        ("xps-missing", "queues", 8),
    ];
    for (id, name, expected) in evidence {
        assert_eq!(finding(&planted, id)["evidence"][name], expected, "{id}");
        apply_fix(&mut guest, finding(&planted, id));
    }
    let fixed = doctor(&mut guest);
    assert!(
        !evidence.iter().any(|(id, ..)| has_finding(&fixed, id)),
        "{:#}",
        fixed["findings"]
    );

    place_irqs(&mut guest, "queue % 4");
    let far = doctor(&mut guest);
    assert!(
        has_finding(&far, "irqs-wrong-node") && !has_finding(&far, "irqs-stacked"),
        "{:#}",
        far["findings"]
    );

    guest.must(
        "modprobe nf_tables; modprobe nft_ct; echo 64 >/proc/sys/net/netfilter/nf_conntrack_max",
    );
    guest.must(
        "nft 'table inet t { chain c { type filter hook input priority 0; ct state established \
         accept; }; }'",
    );
    let full = doctor(&mut guest);
    assert_eq!(
        finding(&full, "conntrack-full")["evidence"]["max_entries"],
        64
    );
    assert!(
        finding(&full, "conntrack-full")["severity"] != "info"
            && !has_finding(&full, "firewall-drop"),
        "{:#}",
        full["findings"]
    );
}

#[test]
fn a_newer_kernels_queues_and_a_bond_under_a_vlan_are_read() {
    let Some(mut guest) = boot("6.12") else {
        return;
    };
    check_snapshot(&mut guest);
    guest.must(
        "modprobe bonding; modprobe 8021q; /opt/ip link set eth0 down; /opt/ip link set eth0 \
         master bond0; /opt/ip link set bond0 up
         /opt/ip link add link bond0 name bond0.7 type vlan id 7; echo 0 \
         >/sys/devices/system/cpu/cpu2/online",
    );
    let snapshot = json(&mut guest, "snapshot --interface bond0.7");
    let names: Vec<&Value> = snapshot["nics"]
        .as_array()
        .unwrap()
        .iter()
        .map(|nic| &nic["name"])
        .collect();
    assert_eq!(names, ["eth0", "bond0", "bond0.7"]);
    assert_eq!(
        (&snapshot["cpus"][2]["id"], &snapshot["offline_cpus"]),
        (&3.into(), &"2".into())
    );
    assert!(
        snapshot["cpus"]
            .as_array()
            .unwrap()
            .iter()
            .all(|cpu| cpu["softnet"].is_object())
    );
    assert!(
        !guest.must("cat /proc/modules").contains("nf_tables"),
        "a snapshot must load no module"
    );
}

#[test]
fn steering_by_cpu_gives_each_of_eight_workers_its_own_cpus_packets() {
    let Some(mut guest) = boot("6.1") else { return };
    guest.must("ethtool -K eth0 rxhash on; ethtool -N eth0 rx-flow-hash udp4 sdfn");
    place_irqs(&mut guest, "queue");
    // An IRQ moves only after its next interrupt.
    guest.outside.run(&format!(
        "{SHORTWIRE} load {VIRTIO_IP} --flows 512 --rate 1k --count 1024 --timeout 100ms"
    ));
    let received = |guest: &mut Guest| {
        let snapshot = json(guest, "snapshot --interface eth0");
        std::array::from_fn::<u64, 8, _>(|queue| {
            number(&snapshot["nics"][0]["queues"][queue]["rx_packets"])
        })
    };
    // An order in which a worker's number is not its CPU's.
    serve(&mut guest, "--steer cpu --cpus 5,2,7,0,3,6,1,4");
    let before = received(&mut guest);
    let run = run_in(
        &guest.outside,
        &format!("load {VIRTIO_IP} --flows 512 --window 8 --count 4096 --warmup 0 --timeout 10s"),
    );
    let after = received(&mut guest);
    assert_eq!(run["counts"]["received"], 4096);
    for worker in stop(&mut guest)["workers"].as_array().unwrap() {
        let (cpu, requests) = (number(&worker["cpu"]) as usize, number(&worker["requests"]));
        // A queue may also have had an ARP packet or two.
        assert!(
            requests > 200 && (requests..=requests + 2).contains(&(after[cpu] - before[cpu])),
            "{worker} {before:?} {after:?}"
        );
    }
}

#[test]
fn every_command_works_or_degrades_on_linux_6_1() {
    let Some(mut guest) = boot("6.1") else { return };
    guest.must("modprobe veth");
    let patient = "--count 200 --warmup 0 --timeout 10s";
    for (client, server) in [
        ("socket", "socket"),
        ("mmsg", "mmsg"),
        ("io-uring", "io-uring"),
        ("af-packet", "af-packet"),
        ("af-xdp", "af-xdp"),
        ("af-xdp", "xdp"),
    ] {
        assert_all_answered(
            &json(
                &mut guest,
                &format!(
                    "load --lab --flows 4 --window 8 {patient} --io {client} --server-args '--io \
                     {server}'"
                ),
            ),
            200,
        );
    }
    assert_all_answered(
        &json(&mut guest, &format!("ping --lab --tcp {patient}")),
        200,
    );

    for flags in ["", "--tcp --detail"] {
        let explained = json(
            &mut guest,
            &format!("explain --lab {patient} {flags} --server-args '--work 20ms'"),
        );
        let application = stage(&explained, "server", "application");
        assert!(
            number(&application["typical_ns"]).abs_diff(20_000_000) < 3_000_000,
            "{}",
            stage_table(&explained)
        );
        assert!(
            explained["method"] == "bpf"
                && application["covers"]
                    .as_array()
                    .unwrap()
                    .contains(&"copy".into()),
            "{}",
            explained["notes"]
        );
        assert_mentions(
            explained["notes"][0].as_str().unwrap(),
            &["merged", "sk_data_ready"],
        );
    }
    // With trains of replies, the count may be off by the requests in hand.
    serve(&mut guest, "--workers 2 --batch 1");
    let _load = guest.outside.spawn(&format!(
        "{SHORTWIRE} load {VIRTIO_IP} --rate 200 --batch 1 --duration 10m"
    ));
    let watched = json(&mut guest, "explain --port 4321 --duration 1s");
    assert!(
        watched["port"]["is_paired"] == true
            && watched["port"]["read"].is_null()
            && watched["port"]["unanswered"] == 0,
        "{}",
        watched["port"]
    );
    assert!(number(&json(&mut guest, "profile --duration 1s --frequency 97")["samples"]) > 0);
    assert_eq!(json(&mut guest, "top")["cpus"].as_array().unwrap().len(), 8);
    assert_eq!(
        json(&mut guest, "budget --link 10G --frame 64")["ns_per_packet"],
        67.2
    );
}

#[test]
fn af_packet_spreads_the_packets_of_a_cpu_that_has_no_worker() {
    let Some(mut guest) = Guest::boot("6.1", 4, &[SHORTWIRE, "ethtool"]) else {
        return;
    };
    guest.must("ethtool -K eth0 rxhash on");
    place_irqs(&mut guest, "0");
    serve(
        &mut guest,
        "--io af-packet --interface eth0 --steer cpu --workers 2 --cpus 2,3",
    );
    run_in(
        &guest.outside,
        &format!("load {VIRTIO_IP} --flows 64 --rate 500 --count 256 --warmup 0"),
    );
    let served = stop(&mut guest);
    assert!(
        served["workers"]
            .as_array()
            .unwrap()
            .iter()
            .all(|worker| number(&worker["requests"]) > 40),
        "{served}"
    );
}
