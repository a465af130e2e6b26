//! Packets lost in the CPUs' backlogs and in the qdiscs.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Place;
use shortwire_model::drops::{Cause, Traffic};

use super::others::report_by_reason;
use super::{Loss, doubled};
use crate::delta::HostDelta;
use crate::rules::{Checked, Report, Rule, interfaces, need, need_two, plural, quoted};

pub static BACKLOG: Rule = Rule {
    id: "backlog-drop",
    when: "A CPU's backlog overflows. RPS, veth and loopback use it, and the count is the whole \
           host's.",
    remedy: "Raise `net.core.netdev_max_backlog`, or spread the work over more CPUs.",
    why: "Packets were handed to a CPU faster than it could take them.",
    cost: "A longer backlog only absorbs bursts, and adds their delay.",
    applies_outside: false,
    check: backlog,
};

fn backlog(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    need(
        delta.loads.values().find_map(|load| load.dropped),
        delta.now,
        "softnet",
    )?;
    let lost = delta.lost(Cause::Backlog);
    report.add_lost(Place::Backlog, lost);
    if lost > 0 {
        let cpus: CpuSet = delta
            .loads
            .iter()
            .filter(|(_, load)| load.dropped.unwrap_or(0) > 0)
            .map(|(&id, _)| id)
            .collect();
        let whose = if cpus.is_empty() {
            "a CPU".into()
        } else {
            format!("CPU {cpus}")
        };
        let summary = format!(
            "The backlog of {whose} dropped {}, over all network namespaces.",
            plural(lost, "packet")
        );
        let fix = format!(
            "Spread the work over more CPUs with RPS. {} helps against bursts.",
            doubled(delta, "net.core.netdev_max_backlog", 2000)
        );
        report
            .add_finding(Loss::incoming(delta, lost).severity(), summary, fix)
            .packets(lost);
    }
    Ok(())
}

pub static QDISC: Rule = Rule {
    id: "qdisc-drop",
    when: "An interface's queueing discipline drops packets on their way out.",
    remedy: "Raise the shaper's rate or the queue's limit, or send less.",
    why: "The sender is usually not told, and what is not dropped waits in a full queue.",
    cost: "A longer queue adds delay, and a higher rate takes bandwidth that the shaper kept for \
           others.",
    applies_outside: true,
    check: qdisc,
};

fn qdisc_fix(kind: &str, name: &str) -> String {
    let advice = match kind {
        "fq_codel" | "codel" | "fq_pie" | "pie" | "cake" | "red" => {
            "It drops on purpose, to slow down senders that fill the link. Send less, or get more \
             bandwidth."
                .into()
        }
        "mq" | "mqprio" => {
            "The drops are in the qdiscs of its queues. Send less, or raise their limit.".into()
        }
        "htb" | "hfsc" => "Raise the class's rate with `tc class change`, or send less.".into(),
        "tbf" => "Raise its rate with `tc qdisc change`, or send less.".into(),
        "pfifo_fast" => {
            format!("Raise its limit with `ip link set {name} txqueuelen N`, or send less.")
        }
        "netem" => format!(
            "netem imitates a bad network. If it is left from a test: `tc qdisc del dev {name} \
             root`."
        ),
        _ => "Raise its limit with `tc qdisc change`, or send less.".into(),
    };
    format!("{advice} `tc -s qdisc show dev {name}` has its settings.")
}

fn qdisc(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    for nic in interfaces(delta)? {
        let Some(earlier) = delta.earlier(nic) else {
            continue;
        };
        need(earlier.qdiscs.as_ref(), delta.now, "qdiscs")?;
        need(nic.qdiscs.as_ref(), delta.now, "qdiscs")?;
        let Some((qdisc, lost)) = delta.root_qdisc_drops(nic) else {
            continue;
        };
        report.add_lost(Place::Qdisc, lost);
        if lost > 0 {
            let fix = qdisc_fix(&qdisc.kind, &quoted(&nic.name));
            let summary = format!(
                "The {} qdisc of {} dropped {}, and holds {}.",
                qdisc.kind,
                nic.name,
                plural(lost, "packet"),
                plural(qdisc.backlog_bytes, "byte")
            );
            report
                .add_finding(Loss::outgoing(delta, lost).severity(), summary, fix)
                .about(&nic.name)
                .packets(lost)
                .count("backlog_bytes", qdisc.backlog_bytes);
        }
    }
    // A link that is down drops its own announcements, which nobody misses.
    let announcements = delta.traced_where(Cause::Qdisc, |drop| drop.traffic == Traffic::Control);
    let known = delta.counted(Cause::Qdisc).max(announcements);
    report_by_reason(
        delta,
        report,
        Cause::Qdisc,
        known,
        Place::Qdisc,
        "`tc -s qdisc` shows which one drops them.",
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::Warning;

    use crate::rules::fixture::Host;

    #[test]
    fn backlog_drop_across_a_wrap() {
        let mut host = Host::healthy();
        host.before.cpus[2].softnet.as_mut().unwrap().dropped = 0xffff_fff0;
        host.now.cpus[2].softnet.as_mut().unwrap().dropped = 4;
        assert_eq!(
            host.only("backlog-drop", Warning).summary,
            "The backlog of CPU 2 dropped 20 packets, over all network namespaces."
        );
    }

    #[test]
    fn qdisc_drop() {
        let mut host = Host::healthy();
        host.now.nics[0].qdiscs.as_mut().unwrap()[0].drops += 8;
        assert_eq!(
            host.only("qdisc-drop", Warning).evidence["packets"],
            8.into()
        );
        host.now.nics[0].index = Some(99);
        host.assert_no_problem();
    }
}
