//! `compare`: its verdicts and its built-in experiments.

use std::fs;

use serde_json::{Value, json};
use shortwire_testbed::{
    Bed, E1000E_IP, Guest, Nsd, Process, SERVER_IP, Signal, Sshd, VIRTIO_IP, require, wait_for,
};
use tempfile::TempDir;

use crate::ssh::{Hosts, agents};
use crate::support::*;

/// An experiment's file, in which `FOLDER` stands for a folder of its own.
pub struct File(pub TempDir);

impl File {
    pub fn new(text: &str) -> Self {
        let file = Self(tempfile::tempdir().unwrap());
        fs::write(
            file.path("experiment.toml"),
            text.replace("FOLDER", file.0.path().to_str().unwrap()),
        )
        .unwrap();
        file
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn compare(&self, flags: &str) -> String {
        format!("compare {} {flags}", self.path("experiment.toml"))
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }
}

#[track_caller]
fn variant<'a>(comparison: &'a Value, name: &str) -> &'a Value {
    comparison["variants"]
        .as_array()
        .unwrap()
        .iter()
        .find(|variant| variant["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {comparison}"))
}

#[track_caller]
fn assert_skipped(comparison: &Value, name: &str, reason: &str) {
    let skipped = comparison["skipped"]
        .as_array()
        .unwrap()
        .iter()
        .find(|skipped| skipped["name"] == name);
    assert_mentions(
        skipped.unwrap_or_else(|| panic!("{name} is not in {}", comparison["skipped"]))["reason"]
            .as_str()
            .unwrap(),
        &[reason],
    );
}

#[test]
fn a_planted_delay_is_found_in_its_stage_and_a_lossy_winner_is_flagged() {
    despite_steal(|| {
        if two_cpus().is_none() || !require(&["nft"]) {
            return;
        }
        let file = File::new(
            "rounds = 6\nclient = 'ping --count 200 --warmup 0 --timeout 20ms'\nserver = 'serve \
             --work 300us'\n[[variant]]\nname = 'base'\n[[variant]]\nname = 'slow'\nserver = \
             '--work 900us'\n[[variant]]\nname = 'lossy'\nserver = '--work 0'\nteardown = 'nft \
             flush ruleset'\nsetup = \"nft 'add table ip t; add chain ip t c { type filter hook \
             input priority 0; }; add rule ip t c numgen inc mod 50 == 49 drop'\"",
        );
        let found = run(&file.compare("--lab --stages"));
        let (slow, lossy) = (variant(&found, "slow"), variant(&found, "lossy"));
        assert!(found["variants"][0]["verdict"].is_null(), "{found}");
        assert_eq!(slow["values"].as_array().unwrap().len(), 6, "{found}");
        assert_timing_eq!(slow["verdict"], "worse", "{found}");
        let stages = slow["stages"].as_array().unwrap();
        let work = stages
            .iter()
            .find(|stage| stage["side"] == "server" && stage["name"] == "application")
            .unwrap();
        for difference in [&slow["difference"], &work["difference_ns"]] {
            assert_timing!(
                (540e3..690e3).contains(&difference.as_f64().unwrap()) && work["changed"] == true,
                "{slow}"
            );
        }
        assert_timing_eq!(
            (&lossy["verdict"], &lossy["flags"]),
            (&json!("better"), &json!(["loses_packets", "worsens_tail"]))
        );
    });
}

#[test]
fn the_ladder_finds_spinning_and_bypass_and_never_touches_the_host() {
    despite_steal(|| {
        if two_cpus().is_none() {
            return;
        }
        // As a user would edit it.
        let file = File::new(
            &shortwire("compare --print latency-ladder")
                .stdout
                .replace("200ms --warmup 50ms", "60ms --warmup 20ms"),
        );
        let ladder = run(&file.compare("--lab --rounds 14"));
        for name in ["spinning", "bypass: AF_XDP"] {
            assert_timing!(
                variant(&ladder, name)["verdict"] == "better"
                    && variant(&ladder, name)["step"]["verdict"] == "better",
                "{ladder}"
            );
        }
        assert_eq!(variant(&ladder, "bypass: XDP server")["server_io"], "xdp");
        assert_timing!(
            variant(&ladder, "bypass: unchanged server")["verdict"] == "better",
            "{ladder}"
        );
        assert_skipped(&ladder, "RFS", "never touches");
        assert_skipped(&ladder, "no coalescing", "driver");
        assert_skipped(
            &shortwire("compare tcp-low-latency --lab --json")
                .expect_status(1)
                .json(),
            "on",
            "never touches",
        );
    });
}

#[test]
fn head_of_queue_shows_the_delay_and_its_cure_and_the_other_built_ins_run() {
    despite_steal(|| {
        if two_cpus().is_none() {
            return;
        }
        let queue = run("compare head-of-queue --lab --rounds 4");
        let [bulk, priority] =
            ["behind bulk traffic", "with priority"].map(|name| &variant(&queue, name)["step"]);
        assert_timing!(
            bulk["verdict"] == "worse"
                && bulk["difference"].as_f64() > Some(2e6)
                && priority["verdict"] == "better",
            "{queue}"
        );
        for (name, variants) in [("message-size", 8), ("core-affinity", 3), ("send-cost", 7)] {
            let file = File::new(
                &shortwire(&format!("compare --print {name}"))
                    .stdout
                    .replace("200ms", "10ms")
                    .replace("50ms", "5ms"),
            );
            // One stall can take up the whole of a trial this short.
            let found = run_timed(&file.compare("--lab --rounds 2"));
            let all = found["variants"].as_array().unwrap();
            let measured = all.iter().filter(|variant| variant["value"].is_number());
            assert_timing_eq!(measured.count(), variants, "{found}");
        }
        assert_eq!(
            run("compare --list")["experiments"]
                .as_array()
                .unwrap()
                .len(),
            8
        );
    });
}

#[test]
fn the_experiments_for_real_nics_run_in_the_guest_and_restore_it() {
    let Some(mut guest) = require(&["ssh"])
        .then(|| Guest::boot("6.12", 4, &[SHORTWIRE, "ethtool", "sshd"]))
        .flatten()
    else {
        return;
    };
    let sshd = Sshd::start_in_guest(&mut guest, &[("virtio", VIRTIO_IP), ("e1000e", E1000E_IP)]);
    let state = "ethtool -k eth0; ethtool -n eth0 rx-flow-hash udp4; ethtool -c eth1; ls \
                 /var/lib/shortwire/journal* 2>/dev/null || true\ngrep . /proc/irq/*/smp_affinity \
                 /sys/class/net/eth0/queues/*/xps_cpus /proc/sys/net/ipv4/tcp_low_latency \
                 /proc/sys/net/ipv4/conf/eth0/rp_filter";
    guest.must("echo 1 > /proc/sys/net/ipv4/conf/eth0/rp_filter");
    let before = guest.must(state);
    for (name, host, steps) in [
        (
            "throughput-ladder",
            "virtio",
            &["XPS", "GRO off", "no source validation", "batched calls"][..],
        ),
        ("coalescing", "e1000e", &["64 bytes, 250 us"]),
        ("tcp-low-latency", "virtio", &["on"]),
    ] {
        let shorter = shortwire(&format!("compare --print {name}"))
            .stdout
            .replace("300ms", "30ms")
            .replace("200ms", "30ms")
            .replace("100ms", "5ms")
            .replace("50ms", "5ms");
        let file = File::new(&shorter.replace("--window 512", "--window 32"));
        let flags = format!(
            "--ssh {host} --ssh-command '{}' --rounds 2 --allow no-source-validation --json",
            sshd.command()
        );
        let found = guest
            .outside
            .spawn(&format!("{SHORTWIRE} {}", file.compare(&flags)))
            .finish_undisturbed()
            .expect_status(0)
            .json();
        assert!(
            found["rounds"] == 2
                && steps
                    .iter()
                    .all(|step| variant(&found, step)["value"].is_number()),
            "{found}"
        );
        assert_eq!(guest.must(state), before, "{name}");
    }
}

#[test]
fn an_nsd_beside_a_cpu_hog_is_judged_by_load_and_on_live_traffic() {
    despite_steal(|| {
        let Some(([_, cpu], bed)) =
            two_cpus().zip(require(&["nsd", "dig", "chrt"]).then(Bed::new).flatten())
        else {
            return;
        };
        let (files, _hog) = (
            Nsd::write_files(53, "www A 192.0.2.1", ""),
            Process::spawn(&format!(
                "timeout 100 taskset -c {cpu} sh -c 'while :; do :; done'"
            )),
        );
        let folder = files.path().display();
        fs::write(format!("{folder}/queries"), "www.example.test A").unwrap();
        let start = |launcher: &str| {
            format!(
                "setup = 'taskset -c {cpu} {launcher} nsd -d -c {folder}/nsd.conf & echo $! > \
                 FOLDER/pid'"
            )
        };
        let experiment = |client: &str| {
            File::new(&format!(
                "rounds = 5\nmetric = 'rtt.p90'\nclient = '{client}'\nready = 'dig +time=1 \
                 +tries=1 @{SERVER_IP} ns.example.test'\nteardown = 'kill $(cat FOLDER/pid); echo \
                 $SHORTWIRE_VARIANT >> FOLDER/log'\n[[variant]]\nname = \
                 'batch'\n{}\n[[variant]]\nname = 'real-time'\n{}",
                start("chrt -b 0"),
                start("chrt -f 10"),
            ))
        };
        let load = format!("load --protocol dns --queries {folder}/queries --rate 2k");
        let check = |found: Value, file: &File| {
            assert_eq!(file.read("log").matches("real-time").count(), 5);
            assert!(bed.server.must("ss -Huln").is_empty());
            assert_timing_eq!(variant(&found, "real-time")["verdict"], "better", "{found}");
        };
        // The setup runs where the server is: here through a real sshd.
        let (sshd, file) = (
            Sshd::start(&[("far", &bed.server, SERVER_IP)]),
            experiment(&format!("{load} --duration 300ms --warmup 20ms")),
        );
        check(
            run_in(
                &bed.client,
                &file.compare(&format!(
                    "--ssh far --ssh-path {SHORTWIRE} --ssh-command '{}'",
                    sshd.command()
                )),
            ),
            &file,
        );

        let _users = bed.client.spawn(&format!(
            "dnsperf -s {SERVER_IP} -d {folder}/queries -Q 2000 -q 10000 -t 1 -l 50"
        ));
        let file = experiment("explain --port 53 --duration 300ms --timeout 200ms");
        check(run_in(&bed.server, &file.compare("")), &file);
    });
}

#[test]
fn any_exit_restores_the_experiments_settings_and_no_others() {
    let Some(hosts) = Hosts::new() else { return };
    let (client, server) = (&hosts.bed.client, &hosts.bed.server);
    let file = File::new(
        "command = '[ $SHORTWIRE_ROUND$SHORTWIRE_VARIANT != 3b ] || { echo x > FOLDER/waiting; \
         sleep 50; }; echo score: $SHORTWIRE_ROUND'\nbetter = 'lower'\n[[variant]]\nname = \
         'a'\n[[variant]]\nname = 'b'\nsettings = { gro = 'on' }\nclient_settings = { gro = true \
         }\nsetup = 'sleep 50 & echo $! > FOLDER/left'\nteardown = 'echo >> FOLDER/log'",
    );
    let tune = format!("tune --state-dir {}", file.path("state"));
    run_in(
        server,
        &format!("{tune} apply --interface eth0 --set rps=0 --yes"),
    );
    for signal in [Signal::INT, Signal::KILL] {
        ["waiting", "log"]
            .iter()
            .for_each(|name| fs::write(file.path(name), "").unwrap());
        let compare = hosts.spawn(&file.compare(&format!(
            "--ssh far --json --state-dir {}",
            file.path("state")
        )));
        wait_for("round 3", || {
            (!file.read("waiting").is_empty()).then_some(())
        });
        assert!(has_gro(client) && has_gro(server));
        compare.signal(signal);
        let finished = compare.finish();
        if signal == Signal::INT {
            let kept = finished.expect_status(0).json();
            assert_eq!(
                (&kept["ended"], &variant(&kept, "b")["values"]),
                (&json!("interrupted"), &json!([1.0, 2.0]))
            );
        }
        wait_for("the agents to end", || {
            (agents(client).is_empty() && agents(server).is_empty()).then_some(())
        });
        assert!(!has_gro(client) && !has_gro(server) && file.read("log") == "\n\n\n");
        assert!(
            fs::read(format!("/proc/{}/cmdline", file.read("left").trim()))
                .unwrap_or_default()
                .is_empty()
        );
        let status = run_in(server, &format!("{tune} status"));
        let [only] = &status["settings"].as_array().unwrap()[..] else {
            panic!("{status}")
        };
        assert!(
            only["state"] == "applied" && only["key"] == "rps.0",
            "{status}"
        );
    }
}

#[test]
fn saved_runs_are_compared_with_a_warning() {
    despite_steal(|| {
        let file = File::new("");
        for (name, flags) in [
            ("before", "--server-args '--work 2ms'"),
            ("after", "--io io-uring --server-args '--work 500us'"),
        ] {
            fs::create_dir(file.path(name)).unwrap();
            (0..4).for_each(|index| {
                _ = run(&format!(
                    "ping --lab --count 30 --warmup 0 {flags} --out {}/{index}.json",
                    file.path(name)
                ))
            });
        }
        let finished = shortwire(&format!(
            "compare {} {} --json",
            file.path("before"),
            file.path("after")
        ))
        .expect_status(0);
        let compared = finished.json();
        assert_eq!(compared["interleaved"], false, "{compared}");
        assert_timing_eq!(compared["variants"][1]["verdict"], "better", "{compared}");
        assert_mentions(
            &finished.stderr,
            &["not interleaved", "datapath: io (socket against io-uring)"],
        );
        let single = run(&format!(
            "compare {} {}",
            file.path("before/0.json"),
            file.path("after/0.json")
        ));
        assert_eq!(single["variants"][1]["verdict"], "unclear");
        assert_timing!(
            single["variants"][1]["ratio"].as_f64() < Some(0.6),
            "{single}"
        );
        let mut search: Value = serde_json::from_str(&file.read("before/0.json")).unwrap();
        search["search"] = run_timed(
            "load --lab --find-max --duration 20ms --warmup 0 --server-args '--work 1ms'",
        )["search"]
            .take();
        fs::write(file.path("before/search.json"), search.to_string()).unwrap();
        let mixed = shortwire(&format!(
            "compare {} {}",
            file.path("before"),
            file.path("after")
        ));
        assert_mentions(&mixed.expect_status(2).stderr, &["no repeats"]);
    });
}

#[test]
fn the_runs_of_a_sweep_are_not_taken_for_repeats() {
    let file = File::new("");
    let sweep = file.path("sweep.jsonl");
    run(&format!(
        "ping --lab --sizes 32,1000 --count 5 --warmup 0 --jsonl {sweep}"
    ));
    assert_mentions(
        &shortwire(&format!("compare {sweep} {sweep}"))
            .expect_status(2)
            .stderr,
        &["differ in size or rate"],
    );
}

#[test]
fn only_a_step_that_has_nothing_new_is_said_to_change_nothing() {
    let file = File::new(
        "ladder = true\nrounds = 2\nclient = 'ping --count 5 --warmup 0'\n[[variant]]\nname = \
         'a'\n[[variant]]\nname = 'idle'\nsettings = { defer-irqs = '0' }\n[[variant]]\nname = \
         'larger'\nsettings = { gro = 'off' }\nclient = '--size 100'",
    );
    let notes = run(&file.compare("--lab"))["notes"].to_string();
    assert!(
        notes.contains("idle") && notes.matches("changes nothing").count() == 1,
        "{notes}"
    );
}
