//! `explain --port` finds a server's stalls over the whole time, and says what its thread was
//! doing.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use shortwire_testbed::{Bed, Process, SERVER_IP, Signal, Unbound, require};

use crate::doctor::Quota;
use crate::explain_port::{python_bed, python_server, watch};
use crate::support::*;

const ECHO: &str = "while True: s.sendto(*s.recvfrom(999))";

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[track_caller]
fn assert_worst_stall(explained: &Value, cause: &str, planted_ms: u64, says: &str) {
    let worst = &explained["stalls"][0];
    let is_as_long = worst["duration_ns"]
        .as_u64()
        .is_some_and(|ns| (ns / 1_000_000).abs_diff(planted_ms) <= planted_ms / 4);
    assert_timing!(
        worst["cause"] == cause && is_as_long,
        "{:#}",
        explained["stalls"]
    );
    assert_mentions(worst["summary"].as_str().unwrap(), &[says]);
}

/// Watches port 7000 under a steady load, and runs `event` in the middle.
fn watch_during(bed: &Bed, pace: &str, event: impl FnOnce()) -> Value {
    let traffic = || {
        let load = bed.client.spawn(&format!(
            "{SHORTWIRE} {pace} {SERVER_IP}:7000 --protocol echo --duration 1200ms --warmup 0"
        ));
        sleep(ms(400));
        event();
        load.finish()
    };
    watch(bed, "--port 7000", traffic).0
}

#[test]
fn redis_under_debug_sleep_slept() {
    despite_steal(|| {
        let Some(bed) = Bed::new().filter(|_| require(&["redis-server", "redis-benchmark"])) else {
            return;
        };
        let _redis = bed
            .server
            .spawn("redis-server --save '' --protected-mode no --enable-debug-command yes");
        bed.server.wait_for_port(6379);
        let (explained, _) = watch(&bed, "--port 6379 --tcp", || {
            let load = bed.client.spawn(&format!(
                "redis-benchmark -h {SERVER_IP} -c 4 -n 40000 -t get -q"
            ));
            sleep(ms(300));
            bed.client
                .must(&format!("redis-cli -h {SERVER_IP} debug sleep 0.2"));
            load.finish()
        });
        assert_worst_stall(&explained, "sleeping", 200, "redis-server");
        assert_eq!(explained["port"]["is_paired"], true);
        assert_timing!(
            explained["tail"]["stage"] != "wakeup",
            "{}",
            explained["tail"]
        );
        assert_timing_mentions(explained["tail"]["summary"].as_str().unwrap(), &["slept"]);
    });
}

#[test]
fn rare_stalls_show_although_the_windows_miss_them() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        let _server = python_server(
            &bed,
            "due = time.monotonic() + 1.2
while True:
    s.sendto(*s.recvfrom(999))
    if time.monotonic() > due:
        due = time.monotonic() + 0.053
        while time.monotonic() < due: pass
        due += 0.9",
        );
        let load = format!(
            "load {SERVER_IP}:7000 --protocol echo --flows 32 --window 32 --duration 3s --warmup 0"
        );
        let (explained, _) = watch(&bed, "--port 7000", || run_in(&bed.client, &load));
        assert_timing!(
            explained["port"]["sampled"].as_f64().unwrap() < 0.5,
            "{}",
            explained["port"]["sampled"]
        );
        assert_worst_stall(&explained, "running", 53, "running");
        assert_timing!(explained["stalls"].as_array().unwrap().len() >= 2);
        assert!(number(&explained["port"]["time_ns"]["max"]) >= 53_000_000);
    });
}

#[test]
fn a_steady_server_has_no_stall_however_seldom_it_is_asked() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        // It ignores some requests, which then wait for nothing.
        let _server = python_server(
            &bed,
            "for n in range(1 << 30):
    got = s.recvfrom(999)
    if n % 5 != 3: s.sendto(*got)",
        );
        for pace in [
            "load --rate 20 --timeout 100ms",
            "load --rate 5k --timeout 100ms",
        ] {
            assert_timing_eq!(
                watch_during(&bed, pace, || ())["stalls"],
                serde_json::json!([])
            );
        }
    });
}

#[test]
fn a_stopped_server_was_stopped_and_not_busy() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        let server = python_server(&bed, ECHO);
        for pace in ["ping", "load --rate 500"] {
            let explained = watch_during(&bed, pace, || server.freeze(300));
            assert_worst_stall(&explained, "stopped", 300, "python3");
            assert_timing_mentions(
                explained["tail"]["summary"].as_str().unwrap(),
                &["was stopped"],
            );
        }
        // It was stopped before the watch, and still is at its end.
        server.suspend();
        let explained = watch_during(&bed, "load --rate 100 --timeout 50ms", || ());
        server.signal(Signal::CONT);
        assert!(
            explained["stalls"][0]["cause"] == "stopped"
                && explained["stalls"][0]["is_ongoing"] == true,
            "{explained:#}"
        );
    });
}

#[test]
fn a_resolver_waits_for_its_slow_upstream() {
    despite_steal(|| {
        let Some(bed) = python_bed().filter(|_| require(&["unbound", "dnsperf"])) else {
            return;
        };
        let _upstream = python_server(
            &bed,
            "import threading
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', 53))
while True:
    query, peer = s.recvfrom(999)
    end = query.index(0, 12) + 5
    reply = query[:2] + bytes([0x85, 0x83, 0, 1, 0, 0, 0, 0, 0, 0]) + query[12:end]
    threading.Timer(0.04, s.sendto, (reply, peer)).start()",
        );
        let resolver = Unbound::start(&bed.server);
        let names: String = (0..400)
            .map(|n| format!("{}.example.test A\n", if n % 10 == 9 { n } else { 0 }))
            .collect();
        let queries = tempfile::NamedTempFile::new().unwrap();
        fs::write(queries.path(), names).unwrap();
        bed.client
            .must(&format!("dig -p 5353 @{SERVER_IP} 0.example.test"));
        let ask = format!(
            "dnsperf -s {SERVER_IP} -p 5353 -d {} -n 1 -Q 300",
            queries.path().display()
        );
        let (explained, _) = watch(&bed, "--port 5353", || bed.client.must(&ask));
        assert_timing_eq!(explained["tail"]["stage"], "application");
        assert_timing_mentions(
            &explained["tail"].to_string(),
            &["slept, waiting", "upstream"],
        );
        drop(resolver);
    });
}

#[test]
fn a_pause_for_garbage_collection_is_the_servers_own_threads() {
    let Some([client_cpu, cpu]) = two_cpus() else {
        return;
    };
    // The collector takes the reader's CPU, or else a lock that the reader needs.
    let on_its_cpu = format!(
        "os.sched_setaffinity(0, [{cpu}])
def collect():
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    work()"
    );
    let with_a_lock = "def collect():\n    with lock: work()";
    for (collect, cause) in [
        (on_its_cpu.as_str(), "preempted"),
        (with_a_lock, "sleeping"),
    ] {
        despite_steal(|| {
            let Some(bed) = python_bed() else { return };
            let program = format!(
                "import hashlib, threading
lock, heap = threading.Lock(), bytes(1 << 22)
def work():
    end = time.monotonic() + 0.15
    while time.monotonic() < end: hashlib.sha256(heap)
{collect}
for n in range(1 << 30):
    got = s.recvfrom(999)
    if n == 200: threading.Timer(0.01, collect).start()
    with lock: s.sendto(*got)"
            );
            let server = python_server(&bed, &program);
            // On the collector's CPU, the client would stall too, and no request would wait.
            let pace = format!("load --rate 500 --cpus {client_cpu}");
            let explained = watch_during(&bed, &pace, || ());
            assert_worst_stall(&explained, cause, 160, "its own threads");
            assert_eq!(explained["stalls"][0]["holder"]["pid"], server.pid());
            assert_timing_mentions(
                explained["tail"]["summary"].as_str().unwrap(),
                &["its own threads"],
            );
        });
    }
}

#[test]
fn of_two_tasks_in_one_wait_the_longer_holder_is_named() {
    despite_steal(|| {
        let Some((bed, [other_cpu, cpu])) = python_bed().zip(two_cpus()) else {
            return;
        };
        let _server = python_server(&bed, &format!("os.sched_setaffinity(0, [{cpu}])\n{ECHO}"));
        // The child is ready to run behind its parent, so the CPU is never free between them.
        let hogs = format!(
            "import ctypes, os, time
def hog(name, seconds):
    ctypes.CDLL(None).prctl(15, name)
    end = time.monotonic() + seconds
    while time.monotonic() < end: pass
    os._exit(0)
os.sched_setaffinity(0, [{cpu}])
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
hog(b'long', 0.12) if os.fork() else hog(b'short', 0.03)"
        );
        let pace = format!("load --rate 500 --cpus {other_cpu}");
        let explained = watch_during(&bed, &pace, || {
            drop(Process::spawn(&python(&hogs)).finish())
        });
        assert_worst_stall(&explained, "preempted", 155, "long");
        assert_eq!(explained["stalls"][0]["holder"]["name"], "long");
        let tail = &explained["tail"];
        assert_timing_eq!(tail["holder"]["name"], "long", "{tail}");
    });
}

#[test]
fn a_server_over_its_quota_was_throttled() {
    despite_steal(|| {
        let Some((quota, bed)) = python_bed().and_then(|bed| Some((Quota::new()?, bed))) else {
            return;
        };
        let server = python_server(&bed, ECHO);
        fs::write(quota.0.join("cgroup.procs"), server.pid().to_string()).unwrap();
        let explained = watch_during(&bed, "load --window 8", || ());
        assert_timing!(
            explained["stalls"][0]["cause"] == "throttled",
            "{:#}",
            explained["stalls"]
        );
        assert_timing_mentions(explained["tail"]["summary"].as_str().unwrap(), &["quota"]);
    });
}
