//! Says what a watched server's threads were doing in a stall or a slow second.

use std::ops::Range;

use shortwire_model::explain::Process;
use shortwire_model::names::StallCause;
use shortwire_sys::namespace::has_host_pids;
use shortwire_sys::trace::watch::{PortTracer, Stack};
use shortwire_sys::trace::{Activity, Event, Point, Task};

use crate::activity::{self, History, Spent};
use crate::ongoing;
use crate::processes::{self, Processes};
use crate::user_symbols::UserSymbols;

/// A longer stall is explained anew at each look, so little of the past is needed.
const HISTORY_NS: u64 = 2_500_000_000;
/// A slow second is put down to a wait for a CPU that took this share of a thread's time, and else
/// to a thread that ran for that share.
const WAITING_SHARE: f64 = 0.05;
const BUSY_SHARE: f64 = 0.8;

/// What a thread was doing while requests waited for it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Blame {
    pub cause: StallCause,
    pub reader: Option<Process>,
    pub holder: Option<Process>,
    /// A sentence that says so.
    pub summary: String,
    pub fix: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stall {
    pub start_ns: u64,
    pub end_ns: u64,
    pub is_ongoing: bool,
    /// Whether the request had been read already.
    pub was_in_hand: bool,
    pub blame: Blame,
    /// Where the thread was, innermost first. Only the longest stall of a look has the names.
    pub addresses: Vec<u64>,
    pub stack: Vec<String>,
}

impl Stall {
    pub fn duration_ns(&self) -> u64 {
        self.end_ns.saturating_sub(self.start_ns)
    }
}

#[derive(Default)]
pub(super) struct Explainer {
    history: History,
    /// A thread of each task that held a CPU since the last look, by which to find its cgroup.
    holders: Vec<(Task, u32)>,
    /// Whether the history has what each CPU is running now.
    has_present: bool,
    /// Whether events since the last look found no room.
    is_incomplete: bool,
    pub has_missed_events: bool,
    /// The last stack that was named, with its process. A server that stalls often does so at the
    /// same place.
    named: (u32, Vec<u64>, Vec<String>),
}

impl Explainer {
    pub fn note_readers(&mut self, readers: &[(u32, u32)]) {
        for &(thread, _) in readers {
            self.history.note(&Event {
                point: Point::Read,
                thread,
                ..Event::default()
            });
        }
    }

    fn note(&mut self, event: &Event) {
        self.history.note(event);
        if event.point == Point::Held {
            self.holders.push((event.task, event.thread));
        }
    }

    /// Takes in the waiting events, and returns those of stalls.
    pub fn drain(&mut self, tracer: &mut PortTracer, now: u64) -> Vec<Event> {
        self.history.forget_before(now.saturating_sub(HISTORY_NS));
        self.holders.clear();
        self.has_present = false;
        let (mut events, has_overflowed) = tracer.drain();
        self.is_incomplete = has_overflowed;
        self.has_missed_events |= has_overflowed;
        events.iter().for_each(|event| self.note(event));
        events.retain(|event| event.point == Point::Stall);
        events
    }

    /// A task that took the server's CPU may have it still.
    fn note_present(&mut self, tracer: &PortTracer) {
        if !std::mem::replace(&mut self.has_present, true) && has_host_pids() {
            let holds = ongoing::holds(&tracer.stall_maps(), shortwire_sys::clock::now_ns());
            holds.iter().flatten().for_each(|hold| self.note(hold));
        }
    }

    fn describe(task: Task, thread: u32) -> Process {
        let mut processes = Processes::default();
        processes.meet(&Event {
            task,
            thread,
            ..Event::default()
        });
        processes.describe(task)
    }

    fn blame(&self, task: Task, thread: u32, activity: Activity, spent: &Spent) -> Blame {
        let culprit = spent.culprit_of(activity).filter(|_| !self.is_incomplete);
        let holder = culprit.map(|task| {
            let seen = self.holders.iter().find(|(known, _)| *known == task);
            Self::describe(task, seen.map_or(task.process, |(_, thread)| *thread))
        });
        let reader = (task.process != 0).then(|| Self::describe(task, thread));
        let (did, fix) = if spent.total_ns() > 0 {
            activity::describe(activity, holder.as_ref(), task.process)
        } else {
            activity::describe_unseen()
        };
        let who = reader.as_ref().map_or("The server".into(), activity::name);
        Blame {
            cause: activity::cause(activity),
            reader,
            holder,
            summary: format!("{who} {did}."),
            fix: fix.into(),
        }
    }

    fn explain(&self, event: &Event, stack: Option<Stack>, is_ongoing: bool) -> Stall {
        let spent = self.history.spent_in(event);
        let activity = spent.cause_of_stall();
        // The thread may have been stuck in several ways, and only the last left its stack.
        let is_from_then = |(seen, _): &Stack| match activity {
            Activity::Running => *seen != Activity::Sleeping,
            Activity::Sleeping => *seen == Activity::Sleeping,
            _ => true,
        };
        Stall {
            start_ns: event.since_ns,
            end_ns: event.ns,
            is_ongoing,
            was_in_hand: event.was_in_hand,
            blame: self.blame(event.task, event.thread, activity, &spent),
            addresses: stack.filter(is_from_then).unwrap_or_default().1,
            stack: Vec::new(),
        }
    }

    /// A late reply alone is no stall if the server may have owed none, or slept with nothing else
    /// to do, as a resolver does that waits for another.
    pub fn ended(&mut self, tracer: &PortTracer, event: &Event, is_paired: bool) -> Option<Stall> {
        if event.was_in_hand
            && (!is_paired || self.history.spent_in(event).cause_of_stall() == Activity::Sleeping)
        {
            return None;
        }
        self.note_present(tracer);
        Some(self.explain(event, tracer.stack_of_stall(event.ns), false))
    }

    pub fn ongoing(
        &mut self,
        tracer: &PortTracer,
        thread: u32,
        unread_ns: u64,
        now: u64,
    ) -> Option<Stall> {
        let [span, stall] = ongoing::stall(&tracer.stall_maps(), thread, unread_ns, now)?;
        self.history.note(&span);
        self.note_present(tracer);
        let stack = tracer.stack_of_thread(thread, span.activity == Activity::Running);
        Some(self.explain(&stall, stack, true))
    }

    pub fn name_stack_of_longest(&mut self, stalls: &mut [Stall]) {
        let Some(stall) = stalls.iter_mut().max_by_key(|stall| stall.duration_ns()) else {
            return;
        };
        let Some(reader) = stall.blame.reader.as_ref().filter(|_| has_host_pids()) else {
            return;
        };
        let (pid, addresses, names) = &mut self.named;
        if (*pid, &*addresses) != (reader.pid, &stall.addresses) {
            *pid = reader.pid;
            addresses.clone_from(&stall.addresses);
            *names = UserSymbols::new().names(*pid, addresses);
        }
        stall.stack.clone_from(names);
    }

    /// What the worst off of `readers` did in a time in which requests were slow. `is_in_reply`
    /// says that they spent most of it after they were read.
    pub fn blame_slowness(
        &mut self,
        tracer: &PortTracer,
        readers: &[(u32, u32)],
        time: Range<u64>,
        is_in_reply: bool,
    ) -> Option<Blame> {
        self.note_present(tracer);
        let mut all = Vec::new();
        for &(thread, process) in readers {
            if let Some(span) = ongoing::span(&tracer.stall_maps(), thread, time.end) {
                self.history.note(&span);
            }
            all.push((
                thread,
                self.history.spent(thread, process, time.start, time.end),
            ));
        }
        let worst = |activity: Activity, share: f64| {
            let (thread, spent) = all.iter().max_by_key(|(_, spent)| spent.of(activity))?;
            let is_enough = spent.of(activity) as f64 >= share * (time.end - time.start) as f64;
            is_enough.then_some((activity, *thread, spent))
        };
        let (activity, thread, spent) = worst(Activity::Throttled, WAITING_SHARE)
            .or_else(|| worst(Activity::Stopped, WAITING_SHARE))
            .or_else(|| worst(Activity::Preempted, WAITING_SHARE))
            .or_else(|| worst(Activity::Running, BUSY_SHARE))
            .or_else(|| worst(Activity::Sleeping, 1.0 - BUSY_SHARE).filter(|_| is_in_reply))?;
        let task = processes::task(thread).filter(|_| has_host_pids());
        let mut blame = self.blame(task.unwrap_or_default(), thread, activity, spent);
        if activity == Activity::Running {
            let who = blame
                .reader
                .as_ref()
                .map_or("The server".into(), activity::name);
            blame.summary = format!("{who} was busy for most of the time.");
        }
        Some(blame)
    }
}
