//! Packets lost at the interfaces, in the CPUs' backlogs and in the qdiscs.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Place;
use shortwire_model::drops::{Cause, Traffic};
use shortwire_model::snapshot::Nic;
use shortwire_model::units::show_count;

use super::others::report_by_reason;
use super::{Loss, doubled};
use crate::accounting::remainder;
use crate::case::{Case, total};
use crate::rules::{Checked, Report, Rule, interfaces, need, need_of, need_two, quoted, some};

pub static NIC: Rule = Rule {
    id: "nic-drop",
    when: "An interface's counters of missed, overrun or damaged packets rise, or the kernel gives a device as its reason for a drop. The general `dropped` counters count only from 100 packets and 1%, since they include unknown protocols.",
    remedy: "A larger ring, and more CPUs for the interrupts. For damaged frames, check the cable and the optics.",
    why: "These packets never reached the kernel's stack or the wire, so no socket and no log knows of them.",
    cost: "A larger ring holds a longer queue, and changing it resets the link.",
    applies_outside: true,
    check: nic,
};

struct NicLoss {
    missed: u64,
    damaged: u64,
    /// From its general counters.
    dropped: u64,
}

fn nic_loss(case: &Case<'_>, nic: &Nic) -> NicLoss {
    let gained = |name| case.nic_counter(nic, name).unwrap_or(0);
    let missed =
        ["rx_missed_errors", "rx_fifo_errors", "rx_over_errors"].map(gained).into_iter().max().unwrap_or(0);
    let damaged = total(["rx_crc_errors", "rx_length_errors", "rx_frame_errors"].map(gained));

    // The general counters repeat a full backlog, at both ends of a veth, and frames that no protocol takes.
    // /proc/net/dev, and some drivers, count the missed ones there too.
    let backlog = total(case.loads.values().filter_map(|load| load.dropped));
    let unhandled = [Cause::Routine, Cause::Other]
        .map(|cause| case.traced_where(cause, |drop| drop.reason == "UNHANDLED_PROTO"));
    let received = remainder(gained("rx_dropped"), total([backlog, missed, total(unhandled)]));
    let sent = remainder(gained("tx_dropped"), backlog);
    let if_many = |dropped: u64, of: u64| if dropped >= 100.max(of / 100) { dropped } else { 0 };
    let dropped = total([if_many(received, gained("rx_packets")), if_many(sent, gained("tx_packets"))]);
    NicLoss { missed, damaged, dropped }
}

fn nic_fix(nic: &Nic, loss: &NicLoss) -> String {
    let name = quoted(&nic.name);
    let ring = nic.rings.as_ref().and_then(|rings| rings.get("rx").zip(rings.get("max_rx")));
    if loss.damaged > loss.missed.max(loss.dropped) {
        "Check the cable, the optics and the switch's port.".into()
    } else if loss.dropped > loss.missed {
        format!(
            "Check that both ends of the link have the same MTU and VLANs. `ethtool -S {name}` has the driver's own reasons."
        )
    } else if let Some((now, most)) = ring.filter(|(now, most)| now < most) {
        let larger = now.saturating_mul(4).min(*most);
        format!("`ethtool -G {name} rx {larger}`, and see that its IRQs have enough CPUs.")
    } else {
        format!("Give its IRQs more CPUs. `ethtool -S {name}` has the driver's own reasons.")
    }
}

fn nic(case: &Case<'_>, report: &mut Report) -> Checked {
    need_two(case)?;
    let mut by_counters = 0;
    let lowest = interfaces(case)?.filter(|nic| nic.lower.is_empty() && case.earlier(nic).is_some());
    report.each(lowest, |nic, report| {
        need_of(case.nic_counter(nic, "rx_packets"), case, "packet counts", nic)?;
        let loss = nic_loss(case, nic);
        let NicLoss { missed, damaged, dropped } = loss;
        let lost = total([missed, damaged, dropped]);
        by_counters = dropped.saturating_add(by_counters);
        report.add_lost(Place::Nic, lost);
        if lost > 0 {
            let kinds =
                [(missed, "for want of room"), (damaged, "damaged"), (dropped, "dropped by the device")];
            let kinds: Vec<String> = kinds
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, kind)| format!("{} {kind}", show_count(*count)))
                .collect();
            let summary = format!("{} lost {}: {}.", nic.name, some(lost, "packet"), kinds.join(", "));
            report
                .find(Loss::incoming(case, lost).severity(), summary, nic_fix(nic, &loss))
                .about(&nic.name)
                .packets(lost)
                .count("missed", missed)
                .count("damaged", damaged);
        }
        Ok(())
    })?;
    let fix = "`ip -s link` shows which interface drops them. Check that it is up, and that both ends have the same MTU.";
    report_by_reason(case, report, Cause::Device, by_counters, Place::Nic, fix);
    Ok(())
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
    need(case.loads.values().find_map(|load| load.dropped), case.now, "softnet")?;
    let lost = case.lost(Cause::Backlog);
    report.add_lost(Place::Backlog, lost);
    if lost > 0 {
        let cpus: CpuSet =
            case.loads.iter().filter(|(_, load)| load.dropped > Some(0)).map(|(&id, _)| id).collect();
        let whose = if cpus.is_empty() { "a CPU".into() } else { format!("CPU {cpus}") };
        let summary =
            format!("The backlog of {whose} dropped {}, over all network namespaces.", some(lost, "packet"));
        let fix = format!(
            "Spread the work over more CPUs with RPS. {} helps against bursts.",
            doubled(case, "net.core.netdev_max_backlog", 2000)
        );
        report.find(Loss::incoming(case, lost).severity(), summary, fix).packets(lost);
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

fn qdisc_fix(kind: &str, name: &str) -> String {
    let advice = match kind {
        "fq_codel" | "codel" | "fq_pie" | "pie" | "cake" | "red" => {
            "It drops on purpose, to slow down senders that fill the link. Send less, or get more bandwidth."
                .into()
        }
        "mq" | "mqprio" => {
            "The drops are in the qdiscs of its queues. Send less, or raise their limit.".into()
        }
        "htb" | "hfsc" => "Raise the class's rate with `tc class change`, or send less.".into(),
        "tbf" => "Raise its rate with `tc qdisc change`, or send less.".into(),
        "pfifo_fast" => format!("Raise its limit with `ip link set {name} txqueuelen N`, or send less."),
        "netem" => format!(
            "netem imitates a bad network. If it is left from a test: `tc qdisc del dev {name} root`."
        ),
        _ => "Raise its limit with `tc qdisc change`, or send less.".into(),
    };
    format!("{advice} `tc -s qdisc show dev {name}` has its settings.")
}

fn qdisc(case: &Case<'_>, report: &mut Report) -> Checked {
    need_two(case)?;
    for (nic, earlier) in interfaces(case)?.filter_map(|nic| Some((nic, case.earlier(nic)?))) {
        need(earlier.qdiscs.as_ref().and(nic.qdiscs.as_ref()), case.now, "qdiscs")?;
        let Some((qdisc, lost)) = case.root_qdisc_drops(nic) else { continue };
        report.add_lost(Place::Qdisc, lost);
        if lost > 0 {
            let fix = qdisc_fix(&qdisc.kind, &quoted(&nic.name));
            let summary = format!(
                "The {} qdisc of {} dropped {}, and holds {}.",
                qdisc.kind,
                nic.name,
                some(lost, "packet"),
                some(qdisc.backlog_bytes, "byte")
            );
            report
                .find(Loss::outgoing(case, lost).severity(), summary, fix)
                .about(&nic.name)
                .packets(lost)
                .count("backlog_bytes", qdisc.backlog_bytes);
        }
    }
    // A link that is down drops its own announcements, which nobody misses.
    let announcements = case.traced_where(Cause::Qdisc, |drop| drop.traffic == Traffic::Control);
    let known = case.counted(Cause::Qdisc).max(announcements);
    report_by_reason(
        case,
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
        assert_eq!(
            host.only("backlog-drop", Warning).summary,
            "The backlog of CPU 2 dropped 20 packets, over all network namespaces."
        );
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
