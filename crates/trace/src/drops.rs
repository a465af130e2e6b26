//! The kernel's reasons for dropping packets, in words.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;

use shortwire_model::explain::KernelDrop;
use shortwire_sys::namespace::Network;
use shortwire_sys::trace::{DropCount, EVERY_DROP, Filter, Tracer};

use crate::symbols::Symbols;

/// Counts every packet that the kernel drops in one namespace.
pub struct DropWatch {
    tracer: Tracer,
    _link: OwnedFd,
    earlier: Vec<DropCount>,
    names: Names,
}

impl DropWatch {
    /// The error says why it can't.
    pub fn start(network: &Network) -> Result<Self, String> {
        let start = || {
            let tracer = Tracer::new(&Filter::for_drops(network.inode))?;
            Ok(Self {
                _link: tracer.load(EVERY_DROP)?.attach()?,
                names: Names::read(&tracer),
                tracer,
                earlier: Vec::new(),
            })
        };
        start().map_err(|error| crate::probes::refusal(&error))
    }

    /// The drops since the last call.
    pub fn take(&mut self) -> Result<Vec<KernelDrop>, String> {
        let totals = self.tracer.drops().map_err(|error| crate::probes::refusal(&error))?;
        let drops = since(&std::mem::replace(&mut self.earlier, totals), &self.earlier);
        Ok(self.names.describe(&drops))
    }
}

/// What each count has gained.
pub fn since(before: &[DropCount], after: &[DropCount]) -> Vec<DropCount> {
    let gained = |now: &DropCount| {
        let then = before.iter().find(|then| (then.cause, then.is_request) == (now.cause, now.is_request));
        DropCount { count: now.count - then.map_or(0, |then| then.count), ..*now }
    };
    after.iter().map(gained).filter(|drop| drop.count > 0).collect()
}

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

pub fn describe(tracer: &Tracer, drops: &[DropCount]) -> Vec<KernelDrop> {
    if drops.is_empty() { Vec::new() } else { Names::read(tracer).describe(drops) }
}

struct Names {
    reasons: HashMap<u32, String>,
    symbols: Symbols,
}

impl Names {
    fn read(tracer: &Tracer) -> Self {
        Self { reasons: tracer.drop_reasons(), symbols: Symbols::of_kernel() }
    }

    /// Most frequent first.
    fn describe(&self, drops: &[DropCount]) -> Vec<KernelDrop> {
        let Self { reasons, symbols } = self;
        let mut counts: BTreeMap<_, u64> = BTreeMap::new();
        for &DropCount { cause: (code, place), is_request, count } in
            drops.iter().filter(|drop| drop.count > 0)
        {
            let reason = reasons.get(&code).cloned().unwrap_or_else(|| format!("REASON_{code}"));
            *counts.entry((reason, symbols.name(place), is_request)).or_default() += count;
        }
        let describe =
            |((reason, place, is_request), count): ((String, Option<&str>, bool), u64)| KernelDrop {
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
}
