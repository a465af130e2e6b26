//! Links, addresses, routes, qdiscs, queues, sockets, the firewall and audit, over blocking
//! netlink.

mod audit;
mod change;
mod conntrack;
mod netdev;
mod nftables;
mod notrack;
mod query;
mod routing;
mod ruleset;
mod sockets;

use std::{fs, io};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

pub use audit::{Audit, audit};
pub use conntrack::{Conntrack, Tracked};
pub use netdev::{DeviceQueue, device_drops, device_queues, napi_threads};
pub use nftables::{Chain, Rule, nftables};
pub use notrack::{notrack_table, notrack_text, set_notrack};
pub use query::{Link, Qdisc, Route};
pub use routing::{Monitor, Neighbour, RouteKind, TableRoute};
pub(crate) use ruleset::has_ipsec_policy;
pub use ruleset::nftables_chains;
pub use sockets::{Buffers, Listener, SocketList, udp_buffers};

fn encode_attributes(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, value) in attributes {
        let len = 4 + value.len() as u16;
        bytes.extend(len.to_ne_bytes());
        bytes.extend(kind.to_ne_bytes());
        bytes.extend(*value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

/// A request of a family that has no crate here: a header of its own, then attributes.
fn raw_request(kind: u16, flags: u16, header: &[u8], attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut bytes = [
        &[0; 4][..],
        &kind.to_ne_bytes(),
        &(NLM_F_REQUEST | flags).to_ne_bytes(),
        &[0; 8],
        header,
    ]
    .concat();
    bytes.extend(encode_attributes(attributes));
    let len = bytes.len() as u32;
    bytes[..4].copy_from_slice(&len.to_ne_bytes());
    bytes
}

/// Whether the kernel has this family now. Opening one that it lacks runs modprobe, which is too
/// slow to repeat.
fn has_family(protocol: isize) -> bool {
    let sockets = fs::read_to_string("/proc/thread-self/net/netlink");
    let is_of_it = |line: &str| {
        line.split_whitespace()
            .nth(1)
            .and_then(|number| number.parse().ok())
            == Some(protocol)
    };
    sockets.map_or(true, |sockets| sockets.lines().any(is_of_it))
}

/// A connection to the network namespace that the calling thread was in when it was opened.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::open_for(NETLINK_ROUTE)
    }

    fn open_for(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Sends one request, and returns the body of each answer.
    fn request(&self, message: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<Vec<u8>>> {
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.exchange(&bytes)
    }

    fn exchange(&self, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.0.send(request, 0)?;
        let mut bodies = Vec::new();
        loop {
            let mut datagram = Vec::with_capacity(65_536);
            match self.0.recv(&mut datagram, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?,
            };
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let answer = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                if matches!(answer.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    let code = answer.payload().first_chunk().copied();
                    return match code.map_or(0, i32::from_ne_bytes) {
                        0 => Ok(bodies),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                bodies.push(answer.payload().to_vec());
                let padded_len = (answer.length() as usize).next_multiple_of(4);
                rest = rest.get(padded_len..).unwrap_or_default();
            }
        }
    }
}
