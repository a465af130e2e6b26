//! Who is compared with whom.

use shortwire_testbed::{DnsProgram, is_installed};

use crate::contestant::{Contestant, Metric};

pub struct Section {
    pub title: &'static str,
    pub metric: Metric,
    pub contestants: Vec<Contestant>,
}

impl Section {
    /// Enters each of the contestants' floors once, after them all.
    pub fn add_floors(&mut self) {
        let floors: Vec<_> = self
            .contestants
            .iter()
            .filter_map(|contestant| contestant.floor.clone())
            .collect();
        for floor in floors {
            if self.place_of(&floor).is_none() {
                self.contestants.push(*floor);
            }
        }
    }

    pub fn place_of(&self, wanted: &Contestant) -> Option<usize> {
        self.contestants
            .iter()
            .position(|contestant| contestant.name == wanted.name)
    }
}

fn netperf(test: &str, options: &str, size: usize) -> Option<Contestant> {
    if !is_installed("netperf") || !is_installed("netserver") {
        return None;
    }
    Some(Contestant::netperf(test, options, size))
}

/// The same flags at both ends.
fn ours(name: &str, client: &str, both: &str) -> Contestant {
    Contestant::shortwire(name, &format!("{client} {both}"), both)
}

fn round_trip(
    title: &'static str,
    transport: &str,
    netperf_test: &str,
    others: Vec<Contestant>,
) -> Section {
    let sockets = [if transport.is_empty() { "udp" } else { "tcp" }; 2];
    let mut contestants = vec![
        Contestant {
            is_reference: false,
            ..Contestant::sockperf(transport, "", 32).above_round_trip(sockets, "block")
        },
        ours("blocking", "ping", transport).above_round_trip(sockets, "block"),
        Contestant::sockperf(&format!("{transport} --nonblocked"), "", 32)
            .above_round_trip(sockets, "spin"),
        ours("spinning", "ping", &format!("{transport} --spin")).above_round_trip(sockets, "spin"),
    ];
    contestants.extend(others);
    contestants.extend(netperf(netperf_test, "", 32));
    Section {
        title,
        metric: Metric::RoundTrip,
        contestants,
    }
}

fn udp_round_trip() -> Section {
    let mut others = vec![
        Contestant::shortwire(
            "spinning, `--peer-socket off`",
            "ping --spin",
            "--spin --peer-socket off",
        )
        .above_round_trip(["udp"; 2], "spin"),
    ];
    for (io, floor) in [
        ("io-uring", "udp"),
        ("af-packet", "af-packet"),
        ("af-xdp", "af-xdp"),
    ] {
        let name = format!("`{io}`, spinning");
        others.push(
            ours(&name, "ping", &format!("--spin --io {io}")).above_round_trip([floor; 2], "spin"),
        );
    }
    others.push(
        Contestant::shortwire("`af-xdp` to `xdp`", "ping --spin --io af-xdp", "--io xdp")
            .above_round_trip(["af-xdp", "xdp"], "spin"),
    );
    round_trip("UDP round trip, 32 bytes", "", "UDP_RR", others)
}

fn tcp_round_trip() -> Section {
    let system = ours(
        "spinning, `--congestion system`",
        "ping",
        "--tcp --spin --congestion system",
    )
    .above_round_trip(["tcp"; 2], "spin");
    round_trip("TCP round trip, 32 bytes", "--tcp", "TCP_RR", vec![system])
}

fn show_flows(count: usize) -> String {
    match count {
        1 => "1 flow".into(),
        _ => format!("{count} flows"),
    }
}

fn transactions() -> Section {
    let sockperf = |burst| {
        Contestant::sockperf("--nonblocked", &format!("--burst {burst}"), 100)
            .below_rate(["udp"; 2], 1)
    };
    let spinning = |io: &str, flows: usize| {
        let name = format!("`{io}`, {}", show_flows(flows));
        let (datapaths, sockets) = match (io, flows) {
            ("af-packet", _) => (["af-packet"; 2], 1),
            ("af-xdp", _) => (["af-xdp-native", "af-xdp"], 1),
            ("mmsg" | "io-uring", 1) => (["udp-trains"; 2], 1),
            _ => (["udp"; 2], flows),
        };
        ours(
            &name,
            &format!("load --size 100 --flows {flows}"),
            &format!("--spin --io {io}"),
        )
        .below_rate(datapaths, sockets)
    };
    let to_xdp = |flows: usize| {
        let client = format!("load --size 100 --spin --io af-xdp --flows {flows}");
        let name = format!("`af-xdp` to `xdp`, threaded NAPI, {}", show_flows(flows));
        Contestant {
            threaded_napi: true,
            ..Contestant::shortwire(&name, &client, "--io xdp --xdp-mode native")
        }
        .below_rate(["af-xdp-native", "xdp-native"], 1)
    };
    let mut contestants = vec![
        spinning("socket", 1),
        spinning("mmsg", 1),
        sockperf(32),
        spinning("mmsg", 256),
        spinning("auto", 256),
        sockperf(128),
    ];
    for io in ["io-uring", "af-packet", "af-xdp"] {
        contestants.extend([spinning(io, 1), spinning(io, 256)]);
    }
    contestants.extend([to_xdp(1), to_xdp(256)]);
    contestants.push(Contestant {
        threaded_napi: true,
        name: "sockperf, threaded NAPI".into(),
        floor: None,
        ..sockperf(128)
    });
    contestants.extend(netperf("UDP_RR", "-b 64", 100));
    Section {
        title: "UDP transactions, 100 bytes",
        metric: Metric::Transactions,
        contestants,
    }
}

fn dns() -> Section {
    let contestants = vec![
        Contestant::dns("NSD, one worker", DnsProgram::Nsd),
        Contestant::dns_example("mmsg"),
        Contestant::dns_example("af-xdp").below_rate(["af-xdp"; 2], 1),
    ];
    Section {
        title: "DNS queries, 256 flows",
        metric: Metric::Transactions,
        contestants,
    }
}

pub fn all() -> Vec<Section> {
    vec![udp_round_trip(), tcp_round_trip(), transactions(), dns()]
}
