//! Sockets, and their buffers (include/uapi/linux/inet_diag.h).

use std::collections::HashMap;
use std::io;
use std::net::Ipv6Addr;

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::query::{attribute, u32_at};
use super::{Netlink, raw_request};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SKMEMINFO: u16 = 7;
const TCP_LISTEN: u32 = 10;
/// The sizes of `struct inet_diag_req_v2`, and of `struct inet_diag_msg`, which ends with the
/// inode.
const REQUEST: usize = 56;
const ANSWER: usize = 72;

/// In bytes, as the kernel counts them: with its own overhead for each packet.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    pub receive: u32,
    pub send: u32,
}

fn parse(body: &[u8]) -> Option<(u64, Buffers)> {
    let memory = attribute(body, ANSWER, SKMEMINFO)?;
    let buffers = Buffers {
        receive: u32_at(&memory, 4)?,
        send: u32_at(&memory, 12)?,
    };
    Some((u32_at(body, ANSWER - 4)?.into(), buffers))
}

/// A UDP socket, or a TCP socket that listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub inode: u64,
    pub is_on_loopback: bool,
    pub has_unread_data: bool,
    /// It wraps.
    pub drops: u32,
}

fn parse_listener(body: &[u8]) -> Option<Listener> {
    let memory = attribute(body, ANSWER, SKMEMINFO)?;
    // The family comes first, and the local address after the ports.
    let address: [u8; 16] = *body.get(8..)?.first_chunk()?;
    let is_ipv4 = i32::from(body[0]) == libc::AF_INET;
    Some(Listener {
        is_on_loopback: if is_ipv4 {
            address[0] == 127
        } else {
            Ipv6Addr::from(address).to_canonical().is_loopback()
        },
        inode: u32_at(body, ANSWER - 4)?.into(),
        has_unread_data: u32_at(body, ANSWER - 16)? > 0,
        drops: u32_at(&memory, 32)?,
    })
}

/// The sockets of the namespace in which it was opened. As with `ss`, asking makes the kernel load
/// udp_diag or tcp_diag.
pub struct SocketList(Netlink);

impl SocketList {
    pub fn open() -> io::Result<Self> {
        Netlink::open_for(NETLINK_SOCK_DIAG).map(Self)
    }

    /// `states` has a bit for each, and port 0 is any.
    fn dump(&self, protocol: i32, states: u32, port: u16) -> io::Result<Vec<Vec<u8>>> {
        let of_family = |family: i32| {
            let mut request = [0; REQUEST];
            request[..3].copy_from_slice(&[family as u8, protocol as u8, 1 << (SKMEMINFO - 1)]);
            request[4..8].copy_from_slice(&states.to_ne_bytes());
            request[8..10].copy_from_slice(&port.to_be_bytes());
            self.0
                .exchange(&raw_request(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request, &[]))
        };
        let mut bodies = of_family(libc::AF_INET)?;
        // A kernel may lack IPv6.
        bodies.extend(of_family(libc::AF_INET6).unwrap_or_default());
        Ok(bodies)
    }

    pub fn listeners(&self, is_tcp: bool, port: u16) -> io::Result<Vec<Listener>> {
        let bodies = if is_tcp {
            self.dump(libc::IPPROTO_TCP, 1 << TCP_LISTEN, port)?
        } else {
            self.dump(libc::IPPROTO_UDP, u32::MAX, port)?
        };
        Ok(bodies
            .iter()
            .filter_map(|body| parse_listener(body))
            .collect())
    }
}

/// By inode.
pub fn udp_buffers() -> io::Result<HashMap<u64, Buffers>> {
    let bodies = SocketList::open()?.dump(libc::IPPROTO_UDP, u32::MAX, 0)?;
    Ok(bodies.iter().filter_map(|body| parse(body)).collect())
}
