//! One suite for the seam, run on every datapath as the client and as the server.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use shortwire_datapath::open::{self, AnyRequester};
use shortwire_datapath::seam::{Datapath, Requester, Responder, Wait};
use shortwire_datapath::{Flows, Io, Listen, Options, Report, Steer};
use shortwire_sys::{clock, stop::Stop};
use shortwire_testbed::{Bed, CLIENT_IP, CLIENT_IPV6, PATIENCE, SERVER_IP, SERVER_IPV6};

const ALL: [Io; 5] = [Io::Socket, Io::Mmsg, Io::IoUring, Io::AfPacket, Io::AfXdp];
const FLOWS: usize = 5;
const FIRST_PORT: u16 = 6000;

fn options(io: Io) -> Options {
    Options {
        io,
        interface: Some("eth0".into()),
        tos: true,
        timestamps: io != Io::AfXdp,
        ..Options::default()
    }
}

fn address(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

/// The peer, local address and TOS of each request.
type Log = Vec<(SocketAddr, SocketAddr, Option<u8>)>;

/// Runs `test` beside a dual-stack server that reverses each payload, and declines one that starts
/// with `!`.
fn with_server(bed: &Bed, io: Io, test: impl FnOnce() + Send) -> (Log, Report) {
    let stop = Stop::new().unwrap();
    let (ready, readiness) = mpsc::channel();
    let serve = || {
        let listen = Listen {
            address: address("::", 4321),
            cpus: vec![None],
            steer: Steer::Hash,
        };
        // Moved into this thread, so that a panic here ends the wait for it.
        let ready = ready;
        let (_, mut openers) = open::listen(&listen, &options(io), &stop).unwrap();
        let mut server = openers.remove(0)().unwrap();
        ready.send(()).unwrap();
        let mut log = Log::new();
        while !stop.is_raised() {
            if server.receive(Wait::Forever).unwrap() {
                server.answer(|message, reply| {
                    log.push((message.peer, message.local, message.tos));
                    for (to, from) in reply.iter_mut().zip(message.payload.iter().rev()) {
                        *to = *from;
                    }
                    (!message.payload.starts_with(b"!")).then_some(message.payload.len())
                });
                server.flush();
            }
        }
        (log, server.report())
    };
    std::thread::scope(|scope| {
        let server = scope.spawn(|| bed.server.enter(serve));
        readiness.recv().unwrap();
        let outcome = scope.spawn(|| bed.client.enter(test)).join();
        stop.raise();
        outcome.unwrap();
        server.join().unwrap()
    })
}

fn connect(io: Io, ip: &str, stop: &Stop) -> AnyRequester {
    let flows = Flows {
        count: FLOWS,
        first_port: Some(FIRST_PORT),
        ..Flows::to(address(ip, 4321), 1400, PATIENCE)
    };
    let load = open::Load {
        workers: &[flows],
        ports_per_flow: 1,
        probe: &|_| Vec::new(),
    };
    let mut clients = open::connect(&load, &options(io), stop).unwrap();
    clients.openers.remove(0)().unwrap()
}

/// Sends each payload on its flow, with its position as the token.
fn send(client: &mut AnyRequester, requests: &[(usize, Vec<u8>)]) {
    for (token, (flow, payload)) in requests.iter().enumerate() {
        client.queue(*flow, token as u64, payload.len(), |out| {
            out.copy_from_slice(payload)
        });
        if (token + 1) % client.batch() == 0 {
            client.flush();
        }
    }
    client.flush();
}

fn collect(client: &mut AnyRequester, count: usize, is_stamped: bool) -> Vec<(usize, Vec<u8>)> {
    let started = Instant::now();
    let mut replies = Vec::new();
    while replies.len() < count {
        assert!(
            started.elapsed() < Duration::from_secs(10),
            "{} of {count} replies came: {:?}",
            replies.len(),
            client.report()
        );
        if client.receive(Wait::For(100_000_000)).unwrap() {
            client.read(|message| {
                assert_eq!(
                    (message.local.port(), message.peer.port()),
                    (FIRST_PORT + message.flow as u16, 4321)
                );
                assert_eq!(
                    message
                        .stamp_ns
                        .is_some_and(|stamp| clock::wall_ns().abs_diff(stamp) < 10_000_000_000),
                    is_stamped
                );
                replies.push((
                    message.flow,
                    message.payload.iter().rev().copied().collect(),
                ));
            });
        }
    }
    replies
}

#[test]
fn every_client_gets_every_payload_back_from_every_server_in_order_and_on_its_flow() {
    let Some(bed) = Bed::new() else { return };
    let sizes = (0..70).chain([100; 70]).chain([1399, 1400]);
    let mut requests = Vec::new();
    for (at, len) in sizes.enumerate() {
        let flow = at / 7 % FLOWS;
        let payload: Vec<u8> = (0..len).map(|byte| (byte + at) as u8 | 0x80).collect();
        requests.push((flow, payload));
    }
    let mut expected = requests.clone();
    expected.sort_by_key(|(flow, _)| *flow);
    for server_io in ALL {
        let (log, report) = with_server(&bed, server_io, || {
            for (client_io, ip) in ALL
                .into_iter()
                .flat_map(|io| [(io, SERVER_IP), (io, SERVER_IPV6)])
            {
                let mut client = connect(client_io, ip, &Stop::new().unwrap());
                // The first exchange may wait for address resolution, which holds only a few
                // packets.
                send(
                    &mut client,
                    &[(0, b"!declined".to_vec()), (0, b"first".to_vec())],
                );
                assert_eq!(
                    collect(&mut client, 1, client_io != Io::AfXdp),
                    [(0, b"first".to_vec())]
                );
                send(&mut client, &requests);
                let mut replies = collect(&mut client, requests.len(), client_io != Io::AfXdp);
                replies.sort_by_key(|(flow, _)| *flow);
                assert!(
                    replies == expected,
                    "{client_io:?} to {server_io:?} at {ip}"
                );
                client.take_failures(|token, reason| panic!("{token} failed: {reason}"));
                assert_eq!(client.report().io, client_io);
            }
        });
        assert_eq!(
            (log.len(), report.io),
            (10 * (requests.len() + 2), server_io)
        );
        assert_eq!(
            report.receive_drops.total() + report.send_failures.total(),
            0,
            "{report:?}"
        );
        for (peer, local, _) in log {
            let (from, to) = if peer.is_ipv4() {
                (CLIENT_IP, SERVER_IP)
            } else {
                (CLIENT_IPV6, SERVER_IPV6)
            };
            assert_eq!(
                (peer, local),
                (address(from, peer.port()), address(to, 4321))
            );
        }
    }
}

#[test]
fn a_server_learns_the_tos_and_its_reply_keeps_it() {
    let Some(bed) = Bed::new() else { return };
    bed.client.must(
        "nft 'add table inet t; add chain inet t mark_it { type filter hook output priority 0; }; \
         add rule inet t mark_it udp dport 4321 ip dscp set ef; add rule inet t mark_it udp dport \
         4321 ip6 dscp set ef'",
    );
    for io in ALL {
        let (log, _) = with_server(&bed, io, || {
            for ip in [SERVER_IP, SERVER_IPV6] {
                let mut client = connect(Io::Socket, ip, &Stop::new().unwrap());
                send(&mut client, &[(0, b"x".to_vec())]);
                assert!((0..50).any(|_| client.receive(Wait::For(100_000_000)).unwrap()));
                client.read(|message| assert_eq!(message.tos, Some(0xb8), "{io:?} at {ip}"));
            }
        });
        assert!(log.iter().all(|(.., tos)| *tos == Some(0xb8)));
    }
}

#[test]
fn each_request_either_arrives_or_is_named_as_failed() {
    let Some(bed) = Bed::new() else { return };
    // veth drops a frame that is too long for its peer, and says so to the sender.
    bed.server.must("ip link set eth0 mtu 1280");
    let requests: Vec<_> = (0..40)
        .map(|at| (0, vec![0x80 | at; if at % 3 == 1 { 1400 } else { 30 }]))
        .collect();
    with_server(&bed, Io::Mmsg, || {
        for io in ALL {
            let mut client = connect(io, SERVER_IP, &Stop::new().unwrap());
            send(&mut client, &requests[..1]);
            collect(&mut client, 1, io != Io::AfXdp);
            send(&mut client, &requests);
            let mut tokens = Vec::new();
            client.take_failures(|token, reason| tokens.push((token, reason)));
            tokens.sort_unstable();
            assert_eq!(
                tokens,
                (1..40)
                    .step_by(3)
                    .map(|token| (token, "queue_drop"))
                    .collect::<Vec<_>>(),
                "{io:?}"
            );
            assert!(
                collect(&mut client, 27, io != Io::AfXdp)
                    .iter()
                    .all(|(_, payload)| payload.len() == 30)
            );
        }
    });
}

#[test]
fn a_wait_ends_at_its_limit_or_at_the_request_to_stop() {
    let Some(bed) = Bed::new() else { return };
    bed.client.enter(|| {
        for io in ALL {
            let stop = Stop::new().unwrap();
            let mut client = connect(io, SERVER_IP, &stop);
            assert!(
                !client.receive(Wait::No).unwrap() && !client.receive(Wait::For(300_000)).unwrap()
            );
            stop.raise();
            assert!(!client.receive(Wait::Forever).unwrap());
            // A client then waits for its last replies, and must be able to sleep again.
            let started = Instant::now();
            let mut calls = 0;
            while started.elapsed() < Duration::from_millis(50) {
                calls += u32::from(!client.receive(Wait::For(20_000_000)).unwrap());
            }
            assert!(calls < 20, "{io:?} returned {calls} times");
        }
    });
}
