//! etherparse is the oracle: it builds what we parse, and builds again what we build.

use etherparse::{IpHeaders, IpNumber, Ipv4Header, Ipv6Header, PacketBuilder, VlanId};
use proptest::prelude::*;

use super::ip::TTL;
use super::*;

/// A frame's payload, peer and local address, and its reply with `answer` as the payload.
type Seen = ((Vec<u8>, SocketAddr, SocketAddr), Vec<u8>);

fn see(frame: Frame<'_>, answer: &[u8]) -> Result<Seen, &'static str> {
    struct Look<'a>(&'a [u8], &'a mut Option<Seen>);
    impl Visitor for Look<'_> {
        fn visit<A: Address>(self, datagram: Datagram<'_, A>) -> Result<(), &'static str> {
            let (message, mut out) = (datagram.message(false), [0xee; 1600]);
            let len = datagram.reply(&mut out, 1500, Marks::default(), |room| {
                room[..self.0.len()].copy_from_slice(self.0);
                Some(self.0.len())
            });
            *self.1 = Some((
                (message.payload.to_vec(), message.peer, message.local),
                out[..len.unwrap()].to_vec(),
            ));
            Ok(())
        }
    }
    let mut seen = None;
    frame.parse(Look(answer, &mut seen)).map(|()| seen.unwrap())
}

const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

fn oracle(
    macs: [[u8; 6]; 2],
    tags: usize,
    from: SocketAddr,
    to: SocketAddr,
    payload: &[u8],
) -> Vec<u8> {
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => IpHeaders::Ipv4(
            Ipv4Header::new(0, TTL, IpNumber::UDP, from.octets(), to.octets()).unwrap(),
            Default::default(),
        ),
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header = Ipv6Header {
                hop_limit: TTL,
                source: from.octets(),
                destination: to.octets(),
                ..Default::default()
            };
            IpHeaders::Ipv6(header, Default::default())
        }
        _ => unreachable!(),
    };
    let link = PacketBuilder::ethernet2(macs[0], macs[1]);
    let vlan = |id| VlanId::try_new(id).unwrap();
    let builder = match tags {
        0 => link.ip(ip),
        1 => link.single_vlan(vlan(7)).ip(ip),
        _ => link.double_vlan(vlan(7), vlan(8)).ip(ip),
    };
    let mut frame = Vec::new();
    builder
        .udp(from.port(), to.port())
        .write(&mut frame, payload)
        .unwrap();
    frame
}

fn ends() -> impl Strategy<Value = (SocketAddr, SocketAddr)> {
    let end = |v4: bool, bits: u128, port: u16| {
        let ip: IpAddr = if v4 {
            std::net::Ipv4Addr::from_bits(0xc612_0000 | u32::from(bits as u16)).into()
        } else {
            std::net::Ipv6Addr::from_bits(0x2001 << 112 | bits >> 16).into()
        };
        SocketAddr::new(ip, port)
    };
    (any::<bool>(), any::<[u128; 2]>(), 1u16.., 1u16..)
        .prop_map(move |(v4, bits, a, b)| (end(v4, bits[0], a), end(v4, bits[1], b)))
}

fn payloads() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        prop::collection::vec(any::<u8>(), 0..200),
        prop::collection::vec(Just(0xff), 0..1400)
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn a_request_is_what_the_oracle_builds((client, server) in ends(), payload in payloads()) {
        let mut out = [0xee; 1600];
        let template = Template::new(CLIENT_MAC, SERVER_MAC, client.ip(), server);
        let fill = |room: &mut [u8]| room.copy_from_slice(&payload);
        let len = template.request(&mut out, client.port(), payload.len(), fill);
        prop_assert_eq!(&out[..len], oracle([CLIENT_MAC, SERVER_MAC], 0, client, server, &payload));
    }

    #[test]
    fn a_reply_is_what_the_oracle_builds(
        (client, server) in ends(),
        tags in 0usize..3,
        stripped: bool,
        asked in payloads(),
        answer in payloads(),
        padding in 0usize..20,
    ) {
        let mut bytes = oracle([CLIENT_MAC, SERVER_MAC], tags, client, server, &asked);
        bytes.extend(std::iter::repeat_n(0x55, padding));
        let mut tag = None;
        if stripped && tags > 0 {
            tag = bytes[MACS..].first_chunk().copied();
            bytes.drain(MACS..MACS + 4);
        }
        let (message, reply) = see(Frame { tag, ..Frame::new(&bytes) }, &answer).unwrap();
        prop_assert_eq!(message, (asked, client, server));
        prop_assert_eq!(reply, oracle([SERVER_MAC, CLIENT_MAC], tags, server, client, &answer));
    }

    #[test]
    fn a_cut_frame_is_refused_and_a_flipped_bit_never_changes_the_message(
        (client, server) in ends(),
        tags in 0usize..3,
        payload in payloads(),
        at: prop::sample::Index,
        bit in 0u8..8,
    ) {
        let mut bytes = oracle([CLIENT_MAC, SERVER_MAC], tags, client, server, &payload);
        let at = at.index(bytes.len());
        prop_assert_eq!(see(Frame::new(&bytes[..at]), b"").err(), Some("bad_frame"));
        bytes[at] ^= 1u8 << bit;
        if let Ok((message, _)) = see(Frame::new(&bytes), b"") {
            prop_assert_eq!(message, (payload, client, server));
        }
    }

    #[test]
    fn whatever_parses_can_be_answered(
        (client, server) in ends(),
        damage in prop::collection::vec((0usize..70, any::<u8>()), 0..6),
    ) {
        let mut bytes = oracle([CLIENT_MAC, SERVER_MAC], 1, client, server, &[0; 30]);
        for (at, byte) in damage {
            bytes[at] = byte;
        }
        if let Ok((_, reply)) = see(Frame::new(&bytes), &[0; 30]) {
            prop_assert!(reply.len() <= bytes.len() + 30);
            prop_assert!(etherparse::SlicedPacket::from_ethernet(&reply).is_ok());
        }
    }
}

fn parse(
    from: &str,
    to: &str,
    may_be_unfinished: bool,
    change: impl Fn(&mut [u8]),
) -> Result<(), &'static str> {
    let mut bytes = oracle(
        [CLIENT_MAC, SERVER_MAC],
        0,
        from.parse().unwrap(),
        to.parse().unwrap(),
        b"",
    );
    change(&mut bytes);
    see(
        Frame {
            may_be_unfinished,
            ..Frame::new(&bytes)
        },
        b"",
    )
    .map(drop)
}

#[test]
fn only_ipv4_may_go_without_a_checksum() {
    let blank = |frame: &mut [u8]| *frame.last_chunk_mut().unwrap() = [0, 0];
    assert_eq!(parse("198.18.0.1:9", "198.18.0.2:9", false, blank), Ok(()));
    assert_eq!(
        parse("[2001:2::1]:9", "[2001:2::2]:9", false, blank),
        Err("bad_checksum")
    );
}

#[test]
fn an_unfinished_checksum_passes_only_where_it_may() {
    // 0xc612 + 1 + 0xc612 + 2 + 17 + 8, folded.
    let unfinished = |frame: &mut [u8]| *frame.last_chunk_mut().unwrap() = [0x8c, 0x41];
    assert_eq!(
        parse("198.18.0.1:9", "198.18.0.2:9", true, unfinished),
        Ok(())
    );
    assert_eq!(
        parse("198.18.0.1:9", "198.18.0.2:9", false, unfinished),
        Err("bad_checksum")
    );
}

#[test]
fn a_source_that_is_not_one_host_is_refused() {
    for from in [
        "224.0.0.1:9",
        "255.255.255.255:9",
        "0.0.0.0:9",
        "127.0.0.1:9",
        "198.18.0.1:0",
    ] {
        assert_eq!(
            parse(from, "198.18.0.2:9", false, |_| {}),
            Err("bad_source"),
            "{from}"
        );
    }
    for from in ["[ff02::1]:9", "[::]:9", "[::1]:9", "[::ffff:198.18.0.1]:9"] {
        assert_eq!(
            parse(from, "[2001:2::2]:9", false, |_| {}),
            Err("bad_source"),
            "{from}"
        );
    }
    let multicast_mac = |frame: &mut [u8]| frame[6] = 0xff;
    assert_eq!(
        parse("198.18.0.1:9", "198.18.0.2:9", false, multicast_mac),
        Err("bad_source")
    );
}
