//! Packets that a cloud provider's limits delay or drop outside this host.

use shortwire_model::doctor::{Place, Severity};
use shortwire_model::snapshot::Nic;
use shortwire_model::units::show_count;

use super::Loss;
use crate::delta::{HostDelta, total};
use crate::rules::{Checked, Report, Rule, hardware, need_of, need_two};

pub static ALLOWANCE: Rule = Rule {
    id: "nic-allowance-exceeded",
    when: "A cloud NIC's `*_allowance_exceeded` counter rises, as ENA's do. Those for `conntrack` \
           and `linklocal` count lost packets. The others count packets that were either delayed \
           or dropped, so they are not in `lost`.",
    remedy: "A larger instance, or less traffic. For `conntrack`, security-group rules that need \
             no tracking.",
    why: "The provider queues or drops those packets outside this host, so no tuning here can \
          help.",
    cost: "Money, or an open security group.",
    applies_outside: true,
    check: allowance,
};

fn allowance_fix(counter: &str) -> &'static str {
    match counter {
        "conntrack_allowance_exceeded" => {
            "Use a larger instance, or shorten the interface's timeouts for tracking. For a port \
             that is meant to be public, rules that allow all addresses in both directions are not \
             tracked."
        }
        "linklocal_allowance_exceeded" => "Cache DNS, NTP and metadata look-ups on the host.",
        _ => "Use a larger instance, or spread the traffic over several.",
    }
}

fn allowance(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let is_allowance = |name: &str| name.ends_with("_allowance_exceeded");
    let may_have_them = |nic: &&Nic| match &nic.driver_counters {
        Some(counters) => counters.keys().any(|name| is_allowance(name)),
        None => nic.driver.as_deref().is_none_or(|driver| driver == "ena"),
    };
    report.for_each_nic(hardware(delta)?.filter(may_have_them), |nic, report| {
        need_two(delta)?;
        let mut counters = need_of(
            delta.driver_counters(nic, is_allowance),
            delta,
            "counters",
            nic,
        )?;
        counters.retain(|(_, count)| *count > 0);
        counters.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let Some(&(largest, _)) = counters.first() else {
            return Ok(());
        };

        let is_dropped =
            |name: &str| name.starts_with("conntrack_") || name.starts_with("linklocal_");
        let lost = total(
            counters
                .iter()
                .filter(|(name, _)| is_dropped(name))
                .map(|(_, count)| *count),
        );
        report.add_lost(Place::Nic, lost);
        let severity = if lost > 0 {
            Loss::incoming(delta, lost).severity()
        } else {
            Severity::Warning
        };
        let rises: Vec<String> = counters
            .iter()
            .map(|(name, count)| format!("{name} rose by {}", show_count(*count)))
            .collect();
        let summary = format!(
            "{} is over its provider's limit: {}.",
            nic.name,
            rises.join(", ")
        );
        let mut draft = report
            .add_finding(severity, summary, allowance_fix(largest))
            .about(&nic.name)
            .explains(lost);
        for (name, count) in counters {
            draft = draft.count(name, count);
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Warning};

    use crate::rules::fixture::Host;

    #[test]
    fn nic_allowance_exceeded() {
        let mut host = Host::healthy();
        host.raise_driver("bw_in_allowance_exceeded", 0)
            .assert_calm();
        let finding = host
            .raise_driver("pps_allowance_exceeded", 42)
            .only("nic-allowance-exceeded", Warning);
        assert_eq!(
            (
                &finding.evidence["pps_allowance_exceeded"],
                host.doctor().lost.nic
            ),
            (&42.into(), Some(0))
        );
        host.raise_driver("conntrack_allowance_exceeded", 9000)
            .only("nic-allowance-exceeded", Critical);
        assert_eq!(host.doctor().lost.nic, Some(9000));
    }
}
