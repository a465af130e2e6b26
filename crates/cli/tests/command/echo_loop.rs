//! Two echo servers can't keep each other busy.

use std::net::{SocketAddr, UdpSocket};

use shortwire_testbed::{Bed, CLIENT_IP, CLIENT_IPV6, SERVER_IP, SERVER_IPV6};

use crate::support::*;

#[test]
fn one_forged_datagram_starts_no_loop_and_a_clients_repeats_are_all_answered() {
    let Some(bed) = Bed::new() else { return };
    [&bed.client, &bed.server]
        .iter()
        .for_each(|host| _ = host.must("ethtool -K eth0 tx off"));
    for io in ["socket", "mmsg", "io-uring", "af-packet", "af-xdp", "xdp"] {
        for (near, far) in [(CLIENT_IP, SERVER_IP), (CLIENT_IPV6, SERVER_IPV6)] {
            let [near, far] = [(near, 5001), (far, 5002)]
                .map(|(ip, port)| SocketAddr::new(ip.parse().unwrap(), port));
            let flags = format!("--protocol echo --io {io} --interface eth0 --listen");
            // Each end in turn gets the other's reply, so that both the mark and the check of this
            // datapath are tried.
            for is_first in [true, false] {
                let tried = Server::start_in(&bed.server, &format!("{flags} :5002"));
                let plain =
                    Server::start_in(&bed.client, "--protocol echo --workers 1 --listen :5001");
                let (host, from, to) = if is_first {
                    (&bed.client, near, far)
                } else {
                    (&bed.server, far, near)
                };
                host.must(&python(&format!(
                    "import socket, struct
forger = socket.socket(socket.{}, socket.SOCK_RAW, socket.IPPROTO_UDP)
if forger.family == socket.AF_INET6: forger.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_CHECKSUM, \
                     6)
forger.sendto(struct.pack('!4H', {}, {}, 12, 0) + b'loop', ('{}', 0))",
                    if to.is_ipv4() { "AF_INET" } else { "AF_INET6" },
                    from.port(),
                    to.port(),
                    to.ip()
                )));
                let client: UdpSocket = bed.client.enter(|| udp_to(far));
                for _ in 0..300 {
                    client.send(b"same").unwrap();
                    assert_eq!(client.recv(&mut [0; 8]).unwrap(), 4);
                }
                let [tried, plain] = [tried.stop(), plain.stop()];
                let second = if is_first { &plain } else { &tried };
                assert_eq!(
                    number(&tried["replies"]) + number(&plain["replies"]),
                    301,
                    "{io} {far}"
                );
                assert_eq!(second["drops"]["from_echo_server"], 1, "{io} {far}");
            }
        }
    }
}
