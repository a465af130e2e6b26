//! What ends each phase of a run, and which comes next.

use std::sync::atomic::Ordering;

use shortwire_base::Result;
use shortwire_datapath::seam::Requester;
use shortwire_model::run::Ending;
use shortwire_protocols::Codec;

use super::schedule::{Next, Stretch};
use super::{MS, Machine, Phase};

/// How long to go on when nothing has ever answered: with an error to show for it, and in silence.
/// The second outlasts three lost pings at the default timeout.
const PATIENCE_WITH_EVIDENCE_NS: u64 = 1500 * MS;
const PATIENCE_NS: u64 = 3500 * MS;
const CHECK_EVERY_NS: u64 = 250 * MS;
/// The longest wait for replies in a run that was cut short.
const INTERRUPTED_DRAIN_NS: u64 = 1000 * MS;
const LINGER_NS: u64 = 10 * MS;
/// An open loop may overrun by this much, or by 1% if that is less, to send what was due just
/// before its end.
const OVERRUN_NS: u64 = 10 * MS;

impl<C: Codec> Machine<'_, C> {
    /// `began` is the same moment for all workers.
    pub fn start(&mut self, began: u64, now: u64) {
        self.began = began;
        self.now = now;
        self.stretch = Stretch::new(
            &self.workload,
            now,
            u64::MAX,
            began + self.workload.warmup_ns,
        );
        self.phase = Phase::WarmingUp;
    }

    /// Moves on to the next phase if this one is over, and says whether it did.
    #[inline]
    pub fn advance(&mut self, link: &mut impl Requester) -> Result<bool> {
        let is_undisturbed = self.now < self.next_silence_check_ns
            && !self.is_interrupted
            && self.account.ended == Ending::Completed;
        if self.phase.is_sending() && is_undisturbed && !self.stretch.is_over(self.now) {
            return Ok(false);
        }
        let Some(next) = self.next_phase(link)? else {
            return Ok(false);
        };
        self.phase = next;
        link.set_demand(next.is_sending() || matches!(next, Phase::Ready | Phase::AwaitingRoom));
        Ok(true)
    }

    #[inline(never)]
    fn next_phase(&mut self, link: &mut impl Requester) -> Result<Option<Phase>> {
        Ok(match self.phase {
            Phase::Greeting => self.advance_greeting(link)?,
            Phase::CountingBeforeFlood => self.advance_count_before_flood(link)?,
            Phase::WarmingUp => self.is_done_sending(link).then_some(Phase::AwaitingRoom),
            Phase::AwaitingRoom => self.has_room_or_ended(link).then(|| self.begin_measuring()),
            Phase::Measuring => self.is_done_sending(link).then(|| self.end_measuring()),
            Phase::Draining => self.is_drained(link).then(|| self.end_draining(link)),
            Phase::Confirming => self
                .is_done_sending(link)
                .then(|| self.begin_waiting(Phase::AwaitingConfirmation, u64::MAX)),
            Phase::AwaitingConfirmation => {
                self.is_drained(link).then(|| self.settle_accounts(link))
            }
            Phase::Lingering => {
                (self.now >= self.wait_end_ns).then(|| self.locate_loss(Phase::LocatingLoss))
            }
            Phase::LocatingLoss | Phase::LocatingLossAgain => self.advance_locating_loss(link),
            Phase::AwaitingLateReplies => self.advance_awaiting_late_replies(),
            Phase::CountingAfterFlood => self.advance_count_after_flood(link),
            Phase::Ready | Phase::Done => None,
        })
    }

    pub(super) fn wake_ns_while_waiting(&self) -> Option<u64> {
        match self.phase {
            Phase::AwaitingRoom if self.has_room() => None,
            // With a long timeout, a silent server would keep us here for all of it.
            Phase::AwaitingRoom => Some(self.next_silence_check_ns),
            Phase::Draining | Phase::AwaitingConfirmation if self.in_flight() == 0 => None,
            Phase::Draining | Phase::AwaitingConfirmation => {
                Some(self.wait_end_ns.min(self.next_silence_check_ns))
            }
            Phase::Lingering | Phase::AwaitingLateReplies => Some(self.wait_end_ns),
            Phase::Greeting
            | Phase::CountingBeforeFlood
            | Phase::LocatingLoss
            | Phase::LocatingLossAgain
            | Phase::CountingAfterFlood => Some(self.inquiry.next_try_ns),
            Phase::Ready
            | Phase::WarmingUp
            | Phase::Measuring
            | Phase::Confirming
            | Phase::Done => None,
        }
    }

    pub(super) fn begin_waiting(&mut self, phase: Phase, end_ns: u64) -> Phase {
        self.wait_end_ns = end_ns;
        phase
    }

    /// Ends a run in which nothing has ever answered.
    fn check_for_silence(&mut self, link: &impl Requester) {
        if self.now < self.next_silence_check_ns {
            return;
        }
        let seen = &self.accounting.seen;
        if seen.answered || self.any_answered.load(Ordering::Relaxed) {
            self.any_answered.store(true, Ordering::Relaxed);
            self.next_silence_check_ns = u64::MAX;
            return;
        }
        self.next_silence_check_ns = self.now + CHECK_EVERY_NS;

        let has_evidence =
            seen.first_invalid.is_some() || link.saw_icmp() || self.counts().send_errors > 0;
        // Silence says nothing until a request has had its whole timeout.
        let patience_ns = if has_evidence {
            PATIENCE_WITH_EVIDENCE_NS
        } else {
            PATIENCE_NS.max(self.workload.timeout_ns)
        };
        // One lost packet is no silence, however long the next is in coming.
        let enough_requests = if self.in_flight() > 0 { 3 } else { 2 };
        let has_tried = has_evidence || self.accounting.ledger.next_seq() >= enough_requests;
        if self.now - self.began >= patience_ns && has_tried {
            self.account.ended = Ending::NoAnswer;
        }
    }

    fn has_ended_early(&mut self, link: &impl Requester) -> bool {
        if self.is_interrupted {
            self.account.ended = self.account.ended.max(Ending::Interrupted);
        }
        self.check_for_silence(link);
        self.account.ended != Ending::Completed
    }

    fn is_done_sending(&mut self, link: &impl Requester) -> bool {
        self.stretch.has_reached_quota()
            || self.has_ended_early(link)
            || self.stretch.is_over(self.now)
    }

    fn has_room(&self) -> bool {
        self.stretch.schedule.next(self.in_flight()) != Next::AfterReply
    }

    fn has_room_or_ended(&mut self, link: &impl Requester) -> bool {
        self.has_ended_early(link) || self.has_room()
    }

    fn begin_measuring(&mut self) -> Phase {
        let ledger = &mut self.accounting.ledger;
        ledger.start_counting();
        ledger.stalls.restart(self.now);
        self.answered_at_start = ledger.answered;
        self.accounting.is_counting = true;
        self.account.start = self.now;

        let duration_ns = self.workload.duration_ns;
        let end_ns = duration_ns.map_or(u64::MAX, |ns| self.now.saturating_add(ns));
        let quota = self.workload.count.unwrap_or(u64::MAX);
        self.stretch = Stretch::new(&self.workload, self.now, quota, end_ns);
        if self.stretch.schedule.is_open_loop() {
            self.stretch.overrun_ns = duration_ns.map_or(0, |ns| OVERRUN_NS.min(ns / 100));
        }
        Phase::Measuring
    }

    fn end_measuring(&mut self) -> Phase {
        let stretch = &self.stretch;
        self.answered_at_end = self.accounting.ledger.answered;
        self.account.sending_end = self.now;
        if stretch.has_reached_quota() {
            // The last request has a slot of time too.
            let end_of_slot = stretch.schedule.end_of_run().min(stretch.end_ns);
            self.account.sending_end = self.now.max(end_of_slot);
        }
        if stretch.quota > 0 {
            let left = stretch.quota - stretch.attempts;
            self.account.arrears =
                stretch
                    .schedule
                    .arrears(stretch.first_slot, self.now, stretch.end_ns, left);
        }
        if self.workload.is_one_way {
            self.account.end = self.account.sending_end;
            return self.begin_counting_flood(Phase::CountingAfterFlood);
        }
        self.begin_waiting(Phase::Draining, u64::MAX)
    }

    fn is_drained(&mut self, link: &impl Requester) -> bool {
        if self.in_flight() == 0 {
            return true;
        }
        self.check_for_silence(link);
        if self.is_interrupted || self.account.ended != Ending::Completed {
            self.wait_end_ns = self.wait_end_ns.min(self.now + INTERRUPTED_DRAIN_NS + 1);
        }
        self.now >= self.wait_end_ns
    }

    fn end_draining(&mut self, link: &impl Requester) -> Phase {
        let last_received_ns = self.accounting.seen.last_received_ns;
        let account = &mut self.account;
        account.end = account.sending_end.max(last_received_ns.unwrap_or(0));
        if self.stretch.schedule.is_open_loop() {
            return self.settle_accounts(link);
        }

        // A closed loop sends as replies come, so both rates cover the same time.
        if last_received_ns.is_none() && self.stretch.has_reached_quota() {
            account.end = account.end.max(self.now);
        }
        account.sending_end = account.end;
        let is_in_doubt = !self.stretch.has_reached_quota()
            && self.account.ended == Ending::Completed
            && self.accounting.ledger.outages.trailing_failures() == 1
            && self.counts().received > 0;
        if !is_in_doubt {
            return self.settle_accounts(link);
        }
        self.stretch = Stretch::new(
            &self.workload,
            self.now,
            1,
            self.now + self.workload.timeout_ns,
        );
        Phase::Confirming
    }

    fn settle_accounts(&mut self, link: &impl Requester) -> Phase {
        if self.sender.is_cut_off(link) {
            self.account.ended = self.account.ended.max(Ending::Disconnected);
        }
        let received = self.counts().received;
        let Self {
            accounting,
            account,
            ..
        } = self;
        accounting
            .ledger
            .expire(self.now, &mut accounting.tally.counts);
        account.outages = accounting
            .ledger
            .outages
            .finish(account.sending_end, received);
        account.stalls = accounting.ledger.stalls.finish(account.end, self.now);
        account.next_query = accounting.next_query();
        account.backlog = received as i64 - (self.answered_at_end - self.answered_at_start) as i64;
        account.abandoned = accounting.ledger.counted_in_flight();
        if account.abandoned > 0 {
            return Phase::Done;
        }
        let end_ns = self.now + LINGER_NS.min(self.workload.timeout_ns);
        self.begin_waiting(Phase::Lingering, end_ns)
    }
}
