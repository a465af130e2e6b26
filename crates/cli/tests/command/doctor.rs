//! `doctor` in the lab: each planted fault gives its own finding, with its own count, and no other.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use shortwire_testbed::{Bed, CLIENT_IP, Host, Process, SERVER_IP, Signal, require, skip};

use crate::lab::unprivileged;
use crate::support::*;

/// These are about the machine that the lab runs on.
const NOT_THE_LABS: [&str; 1] = ["busy-hypervisor"];

/// Looks into a namespace from outside it, while `traffic` runs.
pub fn diagnose<T>(host: &Host, traffic: impl FnOnce() -> T) -> (Value, T) {
    let mut doctor = spawn(&format!(
        "doctor --json --duration 60s --pid {}",
        host.pid()
    ));
    doctor.wait_for_output("sampling");
    let result = traffic();
    (doctor.interrupt().expect_status(0).json(), result)
}

#[track_caller]
pub fn assert_problems(doctor: &Value, expected: &[&str]) {
    let is_problem = |finding: &&Value| {
        finding["severity"] != "info" && !NOT_THE_LABS.iter().any(|id| finding["id"] == *id)
    };
    let problems: Vec<&Value> = doctor["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(is_problem)
        .map(|finding| &finding["id"])
        .collect();
    assert_eq!(problems, expected, "{:#}", doctor["findings"]);
}

#[track_caller]
pub fn assert_only_loss(doctor: &Value, id: &str, place: &str, packets: u64) {
    assert_problems(doctor, &[id]);
    let counts = [
        &finding(doctor, id)["evidence"]["packets"],
        &doctor["lost"][place],
        &doctor["lost"]["total"],
    ];
    assert_eq!(counts.map(number), [packets; 3]);
}

fn send(bed: &Bed, count: u64) -> Value {
    let line = format!(
        "{SHORTWIRE} load {SERVER_IP} --rate 5k --batch 1 --count {count} --warmup 0 --timeout \
         50ms --json"
    );
    bed.client.run(&line).json()
}

#[test]
fn a_healthy_lab_has_no_problem_also_beside_an_af_packet_server() {
    let (Some(bed), Some([client_cpu, server_cpu])) = (Bed::new(), two_cpus()) else {
        return;
    };
    for io in ["mmsg", "af-packet --interface eth0"] {
        let _server = Server::start_in(&bed.server, &format!("--cpus {server_cpu} --io {io}"));
        let (doctor, run) = diagnose(&bed.server, || {
            run_in(
                &bed.client,
                &format!("load {SERVER_IP} --rate 10k --count 10k --cpus {client_cpu}"),
            )
        });
        assert_all_answered(&run, 10_000);
        assert_problems(&doctor, &[]);
        assert_eq!(doctor["lost"]["total"], 0);
    }
}

#[test]
fn a_slow_reader_is_named_and_then_is_history() {
    let Some(bed) = Bed::new().filter(|_| require(&["python3"])) else {
        return;
    };
    let mut reader = bed.server.spawn(&python(
        "import os, socket, time
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
s.bind(('', 4321))
print('ready')
while s.recv(99): time.sleep(0.01)",
    ));
    reader.wait_for_output("ready");
    let (doctor, _) = diagnose(&bed.server, || send(&bed, 1000));
    assert_only_loss(
        &doctor,
        "socket-buffer-overflow",
        "socket_buffer",
        bed.server.protocol_counter("UdpRcvbufErrors"),
    );
    assert_eq!(
        doctor["findings"][0]["subject"],
        format!("UDP 0.0.0.0:4321 of python3 (pid {})", reader.pid())
    );
    assert_problems(&diagnose(&bed.server, || ()).0, &[]);
}

#[test]
fn a_closed_port_and_a_firewall_are_told_apart() {
    let Some(bed) = Bed::new().filter(|_| require(&["nft"])) else {
        return;
    };
    assert_only_loss(
        &diagnose(&bed.server, || send(&bed, 300)).0,
        "no-listener",
        "no_listener",
        300,
    );
    for (rule, by_counters) in [
        ("counter drop", 400),
        ("drop", 0),
        ("counter ip ttl 64 drop", 0),
    ] {
        bed.server.must(&format!(
            "nft 'flush ruleset; table inet t {{ chain c {{ type filter hook input priority 0; \
             udp dport 4321 {rule}; }}; }}'"
        ));
        let (doctor, _) = diagnose(&bed.server, || send(&bed, 400));
        assert_only_loss(&doctor, "firewall-drop", "firewall", 400);
        assert_eq!(
            doctor["findings"][0]["evidence"]["by_counters"],
            by_counters
        );
        assert_mentions(
            doctor["findings"][0]["summary"].as_str().unwrap(),
            &["inet t c"],
        );
    }
}

#[test]
fn a_shaped_qdisc_is_found() {
    let Some(bed) = Bed::new() else { return };
    let _server = Server::start_in(&bed.server, "--workers 1");
    bed.client
        .must("tc qdisc add dev eth0 root tbf rate 1mbit burst 1600 limit 1600");
    let (doctor, run) = diagnose(&bed.client, || send(&bed, 2000));
    assert_only_loss(
        &doctor,
        "qdisc-drop",
        "qdisc",
        number(&run["counts"]["send_errors"]),
    );
}

/// A cgroup with a tenth of a CPU.
pub struct Quota(pub PathBuf);

impl Quota {
    pub fn new() -> Option<Self> {
        let attempt = |(root, file, quota): (&str, &str, &str)| {
            let path = PathBuf::from(root).join(format!("shortwire-test-{}", std::process::id()));
            let made = path
                .parent()?
                .join("cgroup.procs")
                .exists()
                .then(|| fs::create_dir(&path).ok().map(|()| Self(path)))??;
            fs::write(made.0.join(file), quota).ok().map(|()| made)
        };
        let made = [
            ("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "10000"),
            ("/sys/fs/cgroup", "cpu.max", "10000 100000"),
        ]
        .into_iter()
        .find_map(attempt);
        if made.is_none() {
            skip("no cgroup with a CPU quota can be made");
        }
        made
    }

    /// In microseconds of each 100 ms. `None` lifts it.
    pub fn set(&self, quota: Option<u64>) {
        let (file, lifted) = if self.0.join("cpu.max").exists() {
            ("cpu.max", "max")
        } else {
            ("cpu.cfs_quota_us", "-1")
        };
        let text = quota.map_or(lifted.into(), |quota| quota.to_string());
        fs::write(self.0.join(file), text).unwrap();
    }

    fn throttled_periods(&self) -> u64 {
        let stat = fs::read_to_string(self.0.join("cpu.stat")).unwrap();
        stat.lines()
            .find_map(|line| line.strip_prefix("nr_throttled ")?.parse().ok())
            .unwrap()
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn a_throttled_cgroup_is_found() {
    let Some((quota, bed)) = Bed::new().and_then(|bed| Some((Quota::new()?, bed))) else {
        return;
    };
    let server = Server::start_in(&bed.server, "--workers 1 --work 200us");
    fs::write(
        quota.0.join("cgroup.procs"),
        server.process.pid().to_string(),
    )
    .unwrap();
    let (doctor, _) = diagnose(&bed.server, || {
        run_in(&bed.client, &format!("ping {SERVER_IP} --duration 1s"))
    });
    assert_problems(&doctor, &["cgroup-throttled"]);
    let throttled = number(&doctor["findings"][0]["evidence"]["throttled_periods"]);
    assert!(throttled >= 5 && throttled.abs_diff(quota.throttled_periods()) <= 1);
}

#[test]
fn a_containers_veth_is_followed_out_to_the_host() {
    let Some(bed) = Bed::with_queues(2) else {
        return;
    };
    // The client's namespace plays the host, and the server's its container.
    let _server = Server::start_in(&bed.server, "--workers 1");
    bed.client.must(
        "sh -ec 'ip link add unrelated type bridge; tc qdisc add dev eth0 root tbf rate 1mbit \
         burst 1600 limit 1600'",
    );
    bed.server
        .must("sh -c 'echo 1 > /sys/class/net/eth0/queues/rx-1/rps_cpus'");
    let snapshot = run_in(
        &bed.client,
        &format!("snapshot --pid {} --interface eth0", bed.server.pid()),
    );
    let (inner, outer) = (
        snapshot["nics"].as_array().unwrap(),
        snapshot["outer"]["nics"].as_array().unwrap(),
    );
    assert_eq!(
        (
            inner.len(),
            outer.len(),
            &inner[0]["queues"][1]["rps_cpus"],
            &outer[0]["qdiscs"][0]["kind"]
        ),
        (1, 1, &"0".into(), &"tbf".into())
    );
    let mut doctor = bed.client.spawn(&format!(
        "{SHORTWIRE} doctor --json --duration 60s --pid {}",
        bed.server.pid()
    ));
    doctor.wait_for_output("sampling");
    let dropped = number(&send(&bed, 1000)["counts"]["send_errors"]);
    let doctor = doctor.interrupt().json();
    assert_only_loss(&doctor, "qdisc-drop", "qdisc", dropped);
    assert_eq!(doctor["findings"][0]["is_outer"], true);
}

#[test]
fn monitoring_gets_an_exit_status_and_valid_metrics() {
    let Some(bed) = Bed::new().filter(|_| require(&["promtool"])) else {
        return;
    };
    bed.server.must(r#"ip link add 'a"b\{' type bridge"#);
    let _flood = bed.client.spawn(&format!(
        "sh -c 'for n in $(seq 400); do echo | socat -u - UDP:{SERVER_IP}:9,bind={CLIENT_IP}; \
         sleep 0.01; done'"
    ));
    let metrics = tempfile::NamedTempFile::new().unwrap();
    let doctor = |args: &str| {
        bed.server.run(&format!(
            "{SHORTWIRE} doctor --duration 500ms --prometheus {} {args}",
            metrics.path().display()
        ))
    };
    doctor("--fail-if 'lost.qdisc>0' --profile").expect_status(0);
    assert_mentions(
        &doctor("--fail-if 'lost.no_listener>0'")
            .expect_status(3)
            .stderr,
        &["lost.no_listener is"],
    );
    assert_mentions(
        &doctor("--fail-if 'rtt.p99>1ms'").expect_status(2).stderr,
        &["counts.problems"],
    );
    assert_mentions(
        &doctor("--interface eth9").expect_status(2).stderr,
        &["eth0"],
    );
    assert_mentions(
        &fs::read_to_string(metrics.path()).unwrap(),
        &[
            "shortwire_finding{id=\"no-listener\"",
            r#"interface="a\"b\\{""#,
        ],
    );
    Process::spawn(&format!(
        "sh -c 'promtool check metrics < {}'",
        metrics.path().display()
    ))
    .finish()
    .expect_status(0);
}

#[test]
fn a_nic_that_vanishes_is_a_note() {
    let Some(bed) = Bed::new() else { return };
    let (doctor, _) = diagnose(&bed.server, || bed.server.must("ip link delete eth0"));
    assert_problems(&doctor, &[]);
    assert_mentions(doctor["notes"][0].as_str().unwrap(), &["eth0"]);
}

#[test]
fn without_root_what_cant_be_seen_is_skipped_and_not_passed() {
    let (as_nobody, _folder) = unprivileged();
    let mut doctor = Process::spawn(&format!(
        "{as_nobody} doctor --profile --json --duration 60s"
    ));
    doctor.wait_for_output("sampling");
    doctor.signal(Signal::TERM);
    let doctor = doctor.finish().expect_status(0).json();
    let skipped = doctor["checks_skipped"]
        .as_array()
        .unwrap()
        .iter()
        .find(|skipped| skipped["id"] == "firewall-drop")
        .unwrap();
    assert!(
        skipped["reason"].as_str().unwrap().contains("root")
            && doctor["lost"]["firewall"].is_null(),
        "{skipped}"
    );
    assert!(
        !doctor["checks_passed"]
            .as_array()
            .unwrap()
            .contains(&"firewall-drop".into())
    );
}
