//! A stall or an outage can't hide, and is laid at the right door.

use std::net::{SocketAddr, UdpSocket};
use std::thread::{self, sleep};
use std::time::Duration;

use serde_json::Value;
use shortwire_model::units::show_duration;
use shortwire_testbed::{Finished, Process, Signal};

use crate::compare::File;
use crate::support::*;

const MS: u64 = 1_000_000;

/// Starts a client, and returns 1.5 s into its run.
fn under_way(args: &str) -> Process {
    let mut client = spawn(args);
    client.wait_for_progress();
    sleep(Duration::from_millis(500));
    client
}

fn share(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is not a share"))
}

fn killed_in_mid_run(transport: &str, client: &str) -> Finished {
    let server = Server::start(transport);
    let client = under_way(&format!(
        "{client} {} {transport} --duration 4s --json",
        server.address
    ));
    server.process.signal(Signal::KILL);
    client.finish()
}

#[test]
fn a_server_that_is_killed_fails_the_run_by_the_time_that_it_was_gone() {
    let conditions =
        "--fail-if failure>5% --fail-if loss>50% --fail-if rtt.p50>1s --fail-if failure>80%";
    for (transport, client) in [
        ("", "ping"),
        ("", "load"),
        ("", "load --rate 2k"),
        ("--tcp", "ping"),
    ] {
        despite_steal(|| {
            let run = killed_in_mid_run(transport, &format!("{client} {conditions}"))
                .expect_status(3)
                .json();
            assert_timing!(
                (0.55..0.7).contains(&share(&run["outage"])),
                "{client}: {}",
                run["outage"]
            );
            let holds: Vec<&Value> = (0..4).map(|at| &run["conditions"][at]["holds"]).collect();
            assert_timing_eq!(holds, [true, true, true, false], "{}", run["conditions"]);
            let counts =
                ["lost", "send_errors", "sent"].map(|name| number(&run["counts"][name]) as f64);
            assert_eq!(
                run["failure"],
                (counts[0] + counts[1]) / (counts[2] + counts[1])
            );
            let stall = &run["stalls"][0];
            assert_timing!(
                number(&stall["start_ns"]).abs_diff(1500 * MS) < 200 * MS,
                "{stall}"
            );
            assert_timing!(
                number(&stall["duration_ns"]).abs_diff(2500 * MS) < 200 * MS,
                "{stall}"
            );
            assert_eq!(stall["stalled"], "server_or_network");
        });
    }
    assert_mentions(
        &killed_in_mid_run("", "load").expect_status(1).stderr,
        &["ended in an outage"],
    );
}

#[test]
fn a_run_shorter_than_its_timeout_still_tells_a_dead_server_from_one_lost_ping() {
    let ping = |peer: &Peer| {
        format!(
            "ping {} --protocol echo --duration 300ms --warmup 0 --timeout 500ms",
            peer.address
        )
    };
    let dead = Peer::dropping(|number| number >= 50);
    assert_mentions(
        &shortwire(&ping(&dead)).expect_status(1).stderr,
        &["ended in an outage"],
    );
    let alive = Peer::dropping(|number| number == 50);
    assert_eq!(run(&ping(&alive))["outage"], 0.0);
}

#[test]
fn one_lost_ping_is_no_outage_and_nor_is_random_loss() {
    let peer = Peer::dropping(|number| number == 500);
    let ping = format!(
        "ping {} --protocol echo --count 2000 --warmup 0 --fail-if failure>0.1%",
        peer.address
    );
    let one = run(&ping);
    assert_eq!(
        (share(&one["outage"]), number(&one["stalls"][0]["lost"])),
        (0.0, 1)
    );

    let mut random = fastrand::Rng::with_seed(1);
    let peer = Peer::start(move |got| {
        if random.u8(..10) > 0 {
            got.reply(got.bytes);
        }
    });
    let flags = "--protocol echo --count 1500 --warmup 0 --timeout 10ms --fail-if failure>15%";
    despite_steal(|| {
        let run = run_timed(&format!("ping {} {flags}", peer.address));
        assert_timing_eq!(run["outage"], 0.0);
    });
}

#[test]
fn a_frozen_server_shows_in_the_text_and_in_the_report() {
    for client in [
        "ping",
        "load --flows 8",
        "load --rate 2k",
        "load --workers 2",
    ] {
        despite_steal(|| {
            let (server, file) = (Server::start(""), File::new(""));
            let saved = file.path("run.json");
            let client = under_way(&format!(
                "{client} {} --duration 2s --out {saved}",
                server.address
            ));
            server.process.freeze(300);
            let text = client.finish().expect_status(0).stdout;
            assert_mentions(&text, &["p99.9"]);
            let run: Value = serde_json::from_slice(&std::fs::read(&saved).unwrap()).unwrap();
            let stall = &run["stalls"][0];
            assert_timing!(
                (295 * MS..340 * MS).contains(&number(&stall["duration_ns"])),
                "{stall}"
            );
            let length = show_duration(number(&stall["duration_ns"]) as f64);
            assert_timing_mentions(
                &text,
                &[
                    &format!("Worst stall nothing was answered for {length}"),
                    "the server or the network",
                ],
            );
            assert_eq!((number(&stall["lost"]), share(&run["outage"])), (0, 0.0));
            let page = shortwire(&format!("report {saved} --out -"))
                .expect_status(0)
                .stdout;
            assert_mentions(&page, &["Worst stall", "at p99.9", "at most"]);
        });
    }
}

#[test]
fn a_slow_path_has_no_stalls() {
    despite_steal(|| {
        let server = Server::start("--work 30ms");
        assert_timing_eq!(
            run(&format!("ping {} --count 10", server.address))["stalls"],
            serde_json::json!([])
        );
    });
}

#[test]
fn a_client_that_was_stopped_blames_itself() {
    for client in ["ping", "load", "load --flows 8 --spin"] {
        // With the work, a request is in flight at nearly every moment.
        let server = Server::start("--work 200us");
        let client = under_way(&format!(
            "{client} {} --duration 2500ms --timeout 200ms --json",
            server.address
        ));
        client.freeze(600);
        let run = client.finish().expect_status(0).json();
        assert_eq!(
            (share(&run["outage"]), number(&run["lost_inbound"])),
            (0.0, 0),
            "{run}"
        );
        if number(&run["counts"]["lost"]) > 0 {
            assert_eq!(run["stalls"][0]["stalled"], "client");
            assert_mentions(
                &run["notes"].to_string(),
                &["The client itself was stopped"],
            );
        }
    }
}

/// Passes datagrams to `server` and back, and holds up the reply with this number.
fn delaying_one_reply(server: SocketAddr, number: usize, delay: Duration) -> Peer {
    let upstream: UdpSocket = udp_to(server);
    Peer::start(move |got| {
        let mut reply = vec![0; 1000];
        upstream.send(got.bytes).unwrap();
        let len = upstream.recv(&mut reply).unwrap();
        reply.truncate(len);
        if got.number != number {
            return got.reply(&reply);
        }
        let (socket, client) = (got.socket.try_clone().unwrap(), got.from);
        thread::spawn(move || {
            sleep(delay);
            socket.send_to(&reply, client)
        });
    })
}

#[test]
fn a_reply_that_comes_after_the_last_wait_is_late_and_not_lost_on_the_way() {
    let server = Server::start("");
    let path = delaying_one_reply(server.address, 19, Duration::from_millis(600));
    let run = run(&format!(
        "ping {} --count 20 --warmup 0 --timeout 200ms",
        path.address
    ));
    assert_counts(
        &run,
        &[("sent", 20), ("received", 19), ("lost", 1), ("late", 1)],
    );
    assert_eq!([&run["lost_inbound"], &run["lost_outbound"]], [0, 0]);
}

#[test]
fn a_variant_that_dies_in_each_trial_is_worse_however_quick_it_was() {
    let port = free_port();
    let serve = format!("{SHORTWIRE} serve --listen 127.0.0.1:{port} --workers 1 --quiet");
    let file = File::new(&format!(
        "rounds = 3\n\
         server = 'none'\n\
         client = 'ping --duration 1500ms --warmup 0 --timeout 300ms'\n\
         ready = 'ss -Huln sport = {port} | grep -q .'\n\
         [[variant]]\n\
         name = 'steady'\n\
         setup = '{serve} --work 300us >/dev/null 2>&1 &'\n\
         [[variant]]\n\
         name = 'dies'\n\
         setup = '{serve} --duration 1s >/dev/null 2>&1 &'"
    ));
    let compared = run(&file.compare(&format!("--target 127.0.0.1:{port}")));
    assert_eq!(compared["variants"][1]["verdict"], "worse", "{compared}");
    assert!(
        share(&compared["variants"][1]["failure"]) > 0.2,
        "{compared}"
    );
}

#[test]
fn a_tcp_server_that_restarts_is_an_outage_and_the_run_goes_on() {
    despite_steal(|| {
        let first = Server::start("--tcp");
        let address = first.address;
        let client = under_way(&format!(
            "load {address} --tcp --flows 3 --duration 3s --json"
        ));
        first.stop();
        sleep(Duration::from_millis(600));
        let _second = Server::start(&format!("--tcp --listen {address}"));
        let run = client.finish().expect_status(0).json();
        assert_timing!(
            (0.18..0.3).contains(&share(&run["outage"])),
            "{}",
            run["outage"]
        );
        assert_eq!(
            (number(&run["reconnects"]), &run["ended"]),
            (3, &"completed".into())
        );
    });
}
