//! Packets that the firewall and its connection tracking drop.

use shortwire_model::doctor::Severity;
use shortwire_model::snapshot::Chain;
use shortwire_model::units::show_count;

use super::losses::{by_kernel, doubled, refusal_severity};
use super::{Checked, Report, Rule, few, need, need_two, quoted, some};
use crate::case::{Case, gain, total};

pub static FIREWALL: Rule = Rule {
    id: "firewall-drop",
    when: "A dropping rule's counter rises, or the kernel gives the firewall as its reason for a drop. It is only `info` below 5 packets or 0.1%.",
    remedy: "If the traffic is wanted, delete the rule or accept the traffic before it.",
    why: "To a client, a firewall's drop looks just like an overloaded server.",
    cost: "Whatever the rule kept out gets in.",
    applies_outside: true,
    check: firewall,
};

fn conntrack_drops(case: &Case<'_>) -> Option<u64> {
    gain(case.before?.conntrack.as_ref()?.drops, case.now.conntrack.as_ref()?.drops)
}

fn firewall(case: &Case<'_>, report: &mut Report) -> Checked {
    let (before, now) = (need_two(case)?.firewall.as_ref(), case.now.firewall.as_ref());
    let path = |chain: &Chain| [&chain.family, &chain.table, &chain.name].map(|word| quoted(word)).join(" ");
    let earlier: std::collections::HashMap<String, &Chain> =
        before.iter().flat_map(|before| &before.chains).map(|chain| (path(chain), chain)).collect();
    let mut rules: Vec<(u64, String)> = Vec::new();
    for chain in now.iter().flat_map(|now| &now.chains).filter(|_| before.is_some()) {
        for (handle, &packets) in &chain.dropped {
            // A rule that is new may have been loaded with its counter, so its past is unknown.
            let then = earlier.get(&path(chain)).and_then(|chain| chain.dropped.get(handle)).copied();
            rules.extend(
                gain(then, Some(packets))
                    .filter(|&count| count > 0)
                    .map(|count| (count, format!("{} handle {handle}", path(chain)))),
            );
        }
    }
    rules.sort_by(|a, b| b.cmp(a));
    let counted = total(rules.iter().map(|(count, _)| *count));
    // Conntrack's drops have the same reason. It counts a packet just before the kernel frees it, so at the start
    // each CPU may have one that only the reasons see.
    let tracked = case.extras.conntrack_drops.unwrap_or(0);
    let in_hand = if tracked > 0 { case.now.cpus.len() as u64 } else { 0 };
    let by_reason = by_kernel(case, |drop| drop.reason == "NETFILTER_DROP")
        .map(|all| Some(all.saturating_sub(tracked)).filter(|&rest| rest > in_hand).unwrap_or(0));
    let uncounted: Vec<String> = now
        .iter()
        .flat_map(|now| &now.chains)
        .filter(|chain| chain.drops_by_default || chain.uncounted_drop_rules > 0)
        .map(path)
        .collect();
    let has_blind_spots = !uncounted.is_empty() || now.is_some_and(|now| !now.legacy_tables.is_empty());
    if by_reason.is_none() && need(before.and(now), case.now, "firewall").map(|_| has_blind_spots)? {
        let why = case
            .extras
            .kernel_drops
            .as_ref()
            .and_then(|drops| drops.as_ref().err())
            .map_or("the kernel's drop reasons were not taken", String::as_str);
        report.skip(format!("some rules drop without a counter, and {why}"));
    }
    // The two measures begin and end a moment apart, so the reasons count only where they can add something.
    let lost = if has_blind_spots || now.is_none() {
        counted.max(by_reason.unwrap_or(0))
    } else if counted > 0 {
        counted
    } else {
        by_reason.unwrap_or(0)
    };
    report.lost = (lost > 0 || report.skipped.is_empty()).then_some(lost);
    if lost > 0 {
        let (place, fix) = match rules.first().filter(|_| counted >= lost / 2) {
            Some((count, rule)) => (format!(", {} of them by the rule {rule}", show_count(*count)), format!("If that traffic is wanted: `nft delete rule {rule}`.")),
            None => (
                Some(&uncounted).filter(|chains| !chains.is_empty()).map_or(" by a rule that has no counter".into(), |chains| format!(" without counting them, in {}", few(chains, " or "))),
                "If that traffic is wanted, find the rule with `nft -a list ruleset` or `iptables-save`, and accept it before that.".into(),
            ),
        };
        report
            .find(
                refusal_severity(case, lost),
                format!("The firewall dropped {}{place}.", some(lost, "packet")),
                fix,
            )
            .count("packets", lost)
            .count("by_counters", counted);
    }
    Ok(())
}

pub static CONNTRACK: Rule = Rule {
    id: "conntrack-full",
    when: "The connection-tracking table is 90% full. It is a problem once it drops packets or evicts entries.",
    remedy: "Raise `net.netfilter.nf_conntrack_max`, or exempt the service's port with `notrack`.",
    why: "Each new client needs an entry, and its packets are dropped when there is none.",
    cost: "An entry takes about 300 bytes. Untracked traffic can't use NAT or stateful rules.",
    applies_outside: true,
    check: conntrack,
};

fn conntrack(case: &Case<'_>, report: &mut Report) -> Checked {
    let Some(now) = &case.now.conntrack else {
        report.lost = case.before.map(|_| 0).filter(|_| case.now.why_absent("conntrack").is_none());
        return case.now.why_absent("conntrack").map_or(Ok(()), |_| need(None, case.now, "conntrack"));
    };
    let before = case.before.and_then(|before| before.conntrack.as_ref());
    let (entries, most) = (
        now.entries.max(before.and_then(|before| before.entries)).unwrap_or(0),
        need(now.max_entries, case.now, "nf_conntrack_max")?,
    );
    let (dropped, evicted) =
        (conntrack_drops(case), before.and_then(|before| gain(before.evictions, now.evictions)).unwrap_or(0));
    let is_full = most > 0 && entries >= most - most / 10;
    // The same counter has the rare packets that lose a race to create one entry, which a larger table doesn't help.
    let lost = dropped.filter(|_| is_full).unwrap_or(0);
    report.lost = dropped.map(|_| lost);
    if is_full {
        let severity = if lost > 0 { Severity::Critical } else { super::warning_if(evicted > 0) };
        let harm = if lost + evicted > 0 {
            format!(", dropped {} and evicted {}", some(lost, "packet"), some(evicted, "flow"))
        } else {
            String::new()
        };
        let fix = format!(
            "{}, or `notrack` the service's port in both directions.",
            doubled(case, "net.netfilter.nf_conntrack_max", 65_536)
        );
        let summary = format!(
            "The conntrack table holds {} of {} entries{harm}.",
            show_count(entries),
            show_count(most)
        );
        report
            .find(severity, summary, fix)
            .count("packets", lost)
            .count("evictions", evicted)
            .count("entries", entries)
            .count("max_entries", most);
    }
    need_two(case).and_then(|_| need(dropped, case.now, "conntrack")).map(drop)
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info, Warning};
    use shortwire_model::explain::KernelDrop;
    use shortwire_model::snapshot::Conntrack;

    use super::super::fixture::Host;
    use super::*;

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
        host.both(|snapshot| snapshot.firewall.as_mut().unwrap().chains = vec![chain(1000)]).assert_calm();
        host.now.firewall.as_mut().unwrap().chains = vec![chain(1900)];
        assert!(host.only("firewall-drop", Warning).fix.contains("`nft delete rule inet 'a b' c handle 4`"));
        host.both(|snapshot| {
            snapshot.firewall.as_mut().unwrap().chains = vec![Chain { drops_by_default: true, ..chain(0) }]
        });
        assert_eq!(
            (host.doctor().lost.firewall, host.doctor().checks_skipped[0].id.as_str()),
            (None, "firewall-drop")
        );
        host.drops = Some(vec![KernelDrop {
            reason: "NETFILTER_DROP".into(),
            meaning: None,
            place: None,
            is_request: true,
            count: 3,
        }]);
        assert_eq!(host.only("firewall-drop", Info).evidence["packets"], 3.into());
    }

    #[test]
    fn conntracks_drops_are_not_the_firewalls_however_long_a_snapshot_takes() {
        let mut host = Host::healthy();
        let table = |drops| Conntrack { entries: Some(64), max_entries: Some(64), drops, evictions: Some(0) };
        host.both(|snapshot| snapshot.conntrack = Some(table(Some(0))));
        host.now.conntrack = Some(table(Some(4445)));
        let reason = "NETFILTER_DROP".into();
        host.drops =
            Some(vec![KernelDrop { reason, meaning: None, place: None, is_request: true, count: 6794 }]);
        for (tracked, by_rules) in [(6800, 0), (6793, 0), (6000, 794)] {
            host.conntrack_drops = Some(tracked);
            assert_eq!(host.doctor().lost.firewall, Some(by_rules));
        }
    }

    #[test]
    fn conntrack_full() {
        let mut host = Host::healthy();
        host.both(|snapshot| {
            snapshot.conntrack = Some(Conntrack {
                entries: Some(1000),
                max_entries: Some(1000),
                drops: Some(5),
                evictions: Some(0),
            })
        });
        host.finding("conntrack-full", Info);
        host.now.conntrack.as_mut().unwrap().drops = Some(12);
        assert_eq!(host.finding("conntrack-full", Critical).evidence["packets"], 7.into());
    }
}
