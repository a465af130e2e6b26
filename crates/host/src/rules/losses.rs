//! The places where packets are lost, in path order, but for the firewall.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Severity;
use shortwire_model::explain::KernelDrop;
use shortwire_model::snapshot::Socket;
use shortwire_model::units::show_count;

use super::{Checked, Report, Rule, few, interfaces, need, need_two, quoted, some};
use crate::case::{Case, gain, process_name, socket_name, total};

/// For packets that were wanted.
fn loss_severity(case: &Case<'_>, lost: u64) -> Severity {
    if lost >= 100 && case.received().is_some_and(|received| lost >= received / 100) {
        Severity::Critical
    } else {
        Severity::Warning
    }
}

/// For packets that may have been unwanted: any host on a network gets a few of those.
pub fn refusal_severity(case: &Case<'_>, lost: u64) -> Severity {
    super::warning_if(lost >= 5 && case.received().is_none_or(|received| lost >= received / 1000))
}

pub fn doubled(case: &Case<'_>, sysctl: &str, at_least: u64) -> String {
    format!(
        "`sysctl -w {sysctl}={}`",
        case.now.sysctls.get(sysctl).map_or(0, |value| value.saturating_mul(2)).max(at_least)
    )
}

pub static NIC: Rule = Rule {
    id: "nic-drop",
    when: "An interface's counters of missed, overrun or damaged packets rise. Its general `dropped` counters count only from 100 packets and 1%, since they include unknown protocols.",
    remedy: "A larger ring, and more CPUs for the interrupts. For damaged frames, check the cable and the optics.",
    why: "These packets never reached the kernel's stack or the wire, so no socket and no log knows of them.",
    cost: "A larger ring holds a longer queue, and changing it resets the link.",
    applies_outside: true,
    check: nic,
};

fn nic(case: &Case<'_>, report: &mut Report) -> Checked {
    need_two(case)?;
    let backlog = total(case.loads.values().filter_map(|load| load.dropped));
    report.each(
        interfaces(case)?.filter(|nic| nic.lower.is_empty() && case.earlier(nic).is_some()),
        |nic, report| {
            let received = super::need_of(case.nic_counter(nic, "rx_packets"), case, "packet counts", nic)?;
            let gained = |name| case.nic_counter(nic, name).unwrap_or(0);
            let missed = ["rx_missed_errors", "rx_fifo_errors", "rx_over_errors"]
                .map(gained)
                .into_iter()
                .max()
                .unwrap_or(0);
            let damaged = total(["rx_crc_errors", "rx_length_errors", "rx_frame_errors"].map(gained));
            // A full backlog is counted here too, at both ends of a veth.
            let unexplained = |dropped: u64, of: u64| { Some(dropped.saturating_sub(backlog))
                    .filter(|&count| count >= 100.max(of / 100))
            };
            // /proc/net/dev, and some drivers, count the missed ones as dropped too.
let rx_dropped = gained("rx_dropped").saturating_sub(missed);
let other = total( [unexplained(rx_dropped, received), unexplained(gained("tx_dropped"), gained("tx_packets"))]
                    .into_iter()
                    .flatten(),
            );
            let lost = total([missed, damaged, other]);
            report.add_lost(lost);
            if lost > 0 {
                let name = quoted(&nic.name);
                let ring = nic
                    .rings
                    .as_ref()
                    .and_then(|rings| rings.get("rx").zip(rings.get("max_rx")))
                    .filter(|(now, most)| now < most);
                let fix = match ring {
                    _ if damaged > missed.max(other) => {
                        "Check the cable, the optics and the switch's port.".into()
                    }
                    _ if other > missed => format!("Check that both ends of the link have the same MTU and VLANs. `ethtool -S {name}` has the driver's own reasons."),
Some((now, most)) => format!(
                        "`ethtool -G {name} rx {}`, and see that its IRQs have enough CPUs.",
                        now.saturating_mul(4).min(*most)
                    ),
                    None => {
                        format!("Give its IRQs more CPUs. `ethtool -S {name}` has the driver's own reasons.")
                    }
                };
                let summary = format!(
                    "{} lost {}: {} for want of room, {} damaged, {} dropped.",
                    nic.name,
                    some(lost, "packet"),
                    show_count(missed),
                    show_count(damaged),
                    show_count(other)
                );
                report
                    .find(loss_severity(case, lost), summary, fix)
                    .about(&nic.name)
                    .count("packets", lost)
                    .count("missed", missed)
                    .count("damaged", damaged);
            }
            Ok(())
        },
    )
}

pub static BACKLOG: Rule = Rule {
    id: "backlog-drop",
    when: "A CPU's backlog overflows. RPS, veth and loopback use it, and the count is the whole host's.",
    remedy: "Raise `net.core.netdev_max_backlog`, or spread the work over more CPUs.",
    why: "Packets were handed to a CPU faster than it could take them.",
    cost: "A longer backlog only absorbs bursts, and adds their delay.",
    applies_outside: false,
    check: backlog,
};

fn backlog(case: &Case<'_>, report: &mut Report) -> Checked {
    need_two(case)?;
    let lost = need(
        case.loads.values().filter_map(|load| load.dropped).reduce(u64::saturating_add),
        case.now,
        "softnet",
    )?;
    report.add_lost(lost);
    if lost > 0 {
        let cpus: CpuSet =
            case.loads.iter().filter(|(_, load)| load.dropped > Some(0)).map(|(&id, _)| id).collect();
        let fix = format!(
            "{}, or spread the work over more CPUs with RPS.",
            doubled(case, "net.core.netdev_max_backlog", 2000)
        );
        report
            .find(
                loss_severity(case, lost),
                format!("The backlog of CPU {cpus} dropped {}.", some(lost, "packet")),
                fix,
            )
            .count("packets", lost);
    }
    Ok(())
}

pub static NO_LISTENER: Rule = Rule {
    id: "no-listener",
    when: "Packets come to a port that no socket has. For TCP that needs root. It is only `info` below 5 packets or 0.1%.",
    remedy: "Start the server, or correct its address or the clients'.",
    why: "The server is down, restarting or bound to another address, or replies come after their client has gone.",
    cost: "Nothing.",
    applies_outside: false,
    check: no_listener,
};

fn no_listener(case: &Case<'_>, report: &mut Report) -> Checked {
    let lost =
        need_two(case).and_then(|_| need(case.counter("UdpNoPorts"), case.now, "protocol counters"))?;
    let is_tcp = |drop: &KernelDrop| {
        drop.reason == "NO_SOCKET" && drop.place.as_ref().is_some_and(|place| place.starts_with("tcp"))
    };
    for (transport, lost, flag) in
        [("UDP", lost, ""), ("TCP", by_kernel(case, is_tcp).unwrap_or(0), " --tcp")]
    {
        report.add_lost(lost);
        if lost > 0 {
            let fix = format!(
                "Compare `ss -tulpn` with where the clients send. `shortwire explain --port N{flag}` confirms a port."
            );
            let summary =
                format!("{} came to a {transport} port where nothing listens.", some(lost, "packet"));
            report.find(refusal_severity(case, lost), summary, fix).about(transport).count("packets", lost);
        }
    }
    Ok(())
}

pub static SOCKET_BUFFER: Rule = Rule {
    id: "socket-buffer-overflow",
    when: "A UDP socket's receive buffer, or a TCP listener's accept queue, overflows.",
    remedy: "Read faster, with more workers. A larger buffer helps only against bursts.",
    why: "The packets had come all the way, and the application did not read them in time.",
    cost: "A larger buffer makes each request wait longer under overload.",
    applies_outside: false,
    check: socket_buffer,
};

fn socket_buffer(case: &Case<'_>, report: &mut Report) -> Checked {
    let lost =
        need_two(case).and_then(|_| need(case.counter("UdpRcvbufErrors"), case.now, "protocol counters"))?;
    let refused = case.counter("TcpExtListenOverflows").unwrap_or(0);
    report.add_lost(lost.saturating_add(refused));
    let name = |socket: &Socket| {
        let owners: Vec<String> = case.owners(socket).map(process_name).collect();
        if owners.is_empty() {
            socket_name(socket)
        } else {
            format!("{} of {}", socket_name(socket), few(&owners, ", "))
        }
    };
    if lost > 0 {
        let dropping = |socket| Some((case.socket_drops(socket).filter(|&drops| drops > 0)?, socket));
        let mut sockets: Vec<(u64, &Socket)> =
            case.now.sockets.iter().flatten().filter_map(dropping).collect();
        // A socket's own count also has what its filter rejects, as on one that only holds a port for AF_PACKET.
        if total(sockets.iter().map(|(drops, _)| *drops)) > lost.saturating_add(lost / 10) {
            sockets.retain(|(_, socket)| case.had_a_queue(socket));
        }
        sockets.sort_by_key(|(drops, _)| std::cmp::Reverse(*drops));
        let shares: Vec<String> = sockets
            .iter()
            .map(|(drops, socket)| format!("{} at {}", show_count(*drops.min(&lost)), name(socket)))
            .collect();
        let places = if shares.is_empty() {
            ", at a socket that is not in the samples".into()
        } else {
            format!(": {}", few(&shares, "; "))
        };
        let fix = format!(
            "Add workers or make them faster. For bursts, raise the server's own buffer setting (SO_RCVBUF), which `ss -uam` shows as rb. {} lifts the cap on that, and {} is for a server that sets none. Then restart it.",
            doubled(case, "net.core.rmem_max", 4 << 20),
            doubled(case, "net.core.rmem_default", 1 << 20)
        );
        let draft = report
            .find(
                loss_severity(case, lost),
                format!("Full receive buffers dropped {}{places}.", some(lost, "packet")),
                fix,
            )
            .count("packets", lost);
        if let Some((_, worst)) = sockets.first() {
            draft
                .about(name(worst))
                .count("queued_bytes", worst.queued)
                .count("inode", worst.inode)
                .evidence("pid", worst.owners.last().map(|&pid| pid.into()));
        }
    }
    if refused > 0 {
        let listeners =
            case.now.sockets.iter().flatten().filter(|socket| socket.drops.is_none() && socket.queued > 0);
        let place = listeners
            .max_by_key(|socket| socket.queued)
            .map(|socket| format!(". The longest is at {}", name(socket)))
            .unwrap_or_default();
        let fix = format!(
            "Accept faster, or raise the server's backlog and {}.",
            doubled(case, "net.core.somaxconn", 8192)
        );
        report
            .find(
                loss_severity(case, refused),
                format!("Full accept queues dropped {}{place}.", some(refused, "packet")),
                fix,
            )
            .count("packets", refused);
    }
    Ok(())
}

pub static QDISC: Rule = Rule {
    id: "qdisc-drop",
    when: "An interface's queueing discipline drops packets on their way out.",
    remedy: "Raise the shaper's rate or the queue's limit, or send less.",
    why: "The sender is usually not told, and what is not dropped waits in a full queue.",
    cost: "A longer queue adds delay, and a higher rate takes bandwidth that the shaper kept for others.",
    applies_outside: true,
    check: qdisc,
};

fn qdisc(case: &Case<'_>, report: &mut Report) -> Checked {
    need_two(case)?;
    for (nic, earlier) in interfaces(case)?.filter_map(|nic| Some((nic, case.earlier(nic)?))) {
        let (before, now) = need(earlier.qdiscs.as_ref().zip(nic.qdiscs.as_ref()), case.now, "qdiscs")?;
        let [before, now] = [before, now].map(|qdiscs| qdiscs.iter().find(|qdisc| qdisc.is_root));
        let Some((before, now)) = before.zip(now).filter(|(before, now)| before.kind == now.kind) else {
            continue;
        };
        let lost = gain(Some(before.drops), Some(now.drops)).unwrap_or(0);
        report.add_lost(lost);
        if lost > 0 {
            let knob = if ["tbf", "htb", "hfsc", "cake", "netem"].contains(&now.kind.as_str()) {
                "rate"
            } else {
                "limit"
            };
            let fix = format!(
                "Raise its {knob} with `tc qdisc change`, or send less. `tc -s qdisc show dev {}` has its settings.",
                quoted(&nic.name)
            );
            let summary = format!(
                "The {} qdisc of {} dropped {}, and holds {}.",
                now.kind,
                nic.name,
                some(lost, "packet"),
                some(now.backlog_bytes, "byte")
            );
            report
                .find(loss_severity(case, lost), summary, fix)
                .about(&nic.name)
                .count("packets", lost)
                .count("backlog_bytes", now.backlog_bytes);
        }
    }
    Ok(())
}

pub static OTHER: Rule = Rule {
    id: "kernel-drop",
    when: "The kernel drops packets for a bad checksum, source validation, a missing route or neighbour, a tc or XDP filter, or UDP's memory limit. Without root only the first two show. It is only `info` below 5 packets or 0.1%.",
    remedy: "It depends on the reason, which the finding names.",
    why: "These are in none of the usual drop counters, so the server looks healthy while its clients time out.",
    cost: "A filter or a check that is lifted lets in what it kept out.",
    applies_outside: false,
    check: other,
};

/// The kernel's reason or the end of it, the counters that count it too, and what to do.
const OTHER_REASONS: [(&str, &[&str], &str); 9] = [
    (
        "_CSUM",
        &["UdpInCsumErrors", "TcpInCsumErrors"],
        "Check the sender's checksum offload, and any NAT or tunnel on the way.",
    ),
    (
        "IP_RPFILTER",
        &["TcpExtIPReversePathFilter"],
        "Add a route back to those sources by the same interface, or set rp_filter to 2.",
    ),
    ("PROTO_MEM", &["UdpMemErrors"], "Raise net.ipv4.udp_mem, or shrink the sockets' buffers."),
    ("NOROUTES", &[], "Add the missing route: `ip route get ADDRESS` shows what is used."),
    ("NEIGH_FAILED", &[], "`ip neighbour` shows the next hop that doesn't answer."),
    ("NEIGH_QUEUEFULL", &[], "`ip neighbour` shows the next hop that doesn't answer."),
    ("TC_INGRESS", &[], "`tc filter show dev IF ingress` lists the filters."),
    ("TC_EGRESS", &[], "`tc filter show dev IF egress` lists the filters."),
    ("XDP", &[], "`ip link` shows which interface has an XDP program."),
];

/// The drops that the kernel gave a reason for, as far as they are `wanted`.
pub fn by_kernel(case: &Case<'_>, wanted: impl Fn(&KernelDrop) -> bool) -> Option<u64> {
    let drops = case.extras.kernel_drops.as_ref()?.as_ref().ok()?;
    Some(total(drops.iter().filter(|drop| wanted(drop)).map(|drop| drop.count)))
}

fn other(case: &Case<'_>, report: &mut Report) -> Checked {
    need_two(case).and_then(|_| need(case.counter("UdpInErrors"), case.now, "protocol counters"))?;
    for (reason, counters, fix) in OTHER_REASONS {
        let counted = total(counters.iter().filter_map(|name| case.counter(name)));
        let lost = if counted > 0 {
            counted
        } else {
            by_kernel(case, |drop| drop.reason.ends_with(reason)).unwrap_or(0)
        };
        report.add_lost(lost);
        if lost > 0 {
            let reason = reason.trim_start_matches('_');
            report
                .find(
                    refusal_severity(case, lost),
                    format!("The kernel dropped {} for the reason {reason}.", some(lost, "packet")),
                    fix,
                )
                .about(reason)
                .count("packets", lost);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info, Warning};

    use super::super::fixture::Host;
    use super::*;

    #[test]
    fn nic_drop() {
        let mut host = Host::healthy();
        host.raise_nic("rx_dropped", 30).assert_calm();
        assert_eq!(
            host.raise_nic("rx_missed_errors", 70)
                .raise_nic("rx_fifo_errors", 70)
                .only("nic-drop", Warning)
                .evidence["packets"],
            70.into()
        );
    }

    #[test]
    fn backlog_drop_across_a_wrap() {
        let mut host = Host::healthy();
        (
            host.before.cpus[2].softnet.as_mut().unwrap().dropped,
            host.now.cpus[2].softnet.as_mut().unwrap().dropped,
        ) = (0xffff_fff0, 4);
        assert_eq!(host.only("backlog-drop", Warning).summary, "The backlog of CPU 2 dropped 20 packets.");
    }

    #[test]
    fn no_listener() {
        Host::healthy().raise("UdpNoPorts", 9).only("no-listener", Info);
        assert_eq!(
            Host::healthy()
                .raise("UdpNoPorts", 900)
                .raise("Udp6NoPorts", 100)
                .only("no-listener", Warning)
                .evidence["packets"],
            1000.into()
        );
    }

    #[test]
    fn socket_buffer_overflow_names_the_full_socket_and_not_a_filtered_one() {
        let mut host = Host::healthy();
        let sockets = host.now.sockets.as_mut().unwrap();
        (sockets[0].drops, sockets[1].drops, sockets[1].queued) = (Some(90_000), Some(5000), 212_992);
        let finding = host.raise("UdpRcvbufErrors", 5000).only("socket-buffer-overflow", Critical);
        assert_eq!(
            finding.summary,
            "Full receive buffers dropped 5,000 packets: 5,000 at UDP 0.0.0.0:53 of server (pid 7)."
        );
    }

    #[test]
    fn kernel_drop() {
        let mut host = Host::healthy();
        let drop = |reason: &str, place: &str| KernelDrop {
            reason: reason.into(),
            meaning: None,
            place: Some(place.into()),
            is_request: true,
            count: 700,
        };
        host.drops = Some(vec![
            drop("UDP_CSUM", "udp_rcv"),
            drop("TCP_OLD_DATA", "tcp_data_queue"),
            drop("NO_SOCKET", "tcp_v4_rcv"),
        ]);
        assert_eq!(host.finding("kernel-drop", Warning).subject.unwrap(), "CSUM");
        assert_eq!([host.doctor().lost.other, host.doctor().lost.no_listener], [Some(700); 2]);
    }

    #[test]
    fn qdisc_drop() {
        let mut host = Host::healthy();
        host.now.nics[0].qdiscs.as_mut().unwrap()[0].drops += 8;
        assert_eq!(host.only("qdisc-drop", Warning).evidence["packets"], 8.into());
        host.now.nics[0].index = Some(99);
        host.assert_no_problem();
    }
}
