//! `ping` and `load`.

mod background;
mod checks;
mod collector;
mod config;
mod failure;
mod machine;
mod merge;
mod notes;
mod observer;
mod outcome;
mod plan;
mod raw_log;
mod sources;
mod stalls;
mod threads;
mod timeline;
mod worker;
mod workload;

use std::net::SocketAddr;
use std::time::SystemTime;

use shortwire_base::{Error, ErrorKind, Result};
use shortwire_model::condition::Metric;
use shortwire_model::run::{Ending, Interval};
use shortwire_sys::{limits, stop::Stop};

pub use checks::check_pacing;
pub use collector::Samples;
pub use config::{Background, Config, Exchange, Mode};
pub use observer::{Observer, Trip};
pub use outcome::Outcome;
pub use threads::Hooks;

use crate::egress::Egress;
use crate::tally::Tally;
use plan::Plan;
use threads::Finished;

/// A run that has been checked, as far as it can be without its target.
pub struct Client {
    plan: Plan,
}

impl Client {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            plan: Plan::new(config)?,
        })
    }

    pub fn config(&self) -> &Config {
        &self.plan.config
    }

    /// The CPU of each worker.
    pub fn cpus(&self) -> &[Option<usize>] {
        &self.plan.cpus
    }

    /// Refuses a kind of answer that this protocol never gives: it could only ever be 0.
    pub fn check_metric(&self, metric: &Metric) -> Result<()> {
        let kinds = self.plan.shape.answer_kinds;
        match metric.answer_kind() {
            Some(kind) if !kinds.is_empty() && !kinds.contains(&kind) => {
                Err(Error::invalid(format!(
                    "{kind:?} is no kind of answer. Choose from {}.",
                    kinds.join(", ")
                )))
            }
            _ => Ok(()),
        }
    }

    /// Checks what depends on the target. [`Self::run`] does so too, but a caller may want to know
    /// first.
    pub fn check_target(&self, target: SocketAddr) -> Result<()> {
        self.plan.check_target(target)
    }

    /// Measures `target` until the run ends or `stop` is raised, and shows each interval to
    /// `observe`.
    pub fn run(
        self,
        target: SocketAddr,
        stop: &Stop,
        observe: impl FnMut(&Interval, &Samples<'_>),
    ) -> Result<Outcome> {
        self.run_with(target, stop, Hooks::default(), observe)
    }

    pub fn run_with(
        mut self,
        target: SocketAddr,
        stop: &Stop,
        hooks: Hooks<'_>,
        observe: impl FnMut(&Interval, &Samples<'_>),
    ) -> Result<Outcome> {
        self.plan.check_target(target)?;
        limits::raise_descriptor_limit();
        let egress = Egress::find(target, self.plan.options.interface.as_deref());
        if let Some(egress) = &egress
            && self.plan.gso_is_automatic()
            && self.plan.options.batch > 1
        {
            self.plan.options.gso =
                !egress.keeps_trains_whole() && !egress.splits_trains_in_qdisc();
        }
        let plan = &self.plan;
        sources::check_are_local(plan)?;
        let started = SystemTime::now();
        let mut source_probes = 0;
        let finished = sources::probe(plan, target, stop).and_then(|sent| {
            source_probes = sent;
            threads::run(plan, target, stop, hooks, observe)
        });
        match finished.map_err(|error| sources::explain(error, plan, target, stop)) {
            Ok(Finished {
                accounts,
                tally,
                probes,
                timeline,
                background,
                side_error,
            }) => {
                let mut outcome =
                    Outcome::new(plan, target, started, &accounts, tally, egress.as_ref());
                let run = &mut outcome.run;
                run.timeline = timeline;
                run.setup.probes = source_probes + probes;
                run.background = background;
                if let Some(error) = side_error {
                    run.error.get_or_insert(error.to_string());
                }
                Ok(outcome)
            }
            Err(error) if error.kind == ErrorKind::Unreachable => {
                let mut outcome =
                    Outcome::new(plan, target, started, &[], Tally::new(&plan.shape), None);
                outcome.run.ended = Ending::NoAnswer;
                outcome.run.error = Some(error.to_string());
                outcome.run.notes.clear();
                Ok(outcome)
            }
            Err(error) => Err(error),
        }
    }
}
