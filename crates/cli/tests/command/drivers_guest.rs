//! An igb, a bond, a VLAN and Linux 5.10, in QEMU.

use serde_json::Value;
use shortwire_testbed::{Guest, IGB_IP, VIRTIO_IP};

use crate::guest::{json, serve, stop};
use crate::support::*;
use crate::tune_guest::{apply, assert_restored, dump};

const PROGRAMS: [&str; 4] = [SHORTWIRE, "ethtool", "ip", "tc"];
const PATIENT: &str = "--count 100 --warmup 0 --timeout 10s";

fn await_link(guest: &mut Guest, interface: &str) {
    guest.must(&format!(
        "until grep up /sys/class/net/{interface}/operstate; do sleep 0.1; done"
    ));
}

fn plans_apply_and_revert(guest: &mut Guest, interface: &str) {
    let original = dump(guest);
    for goal in ["latency", "throughput"] {
        json(
            guest,
            &format!("tune plan --interface {interface} --goal {goal} --out /tmp/plan"),
        );
        assert_eq!(json(guest, "tune apply --yes /tmp/plan")["changed"], true);
        assert_restored(guest, &original);
    }
}

/// `af-xdp` as a server at `ip`, and as a client of the address beside it.
fn af_xdp_works(guest: &mut Guest, ip: &str) {
    serve(guest, &format!("--io af-xdp --listen {ip} --workers 1"));
    assert_all_answered(
        &run_in(
            &guest.outside,
            &format!("load {ip} --flows 32 --window 4 {PATIENT}"),
        ),
        100,
    );
    assert_eq!(stop(guest)["drops"], serde_json::json!({}));
    let peer = format!("{}1", ip.strip_suffix('2').unwrap());
    assert_all_answered(
        &json(
            guest,
            &format!("load {peer} --io af-xdp --flows 32 --window 4 {PATIENT}"),
        ),
        100,
    );
}

#[track_caller]
fn assert_no_retransmission(explained: &Value) {
    let stages = explained["stages"].as_array().unwrap();
    assert!(
        !stages.is_empty() && stages.iter().all(|stage| stage["name"] != "retransmission"),
        "{explained}"
    );
}

/// Returns what it says of the server.
fn explain_works(guest: &mut Guest, ip: &str) -> Value {
    let peer = format!("{}1", ip.strip_suffix('2').unwrap());
    let _far = Server::start_in(&guest.outside, "--workers 1 --tcp");
    let explain = format!("shortwire explain {peer} --tcp {PATIENT} --json");
    guest.must("echo nobody:x:9:9::/:/bin/sh >/etc/passwd; chmod 755 /");
    for (command, method) in [
        (explain.clone(), "bpf"),
        (format!("su nobody -c '/opt/{explain}'"), "timestamps"),
    ] {
        let explained = guest.run(&command).expect_status(0).json();
        assert_eq!(explained["method"], method);
        assert_no_retransmission(&explained);
    }
    serve(guest, "--workers 1 --batch 1");
    let load = guest.outside.spawn(&format!(
        "{SHORTWIRE} load {ip} --rate 100 --batch 1 --duration 10m"
    ));
    let watched = json(guest, "explain --port 4321 --duration 1s");
    assert_no_retransmission(&watched);
    assert!(
        watched["port"]["is_paired"] == true && watched["port"]["unanswered"] == 0,
        "{}",
        watched["port"]
    );
    assert_eq!(json(guest, "doctor --duration 1s")["lost"]["total"], 0);
    drop(load);
    stop(guest);
    watched
}

#[test]
fn an_igb_is_tuned_diagnosed_explained_and_bypassed() {
    let Some(mut guest) = Guest::boot_with_igb("6.12", 4, &PROGRAMS) else {
        return;
    };
    await_link(&mut guest, "eth1");
    let original = dump(&mut guest);
    // A table that a revert had written entry by entry would hold on to all four queues.
    apply(&mut guest, "eth1", "rss-table=1");
    assert_restored(&mut guest, &original);
    guest.must("ethtool -L eth1 combined 2; ethtool -L eth1 combined 4");
    await_link(&mut guest, "eth1");
    let original = dump(&mut guest);
    apply(
        &mut guest,
        "eth1",
        "channels=2 rss-table=1 hash-udp4=sdfn rx-usecs=20 pause-autoneg=off pause-rx=off \
         pause-tx=off",
    );
    let shown = [
        "Combined: 2",
        "0: 1 1 1 1",
        "[TCP/UDP src port]",
        "rx-usecs: 20",
        "Autonegotiate: off\nRX: off\nTX: off",
    ];
    assert_mentions(&dump(&mut guest), &shown);
    assert_restored(&mut guest, &original);
    plans_apply_and_revert(&mut guest, "eth1");
    explain_works(&mut guest, IGB_IP);

    // Attaching XDP restarts an igb, so this also shows that a run waits for the link.
    let _far = Server::start_in(&guest.outside, "--workers 1");
    af_xdp_works(&mut guest, IGB_IP);

    // What someone else changes during a run stays.
    serve(
        &mut guest,
        &format!("--io af-xdp --listen {IGB_IP} --workers 1"),
    );
    guest.must("ethtool -X eth1 equal 1");
    stop(&mut guest);
    assert_mentions(&dump(&mut guest), &["120: 0 0 0 0"]);
}

#[test]
fn a_selftest_of_an_igb_tries_everything_and_leaves_it_as_it_was() {
    let Some(mut guest) = Guest::boot_with_igb("6.1", 4, &PROGRAMS) else {
        return;
    };
    await_link(&mut guest, "eth1");
    let (original, _far) = (
        dump(&mut guest),
        Server::start_in(&guest.outside, "--workers 1"),
    );
    let selftest = "tune selftest --interface eth1 --target 198.18.3.1";
    let unasked = guest.run(&format!("shortwire {selftest}")).expect_status(2);
    assert_mentions(&unasked.stderr, &["link may go down", "--yes"]);

    let test = json(&mut guest, &format!("{selftest} --yes"));
    assert_eq!(
        (dump(&mut guest), &test["nic"]["driver"]),
        (original, &"igb".into())
    );
    assert_eq!(
        json(&mut guest, "tune status")["settings"],
        serde_json::json!([])
    );
    let setting = |key: &str| {
        test["settings"]
            .as_array()
            .unwrap()
            .iter()
            .find(|trial| trial["key"] == key)
            .unwrap()
    };
    for key in [
        "channels",
        "rx-ring",
        "rss-table",
        "hash-udp4",
        "rx-usecs",
        "pause-rx",
        "irq.0",
    ] {
        assert_eq!(setting(key)["outcome"], "works", "{}", setting(key));
    }
    assert_eq!(
        (
            &setting("channels")["reset_link"],
            &setting("gro")["reset_link"]
        ),
        (&true.into(), &false.into())
    );
    assert_eq!(setting("lro")["outcome"], "not_offered");
    for trial in test["datapaths"].as_array().unwrap() {
        assert!(
            trial["outcome"] == "works" && (trial["io"] == "xdp" || trial["received"] == 1000),
            "{trial}"
        );
    }
}

#[test]
fn a_bond_and_a_vlan_on_it_are_diagnosed_explained_and_bypassed() {
    let Some(mut guest) = Guest::boot("6.12", 4, &PROGRAMS) else {
        return;
    };
    guest.outside.must(
        "sh -ec 'ip address flush dev tap0; ip address flush dev tap1; ip link add switch up type \
         bridge
         ip link set tap0 master switch; ip link set tap1 master switch; ip address add \
         198.18.2.1/24 dev switch'",
    );
    guest.must(
        "modprobe bonding mode=active-backup miimon=100; modprobe 8021q
         for nic in eth0 eth1; do /opt/ip address flush dev $nic; /opt/ip link set $nic down; \
         /opt/ip link set $nic master bond0; done
         /opt/ip link set bond0 up; /opt/ip address add 198.18.2.2/24 dev bond0",
    );
    ["eth1", "bond0"]
        .into_iter()
        .for_each(|interface| await_link(&mut guest, interface));
    let refused = guest
        .run("shortwire tune plan --interface bond0 --goal latency")
        .expect_status(2);
    assert_mentions(&refused.stderr, &["Plan for each interface under it"]);
    plans_apply_and_revert(&mut guest, "eth0");

    let far = Server::start_in(&guest.outside, "--workers 1");
    af_xdp_works(&mut guest, VIRTIO_IP);
    // A server goes on through the other member.
    for io in ["af-xdp --workers 1", "xdp"] {
        serve(&mut guest, &format!("--io {io} --listen {VIRTIO_IP}"));
        for member in ["eth1", "eth0"] {
            guest.must(&format!(
                "echo {member} >/sys/class/net/bond0/bonding/active_slave; ping -c 1 -w 20 \
                 198.18.2.1"
            ));
            assert_all_answered(
                &run_in(
                    &guest.outside,
                    &format!("load {VIRTIO_IP} --window 4 {PATIENT}"),
                ),
                100,
            );
        }
        assert!(number(&stop(&mut guest)["requests"]) >= 200);
    }
    drop(far);

    // This machine's kernel may have no VLANs, so the guest is both ends of one: its second NIC
    // leaves the bond.
    guest.must(
        "/opt/ip link set eth1 nomaster; /opt/ip netns add far; /opt/ip link set eth1 netns far
         /opt/ip -n far link set eth1 up; /opt/ip -n far link add link eth1 name vlan7 up type \
         vlan id 7
         /opt/ip -n far address add 198.18.7.1/24 dev vlan7
         /opt/ip link add link bond0 name vlan7 up type vlan id 7; /opt/ip address add \
         198.18.7.2/24 dev vlan7
         until ping -c 1 -w 1 198.18.7.1; do :; done",
    );
    let far = "/opt/ip netns exec far shortwire";
    guest.must(&format!(
        "for tcp in '' --tcp; do {far} serve --workers 1 $tcp >/dev/null 2>/tmp/far$tcp & until \
         grep listening /tmp/far$tcp; do sleep 0.1; done; done"
    ));
    assert_all_answered(
        &json(
            &mut guest,
            &format!("load 198.18.7.1 --io af-xdp --flows 8 --window 4 {PATIENT}"),
        ),
        100,
    );
    let explain = format!("shortwire explain 198.18.7.1 --tcp {PATIENT} --json");
    guest.must("echo nobody:x:9:9::/:/bin/sh >/etc/passwd; chmod 755 /");
    for command in [explain.clone(), format!("su nobody -c '/opt/{explain}'")] {
        assert_no_retransmission(&guest.run(&command).expect_status(0).json());
    }
    serve(&mut guest, "--io af-xdp --listen 198.18.7.2");
    assert_all_answered(
        &guest
            .run(&format!(
                "{far} load 198.18.7.2 --window 4 {PATIENT} --json"
            ))
            .json(),
        100,
    );
    stop(&mut guest);

    serve(&mut guest, "--workers 1 --batch 1");
    guest.must(&format!(
        "{far} load 198.18.7.2 --rate 50 --batch 1 --duration 10m >/dev/null 2>&1 & sleep 2"
    ));
    let watched = json(&mut guest, "explain --port 4321 --duration 1s");
    assert_no_retransmission(&watched);
    let [arrived, replies] = ["arrived", "sent"].map(|name| number(&watched["port"][name]));
    assert!(
        watched["port"]["is_paired"] == true && arrived.abs_diff(replies) <= 3,
        "{}",
        watched["port"]
    );
    assert_eq!(
        json(&mut guest, "doctor --interface vlan7 --duration 1s")["lost"]["total"],
        0
    );
}

#[test]
fn on_linux_5_10_each_command_works_or_names_the_kernel_that_it_needs() {
    let Some(mut guest) = Guest::boot("5.10", 4, &PROGRAMS) else {
        return;
    };
    plans_apply_and_revert(&mut guest, "eth0");
    let _far = Server::start_in(&guest.outside, "--workers 1");
    let explained = json(&mut guest, &format!("explain 198.18.2.1 {PATIENT}"));
    assert_eq!(explained["method"], "timestamps");
    assert_mentions(&explained["notes"].to_string(), &["Linux 5.12"]);
    assert_mentions(
        &guest
            .run("shortwire explain --port 53")
            .expect_status(1)
            .stderr,
        &["Linux 5.12"],
    );
    af_xdp_works(&mut guest, VIRTIO_IP);
    assert_mentions(
        &guest
            .run("shortwire serve --io xdp --interface eth0")
            .expect_status(1)
            .stderr,
        &["5.18"],
    );

    guest.must("shortwire snapshot --out /tmp/before");
    let send = format!(
        "import socket\n\
         for _ in range(100): socket.socket(type=2).sendto(b'x', ('{VIRTIO_IP}', 9))"
    );
    guest.outside.must(&python(&send));
    guest.must("sleep 1; shortwire snapshot --out /tmp/after");
    assert_eq!(
        json(&mut guest, "doctor --from /tmp/before /tmp/after")["lost"]["no_listener"],
        100
    );
    assert_eq!(
        json(&mut guest, "doctor --duration 1s")["counts"]["problems"],
        0
    );
}
