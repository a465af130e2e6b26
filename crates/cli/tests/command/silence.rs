//! When nothing answers, the run stops by itself, prints its document and says what it saw.

use std::io::Write;
use std::net::{TcpListener, UdpSocket};

use serde_json::{Value, json};

use crate::support::*;

/// The run is asked to last an hour, so it ends within the test's patience only by giving up.
#[track_caller]
fn fails_saying(args: &str, parts: &[&str]) -> Value {
    let finished = shortwire(&format!("{args} --duration 1h --json")).expect_status(1);
    assert_mentions(&finished.stderr, parts);
    let run = finished.json();
    assert_eq!(
        (number(&run["counts"]["received"]), &run["rtt_ns"]),
        (0, &Value::Null)
    );
    run
}

#[test]
fn a_closed_port() {
    let closed = UdpSocket::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    for command in ["ping", "load --flows 40"] {
        let run = fails_saying(&format!("{command} {closed}"), &["port unreachable"]);
        assert_eq!(
            (
                &run["loss"],
                &run["ended"],
                number(&run["counts"]["send_errors"])
            ),
            (&json!(1.0), &json!("no_answer"), 0)
        );
    }
    let closed = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let run = fails_saying(&format!("ping --tcp {closed}"), &["Connection refused"]);
    assert_eq!(
        (&run["loss"], &run["transactions_per_s"]),
        (&Value::Null, &Value::Null)
    );
}

#[test]
fn silence() {
    let peer = Peer::dropping(|_| true);
    assert_eq!(
        fails_saying(&format!("ping {}", peer.address), &["only silence"])["loss"],
        1.0
    );
}

#[test]
fn another_protocol() {
    let echo = Peer::dropping(|_| false);
    fails_saying(
        &format!("ping {}", echo.address),
        &["another protocol", "use --protocol echo"],
    );
    let other = Peer::start(|got| got.reply(b"\x1b[2Jhello"));
    fails_saying(
        &format!("ping {} --protocol sockperf", other.address),
        &["another protocol", "\\x1b[2Jhello"],
    );

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let greeter = std::thread::spawn(move || {
        listener
            .accept()
            .map(|(mut stream, _)| (stream.write_all(b"SSH-2.0-x\r\n"), stream))
    });
    fails_saying(
        &format!("ping --tcp {address}"),
        &["another protocol", "SSH-2.0"],
    );
    assert!(greeter.join().is_ok());
}

#[test]
fn a_version_mismatch_names_both_versions() {
    let newer = Peer::start(|got| got.reply(&[0xf5, 0x57, 3, 1, 0, 0, 0, 8]));
    fails_saying(
        &format!("ping {}", newer.address),
        &["version 3 of the native protocol", "this client version 1"],
    );
}

#[test]
fn replies_that_all_come_too_late() {
    let server = Server::start("--work 30ms");
    let finished = shortwire(&format!(
        "ping {} --timeout 20ms --interval 50ms --count 4 --warmup 0",
        server.address
    ))
    .expect_status(1);
    assert_mentions(&finished.stderr, &["Raise --timeout"]);
}

#[test]
fn a_server_that_goes_away_ends_a_tcp_run_with_its_result() {
    let server = Server::start("--tcp");
    let mut client = spawn(&format!(
        "load --tcp {} --flows 3 --window 2 --timeout 10m --duration 1h --json",
        server.address
    ));
    client.wait_for_progress();
    server.stop();
    let run = client.finish().expect_status(1).json();
    assert!(
        run["ended"] == "disconnected" && number(&run["counts"]["received"]) > 0,
        "{run}"
    );
}

#[test]
fn one_lost_ping_before_a_long_interval_is_no_silence() {
    let peer = Peer::dropping(|number| number == 0);
    let run = run(&format!(
        "ping {} --protocol echo --interval 4s --count 2 --warmup 0",
        peer.address
    ));
    assert_counts(&run, &[("sent", 2), ("received", 1), ("lost", 1)]);
}
