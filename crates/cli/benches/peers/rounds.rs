//! One round: all contestants run at once, and all but one are stopped at any moment.
//!
//! A hypervisor moves two vCPUs between shared and separate caches within a second, which nearly
//! doubles a round trip. In short slices everyone meets the same mix. A median ignores the one
//! round trip that each stop holds up, and a rate is scaled by the share of the time that its
//! contestant had.

use std::thread::sleep;
use std::time::{Duration, Instant};

use shortwire_experiment::statistics::median;
use shortwire_testbed::Signal;

use crate::contestant::{Contestant, Metric, Trial};

const SLICE: Duration = Duration::from_millis(10);
/// A contestant that ends further from the others than this share of the round met another mix.
const MOST_APART: f64 = 0.25;

/// A trial, and what it has had of the round.
struct Slot<'a> {
    trial: Trial<'a>,
    /// The sum of its slices.
    run_time: Duration,
    /// How far into the round its client stopped measuring.
    ended: Option<Duration>,
}

/// The contestants' figures, in their order.
pub fn play(contestants: &[Contestant], metric: Metric) -> Vec<Result<f64, String>> {
    let mut slots = Vec::new();
    for contestant in contestants {
        let mut trial = contestant.prepare();
        trial.signal(Signal::STOP);
        slots.push(Slot {
            trial,
            run_time: Duration::ZERO,
            ended: None,
        });
    }
    let seconds = slots.len().div_ceil(2).max(4) as u32;
    start_sockperfs(&mut slots, seconds);
    take_turns(&mut slots, seconds);

    let total: Duration = slots.iter().map(|slot| slot.run_time).sum();
    let end_s = |slot: &Slot<'_>| slot.ended.expect("the round is over").as_secs_f64();
    let usual_end_s = median(&slots.iter().map(end_s).collect::<Vec<_>>()).expect("a contestant");
    let figure = |slot: Slot<'_>| {
        let apart_s = (end_s(&slot) - usual_end_s).abs();
        let figure = slot.trial.finish(metric)?;
        if apart_s > MOST_APART * f64::from(seconds) {
            return Err(format!("it ran {apart_s:.1} s apart from the others"));
        }
        Ok(match metric {
            Metric::RoundTrip => figure,
            Metric::Transactions => figure * total.div_duration_f64(slot.run_time),
        })
    };
    slots.into_iter().map(figure).collect()
}

/// sockperf works for seconds on the memory for its samples, and then pauses. In slices it would
/// begin to send after the others had finished, so it gets through both before the round.
fn start_sockperfs(slots: &mut [Slot<'_>], seconds: u32) {
    const PAUSE: Duration = Duration::from_secs(2);
    let mut ready_at = Instant::now();
    for Slot { trial, .. } in slots {
        if trial.contestant.is_sockperf() {
            trial.signal(Signal::CONT);
            trial.start(seconds).wait_for_output("Warmup stage");
            // It sends a few messages before the pause.
            sleep(5 * SLICE);
            trial.signal(Signal::STOP);
            ready_at = Instant::now() + PAUSE;
        }
    }
    sleep(ready_at.saturating_duration_since(Instant::now()));
}

/// Gives each trial a slice in turn, until all clients have measured.
fn take_turns(slots: &mut [Slot<'_>], seconds: u32) {
    let began = Instant::now();
    while slots.iter().any(|slot| slot.ended.is_none()) {
        for slot in slots.iter_mut() {
            if !slot.trial.has_started() {
                slot.trial.start(seconds);
            }
            // One that has finished keeps its slice, so that the others' shares stay the same.
            let slice = Instant::now();
            slot.trial.signal(Signal::CONT);
            sleep(SLICE);
            slot.trial.signal(Signal::STOP);
            slot.run_time += slice.elapsed();
        }
        for slot in slots.iter_mut() {
            if slot.ended.is_none() && !slot.trial.is_measuring() {
                slot.ended = Some(began.elapsed());
            }
        }
    }
}
