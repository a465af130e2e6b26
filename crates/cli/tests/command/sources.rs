//! Many clients: `--source`, and the default number of flows.

use serde_json::Value;
use shortwire_testbed::{
    Bed, CLIENT_IP, CLIENT_IPV6, Finished, Nsd, SERVER_IP, SERVER_IPV6, require,
};

use crate::support::*;

const PREFIX: &str = "198.19.0.0/16";
const PREFIX_V6: &str = "2001:2:1::/48";

fn routed_bed() -> Option<Bed> {
    let bed = Bed::new()?;
    bed.server.must("ethtool -K eth0 tx off");
    // IPv6 asks for a neighbour from a link-local address, if the packet's source is no
    // interface's.
    bed.client.must("ip address add fe80::1/64 dev eth0 nodad");
    for (prefix, client) in [(PREFIX, CLIENT_IP), (PREFIX_V6, CLIENT_IPV6)] {
        bed.client
            .must(&format!("ip route add local {prefix} dev lo"));
        bed.server
            .must(&format!("ip route add {prefix} via {client}"));
    }
    Some(bed)
}

fn load(bed: &Bed, flags: &str) -> Finished {
    bed.client
        .run(&format!("{SHORTWIRE} load --warmup 0 --json {flags}"))
}

/// The server's firewall keeps a set of the networks that sent it a packet marked `ef`. A probe has
/// no mark.
fn networks_seen(bed: &Bed, run: impl FnOnce()) -> usize {
    bed.server.must(
        "nft 'flush ruleset; table inet t { set v4 { type ipv4_addr; flags dynamic; }; set v6 { \
         type ipv6_addr; flags dynamic; }; chain in { type filter hook input priority 0; th dport \
         4321 ip dscp ef add @v4 { ip saddr & 255.255.255.0 }; th dport 4321 ip6 dscp ef add @v6 \
         { ip6 saddr & ffff:ffff:ffff:ff00:: }; }; }'",
    );
    run();
    let listed: Value = serde_json::from_str(&bed.server.must("nft -j list sets")).unwrap();
    let sets = listed["nftables"].as_array().unwrap().iter();
    sets.filter_map(|set| set["set"]["elem"].as_array())
        .map(Vec::len)
        .sum()
}

#[test]
fn every_datapath_sends_from_the_whole_prefix() {
    let Some(bed) = routed_bed() else { return };
    let _servers = ["", "--tcp"].map(|flags| Server::start_in(&bed.server, flags));
    let paths = [
        "--io socket",
        "--io mmsg",
        "--io io-uring",
        "--io af-packet",
        "--io af-xdp",
        "--tcp",
        "--tcp --connection-per-request",
    ];
    for (target, prefix) in [(SERVER_IP, PREFIX), (SERVER_IPV6, PREFIX_V6)] {
        for path in paths {
            let flags = format!(
                "{target} --source {prefix} --dscp ef --flows 100 --count 1000 --timeout 5s {path}"
            );
            let networks = networks_seen(&bed, || {
                let run = load(&bed, &flags).expect_status(0).json();
                assert_eq!(
                    [
                        &run["counts"]["received"],
                        &run["setup"]["sources"]["addresses"]
                    ],
                    [1000, 100]
                );
            });
            assert_eq!(networks, 100, "{flags}");
        }
    }
}

#[test]
fn a_rate_limit_drops_one_source_and_passes_250_networks() {
    let Some(bed) = routed_bed().filter(|_| require(&["nsd"])) else {
        return;
    };
    let nsd = Nsd::start_with(
        &bed.server,
        "",
        53,
        "www A 192.0.2.1",
        "rrl-ratelimit: 200\n rrl-slip: 0",
    );
    let queries = nsd.file("queries", "www.example.test A\n");
    let flood = format!(
        "{SERVER_IP} --protocol dns --queries {} --rate 4000 --count 4000 --timeout 500ms",
        queries.display()
    );
    let counters = || nsd.counters(&bed.server, ["num.queries", "num.dropped"]);

    let many = despite_steal(|| {
        let before = counters();
        let many = load(&bed, &format!("{flood} --source {PREFIX} --flows 250"))
            .expect_status(0)
            .json();
        assert_timing_eq!(many["counts"]["received"], 4000);
        assert_eq!(
            counters()[0] - before[0],
            4000 + number(&many["setup"]["probes"])
        );
        many
    });
    assert_eq!(many["setup"]["sources"]["addresses"], 250);

    let before = counters();
    let one = load(&bed, &format!("{flood} --source 198.19.7.7")).json();
    let [received, lost] = ["received", "lost"].map(|name| number(&one["counts"][name]));
    // NSD passes twice its limit in a second of the clock, less half of what came in the second
    // before. A flood that begins 400 queries before a new second gets the most.
    assert!(
        received <= 400 + 200 && received + lost == 4000,
        "{}",
        one["counts"]
    );
    assert_eq!(counters()[1] - before[1], lost);
}

#[test]
fn an_address_that_is_not_ours_sends_nothing() {
    let Some(bed) = Bed::new() else { return };
    bed.client.must("ip route add local 198.19.0.0/17 dev lo");
    let before = bed.client.settled_link_counter("tx_packets");
    for path in ["--io mmsg", "--io af-packet", "--io af-xdp", "--tcp"] {
        let refused = load(&bed, &format!("{SERVER_IP} --source {PREFIX} {path}")).expect_status(1);
        assert_mentions(
            &refused.stderr,
            &["198.19.128.", "ip route add local 198.19.0.0/16 dev lo"],
        );
    }
    let refused = load(&bed, &format!("{SERVER_IPV6} --source {PREFIX_V6}")).expect_status(1);
    assert_mentions(
        &refused.stderr,
        &["ip -6 route add local 2001:2:1::/48 dev lo"],
    );
    assert_eq!(bed.client.link_counter("tx_packets"), before);
}

#[test]
fn no_load_is_sent_unless_every_address_gets_its_replies() {
    let Some(bed) = routed_bed() else { return };
    bed.server.must("ip route add blackhole 198.19.255.0/24");
    let [udp, _tcp] = ["", "--tcp"].map(|flags| Server::start_in(&bed.server, flags));
    let start = |path: &str| {
        bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --source {PREFIX} {path}"
        ))
    };
    for client in [start("--io af-packet"), start("--tcp")] {
        let route = format!("ip route add {PREFIX} via {CLIENT_IP}");
        assert_mentions(
            &client.finish().expect_status(1).stderr,
            &["from 198.19.255.", &route],
        );
    }
    assert!(number(&udp.stop()["requests"]) < 270);
}

#[test]
fn the_lab_routes_the_prefix_itself() {
    if Bed::new().is_none() {
        return;
    }
    for prefix in [PREFIX, PREFIX_V6] {
        let run = run(&format!(
            "load --lab --source {prefix} --count 1000 --warmup 0"
        ));
        assert_eq!(
            [&run["counts"]["received"], &run["setup"]["flows"]],
            [1000, 256]
        );
    }
}

#[test]
fn by_default_a_load_reaches_every_worker_of_a_dns_server() {
    let Some(bed) = Bed::new().filter(|_| require(&["nsd"])) else {
        return;
    };
    let nsd = Nsd::start_with(&bed.server, "", 53, "", "server-count: 4\n reuseport: yes");
    let queries = nsd.file("queries", "ns.example.test A\n");
    let flags = format!(
        "{SERVER_IP} --protocol dns --queries {} --count 10000",
        queries.display()
    );
    load(&bed, &flags).expect_status(0);
    let shares = nsd.counters(
        &bed.server,
        [
            "server0.queries",
            "server1.queries",
            "server2.queries",
            "server3.queries",
        ],
    );
    assert!(shares.iter().all(|&share| share > 1000), "{shares:?}");
}
