//! Requests that build a network.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{
    NewAddress, NewLink, NewNeighbour, NewRoute, SetLink,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourState};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};

use super::query::{family, neighbour_message};
use super::{Netlink, encode_attributes, raw_request};

const ROOT: u32 = u32::MAX;

impl Netlink {
    /// Creates a veth pair from the name and MAC address of each end, with `queues` queues in each
    /// direction.
    pub fn add_veth(&self, ends: [(&str, [u8; 6]); 2], queues: u32) -> io::Result<()> {
        let [mut first, second] = ends.map(|(name, mac)| {
            let mut end = LinkMessage::default();
            end.attributes = vec![
                LinkAttribute::IfName(name.to_owned()),
                LinkAttribute::Address(mac.to_vec()),
                LinkAttribute::NumRxQueues(queues),
                LinkAttribute::NumTxQueues(queues),
            ];
            end
        });
        let peer = LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(second)));
        first.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            peer,
        ]));
        self.request(NewLink(first), NLM_F_CREATE | NLM_F_EXCL)
            .map(drop)
    }

    /// Moves a link into the network namespace of the process `pid`.
    pub fn move_link(&self, index: u32, pid: u32) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.attributes.push(LinkAttribute::NetNsPid(pid));
        self.request(SetLink(link), 0).map(drop)
    }

    pub fn set_up(&self, index: u32) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.header.flags = LinkFlags::Up;
        link.header.change_mask = LinkFlags::Up;
        self.request(SetLink(link), 0).map(drop)
    }

    /// Adds an address that can be used at once, with no duplicate detection.
    pub fn add_address(&self, index: u32, ip: IpAddr, prefix_len: u8) -> io::Result<()> {
        let mut address = AddressMessage::default();
        address.header.family = family(ip);
        address.header.index = index;
        address.header.prefix_len = prefix_len;
        address.header.flags = AddressHeaderFlags::Nodad;
        address.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        self.request(NewAddress(address), NLM_F_CREATE | NLM_F_EXCL)
            .map(drop)
    }

    /// Routes a prefix by `gateway`. Without one, its addresses become this host's own.
    pub fn add_route(
        &self,
        index: u32,
        network: IpAddr,
        prefix_len: u8,
        gateway: Option<IpAddr>,
    ) -> io::Result<()> {
        let mut route = RouteMessage::default();
        route.header.address_family = family(network);
        route.header.destination_prefix_length = prefix_len;
        route.header.protocol = RouteProtocol::Static;
        route.attributes = vec![
            RouteAttribute::Destination(network.into()),
            RouteAttribute::Oif(index),
        ];
        if let Some(gateway) = gateway {
            route.header.table = RouteHeader::RT_TABLE_MAIN;
            route.header.kind = RouteType::Unicast;
            route
                .attributes
                .push(RouteAttribute::Gateway(gateway.into()));
        } else {
            route.header.table = libc::RT_TABLE_LOCAL;
            route.header.kind = RouteType::Local;
            route.header.scope = RouteScope::Host;
        }
        self.request(NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)
            .map(drop)
    }

    /// Has the kernel ask for a neighbour's MAC address, as it would before sending to it.
    pub fn resolve_neighbour(&self, index: u32, ip: IpAddr) -> io::Result<()> {
        let mut neighbour = neighbour_message(index, ip);
        neighbour.header.flags = NeighbourFlags::Use;
        self.request(NewNeighbour(neighbour), NLM_F_CREATE)
            .map(drop)
    }

    pub fn add_permanent_neighbour(&self, index: u32, ip: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        let mut neighbour = neighbour_message(index, ip);
        neighbour.header.state = NeighbourState::Permanent;
        neighbour
            .attributes
            .push(NeighbourAttribute::LinkLocalAddress(mac.to_vec()));
        self.request(NewNeighbour(neighbour), NLM_F_CREATE | NLM_F_REPLACE)
            .map(drop)
    }

    pub fn unshape(&self, index: u32) -> io::Result<()> {
        let header = [0, index, 0, ROOT, 0].map(u32::to_ne_bytes);
        let request = raw_request(libc::RTM_DELQDISC, NLM_F_ACK, header.as_flattened(), &[]);
        self.exchange(&request).map(drop)
    }

    /// Slows a link's sending to a rate, behind a queue that honours priorities, as a NIC's own
    /// queue does.
    pub fn shape(&self, index: u32, bytes_per_s: u32) -> io::Result<()> {
        const TCA_KIND: u16 = 1;
        const TCA_OPTIONS: u16 = 2;
        const TCA_TBF_PARMS: u16 = 1;
        const TCA_TBF_BURST: u16 = 6;
        const LINK_LAYER_ETHERNET: u8 = 1;

        let add = |handle: u32, parent: u32, attributes: &[(u16, &[u8])]| {
            let header = [0, index, handle, parent, 0].map(u32::to_ne_bytes);
            let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
            let request = raw_request(libc::RTM_NEWQDISC, flags, header.as_flattened(), attributes);
            self.exchange(&request).map(drop)
        };
        // Two full frames, or what the timer needs to keep up a high rate.
        let burst = (bytes_per_s / 10_000).max(3200).to_ne_bytes();
        // struct tc_tbf_qopt: the rate, no peak rate, and a limit that the child qdisc replaces.
        let mut parameters = [0; 36];
        parameters[1] = LINK_LAYER_ETHERNET;
        parameters[8..12].copy_from_slice(&bytes_per_s.to_ne_bytes());
        parameters[24..28].copy_from_slice(&burst);
        let options = encode_attributes(&[(TCA_TBF_PARMS, &parameters), (TCA_TBF_BURST, &burst)]);
        add(
            1 << 16,
            ROOT,
            &[(TCA_KIND, b"tbf\0"), (TCA_OPTIONS, &options)],
        )?;
        add(2 << 16, 1 << 16 | 1, &[(TCA_KIND, b"pfifo_fast\0")])
    }
}
