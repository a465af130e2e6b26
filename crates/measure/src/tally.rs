//! Everything that is counted or timed over some stretch of a run.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shortwire_model::Breakdown;
use shortwire_model::condition::Reading;
use shortwire_model::counts::Counts;
use shortwire_model::latency::Percentile;
use shortwire_model::run::Figures;
use shortwire_model::workload::{AnswerTimes, HandshakeTimes, Handshakes};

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
    pub usual_answers: &'static [usize],
    pub percentiles: Vec<Percentile>,
}

pub fn per_s(count: u64, ns: u64) -> Option<f64> {
    (ns > 0).then(|| count as f64 * 1e9 / ns as f64)
}

/// The times of received requests, in a distribution for each class of them. A condition counts
/// the refused classes as unanswered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Times {
    classes: Vec<Distribution>,
    /// A bit for each class.
    refused: u32,
}

const _: () = assert!(shortwire_protocols::MAX_ANSWER_KINDS <= u32::BITS as usize);

impl Times {
    fn new(classes: usize, highest_ns: u64) -> Self {
        Self {
            classes: vec![Distribution::new(highest_ns); classes],
            refused: 0,
        }
    }

    #[inline]
    pub fn record(&mut self, class: usize, ns: u64, refused: bool) {
        self.classes[class].record(ns, 1);
        self.refused |= u32::from(refused) << class;
    }

    fn absorb(&mut self, other: &mut Self) {
        self.refused |= other.refused;
        for (total, part) in self.classes.iter_mut().zip(&mut other.classes) {
            total.absorb(part);
        }
    }

    pub fn class(&self, class: usize) -> &Distribution {
        &self.classes[class]
    }

    pub fn add_to(&self, total: &mut Distribution) {
        self.classes.iter().for_each(|class| total.add(class));
    }

    /// The times of all classes but those in `left_out`, which has a bit for each.
    fn joined(&self, left_out: u32) -> Cow<'_, Distribution> {
        let mut joined = None;
        for (index, class) in self.classes.iter().enumerate() {
            match &mut joined {
                _ if class.count() == 0 || left_out >> index & 1 == 1 => {}
                None => joined = Some(Cow::Borrowed(class)),
                Some(joined) => joined.to_mut().add(class),
            }
        }
        joined.unwrap_or_else(|| Cow::Owned(Distribution::new(0)))
    }

    /// Calls `look` with all the times together.
    pub fn with_all<T>(&self, look: impl FnOnce(&Distribution) -> T) -> T {
        look(&self.joined(0))
    }

    /// A field of the summary as a condition sees it: with `unanswered` more samples, each slower
    /// than any limit.
    pub fn reading(&self, field: &str, unanswered: u64) -> Reading {
        let useful = self.joined(self.refused);
        let no_answer =
            Reading::Unanswered(unanswered as f64 / (useful.count() + unanswered) as f64);
        let Some(summary) = useful.summary(&[]) else {
            return if unanswered > 0 {
                no_answer
            } else {
                Reading::Missing
            };
        };
        let value = match (field, field.parse::<Percentile>()) {
            (_, Ok(percentile)) => useful.at_rank(percentile.rank(useful.count() + unanswered)),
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
    /// These two have two classes, the useful answers and the refused. But where the protocol has
    /// kinds of answer, `rtt` has a class for each.
    pub rtt: Times,
    pub response: Times,
    pub server_time: Distribution,
    pub receive_delay: Distribution,
    pub full_handshakes: Distribution,
    pub resumed_handshakes: Distribution,
}

impl Tally {
    /// A distribution takes no memory until it gets a sample.
    pub fn new(shape: &Shape) -> Self {
        Self {
            counts: Counts::default(),
            rtt: Times::new(shape.answer_kinds.len().max(2), shape.highest_ns),
            response: Times::new(2, HIGHEST_RESPONSE_NS),
            server_time: Distribution::new(shape.highest_ns),
            receive_delay: Distribution::new(shape.highest_ns),
            full_handshakes: Distribution::new(shape.highest_ns),
            resumed_handshakes: Distribution::new(shape.highest_ns),
        }
    }

    /// One for the packet path, where the distributions that `shape` expects have their memory.
    pub fn for_worker(shape: &Shape) -> Self {
        let mut tally = Self::new(shape);
        for &kind in shape.usual_answers {
            tally.rtt.classes[kind].allocate();
        }
        for (distribution, is_expected) in [
            (&mut tally.response.classes[0], shape.has_response),
            (&mut tally.server_time, shape.has_server_time),
            (&mut tally.receive_delay, shape.has_receive_delay),
        ] {
            if is_expected {
                distribution.allocate();
            }
        }
        tally
    }

    /// Moves everything out of `other`, which is left empty.
    pub fn absorb(&mut self, other: &mut Self) {
        self.counts += std::mem::take(&mut other.counts);
        self.rtt.absorb(&mut other.rtt);
        self.response.absorb(&mut other.response);
        self.server_time.absorb(&mut other.server_time);
        self.receive_delay.absorb(&mut other.receive_delay);
        self.full_handshakes.absorb(&mut other.full_handshakes);
        self.resumed_handshakes
            .absorb(&mut other.resumed_handshakes);
    }

    /// The kinds of answer that came, with their round trips.
    pub fn answers(&self, shape: &Shape) -> impl Iterator<Item = (&'static str, &Distribution)> {
        let kinds = shape.answer_kinds.iter().copied().zip(&self.rtt.classes);
        kinds.filter(|(_, times)| times.count() > 0)
    }

    pub fn by_answer(&self, shape: &Shape) -> Option<BTreeMap<String, AnswerTimes>> {
        let describe = |(kind, times): (&str, &Distribution)| {
            let answers = AnswerTimes {
                count: times.count(),
                share: times.count() as f64 / self.counts.received as f64,
                rtt_ns: times.summary(&shape.percentiles)?,
            };
            Some((kind.to_owned(), answers))
        };
        (!shape.answer_kinds.is_empty()).then(|| self.answers(shape).filter_map(describe).collect())
    }

    pub fn handshakes(&self, shape: &Shape, failed_by_reason: Breakdown) -> Handshakes {
        let describe = |times: &Distribution| HandshakeTimes {
            count: times.count(),
            time_ns: times.summary(&shape.percentiles),
        };
        Handshakes {
            full: describe(&self.full_handshakes),
            resumed: describe(&self.resumed_handshakes),
            failed: failed_by_reason.values().sum(),
            failed_by_reason,
        }
    }

    /// `sending_ns` is the part of `duration_ns` in which requests were sent.
    pub fn figures(&self, shape: &Shape, duration_ns: u64, sending_ns: u64) -> Figures {
        let summary = |times: &Distribution| times.summary(&shape.percentiles);
        let answers = self
            .answers(shape)
            .map(|(kind, times)| (kind.to_owned(), times.count()));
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
            answers: (!shape.answer_kinds.is_empty()).then(|| answers.collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_counts_unanswered_requests_as_the_slowest() {
        let mut times = Times::new(2, 1000);
        (1..=98).for_each(|ns| times.record(0, ns, false));
        times.record(1, 1, true);
        assert_eq!(times.reading("p98", 2), Reading::Value(98.0));
        assert_eq!(times.reading("p99", 2), Reading::Unanswered(0.02));
        assert_eq!(times.reading("mean", 2), Reading::Unanswered(0.02));
        assert_eq!(times.reading("min", 2), Reading::Value(1.0));
        assert_eq!(times.reading("max", 0), Reading::Value(98.0));
        assert_eq!(times.with_all(Distribution::count), 99);
    }
}
