//! Looks up single UDP flows in the conntrack table
//! (include/uapi/linux/netfilter/nfnetlink_conntrack.h).

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_ACK};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::nftables::{NFGENMSG, big_endian, inside};
use super::query::ip;
use super::{Netlink, encode_attributes, raw_request};

const GET_ENTRY: u16 = 1 << 8 | 1;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const SEEN_REPLY: u64 = 2;
// The parts of a tuple. Each destination follows its source.
const ADDRESSES: u16 = 1;
const TRANSPORT: u16 = 2;
const IPV4_SOURCE: u16 = 1;
const IPV6_SOURCE: u16 = 3;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;

/// An entry. Each direction is a source and a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracked {
    pub original: [SocketAddr; 2],
    pub reply: [SocketAddr; 2],
    pub was_answered: bool,
}

pub struct Conntrack(Netlink);

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn tuple(attributes: &[u8], direction: u16) -> Option<[SocketAddr; 2]> {
    let end = |side: u16| {
        let address = |source: u16| inside(attributes, &[direction, ADDRESSES, source + side]);
        let port = inside(attributes, &[direction, TRANSPORT, SOURCE_PORT + side])?;
        let octets = address(IPV4_SOURCE).or_else(|| address(IPV6_SOURCE))?;
        Some(SocketAddr::new(ip(octets)?, big_endian(port) as u16))
    };
    Some([end(0)?, end(1)?])
}

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Netlink::open_for(NETLINK_NETFILTER).map(Self)
    }

    /// The entry that has this flow as either of its directions. Asking makes the kernel load
    /// nf_conntrack_netlink.
    pub fn find_udp(&self, source: SocketAddr, destination: SocketAddr) -> Option<Tracked> {
        let (family, first) = if source.is_ipv4() {
            (libc::AF_INET, IPV4_SOURCE)
        } else {
            (libc::AF_INET6, IPV6_SOURCE)
        };
        let addresses = encode_attributes(&[
            (first, &octets(source.ip())),
            (first + 1, &octets(destination.ip())),
        ]);
        let transport = encode_attributes(&[
            (PROTOCOL, &[libc::IPPROTO_UDP as u8]),
            (SOURCE_PORT, &source.port().to_be_bytes()),
            (SOURCE_PORT + 1, &destination.port().to_be_bytes()),
        ]);
        let wanted = encode_attributes(&[
            (ADDRESSES | NLA_F_NESTED, &addresses),
            (TRANSPORT | NLA_F_NESTED, &transport),
        ]);
        let request = raw_request(
            GET_ENTRY,
            NLM_F_ACK,
            &[family as u8, 0, 0, 0],
            &[(ORIGINAL | NLA_F_NESTED, &wanted)],
        );

        let answers = self.0.exchange(&request).ok()?;
        let attributes = answers.first()?.get(NFGENMSG..)?;
        Some(Tracked {
            original: tuple(attributes, ORIGINAL)?,
            reply: tuple(attributes, REPLY)?,
            was_answered: big_endian(inside(attributes, &[STATUS])?) & SEEN_REPLY != 0,
        })
    }
}
