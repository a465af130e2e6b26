//! The threads of a run: its workers, and beside them the bulk traffic and the raw log's writer.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope, ScopedJoinHandle};

use shortwire_base::{Context, Error, Result};
use shortwire_datapath::open::{self, AnyRequester, ClientOpener, Clients, Load};
use shortwire_model::run::{Background, Interval, Moment};
use shortwire_protocols::{Codec, WithCodec};
use shortwire_sys::{clock, cpu, stop::Stop};

use super::collector::{Collector, Reporter, Samples};
use super::machine::Account;
use super::observer::{Observed, Observer};
use super::plan::Plan;
use super::worker::{SystemClock, Ties, Worker};
use super::{background, raw_log};
use crate::tally::Tally;

/// What a caller can attach to a run.
#[derive(Default)]
pub struct Hooks<'a> {
    /// For a ping, which has one request in flight.
    pub observer: Option<&'a mut dyn Observer>,
    pub raw_log: Option<Box<dyn Write + Send>>,
    /// Called once every flow is open. The run starts when it returns, unless that is with an
    /// error.
    pub start: Option<&'a mut dyn FnMut() -> Result<()>>,
}

pub struct Finished {
    pub accounts: Vec<Account>,
    pub tally: Tally,
    pub probes: u64,
    pub timeline: Vec<Moment>,
    pub background: Option<Background>,
    /// A failure of the bulk traffic or the raw log. It ended the run, whose figures still stand.
    pub side_error: Option<Error>,
}

/// Lets the workers start at one moment, and only if all of them could open their flows.
struct Gate {
    ready: Sender<()>,
    start: Receiver<u64>,
}

impl Gate {
    fn pass(self) -> Option<u64> {
        let _ = self.ready.send(());
        drop(self.ready);
        self.start.recv().ok()
    }
}

/// What all threads of a run share.
#[derive(Clone, Copy)]
struct Shared<'a> {
    plan: &'a Plan,
    stop: &'a Stop,
    any_answered: &'a AtomicBool,
}

/// What one worker gets to itself.
struct Assignment<'a> {
    index: usize,
    opener: ClientOpener,
    gate: Gate,
    reporter: Reporter,
    log: Option<raw_log::Feed>,
    observer: Option<&'a mut dyn Observer>,
}

/// A worker that only lacks its codec.
struct Connected<'a> {
    plan: &'a Plan,
    index: usize,
    gate: Gate,
    datapath: AnyRequester,
    ties: Ties<'a>,
}

impl WithCodec for Connected<'_> {
    /// `None` if the run was called off before it started.
    type Output = Result<Option<Account>>;

    fn call<C: Codec>(self, codec: C) -> Self::Output {
        let stop = self.ties.stop;
        let clock = SystemClock {
            has_stamps: self.plan.options.timestamps,
        };
        let worker = Worker::prepare(
            self.plan.workload(self.index),
            self.datapath,
            codec,
            clock,
            self.ties,
        )?;
        let Some(began) = self.gate.pass() else {
            return Ok(None);
        };
        // One worker's failure ends the run for all.
        worker.run(began).map(Some).inspect_err(|_| stop.raise())
    }
}

fn work(shared: Shared<'_>, assignment: Assignment<'_>) -> Result<Option<Account>> {
    let Shared {
        plan,
        stop,
        any_answered,
    } = shared;
    let Assignment {
        index,
        opener,
        gate,
        reporter,
        log,
        observer,
    } = assignment;
    if let Some(cpu) = plan.cpus[index] {
        cpu::pin(cpu).doing(format_args!("pin worker {index} to CPU {cpu}"))?;
    }
    clock::sharpen_timers().doing("turn off timer slack")?;
    let datapath = opener()?;
    let observed = match observer {
        Some(observer) => Some(Observed::new(observer, &datapath)?),
        None => None,
    };
    let ties = Ties {
        stop,
        any_answered,
        reporter,
        observed,
        log,
    };
    let connected = Connected {
        plan,
        index,
        gate,
        datapath,
        ties,
    };
    plan.config
        .protocol
        .with_codec(plan.codec_context(), connected)
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: String,
    job: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    thread::Builder::new()
        .name(name)
        .spawn_scoped(scope, job)
        .doing("start a thread")
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Ends the bulk traffic however the run ends.
struct Finisher<'a>(&'a AtomicBool);

impl Drop for Finisher<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The workers' threads, each waiting at its gate.
struct Workers<'scope> {
    threads: Vec<ScopedJoinHandle<'scope, Result<Option<Account>>>>,
    starters: Vec<Sender<u64>>,
    /// False if one could not open its flows.
    are_ready: bool,
}

fn spawn_workers<'scope>(
    scope: &'scope Scope<'scope, '_>,
    shared: Shared<'scope>,
    openers: Vec<ClientOpener>,
    reporters: Vec<Reporter>,
    feeds: Vec<raw_log::Feed>,
    mut observer: Option<&'scope mut dyn Observer>,
) -> Result<Workers<'scope>> {
    let (ready, readiness) = channel();
    let mut feeds = feeds.into_iter();
    let mut starters = Vec::new();
    let mut threads = Vec::new();
    for (index, (opener, reporter)) in openers.into_iter().zip(reporters).enumerate() {
        let (starter, start) = channel();
        let gate = Gate {
            ready: ready.clone(),
            start,
        };
        let assignment = Assignment {
            index,
            opener,
            gate,
            reporter,
            log: feeds.next(),
            observer: observer.take(),
        };
        threads.push(spawn(scope, format!("sw-client-{index}"), move || {
            work(shared, assignment)
        })?);
        starters.push(starter);
    }
    drop(ready);
    let are_ready = readiness.iter().count() == threads.len();
    Ok(Workers {
        threads,
        starters,
        are_ready,
    })
}

fn log_failure(written: io::Result<()>) -> Option<Error> {
    // A reader that has gone away, such as `head`, has all that it wanted.
    let cause = written
        .err()
        .filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe)?;
    Some(Error::cannot("write the raw log", &cause, ""))
}

fn connect(plan: &Plan, target: SocketAddr, stop: &Stop) -> Result<Clients> {
    let flows_of = |worker| plan.flows_of(worker, target);
    let workers: Vec<_> = (0..plan.cpus.len()).map(flows_of).collect::<Result<_>>()?;
    let load = Load {
        workers: &workers,
        ports_per_flow: plan.ports_per_flow,
        probe: &plan.probes(),
    };
    open::connect(&load, &plan.options, stop)
}

pub fn run(
    plan: &Plan,
    target: SocketAddr,
    stop: &Stop,
    hooks: Hooks<'_>,
    observe: impl FnMut(&Interval, &Samples<'_>),
) -> Result<Finished> {
    let shared = Shared {
        plan,
        stop,
        any_answered: &AtomicBool::new(false),
    };
    let Clients { openers, probes } = connect(plan, target, stop)?;
    let is_done = &AtomicBool::new(false);
    let (collector, reporters) = Collector::new(plan.cpus.len(), &plan.shape);
    let bulk = match plan.config.background {
        Some(wanted) => Some(background::Sender::connect(
            plan,
            wanted.to.unwrap_or(target),
        )?),
        None => None,
    };
    thread::scope(|scope| {
        let finisher = Finisher(is_done);
        let mut feeds = Vec::new();
        let mut logger = None;
        if let Some(out) = hooks.raw_log {
            let writer;
            (writer, feeds) = raw_log::Writer::new(plan.cpus.len());
            let write = move || writer.run(plan, out).inspect_err(|_| stop.raise());
            logger = Some(spawn(scope, "sw-log".into(), write)?);
        }
        let observer = hooks.observer.map(|observer| observer as &mut dyn Observer);
        let workers = spawn_workers(scope, shared, openers, reporters, feeds, observer)?;

        let mut bulk_thread = None;
        if workers.are_ready {
            if let Some(start) = hooks.start {
                start()?;
            }
            if let Some(bulk) = bulk {
                let send = move || bulk.run(plan, is_done).inspect_err(|_| stop.raise());
                bulk_thread = Some(spawn(scope, "sw-bulk".into(), send)?);
            }
            let began = clock::now_ns();
            for starter in &workers.starters {
                let _ = starter.send(began);
            }
        }
        drop(workers.starters);
        let (tally, timeline) = collector.run(&plan.shape, observe);
        drop(finisher);

        let mut accounts = Vec::new();
        for thread in workers.threads {
            accounts.extend(join(thread)?);
        }
        let mut side_error = logger.map(join).and_then(log_failure);
        let mut background = None;
        match bulk_thread.map(join) {
            Some(Ok(sent)) => background = Some(sent),
            Some(Err(error)) => side_error = Some(error),
            None => {}
        }
        Ok(Finished {
            accounts,
            tally,
            probes,
            timeline,
            background,
            side_error,
        })
    })
}
