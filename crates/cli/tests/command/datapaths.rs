//! Every datapath, through the commands.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shortwire_testbed::{Bed, SERVER_IP, SERVER_IPV6};

use crate::support::*;

const CLIENTS: [&str; 5] = ["socket", "mmsg", "io-uring", "af-packet", "af-xdp"];
const SERVERS: [&str; 6] = ["socket", "mmsg", "io-uring", "af-packet", "af-xdp", "xdp"];

#[test]
fn every_client_talks_to_every_server_and_the_kernel_stays_silent() {
    let Some(bed) = Bed::new() else { return };
    for (server_io, protocol) in SERVERS
        .map(|io| (io, "native"))
        .into_iter()
        .chain([("xdp", "echo"), ("xdp", "sockperf")])
    {
        let server = Server::start_in(
            &bed.server,
            &format!("--io {server_io} --interface eth0 --protocol {protocol}"),
        );
        for (io, target) in CLIENTS
            .into_iter()
            .flat_map(|io| [(io, SERVER_IP), (io, SERVER_IPV6)])
        {
            let run = run_in(
                &bed.client,
                &format!(
                    "load {target} --io {io} --protocol {protocol} --count 500 --flows 9 --size \
                     101 --warmup 0"
                ),
            );
            assert_all_answered(&run, 500);
            assert_eq!(
                (&run["io"], run["generator"]["rings"].is_object()),
                (&json!(io), io.starts_with("af-"))
            );
        }
        let served = server.stop();
        assert_eq!(
            (
                &served["io"],
                [&served["replies"], &served["dropped"]].map(number)
            ),
            (&json!(server_io), [5000, 0])
        );
    }
    for host in [&bed.client, &bed.server] {
        assert_eq!(
            ["IcmpOutDestUnreachs", "Icmp6OutDestUnreachs"].map(|name| host.protocol_counter(name)),
            [0, 0]
        );
    }
}

#[test]
fn a_plain_socket_that_verifies_checksums_accepts_every_reply() {
    // With the client's offload on, requests arrive with unfinished checksums.
    for client_offload in ["off", "on"] {
        let Some(bed) = Bed::new() else { return };
        // Without receive offload the kernel checks every checksum. GRO lets veth take frames from
        // native XDP.
        bed.client.must(&format!(
            "ethtool -K eth0 rx off tx {client_offload} gro on"
        ));
        bed.server.must("ethtool -K eth0 tx off");
        for io in SERVERS
            .into_iter()
            .chain(["af-xdp --xdp-mode native", "xdp --xdp-mode native"])
        {
            let _server = Server::start_in(
                &bed.server,
                &format!("--io {io} --interface eth0 --max-reply 1400"),
            );
            for ip in [SERVER_IP, SERVER_IPV6] {
                let socket = bed
                    .client
                    .enter(|| udp_to(SocketAddr::new(ip.parse().unwrap(), 4321)));
                for (len, reply_len) in (24..300).map(|len| (len, len)).chain([
                    (1400, 1400),
                    (301, 24),
                    (33, 1399),
                    (33, 40),
                    (1400, 129),
                ]) {
                    let (request, mut reply) = (native_request(len, reply_len), [0; 1500]);
                    socket.send(&request).unwrap();
                    let got = socket.recv(&mut reply).ok();
                    // On veth a frame has little room to grow, and the reply then says that it was
                    // shortened.
                    let (reply_len, flags) = if io.starts_with("xdp") && reply_len > len + 1000 {
                        (len, 0x11)
                    } else {
                        (reply_len, 1)
                    };
                    assert_eq!(got, Some(reply_len as usize), "{io} at {ip}, {len} bytes");
                    let shared = len.min(reply_len) as usize;
                    assert!(
                        reply[3] == flags
                            && reply[16..shared] == request[16..shared]
                            && reply[shared..].iter().all(|&byte| byte == 0)
                    );
                }
            }
        }
        assert_eq!(
            ["UdpInCsumErrors", "Udp6InCsumErrors"].map(|name| bed.client.protocol_counter(name)),
            [0, 0]
        );
    }
}

#[test]
fn nothing_is_lost_over_four_queues_and_256_flows() {
    let Some(bed) = Bed::with_queues(4) else {
        return;
    };
    bed.client.must("ethtool -K eth0 gro on");
    for server_args in [
        "af-xdp --xdp-mode native --workers 3",
        "af-xdp",
        "af-packet --workers 4",
        "io-uring --workers 4",
        "xdp --xdp-mode native",
    ] {
        let server = Server::start_in(&bed.server, &format!("--interface eth0 --io {server_args}"));
        for client in [
            "af-xdp --xdp-mode native",
            "af-xdp --xdp-mode generic",
            "af-packet --workers 2",
            "io-uring",
            "mmsg",
        ] {
            let run = run_in(
                &bed.client,
                &format!("load {SERVER_IP} --io {client} --flows 256 --count 10000 --warmup 0"),
            );
            assert_eq!(
                [&run["counts"]["received"], &run["counts"]["duplicated"]].map(number),
                [10_000, 0],
                "{client} to {server_args}: {run}"
            );
        }
        let served = server.stop();
        assert_eq!(number(&served["replies"]), 50_000);
        if server_args.contains("--workers") {
            assert!(
                served["workers"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|worker| number(&worker["requests"]) > 1000),
                "{served}"
            );
        }
        assert_eq!(
            served["setup"]["queues"].as_u64(),
            server_args.starts_with("af-xdp").then_some(4)
        );
    }
}

#[test]
fn twenty_runs_back_to_back_all_start() {
    let Some(bed) = Bed::new() else { return };
    for io in ["io-uring", "af-xdp"] {
        for _ in 0..20 {
            let server = Server::start_in(&bed.server, &format!("--io {io} --interface eth0"));
            assert_all_answered(
                &run_in(
                    &bed.client,
                    &format!("ping {SERVER_IP} --io {io} --source-port 5000 --count 3 --warmup 0"),
                ),
                3,
            );
            server.stop();
        }
    }
}

#[test]
fn a_link_that_goes_down_in_mid_run_is_counted_and_survived() {
    for (io, server_io) in [
        ("io-uring", "io-uring"),
        ("af-packet", "af-packet"),
        ("af-xdp", "af-xdp"),
        ("af-xdp", "xdp"),
    ] {
        let Some(bed) = Bed::new() else { return };
        let server = Server::start_in(
            &bed.server,
            &format!("--io {server_io} --listen {SERVER_IP}"),
        );
        let mut client = bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --io {io} --rate 2k --count 5000 --timeout 200ms \
             --jsonl -"
        ));
        client.wait_for_progress();
        for host in [&bed.client, &bed.server] {
            host.must("ip link set eth0 down");
            let ticks = cpu_ticks(&server.process);
            sleep(Duration::from_millis(200));
            assert!(
                cpu_ticks(&server.process) < ticks + 5,
                "{server_io} spins while the link is down"
            );
            host.must("ip link set eth0 up");
        }
        let lines: Vec<serde_json::Value> = client
            .finish()
            .expect_status(0)
            .stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let [sent, received, unsent] = ["sent", "received", "send_errors"]
            .map(|name| number(&lines.last().unwrap()["counts"][name]));
        assert!(
            sent + unsent == 5000 && (2000..4500).contains(&received),
            "{io}: {}",
            lines.last().unwrap()
        );
        bed.wait_for_link();
        assert_all_answered(
            &run_in(
                &bed.client,
                &format!("ping {SERVER_IP} --io {io} --count 5"),
            ),
            5,
        );
    }
}

#[test]
fn a_device_that_vanishes_in_mid_run_hangs_nothing() {
    for io in ["af-packet", "af-xdp"] {
        let Some(bed) = Bed::new() else { return };
        let server = Server::start_in(&bed.server, &format!("--io {io} --listen {SERVER_IP}"));
        let mut client = bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --io {io} --duration 2s --timeout 200ms --json"
        ));
        client.wait_for_progress();
        bed.client.must("ip link delete eth0");
        assert!(number(&client.finish().expect_status(1).json()["counts"]["send_errors"]) > 0);
        server.stop();
    }
}

#[test]
fn the_lab_prepares_itself_for_each_datapath_and_says_how() {
    if Bed::new().is_none() {
        return;
    }
    for flags in [
        "--io io-uring --server-args '--io io-uring --busy-poll 20us'",
        "--io af-packet -6 --server-args '--io af-packet'",
        "--io af-xdp --busy-poll 20us --server-args '--io af-xdp'",
    ] {
        assert_all_answered(&run(&format!("load --lab --count 2000 {flags}")), 2000);
    }
    for (args, mode, threaded) in [
        ("ping", "generic", false),
        ("load", "native", true),
        ("load --io af-xdp", "native", true),
        ("load --lab-napi inline", "generic", false),
    ] {
        let run = run(&format!(
            "{args} --lab --count 2000 --server-args '--io xdp'"
        ));
        assert_all_answered(&run, 2000);
        assert_eq!(
            (
                &run["server"]["setup"]["xdp_mode"],
                &run["lab"]["threaded_napi"]
            ),
            (&json!(mode), &json!(threaded))
        );
        assert!(run["server_time_ns"].is_null(), "xdp takes no times");
    }
    let (finished, peak_kib) =
        spawn("load --lab --io af-xdp --flows 256 --duration 500ms").finish_with_peak_data();
    assert!(
        finished.status == Some(0) && peak_kib < MAX_DATA_KIB,
        "{peak_kib} KiB"
    );
}

#[test]
fn a_veth_with_its_offloads_left_on_still_carries_single_datagrams() {
    let Some(bed) = Bed::new() else { return };
    for host in [&bed.client, &bed.server] {
        host.must("ethtool -K eth0 tso on tx-udp-segmentation on");
    }
    for (client_io, server_io) in [
        ("af-packet", "mmsg"),
        ("af-xdp --xdp-mode generic", "io-uring"),
        ("mmsg", "af-packet"),
        ("io-uring", "xdp"),
    ] {
        let _server = Server::start_in(&bed.server, &format!("--io {server_io} --interface eth0"));
        assert_all_answered(
            &run_in(
                &bed.client,
                &format!("load {SERVER_IP} --io {client_io} --count 5000"),
            ),
            5000,
        );
    }
}

#[test]
fn auto_takes_a_ring_for_many_flows_unless_that_is_forbidden() {
    let server = Server::start("");
    let load = format!(
        "{SHORTWIRE} load {} --count 2000 --warmup 0 --timeout 10s --json",
        server.address
    );
    // A filter that kills the process at io_uring_setup, whose number is the same everywhere.
    let confined = python(
        "import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 425), (6, 0, 0, 0x80000000), (6, 0, 0, 0x7fff0000)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0 and prctl(22, 2, struct.pack('HP', 4, ctypes.addressof(code))) \
         == 0
os.execv(sys.argv[1], sys.argv[1:])",
    );
    let usual = if shortwire_sys::limits::has_seccomp_filter() {
        "mmsg"
    } else {
        "io-uring"
    };
    for (launcher, flags, io) in [
        ("", "--flows 256", usual),
        ("", "--flows 4", "mmsg"),
        (&confined, "--flows 256", "mmsg"),
    ] {
        let run = shortwire_testbed::Process::spawn(&format!("{launcher} {load} {flags}"))
            .finish()
            .expect_status(0)
            .json();
        assert_eq!(
            (&run["io"], &run["counts"]["received"]),
            (&io.into(), &2000.into())
        );
    }
}
