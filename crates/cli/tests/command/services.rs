//! NTP, RADIUS, SNMP and DNS against real servers, whose own counters must agree with ours.

use std::collections::HashMap;
use std::fs;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shortwire_testbed::{
    Bed, Nsd, RADIUS_PASSWORD, RADIUS_SECRET, SERVER_IP, SNMP_COMMUNITY, Service, require,
};

use crate::support::*;

const DATAPATHS: [&str; 5] = ["socket", "mmsg", "io-uring", "af-packet", "af-xdp"];

/// With finished checksums, as a wire gives them to a bypass datapath.
fn bed_with(programs: &[&str]) -> Option<Bed> {
    let bed = require(programs).then(Bed::new)??;
    bed.server.must("ethtool -K eth0 tx off");
    Some(bed)
}

/// Sends 3,000 requests in all.
fn on_every_datapath(bed: &Bed, environment: &str, flags: &str, answer: &str) {
    for io in DATAPATHS {
        let line = format!(
            "env {environment} {SHORTWIRE} load {SERVER_IP} --io {io} --window 8 --count 600 \
             --warmup 0 --json {flags}"
        );
        let run = bed.client.run(&line).expect_status(0).json();
        assert_eq!(
            (&run["answers"], number(&run["counts"]["invalid"])),
            (&json!({answer: 600}), 0),
            "{io}"
        );
    }
}

fn kinds(run: &Value) -> Vec<&String> {
    run["answers"].as_object().unwrap().keys().collect()
}

#[test]
fn chrony_counts_what_we_count() {
    let Some(bed) = bed_with(&["chronyd", "chronyc"]) else {
        return;
    };
    let chrony = Service::chrony(&bed.server, "local stratum 8");
    on_every_datapath(&bed, "", "--protocol ntp", "TIME");
    assert_eq!(
        chrony.chrony_counter(&bed.server, "NTP packets received"),
        3000
    );
    drop(chrony);

    let chrony = Service::chrony(&bed.server, "ratelimit interval 0 burst 8 leak 1");
    let run = run_in(
        &bed.client,
        &format!(
            "load {SERVER_IP} --protocol ntp --rate 2k --count 200 --warmup 0 --timeout 200ms"
        ),
    );
    assert_eq!(
        number(&run["counts"]["lost"]),
        chrony.chrony_counter(&bed.server, "NTP packets dropped")
    );
    assert!(
        number(&run["counts"]["lost"]) > 50
            && run["failure"] == 1.0
            && kinds(&run) == ["UNSYNCHRONIZED"],
        "{run}"
    );
}

#[test]
fn a_kiss_of_death_is_an_outcome_of_its_own() {
    let peer = Peer::start(|got| {
        let (stratum, reference) = if got.number % 4 == 3 {
            (0, b"RATE")
        } else {
            (2, b"\x7f\0\0\x01")
        };
        got.reply(
            &[
                &[0x24, stratum][..],
                &[0; 10],
                reference,
                &[0; 8],
                &got.bytes[40..],
                &[1; 16],
            ]
            .concat(),
        );
    });
    let run = run(&format!(
        "ping {} --protocol ntp --count 100 --warmup 0",
        peer.address
    ));
    assert_counts(&run, &[("sent", 100), ("received", 100), ("refused", 25)]);
    assert_eq!(run["answers"], json!({"TIME": 75, "KOD_RATE": 25}));
}

#[test]
fn freeradius_counts_what_we_count_and_a_wrong_secret_is_named() {
    let Some(bed) = bed_with(&["freeradius", "radclient"]) else {
        return;
    };
    let radius = Service::freeradius(&bed.server);
    let secret = radius.folder.path().join("secret");
    fs::write(&secret, format!("\u{feff}{RADIUS_SECRET}\r\n")).unwrap();
    let flags = format!("--protocol radius --secret-file {}", secret.display());
    on_every_datapath(
        &bed,
        &format!("SHORTWIRE_PASSWORD='{RADIUS_PASSWORD}'"),
        &format!("{flags} --user alice"),
        "ACCESS_ACCEPT",
    );
    let counter = |name| Service::freeradius_counter(&bed.client, name);
    // It counts the question for its counters as a request too.
    assert_eq!(
        [
            "Access-Requests",
            "Access-Accepts",
            "Auth-Duplicate-Requests"
        ]
        .map(counter),
        [3001, 3000, 0]
    );

    let ping = |environment: &str, flags: &str| {
        bed.client.run(&format!(
            "env {environment} {SHORTWIRE} ping {SERVER_IP} --protocol radius --warmup 0 --json \
             {flags}"
        ))
    };
    let right = format!("SHORTWIRE_SECRET='{RADIUS_SECRET}'");
    let rejected = ping(
        &format!("{right} SHORTWIRE_PASSWORD=hunter2"),
        "--user alice --count 300",
    )
    .expect_status(0);
    assert_eq!(
        (&rejected.json()["answers"], counter("Access-Rejects")),
        (&json!({"ACCESS_REJECT": 300}), 300)
    );
    assert!(
        !rejected.stdout.contains("s3cret")
            && !rejected.stdout.contains("hunter2")
            && rejected.stderr.contains("password")
    );
    assert_all_answered(&ping(&right, "--count 1000").expect_status(0).json(), 1000);

    let wrong = ping("SHORTWIRE_SECRET=tr0ub4dor", "--count 3 --timeout 50ms").expect_status(1);
    assert_mentions(&wrong.stderr, &["wrong shared secret is a likely cause"]);
    assert!(!(wrong.stdout + &wrong.stderr).contains("tr0ub4dor"));
}

#[test]
fn snmpd_counts_what_we_count_and_a_wrong_community_is_named() {
    const IN_BAD_COMMUNITY_NAMES: u32 = 4;
    const IN_GET_REQUESTS: u32 = 15;
    let Some(bed) = bed_with(&["snmpd", "snmpget"]) else {
        return;
    };
    let (snmpd, community) = (
        Service::snmpd(&bed.server),
        format!("SHORTWIRE_SECRET={SNMP_COMMUNITY}"),
    );
    on_every_datapath(&bed, &community, "--protocol snmp", "NO_ERROR");
    assert_eq!(snmpd.snmpd_counter(&bed.client, IN_GET_REQUESTS), 3001);

    let ping = format!("{SHORTWIRE} ping {SERVER_IP} --protocol snmp --warmup 0 --count 5 --json");
    let many = ["1.3.6.1.2.1.1.1.0"; 30].join(",");
    for (oids, answer) in [
        (many.as_str(), "NO_ERROR"),
        ("1.3.6.1.2.1.1.3.0,.1.3.6.1.4.1.99999.1", "NO_SUCH_OBJECT"),
    ] {
        let finished = bed
            .client
            .run(&format!("env {community} {ping} --oid {oids}"))
            .expect_status(0);
        assert!(
            finished.json()["answers"] == json!({answer: 5})
                && !finished.stdout.contains(SNMP_COMMUNITY)
        );
    }
    assert_mentions(
        &bed.client
            .run(&format!("{ping} --timeout 50ms"))
            .expect_status(1)
            .stderr,
        &["wrong community is a likely cause"],
    );
    assert_eq!(snmpd.snmpd_counter(&bed.client, IN_BAD_COMMUNITY_NAMES), 5);
}

#[test]
fn nsd_counts_what_we_count_with_edns_and_over_tcp() {
    let Some(bed) = bed_with(&["nsd", "nsd-control"]) else {
        return;
    };
    let big: String = (0..4)
        .map(|line| format!("big TXT {line}{}\n", "x".repeat(200)))
        .collect();
    let nsd = Nsd::start(&bed.server, &big);
    let dns = format!(
        "--protocol dns --queries {}",
        nsd.file("queries", "big.example.test TXT").display()
    );
    on_every_datapath(&bed, "", &format!("{dns} --edns"), "NOERROR");
    for (flags, answer) in [
        ("", "TRUNCATED"),
        ("--edns-size 600", "TRUNCATED"),
        ("--dnssec", "NOERROR"),
        ("--tcp", "NOERROR"),
        ("--tcp --connection-per-request", "NOERROR"),
    ] {
        let run = run_in(
            &bed.client,
            &format!("ping {SERVER_IP} {dns} --count 100 --warmup 0 {flags}"),
        );
        assert_eq!(run["answers"], json!({answer: 100}), "{flags}");
    }
    assert_eq!(
        nsd.counters(
            &bed.server,
            ["num.queries", "num.edns", "num.truncated", "num.tcp"]
        ),
        [3500, 3200, 200, 200]
    );

    // A DNS query is also a payload whose first two bytes come back.
    let query = nsd.file(
        "query",
        "\0\0\0\0\0\x01\0\0\0\0\0\0\x02ns\x07example\x04test\0\0\x01\0\x01",
    );
    let payload = format!(
        "load {SERVER_IP}:53 --protocol payload --payload {} --id-size 2 --window 8 --count 600",
        query.display()
    );
    for io in DATAPATHS {
        assert_eq!(
            run_in(&bed.client, &format!("{payload} --id-offset 0 --io {io}"))["failure"],
            0.0
        );
    }
    let misplaced = bed.client.run(&format!(
        "{SHORTWIRE} {payload} --id-offset 0 --reply-id-offset 900 --timeout 1ms"
    ));
    assert_mentions(&misplaced.expect_status(1).stderr, &["--reply-id-offset"]);
}

#[test]
fn an_id_rests_for_the_horizon_so_a_stale_copy_answers_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let payload = folder.path().join("payload");
    fs::write(&payload, "?ping").unwrap();
    for (ports, is_starved) in [
        (String::new(), false),
        (format!("--source-port {}", free_port()), true),
    ] {
        let shortest_rest = Arc::new(Mutex::new(Duration::MAX));
        let (rest, mut used, mut first) = (Arc::clone(&shortest_rest), HashMap::new(), None);
        let peer = Peer::start(move |got| {
            if let Some(then) = used.insert((got.from, got.bytes[0]), Instant::now()) {
                let mut shortest = rest.lock().unwrap();
                *shortest = then.elapsed().min(*shortest);
            }
            let (from, bytes) = first.get_or_insert((got.from, got.bytes.to_vec())).clone();
            // With ids used in a circle, this would pass for the reply.
            if got.number == 256 && !is_starved {
                got.reply_to(from, &bytes)
            } else {
                got.reply(got.bytes)
            }
        });
        let flags = format!(
            "--protocol payload --payload {} --id-offset 0 --id-size 1 --timeout 100ms --warmup 0",
            payload.display()
        );
        let run = run(&format!(
            "ping {} {flags} --duration 1200ms {ports}",
            peer.address
        ));
        let counts = ["lost", "duplicated"].map(|name| number(&run["counts"][name]));
        assert_eq!(
            (counts, &run["generator"]["is_bottleneck"]),
            ([u64::from(!is_starved); 2], &json!(is_starved)),
            "{run}"
        );
        // The margin is for the peer's own delays.
        assert!(
            (400..1200).contains(&shortest_rest.lock().unwrap().as_millis()),
            "{shortest_rest:?}"
        );
    }
}

#[test]
fn ten_million_names_load_and_a_bad_one_is_named_by_its_line() {
    let folder = tempfile::tempdir().unwrap();
    let (path, thousand) = (
        folder.path().join("queries"),
        (0..1000)
            .map(|name| format!("host{name}.example.test\ta\r\n"))
            .collect::<String>(),
    );
    fs::write(&path, thousand.repeat(10_000) + "oops no-such-type\n").unwrap();
    let finished = shortwire(&format!(
        "load 127.0.0.1:9 --protocol dns --queries {}",
        path.display()
    ));
    assert_mentions(&finished.expect_status(2).stderr, &["line 10000001"]);
}
