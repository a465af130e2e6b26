//! An nftables table of our own that exempts one UDP port from connection tracking.

use std::fmt::Display;
use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{Netlink, encode_attributes, raw_request};

const NEW_TABLE: u16 = 0;
const DELETE_TABLE: u16 = 2;
const NEW_CHAIN: u16 = 3;
const NEW_RULE: u16 = 6;
const NESTED: u16 = 1 << 15;
const RAW_PRIORITY: i32 = -300;
/// `NFNL_SUBSYS_NFTABLES`.
const NFTABLES: u8 = 10;
/// Where the ports stand in a UDP header.
const SOURCE_PORT: u32 = 0;
const DESTINATION_PORT: u32 = 2;

pub fn notrack_table(port: impl Display) -> String {
    format!("shortwire_notrack_{port}")
}

/// The rules of [`set_notrack`], as `nft` reads them.
pub fn notrack_text(table: &str, port: impl Display) -> String {
    format!(
        "table inet {table} {{ \
         chain in {{ type filter hook prerouting priority raw; udp dport {port} notrack; }}; \
         chain out {{ type filter hook output priority raw; udp sport {port} notrack; }}; }}"
    )
}

/// One element of a rule's list of expressions.
fn expression(name: &str, data: &[(u16, &[u8])]) -> Vec<u8> {
    let name = format!("{name}\0");
    let data = encode_attributes(data);
    let element = encode_attributes(&[(1, name.as_bytes()), (2 | NESTED, &data)]);
    encode_attributes(&[(1 | NESTED, &element)])
}

/// `meta l4proto udp`, the port at `offset` in the header, and `notrack`.
fn expressions(offset: u32, port: u16) -> Vec<u8> {
    const REGISTER: &[u8] = &1u32.to_be_bytes();
    const EQUAL: &[u8] = &0u32.to_be_bytes();
    const L4PROTO: &[u8] = &16u32.to_be_bytes();
    const TRANSPORT_HEADER: &[u8] = &2u32.to_be_bytes();
    const PORT_LEN: &[u8] = &2u32.to_be_bytes();

    let compare = |value: &[u8]| {
        let value = encode_attributes(&[(1, value)]);
        expression("cmp", &[(1, REGISTER), (2, EQUAL), (3 | NESTED, &value)])
    };
    let offset = offset.to_be_bytes();
    let load_port = [
        (1, REGISTER),
        (2, TRANSPORT_HEADER),
        (3, &offset),
        (4, PORT_LEN),
    ];
    [
        expression("meta", &[(1, REGISTER), (2, L4PROTO)]),
        compare(&[libc::IPPROTO_UDP as u8]),
        expression("payload", &load_port),
        compare(&port.to_be_bytes()),
        expression("notrack", &[]),
    ]
    .concat()
}

/// A request about the table of `port`.
fn table_request(port: u16, kind: u16, flags: u16, more: &[(u16, &[u8])]) -> Vec<u8> {
    let table = notrack_table(port) + "\0";
    let attributes = [&[(1, table.as_bytes())], more].concat();
    let header = [libc::NFPROTO_INET as u8, 0, 0, 0];
    raw_request(u16::from(NFTABLES) << 8 | kind, flags, &header, &attributes)
}

fn new_chain(port: u16, chain: &[u8], hook: libc::c_int) -> Vec<u8> {
    let hook = encode_attributes(&[(1, &hook.to_be_bytes()), (2, &RAW_PRIORITY.to_be_bytes())]);
    let attributes = [(3, chain), (4 | NESTED, &hook), (7, b"filter\0")];
    table_request(port, NEW_CHAIN, NLM_F_CREATE, &attributes)
}

fn new_rule(port: u16, chain: &[u8], offset: u32, flags: u16) -> Vec<u8> {
    let expressions = expressions(offset, port);
    let attributes = [(2, chain), (4 | NESTED, &expressions)];
    let flags = NLM_F_CREATE | NLM_F_APPEND | flags;
    table_request(port, NEW_RULE, flags, &attributes)
}

/// Creates or deletes it, in one transaction.
pub fn set_notrack(port: u16, on: bool) -> io::Result<()> {
    let bracket = |kind: libc::c_int| raw_request(kind as u16, 0, &[0, 0, 0, NFTABLES], &[]);
    let mut batch = bracket(libc::NFNL_MSG_BATCH_BEGIN);
    // Only the last request asks for an acknowledgement.
    if on {
        batch.extend(table_request(port, NEW_TABLE, NLM_F_CREATE, &[]));
        batch.extend(new_chain(port, b"in\0", libc::NF_INET_PRE_ROUTING));
        batch.extend(new_rule(port, b"in\0", DESTINATION_PORT, 0));
        batch.extend(new_chain(port, b"out\0", libc::NF_INET_LOCAL_OUT));
        batch.extend(new_rule(port, b"out\0", SOURCE_PORT, NLM_F_ACK));
    } else {
        batch.extend(table_request(port, DELETE_TABLE, NLM_F_ACK, &[]));
    }
    batch.extend(bracket(libc::NFNL_MSG_BATCH_END));
    Netlink::open_for(NETLINK_NETFILTER)?
        .exchange(&batch)
        .map(drop)
}
