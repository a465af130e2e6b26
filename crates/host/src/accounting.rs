//! How many packets each cause has lost, from the kernel's counters and its drop reasons together.
//!
//! Many drops are in a counter and have a reason too, and some counters include others. Here each
//! cause gets its own share of both, so that a packet counts once. What came in and is in no share
//! is unexplained.

use shortwire_model::drops::{Cause, Traced, TracedDrop};
use shortwire_model::snapshot::{FirewallQueue, Nic, Qdisc};

use crate::case::{Case, gain, total};

/// What `whole` has beyond `part`. Two measures begin and end a moment apart, so a sliver is no
/// evidence.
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

impl<'a> Case<'a> {
    /// `None` if the probes didn't run.
    pub fn probes(&self) -> Option<&'a Traced> {
        self.extras.traced.as_ref()?.as_ref().ok()
    }

    pub fn why_no_probes(&self) -> &'a str {
        let error = self
            .extras
            .traced
            .as_ref()
            .and_then(|traced| traced.as_ref().err());
        error.map_or("the kernel's drop reasons were not taken", String::as_str)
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
        total(
            self.drops(cause)
                .filter(|drop| wanted(drop))
                .map(|drop| drop.count),
        )
    }

    /// Around a container the protocol counters are about everyone's traffic, so there they count
    /// for nothing.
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
            Cause::Qdisc => total(
                self.now
                    .nics
                    .iter()
                    .filter_map(|nic| Some(self.root_qdisc_drops(nic)?.1)),
            ),
            Cause::WrongMac => self.frames_for_other_hosts(),
            Cause::Reassembly => self.failed_reassemblies(),
            Cause::SocketFilter => self.filtered_at_sockets(),
            Cause::Queue => total(self.firewall_queues().into_iter().map(|(_, drops)| drops)),
            // Programs try IPv6 on hosts that have none, and then go on with IPv4. Only replies
            // can't do that.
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
            // Fragments are dropped half a minute after they came, so those drops are history.
            Cause::Reassembly => 0,
            Cause::SocketFilter => remainder(self.traced(cause), self.drops_at_tapped_sockets()),
            _ => self.traced(cause),
        };
        counted.saturating_add(remainder(traced, counted))
    }

    fn qdisc_drops(&self, nic: &'a Nic, wanted: fn(&Qdisc) -> bool) -> Option<(&'a Qdisc, u64)> {
        let find = |nic: &'a Nic| nic.qdiscs.as_ref()?.iter().find(|qdisc| wanted(qdisc));
        let (before, now) = (find(self.earlier(nic)?)?, find(nic)?);
        (before.kind == now.kind)
            .then(|| (now, gain(Some(before.drops), Some(now.drops)).unwrap_or(0)))
    }

    pub fn root_qdisc_drops(&self, nic: &'a Nic) -> Option<(&'a Qdisc, u64)> {
        self.qdisc_drops(nic, |qdisc| qdisc.is_root)
    }

    /// In both directions.
    fn filtered_by_tc(&self) -> u64 {
        let holds_filters = |qdisc: &Qdisc| qdisc.kind == "ingress" || qdisc.kind == "clsact";
        total(
            self.now
                .nics
                .iter()
                .filter_map(|nic| Some(self.qdisc_drops(nic, holds_filters)?.1)),
        )
    }

    /// The counter can't tell our packets from those that a switch floods to everyone, as the
    /// probes can.
    fn frames_for_other_hosts(&self) -> u64 {
        if self.probes().is_some() || self.is_outer {
            return 0;
        }
        let beyond_flooding = |nic: &Nic| {
            let received = self.nic_counter(nic, "rx_packets")?;
            self.nic_counter(nic, "rx_otherhost_dropped")
                .filter(|&count| count >= 100.max(received / 100))
        };
        total(
            self.now
                .nics
                .iter()
                .filter(|nic| nic.is_promiscuous != Some(true))
                .filter_map(beyond_flooding),
        )
    }

    /// A datagram fails only when it times out, so those that have begun to wait count now, and not
    /// again then.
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
        let in_hand = if self.sum(&["IpReasmOKs", "Ip6ReasmOKs"]) > 0 {
            self.now.cpus.len() as u64
        } else {
            0
        };
        if failed > 0 || lost > in_hand {
            lost
        } else {
            0
        }
    }

    /// A program on AF_PACKET holds its port with a UDP socket that discards everything. It has its
    /// own copy.
    fn drops_at_tapped_sockets(&self) -> u64 {
        let tapped = self
            .now
            .sockets
            .iter()
            .flatten()
            .filter(|socket| socket.is_tapped);
        let holds_a_port = tapped.filter(|socket| !self.had_a_queue(socket));
        total(holds_a_port.filter_map(|socket| self.socket_drops(socket)))
    }

    /// The UDP errors that have no counter of their own.
    fn filtered_at_sockets(&self) -> u64 {
        let by_counters = self.sum(&["UdpRcvbufErrors", "UdpInCsumErrors", "UdpMemErrors"]);
        let is_udp = |drop: &TracedDrop| drop.traffic.is_udp() && drop.is_ours;
        let by_reasons =
            [Cause::Malformed, Cause::Ipsec].map(|cause| self.traced_where(cause, is_udp));
        let known = total(
            [by_counters, self.drops_at_tapped_sockets()]
                .into_iter()
                .chain(by_reasons),
        );
        remainder(self.sum(&["UdpInErrors"]), known)
    }

    /// Each NFQUEUE with the packets that it lost.
    pub fn firewall_queues(&self) -> Vec<(&'a FirewallQueue, u64)> {
        let (Some(before), Some(now)) = (
            self.before.and_then(|before| before.firewall.as_ref()),
            &self.now.firewall,
        ) else {
            return Vec::new();
        };
        let lost = |queue: &FirewallQueue| {
            // A queue that has gained or lost its reader counts something else now.
            let is_same = |earlier: &&FirewallQueue| {
                (earlier.number, earlier.has_reader) == (queue.number, queue.has_reader)
            };
            gain(
                before
                    .queues
                    .iter()
                    .find(is_same)
                    .map(|earlier| earlier.drops),
                Some(queue.drops),
            )
        };
        now.queues
            .iter()
            .map(|queue| (queue, lost(queue).unwrap_or(0)))
            .collect()
    }

    /// All that conntrack dropped, and the part of it whose entry clashed with another.
    pub fn conntrack_drops(&self) -> Option<(u64, u64)> {
        let (before, now) = (
            self.before?.conntrack.as_ref()?,
            self.now.conntrack.as_ref()?,
        );
        let clashed = gain(before.failed_inserts, now.failed_inserts).unwrap_or(0);
        Some((gain(before.drops, now.drops)?.max(clashed), clashed))
    }

    /// The drops on the way out that make a send fail with ENOBUFS.
    fn refused_below_ip(&self) -> u64 {
        let by_devices = total(
            self.now
                .nics
                .iter()
                .filter_map(|nic| self.nic_counter(nic, "tx_dropped")),
        );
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
    fn gap(&self, is_ipv6: bool) -> u64 {
        let (version, ends): (_, &[&str]) = match is_ipv6 {
            false => (
                "Ip",
                &[
                    "IpForwDatagrams",
                    "IpExtInNoRoutes",
                    "IpExtInTruncatedPkts",
                    "TcpExtIPReversePathFilter",
                ],
            ),
            // Multicast that nobody here has joined ends without a counter of its own.
            true => (
                "Ip6",
                &[
                    "Ip6OutForwDatagrams",
                    "Ip6InNoRoutes",
                    "Ip6InTruncatedPkts",
                    "Ip6InMcastPkts",
                ],
            ),
        };
        let count = |name: &str| self.sum(&[&format!("{version}{name}")]);
        let merged = count("ReasmReqds").saturating_sub(count("ReasmOKs"));
        let others = [
            "InDelivers",
            "InHdrErrors",
            "InAddrErrors",
            "InUnknownProtos",
        ]
        .map(count);
        let gap = count("InReceives")
            .saturating_sub(total([self.sum(ends), merged].into_iter().chain(others)));
        // The counters are read one after another, while packets flow.
        if gap > count("InReceives") / 1000 {
            gap
        } else {
            0
        }
    }

    /// `by_firewall` is what its rules dropped. `None` without the counters of IP.
    pub fn unexplained(&self, by_firewall: u64) -> Option<Unexplained> {
        self.counter("IpInReceives").filter(|_| !self.is_outer)?;
        let by_conntrack = self.conntrack_drops().map_or(0, |(all, _)| all);
        let by_netfilter = total([by_firewall, by_conntrack, self.lost(Cause::Queue)]);
        // These have a reason and no counter.
        let uncounted = |is_incoming: bool| {
            let causes = [
                Cause::Other,
                Cause::Ipsec,
                Cause::NeighbourTable,
                Cause::TooBig,
            ];
            let own = causes
                .map(|cause| self.traced_where(cause, |drop| drop.is_incoming == is_incoming));
            let beyond_counters = [
                Cause::NoRoute,
                Cause::SourceValidation,
                Cause::Malformed,
                Cause::Neighbour,
            ]
            .map(|cause| self.lost(cause) - self.counted(cause));
            total(own.into_iter().chain(beyond_counters))
        };

        let failed_sends = self.sum(&["IpOutDiscards", "Ip6OutDiscards"]);
        let by_buffers = self.sum(&["UdpSndbufErrors"]).max(self.refused_below_ip());
        let by_others = total([uncounted(false), by_buffers, self.counted(Cause::TooBig)]);
        let outgoing = remainder(failed_sends, by_others.saturating_add(by_netfilter));
        // Netfilter's counters don't say which way a packet went, and it explains only one.
        let by_netfilter = by_netfilter.saturating_sub(remainder(failed_sends, by_others));

        let at_nics = total(
            self.now
                .nics
                .iter()
                .filter_map(|nic| self.nic_counter(nic, "multicast")),
        );
        let unjoined_multicast =
            at_nics.saturating_sub(self.sum(&["IpExtInMcastPkts", "Ip6InMcastPkts"]));
        let routine = self.traced_where(Cause::Routine, |drop| drop.is_incoming);
        let queued = total(
            self.firewall_queues()
                .into_iter()
                .map(|(queue, _)| queue.waiting),
        );
        let explained = total([
            by_netfilter,
            uncounted(true),
            unjoined_multicast,
            routine,
            queued,
        ]);
        let (ipv4, ipv6) = (self.gap(false), self.gap(true));
        let incoming = remainder(ipv4.saturating_add(ipv6), explained);
        let is_tracking = self
            .now
            .conntrack
            .as_ref()
            .is_some_and(|table| table.entries > Some(0));
        let doubtful = match (self.now.has_ipvs, is_tracking) {
            (true, _) => incoming,
            (false, true) => incoming.min(ipv6),
            (false, false) => 0,
        };

        Some(Unexplained {
            incoming: incoming - doubtful,
            outgoing,
            doubtful,
        })
    }
}
