//! `watch` counts and times what really happened, and says what it can't see.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use shortwire_testbed::{
    Bed, CLIENT_IP, DnsProgram, DnsServer, Host, Process, SERVER_IP, require, wait_for,
};

use crate::compare::File;
use crate::explain_port::{python_bed, python_server};
use crate::support::*;

pub const ECHO: &str = "while True: s.sendto(*s.recvfrom(999))";

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A running `watch`, with a store of its own.
pub struct Watch {
    pub process: Process,
    pub file: File,
}

impl Watch {
    pub fn start(host: &Host, args: &str) -> Self {
        let file = File::new("");
        let process = Self::spawn(
            host,
            &format!("{SHORTWIRE} watch --store {} {args}", file.path("store")),
        );
        Self { process, file }
    }

    pub fn spawn(host: &Host, line: &str) -> Process {
        let mut process = host.spawn(&format!("{line} --json"));
        process.wait_for_output("watching");
        process
    }

    pub fn stop(self) -> Value {
        self.process.interrupt().expect_status(0).json()
    }
}

pub fn echo_load(bed: &Bed, pace: &str) -> Process {
    bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP}:7000 --protocol echo --warmup 0 --json {pace}"
    ))
}

/// The causes of its incidents, except those that the hypervisor may be to blame for.
pub fn causes(history: &Value) -> Vec<&str> {
    let incidents = history["incidents"].as_array().unwrap().iter();
    incidents
        .filter(|incident| !incident["summary"].as_str().unwrap().contains("hypervisor"))
        .map(|incident| incident["cause"].as_str().unwrap_or_default())
        .collect()
}

#[track_caller]
fn assert_near(ns: &Value, planted_ns: u64) {
    assert_timing!(
        number(ns).abs_diff(planted_ns) <= planted_ns / 4,
        "{ns} for {planted_ns}"
    );
}

#[test]
fn counts_are_exact_over_udp_with_trains_and_tcp_and_the_work_shows_in_the_reply() {
    despite_steal(|| {
        let Some(bed) = Bed::new() else { return };
        let _udp = Server::start_in(&bed.server, "--workers 1");
        let _tcp = Server::start_in(&bed.server, "--workers 1 --tcp --work 1ms");
        let watch = Watch::start(&bed.server, "--port 4321 --tcp-port 4321");
        let mut sent = 0;
        for args in [
            "load --window 32",
            "load --flows 64 --window 64",
            "ping --size 4000",
        ] {
            let run = run_in(
                &bed.client,
                &format!("{args} {SERVER_IP} --duration 300ms --warmup 0"),
            );
            sent += number(&run["counts"]["sent"]);
        }
        run_in(
            &bed.client,
            &format!("ping {SERVER_IP} --tcp --count 300 --warmup 0"),
        );
        let history = watch.stop();
        let [udp, tcp] = [0, 1].map(|index| &history["ports"][index]);
        assert_eq!(
            [&udp["requests"], &udp["replies"], &udp["drops"]].map(number),
            [sent, sent, 0]
        );
        assert_eq!([&tcp["requests"], &tcp["replies"]].map(number), [300, 300]);
        assert_near(&tcp["reply_ns"]["p50"], 1_000_000);
        assert_timing!(number(&tcp["wait_ns"]["p50"]) < 300_000, "{tcp}");
        let steps = history["series"].as_array().unwrap();
        assert_eq!(
            steps
                .iter()
                .map(|step| number(&step["requests"]))
                .sum::<u64>(),
            sent + 300
        );
    });
}

#[test]
fn a_sample_of_a_full_queue_has_the_times_that_its_client_measures() {
    // On one CPU, the round trip would also hold the client's wait for its turn.
    let Some([client_cpu, server_cpu]) = two_cpus() else {
        return;
    };
    despite_steal(|| {
        let Some(bed) = Bed::new() else { return };
        let flags = format!("--cpus {server_cpu} --io socket --work 20us");
        let _server = Server::start_in(&bed.server, &flags);
        let watch = Watch::start(&bed.server, "--port 4321");
        let run = run_in(
            &bed.client,
            &format!("load {SERVER_IP} --flows 100 --window 100 --duration 2s --cpus {client_cpu}"),
        );
        let history = watch.stop();
        let port = &history["ports"][0];
        for part in ["wait_ns", "time_ns"] {
            assert_near(&port[part]["p50"], number(&run["rtt_ns"]["p50"]));
        }
        assert_timing!(number(&port["reply_ns"]["p50"]) < 100_000, "{port}");
        let buckets = port["histogram"].as_array().unwrap().iter();
        let weighed: u64 = buckets.map(|bucket| number(&bucket[2])).sum();
        assert_near(&weighed.into(), number(&port["requests"]));
    });
}

#[test]
fn a_server_on_a_tick_is_neither_paired_nor_an_incident() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        let _server = python_server(
            &bed,
            "s.setblocking(False)
while True:
    time.sleep(0.05)
    try:
        while True: s.sendto(*s.recvfrom(999))
    except BlockingIOError: pass",
        );
        let watch = Watch::start(&bed.server, "--port 7000");
        let load = echo_load(&bed, "--rate 200 --duration 2500ms");
        load.finish().expect_status(0);
        let history = watch.stop();
        assert_timing_eq!(causes(&history), [""; 0], "{}", history["incidents"]);
        assert!(history["ports"][0]["reply_ns"].is_null());
        assert_near(&history["ports"][0]["time_ns"]["p90"], 45_000_000);
    });
}

#[test]
fn a_server_that_never_goes_on_is_an_incident_with_the_function_that_it_is_in() {
    let Some(bed) = Bed::new().filter(|_| require(&["gcc"])) else {
        return;
    };
    let file = File::new("");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/stuck.c");
    let program = file.path("stuck");
    bed.server.must(&format!("gcc -O0 -o {program} {source}"));
    // It has to share its CPU, and so never runs for long at a time.
    let cpu = shortwire_sys::cpu::allowed().unwrap()[0];
    let server = bed.server.spawn(&format!("taskset -c {cpu} {program}"));
    let _neighbour = Process::spawn(&format!(
        "taskset -c {cpu} nice -n 5 bash -c 'until ((SECONDS > 60)); do :; done'"
    ));
    bed.server.wait_for_port(7000);
    let watch = Watch::start(&bed.server, "--port 7000");
    let _load = echo_load(&bed, "--rate 200 --duration 30s --timeout 20s");
    let history = format!("history --store {}", watch.file.path("store"));
    let incident = wait_for("the incident", || {
        let all = run(&history)["incidents"].as_array()?.clone();
        all.into_iter()
            .find(|incident| number(&incident["duration_ns"]) > 500_000_000)
    });
    assert_eq!(
        [&incident["cause"], &incident["is_ongoing"]],
        [&json!("running"), &json!(true)]
    );
    assert_eq!(
        incident["stack"].as_array().unwrap()[..2],
        ["rebuild_index", "main"]
    );

    let profile = run(&format!("profile --pid {} --duration 300ms", server.pid()));
    assert_mentions(
        profile["stacks"][0]["frames"].as_str().unwrap(),
        &["stuck;", ";main;rebuild_index"],
    );
    assert_eq!(profile["groups"][0]["hottest"][0]["name"], "rebuild_index");
}

#[test]
fn without_root_it_records_the_sockets_drops_and_says_what_it_lacks() {
    let Some(bed) = python_bed() else { return };
    let server = python_server(&bed, ECHO);
    let folder = Folder::new();
    fs::set_permissions(folder.0.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let program = folder.path("shortwire");
    fs::copy(SHORTWIRE, &program).unwrap();
    let line = format!(
        "setpriv --reuid 65534 --regid 65534 --clear-groups {} watch --port 7000 --store {}",
        program.display(),
        folder.path("store").display()
    );
    let watch = Watch::spawn(&bed.server, &line);
    server.suspend();
    echo_load(&bed, "--rate 5k --duration 300ms --timeout 100ms").finish();
    let finished = watch.interrupt().expect_status(0);
    let history = finished.json();
    let port = &history["ports"][0];
    assert!(port["requests"].is_null() && port["time_ns"].is_null() && port["stalls"].is_null());
    assert_eq!(
        number(&port["drops"]),
        bed.server.protocol_counter("UdpRcvbufErrors")
    );
    assert_eq!(causes(&history), ["socket_buffer"]);
    assert_mentions(
        &finished.stderr,
        &["are not recorded, because", "needs root"],
    );
    let text = folder.must("sw history --store store");
    assert_mentions(&text.stdout, &["could not be seen"]);
}

#[test]
fn it_follows_a_container_into_the_namespace_of_its_restart() {
    let Some(bed) = Bed::new() else { return };
    let start_container = || {
        bed.server
            .must("sh -ec 'ip netns add box; ip -n box link set lo up'");
        let serve = format!(
            "ip netns exec box {SHORTWIRE} serve --json --workers 1 --listen 127.0.0.1:7000"
        );
        Server::await_port(bed.server.spawn(&serve))
    };
    let ping = format!("ip netns exec box {SHORTWIRE} ping 127.0.0.1:7000 --count 50 --warmup 0");
    bed.server
        .must("sh -ec 'mkdir -p /run/netns; mount -t tmpfs none /run/netns'");
    let first = start_container();
    let watch = Watch::start(&bed.server, "--port 7000 --netns box");
    // The same port outside the container is none of its business.
    let _outside = Server::start_in(&bed.server, "--workers 1 --listen :7000");
    run_in(
        &bed.client,
        &format!("ping {SERVER_IP}:7000 --count 7 --warmup 0"),
    );
    bed.server.must(&ping);
    first.stop();
    bed.server.must("ip netns delete box");
    let _second = start_container();
    let history = format!("history --store {}", watch.file.path("store"));
    wait_for("the restart", || {
        (causes(&run(&history)) == ["restart"]).then_some(())
    });
    bed.server.must(&ping);
    assert_eq!(watch.stop()["ports"][0]["requests"], 100);
}

#[test]
fn history_works_over_ssh_and_in_the_browser_and_has_no_client_address() {
    let Some(hosts) = crate::ssh::Hosts::new().filter(|_| require(&["chromium"])) else {
        return;
    };
    let bed = &hosts.bed;
    let name = "import ctypes; ctypes.CDLL(None).prctl(15, b'<b>\\x1b[2J')";
    let server = python_server(bed, &format!("{name}\n{ECHO}"));
    let Watch { process, file } = Watch::start(&bed.server, "--port 7000");
    let load = echo_load(bed, "--rate 500 --duration 1s");
    sleep(ms(300));
    server.freeze(300);
    load.finish();
    process.interrupt().expect_status(0);

    let history = format!("history --store {} --since 5m", file.path("store"));
    let text = hosts
        .spawn(&format!(
            "{history} --ssh far --out {}",
            file.path("history.json")
        ))
        .finish();
    let text = text.expect_status(0).stdout;
    assert_mentions(
        &text,
        &[
            "port 7000: Stalled for",
            "was stopped",
            "Not recorded for 4 min",
            "Requests  ???",
        ],
    );
    assert!(!text.contains('\x1b'));
    crate::stored::assert_valid(&[file.path("history.json")]);
    run(&format!(
        "report {} --out {}",
        file.path("history.json"),
        file.path("page.html")
    ));
    let (page, console) = crate::report::open(&bed.client, &file, "page.html");
    assert_eq!(console, [""; 0]);
    assert_mentions(
        &page,
        &[
            "Time inside this host, port 7000",
            "class=\"gap\"",
            "class=\"mark\"",
            "&lt;b&gt;",
        ],
    );
    assert!(!page.contains("NaN"));

    let stored = fs::read(file.path("store/history.sqlite")).unwrap();
    let address: std::net::Ipv4Addr = CLIENT_IP.parse().unwrap();
    for form in [CLIENT_IP.as_bytes(), &address.octets()] {
        assert!(!stored.windows(form.len()).any(|bytes| bytes == form));
    }
}

#[test]
fn bad_arguments_name_their_cause() {
    let folder = Folder::new();
    for (line, status, expected) in [
        ("watch", 2, "--port"),
        ("watch --port 53 --max-size 1MB", 2, "4MB or more"),
        ("watch --port 53 --max-size 200", 2, "such as 200MB"),
        ("watch --port 53 --keep 0", 2, "more than 0"),
        ("watch --port 53 --metrics-listen 9953", 2, "127.0.0.1:9953"),
        ("watch --port $(seq -s, 17)", 2, "up to 16 ports"),
        ("history --store none", 1, "there is no store"),
        ("history --since yesterday", 2, "03:00"),
        ("history --since 1h --until 2h", 2, "before --until"),
    ] {
        let finished = folder.run(&format!("sw {line}")).expect_status(status);
        assert_mentions(&finished.stderr, &[expected]);
    }
}

#[test]
fn what_only_looks_like_the_ports_trouble_is_left_out_and_a_full_accept_queue_is_not() {
    despite_steal(|| {
        let Some(bed) = python_bed().filter(|_| require(&["nft"])) else {
            return;
        };
        let _server = python_server(
            &bed,
            &format!("t = socket.create_server(('', 7000), backlog=1)\n{ECHO}"),
        );
        // The host is a router too, and drops what it would forward.
        let _beyond = bed.server.attach(2);
        bed.server.must("sysctl -qw net.ipv4.ip_forward=1");
        bed.server
            .must("nft 'table inet t { chain c { type filter hook forward priority 0; drop; }; }'");
        bed.client
            .must(&format!("ip route replace 198.18.2.0/24 via {SERVER_IP}"));
        let watch = Watch::start(&bed.server, "--port 7000 --tcp-port 7000");
        bed.client.must(&python(&format!(
            "import socket, struct, time
s = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(200): s.sendto(b'hi', ('198.18.2.2', 7000))
# The kernel queues this one, and finds its checksum bad only when it is read.
raw = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_UDP)
raw.sendto(struct.pack('!4H', 9, 7000, 208, 1) + bytes(200), ('{SERVER_IP}', 0))
time.sleep(0.3)
s.sendto(b'hi', ('{SERVER_IP}', 7000)), s.recv(9)
clients = [socket.socket() for _ in range(150)]
for c in clients: c.setblocking(False), c.connect_ex(('{SERVER_IP}', 7000))"
        )));
        let history = watch.stop();
        assert_timing_eq!(
            causes(&history),
            ["accept_queue"],
            "{}",
            history["incidents"]
        );
        assert_eq!(history["ports"][0]["drops_by_reason"], json!({}));
        assert_eq!(
            number(&history["ports"][1]["drops"]),
            bed.server.protocol_counter("TcpExtListenDrops")
        );
    });
}

#[test]
fn a_server_that_begins_to_block_before_it_replies_is_slow() {
    despite_steal(|| {
        let Some(bed) = python_bed() else { return };
        let _server = python_server(
            &bed,
            "for n in range(1 << 30):
    got = s.recvfrom(999)
    if n > 300: time.sleep(0.01)
    s.sendto(*got)",
        );
        let watch = Watch::start(&bed.server, "--port 7000");
        run_in(
            &bed.client,
            &format!("ping {SERVER_IP}:7000 --protocol echo --count 300 --warmup 0"),
        );
        sleep(ms(1100));
        run_in(
            &bed.client,
            &format!("ping {SERVER_IP}:7000 --protocol echo --count 100 --warmup 0"),
        );
        let history = watch.stop();
        assert_near(&history["ports"][0]["reply_ns"]["p90"], 10_000_000);
    });
}

/// Most of its messages take the probes' shortcut, and NSD reads and answers in batches.
#[test]
fn every_sample_of_a_saturated_nsd_finds_its_read_and_its_reply() {
    let (Some(bed), Some([client_cpu, cpu])) =
        (Bed::new().filter(|_| require(&["nsd"])), two_cpus())
    else {
        return;
    };
    let nsd = DnsServer::start(
        &bed.server,
        DnsProgram::Nsd,
        &format!("taskset -c {cpu}"),
        53,
    );
    let watch = Watch::start(&bed.server, "--port 53");
    let run = run_in(
        &bed.client,
        &format!(
            "load {SERVER_IP} --protocol dns --queries {} --io af-xdp --spin --flows 200 --cpus \
             {client_cpu} --duration 1500ms --warmup 0",
            nsd.queries().display()
        ),
    );
    let history = watch.stop();
    let port = &history["ports"][0];
    let requests = number(&port["requests"]);
    assert!(
        requests >= number(&run["counts"]["received"]) && port["replies"] == requests,
        "{port}"
    );
    let buckets = port["histogram"].as_array().unwrap().iter();
    let paired: u64 = buckets.map(|bucket| number(&bucket[2])).sum();
    assert!(
        paired.abs_diff(requests) < requests / 8,
        "{paired} of {requests}"
    );
}
