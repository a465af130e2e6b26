//! What a command can ask of a host, wherever that is.

use std::net::IpAddr;
use std::path::Path;

use shortwire_base::Result;
use shortwire_model::explain::Explain;
use shortwire_model::history::History;
use shortwire_model::snapshot::Snapshot;
use shortwire_monitor::store::{self, Query};
use shortwire_sys::stop::Stop;

use crate::agent::{Agent, Request};
use crate::jobs::{self, Sampled, Sampling, Scope, Tune, TuneAction, Tuned, Watching};

pub trait Host {
    fn snapshot(&mut self, scope: Scope) -> Result<Snapshot>;

    /// `begun` is called once the first sample has been taken.
    fn sample(&mut self, sampling: Sampling, stop: &Stop, begun: &dyn Fn()) -> Result<Sampled>;

    /// `begun` is called once the probes are in place.
    fn watch(&mut self, watching: Watching, stop: &Stop, begun: &dyn Fn()) -> Result<Explain>;

    fn history(&mut self, query: Query) -> Result<History>;

    /// The interface that has `ip`, or else the one that leads to it.
    fn find_interface(&mut self, ip: IpAddr) -> Result<String>;

    fn tune(&mut self, state_dir: &Path, action: TuneAction) -> Result<Tuned>;

    /// Whether the connection to it has ended.
    fn is_lost(&self) -> bool;
}

/// The host that this process runs on.
pub struct Here;

impl Host for Here {
    fn snapshot(&mut self, scope: Scope) -> Result<Snapshot> {
        scope.snapshot()
    }

    fn sample(&mut self, sampling: Sampling, stop: &Stop, begun: &dyn Fn()) -> Result<Sampled> {
        sampling.run(stop, begun)
    }

    fn watch(&mut self, watching: Watching, stop: &Stop, begun: &dyn Fn()) -> Result<Explain> {
        watching.run(stop, begun)
    }

    fn history(&mut self, query: Query) -> Result<History> {
        store::history(&query)
    }

    fn find_interface(&mut self, ip: IpAddr) -> Result<String> {
        jobs::find_interface(ip)
    }

    fn tune(&mut self, state_dir: &Path, action: TuneAction) -> Result<Tuned> {
        Tune {
            state_dir: state_dir.into(),
            action,
        }
        .run()
    }

    fn is_lost(&self) -> bool {
        false
    }
}

impl Host for Agent {
    fn snapshot(&mut self, scope: Scope) -> Result<Snapshot> {
        self.ask(&Request::Snapshot(scope))
    }

    fn sample(&mut self, sampling: Sampling, stop: &Stop, begun: &dyn Fn()) -> Result<Sampled> {
        self.ask::<()>(&Request::Sample(sampling))?;
        begun();
        self.receive(Some(stop))
    }

    fn watch(&mut self, watching: Watching, stop: &Stop, begun: &dyn Fn()) -> Result<Explain> {
        self.ask::<()>(&Request::Watch(watching))?;
        begun();
        self.receive(Some(stop))
    }

    fn history(&mut self, query: Query) -> Result<History> {
        self.ask(&Request::History(query))
    }

    fn find_interface(&mut self, ip: IpAddr) -> Result<String> {
        self.ask(&Request::FindInterface(ip))
    }

    fn tune(&mut self, state_dir: &Path, action: TuneAction) -> Result<Tuned> {
        let tune = Tune {
            state_dir: state_dir.into(),
            action,
        };
        self.ask(&Request::Tune(Box::new(tune)))
    }

    fn is_lost(&self) -> bool {
        self.has_ended()
    }
}
