//! `doctor` on faults that only the addresses of packets reveal.

use shortwire_testbed::{Bed, CLIENT_IP, Host, Process, SERVER_IP, require};

use crate::doctor::{assert_problems, diagnose};
use crate::plants::fire;
use crate::support::*;

/// An echo server on 0.0.0.0 that doesn't say which address to reply from.
fn careless_echo(host: &Host, port: u16) -> Process {
    let mut server = host.spawn(&python(&format!(
        "import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', {port}))
print('ready')
while True: s.sendto(*s.recvfrom(99))"
    )));
    server.wait_for_output("ready");
    server
}

/// Asks 150 times from one port, over a connected socket.
fn ask(host: &Host, ip: &str, port: u16) {
    host.must(&python(&format!(
        "import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', 5555))
s.connect(('{ip}', {port}))
s.settimeout(0.003)
for n in range(150):
    try: s.send(b'x'); s.recv(9)
    except OSError: pass
s.settimeout(0.1)
try:
    while s.recv(9): pass
except OSError: pass"
    )));
}

#[test]
fn replies_from_another_address_are_named_at_both_ends() {
    let Some(bed) = Bed::new().filter(|_| require(&["python3"])) else {
        return;
    };
    bed.server.must("ip address add 198.18.1.53/24 dev eth0");
    let server = careless_echo(&bed.server, 53);
    for host in [&bed.server, &bed.client] {
        assert_problems(&diagnose(host, || ask(&bed.client, SERVER_IP, 53)).0, &[]);
        let (doctor, ()) = diagnose(host, || ask(&bed.client, "198.18.1.53", 53));
        let first = &doctor["findings"][0];
        assert!(
            first["id"] == "wrong-reply-address" && first["evidence"]["packets"] == 150,
            "{doctor:#}"
        );
        assert_mentions(
            first["summary"].as_str().unwrap(),
            &["198.18.1.53:53", SERVER_IP],
        );
    }
    // A reply to a broadcast can't come from the address asked.
    let broadcast =
        "shared.setsockopt(1, socket.SO_BROADCAST, 1); send('198.18.1.255', 53); time.sleep(0.001)";
    assert!(!has_finding(
        &diagnose(&bed.server, || fire(&bed.client, broadcast, 50)).0,
        "wrong-reply-address"
    ));
    assert!(!has_finding(
        &diagnose(&bed.client, || fire(&bed.client, broadcast, 50)).0,
        "wrong-reply-address"
    ));
    drop(server);
}

#[test]
fn a_stale_nat_entry_is_named_however_its_backend_went() {
    for departure in [
        "ip address flush dev eth0",
        "nft 'table ip t { chain c { type filter hook input priority 0; udp dport 53 drop; }; }'",
        "exit",
    ] {
        let Some(bed) = Bed::new().filter(|_| require(&["python3", "nft", "conntrack"])) else {
            return;
        };
        let (router, client) = (&bed.client, &bed.server);
        let (old, new) = (router.attach(2), router.attach(3));
        client.must(&format!("ip route add default via {CLIENT_IP}"));
        router.must("sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'");
        let point_at = |backend: &str| {
            router.must(&format!(
                "nft 'flush ruleset; table ip t {{ chain c {{ type nat hook prerouting priority \
                 -100; ip daddr 198.19.0.10 dnat to {backend}; }}; }}; table ip keep {{ chain c \
                 {{ type filter hook forward priority 0; ct state invalid counter; }}; }}'"
            ))
        };
        let (mut old_server, _new_server) =
            (Some(careless_echo(&old, 53)), careless_echo(&new, 53));
        point_at("198.18.2.2");
        let traffic = || ask(client, "198.19.0.10", 53);
        assert_problems(&diagnose(router, traffic).0, &[]);

        point_at("198.18.3.2");
        if departure == "exit" {
            old_server.take();
        } else {
            old.must(departure);
            router.must("ip neighbour flush all");
        }
        let (doctor, ()) = diagnose(router, traffic);
        let first = &doctor["findings"][0];
        assert_eq!(first["id"], "stale-nat", "{departure}: {doctor:#}");
        assert_mentions(
            first["summary"].as_str().unwrap(),
            &["198.18.1.2:5555", "198.19.0.10:53", "198.18.2.2:53"],
        );

        // The fix that it prints works.
        router.must(first["fix"].as_str().unwrap().split('`').nth(1).unwrap());
        assert!(!has_finding(&diagnose(router, traffic).0, "stale-nat"));
    }
}
