//! The loop that drives one worker's [`Machine`]. All its system calls and clock reads are here.

#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicBool;

use shortwire_base::Result;
use shortwire_datapath::seam::{Requester, Wait};
use shortwire_model::run::Ending;
use shortwire_protocols::Codec;
use shortwire_sys::{clock, stop::Stop};

use super::collector::Reporter;
use super::machine::{Account, Machine, Phase, Poll, Queued};
use super::observer::Observed;
use super::raw_log;
use super::workload::Workload;

pub trait Clock {
    fn now_ns(&self) -> u64;
    /// The clock of the kernel's stamps.
    fn wall_ns(&self) -> u64;
    fn thread_cpu_ns(&self) -> u64;
}

pub struct SystemClock {
    /// Without stamps to compare it with, the wall clock is not worth reading.
    pub has_stamps: bool,
}

impl Clock for SystemClock {
    #[inline]
    fn now_ns(&self) -> u64 {
        clock::now_ns()
    }

    #[inline]
    fn wall_ns(&self) -> u64 {
        if self.has_stamps { clock::wall_ns() } else { 0 }
    }

    fn thread_cpu_ns(&self) -> u64 {
        clock::thread_cpu_ns()
    }
}

/// A worker's ties to the rest of its run.
pub struct Ties<'a> {
    pub stop: &'a Stop,
    pub any_answered: &'a AtomicBool,
    pub reporter: Reporter,
    pub observed: Option<Observed<'a>>,
    pub log: Option<raw_log::Feed>,
}

/// The CPU time of the measured part, without the time spent spinning with nothing to do.
#[derive(Default)]
struct CpuUse {
    start_ns: u64,
    cpu_at_start_ns: u64,
    idle_ns: u64,
    busy: f64,
    total_ns: u64,
}

pub struct Worker<'a, D, C, K> {
    machine: Machine<'a, C>,
    datapath: D,
    clock: K,
    ties: Ties<'a>,
    spins: bool,
    is_one_way: bool,
    warmup_ns: u64,
    cpu: CpuUse,
}

impl<'a, D: Requester, C: Codec, K: Clock> Worker<'a, D, C, K> {
    /// Returns once it is ready to start. For a flood, that takes a word with the server.
    pub fn prepare(
        workload: Workload,
        datapath: D,
        codec: C,
        clock: K,
        ties: Ties<'a>,
    ) -> Result<Self> {
        let Workload {
            spins,
            is_one_way,
            warmup_ns,
            ..
        } = workload;
        let mut machine = Machine::new(
            workload,
            codec,
            &datapath,
            ties.any_answered,
            clock.now_ns(),
        );
        *machine.log() = ties.log.as_ref().map(raw_log::Feed::buffer);
        let mut worker = Self {
            machine,
            datapath,
            clock,
            ties,
            spins,
            is_one_way,
            warmup_ns,
            cpu: CpuUse::default(),
        };
        worker.run_until(Phase::Ready)?;
        Ok(worker)
    }

    /// Runs from `began`, which is the same moment for all workers.
    pub fn run(mut self, began: u64) -> Result<Account> {
        if let Some(log) = &mut self.ties.log {
            log.origin_ns = began + self.warmup_ns;
        }
        self.machine.start(began, self.clock.now_ns());
        self.run_until(Phase::Done)?;

        let report = self.datapath.report();
        let (mut account, tally, records) = self.machine.finish(&mut self.datapath);
        if let Some((mut log, mut records)) = self.ties.log.zip(records) {
            account.log_wait_ns = log.longest_wait_ns;
            log.send(&mut records);
        }
        self.ties.reporter.finish(tally, account.end);
        Ok(Account {
            cpu_ns: self.cpu.total_ns,
            busy: self.cpu.busy,
            report,
            ..account
        })
    }

    fn run_until(&mut self, last: Phase) -> Result<()> {
        while self.machine.phase() != last {
            if self.ties.stop.is_raised() {
                self.machine.interrupt();
            }
            let phase = self.machine.phase();
            if self.machine.advance(&mut self.datapath)? {
                self.on_phase_change(phase);
                continue;
            }
            let has_sent = self.send()?;
            self.receive(has_sent)?;
            self.hand_over();
        }
        Ok(())
    }

    /// Sends what is due, and says whether there was anything.
    #[inline]
    fn send(&mut self) -> Result<bool> {
        let mut observed = None;
        if let Some(observer) = &mut self.ties.observed
            && let Some(flow) = self.machine.idle_flow()
        {
            observer.settle(&mut self.datapath, self.machine.seen());
            observer.prepare(&mut self.datapath, flow)?;
            self.machine.set_time(self.clock.now_ns());
            observed = Some(observer);
        }
        match self.machine.queue(&mut self.datapath) {
            Queued::Nothing => return Ok(false),
            Queued::Untimed => {}
            Queued::Requests => {
                let now = self.clock.now_ns();
                self.machine.depart(now);
                if let Some(observer) = observed {
                    observer.note_departure(now);
                }
            }
        }
        self.datapath.flush();
        self.machine.flushed(&mut self.datapath);
        Ok(true)
    }

    #[inline]
    fn receive(&mut self, has_sent: bool) -> Result<()> {
        let Some(wake_ns) = self.machine.wake_ns() else {
            self.machine.set_time(self.clock.now_ns());
            return Ok(());
        };
        let until = wake_ns.min(self.next_report_ns());
        let wait = if self.spins || until <= self.machine.now() {
            Wait::No
        } else {
            let now = if has_sent {
                self.clock.now_ns()
            } else {
                self.machine.now()
            };
            Wait::For(self.machine.sleep_ns(now, until))
        };
        if self.poll(wait, has_sent)? && self.machine.reads_twice() {
            self.poll(Wait::No, true)?;
        }
        Ok(())
    }

    /// Receives one batch, and says whether there was one. `has_worked` is about the time since the
    /// last poll.
    #[inline]
    fn poll(&mut self, wait: Wait, has_worked: bool) -> Result<bool> {
        let has_batch = self.datapath.receive(wait)?;
        let now = self.clock.now_ns();
        if self.spins && !has_batch && !has_worked {
            self.cpu.idle_ns += now - self.machine.now();
        }
        let allowed_ns = if let Wait::For(ns) = wait { ns } else { 0 };
        let wall_ns = if has_batch { self.clock.wall_ns() } else { 0 };
        self.machine.polled(
            &mut self.datapath,
            Poll {
                now,
                wall_ns,
                allowed_ns,
                has_batch,
            },
        );
        Ok(has_batch)
    }

    /// What follows the sending belongs to the last interval.
    #[inline]
    fn next_report_ns(&self) -> u64 {
        if self.machine.phase().is_sending() {
            self.ties.reporter.next_cut()
        } else {
            u64::MAX
        }
    }

    /// Passes full batches of the raw log on, and the tally once a second.
    #[inline]
    fn hand_over(&mut self) {
        let now = self.machine.now();
        let is_interval_over = now >= self.next_report_ns();
        if let Some((log, records)) = self.ties.log.as_mut().zip(self.machine.log().as_mut()) {
            let least = if is_interval_over { 1 } else { raw_log::BATCH };
            if records.len() >= least {
                log.send(records);
            }
        }
        if is_interval_over {
            self.machine
                .hand_over(|tally| self.ties.reporter.cut(tally, now));
        }
    }

    fn working_ns(&self) -> u64 {
        (self.clock.thread_cpu_ns() - self.cpu.cpu_at_start_ns).saturating_sub(self.cpu.idle_ns)
    }

    #[cold]
    fn on_phase_change(&mut self, left: Phase) {
        let now = self.machine.now();
        match left {
            Phase::AwaitingRoom => {
                self.cpu = CpuUse {
                    start_ns: now,
                    cpu_at_start_ns: self.clock.thread_cpu_ns(),
                    ..CpuUse::default()
                };
                // A flood is counted only at its end, so it has one interval.
                let last_cut_ns = if self.is_one_way {
                    now
                } else {
                    self.machine.deadline_ns()
                };
                self.ties.reporter.begin(now, last_cut_ns);
            }
            Phase::Measuring => {
                self.cpu.total_ns = self.working_ns();
                let elapsed_ns = (now - self.cpu.start_ns).max(1);
                self.cpu.busy = (self.cpu.total_ns as f64 / elapsed_ns as f64).min(1.0);
            }
            Phase::Draining => self.cpu.total_ns = self.working_ns(),
            _ => {}
        }
        if left.is_sending() && self.machine.ended() == Ending::Disconnected {
            // The other workers alone would offer less than was asked.
            self.ties.stop.raise();
        }
        if let Some(observer) = &mut self.ties.observed
            && self.machine.phase() == Phase::Lingering
        {
            observer.settle(&mut self.datapath, self.machine.seen());
        }
    }
}
