//! One round: all contestants run at once, and all but one are stopped at any moment.
//!
//! A hypervisor moves two vCPUs between shared and separate caches within a second, which nearly
//! doubles a round trip. In short slices everyone meets the same mix. A median ignores the one
//! round trip that each stop holds up, and a rate is scaled by the share of the time that its
//! contestant had.

use std::thread::sleep;
use std::time::{Duration, Instant};

use shortwire_testbed::Signal;

use crate::contestant::{Contestant, Metric, Trial};

const SLICE: Duration = Duration::from_millis(10);

/// A trial, and what it has had of the round.
struct Slot<'a> {
    trial: Trial<'a>,
    has_started: bool,
    /// The sum of its slices since all clients were started.
    run_time: Duration,
}

/// The contestants' figures, in their order.
pub fn play(contestants: &[Contestant], metric: Metric) -> Vec<Result<f64, String>> {
    let mut slots = Vec::new();
    for contestant in contestants {
        let mut trial = contestant.prepare();
        trial.signal(Signal::STOP);
        slots.push(Slot {
            trial,
            has_started: false,
            run_time: Duration::ZERO,
        });
    }
    take_turns(&mut slots);

    let total: Duration = slots.iter().map(|slot| slot.run_time).sum();
    let figure = |slot: Slot<'_>| {
        let figure = slot.trial.finish(metric)?;
        Ok(match metric {
            Metric::RoundTrip => figure,
            Metric::Transactions => figure * total.div_duration_f64(slot.run_time),
        })
    };
    slots.into_iter().map(figure).collect()
}

/// Gives each trial a slice in turn, until all clients have measured.
fn take_turns(slots: &mut [Slot<'_>]) {
    let delays = slots.iter().map(|slot| slot.trial.contestant.delay());
    let longest_delay = delays.max().unwrap_or_default();
    let seconds = slots.len().div_ceil(2).max(4) as u32;
    let began = Instant::now();
    loop {
        let all_started = slots.iter().all(|slot| slot.has_started);
        if all_started && !slots.iter_mut().any(|slot| slot.trial.is_measuring()) {
            return;
        }
        for slot in slots.iter_mut() {
            // A client that idles at first starts earlier, so that all begin to send together.
            let delay = slot.trial.contestant.delay();
            if !slot.has_started && began.elapsed() + delay >= longest_delay {
                slot.has_started = true;
                slot.trial.start(seconds);
            }
            // One that has finished keeps its slice, so that the others' shares stay the same.
            let slice = Instant::now();
            slot.trial.signal(Signal::CONT);
            sleep(SLICE);
            slot.trial.signal(Signal::STOP);
            if all_started {
                slot.run_time += slice.elapsed();
            }
        }
    }
}
