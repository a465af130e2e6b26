//! Whether a worker may send now.

use crate::client::workload::{Pace, Workload};
use crate::pacer::Pacer;

/// When the next request may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    At(u64),
    /// Once a request in flight has been answered or has timed out.
    AfterReply,
}

pub enum Schedule {
    Closed {
        window: usize,
        gap_ns: u64,
        next: u64,
    },
    Open {
        pacer: Pacer,
        excess_ns: u64,
    },
}

/// How far an open loop fell behind its schedule.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrears {
    /// Requests that were due and never attempted.
    pub missed: u64,
    /// The share of the schedule that was not attempted in its time.
    pub shortfall: f64,
}

impl Schedule {
    pub fn new(workload: &Workload, start: u64) -> Self {
        match workload.pace {
            Pace::Closed { window, gap_ns } => Self::Closed {
                window,
                gap_ns,
                next: start,
            },
            Pace::Open {
                per_s,
                ref spacing,
                offset_ns,
                excess_ns,
            } => {
                let pacer = Pacer::new(
                    per_s,
                    spacing.clone(),
                    start + offset_ns,
                    workload.max_lag_ns,
                );
                Self::Open { pacer, excess_ns }
            }
        }
    }

    #[inline]
    pub fn is_open_loop(&self) -> bool {
        matches!(self, Self::Open { .. })
    }

    #[inline]
    pub fn next(&self, in_flight: usize) -> Next {
        match self {
            Self::Closed { window, .. } if in_flight >= *window => Next::AfterReply,
            Self::Closed { next, .. } => Next::At(*next),
            Self::Open { pacer, .. } => Next::At(pacer.ready_at()),
        }
    }

    /// Records an attempt at `now`, and returns when it was due.
    #[inline]
    pub fn advance(&mut self, now: u64) -> u64 {
        match self {
            Self::Closed { gap_ns, next, .. } => {
                // Keep to the grid, but don't make up for slots that a slow reply took.
                *next = if now < *next + *gap_ns {
                    *next + *gap_ns
                } else {
                    now + *gap_ns
                };
                now
            }
            Self::Open { pacer, .. } => {
                let due = pacer.due();
                pacer.advance(now);
                due
            }
        }
    }

    /// The end of the time slot of the last request.
    #[inline]
    pub fn end_of_slot(&self) -> u64 {
        match self {
            Self::Closed { next, .. } => *next,
            Self::Open { pacer, .. } => pacer.due(),
        }
    }

    /// The same among all workers.
    pub fn end_of_run(&self) -> u64 {
        match self {
            Self::Closed { next, .. } => *next,
            Self::Open { pacer, excess_ns } => pacer.due().saturating_sub(*excess_ns),
        }
    }

    /// For a loop that stopped with `left` requests to go.
    pub fn arrears(&self, first_slot: u64, stopped: u64, deadline: u64, left: u64) -> Arrears {
        let Self::Open { pacer, .. } = self else {
            return Arrears::default();
        };
        let covered = if stopped > first_slot {
            pacer.covered_ns(first_slot) as f64 / (stopped - first_slot) as f64
        } else {
            1.0
        };
        Arrears {
            missed: pacer.missed(stopped.min(deadline)).min(left),
            shortfall: 1.0 - covered,
        }
    }
}

/// One stretch of sending: the warm-up, or the measured part.
pub struct Stretch {
    pub schedule: Schedule,
    pub first_slot: u64,
    pub quota: u64,
    /// Only requests whose slots start before this are sent.
    pub end_ns: u64,
    /// They may still leave this long after it.
    pub overrun_ns: u64,
    pub attempts: u64,
    /// The end of a pause after an obstacle.
    pub not_before_ns: u64,
    /// When anything last left or came.
    pub moved_ns: u64,
}

impl Stretch {
    pub fn new(workload: &Workload, now: u64, quota: u64, end_ns: u64) -> Self {
        let schedule = Schedule::new(workload, now);
        Self {
            first_slot: schedule.end_of_slot(),
            schedule,
            quota,
            end_ns,
            overrun_ns: 0,
            attempts: 0,
            not_before_ns: 0,
            moved_ns: now,
        }
    }

    #[inline]
    pub fn has_reached_quota(&self) -> bool {
        self.attempts >= self.quota
    }

    #[inline]
    pub fn is_over(&self, now: u64) -> bool {
        let is_out_of_time =
            now >= self.end_ns && (now - self.end_ns >= self.overrun_ns || !self.has_slots_left());
        is_out_of_time || self.has_reached_quota()
    }

    #[inline]
    pub fn has_slots_left(&self) -> bool {
        self.schedule.end_of_slot() < self.end_ns
    }

    #[inline]
    pub fn is_due(&self, now: u64, in_flight: usize) -> bool {
        !self.has_reached_quota()
            && matches!(self.schedule.next(in_flight), Next::At(time) if time <= now)
            && self.has_slots_left()
    }
}
