//! `doctor` balances its books: whatever way the kernel drops a packet, it counts once, under its
//! own cause.

use std::net::{TcpListener, TcpStream, UdpSocket};

use serde_json::Value;
use shortwire_testbed::{Bed, CLIENT_IP, Host, SERVER_IP, require};

use crate::doctor::{assert_only_loss, assert_problems, diagnose};
use crate::lab::unprivileged;
use crate::plants::{Garden, PLANTS, Plant, fire};
use crate::support::*;

fn diagnose_without_root(host: &Host, traffic: impl FnOnce()) -> Value {
    let (as_nobody, _folder) = unprivileged();
    let mut doctor = host.spawn(&format!("{as_nobody} doctor --json --duration 60s"));
    doctor.wait_for_output("sampling");
    traffic();
    doctor.interrupt().expect_status(0).json()
}

fn summary(finding: &Value) -> &str {
    finding["summary"].as_str().unwrap_or_default()
}

/// What is wrong with a diagnosis of `planted` drops, whose largest cause has `id`.
fn complaint(doctor: &Value, planted: u64, id: &str, says: &str) -> Option<String> {
    let (first, lost) = (&doctor["findings"][0], number(&doctor["lost"]["total"]));
    let is_right = lost.abs_diff(planted) <= planted / 20
        && first["id"] == id
        && first["severity"] == "critical"
        && summary(first).contains(says);
    let findings: Vec<&str> = doctor["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(summary)
        .collect();
    (!is_right).then(|| {
        format!(
            "{lost} of {planted} for {id}: {findings:#?}\n{}",
            doctor["kernel_drops"]
        )
    })
}

#[test]
fn each_way_to_drop_a_packet_is_counted_once_and_named() {
    let mut complaints = Vec::new();
    for plant in &PLANTS {
        let Some(garden) = Garden::new() else { return };
        plant.set_up(&garden.bed);
        let (doctor, ()) = diagnose(&garden.bed.server, || plant.fire(&garden.bed, 500));
        complaints.extend(
            complaint(&doctor, 500, plant.id, plant.says)
                .map(|text| format!("{}: {text}", plant.name)),
        );
    }
    assert!(complaints.is_empty(), "{}", complaints.join("\n\n"));
}

fn check_mix(seed: u64, has_root: bool) -> Option<String> {
    let (garden, mut random) = (Garden::new()?, fastrand::Rng::with_seed(seed));
    let mut plants: Vec<&Plant> = PLANTS
        .iter()
        .filter(|plant| has_root || plant.unprivileged_id.is_some())
        .collect();
    random.shuffle(&mut plants);
    plants.truncate(random.usize(3..10));
    // The first is larger than any others together that could share a finding.
    let counts: Vec<u64> = (0..plants.len())
        .map(|rank| {
            if rank == 0 {
                3000
            } else {
                random.u64(150..350)
            }
        })
        .collect();
    plants.iter().for_each(|plant| plant.set_up(&garden.bed));
    let traffic = || {
        garden.send_healthy_traffic(4000);
        plants
            .iter()
            .zip(&counts)
            .for_each(|(plant, &count)| plant.fire(&garden.bed, count));
    };
    let (doctor, id) = match has_root {
        true => (diagnose(&garden.bed.server, traffic).0, plants[0].id),
        false => (
            diagnose_without_root(&garden.bed.server, traffic),
            plants[0].unprivileged_id?,
        ),
    };
    let names: Vec<&str> = plants.iter().map(|plant| plant.name).collect();
    let says = if has_root { plants[0].says } else { "" };
    complaint(&doctor, counts.iter().sum(), id, says)
        .map(|text| format!("{names:?} {counts:?}: {text}"))
}

#[test]
fn mixes_of_drops_add_up_and_the_largest_comes_first() {
    let complaints: Vec<String> = (0..12).filter_map(|seed| check_mix(seed, true)).collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n\n"));
}

#[test]
fn without_root_the_counters_add_up_too() {
    let complaints: Vec<String> = (100..112)
        .filter_map(|seed| check_mix(seed, false))
        .collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n\n"));
}

#[test]
fn routine_drops_and_a_scan_leave_a_healthy_host_quiet() {
    let Some(garden) = Garden::new() else { return };
    let Bed { client, server } = &garden.bed;
    let listener = server.enter(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let routine = || {
        garden.send_healthy_traffic(1000);
        // Multicast that nobody joined, another host's flooded frames, LLDP, and broadcasts to a
        // closed port.
        fire(
            client,
            "frame(udp(5353), to='224.0.0.251', mac='01:00:5e:00:00:fb')",
            300,
        );
        fire(
            client,
            "frame(udp(53), to='198.18.1.50', mac='02:00:00:00:00:50')",
            300,
        );
        fire(
            client,
            "link.sendto(bytes.fromhex('0180c200000e02000000000188cc') + bytes(50), ('eth0', 0))",
            300,
        );
        fire(
            client,
            "frame(udp(137), to='198.18.1.255', mac='ff:ff:ff:ff:ff:ff')",
            300,
        );
        // Connections that are closed with unread data, and a socket that is closed with a queue.
        for _ in 0..50 {
            let mut stream = client.enter(|| TcpStream::connect((SERVER_IP, 80)).unwrap());
            std::io::Write::write_all(&mut stream, b"unread").unwrap();
            drop(listener.accept().unwrap());
        }
        let unread = server.enter(|| UdpSocket::bind("0.0.0.0:5200").unwrap());
        fire(client, "frame(udp(5200))", 100);
        drop(unread);
    };
    let (doctor, ()) = diagnose(server, routine);
    assert_problems(&doctor, &[]);
    assert!(
        doctor["lost"]["total"] == 0 && doctor["unexplained"] == 0,
        "{:#}",
        doctor["kernel_drops"]
    );
    assert!(
        doctor["kernel_drops"]
            .as_array()
            .unwrap()
            .iter()
            .all(|drop| drop["is_routine"] == true)
    );

    server.must("nft add rule inet t input th dport != 5006 counter drop");
    let (doctor, ()) = diagnose(server, || {
        garden.send_healthy_traffic(200);
        fire(
            client,
            "frame(udp(100 + n)); frame(syn(100 + n, n), protocol=6)",
            1000,
        );
    });
    assert_problems(&doctor, &[]);
    assert_mentions(
        summary(finding(&doctor, "firewall-drop")),
        &["2,000 packets", "scans"],
    );
}

#[test]
fn dead_neighbours_that_block_a_server_are_the_first_finding() {
    let Some(bed) = Bed::new().filter(|_| require(&["python3"])) else {
        return;
    };
    for is_blocking in ["True", "False"] {
        let mut server = bed.server.spawn(&python(&format!(
            "import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', 4321))
print('ready')
for n in range(1 << 30):
    request, client = s.recvfrom(99)
    for to in [('198.18.1.%d' % (100 + n % 8), 9), client]:
        try: s.sendto(request, 0 if {is_blocking} else socket.MSG_DONTWAIT, to)
        except OSError: pass"
        )));
        server.wait_for_output("ready");
        let load = || {
            drop(bed.client.run(&format!(
                "{SHORTWIRE} load {SERVER_IP} --protocol echo --rate 2k --batch 1 --count 2000 \
                 --warmup 0 --timeout 50ms"
            )))
        };
        let by_root = diagnose(&bed.server, load).0;
        let name = format!("UDP 0.0.0.0:4321 of python3 (pid {})", server.pid());
        assert_mentions(
            summary(&by_root["findings"][0]),
            &["198.18.1.100", &name, "bytes", "healthy peers"],
        );
        let by_nobody = diagnose_without_root(&bed.server, load);
        for doctor in [by_root, by_nobody] {
            assert!(
                doctor["findings"][0]["id"] == "dead-neighbour"
                    && doctor["findings"][0]["severity"] == "critical",
                "{doctor:#}"
            );
        }
    }
}

#[test]
fn a_slow_nfqueue_reader_is_named() {
    let Some(garden) = Garden::new() else { return };
    garden
        .bed
        .server
        .must("iptables-nft -A INPUT -p udp --dport 5001 -j NFQUEUE --queue-num 3");
    // It binds queue 3, asks for the packets' metadata, and never gives a verdict.
    let mut reader = garden.bed.server.spawn(&python(
        "import socket, struct, time
s = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
for attribute in [struct.pack('HH', 8, 1) + bytes([1, 0, 0, 2]), struct.pack('HH', 9, 2) + \
         bytes([0, 0, 0, 0, 1, 0, 0, 0])]:
    s.send(struct.pack('IHHII', 20 + len(attribute), 3 << 8 | 2, 1, 0, 0) + bytes([0, 0, 0, 3]) + \
         attribute)
print('ready')
time.sleep(60)",
    ));
    reader.wait_for_output("ready");
    let (doctor, ()) = diagnose(&garden.bed.server, || {
        fire(&garden.bed.client, "frame(udp(5001))", 3000)
    });
    let waiting = number(&finding(&doctor, "nfqueue-drop")["evidence"]["waiting"]);
    assert_only_loss(&doctor, "nfqueue-drop", "firewall", 3000 - waiting);
    assert_mentions(summary(&doctor["findings"][0]), &["NFQUEUE 3 is too slow"]);
}

#[test]
fn the_hosts_forward_chain_is_a_loss_of_the_container_that_it_hits() {
    // The bed's client plays the host, between the outside and two containers.
    let Some(bed) = Bed::new().filter(|_| require(&["nft", "python3"])) else {
        return;
    };
    let (host, container) = (&bed.client, &bed.server);
    let (outside, neighbour) = (host.attach(2), host.attach(3));
    container.must(&format!("ip route add default via {CLIENT_IP}"));
    let _servers = [container, &neighbour].map(|each| Server::start_in(each, "--workers 1"));
    let diagnose_container = || {
        let mut doctor = host.spawn(&format!(
            "{SHORTWIRE} doctor --json --duration 60s --pid {}",
            container.pid()
        ));
        doctor.wait_for_output("sampling");
        fire(
            &outside,
            "send('198.18.1.2', 4321); send('198.18.3.2', 4321); send('198.18.3.2', 4321)",
            1000,
        );
        doctor.interrupt().expect_status(0).json()
    };
    assert_only_loss(&diagnose_container(), "forwarding-off", "other", 1000);

    host.must("sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'");
    for counter in ["", "counter"] {
        host.must(&format!(
            "nft 'flush ruleset; table inet t {{ chain f {{ type filter hook forward priority 0;
             ip daddr 198.18.3.2 counter drop; ip daddr {SERVER_IP} numgen inc mod 5 == 0 \
             {counter} drop; }}; }}'"
        ));
        let doctor = diagnose_container();
        assert_only_loss(&doctor, "firewall-drop", "firewall", 200);
        let first = &doctor["findings"][0];
        assert!(first["is_outer"] == true && first["severity"] == "critical");
        assert_mentions(
            summary(first),
            &[
                "of this container",
                if counter.is_empty() {
                    "inet t f can drop"
                } else {
                    "handle 3 dropped 200"
                },
            ],
        );
    }
}

#[test]
fn the_all_clear_needs_books_that_balance() {
    let Some(garden) = Garden::new() else { return };
    let (server, (as_nobody, _folder)) = (&garden.bed.server, unprivileged());
    let text = |launcher: &str| {
        let mut doctor = server.spawn(&format!("{launcher} doctor --duration 60s"));
        doctor.wait_for_output("sampling");
        garden.send_healthy_traffic(500);
        doctor.interrupt().stdout
    };
    // Much stolen time is itself a problem, which `busy-hypervisor` warns of.
    despite_steal(|| assert_timing_mentions(&text(SHORTWIRE), &["No problem found."]));
    assert!(!text(&as_nobody).contains("No problem found"));
    let snapshot = tempfile::NamedTempFile::new().unwrap();
    server.must(&format!(
        "{SHORTWIRE} snapshot --out {}",
        snapshot.path().display()
    ));
    let from_one = shortwire(&format!("doctor --from {}", snapshot.path().display())).stdout;
    assert_mentions(&from_one, &["one snapshot can't show"]);
}
