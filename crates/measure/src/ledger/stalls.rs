//! Finds stalls: stretches in which requests waited and nothing was answered. It also says who
//! stalled.

use shortwire_model::run::{MOST_STALLS, Staller};

const MS: u64 = 1_000_000;
/// Anything shorter happens on any host that has other work.
const SHORTEST_NS: u64 = 20 * MS;
/// A look that takes this much longer than it was allowed means that the client was not running.
const ABSENCE_NS: u64 = 2 * MS;
/// The first sleep of a wait. It is long enough for the datapath to spend it in the receive call
/// itself.
const FIRST_SLEEP_NS: u64 = 30 * MS;
const SHORTEST_SLEEP_NS: u64 = 5 * MS;

/// One look for replies.
#[derive(Clone, Copy, Debug)]
pub struct Look {
    /// The end of the look before it, and its own.
    pub from_ns: u64,
    pub to_ns: u64,
    /// How long it was allowed to sleep.
    pub allowed_ns: u64,
}

impl Look {
    /// The time for which the client was kept from looking.
    #[inline]
    pub fn absent_ns(self) -> u64 {
        let overrun_ns = self
            .to_ns
            .saturating_sub(self.from_ns)
            .saturating_sub(self.allowed_ns);
        if overrun_ns >= ABSENCE_NS {
            overrun_ns
        } else {
            0
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stall {
    pub start_ns: u64,
    pub end_ns: u64,
    pub lost: u64,
    pub stalled: Staller,
}

/// The time since the last answer in which requests have waited.
#[derive(Clone, Copy, Default)]
struct Silence {
    start_ns: u64,
    /// Set while no request is left to wait, since all were lost.
    idle_since_ns: Option<u64>,
    lost: u64,
    absent_ns: u64,
    /// The time for which the client looked and found nothing. The latest look is kept apart:
    /// being stopped and continued ends a sleep too, and only the next look shows that nothing
    /// had come.
    watched_ns: u64,
    latest_look_ns: u64,
    was_turned_away: bool,
}

impl Silence {
    fn staller(&self, duration_ns: u64, server_time_ns: u64) -> Staller {
        let is_most = |ns: u64| 2 * ns >= duration_ns;
        if is_most(self.absent_ns) {
            Staller::Client
        } else if is_most(server_time_ns) {
            Staller::Server
        } else if is_most(self.watched_ns) || self.was_turned_away {
            Staller::ServerOrNetwork
        } else {
            Staller::Unknown
        }
    }
}

pub struct Stalls {
    silence: Option<Silence>,
    longest: Vec<Stall>,
    latest_end_ns: u64,
}

impl Default for Stalls {
    fn default() -> Self {
        Self {
            silence: None,
            longest: Vec::with_capacity(MOST_STALLS + 1),
            latest_end_ns: 0,
        }
    }
}

impl Stalls {
    /// Forgets the warm-up, which ended at `now`.
    pub fn restart(&mut self, now: u64) {
        self.longest.clear();
        self.silence = self.silence.map(|_| Silence {
            start_ns: now,
            ..Silence::default()
        });
    }

    /// The longest that the client may sleep now. Waking up in a silence is how it knows that it is
    /// not the cause.
    #[inline]
    pub fn longest_sleep_ns(&self, now: u64) -> u64 {
        match &self.silence {
            Some(silence) if silence.idle_since_ns.is_none() => {
                match now.saturating_sub(silence.start_ns) {
                    ..SHORTEST_SLEEP_NS => FIRST_SLEEP_NS,
                    silent_ns => SHORTEST_SLEEP_NS.max(silent_ns / 8),
                }
            }
            _ => u64::MAX,
        }
    }

    #[inline]
    pub fn note_departure(&mut self, now: u64) {
        if let Some(silence) = &mut self.silence
            && let Some(idle_since_ns) = silence.idle_since_ns.take()
            && now - idle_since_ns >= SHORTEST_NS
        {
            self.close(idle_since_ns, 0);
        }
        self.silence.get_or_insert(Silence {
            start_ns: now,
            ..Silence::default()
        });
    }

    /// The look brought an answer in time. `server_time_ns` is what the server says that it spent
    /// on that.
    #[inline]
    pub fn note_answer(&mut self, look: Look, server_time_ns: u64, others_wait: bool) {
        if let Some(silence) = &mut self.silence
            && look.to_ns.saturating_sub(silence.start_ns) >= SHORTEST_NS
        {
            silence.absent_ns += look.absent_ns();
            // An answer that was there at once may have come during the look before, which then
            // doesn't count.
            if look.to_ns - look.from_ns >= ABSENCE_NS {
                silence.watched_ns += silence.latest_look_ns;
            }
            self.close(look.to_ns, server_time_ns);
        }
        self.silence = others_wait.then(|| Silence {
            start_ns: look.to_ns,
            ..Silence::default()
        });
    }

    /// The look brought none. `any_wait` says whether requests are still in flight after it.
    #[inline]
    pub fn note_no_answer(&mut self, look: Look, any_wait: bool) {
        let Some(silence) = &mut self.silence else {
            return;
        };
        if silence.idle_since_ns.is_some() {
            return;
        }
        let looked_ns = look
            .to_ns
            .saturating_sub(look.from_ns.max(silence.start_ns));
        let absent_ns = look.absent_ns().min(looked_ns);
        silence.absent_ns += absent_ns;
        silence.watched_ns += silence.latest_look_ns;
        silence.latest_look_ns = looked_ns - absent_ns;
        if !any_wait {
            silence.idle_since_ns = Some(look.to_ns);
        }
    }

    /// No connection could be made, so the client is not the one that is silent.
    pub fn note_turned_away(&mut self) {
        if let Some(silence) = &mut self.silence {
            silence.was_turned_away = true;
        }
    }

    /// A loss belongs to the stall in which its request left, or else to the one in which it is
    /// given up.
    pub fn note_loss(&mut self, sent_ns: u64) {
        let is_possible = sent_ns < self.latest_end_ns;
        let left_in = |stall: &&mut Stall| (stall.start_ns..stall.end_ns).contains(&sent_ns);
        if is_possible && let Some(stall) = self.longest.iter_mut().find(left_in) {
            stall.lost += 1;
        } else if let Some(silence) = &mut self.silence {
            silence.lost += 1;
        }
    }

    #[cold]
    fn close(&mut self, end_ns: u64, server_time_ns: u64) {
        let Some(silence) = self.silence.take() else {
            return;
        };
        let duration_ns = end_ns.saturating_sub(silence.start_ns);
        if duration_ns < SHORTEST_NS {
            return;
        }
        let stalled = silence.staller(duration_ns, server_time_ns);
        let place = self
            .longest
            .partition_point(|stall| stall.end_ns - stall.start_ns >= duration_ns);
        self.longest.insert(
            place,
            Stall {
                start_ns: silence.start_ns,
                end_ns,
                lost: silence.lost,
                stalled,
            },
        );
        self.longest.truncate(MOST_STALLS);
        self.latest_end_ns = end_ns;
    }

    /// The longest stalls, longest first. One that is still going on ends with the run, at
    /// `run_end_ns`.
    pub fn finish(&mut self, run_end_ns: u64, now: u64) -> Vec<Stall> {
        if let Some(silence) = self.silence {
            let waited_until_ns = silence.idle_since_ns.unwrap_or(now);
            let began_in_time = silence.start_ns + SHORTEST_NS <= run_end_ns;
            let end_ns = if began_in_time {
                waited_until_ns.min(run_end_ns)
            } else {
                waited_until_ns
            };
            self.close(end_ns, 0);
        }
        std::mem::take(&mut self.longest)
    }
}
