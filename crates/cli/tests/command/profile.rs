//! `profile` against planted work.

use std::fs;

use serde_json::Value;
use shortwire_testbed::{Bed, SERVER_IP, require};

use crate::support::*;

fn share(profile: &Value, name: &str) -> f64 {
    let groups = profile["groups"].as_array().unwrap();
    groups
        .iter()
        .find(|group| group["name"] == name)
        .map_or(0.0, |group| group["share"].as_f64().unwrap())
}

#[test]
fn many_firewall_rules_show_as_netfilter_time() {
    let Some(bed) = Bed::new().filter(|_| require(&["nft"])) else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let [rules, svg, folded] =
        ["rules", "flame.svg", "folded"].map(|name| folder.path().join(name).display().to_string());
    let server = Server::start_in(&bed.server, "--workers 1");
    let mut load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP} --flows 64 --window 64 --duration 60s"
    ));
    load.wait_for_progress();
    let before = run("profile --duration 1s");
    assert!(
        share(&before, "netfilter") < 0.05 && share(&before, "network_stack") > 0.05,
        "{}",
        before["groups"]
    );

    let lines: String = (1..3000)
        .map(|port| format!("udp sport {port} ip ttl 3 drop\n"))
        .collect();
    fs::write(
        &rules,
        format!("table inet t {{\nchain c {{\ntype filter hook input priority 0\n{lines}}}\n}}\n"),
    )
    .unwrap();
    bed.server.must(&format!("nft -f {rules}"));
    let after = run(&format!(
        "profile --duration 1s --svg {svg} --folded {folded}"
    ));
    assert!(
        after["groups"][0]["name"] == "netfilter" && share(&after, "netfilter") > 0.4,
        "{}",
        after["groups"]
    );
    assert_mentions(&fs::read_to_string(svg).unwrap(), &["<svg", "nft_do_chain"]);
    let folded = fs::read_to_string(folded).unwrap();
    let counted: u64 = folded
        .lines()
        .map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap())
        .sum();
    assert_eq!(counted, number(&after["samples"]));

    // On veth the client's CPU runs the server's rules, so the server's own process has none of
    // them.
    let alone = run(&format!(
        "profile --duration 1s --pid {}",
        server.process.pid()
    ));
    assert!(
        share(&alone, "netfilter") < 0.2
            && number(&alone["transactions"]) > 1000
            && alone["cpu_ns_per_transaction"].is_f64(),
        "{alone}"
    );
}

#[test]
fn some_cpus_give_no_figures_per_transaction() {
    let (Some(bed), Some([cpu, _])) = (Bed::new(), two_cpus()) else {
        return;
    };
    let _server = Server::start_in(&bed.server, "--workers 1");
    let _load = bed
        .client
        .spawn(&format!("{SHORTWIRE} load {SERVER_IP} --rate 20k"));
    let profile = run_in(
        &bed.server,
        &format!("profile --cpus {cpu} --duration 500ms"),
    );
    assert!(number(&profile["transactions"]) > 0 && profile["cpu_ns_per_transaction"].is_null());
}
