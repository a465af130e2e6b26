//! Which rate to try next. It knows nothing of packets, so it is tested on made-up servers.

use shortwire_base::Result;

pub const CONFIRMATIONS: usize = 3;
/// The search ends once a rate that passed and one that failed are this close.
const RESOLUTION: f64 = 0.02;
const HIGHEST_RATE: f64 = 1e9;
/// The shares of the result at which further trials fill in the curve.
const CURVE: [f64; 3] = [0.25, 0.5, 0.9];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grade {
    Passed,
    /// One stall could explain it.
    Failed,
    Overloaded,
}

/// Rounds to three significant digits, so that people can read and type the rates.
fn round(rate: f64) -> f64 {
    format!("{rate:.2e}").parse().unwrap_or(rate)
}

/// A search, and what its trials have shown so far.
pub struct RateFinder<F> {
    lowest: f64,
    try_rate: F,
    trials: Vec<(f64, Grade)>,
    /// The highest rate that has passed its confirmations and that no later trial has overturned.
    confirmed: Option<f64>,
}

impl<F: FnMut(f64) -> Result<Grade>> RateFinder<F> {
    pub fn new(lowest: f64, try_rate: F) -> Self {
        Self {
            lowest: round(lowest),
            try_rate,
            trials: Vec::new(),
            confirmed: None,
        }
    }

    fn attempt(&mut self, rate: f64) -> Result<Grade> {
        let grade = (self.try_rate)(rate)?;
        self.trials.push((rate, grade));
        Ok(grade)
    }

    /// Closes in on the limit, and returns the highest rate that passed. `None` if even the lowest
    /// fails.
    fn bracket(&mut self, start: f64) -> Result<Option<f64>> {
        let mut highest_passed = None;
        let mut lowest_failed = None;
        let mut rate = round(start.max(self.lowest));
        loop {
            let grade = match self.attempt(rate)? {
                // It gets a second chance, in case a stall was to blame.
                Grade::Failed => self.attempt(rate)?,
                other => other,
            };
            if grade == Grade::Passed {
                highest_passed = Some(rate);
            } else {
                lowest_failed = Some(rate);
            }
            let next = match (highest_passed, lowest_failed) {
                (Some(low), Some(high)) if high <= low * (1.0 + RESOLUTION) => {
                    return Ok(Some(low));
                }
                (Some(low), Some(high)) => f64::sqrt(low * high),
                (Some(low), None) if rate >= HIGHEST_RATE => return Ok(Some(low)),
                (Some(_), None) => 2.0 * rate,
                (None, _) if rate <= self.lowest => return Ok(None),
                (None, _) => self.lowest.max(rate / 3.0),
            };
            rate = round(next);
        }
    }

    fn passes_in_a_row(&mut self, rate: f64) -> Result<bool> {
        for _ in 0..CONFIRMATIONS {
            if self.attempt(rate)? != Grade::Passed {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Goes down from `rate`, in growing steps, to one that passes its confirmations.
    fn confirm(&mut self, mut rate: f64) -> Result<Option<f64>> {
        let mut step = RESOLUTION;
        while rate >= self.lowest {
            if self.passes_in_a_row(rate)? {
                return Ok(Some(rate));
            }
            rate = round(rate * (1.0 - step));
            step = f64::min(1.5 * step, 0.5);
        }
        Ok(None)
    }

    /// The lowest rate below `limit` that has failed, and has not passed its confirmations since.
    fn lowest_in_doubt(&self, limit: f64) -> Option<f64> {
        let is_in_doubt = |rate: f64| {
            let latest_first = self.trials.iter().rev().filter(|(tried, _)| *tried == rate);
            latest_first
                .take(CONFIRMATIONS)
                .any(|(_, grade)| *grade != Grade::Passed)
        };
        let rates = self.trials.iter().map(|(rate, _)| *rate);
        rates
            .filter(|&rate| rate < limit && is_in_doubt(rate))
            .reduce(f64::min)
    }

    /// Tries again each lower rate that failed, and returns the first that doesn't hold up.
    fn find_contradiction(&mut self, confirmed: f64) -> Result<Option<f64>> {
        while let Some(rate) = self.lowest_in_doubt(confirmed) {
            if !self.passes_in_a_row(rate)? {
                return Ok(Some(rate));
            }
        }
        Ok(None)
    }

    /// After an error, [`Self::range`] still has what was confirmed until then.
    pub fn run(&mut self, start: f64) -> Result<()> {
        let Some(candidate) = self.bracket(start)? else {
            return Ok(());
        };
        self.confirmed = self.confirm(candidate)?;
        let Some(first_result) = self.confirmed else {
            return Ok(());
        };
        for rate in CURVE.map(|share| round(share * first_result)) {
            if rate >= self.lowest {
                self.attempt(rate)?;
            }
        }
        // "Up to" a rate is a claim about every rate below it.
        while let Some(confirmed) = self.confirmed
            && let Some(failed) = self.find_contradiction(confirmed)?
        {
            // Cleared first, so that an error below leaves no overturned result.
            self.confirmed = None;
            self.confirmed = self.confirm(round(failed * (1.0 - RESOLUTION)))?;
        }
        Ok(())
    }

    /// The confirmed rate, and the lowest above it at which any trial failed.
    pub fn range(&self) -> Option<[f64; 2]> {
        let low = self.confirmed?;
        let failed = self
            .trials
            .iter()
            .filter(|(rate, grade)| *rate > low && *grade != Grade::Passed);
        let high = failed.map(|(rate, _)| *rate).reduce(f64::min);
        Some([low, high.unwrap_or(low)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Trials = Vec<(f64, Grade)>;

    /// `fails` gets the rate and the trial's number, for failures below the capacity.
    fn against(
        capacity: f64,
        start: f64,
        mut fails: impl FnMut(f64, usize) -> bool,
    ) -> (Option<[f64; 2]>, Trials) {
        let mut number = 0;
        let mut search = RateFinder::new(5.0, |rate| {
            number += 1;
            Ok(match rate / capacity {
                1.1.. => Grade::Overloaded,
                load if load > 1.0 || fails(rate, number) => Grade::Failed,
                _ => Grade::Passed,
            })
        });
        search.run(start).unwrap();
        (search.range(), search.trials)
    }

    #[test]
    fn it_brackets_any_capacity_from_any_start() {
        for (capacity, start) in [(9876.0, 7000.0), (6.0, 1e6), (3e6, 1.0), (101.0, 100.0)] {
            let (found, trials) = against(capacity, start, |_, _| false);
            let [low, high] = found.unwrap();
            assert!(
                low <= capacity && capacity < high && high <= 1.02 * low,
                "{low} {high}"
            );
            assert!(trials.len() < 43);
        }
        assert_eq!(against(4.0, 1e6, |_, _| false).0, None);
    }

    #[test]
    fn one_stall_costs_little_wherever_it_falls() {
        for stall in 1..25 {
            let [low, _] = against(9876.0, 7000.0, |_, number| number == stall)
                .0
                .unwrap();
            assert!(
                (9400.0..=9876.0).contains(&low),
                "{low} after a stall in trial {stall}"
            );
        }
    }

    #[test]
    fn a_rate_that_always_fails_is_never_inside_the_result() {
        let [low, high] = against(9876.0, 7000.0, |rate, _| (4500.0..5500.0).contains(&rate))
            .0
            .unwrap();
        assert!(low < 4500.0 && high < 5500.0, "{low} {high}");
    }

    #[test]
    fn no_trial_of_an_unsteady_server_contradicts_the_range() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (found, trials) = against(9876.0, 7000.0, |rate, _| random.f64() < rate / 30_000.0);
            let [low, high] = found.unwrap();
            assert!(trials.len() < 200);
            for &(rate, _) in trials
                .iter()
                .filter(|(rate, grade)| *grade != Grade::Passed && *rate < high)
            {
                let last = trials
                    .iter()
                    .rev()
                    .filter(|trial| trial.0 == rate)
                    .take(CONFIRMATIONS);
                let passes = last.filter(|trial| trial.1 == Grade::Passed).count();
                assert!(
                    rate <= low && passes == CONFIRMATIONS,
                    "{rate} against {low} to {high}"
                );
            }
        }
    }
}
