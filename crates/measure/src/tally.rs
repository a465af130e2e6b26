//! Everything that is counted or timed over some stretch of a run.

use serde::{Deserialize, Serialize};
use shortwire_model::condition::Reading;
use shortwire_model::counts::Counts;
use shortwire_model::latency::Percentile;
use shortwire_model::run::Figures;
use shortwire_protocols::MAX_ANSWER_KINDS;

use crate::distribution::Distribution;

/// Nearly 5 hours. The limit on lag is no bound on response times: the request that reveals how far
/// behind the sender is has already left later than that.
const HIGHEST_RESPONSE_NS: u64 = 1 << 44;

/// What a run measures, which decides what its tallies hold.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// The longest round trip.
    pub highest_ns: u64,
    pub has_response: bool,
    pub has_server_time: bool,
    pub has_receive_delay: bool,
    pub answer_kinds: &'static [&'static str],
    pub percentiles: Vec<Percentile>,
}

pub fn per_s(count: u64, ns: u64) -> Option<f64> {
    (ns > 0).then(|| count as f64 * 1e9 / ns as f64)
}

/// The times of received requests. Refused ones are kept apart, because a condition counts them as
/// unanswered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Times {
    useful: Distribution,
    refused: Distribution,
}

impl Times {
    fn new(highest_ns: u64) -> Self {
        Self {
            useful: Distribution::new(highest_ns),
            refused: Distribution::new(highest_ns),
        }
    }

    #[inline]
    pub fn record(&mut self, ns: u64, refused: bool) {
        let times = if refused {
            &mut self.refused
        } else {
            &mut self.useful
        };
        times.record(ns, 1);
    }

    pub fn add_to(&self, total: &mut Distribution) {
        total.add(&self.useful);
        total.add(&self.refused);
    }

    /// Calls `look` with all the times together.
    pub fn with_all<T>(&self, look: impl FnOnce(&Distribution) -> T) -> T {
        if self.refused.count() == 0 {
            return look(&self.useful);
        }
        let mut all = self.useful.clone();
        all.add(&self.refused);
        look(&all)
    }

    /// A field of the summary as a condition sees it: with `unanswered` more samples, each slower
    /// than any limit.
    pub fn reading(&self, field: &str, unanswered: u64) -> Reading {
        let no_answer =
            Reading::Unanswered(unanswered as f64 / (self.useful.count() + unanswered) as f64);
        let Some(summary) = self.useful.summary(&[]) else {
            return if unanswered > 0 {
                no_answer
            } else {
                Reading::Missing
            };
        };
        let value = match (field, field.parse::<Percentile>()) {
            (_, Ok(percentile)) => self
                .useful
                .at_rank(percentile.rank(self.useful.count() + unanswered)),
            ("min", _) => Some(summary.min),
            _ if unanswered > 0 => None,
            ("mean", _) => Some(summary.mean),
            ("stddev", _) => Some(summary.stddev),
            _ => Some(summary.max),
        };
        value.map_or(no_answer, |ns| Reading::Value(ns as f64))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tally {
    pub counts: Counts,
    pub rtt: Times,
    pub response: Times,
    pub server_time: Distribution,
    pub receive_delay: Distribution,
    pub answers: [u64; MAX_ANSWER_KINDS],
}

impl Tally {
    /// Distributions that `shape` doesn't expect take no memory until they get a sample.
    pub fn new(shape: &Shape) -> Self {
        let mut tally = Self {
            counts: Counts::default(),
            rtt: Times::new(shape.highest_ns),
            response: Times::new(HIGHEST_RESPONSE_NS),
            server_time: Distribution::new(shape.highest_ns),
            receive_delay: Distribution::new(shape.highest_ns),
            answers: [0; _],
        };
        let may_refuse = !shape.answer_kinds.is_empty();
        let expected = [
            true,
            may_refuse,
            shape.has_response,
            shape.has_response && may_refuse,
            shape.has_server_time,
            shape.has_receive_delay,
        ];
        for (distribution, is_expected) in tally.distributions().into_iter().zip(expected) {
            if is_expected {
                distribution.allocate();
            }
        }
        tally
    }

    fn distributions(&mut self) -> [&mut Distribution; 6] {
        let Self {
            rtt,
            response,
            server_time,
            receive_delay,
            ..
        } = self;
        [
            &mut rtt.useful,
            &mut rtt.refused,
            &mut response.useful,
            &mut response.refused,
            server_time,
            receive_delay,
        ]
    }

    /// Moves everything out of `other`, which is left empty.
    pub fn absorb(&mut self, other: &mut Self) {
        self.counts += std::mem::take(&mut other.counts);
        for (total, part) in self.answers.iter_mut().zip(&mut other.answers) {
            *total += std::mem::take(part);
        }
        for (total, part) in self.distributions().into_iter().zip(other.distributions()) {
            total.add(part);
            part.clear();
        }
    }

    /// `sending_ns` is the part of `duration_ns` in which requests were sent.
    pub fn figures(&self, shape: &Shape, duration_ns: u64, sending_ns: u64) -> Figures {
        let summary = |times: &Distribution| times.summary(&shape.percentiles);
        let answers = shape
            .answer_kinds
            .iter()
            .zip(self.answers)
            .filter(|(_, count)| *count > 0);
        Figures {
            duration_ns,
            counts: self.counts,
            loss: self.counts.loss(),
            failure: self.counts.failure(),
            offered_per_s: per_s(self.counts.sent, sending_ns),
            transactions_per_s: per_s(self.counts.received, duration_ns)
                .filter(|_| self.counts.is_settled()),
            rtt_ns: self.rtt.with_all(summary),
            response_ns: self.response.with_all(summary),
            server_time_ns: summary(&self.server_time),
            receive_delay_ns: summary(&self.receive_delay),
            answers: (!shape.answer_kinds.is_empty()).then(|| {
                answers
                    .map(|(kind, count)| (kind.to_string(), count))
                    .collect()
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_counts_unanswered_requests_as_the_slowest() {
        let mut times = Times::new(1000);
        (1..=98).for_each(|ns| times.record(ns, false));
        times.record(1, true);
        assert_eq!(times.reading("p98", 2), Reading::Value(98.0));
        assert_eq!(times.reading("p99", 2), Reading::Unanswered(0.02));
        assert_eq!(times.reading("mean", 2), Reading::Unanswered(0.02));
        assert_eq!(times.reading("min", 2), Reading::Value(1.0));
        assert_eq!(times.reading("max", 0), Reading::Value(98.0));
        assert_eq!(times.with_all(Distribution::count), 99);
    }
}
