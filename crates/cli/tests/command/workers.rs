//! A client worker for each queue.

use std::net::UdpSocket;
use std::time::Duration;

use serde_json::Value;
use shortwire_testbed::{Bed, SERVER_IP, SERVER_IPV6};

use crate::guest::{boot, json};
use crate::support::*;

/// Checks the books of a run against those of its server, which has had no other.
#[track_caller]
fn assert_exact(run: &Value, served: &Value, count: u64) {
    let counts = &run["counts"];
    assert_eq!(
        ["sent", "received", "invalid", "duplicated"].map(|name| number(&counts[name])),
        [count, count, 0, 0],
        "{}",
        run["notes"]
    );
    assert_eq!(
        number(&served["replies"]),
        count + number(&run["setup"]["probes"])
    );
}

#[test]
fn each_reply_reaches_its_own_worker_on_veth() {
    let Some(bed) = Bed::with_queues(4) else {
        return;
    };
    bed.client.must("ip address add fe80::1/64 dev eth0 nodad");
    for (server, target, flags) in [
        ("--io mmsg", SERVER_IP, "--io af-xdp --workers 4 --flows 64"),
        (
            "--io af-xdp --xdp-mode native",
            SERVER_IPV6,
            "--io af-xdp --workers 3",
        ),
        ("--io xdp", SERVER_IP, "--io af-xdp --workers 2 --rate 20k"),
        (
            "--io mmsg",
            SERVER_IP,
            "--io af-packet --workers 5 --flows 13",
        ),
        ("--io mmsg", SERVER_IPV6, "--io af-packet --workers 2"),
    ] {
        let server = Server::start_in(&bed.server, &format!("--interface eth0 {server}"));
        let run = run_in(
            &bed.client,
            &format!("load {target} {flags} --cpus none --count 6000 --warmup 0 --timeout 10s"),
        );
        assert_exact(&run, &server.stop(), 6000);
        assert_eq!(run["generator"]["handed_over"], 0, "{flags}");
    }
}

#[test]
fn a_worker_that_finishes_early_leaves_the_others_their_replies() {
    const REQUESTS: u64 = 30;
    const QUICK_PORT: u16 = 20_001;
    let Some(bed) = Bed::with_queues(4) else {
        return;
    };
    let socket = bed
        .server
        .enter(|| UdpSocket::bind("0.0.0.0:7000"))
        .unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(3)))
        .unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..REQUESTS {
                let mut bytes = [0; 100];
                let (len, peer) = socket.recv_from(&mut bytes).unwrap();
                let socket = &socket;
                scope.spawn(move || {
                    if peer.port() != QUICK_PORT {
                        std::thread::sleep(Duration::from_millis(100));
                    }
                    socket.send_to(&bytes[..len], peer).unwrap();
                });
            }
        });
        let run = run_in(
            &bed.client,
            &format!(
                "load {SERVER_IP}:7000 --protocol echo --io af-packet --workers 3 --window 3 \
                 --source-port 20000-20002 --cpus none --count {REQUESTS} --warmup 0"
            ),
        );
        assert_all_answered(&run, REQUESTS);
    });
}

#[test]
fn replies_that_all_come_to_one_queue_are_handed_over() {
    let Some(bed) = Bed::with_queues(4) else {
        return;
    };
    bed.server.must("ethtool -L eth0 tx 1");
    let server = Server::start_in(&bed.server, "");
    let run = run_in(
        &bed.client,
        &format!(
            "load {SERVER_IP} --io af-xdp --workers 4 --cpus none --count 8000 --warmup 0 \
             --timeout 10s"
        ),
    );
    assert_exact(&run, &server.stop(), 8000);
    assert_eq!(run["generator"]["handed_over"], 6000);
    assert_mentions(
        &run["notes"].to_string(),
        &["another worker", "rx-flow-hash"],
    );
}

#[test]
fn in_the_guest_every_queue_carries_its_workers_share() {
    const EACH: u64 = 300;
    let Some(mut guest) = boot("6.12") else {
        return;
    };
    for (queues, io) in [(4, "af-xdp"), (8, "af-xdp"), (8, "af-packet")] {
        guest.must(&format!(
            "ethtool -L eth0 combined {queues}; ethtool -X eth0 equal {queues}; ethtool -N eth0 \
             rx-flow-hash udp4 sdfn"
        ));
        let received = |guest: &mut shortwire_testbed::Guest| {
            let snapshot = json(guest, "snapshot");
            let nics = snapshot["nics"].as_array().unwrap();
            let nic = nics.iter().find(|nic| nic["name"] == "eth0").unwrap();
            (0..queues)
                .map(|queue| number(&nic["queues"][queue]["rx_packets"]))
                .collect::<Vec<_>>()
        };
        let before = received(&mut guest);
        let server = Server::start_in(&guest.outside, "--workers 1");
        let count = EACH * queues as u64;
        let run = json(
            &mut guest,
            &format!(
                "load 198.18.2.1 --io {io} --workers {queues} --flows 32 --window 32 --count \
                 {count} --warmup 0 --timeout 20s"
            ),
        );
        assert_exact(&run, &server.stop(), count);
        assert_eq!(run["generator"]["handed_over"], 0);
        if io == "af-xdp" {
            let shares: Vec<u64> = received(&mut guest)
                .iter()
                .zip(before)
                .map(|(now, then)| now - then)
                .collect();
            assert!(
                shares.iter().all(|share| (EACH..EACH + 60).contains(share)),
                "{shares:?}"
            );
        }
    }
}
