//! Whether a worker may send now, for each mode.

use super::Mode;
use super::plan::Plan;
use crate::nanos;
use crate::pacer::Pacer;

/// When the next request may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    At(u64),
    /// Once a request in flight has been answered or has timed out.
    AfterReply,
}

pub enum Schedule {
    Closed { window: usize, gap_ns: u64, next: u64 },
    Open(Pacer),
}

/// The time that an open loop takes for this many requests, over all workers.
fn gaps_ns(plan: &Plan, requests: usize) -> u64 {
    match plan.config.mode {
        Mode::Rate { per_s, .. } => (requests as f64 * 1e9 / per_s) as u64,
        _ => 0,
    }
}

impl Schedule {
    /// Workers of an open loop start one gap apart, so that together they send evenly.
    pub fn new(plan: &Plan, worker: usize, start: u64) -> Self {
        match plan.config.mode {
            Mode::Ping { interval } => Self::Closed { window: 1, gap_ns: nanos(interval), next: start },
            Mode::Window(_) => Self::Closed {
                window: plan.share(plan.window.unwrap_or(1) as u64, worker) as usize,
                gap_ns: 0,
                next: start,
            },
            Mode::Rate { per_s, pacing } => Self::Open(Pacer::new(
                per_s / plan.cpus.len() as f64,
                pacing,
                start + gaps_ns(plan, worker),
                plan.max_lag_ns,
            )),
        }
    }

    #[inline]
    pub fn next(&self, in_flight: usize) -> Next {
        match self {
            Self::Closed { window, .. } if in_flight >= *window => Next::AfterReply,
            Self::Closed { next, .. } => Next::At(*next),
            Self::Open(pacer) => Next::At(pacer.ready_at()),
        }
    }

    /// Records an attempt at `now`, and returns when it was due.
    #[inline]
    pub fn advance(&mut self, now: u64) -> u64 {
        match self {
            Self::Closed { gap_ns, next, .. } => {
                // Keep to the grid, but don't make up for slots that a slow reply took.
                *next = if now < *next + *gap_ns { *next + *gap_ns } else { now + *gap_ns };
                now
            }
            Self::Open(pacer) => {
                let due = pacer.due();
                pacer.advance(now);
                due
            }
        }
    }

    /// The end of the time slot of the last request.
    pub fn end_of_slot(&self) -> u64 {
        match self {
            Self::Closed { next, .. } => *next,
            Self::Open(pacer) => pacer.due(),
        }
    }

    /// The same among all workers: a worker's own slots are as many times longer as there are workers.
    pub fn end_of_run(&self, plan: &Plan) -> u64 {
        self.end_of_slot().saturating_sub(gaps_ns(plan, plan.cpus.len() - 1))
    }

    /// The requests that an open loop missed, of the `left` that it had to go, and the share of its schedule that was
    /// not attempted in its time.
    pub fn arrears(&self, first_slot: u64, stopped: u64, deadline: u64, left: u64) -> (u64, f64) {
        let Some(pacer) = self.pacer() else { return (0, 0.0) };
        let covered = if stopped > first_slot {
            pacer.covered_ns(first_slot) as f64 / (stopped - first_slot) as f64
        } else {
            1.0
        };
        (pacer.missed(stopped.min(deadline)).min(left), 1.0 - covered)
    }

    pub fn pacer(&self) -> Option<&Pacer> {
        if let Self::Open(pacer) = self { Some(pacer) } else { None }
    }
}
