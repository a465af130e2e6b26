//! The helper's copy of the kernel's routes and neighbours, as far as a packet can go by them
//! alone.

use core::net::IpAddr;
use core::sync::atomic::{Ordering, fence};

use crate::shared::{Flag, Ip, Mac, U32, bits};

/// For each IP version.
pub const MAX_ROUTES: usize = 256;
const NEIGHBOUR_PLACES: usize = 8192;
pub const MAX_NEIGHBOURS: usize = NEIGHBOUR_PLACES / 2;

/// Where a destination is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Way {
    Nowhere,
    /// An address of this host that lanes serve.
    Local,
    /// Any other of its addresses, a broadcast address or a group.
    Reserved,
    OtherInterface,
    /// Through our interface, but in a manner that only the kernel knows.
    OursByKernel,
    Ours,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub prefix: IpAddr,
    pub prefix_len: u8,
    pub way: Way,
    pub gateway: Option<IpAddr>,
    /// For a socket that has no address of its own. `None` if it may depend on the destination.
    pub source: Option<IpAddr>,
}

/// The `rp_filter` of our interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SourceCheck {
    #[default]
    None,
    Strict,
    Loose,
}

/// What the helper publishes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub mac: [u8; 6],
    /// For IPv4 and for IPv6. With 0, the kernel does all the sending.
    pub mtu: [u32; 2],
    pub source_check: SourceCheck,
    /// What packet info gives as our address for a datagram to a group.
    pub primary_v4: Option<IpAddr>,
}

#[repr(C)]
struct RouteCell {
    prefix: Ip,
    mask: Ip,
    gateway: Ip,
    source: Ip,
    way: U32,
}

#[repr(C)]
struct Table {
    len: U32,
    /// The first that matches is the kernel's choice.
    routes: [RouteCell; MAX_ROUTES],
}

#[repr(C)]
struct Neighbour {
    ip: Ip,
    mac: Mac,
    was_used: Flag,
}

#[repr(C, align(64))]
pub struct Routing {
    /// It is odd while the helper writes.
    version: U32,
    mac: Mac,
    mtu: [U32; 2],
    source_check: U32,
    primary_v4: Ip,
    tables: [Table; 2],
    neighbours: [Neighbour; NEIGHBOUR_PLACES],
}

/// How one packet leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub source: IpAddr,
    pub own_mac: [u8; 6],
    pub next_hop: [u8; 6],
    pub mtu: usize,
}

#[inline]
pub fn family(ip: IpAddr) -> usize {
    usize::from(ip.is_ipv6())
}

impl Routing {
    #[inline]
    fn route(&self, ip: IpAddr) -> Option<&RouteCell> {
        let table = &self.tables[family(ip)];
        let routes = table.routes.get(..table.len.get() as usize)?;
        let wanted = bits(ip);
        routes
            .iter()
            .find(|route| wanted & route.mask.bits() == route.prefix.bits())
    }

    #[inline]
    fn way(&self, ip: IpAddr) -> u32 {
        self.route(ip)
            .map_or(Way::Nowhere as u32, |route| route.way.get())
    }

    /// The neighbour's place in the table, or the free one where it would go.
    #[inline]
    fn neighbour(&self, ip: IpAddr) -> Option<&Neighbour> {
        let wanted = bits(ip);
        let mixed = ((wanted >> 64) as u64 ^ wanted as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let first = (mixed >> 40) as usize;
        let mut places =
            (0..NEIGHBOUR_PLACES).map(|step| &self.neighbours[(first + step) % NEIGHBOUR_PLACES]);
        places.find(|place| place.ip.bits() == wanted || place.ip.bits() == 0)
    }

    /// `None` if the helper was writing meanwhile.
    #[inline]
    fn read<T>(&self, look: impl FnOnce() -> T) -> Option<T> {
        let version = self.version.get();
        let seen = look();
        fence(Ordering::Acquire);
        (version.is_multiple_of(2) && self.version.get() == version).then_some(seen)
    }

    #[inline]
    fn find_path(&self, source: Option<IpAddr>, destination: IpAddr) -> Option<Path> {
        let route = self
            .route(destination)
            .filter(|route| route.way.get() == Way::Ours as u32)?;
        let usual_source = route.source.get();
        let source = source.or(usual_source)?;
        let is_ours = Some(source) == usual_source || self.way(source) == Way::Local as u32;
        if !is_ours || family(source) != family(destination) {
            return None;
        }
        let neighbour = self.neighbour(route.gateway.get().unwrap_or(destination))?;
        neighbour.ip.get()?;
        neighbour.was_used.set(true);
        Some(Path {
            source,
            own_mac: self.mac.get(),
            next_hop: neighbour.mac.get(),
            mtu: self.mtu[family(destination)].get() as usize,
        })
    }

    /// `None` if the kernel has to send it.
    #[inline]
    pub fn path(&self, source: Option<IpAddr>, destination: IpAddr) -> Option<Path> {
        self.read(|| self.find_path(source, destination))?
    }

    /// Whether the kernel would drop a packet from there (`fib_validate_source`). IPv6 has no such
    /// check.
    #[inline]
    pub fn is_martian(&self, source: IpAddr) -> bool {
        let look = || match self.way(source) {
            way if way == Way::Local as u32 || way == Way::Reserved as u32 => true,
            way if way == Way::Nowhere as u32 => {
                self.source_check.get() != SourceCheck::None as u32
            }
            way if way == Way::OtherInterface as u32 => {
                self.source_check.get() == SourceCheck::Strict as u32
            }
            _ => false,
        };
        // The helper is done within microseconds, unless it was killed.
        source.is_ipv4() && (0..100_000).find_map(|_| self.read(look)).unwrap_or(false)
    }

    pub fn primary_v4(&self) -> Option<IpAddr> {
        self.primary_v4.get()
    }

    /// Whether the library has sent to this neighbour since it was published.
    pub fn was_used(&self, ip: IpAddr) -> bool {
        self.neighbour(ip)
            .is_some_and(|neighbour| neighbour.was_used.get())
    }

    fn write_routes(&self, routes: &[Route]) {
        let mut lens = [0; 2];
        for route in routes {
            let version = family(route.prefix);
            let Some(cell) = self.tables[version].routes.get(lens[version]) else {
                continue;
            };
            let host_bits =
                if route.prefix.is_ipv4() { 32 } else { 128 } - u32::from(route.prefix_len);
            let mask = u128::MAX.checked_shl(host_bits).unwrap_or(0);
            cell.prefix.set_bits(bits(route.prefix) & mask);
            cell.mask.set_bits(mask);
            cell.gateway.set(route.gateway);
            cell.source.set(route.source);
            cell.way.set(route.way as u32);
            lens[version] += 1;
        }
        for (table, len) in self.tables.iter().zip(lens) {
            table.len.set(len as u32);
        }
    }

    /// For the helper. `routes` are in the order in which the kernel would try them.
    pub fn publish(&self, link: Link, routes: &[Route], neighbours: &[(IpAddr, [u8; 6])]) {
        let writing = self.version.get() | 1;
        self.version.set(writing);
        fence(Ordering::Release);
        self.mac.set(link.mac);
        self.mtu[0].set(link.mtu[0]);
        self.mtu[1].set(link.mtu[1]);
        self.source_check.set(link.source_check as u32);
        self.primary_v4.set(link.primary_v4);
        self.write_routes(routes);
        for place in self.neighbours.iter().filter(|place| place.ip.bits() != 0) {
            place.ip.set(None);
            place.was_used.set(false);
        }
        for &(ip, mac) in neighbours.iter().take(MAX_NEIGHBOURS) {
            if let Some(place) = self.neighbour(ip) {
                place.ip.set(Some(ip));
                place.mac.set(mac);
            }
        }
        self.version.set(writing.wrapping_add(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn routing(source_check: SourceCheck) -> &'static Routing {
        let route = |prefix, prefix_len, way, gateway: Option<&str>| Route {
            prefix: ip(prefix),
            prefix_len,
            way,
            gateway: gateway.map(ip),
            source: Some(ip("192.0.2.1")),
        };
        let routes = [
            route("192.0.2.1", 32, Way::Local, None),
            route("192.0.2.53", 32, Way::Local, None),
            route("192.0.2.0", 24, Way::Ours, None),
            route("10.1.0.0", 16, Way::OtherInterface, None),
            route("10.0.0.0", 8, Way::Ours, Some("192.0.2.254")),
        ];
        let routing = &crate::ffi::memory::blank_shared().routing;
        let neighbours = [(ip("192.0.2.254"), [1; 6]), (ip("192.0.2.7"), [7; 6])];
        routing.publish(
            Link {
                source_check,
                ..Link::default()
            },
            &routes,
            &neighbours,
        );
        routing
    }

    #[test]
    fn only_a_known_neighbour_on_our_interface_is_sent_to() {
        let routing = routing(SourceCheck::None);
        let next_hop = |to| routing.path(None, ip(to)).map(|path| path.next_hop[0]);
        let destinations = [
            "192.0.2.7",
            "10.2.3.4",
            "192.0.2.8",
            "10.1.3.4",
            "192.0.2.1",
            "11.0.0.1",
            "::2",
        ];
        assert_eq!(
            destinations.map(next_hop),
            [Some(7), Some(1), None, None, None, None, None]
        );
        assert!(routing.was_used(ip("192.0.2.7")) && !routing.was_used(ip("192.0.2.8")));
    }

    #[test]
    fn only_our_own_addresses_are_sent_from() {
        let routing = routing(SourceCheck::None);
        let from = |source| routing.path(Some(ip(source)), ip("192.0.2.7")).is_some();
        assert_eq!(["192.0.2.53", "192.0.2.99"].map(from), [true, false]);
    }

    #[test]
    fn sources_are_checked_as_rp_filter_says() {
        let sources = ["192.0.2.1", "10.2.3.4", "10.1.3.4", "11.0.0.1"].map(ip);
        let martians = |check| sources.map(|source| routing(check).is_martian(source));
        assert_eq!(martians(SourceCheck::None), [true, false, false, false]);
        assert_eq!(martians(SourceCheck::Loose), [true, false, false, true]);
        assert_eq!(martians(SourceCheck::Strict), [true, false, true, true]);
    }
}
