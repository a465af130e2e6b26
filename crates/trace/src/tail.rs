//! Names the stage that makes the tail, and what to do about it.

use std::collections::BTreeMap;

use shortwire_model::explain::{Process, Stage, Tail};
use shortwire_model::names::{Group, Side};
use shortwire_model::units::show_duration;
use shortwire_sys::trace::Task;

use crate::processes::Processes;
use crate::timeline::Sample;

/// An idle CPU wakes in far less, so a thread that waits this long for one was not allowed to run.
const LONGEST_IDLE_EXIT_NS: u64 = 5_000_000;

/// The task that is known to have had the CPU longest during the tail's waits.
fn holder(stage: &Stage, tail: &[&Sample]) -> Option<Task> {
    let mut held: BTreeMap<Task, u64> = BTreeMap::new();
    for holder in tail.iter().filter_map(|sample| sample.holder).filter(|holder| holder.side == stage.side) {
        *held.entry(holder.task).or_default() += holder.ns;
    }
    // Only the last holder of each wait is known, so an idle CPU is to blame only if that explains most of them.
    held.retain(|task, ns| task.process != 0 || 2 * *ns > stage.tail_ns * tail.len() as u64);
    held.into_iter().max_by_key(|(_, ns)| *ns).filter(|_| stage.group == Group::Wakeup).map(|(task, _)| task)
}

fn fix(stage: &Stage, holder: Option<Task>, is_ours: bool) -> &'static str {
    match (stage.name.as_str(), stage.group) {
        (_, Group::Wakeup) => match holder.map(|task| task.process) {
            Some(1..) | None if is_ours => {
                "Give each a CPU of its own, with --cpus for us and taskset or a cpuset for the other."
            }
            Some(1..) | None => {
                "Give each a CPU of its own with taskset or a cpuset, or raise the server's priority with chrt."
            }
            Some(0) if stage.tail_ns > LONGEST_IDLE_EXIT_NS => {
                "Look for a CPU quota (nr_throttled in its cgroup's cpu.stat), or steal time from the hypervisor."
            }
            _ if is_ours => "Keep the CPU awake with --spin or --busy-poll, or limit its C-states.",
            _ => "Keep the CPU awake with net.core.busy_read and busy_poll, or limit its C-states.",
        },
        ("socket_queue", _) => {
            "The server was busy when the request came. If that was with other requests, add workers with SO_REUSEPORT, or make each request cheaper."
        }
        ("qdisc", _) => {
            "Other traffic is ahead in the queue: see `tc -s qdisc`, and use fq_codel or a higher SO_PRIORITY."
        }
        ("retransmission", _) => "TCP is resending lost packets: find the loss in the drops, or on the way.",
        ("softirq", _) => {
            "Other packets are ahead on that CPU: spread the IRQs, or give this flow a queue of its own."
        }
        (_, Group::Network) => {
            "It is outside the stages seen here: check interrupt coalescing (rx-usecs), the switches and, if its stages are not shown, the server."
        }
        (_, Group::Application) if stage.side == Side::Server => {
            "It is in the server's own code: profile that, and check --work if the server is ours."
        }
        (_, Group::Application | Group::Receive)
            if matches!(stage.name.as_str(), "application" | "copy" | "syscall_return") =>
        {
            "Interrupts or the hypervisor took the CPU: use --cpus with an isolated one."
        }
        _ => {
            "It is kernel work, or interrupts during it: `shortwire profile` shows whether firewall rules or locks take the time."
        }
    }
}

fn describe(process: &Process) -> String {
    let cgroup = process.cgroup.as_ref().filter(|path| *path != "/");
    let cgroup = cgroup.map(|path| format!(", cgroup {path}")).unwrap_or_default();
    format!("{} (pid {}{cgroup})", process.name, process.pid)
}

/// The same finding with another size, as once the far host's stages have been fitted in.
pub fn resized(tail: Tail, excess_ns: u64) -> Tail {
    let summary = tail.summary.replacen(&takes_longer(tail.excess_ns), &takes_longer(excess_ns), 1);
    Tail { excess_ns, summary, ..tail }
}

fn takes_longer(excess_ns: u64) -> String {
    format!("takes {} longer at p99", show_duration(excess_ns as f64))
}

/// `is_ours` says whether our own flags apply to the process that waited.
pub fn find(stages: &[Stage], tail: &[&Sample], processes: &Processes, is_ours: bool) -> Option<Tail> {
    let excess = |stage: &Stage| stage.tail_ns.saturating_sub(stage.typical_ns);
    let stage = stages.iter().max_by_key(|stage| excess(stage)).filter(|stage| excess(stage) > 0)?;
    let task = holder(stage, tail);
    let process = task.filter(|task| task.process != 0).map(|task| processes.describe(task));
    let place = match stage.side {
        Side::Network => "the network".into(),
        side => format!("the {side}'s {} stage", stage.name.replace('_', " ")),
    };
    let cause = match (&process, task) {
        (Some(process), _) => format!(", while {} held the CPU", describe(process)),
        (None, Some(_)) => ", on a CPU that was idle".into(),
        (None, None) => String::new(),
    };
    Some(Tail {
        stage: stage.name.clone(),
        side: stage.side,
        excess_ns: excess(stage),
        summary: format!("The tail comes from {place}, which {}{cause}.", takes_longer(excess(stage))),
        holder: process,
        fix: fix(stage, task, is_ours).into(),
    })
}
