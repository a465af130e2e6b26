//! Against programs that we didn't write.

use serde_json::json;
use shortwire_testbed::{Bed, Nsd, SERVER_IP, require};

use crate::support::*;

fn bed_with(program: &str) -> Option<Bed> {
    require(&[program]).then(Bed::new)?
}

#[test]
fn sockperf_as_our_server() {
    let Some(bed) = bed_with("sockperf") else {
        return;
    };
    for (transport, port) in [("", 11111), ("--tcp", 11112)] {
        let _server = bed
            .server
            .spawn(&format!("sockperf sr -i {SERVER_IP} -p {port} {transport}"));
        bed.server.wait_for_port(port);
        let target = if transport.is_empty() {
            SERVER_IP.to_owned()
        } else {
            format!("{SERVER_IP}:{port}")
        };
        for client in ["ping --size 14", "load --window 16 --size 1000"] {
            assert_all_answered(
                &run_in(
                    &bed.client,
                    &format!("{client} {target} --protocol sockperf --count 2000 {transport}"),
                ),
                2000,
            );
        }
    }
}

#[test]
fn sockperf_as_our_client() {
    let Some(bed) = bed_with("sockperf") else {
        return;
    };
    for transport in ["", "--tcp"] {
        let server = Server::start_in(&bed.server, &format!("--protocol sockperf {transport}"));
        let output = bed.client.must(&format!(
            "sockperf pp -i {SERVER_IP} -t 1 -m 100 {transport}"
        ));
        assert_mentions(
            &output,
            &["# dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0"],
        );
        let received: u64 = output
            .split_once("ReceivedMessages=")
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        assert!(
            received > 100 && number(&server.stop()["replies"]).abs_diff(received) <= 2,
            "{output}"
        );
    }
}

#[test]
fn a_plain_echo_server_down_to_one_byte() {
    let Some(bed) = bed_with("socat") else { return };
    let _server = bed
        .server
        .spawn("socat TCP-LISTEN:7,fork,reuseaddr,nodelay PIPE");
    bed.server.wait_for_port(7);
    for client in [
        "ping --size 1",
        "load --size 1 --flows 3",
        "load --size 5",
        "load --size 3000 --window 4",
    ] {
        assert_all_answered(
            &run_in(
                &bed.client,
                &format!("{client} {SERVER_IP}:7 --tcp --protocol echo --count 2000"),
            ),
            2000,
        );
    }
}

#[test]
fn nsd_gives_the_answers_that_its_zone_implies() {
    let Some(bed) = bed_with("nsd") else { return };
    let big: String = (0..8)
        .map(|line| format!("big TXT {line}{}\n", "x".repeat(200)))
        .collect();
    let nsd = Nsd::start(
        &bed.server,
        &format!("www A 192.0.2.1\nmail MX 10 www\n{big}"),
    );
    let saved_on_windows = "\u{feff}; names\r\nwww.example.test \
                            A\r\n\r\nWWW.Example.TEST.\taaaa\r\nno.example.test a # \
                            absent\r\nmail.example.test mx\r\nno.www.example.test TXT";
    let queries = nsd.file("queries", saved_on_windows);
    let dns = format!("{SERVER_IP} --protocol dns --queries {}", queries.display());
    for shape in [
        "--window 64",
        "--workers 2 --flows 20 --window 32",
        "--tcp --window 8",
    ] {
        // More than a 16-bit id can count, and not a whole number of passes through the file.
        let run = run_in(&bed.client, &format!("load {dns} --count 70003 {shape}"));
        assert_all_answered(&run, 70_003);
        assert_eq!(
            run["answers"],
            json!({"NOERROR": 42_002, "NXDOMAIN": 28_001})
        );
    }

    nsd.file(
        "queries",
        "www.example.test A\nbig.example.test TXT\nelsewhere.test A\nwww.example.test A\n",
    );
    let finished = bed
        .client
        .run(&format!(
            "{SHORTWIRE} ping {dns} --count 100 --json --fail-if rtt.p90>1h"
        ))
        .expect_status(3);
    let run = finished.json();
    assert_counts(&run, &[("sent", 100), ("received", 100), ("refused", 50)]);
    assert_eq!(
        (&run["answers"], &run["failure"]),
        (
            &json!({"NOERROR": 50, "REFUSED": 25, "TRUNCATED": 25}),
            &json!(0.5)
        )
    );
}
