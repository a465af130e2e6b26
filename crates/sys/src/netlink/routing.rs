//! The whole of the routing tables and of a link's neighbours, and word of their changes.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};

use super::query::{NDMSG, RTA_VIA, RTMSG, attribute, ip, u32_at};
use super::{Netlink, has_family, raw_request};

const RTA_ENCAP: u16 = 22;
/// `RTAX_MTU` and `RTAX_HOPLIMIT`.
const PACKET_METRICS: [u16; 2] = [2, 10];
/// `RTNH_F_DEAD` and `RTNH_F_LINKDOWN`.
const UNUSABLE: u32 = 1 | 16;
/// The size of `struct rtnexthop`.
const NEXT_HOP: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    Unicast,
    Local,
    /// Also anycast and multicast.
    Broadcast,
    /// `blackhole`, `unreachable` and the like.
    Refusing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableRoute {
    pub table: u32,
    pub prefix: IpAddr,
    pub prefix_len: u8,
    pub metric: u32,
    pub kind: RouteKind,
    pub links: Vec<u32>,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    /// It has one way out, holds for every packet, and changes nothing in them.
    pub is_plain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    pub ip: IpAddr,
    pub mac: [u8; 6],
    /// The kernel would check it again if it sent to it.
    pub is_stale: bool,
}

fn links_of(mut next_hops: &[u8]) -> Vec<u32> {
    let mut links = Vec::new();
    while let Some(index) = u32_at(next_hops, 4) {
        links.push(index);
        let len = usize::from(u16::from_ne_bytes([next_hops[0], next_hops[1]]));
        next_hops = next_hops
            .get(len.max(NEXT_HOP).next_multiple_of(4)..)
            .unwrap_or_default();
    }
    links
}

fn parse_route(body: &[u8]) -> Option<TableRoute> {
    let &[
        family,
        prefix_len,
        source_len,
        tos,
        table,
        _protocol,
        _scope,
        kind,
    ] = body.first_chunk()?;
    let everything = match i32::from(family) {
        libc::AF_INET => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
        libc::AF_INET6 => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        _ => return None,
    };
    let get = |kind| attribute(body, RTMSG, kind);
    let number = |kind| u32_at(&get(kind)?, 0);
    let metrics = get(libc::RTA_METRICS).unwrap_or_default();
    let has_metric = |kind| attribute(&metrics, 0, kind).is_some();
    let is_selective = source_len != 0 || tos != 0;
    let is_indirect = [libc::RTA_MULTIPATH, RTA_VIA, RTA_ENCAP]
        .into_iter()
        .any(|kind| get(kind).is_some());
    let is_usable = u32_at(body, 8)? & UNUSABLE == 0;
    let mut links = links_of(&get(libc::RTA_MULTIPATH).unwrap_or_default());
    links.extend(number(libc::RTA_OIF));
    Some(TableRoute {
        table: number(libc::RTA_TABLE).unwrap_or(table.into()),
        prefix: get(libc::RTA_DST).and_then(ip).unwrap_or(everything),
        prefix_len,
        metric: number(libc::RTA_PRIORITY).unwrap_or(0),
        kind: match kind {
            libc::RTN_UNICAST => RouteKind::Unicast,
            libc::RTN_LOCAL => RouteKind::Local,
            libc::RTN_BROADCAST | libc::RTN_ANYCAST | libc::RTN_MULTICAST => RouteKind::Broadcast,
            _ => RouteKind::Refusing,
        },
        links,
        gateway: get(libc::RTA_GATEWAY).and_then(ip),
        source: get(libc::RTA_PREFSRC).and_then(ip),
        is_plain: is_usable
            && !is_selective
            && !is_indirect
            && !PACKET_METRICS.into_iter().any(has_metric),
    })
}

impl Netlink {
    pub(super) fn dump_raw(&self, kind: u16, header: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(&raw_request(kind, NLM_F_DUMP, header, &[]))
    }

    /// Of every table, with what the kernel has learnt from ICMP.
    pub fn all_routes(&self) -> io::Result<Vec<TableRoute>> {
        let bodies = self.dump_raw(libc::RTM_GETROUTE, &[0; RTMSG])?;
        Ok(bodies.iter().filter_map(|body| parse_route(body)).collect())
    }

    /// For IPv4 and for IPv6: whether `ip rule` has more than the three standard tables in turn.
    pub fn has_policy_routing(&self) -> io::Result<[bool; 2]> {
        const FRA_PRIORITY: u16 = 6;
        const STANDARD: [(u32, u8); 3] = [
            (0, libc::RT_TABLE_LOCAL),
            (32_766, libc::RT_TABLE_MAIN),
            (32_767, libc::RT_TABLE_DEFAULT),
        ];
        let rules = match self.dump_raw(libc::RTM_GETRULE, &[0; RTMSG]) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            other => other?,
        };
        let is_standard = |body: &[u8]| {
            let priority = attribute(body, RTMSG, FRA_PRIORITY).and_then(|bytes| u32_at(&bytes, 0));
            STANDARD.contains(&(priority.unwrap_or(0), body[4]))
        };
        Ok([libc::AF_INET, libc::AF_INET6].map(|family| {
            rules
                .iter()
                .any(|body| i32::from(body[0]) == family && !is_standard(body))
        }))
    }

    /// Those that the kernel would send to without asking first.
    pub fn usable_neighbours(&self, link_index: u32) -> io::Result<Vec<Neighbour>> {
        use libc::{NUD_DELAY, NUD_PERMANENT, NUD_PROBE, NUD_REACHABLE, NUD_STALE};
        let parse = |body: &Vec<u8>| {
            let state = u16::from_ne_bytes(*body.get(8..)?.first_chunk()?);
            let is_usable =
                state & (NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE | NUD_PERMANENT) != 0;
            let neighbour = Neighbour {
                ip: ip(attribute(body, NDMSG, libc::NDA_DST)?)?,
                mac: attribute(body, NDMSG, libc::NDA_LLADDR)?.try_into().ok()?,
                is_stale: state == NUD_STALE,
            };
            (is_usable && u32_at(body, 4)? == link_index).then_some(neighbour)
        };
        Ok(self
            .dump_raw(libc::RTM_GETNEIGH, &[0; NDMSG])?
            .iter()
            .filter_map(parse)
            .collect())
    }
}

/// A socket that becomes readable when something has changed.
pub struct Monitor(Socket);

impl Monitor {
    fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for &group in groups {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Links, addresses, routes, routing rules, neighbours, and settings such as `rp_filter`.
    pub fn of_routing() -> io::Result<Self> {
        use libc::{
            RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_ROUTE,
            RTNLGRP_IPV6_RULE, RTNLGRP_LINK, RTNLGRP_NEIGH,
        };
        let groups = [
            RTNLGRP_LINK,
            RTNLGRP_NEIGH,
            RTNLGRP_IPV4_ROUTE,
            RTNLGRP_IPV6_ROUTE,
            RTNLGRP_IPV4_RULE,
            RTNLGRP_IPV6_RULE,
            RTNLGRP_IPV4_NETCONF,
        ];
        Self::open(NETLINK_ROUTE, &groups)
    }

    pub fn of_traffic_control() -> io::Result<Self> {
        Self::open(NETLINK_ROUTE, &[libc::RTNLGRP_TC])
    }

    /// Whether [`Self::of_nftables`] would work without loading a module.
    pub fn has_nftables() -> bool {
        has_family(NETLINK_NETFILTER)
    }

    pub fn of_nftables() -> io::Result<Self> {
        Self::open(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])
    }

    /// Says whether there was word of a change since the last call.
    pub fn take_news(&self) -> bool {
        const MOST_AT_ONCE: usize = 1000;
        let mut count = 0;
        while count < MOST_AT_ONCE {
            match self.0.recv(&mut Vec::with_capacity(64), 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // An overflow is news too.
                _ => count += 1,
            }
        }
        count > 0
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
