//! The causes that need no rule of their own, and the packets that no cause explains.

use std::collections::BTreeMap;

use shortwire_model::doctor::{Place, Severity};
use shortwire_model::drops::Cause;

use super::firewall::lost_to_rules;
use super::{Loss, need_counter};
use crate::accounting::remainder;
use crate::delta::{HostDelta, total};
use crate::rules::{Checked, Report, Rule, critical_if, plural};

pub static OTHER: Rule = Rule {
    id: "kernel-drop",
    when: "The kernel drops packets for any other reason that does harm, such as a bad checksum, \
           source validation, a missing route, or a tc, XDP or socket filter. Without root, only \
           the reasons that have a counter show. It is only `info` below 5 packets or 0.1%.",
    remedy: "It depends on the reason, which the finding names.",
    why: "These are in none of the usual drop counters, so the server looks healthy while its \
          clients time out.",
    cost: "If the fix lifts a filter or a check, what that kept out gets in.",
    applies_outside: true,
    check: other,
};

struct Described {
    cause: Cause,
    subject: &'static str,
    /// Follows "The kernel dropped 9 packets".
    because: &'static str,
    fix: &'static str,
}

const DESCRIBED: &[Described] = &[
    Described {
        cause: Cause::Xdp,
        subject: "XDP",
        because: "on the verdict of an XDP program",
        fix: "`ip link` shows which interface has an XDP program.",
    },
    Described {
        cause: Cause::TcIngress,
        subject: "TC_INGRESS",
        because: "on the verdict of a tc filter",
        fix: "`tc -s filter show dev INTERFACE ingress` and `egress` list the filters, and \
              `bpftool net` the BPF programs.",
    },
    Described {
        cause: Cause::TcEgress,
        subject: "TC_EGRESS",
        because: "on their way out, on the verdict of a tc filter",
        fix: "`tc -s filter show dev INTERFACE egress` lists the filters, and `bpftool net` the \
              BPF programs.",
    },
    Described {
        cause: Cause::Malformed,
        subject: "IP_INHDR",
        because: "whose TTL had run out, or whose headers were damaged or cut short",
        fix: "Look for a routing loop with `traceroute`. `tcpdump -v` shows the damage and the \
              sender.",
    },
    Described {
        cause: Cause::SourceValidation,
        subject: "IP_RPFILTER",
        because: "because the route back to their source leads through another interface, or \
                  nowhere (rp_filter)",
        fix: "Add a route back to those sources by the same interface, or set rp_filter to 2.",
    },
    Described {
        cause: Cause::NoRoute,
        subject: "NOROUTES",
        because: "or attempts to connect, because it has no route for them",
        fix: "`ip route get ADDRESS` shows whether a route is missing, or is a blackhole on \
              purpose.",
    },
    Described {
        cause: Cause::Ipsec,
        subject: "XFRM_POLICY",
        because: "because an IPsec policy refused them",
        fix: "`ip xfrm policy` lists the policies, and /proc/net/xfrm_stat counts their refusals.",
    },
    Described {
        cause: Cause::UnknownProtocol,
        subject: "IP_NOPROTO",
        because: "of an IP protocol that this host doesn't speak",
        fix: "If they belong to a tunnel, set up its end here. `tcpdump 'not tcp and not udp'` \
              shows them.",
    },
    Described {
        cause: Cause::Checksum,
        subject: "CSUM",
        because: "with a bad checksum",
        fix: "Check the sender's checksum offload, and any NAT or tunnel on the way.",
    },
    Described {
        cause: Cause::SocketFilter,
        subject: "SOCKET_FILTER",
        because: "at their socket: a filter on it or on its cgroup refused them, or an IPsec \
                  policy did, or their UDP length was wrong",
        fix: "`ss -uap --bpf` shows a socket's own filter, and `bpftool cgroup tree` those of \
              cgroups, such as systemd's IPAddressDeny.",
    },
    Described {
        cause: Cause::TcpAuthentication,
        subject: "TCP_AUTH",
        because: "that failed TCP's check of their signature or their TTL",
        fix: "Give both ends the same MD5 or TCP-AO key, and the same TTL limit.",
    },
    Described {
        cause: Cause::Memory,
        subject: "PROTO_MEM",
        because: "because the memory for all sockets had run out, or a TCP socket's own buffer \
                  was full",
        fix: "If `mem` in /proc/net/sockstat is near net.ipv4.udp_mem or tcp_mem, raise that, or \
              the cgroup's memory limit. If not, `ss -tmp` shows which socket drops.",
    },
    Described {
        cause: Cause::TooBig,
        subject: "PKT_TOO_BIG",
        because: "that were larger than the MTU and could not be fragmented",
        fix: "A few are normal on a router or a tunnel, since that is how senders learn the \
              path's MTU. If it goes on, let the ICMP errors reach them, send smaller messages, \
              or raise the MTU.",
    },
    Described {
        cause: Cause::NeighbourTable,
        subject: "NEIGH_CREATEFAIL",
        because: "because the neighbour table was full",
        fix: "Raise net.ipv4.neigh.default.gc_thresh3, and its twin for IPv6.",
    },
    Described {
        cause: Cause::NoListener,
        subject: "NO_SOCKET",
        because: "of this container, which it sent to a port of the host where nothing listens",
        fix: "Compare the host's `ss -tulpn` with where the container sends.",
    },
];

/// Counts and reports what the probes saw of a cause beyond the `known` packets, under the kernel's
/// own reasons.
pub fn report_by_reason(
    delta: &HostDelta<'_>,
    report: &mut Report,
    cause: Cause,
    known: u64,
    place: Place,
    fix: &str,
) {
    let mut rest = remainder(delta.traced(cause), known);
    let mut reasons: BTreeMap<_, u64> = BTreeMap::new();
    for drop in delta.drops(cause) {
        *reasons
            .entry((drop.reason.as_str(), drop.place.as_deref(), drop.meaning()))
            .or_default() += drop.count;
    }
    let mut reasons: Vec<_> = reasons.into_iter().collect();
    reasons.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    for ((reason, function, meaning), count) in reasons {
        let lost = count.min(rest);
        if lost == 0 {
            break;
        }
        rest -= lost;
        report.add_lost(place, lost);
        let meaning = meaning
            .map(|meaning| format!(": {meaning}"))
            .unwrap_or_default();
        let function = function
            .map(|function| format!(", in {function}"))
            .unwrap_or_default();
        let summary = format!(
            "The kernel dropped {}{meaning} ({reason}{function}).",
            plural(lost, "packet")
        );
        let severity = Loss::of(delta, cause, lost).severity_beyond_strays();
        report
            .add_finding(severity, summary, fix)
            .about(reason)
            .packets(lost);
    }
}

fn other(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "UdpInErrors")?;
    for described in DESCRIBED {
        let Described {
            cause,
            subject,
            because,
            fix,
        } = *described;
        // Except on the host around a container, a missing listener has a rule of its own.
        if cause == Cause::NoListener && !delta.is_outer {
            continue;
        }
        let lost = delta.lost(cause);
        report.add_lost(Place::Other, lost);
        if lost > 0 {
            let summary = format!("The kernel dropped {} {because}.", plural(lost, "packet"));
            let severity = Loss::of(delta, cause, lost).severity_beyond_strays();
            report
                .add_finding(severity, summary, fix)
                .about(subject)
                .packets(lost);
        }
    }
    let fix = "`tcpdump -nv` shows what arrives, and from where. `perf record -ag -e \
               skb:kfree_skb` shows how the kernel gets to that drop.";
    report_by_reason(delta, report, Cause::Other, 0, Place::Other, fix);
    Ok(())
}

pub static UNEXPLAINED: Rule = Rule {
    id: "unexplained-loss",
    when: "IP took in more packets than it delivered, forwarded or dropped for a known cause, or \
           sends failed for no known cause. It is `critical` from 100 packets and 1%, and \
           otherwise `info`. With IPVS, and for IPv6 with conntrack, it is always `info` and not \
           in `lost`, since those take packets without counting them.",
    remedy: "Run `doctor` as root on the live host, where the kernel gives its reasons.",
    why: "The packets are gone, and no counter says where. Most often a firewall dropped them.",
    cost: "Nothing.",
    applies_outside: false,
    check: unexplained,
};

fn unexplained_fix(delta: &HostDelta<'_>) -> &'static str {
    match delta.probes() {
        Some(_) => {
            "Look for something that takes packets away without dropping them: `nft list ruleset` \
             for `fwd` and `synproxy`, and `lsmod` for a product's own module."
        }
        None => {
            "The kernel's drop reasons would tell. For those, `shortwire doctor` must run on the \
             live host, as root and with BPF."
        }
    }
}

fn unexplained(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "IpInReceives")?;
    let unexplained = delta.unexplained(lost_to_rules(delta)).unwrap_or_default();
    report.unexplained = Some(total([
        unexplained.incoming,
        unexplained.outgoing,
        unexplained.doubtful,
    ]));
    report.add_lost(
        Place::Other,
        unexplained.incoming.saturating_add(unexplained.outgoing),
    );
    let fix = unexplained_fix(delta);
    let severity = |loss: Loss| critical_if(loss.severity() == Severity::Critical);
    if unexplained.incoming > 0 {
        let summary = format!(
            "{} came in and never reached a socket, and no counter says why.",
            plural(unexplained.incoming, "packet")
        );
        report
            .add_finding(
                severity(Loss::incoming(delta, unexplained.incoming)),
                summary,
                fix,
            )
            .about("incoming")
            .packets(unexplained.incoming);
    }
    if unexplained.outgoing > 0 {
        let summary = format!(
            "{} failed on the way out, and no counter says why.",
            plural(unexplained.outgoing, "send")
        );
        report
            .add_finding(
                severity(Loss::outgoing(delta, unexplained.outgoing)),
                summary,
                fix,
            )
            .about("outgoing")
            .packets(unexplained.outgoing);
    }
    if unexplained.doubtful > 0 {
        let taker = if delta.now.has_ipvs {
            "IPVS forwarded them"
        } else {
            "they were IPv6 fragments that conntrack held or merged"
        };
        let summary = format!(
            "{} came in and never reached a socket. Either {taker}, or they were lost.",
            plural(unexplained.doubtful, "packet")
        );
        report
            .add_finding(Severity::Info, summary, fix)
            .about("uncertain")
            .count("packets", unexplained.doubtful);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info, Warning};
    use shortwire_model::drops::Traffic;

    use crate::rules::fixture::Host;

    #[test]
    fn a_drop_with_a_counter_and_a_reason_counts_once() {
        let mut host = Host::healthy();
        host.raise("UdpInErrors", 700)
            .raise("UdpInCsumErrors", 700)
            .trace("UDP_CSUM", "udp_rcv", Traffic::Udp, 703);
        assert_eq!(host.only("kernel-drop", Warning).subject.unwrap(), "CSUM");
        assert_eq!(host.doctor().lost.total, Some(700));
    }

    #[test]
    fn routine_drops_are_no_loss() {
        let mut host = Host::healthy();
        host.trace("TCP_OLD_DATA", "tcp_data_queue", Traffic::TcpData, 9000)
            .trace("SOCKET_RCVBUFF", "packet_rcv", Traffic::Udp, 9000)
            .trace(
                "NOT_SPECIFIED",
                "ip_rcv_finish_core",
                Traffic::UdpMulticast,
                9000,
            )
            .trace(
                "UNHANDLED_PROTO",
                "__netif_receive_skb_core",
                Traffic::Control,
                9000,
            )
            .raise_nic("rx_dropped", 9000)
            .assert_calm();
        assert_eq!(host.doctor().lost.total, Some(0));
    }

    #[test]
    fn a_reason_of_a_later_kernel_is_a_loss() {
        let finding = Host::healthy()
            .trace("NEW_IDEA", "new_rcv", Traffic::Udp, 9000)
            .only("kernel-drop", Critical);
        assert_eq!(
            finding.summary,
            "The kernel dropped 9,000 packets (NEW_IDEA, in new_rcv)."
        );
    }

    #[test]
    fn what_came_in_and_went_nowhere_is_unexplained_until_a_cause_has_it() {
        let mut host = Host::healthy();
        host.raise("IpInReceives", 9000)
            .only("unexplained-loss", Critical);
        assert_eq!(
            (host.doctor().unexplained, host.doctor().lost.total),
            (Some(9000), Some(9000))
        );
        host.now.has_ipvs = true;
        host.only("unexplained-loss", Info);
        host.trace("NETFILTER_DROP", "nft_do_chain", Traffic::Udp, 9000)
            .only("firewall-drop", Critical);
        assert_eq!(
            (host.doctor().unexplained, host.doctor().lost.total),
            (Some(0), Some(9000))
        );
    }
}
