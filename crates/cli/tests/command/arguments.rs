//! Bad arguments get status 2 and a message that names the cause and the fix.

use crate::support::*;

#[test]
fn bad_arguments_are_refused_before_anything_runs() {
    for (args, message) in [
        ("ping", "give a TARGET"),
        ("ping --lab 127.0.0.1", "cannot be used with"),
        (
            "ping 127.0.0.1 --server-args --spin",
            "needs --lab or --ssh",
        ),
        ("ping 4321", "only a port"),
        ("ping 127.0.0.1:0", "port 0"),
        ("ping 127.0.0.1 -6", "no IPv6 address"),
        ("ping --lab --duration 5", "add a unit"),
        ("ping --lab --count 0", "whole number from 1"),
        ("ping --lab --timeout 0", "--timeout must be"),
        ("ping --lab --size 8", "at least 24 bytes"),
        ("ping --lab --size 70000", "65507"),
        ("ping --lab --protocol http", "native, echo, sockperf, dns"),
        (
            "ping --lab --protocol echo --reply-size 99",
            "needs --protocol native",
        ),
        ("ping --lab --cpus 8000", "CPU 8000"),
        ("ping --lab --fail-if rtt.p99", "in quotes"),
        ("ping --lab --fail-if rtt.median>1ms", "rtt_ns.p50"),
        ("ping --lab --server-args --spinn", "--spin"),
        ("ping --lab --server-args \"--work '1\"", "unfinished quote"),
        (
            "ping --lab --out /nonexistent/a.json",
            "/nonexistent/a.json",
        ),
        ("ping --lab --json --csv -", "both use stdout"),
        ("ping --lab --tcp --io mmsg", "only UDP"),
        ("ping --lab --congestion reno", "needs --tcp"),
        ("ping 127.0.0.1 --protocol dns", "needs --queries"),
        (
            "ping 127.0.0.1 --protocol dns --queries /dev/zero",
            "line 1",
        ),
        ("load --lab --rate 1k --window 2", "cannot be used with"),
        ("load --lab --pacing poisson", "--rate"),
        ("load --lab --count 5 --slo rtt.p99<1ns", "needs --find-max"),
        ("load --lab --find-max --slo failure<5", "add %"),
        ("ping --lab --size 100 --netpipe -", "needs --sizes"),
        (
            "load 127.0.0.1 --generators g --background-rate 1M",
            "need --background",
        ),
        ("compare --list --csv -", "cannot be used with"),
        (
            "serve --listen 127.0.0.1:0 --spin --peer-socket on --workers 2",
            "--workers 1",
        ),
        (
            "serve --listen 127.0.0.1:0 --io xdp --ip-id-shortcut on",
            "kernel sockets",
        ),
        (
            "load --lab --flows 9 --source-port 5000-5001",
            "widen --source-port",
        ),
        ("load --lab --workers 4 --flows 2", "flow of its own"),
        ("load --lab --workers 1000000000000", "4096"),
        ("load --lab --io socket --gso on", "--io mmsg or io-uring"),
        (
            "load --lab --protocol echo --size 1 --window 300",
            "only 256",
        ),
        ("ping --lab --tcp --io af-xdp", "only UDP"),
        ("ping --lab --io xdp", "only `serve`"),
        ("ping --lab --io af-xdp --timestamps", "no timestamps"),
        ("ping --lab --xdp-mode native", "needs --io af-xdp"),
        ("ping --lab --fail-if rtt.p99>200", "add a unit"),
        ("load --lab --io af-xdp --workers 2", "one worker"),
        (
            "serve --listen 127.0.0.1:0 --io xdp --work 1us",
            "--work needs a worker",
        ),
        ("serve --listen 127.0.0.1:0 --protocol dns", "no DNS server"),
        (
            "serve --listen 127.0.0.1:0 --steer cpu --cpus none",
            "CPU of its own",
        ),
        ("serve --listen 127.0.0.1:0 --batch 5000", "1 to 1024"),
    ] {
        let finished = shortwire(args).expect_status(2);
        assert_mentions(&finished.stderr, &[message]);
        assert_eq!(finished.stdout, "", "{args}");
    }
}

#[test]
fn the_later_of_two_flags_wins_in_any_letter_case() {
    let server = Server::start("--protocol sockperf --protocol ECHO");
    let run = run(&format!(
        "load {} --protocol Echo --count 9 --count 5 --size 9 --size 50 --spin --spin --io mmsg \
         --io socket",
        server.address
    ));
    assert_all_answered(&run, 5);
    assert_eq!(
        (&run["io"], number(&run["setup"]["size_bytes"])),
        (&"socket".into(), 50)
    );
}

#[test]
fn what_this_host_cannot_do_is_status_1() {
    for (args, message) in [
        ("ping 127.0.0.1 --interface nope0", "nope0"),
        ("serve --listen 198.18.200.1", "No interface of this host"),
    ] {
        assert_mentions(&shortwire(args).expect_status(1).stderr, &[message]);
    }
}

#[test]
fn every_command_has_help() {
    for command in ["", "serve", "ping", "load", "tune apply", "demo"] {
        assert_mentions(
            &shortwire(&format!("{command} --help"))
                .expect_status(0)
                .stdout,
            &[&format!("Usage: shortwire {command}")],
        );
    }
}
