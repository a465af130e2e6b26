//! Requests that only read.
//!
//! Answers are searched for the few attributes that we need. Decoding them whole fails whenever a
//! newer kernel grows an attribute that we don't care about.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NlasIterator};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{
    self, GetAddress, GetLink, GetNeighbour, GetQueueDiscipline, GetRoute,
};
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::tc::TcMessage;

use super::{Netlink, raw_request};
use crate::namespace::Network;

// The sizes of the structures in include/uapi/linux/rtnetlink.h that precede an answer's
// attributes.
const IFINFOMSG: usize = 16;
const RTM_TYPE_AT: usize = 7;
pub(super) const RTMSG: usize = 12;
pub(super) const TCMSG: usize = 20;
const IFADDRMSG: usize = 8;
pub(super) const NDMSG: usize = 12;
pub(super) const RTA_VIA: u16 = 18;

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `veth`, `vlan`, `bond` and so on; `None` for hardware and loopback.
    pub kind: Option<String>,
    pub is_loopback: bool,
    /// Set on an Ethernet link.
    pub mac: Option<[u8; 6]>,
    pub mtu: usize,
    /// The number of receive queues that it was created with. Fewer may be in use.
    pub max_queues: u32,
    /// Up, with a carrier, and with its queues started.
    pub is_running: bool,
    /// Unlike `is_running`, this changes as soon as the driver says so.
    pub has_carrier: bool,
    /// A member that its bond doesn't send on at present.
    pub is_backup: bool,
    /// A member that its bond counts as up and, under LACP, as distributing.
    pub is_up_in_bond: bool,
    /// A bond in mode `balance-tlb` or `balance-alb`, whose members each use a MAC address of
    /// their own.
    pub has_mac_per_member: bool,
    pub is_promiscuous: bool,
    pub packets_received: u64,
    pub packets_sent: u64,
    /// Fields of `struct rtnl_link_stats64`, by the names that sysfs gives them.
    pub statistics: Vec<(&'static str, u64)>,
    /// The bond or bridge that it is part of.
    pub master: Option<u32>,
    /// The link under a VLAN, or a veth's peer, and the id of its namespace if that is another.
    pub parent: Option<(u32, Option<u32>)>,
}

const STATISTICS: [&str; 16] = [
    "rx_packets",
    "tx_packets",
    "rx_bytes",
    "tx_bytes",
    "rx_errors",
    "tx_errors",
    "rx_dropped",
    "tx_dropped",
    "multicast",
    "collisions",
    "rx_length_errors",
    "rx_over_errors",
    "rx_crc_errors",
    "rx_frame_errors",
    "rx_fifo_errors",
    "rx_missed_errors",
];
/// `IFLA_BOND_SLAVE_STATE`, which is 0 for an active member.
const BOND_MEMBER_STATE: u16 = 1;
/// `IFLA_BOND_SLAVE_MII_STATUS`, which is 0 for a member that is up.
const BOND_MEMBER_LINK: u16 = 2;
/// `IFLA_BOND_SLAVE_AD_ACTOR_OPER_PORT_STATE`, and one of its bits.
const BOND_MEMBER_LACP_STATE: u16 = 7;
const LACP_DISTRIBUTING: u8 = 0x20;
/// `IFLA_BOND_MODE`, and its values for `balance-tlb` and `balance-alb`.
const BOND_MODE: u16 = 1;
const BALANCING_MODES: [u8; 2] = [5, 6];
/// Linux 5.19 added it at this index.
const OTHER_HOST: (&str, usize) = ("rx_otherhost_dropped", 24);

/// The kernel's choice for one destination.
#[derive(Clone, Debug)]
pub struct Route {
    pub link_index: u32,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    /// Whether this host delivers to itself.
    pub is_local: bool,
}

#[derive(Clone, Debug)]
pub struct Qdisc {
    pub link_index: u32,
    pub handle: u32,
    pub kind: String,
    pub is_root: bool,
    /// Includes the drops of its children, and wraps at 32 bits.
    pub drops: u32,
    pub backlog_bytes: u32,
}

pub(super) fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    }
}

pub(super) fn neighbour_message(index: u32, ip: IpAddr) -> NeighbourMessage {
    let mut neighbour = NeighbourMessage::default();
    neighbour.header.family = family(ip);
    neighbour.header.ifindex = index;
    neighbour
        .attributes
        .push(NeighbourAttribute::Destination(match ip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        }));
    neighbour
}

pub(super) fn attribute(body: &[u8], skip: usize, kind: u16) -> Option<Vec<u8>> {
    let mut attributes = NlasIterator::new(body.get(skip..)?).map_while(Result::ok);
    attributes
        .find(|found| found.kind() == kind)
        .map(|found| found.value().to_vec())
}

pub(super) fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(super) fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(super) fn text(bytes: Vec<u8>) -> String {
    crate::text::from_buffer(&bytes)
}

pub(super) fn ip(bytes: Vec<u8>) -> Option<IpAddr> {
    crate::ip_from_bytes(&bytes)
}

/// The fields of a `struct rtnl_link_stats64`, as far as this kernel has them.
fn name_statistics(statistics: &[u8]) -> Vec<(&'static str, u64)> {
    let mut named = Vec::new();
    for (name, index) in STATISTICS.into_iter().zip(0..).chain([OTHER_HOST]) {
        if let Some(value) = u64_at(statistics, 8 * index) {
            named.push((name, value));
        }
    }
    named
}

fn parse_link(body: &[u8]) -> Option<Link> {
    let flags = u32_at(body, 8)?;
    let number = |kind| u32_at(&attribute(body, IFINFOMSG, kind)?, 0);
    let statistics = attribute(body, IFINFOMSG, libc::IFLA_STATS64)?;
    let info = |kind| attribute(&attribute(body, IFINFOMSG, libc::IFLA_LINKINFO)?, 0, kind);
    let is_in_bond = info(libc::IFLA_INFO_SLAVE_KIND)
        .map(text)
        .is_some_and(|kind| kind == "bond");
    let kind = info(libc::IFLA_INFO_KIND).map(text);
    let byte_in = |group, kind| attribute(&info(group)?, 0, kind)?.first().copied();
    let of_member = |kind| byte_in(libc::IFLA_INFO_SLAVE_DATA, kind).filter(|_| is_in_bond);
    let is_distributing =
        of_member(BOND_MEMBER_LACP_STATE).is_none_or(|state| state & LACP_DISTRIBUTING != 0);
    let bond_mode =
        byte_in(libc::IFLA_INFO_DATA, BOND_MODE).filter(|_| kind.as_deref() == Some("bond"));
    Some(Link {
        index: u32_at(body, 4)?,
        name: text(attribute(body, IFINFOMSG, libc::IFLA_IFNAME)?),
        kind,
        is_loopback: flags & libc::IFF_LOOPBACK as u32 != 0,
        mac: attribute(body, IFINFOMSG, libc::IFLA_ADDRESS)
            .filter(|_| body[2..4] == libc::ARPHRD_ETHER.to_ne_bytes())
            .and_then(|mac| mac.try_into().ok()),
        mtu: number(libc::IFLA_MTU)? as usize,
        max_queues: number(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1),
        is_running: flags & libc::IFF_RUNNING as u32 != 0,
        has_carrier: flags & libc::IFF_LOWER_UP as u32 != 0,
        is_backup: of_member(BOND_MEMBER_STATE).is_some_and(|state| state != 0),
        is_up_in_bond: of_member(BOND_MEMBER_LINK) == Some(0) && is_distributing,
        has_mac_per_member: bond_mode.is_some_and(|mode| BALANCING_MODES.contains(&mode)),
        is_promiscuous: number(libc::IFLA_PROMISCUITY).is_some_and(|count| count > 0),
        packets_received: u64_at(&statistics, 0)?,
        packets_sent: u64_at(&statistics, 8)?,
        statistics: name_statistics(&statistics),
        master: number(libc::IFLA_MASTER),
        parent: number(libc::IFLA_LINK).map(|index| (index, number(libc::IFLA_LINK_NETNSID))),
    })
}

fn only<T>(bodies: &[Vec<u8>], parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<T> {
    bodies
        .first()
        .and_then(|body| parse(body))
        .ok_or_else(|| io::Error::other("the kernel's answer is incomplete"))
}

impl Netlink {
    /// Asks for all objects of a kind, and returns those that `parse` accepts.
    fn dump<T>(
        &self,
        message: RouteNetlinkMessage,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let bodies = self.request(message, NLM_F_DUMP)?;
        Ok(bodies.iter().filter_map(|body| parse(body)).collect())
    }

    pub fn link(&self, index: u32) -> io::Result<Link> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        only(&self.request(GetLink(link), 0)?, parse_link)
    }

    pub fn links(&self) -> io::Result<Vec<Link>> {
        self.dump(GetLink(LinkMessage::default()), parse_link)
    }

    /// The id by which this namespace's links refer to another, if they do.
    pub fn namespace_id(&self, other: &Network) -> Option<u32> {
        const NETNSA_NSID: u16 = 1;
        const NETNSA_FD: u16 = 3;
        let request = raw_request(
            libc::RTM_GETNSID,
            NLM_F_ACK,
            &[0; 4],
            &[(NETNSA_FD, &other.as_fd().as_raw_fd().to_ne_bytes())],
        );
        let bodies = self.exchange(&request).ok()?;
        let id = u32_at(&attribute(bodies.first()?, 4, NETNSA_NSID)?, 0)?;
        (id != u32::MAX).then_some(id)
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
        route
            .attributes
            .push(RouteAttribute::Destination(destination.into()));
        if let Some(index) = link_index {
            route.attributes.push(RouteAttribute::Oif(index));
        }
        only(&self.request(GetRoute(route), 0)?, |body| {
            // An IPv4 route may go by an IPv6 gateway, which follows two bytes that give its
            // family.
            let via = attribute(body, RTMSG, RTA_VIA).and_then(|via| ip(via.get(2..)?.to_vec()));
            Some(Route {
                link_index: u32_at(&attribute(body, RTMSG, libc::RTA_OIF)?, 0)?,
                gateway: attribute(body, RTMSG, libc::RTA_GATEWAY)
                    .and_then(ip)
                    .or(via),
                source: attribute(body, RTMSG, libc::RTA_PREFSRC).and_then(ip),
                is_local: body.get(RTM_TYPE_AT) == Some(&libc::RTN_LOCAL),
            })
        })
    }

    /// The route to a socket address, by `link_index` or else by the address's own scope.
    pub fn route_to(&self, target: SocketAddr, link_index: Option<u32>) -> io::Result<Route> {
        let scope = match target {
            SocketAddr::V6(target) if target.scope_id() != 0 => Some(target.scope_id()),
            _ => None,
        };
        self.route(target.ip().to_canonical(), link_index.or(scope))
    }

    /// Every address of this host, each with the index of its link.
    pub fn addresses(&self) -> io::Result<Vec<(u32, IpAddr)>> {
        let parse = |body: &[u8]| {
            // On a point-to-point link, IFA_ADDRESS is the peer's.
            let own = attribute(body, IFADDRMSG, libc::IFA_LOCAL)
                .or_else(|| attribute(body, IFADDRMSG, libc::IFA_ADDRESS));
            Some((u32_at(body, 4)?, ip(own?)?))
        };
        self.dump(GetAddress(AddressMessage::default()), parse)
    }

    /// A neighbour's MAC address, if the kernel knows it.
    pub fn neighbour(&self, link_index: u32, ip: IpAddr) -> Option<[u8; 6]> {
        let bodies = self
            .request(GetNeighbour(neighbour_message(link_index, ip)), 0)
            .ok()?;
        attribute(bodies.first()?, NDMSG, libc::NDA_LLADDR)?
            .try_into()
            .ok()
    }

    /// The neighbours that have not answered, and for each whether it is still being asked.
    pub fn unresolved_neighbours(&self) -> io::Result<Vec<(IpAddr, bool)>> {
        let parse = |body: &[u8]| {
            let state = u16::from_ne_bytes(*body.get(8..)?.first_chunk()?);
            let address = ip(attribute(body, NDMSG, libc::NDA_DST)?)?;
            (state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) != 0)
                .then_some((address, state == libc::NUD_INCOMPLETE))
        };
        self.dump(GetNeighbour(NeighbourMessage::default()), parse)
    }

    pub fn qdiscs(&self, link_index: u32) -> io::Result<Vec<Qdisc>> {
        let mut qdiscs = self.all_qdiscs()?;
        qdiscs.retain(|qdisc| qdisc.link_index == link_index);
        Ok(qdiscs)
    }

    pub fn all_qdiscs(&self) -> io::Result<Vec<Qdisc>> {
        let parse = |body: &[u8]| {
            let statistics = attribute(body, TCMSG, libc::TCA_STATS)?;
            Some(Qdisc {
                link_index: u32_at(body, 4)?,
                kind: text(attribute(body, TCMSG, libc::TCA_KIND)?),
                handle: u32_at(body, 8)?,
                is_root: u32_at(body, 12)? == u32::MAX,
                // struct tc_stats: 64 bits of bytes, 32 of packets, then the drops.
                drops: u32_at(&statistics, 12)?,
                backlog_bytes: u32_at(&statistics, 32)?,
            })
        };
        self.dump(GetQueueDiscipline(TcMessage::default()), parse)
    }
}
