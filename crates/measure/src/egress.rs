//! What lies between our sockets and the wire, as far as it affects the accounting.

use std::net::{IpAddr, SocketAddr};

use shortwire_sys::ethtool::Device;
use shortwire_sys::netlink::{Link, Netlink};

/// These cut up a GSO train and report success if any piece fits, so their drops would look like
/// network loss.
const SEGMENTING_QDISCS: [&str; 4] = ["tbf", "cake", "netem", "taprio"];

fn keeps_trains_whole(link: &Link) -> bool {
    let offloads = || {
        Device::open(&link.name)
            .and_then(|device| device.feature("tx-udp-segmentation"))
            .unwrap_or(true)
    };
    (link.is_loopback || matches!(link.kind.as_deref(), Some("veth" | "netkit" | "bridge")))
        && offloads()
}

/// Whether a server's replies may leave by a veth that keeps GSO trains whole. A bypass client at
/// its other end would take such a train for one datagram.
pub fn replies_may_stay_joined(listen: IpAddr, interface: Option<&str>) -> bool {
    let Ok(netlink) = Netlink::open() else {
        return false;
    };
    // A host's end of a container's veth has only a link-local address, and carries few replies.
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let addresses = netlink.addresses().unwrap_or_default().into_iter();
    let served = addresses
        .filter(|(_, ip)| *ip == listen || (listen.is_unspecified() && !is_link_local(ip)));
    let mut links = served.filter_map(|(index, _)| netlink.link(index).ok());
    links.any(|link| {
        link.kind.as_deref() == Some("veth")
            && interface.is_none_or(|name| name == link.name)
            && keeps_trains_whole(&link)
    })
}

/// The interface that requests leave by.
pub struct Egress {
    netlink: Netlink,
    link: Link,
    drops_at_start: u32,
}

impl Egress {
    /// `None` where the kernel won't say. The run then goes without these checks.
    pub fn find(target: SocketAddr, interface: Option<&str>) -> Option<Self> {
        let netlink = Netlink::open().ok()?;
        let through = match interface {
            Some(name) => Some(netlink.link_named(name).ok()?.index),
            None => None,
        };
        let route = netlink.route_to(target, through).ok()?;
        let link = netlink.link(route.link_index).ok()?;
        let mut egress = Self {
            netlink,
            link,
            drops_at_start: 0,
        };
        egress.drops_at_start = egress.qdisc_drops() as u32;
        Some(egress)
    }

    pub fn name(&self) -> &str {
        &self.link.name
    }

    /// Whether the device hands a GSO train to its peer in one piece, so that its datagrams never
    /// become packets.
    pub fn keeps_trains_whole(&self) -> bool {
        keeps_trains_whole(&self.link)
    }

    pub fn splits_trains_in_qdisc(&self) -> bool {
        let qdiscs = self.netlink.qdiscs(self.link.index).unwrap_or_default();
        qdiscs
            .iter()
            .any(|qdisc| SEGMENTING_QDISCS.contains(&qdisc.kind.as_str()))
    }

    /// Packets of any sender that the qdisc has dropped since [`Self::find`].
    pub fn qdisc_drops(&self) -> u64 {
        let qdiscs = self.netlink.qdiscs(self.link.index).unwrap_or_default();
        let root = qdiscs.iter().find(|qdisc| qdisc.is_root);
        root.and_then(|qdisc| qdisc.drops.checked_sub(self.drops_at_start))
            .unwrap_or(0)
            .into()
    }
}
