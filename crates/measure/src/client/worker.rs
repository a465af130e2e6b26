//! One worker's run, phase by phase: warm up, measure, wait for what is in flight, then ask where the loss was.

use std::sync::atomic::{AtomicBool, Ordering};

use shortwire_base::Result;
use shortwire_datapath::Report;
use shortwire_datapath::seam::{Requester, Wait};
use shortwire_model::run::{Ending};
use shortwire_model::counts::Counts;
use shortwire_sys::{clock, stop::Stop};

use super::collector::Courier;
use super::exchange::{Books, Exchange, Observations, Obstacle, Sent};
use super::observer::Observed;
use super::plan::Plan;
use super::raw_log;
use super::schedule::{Next, Schedule};
use crate::ledger::outages;
use crate::ledger::stalls::{Look, Stall};
use crate::nanos;
use crate::protocol::Protocol;

const MS: u64 = 1_000_000;
/// How long to go on when nothing has ever answered: with an error to show for it, and in silence.
/// The second outlasts three lost pings at the default timeout.
const PATIENCE_WITH_EVIDENCE_NS: u64 = 1500 * MS;
const PATIENCE_NS: u64 = 3500 * MS;
const CHECK_EVERY_NS: u64 = 250 * MS;
/// The pause after an obstacle, or a failed send in a closed loop, unless a reply ends it sooner.
const BACKOFF_NS: u64 = 100_000;
/// The pause in a closed loop after a request for which no connection could be made.
const TURNED_AWAY_NS: u64 = 10 * MS;
/// The longest wait for replies after Ctrl-C.
const INTERRUPTED_DRAIN_NS: u64 = 1000 * MS;
/// How long to listen after the last reply, for its duplicate.
const LINGER_NS: u64 = 10 * MS;
/// An open loop may overrun by this much, or by 1% if that is less, to send what was due just before its end.
const OVERRUN_NS: u64 = 10 * MS;
const CENSUS_TRIES: usize = 3;
const CENSUS_WAIT_NS: u64 = 250 * MS;
/// The longest wait for late replies, to tell them from replies that were lost.
const LONGEST_HORIZON_WAIT_NS: u64 = 5000 * MS;

/// What all workers of a run share.
pub struct Shared<'a> {
    pub plan: &'a Plan,
    pub stop: &'a Stop,
    /// Whether any worker has had an answer. Each writes it once at most.
    pub answered: AtomicBool,
}

/// How one worker's run went. Its counts and times have gone to the collector.
#[derive(Debug, Default)]
pub struct Account {
    pub ended: Ending,
    /// When counting began, when sending ended, and the later of that and the last reply.
    pub start: u64,
    pub sending_end: u64,
    pub end: u64,
    pub cpu_ns: u64,
    /// The share of the sending time that was spent working.
    pub busy: f64,
    pub missed: u64,
    /// The share of an open loop's schedule that was not attempted in its time.
    pub shortfall: f64,
    pub abandoned: u64,
    /// How many more replies came after the sending than the warm-up had left outstanding: a queue's growth.
    pub backlog: i64,
    pub log_wait_ns: u64,
    /// Lost on the way out, and on the way back.
    pub lost_by_direction: Option<(u64, u64)>,
    /// Why a flood has no count of what arrived.
    pub census_error: Option<String>,
    pub outages: outages::Summary,
    pub stalls: Vec<Stall>,
    /// The place in the query file after the last request.
    pub next_query: u64,
    pub seen: Observations,
    pub report: Report,
}

pub struct Worker<'a, D, P> {
    shared: &'a Shared<'a>,
    index: usize,
    exchange: Exchange<D, P>,
    courier: Courier,
    observed: Option<Observed<'a>>,
    log: Option<raw_log::Feed>,
    /// The clock as it was after the last receive.
    now: u64,
    began: u64,
    /// Time spent spinning with nothing to do.
    idle_ns: u64,
    next_check: u64,
    /// The counts that have gone to the collector.
    handed_over: Counts,
    ended: Ending,
}

impl<'a, D: Requester, P: Protocol> Worker<'a, D, P> {
    pub fn new(
        shared: &'a Shared<'a>,
        index: usize,
        datapath: D,
        protocol: P,
        courier: Courier,
        observed: Option<Observed<'a>>,
        log: Option<raw_log::Feed>,
    ) -> Self {
        let mut exchange = Exchange::new(datapath, protocol, shared.plan, index);
        exchange.books.ledger.log = log.as_ref().map(raw_log::Feed::buffer);
        let (handed_over, ended) = (Counts::default(), Ending::Completed);
        Self {
            shared,
            index,
            exchange,
            courier,
            observed,
            log,
            now: 0,
            began: 0,
            idle_ns: 0,
            next_check: 0,
            handed_over,
            ended,
        }
    }

    /// Runs from `began`, which is the same moment for all workers.
    pub fn run(mut self, began: u64) -> Result<Account> {
        let plan = self.shared.plan;
        (self.began, self.now) = (began, clock::now_ns());
        self.warm_up()?;

        let (start, cpu_at_start) = (self.now, clock::thread_cpu_ns());
        self.exchange.books.ledger.start_counting();
        self.exchange.books.counting = true;
        self.idle_ns = 0;
        self.now = clock::now_ns();
        self.exchange.books.ledger.stalls.restart(self.now);
        let mut schedule = Schedule::new(self.shared.plan, self.index, self.now);
        let first_slot = schedule.end_of_slot();
        let deadline = plan.duration_ns.map_or(u64::MAX, |ns| self.now + ns);
        let overrun =
            plan.duration_ns.filter(|_| schedule.pacer().is_some()).map_or(0, |ns| OVERRUN_NS.min(ns / 100));
        let quota = plan.config.count.map_or(u64::MAX, |count| plan.share(count, self.index));
        self.courier.begin(self.now, deadline);
        self.log.iter_mut().for_each(|log| log.origin_ns = began + nanos(plan.config.warmup));
        let answered_before = self.exchange.books.ledger.answered;
        let attempts = self.send_until(&mut schedule, quota, deadline, overrun)?;
        let answered_meanwhile = self.exchange.books.ledger.answered - answered_before;

        let stopped = clock::now_ns();
        let idle_while_sending = self.idle_ns;
        let working_ns = (clock::thread_cpu_ns() - cpu_at_start).saturating_sub(idle_while_sending);
        let mut account = Account {
            start,
            busy: (working_ns as f64 / (stopped - start).max(1) as f64).min(1.0),
            ..Account::default()
        };
        account.sending_end =
            if attempts == quota { stopped.max(schedule.end_of_run(plan).min(deadline)) } else { stopped };
        if quota > 0 {
            (account.missed, account.shortfall) =
                schedule.arrears(first_slot, stopped, deadline, quota - attempts);
        }

        self.drain()?;
        account.cpu_ns =
            (clock::thread_cpu_ns() - cpu_at_start).saturating_sub(self.idle_ns - idle_while_sending);
        let last_received = self.exchange.books.seen.last_received_ns;
        account.end = account.sending_end.max(last_received.unwrap_or(0));
        if schedule.pacer().is_none() {
            // A closed loop sends as replies come, so both rates cover the same time.
            account.end =
                account.end.max(if last_received.is_none() && attempts == quota { self.now } else { 0 });
            account.sending_end = account.end;
        }
        if attempts < quota && schedule.pacer().is_none() {
            self.confirm_last_loss()?;
        }
        if self.exchange.is_cut_off() {
            self.ended = self.ended.max(Ending::Disconnected);
        }
        let received = self.counts().received;
        let books = &mut self.exchange.books;
        books.ledger.expire(self.now, &mut books.tally.counts);
        account.outages = books.ledger.outages.finish(account.sending_end, received);
        account.stalls = books.ledger.stalls.finish(account.end, self.now);
        account.next_query = books.next_query();
        account.backlog = self.counts().received as i64 - answered_meanwhile as i64;
        account.log_wait_ns = self.log.as_ref().map_or(0, |log| log.longest_wait_ns);
        account.abandoned = self.exchange.books.ledger.counted_in_flight();
        if account.abandoned == 0 {
            if let Some(observed) = &mut self.observed {
                observed.settle(&mut self.exchange.datapath, &self.exchange.books.seen);
            }
            self.listen_for(LINGER_NS.min(plan.timeout_ns), |_| false)?;
            account.lost_by_direction = self.locate_loss()?;
        }

        account.report = self.exchange.datapath.report();
        self.exchange.settle_failures();
        self.hand_over_log(1);
        self.courier.finish(self.exchange.books.tally, account.end);
        Ok(Account { ended: self.ended, seen: self.exchange.books.seen, ..account })
    }

    /// Returns once the warm-up is over and there is room for the first counted request.
    fn warm_up(&mut self) -> Result<()> {
        let mut schedule = Schedule::new(self.shared.plan, self.index, self.now);
        let warmup_ns = nanos(self.shared.plan.config.warmup);
        if warmup_ns > 0 {
            self.send_until(&mut schedule, u64::MAX, self.began + warmup_ns, 0)?;
        }
        while self.ended == Ending::Completed
            && schedule.next(self.exchange.books.ledger.in_flight()) == Next::AfterReply
        {
            // With a long timeout, a silent server would keep us here for all of it.
            self.poll(self.next_check, false)?;
            self.check();
        }
        Ok(())
    }

    /// A closed loop whose time ran out while it waited for one lost request can't tell that from a server that has
    /// gone. One more request can.
    fn confirm_last_loss(&mut self) -> Result<()> {
        let is_in_doubt = self.exchange.books.ledger.outages.trailing_failures() == 1;
        if is_in_doubt && self.ended == Ending::Completed && self.counts().received > 0 {
            let mut schedule = Schedule::new(self.shared.plan, self.index, self.now);
            self.send_until(&mut schedule, 1, self.now + self.shared.plan.timeout_ns, 0)?;
            self.drain()?;
        }
        Ok(())
    }

    /// Receives one batch, sleeping until `until` at most, and says whether there was one.
    #[inline]
    fn poll(&mut self, until: u64, just_sent: bool) -> Result<bool> {
        let spins = self.shared.plan.config.common.spin;
        let wait = if spins || until <= self.now {
            Wait::No
        } else {
            let ledger = &self.exchange.books.ledger;
            let now = if just_sent { clock::now_ns() } else { self.now };
            let until = until.min(ledger.next_expiry().unwrap_or(u64::MAX));
            Wait::For(until.saturating_sub(now).min(ledger.stalls.longest_sleep_ns(now)))
        };
        let received = self.exchange.datapath.receive(wait)?;
        let before = std::mem::replace(&mut self.now, clock::now_ns());
        if spins && !received && !just_sent {
            self.idle_ns += self.now - before;
        }
        let allowed_ns = if let Wait::For(ns) = wait { ns } else { 0 };
        let look = Look { from_ns: before, to_ns: self.now, allowed_ns };
        self.exchange.settle_failures();
        let books = &mut self.exchange.books;
        books.ledger.note_absence(look.absent_ns(), self.now);
        books.ledger.expire(self.now, &mut books.tally.counts);
        let answered_before = books.ledger.answered;
        if received {
            self.exchange.read(self.now);
        }
        let Books { ledger, seen, .. } = &mut self.exchange.books;
        let any_wait = ledger.in_flight() > 0;
        if ledger.answered > answered_before {
            ledger.stalls.note_answer(look, seen.last_server_time_ns.unwrap_or(0), any_wait);
        } else {
            ledger.stalls.note_no_answer(look, any_wait);
        }
        Ok(received)
    }

    /// Sends up to `quota` requests whose slots start before `end`, for `overrun` past it at most.
    /// Returns the number attempted.
    fn send_until(&mut self, schedule: &mut Schedule, quota: u64, end: u64, overrun: u64) -> Result<u64> {
        let is_open_loop = schedule.pacer().is_some();
        let (mut attempts, mut not_before, mut moved_at) = (0, 0, self.now);
        let refill_at = self.shared.plan.refill_at(self.index);
        while attempts < quota && self.ended == Ending::Completed {
            if self.now >= end && (self.now >= end + overrun || schedule.end_of_slot() >= end) {
                break;
            }
            let mut just_sent = false;
            if self.now >= not_before && self.exchange.books.ledger.in_flight() <= refill_at {
                let sent = match self.observed.is_some() && self.exchange.books.counting {
                    true => self.send_observed(schedule, end)?,
                    false => self.exchange.send(schedule, self.now, quota - attempts, end),
                };
                attempts += sent.attempts;
                just_sent = sent.attempts > 0;
                let failed = self.exchange.settle_failures() && !is_open_loop;
                if let Some(Obstacle::Unreachable(reason)) = sent.obstacle {
                    self.exchange.turn_away(schedule, self.now, reason);
                    attempts += 1;
                    not_before = if is_open_loop { 0 } else { self.now + TURNED_AWAY_NS };
                } else if failed || sent.obstacle.is_some() {
                    not_before = self.now + BACKOFF_NS;
                    self.note(
                        sent.obstacle,
                        end == u64::MAX && self.now - moved_at > self.shared.plan.max_lag_ns,
                    );
                }
                if just_sent {
                    moved_at = self.now;
                }
                if attempts == quota {
                    break;
                }
            }
            let next_send = match schedule.next(self.exchange.books.ledger.in_flight()) {
                Next::At(time)
                    if schedule.end_of_slot() < end
                        && self.exchange.books.ledger.in_flight() <= refill_at =>
                {
                    time.max(not_before)
                }
                _ => end,
            };
            let until = next_send.min(end).min(self.courier.next_cut()).min(self.next_check);
            if self.poll(until, just_sent)? {
                (not_before, moved_at) = (0, self.now);
                // Read faster than we send, or an open loop at full tilt would never clear a backlog of replies.
                if is_open_loop && self.exchange.books.ledger.in_flight() > 0 {
                    self.poll(0, true)?;
                }
            }
            self.check();
        }
        Ok(attempts)
    }

    fn send_observed(&mut self, schedule: &mut Schedule, end: u64) -> Result<Sent> {
        let Some(observed) = self.observed.as_mut().filter(|_| self.exchange.books.ledger.in_flight() == 0)
        else {
            return Ok(Sent::default());
        };
        observed.settle(&mut self.exchange.datapath, &self.exchange.books.seen);
        let flow = self.exchange.port();
        observed.prepare(&mut self.exchange.datapath, flow)?;
        self.now = clock::now_ns();
        let sent = self.exchange.send(schedule, self.now, 1, end);
        if sent.attempts > 0 {
            observed.note_departure(sent.departed_ns);
        }
        Ok(sent)
    }

    /// `is_stuck` says that nothing has come or gone for long, in a run that no deadline will end.
    #[cold]
    fn note(&mut self, obstacle: Option<Obstacle>, is_stuck: bool) {
        if obstacle == Some(Obstacle::Backpressure) && is_stuck {
            self.ended = Ending::NoAnswer;
        }
        if obstacle == Some(Obstacle::Disconnected) {
            self.ended = Ending::Disconnected;
            // The other workers alone would offer less than was asked.
            self.shared.stop.raise();
        }
        let known = &mut self.exchange.books.seen.obstacle;
        *known =
            if obstacle == Some(Obstacle::Reconnecting) { known.or(obstacle) } else { obstacle.or(*known) };
    }

    /// The duties beside sending and receiving.
    #[inline]
    fn check(&mut self) {
        if self.shared.stop.is_raised() {
            self.ended = self.ended.max(Ending::Interrupted);
        }
        self.hand_over_log(raw_log::BATCH);
        if self.now >= self.courier.next_cut() {
            self.hand_over_log(1);
            let counts = self.exchange.books.tally.counts;
            if self.courier.cut(&mut self.exchange.books.tally, self.now) {
                self.handed_over += counts;
            }
        }
        if self.now >= self.next_check {
            self.check_for_silence();
        }
    }

    #[inline]
    fn hand_over_log(&mut self, least: usize) {
        if let Some((records, log)) = self.exchange.books.ledger.log.as_mut().zip(self.log.as_mut())
            && records.len() >= least
        {
            log.send(records);
        }
    }

    #[cold]
    fn check_for_silence(&mut self) {
        let seen = &self.exchange.books.seen;
        if seen.answered || self.shared.answered.load(Ordering::Relaxed) {
            self.shared.answered.store(true, Ordering::Relaxed);
            self.next_check = u64::MAX;
            return;
        }
        self.next_check = self.now + CHECK_EVERY_NS;
        let has_evidence =
            seen.stranger.is_some() || self.exchange.datapath.saw_icmp() || self.counts().send_errors > 0;
        // Silence says nothing until a request has had its whole timeout.
        let patience = if has_evidence {
            PATIENCE_WITH_EVIDENCE_NS
        } else {
            PATIENCE_NS.max(self.shared.plan.timeout_ns)
        };
        // One lost packet is no silence, however long the next is in coming.
        let ledger = &self.exchange.books.ledger;
        let has_tried = has_evidence || ledger.next_seq() >= 2 + u64::from(ledger.in_flight() > 0);
        if self.now - self.began >= patience && has_tried {
            self.ended = Ending::NoAnswer;
        }
    }

    fn counts(&self) -> Counts {
        let mut counts = self.handed_over;
        counts += self.exchange.books.tally.counts;
        counts
    }

    /// Waits until every request has been answered or has timed out, but only briefly in a run that was cut short.
    fn drain(&mut self) -> Result<()> {
        let mut deadline = u64::MAX;
        while self.exchange.books.ledger.in_flight() > 0 && self.now <= deadline {
            if self.shared.stop.is_raised() || self.ended != Ending::Completed {
                deadline = deadline.min(clock::now_ns() + INTERRUPTED_DRAIN_NS);
            }
            self.poll(deadline.saturating_add(1).min(self.next_check), false)?;
            if self.now >= self.next_check {
                self.check_for_silence();
            }
        }
        Ok(())
    }

    fn listen_for(&mut self, ns: u64, is_done: impl Fn(&Books<P>) -> bool) -> Result<()> {
        let deadline = clock::now_ns() + ns;
        while self.now < deadline && !is_done(&self.exchange.books) {
            self.poll(deadline, false)?;
        }
        Ok(())
    }

    /// Splits the requests that never had a reply into those that the server didn't see, and the rest.
    fn locate_loss(&mut self) -> Result<Option<(u64, u64)>> {
        let Some((outbound, inbound)) = self.take_census()? else { return Ok(None) };
        let drops = self.exchange.datapath.report().receive_drops.total();
        // A reply that the server has sent may be lost or only slow, and so may a request where others came late.
        let may_still_come = inbound > drops || (outbound > 0 && self.counts().late > 0);
        let Some(horizon_ns) = self.exchange.books.ledger.horizon_ns().filter(|_| may_still_come) else {
            return Ok(Some((outbound, inbound)));
        };
        let wait_ns = horizon_ns.saturating_sub(self.now);
        if wait_ns > LONGEST_HORIZON_WAIT_NS {
            return Ok(None);
        }
        let stop = self.shared.stop;
        self.listen_for(wait_ns, |books| books.ledger.horizon_ns().is_none() || stop.is_raised())?;
        if stop.is_raised() {
            return Ok(None);
        }
        self.take_census()
    }

    /// Asks the server how many requests it has seen, and returns those that it hasn't, and the replies that we lack.
    fn take_census(&mut self) -> Result<Option<(u64, u64)>> {
        let counts = self.counts();
        if counts.lost == counts.late {
            return Ok(Some((0, 0)));
        }
        if self.shared.plan.is_tcp() || self.exchange.books.seen.epoch.is_none() {
            return Ok(None);
        }
        self.exchange.books.seen.census = None;
        for _ in 0..CENSUS_TRIES {
            if self.exchange.books.seen.census.is_none() && self.exchange.ask_for_census() {
                self.listen_for(CENSUS_WAIT_NS, |books| books.seen.census.is_some())?;
            }
        }
        let counts = self.counts();
        // A request that was doubled or damaged on the way out would spoil the server's count.
        let seen =
            self.exchange.books.seen.census.flatten().filter(|_| counts.duplicated + counts.invalid == 0);
        Ok(seen.and_then(|seen| {
            counts.sent.checked_sub(seen).zip(seen.checked_sub(counts.received + counts.late))
        }))
    }
}
