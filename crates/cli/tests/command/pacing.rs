//! The open loop keeps its rate, or says that it didn't.

use crate::support::*;

#[test]
fn the_rate_is_kept_within_one_percent_or_the_generator_is_blamed() {
    despite_steal(|| {
        let server = Server::start("");
        for (mode, tolerance) in [
            ("", 0.01),
            ("--workers 2", 0.01),
            ("--pacing poisson", 0.04),
            ("--tcp", 0.01),
        ] {
            let tcp_server = mode.contains("tcp").then(|| Server::start("--tcp"));
            let address = tcp_server.as_ref().unwrap_or(&server).address;
            let run = run(&format!("load {address} --rate 20k --duration 1s {mode}"));
            let error = run["offered_per_s"].as_f64().unwrap() / 20_000.0 - 1.0;
            assert_timing!(
                error.abs() <= tolerance
                    || (error < 0.0 && run["generator"]["is_bottleneck"] == true),
                "{run}"
            );
            assert!(number(&run["response_ns"]["p50"]) >= number(&run["rtt_ns"]["p50"]));
        }
    });
}

#[test]
fn an_impossible_rate_is_named_as_the_generators_shortfall() {
    let server = Server::start("");
    let finished = shortwire(&format!(
        "load {} --rate 100M --duration 300ms --timeout 200ms --json",
        server.address
    ))
    .expect_status(0);
    let run = finished.json();
    assert_mentions(
        &finished.stderr,
        &[
            "The generator is the bottleneck",
            "of the 100,000,000 requests a second",
        ],
    );
    let accounted = number(&run["counts"]["sent"])
        + number(&run["counts"]["send_errors"])
        + number(&run["generator"]["missed"]);
    assert!(
        run["generator"]["is_bottleneck"] == true && accounted.abs_diff(30_000_000) < 1000,
        "{run}"
    );
}

#[test]
fn a_slow_server_is_not_blamed_on_the_generator() {
    despite_steal(|| {
        let server = Server::start("--work 200us");
        let run = run(&format!(
            "load {} --duration 500ms --window 16",
            server.address
        ));
        assert!(
            run["transactions_per_s"].as_f64().unwrap() <= 5100.0,
            "{run}"
        );
        assert_timing_eq!(run["generator"]["is_bottleneck"], false, "{run}");
    });
}

#[test]
fn a_stalled_sender_shows_in_the_response_time_and_not_in_the_round_trip() {
    despite_steal(|| {
        let server = Server::start("");
        let mut client = spawn(&format!(
            "load {} --rate 1k --count 3000 --json",
            server.address
        ));
        client.wait_for_progress();
        client.freeze(400);
        let run = client.finish().expect_status(0).json();
        assert_all_answered(&run, 3000);
        assert!(number(&run["response_ns"]["p99"]) > 300_000_000, "{run}");
        assert_timing!(number(&run["rtt_ns"]["p99"]) < 100_000_000, "{run}");
        assert_mentions(&run["notes"].to_string(), &["after they were due"]);
    });
}

#[test]
fn an_interval_spaces_the_pings() {
    let server = Server::start("");
    let run = run(&format!(
        "ping {} --interval 50ms --count 10 --warmup 0",
        server.address
    ));
    assert_all_answered(&run, 10);
    assert!(
        run["transactions_per_s"].as_f64().unwrap() <= 20.01,
        "{run}"
    );
}

#[test]
fn several_workers_at_a_low_rate_are_timed_as_one_run() {
    despite_steal(|| {
        let server = Server::start("");
        for count in [1, 5] {
            let run = run(&format!(
                "load {} --rate 5 --count {count} --workers 4 --warmup 0",
                server.address
            ));
            assert_timing!(
                (4.5..=5.01).contains(&run["offered_per_s"].as_f64().unwrap())
                    && run["generator"]["is_bottleneck"] == false,
                "{run}"
            );
        }
    });
}
