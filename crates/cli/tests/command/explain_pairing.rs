//! `explain --port` pairs a reply with a request only where that is no coincidence.

use serde_json::Value;
use shortwire_testbed::{Bed, CLIENT_IP, Nsd, SERVER_IP, require};

use crate::explain_port::{counts, python_bed, python_server, watch};
use crate::support::*;

fn client(bed: &Bed, body: &str) {
    bed.client.must(&python(&format!(
        "import socket, struct, threading, time\nSERVER = ('{SERVER_IP}', 7000)\n{body}"
    )));
}

/// The median must be near `true_ns`, unless the document says that it can't pair.
#[track_caller]
fn assert_true_or_unpaired(explained: &Value, true_ns: u64) {
    match explained["port"]["time_ns"]["p50"].as_u64() {
        Some(p50) => assert_timing!(p50.abs_diff(true_ns) < true_ns / 4, "{p50} for {true_ns}"),
        None => assert!(
            explained["port"]["is_paired"] == false
                && explained["notes"].to_string().contains("can't be paired")
        ),
    }
}

#[test]
fn a_game_whose_sides_count_their_own_packets_is_not_paired() {
    let Some(bed) = python_bed() else { return };
    let on_tick = "time.sleep(max(0, due - time.monotonic()))
    while select.select([s], [], [], 0)[0]: s.recv(99)";
    let at_once = "while select.select([s], [], [], max(0, due - time.monotonic()))[0]: s.recv(99)";
    let spinning =
        "while time.monotonic() < due:\n        if select.select([s], [], [], 0)[0]: s.recv(99)";
    for (reading, order, padding) in [
        (on_tick, "big", "b'x'"),
        (at_once, "little", "b'x'"),
        (at_once, "big", "b'i'"),
        (spinning, "big", "b'x'"),
    ] {
        // The update of each tick answers the input of three ticks before.
        let _server = python_server(
            &bed,
            &format!(
                "_, peer = s.recvfrom(99)
due = time.monotonic() - 0.007
for n in range(100):
    due += 1 / 60
    {reading}
    s.sendto(n.to_bytes(2, '{order}') + {padding} * 30, peer)"
            ),
        );
        let inputs = format!(
            "s, due = socket.socket(type=socket.SOCK_DGRAM), time.monotonic()
for n in range(100):
    s.sendto(n.to_bytes(2, '{order}') + b'i' * 30, SERVER)
    due += 1 / 60
    time.sleep(max(0, due - time.monotonic()))"
        );
        assert_true_or_unpaired(
            &watch(&bed, "--port 7000 --timeout 100ms", || {
                client(&bed, &inputs)
            })
            .0,
            59_000_000,
        );
    }
}

#[test]
fn a_server_without_ids_that_takes_its_time_is_paired() {
    let Some(bed) = python_bed() else { return };
    let _server = python_server(
        &bed,
        "while True:
    _, peer = s.recvfrom(99)
    time.sleep(5e-3)
    s.sendto(b'yes', peer)",
    );
    let asking = "s = socket.socket(type=socket.SOCK_DGRAM)\n\
                  for n in range(100): s.sendto(b'well?', SERVER); s.recv(9)";
    despite_steal(|| {
        let (explained, ()) = watch(&bed, "--port 7000", || client(&bed, asking));
        assert_timing_eq!(explained["port"]["is_paired"], true);
        assert_true_or_unpaired(&explained, 5_300_000);
    });
}

const ACCEPT: &str =
    "c, _ = socket.create_server(('', 7000)).accept()\nc.setsockopt(6, socket.TCP_NODELAY, 1)\n";
const CONNECT: &str =
    "s = socket.create_connection(SERVER)\ns.setsockopt(6, socket.TCP_NODELAY, 1)\n";

#[test]
fn pipelined_tcp_requests_wait_their_turn_in_the_socket() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        let serve = "while data := c.recv(32):
    end = time.monotonic() + 1e-3
    while time.monotonic() < end: pass
    c.send(data)";
        let _server = python_server(&bed, &format!("{ACCEPT}{serve}"));
        let load = format!(
            "load {SERVER_IP}:7000 --tcp --protocol echo --size 32 --window 40 --count 1000 \
             --warmup 0"
        );
        let (explained, run) = watch(&bed, "--port 7000 --tcp", || run_in(&bed.client, &load));
        assert_eq!(
            explained["port"]["is_paired"], true,
            "{}",
            explained["notes"]
        );
        assert_true_or_unpaired(&explained, number(&run["rtt_ns"]["p50"]));
    });
}

#[test]
fn pipelined_tcp_requests_that_overlap_in_the_server_get_no_false_time() {
    let Some(bed) = python_bed() else { return };
    let delayed = "due = []
while True:
    if select.select([c], [], [], max(0, due[0][0] - time.monotonic()) if due else None)[0]:
        due.append((time.monotonic() + 0.046, c.recv(999)))
        if not due[-1][1]: break
    while due and due[0][0] <= time.monotonic(): c.send(due.pop(0)[1])";
    let buffered = "for line in c.makefile('rb'):\n    time.sleep(2e-3)\n    c.send(line)";
    let steady = "for n in range(300): s.send(b'ask\\n'); time.sleep(5e-3)";
    let bursts = "f = s.makefile('rb')
for n in range(10):
    s.send(b'ask\\n' * 44)
    for n in range(44): f.readline()";
    for (serve, ask) in [(delayed, steady), (buffered, bursts)] {
        let _server = python_server(&bed, &format!("{ACCEPT}{serve}"));
        let (explained, ()) = watch(&bed, "--port 7000 --tcp", || {
            client(&bed, &format!("{CONNECT}{ask}"))
        });
        assert_true_or_unpaired(&explained, 46_500_000);
    }
}

#[test]
fn requests_that_were_sent_with_gso_are_paired_and_all_answered() {
    let Some(bed) = python_bed().filter(|_| require(&["nsd"])) else {
        return;
    };
    let _echo = python_server(&bed, "while True: s.sendto(*s.recvfrom(999))");
    let nsd = Nsd::start_with(&bed.server, "", 53, "www A 192.0.2.1", "rrl-ratelimit: 0");
    let queries = nsd.file("queries", "www.example.test A\n");
    // A train is split before the link, or else by the receiver.
    for offload in ["off", "on"] {
        bed.client
            .must(&format!("ethtool -K eth0 tx-udp-segmentation {offload}"));
        for (port, protocol) in [
            (7000, "echo".into()),
            (53, format!("dns --queries {}", queries.display())),
        ] {
            let load = format!(
                "load {SERVER_IP}:{port} --protocol {protocol} --window 64 --count 2000 --warmup 0"
            );
            let (explained, _) = watch(&bed, &format!("--port {port}"), || {
                run_in(&bed.client, &load)
            });
            assert_eq!(
                counts(&explained),
                [Some(2000), Some(2000), Some(2000), Some(0)],
                "{port} {offload}"
            );
            assert!(
                explained["matched"].as_f64().unwrap() >= 0.95,
                "{port} {offload}: {}",
                explained["matched"]
            );
        }
    }
}

#[test]
fn a_server_that_drops_three_quarters_has_them_as_unanswered() {
    let Some(bed) = python_bed() else { return };
    for (reply, pace) in [
        ("data", "--batch 1 --rate 1k"),
        ("b'ok'", "--batch 1 --rate 1k"),
        ("data", "--batch 16 --rate 20k"),
    ] {
        let serve = format!(
            "for n in range(1 << 30):
    data, peer = s.recvfrom(99)
    if n % 4 == 0: s.sendto({reply}, peer)"
        );
        let _server = python_server(&bed, &serve);
        let load = format!(
            "{SHORTWIRE} load {SERVER_IP}:7000 --protocol echo {pace} --count 800 --warmup 0 \
             --timeout 50ms"
        );
        let (explained, _) = watch(&bed, "--port 7000 --timeout 50ms", || bed.client.run(&load));
        let [_, read, sent, unanswered] = counts(&explained);
        assert!(
            read >= Some(800) && unanswered == read.zip(sent).map(|(read, sent)| read - sent),
            "{reply} {pace}: {}",
            explained["port"]
        );
    }
}

#[test]
fn no_more_multicast_is_unanswered_than_was_read() {
    let Some(bed) = python_bed() else { return };
    let listeners = format!(
        "s.close()
group = []
for n in range(2):
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.setsockopt(1, socket.SO_REUSEADDR, 1)
    s.bind(('', 7000))
    s.setsockopt(0, socket.IP_ADD_MEMBERSHIP, socket.inet_aton('239.1.1.1') + \
         socket.inet_aton('{SERVER_IP}'))
    group.append(s)
print('joined')
while True:
    for s in select.select(group, [], [])[0]: s.recv(99)"
    );
    let mut server = python_server(&bed, &listeners);
    server.wait_for_output("joined");
    let feed = format!(
        "s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(0, socket.IP_MULTICAST_IF, socket.inet_aton('{CLIENT_IP}'))
for n in range(300): s.sendto(b'%d' % n, ('239.1.1.1', 7000)); time.sleep(1e-3)"
    );
    let (explained, ()) = watch(&bed, "--port 7000 --timeout 50ms", || client(&bed, &feed));
    assert_eq!(
        counts(&explained),
        [Some(300), Some(600), Some(0), Some(600)]
    );
}

#[test]
fn a_drop_between_client_and_server_is_found_also_behind_a_nat() {
    let Some(bed) = Bed::new().filter(|_| require(&["nft"])) else {
        return;
    };
    let (router, client) = (&bed.server, &bed.client);
    let server = router.attach(2);
    client.must(&format!("ip route add default via {SERVER_IP}"));
    router.must("sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'");
    let _server = Server::start_in(&server, "--workers 1");
    for (target, direction) in [
        ("198.18.2.2", "dport"),
        ("198.18.2.2", "sport"),
        ("198.19.0.1", "dport"),
        ("198.19.0.1", "sport"),
    ] {
        router.must(&format!(
            "nft 'flush ruleset; table ip t {{
               chain n {{ type nat hook prerouting priority -100; ip daddr 198.19.0.1 dnat to \
             198.18.2.2; }}
               chain f {{ type filter hook forward priority 0; udp {direction} 4321 numgen inc mod \
             50 == 9 drop; }}; }}'"
        ));
        let explained = run_in(
            client,
            &format!("explain {target} --count 2000 --warmup 0 --timeout 30ms"),
        );
        assert_eq!(
            only_drops(&explained, "NETFILTER_DROP", "nf"),
            40,
            "{target} {direction}"
        );
        assert!(
            !explained["notes"].to_string().contains("This kernel"),
            "{}",
            explained["notes"]
        );
    }
}
