//! `ping` and `load`.

mod collector;
mod config;
mod diagnosis;
mod exchange;
mod observer;
mod outcome;
mod plan;
mod schedule;
mod worker;

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::SystemTime;

use shortwire_datapath::{Context, Error, ErrorKind, Result, open};
use shortwire_model::condition::Condition;
use shortwire_model::run::{Ending, Interval};
use shortwire_sys::{clock, cpu, limits, stop::Stop};

pub use collector::Samples;
pub use config::{Config, Mode};
pub use observer::{Observer, Trip};
pub use outcome::Outcome;
pub use plan::DEFAULT_SIZE;

use crate::egress::Egress;
use crate::tally::Tally;
use collector::{Collector, Courier};
use observer::Observed;
use plan::{AnyProtocol, Plan, with_protocol};
use worker::{Account, Shared, Worker};

/// A run that has been checked, as far as it can be without its target.
pub struct Client {
    plan: Plan,
}

impl Client {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self { plan: Plan::new(config)? })
    }

    pub fn config(&self) -> &Config {
        &self.plan.config
    }

    /// The CPU of each worker.
    pub fn cpus(&self) -> &[Option<usize>] {
        &self.plan.cpus
    }

    /// Refuses a condition on a kind of answer that this protocol never gives: it could only ever be 0.
    pub fn check_condition(&self, condition: &Condition) -> Result<()> {
        let kinds = self.plan.shape.answer_kinds;
        match condition.metric.path()[..] {
            ["answers", kind] if !kinds.is_empty() && !kinds.contains(&kind) => Err(Error::invalid(format!(
                "{kind:?} is no kind of answer. Choose from {}.",
                kinds.join(", ")
            ))),
            _ => Ok(()),
        }
    }

    /// Checks what depends on the target. [`Self::run`] does so too, but a caller may want to know first.
    pub fn check_target(&self, target: SocketAddr) -> Result<()> {
        self.plan.check_target(target)
    }

    /// Measures `target` until the run ends or `stop` is raised, and shows each interval to `observe`.
    pub fn run(
        self,
        target: SocketAddr,
        stop: &Stop,
        observe: impl FnMut(&Interval, &Samples<'_>),
    ) -> Result<Outcome> {
        self.run_observed(target, stop, None, observe)
    }

    /// As [`Self::run`]. The observer is for a ping, which has one request in flight.
    pub fn run_observed(
        mut self,
        target: SocketAddr,
        stop: &Stop,
        observer: Option<&mut dyn Observer>,
        observe: impl FnMut(&Interval, &Samples<'_>),
    ) -> Result<Outcome> {
        self.plan.check_target(target)?;
        limits::raise_descriptor_limit();
        let egress = Egress::find(target, self.plan.options.interface.as_deref());
        if let Some(egress) =
            egress.as_ref().filter(|_| self.plan.gso_is_automatic() && self.plan.options.batch > 1)
        {
            self.plan.options.gso = !egress.keeps_trains_whole() && !egress.splits_trains_in_qdisc();
        }
        let (plan, started) = (&self.plan, SystemTime::now());
        match run_workers(plan, target, stop, observer, observe) {
            Ok((accounts, tally)) => {
                Ok(Outcome::new(plan, target, started, &accounts, tally, egress.as_ref()))
            }
            Err(Error { kind: ErrorKind::Unreachable, message }) => {
                let mut outcome = Outcome::new(plan, target, started, &[], Tally::new(&plan.shape), None);
                (outcome.run.ended, outcome.run.error, outcome.run.notes) =
                    (Ending::NoAnswer, Some(message), Vec::new());
                Ok(outcome)
            }
            Err(error) => Err(error),
        }
    }
}

/// Lets the workers start at one moment, and only if all of them could open their flows.
struct Gate {
    ready: Sender<()>,
    start: Receiver<u64>,
}

fn work(
    shared: &Shared<'_>,
    index: usize,
    target: SocketAddr,
    courier: Courier,
    gate: Gate,
    observer: Option<&mut dyn Observer>,
) -> Result<Option<Account>> {
    let plan = shared.plan;
    if let Some(cpu) = plan.cpus[index] {
        cpu::pin(cpu).doing(format_args!("pin worker {index} to CPU {cpu}"))?;
    }
    clock::sharpen_timers().doing("turn off timer slack")?;
    let datapath = open::connect(&plan.flows_of(index, target), &plan.options, shared.stop)?;
    let observed = observer.map(|observer| Observed::new(observer, &datapath)).transpose()?;
    with_protocol!(plan.protocol(), protocol => {
        let worker = Worker::new(shared, index, datapath, protocol, courier, observed);
        let Gate { ready, start } = gate;
        let _ = ready.send(());
        drop(ready);
        // One worker's failure ends the run for all.
        start.recv().ok().map(|began| worker.run(began).inspect_err(|_| shared.stop.raise())).transpose()
    })
}

fn run_workers(
    plan: &Plan,
    target: SocketAddr,
    stop: &Stop,
    mut observer: Option<&mut dyn Observer>,
    observe: impl FnMut(&Interval, &Samples<'_>),
) -> Result<(Vec<Account>, Tally)> {
    let shared = Shared { plan, stop, answered: AtomicBool::new(false) };
    let (collector, couriers) = Collector::new(plan.cpus.len(), &plan.shape);
    thread::scope(|scope| {
        let (ready, readiness) = channel();
        let (mut starters, mut workers) = (Vec::new(), Vec::new());
        for (index, courier) in couriers.into_iter().enumerate() {
            let (starter, start) = channel();
            let (shared, gate) = (&shared, Gate { ready: ready.clone(), start });
            let observer = observer.take();
            let thread = thread::Builder::new().name(format!("sw-client-{index}"));
            workers.push(
                thread
                    .spawn_scoped(scope, move || work(shared, index, target, courier, gate, observer))
                    .doing("start a worker thread")?,
            );
            starters.push(starter);
        }
        drop(ready);
        if readiness.iter().count() == workers.len() {
            let began = clock::now_ns();
            starters.iter().for_each(|starter| _ = starter.send(began));
        }
        drop(starters);
        let tally = collector.run(&plan.shape, observe);
        let join = |worker: thread::ScopedJoinHandle<'_, _>| {
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        let accounts: Vec<Option<Account>> = workers.into_iter().map(join).collect::<Result<_>>()?;
        Ok((accounts.into_iter().flatten().collect(), tally))
    })
}
