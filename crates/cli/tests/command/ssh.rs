//! `--ssh` and `--generators`, through a real sshd between namespaces.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::Value;
use shortwire_testbed::{
    Bed, CLIENT_IP, Finished, Host, Nsd, Process, SERVER_IP, Signal, Sshd, require, wait_for,
};

use crate::support::*;

/// The aliases `far` and `near` are the server's and the client's namespace.
pub struct Hosts {
    pub sshd: Sshd,
    pub bed: Bed,
}

impl Hosts {
    fn bare() -> Option<Self> {
        let bed = require(&["ssh", "sshd"]).then(Bed::new)??;
        Some(Self {
            sshd: Sshd::start(&[
                ("far", &bed.server, SERVER_IP),
                ("near", &bed.client, CLIENT_IP),
            ]),
            bed,
        })
    }

    pub fn new() -> Option<Self> {
        Self::bare()
            .inspect(|hosts| symlink(SHORTWIRE, hosts.sshd.bin().join("shortwire")).unwrap())
    }

    pub fn spawn(&self, args: &str) -> Process {
        self.bed.client.spawn(&format!(
            "env SHORTWIRE_SSH='{}' {SHORTWIRE} {args}",
            self.sshd.command()
        ))
    }

    fn finish(&self, args: &str) -> Finished {
        self.spawn(args).finish()
    }

    #[track_caller]
    pub fn run(&self, args: &str) -> Value {
        self.finish(&format!("{args} --json"))
            .expect_status(0)
            .json()
    }
}

/// The agents in a host's namespace.
pub fn agents(host: &Host) -> Vec<String> {
    let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let pids = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let is_agent = |pid: &str| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.ends_with(b"\0agent\0"))
    };
    pids.filter(|pid| is_agent(pid) && namespace(pid) == namespace(&host.pid().to_string()))
        .collect()
}

fn await_no_agents(host: &Host) {
    wait_for("the agent to end", || agents(host).is_empty().then_some(()));
}

#[test]
fn ssh_starts_the_server_and_brings_back_that_sides_counters() {
    let Some(hosts) = Hosts::new() else { return };
    assert_all_answered(
        &hosts.run(&format!(
            "ping [{}]:7 --ssh far --tcp --count 100",
            shortwire_testbed::SERVER_IPV6
        )),
        100,
    );
    hosts.bed.server.must(
        "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule \
         ip t c udp dport 4321 numgen inc mod 100 == 50 counter drop'",
    );
    let run = hosts.run(
        "load --ssh far --rate 10k --count 1000 --warmup 0 --timeout 100ms --server-args '--work \
         10us --workers 1'",
    );
    assert_counts(&run, &[("sent", 1000), ("received", 990), ("lost", 10)]);
    let remote = &run["remote"];
    // One more asks for the census.
    assert_eq!(
        [
            &run["server"]["replies"],
            &remote["counters"]["UdpInDatagrams"],
            &remote["lost"]["firewall"]
        ]
        .map(number),
        [991, 991, 10]
    );
    assert!(
        run["server"]["setup"]["work_ns"] == 10_000
            && remote["snapshot"]["nics"].is_array()
            && has_finding(remote, "firewall-drop")
    );
    assert!(agents(&hosts.bed.server).is_empty());
}

#[test]
fn explain_has_each_hosts_stages_and_the_network_as_the_remainder() {
    let Some(hosts) = two_cpus().and_then(|_| Hosts::new()) else {
        return;
    };
    let [client, server] = two_cpus().unwrap();
    let explained = planted_in(("typical_ns", "server", "application"), 1_000_000, || {
        hosts.run(&format!(
            "explain --ssh far --cpus {client} --count 600 --server-args '--cpus {server} --work \
             1ms'"
        ))
    });
    assert!(
        number(&stage(&explained, "server", "wakeup")["typical_ns"]) > 0
            && stage(&explained, "network", "network").is_object()
    );
    let rtt_ns = number(&explained["rtt_ns"]["p50"]);
    assert!(number(&explained["typical_ns"]).abs_diff(rtt_ns) < rtt_ns / 50);
}

#[test]
fn doctor_and_tune_work_on_the_far_host_and_arguments_stay_data() {
    let Some(hosts) = Hosts::new() else { return };
    let (server, canary) = (&hosts.bed.server, hosts.sshd.tmp().join("canary"));
    let _load = hosts.bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP}:9 --rate 1k --duration 1500ms"
    ));
    assert!(has_finding(
        &hosts.run("doctor --ssh far --duration 300ms"),
        "no-listener"
    ));

    let gro = || {
        server
            .must("ethtool -k eth0")
            .contains("generic-receive-offload: on")
    };
    let tune = format!(
        "tune --ssh far --state-dir \"{}/a b'; touch canary; $(touch canary)\"",
        hosts.sshd.tmp().display()
    );
    assert_eq!(
        hosts.run(&format!("{tune} plan --interface eth0 --goal latency"))["kind"],
        "plan"
    );
    hosts.run(&format!("{tune} apply --interface eth0 --set gro=on --yes"));
    assert!(gro() && hosts.run(&format!("{tune} status"))["settings"][0]["state"] == "applied");
    hosts.run(&format!("{tune} revert"));
    assert!(!gro());

    let trap = format!("'$(touch {})'", canary.display());
    assert_mentions(
        &hosts
            .finish(&format!("doctor --ssh far --interface {trap}"))
            .stderr,
        &["on far: ", "$(touch"],
    );
    assert_mentions(
        &hosts
            .finish(&format!("ping --ssh far --ssh-path {trap}"))
            .expect_status(1)
            .stderr,
        &["far has no"],
    );
    hosts
        .finish(&format!("ping {SERVER_IP} --ssh=-oProxyCommand={trap}"))
        .expect_status(2);
    assert!(!canary.exists() && !hosts.sshd.tmp().join("../canary").exists());
}

#[test]
fn a_host_without_shortwire_or_with_another_version_is_named_and_gets_a_copy() {
    let Some(hosts) = Hosts::bare() else { return };
    let ping = "ping --ssh far --count 10";
    assert_mentions(
        &hosts
            .finish(&format!("{ping} --ssh-path shortwire-absent"))
            .expect_status(1)
            .stderr,
        &["far has no", "--ssh-copy"],
    );
    let other = hosts.sshd.bin().join("shortwire");
    fs::write(
        &other,
        "#!/bin/sh\n\
         echo Welcome\n\
         echo '{\"agent_protocol\":99,\"shortwire\":\"9.8.7\"}'\n\
         exec cat\n",
    )
    .unwrap();
    fs::set_permissions(&other, fs::Permissions::from_mode(0o755)).unwrap();
    assert_mentions(
        &hosts.finish(ping).expect_status(1).stderr,
        &[
            "9.8.7",
            "version 99",
            env!("CARGO_PKG_VERSION"),
            "version 2",
        ],
    );

    assert_all_answered(&hosts.run(&format!("{ping} --ssh-copy")), 10);
    assert!(
        agents(&hosts.bed.server).is_empty()
            && fs::read_dir(hosts.sshd.tmp()).unwrap().next().is_none()
    );
    assert_mentions(
        &hosts
            .finish("ping --ssh 198.18.9.9")
            .expect_status(1)
            .stderr,
        &["could not reach 198.18.9.9", "unreachable"],
    );
}

#[test]
fn ssh_sudo_starts_the_agent_through_sudo_and_a_refusal_is_quoted() {
    let Some(hosts) = Hosts::new() else { return };
    let (sudo, log) = (hosts.sshd.bin().join("sudo"), hosts.sshd.bin().join("log"));
    let stand_in = |script: &str| {
        fs::write(&sudo, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&sudo, fs::Permissions::from_mode(0o755)).unwrap();
    };
    for copy in ["", "--ssh-copy"] {
        let ping = format!("ping --ssh far --ssh-sudo --count 10 {copy}");
        stand_in(&format!(
            "printf '%s\\n' \"$*\" >{}; shift; exec \"$@\"",
            log.display()
        ));
        assert_all_answered(&hosts.run(&ping), 10);
        let arguments = fs::read_to_string(&log).unwrap();
        assert!(
            arguments.starts_with("-n /") && arguments.ends_with("/shortwire agent\n"),
            "{arguments}"
        );

        stand_in("echo 'sudo: a password is required' >&2; exit 1");
        assert_mentions(
            &hosts.finish(&ping).expect_status(1).stderr,
            &["far", "a password is required", "NOPASSWD"],
        );
    }
}

#[test]
fn the_far_side_ends_however_the_client_or_the_connection_does() {
    let Some(hosts) = Hosts::new() else { return };
    let start = || {
        let mut client = hosts.spawn("ping --ssh far --duration 50s --interval 1ms --json");
        client.wait_for_progress();
        assert_eq!(agents(&hosts.bed.server).len(), 1);
        client
    };
    assert!(number(&start().interrupt().expect_status(0).json()["server"]["replies"]) > 500);
    await_no_agents(&hosts.bed.server);
    start().signal(Signal::KILL);
    await_no_agents(&hosts.bed.server);

    // Neither end hears of this cut.
    let client = start();
    hosts.bed.server.must(
        "nft 'add table ip t; add chain ip t in { type filter hook input priority 0; }; add chain \
         ip t out { type filter hook output priority 0; }; add rule ip t in tcp dport 22 drop; \
         add rule ip t out tcp sport 22 drop'",
    );
    let cut = client.finish().expect_status(1);
    assert_mentions(&cut.stderr, &["connection to far"]);
    assert!(
        number(&cut.json()["counts"]["received"]) > 500
            && number(&cut.json()["duration_ns"]) < 20_000_000_000
    );
    await_no_agents(&hosts.bed.server);
    assert!(hosts.bed.server.must("ss -Huln").is_empty());
}

#[test]
fn two_generators_merge_exactly_and_a_dead_one_is_named() {
    let Some(hosts) = Hosts::new() else { return };
    let run = hosts.run(
        "load --ssh far --generators near,far --rate 4k --count 2001 --warmup 0 --percentiles \
         0,100",
    );
    assert_all_answered(&run, 2001);
    let parts = run["generators"].as_array().unwrap();
    let of = |field: &str| [0, 1].map(|part| number(&parts[part]["rtt_ns"][field]));
    assert_eq!(
        [
            &parts[0]["counts"]["sent"],
            &parts[1]["counts"]["sent"],
            &run["server"]["replies"]
        ]
        .map(number),
        [1001, 1000, 2001]
    );
    assert_eq!(
        ["min", "max", "p100"].map(|field| number(&run["rtt_ns"][field])),
        [
            of("min")[0].min(of("min")[1]),
            of("max")[0].max(of("max")[1]),
            of("max")[0].max(of("max")[1])
        ]
    );
    assert!(
        ((1001 * of("mean")[0] + 1000 * of("mean")[1]) / 2001)
            .abs_diff(number(&run["rtt_ns"]["mean"]))
            <= 1
    );
    assert!(run["partial"] == false && run["setup"]["rate_per_s"] == 4000.0);

    let refused = hosts
        .finish(&format!(
            "load {SERVER_IP} --tcp --generators near,far --json"
        ))
        .expect_status(1);
    assert!(
        refused.json()["counts"]["sent"] == 0
            && refused.stderr.contains("generator near")
            && refused.stderr.contains("generator far")
    );

    // They take turns through a query file.
    let nsd = Nsd::start(&hosts.bed.server, "");
    let queries = nsd.file(
        "queries",
        &("ns.example.test A\n".repeat(7) + &"no.example.test A\n".repeat(3)),
    );
    let dns = hosts.run(&format!(
        "load {SERVER_IP} --generators near,far --protocol dns --queries {} --count 10",
        queries.display()
    ));
    assert_eq!(
        dns["answers"],
        serde_json::json!({"NOERROR": 7, "NXDOMAIN": 3})
    );

    let _server = Server::start_in(&hosts.bed.server, "");
    let before = hosts.bed.client.protocol_counter("UdpInDatagrams");
    let load = hosts.spawn(&format!(
        "load {SERVER_IP} --generators near,far --rate 2k --duration 2s --json"
    ));
    wait_for("the load", || {
        (hosts.bed.client.protocol_counter("UdpInDatagrams") > before).then_some(())
    });
    hosts
        .bed
        .server
        .must(&format!("kill -9 {}", agents(&hosts.bed.server)[0]));
    let partial = load.finish().expect_status(1);
    assert_mentions(&partial.stderr, &["generator far", "partial"]);
    let run = partial.json();
    assert!(
        run["partial"] == true
            && run["generators"][1]["counts"].is_null()
            && run["counts"] == run["generators"][0]["counts"],
        "{run}"
    );
    [&hosts.bed.client, &hosts.bed.server]
        .into_iter()
        .for_each(await_no_agents);
}

#[test]
fn under_sudo_the_advice_is_about_roots_ssh() {
    let Some(hosts) = Hosts::new() else { return };
    let ssh = hosts.sshd.command();
    for (user, advice) in [
        ("", "--ssh USER@198.18.9.9"),
        ("a@", "`sudo -E ssh a@198.18.9.9 true`"),
    ] {
        let line = format!(
            "env SUDO_USER=a SHORTWIRE_SSH='{ssh}' {SHORTWIRE} ping --ssh {user}198.18.9.9"
        );
        assert_mentions(
            &hosts.bed.client.run(&line).expect_status(1).stderr,
            &[advice],
        );
    }
}
