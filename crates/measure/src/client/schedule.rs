//! Whether a worker may send now, for each mode.

use super::Mode;
use super::plan::Plan;
use crate::common::nanos;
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

impl Schedule {
    pub fn new(plan: &Plan, worker: usize, start: u64) -> Self {
        match plan.config.mode {
            Mode::Ping { interval } => Self::Closed { window: 1, gap_ns: nanos(interval), next: start },
            Mode::Window(_) => Self::Closed {
                window: plan.share(plan.window.unwrap_or(1) as u64, worker) as usize,
                gap_ns: 0,
                next: start,
            },
            Mode::Rate { per_s, pacing } => {
                Self::Open(Pacer::new(per_s / plan.cpus.len() as f64, pacing, start, plan.max_lag_ns))
            }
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

    pub fn pacer(&self) -> Option<&Pacer> {
        if let Self::Open(pacer) = self { Some(pacer) } else { None }
    }
}
