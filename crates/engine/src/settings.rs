//! What a builder has gathered.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use shortwire_base::{Context, Error, Result};
use shortwire_datapath::{Options, Steer, open};
use shortwire_sys::cpu;

const MAX_WORKERS: usize = 4096;

#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// To the CPUs that the process may use.
    Allowed,
    To(Vec<usize>),
    None,
}

impl Pinning {
    /// The CPU of each worker. Without a number of `workers` there is one for each CPU; extra ones
    /// share CPUs.
    pub fn assign(&self, workers: Option<usize>) -> Result<Vec<Option<usize>>> {
        let allowed = cpu::allowed().doing("read the CPU affinity")?;
        let cpus = if let Self::To(cpus) = self {
            cpus
        } else {
            &allowed
        };
        if let Some(cpu) = cpus
            .iter()
            .find(|cpu| !allowed.contains(cpu) && !cpu::is_usable(**cpu))
        {
            return Err(Error::invalid(format!(
                "CPU {cpu} is absent, offline or outside this process's cpuset. `lscpu -e` lists \
                 the CPUs."
            )));
        }
        let workers = workers.unwrap_or(cpus.len());
        if !(1..=MAX_WORKERS).contains(&workers) {
            return Err(Error::invalid(format!(
                "there can be 1 to {MAX_WORKERS} workers, not {workers}."
            )));
        }
        Ok(cpus
            .iter()
            .cycle()
            .take(workers)
            .map(|&cpu| (*self != Self::None).then_some(cpu))
            .collect())
    }
}

#[derive(Clone)]
pub struct OnExit(pub Arc<dyn Fn() + Send + Sync>);

impl fmt::Debug for OnExit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("OnExit(..)")
    }
}

// It is only ever called, so a panic can't leave it half changed for the builder's owner.
impl std::panic::UnwindSafe for OnExit {}
impl std::panic::RefUnwindSafe for OnExit {}

#[derive(Clone, Debug)]
pub struct Settings {
    pub address: SocketAddr,
    pub workers: Option<usize>,
    pub pinning: Pinning,
    pub steer: Steer,
    pub spin: bool,
    pub max_reply: usize,
    pub options: Options,
    pub on_exit: Option<OnExit>,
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
            on_exit: None,
        }
    }

    /// The CPU of each worker.
    pub fn cpus(&self) -> Result<Vec<Option<usize>>> {
        let mut cpus = self.pinning.assign(self.workers)?;
        let most = open::max_workers(self.address, &self.options)?;
        if self.workers.is_none()
            && let Some(most) = most
        {
            cpus.truncate(most);
        }
        Ok(cpus)
    }
}
