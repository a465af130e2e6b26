//! `serve` over UDP.

use std::net::{SocketAddr, UdpSocket};
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::json;
use shortwire_testbed::{Bed, SERVER_IP, SERVER_IPV6, Signal};

use crate::support::*;

#[test]
fn bad_datagrams_are_counted_by_reason_and_serving_goes_on() {
    for io in ["socket", "mmsg"] {
        let server = Server::start(&format!("--io {io}"));
        let (socket, good, mut reply) = (udp_to(server.address), native_request(32, 32), [0; 100]);
        let mut a_reply = good.clone();
        a_reply[3] = 1;
        for bad in [
            &b""[..],
            b"GET / HTTP/1.0",
            &vec![0xff; 65_507],
            &good[..31],
            &good[..5],
            &[&good[..], b"x"].concat(),
            &a_reply,
        ] {
            socket.send(bad).unwrap();
        }
        socket.send(&good).unwrap();
        assert_eq!(
            (socket.recv(&mut reply).unwrap(), reply[3], &reply[16..32]),
            (32, 1, &good[16..])
        );
        let served = server.stop();
        assert_eq!(
            served["workers"][0]["drops"],
            json!({"malformed": 3, "truncated": 2, "oversize": 1, "is_reply": 1})
        );
        assert_eq!(
            (
                [&served["requests"], &served["replies"], &served["dropped"]].map(number),
                &served["io"]
            ),
            ([8, 1, 7], &json!(io))
        );
    }
}

#[test]
fn a_flood_of_new_sessions_takes_no_memory() {
    let server = Server::start("");
    let (socket, mut request) = (udp_to(server.address), native_request(32, 32));
    request[3] = 0x04;
    let mut memory_after = |sessions: std::ops::Range<u32>| {
        for session in sessions {
            request[8..12].copy_from_slice(&session.to_be_bytes());
            socket.send(&request).unwrap();
            if session % 50 == 49 {
                (0..50).for_each(|_| _ = socket.recv(&mut [0; 32]).unwrap());
            }
        }
        server.process.status_field("VmRSS").unwrap()
    };
    let (before, after) = (memory_after(0..10_000), memory_after(10_000..200_000));
    assert!(after < before + 512, "{before} KiB, then {after} KiB");
}

#[test]
fn overflow_of_the_socket_is_counted() {
    let server = Server::start("--protocol echo");
    server.process.suspend();
    let socket = udp_to(server.address);
    (0..1000).for_each(|_| _ = socket.send(&[0; 60_000]).unwrap());
    server.process.signal(Signal::CONT);
    sleep(Duration::from_millis(500));
    let served = server.stop();
    assert_eq!(
        number(&served["requests"]) + number(&served["drops"]["socket_buffer_full"]),
        1000
    );
}

#[test]
fn a_longer_reply_is_refused_unless_the_operator_allows_it() {
    let strict = Server::start("");
    let run_strict = run(&format!(
        "ping {} --count 5 --reply-size 1000",
        strict.address
    ));
    assert_counts(&run_strict, &[("sent", 5), ("received", 5), ("refused", 5)]);
    assert_mentions(&run_strict["notes"].to_string(), &["--max-reply 1000"]);
    assert_all_answered(
        &run(&format!(
            "ping {} --count 5 --size 1000 --reply-size 24",
            strict.address
        )),
        5,
    );
    let generous = Server::start("--max-reply 1000");
    assert_all_answered(
        &run(&format!(
            "load {} --count 500 --reply-size 1000",
            generous.address
        )),
        500,
    );
}

#[test]
fn a_port_in_use_is_an_error_even_with_reuseport() {
    for transport in ["", "--tcp"] {
        let first = Server::start(&format!("--workers 2 {transport}"));
        let second = shortwire(&format!(
            "serve --listen {} --workers 2 {transport}",
            first.address
        ))
        .expect_status(1);
        assert_mentions(
            &second.stderr,
            &["already in use", &first.address.to_string()],
        );
    }
}

#[test]
fn a_port_that_is_about_to_be_free_is_waited_for() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "");
    let ping = format!("ping {SERVER_IP} --count 3 --source-port 5000");
    let serve = "serve --duration 10ms --listen :5000 --interface eth0";
    for (command, io) in [
        (serve, "mmsg"),
        (serve, "af-packet"),
        (&ping, "socket"),
        (&ping, "af-packet"),
    ] {
        let holder = bed
            .client
            .enter(|| UdpSocket::bind("0.0.0.0:5000").unwrap());
        let mut waiting = bed
            .client
            .spawn(&format!("{SHORTWIRE} {command} --io {io}"));
        sleep(Duration::from_millis(200));
        assert!(waiting.is_running(), "{command} --io {io} gave up at once");
        drop(holder);
        waiting.finish().expect_status(0);
    }
}

#[test]
fn a_killed_server_can_be_started_again_at_once() {
    let Some(bed) = Bed::new() else { return };
    for io in ["io-uring", "af-packet", "af-xdp", "xdp"] {
        for _ in 0..4 {
            let server = Server::start_in(&bed.server, &format!("--io {io} --interface eth0"));
            assert_all_answered(
                &run_in(
                    &bed.client,
                    &format!("ping {SERVER_IP} --count 3 --warmup 0"),
                ),
                3,
            );
            server.process.signal(Signal::KILL);
            server.process.finish_undisturbed();
        }
    }
}

#[test]
fn an_idle_server_uses_no_cpu_unless_it_spins_and_stops_on_either_signal() {
    for (args, signal) in [
        ("", Signal::INT),
        ("--steer shared", Signal::TERM),
        ("--tcp", Signal::TERM),
        ("--spin", Signal::TERM),
    ] {
        let server = Server::start(&format!("--workers 2 {args}"));
        run(&format!(
            "ping {} --count 3 --warmup 0 {}",
            server.address,
            if args == "--tcp" { args } else { "" }
        ));
        let before = cpu_ticks(&server.process);
        sleep(Duration::from_millis(500));
        assert_eq!(
            cpu_ticks(&server.process) > before + 1,
            args == "--spin",
            "{args}"
        );
        server.process.signal(signal);
        assert_eq!(
            number(&server.process.finish().expect_status(0).json()["replies"]),
            3
        );
    }
}

#[test]
fn a_server_stops_after_its_duration() {
    assert_mentions(
        &shortwire("serve --listen 127.0.0.1:0 --duration 50ms")
            .expect_status(0)
            .stdout,
        &["Worker", "requests"],
    );
}

#[test]
fn steering_by_cpu_follows_the_list_in_any_order() {
    let Some([a, b]) = two_cpus() else { return };
    for (transport, cpus) in [("", [a, b]), ("", [b, a]), ("--tcp", [b, a])] {
        let server = Server::start(&format!(
            "--steer cpu --workers 2 --cpus {},{} {transport}",
            cpus[0], cpus[1]
        ));
        // On loopback a packet arrives on the CPU that sent it.
        for (cpu, count) in [(a, 100), (b, 300)] {
            run(&format!(
                "load {} --cpus {cpu} --flows 20 --count {count} --warmup 0 {transport}",
                server.address
            ));
        }
        let served = server.stop();
        for (worker, cpu) in served["workers"].as_array().unwrap().iter().zip(cpus) {
            assert_eq!(
                [&worker["cpu"], &worker["requests"]].map(number),
                [cpu as u64, if cpu == a { 100 } else { 300 }]
            );
        }
    }
}

#[test]
fn hash_steering_spreads_flows_and_a_shared_socket_loses_nothing() {
    for (steer, transport) in [
        ("hash", ""),
        ("hash", "--tcp"),
        ("shared", ""),
        ("shared", "--tcp"),
    ] {
        let server = Server::start(&format!("--steer {steer} --workers 3 {transport}"));
        let run = run(&format!(
            "load {} --flows 64 --count 6400 --warmup 0 {transport}",
            server.address
        ));
        assert_eq!(number(&run["counts"]["received"]), 6400);
        let served = server.stop();
        assert!(
            steer == "shared"
                || served["workers"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|worker| number(&worker["requests"]) > 0)
        );
    }
}

#[test]
fn replies_come_from_the_address_that_was_asked() {
    let Some(bed) = Bed::new() else { return };
    bed.server.must(
        "sh -ec 'ip address add 198.18.1.3/24 dev eth0; ip address add 2001:2:0:1::3/64 dev eth0 \
         nodad'",
    );
    let all = [SERVER_IP, "198.18.1.3", SERVER_IPV6, "2001:2:0:1::3"];
    for (args, targets) in [
        ("", &all[..]),
        ("--io socket", &all),
        ("--listen 0.0.0.0", &all[..2]),
    ] {
        let _server = Server::start_in(&bed.server, args);
        // A connected socket takes replies from that address alone.
        for target in targets {
            assert_all_answered(
                &run_in(
                    &bed.client,
                    &format!("load {target} --count 500 --warmup 0"),
                ),
                500,
            );
        }
    }
}

#[test]
fn replies_past_the_mtu_arrive_and_only_a_shared_socket_loses_the_ip_id_shortcut() {
    let Some(bed) = Bed::new() else { return };
    for args in ["--workers 1", "--workers 2 --steer shared --listen 0.0.0.0"] {
        let server = Server::start_in(&bed.server, &format!("{args} --max-reply 9000"));
        let address: SocketAddr = format!("{SERVER_IP}:4321").parse().unwrap();
        let clients = [(); 2].map(|()| bed.client.enter(|| udp_to(address)));
        scope(|scope| {
            for socket in &clients {
                scope.spawn(|| {
                    for len in [32, 1472, 1473, 9000].repeat(100) {
                        socket.send(&native_request(32, len)).unwrap();
                        assert_eq!(socket.recv(&mut [0; 9000]).unwrap(), len as usize);
                    }
                });
            }
        });
        let served = server.stop();
        assert_eq!(
            (
                number(&served["dropped"]),
                &served["setup"]["ip_id_shortcut"]
            ),
            (0, &json!(!args.contains("shared")))
        );
    }
}

#[test]
fn the_ip_id_shortcut_shows_on_the_wire_and_can_be_turned_off() {
    let Some(bed) = Bed::new() else { return };
    bed.client.must(
        "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule \
         ip t c udp sport 4321 ip id != 0 drop'",
    );
    for (switch, status) in [("on", 0), ("off", 1)] {
        let _server = Server::start_in(&bed.server, &format!("--ip-id-shortcut {switch}"));
        bed.client
            .run(&format!(
                "{SHORTWIRE} ping {SERVER_IP} --count 2 --warmup 0 --timeout 200ms"
            ))
            .expect_status(status);
    }
}

#[test]
fn gso_that_the_path_refuses_is_turned_off_without_loss() {
    let Some(bed) = Bed::new() else { return };
    [&bed.client, &bed.server]
        .into_iter()
        .for_each(|host| _ = host.must("ip link set eth0 mtu 1280"));
    let server = Server::start_in(&bed.server, "--workers 1");
    let run = run_in(
        &bed.client,
        &format!("load {SERVER_IP} --size 1400 --count 2000 --window 32 --warmup 0"),
    );
    assert_all_answered(&run, 2000);
    assert_eq!(
        (&run["setup"]["gso"], number(&server.stop()["dropped"])),
        (&json!(false), 0)
    );
}

#[test]
fn gro_trains_are_split_into_their_datagrams() {
    let server = Server::start("");
    // Loopback hands a GSO train over whole to a socket that has GRO on.
    let run = run(&format!(
        "load {} --gso on --gro on --count 100000 --size 100 --warmup 0",
        server.address
    ));
    assert_all_answered(&run, 100_000);
    assert_mentions(
        &run["notes"].to_string(),
        &["these transactions are not packets"],
    );
    assert_eq!(number(&server.stop()["requests"]), 100_000);
}

#[test]
fn busy_polling_says_when_it_had_nothing_to_poll() {
    let server = Server::start("--busy-poll 50us");
    let run = run(&format!(
        "ping {} --busy-poll 50us --count 5",
        server.address
    ));
    assert_eq!(number(&run["setup"]["busy_poll_ns"]), 50_000);
    for notes in [&run["notes"], &server.stop()["notes"]] {
        assert_mentions(&notes.to_string(), &["--busy-poll had no effect"]);
    }
}

#[test]
fn a_lone_peer_gets_a_connected_socket_and_others_are_still_served() {
    let (Some(bed), Some([client_cpu, server_cpu])) = (Bed::new(), two_cpus()) else {
        return;
    };
    bed.server.must("ip address add 198.18.1.3/24 dev eth0");
    let targets = [
        ("198.18.1.3", "198.18.1.3"),
        ("::", "198.18.1.3"),
        ("0.0.0.0", "198.18.1.3"),
        ("::", SERVER_IPV6),
    ];
    for (listen, target) in targets {
        let server = Server::start_in(
            &bed.server,
            &format!("--listen {listen} --spin --cpus {server_cpu}"),
        );
        let client = |command: &str| {
            run_in(
                &bed.client,
                &format!("{command} {target} --count 5000 --warmup 0 --cpus {client_cpu}"),
            )
        };
        for port in [5001, 5002] {
            assert_all_answered(&client(&format!("ping --source-port {port}")), 5000);
            assert_mentions(
                &bed.server.must("ss -Hun state established"),
                &[&format!(":{port}")],
            );
        }
        // One of these flows has the connected socket, and the others have the listener.
        assert_all_answered(&client("load --source-port 5000-5003"), 5000);
        let rival = bed
            .server
            .run("socat -u UDP6-RECV:4321,so-reuseport,ipv6only=0 -");
        assert_mentions(&rival.stderr, &["Address already in use"]);
        let served = server.stop();
        assert_eq!(
            (number(&served["replies"]), &served["setup"]["peer_socket"]),
            (15_000, &json!(true))
        );
    }
    let server = Server::start_in(
        &bed.server,
        &format!("--spin --cpus {server_cpu} --peer-socket off"),
    );
    run_in(
        &bed.client,
        &format!("ping {SERVER_IP} --count 5000 --cpus {client_cpu}"),
    );
    assert_eq!(server.stop()["setup"]["peer_socket"], json!(false));
}

#[test]
fn a_burst_across_the_move_to_the_peer_socket_keeps_its_order() {
    for lone_requests in 254..262_u32 {
        let server = Server::start("--spin --protocol echo");
        let (socket, mut reply) = (udp_to(server.address), [0; 4]);
        let mut exchange = |numbers: std::ops::Range<u32>| {
            numbers
                .clone()
                .for_each(|number| _ = socket.send(&number.to_be_bytes()).unwrap());
            for number in numbers {
                socket.recv(&mut reply).unwrap();
                assert_eq!(u32::from_be_bytes(reply), number);
            }
        };
        for number in 0..lone_requests {
            sleep(Duration::from_micros(50));
            exchange(number..number + 1);
        }
        exchange(1000..1100);
    }
}

#[test]
fn gro_is_reported_only_if_it_was_turned_on() {
    for (flag, is_on) in [("auto", false), ("on", true)] {
        let server = Server::start(&format!("--gro {flag}"));
        run(&format!("ping {} --count 3 --warmup 0", server.address));
        assert_eq!(server.stop()["setup"]["gro"], is_on);
    }
}
