//! Redis and memcached, against their own statistics.

use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};
use shortwire_testbed::{Bed, Certificates, Finished, Memcached, Redis, SERVER_IP, require};

use crate::ssh::Hosts;
use crate::support::*;

fn bed() -> Option<Bed> {
    Bed::new().filter(|_| require(&["redis-server", "memcached", "openssl"]))
}

fn load(bed: &Bed, target: &str, flags: &str) -> Finished {
    bed.client.run(&format!(
        "{SHORTWIRE} load {SERVER_IP}{target} --warmup 0 --timeout 5s --json {flags}"
    ))
}

fn answers(run: &Value) -> [u64; 4] {
    ["HIT", "MISS", "STORED", "ERROR"].map(|kind| run["answers"][kind].as_u64().unwrap_or(0))
}

#[test]
fn the_counts_are_redis_own_and_its_data_is_left_alone() {
    let Some(bed) = bed() else { return };
    let certificates = Certificates::make();
    let redis = Redis::start(&bed.server, "", &Redis::tls_options(&certificates));
    redis.ask("mset 1 mine key:1 mine");
    let [ca, pem, key] = ["ca.pem", "client.pem", "client.key"].map(|file| certificates.path(file));
    let tls = format!("--tls --ca-file {ca} --cert-file {pem} --key-file {key}");
    for (port, flags, writes) in [
        ("", "", 500),
        ("", "--flows 4 --window 4 --writes 50% --keys 100", 2500),
        (
            "",
            "--flows 1 --window 1000 --value-size 0-20KiB --keys 50",
            500,
        ),
        (
            "",
            "--rate 20k --writes 100% --requests-per-connection 100",
            5000,
        ),
        (
            ":6380",
            &format!("{tls} --value-size 1-40KiB --keys 50"),
            500,
        ),
    ] {
        redis.ask("config resetstat");
        let run = load(
            &bed,
            port,
            &format!("--protocol redis --count 5000 {flags}"),
        )
        .expect_status(0)
        .json();
        assert_all_answered(&run, 5000);
        let theirs = [
            "keyspace_hits",
            "keyspace_misses",
            "cmdstat_set",
            "total_error_replies",
        ]
        .map(|name| redis.counter(name));
        assert_eq!(answers(&run), theirs, "{flags}");
        assert!(theirs[2].abs_diff(writes) <= 3, "{theirs:?}");
    }
    assert_eq!(redis.ask("mget 1 key:1"), "mine\nmine\n");
    let ours = redis.ask("--scan --pattern shortwire:*").lines().count();
    assert_mentions(
        &redis.ask("info keyspace"),
        &[&format!("keys={},expires={ours},", ours + 2)],
    );

    let refused = load(
        &bed,
        ":6380",
        &format!("--protocol redis --count 10 --tls --ca-file {ca}"),
    )
    .expect_status(1);
    assert_mentions(&refused.stderr, &["--cert-file"]);
}

#[test]
fn a_warm_up_only_reads_and_foreign_keys_are_not_written_unasked() {
    let Some(bed) = bed() else { return };
    let redis = Redis::start(&bed.server, "", "");
    let run = load(
        &bed,
        "",
        "--protocol redis --count 10 --warmup 50ms --writes 100%",
    )
    .expect_status(0)
    .json();
    assert_eq!((answers(&run)[2], redis.counter("cmdstat_set")), (10, 10));
    redis.ask("set user:0 mine");
    let flags = "--protocol redis --count 10 --key-prefix user: --keys 1";
    assert_mentions(
        &load(&bed, "", flags).expect_status(2).stderr,
        &["--writes 0"],
    );
    let run = load(&bed, "", &format!("{flags} --writes 0"))
        .expect_status(0)
        .json();
    assert_eq!(answers(&run), [10, 0, 0, 0]);
}

#[test]
fn redis_errors_are_counted_and_quoted_and_a_password_never_shows() {
    let Some(bed) = bed() else { return };
    let redis = Redis::start(&bed.server, "", "--maxmemory 1");
    let failed = load(
        &bed,
        "",
        "--protocol redis --count 1000 --fail-if answers.ERROR>5%",
    )
    .expect_status(3);
    let run = failed.json();
    assert_counts(
        &run,
        &[
            ("sent", 1000),
            ("received", 1000),
            ("refused", redis.counter("total_error_replies")),
        ],
    );
    assert_mentions(
        &failed.stderr,
        &["OOM command not allowed", "by_answer.ERROR.share is 10"],
    );
    drop(redis);

    let folder = Folder::new();
    folder.write("right", "\u{feff}open sesame\r\n");
    folder.write("wrong", "open barley\n");
    let with = |file: &str| {
        format!(
            "--protocol redis --count 100 --secret-file {}",
            folder.path(file).display()
        )
    };
    let redis = Redis::start(
        &bed.server,
        "",
        "--requirepass 'open sesame' --user alice on '>open barley' ~* +@all",
    );
    for flags in [
        with("right") + " --connection-per-request",
        with("wrong") + " --user alice",
    ] {
        let finished = load(&bed, "", &flags).expect_status(0);
        assert_all_answered(&finished.json(), 100);
        assert!(!finished.stdout.contains("open "));
    }
    assert_mentions(
        &load(&bed, "", &with("wrong")).expect_status(1).stderr,
        &["WRONGPASS", "--secret-file"],
    );
    assert_mentions(
        &load(&bed, "", "--protocol redis --count 9").stderr,
        &["NOAUTH", "--secret-file"],
    );
    drop(redis);

    let _redis = Redis::start(&bed.server, "", "--rename-command AUTH ''");
    let repeated = load(&bed, "", &with("right")).expect_status(1);
    assert_mentions(&repeated.stderr, &["unknown command"]);
    assert!(!(repeated.stdout + &repeated.stderr).contains("sesame"));
}

#[test]
fn the_counts_are_memcacheds_own() {
    let Some(bed) = bed() else { return };
    let certificates = Certificates::make();
    let memcached = Memcached::start(&bed.server, Some(&certificates), "");
    let tls = format!("--tls --ca-file {}", certificates.path("ca.pem"));
    for (port, flags) in [
        ("", ""),
        ("", "--flows 2 --window 500 --value-size 0-20KiB --keys 50"),
        (":11212", &tls),
    ] {
        memcached.ask(&bed.server, "stats reset");
        let run = load(
            &bed,
            port,
            &format!("--protocol memcached --count 5000 {flags}"),
        )
        .expect_status(0)
        .json();
        assert_all_answered(&run, 5000);
        assert_eq!(
            answers(&run)[..3],
            memcached.counters(&bed.server, ["get_hits", "get_misses", "cmd_set"]),
            "{flags}"
        );
    }
    let time_to_live = memcached.ask(&bed.server, "mg shortwire:7 t");
    let seconds: i64 = time_to_live
        .trim()
        .strip_prefix("HD t")
        .unwrap()
        .parse()
        .unwrap();
    assert!((1..=60).contains(&seconds), "{seconds}");
}

#[test]
fn memcached_takes_a_login_and_one_that_wants_none_does_not_keep_it() {
    let Some(bed) = bed() else { return };
    let folder = Folder::new();
    folder.write("users", "alice:sesame\n");
    folder.write("password", "sesame\n");
    let flags = format!(
        "--protocol memcached --count 100 --secret-file {}",
        folder.path("password").display()
    );
    let memcached = Memcached::start(
        &bed.server,
        None,
        &format!("-Y {}", folder.path("users").display()),
    );
    assert_all_answered(
        &load(&bed, "", &format!("{flags} --user alice"))
            .expect_status(0)
            .json(),
        100,
    );
    assert_mentions(
        &load(&bed, "", &format!("{flags} --user bob"))
            .expect_status(1)
            .stderr,
        &["refused the login"],
    );
    drop(memcached);
    let memcached = Memcached::start(&bed.server, None, "");
    load(&bed, "", &format!("{flags} --user alice")).expect_status(0);
    assert_eq!(memcached.ask(&bed.server, "get shortwire:login"), "END\r\n");
}

#[test]
fn a_ping_only_reads() {
    let Some(bed) = bed() else { return };
    let redis = Redis::start(&bed.server, "", "");
    let ping = format!("{SHORTWIRE} ping {SERVER_IP} --protocol redis --count 100");
    bed.client.run(&ping).expect_status(0);
    assert_eq!(redis.counter("cmdstat_set"), 0);
}

#[test]
fn generators_share_a_load_over_tls() {
    let Some(hosts) = Hosts::new().filter(|_| require(&["redis-server", "openssl"])) else {
        return;
    };
    let certificates = Certificates::make();
    let redis = Redis::start(&hosts.bed.server, "", &Redis::tls_options(&certificates));
    let [ca, pem, key] = ["ca.pem", "client.pem", "client.key"].map(|file| certificates.path(file));
    redis.ask("config resetstat");
    let run = hosts.run(&format!(
        "load {SERVER_IP}:6380 --protocol redis --generators near,far --count 2000 --flows 4 \
         --warmup 0 --timeout 5s --tls --ca-file {ca} --cert-file {pem} --key-file {key}"
    ));
    assert_all_answered(&run, 2000);
    let theirs = [
        "keyspace_hits",
        "keyspace_misses",
        "cmdstat_set",
        "total_error_replies",
    ];
    assert_eq!(answers(&run), theirs.map(|name| redis.counter(name)));
    assert_eq!(run["by_answer"]["MISS"]["count"], run["answers"]["MISS"]);
    let handshakes = &run["handshakes"];
    assert_eq!(
        number(&handshakes["full"]["count"]) + number(&handshakes["resumed"]["count"]),
        number(&run["setup"]["flows"])
    );
}

#[test]
fn a_server_that_closes_in_mid_reply_loses_only_that_request() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        for replies in [
            &["$-1\r\n", "$-1\r\n", "$9\r\nhalf"][..],
            &["$1\r\nx\r\n"; 2],
        ] {
            let (mut stream, _) = listener.accept().unwrap();
            for reply in replies {
                assert!(stream.read(&mut [0; 100]).unwrap() > 0);
                stream.write_all(reply.as_bytes()).unwrap();
            }
        }
    });
    let run = run(&format!(
        "ping {address} --protocol redis --writes 0 --count 5 --warmup 0 --timeout 20s"
    ));
    server.join().unwrap();
    assert_counts(&run, &[("sent", 5), ("received", 4), ("lost", 1)]);
    assert_eq!(run["answers"], json!({"HIT": 2, "MISS": 2}));
    assert_mentions(&run["notes"].to_string(), &["middle of a reply"]);
}

#[test]
fn explain_times_a_pipeline_as_one_request_or_says_that_it_cannot_pair() {
    let Some(bed) = bed() else { return };
    let _redis = Redis::start(&bed.server, "", "");
    let _memcached = Memcached::start(&bed.server, None, "");
    for (port, flags, is_paired, words) in [
        (6379, "redis", true, "count as one"),
        (
            11211,
            "memcached --value-size 5000 --keys 100",
            false,
            "can't be paired",
        ),
    ] {
        let client = bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --flows 4 --window 64 --duration 30s --json --protocol \
             {flags}"
        ));
        let explained = run_in(
            &bed.server,
            &format!("explain --port {port} --tcp --duration 1s"),
        );
        let run = client.interrupt().json();
        assert_eq!(explained["port"]["is_paired"], is_paired, "{flags}");
        assert_mentions(&explained["notes"].to_string(), &[words]);
        if is_paired {
            assert!(number(&explained["port"]["time_ns"]["min"]) < number(&run["rtt_ns"]["p50"]));
        }
    }
}
