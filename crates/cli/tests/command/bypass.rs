//! The bypass datapaths share the interface, the kernel's tables and the host with others.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use serde_json::json;
use shortwire_testbed::{Bed, Process, SERVER_IP, SERVER_IPV6, Signal, wait_for};

use crate::support::*;

const BYPASS: [&str; 3] = ["af-packet", "af-xdp", "xdp"];

#[test]
fn all_other_traffic_reaches_the_kernel() {
    for io in BYPASS {
        let Some(bed) = Bed::new() else { return };
        bed.server.must("ip address add 198.18.1.3/24 dev eth0");
        let server = Server::start_in(
            &bed.server,
            &format!("--io {io} --listen {SERVER_IP} --protocol echo"),
        );
        // Each of these needs ARP or neighbour discovery first, and the long one comes in
        // fragments.
        for (ip, port) in [(SERVER_IP, 4322), (SERVER_IPV6, 4321), ("198.18.1.3", 4321)] {
            let neighbour = bed.server.enter(|| UdpSocket::bind((ip, port)).unwrap());
            neighbour
                .set_read_timeout(Some(shortwire_testbed::PATIENCE))
                .unwrap();
            let socket = bed.client.enter(|| udp_to(neighbour.local_addr().unwrap()));
            for len in [10, 5000] {
                socket.send(&vec![7; len]).unwrap();
                assert_eq!(neighbour.recv(&mut [0; 6000]).unwrap(), len, "{io}");
            }
        }
        let listener = bed
            .server
            .enter(|| TcpListener::bind((SERVER_IP, 4321)).unwrap());
        bed.client
            .enter(|| TcpStream::connect((SERVER_IP, 4321)).unwrap())
            .write_all(b"ssh")
            .unwrap();
        listener
            .accept()
            .unwrap()
            .0
            .read_exact(&mut [0; 3])
            .unwrap();

        let reassembled = bed.server.protocol_counter("IpReasmOKs");
        bed.client
            .enter(|| udp_to(server.address))
            .send(&[7; 5000])
            .unwrap();
        wait_for("reassembly", || {
            (bed.server.protocol_counter("IpReasmOKs") > reassembled).then_some(())
        });
        let served = server.stop();
        assert_eq!(
            (
                number(&served["requests"]),
                served["drops"]["reached_kernel"].as_u64()
            ),
            (0, (io != "af-packet").then_some(1))
        );
    }
}

#[test]
fn the_next_hop_and_the_source_come_from_the_kernels_tables() {
    let Some(bed) = Bed::new() else { return };
    // The server's second address can be reached only by the gateway, and the route prefers a
    // foreign source.
    bed.server.must(
        "sh -ec 'ip address add 198.18.7.7/32 dev lo; sysctl net.ipv4.conf.all.arp_ignore=1'",
    );
    bed.client.must(&format!(
        "sh -ec 'ip address add 198.18.9.9/32 dev lo; ip route add 198.18.7.0/24 via {SERVER_IP} \
         src 198.18.9.9'"
    ));
    let _server = Server::start_in(&bed.server, "--io af-xdp --interface eth0");
    for io in ["af-packet", "af-xdp"] {
        bed.client.must("ip neighbour flush dev eth0");
        assert_all_answered(
            &run_in(&bed.client, &format!("ping 198.18.7.7 --io {io} --count 5")),
            5,
        );
    }
    for (args, status, message) in [
        ("198.18.1.99", 1, "does not answer ARP"),
        ("198.18.200.1", 1, "route"),
        ("198.18.1.2 --size 1500", 2, "1472 bytes"),
        ("127.0.0.1", 1, "Ethernet"),
    ] {
        assert_mentions(
            &bed.client
                .run(&format!("{SHORTWIRE} ping {args} --io af-xdp"))
                .expect_status(status)
                .stderr,
            &[message],
        );
    }
}

#[test]
fn a_program_is_never_replaced_and_none_outlives_its_process() {
    let Some(bed) = Bed::new() else { return };
    let has_program = || bed.server.must("ip link show eth0").contains("xdp");
    for (io, signal) in [
        ("xdp", Signal::KILL),
        ("af-xdp", Signal::KILL),
        ("xdp", Signal::TERM),
        ("af-xdp --xdp-mode native", Signal::INT),
    ] {
        let first = Server::start_in(&bed.server, &format!("--io {io} --interface eth0"));
        for mode in ["auto", "native", "generic"] {
            let second = bed.server.run(&format!(
                "{SHORTWIRE} serve --io xdp --interface eth0 --listen :9 --xdp-mode {mode}"
            ));
            assert_mentions(&second.expect_status(1).stderr, &["has a program already"]);
        }
        assert!(has_program());
        assert_all_answered(
            &run_in(
                &bed.client,
                &format!("ping {SERVER_IP} --count 3 --warmup 0"),
            ),
            3,
        );
        first.process.signal(signal);
        first.process.finish();
        wait_for("the program to go", || (!has_program()).then_some(()));
    }
}

#[test]
fn the_missing_privileges_are_named_and_those_are_enough() {
    let Some(bed) = Bed::new() else { return };
    let with = |capabilities: &str, args: &str| {
        format!("setpriv --bounding-set -all{capabilities} {SHORTWIRE} {args}")
    };
    for (io, granted, missing) in [
        ("af-packet", "", "CAP_NET_RAW."),
        ("xdp", "", "CAP_NET_ADMIN and CAP_BPF."),
        ("af-xdp", ",+net_raw,+net_admin", "CAP_BPF."),
    ] {
        let refused = bed
            .server
            .run(&with(granted, &format!("serve --io {io} --interface eth0")))
            .expect_status(1);
        assert_mentions(&refused.stderr, &[&format!("needs {missing}")]);
    }
    for (io, granted) in [
        ("af-packet", ",+net_raw"),
        ("af-xdp", ",+net_raw,+net_admin,+bpf,+ipc_lock"),
        ("xdp", ",+net_admin,+bpf,+perfmon"),
    ] {
        let _server = Server::await_port(
            bed.server
                .spawn(&with(granted, &format!("serve --io {io} --interface eth0"))),
        );
        bed.client.must("ip neighbour flush dev eth0");
        bed.client.must(&with(
            ",+net_raw",
            &format!("ping {SERVER_IP} --io af-packet --count 3"),
        ));
    }
    let (shortwire, _folder) = crate::lab::unprivileged();
    let rootless = Process::spawn(&format!("{shortwire} ping --lab --io af-xdp"))
        .finish()
        .expect_status(1);
    assert_mentions(&rootless.stderr, &["CAP_BPF", "user namespace"]);
}

#[test]
fn af_packet_goes_past_the_qdisc_unless_told_not_to() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    run_in(
        &bed.client,
        &format!("ping {SERVER_IP} --count 1 --warmup 0"),
    );
    bed.client
        .must("tc qdisc add dev eth0 root tbf rate 1mbit burst 2000 limit 3000");
    let load = format!("load {SERVER_IP} --count 3000 --rate 20k --size 100 --warmup 0");
    assert_all_answered(
        &run_in(&bed.client, &format!("{load} --io af-packet")),
        3000,
    );
    let logged = || {
        Process::spawn("dmesg")
            .finish()
            .stdout
            .lines()
            .rfind(|line| line.contains("af_packet:"))
            .map(String::from)
    };
    let last_logged = logged();
    for client in ["af-packet --qdisc-bypass off", "io-uring"] {
        let before = bed.server.link_counter("rx_packets");
        let run = run_in(&bed.client, &format!("{load} --io {client}"));
        let sent = number(&run["counts"]["sent"]);
        // The slack is for neighbour discovery.
        assert!(bed.server.link_counter("rx_packets") - before < sent + 20);
        assert_counts(
            &run,
            &[
                ("sent", sent),
                ("received", sent),
                ("send_errors", 3000 - sent),
            ],
        );
        assert!(sent < 2000);
    }
    assert_eq!(
        logged(),
        last_logged,
        "a dropped frame must not go into the kernel's log"
    );
}

#[test]
fn a_full_ring_shows_in_the_servers_report() {
    let Some(bed) = Bed::new() else { return };
    for (io, counter) in [("af-packet", "rx_ring_full"), ("af-xdp", "rx_dropped")] {
        let server = Server::start_in(
            &bed.server,
            &format!("--io {io} --interface eth0 --workers 1 --protocol echo"),
        );
        run_in(
            &bed.client,
            &format!("ping {SERVER_IP} --protocol echo --count 1 --warmup 0"),
        );
        server.process.suspend();
        let socket = bed
            .client
            .enter(|| udp_to((SERVER_IP.parse::<std::net::IpAddr>().unwrap(), 4321).into()));
        (0..5000).for_each(|_| _ = socket.send(b"x").unwrap());
        server.process.signal(Signal::CONT);
        std::thread::sleep(std::time::Duration::from_millis(300));
        let served = server.stop();
        assert_eq!(
            served["drops"],
            json!({"rx_ring_full": 5001 - number(&served["requests"])})
        );
        assert_eq!(served["rings"][counter], served["dropped"]);
    }
}

#[test]
fn frames_that_a_shrunken_mtu_holds_back_are_send_errors() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    let mut load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP} --io af-packet --size 1400 --rate 50 --count 100 --warmup 0 \
         --json"
    ));
    load.wait_for_progress();
    bed.client.must("ip link set eth0 mtu 1300");
    let run = load.finish().expect_status(1).json();
    let unsent = number(&run["counts"]["send_errors"]);
    assert!(
        unsent > 0 && number(&run["counts"]["lost"]) <= 1,
        "{}",
        run["counts"]
    );
    assert_eq!(run["send_errors_by_reason"], json!({"too_large": unsent}));
}

#[test]
fn af_xdp_refuses_queues_that_cannot_transmit() {
    let Some(bed) = Bed::with_queues(2) else {
        return;
    };
    bed.server.must("ethtool -L eth0 tx 1");
    let refused = bed.server.run(&format!(
        "{SHORTWIRE} serve --io af-xdp --interface eth0 --duration 100ms"
    ));
    assert_mentions(
        &refused.expect_status(1).stderr,
        &["2 queues to receive but 1 to transmit", "channels=N"],
    );
}

#[test]
fn what_the_link_refuses_from_af_xdp_is_not_the_networks_loss() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    let mut load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP} --io af-xdp --size 1400 --rate 200 --count 600 --warmup 0 \
         --json"
    ));
    load.wait_for_progress();
    bed.server.must("ip link set eth0 mtu 1300");
    let run = load.finish().expect_status(1).json();
    assert!(
        number(&run["counts"]["send_errors"]) > 0 && number(&run["counts"]["lost"]) <= 1,
        "{}",
        run["counts"]
    );
}
