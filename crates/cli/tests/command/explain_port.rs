//! `explain --port` on servers that we didn't write.

use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use shortwire_testbed::{Bed, CLIENT_IP, Nsd, Process, SERVER_IP, require};

use crate::support::*;

/// Watches the server's namespace from outside it, while `traffic` runs.
pub fn watch<T>(bed: &Bed, args: &str, traffic: impl FnOnce() -> T) -> (Value, T) {
    let mut explain = spawn(&format!(
        "explain --json --duration 60s --pid {} {args}",
        bed.server.pid()
    ));
    explain.wait_for_output("watching");
    let result = traffic();
    (explain.interrupt().expect_status(0).json(), result)
}

pub fn python_server(bed: &Bed, body: &str) -> Process {
    let program = format!(
        "import os, select, socket, time\n\
         s = socket.socket(type=socket.SOCK_DGRAM)\n\
         s.bind(('', 7000))\n\
         print('ready')\n\
         {body}"
    );
    let mut server = bed.server.spawn(&python(&program));
    server.wait_for_output("ready");
    server
}

pub fn counts(explained: &Value) -> [Option<u64>; 4] {
    ["arrived", "read", "sent", "unanswered"].map(|name| explained["port"][name].as_u64())
}

pub fn python_bed() -> Option<Bed> {
    Bed::new().filter(|_| require(&["python3"]))
}

#[test]
fn nsd_is_followed_across_a_reload_and_its_rate_limit_shows() {
    let Some(bed) = Bed::new().filter(|_| require(&["nsd", "dnsperf"])) else {
        return;
    };
    let settings = "server-count: 2\n reuseport: yes\n rrl-ratelimit: 200\n rrl-slip: 0";
    let nsd = Nsd::start_with(&bed.server, "", 53, "www A 192.0.2.1", settings);
    let queries = nsd.file("queries", "www.example.test A\n");
    let (explained, report) = watch(&bed, "--port 53", || {
        let dnsperf = bed.client.spawn(&format!(
            "dnsperf -s {SERVER_IP} -d {} -l 3 -Q 2000 -q 20000 -c 16 -t 1",
            queries.display()
        ));
        sleep(Duration::from_millis(1200));
        nsd.reload("new A 192.0.2.2");
        dnsperf.finish().expect_status(0).stdout
    });
    let [sent, completed, lost] = ["sent:", "completed:", "lost:"].map(|label| {
        report
            .split_once(&format!("Queries {label}"))
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .ok()
    });
    assert!(lost > Some(1000) && completed > Some(100), "{report}");
    assert_eq!(counts(&explained), [sent, sent, completed, lost]);
    let sockets = explained["port"]["sockets"].as_array().unwrap();
    assert_eq!(sockets.len(), 2);
    assert!(
        sockets
            .iter()
            .all(|socket| socket["readers"].as_array().unwrap().len() >= 2),
        "{sockets:?}"
    );
    assert!(
        explained["matched"].as_f64().unwrap() >= 0.99,
        "{}",
        explained["matched"]
    );
    assert!(number(&stage(&explained, "server", "application")["typical_ns"]) < 1_000_000);
}

#[test]
fn a_delay_in_a_python_server_shows_in_the_application() {
    let Some(bed) = python_bed() else { return };
    let wait = "    end = time.monotonic() + 2e-3\n    while time.monotonic() < end: pass\n";
    let udp = format!(
        "p = select.epoll(); p.register(s)
while p.poll():
    data, peer = s.recvfrom(999)
{wait}    s.sendto(data, peer)"
    );
    let tcp = format!(
        "c, _ = socket.create_server(('', 7000)).accept()\n\
         while data := c.recv(999):\n\
         {wait}    c.send(data)"
    );
    for (transport, body) in [("", udp), ("--tcp", tcp)] {
        let ping =
            format!("ping {SERVER_IP}:7000 --protocol echo --count 300 --warmup 0 {transport}");
        let explained = planted_in(("typical_ns", "server", "application"), 2_000_000, || {
            let _server = python_server(&bed, &body);
            watch(&bed, &format!("--port 7000 {transport}"), || {
                run_in(&bed.client, &ping)
            })
            .0
        });
        assert_eq!(
            counts(&explained),
            [
                Some(300),
                Some(300),
                Some(300),
                transport.is_empty().then_some(0)
            ]
        );
        assert_eq!(
            explained["port"]["sockets"][0]["readers"][0]["name"],
            "python3"
        );
        assert!(
            explained["matched"].as_f64().unwrap() >= 0.99,
            "{}",
            explained["matched"]
        );
    }
}

#[test]
fn waiting_behind_other_requests_shows_in_the_socket() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        let _server = python_server(
            &bed,
            "while True:
    data, peer = s.recvfrom(999)
    time.sleep(1e-3)
    s.sendto(data, peer)",
        );
        let load = format!(
            "load {SERVER_IP}:7000 --protocol echo --window 20 --flows 20 --count 600 --warmup 0"
        );
        let (explained, run) = watch(&bed, "--port 7000", || run_in(&bed.client, &load));
        let waited = ["socket_queue", "wakeup"]
            .map(|name| number(&stage(&explained, "server", name)["typical_ns"]));
        let rtt = number(&run["rtt_ns"]["p50"]);
        assert_timing!(
            waited[0] > 4 * waited[1] && (waited[0] + waited[1]).abs_diff(rtt * 19 / 20) < rtt / 10,
            "{rtt}:\n{}",
            stage_table(&explained)
        );
    });
}

#[test]
fn a_game_server_gets_its_two_sides_alone() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        let _server = python_server(
            &bed,
            "peers = set()
while True:
    time.sleep(20e-3)
    while select.select([s], [], [], 0)[0]: peers.add(s.recvfrom(999)[1])
    for peer in peers: s.sendto(b'the world', peer)",
        );
        let (explained, _) = watch(&bed, "--port 7000", || {
            bed.client.run(&format!(
                "{SHORTWIRE} load {SERVER_IP}:7000 --rate 600 --flows 4 --count 600 --warmup 0 \
                 --timeout 50ms"
            ))
        });
        assert!(
            explained["port"]["is_paired"] == false
                && explained["port"]["unanswered"].is_null()
                && explained["typical_ns"].is_null()
        );
        let names: Vec<_> = explained["stages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|stage| stage["name"].as_str().unwrap())
            .collect();
        assert_eq!(
            names,
            ["receive", "socket_queue", "wakeup", "send", "qdisc"]
        );
        assert_timing!(
            number(&stage(&explained, "server", "socket_queue")["typical_ns"]).abs_diff(10_000_000)
                < 3_000_000,
            "{}",
            stage_table(&explained)
        );
    });
}

#[test]
fn drops_are_counted_by_reason() {
    let Some(bed) = python_bed().filter(|_| require(&["nft"])) else {
        return;
    };
    let flood = || {
        bed.client.run(&format!(
            "{SHORTWIRE} load {SERVER_IP}:7000 --protocol echo --rate 5k --batch 1 --count 500 \
             --warmup 0 --timeout 10ms"
        ))
    };
    assert_eq!(
        only_drops(&watch(&bed, "--port 7000", flood).0, "NO_SOCKET", "udp"),
        500
    );
    let _server = python_server(
        &bed,
        "s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)\ntime.sleep(60)",
    );
    let dropped = only_drops(
        &watch(&bed, "--port 7000", flood).0,
        "SOCKET_RCVBUFF",
        "udp",
    );
    assert_eq!(dropped, bed.server.protocol_counter("UdpRcvbufErrors"));
    bed.server.must(
        "nft 'table inet t { chain c { type filter hook input priority 0; udp dport 7000 drop; }; \
         }'",
    );
    assert_eq!(
        only_drops(&watch(&bed, "--port 7000", flood).0, "NETFILTER_DROP", "nf"),
        500
    );
}

#[test]
fn a_flood_is_sampled_and_still_counted_exactly() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 2 --gro off");
    let load = format!("load {SERVER_IP} --flows 256 --count 200k --warmup 0");
    let (explained, run) = watch(&bed, "--port 4321", || run_in(&bed.client, &load));
    assert_all_answered(&run, 200_000);
    assert_eq!(
        counts(&explained),
        [Some(200_000), Some(200_000), Some(200_000), Some(0)]
    );
    assert!(
        explained["port"]["sampled"].as_f64().unwrap() < 1.0
            && explained["port"]["is_paired"] == true
    );
    assert!(
        explained["matched"].as_f64().unwrap() >= 0.99,
        "{}",
        explained["matched"]
    );
}

#[test]
fn a_packet_counts_once_under_a_bridge_and_only_in_its_namespace() {
    let Some(bed) = Bed::new() else { return };
    bed.server.must(&format!(
        "sh -ec 'ip address flush dev eth0; ip link add br0 type bridge; ip link set eth0 master \
         br0
         ip address add {SERVER_IP}/24 dev br0; ip link set br0 up'"
    ));
    let _server = Server::start_in(&bed.server, "--workers 1");
    run_in(&bed.client, &format!("ping {SERVER_IP} --count 10"));
    let mut elsewhere = bed
        .client
        .spawn(&format!("{SHORTWIRE} explain --port 4321"));
    elsewhere.wait_for_output("watching");
    let (explained, _) = watch(&bed, "--port 4321", || {
        run_in(
            &bed.client,
            &format!("ping {SERVER_IP} --count 500 --warmup 0"),
        )
    });
    assert_eq!(
        counts(&explained),
        [Some(500), Some(500), Some(500), Some(0)]
    );
    assert!(
        explained["matched"].as_f64().unwrap() >= 0.99,
        "{}",
        explained["matched"]
    );
    assert_mentions(
        &elsewhere.interrupt().expect_status(1).stderr,
        &["no UDP packet", "--netns"],
    );
}

#[test]
fn other_peoples_drops_on_the_same_port_are_not_the_servers() {
    let Some(bed) = python_bed().filter(|_| require(&["nft"])) else {
        return;
    };
    let _server = python_server(&bed, "while True: s.sendto(*s.recvfrom(999))");
    bed.server.must(
        "nft 'table inet t { chain c { type filter hook output priority 0; udp dport 7000 drop; \
         }; }'",
    );
    // It exits with its replies unread.
    let send = |to: &str| {
        python(&format!(
            "import socket, time\n\
             s = socket.socket(type=socket.SOCK_DGRAM)\n\
             for n in range(100): s.sendto(b'%d' % n, ('{to}', 7000)); time.sleep(1e-3)"
        ))
    };
    let (explained, _) = watch(&bed, "--port 7000", || {
        (
            bed.client.must(&send(SERVER_IP)),
            bed.server.run(&send(CLIENT_IP)),
        )
    });
    assert_eq!(
        (counts(&explained), &explained["kernel_drops"]),
        (
            [Some(100), Some(100), Some(100), Some(0)],
            &serde_json::json!([])
        )
    );
}

#[test]
fn replies_that_leave_as_one_train_are_not_called_unanswered() {
    let Some(bed) = python_bed() else { return };
    let _server = python_server(
        &bed,
        "s.setsockopt(socket.IPPROTO_UDP, 103, 32)  # UDP_SEGMENT
for batch in [1] * 30 + [3] + [1] * 99:
    requests = [s.recvfrom(99) for _ in range(batch)]
    s.sendto(b''.join(data for data, _ in requests), requests[0][1])",
    );
    let (explained, _) = watch(&bed, "--port 7000 --timeout 200ms", || {
        let flags = "--protocol echo --size 32 --rate 200 --batch 1 --count 60 --warmup 0";
        bed.client
            .run(&format!("{SHORTWIRE} load {SERVER_IP}:7000 {flags}"))
            .expect_status(0)
    });
    assert_eq!(
        counts(&explained),
        [Some(60), Some(60), Some(60), Some(0)],
        "{}",
        explained["port"]
    );
}
