//! A worker of `--one-way`: it sends requests that want no reply, and then asks the server how many it counted.

use std::time::Duration;

use shortwire_base::{Error, ErrorKind, Result};
use shortwire_datapath::Reasons;
use shortwire_datapath::seam::{Requester, Room, Wait};
use shortwire_model::run::Ending;
use shortwire_sys::clock;

use super::collector::Courier;
use super::exchange::Observations;
use super::schedule::{Next, Schedule};
use super::worker::{Account, Shared};
use crate::nanos;
use crate::protocol::{Protocol, Reply, Request, native};
use crate::tally::Tally;

const MS: u64 = 1_000_000;
/// A server that is still working through the flood drops or delays our question.
const TRIES: u64 = 20;
const TRIES_AFTER_STOP: u64 = 4;
const LONGEST_WAIT_NS: u64 = 250 * MS;
/// The count is final once it has stood still for this long.
const SETTLE_NS: u64 = 50 * MS;
const COUNTED: u64 = 1;
const UNCOUNTED: u64 = 0;

pub struct Flood<'a, D> {
    shared: &'a Shared<'a>,
    index: usize,
    datapath: D,
    protocol: native::Client,
    send_errors: Reasons,
}

impl<'a, D: Requester> Flood<'a, D> {
    pub fn new(shared: &'a Shared<'a>, index: usize, datapath: D) -> Self {
        let (size, _) = shared.plan.sizes.unwrap_or_default();
        Self {
            shared,
            index,
            datapath,
            protocol: native::Client::new(size, size, u64::MAX),
            send_errors: Reasons::default(),
        }
    }

    fn settle_failures(&mut self) {
        self.datapath
            .take_failures(|token, reason| self.send_errors.add(reason, u64::from(token == COUNTED)));
    }

    fn refusals(&mut self) -> u64 {
        self.datapath.report().icmp.get("port_unreachable")
    }

    /// Sends `message` until a reply comes that `pick` accepts.
    fn ask<T>(&mut self, message: &[u8], pick: impl Fn(Reply) -> Option<T>) -> Result<Option<T>> {
        let give_up = clock::now_ns() + (TRIES * LONGEST_WAIT_NS).max(self.shared.plan.timeout_ns);
        let (mut found, refusals) = (None, self.refusals());
        for tries in 0.. {
            let is_hopeless = clock::now_ns() >= give_up
                || self.refusals() > refusals + 1
                || (self.shared.stop.is_raised() && tries >= TRIES_AFTER_STOP);
            if found.is_some() || is_hopeless {
                break;
            }
            self.datapath.queue(0, UNCOUNTED, message.len(), |out| out.copy_from_slice(message));
            self.datapath.flush();
            let deadline = clock::now_ns() + LONGEST_WAIT_NS;
            while let Some(left @ 1..) = deadline.checked_sub(clock::now_ns()).filter(|_| found.is_none()) {
                if self.datapath.receive(Wait::For(left))? {
                    self.datapath
                        .read(|reply| found = pick(self.protocol.read(reply.payload)).or(found.take()));
                }
            }
        }
        self.settle_failures();
        Ok(found)
    }

    /// The server's epoch and count for our session, once they have stopped changing.
    fn census(&mut self) -> Result<(u32, u64)> {
        let (message, mut last) = (self.protocol.census_request().unwrap_or_default(), None);
        for _ in 0..TRIES * TRIES {
            let now = self.ask(&message, |reply| {
                if let Reply::Census { epoch, seen } = reply { Some((epoch, seen)) } else { None }
            })?;
            match now {
                Some(census) if now == last => return Ok(census),
                Some(_) => std::thread::sleep(Duration::from_nanos(SETTLE_NS)),
                None => break,
            }
            last = now;
        }
        Err(Error::failed("the server did not say how much of the flood it had counted."))
    }

    fn arrivals_since(&mut self, (epoch, seen): (u32, u64)) -> Result<u64> {
        let (epoch_now, seen_now) = self.census()?;
        seen_now.checked_sub(seen).filter(|_| epoch_now == epoch).ok_or_else(|| {
            Error::failed("the server lost its count of the flood: it restarted, or has too many clients.")
        })
    }

    /// Opens a session with one ordinary request, and returns its census.
    pub fn greet(&mut self) -> Result<(u32, u64)> {
        let mut message = vec![0; self.protocol.request_len(0)];
        self.protocol.write(Request { id: 0, seq: 0, ordinal: 1, counted: true }, &mut message);
        match self.ask(
            &message,
            |reply| if let Reply::Answer(answer) = reply { Some(answer.epoch) } else { None },
        )? {
            Some(0) => {
                Err(Error::failed("the server keeps no count, as with --io xdp. Use another datapath there."))
            }
            Some(_) => self.census(),
            None => Err(Error::new(
                ErrorKind::Unreachable,
                "no reply: --one-way needs `shortwire serve` at the target to do the counting.",
            )),
        }
    }

    /// Returns the number attempted.
    fn send_until(&mut self, schedule: &mut Schedule, counted: bool, quota: u64, end: u64) -> u64 {
        let plan = self.shared.plan;
        let (flows, batch) =
            (plan.share(plan.flows as u64, self.index) as usize, self.datapath.batch() as u64);
        let (len, mut attempts, mut flow) = (self.protocol.request_len(0), 0, 0);
        loop {
            let now = clock::now_ns();
            if attempts == quota || now >= end || self.shared.stop.is_raised() {
                return attempts;
            }
            let most = quota.min(attempts + batch);
            while attempts < most
                && matches!(schedule.next(0), Next::At(time) if time <= now)
                && self.datapath.room(flow) == Room::Yes
            {
                self.datapath.queue(flow, u64::from(counted), len, |out| {
                    self.protocol.write(Request { id: attempts, seq: attempts, ordinal: 1, counted }, out);
                    out[native::FLAGS_AT] |= native::ONE_WAY;
                });
                schedule.advance(now);
                attempts += 1;
            }
            self.datapath.flush();
            self.settle_failures();
            flow = (flow + 1) % flows;
            if let (Next::At(time), false) = (schedule.next(0), plan.config.common.spin) {
                let ns = time.min(end).saturating_sub(clock::now_ns()).min(LONGEST_WAIT_NS);
                std::thread::sleep(Duration::from_nanos(ns));
            }
        }
    }

    pub fn run(mut self, began: u64, before: (u32, u64), mut courier: Courier) -> Result<Account> {
        let plan = self.shared.plan;
        self.send_until(
            &mut Schedule::new(plan, self.index, began),
            false,
            u64::MAX,
            began + nanos(plan.config.warmup),
        );
        let (start, cpu_at_start) = (clock::now_ns(), clock::thread_cpu_ns());
        let mut schedule = Schedule::new(plan, self.index, start);
        let first_slot = schedule.end_of_slot();
        let deadline = plan.duration_ns.map_or(u64::MAX, |ns| start + ns);
        let quota = plan.config.count.map_or(u64::MAX, |count| plan.share(count, self.index));
        courier.begin(start, start);
        let attempts = self.send_until(&mut schedule, true, quota, deadline);
        let (stopped, cpu_ns) = (clock::now_ns(), clock::thread_cpu_ns() - cpu_at_start);
        let mut ended = if self.shared.stop.is_raised() { Ending::Interrupted } else { Ending::Completed };
        let arrived = self.arrivals_since(before);
        let (report, mut tally) = (self.datapath.report(), Box::new(Tally::new(&plan.shape)));
        self.settle_failures();
        let sent = attempts - self.send_errors.total();
        let counts = &mut tally.counts;
        (counts.sent, counts.send_errors) = (sent, attempts - sent);
        match arrived {
            Ok(arrived) => {
                counts.received = arrived.min(sent);
                counts.lost = sent - counts.received;
                counts.duplicated = arrived - counts.received;
            }
            Err(_) => ended = Ending::Failed,
        }
        let lost_by_direction = arrived.is_ok().then_some((counts.lost, 0));
        let end = stopped.max(schedule.end_of_run(plan).min(deadline));
        courier.finish(tally, end);
        let (missed, shortfall) = schedule.arrears(first_slot, stopped, deadline, quota - attempts);
        Ok(Account {
            ended,
            start,
            sending_end: end,
            end,
            cpu_ns,
            busy: (cpu_ns as f64 / (stopped - start).max(1) as f64).min(1.0),
            missed,
            shortfall,
            lost_by_direction,
            census_error: arrived.err().map(|error| error.to_string()),
            seen: Observations { answered: true, send_errors: self.send_errors, ..Observations::default() },
            report,
            ..Account::default()
        })
    }
}
