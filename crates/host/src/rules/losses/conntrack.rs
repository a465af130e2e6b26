//! Packets for which connection tracking could not make an entry.

use shortwire_model::doctor::{Place, Severity};
use shortwire_model::snapshot::Conntrack;
use shortwire_model::units::show_count;

use super::{Loss, doubled};
use crate::delta::{HostDelta, gain};
use crate::rules::{Checked, Report, Rule, need, need_readable, need_two, plural};

pub static FULL: Rule = Rule {
    id: "conntrack-full",
    when: "The connection-tracking table is 90% full, or has no room for new flows. It is a \
           problem once it drops packets or evicts entries.",
    remedy: "Raise `net.netfilter.nf_conntrack_max`, or exempt the service's port with `notrack`.",
    why: "Each new client needs an entry, and its packets are dropped when there is none.",
    cost: "An entry takes about 300 bytes. Untracked traffic can't use NAT or stateful rules.",
    applies_outside: true,
    check: full,
};

/// `None` on a host that has no conntrack.
fn table<'a>(delta: &HostDelta<'a>) -> Result<Option<&'a Conntrack>, String> {
    if delta.now.conntrack.is_none() {
        need_readable(delta.now, "conntrack")?;
    }
    Ok(delta.now.conntrack.as_ref())
}

fn full(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let Some(now) = table(delta)? else {
        report.lost = delta.before.map(|_| (Place::Conntrack, 0));
        return Ok(());
    };
    let before = delta.before.and_then(|before| before.conntrack.as_ref());
    let entries = now
        .entries
        .max(before.and_then(|before| before.entries))
        .unwrap_or(0);
    let most = need(now.max_entries, delta.now, "nf_conntrack_max")?;
    let evicted = before
        .and_then(|before| gain(before.evictions, now.evictions))
        .unwrap_or(0);
    let dropped = delta.conntrack_drops().map(|(all, clashed)| all - clashed);
    let lost = dropped.unwrap_or(0);
    report.lost = dropped.map(|lost| (Place::Conntrack, lost));

    let is_full = most > 0 && entries >= most - most / 10;
    if is_full || lost > 0 {
        let size = format!(
            "The conntrack table holds {} of {} entries",
            show_count(entries),
            show_count(most)
        );
        let packets = plural(lost, "packet");
        let (severity, summary) = if !is_full {
            let summary = format!(
                "Conntrack dropped {packets}. {size} now: it was full in between, or a helper \
                 refused them."
            );
            (
                Loss::incoming(delta, lost).severity_beyond_strays(),
                summary,
            )
        } else if lost == 0 && evicted == 0 {
            (Severity::Info, format!("{size}."))
        } else {
            let severity = if lost > 0 {
                Severity::Critical
            } else {
                Severity::Warning
            };
            let flows = plural(evicted, "flow");
            (
                severity,
                format!("{size}, dropped {packets} and evicted {flows}."),
            )
        };
        let fix = format!(
            "{} makes room. Or, if the service's port has no NAT, `notrack` it in both directions.",
            doubled(delta, "net.netfilter.nf_conntrack_max", 65_536)
        );
        report
            .add_finding(severity, summary, fix)
            .packets(lost)
            .count("evictions", evicted)
            .count("entries", entries)
            .count("max_entries", most);
    }
    need_two(delta)?;
    need(dropped, delta.now, "conntrack")?;
    Ok(())
}

pub static NAT: Rule = Rule {
    id: "nat-exhausted",
    when: "Conntrack fails to insert the entries of new flows. It is only `info` below 5 packets \
           or 0.1%.",
    remedy: "Give source NAT more ports or addresses, and let it pick them at random. Or shorten \
             `nf_conntrack_udp_timeout`.",
    why: "Each flow to one destination needs a port of its own, and keeps it until its entry \
          expires. Two new flows can also pick the same port at once. The first packet of the \
          loser is dropped.",
    cost: "With a shorter timeout, a slow reply finds no entry.",
    applies_outside: true,
    check: nat,
};

fn nat(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    if table(delta)?.is_none() {
        return Ok(());
    }
    need_two(delta)?;
    let (_, lost) = need(delta.conntrack_drops(), delta.now, "conntrack")?;
    report.add_lost(Place::Conntrack, lost);
    if lost > 0 {
        let summary = format!(
            "Conntrack dropped {} because their new entries clashed with others: NAT has run out \
             of ports, or flows race for the same one.",
            plural(lost, "packet")
        );
        let fix = "Widen the port range of the `snat` or `masquerade` rule, or give it more \
                   addresses. `fully-random` (in iptables, `--random-fully`) makes races rare. A \
                   shorter net.netfilter.nf_conntrack_udp_timeout frees ports sooner.";
        let severity = Loss::outgoing(delta, lost).severity_beyond_strays();
        report.add_finding(severity, summary, fix).packets(lost);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info};

    use super::*;
    use crate::rules::fixture::Host;

    #[test]
    fn a_full_table_and_a_clash_are_told_apart() {
        let mut host = Host::healthy();
        let table = |drops, failed_inserts| Conntrack {
            entries: Some(1000),
            max_entries: Some(1000),
            drops: Some(drops),
            evictions: Some(0),
            failed_inserts: Some(failed_inserts),
        };
        host.both(|snapshot| snapshot.conntrack = Some(table(5, 0)))
            .finding("conntrack-full", Info);
        host.now.conntrack = Some(table(9012, 9000));
        assert_eq!(
            host.finding("conntrack-full", Critical).evidence["packets"],
            7.into()
        );
        assert_eq!(
            host.finding("nat-exhausted", Critical).evidence["packets"],
            9000.into()
        );
        assert_eq!(host.doctor().lost.total, Some(9007));
    }
}
