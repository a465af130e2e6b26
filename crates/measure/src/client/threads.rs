//! The threads of a run: its workers, and beside them the bulk traffic and the raw log's writer.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope, ScopedJoinHandle};

use shortwire_base::{Context, Error, Result};
use shortwire_datapath::open;
use shortwire_model::run::{Background, Interval, Moment};
use shortwire_sys::{clock, cpu, stop::Stop};

use super::collector::{Collector, Courier};
use super::content::{AnyProtocol, with_protocol};
use super::flood::Flood;
use super::observer::Observed;
use super::plan::Plan;
use super::worker::{Account, Shared, Worker};
use super::{Hooks, Observer, Samples, background, raw_log};
use crate::tally::Tally;

pub struct Finished {
    pub accounts: Vec<Account>,
    pub tally: Tally,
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

/// What one worker gets to itself.
struct Kit<'a> {
    index: usize,
    gate: Gate,
    courier: Courier,
    log: Option<raw_log::Feed>,
    observer: Option<&'a mut dyn Observer>,
}

fn work(
    shared: &Shared<'_>,
    target: SocketAddr,
    Kit { index, gate, courier, log, observer }: Kit<'_>,
) -> Result<Option<Account>> {
    let plan = shared.plan;
    if let Some(cpu) = plan.cpus[index] {
        cpu::pin(cpu).doing(format_args!("pin worker {index} to CPU {cpu}"))?;
    }
    clock::sharpen_timers().doing("turn off timer slack")?;
    let datapath = open::connect(&plan.flows_of(index, target), &plan.options, shared.stop)?;
    let account = if plan.config.one_way {
        let mut flood = Flood::new(shared, index, datapath);
        let census = flood.greet()?;
        gate.pass().map(|began| flood.run(began, census, courier))
    } else {
        let observed = observer.map(|observer| Observed::new(observer, &datapath)).transpose()?;
        with_protocol!(plan.protocol(), protocol => {
            let worker = Worker::new(shared, index, datapath, protocol, courier, observed, log);
            gate.pass().map(|began| worker.run(began))
        })
    };
    // One worker's failure ends the run for all.
    account.transpose().inspect_err(|_| shared.stop.raise())
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: String,
    job: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    thread::Builder::new().name(name).spawn_scoped(scope, job).doing("start a thread")
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Ends the bulk traffic however the run ends.
struct Finisher<'a>(&'a AtomicBool);

impl Drop for Finisher<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub fn run(
    plan: &Plan,
    target: SocketAddr,
    stop: &Stop,
    mut hooks: Hooks<'_>,
    observe: impl FnMut(&Interval, &Samples<'_>),
) -> Result<Finished> {
    let (shared, is_done) =
        (&Shared { plan, stop, answered: AtomicBool::new(false) }, &AtomicBool::new(false));
    let (collector, couriers) = Collector::new(plan.cpus.len(), &plan.shape);
    let bulk = plan
        .config
        .background
        .map(|bulk| Ok((background::Sender::connect(plan, bulk.to.unwrap_or(target))?, bulk.bits_per_s)))
        .transpose()?;
    thread::scope(|scope| {
        let finisher = Finisher(is_done);
        let (mut feeds, mut logger) = (Vec::new(), None);
        if let Some(out) = hooks.raw_log {
            let writer;
            (writer, feeds) = raw_log::Writer::new(plan.cpus.len());
            logger = Some(spawn(scope, "sw-log".into(), move || {
                writer.run(plan, out).inspect_err(|_| stop.raise())
            })?);
        }
        let ((ready, readiness), mut feeds) = (channel(), feeds.into_iter());
        let (mut starters, mut workers) = (Vec::new(), Vec::new());
        for (index, courier) in couriers.into_iter().enumerate() {
            let (starter, start) = channel();
            let kit = Kit {
                index,
                gate: Gate { ready: ready.clone(), start },
                courier,
                log: feeds.next(),
                observer: hooks.observer.take(),
            };
            workers.push(spawn(scope, format!("sw-client-{index}"), move || work(shared, target, kit))?);
            starters.push(starter);
        }
        drop(ready);
        let mut sender = None;
        if readiness.iter().count() == workers.len() {
            hooks.start.map_or(Ok(()), |start| start())?;
            if let Some((bulk, bits_per_s)) = bulk {
                sender = Some(spawn(scope, "sw-bulk".into(), move || {
                    bulk.run(plan, bits_per_s, is_done).inspect_err(|_| stop.raise())
                })?);
            }
            let began = clock::now_ns();
            starters.iter().for_each(|starter| _ = starter.send(began));
        }
        drop(starters);
        let (tally, timeline) = collector.run(&plan.shape, observe);
        drop(finisher);
        let accounts: Vec<Option<Account>> = workers.into_iter().map(join).collect::<Result<_>>()?;
        // A reader that has gone away, such as `head`, has all that it wanted.
        let logged = logger
            .and_then(|logger| join(logger).err())
            .filter(|error| error.kind() != std::io::ErrorKind::BrokenPipe);
        let (background, side_error) = match sender.map(join).transpose() {
            Ok(background) => {
                (background, logged.map(|cause| Error::cannot("write the raw log", &cause, "")))
            }
            Err(error) => (None, Some(error)),
        };
        Ok(Finished {
            accounts: accounts.into_iter().flatten().collect(),
            tally,
            timeline,
            background,
            side_error,
        })
    })
}
