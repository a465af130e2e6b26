//! An nftables table of our own that exempts one UDP port from connection tracking.

use std::fmt::Display;
use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{Netlink, raw_request};

const NEW_TABLE: u16 = 0;
const DELETE_TABLE: u16 = 2;
const NEW_CHAIN: u16 = 3;
const NEW_RULE: u16 = 6;
const NESTED: u16 = 1 << 15;
const RAW_PRIORITY: i32 = -300;

pub fn notrack_table(port: impl Display) -> String {
    format!("shortwire_notrack_{port}")
}

/// The rules of [`set_notrack`], as `nft` reads them.
pub fn notrack_text(table: &str, port: impl Display) -> String {
    format!(
        "table inet {table} {{ chain in {{ type filter hook prerouting priority raw; udp dport \
         {port} notrack; }}; chain out {{ type filter hook output priority raw; udp sport {port} \
         notrack; }}; }}"
    )
}

fn nest(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    raw_request(0, 0, &[], attributes).split_off(16)
}

/// `meta l4proto udp`, the port at `offset` in the header, and `notrack`.
fn expressions(offset: u32, port: u16) -> Vec<u8> {
    let expression = |name: &str, data: &[(u16, &[u8])]| {
        nest(&[(
            1 | NESTED,
            &nest(&[
                (1, format!("{name}\0").as_bytes()),
                (2 | NESTED, &nest(data)),
            ]),
        )])
    };
    let [equal, register, transport_header, two, protocol, offset] =
        [0, 1, 2, 2, 16, offset].map(u32::to_be_bytes);
    let compare = |value: &[u8]| {
        expression(
            "cmp",
            &[
                (1, &register),
                (2, &equal),
                (3 | NESTED, &nest(&[(1, value)])),
            ],
        )
    };
    [
        expression("meta", &[(1, &register), (2, &protocol)]),
        compare(&[libc::IPPROTO_UDP as u8]),
        expression(
            "payload",
            &[
                (1, &register),
                (2, &transport_header),
                (3, &offset),
                (4, &two),
            ],
        ),
        compare(&port.to_be_bytes()),
        expression("notrack", &[]),
    ]
    .concat()
}

/// Creates or deletes it, in one transaction.
pub fn set_notrack(port: u16, on: bool) -> io::Result<()> {
    let table = notrack_table(port) + "\0";
    let message = |kind: u16, flags: u16, more: &[(u16, &[u8])]| {
        raw_request(
            10 << 8 | kind,
            flags,
            &[libc::NFPROTO_INET as u8, 0, 0, 0],
            &[&[(1, table.as_bytes())], more].concat(),
        )
    };
    let bracket = |kind: libc::c_int| raw_request(kind as u16, 0, &[0, 0, 0, 10], &[]);
    let mut batch = bracket(libc::NFNL_MSG_BATCH_BEGIN);
    batch.extend(if on {
        message(NEW_TABLE, NLM_F_CREATE, &[])
    } else {
        message(DELETE_TABLE, NLM_F_ACK, &[])
    });
    let chains = [
        (&b"in\0"[..], libc::NF_INET_PRE_ROUTING, 2, 0),
        (b"out\0", libc::NF_INET_LOCAL_OUT, 0, NLM_F_ACK),
    ];
    for (chain, hook, offset, last) in chains.into_iter().filter(|_| on) {
        let hook = nest(&[(1, &hook.to_be_bytes()), (2, &RAW_PRIORITY.to_be_bytes())]);
        batch.extend(message(
            NEW_CHAIN,
            NLM_F_CREATE,
            &[(3, chain), (4 | NESTED, &hook), (7, b"filter\0")],
        ));
        batch.extend(message(
            NEW_RULE,
            NLM_F_CREATE | NLM_F_APPEND | last,
            &[(2, chain), (4 | NESTED, &expressions(offset, port))],
        ));
    }
    batch.extend(bracket(libc::NFNL_MSG_BATCH_END));
    Netlink::open_for(NETLINK_NETFILTER)?
        .exchange(&batch)
        .map(drop)
}
