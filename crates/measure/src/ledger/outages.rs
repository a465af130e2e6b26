//! Finds outages: stretches in which requests went unanswered one after another.
//!
//! A streak of failures lasts from the departure of its first request to that of the next one that
//! was answered. So it has its true length in a closed loop too, which sends almost nothing
//! meanwhile.

/// Streaks of this length or more are taken together, and are never put down to chance.
const LONG_STREAK: usize = 64;
/// A streak is an outage if independent losses would give one as long in fewer than this share of
/// runs.
const CHANCE: f64 = 0.01;
/// To end in an outage, a run must be unanswered for this long.
const SHORTEST_LAST_NS: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outage {
    pub duration_ns: u64,
    pub requests: u64,
}

impl std::ops::AddAssign for Outage {
    fn add_assign(&mut self, other: Self) {
        self.duration_ns += other.duration_ns;
        self.requests += other.requests;
    }
}

/// A worker's outages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub total: Outage,
    /// The one that the run ended in.
    pub last: Option<Outage>,
}

#[derive(Clone, Copy)]
struct Streak {
    last_seq: u64,
    requests: u64,
    start_ns: u64,
    /// When the request after it left. `None` until there is one.
    end_ns: Option<u64>,
}

impl Streak {
    fn until(self, end_ns: u64) -> Outage {
        Outage {
            duration_ns: end_ns.saturating_sub(self.start_ns),
            requests: self.requests,
        }
    }
}

pub struct Outages {
    current: Option<Streak>,
    /// How many streaks have ended.
    streaks: u64,
    /// Their sums, indexed by the number of requests in a streak.
    by_length: Box<[Outage; LONG_STREAK + 1]>,
}

impl Default for Outages {
    fn default() -> Self {
        Self {
            current: None,
            streaks: 0,
            by_length: Box::new([Outage::default(); _]),
        }
    }
}

impl Outages {
    /// Failures must come in the order of their requests. `next_sent_ns` is the departure of the
    /// one after.
    pub fn note_failure(&mut self, seq: u64, sent_ns: u64, next_sent_ns: Option<u64>) {
        match &mut self.current {
            Some(streak) if streak.last_seq + 1 == seq => {
                streak.last_seq = seq;
                streak.requests += 1;
                streak.end_ns = next_sent_ns;
            }
            _ => {
                self.close(sent_ns);
                self.current = Some(Streak {
                    last_seq: seq,
                    requests: 1,
                    start_ns: sent_ns,
                    end_ns: next_sent_ns,
                });
            }
        }
    }

    #[inline]
    pub fn note_departure(&mut self, now: u64) {
        if let Some(streak) = &mut self.current {
            streak.end_ns.get_or_insert(now);
        }
    }

    /// How many of the latest requests have all failed.
    pub fn trailing_failures(&self) -> u64 {
        self.current
            .filter(|streak| streak.end_ns.is_none())
            .map_or(0, |streak| streak.requests)
    }

    fn close(&mut self, latest_ns: u64) {
        if let Some(streak) = self.current.take() {
            let end_ns = streak.end_ns.unwrap_or(latest_ns).min(latest_ns);
            self.streaks += 1;
            self.by_length[(streak.requests as usize).min(LONG_STREAK)] += streak.until(end_ns);
        }
    }

    /// The shortest streak that is no coincidence. Where requests are lost at random, some are lost
    /// in a row.
    fn shortest_outage(&self, answered: u64) -> usize {
        // The streak that is being judged is no evidence of random loss.
        let others = self.streaks.saturating_sub(1) as f64;
        let loss = others / answered.max(1) as f64;
        let is_rare = |length: &usize| others * loss.powi(*length as i32 - 1) < CHANCE;
        (2..LONG_STREAK).find(is_rare).unwrap_or(LONG_STREAK)
    }

    /// Sums up a run that sent until `end_ns`, and got `answered` replies.
    pub fn finish(&mut self, end_ns: u64, answered: u64) -> Summary {
        let trailing = self.current.filter(|streak| streak.end_ns.is_none());
        self.close(end_ns);
        let shortest = self.shortest_outage(answered);
        let mut total = Outage::default();
        for outage in &self.by_length[shortest..] {
            total += *outage;
        }
        // A full buffer takes the end of the last burst too, and that says nothing of the server
        // being gone.
        let last = trailing.map(|streak| streak.until(end_ns)).filter(|last| {
            last.requests >= shortest as u64 && last.duration_ns >= SHORTEST_LAST_NS
        });
        Summary { total, last }
    }
}
