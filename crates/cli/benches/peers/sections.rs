//! Who is compared with whom.

use shortwire_testbed::is_installed;

use crate::contestant::{Contestant, Metric};

pub struct Section {
    pub title: &'static str,
    pub metric: Metric,
    pub contestants: Vec<Contestant>,
}

fn netperf(test: &str, options: &str, size: usize) -> Option<Contestant> {
    (is_installed("netperf") && is_installed("netserver")).then(|| Contestant::netperf(test, options, size))
}

fn round_trip(title: &'static str, transport: &str, netperf_test: &str) -> Section {
    let ours = |name, flags| {
        Contestant::shortwire(name, &format!("ping {transport} {flags}"), &format!("{transport} {flags}"))
    };
    let mut contestants = vec![
        Contestant::sockperf(&format!("{transport} --nonblocked"), "", 32),
        ours("spinning", "--spin"),
        ours("blocking", ""),
    ];
    if !transport.is_empty() {
        contestants.push(ours("spinning, `--congestion system`", "--spin --congestion system"));
    }
    contestants.push(Contestant { is_reference: false, ..Contestant::sockperf(transport, "", 32) });
    contestants.extend(netperf(netperf_test, "", 32));
    Section { title, metric: Metric::RoundTrip, contestants }
}

fn throughput() -> Section {
    let ours = |name, client, both| {
        Contestant::shortwire(
            name,
            &format!("load --size 100 --spin {client} {both}"),
            &format!("--spin {both}"),
        )
    };
    let mut contestants = Vec::from(
        [16, 64, 192].map(|burst| Contestant::sockperf("--nonblocked", &format!("--burst {burst}"), 100)),
    );
    contestants.extend([
        ours("`mmsg`, 1 flow", "", "--io mmsg"),
        ours("`mmsg`, 1 flow, no GSO", "", "--io mmsg --gso off"),
        ours("`mmsg`, 256 flows", "--flows 256", "--io mmsg"),
        ours("`socket`, 1 flow", "", "--io socket"),
    ]);
    contestants.extend(netperf("UDP_RR", "-b 64", 100));
    Section { title: "UDP transactions, 100 bytes", metric: Metric::Transactions, contestants }
}

pub fn all() -> Vec<Section> {
    vec![
        round_trip("UDP round trip, 32 bytes", "", "UDP_RR"),
        round_trip("TCP round trip, 32 bytes", "--tcp", "TCP_RR"),
        throughput(),
    ]
}
