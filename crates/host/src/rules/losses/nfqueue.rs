//! Packets lost in the firewall's queues to user space.

use shortwire_model::doctor::Place;
use shortwire_model::drops::Cause;
use shortwire_model::snapshot::FirewallQueue;

use super::Loss;
use super::firewall::need_rules;
use crate::delta::HostDelta;
use crate::rules::{Checked, Report, Rule, first_few, need_two, plural};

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

/// A reader that keeps up has fewer packets waiting than this.
const LONG_QUEUE: u64 = 100;

fn queue_finding(queue: &FirewallQueue, lost: u64) -> (String, &'static str) {
    let number = queue.number;
    let packets = plural(lost, "packet");
    let waiting = plural(queue.waiting, "packet");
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

fn queue(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    if delta.probes().is_none() {
        need_rules(delta)?;
    }
    let queues = delta.firewall_queues();
    let lost = delta.lost(Cause::Queue);
    // Adding 0 would make the firewall's count look known where it is not.
    if lost > 0 {
        report.add_lost(Place::Firewall, lost);
    }
    for &(queue, lost) in &queues {
        if lost == 0 && queue.waiting < LONG_QUEUE {
            continue;
        }
        let (summary, fix) = queue_finding(queue, lost);
        report
            .add_finding(Loss::of(delta, Cause::Queue, lost).severity(), summary, fix)
            .about(format!("NFQUEUE {}", queue.number))
            .packets(lost)
            .count("queue", queue.number)
            .count("waiting", queue.waiting);
    }
    let uncounted = lost - delta.counted(Cause::Queue);
    if uncounted > 0 {
        let numbers: Vec<String> = queues
            .iter()
            .map(|(queue, _)| queue.number.to_string())
            .collect();
        let name = if numbers.is_empty() {
            "An NFQUEUE".into()
        } else {
            format!("NFQUEUE {}", first_few(&numbers, " or "))
        };
        let summary = format!(
            "{name} dropped {}: its reader refused them, or was not there.",
            plural(uncounted, "packet")
        );
        let fix = "See the log of the program that reads it. /proc/net/netfilter/nfnetlink_queue \
                   lists the queues that have one.";
        let severity = Loss::of(delta, Cause::Queue, uncounted).severity_beyond_strays();
        report
            .add_finding(severity, summary, fix)
            .packets(uncounted);
    }
    Ok(())
}
