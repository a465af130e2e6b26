//! Requests that only read.
//!
//! Answers are searched for the few attributes that we need. Decoding them whole fails whenever a newer kernel
//! grows an attribute that we don't care about.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_DUMP, NlasIterator};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetLink, GetQueueDiscipline, GetRoute};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::tc::TcMessage;

use super::Netlink;

// The sizes of the structures in include/uapi/linux/rtnetlink.h that precede an answer's attributes.
const IFINFOMSG: usize = 16;
const RTMSG: usize = 12;
const TCMSG: usize = 20;

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `veth`, `vlan`, `bond` and so on; `None` for hardware and loopback.
    pub kind: Option<String>,
    pub is_loopback: bool,
    /// Up, with a carrier, and with its queues started.
    pub is_running: bool,
    pub packets_received: u64,
    pub packets_sent: u64,
}

/// The kernel's choice for one destination.
#[derive(Clone, Debug)]
pub struct Route {
    pub link_index: u32,
}

#[derive(Clone, Debug)]
pub struct Qdisc {
    pub kind: String,
    pub is_root: bool,
    /// Includes the drops of its children, and wraps at 32 bits.
    pub drops: u32,
}

pub(super) fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

pub(super) fn neighbour_message(index: u32, ip: IpAddr) -> NeighbourMessage {
    let mut neighbour = NeighbourMessage::default();
    neighbour.header.family = family(ip);
    neighbour.header.ifindex = index;
    neighbour.attributes.push(NeighbourAttribute::Destination(match ip {
        IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
        IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
    }));
    neighbour
}

fn attribute(body: &[u8], skip: usize, kind: u16) -> Option<Vec<u8>> {
    let mut attributes = NlasIterator::new(body.get(skip..)?).map_while(Result::ok);
    attributes.find(|found| found.kind() == kind).map(|found| found.value().to_vec())
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned()
}

fn parse_link(body: &[u8]) -> Option<Link> {
    let flags = u32_at(body, 8)?;
    let statistics = attribute(body, IFINFOMSG, libc::IFLA_STATS64)?;
    let info = attribute(body, IFINFOMSG, libc::IFLA_LINKINFO);
    Some(Link {
        index: u32_at(body, 4)?,
        name: text(attribute(body, IFINFOMSG, libc::IFLA_IFNAME)?),
        kind: info.and_then(|info| attribute(&info, 0, libc::IFLA_INFO_KIND)).map(text),
        is_loopback: flags & libc::IFF_LOOPBACK as u32 != 0,
        is_running: flags & libc::IFF_RUNNING as u32 != 0,
        packets_received: u64_at(&statistics, 0)?,
        packets_sent: u64_at(&statistics, 8)?,
    })
}

fn only<T>(bodies: &[Vec<u8>], parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<T> {
    bodies
        .first()
        .and_then(|body| parse(body))
        .ok_or_else(|| io::Error::other("the kernel's answer is incomplete"))
}

impl Netlink {
    pub fn link(&self, index: u32) -> io::Result<Link> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        only(&self.request(GetLink(link), 0)?, parse_link)
    }

    pub fn link_named(&self, name: &str) -> io::Result<Link> {
        if name.is_empty() || name.len() >= libc::IFNAMSIZ {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        let mut link = LinkMessage::default();
        link.attributes.push(LinkAttribute::IfName(name.to_owned()));
        only(&self.request(GetLink(link), 0)?, parse_link)
    }

    /// The route to `destination`, through one given link if `link_index` is set.
    pub fn route(&self, destination: IpAddr, link_index: Option<u32>) -> io::Result<Route> {
        let mut route = RouteMessage::default();
        route.header.address_family = family(destination);
        route.header.destination_prefix_length = if destination.is_ipv4() { 32 } else { 128 };
        route.attributes.push(RouteAttribute::Destination(destination.into()));
        route.attributes.extend(link_index.map(RouteAttribute::Oif));
        only(&self.request(GetRoute(route), 0)?, |body| {
            Some(Route { link_index: u32_at(&attribute(body, RTMSG, libc::RTA_OIF)?, 0)? })
        })
    }

    pub fn qdiscs(&self, link_index: u32) -> io::Result<Vec<Qdisc>> {
        let parse = |body: &Vec<u8>| {
            (u32_at(body, 4)? == link_index).then_some(())?;
            Some(Qdisc {
                kind: text(attribute(body, TCMSG, libc::TCA_KIND)?),
                is_root: u32_at(body, 12)? == u32::MAX,
                // struct tc_stats: 64 bits of bytes, 32 of packets, then the drops.
                drops: u32_at(&attribute(body, TCMSG, libc::TCA_STATS)?, 12)?,
            })
        };
        Ok(self
            .request(GetQueueDiscipline(TcMessage::default()), NLM_F_DUMP)?
            .iter()
            .filter_map(parse)
            .collect())
    }
}
