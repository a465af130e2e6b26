//! Plays the variants in rounds, each in a new random order, so that neither drift nor position
//! favours one.

use std::time::{Duration, Instant};

use shortwire_base::{Error, ErrorKind, Result};
use shortwire_model::units::show_duration;
use shortwire_sys::stop::Stop;

use super::{Column, Sample};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// Adds a sample to every column for each round that was finished. `trial` gets the column and the
/// round, from 1. It returns early, and with no error, once the user interrupts it.
pub fn play(
    columns: &mut [Column],
    rounds: usize,
    stop: &Stop,
    mut trial: impl FnMut(usize, usize) -> Result<Sample>,
    progress: impl Fn(&str),
) -> Result<()> {
    let (began, mut last_said) = (Instant::now(), None::<Instant>);
    let (mut order, total): (Vec<usize>, _) =
        ((0..columns.len()).collect(), rounds * columns.len());
    for round in 1..=rounds {
        fastrand::shuffle(&mut order);
        let mut samples = Vec::new();
        for &index in &order {
            let name = &columns[index].name;
            let sample = trial(index, round)
                .map_err(|error| error.reworded(|error| format!("in {name:?}: {error}")));
            match sample {
                // A trial that was cut short says nothing.
                Ok(_) if stop.is_interrupted() => return Ok(()),
                Err(error) if stop.is_interrupted() && error.kind == ErrorKind::Interrupted => {
                    return Ok(());
                }
                Ok(sample) if stop.is_raised() => {
                    let cause = sample.error.unwrap_or("the trial could not go on.".into());
                    return Err(Error::failed(format!("in {name:?}: {cause}")));
                }
                Ok(Sample {
                    error: Some(error), ..
                }) if (index, round) == (0, 1) => {
                    return Err(Error::failed(format!(
                        "the baseline, {:?}, doesn't work: {error}",
                        columns[0].name
                    )));
                }
                other => samples.push((index, other?)),
            }
            let done = (round - 1) * columns.len() + samples.len();
            if last_said.is_none_or(|then| then.elapsed() >= PROGRESS_EVERY) && done < total {
                last_said = Some(Instant::now());
                let left_s =
                    (began.elapsed().as_secs_f64() * (total - done) as f64 / done as f64).ceil();
                let left = if left_s < 120.0 {
                    format!("{left_s} s")
                } else {
                    format!("{:.0} min", left_s / 60.0)
                };
                progress(&format!("round {round} of {rounds}, about {left} left"));
            }
        }
        samples
            .into_iter()
            .for_each(|(index, sample)| columns[index].samples.push(sample));
    }
    progress(&format!(
        "{rounds} rounds took {}",
        show_duration(began.elapsed().as_nanos() as f64)
    ));
    Ok(())
}
