//! Packets that the firewall drops, by its rules or in its queues.

use std::collections::{HashMap, HashSet};

use shortwire_model::doctor::{Place, Severity};
use shortwire_model::drops::{Cause, PortDrops, Traffic};
use shortwire_model::names::Transport;
use shortwire_model::snapshot::{Chain, FirewallQueue};
use shortwire_model::units::show_count;

use super::Loss;
use crate::accounting::remainder;
use crate::case::{Case, gain, total};
use crate::rules::{Checked, Report, Rule, few, need, need_two, quoted, some};

pub static FIREWALL: Rule = Rule {
    id: "firewall-drop",
    when: "A dropping rule's counter rises, or the kernel gives the firewall as its reason for a \
           drop. It is only `info` below 5 packets or 0.1%, and for scans: packets for closed \
           ports, unless one such port gets nearly all the traffic.",
    remedy: "If the traffic is wanted, accept it before the rule.",
    why: "To a client, a firewall's drop looks just like an overloaded server.",
    cost: "Whatever the rule kept out gets in.",
    applies_outside: true,
    check: firewall,
};

fn path(chain: &Chain) -> String {
    [&chain.family, &chain.table, &chain.name]
        .map(|word| quoted(word))
        .join(" ")
}

fn chains<'a>(case: &Case<'a>) -> impl Iterator<Item = &'a Chain> + use<'a> {
    case.now
        .firewall
        .iter()
        .flat_map(|firewall| &firewall.chains)
}

/// The rules whose counter rose, each with its gain, largest first.
fn counting_rules(case: &Case<'_>) -> Vec<(u64, String)> {
    let before = case.before.and_then(|before| before.firewall.as_ref());
    let earlier: HashMap<String, &Chain> = before
        .iter()
        .flat_map(|before| &before.chains)
        .map(|chain| (path(chain), chain))
        .collect();
    let mut rules = Vec::new();
    for chain in chains(case) {
        for (handle, &packets) in &chain.dropped {
            // A rule that is new may have been loaded with its counter, so its past is unknown.
            let then = earlier
                .get(&path(chain))
                .and_then(|chain| chain.dropped.get(handle))
                .copied();
            if let Some(count @ 1..) = gain(then, Some(packets)) {
                rules.push((count, format!("{} handle {handle}", path(chain))));
            }
        }
    }
    rules.sort_by(|a, b| b.cmp(a));
    rules
}

/// The chains and tables that can drop a packet without a counter that we read.
fn blind_spots(case: &Case<'_>) -> Vec<String> {
    let uncounted =
        chains(case).filter(|chain| chain.drops_by_default || chain.uncounted_drop_rules > 0);
    let legacy = case
        .now
        .firewall
        .iter()
        .flat_map(|firewall| firewall.legacy_tables.clone());
    uncounted.map(path).chain(legacy).collect()
}

/// What the probes saw the rules drop. Conntrack's drops have the same reason.
fn by_probes(case: &Case<'_>) -> u64 {
    let tracked = match case.is_outer {
        true => case.conntrack_drops().map_or(0, |(all, _)| all),
        false => case.extras.conntrack_drops.unwrap_or(0),
    };
    // Conntrack counts a packet just before the kernel frees it, so each CPU may have one that only
    // the probes saw.
    let in_hand = if tracked > 0 {
        case.now.cpus.len() as u64
    } else {
        0
    };
    Some(case.traced(Cause::Firewall).saturating_sub(tracked))
        .filter(|&rest| rest > in_hand)
        .unwrap_or(0)
}

pub fn lost_to_rules(case: &Case<'_>) -> u64 {
    let counted = total(counting_rules(case).iter().map(|(count, _)| *count));
    match case.probes() {
        // The host's counters have other containers' packets too.
        Some(_) if case.is_outer => by_probes(case).max(counted.min(case.traced(Cause::Firewall))),
        _ => counted.saturating_add(remainder(by_probes(case), counted)),
    }
}

/// What a firewall is for: it turns away what nobody here waits for.
struct Unwanted {
    packets: u64,
    /// Those among them that carry no data, such as ICMP. Some of these do matter.
    control: u64,
    /// The port that lost most of what was wanted.
    worst_port: Option<PortDrops>,
}

fn unwanted(case: &Case<'_>) -> Unwanted {
    let sockets = [case.before, Some(case.now)]
        .into_iter()
        .flatten()
        .flat_map(|sample| sample.sockets.iter().flatten());
    let open: HashSet<(bool, u16)> = sockets
        .filter_map(|socket| Some((socket.transport == Transport::Tcp, socket.address?.port())))
        .collect();
    // Clients that all ask for one port are no scan, even while its server is down.
    let nearly_all = case
        .received()
        .map_or(u64::MAX, |received| 100.max(received - received / 10));
    let is_wanted = |port: &PortDrops| {
        open.contains(&(port.transport == Transport::Tcp, port.port)) || port.count >= nearly_all
    };
    let ports = case
        .probes()
        .filter(|_| !case.is_outer)
        .into_iter()
        .flat_map(|traced| &traced.ports);
    let (wanted, closed): (Vec<PortDrops>, Vec<PortDrops>) = ports
        .filter(|port| port.by_firewall)
        .copied()
        .partition(is_wanted);
    let chatter = case.traced_where(Cause::Firewall, |drop| {
        matches!(drop.traffic, Traffic::Control | Traffic::TcpEmpty)
    });
    Unwanted {
        packets: total(closed.iter().map(|port| port.count).chain([chatter])),
        control: chatter,
        worst_port: wanted.into_iter().max_by_key(|port| port.count),
    }
}

/// Where `packets` were dropped, as the end of a sentence, and what to do about it.
fn culprit(case: &Case<'_>, packets: u64, port: Option<PortDrops>) -> (String, String) {
    let (rules, blind_spots) = (counting_rules(case), blind_spots(case));
    // Among rules that also drop scans or others' traffic, the count tells which one it was.
    let nearest = rules
        .iter()
        .min_by_key(|(count, _)| count.abs_diff(packets));
    let fits = |(count, _): &&(u64, String)| {
        blind_spots.is_empty() || count.abs_diff(packets) <= packets / 2
    };
    if let Some((count, rule)) = nearest.filter(fits) {
        // The rule may be the last of a chain that lets nothing else in, so deleting it is no
        // advice to give.
        let wanted = port.map_or("udp dport PORT".into(), |port| {
            format!("{} dport {}", port.transport, port.port)
        });
        let fix = format!(
            "If that traffic is wanted, accept it before the rule: `nft insert rule {rule} \
             {wanted} accept`. If iptables, ufw, firewalld or Docker owns the table, add it there."
        );
        return (
            format!(" The rule {rule} dropped {}.", show_count(*count)),
            fix,
        );
    }
    let mut place = match (&case.now.firewall, rules.len()) {
        (None, _) => " The rules could not be read".to_owned(),
        (_, 0) => " No rule's counter has them".into(),
        _ => " No one rule's counter matches that".into(),
    };
    if !blind_spots.is_empty() {
        place += &format!(", and {} can drop without one", few(&blind_spots, " or "));
    }
    let fix = "If that traffic is wanted, find the rule with `nft -a list ruleset` or \
               `iptables-save`, and accept it before that.";
    (place + ".", fix.into())
}

fn firewall(case: &Case<'_>, report: &mut Report) -> Checked {
    let rules = need_two(case)?
        .firewall
        .as_ref()
        .and(case.now.firewall.as_ref());
    if case.probes().is_none() {
        report.uncounted = Some(Place::Firewall);
        need(rules, case.now, "firewall")?;
        if blind_spots(case).is_empty() {
            report.uncounted = None;
        } else {
            report.skip(format!(
                "some rules drop without a counter, and {}",
                case.why_no_probes()
            ));
        }
    }
    let lost = lost_to_rules(case);
    report.add_lost(Place::Firewall, lost);
    if lost == 0 {
        return Ok(());
    }

    let unwanted = unwanted(case);
    let for_open_port = unwanted.worst_port.map_or(0, |port| port.count.min(lost));
    let wanted = remainder(lost, unwanted.packets).max(for_open_port);
    let whose = if case.is_outer && case.probes().is_some() {
        " of this container"
    } else {
        ""
    };
    let mut summary = format!("The firewall dropped {}{whose}", some(lost, "packet"));
    if wanted == 0 {
        let mut fix =
            "Nothing, unless a server should be listening. `ss -tulpn` lists the open ports.";
        if unwanted.control == 0 {
            summary += " that no socket was waiting for, such as scans of closed ports.";
        } else {
            let control = unwanted.control.min(lost);
            summary += &format!(
                ": {} for closed ports, and {} without data, such as ICMP or TCP's \
                 acknowledgements.",
                show_count(lost - control),
                show_count(control)
            );
            fix = "Usually nothing. If large transfers hang or IPv6 fails, accept ICMP errors and \
                   neighbour discovery. If connections stall, look for a rule that drops `ct \
                   state invalid`.";
        }
        report
            .find(Severity::Info, summary, fix)
            .count("packets", lost)
            .count("unwanted", lost);
        return Ok(());
    }
    if let Some(PortDrops {
        transport, port, ..
    }) = unwanted.worst_port
    {
        summary += &format!(
            ", {} of them for {} port {port}",
            show_count(for_open_port),
            transport.to_string().to_uppercase()
        );
    }
    let (place, fix) = culprit(case, wanted, unwanted.worst_port);
    report
        .find(
            Loss::of(case, Cause::Firewall, wanted).severity_beyond_strays(),
            format!("{summary}.{place}"),
            fix,
        )
        .count("packets", lost)
        .explains(wanted)
        .count("unwanted", lost - wanted)
        .count(
            "by_counters",
            total(counting_rules(case).iter().map(|(count, _)| *count)),
        );
    Ok(())
}

pub static QUEUE: Rule = Rule {
    id: "nfqueue-drop",
    when: "An NFQUEUE loses packets, or holds 100 or more: its reader is absent or too slow, or \
           its verdict is to drop them.",
    remedy: "Start the reader or speed it up. With `--queue-bypass` packets pass while there is \
             none. Or accept the service's traffic before the rule.",
    why: "Each packet waits for a program's verdict, such as an intrusion detector's, and no \
          usual counter shows what is lost there.",
    cost: "What bypasses the queue is not inspected.",
    applies_outside: true,
    check: queue,
};

/// More than a reader that keeps up has in hand.
const LONG_QUEUE: u64 = 100;

fn queue_finding(queue: &FirewallQueue, lost: u64) -> (String, &'static str) {
    let (number, packets, waiting) = (
        queue.number,
        some(lost, "packet"),
        some(queue.waiting, "packet"),
    );
    let faster = "Speed its reader up, or give it more queues with `--queue-balance`. Or accept \
                  the service's traffic before the rule.";
    match (queue.has_reader, lost) {
        (false, _) => (
            format!("NFQUEUE {number} has no reader, and dropped {packets}."),
            "Start the program that reads it, or add `--queue-bypass` to the rule. `iptables-save \
             | grep NFQUEUE` shows the rule.",
        ),
        (true, 0) => (
            format!("The reader of NFQUEUE {number} is slow: it keeps {waiting} waiting."),
            faster,
        ),
        (true, _) => (
            format!(
                "The reader of NFQUEUE {number} is too slow: the queue dropped {packets}, and \
                 holds {waiting}."
            ),
            faster,
        ),
    }
}

fn queue(case: &Case<'_>, report: &mut Report) -> Checked {
    let rules = need_two(case)?
        .firewall
        .as_ref()
        .and(case.now.firewall.as_ref());
    if case.probes().is_none() {
        need(rules, case.now, "firewall")?;
    }
    let (queues, lost) = (case.firewall_queues(), case.lost(Cause::Queue));
    // Where the firewall's own count is unknown, nothing here doesn't make it known.
    if lost > 0 {
        report.add_lost(Place::Firewall, lost);
    }
    for &(queue, lost) in queues
        .iter()
        .filter(|(queue, lost)| *lost > 0 || queue.waiting >= LONG_QUEUE)
    {
        let (summary, fix) = queue_finding(queue, lost);
        report
            .find(Loss::of(case, Cause::Queue, lost).severity(), summary, fix)
            .about(format!("NFQUEUE {}", queue.number))
            .packets(lost)
            .count("queue", queue.number)
            .count("waiting", queue.waiting);
    }
    let uncounted = lost - case.counted(Cause::Queue);
    if uncounted > 0 {
        let numbers: Vec<String> = queues
            .iter()
            .map(|(queue, _)| queue.number.to_string())
            .collect();
        let name = if numbers.is_empty() {
            "An NFQUEUE".into()
        } else {
            format!("NFQUEUE {}", few(&numbers, " or "))
        };
        let summary = format!(
            "{name} dropped {}: its reader refused them, or was not there.",
            some(uncounted, "packet")
        );
        let fix = "See the log of the program that reads it. /proc/net/netfilter/nfnetlink_queue \
                   lists the queues that have one.";
        report
            .find(
                Loss::of(case, Cause::Queue, uncounted).severity_beyond_strays(),
                summary,
                fix,
            )
            .packets(uncounted);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info, Warning};
    use shortwire_model::snapshot::Conntrack;

    use super::*;
    use crate::rules::fixture::Host;

    #[test]
    fn firewall_drop() {
        let mut host = Host::healthy();
        let chain = |dropped: u64| Chain {
            family: "inet".into(),
            table: "a b".into(),
            name: "c".into(),
            rules: 1,
            dropped: [(4, dropped)].into(),
            ..Chain::default()
        };
        host.both(|snapshot| snapshot.firewall.as_mut().unwrap().chains = vec![chain(1000)])
            .assert_calm();
        host.now.firewall.as_mut().unwrap().chains = vec![chain(1900)];
        assert!(
            host.only("firewall-drop", Warning)
                .fix
                .contains("`nft insert rule inet 'a b' c handle 4 udp")
        );
        host.now.firewall.as_mut().unwrap().chains = vec![chain(191_000)];
        host.only("firewall-drop", Critical);
        host.both(|snapshot| {
            snapshot.firewall.as_mut().unwrap().chains = vec![Chain {
                drops_by_default: true,
                ..chain(0)
            }]
        });
        assert_eq!(
            (
                host.doctor().lost.firewall,
                host.doctor().checks_skipped[0].id.as_str()
            ),
            (None, "firewall-drop")
        );
        host.trace("NETFILTER_DROP", "nft_do_chain", Traffic::Udp, 3);
        assert_eq!(
            host.only("firewall-drop", Info).evidence["packets"],
            3.into()
        );
    }

    #[test]
    fn a_scan_is_no_problem_and_does_not_hide_one() {
        let mut host = Host::healthy();
        let drop = |host: &mut Host, port, count| {
            host.trace("NETFILTER_DROP", "nft_do_chain", Traffic::Udp, count);
            host.traced.as_mut().unwrap().ports.push(PortDrops {
                by_firewall: true,
                transport: Transport::Udp,
                port,
                count,
            });
        };
        (1000..2000).for_each(|port| drop(&mut host, port, 100));
        host.only("firewall-drop", Info);
        drop(&mut host, 53, 2500);
        assert!(
            host.only("firewall-drop", Critical)
                .summary
                .contains("2,500 of them for UDP port 53")
        );
    }

    #[test]
    fn conntracks_drops_are_not_the_firewalls_however_long_a_snapshot_takes() {
        let mut host = Host::healthy();
        let table = |drops| Conntrack {
            entries: Some(64),
            max_entries: Some(64),
            drops,
            ..Conntrack::default()
        };
        host.both(|snapshot| snapshot.conntrack = Some(table(Some(0))));
        host.now.conntrack = Some(table(Some(4445)));
        host.trace("NETFILTER_DROP", "nf_hook_slow", Traffic::Udp, 6794);
        for (tracked, by_rules) in [(6800, 0), (6793, 0), (6000, 794)] {
            host.conntrack_drops = Some(tracked);
            assert_eq!(host.doctor().lost.firewall, Some(by_rules));
        }
    }
}
