//! `accelerate` opens no hole in a firewall.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::Duration;

use shortwire_testbed::{
    Bed, CLIENT_IP, SERVER_IP, assert_timing, despite_steal, require, wait_for,
};

use crate::accelerate::{
    Accelerated, await_acceleration, bed, is_accelerated, launcher, seen_by_kernel,
};
use crate::support::*;

fn nft(hook: &str, rules: &str) -> String {
    format!(
        "nft 'flush ruleset; table inet t {{ chain c {{ type {hook} priority 0; {rules}; }}; }}'"
    )
}

fn firewall_bed() -> Option<Bed> {
    bed().filter(|_| require(&["nft", "iptables-legacy", "iptables-nft", "tc"]))
}

fn answers(bed: &Bed) -> u64 {
    let ping = format!(
        "{SHORTWIRE} ping {SERVER_IP}:7000 --protocol echo --count 1 --timeout 200ms --warmup 0 \
         --json"
    );
    number(&bed.client.run(&ping).json()["counts"]["received"])
}

#[test]
fn a_drop_rule_is_bypassed_only_when_that_is_allowed() {
    for (rule, named) in [
        (
            nft("filter hook input", "udp dport 7000 drop"),
            "chain `inet t c`",
        ),
        (
            "iptables-legacy -A INPUT -p udp --dport 7000 -j DROP".into(),
            "rule 1 in the chain INPUT",
        ),
    ] {
        let Some(bed) = firewall_bed() else { return };
        bed.server.must(&rule);
        let mut server = Accelerated::echo(&bed, "");
        assert_mentions(
            &server.process.wait_for_output("goes through the kernel"),
            &[named, "--allow firewall-bypass"],
        );
        assert_eq!(answers(&bed), 0);
        assert_mentions(
            server.stop()["sockets"][0]["why_not"].as_str().unwrap(),
            &[named],
        );

        let _allowed = Accelerated::echo(&bed, "--allow firewall-bypass");
        await_acceleration(&bed.server);
        assert_eq!(seen_by_kernel(&bed), 0);
    }
}

#[test]
fn a_rule_that_is_added_later_takes_effect_in_time() {
    for (rule, millis) in [
        (nft("filter hook input", "udp dport 7000 drop"), 100),
        (
            "iptables-legacy -A INPUT -p udp --dport 7000 -j DROP".into(),
            1000,
        ),
    ] {
        despite_steal(|| {
            let Some(bed) = firewall_bed() else { return };
            let _server = Accelerated::echo(&bed, "");
            await_acceleration(&bed.server);
            let socket = bed
                .client
                .enter(|| udp_to(format!("{SERVER_IP}:7000").parse().unwrap()));
            socket
                .set_read_timeout(Some(Duration::from_millis(200)))
                .unwrap();
            bed.server.must(&rule);
            sleep(Duration::from_millis(millis));
            socket.send(b"let me in").unwrap();
            assert_timing!(socket.recv(&mut [0; 16]).is_err(), "{rule}");
        });
    }
}

/// Each step changes the verdict, so that a helper that missed it fails the test.
#[test]
fn only_what_could_apply_to_the_port_sends_it_through_the_kernel() {
    let Some(bed) = firewall_bed() else { return };
    let _server = Accelerated::echo(&bed, "");
    await_acceleration(&bed.server);
    let input = |rules| nft("filter hook input", rules);
    let iptables = |command: &str, rules: &[&str]| {
        let lines: Vec<String> = rules
            .iter()
            .map(|rule| format!("{command} {rule}"))
            .collect();
        format!("sh -ec 'nft flush ruleset; {}'", lines.join("; "))
    };
    let steps = [
        [
            input("policy drop; udp dport 7001 accept"),
            input("policy drop; iif lo accept; udp dport 6000-7500 accept"),
        ],
        [
            input("ip saddr 203.0.113.0/24 drop"),
            input("tcp dport 7000 drop; udp dport != 7000 drop; iifname eth1 drop"),
        ],
        [
            input("ct state invalid drop"),
            input("meta nfproto ipv6 drop; ip daddr 10.0.0.0/8 drop; counter"),
        ],
        [
            input("udp dport 7000 limit rate over 9/second drop"),
            input("udp dport < 7000 drop; udp dport > 7000 drop"),
        ],
        [
            nft("filter hook output", "udp sport 7000 ip dscp set 8"),
            nft("filter hook forward", "drop"),
        ],
        [
            nft("nat hook prerouting", "udp dport 53 redirect to :7000"),
            nft("nat hook prerouting", "tcp dport 53 redirect to :7000"),
        ],
        [
            iptables("iptables-nft", &["-A INPUT -p udp --dport 7000 -j REJECT"]),
            iptables("iptables-nft", &["-A INPUT -p udp --dport 7001 -j REJECT"]),
        ],
        [
            iptables(
                "iptables-legacy",
                &[
                    "-N mine",
                    "-A mine -p udp --dport 7000 -j LOG",
                    "-A INPUT -i eth+ -j mine",
                ],
            ),
            iptables(
                "iptables-legacy",
                &["-I mine -d 198.18.1.2 -p udp -j ACCEPT", "-P INPUT DROP"],
            ),
        ],
        [
            "sh -ec 'tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress u32 match u32 0 \
             0 flowid 1:1'"
                .into(),
            "tc qdisc del dev eth0 clsact".into(),
        ],
        [
            "sh -ec 'tc qdisc add dev eth0 root handle 1: htb; tc filter add dev eth0 parent 1: \
             u32 match u32 0 0 flowid 1:1'"
                .into(),
            "tc qdisc del dev eth0 root".into(),
        ],
        [
            "ip xfrm policy add dir in src 203.0.113.1 action block".into(),
            "ip xfrm policy flush".into(),
        ],
    ];
    for [could_apply, cannot] in steps {
        for (change, stays_fast) in [(could_apply, false), (cannot, true)] {
            bed.server.must(&change);
            sleep(Duration::from_millis(30));
            wait_for(&change, || {
                (is_accelerated(&bed.server) == stays_fast).then_some(())
            });
        }
    }
}

#[test]
fn a_socket_cannot_send_past_a_rule_by_naming_another_peer() {
    let Some(bed) = firewall_bed() else { return };
    bed.server
        .must(&nft("filter hook output", "udp dport 9 drop"));
    let program = format!(
        "import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('{SERVER_IP}', 7000))
s.connect(('{CLIENT_IP}', 8000))
while s.recv(99) != b'go': pass
s.sendto(b'out', ('{CLIENT_IP}', 9))"
    );
    let folder = Folder::new();
    let mut server = bed
        .server
        .spawn(&format!("{} {}", launcher(&folder, ""), python(&program)));
    let socket = bed
        .client
        .enter(|| UdpSocket::bind((CLIENT_IP, 8000)).unwrap());
    wait_for("acceleration", || {
        socket.send_to(b"wait", (SERVER_IP, 7000)).unwrap();
        is_accelerated(&bed.server).then_some(())
    });
    socket.send_to(b"go", (SERVER_IP, 7000)).unwrap();
    server.wait_for_output("PermissionError");
}

#[test]
fn the_kernel_gets_the_packets_while_the_helper_is_stopped() {
    let Some(bed) = firewall_bed() else { return };
    let _server = Accelerated::echo(&bed, "");
    await_acceleration(&bed.server);
    let signal_helper = |name| {
        bed.server.must(&format!(
            "pkill -{name} --ns {} --nslist net -x shortwire",
            bed.server.pid()
        ))
    };
    signal_helper("STOP");
    sleep(Duration::from_millis(1050));
    let seen = seen_by_kernel(&bed);
    signal_helper("CONT");
    assert_eq!(seen, 200);
}
