//! The kernel's routes and neighbours, in the form that the library sends and checks sources by.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fs, io};

use shortwire_preload::routing::{self, MAX_ROUTES, Route, Routing, SourceCheck, Way, family};
use shortwire_sys::netlink::{Link, Neighbour, Netlink, RouteKind, TableRoute};

/// A socket's own limit on IPv6 packets (`IPV6_MTU`) can't be read, but is never below this.
const LEAST_IPV6_MTU: u32 = 1280;
const TABLE_ORDER: [u8; 3] = [
    libc::RT_TABLE_LOCAL,
    libc::RT_TABLE_MAIN,
    libc::RT_TABLE_DEFAULT,
];
/// What the kernel handles by rules of its own, whatever the tables say.
const SPECIAL: [(IpAddr, u8); 6] = [
    (IpAddr::V4(Ipv4Addr::UNSPECIFIED), 32),
    (IpAddr::V4(Ipv4Addr::BROADCAST), 32),
    (IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4),
    (IpAddr::V6(Ipv6Addr::UNSPECIFIED), 96),
    (IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    (IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8),
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    /// Those of our interface, and the service addresses on `lo` and on dummy interfaces.
    pub addresses: Vec<IpAddr>,
    /// `rp_filter` is on, and the tables are more than the library can follow.
    pub needs_kernel_for_ipv4: bool,
    link: routing::Link,
    routes: Vec<Route>,
    neighbours: Vec<Neighbour>,
}

/// It needs a scope, or never comes from a wire.
pub fn is_confined(ip: IpAddr) -> bool {
    ip.is_loopback() || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn source_check(interface: &str) -> SourceCheck {
    let setting = |of: &str| {
        fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{of}/rp_filter")).unwrap_or_default()
    };
    match setting("all").max(setting(interface)).trim() {
        "0" => SourceCheck::None,
        "1" => SourceCheck::Strict,
        _ => SourceCheck::Loose,
    }
}

/// The kernel's choice, where it has only one.
fn sole_source(table: &[TableRoute], version: usize) -> Option<IpAddr> {
    let is_own = |route: &&TableRoute| {
        route.kind == RouteKind::Local
            && family(route.prefix) == version
            && !is_confined(route.prefix)
    };
    let mut own = table.iter().filter(is_own);
    own.next()
        .filter(|_| own.next().is_none())
        .map(|route| route.prefix)
}

/// For IPv4, the address of ours that is on the gateway's subnet (`inet_select_addr`).
fn source_towards(
    gateway: Option<IpAddr>,
    table: &[TableRoute],
    link_index: u32,
) -> Option<IpAddr> {
    let Some(IpAddr::V4(gateway)) = gateway else {
        return None;
    };
    let is_its_subnet = |route: &&TableRoute| match route.prefix {
        IpAddr::V4(prefix)
            if route.kind == RouteKind::Unicast
                && route.gateway.is_none()
                && route.links == [link_index] =>
        {
            (prefix.to_bits() ^ gateway.to_bits()).leading_zeros() >= route.prefix_len.into()
        }
        _ => false,
    };
    table
        .iter()
        .filter(is_its_subnet)
        .find_map(|route| route.source)
}

impl Routes {
    fn way(&self, route: &TableRoute, link_index: u32) -> Way {
        match route.kind {
            RouteKind::Local if self.addresses.contains(&route.prefix) => Way::Local,
            RouteKind::Local | RouteKind::Broadcast => Way::Reserved,
            RouteKind::Refusing => Way::Nowhere,
            RouteKind::Unicast if !route.links.contains(&link_index) => Way::OtherInterface,
            RouteKind::Unicast if route.is_plain => Way::Ours,
            RouteKind::Unicast => Way::OursByKernel,
        }
    }

    /// Adds the routes of one IP version. If they are not `complete`, only this host's addresses.
    fn add_routes(
        &mut self,
        table: &[TableRoute],
        version: usize,
        is_complete: bool,
        link_index: u32,
    ) {
        let sole_source = sole_source(table, version);
        for route in table.iter().filter(|route| family(route.prefix) == version) {
            if is_complete || route.kind != RouteKind::Unicast {
                let source = route
                    .source
                    .or_else(|| source_towards(route.gateway, table, link_index))
                    .or(sole_source);
                self.routes.push(Route {
                    prefix: route.prefix,
                    prefix_len: route.prefix_len,
                    way: self.way(route, link_index),
                    gateway: route.gateway,
                    source: source.filter(|source| self.addresses.contains(source)),
                });
            }
        }
    }

    pub fn read(netlink: &Netlink, link: &Link) -> io::Result<Self> {
        let rank = |route: &TableRoute| {
            TABLE_ORDER
                .iter()
                .position(|&table| u32::from(table) == route.table)
        };
        let mut table = netlink.all_routes()?;
        table.retain(|route| rank(route).is_some());
        // Of two that are otherwise equal, the one that is not plain may be an exception to the
        // other.
        table.sort_by_key(|route| {
            (
                rank(route),
                Reverse(route.prefix_len),
                route.metric,
                route.is_plain,
            )
        });

        let is_served = |other: &&Link| {
            other.index == link.index || other.is_loopback || other.kind.as_deref() == Some("dummy")
        };
        let served: Vec<u32> = netlink
            .links()?
            .iter()
            .filter(is_served)
            .map(|other| other.index)
            .collect();
        let is_address = |route: &&TableRoute| {
            let is_single = route.prefix_len == if route.prefix.is_ipv4() { 32 } else { 128 };
            route.kind == RouteKind::Local
                && is_single
                && route.links.iter().any(|index| served.contains(index))
        };
        let addresses = table.iter().filter(is_address).map(|route| route.prefix);
        let mut found = Self {
            addresses: addresses.filter(|&ip| !is_confined(ip)).collect(),
            neighbours: netlink.usable_neighbours(link.index)?,
            ..Self::default()
        };
        found.neighbours.sort();
        for (prefix, prefix_len) in SPECIAL {
            found.routes.push(Route {
                prefix,
                prefix_len,
                way: Way::Reserved,
                gateway: None,
                source: None,
            });
        }

        let has_policy = netlink.has_policy_routing()?;
        let is_complete = [0, 1].map(|version| {
            let count = table
                .iter()
                .filter(|route| family(route.prefix) == version)
                .count();
            !has_policy[version] && count + SPECIAL.len() <= MAX_ROUTES
        });
        for version in [0, 1] {
            found.add_routes(&table, version, is_complete[version], link.index);
        }
        let mut source_check = source_check(&link.name);
        if !is_complete[0] {
            let has_default = table.iter().any(|route| {
                route.prefix.is_ipv4() && route.prefix_len == 0 && route.kind == RouteKind::Unicast
            });
            found.needs_kernel_for_ipv4 = source_check == SourceCheck::Strict
                || (source_check == SourceCheck::Loose && !has_default);
            source_check = SourceCheck::None;
        }
        let mtu = if link.is_running { link.mtu as u32 } else { 0 };
        let primary = netlink
            .addresses()?
            .into_iter()
            .find(|(index, ip)| *index == link.index && ip.is_ipv4());
        found.link = routing::Link {
            mac: link.mac.unwrap_or_default(),
            mtu: [mtu, mtu.min(LEAST_IPV6_MTU)],
            source_check,
            primary_v4: primary.map(|(_, ip)| ip),
        };
        Ok(found)
    }

    pub fn publish(&self, routing: &Routing) {
        let neighbours: Vec<(IpAddr, [u8; 6])> = self
            .neighbours
            .iter()
            .map(|neighbour| (neighbour.ip, neighbour.mac))
            .collect();
        routing.publish(self.link, &self.routes, &neighbours);
    }

    /// The kernel doesn't see what we send, and would never notice that a neighbour has moved.
    pub fn have_neighbours_checked(&self, netlink: &Netlink, routing: &Routing, link_index: u32) {
        for neighbour in self
            .neighbours
            .iter()
            .filter(|neighbour| neighbour.is_stale && routing.was_used(neighbour.ip))
        {
            // It is asked for again at the next poll.
            let _ = netlink.resolve_neighbour(link_index, neighbour.ip);
        }
    }
}
