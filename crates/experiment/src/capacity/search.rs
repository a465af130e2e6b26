//! Which rate to try next. It knows nothing of packets, so it is tested on made-up servers.

use shortwire_measure::Result;

pub const CONFIRMATIONS: usize = 3;
/// The search ends once a rate that passed and one that failed are this close.
const RESOLUTION: f64 = 0.02;
const HIGHEST_RATE: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    /// One stall could explain it.
    Failed,
    Overloaded,
}

/// Rates that people can read and type.
pub fn round(rate: f64) -> f64 {
    format!("{rate:.2e}").parse().unwrap_or(rate)
}

/// The confirmed rate and the lowest above it that failed, or `None` if even `lowest` fails.
pub fn find(
    start: f64,
    lowest: f64,
    mut try_rate: impl FnMut(f64) -> Result<Verdict>,
) -> Result<Option<[f64; 2]>> {
    let (mut low, mut high, mut rate) = (None, None, round(start.max(lowest)));
    let (mut low, mut high) = loop {
        let verdict = match try_rate(rate)? {
            Verdict::Failed => try_rate(rate)?,
            other => other,
        };
        *if verdict == Verdict::Passed { &mut low } else { &mut high } = Some(rate);
        rate = round(match (low, high) {
            (Some(low), Some(high)) if high <= low * (1.0 + RESOLUTION) => break (low, high),
            (Some(low), Some(high)) => f64::sqrt(low * high),
            (Some(_), None) if rate >= HIGHEST_RATE => break (rate, rate),
            (Some(_), None) => 2.0 * rate,
            (None, _) if rate <= round(lowest) => return Ok(None),
            (None, _) => lowest.max(rate / 3.0),
        });
    };
    let mut step = RESOLUTION;
    'rates: while low >= round(lowest) {
        for _ in 0..CONFIRMATIONS {
            if try_rate(low)? != Verdict::Passed {
                (high, low, step) = (low, round(low * (1.0 - step)), f64::min(1.5 * step, 0.5));
                continue 'rates;
            }
        }
        return Ok(Some([low, high]));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn against(capacity: f64, start: f64, stalls: &[usize]) -> (Option<[f64; 2]>, usize) {
        let mut trials = 0;
        let found = find(start, 5.0, |rate| {
            trials += 1;
            Ok(match rate / capacity {
                1.1.. => Verdict::Overloaded,
                load if load > 1.0 || stalls.contains(&trials) => Verdict::Failed,
                _ => Verdict::Passed,
            })
        });
        (found.unwrap(), trials)
    }

    #[test]
    fn it_brackets_any_capacity_from_any_start() {
        for (capacity, start) in [(9876.0, 7000.0), (6.0, 1e6), (3e6, 1.0), (101.0, 100.0)] {
            let (found, trials) = against(capacity, start, &[]);
            let [low, high] = found.unwrap();
            assert!(
                low <= capacity && capacity < high && high <= 1.02 * low && trials < 40,
                "{low} {high} {trials}"
            );
        }
        assert_eq!(against(4.0, 1e6, &[]).0, None);
    }

    #[test]
    fn one_stall_costs_little_wherever_it_falls() {
        for stall in 1..20 {
            let [low, _] = against(9876.0, 7000.0, &[stall]).0.unwrap();
            assert!((9400.0..=9876.0).contains(&low), "{low} after a stall in trial {stall}");
        }
    }
}
