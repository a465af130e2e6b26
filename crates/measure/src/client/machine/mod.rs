//! One worker's run as a state machine. It has no socket and no clock.
//!
//! Its caller tells it the time and what has arrived, and asks it what to send and how long to
//! wait. It queues on a [`Requester`], but never flushes one or waits on one. This file has the
//! packet path, and `phases` has what leads from one phase to the next.

mod accounting;
mod census;
mod inquiry;
mod phases;
mod schedule;
mod sender;

use std::sync::atomic::AtomicBool;

use shortwire_datapath::Report;
use shortwire_datapath::seam::Requester;
use shortwire_model::counts::Counts;
use shortwire_model::run::Ending;
use shortwire_protocols::Codec;

pub use accounting::Observations;
pub use sender::Obstacle;

use super::workload::Workload;
use crate::ledger::stalls::{Look, Stall};
use crate::ledger::{Record, outages};
use crate::tally::Tally;
use accounting::Accounting;
use inquiry::Inquiry;
use schedule::{Arrears, Next, Stretch};
use sender::Sender;

const MS: u64 = 1_000_000;
/// The pause after an obstacle, or a failed send in a closed loop, unless a reply ends it sooner.
const BACKOFF_NS: u64 = 100_000;
/// The pause in a closed loop after a request for which no connection could be made.
const TURNED_AWAY_NS: u64 = 10 * MS;

/// In their order. A run skips those that it doesn't need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A flood opens a session with the server, and asks for its count so far.
    Greeting,
    CountingBeforeFlood,
    /// It waits for [`Machine::start`].
    Ready,
    WarmingUp,
    /// The warm-up is over, but its requests still fill the window.
    AwaitingRoom,
    Measuring,
    /// It waits until every request has been answered or has timed out.
    Draining,
    /// It sends one more request, to tell one lost request from a server that has gone.
    Confirming,
    AwaitingConfirmation,
    /// It listens for a duplicate of the last reply.
    Lingering,
    /// It asks how many requests the server has seen, to tell on which way the others were lost.
    LocatingLoss,
    AwaitingLateReplies,
    LocatingLossAgain,
    CountingAfterFlood,
    Done,
}

impl Phase {
    #[inline]
    pub fn is_sending(self) -> bool {
        matches!(self, Self::WarmingUp | Self::Measuring | Self::Confirming)
    }
}

/// What [`Machine::queue`] has left for the caller to flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queued {
    Nothing,
    /// They need their send time, from [`Machine::depart`].
    Requests,
    Untimed,
}

/// One look for replies.
#[derive(Clone, Copy, Debug)]
pub struct Poll {
    /// When it ended.
    pub now: u64,
    /// The same moment on the clock of the kernel's stamps, if there are any.
    pub wall_ns: u64,
    /// How long it was allowed to sleep.
    pub allowed_ns: u64,
    pub has_batch: bool,
}

/// Where the requests were lost that never had a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LostByDirection {
    pub outbound: u64,
    pub inbound: u64,
}

/// How one worker's run went, apart from its counts and times.
#[derive(Debug, Default)]
pub struct Account {
    pub ended: Ending,
    /// When counting began, when sending ended, and the later of that and the last reply.
    pub start: u64,
    pub sending_end: u64,
    pub end: u64,
    pub arrears: Arrears,
    pub abandoned: u64,
    /// How many more replies came after the sending than the warm-up had left outstanding: a
    /// queue's growth.
    pub backlog: i64,
    pub lost_by_direction: Option<LostByDirection>,
    /// Why a flood has no count of what arrived.
    pub census_error: Option<&'static str>,
    pub outages: outages::Summary,
    pub stalls: Vec<Stall>,
    /// The place in the query file after the last request.
    pub next_query: u64,
    pub seen: Observations,
    /// The rest is filled in by the caller.
    pub cpu_ns: u64,
    /// The share of the sending time that was spent working.
    pub busy: f64,
    pub log_wait_ns: u64,
    pub report: Report,
}

pub struct Machine<'a, C> {
    workload: Workload,
    phase: Phase,
    now: u64,
    /// The same moment for all workers.
    began: u64,
    stretch: Stretch,
    sender: Sender,
    accounting: Accounting<C>,
    inquiry: Inquiry,
    /// The end of a phase that only waits.
    wait_end_ns: u64,
    /// Whether any worker has had an answer. Each writes it once at most.
    any_answered: &'a AtomicBool,
    next_silence_check_ns: u64,
    is_interrupted: bool,
    /// Whether the last flush of resent requests left more for the next.
    has_more_to_resend: bool,
    /// The counts that have gone to the collector.
    handed_over: Counts,
    /// The ledger's first replies, warm-up included, when the measuring began and when it ended.
    answered_at_start: u64,
    answered_at_end: u64,
    flood: census::Flood,
    account: Account,
}

impl<'a, C: Codec> Machine<'a, C> {
    pub fn new(
        workload: Workload,
        codec: C,
        link: &impl Requester,
        any_answered: &'a AtomicBool,
        now: u64,
    ) -> Self {
        let mut machine = Self {
            phase: Phase::Ready,
            now,
            began: now,
            stretch: Stretch::new(&workload, now, 0, now),
            sender: Sender::new(&workload, link, &codec),
            accounting: Accounting::new(codec, &workload),
            workload,
            inquiry: Inquiry::default(),
            wait_end_ns: 0,
            any_answered,
            next_silence_check_ns: 0,
            is_interrupted: false,
            has_more_to_resend: false,
            handed_over: Counts::default(),
            answered_at_start: 0,
            answered_at_end: 0,
            flood: census::Flood::default(),
            account: Account::default(),
        };
        if machine.workload.is_one_way {
            machine.phase = machine.begin_greeting();
        }
        machine
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The latest time that it was told.
    #[inline]
    pub fn now(&self) -> u64 {
        self.now
    }

    #[inline]
    pub fn set_time(&mut self, now: u64) {
        self.now = now;
    }

    /// The run is to end soon. What is in flight still gets a moment.
    pub fn interrupt(&mut self) {
        self.is_interrupted = true;
    }

    pub fn ended(&self) -> Ending {
        self.account.ended
    }

    /// When the measuring will end, if nothing ends it sooner.
    pub fn deadline_ns(&self) -> u64 {
        self.stretch.end_ns
    }

    pub fn seen(&self) -> &Observations {
        &self.accounting.seen
    }

    /// The flow of the next request, if that will be counted and nothing is in flight.
    #[inline]
    pub fn idle_flow(&self) -> Option<usize> {
        let is_idle =
            self.phase.is_sending() && self.accounting.is_counting && self.in_flight() == 0;
        is_idle.then(|| self.sender.flow())
    }

    /// Once it is set, it gets each counted request as its fate is decided.
    #[inline]
    pub fn log(&mut self) -> &mut Option<Vec<Record>> {
        &mut self.accounting.ledger.log
    }

    /// Offers the tally to `swap`, which says whether it took it and left an empty one.
    pub fn hand_over(&mut self, swap: impl FnOnce(&mut Box<Tally>) -> bool) {
        let counts = self.accounting.tally.counts;
        if swap(&mut self.accounting.tally) {
            self.handed_over += counts;
        }
    }

    fn counts(&self) -> Counts {
        let mut counts = self.handed_over;
        counts += self.accounting.tally.counts;
        counts
    }

    #[inline]
    fn in_flight(&self) -> usize {
        self.accounting.ledger.in_flight()
    }

    #[inline]
    fn may_refill(&self) -> bool {
        self.in_flight() <= self.workload.refill_at
    }

    /// Queues on `link` what is due now. Unless that is nothing, flush it and call
    /// [`Self::flushed`].
    #[inline]
    pub fn queue(&mut self, link: &mut impl Requester) -> Queued {
        if self.accounting.has_resends() {
            let has_queued = self
                .sender
                .queue_resends(link, &mut self.accounting, self.now);
            self.has_more_to_resend = has_queued && self.accounting.has_resends();
            if has_queued {
                return Queued::Untimed;
            }
        }
        if !self.phase.is_sending() {
            return self.queue_inquiry(link);
        }
        if self.now < self.stretch.not_before_ns || !self.may_refill() {
            return Queued::Nothing;
        }
        match self
            .sender
            .queue_due(link, &mut self.accounting, &mut self.stretch, self.now)
        {
            Ok(false) => Queued::Nothing,
            // A flood never reads, so only another flush can make room.
            _ if self.workload.is_one_way => Queued::Untimed,
            Ok(true) => {
                self.stretch.moved_ns = self.now;
                Queued::Requests
            }
            Err(obstacle) => {
                self.meet(obstacle);
                Queued::Nothing
            }
        }
    }

    #[inline]
    pub fn depart(&mut self, now: u64) {
        self.accounting.ledger.depart(now);
    }

    #[inline]
    pub fn flushed(&mut self, link: &mut impl Requester) {
        let has_failures = self.sender.settle_failures(link, &mut self.accounting);
        // A failure frees its place in the window at once, so a closed loop would spin on it.
        if has_failures && !self.stretch.schedule.is_open_loop() && !self.workload.is_one_way {
            self.stretch.not_before_ns = self.now + BACKOFF_NS;
        }
    }

    #[cold]
    fn meet(&mut self, obstacle: Obstacle) {
        let is_stuck = self.stretch.end_ns == u64::MAX
            && self.now - self.stretch.moved_ns > self.workload.max_lag_ns;
        match obstacle {
            Obstacle::Unreachable(reason) => return self.turn_away(reason),
            Obstacle::Disconnected => self.account.ended = Ending::Disconnected,
            // No deadline would ever end this run.
            Obstacle::Backpressure if is_stuck => self.account.ended = Ending::NoAnswer,
            _ => {}
        }
        self.stretch.not_before_ns = self.now + BACKOFF_NS;
        let known = &mut self.accounting.seen.obstacle;
        if obstacle != Obstacle::Reconnecting || known.is_none() {
            *known = Some(obstacle);
        }
    }

    /// Fails the request that is due, since there is no connection for it. Holding it back would
    /// hide the outage.
    fn turn_away(&mut self, reason: &'static str) {
        let ledger = &mut self.accounting.ledger;
        let seq = ledger.next_seq();
        ledger.issue(0, self.stretch.schedule.advance(self.now));
        ledger.depart(self.now);
        ledger.stalls.note_turned_away();
        self.accounting.fail(seq, reason);
        self.stretch.attempts += 1;
        if !self.stretch.schedule.is_open_loop() {
            self.stretch.not_before_ns = self.now + TURNED_AWAY_NS;
        }
    }

    /// Until when to wait for replies. `None` if there is no need to look, and only the time is
    /// wanted.
    #[inline]
    pub fn wake_ns(&self) -> Option<u64> {
        if self.has_more_to_resend && self.accounting.has_resends() {
            return Some(self.now);
        }
        if !self.phase.is_sending() {
            return self.wake_ns_while_waiting();
        }
        let stretch = &self.stretch;
        if stretch.has_reached_quota() {
            return None;
        }
        let next_send_ns = match stretch.schedule.next(self.in_flight()) {
            Next::At(time) if stretch.has_slots_left() && self.may_refill() => {
                time.max(stretch.not_before_ns)
            }
            _ => stretch.end_ns,
        };
        if self.workload.is_one_way && (self.workload.spins || next_send_ns <= self.now) {
            return None;
        }
        Some(
            next_send_ns
                .min(stretch.end_ns)
                .min(self.next_silence_check_ns),
        )
    }

    /// How long to sleep from `now`, to wake at `until` or for a timeout before that.
    #[inline]
    pub fn sleep_ns(&self, now: u64, until: u64) -> u64 {
        let ledger = &self.accounting.ledger;
        let until = until.min(ledger.next_expiry().unwrap_or(u64::MAX));
        until
            .saturating_sub(now)
            .min(ledger.stalls.longest_sleep_ns(now))
    }

    /// Accounts for the time that has passed, and for the batch on `link` if there is one.
    #[inline]
    pub fn polled(&mut self, link: &mut impl Requester, poll: Poll) {
        let look = Look {
            from_ns: self.now,
            to_ns: poll.now,
            allowed_ns: poll.allowed_ns,
        };
        self.now = poll.now;
        self.sender.settle_failures(link, &mut self.accounting);

        let accounting = &mut self.accounting;
        accounting.ledger.note_absence(look.absent_ns(), poll.now);
        accounting
            .ledger
            .expire(poll.now, &mut accounting.tally.counts);
        let answered_before = accounting.ledger.answered;
        if poll.has_batch {
            link.read(|message| accounting.take(message, poll.now, poll.wall_ns));
            self.stretch.not_before_ns = 0;
            self.stretch.moved_ns = poll.now;
        }

        let ledger = &mut accounting.ledger;
        let any_wait = ledger.in_flight() > 0;
        if ledger.answered > answered_before {
            let server_time_ns = accounting.seen.last_server_time_ns.unwrap_or(0);
            ledger.stalls.note_answer(look, server_time_ns, any_wait);
        } else {
            ledger.stalls.note_no_answer(look, any_wait);
        }
    }

    /// Whether to look again after a batch, before sending. An open loop at full tilt must read
    /// faster than it sends, or it would never clear a backlog of replies.
    #[inline]
    pub fn reads_twice(&self) -> bool {
        self.stretch.schedule.is_open_loop() && self.phase.is_sending() && self.in_flight() > 0
    }

    /// Call it once `link` has settled all its sends.
    pub fn finish(
        mut self,
        link: &mut impl Requester,
    ) -> (Account, Box<Tally>, Option<Vec<Record>>) {
        self.sender.settle_failures(link, &mut self.accounting);
        if self.workload.is_one_way {
            self.count_flood();
        }
        let Accounting {
            seen,
            tally,
            ledger,
            ..
        } = self.accounting;
        (
            Account {
                seen,
                ..self.account
            },
            tally,
            ledger.log,
        )
    }
}
