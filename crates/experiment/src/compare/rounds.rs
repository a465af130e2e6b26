//! Plays the variants in rounds, each in a new random order, so that neither drift nor position
//! favours one.

use std::time::{Duration, Instant};

use shortwire_base::{Error, ErrorKind, Result};
use shortwire_model::units::show_duration;
use shortwire_sys::stop::Stop;

use super::{Column, Sample};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// Says now and then how long the remaining trials will take.
struct Countdown {
    began: Instant,
    last_said: Option<Instant>,
    done: usize,
    total: usize,
}

impl Countdown {
    /// Counts a finished trial. Returns the time that is left, if it is due to be shown.
    fn tick(&mut self) -> Option<String> {
        self.done += 1;
        let is_too_soon = self
            .last_said
            .is_some_and(|then| then.elapsed() < PROGRESS_EVERY);
        if is_too_soon || self.done >= self.total {
            return None;
        }
        self.last_said = Some(Instant::now());
        let elapsed_s = self.began.elapsed().as_secs_f64();
        let left_s = (elapsed_s * (self.total - self.done) as f64 / self.done as f64).ceil();
        if left_s < 120.0 {
            Some(format!("{left_s} s"))
        } else {
            Some(format!("{:.0} min", left_s / 60.0))
        }
    }
}

/// A trial's sample, or `None` if the user cut the trial short. `name` is its variant's.
fn accept(result: Result<Sample>, name: &str, stop: &Stop) -> Result<Option<Sample>> {
    match result {
        Ok(_) if stop.is_interrupted() => Ok(None),
        Err(error) if stop.is_interrupted() && error.kind == ErrorKind::Interrupted => Ok(None),
        Err(error) => Err(error.reworded(|error| format!("in {name:?}: {error}"))),
        // It was not the user who raised it, so a worker has failed or an agent is lost.
        Ok(sample) if stop.is_raised() => {
            let cause = sample.error.unwrap_or("the trial could not go on.".into());
            Err(Error::failed(format!("in {name:?}: {cause}")))
        }
        Ok(sample) => Ok(Some(sample)),
    }
}

/// Adds a sample to every column for each round that was finished. It returns early, and with no
/// error, once the user interrupts it.
///
/// `trial(index, round)` measures the variant of `columns[index]`. Rounds count from 1.
pub fn play(
    columns: &mut [Column],
    rounds: usize,
    stop: &Stop,
    mut trial: impl FnMut(usize, usize) -> Result<Sample>,
    progress: impl Fn(&str),
) -> Result<()> {
    let mut countdown = Countdown {
        began: Instant::now(),
        last_said: None,
        done: 0,
        total: rounds * columns.len(),
    };
    let mut order: Vec<usize> = (0..columns.len()).collect();
    for round in 1..=rounds {
        fastrand::shuffle(&mut order);
        let mut samples = Vec::new();
        for &index in &order {
            let name = &columns[index].name;
            let Some(sample) = accept(trial(index, round), name, stop)? else {
                return Ok(());
            };
            let is_first_of_baseline = index == 0 && round == 1;
            if is_first_of_baseline && let Some(error) = &sample.error {
                return Err(Error::failed(format!(
                    "the baseline, {name:?}, doesn't work: {error}"
                )));
            }
            samples.push((index, sample));
            if let Some(left) = countdown.tick() {
                progress(&format!("round {round} of {rounds}, about {left} left"));
            }
        }
        for (index, sample) in samples {
            columns[index].samples.push(sample);
        }
    }
    let took = show_duration(countdown.began.elapsed().as_nanos() as f64);
    progress(&format!("{rounds} rounds took {took}"));
    Ok(())
}
