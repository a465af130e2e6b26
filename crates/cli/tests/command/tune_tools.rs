//! `tune` and `steer` together with other programs: nftables, systemd, Ansible and NSD.

use std::fs;

use serde_json::Value;
use shortwire_testbed::{Nsd, Process, SERVER_IP, require};

use crate::support::*;
use crate::tune::Lab;

#[test]
fn a_bypassed_port_gets_no_conntrack_entry() {
    let Some(lab) = Lab::new().filter(|_| require(&["nft"])) else {
        return;
    };
    let _server = Server::start_in(&lab.bed.server, "--workers 1");
    lab.bed.server.must(
        "nft 'table inet t { chain c { type filter hook input priority 0; ct state new accept; }; \
         }'",
    );
    let (original, entries) = (lab.bed.server.must("nft list ruleset"), || {
        run_in(
            &lab.bed.client,
            &format!("load {SERVER_IP} --flows 50 --count 200"),
        );
        lab.bed
            .server
            .must("sysctl -n net.netfilter.nf_conntrack_count")
            .trim()
            .to_owned()
    });
    lab.json("apply --yes --set notrack.4321=on --allow conntrack-bypass");
    assert_mentions(
        &lab.bed.server.must("nft list ruleset"),
        &["udp dport 4321 notrack", "udp sport 4321 notrack"],
    );
    assert_eq!(entries(), "0");
    let applied = lab.bed.server.must("nft list ruleset");
    lab.json("revert");
    assert_eq!(
        (lab.bed.server.must("nft list ruleset"), entries()),
        (original, "50".into())
    );

    let file = lab.state.path().join("plan");
    let mut plan = lab.json("plan --interface eth0 --goal latency");
    plan["changes"] = serde_json::json!([{"key": "notrack.4321", "value": "on"}]);
    plan["allow"] = serde_json::json!(["conntrack-bypass"]);
    fs::write(&file, plan.to_string()).unwrap();
    let script = lab
        .tune(&format!("export {} --format shell", file.display()))
        .expect_status(0)
        .stdout;
    fs::write(&file, script).unwrap();
    lab.bed.server.must(&format!("sh {}", file.display()));
    assert_eq!(lab.bed.server.must("nft list ruleset"), applied);
}

#[test]
fn systemd_accepts_the_unit_and_the_playbook_changes_nothing_twice() {
    let Some(lab) =
        Lab::new().filter(|_| require(&["systemd-analyze", "ansible-playbook", "shellcheck"]))
    else {
        return;
    };
    let (state, original) = (lab.state.path().display(), lab.dump());
    lab.tune(&format!(
        "plan --interface eth0 --goal throughput --out '{state}/a 100% plan'"
    ))
    .expect_status(0);
    for (format, file, checker) in [
        ("systemd", "tuned.service", "systemd-analyze verify"),
        ("shell", "tune.sh", "shellcheck"),
    ] {
        fs::write(
            lab.state.path().join(file),
            lab.tune(&format!("export '{state}/a 100% plan' --format {format}"))
                .expect_status(0)
                .stdout,
        )
        .unwrap();
        assert!(
            !Process::spawn(&format!("{checker} {state}/{file}"))
                .finish()
                .expect_status(0)
                .stderr
                .contains(file)
        );
    }
    let playbook = concat!(env!("CARGO_MANIFEST_DIR"), "/../../ansible/tune.yml");
    let line = format!(
        "env LC_ALL=C.UTF-8 ansible-playbook -i here, -c local {playbook} -e \
         'ansible_become=false ansible_python_interpreter=/usr/bin/python3 \
         shortwire_program={SHORTWIRE} shortwire_state_dir={state} shortwire_interface=eth0 \
         shortwire_goal=throughput'"
    );
    assert_mentions(&lab.bed.server.must(&line), &["changed=1"]);
    assert_mentions(&lab.bed.server.must(&line), &["changed=0"]);
    lab.json("revert");
    assert_eq!(lab.dump(), original);
}

#[test]
fn steer_gives_each_nsd_worker_its_own_cpus_queries_across_a_reload() {
    let (Some(lab), Some(cpus)) = (Lab::new().filter(|_| require(&["nsd"])), two_cpus()) else {
        return;
    };
    let (bed, state) = (&lab.bed, lab.state.path().display());
    let nsd = Nsd::start_with(
        &bed.server,
        "",
        53,
        "www A 192.0.2.1",
        "server-count: 2\n reuseport: yes",
    );
    let queries = nsd.file("queries", "www.example.test A\n");
    let load = |cpu: usize, count: u64| {
        bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --protocol dns --queries {} --flows 64 --rate 2k \
             --count {count} --warmup 0 --cpus {cpu} --json",
            queries.display()
        ))
    };
    // On veth a query arrives on the CPU that sent it.
    let sockets_reached_from = |cpu: usize| {
        let mut explain = bed
            .server
            .spawn(&format!("{SHORTWIRE} explain --port 53 --json"));
        explain.wait_for_output("watching");
        assert_all_answered(&load(cpu, 256).finish().json(), 256);
        explain.interrupt().json()["port"]["sockets"]
            .as_array()
            .unwrap()
            .iter()
            .map(|socket| socket["inode"].clone())
            .collect::<Vec<_>>()
    };
    let steer = |flags: &str| {
        run_in(
            &bed.server,
            &format!("steer --port 53 --state-dir {state} {flags}"),
        )
    };
    let background = load(cpus[0], 4000);
    assert_eq!(steer("")["replaced_program"], false);
    let steered = steer("--pin");
    assert!(
        lab.json("status")["settings"]
            .as_array()
            .unwrap()
            .iter()
            .all(|setting| setting["state"] == "applied")
    );
    nsd.reload("new A 192.0.2.2");
    assert_all_answered(&background.finish().json(), 4000);
    assert_mentions(&lab.tune("status").stderr, &["Pinning has been erased"]);
    for cpu in cpus {
        let has_it = |socket: &&Value| {
            socket["cpus"]
                .as_str()
                .unwrap()
                .parse::<shortwire_model::cpu_set::CpuSet>()
                .unwrap()
                .contains(cpu)
        };
        assert_eq!(
            sockets_reached_from(cpu),
            [steered["sockets"]
                .as_array()
                .unwrap()
                .iter()
                .find(has_it)
                .unwrap()["inode"]
                .clone()]
        );
    }
    assert_eq!(
        (
            &steer("--undo")["changed"],
            sockets_reached_from(cpus[0]).len()
        ),
        (&true.into(), 2)
    );
    assert_eq!(lab.json("status")["settings"], serde_json::json!([]));
}
