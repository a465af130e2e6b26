//! Gives each stall that the probes report its cause, and keeps the longest.

use std::cmp::Reverse;

use shortwire_model::explain::{Stall, Tail};
use shortwire_model::names::{Side, StallCause};
use shortwire_model::run::MOST_STALLS;
use shortwire_model::units::{show_count, show_duration, show_share};
use shortwire_sys::trace::{Activity, Event, Task};

use crate::activity::{self, History};
use crate::processes::Processes;

/// Beyond this many, the shorter half is forgotten.
const MOST_KEPT: usize = 4096;

#[derive(Clone, Copy)]
struct Explained {
    start_ns: u64,
    end_ns: u64,
    activity: Activity,
    reader: Task,
    holder: Option<Task>,
    was_in_hand: bool,
    is_ongoing: bool,
    /// Whether anything is known of what the thread did.
    was_seen: bool,
}

impl Explained {
    fn duration_ns(&self) -> u64 {
        self.end_ns - self.start_ns
    }

    /// Whether `other` has the same cause, and covers most of this stall.
    fn is_part_of(&self, other: &Self) -> bool {
        let start_ns = self.start_ns.max(other.start_ns);
        let end_ns = self.end_ns.min(other.end_ns);
        self.activity == other.activity && 2 * end_ns.saturating_sub(start_ns) > self.duration_ns()
    }
}

#[derive(Default)]
pub struct Stalls {
    /// Not yet explained, since a task that held the CPU is reported only once it lets go.
    pending: Vec<Event>,
    explained: Vec<Explained>,
}

/// The stalls of a whole watch.
pub struct Summary {
    /// Longest first.
    pub stalls: Vec<Stall>,
    count: usize,
    /// The share of the time in which some thread stalled.
    share: f64,
    /// The stage in which the longest held requests up.
    stage: &'static str,
}

impl Stalls {
    pub fn note(&mut self, stall: &Event) {
        self.pending.push(*stall);
    }

    /// Explains those that ended before `ns`.
    pub fn explain_before(&mut self, ns: u64, history: &History) {
        let ended: Vec<Event> = self.pending.extract_if(.., |stall| stall.ns < ns).collect();
        for stall in &ended {
            self.explain(stall, false, history);
        }
    }

    pub fn explain(&mut self, stall: &Event, is_ongoing: bool, history: &History) {
        let (start_ns, end_ns) = (stall.since_ns, stall.ns);
        let spent = history.spent_in(stall);
        self.explained.push(Explained {
            start_ns,
            end_ns,
            activity: spent.cause_of_stall(),
            reader: stall.task,
            holder: spent.culprit(),
            was_in_hand: stall.was_in_hand,
            is_ongoing,
            was_seen: spent.total_ns() > 0,
        });
        if self.explained.len() == MOST_KEPT {
            self.explained
                .sort_by_key(|stall| Reverse(stall.duration_ns()));
            self.explained.truncate(MOST_KEPT / 2);
        }
    }

    /// Unless requests are paired with replies, a stall with a request in hand is left out: the
    /// server may owe no reply to what it read.
    pub fn summarise(
        mut self,
        watched: std::ops::Range<u64>,
        is_paired: bool,
        processes: &Processes,
    ) -> Summary {
        self.explained.retain(|stall| {
            (is_paired || !stall.was_in_hand)
                && stall.start_ns < watched.end
                && stall.end_ns > watched.start
        });
        self.explained
            .sort_by_key(|stall| Reverse(stall.duration_ns()));
        // What stops one thread often stops them all, and that is one stall.
        let mut distinct: Vec<Explained> = Vec::new();
        for stall in self.explained {
            if !distinct.iter().any(|longer| stall.is_part_of(longer)) {
                distinct.push(stall);
            }
        }
        let stalled_ns = time_covered(&distinct);
        let stage = match distinct.first() {
            Some(Explained {
                activity: Activity::Preempted | Activity::Throttled,
                ..
            }) => "wakeup",
            Some(Explained {
                was_in_hand: true, ..
            }) => "application",
            _ => "socket_queue",
        };
        Summary {
            stalls: distinct
                .iter()
                .take(MOST_STALLS)
                .map(|stall| describe(stall, watched.start, processes))
                .collect(),
            count: distinct.len(),
            share: (stalled_ns as f64 / (watched.end - watched.start).max(1) as f64).min(1.0),
            stage,
        }
    }
}

/// The time in which at least one of them lasted.
fn time_covered(stalls: &[Explained]) -> u64 {
    let mut spans: Vec<(u64, u64)> = stalls
        .iter()
        .map(|stall| (stall.start_ns, stall.end_ns))
        .collect();
    spans.sort_unstable();
    let mut covered_ns = 0;
    let mut until_ns = 0;
    for (start_ns, end_ns) in spans {
        covered_ns += end_ns.saturating_sub(start_ns.max(until_ns));
        until_ns = until_ns.max(end_ns);
    }
    covered_ns
}

fn describe(stall: &Explained, began_ns: u64, processes: &Processes) -> Stall {
    let reader = (stall.reader.process != 0).then(|| processes.describe(stall.reader));
    let holder = stall.holder.map(|task| processes.describe(task));
    let (did, fix) = if stall.was_seen {
        activity::describe(stall.activity, holder.as_ref(), stall.reader.process)
    } else {
        activity::describe_unseen()
    };
    let who = reader.as_ref().map_or("the server".into(), activity::name);
    let duration = show_duration(stall.duration_ns() as f64);
    let length = if stall.is_ongoing {
        format!("For the last {duration}")
    } else {
        format!("For {duration}")
    };
    Stall {
        start_ns: stall.start_ns.saturating_sub(began_ns),
        duration_ns: stall.duration_ns(),
        cause: activity::cause(stall.activity),
        holder,
        reader,
        is_ongoing: stall.is_ongoing,
        summary: format!("{length}, {who} {did}."),
        fix: fix.into(),
    }
}

impl Summary {
    /// Few messages are in flight during a stall of a closed loop, so their p99 misses it. Requests
    /// that came at a steady rate would meet it, once stalls take more than 1% of the time.
    pub fn as_tail(&self, measured: Option<&Tail>) -> Option<Tail> {
        let worst = self.stalls.first()?;
        let is_in_measured_tail =
            measured.is_some_and(|tail| 4 * tail.excess_ns > worst.duration_ns);
        if self.share <= 0.01 || is_in_measured_tail {
            return None;
        }
        let (stalls, which) = match self.count {
            1 => ("a stall".into(), ""),
            count => (
                format!("{} stalls", show_count(count as u64)),
                " This was the longest.",
            ),
        };
        Some(Tail {
            stage: self.stage.into(),
            side: Side::Server,
            excess_ns: worst.duration_ns,
            holder: worst
                .holder
                .clone()
                .filter(|_| worst.cause == StallCause::Preempted),
            summary: format!(
                "Requests were held up by {stalls}: at least one thread was stalled for {} of the \
                 time. {}{which}",
                show_share(self.share),
                worst.summary
            ),
            fix: worst.fix.clone(),
        })
    }
}
