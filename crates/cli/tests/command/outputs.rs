//! Every view of a run says the same.

use std::collections::HashMap;
use std::fs;

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::Value;
use shortwire_model::units::{show_count, show_duration};
use shortwire_testbed::Process;

use crate::support::*;

#[test]
fn text_json_csv_and_the_log_agree_and_the_intervals_sum_to_the_total() {
    let mut held = None;
    let peer = Peer::start(move |got| match got.number % 100 {
        7 => {}
        20 => held = Some(got.bytes.to_vec()),
        _ => [Some(got.bytes.to_vec()), held.take()]
            .iter()
            .flatten()
            .for_each(|bytes| got.reply(bytes)),
    });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let text = shortwire(&format!(
        "load {} --protocol echo --rate 2k --workers 2 --duration 2500ms --timeout 200ms \
         --percentiles 75,99.99 --out {path}/run.json --csv {path}/run.csv --jsonl \
         {path}/run.jsonl --hdr-log {path}/run.hlog",
        peer.address
    ))
    .expect_status(0);
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    let run: Value = serde_json::from_str(&read("run.json")).unwrap();
    assert_eq!((&run["kind"], number(&run["version"])), (&"run".into(), 1));

    let mut lines: Vec<Value> = read("run.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!((lines.pop().as_ref(), lines.len()), (Some(&run), 3));
    for (name, total) in run["counts"].as_object().unwrap() {
        assert_eq!(
            lines
                .iter()
                .map(|line| number(&line["counts"][name]))
                .sum::<u64>(),
            number(total),
            "{name}"
        );
    }
    assert!(
        lines
            .iter()
            .map(|line| &line["counts"])
            .all(|counts| number(&counts["sent"])
                == number(&counts["received"]) + number(&counts["lost"]))
    );

    let csv = read("run.csv");
    let total: HashMap<&str, &str> = csv
        .lines()
        .next()
        .unwrap()
        .split(',')
        .zip(csv.lines().last().unwrap().split(','))
        .collect();
    assert_eq!(
        (
            csv.lines().count(),
            total["kind"],
            total["server_time_p50_ns"]
        ),
        (5, "run", "")
    );
    assert_eq!(total["lost"], run["counts"]["lost"].to_string());
    for (field, ns) in run["rtt_ns"].as_object().unwrap() {
        assert_eq!(total[format!("rtt_{field}_ns").as_str()], ns.to_string());
        assert_mentions(
            &text.stdout,
            &[&show_duration(number(ns) as f64), &field.replace('_', ".")],
        );
    }
    assert_mentions(
        &text.stdout,
        &[
            "Full round trips (not halved)",
            "p99.99",
            &show_count(number(&run["counts"]["received"])),
        ],
    );
    assert_eq!(
        text.stderr
            .lines()
            .filter(|line| line.contains("s ") && line.trim_start().starts_with(char::is_numeric))
            .count(),
        3
    );

    let log = read("run.hlog");
    let maxima: Vec<f64> = IntervalLogIterator::new(log.as_bytes())
        .filter_map(|entry| {
            if let LogEntry::Interval(interval) = entry.unwrap() {
                Some(interval.max())
            } else {
                None
            }
        })
        .collect();
    assert_eq!((maxima.len(), log.matches("StartTime").count()), (3, 1));
    let max_ms = number(&run["rtt_ns"]["max"]) as f64 / 1e6;
    assert!((maxima.into_iter().fold(0.0, f64::max) - max_ms).abs() <= 0.001 + max_ms / 1000.0);
}

#[test]
fn a_condition_counts_a_lost_request_as_slower_than_any_limit() {
    let status = |drops: usize, conditions: &str| {
        let peer = Peer::dropping(move |number| number < drops);
        shortwire(&format!(
            "load {} --protocol echo --count 100 --warmup 0 --timeout 200ms {conditions}",
            peer.address
        ))
        .status
    };
    assert_eq!(status(1, "--fail-if rtt.p99>1h --fail-if loss>1%"), Some(0));
    assert_eq!(status(2, "--fail-if rtt.p99>1h"), Some(3));
    assert_eq!(status(1, "--fail-if rtt.p99.5>1h"), Some(3));
    assert_eq!(
        status(0, "--fail-if 'rtt.p50 > 1ns' --fail-if loss>1%"),
        Some(3)
    );
    assert_eq!(
        status(0, "--fail-if response.p99>1h"),
        Some(3),
        "a null is never good news"
    );
    assert_eq!(status(100, "--fail-if loss>1%"), Some(3), "3 wins over 1");
    assert_eq!(status(100, "--fail-if counts.late>0"), Some(1));
}

#[test]
fn a_closed_pipe_ends_the_run_quietly_and_a_full_disk_loudly() {
    let server = Server::start("");
    let piped = Process::spawn(&format!(
        "bash -o pipefail -c '{SHORTWIRE} ping {} --duration 1h --jsonl - | head -n 1'",
        server.address
    ));
    assert_eq!(piped.finish().expect_status(0).json()["kind"], "interval");
    for flag in ["--out", "--jsonl"] {
        let finished = shortwire(&format!(
            "ping {} --count 5 --json {flag} /dev/full",
            server.address
        ))
        .expect_status(1);
        assert_mentions(&finished.stderr, &["/dev/full", "No space left"]);
        assert_all_answered(&finished.json(), 5);
    }
}

#[test]
fn a_descriptor_as_the_output_is_appended_to() {
    let file = crate::compare::File::new("");
    let log = file.path("log");
    for redirect in ["/dev/stdout >>", "/dev/fd/3 3>>"] {
        std::fs::write(&log, "earlier\n").unwrap();
        shortwire_testbed::Process::spawn(&format!(
            "sh -c '{SHORTWIRE} budget --link 1G --frame 64 --out {redirect}{log}'"
        ))
        .finish()
        .expect_status(0);
        assert_mentions(
            &std::fs::read_to_string(&log).unwrap(),
            &["earlier\n{", "packets_per_s"],
        );
    }
}
