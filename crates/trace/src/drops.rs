//! The kernel's reasons for dropping packets, in words.

use std::collections::BTreeMap;

use shortwire_model::explain::KernelDrop;
use shortwire_sys::trace::{DropCount, Tracer};

use crate::symbols::Symbols;

fn meaning(reason: &str) -> Option<&'static str> {
    Some(match reason {
        "NO_SOCKET" => "nothing listens on the port",
        "NETFILTER_DROP" => "a firewall rule, or a full conntrack table",
        "SOCKET_RCVBUFF" => "the socket's receive buffer was full",
        "PROTO_MEM" => "the protocol's memory limit was reached",
        "SOCKET_BACKLOG" => "the socket's backlog was full",
        "SOCKET_FILTER" => "a filter on the socket or its cgroup",
        "CPU_BACKLOG" => "the CPU's backlog was full",
        "FULL_RING" => "the device's ring was full",
        "IP_RPFILTER" => "source validation (rp_filter)",
        "TC_INGRESS" | "TC_EGRESS" => "a tc filter",
        "XDP" => "an XDP program",
        "IP_INNOROUTES" | "IP_OUTNOROUTES" | "IP_INADDRERRORS" => "no route",
        "NEIGH_FAILED" | "NEIGH_QUEUEFULL" => "the next hop did not answer",
        "PKT_TOO_BIG" => "larger than the MTU",
        _ if reason.starts_with("QDISC_") => "the qdisc",
        _ if reason.ends_with("_CSUM") => "a bad checksum",
        _ => return None,
    })
}

/// Most frequent first.
pub fn describe(tracer: &Tracer, drops: &[DropCount]) -> Vec<KernelDrop> {
    if drops.is_empty() {
        return Vec::new();
    }
    let (reasons, symbols) = (tracer.drop_reasons(), Symbols::of_kernel());
    let mut counts: BTreeMap<_, u64> = BTreeMap::new();
    for &DropCount { cause: (code, place), is_request, count } in drops.iter().filter(|drop| drop.count > 0) {
        let reason = reasons.get(&code).cloned().unwrap_or_else(|| format!("REASON_{code}"));
        *counts.entry((reason, symbols.name(place), is_request)).or_default() += count;
    }
    let describe = |((reason, place, is_request), count): ((String, Option<&str>, bool), u64)| KernelDrop {
        meaning: meaning(&reason).map(Into::into),
        reason,
        place: place.map(Into::into),
        is_request,
        count,
    };
    let mut drops: Vec<KernelDrop> = counts.into_iter().map(describe).collect();
    drops.sort_by_key(|drop| std::cmp::Reverse(drop.count));
    drops
}
