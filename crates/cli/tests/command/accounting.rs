//! Planted faults must come out as exactly their counts.

use std::sync::mpsc;
use std::time::Duration;

use serde_json::{Value, json};
use shortwire_testbed::{Bed, SERVER_IP};

use crate::support::*;

const ECHO: &str = "--protocol echo --warmup 0 --timeout 300ms";

#[test]
fn three_drops_five_duplicates_and_ten_swaps_give_exactly_those_counts() {
    for mode in [
        "--window 8",
        "--window 8 --io socket",
        "--window 8 --spin",
        "--window 8 --io io-uring",
        "--rate 2k",
        "--window 8 --size 2",
    ] {
        let mut held = None;
        let peer = Peer::start(move |got| match got.number {
            100 | 500 | 998 => {}
            10 | 20 | 30 | 700 | 999 => (0..2).for_each(|_| got.reply(got.bytes)),
            200..400 if got.number % 20 == 0 => held = Some(got.bytes.to_vec()),
            _ => {
                got.reply(got.bytes);
                held.take().inspect(|earlier| got.reply(earlier));
            }
        });
        let run = run(&format!("load {} {ECHO} --count 1000 {mode}", peer.address));
        assert_counts(
            &run,
            &[
                ("sent", 1000),
                ("received", 997),
                ("lost", 3),
                ("duplicated", 5),
                ("reordered", 10),
            ],
        );
        assert_eq!(
            (&run["loss"], &run["failure"]),
            (&json!(0.003), &json!(0.003))
        );
        assert_eq!(run["lost_outbound"], Value::Null, "echo can't tell where");
    }
}

#[test]
fn one_lost_packet_does_not_stall_a_ping_and_the_percentiles_say_what_they_cover() {
    let peer = Peer::dropping(|number| number == 5);
    let text = shortwire(&format!("ping {} {ECHO} --count 200", peer.address))
        .expect_status(0)
        .stdout;
    assert_mentions(
        &text,
        &[
            "200 sent, 199 received, 1 lost (0.50%)",
            "199 answered requests, not the 1 without a reply",
        ],
    );
}

#[test]
fn a_late_reply_costs_only_itself_and_the_last_reply_is_waited_for() {
    let mut held = Vec::new();
    let peer = Peer::start(move |got| match got.number {
        50 => held = got.bytes.to_vec(),
        51 => [&held, got.bytes]
            .into_iter()
            .for_each(|bytes| got.reply(bytes)),
        299 => {
            std::thread::sleep(Duration::from_millis(100));
            got.reply(got.bytes);
        }
        _ => got.reply(got.bytes),
    });
    let run = run(&format!("ping {} {ECHO} --count 300", peer.address));
    assert_counts(
        &run,
        &[("sent", 300), ("received", 299), ("lost", 1), ("late", 1)],
    );
    assert!((100_000_000..300_000_000).contains(&number(&run["rtt_ns"]["max"])));
}

#[test]
fn damaged_and_foreign_replies_answer_nothing() {
    let peer = Peer::start(|got| match got.number {
        3 => got.reply(&[&got.bytes[..31], b"x"].concat()),
        4 => got.reply(&got.bytes[..20]),
        5 => [
            &[b"12345678", &got.bytes[8..]].concat(),
            &b""[..],
            got.bytes,
        ]
        .into_iter()
        .for_each(|bytes| got.reply(bytes)),
        _ => got.reply(got.bytes),
    });
    let run = run(&format!(
        "load {} {ECHO} --count 10 --window 4",
        peer.address
    ));
    assert_counts(
        &run,
        &[("sent", 10), ("received", 8), ("lost", 2), ("invalid", 4)],
    );
    assert_eq!(
        run["invalid_by_reason"],
        json!({"payload_differs": 3, "unknown_id": 1})
    );
}

#[test]
fn the_warm_up_is_sent_but_not_counted() {
    let server = Server::start("");
    assert_all_answered(
        &run(&format!("ping {} --count 7 --warmup 50ms", server.address)),
        7,
    );
    assert!(number(&server.stop()["requests"]) > 7);
}

#[test]
fn a_count_is_exact_over_any_number_of_workers_and_flows() {
    for transport in ["", "--tcp"] {
        let server = Server::start(&format!("--workers 2 {transport}"));
        for shape in [
            "--workers 3 --flows 7",
            "--flows 300",
            "--flows 40 --window 3",
            "--workers 2 --rate 100k",
            "--flows 4",
        ] {
            assert_all_answered(
                &run(&format!(
                    "load {} --count 10001 --warmup 0 {transport} {shape}",
                    server.address
                )),
                10_001,
            );
        }
        let served = server.stop();
        assert_eq!(
            (number(&served["requests"]), number(&served["replies"])),
            (50_005, 50_005)
        );
    }
}

#[test]
fn each_flow_has_its_own_source_port_from_the_range() {
    let (seen, ports) = mpsc::channel();
    let peer = Peer::start(move |got| {
        seen.send(got.from.port()).unwrap();
        got.reply(got.bytes);
    });
    assert_all_answered(
        &run(&format!(
            "load {} {ECHO} --count 16 --source-port 24100-24107 --workers 2",
            peer.address
        )),
        16,
    );
    let mut ports: Vec<u16> = ports.try_iter().collect();
    ports.sort_unstable();
    assert_eq!(
        ports,
        (24100..=24107)
            .flat_map(|port| [port; 2])
            .collect::<Vec<_>>()
    );
}

#[test]
fn loss_on_the_way_out_is_told_from_loss_on_the_way_back() {
    let Some(bed) = Bed::new() else { return };
    // Any worker may get any request, so the server has to add up their counts.
    let _server = Server::start_in(&bed.server, "--steer shared --workers 2");
    for (host, drops) in [
        (&bed.server, "{ 3, 4, 50, 999 }"),
        (&bed.client, "{ 7, 100, 101, 102, 500, 995 }"),
    ] {
        host.must(&format!(
            "nft 'add table ip t; add chain ip t c {{ type filter hook input priority 0; }}; add \
             rule ip t c meta l4proto udp numgen inc mod 100000 {drops} drop'"
        ));
    }
    let run = run_in(
        &bed.client,
        &format!("load {SERVER_IP} --count 1000 --window 8 --flows 8 --warmup 0 --timeout 200ms"),
    );
    assert_eq!(
        [
            &run["counts"]["lost"],
            &run["lost_outbound"],
            &run["lost_inbound"]
        ]
        .map(number),
        [10, 4, 6]
    );
}

#[test]
fn the_servers_time_needs_no_common_clock() {
    despite_steal(|| {
        let Some(bed) = Bed::new() else { return };
        let skewed =
            format!("unshare --time --monotonic 90000 {SHORTWIRE} serve --workers 1 --work 300us");
        let _server = Server::await_port(bed.server.spawn(&skewed));
        let run = run_in(
            &bed.client,
            &format!("ping {SERVER_IP} --count 300 --timestamps"),
        );
        let [rtt, server, delay] =
            ["rtt_ns", "server_time_ns", "receive_delay_ns"].map(|name| number(&run[name]["min"]));
        assert_timing!((300_000..345_000).contains(&server), "{server}");
        assert!(
            delay > 0 && server + delay < rtt,
            "{server} + {delay} against {rtt}"
        );
    });
}

#[test]
fn memory_is_small_and_the_same_for_a_run_ten_times_as_long() {
    let server = Server::start("");
    for mode in ["--flows 256", "--rate 50k"] {
        // A server that stalls leaves more requests in flight, and those do take memory.
        despite_steal(|| {
            // The totals get their memory when the first second ends, so both runs must pass that.
            let [short, long] = ["1200ms", "12s"].map(|duration| {
                let (finished, peak_kib) = spawn(&format!(
                    "load {} {mode} --duration {duration}",
                    server.address
                ))
                .finish_with_peak_data();
                finished.expect_status(0);
                peak_kib
            });
            assert_timing!(
                long < MAX_DATA_KIB && long < short + 1024,
                "{mode}: {short} KiB, then {long} KiB"
            );
        });
    }
}

#[test]
fn a_thirty_day_run_starts_at_once_and_ctrl_c_gives_its_result() {
    let server = Server::start("");
    let mut client = spawn(&format!("load {} --duration 30d --json", server.address));
    client.wait_for_progress();
    assert!(client.peak_data().unwrap() < MAX_DATA_KIB);
    let run = client.interrupt().expect_status(0).json();
    assert_eq!(
        (&run["ended"], number(&run["abandoned"])),
        (&json!("interrupted"), 0)
    );
    assert_all_answered(&run, number(&run["counts"]["sent"]).max(1));
}

#[test]
fn ctrl_c_neither_waits_out_a_long_timeout_nor_calls_it_loss() {
    let peer = Peer::dropping(|number| number >= 10);
    let mut client = spawn(&format!("ping {} {ECHO} --timeout 5m --json", peer.address));
    client.wait_for_progress();
    let run = client.interrupt().expect_status(0).json();
    assert_all_answered(&run, 10);
    assert_eq!(number(&run["abandoned"]), 1);
}
