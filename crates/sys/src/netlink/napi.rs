//! The kernel threads of threaded NAPI, from the `netdev` family (Documentation/netlink/specs/netdev.yaml).

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::Netlink;
use super::query::{attribute, u32_at};

const GENLMSGHDR: usize = 4;
const NAPI_GET: u8 = 11;
const NAPI_IFINDEX: u16 = 1;
const NAPI_PID: u16 = 4;

/// A generic netlink request with one attribute.
fn request(family: u16, command: u8, flags: u16, kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &[0; 4][..],
        &family.to_ne_bytes(),
        &(NLM_F_REQUEST | NLM_F_ACK | flags).to_ne_bytes(),
        &[0; 8],
        &[command, 1, 0, 0],
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    let len = bytes.len().next_multiple_of(4);
    bytes.resize(len, 0);
    bytes[..4].copy_from_slice(&(len as u32).to_ne_bytes());
    bytes
}

/// The ids of a link's NAPI threads. It needs Linux 6.8.
pub fn napi_threads(link_index: u32) -> io::Result<Vec<u32>> {
    let netlink = Netlink::open_for(NETLINK_GENERIC)?;
    let (control, name) = (libc::GENL_ID_CTRL as u16, libc::CTRL_ATTR_FAMILY_NAME as u16);
    let found = netlink.exchange(&request(control, libc::CTRL_CMD_GETFAMILY as u8, 0, name, b"netdev\0"))?;
    let id = found
        .first()
        .and_then(|body| attribute(body, GENLMSGHDR, libc::CTRL_ATTR_FAMILY_ID as u16)?.try_into().ok());
    let family = u16::from_ne_bytes(id.ok_or(io::ErrorKind::Unsupported)?);
    let instances =
        netlink.exchange(&request(family, NAPI_GET, NLM_F_DUMP, NAPI_IFINDEX, &link_index.to_ne_bytes()))?;
    Ok(instances.iter().filter_map(|body| u32_at(&attribute(body, GENLMSGHDR, NAPI_PID)?, 0)).collect())
}
