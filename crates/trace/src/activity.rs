//! What a server's threads and the CPUs were doing, and what that says of a stretch in which a
//! request waited.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use shortwire_model::explain::Process;
use shortwire_model::names::StallCause;
use shortwire_sys::trace::{Activity, Event, Point, Task};

/// For each thread and each CPU. That is several seconds of the busiest.
const MOST_EVENTS: usize = 1 << 14;
/// No more threads are remembered, on a host that starts them without pause.
const MOST_THREADS: usize = 1 << 12;

/// How a thread spent some time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    /// By [`Activity`].
    pub ns: [u64; 5],
    /// Who had its CPU while it was preempted.
    pub holders: BTreeMap<Task, u64>,
    /// Threads of its own process that ran while it slept, and that don't serve the port.
    pub helpers: BTreeMap<Task, u64>,
}

fn longest(tasks: &BTreeMap<Task, u64>) -> Option<Task> {
    tasks
        .iter()
        .max_by_key(|(_, ns)| **ns)
        .map(|(task, _)| *task)
}

impl Spent {
    pub fn add(&mut self, other: &Self) {
        for (sum, ns) in self.ns.iter_mut().zip(other.ns) {
            *sum += ns;
        }
        for (task, ns) in &other.holders {
            *self.holders.entry(*task).or_default() += ns;
        }
        for (task, ns) in &other.helpers {
            *self.helpers.entry(*task).or_default() += ns;
        }
    }

    pub fn total_ns(&self) -> u64 {
        self.ns.iter().sum()
    }

    pub fn of(&self, activity: Activity) -> u64 {
        self.ns[activity as usize]
    }

    pub fn most(&self) -> Activity {
        Activity::ALL
            .into_iter()
            .max_by_key(|&activity| self.of(activity))
            .unwrap_or_default()
    }

    /// A thread of which nothing was heard has ended or not yet begun, and so nobody was reading.
    pub fn cause_of_stall(&self) -> Activity {
        if self.total_ns() == 0 {
            Activity::Sleeping
        } else {
            self.most()
        }
    }

    /// The task behind [`Self::most`], if the tasks that were seen account for most of that time.
    pub fn culprit(&self) -> Option<Task> {
        self.culprit_of(self.most())
    }

    pub fn culprit_of(&self, activity: Activity) -> Option<Task> {
        let tasks = match activity {
            Activity::Preempted => &self.holders,
            Activity::Sleeping => &self.helpers,
            _ => return None,
        };
        let seen_ns: u64 = tasks.values().sum();
        if 2 * seen_ns > self.of(activity) {
            longest(tasks)
        } else {
            None
        }
    }
}

/// The `Span` and `Held` events, each kind in order of time.
#[derive(Default)]
pub struct History {
    spans: HashMap<u32, VecDeque<Event>>,
    holds: HashMap<u16, VecDeque<Event>>,
    /// The threads that have read from the port.
    readers: HashSet<u32>,
}

/// The events that overlap a stretch, each with the start and the end of its part.
fn within(
    events: Option<&VecDeque<Event>>,
    from_ns: u64,
    to_ns: u64,
) -> impl Iterator<Item = (&Event, u64, u64)> {
    let later = events.into_iter().flat_map(move |events| {
        events.range(events.partition_point(|event| event.ns <= from_ns)..)
    });
    later
        .take_while(move |event| event.since_ns < to_ns)
        .map(move |event| (event, event.since_ns.max(from_ns), event.ns.min(to_ns)))
        .filter(|(_, start, end)| start < end)
}

impl History {
    pub fn note(&mut self, event: &Event) {
        let events = match event.point {
            Point::Held => self.holds.entry(event.cpu).or_default(),
            Point::Span
                if self.spans.len() < MOST_THREADS || self.spans.contains_key(&event.thread) =>
            {
                self.spans.entry(event.thread).or_default()
            }
            Point::Read | Point::Stall if self.readers.len() < MOST_THREADS => {
                self.readers.insert(event.thread);
                return;
            }
            _ => return,
        };
        // What was noted while it lasted is replaced once more is known.
        events.pop_back_if(|last| last.since_ns == event.since_ns);
        if events.len() == MOST_EVENTS {
            events.pop_front();
        }
        events.push_back(*event);
    }

    pub fn forget_before(&mut self, ns: u64) {
        for events in self.spans.values_mut().chain(self.holds.values_mut()) {
            events.drain(..events.partition_point(|event| event.ns < ns));
        }
        self.spans.retain(|_, spans| !spans.is_empty());
        if self.readers.len() >= MOST_THREADS {
            self.readers.clear();
        }
    }

    pub fn holds(&self, cpu: u16, from_ns: u64, to_ns: u64) -> impl Iterator<Item = &Event> {
        within(self.holds.get(&cpu), from_ns, to_ns).map(|(hold, ..)| hold)
    }

    /// What the thread that was waited for did during a `Stall`.
    pub fn spent_in(&self, stall: &Event) -> Spent {
        let running_ns = stall.running_since_ns.clamp(stall.since_ns, stall.ns);
        let mut spent = self.spent(stall.thread, stall.task.process, stall.since_ns, running_ns);
        spent.ns[Activity::Running as usize] += stall.ns - running_ns;
        spent
    }

    /// What `thread` of `process` is known to have done between two moments.
    pub fn spent(&self, thread: u32, process: u32, from_ns: u64, to_ns: u64) -> Spent {
        let mut spent = Spent::default();
        let mut was_woken = true;
        for (span, start, end) in within(self.spans.get(&thread), from_ns, to_ns) {
            spent.ns[span.activity as usize] += end - start;
            match span.activity {
                Activity::Preempted => {
                    // A thread that lost its CPU waits on that CPU. For one that was woken, we know
                    // only the CPU on which it then ran.
                    let cpu = if was_woken { span.cpu } else { span.left_cpu };
                    for (hold, start, end) in within(self.holds.get(&cpu), start, end) {
                        if hold.thread != thread {
                            *spent.holders.entry(hold.task).or_default() += end - start;
                        }
                    }
                }
                Activity::Sleeping => {
                    for holds in self.holds.values() {
                        for (hold, start, end) in within(Some(holds), start, end) {
                            if hold.task.process == process && !self.readers.contains(&hold.thread)
                            {
                                *spent.helpers.entry(hold.task).or_default() += end - start;
                            }
                        }
                    }
                }
                _ => {}
            }
            was_woken = span.activity != Activity::Running;
        }
        spent
    }
}

pub fn cause(activity: Activity) -> StallCause {
    match activity {
        Activity::Running => StallCause::Running,
        Activity::Sleeping => StallCause::Sleeping,
        Activity::Stopped => StallCause::Stopped,
        Activity::Preempted => StallCause::Preempted,
        Activity::Throttled => StallCause::Throttled,
    }
}

/// `nsd (pid 7, cgroup /dns)`.
pub fn name(process: &Process) -> String {
    let cgroup = match &process.cgroup {
        Some(path) if path != "/" => format!(", cgroup {path}"),
        _ => String::new(),
    };
    format!("{} (pid {}{cgroup})", process.name, process.pid)
}

pub const SEPARATE: &str = "Give each a CPU of its own with taskset or a cpuset. Or give the \
                            server real-time priority with `chrt -a -f -p 1 PID`, which can \
                            starve other tasks.";

/// As [`describe`], for a thread of which nothing was heard.
pub fn describe_unseen() -> (String, &'static str) {
    (
        "slept or was gone: it was never seen to run".into(),
        "Check whether the server or its worker was restarted, or what it waits for.",
    )
}

/// What the thread of process `pid` did, to follow its name, and what to do about it.
pub fn describe(activity: Activity, culprit: Option<&Process>, pid: u32) -> (String, &'static str) {
    match (activity, culprit) {
        (Activity::Running, _) => (
            "was running, but neither read nor sent on this port".into(),
            "Profile it with `shortwire profile --pid`. A slow request, housekeeping or garbage \
             collection all look like this, and so does a hypervisor that takes the CPU away.",
        ),
        (Activity::Sleeping, Some(own)) => (
            format!("slept while its own threads ran, mostly {}", own.name),
            "It may have waited for that thread, as for garbage collection, a lock or a worker. \
             The runtime's own log shows a collection.",
        ),
        (Activity::Sleeping, None) => (
            "slept, waiting for something other than its CPU".into(),
            "Find what it waits for, such as an upstream server, a disk, a lock or a timer. \
             `strace -fT -p PID` shows the call, but slows the server.",
        ),
        (Activity::Stopped, _) => (
            "was stopped".into(),
            "Find what stops it: SIGSTOP, a debugger or tracer, or the cgroup freezer, as in \
             `docker pause` or a checkpoint.",
        ),
        (Activity::Preempted, Some(own)) if own.pid == pid => (
            format!(
                "waited for a CPU that its own threads held, mostly {}",
                own.name
            ),
            "Its threads compete for a CPU: give the process more CPUs or fewer threads. If that \
             thread does garbage collection, see the runtime's own log.",
        ),
        (Activity::Preempted, Some(other)) => (
            format!(
                "was preempted, and {} held its CPU for longest",
                name(other)
            ),
            SEPARATE,
        ),
        (Activity::Preempted, None) => (
            "was ready to run and got no CPU, although no task was seen to hold it for long".into(),
            "Look for steal time from the hypervisor, a flood of interrupts, or a CPU quota \
             (nr_throttled in its cgroup's cpu.stat).",
        ),
        (Activity::Throttled, _) => (
            "was throttled by its cgroup's CPU quota".into(),
            "Raise or remove the quota: cpu.max, or the container's CPU limit.",
        ),
    }
}
