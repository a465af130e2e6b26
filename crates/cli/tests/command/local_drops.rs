//! What never left this host is not the network's loss.

use serde_json::json;
use shortwire_testbed::{Bed, SERVER_IP, SERVER_IPV6};

use crate::support::*;

/// Has the server's firewall send `answer` for every datagram to `port`.
fn reject(bed: &Bed, port: u16, answer: &str) {
    bed.server.must("sysctl net.ipv4.icmp_ratemask=0");
    bed.server.must(&format!(
        "nft 'flush ruleset; table inet t {{ chain c {{ type filter hook input priority 0; udp \
         dport {port} reject with {answer}; }}; }}'"
    ));
}

#[test]
fn requests_that_our_own_qdisc_drops_are_send_errors() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    for target in [SERVER_IP, SERVER_IPV6] {
        run_in(&bed.client, &format!("ping {target} --count 1 --warmup 0"));
    }
    bed.client
        .must("tc qdisc add dev eth0 root tbf rate 1mbit burst 2000 limit 3000");
    for args in [
        format!("{SERVER_IP} --rate 20k"),
        format!("{SERVER_IPV6} --rate 20k --io socket"),
        format!("{SERVER_IP} --window 200"),
    ] {
        let run = run_in(
            &bed.client,
            &format!("load {args} --count 5000 --warmup 0 --size 100"),
        );
        let (sent, unsent) = (
            number(&run["counts"]["sent"]),
            number(&run["counts"]["send_errors"]),
        );
        assert_counts(
            &run,
            &[
                ("sent", sent),
                ("received", sent),
                ("send_errors", 5000 - sent),
            ],
        );
        assert!(unsent > 1000 && run["failure"].as_f64() == Some(unsent as f64 / 5000.0));
        assert_eq!(run["send_errors_by_reason"], json!({"queue_drop": unsent}));
    }
}

#[test]
fn a_qdisc_that_drops_without_telling_is_named() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    bed.client
        .must("tc qdisc add dev eth0 root tbf rate 1mbit burst 2000 limit 3000");
    // tbf cuts up a GSO train, and reports success if any part of it fits.
    let run = run_in(
        &bed.client,
        &format!("load {SERVER_IP} --gso on --count 64 --warmup 0 --size 100 --timeout 300ms"),
    );
    assert!(number(&run["counts"]["lost"]) > 0);
    assert_mentions(
        &run["notes"].to_string(),
        &[&format!(
            "The qdisc of eth0 dropped {} packets",
            run["counts"]["lost"]
        )],
    );
}

#[test]
fn requests_that_our_own_firewall_drops_are_send_errors() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    bed.client.must(
        "nft 'add table ip t; add chain ip t c { type filter hook output priority 0; }; add rule \
         ip t c udp dport 4321 numgen inc mod 10 == 3 drop'",
    );
    let run = run_in(
        &bed.client,
        &format!("ping {SERVER_IP} --count 100 --warmup 0"),
    );
    assert_counts(&run, &[("sent", 90), ("received", 90), ("send_errors", 10)]);
    assert_eq!(run["send_errors_by_reason"], json!({"firewall": 10}));
}

#[test]
fn icmp_errors_are_counted_and_fail_no_other_request() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    bed.server.must("sysctl net.ipv4.icmp_ratemask=0");
    bed.server.must(
        "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule \
         ip t c udp dport 4321 numgen inc mod 50 == 3 reject'",
    );
    let run = run_in(
        &bed.client,
        &format!("load {SERVER_IP} --count 1000 --window 32 --warmup 0 --timeout 200ms"),
    );
    assert_counts(&run, &[("sent", 1000), ("received", 980), ("lost", 20)]);
    assert_eq!(run["icmp_errors"], json!({"port_unreachable": 20}));
}

#[test]
fn a_firewalls_refusal_is_told_from_an_unreachable_host() {
    let Some(bed) = Bed::new() else { return };
    for (target, answer, kind) in [
        (SERVER_IP, "icmp type admin-prohibited", "prohibited"),
        (SERVER_IP, "icmp type host-prohibited", "prohibited"),
        (SERVER_IP, "icmp type net-prohibited", "prohibited"),
        (SERVER_IP, "icmp type host-unreachable", "host_unreachable"),
        (SERVER_IPV6, "icmpv6 type admin-prohibited", "prohibited"),
    ] {
        reject(&bed, 4321, answer);
        let failed = bed.client.run(&format!(
            "{SHORTWIRE} ping {target} --count 1 --warmup 0 --timeout 200ms --json"
        ));
        assert_eq!(
            failed.expect_status(1).json()["icmp_errors"],
            json!({kind: 1}),
            "{answer}"
        );
    }
}

#[test]
fn bulk_traffic_goes_on_if_it_is_refused_and_fails_if_it_reaches_nobody() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    let ping = |to: &str, duration: &str| {
        bed.client.spawn(&format!(
            "{SHORTWIRE} ping {SERVER_IP} --duration {duration} --warmup 0 --background \
             --background-rate 5M --background-to {to}:9"
        ))
    };
    for answer in ["icmp type port-unreachable", "icmp type admin-prohibited"] {
        reject(&bed, 9, answer);
        let before = bed.server.link_counter("rx_bytes");
        ping(SERVER_IP, "300ms --interval 10ms")
            .finish()
            .expect_status(0);
        assert!(
            bed.server.link_counter("rx_bytes") - before > 50_000,
            "{answer}"
        );
    }
    assert_mentions(
        &ping("198.18.1.99", "100ms")
            .finish()
            .expect_status(1)
            .stderr,
        &["198.18.1.99:9", "No route to host"],
    );

    bed.server.must("ip address add 198.18.7.7/32 dev lo");
    bed.client
        .must(&format!("ip route add 198.18.7.7 via {SERVER_IP}"));
    let mut running = ping("198.18.7.7", "3s");
    running.wait_for_progress();
    bed.client.must("ip route delete 198.18.7.7");
    assert_mentions(
        &running.finish().expect_status(1).stderr,
        &["bulk traffic to 198.18.7.7:9"],
    );
}

#[test]
fn replies_that_the_servers_qdisc_drops_are_in_its_report() {
    let Some(bed) = Bed::new() else { return };
    let server = Server::start_in(&bed.server, "--workers 1 --gso off");
    bed.server
        .must("tc qdisc add dev eth0 root tbf rate 1mbit burst 2000 limit 3000");
    let run = run_in(
        &bed.client,
        &format!("load {SERVER_IP} --count 500 --window 500 --warmup 0 --timeout 300ms"),
    );
    assert!(number(&run["lost_inbound"]) > 100);
    assert_eq!(
        server.stop()["drops"],
        json!({"queue_drop": run["lost_inbound"]})
    );
}
