//! `tune` on real drivers in QEMU, checked by `ethtool` and the kernel's own files.

use shortwire_testbed::{Guest, VIRTIO_IP};

use crate::guest::{boot, json, serve};
use crate::support::*;

/// An igb starts with a block of entries for each queue, and a reset deals them out in turn. Both
/// are the default.
fn with_one_default_table(dump: &str) -> String {
    let table = |queue_of: fn(usize) -> usize| -> String {
        let row = |first: usize| {
            let entries: String = (first..first + 8)
                .map(|at| format!(" {}", queue_of(at)))
                .collect();
            format!("{first}:{entries}\n")
        };
        (0..128).step_by(8).map(row).collect()
    };
    dump.replace(&table(|at| at / 32), &table(|at| at % 4))
}

pub fn dump(guest: &mut Guest) -> String {
    let dump: String = guest
        .run(
            "for nic in eth0 eth1; do for flag in l g c k x; do ethtool -$flag $nic; done; \
             ethtool -a $nic | head -n 4; ethtool -n $nic rx-flow-hash udp4; done 2>&1
         cd /sys/class/net; grep . eth*/queues/*/[rx]ps_cpus eth*/queues/*/rps_flow_cnt \
             eth*/threaded eth*/napi_defer_hard_irqs eth*/gro_flush_timeout
         grep . /proc/sys/net/core/rmem_max /proc/sys/net/core/rps_sock_flow_entries \
             /proc/sys/net/core/busy_* /proc/sys/net/core/netdev_max_backlog \
             /sys/devices/system/cpu/cpu*/power/pm_qos*
         awk '/virtio.*put|eth1-/ { sub(\":\", \"\", $1); print $1, $NF }' /proc/interrupts | \
             while read irq name; do echo $name $(cat /proc/irq/$irq/smp_affinity_list); done",
        )
        .stdout
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n")
        .collect();
    with_one_default_table(&dump)
}

#[track_caller]
pub fn assert_restored(guest: &mut Guest, original: &str) {
    json(guest, "tune revert");
    let now = dump(guest);
    let differences: Vec<_> = original
        .lines()
        .zip(now.lines())
        .filter(|(old, new)| old != new)
        .collect();
    assert!(now == original, "{differences:#?}");
}

pub fn apply(guest: &mut Guest, interface: &str, changes: &str) -> serde_json::Value {
    json(
        guest,
        &format!(
            "tune apply --yes --interface {interface} --set {}",
            changes.replace(' ', " --set ")
        ),
    )
}

/// The packets that each CPU took in while 512 flows sent.
fn packets_by_cpu(guest: &mut Guest) -> Vec<u64> {
    let read = |guest: &mut Guest| -> Vec<u64> {
        guest
            .must("cat /proc/net/softnet_stat")
            .lines()
            .map(|row| u64::from_str_radix(&row[..8], 16).unwrap())
            .collect()
    };
    let send = |guest: &Guest| {
        guest.outside.run(&format!(
            "{SHORTWIRE} load {VIRTIO_IP} --flows 512 --rate 1k --count 512 --warmup 0 --timeout \
             100ms"
        ))
    };
    // An IRQ moves only after its next interrupt.
    send(guest);
    let before = read(guest);
    send(guest);
    read(guest)
        .iter()
        .zip(before)
        .map(|(after, before)| after - before)
        .collect()
}

fn busy_cpus(guest: &mut Guest) -> Vec<usize> {
    packets_by_cpu(guest)
        .into_iter()
        .enumerate()
        .filter(|(_, packets)| *packets > 20)
        .map(|(cpu, _)| cpu)
        .collect()
}

#[test]
fn every_setting_shows_in_ethtool_and_reverts_on_both_drivers() {
    let Some(mut guest) = boot("6.1") else { return };
    guest.must(
        "echo 3 >/sys/class/net/eth0/queues/rx-7/rps_cpus; echo 5 >/proc/irq/$(awk -F: '/input.6/ \
         { print $1 + 0 }' /proc/interrupts)/smp_affinity",
    );
    let original = dump(&mut guest);
    apply(
        &mut guest,
        "eth0",
        "channels=4 rxhash=on rss-table=1,3 hash-udp4=sd irq=7,6,5,4 gro=off xps=off rps.0=0-1 \
         rfs=64 threaded-napi=on defer-irqs=2 gro-flush-timeout=20us",
    );
    apply(
        &mut guest,
        "eth1",
        "rx-ring=512 tx-ring=128 rx-usecs=50 pause-autoneg=off pause-rx=off pause-tx=off irq=3 \
         c-state-limit=10us sysctl.net.core.rmem_max=999999",
    );
    assert_mentions(
        &dump(&mut guest),
        &[
            "Combined: 4",
            "0: 1 3 1 3",
            "receive-hashing: on",
            "-input.1 6\n",
            "-output.3 4\n",
            "eth0/queues/rx-0/rps_cpus:03",
            "eth0/queues/tx-2/xps_cpus:00",
            "rx-3/rps_flow_cnt:64",
            "eth0/threaded:1",
            "irqs:2",
            "timeout:20000",
            "RX: 512",
            "TX: 128",
            "rx-usecs: 50",
            "Autonegotiate: off\nRX: off\nTX: off",
            "eth1-rx-0 3\n",
            "cpu7/power/pm_qos_resume_latency_us:10",
            "rmem_max:999999",
        ],
    );
    assert_restored(&mut guest, &original);

    // The link is away for half a second after a reset, and the driver negotiates pause frames when
    // it is back.
    let script = r#"echo '{"kind":"plan","version":1,"interface":"eth1",
        "changes":[{"key":"rx-ring","value":"512"}]}' >/tmp/ring
        shortwire tune export /tmp/ring --format shell >/tmp/ring.sh; sh /tmp/ring.sh"#;
    for reset in [
        "shortwire tune apply --yes --interface eth1 --set rx-ring=512",
        "shortwire tune revert",
        script,
    ] {
        guest.must(&format!("{reset}; grep 1 /sys/class/net/eth1/carrier"));
    }
    guest.must(
        "ethtool -G eth1 rx 256; until grep 1 /sys/class/net/eth1/carrier; do sleep 0.1; done",
    );

    for (interface, goal) in [
        ("eth0", "latency"),
        ("eth0", "throughput"),
        ("eth1", "latency"),
        ("eth1", "throughput"),
    ] {
        json(
            &mut guest,
            &format!("tune plan --interface {interface} --goal {goal} --host-wide --out /tmp/plan"),
        );
        assert_eq!(
            [1, 2].map(|_| json(&mut guest, "tune apply --yes /tmp/plan")["changed"].clone()),
            [true, false],
            "{interface} {goal}"
        );
        assert_restored(&mut guest, &original);
    }

    apply(
        &mut guest,
        "eth0",
        "rxhash=on hash-udp4=sdfn rss-table=0-1 irq=5,2",
    );
    assert_eq!(busy_cpus(&mut guest), [2, 5]);
    apply(&mut guest, "eth0", "hash-udp4=sd");
    assert_eq!(busy_cpus(&mut guest).len(), 1);
    apply(&mut guest, "eth0", "hash-udp4=sdfn rps=6-7");
    assert_eq!(busy_cpus(&mut guest), [6, 7]);
    assert_restored(&mut guest, &original);
}

#[test]
fn a_plan_is_not_written_through_a_link_that_the_kernel_protects() {
    let Some(mut guest) = Guest::boot("6.1", 4, &[SHORTWIRE]) else {
        return;
    };
    guest.must(
        "sysctl -w fs.protected_symlinks=1; chmod 1777 /tmp; echo kept >/etc/file; ln -s \
         /etc/file /tmp/plan; chown -h 9 /tmp/plan",
    );
    let plan = "shortwire tune plan --interface eth0 --goal latency --out /tmp/plan";
    assert_mentions(
        &guest.run(plan).expect_status(2).stderr,
        &["Permission denied"],
    );
    assert_eq!(guest.must("cat /etc/file"), "kept\n");
    assert_mentions(
        &guest.must(&format!(
            "chown -h 0 /tmp/plan; {plan} >/dev/null; cat /etc/file"
        )),
        &["changes"],
    );
}

#[test]
fn masks_wider_than_32_cpus_work() {
    let Some(mut guest) = Guest::boot("6.1", 40, &[SHORTWIRE, "ethtool"]) else {
        return;
    };
    let original = dump(&mut guest);
    apply(&mut guest, "eth0", "irq=31,32,39 rps.1=0,31-32,39 xps=auto");
    assert_mentions(
        &dump(&mut guest),
        &[
            "-input.1 32\n",
            "rx-1/rps_cpus:81,80000001",
            "eth0/queues/tx-0/xps_cpus:03,00030003",
        ],
    );
    assert_restored(&mut guest, &original);
}

#[test]
fn the_script_irqbalance_modules_rfs_and_steer_do_as_planned() {
    let irqbalance = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/guest/irqbalance");
    let Some(mut guest) = Guest::boot(
        "6.1",
        8,
        &[
            SHORTWIRE,
            "ethtool",
            "ip",
            "xtables-legacy-multi",
            irqbalance,
        ],
    ) else {
        return;
    };
    let original = dump(&mut guest);
    for (interface, goal) in [("eth0", "latency"), ("eth1", "throughput")] {
        json(
            &mut guest,
            &format!("tune plan --interface {interface} --goal {goal} --host-wide --out /tmp/plan"),
        );
        guest.must(&format!(
            "shortwire tune export /tmp/plan --format shell >/tmp/{interface}.sh; shortwire tune \
             apply --yes /tmp/plan"
        ));
    }
    let applied = dump(&mut guest);
    assert_restored(&mut guest, &original);
    guest.must("sh /tmp/eth0.sh; sh /tmp/eth1.sh");
    assert_restored(&mut guest, &applied);

    // With RFS, a connected socket's packets go to the CPU of its reader.
    let _echo = Server::start_in(&guest.outside, "--workers 1");
    apply(
        &mut guest,
        "eth0",
        "irq=1 rfs=256 sysctl.net.core.rps_sock_flow_entries=4096",
    );
    assert_eq!(
        json(&mut guest, "ping 198.18.2.1 --cpus 6 --count 50 --warmup 0")["incoming_cpu"],
        6
    );
    apply(&mut guest, "eth1", "irq=1 rps=off");
    serve(&mut guest, "--workers 2");
    assert_mentions(
        &guest
            .run("shortwire steer --port 4321")
            .expect_status(1)
            .stderr,
        &["only on CPU 1"],
    );

    guest.must("modprobe iptable_filter; xtables-legacy-multi iptables -P FORWARD DROP");
    let unload = "shortwire tune apply --yes --set module.iptable_filter=off --allow module-unload";
    assert_mentions(
        &guest.run(unload).expect_status(1).stderr,
        &["a policy that drops"],
    );
    guest.must(
        "xtables-legacy-multi iptables -P FORWARD ACCEPT; /opt/ip netns add kept
         /opt/ip netns exec kept xtables-legacy-multi iptables -P INPUT DROP",
    );
    assert_mentions(
        &guest.run(unload).expect_status(1).stderr,
        &["another network namespace"],
    );
    let unloaded = guest.must(&format!(
        "/opt/ip netns delete kept; sleep 1; {unload} >/dev/null; cat /proc/modules"
    ));
    assert!(!unloaded.contains("iptable_filter"));
    json(&mut guest, "tune revert");
    assert_mentions(&guest.must("cat /proc/modules"), &["iptable_filter"]);

    guest.must(
        "mkdir -p /run/irqbalance; irqbalance -f -t 1 >/dev/null 2>&1 & until [ -S \
         /run/irqbalance/*.sock ]; do sleep 0.2; done; sleep 2",
    );
    assert_eq!(
        json(&mut guest, "tune plan --interface eth0 --goal latency")["changes"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|change| change["key"] == "irqbalance")
            .count(),
        1
    );
    apply(&mut guest, "eth0", "irqbalance=ban irq=0");
    busy_cpus(&mut guest);
    guest.must("sleep 4");
    let status = json(&mut guest, "tune status");
    assert!(
        status["settings"]
            .as_array()
            .unwrap()
            .iter()
            .all(|setting| setting["state"] == "applied"),
        "{status}"
    );
    json(&mut guest, "tune revert");

    // The same daemon, but for its version: one that would crash is not asked, and the rest of a
    // plan goes on.
    guest.must(
        "killall irqbalance; while pidof irqbalance; do sleep 0.1; done
         sed -i 's/irqbalance version 1[.]./irqbalance version 1.6/' /opt/irqbalance
         irqbalance -f >/dev/null 2>&1 & until [ -S /run/irqbalance/irqbalance$!.sock ]; do sleep \
         0.2; done",
    );
    let refused = guest.run("shortwire tune apply --yes --interface eth0 --set irqbalance=ban");
    assert_mentions(
        &refused.expect_status(1).stderr,
        &["1.7 or later", "--banirq"],
    );
    json(
        &mut guest,
        "tune plan --interface eth0 --goal throughput --out /tmp/plan",
    );
    let notes = json(&mut guest, "tune apply --yes /tmp/plan")["notes"].to_string();
    assert_mentions(&notes, &["irqbalance is left out", "--banirq"]);
}
