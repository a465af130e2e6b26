//! Decides when each request of an open loop is due, from times alone.
//!
//! The schedule never waits for the sender. A sender that falls behind keeps the old due times, so
//! its delay shows in the response times, and it catches up at a bounded rate rather than in one
//! burst.

use std::sync::Arc;

use shortwire_protocols::dns::Timing;

/// A sender that is behind goes at most this many times the asked rate.
const CATCH_UP: f64 = 2.0;
/// What may leave at once: this many requests or this much time, whichever is more.
const BURST_REQUESTS: f64 = 32.0;
const BURST_NS: f64 = 1e6;

/// How the gaps between requests vary around their mean.
#[derive(Clone, Debug)]
pub enum Spacing {
    Even,
    Poisson,
    /// As between these queries of a capture, of which this pacer has one in each `step`.
    Captured {
        timing: Arc<Timing>,
        next: u64,
        step: u64,
    },
}

pub struct Pacer {
    /// The mean.
    gap_ns: f64,
    spacing: Spacing,
    rng: fastrand::Rng,
    /// Moves up to the last due time, so that the offsets below stay small and keep their
    /// fractions.
    origin: u64,
    due: f64,
    /// The catch-up limit lets nothing leave before this.
    allowed: f64,
    max_lag_ns: u64,
    skipped: u64,
}

impl Pacer {
    /// The first request is due at `start`. Requests more than `max_lag_ns` overdue are skipped.
    pub fn new(rate_per_s: f64, spacing: Spacing, start: u64, max_lag_ns: u64) -> Self {
        Self {
            gap_ns: 1e9 / rate_per_s,
            spacing,
            rng: fastrand::Rng::new(),
            origin: start,
            due: 0.0,
            allowed: f64::MIN,
            max_lag_ns,
            skipped: 0,
        }
    }

    /// When the next request is due.
    #[inline]
    pub fn due(&self) -> u64 {
        self.origin + self.due as u64
    }

    /// When the next request may be sent.
    #[inline]
    pub fn ready_at(&self) -> u64 {
        self.origin + self.due.max(self.allowed) as u64
    }

    /// Records that the next request was attempted at `now`.
    #[inline]
    pub fn advance(&mut self, now: u64) {
        let now = now.saturating_sub(self.origin) as f64;
        let (gap_ns, usual_gap_ns) = match &mut self.spacing {
            Spacing::Even => (self.gap_ns, self.gap_ns),
            Spacing::Poisson => (-(1.0 - self.rng.f64()).ln() * self.gap_ns, self.gap_ns),
            // A capture's own bursts are no catching up.
            Spacing::Captured { timing, next, step } => {
                let gap_ns = timing.gaps_between(*next, *step) / *step as f64 * self.gap_ns;
                *next += *step;
                (gap_ns, gap_ns)
            }
        };
        let burst_ns = BURST_NS.max(BURST_REQUESTS * self.gap_ns / CATCH_UP);
        self.allowed = self.allowed.max(now - burst_ns) + usual_gap_ns / CATCH_UP;
        self.due += gap_ns;
        let excess = now - self.due - self.max_lag_ns as f64;
        if excess > 0.0 {
            let skipped = (excess / self.gap_ns) as u64 + 1;
            self.skipped += skipped;
            self.due += skipped as f64 * self.gap_ns;
        }
        let whole = self.due as u64;
        self.origin += whole;
        self.due -= whole as f64;
        self.allowed -= whole as f64;
    }

    /// The requests that were due before `end` and never attempted. With uneven gaps, their
    /// expected number.
    pub fn missed(&self, end: u64) -> u64 {
        self.skipped + (end.saturating_sub(self.due()) as f64 / self.gap_ns).ceil() as u64
    }

    /// How much of the schedule since `start` has been attempted.
    pub fn covered_ns(&self, start: u64) -> u64 {
        (self.due() - start).saturating_sub((self.skipped as f64 * self.gap_ns) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// The due and send times of a sender that is prompt from `from` until `to`.
    fn drive(pacer: &mut Pacer, from: u64, to: u64) -> Vec<(u64, u64)> {
        let (mut now, mut sends) = (from, Vec::new());
        while pacer.ready_at().max(now) < to {
            now = pacer.ready_at().max(now);
            sends.push((pacer.due(), now));
            pacer.advance(now);
        }
        sends
    }

    #[test]
    fn an_even_rate_does_not_drift_even_after_a_month_of_uptime() {
        let start = 30 * 86_400 * SECOND;
        let mut pacer = Pacer::new(299_999.7, Spacing::Even, start, SECOND);
        let sends = drive(&mut pacer, start, start + 10 * SECOND - 10);
        assert_eq!(sends.len(), 2_999_997);
        assert!(sends.iter().all(|(due, sent)| due == sent));
        assert_eq!(pacer.missed(start + 10 * SECOND - 10), 0);
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        fastrand::seed(1);
        let sends = drive(
            &mut Pacer::new(1e5, Spacing::Poisson, 0, SECOND),
            0,
            10 * SECOND,
        );
        assert!(sends.len().abs_diff(1_000_000) < 5000);
        let longer_than_mean = sends
            .windows(2)
            .filter(|pair| pair[1].1 - pair[0].1 > 10_000)
            .count();
        assert!((longer_than_mean as f64 / 1e6 - (-1f64).exp()).abs() < 0.005);
    }

    #[test]
    fn a_captures_bursts_are_kept_at_any_speed() {
        let mut timing = Timing::default();
        // 1,000 queries within 10 ms, and one after 10 s.
        (0..1000)
            .chain([1_000_000])
            .for_each(|tick| timing.push(tick * 10_000));
        let spacing = Spacing::Captured {
            timing: Arc::new(timing),
            next: 0,
            step: 1,
        };
        let sends = drive(
            &mut Pacer::new(200.0, spacing, 0, SECOND),
            0,
            5 * SECOND + 1,
        );
        assert_eq!(sends.len(), 1001);
        assert!(sends.iter().all(|(due, sent)| due == sent));
        assert!(sends[999].0.abs_diff(4_995_000) <= 1);
    }

    #[test]
    fn after_an_outage_it_catches_up_at_twice_the_rate_with_the_old_due_times() {
        let mut pacer = Pacer::new(1000.0, Spacing::Even, 0, 5 * SECOND);
        let sends = drive(&mut pacer, SECOND, 3 * SECOND);
        assert_eq!((sends[0], sends.len()), ((0, SECOND), 3000));
        assert_eq!(sends.iter().filter(|(_, sent)| *sent == SECOND).count(), 33);
        assert_eq!(
            sends
                .iter()
                .filter(|(_, sent)| *sent < SECOND + SECOND / 10)
                .count(),
            232
        );
    }

    #[test]
    fn a_long_outage_is_skipped_and_counted() {
        let mut pacer = Pacer::new(1000.0, Spacing::Even, 0, 5 * SECOND);
        let sends = drive(&mut pacer, 3600 * SECOND, 3610 * SECOND);
        assert!(sends.len().abs_diff(15_000) <= 1);
        assert_eq!(sends.len() as u64 + pacer.missed(3610 * SECOND), 3_610_000);
    }
}
