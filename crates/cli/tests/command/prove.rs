//! `tune prove` keeps only the changes that help.

use std::fs;

use serde_json::json;
use shortwire_testbed::{Bed, SERVER_IP};

use crate::compare::File;
use crate::support::*;

#[test]
fn prove_keeps_the_helpful_change_and_leaves_the_host_as_it_was() {
    let Some(bed) = Bed::new() else { return };
    let file = File::new(
        "q=/sys/class/net/eth0; score=$((1000 + $(od -An -N1 -tu1 /dev/urandom) / 8))\n\
         if ethtool -k eth0 | grep -q 'generic-receive-offload: on'; \
         then score=$((score - 300)); fi\n\
         if [ $(cat $q/napi_defer_hard_irqs) != 0 ]; then score=$((score + 400)); fi\n\
         echo $score",
    );
    let changes = [("gro", "on"), ("rps", "0"), ("defer-irqs", "2")]
        .map(|(key, value)| json!({"key": key, "value": value}));
    let plan = json!({
        "kind": "plan",
        "version": 1,
        "interface": "eth0",
        "goal": "latency",
        "changes": changes,
    });
    fs::write(file.path("plan.json"), plan.to_string()).unwrap();
    let tune = format!("tune --state-dir {}", file.path("state"));
    let state = || {
        bed.server.must(
            "sh -c 'ethtool -k eth0; cat /sys/class/net/eth0/napi_defer_hard_irqs \
                 /sys/class/net/eth0/queues/rx-0/rps_cpus'",
        )
    };
    let before = state();
    let [plan, workload, out] =
        ["plan.json", "experiment.toml", "proven.json"].map(|name| file.path(name));
    let proven = run_in(
        &bed.server,
        &format!("{tune} prove {plan} --workload 'sh {workload}' --out {out}"),
    );
    let [kept] = &proven["changes"].as_array().unwrap()[..] else {
        panic!("{proven}")
    };
    assert!(
        kept["key"] == "gro"
            && (0.65..0.76).contains(&kept["evidence"]["alone"]["ratio"].as_f64().unwrap()),
        "{kept}"
    );
    assert!(
        proven["skipped"][1]["key"] == "defer-irqs"
            && proven["skipped"][1]["evidence"]["alone"]["verdict"] == "worse",
        "{proven}"
    );
    assert!(
        state() == before
            && run_in(&bed.server, &format!("{tune} status"))["settings"] == json!([])
    );
    run_in(&bed.server, &format!("{tune} apply {out} --yes"));
    assert!(has_gro(&bed.server));
}

#[test]
fn prove_on_a_server_that_drops_asks_for_the_metric_that_shows_it() {
    despite_steal(|| {
        let Some(bed) = Bed::new() else { return };
        let _server = Server::start_in(&bed.server, "--workers 1");
        bed.server.must(
            "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; add \
             rule ip t c udp dport 4321 numgen inc mod 4 == 0 drop'",
        );
        let _users = bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --rate 2k --duration 60s"
        ));
        let file = File::new("");
        let prove = format!(
            "tune prove {}/tests/samples/1/plan.json --state-dir {} --rounds 3 --workload \
             'explain --port 4321 --duration 200ms --timeout 50ms'",
            env!("CARGO_MANIFEST_DIR"),
            file.path("state")
        );
        let refused = bed
            .server
            .run(&format!("{SHORTWIRE} {prove}"))
            .expect_status(1);
        assert_mentions(
            &refused.stderr,
            &["of the requests failed", "--metric failure"],
        );
        let proven = run_in(&bed.server, &format!("{prove} --metric failure"));
        let failure = proven["proof"]["variants"][0]["value"].as_f64().unwrap();
        assert_timing!((0.23..0.27).contains(&failure), "{failure}");
    });
}
