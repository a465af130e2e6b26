//! Packets that the firewall's rules drop.

use std::collections::{HashMap, HashSet};

use shortwire_model::doctor::{Place, Severity};
use shortwire_model::drops::{Cause, PortDrops, Traffic};
use shortwire_model::names::Transport;
use shortwire_model::snapshot::Chain;
use shortwire_model::units::show_count;

use super::Loss;
use crate::accounting::remainder;
use crate::delta::{HostDelta, gain, total};
use crate::rules::{Checked, Report, Rule, chain_path, first_few, need, need_two, plural};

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

fn chains<'a>(delta: &HostDelta<'a>) -> impl Iterator<Item = &'a Chain> + use<'a> {
    delta
        .now
        .firewall
        .iter()
        .flat_map(|firewall| &firewall.chains)
}

/// The rules whose counter rose, each with its gain, largest first.
fn counting_rules(delta: &HostDelta<'_>) -> Vec<(u64, String)> {
    let before = delta.before.and_then(|before| before.firewall.as_ref());
    let earlier: HashMap<String, &Chain> = before
        .iter()
        .flat_map(|before| &before.chains)
        .map(|chain| (chain_path(chain), chain))
        .collect();
    let mut rules = Vec::new();
    for chain in chains(delta) {
        for (handle, &packets) in &chain.dropped {
            // A rule that is new may have been loaded with its counter, so its past is unknown.
            let then = earlier
                .get(&chain_path(chain))
                .and_then(|chain| chain.dropped.get(handle))
                .copied();
            if let Some(count @ 1..) = gain(then, Some(packets)) {
                rules.push((count, format!("{} handle {handle}", chain_path(chain))));
            }
        }
    }
    rules.sort_by(|a, b| b.cmp(a));
    rules
}

/// The chains and tables that can drop a packet without a counter that we read.
fn blind_spots(delta: &HostDelta<'_>) -> Vec<String> {
    let uncounted =
        chains(delta).filter(|chain| chain.drops_by_default || chain.uncounted_drop_rules > 0);
    let legacy = delta
        .now
        .firewall
        .iter()
        .flat_map(|firewall| firewall.legacy_tables.clone());
    uncounted.map(chain_path).chain(legacy).collect()
}

/// What the probes saw the rules drop. Conntrack's drops have the same reason.
fn by_probes(delta: &HostDelta<'_>) -> u64 {
    let tracked = if delta.is_outer {
        delta.conntrack_drops().map_or(0, |(all, _)| all)
    } else {
        delta.extras.conntrack_drops.unwrap_or(0)
    };
    // Conntrack counts a packet just before the kernel frees it, so each CPU may have one that only
    // the probes saw.
    let in_progress = if tracked > 0 {
        delta.now.cpus.len() as u64
    } else {
        0
    };
    let rest = delta.traced(Cause::Firewall).saturating_sub(tracked);
    if rest > in_progress { rest } else { 0 }
}

/// What the rules' own counters say that they dropped.
fn by_counters(delta: &HostDelta<'_>) -> u64 {
    total(counting_rules(delta).iter().map(|(count, _)| *count))
}

pub fn lost_to_rules(delta: &HostDelta<'_>) -> u64 {
    let counted = by_counters(delta);
    if delta.is_outer && delta.probes().is_some() {
        // The host's counters have other containers' packets too.
        return by_probes(delta).max(counted.min(delta.traced(Cause::Firewall)));
    }
    counted.saturating_add(remainder(by_probes(delta), counted))
}

/// The dropped packets that no socket was waiting for. Dropping those is what a firewall is for.
struct Unwanted {
    packets: u64,
    /// Those among them that carry no data, such as ICMP. Some of these do matter.
    control: u64,
    /// Among the ports whose traffic was wanted, the one that lost most.
    worst_port: Option<PortDrops>,
}

fn unwanted(delta: &HostDelta<'_>) -> Unwanted {
    let sockets = [delta.before, Some(delta.now)]
        .into_iter()
        .flatten()
        .flat_map(|sample| sample.sockets.iter().flatten());
    let open: HashSet<(bool, u16)> = sockets
        .filter_map(|socket| Some((socket.transport == Transport::Tcp, socket.address?.port())))
        .collect();
    // Clients that all ask for one port are no scan, even while its server is down.
    let nearly_all = delta
        .received()
        .map_or(u64::MAX, |received| 100.max(received - received / 10));
    let is_wanted = |port: &PortDrops| {
        open.contains(&(port.transport == Transport::Tcp, port.port)) || port.count >= nearly_all
    };
    let ports = delta
        .probes()
        .filter(|_| !delta.is_outer)
        .into_iter()
        .flat_map(|traced| &traced.ports);
    let (wanted, closed): (Vec<PortDrops>, Vec<PortDrops>) = ports
        .filter(|port| port.by_firewall)
        .copied()
        .partition(is_wanted);
    let chatter = delta.traced_where(Cause::Firewall, |drop| {
        matches!(drop.traffic, Traffic::Control | Traffic::TcpEmpty)
    });
    Unwanted {
        packets: total(closed.iter().map(|port| port.count).chain([chatter])),
        control: chatter,
        worst_port: wanted.into_iter().max_by_key(|port| port.count),
    }
}

/// Where `packets` were dropped, as the end of a sentence, and what to do about it.
fn culprit(delta: &HostDelta<'_>, packets: u64, port: Option<PortDrops>) -> (String, String) {
    let (rules, blind_spots) = (counting_rules(delta), blind_spots(delta));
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
    let mut place = match (&delta.now.firewall, rules.len()) {
        (None, _) => " The rules could not be read".to_owned(),
        (_, 0) => " No rule's counter has them".into(),
        _ => " No one rule's counter matches that".into(),
    };
    if !blind_spots.is_empty() {
        place += &format!(
            ", and {} can drop without one",
            first_few(&blind_spots, " or ")
        );
    }
    let fix = "If that traffic is wanted, find the rule with `nft -a list ruleset` or \
               `iptables-save`, and accept it before that.";
    (place + ".", fix.into())
}

/// The end of the summary, and the fix, where none of the `lost` packets was wanted.
fn describe_unwanted(unwanted: &Unwanted, lost: u64) -> (String, &'static str) {
    if unwanted.control == 0 {
        let ending = " that no socket was waiting for, such as scans of closed ports.";
        let fix = "Nothing, unless a server should be listening. `ss -tulpn` lists the open ports.";
        return (ending.into(), fix);
    }
    let control = unwanted.control.min(lost);
    let ending = format!(
        ": {} for closed ports, and {} without data, such as ICMP or TCP's acknowledgements.",
        show_count(lost - control),
        show_count(control)
    );
    let fix = "Usually nothing. If large transfers hang or IPv6 fails, accept ICMP errors and \
               neighbour discovery. If connections stall, look for a rule that drops \
               `ct state invalid`.";
    (ending, fix)
}

/// Fails unless both samples have the firewall's rules.
pub(super) fn need_rules(delta: &HostDelta<'_>) -> Checked {
    need(need_two(delta)?.firewall.as_ref(), delta.now, "firewall")?;
    need(delta.now.firewall.as_ref(), delta.now, "firewall")?;
    Ok(())
}

fn firewall(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    if delta.probes().is_none() {
        report.uncounted = Some(Place::Firewall);
        need_rules(delta)?;
        if blind_spots(delta).is_empty() {
            report.uncounted = None;
        } else {
            report.skip(format!(
                "some rules drop without a counter, and {}",
                delta.why_no_probes()
            ));
        }
    }
    let lost = lost_to_rules(delta);
    report.add_lost(Place::Firewall, lost);
    if lost == 0 {
        return Ok(());
    }

    let unwanted = unwanted(delta);
    let for_open_port = unwanted.worst_port.map_or(0, |port| port.count.min(lost));
    let wanted = remainder(lost, unwanted.packets).max(for_open_port);
    let whose = if delta.is_outer && delta.probes().is_some() {
        " of this container"
    } else {
        ""
    };
    let mut summary = format!("The firewall dropped {}{whose}", plural(lost, "packet"));
    if wanted == 0 {
        let (ending, fix) = describe_unwanted(&unwanted, lost);
        summary += &ending;
        report
            .add_finding(Severity::Info, summary, fix)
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
    let (place, fix) = culprit(delta, wanted, unwanted.worst_port);
    let severity = Loss::of(delta, Cause::Firewall, wanted).severity_beyond_strays();
    report
        .add_finding(severity, format!("{summary}.{place}"), fix)
        .count("packets", lost)
        .explains(wanted)
        .count("unwanted", lost - wanted)
        .count("by_counters", by_counters(delta));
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
