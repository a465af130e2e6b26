//! The sizes of sockets' buffers (include/uapi/linux/inet_diag.h).

use std::collections::HashMap;
use std::io;

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::query::{attribute, u32_at};
use super::{Netlink, raw_request};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SKMEMINFO: u16 = 7;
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

/// By inode. As with `ss`, asking makes the kernel load udp_diag.
pub fn udp_buffers() -> io::Result<HashMap<u64, Buffers>> {
    let netlink = Netlink::open_for(NETLINK_SOCK_DIAG)?;
    let dump = |family: i32| {
        let mut request = [0; REQUEST];
        request[..3].copy_from_slice(&[
            family as u8,
            libc::IPPROTO_UDP as u8,
            1 << (SKMEMINFO - 1),
        ]);
        // Sockets in any state.
        request[4..8].fill(0xff);
        netlink.exchange(&raw_request(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request, &[]))
    };
    // A kernel may lack IPv6.
    let bodies = [
        dump(libc::AF_INET)?,
        dump(libc::AF_INET6).unwrap_or_default(),
    ]
    .concat();
    Ok(bodies.iter().filter_map(|body| parse(body)).collect())
}
