//! A run with the probes of `explain` around it.

use shortwire_base::{Context, Error, Result};
use shortwire_measure::client::{Hooks, Outcome};
use shortwire_model::explain::Explain;
use shortwire_model::run::Run;
use shortwire_remote::server as far_server;
use shortwire_sys::{namespace::Network, stop::Stop};
use shortwire_trace::trips::{self, Explainer};

use super::{Far, Ready, RunSpec, Topology};

/// The probes of both ends, around one run.
pub struct Probing {
    pub explainer: Explainer,
    /// The far host's stages, which are empty until the run has ended, or why there are none.
    /// `None` without a far host.
    far: Option<Result<Explain>>,
}

impl Probing {
    pub fn begin(topology: &mut Topology, ready: &Ready, is_detailed: bool) -> Result<Self> {
        if ready.target.ip().is_multicast() {
            return Err(Error::invalid(
                "explain needs one host, not a multicast group.",
            ));
        }
        let server = match &topology.far {
            Far::Lab(lab) if ready.has_socket_server => Some(
                Network::of_process(lab.server_pid())
                    .doing("open the server's network namespace")?,
            ),
            _ => None,
        };
        let config = ready.client.config();
        let explainer = Explainer::new(config, ready.target, server, is_detailed)?;
        let far = topology.remote_agent().map(|agent| {
            far_server::start_watching(agent, ready.target.port(), config.common.transport)
                .map(|()| Explain::default())
        });
        Ok(Self { explainer, far })
    }

    /// Also stops the server.
    pub fn end(&mut self, topology: &mut Topology, measured: Result<Outcome>) -> Result<Outcome> {
        let stopped = self.explainer.stop();
        if matches!(self.far, Some(Ok(_)))
            && let Some(agent) = topology.remote_agent()
        {
            self.far = Some(far_server::stop_watching(agent));
        }
        let mut outcome = stopped.and(measured)?;
        topology.finish(&mut outcome.run);
        Ok(outcome)
    }

    pub fn into_document(self, run: Run) -> Explain {
        let mut document = self.explainer.into_document(run);
        match self.far {
            Some(Ok(far)) => trips::far::join(&mut document, far),
            Some(Err(error)) => document.notes.push(format!(
                "The server's stages are left in the network's: {error}"
            )),
            None => {}
        }
        document
    }
}

impl Topology {
    /// One probed run among several, with no output of its own.
    pub fn explain(
        &mut self,
        spec: &RunSpec,
        is_detailed: bool,
        stop: &Stop,
    ) -> Result<(Outcome, Explain)> {
        let ready = self.prepare(spec)?;
        let mut probing = Probing::begin(self, &ready, is_detailed)?;
        let hooks = Hooks {
            observer: Some(&mut probing.explainer),
            ..Hooks::default()
        };
        let measured = self.measure(ready, stop, hooks, |_, _| {});
        let outcome = probing.end(self, measured)?;
        let document = probing.into_document(outcome.run.clone());
        Ok((outcome, document))
    }
}
