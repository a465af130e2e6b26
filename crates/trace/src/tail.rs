//! Names the stage that makes the tail, and what to do about it.

use std::collections::BTreeMap;

use shortwire_base::parameter::{BUSY_POLL, CPUS, SERVER_ARGS, SPIN};
use shortwire_model::explain::{Process, Stage, Tail};
use shortwire_model::names::{Group, Side};
use shortwire_model::units::show_duration;
use shortwire_sys::trace::{Activity, Task};

use crate::activity::{self, Spent};
use crate::processes::Processes;
use crate::timeline::{Handler, Sample};

/// An idle CPU wakes in far less, so a thread that waits this long for one was not allowed to run.
const LONGEST_IDLE_EXIT_NS: u64 = 5_000_000;

/// The task that had the CPU longest during the tail's waits, unless one that was not seen may have
/// had it longer.
fn holder(stage: &Stage, tail: &[&Sample]) -> Option<Task> {
    let mut held = BTreeMap::<Task, u64>::new();
    let mut unknown_ns = 0;
    for sample in tail {
        if let Some(holder) = sample.holder
            && holder.side == stage.side
        {
            *held.entry(holder.task).or_default() += holder.ns;
            unknown_ns += holder.unknown_ns;
        }
    }
    // An idle CPU is to blame only if that explains most of the waits.
    held.retain(|task, ns| task.process != 0 || 2 * *ns > stage.tail_ns * tail.len() as u64);
    let (task, ns) = held.into_iter().max_by_key(|(_, ns)| *ns)?;
    (stage.group == Group::Wakeup && ns >= unknown_ns).then_some(task)
}

/// What is known of why a stage is slow in the tail.
struct Why {
    /// Ends the summary's sentence.
    because: String,
    holder: Option<Process>,
    fix: String,
}

/// What the server's threads did during `stage`. `None` for a stage that does not depend on them.
fn spent_in(stage: &Stage, handlers: &[&Handler]) -> Option<Spent> {
    // Waits for a CPU count in the wake-up stage alone, and nothing else counts there.
    let relevant: &[Activity] = match (stage.name.as_str(), stage.group) {
        (_, Group::Wakeup) => &[Activity::Preempted, Activity::Throttled],
        ("socket_queue", _) | (_, Group::Application) => {
            &[Activity::Running, Activity::Sleeping, Activity::Stopped]
        }
        _ => return None,
    };
    let mut spent = Spent::default();
    for handler in handlers {
        if stage.group != Group::Application {
            spent.add(&handler.until_read);
        }
        if stage.name != "socket_queue" {
            spent.add(&handler.until_reply);
        }
    }
    for activity in Activity::ALL {
        if !relevant.contains(&activity) {
            spent.ns[activity as usize] = 0;
        }
    }
    Some(spent)
}

/// From what the server's thread was seen to do. `None` where that adds nothing to the stage's
/// name.
fn by_activity(stage: &Stage, tail: &[&Sample], processes: &Processes) -> Option<Why> {
    let handlers: Vec<&Handler> = tail
        .iter()
        .filter_map(|sample| sample.handler.as_deref())
        .collect();
    if 2 * handlers.len() <= tail.len() {
        return None;
    }
    let pid = tail.first()?.process;
    let spent = spent_in(stage, &handlers)?;
    let activity = spent.most();
    if 2 * spent.of(activity) < stage.tail_ns * handlers.len() as u64 {
        return None;
    }

    let holder = spent.culprit().map(|task| processes.describe(task));
    let set_aside = handlers.iter().filter(|handler| handler.set_it_aside);
    let were_set_aside = 2 * set_aside.count() > handlers.len();
    let (because, fix) = match (activity, stage.group) {
        (Activity::Preempted, _) if holder.is_none() => return None,
        (Activity::Running, Group::Application) if were_set_aside => (
            "the server worked on other requests meanwhile".into(),
            "These waited their turn, or for something else, such as an upstream server.",
        ),
        (Activity::Running, Group::Application) => (
            "the server was running its own code".into(),
            "`shortwire profile --pid PID` shows how much of that is the kernel's.",
        ),
        (Activity::Running, _) => (
            "the server was busy when the request came".into(),
            "If that was with other requests, add workers with SO_REUSEPORT, or make each request \
             cheaper.",
        ),
        _ => {
            let (did, fix) = activity::describe(activity, holder.as_ref(), pid);
            (format!("the server {did}"), fix)
        }
    };
    Some(Why {
        because: format!(": {because}"),
        holder,
        fix: fix.into(),
    })
}

fn by_stage(stage: &Stage, tail: &[&Sample], processes: &Processes, is_ours: bool) -> Why {
    let task = holder(stage, tail);
    let holder = task
        .filter(|task| task.process != 0)
        .map(|task| processes.describe(task));
    let is_own =
        |process: &Process| !is_ours && tail.iter().any(|sample| sample.process == process.pid);
    let (because, fix) = match (&holder, task) {
        (Some(own), _) if is_own(own) => {
            let (did, fix) = activity::describe(Activity::Preempted, Some(own), own.pid);
            (format!(": the server {did}"), fix.into())
        }
        (Some(other), _) => (
            format!(", while {} held the CPU", activity::name(other)),
            fix(stage, task, is_ours),
        ),
        (None, Some(_)) => (", on a CPU that was idle".into(), fix(stage, task, is_ours)),
        (None, None) => (String::new(), fix(stage, task, is_ours)),
    };
    Why {
        because,
        holder,
        fix,
    }
}

/// What to do about a wait for a CPU, by the task that held it. The idle task is process 0.
fn wakeup_fix(stage: &Stage, holder: Option<Task>, is_ours: bool) -> String {
    match holder.map(|task| task.process) {
        None => "No one task was seen to hold the CPU. Check that CPU's load, its interrupts and \
                 its steal time."
            .into(),
        Some(1..) if is_ours => format!(
            "Put them on different CPUs: {CPUS} moves shortwire, and taskset or a cpuset the \
             other task."
        ),
        Some(1..) => activity::SEPARATE.into(),
        Some(0) if stage.tail_ns > LONGEST_IDLE_EXIT_NS => {
            "Look for a CPU quota (nr_throttled in its cgroup's cpu.stat), or steal time from the \
             hypervisor."
                .into()
        }
        Some(0) if is_ours && stage.side == Side::Server => format!(
            "Keep the server's CPU awake: limit its C-states or, for `shortwire serve`, add \
             `{SERVER_ARGS} {SPIN}`."
        ),
        Some(0) if is_ours => {
            format!("Keep the CPU awake with {SPIN} or {BUSY_POLL}, or limit its C-states.")
        }
        Some(0) => {
            "Keep the CPU awake with net.core.busy_read and busy_poll, or limit its C-states."
                .into()
        }
    }
}

fn fix(stage: &Stage, holder: Option<Task>, is_ours: bool) -> String {
    let fix = match (stage.name.as_str(), stage.group) {
        (_, Group::Wakeup) => return wakeup_fix(stage, holder, is_ours),
        ("socket_queue", _) if stage.side == Side::Client => {
            "The reply waited in the client's socket until its thread was woken."
        }
        ("socket_queue", _) => {
            "The server was not reading when the request came. If it was busy with other requests, \
             add workers with SO_REUSEPORT, or make each request cheaper."
        }
        ("qdisc", _) => {
            "Other traffic or a shaper holds it in the queue: see `tc -s qdisc`, and use fq_codel \
             or a higher SO_PRIORITY."
        }
        ("retransmission", _) => {
            "TCP is resending lost packets: find the loss in the drops, or on the way."
        }
        ("softirq", _) => {
            "Other packets are ahead on that CPU: spread the IRQs, or give this flow a queue of \
             its own."
        }
        (_, Group::Network) => {
            "It is outside the stages seen here: check interrupt coalescing (rx-usecs), the \
             switches and, if its stages are not shown, the server."
        }
        (_, Group::Application) if stage.side == Side::Server => {
            "The server ran its own code, or waited for something: `shortwire explain --port` on \
             its host tells which."
        }
        ("application" | "copy" | "syscall_return", Group::Application | Group::Receive) => {
            "Most likely interrupts or the hypervisor took the CPU: pin that end to an isolated \
             one."
        }
        _ if stage.covers.iter().any(|step| step == "wakeup") => {
            return format!(
                "This stage includes the wait for a CPU. Run as root to see that apart, or try \
                 {SPIN}."
            );
        }
        _ => {
            "It is kernel work, or interrupts during it: `shortwire profile` shows whether \
             firewall rules or locks take the time."
        }
    };
    fix.into()
}

/// The same finding with another size, as once the far host's stages have been fitted in.
pub fn resized(tail: Tail, excess_ns: u64) -> Tail {
    let summary = tail
        .summary
        .replacen(&takes_longer(tail.excess_ns), &takes_longer(excess_ns), 1);
    Tail {
        excess_ns,
        summary,
        ..tail
    }
}

fn takes_longer(excess_ns: u64) -> String {
    format!("takes {} longer at p99", show_duration(excess_ns as f64))
}

/// `is_ours` says whether our own flags apply to the process that waited.
pub fn find(
    stages: &[Stage],
    tail: &[&Sample],
    processes: &Processes,
    is_ours: bool,
) -> Option<Tail> {
    let excess = |stage: &Stage| stage.tail_ns.saturating_sub(stage.typical_ns);
    let stage = stages
        .iter()
        .max_by_key(|stage| excess(stage))
        .filter(|stage| excess(stage) > 0)?;
    let place = match stage.side {
        Side::Network => "the network".into(),
        side => format!("the {side}'s {} stage", stage.name.replace('_', " ")),
    };
    let why = by_activity(stage, tail, processes)
        .unwrap_or_else(|| by_stage(stage, tail, processes, is_ours));
    let is_main = 2 * excess(stage) >= stages.iter().map(excess).sum();
    let start = if is_main {
        "The tail comes from"
    } else {
        "No one stage makes the tail. Its largest part is"
    };
    let longer = takes_longer(excess(stage));
    Some(Tail {
        stage: stage.name.clone(),
        side: stage.side,
        excess_ns: excess(stage),
        summary: format!("{start} {place}, which {longer}{}.", why.because),
        holder: why.holder,
        fix: why.fix,
    })
}
