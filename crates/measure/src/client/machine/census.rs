//! The phases that ask the server how many of our requests it has seen: to count a flood, and to
//! tell on which way requests were lost.

use shortwire_base::parameter::{IO, ONE_WAY};
use shortwire_base::{Error, ErrorKind, Result};
use shortwire_datapath::seam::Requester;
use shortwire_model::run::Ending;
use shortwire_protocols::{Codec, Request};

use super::accounting::Census;
use super::inquiry::Inquiry;
use super::{LostByDirection, MS, Machine, Phase, Queued};

const TRIES_TO_LOCATE_LOSS: u64 = 3;
/// The longest wait for late replies, to tell them from replies that were lost.
const LONGEST_HORIZON_WAIT_NS: u64 = 5000 * MS;
/// The count of a flood is final once it has stood still for this long.
const SETTLE_NS: u64 = 50 * MS;
const MOST_READINGS: u32 = 400;
const NO_COUNT: &str = "the server did not say how much of the flood it had counted.";
const COUNT_LOST: &str =
    "the server lost its count of the flood: it restarted, or has too many clients.";

/// The server's counts around a flood.
#[derive(Default)]
pub struct Flood {
    before: Option<Census>,
    after: Option<Census>,
    /// While a count may still be rising: its last reading, and how many there were.
    last_reading: Option<Census>,
    readings: u32,
}

enum Progress<T> {
    Waiting,
    Answered(T),
    GaveUp,
}

impl<C: Codec> Machine<'_, C> {
    pub(super) fn queue_inquiry(&mut self, link: &mut impl Requester) -> Queued {
        if !std::mem::take(&mut self.inquiry.is_due) {
            return Queued::Nothing;
        }
        self.sender.queue_aside(link, &self.inquiry.message);
        Queued::Untimed
    }

    /// For an inquiry that has no answer yet.
    fn keep_asking<T>(&mut self, link: &mut impl Requester) -> Progress<T> {
        if self.now < self.inquiry.next_try_ns {
            return Progress::Waiting;
        }
        let refusals = link.report().icmp.get("port_unreachable");
        if self
            .inquiry
            .try_again(self.now, refusals, self.is_interrupted)
        {
            Progress::Waiting
        } else {
            Progress::GaveUp
        }
    }

    fn begin_census(&mut self, first_try_ns: u64, most_tries: u64) {
        let message = self.accounting.codec.census_request().unwrap_or_default();
        self.inquiry = Inquiry::new(message, first_try_ns, most_tries);
    }

    fn advance_census(&mut self, link: &mut impl Requester) -> Progress<Census> {
        match self.accounting.seen.census.take() {
            // Before the first try, it can only be a late answer to an earlier inquiry.
            Some(census) if self.inquiry.tries > 0 => Progress::Answered(census),
            _ => self.keep_asking(link),
        }
    }

    /// One ordinary request makes the server open a session, in which it then counts.
    pub(super) fn begin_greeting(&mut self) -> Phase {
        let codec = &self.accounting.codec;
        let request = Request {
            id: 0,
            seq: 0,
            ordinal: 1,
            counted: true,
            wants_reply: true,
        };
        let mut message = vec![0; codec.request_len(request)];
        codec.write(request, &mut message);
        let tries = Inquiry::tries_around_a_flood(self.workload.timeout_ns);
        self.inquiry = Inquiry::new(message, self.now, tries);
        Phase::Greeting
    }

    pub(super) fn advance_greeting(&mut self, link: &mut impl Requester) -> Result<Option<Phase>> {
        let seen = &self.accounting.seen;
        let progress = if seen.answered {
            Progress::Answered(seen.epoch)
        } else {
            self.keep_asking(link)
        };
        match progress {
            Progress::Waiting => Ok(None),
            Progress::Answered(Some(_)) => {
                Ok(Some(self.begin_counting_flood(Phase::CountingBeforeFlood)))
            }
            Progress::Answered(None) => Err(Error::failed(format!(
                "the server keeps no count, as with {IO} xdp. Use another datapath there."
            ))),
            Progress::GaveUp => Err(Error::new(
                ErrorKind::Unreachable,
                format!(
                    "no reply: {ONE_WAY} needs `shortwire serve` at the target to do the counting."
                ),
            )),
        }
    }

    pub(super) fn begin_counting_flood(&mut self, phase: Phase) -> Phase {
        self.flood.last_reading = None;
        self.flood.readings = 0;
        self.begin_census(
            self.now,
            Inquiry::tries_around_a_flood(self.workload.timeout_ns),
        );
        phase
    }

    /// Reads the server's count until it has stopped rising.
    fn advance_steady_census(&mut self, link: &mut impl Requester) -> Progress<Census> {
        let census = match self.advance_census(link) {
            Progress::Answered(census) => census,
            other => return other,
        };
        if self.flood.last_reading.replace(census) == Some(census) {
            return Progress::Answered(census);
        }
        self.flood.readings += 1;
        if self.flood.readings == MOST_READINGS {
            return Progress::GaveUp;
        }
        self.begin_census(
            self.now + SETTLE_NS,
            Inquiry::tries_around_a_flood(self.workload.timeout_ns),
        );
        Progress::Waiting
    }

    pub(super) fn advance_count_before_flood(
        &mut self,
        link: &mut impl Requester,
    ) -> Result<Option<Phase>> {
        match self.advance_steady_census(link) {
            Progress::Waiting => Ok(None),
            Progress::Answered(census) => {
                self.flood.before = Some(census);
                Ok(Some(Phase::Ready))
            }
            Progress::GaveUp => Err(Error::failed(NO_COUNT)),
        }
    }

    pub(super) fn advance_count_after_flood(&mut self, link: &mut impl Requester) -> Option<Phase> {
        match self.advance_steady_census(link) {
            Progress::Waiting => return None,
            Progress::Answered(census) => self.flood.after = Some(census),
            Progress::GaveUp => {}
        }
        Some(Phase::Done)
    }

    fn flood_arrivals(&self) -> std::result::Result<u64, &'static str> {
        let (before, after) = self.flood.before.zip(self.flood.after).ok_or(NO_COUNT)?;
        if after.epoch != before.epoch {
            return Err(COUNT_LOST);
        }
        after.seen.checked_sub(before.seen).ok_or(COUNT_LOST)
    }

    pub(super) fn count_flood(&mut self) {
        let arrivals = self.flood_arrivals();
        let counts = &mut self.accounting.tally.counts;
        counts.send_errors = self.accounting.seen.send_errors.total();
        counts.sent = self.stretch.attempts - counts.send_errors;
        match arrivals {
            Ok(arrived) => {
                counts.received = arrived.min(counts.sent);
                counts.lost = counts.sent - counts.received;
                counts.duplicated = arrived - counts.received;
                self.account.lost_by_direction = Some(LostByDirection {
                    outbound: counts.lost,
                    inbound: 0,
                });
            }
            Err(why) => {
                self.account.ended = Ending::Failed;
                self.account.census_error = Some(why);
            }
        }
    }

    /// Enters `phase`, unless the server's count is not needed or can't be had.
    pub(super) fn locate_loss(&mut self, phase: Phase) -> Phase {
        let counts = self.counts();
        if counts.lost == counts.late {
            self.account.lost_by_direction = Some(LostByDirection::default());
            return Phase::Done;
        }
        if !self.workload.is_datagram || self.accounting.seen.epoch.is_none() {
            return Phase::Done;
        }
        self.begin_census(self.now, TRIES_TO_LOCATE_LOSS);
        phase
    }

    fn split_loss(&self, census: Census) -> Option<LostByDirection> {
        let counts = self.counts();
        // A request that was doubled or damaged on the way out would spoil the server's count.
        if self.accounting.seen.epoch != Some(census.epoch)
            || counts.duplicated + counts.invalid > 0
        {
            return None;
        }
        Some(LostByDirection {
            outbound: counts.sent.checked_sub(census.seen)?,
            inbound: census.seen.checked_sub(counts.received + counts.late)?,
        })
    }

    pub(super) fn advance_locating_loss(&mut self, link: &mut impl Requester) -> Option<Phase> {
        let lost = match self.advance_census(link) {
            Progress::Waiting => return None,
            Progress::Answered(census) => self.split_loss(census),
            Progress::GaveUp => None,
        };
        let Some(lost) = lost else {
            return Some(Phase::Done);
        };

        // A reply that the server has sent may be lost or only slow, and so may a request where
        // others came late.
        let own_drops = link.report().receive_drops.total();
        let may_still_come =
            lost.inbound > own_drops || (lost.outbound > 0 && self.counts().late > 0);
        match self.accounting.ledger.horizon_ns() {
            Some(horizon_ns) if may_still_come && self.phase == Phase::LocatingLoss => {
                if horizon_ns.saturating_sub(self.now) <= LONGEST_HORIZON_WAIT_NS {
                    return Some(self.begin_waiting(Phase::AwaitingLateReplies, horizon_ns));
                }
            }
            _ => self.account.lost_by_direction = Some(lost),
        }
        Some(Phase::Done)
    }

    pub(super) fn advance_awaiting_late_replies(&mut self) -> Option<Phase> {
        if self.is_interrupted {
            return Some(Phase::Done);
        }
        let is_over = self.now >= self.wait_end_ns || self.accounting.ledger.horizon_ns().is_none();
        is_over.then(|| self.locate_loss(Phase::LocatingLossAgain))
    }
}
