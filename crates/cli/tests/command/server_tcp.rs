//! `serve` over TCP.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shortwire_testbed::Process;

use crate::support::*;

fn connect_and_send(server: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(10)))
        .unwrap();
    stream
        .set_write_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    // The server may close the connection before it has taken everything.
    let _ = stream.write_all(bytes);
    stream
}

fn assert_closed(mut stream: TcpStream) {
    let result = stream.read_to_end(&mut Vec::new());
    assert!(
        result.as_ref().map_or_else(
            |error| error.kind() == std::io::ErrorKind::ConnectionReset,
            |_| true
        ),
        "{result:?}"
    );
}

#[test]
fn a_bad_length_closes_that_connection_and_no_other() {
    for spin in ["", "--spin"] {
        let server = Server::start(&format!("--tcp {spin}"));
        let request = native_request(32, 32);
        let mut innocent = connect_and_send(server.address, &request[..10]);
        for length in [0, 7, u32::MAX] {
            assert_closed(connect_and_send(
                server.address,
                &[&request[..4], &length.to_be_bytes()].concat(),
            ));
        }
        assert_closed(connect_and_send(server.address, b"GET / HTTP/1.0\r\n\r\n"));
        for byte in request[10..].chunks(1) {
            innocent.write_all(byte).unwrap();
        }
        innocent.read_exact(&mut [0; 32]).unwrap();
        assert_eq!(
            server.stop()["connections_closed"],
            json!({"bad_length": 3, "malformed": 1, "server_stopped": 1})
        );
    }
}

#[test]
fn stalled_connections_are_closed_and_idle_ones_are_kept() {
    let server = Server::start("--tcp --stall-timeout 500ms --max-reply 1MiB");
    let mut idle = connect_and_send(server.address, b"");
    let half_a_message = connect_and_send(server.address, &native_request(32, 32)[..20]);
    // Asks for 2 GB, and reads none of it.
    let _never_reads = connect_and_send(server.address, &native_request(32, 1 << 20).repeat(2000));
    assert_all_answered(
        &run(&format!("ping --tcp {} --count 100", server.address)),
        100,
    );
    assert_closed(half_a_message);
    sleep(Duration::from_millis(700));
    idle.write_all(&native_request(32, 32)).unwrap();
    idle.read_exact(&mut [0; 32]).unwrap();
    assert!(server.process.peak_data().unwrap() < MAX_DATA_KIB && cpu_ticks(&server.process) < 50);
    let served = server.stop();
    assert_eq!(
        served["connections_closed"],
        json!({"stalled": 2, "by_peer": 1, "server_stopped": 1})
    );
    assert_eq!(
        number(&served["requests"]),
        number(&served["replies"]) + number(&served["drops"]["connection_closed"])
    );
}

#[test]
fn many_half_sent_messages_stay_within_the_memory_budget() {
    let server = Server::start("--tcp");
    let almost = &native_request(1 << 20, 32)[..1_000_000];
    let _hoarders: Vec<_> = (0..200)
        .map(|_| connect_and_send(server.address, almost))
        .collect();
    assert_all_answered(
        &run(&format!(
            "ping --tcp {} --count 20 --size 1MiB --timeout 10s",
            server.address
        )),
        20,
    );
    assert!(server.process.status_field("VmHWM").unwrap() < 80_000);
    assert!(number(&server.stop()["connections_closed"]["buffer_limit"]) > 150);
}

#[test]
fn messages_larger_than_the_socket_buffers_flow_both_ways() {
    for flags in [
        "--protocol native",
        "--protocol echo",
        "--protocol sockperf --spin",
    ] {
        let server = Server::start(&format!("--tcp {flags}"));
        for flows in [1, 2] {
            let args = format!(
                "load --tcp {} {flags} --size 1MiB --window 32 --flows {flows} --count 100 \
                 --warmup 0 --timeout 20s",
                server.address
            );
            assert_all_answered(&run(&args), 100);
        }
    }
}

#[test]
fn ten_thousand_connections_work() {
    if shortwire_sys::limits::raise_descriptor_limit() < 10_100 {
        return shortwire_testbed::skip("it needs 10,100 descriptors");
    }
    let server = Server::start("--tcp");
    let client = spawn(&format!(
        "load --tcp {} --flows 10000 --count 30000 --warmup 0 --timeout 10s --json",
        server.address
    ));
    let (finished, peak_kib) = client.finish_with_peak_data();
    assert_all_answered(&finished.expect_status(0).json(), 30_000);
    assert!(peak_kib < MAX_DATA_KIB);
    assert_eq!(number(&server.stop()["connections"]), 10_000);
}

#[test]
fn the_buffers_of_idle_connections_cost_no_other_its_place() {
    if shortwire_sys::limits::raise_descriptor_limit() < 10_100 {
        return shortwire_testbed::skip("it needs 10,100 descriptors");
    }
    let server = Server::start("--tcp");
    let (request, mut idle) = (native_request(4096, 32), Vec::new());
    // Each request that comes in halves leaves a buffer of 4 KiB, and 9,000 of those pass the
    // budget.
    for _ in 0..90 {
        let mut batch: Vec<_> = (0..100)
            .map(|_| connect_and_send(server.address, &request[..2048]))
            .collect();
        connect_and_send(server.address, &request)
            .read_exact(&mut [0; 32])
            .unwrap();
        for stream in &mut batch {
            stream
                .write_all(&request[2048..])
                .and_then(|()| stream.read_exact(&mut [0; 32]))
                .unwrap();
        }
        idle.append(&mut batch);
    }
    assert_eq!(
        number(&server.stop()["connections_closed"]["server_stopped"]),
        idle.len() as u64
    );
}

#[test]
fn the_descriptor_limit_is_named_at_either_end() {
    let limited = |args: &str| Process::spawn(&format!("prlimit --nofile=64 {SHORTWIRE} {args}"));
    let server = Server::await_port(limited(
        "serve --tcp --listen 127.0.0.1:0 --workers 1 --json",
    ));
    let load = format!(
        "load --tcp {} --flows 100 --count 1000 --timeout 300ms",
        server.address
    );
    assert_mentions(
        &run(&load)["notes"].to_string(),
        &["connections ended early", "ulimit -n"],
    );
    assert_mentions(
        &limited(&load).finish().expect_status(1).stderr,
        &["64 descriptors", "ulimit -n"],
    );
    assert_mentions(
        &server.stop()["notes"].to_string(),
        &["only 64 descriptors"],
    );
}

#[test]
fn a_fixed_source_port_can_be_used_again_at_once() {
    let server = Server::start("--tcp --protocol echo");
    for _ in 0..3 {
        let run = run(&format!(
            "ping --tcp --protocol echo {} --source-port 24200 --count 5 --timestamps",
            server.address
        ));
        assert_all_answered(&run, 5);
        assert!(run["receive_delay_ns"].is_object() && run["server_time_ns"].is_null());
    }
    assert!(
        server.stop()["requests"].is_null(),
        "a byte stream has no requests to count"
    );
}

#[test]
fn spinning_picks_reno_unless_told_otherwise() {
    let system = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control").unwrap();
    let server = Server::start("--tcp");
    for (flags, expected) in [
        ("", system.trim()),
        ("--spin", "reno"),
        ("--spin --congestion system", system.trim()),
    ] {
        assert_eq!(
            run(&format!(
                "ping --tcp {} --count 1 --warmup 0 {flags}",
                server.address
            ))["setup"]["congestion"],
            expected
        );
    }
}

#[test]
fn a_count_that_a_stopped_server_blocks_ends_the_run() {
    let server = Server::start("--tcp");
    let mut load = spawn(&format!(
        "load {} --tcp --size 60000 --rate 500 --count 1M --timeout 100ms",
        server.address
    ));
    load.wait_for_progress();
    server.process.suspend();
    assert_mentions(
        &load.finish().expect_status(1).stderr,
        &["stopped taking requests"],
    );
}
