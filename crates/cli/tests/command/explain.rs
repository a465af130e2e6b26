//! `explain` on our own round trips: planted delays and drops must show where they were planted.

use serde_json::Value;
use shortwire_testbed::{Bed, Process, SERVER_IP, Signal, require, wait_for};

use crate::lab::unprivileged;
use crate::support::*;

const TRANSPORTS: [&str; 2] = ["", "--tcp"];

/// Probes need what a bed needs: root.
fn traced_cpus() -> Option<[usize; 2]> {
    Bed::new().and(two_cpus())
}

#[track_caller]
fn assert_adds_up(explained: &Value) {
    for (column, percentile) in [("typical_ns", "p50"), ("tail_ns", "p99")] {
        let sum: u64 = explained["stages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|stage| number(&stage[column]))
            .sum();
        let rtt = number(&explained["rtt_ns"][percentile]);
        assert!(
            sum == number(&explained[column]) && sum.abs_diff(rtt) <= rtt / 50,
            "{column} is {sum} of {rtt}"
        );
    }
    assert!(
        explained["matched"].as_f64().unwrap() >= 0.99,
        "{}",
        explained["matched"]
    );
    assert!(explained["unprobed_rtt_ns"]["p50"].is_u64() && explained["overhead"].is_f64());
}

#[test]
fn work_shows_in_the_servers_application() {
    let Some([cpu, _]) = traced_cpus() else {
        return;
    };
    let one_cpu = format!("--cpus {cpu}");
    for transport in TRANSPORTS {
        for ends in ["", "--spin", &one_cpu] {
            let explained = planted_in(("typical_ns", "server", "application"), 200_000, || {
                run(&format!(
                    "explain --lab --count 1500 {transport} {ends} --server-args '--work 200us \
                     {ends}'"
                ))
            });
            assert_adds_up(&explained);
            assert_eq!(
                (ends == one_cpu),
                explained["cpu_changes"] == 0.0,
                "{ends}: {}",
                explained["cpu_changes"]
            );
        }
    }
}

#[test]
fn every_way_to_send_is_followed_through_every_stage() {
    let Some([client_cpu, server_cpu]) = traced_cpus() else {
        return;
    };
    let ways = [
        "",
        "--tcp",
        "-6",
        "-6 --size 4000",
        "--size 4000",
        "--tcp -6 --size 30000",
        "--lab-napi threaded",
        "--protocol echo --size 1",
        "--io io-uring --server-args '--io io-uring'",
    ];
    for way in ways {
        let explained = run(&format!("explain --lab --detail --count 600 {way}"));
        assert_adds_up(&explained);
        for side in ["client", "server"] {
            for name in [
                "transport_output",
                "ip_output",
                "qdisc",
                "ip_input",
                "transport_input",
                "wakeup",
                "context_switch",
            ] {
                let bins = stage(&explained, side, name)["histogram"]
                    .as_array()
                    .unwrap();
                assert_eq!(
                    bins.iter().map(|bin| number(&bin["count"])).sum::<u64>(),
                    number(&explained["samples"])
                );
            }
        }
        let cpus = ["client", "server"]
            .map(|side| number(&stage(&explained, side, "application")["cpu"]) as usize);
        assert_eq!(cpus, [client_cpu, server_cpu], "{way}");
    }
}

#[test]
fn a_shaped_and_loaded_link_shows_in_the_queue() {
    let Some(bed) = Bed::new() else { return };
    bed.client
        .must("tc qdisc add dev eth0 root tbf rate 8mbit burst 1600 limit 1000000");
    let _servers = TRANSPORTS
        .map(|transport| Server::start_in(&bed.server, &format!("--workers 1 {transport}")));
    // Ten frames of 1,000 bytes are always in the queue, and take 1 ms each.
    let mut load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP} --size 958 --window 10 --batch 1 --duration 60s"
    ));
    load.wait_for_progress();
    for transport in TRANSPORTS {
        let explained = planted_in(("typical_ns", "client", "qdisc"), 10_000_000, || {
            run_in(
                &bed.client,
                &format!("explain {SERVER_IP} --count 100 {transport}"),
            )
        });
        assert_eq!(stage(&explained, "client", "qdisc")["group"], "queue");
    }
}

#[test]
fn a_real_time_process_is_named_in_the_wakeups_tail() {
    let Some([_, cpu]) = traced_cpus().filter(|_| require(&["python3"])) else {
        return;
    };
    let mut hog = Process::spawn(&python(&format!(
        "import os, time
os.sched_setaffinity(0, [{cpu}])
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(10))
open('/proc/self/comm', 'w').write('cpu-hog')
print('ready', os.getpid())
end = 0
for _ in range(150000):
    # By its CPU time, since going to sleep and waking hold the CPU too.
    end += 490e-6
    while (now := time.thread_time()) < end: pass
    end = now
    time.sleep(500e-6)"
    )));
    let pid: u64 = hog.wait_for_output("ready ").parse().unwrap();
    for transport in TRANSPORTS {
        let explained = planted_in(("tail_ns", "server", "wakeup"), 500_000, || {
            run(&format!("explain --lab --count 9000 {transport}"))
        });
        let tail = &explained["tail"];
        assert!(
            tail["holder"]["name"] == "cpu-hog"
                && tail["holder"]["pid"] == pid
                && tail["holder"]["cgroup"].is_string(),
            "{tail}"
        );
        assert_mentions(
            tail["summary"].as_str().unwrap(),
            &["server's wakeup", "cpu-hog"],
        );
    }
}

#[test]
fn each_lost_request_gets_the_kernels_reason() {
    let Some(bed) = Bed::new().filter(|_| require(&["nft"])) else {
        return;
    };
    let _server = Server::start_in(&bed.server, "--workers 1");
    let drop_every_tenth = |hook: &str, port: &str| {
        bed.server.must(&format!(
            "nft 'flush ruleset; table inet t {{ chain c {{ type filter hook {hook} priority 0; \
             udp {port} 4321 numgen inc mod 10 == 5 drop; }}; }}'"
        ))
    };
    for (hook, port) in [("input", "dport"), ("output", "sport")] {
        drop_every_tenth(hook, port);
        let explained = run_in(
            &bed.client,
            &format!("explain {SERVER_IP} --count 100 --warmup 0 --timeout 100ms"),
        );
        assert_eq!(
            (
                only_drops(&explained, "NETFILTER_DROP", "nf"),
                number(&explained["counts"]["lost"])
            ),
            (10, 10)
        );
        assert_eq!(explained["kernel_drops"][0]["is_request"], hook == "input");
    }
    for (transport, place) in [("", "udp"), ("--tcp", "tcp")] {
        let closed = bed.client.run(&format!(
            "{SHORTWIRE} explain {SERVER_IP}:9 --timeout 100ms --json {transport}"
        ));
        assert!(only_drops(&closed.expect_status(1).json(), "NO_SOCKET", place) > 0);
    }
}

#[test]
fn a_resent_segment_is_its_own_stage() {
    let Some(bed) = Bed::new().filter(|_| require(&["nft"])) else {
        return;
    };
    let _server = Server::start_in(&bed.server, "--workers 1 --tcp");
    bed.server.must(
        "nft 'table inet t { chain c { type filter hook input priority 0; tcp flags psh numgen \
         inc mod 30 == 15 drop; }; }'",
    );
    let explained = run_in(
        &bed.client,
        &format!("explain {SERVER_IP} --tcp --count 150 --warmup 0"),
    );
    assert_eq!(
        explained["tail"]["stage"],
        "retransmission",
        "{}",
        stage_table(&explained)
    );
}

#[test]
fn without_root_it_uses_timestamps_and_says_what_root_would_add() {
    despite_steal(|| {
        let (as_nobody, _folder) = unprivileged();
        for transport in TRANSPORTS {
            let line = format!(
                "{as_nobody} explain --lab --count 1500 --json {transport} --server-args '--work \
                 500us'"
            );
            let finished = Process::spawn(&line).finish().expect_status(0);
            let explained = finished.json();
            let names: Vec<_> = explained["stages"]
                .as_array()
                .unwrap()
                .iter()
                .map(|stage| stage["name"].as_str().unwrap())
                .collect();
            assert_eq!(
                (&explained["method"], &names[..]),
                (
                    &"timestamps".into(),
                    &["send", "qdisc", "network", "application", "receive"][..]
                )
            );
            let work_ns = number(&stage(&explained, "server", "application")["typical_ns"]);
            assert_timing!(work_ns.abs_diff(500_000) < 75_000, "{work_ns}");
            assert_adds_up(&explained);
            assert_mentions(&finished.stderr, &["With root"]);
        }
        for (command, cause) in [
            ("explain --port 53", "needs root"),
            ("profile --duration 1s", "needs root"),
        ] {
            assert_mentions(
                &Process::spawn(&format!("{as_nobody} {command}"))
                    .finish()
                    .expect_status(1)
                    .stderr,
                &[cause],
            );
        }
    });
}

#[test]
fn kill_9_leaves_no_program_attached() {
    if Bed::new().is_none() || !require(&["bpftool"]) {
        return;
    }
    let programs = || {
        Process::spawn("bpftool prog show")
            .finish()
            .expect_status(0)
            .stdout
            .matches("name shortwire")
            .count()
    };
    for command in ["explain --lab --detail", "explain --port 4399"] {
        wait_for("earlier programs to go", || (programs() == 0).then_some(()));
        let mut explain = spawn(command);
        if command.contains("--port") {
            explain.wait_for_output("watching");
        } else {
            explain.wait_for_progress();
        }
        assert!(programs() >= 8);
        explain.signal(Signal::KILL);
    }
    wait_for("the programs to go", || (programs() == 0).then_some(()));
}

#[test]
fn senseless_combinations_are_refused() {
    for (args, cause) in [
        ("explain", "TARGET"),
        ("explain --port 53 --lab", "--lab"),
        ("explain --port 53 --size 100", "--size"),
        ("explain --port 53 --csv x", "--csv"),
        ("explain --port 0", "--port"),
        ("explain --port 53 --duration 0", "--duration"),
        ("explain --port 53 --netns ../x", "ip netns"),
        ("explain --port 53 --pid 4194305", "no network namespace"),
        ("explain --lab --pid 1", "--port"),
        ("explain --lab --io af-xdp", "no stages"),
        ("profile --pid 4194305", "no process"),
        ("profile --frequency 1M", "20k"),
        ("profile --svg a --folded a", "--svg"),
    ] {
        assert_mentions(&shortwire(args).expect_status(2).stderr, &[cause]);
    }
}
