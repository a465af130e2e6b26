//! One round: all contestants run at once, and all but one are stopped at any moment.
//!
//! A hypervisor moves two vCPUs between shared and separate caches within a second, which nearly
//! doubles a round trip. In short slices everyone meets the same mix. A median ignores the one
//! round trip that each stop holds up, and a rate is scaled by the share of the time that its
//! contestant had.

use std::thread::sleep;
use std::time::{Duration, Instant};

use shortwire_testbed::Signal;

use crate::contestant::{Contestant, Heat, Metric};

const SLICE: Duration = Duration::from_millis(10);

/// The contestants' figures, in their order.
pub fn play(contestants: &[Contestant], metric: Metric) -> Vec<Result<f64, String>> {
    let prepare = |contestant| {
        let mut heat = Contestant::prepare(contestant);
        heat.signal(Signal::STOP);
        heat
    };
    let mut heats: Vec<Heat<'_>> = contestants.iter().map(prepare).collect();
    let longest_delay = contestants
        .iter()
        .map(Contestant::delay)
        .max()
        .unwrap_or_default();
    let seconds = heats.len().div_ceil(2).max(4) as u32;
    let (began, mut waiting, mut had) = (
        Instant::now(),
        vec![true; heats.len()],
        vec![Duration::ZERO; heats.len()],
    );
    while waiting.contains(&true) || heats.iter_mut().any(Heat::is_running) {
        let is_under_way = !waiting.contains(&true);
        for ((heat, is_waiting), had) in heats.iter_mut().zip(&mut waiting).zip(&mut had) {
            if *is_waiting && began.elapsed() + heat.contestant.delay() >= longest_delay {
                *is_waiting = false;
                heat.start(seconds);
            }
            // One that has finished keeps its slice, so that the others' shares stay the same.
            let slice = Instant::now();
            heat.signal(Signal::CONT);
            sleep(SLICE);
            heat.signal(Signal::STOP);
            *had += if is_under_way {
                slice.elapsed()
            } else {
                Duration::ZERO
            };
        }
    }
    let total: Duration = had.iter().sum();
    let figure = |(heat, had): (Heat<'_>, Duration)| {
        Ok(heat.finish(metric)?
            * if metric == Metric::Transactions {
                total.div_duration_f64(had)
            } else {
                1.0
            })
    };
    heats.into_iter().zip(had).map(figure).collect()
}
