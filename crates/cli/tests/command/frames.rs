//! Frames made by hand, since this bed has no VLAN devices and no kernel sends a damaged packet.

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice, VlanId};
use serde_json::{Value, json};
use shortwire_sys::netlink::Netlink;
use shortwire_sys::packet;
use shortwire_testbed::{Bed, wait_for};

use crate::support::*;

/// The client's end of the wire.
struct Tap {
    receiver: packet::PacketReceiver,
    sender: packet::PacketSender,
    macs: [[u8; 6]; 2],
}

impl Tap {
    fn new(bed: &Bed) -> Self {
        let link = || Netlink::open().unwrap().link_named("eth0").unwrap();
        let (own, peer) = (bed.client.enter(link), bed.server.enter(link));
        let (receiver, sender) = bed
            .client
            .enter(|| packet::open(1500, 0..=65_535, true).unwrap());
        receiver.bind(own.index).unwrap();
        Self {
            receiver,
            sender,
            macs: [own.mac.unwrap(), peer.mac.unwrap()],
        }
    }

    fn frame(&self, tags: usize, source_port: u16, payload: &[u8]) -> Vec<u8> {
        let (link, vlan, mut frame) = (
            PacketBuilder::ethernet2(self.macs[0], self.macs[1]),
            |id| VlanId::try_new(id).unwrap(),
            Vec::new(),
        );
        let (from, to) = ([198, 18, 1, 1], [198, 18, 1, 2]);
        let ip = match tags {
            0 => link.ipv4(from, to, 9),
            1 => link.single_vlan(vlan(7)).ipv4(from, to, 9),
            _ => link.double_vlan(vlan(7), vlan(8)).ipv4(from, to, 9),
        };
        ip.udp(source_port, 4321)
            .write(&mut frame, payload)
            .unwrap();
        frame
    }

    fn send(&mut self, frame: &[u8]) {
        self.sender.space().unwrap()[..frame.len()].copy_from_slice(frame);
        self.sender.commit(frame.len(), 0);
        self.sender.flush(|_, error| panic!("{error}"));
    }

    /// The next frame, with its tag put back.
    fn next(&mut self) -> Vec<u8> {
        wait_for("a reply", || (self.receiver.fetch(1) == 1).then_some(()));
        let captured = self.receiver.frames().next().unwrap();
        [
            &captured.bytes[..12],
            captured.tag.as_ref().map_or(&[][..], |tag| tag),
            &captured.bytes[12..],
        ]
        .concat()
    }
}

/// The UDP payload of a frame, if both its checksums are right.
fn verified_payload(frame: &[u8]) -> Option<Vec<u8>> {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    let ip = packet
        .net
        .as_ref()
        .unwrap()
        .ipv4_ref()
        .unwrap()
        .header()
        .to_header();
    let Some(TransportSlice::Udp(udp)) = packet.transport else {
        panic!("{frame:?}")
    };
    let is_right = ip.calc_header_checksum() == ip.header_checksum
        && udp
            .to_header()
            .calc_checksum_ipv4(&ip, udp.payload())
            .unwrap()
            == udp.checksum();
    is_right.then(|| udp.payload().to_vec())
}

const SERVERS: [&str; 5] = [
    "af-packet",
    "af-xdp",
    "af-xdp --xdp-mode native",
    "xdp",
    "xdp --xdp-mode native",
];

fn bed() -> Option<Bed> {
    // A veth with VLAN offload would carry the tag beside the frame, where XDP can't see it.
    Bed::new().inspect(|bed| _ = bed.client.must("ethtool -K eth0 gro on txvlan off"))
}

#[test]
fn replies_keep_their_vlan_tags() {
    let Some(bed) = bed() else { return };
    let mut tap = Tap::new(&bed);
    for io in SERVERS {
        let _server = Server::start_in(
            &bed.server,
            &format!("--io {io} --interface eth0 --protocol echo"),
        );
        for tags in 0..3 {
            let request = tap.frame(tags, 5000, b"tagged");
            tap.send(&request);
            let reply = tap.next();
            assert_eq!(reply[12..14 + 4 * tags], request[12..14 + 4 * tags], "{io}");
            assert_eq!(verified_payload(&reply).unwrap(), b"tagged");
        }
    }
}

#[test]
fn malformed_frames_are_counted() {
    let Some(bed) = bed() else { return };
    let mut tap = Tap::new(&bed);
    for io in SERVERS {
        let server = Server::start_in(&bed.server, &format!("--io {io} --interface eth0"));
        let good = tap.frame(0, 5000, &native_request(32, 24));
        // The IP length twice, the UDP length twice, the IP checksum, the payload, and the source's
        // MAC address.
        for (at, byte) in [
            (16, 5),
            (17, 10),
            (38, 1),
            (39, 7),
            (24, !good[24]),
            (70, 0),
            (6, 0xff),
        ] {
            let mut bad = good.clone();
            bad[at] = byte;
            tap.send(&bad);
        }
        tap.send(&good[..60]);
        tap.send(&[&good[..], &[0x55; 9]].concat());
        assert_eq!(verified_payload(&tap.next()).unwrap().len(), 24);
        assert_eq!(
            server.stop()["drops"],
            json!({"bad_frame": 5, "bad_checksum": 2, "bad_source": 1}),
            "{io}"
        );
    }
}

#[test]
fn xdp_passes_damage_on_rather_than_hiding_it() {
    let Some(bed) = bed() else { return };
    let (mut tap, _server) = (
        Tap::new(&bed),
        Server::start_in(&bed.server, "--io xdp --interface eth0"),
    );
    let mut damaged = tap.frame(0, 5000, &native_request(32, 32));
    damaged[70] ^= 1;
    tap.send(&damaged);
    assert_eq!(verified_payload(&tap.next()), None);
}

#[test]
fn xdp_refuses_what_the_user_space_server_refuses() {
    let Some(bed) = bed() else { return };
    let mut tap = Tap::new(&bed);
    let sockperf = [&[0; 9][..], &[3, 0, 0, 0, 32], &[9; 18]].concat();
    for (protocol, good) in [
        ("native", native_request(32, 32)),
        ("sockperf", sockperf.clone()),
        ("echo", sockperf),
    ] {
        let mut requests: Vec<(u16, Vec<u8>)> = (0..34)
            .map(|len| (5000, good.iter().copied().chain([0; 2]).take(len).collect()))
            .collect();
        for (at, byte) in
            (0..16).flat_map(|at| [0, 1, 2, 7, 8, 9, 23, 24, 0xff].map(|byte| (at, byte)))
        {
            let mut changed = good.clone();
            changed[at] = byte;
            requests.push((5000, changed));
        }
        requests.extend([4321, 53, 1023, 1024].map(|port| (port, good.clone())));
        let [user_space, kernel]: [(Vec<_>, Value); 2] = ["af-xdp", "xdp"].map(|io| {
            let server = Server::start_in(
                &bed.server,
                &format!("--io {io} --interface eth0 --listen :4321 --protocol {protocol}"),
            );
            requests
                .iter()
                .chain([&(9999, good.clone())])
                .for_each(|(port, payload)| {
                    let frame = tap.frame(0, *port, payload);
                    tap.send(&frame);
                });
            let replies = std::iter::repeat_with(|| tap.next())
                .take_while(|frame| frame[36..38] != 9999u16.to_be_bytes());
            let mut payloads: Vec<_> = replies
                .map(|frame| verified_payload(&frame).unwrap())
                .collect();
            for payload in payloads
                .iter_mut()
                .filter(|payload| protocol == "native" && payload.len() >= 24)
            {
                // Only user space keeps sessions and takes times.
                payload[3] &= !0x02;
                payload[8..16].fill(0);
            }
            (payloads, server.stop()["drops"].clone())
        });
        assert!(user_space.0.len() > 20 && user_space.1.as_object().unwrap().len() >= 2);
        assert_eq!(kernel, user_space, "{protocol}");
    }
}
