//! What the `shortwire` command needs beyond the public API. It may change in any release.

use std::net::SocketAddr;

use shortwire_base::{Context, Error, Result};
use shortwire_datapath::{Options, Report, Steer, open};
use shortwire_sys::{cpu, stop::Stop};

use crate::{Handler, Request, Server, WorkerStats};

pub use crate::worker::Worker;

pub const MAX_WORKERS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// To the CPUs that the process may use.
    Allowed,
    To(Vec<usize>),
    None,
}

impl Pinning {
    /// The CPU of each worker. Without a number of `workers` there is one for each CPU; extra ones share CPUs.
    pub fn assign(&self, workers: Option<usize>) -> Result<Vec<Option<usize>>> {
        let allowed = cpu::allowed().doing("read the CPU affinity")?;
        let cpus = if let Self::To(cpus) = self { cpus } else { &allowed };
        if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu) && !cpu::is_usable(**cpu)) {
            return Err(Error::invalid(format!(
                "CPU {cpu} is absent, offline or outside this process's cpuset. `lscpu -e` lists the CPUs."
            )));
        }
        let workers = workers.unwrap_or(cpus.len());
        if !(1..=MAX_WORKERS).contains(&workers) {
            return Err(Error::invalid(format!("there can be 1 to {MAX_WORKERS} workers, not {workers}.")));
        }
        Ok(cpus.iter().cycle().take(workers).map(|&cpu| (*self != Self::None).then_some(cpu)).collect())
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub address: SocketAddr,
    pub workers: Option<usize>,
    pub pinning: Pinning,
    pub steer: Steer,
    pub spin: bool,
    pub max_reply: usize,
    pub options: Options,
    /// Stops the server when raised, and is raised when a worker fails.
    pub stop: Option<Stop>,
}

impl Settings {
    pub fn new(address: SocketAddr) -> Self {
        Self {
            address,
            workers: None,
            pinning: Pinning::Allowed,
            steer: Steer::Hash,
            spin: false,
            max_reply: 0,
            options: Options::default(),
            stop: None,
        }
    }

    /// The CPU of each worker.
    pub fn cpus(&self) -> Result<Vec<Option<usize>>> {
        let mut cpus = self.pinning.assign(self.workers)?;
        if let (None, Some(most)) = (self.workers, open::max_workers(self.address, &self.options)?) {
            cpus.truncate(most);
        }
        Ok(cpus)
    }
}

pub fn start<H: Handler>(settings: &Settings, make_handler: impl FnMut(usize) -> H) -> Result<Server> {
    Server::start(settings, make_handler)
}

/// When the worker fetched the request's batch, on `CLOCK_MONOTONIC`.
#[inline]
pub fn received_ns(request: &Request<'_>) -> u64 {
    request.received_ns
}

/// A worker's counts in full.
#[derive(Clone, Debug, Default)]
pub struct Details {
    pub cpu: Option<usize>,
    pub requests: u64,
    pub request_bytes: u64,
    /// Replies that the handler gave, whether or not they left.
    pub answered: u64,
    pub declined: shortwire_datapath::Reasons,
    pub cpu_ns: Option<u64>,
    pub report: Report,
}

pub fn details(stats: WorkerStats) -> Details {
    stats.0
}
