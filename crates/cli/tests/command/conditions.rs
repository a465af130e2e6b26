//! Sweeps, the capacity search, and the conditions that a run can be given.

use std::fs;

use serde_json::{Value, json};
use shortwire_testbed::{Bed, Host, SERVER_IP, SERVER_IPV6, require};

use crate::support::*;

fn columns(table: &str) -> Vec<Vec<f64>> {
    table
        .lines()
        .map(|line| {
            line.split_whitespace()
                .map(|cell| cell.parse().unwrap())
                .collect()
        })
        .collect()
}

#[test]
fn a_sweep_writes_the_file_that_netpipe_would() {
    let Some(bed) = require(&["NPtcp"]).then(Bed::new).flatten() else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| folder.path().join(name).display().to_string());
    let _receiver = bed
        .server
        .spawn("NPtcp -l 64 -u 64 -p 0 -n 100 -o /dev/null");
    bed.server.wait_for_port(5002);
    bed.client.must(&format!(
        "NPtcp -h {SERVER_IP} -l 64 -u 64 -p 0 -n 100 -o {theirs}"
    ));
    let sweep = run(&format!(
        "ping --lab --tcp --protocol echo --sizes 1,64-200,1000-3000:1000 --count 50 --warmup 0 \
         --netpipe {ours}"
    ));

    let [ours, theirs] = [ours, theirs].map(|path| columns(&fs::read_to_string(path).unwrap()));
    assert_eq!(
        ours.iter().map(|row| row[0] as u64).collect::<Vec<_>>(),
        [1, 64, 128, 200, 1000, 2000, 3000]
    );
    let megabit = |row: &[f64]| 8.0 * row[0] / row[2] / row[1];
    for (row, run) in ours.iter().zip(sweep["runs"].as_array().unwrap()) {
        assert_all_answered(run, 50);
        assert_eq!(number(&run["server"]["request_bytes"]), 50 * row[0] as u64);
        assert!((row[2] * 2e9 - number(&run["rtt_ns"]["mean"]) as f64).abs() <= 10.0);
        assert!(
            (megabit(row) / megabit(&theirs[0]) - 1.0).abs() < 0.01,
            "{row:?} {theirs:?}"
        );
    }
    assert_mentions(
        &shortwire("ping --lab --sizes 32,70000")
            .expect_status(2)
            .stderr,
        &["--tcp"],
    );
    assert_mentions(
        &shortwire("ping --lab --sizes 32,64 --count 5 --fail-if rtt.p50>1ns")
            .expect_status(3)
            .stderr,
        &["at 64 bytes"],
    );
}

#[test]
fn find_max_finds_what_a_busy_server_can_serve() {
    despite_steal(|| {
        if two_cpus().is_none() {
            return;
        }
        // The planted work is wall-clock time, so no machine serves more than 10,000 a second.
        let server = "--lab --server-args '--work 100us'";
        let serve = || {
            run(&format!("load {server} --duration 1s"))["transactions_per_s"]
                .as_f64()
                .unwrap()
        };
        let (before, found) = (
            serve(),
            run_timed(&format!("load {server} --find-max --duration 700ms")),
        );
        // The machine's speed drifts during the search.
        let served = f64::midpoint(before, serve());
        let (rate, search) = (found["max_rate_per_s"].as_f64().unwrap(), &found["search"]);
        assert!(rate < 10_200.0, "{found}");
        assert_timing!(
            (rate / served - 1.0).abs() < 0.1 && found["limited_by"] == "server",
            "{served} {found}"
        );
        let trials = search["trials"].as_array().unwrap();
        let passed_at_rate =
            |trial: &Value| trial["rate_per_s"] == rate && trial["fault"].is_null();
        let is_confirmed = trials
            .windows(3)
            .any(|in_a_row| in_a_row.iter().all(passed_at_rate));
        assert!(is_confirmed, "{found}");
        assert!(search["range_per_s"][0] == rate && search["slo"] == json!(["failure<0.1%"]));
    });
}

#[test]
fn find_max_counts_unsent_requests_and_useless_answers_and_names_the_limit() {
    despite_steal(|| {
        // 1,000 frames of 1,042 bytes a second fit the link, whose queue then refuses the rest.
        let shaped = run_timed(
            "load --lab --lab-rate 8.336M --size 1000 --find-max --duration 300ms --warmup 0 \
             --slo rtt.p50<5ms",
        );
        assert_timing!(
            (900.0..1040.0).contains(&shaped["max_rate_per_s"].as_f64().unwrap()),
            "{shaped}"
        );

        let Some(bed) = require(&["nft"]).then(Bed::new).flatten() else {
            return;
        };
        let _server = Server::start_in(&bed.server, "");
        bed.client.must(
            "nft 'add table ip t; add chain ip t c { type filter hook output priority 0; }; add \
             rule ip t c udp dport 4321 limit rate over 2000/second burst 20 packets drop'",
        );
        let limited = run_timed_in(
            &bed.client,
            &format!(
                "load {SERVER_IP} --find-max --duration 200ms --warmup 50ms --gso off --slo \
                 loss<5%"
            ),
        );
        assert_timing!(
            (1700.0..2400.0).contains(&limited["max_rate_per_s"].as_f64().unwrap())
                && limited["limited_by"] == "generator",
            "{limited}"
        );

        let refused = bed
            .client
            .run(&format!(
                "{SHORTWIRE} load {SERVER_IP} --find-max --duration 50ms --warmup 0 --reply-size \
                 100 --json"
            ))
            .expect_status(1);
        assert!(
            refused.json()["max_rate_per_s"].is_null()
                && refused.stderr.contains("no rate down to")
        );
    });
}

#[test]
fn find_max_blames_a_server_that_pushes_back_and_names_one_that_dies() {
    despite_steal(|| {
        let pushed = run_timed(
            "load --lab --tcp --size 200000 --find-max --duration 200ms --warmup 50ms --timeout \
             200ms --server-args '--work 5ms'",
        );
        assert_timing_eq!(pushed["limited_by"], "server", "{pushed}");
        let peer = Peer::dropping(|number| number > 30_000);
        let died = shortwire(&format!(
            "load {} --protocol echo --find-max --duration 50ms --warmup 0 --timeout 20ms",
            peer.address
        ));
        assert_timing_mentions(
            &died.expect_timing_status(1).stderr,
            &["stopped answering at"],
        );
    });
}

#[test]
fn find_max_copes_with_a_server_too_slow_for_a_full_window() {
    despite_steal(|| {
        // 128 requests take 256 ms.
        let found = run_timed(
            "load --lab --find-max --duration 200ms --warmup 50ms --timeout 100ms --server-args \
             '--work 2ms'",
        );
        assert_timing!(
            (300.0..550.0).contains(&found["max_rate_per_s"].as_f64().unwrap())
                && found["search"]["trials"][0]["rate_per_s"] == 50.0
                && found["limited_by"] == "server",
            "{found}"
        );
    });
}

#[test]
fn each_request_can_have_a_connection_of_its_own() {
    for client in ["ping", "load --window 8", "load --rate 5k --size 100000"] {
        let run = run(&format!(
            "{client} --lab --tcp --connection-per-request --count 300 --warmup 0"
        ));
        assert_all_answered(&run, 300);
        // One more tries the target first.
        assert_eq!(number(&run["server"]["connections"]), 301);
    }
    let slow = shortwire(
        "ping --lab --tcp --connection-per-request --count 3 --warmup 0 --timeout 10ms \
         --server-args '--work 50ms' --json",
    );
    assert_counts(&slow.expect_status(1).json(), &[("sent", 3), ("lost", 3)]);
}

#[test]
fn bulk_traffic_delays_a_probe_and_priority_cures_it() {
    despite_steal(|| {
        let median = |flags: &str| {
            let run = run(&format!(
                "ping --lab --lab-rate 20M --count 20 --warmup 100ms {flags}"
            ));
            (
                number(&run["rtt_ns"]["p50"]),
                run["background"]["bits_per_s"].as_f64(),
            )
        };
        let (behind, ahead) = (median("--background"), median("--background --priority 6"));
        // A frame takes 0.6 ms, and a socket's buffer holds dozens.
        assert_timing!(
            behind.0 > 10_000_000 && ahead.0 < 3_000_000,
            "{behind:?} {ahead:?}"
        );
        assert_timing!((18e6..23e6).contains(&behind.1.unwrap()), "{behind:?}");
        assert_timing!(
            (4.5e6..5.5e6).contains(&median("--background --background-rate 5M").1.unwrap())
        );
    });
}

/// Counts the packets that pass `hook` and match `test`.
fn count_packets<'a>(host: &'a Host, hook: &str, test: &str) -> impl Fn() -> u64 + use<'a> {
    host.must(&format!(
        "nft 'flush ruleset; add table inet t; add chain inet t c {{ type filter hook {hook} \
         priority 0; }}; add rule inet t c {test} counter'"
    ));
    move || {
        host.must("nft list ruleset")
            .split_once("packets ")
            .unwrap()
            .1
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}

#[test]
fn the_reply_keeps_the_dscp_and_each_end_has_its_own_priority() {
    let Some(bed) = require(&["nft"]).then(Bed::new).flatten() else {
        return;
    };
    [&bed.client, &bed.server]
        .iter()
        .for_each(|host| _ = host.must("ethtool -K eth0 tx off"));
    let ping = |ip: &str, flags: &str| {
        assert_all_answered(
            &run_in(
                &bed.client,
                &format!("ping {ip} --count 400 --warmup 0 --dscp af41 {flags}"),
            ),
            400,
        )
    };
    for (ip, family) in [(SERVER_IP, "ip"), (SERVER_IPV6, "ip6")] {
        for flags in [
            "",
            "--spin",
            "--tcp",
            "--io io-uring",
            "--io af-packet",
            "--io af-xdp",
            "--io xdp",
        ] {
            let replies = count_packets(&bed.client, "input", &format!("{family} dscp af41"));
            let _server = Server::start_in(
                &bed.server,
                &format!("--workers 1 --interface eth0 {flags}"),
            );
            ping(ip, if flags == "--tcp" { flags } else { "" });
            assert!(
                (400..410).contains(&replies()),
                "{ip} {flags}: {}",
                replies()
            );
        }
        for flags in ["", "--tcp", "--io io-uring"] {
            let replies = count_packets(
                &bed.server,
                "postrouting",
                &format!("{family} dscp af41 meta priority 0:5"),
            );
            let requests = count_packets(&bed.client, "postrouting", "meta priority 0:3");
            let _server = Server::start_in(&bed.server, &format!("--priority 5 {flags}"));
            ping(ip, &format!("--priority 3 {flags}"));
            assert!(
                replies() >= 400 && requests() >= 400,
                "{ip} {flags}: {} {}",
                requests(),
                replies()
            );
        }
        let requests = count_packets(&bed.server, "input", &format!("{family} dscp af41"));
        let _server = Server::start_in(&bed.server, "");
        ["af-packet", "af-xdp"]
            .iter()
            .for_each(|io| ping(ip, &format!("--io {io}")));
        assert_eq!(requests(), 800);
    }
}

#[test]
fn each_member_of_a_multicast_group_answers() {
    assert_all_answered(
        &run("ping --lab --server-args '--listen 239.1.2.3' --count 100"),
        100,
    );
    let Some(bed) = Bed::new() else { return };
    for group in ["239.1.2.3", "ff15::123"] {
        let _members = [&bed.server, &bed.client].map(|host| {
            Server::start_in(
                host,
                &format!("--listen {group} --interface eth0 --workers 2"),
            )
        });
        let run = run_in(
            &bed.client,
            &format!("ping {group} --interface eth0 --multicast-ttl 2 --count 100 --interval 1ms"),
        );
        assert_counts(
            &run,
            &[("sent", 100), ("received", 100), ("duplicated", 100)],
        );
    }
}

#[test]
fn a_flood_is_counted_by_its_sink() {
    let Some(bed) = require(&["nft"]).then(Bed::new).flatten() else {
        return;
    };
    let server = Server::start_in(&bed.server, "");
    bed.server.must("ethtool -K eth0 tx off");
    // The flag for "one way" is the only thing that tells the flood from the questions around it.
    let rule = "udp dport 4321 @th,88,8 & 0x24 == 0x24 numgen inc mod 10 == 0 drop";
    bed.server.must(&format!(
        "nft 'add table ip t; add chain ip t c {{ type filter hook input priority 0; }}; add rule \
         ip t c {rule}'"
    ));
    for flags in [
        "--flows 4 --workers 2 --rate 50k",
        "--io af-xdp --rate 50k",
        "--warmup 0",
    ] {
        let replies = bed.server.protocol_counter("UdpOutDatagrams");
        let run = run_in(
            &bed.client,
            &format!("load {SERVER_IP} --one-way --count 3000 {flags}"),
        );
        assert_counts(&run, &[("sent", 3000), ("received", 2700), ("lost", 300)]);
        assert!(
            run["rtt_ns"].is_null()
                && bed.server.protocol_counter("UdpOutDatagrams") - replies < 20
        );
    }
    drop(server);
    assert_mentions(
        &bed.client
            .run(&format!("{SHORTWIRE} load {SERVER_IP} --one-way"))
            .expect_status(1)
            .stderr,
        &["shortwire serve"],
    );
}

#[test]
fn the_raw_log_has_a_row_for_each_request_and_gives_the_same_figures() {
    let (peer, folder) = (
        Peer::dropping(|number| number % 1000 == 7),
        tempfile::tempdir().unwrap(),
    );
    let path = folder.path().join("raw.csv");
    let load = format!(
        "load {} --protocol echo --window 8 --workers 2 --warmup 0 --timeout 200ms",
        peer.address
    );
    let run: Value = run(&format!(
        "{load} --count 10000 --raw-log {}",
        path.display()
    ));
    let log = fs::read_to_string(path).unwrap();
    let mut rows: Vec<Vec<&str>> = log.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(
        rows.remove(0),
        [
            "request", "flow", "due_ns", "sent_ns", "rtt_ns", "outcome", "answer"
        ]
    );
    rows.sort_by_key(|row| row[0].parse::<u64>().unwrap());
    assert!(
        rows.iter()
            .map(|row| row[0].parse::<u64>().unwrap())
            .eq(0..10_000)
    );
    let times: Vec<u64> = rows
        .iter()
        .filter(|row| row[5] == "received")
        .map(|row| row[4].parse().unwrap())
        .collect();
    assert_eq!(
        rows.iter().filter(|row| row[5] == "lost").count() as u64,
        number(&run["counts"]["lost"])
    );
    assert_eq!(
        (times.len() as u64, times.iter().max()),
        (
            number(&run["counts"]["received"]),
            Some(&number(&run["rtt_ns"]["max"]))
        )
    );
    assert!(
        (times.iter().sum::<u64>() / times.len() as u64).abs_diff(number(&run["rtt_ns"]["mean"]))
            <= 1
    );
    assert_mentions(
        &shortwire(&format!("{load} --raw-log /dev/full"))
            .expect_status(1)
            .stderr,
        &["raw log", "No space"],
    );
}
