//! How many packets each cause has lost, from the kernel's counters and its drop reasons together.
//!
//! Many drops are in a counter and have a reason too, and some counters include others. Here each
//! cause gets its own share of both, so that a packet counts once. What came in and is in no share
//! is unexplained.

use shortwire_model::drops::{Cause, Traced, TracedDrop};
use shortwire_model::snapshot::{FirewallQueue, Nic, Qdisc};

use crate::delta::{HostDelta, gain, total};

/// What `whole` has beyond `part`, or 0 if that is at most 1/32 of `part`. Two measurements begin
/// and end a moment apart, so a small difference means nothing.
pub fn remainder(whole: u64, part: u64) -> u64 {
    let rest = whole.saturating_sub(part);
    if rest > part / 32 { rest } else { 0 }
}

/// The protocol counters that belong to a cause and to no other.
fn counters_of(cause: Cause) -> &'static [&'static str] {
    match cause {
        Cause::Malformed => &[
            "IpInHdrErrors",
            "IpExtInTruncatedPkts",
            "Ip6InHdrErrors",
            "Ip6InTruncatedPkts",
        ],
        Cause::SourceValidation => &["TcpExtIPReversePathFilter"],
        Cause::NotForwarded => &["IpInAddrErrors", "Ip6InAddrErrors"],
        Cause::NoRoute => &["IpExtInNoRoutes", "Ip6InNoRoutes", "IpOutNoRoutes"],
        Cause::UnknownProtocol => &["IpInUnknownProtos", "Ip6InUnknownProtos"],
        Cause::Checksum => &["UdpInCsumErrors", "TcpInCsumErrors"],
        Cause::NoListener => &["UdpNoPorts"],
        Cause::ReceiveBuffer => &["UdpRcvbufErrors"],
        Cause::AcceptQueue => &["TcpExtListenOverflows", "TcpExtTCPReqQFullDrop"],
        Cause::TcpBuffer => &[
            "TcpExtTCPBacklogDrop",
            "TcpExtTCPOFODrop",
            "TcpExtTCPZeroWindowDrop",
        ],
        Cause::TcpAuthentication => &[
            "TcpExtTCPMD5NotFound",
            "TcpExtTCPMD5Unexpected",
            "TcpExtTCPMD5Failure",
            "TcpExtTCPAORequired",
            "TcpExtTCPAOBad",
            "TcpExtTCPAOKeyNotFound",
            "TcpExtTCPMinTTLDrop",
        ],
        Cause::Memory => &["UdpMemErrors", "TcpExtTCPRcvQDrop", "TcpExtPFMemallocDrop"],
        Cause::TooBig => &["IpFragFails", "Ip6FragFails"],
        _ => &[],
    }
}

/// The counters of one IP version.
struct IpCounters {
    /// What the names begin with that both versions have.
    prefix: &'static str,
    /// Its other counters in which an incoming packet can end.
    other_ends: &'static [&'static str],
}

const IPV4: IpCounters = IpCounters {
    prefix: "Ip",
    other_ends: &[
        "IpForwDatagrams",
        "IpExtInNoRoutes",
        "IpExtInTruncatedPkts",
        "TcpExtIPReversePathFilter",
    ],
};

const IPV6: IpCounters = IpCounters {
    prefix: "Ip6",
    // Multicast that nobody here has joined ends without a counter of its own.
    other_ends: &[
        "Ip6OutForwDatagrams",
        "Ip6InNoRoutes",
        "Ip6InTruncatedPkts",
        "Ip6InMcastPkts",
    ],
};

/// The difference between what came in and what was delivered, beyond every known loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unexplained {
    pub incoming: u64,
    /// Sends that failed.
    pub outgoing: u64,
    /// Incoming packets that IPVS, or conntrack's reassembly of IPv6, may have taken. Neither
    /// counts what it takes.
    pub doubtful: u64,
}

impl<'a> HostDelta<'a> {
    /// `None` if the probes didn't run.
    pub fn probes(&self) -> Option<&'a Traced> {
        self.extras.traced.as_ref()?.as_ref().ok()
    }

    pub fn why_no_probes(&self) -> &'a str {
        match &self.extras.traced {
            Some(Err(reason)) => reason,
            _ => "the kernel's drop reasons were not taken",
        }
    }

    /// The drops that the probes saw for a cause.
    pub fn drops(&self, cause: Cause) -> impl Iterator<Item = &'a TracedDrop> + use<'a> {
        let is_outer = self.is_outer;
        let all = self.probes().into_iter().flat_map(|traced| &traced.drops);
        all.filter(move |drop| drop.is_outer == is_outer && drop.cause() == cause)
    }

    pub fn traced(&self, cause: Cause) -> u64 {
        self.traced_where(cause, |_| true)
    }

    pub fn traced_where(&self, cause: Cause, wanted: impl Fn(&TracedDrop) -> bool) -> u64 {
        let drops = self.drops(cause).filter(|drop| wanted(drop));
        total(drops.map(|drop| drop.count))
    }

    /// The sum of `count` over the interfaces for which it is known.
    fn sum_over_nics(&self, count: impl Fn(&'a Nic) -> Option<u64>) -> u64 {
        total(self.now.nics.iter().filter_map(count))
    }

    /// The sum of protocol counters. It is 0 on the host around a container, where they count
    /// everyone's traffic.
    fn sum(&self, names: &[&str]) -> u64 {
        if self.is_outer {
            0
        } else {
            total(names.iter().filter_map(|name| self.counter(name)))
        }
    }

    /// What the counters alone say of a cause.
    pub fn counted(&self, cause: Cause) -> u64 {
        let own = self.sum(counters_of(cause));
        match cause {
            Cause::Backlog if !self.is_outer => {
                total(self.loads.values().filter_map(|load| load.dropped))
            }
            Cause::TcIngress => self
                .filtered_by_tc()
                .saturating_sub(self.traced(Cause::TcEgress)),
            Cause::Qdisc => self.sum_over_nics(|nic| Some(self.root_qdisc_drops(nic)?.1)),
            Cause::WrongMac => self.frames_for_other_hosts(),
            Cause::Reassembly => self.failed_reassemblies(),
            Cause::SocketFilter => self.filtered_at_sockets(),
            Cause::Queue => total(self.firewall_queues().into_iter().map(|(_, drops)| drops)),
            // Programs try IPv6 on hosts that have no route for it, and then fall back to IPv4, so
            // that is no loss. A reply can't fall back, and there are at most as many replies as
            // packets delivered.
            Cause::NoRoute => {
                let replies = self
                    .sum(&["Ip6OutNoRoutes"])
                    .min(self.sum(&["Ip6InDelivers"]));
                own.saturating_add(replies)
            }
            _ => own,
        }
    }

    pub fn lost(&self, cause: Cause) -> u64 {
        let counted = self.counted(cause);
        let traced = match cause {
            // The kernel drops fragments half a minute after they came, so the drops that the
            // probes saw belong to an earlier time.
            Cause::Reassembly => 0,
            Cause::SocketFilter => remainder(self.traced(cause), self.drops_at_tapped_sockets()),
            _ => self.traced(cause),
        };
        counted.saturating_add(remainder(traced, counted))
    }

    fn qdisc_drops(&self, nic: &'a Nic, wanted: fn(&Qdisc) -> bool) -> Option<(&'a Qdisc, u64)> {
        let find = |nic: &'a Nic| nic.qdiscs.as_ref()?.iter().find(|qdisc| wanted(qdisc));
        let (before, now) = (find(self.earlier(nic)?)?, find(nic)?);
        if before.kind != now.kind {
            return None;
        }
        Some((now, gain(Some(before.drops), Some(now.drops)).unwrap_or(0)))
    }

    pub fn root_qdisc_drops(&self, nic: &'a Nic) -> Option<(&'a Qdisc, u64)> {
        self.qdisc_drops(nic, |qdisc| qdisc.is_root)
    }

    /// What tc filters dropped, in both directions.
    fn filtered_by_tc(&self) -> u64 {
        let holds_filters = |qdisc: &Qdisc| qdisc.kind == "ingress" || qdisc.kind == "clsact";
        self.sum_over_nics(|nic| Some(self.qdisc_drops(nic, holds_filters)?.1))
    }

    /// Used only without the probes, since the counter can't tell our packets from those that a
    /// switch floods to everyone.
    fn frames_for_other_hosts(&self) -> u64 {
        if self.probes().is_some() || self.is_outer {
            return 0;
        }
        self.sum_over_nics(|nic| {
            if nic.is_promiscuous == Some(true) {
                return None;
            }
            let received = self.nic_counter(nic, "rx_packets")?;
            let dropped = self.nic_counter(nic, "rx_otherhost_dropped")?;
            let is_beyond_flooding = dropped >= 100.max(received / 100);
            is_beyond_flooding.then_some(dropped)
        })
    }

    /// The kernel counts a failure only when a datagram times out. Here it counts when it begins to
    /// wait, and not again at its timeout.
    fn failed_reassemblies(&self) -> u64 {
        let fragments = self.sum(&["IpReasmReqds", "Ip6ReasmReqds"]);
        let failed = self.sum(&["IpReasmFails", "Ip6ReasmFails"]);
        let waiting = self
            .before
            .and_then(|before| before.incomplete_datagrams)
            .zip(self.now.incomplete_datagrams);
        let (before, now) = waiting.unwrap_or_default();
        let lost = failed
            .saturating_add(now)
            .saturating_sub(before)
            .min(fragments);
        // Each CPU may be between two fragments of a healthy datagram.
        let in_progress = if self.sum(&["IpReasmOKs", "Ip6ReasmOKs"]) > 0 {
            self.now.cpus.len() as u64
        } else {
            0
        };
        if failed > 0 || lost > in_progress {
            lost
        } else {
            0
        }
    }

    /// A program on AF_PACKET holds its port with a UDP socket that discards everything. Those
    /// drops are no loss, since the program has its own copy of each packet.
    fn drops_at_tapped_sockets(&self) -> u64 {
        let port_holders = self
            .sockets()
            .filter(|socket| socket.is_tapped && !self.had_a_queue(socket));
        total(port_holders.filter_map(|socket| self.socket_drops(socket)))
    }

    /// The UDP errors that have no counter of their own.
    fn filtered_at_sockets(&self) -> u64 {
        let by_counters = self.sum(&["UdpRcvbufErrors", "UdpInCsumErrors", "UdpMemErrors"]);
        let is_udp = |drop: &TracedDrop| drop.traffic.is_udp() && drop.is_ours;
        let known = total([
            by_counters,
            self.drops_at_tapped_sockets(),
            self.traced_where(Cause::Malformed, is_udp),
            self.traced_where(Cause::Ipsec, is_udp),
        ]);
        remainder(self.sum(&["UdpInErrors"]), known)
    }

    /// Each NFQUEUE with the packets that it lost.
    pub fn firewall_queues(&self) -> Vec<(&'a FirewallQueue, u64)> {
        let before = self.before.and_then(|before| before.firewall.as_ref());
        let (Some(before), Some(now)) = (before, &self.now.firewall) else {
            return Vec::new();
        };
        let lost = |queue: &FirewallQueue| {
            // A queue that has gained or lost its reader counts something else now.
            let is_same = |earlier: &&FirewallQueue| {
                (earlier.number, earlier.has_reader) == (queue.number, queue.has_reader)
            };
            let earlier = before.queues.iter().find(is_same)?;
            gain(Some(earlier.drops), Some(queue.drops))
        };
        now.queues
            .iter()
            .map(|queue| (queue, lost(queue).unwrap_or(0)))
            .collect()
    }

    /// All that conntrack dropped, and the part of it whose entry clashed with another.
    pub fn conntrack_drops(&self) -> Option<(u64, u64)> {
        let before = self.before?.conntrack.as_ref()?;
        let now = self.now.conntrack.as_ref()?;
        let clashed = gain(before.failed_inserts, now.failed_inserts).unwrap_or(0);
        Some((gain(before.drops, now.drops)?.max(clashed), clashed))
    }

    /// The drops on the way out that make a send fail with ENOBUFS.
    fn refused_below_ip(&self) -> u64 {
        let by_devices = self.sum_over_nics(|nic| self.nic_counter(nic, "tx_dropped"));
        let is_our_udp = |drop: &TracedDrop| drop.traffic.is_udp() && !drop.is_incoming;
        let by_tc = match self.probes() {
            Some(_) => total(
                [Cause::Qdisc, Cause::TcEgress].map(|cause| self.traced_where(cause, is_our_udp)),
            ),
            None => self
                .counted(Cause::Qdisc)
                .saturating_add(self.filtered_by_tc()),
        };
        by_devices.saturating_add(by_tc)
    }

    /// Sends that found their socket's buffer full. The kernel's counter also has those that a
    /// qdisc refused.
    pub fn full_send_buffers(&self) -> u64 {
        remainder(self.sum(&["UdpSndbufErrors"]), self.refused_below_ip())
    }

    /// The packets of one IP version that were neither delivered, forwarded, merged nor counted as
    /// an error.
    fn gap(&self, counters: &IpCounters) -> u64 {
        let IpCounters { prefix, other_ends } = counters;
        let count = |name: &str| self.sum(&[&format!("{prefix}{name}")]);
        let merged = count("ReasmReqds").saturating_sub(count("ReasmOKs"));
        let accounted = total([
            self.sum(other_ends),
            merged,
            count("InDelivers"),
            count("InHdrErrors"),
            count("InAddrErrors"),
            count("InUnknownProtos"),
        ]);
        let gap = count("InReceives").saturating_sub(accounted);
        // The counters are read one after another while packets flow, so a small gap is normal.
        if gap > count("InReceives") / 1000 {
            gap
        } else {
            0
        }
    }

    /// The drops that the probes saw and that are in no counter.
    fn uncounted_drops(&self, is_incoming: bool) -> u64 {
        let without_counter = [
            Cause::Other,
            Cause::Ipsec,
            Cause::NeighbourTable,
            Cause::TooBig,
        ]
        .map(|cause| self.traced_where(cause, |drop| drop.is_incoming == is_incoming));
        let beyond_counter = [
            Cause::NoRoute,
            Cause::SourceValidation,
            Cause::Malformed,
            Cause::Neighbour,
        ]
        .map(|cause| self.lost(cause) - self.counted(cause));
        total(without_counter.into_iter().chain(beyond_counter))
    }

    /// Incoming packets that IP did not deliver, and that are no loss.
    fn harmlessly_undelivered(&self) -> u64 {
        let multicast = self.sum_over_nics(|nic| self.nic_counter(nic, "multicast"));
        let unjoined_multicast =
            multicast.saturating_sub(self.sum(&["IpExtInMcastPkts", "Ip6InMcastPkts"]));
        let routine = self.traced_where(Cause::Routine, |drop| drop.is_incoming);
        let queues = self.firewall_queues();
        let queued = total(queues.iter().map(|(queue, _)| queue.waiting));
        total([unjoined_multicast, routine, queued])
    }

    /// `by_firewall` is what its rules dropped. `None` without the counters of IP.
    pub fn unexplained(&self, by_firewall: u64) -> Option<Unexplained> {
        if self.is_outer || self.counter("IpInReceives").is_none() {
            return None;
        }
        let by_conntrack = self.conntrack_drops().map_or(0, |(all, _)| all);
        let by_netfilter = total([by_firewall, by_conntrack, self.lost(Cause::Queue)]);

        let failed_sends = self.sum(&["IpOutDiscards", "Ip6OutDiscards"]);
        let by_buffers = self.sum(&["UdpSndbufErrors"]).max(self.refused_below_ip());
        let by_others = total([
            self.uncounted_drops(false),
            by_buffers,
            self.counted(Cause::TooBig),
        ]);
        let outgoing = remainder(failed_sends, by_others.saturating_add(by_netfilter));
        // Netfilter's counters don't say which way a packet went. A drop that has explained a
        // failed send must not explain an incoming packet too.
        let by_netfilter = by_netfilter.saturating_sub(remainder(failed_sends, by_others));

        let explained = total([
            by_netfilter,
            self.uncounted_drops(true),
            self.harmlessly_undelivered(),
        ]);
        let (ipv4, ipv6) = (self.gap(&IPV4), self.gap(&IPV6));
        let incoming = remainder(ipv4.saturating_add(ipv6), explained);
        let tracked_flows = self.now.conntrack.as_ref().and_then(|table| table.entries);
        let doubtful = if self.now.has_ipvs {
            incoming
        } else if tracked_flows.unwrap_or(0) > 0 {
            incoming.min(ipv6)
        } else {
            0
        };
        Some(Unexplained {
            incoming: incoming - doubtful,
            outgoing,
            doubtful,
        })
    }
}
