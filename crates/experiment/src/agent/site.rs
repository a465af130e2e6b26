//! Runs a job here or through an agent.

use std::path::Path;

use shortwire_base::Result;
use shortwire_model::explain::Explain;
use shortwire_model::snapshot::Snapshot;
use shortwire_sys::stop::Stop;

use super::{Agent, Request};
use crate::jobs::{Change, Sampled, Sampling, Scope, Tune, Tuned, Watching, find_interface};

/// Where a job runs: in this process, or through an agent.
pub struct Site<'a>(pub Option<&'a mut Agent>);

impl Site<'_> {
    pub fn snapshot(&mut self, scope: Scope) -> Result<Snapshot> {
        match &mut self.0 {
            Some(agent) => agent.ask(&Request::Snapshot(scope)),
            None => scope.snapshot(),
        }
    }

    pub fn sample(&mut self, sampling: Sampling, stop: &Stop, begun: impl FnOnce()) -> Result<Sampled> {
        let Some(agent) = &mut self.0 else { return sampling.run(stop, begun) };
        agent.ask::<()>(&Request::Sample(sampling))?;
        begun();
        agent.receive(Some(stop))
    }

    pub fn watch(&mut self, watching: Watching, stop: &Stop, begun: impl FnOnce()) -> Result<Explain> {
        let Some(agent) = &mut self.0 else { return watching.run(stop, begun) };
        agent.ask::<()>(&Request::Watch(watching))?;
        begun();
        agent.receive(Some(stop))
    }

    pub fn find_interface(&mut self, ip: std::net::IpAddr) -> Result<String> {
        self.0.as_mut().map_or_else(|| find_interface(ip), |agent| agent.ask(&Request::FindInterface(ip)))
    }

    pub fn tune(&mut self, state_dir: &Path, change: Change) -> Result<Tuned> {
        let tune = Tune { state_dir: state_dir.into(), change };
        match &mut self.0 {
            Some(agent) => agent.ask(&Request::Tune(Box::new(tune))),
            None => tune.run(),
        }
    }
}
