//! The chains and rules of nftables (include/uapi/linux/netfilter/nf_tables.h). Its numbers are
//! big-endian.

use std::io;

use netlink_packet_core::{NLM_F_DUMP, NlasIterator};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::query::{attribute, text};
use super::{Netlink, raw_request};
use crate::iptables::QueueTarget;

pub(super) const NFGENMSG: usize = 4;
pub(super) const GET_CHAIN: u16 = 10 << 8 | 4;
pub(super) const GET_RULE: u16 = 10 << 8 | 7;
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
pub(super) const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
pub(super) const RULE_CHAIN: u16 = 2;
pub(super) const RULE_HANDLE: u16 = 3;
pub(super) const RULE_EXPRESSIONS: u16 = 4;

#[derive(Clone, Debug)]
pub struct Chain {
    /// As `nft` names it: the family, the table and the chain.
    pub path: [String; 3],
    pub hook: Option<&'static str>,
    pub drops_by_default: bool,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub chain: [String; 3],
    pub handle: u64,
    pub drops: bool,
    pub queue: Option<QueueTarget>,
    /// Set if a counter sees exactly the packets that reach its verdict.
    pub packets: Option<u64>,
}

/// Follows nested attributes.
pub(super) fn inside(bytes: &[u8], path: &[u16]) -> Option<Vec<u8>> {
    path.iter()
        .try_fold(bytes.to_vec(), |bytes, &kind| attribute(&bytes, 0, kind))
}

pub(super) fn big_endian(bytes: Vec<u8>) -> u64 {
    bytes
        .iter()
        .fold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub(super) fn path(body: &[u8], chain: u16) -> Option<[String; 3]> {
    let family = match body.first()? {
        1 => "inet",
        2 => "ip",
        3 => "arp",
        5 => "netdev",
        7 => "bridge",
        10 => "ip6",
        _ => return None,
    };
    Some([
        family.into(),
        text(attribute(body, NFGENMSG, TABLE)?),
        text(attribute(body, NFGENMSG, chain)?),
    ])
}

pub(super) fn chain(body: &[u8]) -> Option<Chain> {
    let path = path(body, CHAIN_NAME)?;
    let hooks: &[&str] = match path[0].as_str() {
        "netdev" => &["ingress", "egress"],
        "arp" => &["input", "output"],
        _ => &[
            "prerouting",
            "input",
            "forward",
            "output",
            "postrouting",
            "ingress",
        ],
    };
    let hook = inside(body.get(NFGENMSG..)?, &[CHAIN_HOOK, 1])
        .and_then(|number| hooks.get(big_endian(number) as usize).copied());
    Some(Chain {
        path,
        hook,
        drops_by_default: attribute(body, NFGENMSG, CHAIN_POLICY).map(big_endian) == Some(0),
    })
}

fn rule(body: &[u8]) -> Option<Rule> {
    let handle = big_endian(attribute(body, NFGENMSG, RULE_HANDLE)?);
    let mut rule = Rule {
        chain: path(body, RULE_CHAIN)?,
        handle,
        drops: false,
        queue: None,
        packets: None,
    };
    let expressions = attribute(body, NFGENMSG, RULE_EXPRESSIONS).unwrap_or_default();
    for expression in NlasIterator::new(&expressions[..]).map_while(Result::ok) {
        // Each has a name, and then data of its own kind.
        let part = |path: &[u16]| inside(expression.value(), path);
        match part(&[1]).map(text).as_deref() {
            Some("counter") => rule.packets = part(&[2, 2]).map(big_endian),
            Some("immediate") => rule.drops |= part(&[2, 2, 2, 1]).map(big_endian) == Some(0),
            // An iptables target has a name, a revision, and the structure that the older backend
            // uses.
            Some("target") => match part(&[2, 1]).map(text).as_deref() {
                Some("REJECT") => rule.drops = true,
                Some("NFQUEUE") => {
                    rule.queue = part(&[2, 3]).and_then(|data| QueueTarget::parse(&data))
                }
                _ => {}
            },
            Some("queue") => {
                let [first, count, flags] =
                    [1, 2, 3].map(|kind| part(&[2, kind]).map(|bytes| big_endian(bytes) as u16));
                rule.queue = first
                    .map(|first| QueueTarget::new(first, count.unwrap_or(1), flags.unwrap_or(0)));
            }
            Some("reject") => rule.drops = true,
            Some("log") => {}
            _ => rule.packets = None,
        }
    }
    Some(rule)
}

/// Asking makes the kernel load nf_tables, so call it only where that is there already.
pub fn nftables() -> io::Result<(Vec<Chain>, Vec<Rule>)> {
    let netlink = Netlink::open_for(NETLINK_NETFILTER)?;
    let dump = |kind| netlink.exchange(&raw_request(kind, NLM_F_DUMP, &[0; NFGENMSG], &[]));
    let chains = dump(GET_CHAIN)?
        .iter()
        .filter_map(|body| chain(body))
        .collect();
    let rules = dump(GET_RULE)?
        .iter()
        .filter_map(|body| rule(body))
        .collect();
    Ok((chains, rules))
}
