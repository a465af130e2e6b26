//! A run with the probes of `explain` around it.

use shortwire_experiment::remote;
use shortwire_measure::client::{Config, Hooks, Outcome};
use shortwire_measure::{Context, Error, Result};
use shortwire_model::explain::Explain;
use shortwire_model::run::Run;
use shortwire_sys::{namespace::Network, stop::Stop};
use shortwire_trace::trips::{self, Explainer};

use super::{Far, Ready, Stage};
use crate::args::ClientArgs;

/// The probes of both ends, around one run.
pub struct Probing {
    pub explainer: Explainer,
    /// Set with `--ssh`: the far host's stages once it has ended, or why there are none.
    far: Option<Result<Explain>>,
}

impl Probing {
    pub fn begin(stage: &mut Stage, ready: &Ready, is_detailed: bool) -> Result<Self> {
        if ready.target.ip().is_multicast() {
            return Err(Error::invalid("explain needs one host, not a multicast group."));
        }
        let server = match &stage.far {
            Far::Lab(lab) if ready.has_socket_server => {
                Some(Network::of_process(lab.server_pid()).doing("open the server's network namespace")?)
            }
            _ => None,
        };
        let config = ready.client.config();
        let explainer = Explainer::new(config, ready.target, server, is_detailed)?;
        let far = stage.host().map(|agent| {
            remote::start_watching(agent, ready.target.port(), config.common.transport)
                .map(|()| Explain::default())
        });
        Ok(Self { explainer, far })
    }

    /// Also stops the server.
    pub fn end(&mut self, stage: &mut Stage, measured: Result<Outcome>) -> Result<Outcome> {
        let stopped = self.explainer.stop();
        if let Some((far @ Ok(_), agent)) = self.far.as_mut().zip(stage.host()) {
            *far = remote::stop_watching(agent);
        }
        let mut outcome = stopped.and(measured)?;
        stage.finish(&mut outcome.run);
        Ok(outcome)
    }

    pub fn into_document(self, run: Run) -> Explain {
        let mut document = self.explainer.into_document(run);
        match self.far {
            Some(Ok(far)) => trips::far::join(&mut document, far),
            Some(Err(error)) => {
                document.notes.push(format!("The server's stages are left in the network's: {error}"))
            }
            None => {}
        }
        document
    }
}

/// One run among several, with no output of its own.
pub fn explain(
    stage: &mut Stage,
    args: &ClientArgs,
    config: Config,
    is_detailed: bool,
    stop: &Stop,
) -> Result<(Outcome, Explain)> {
    let ready = stage.prepare(args, config)?;
    let mut probing = Probing::begin(stage, &ready, is_detailed)?;
    let measured = stage.measure(
        ready,
        stop,
        Hooks { observer: Some(&mut probing.explainer), ..Hooks::default() },
        |_, _| {},
    );
    let outcome = probing.end(stage, measured)?;
    let document = probing.into_document(outcome.run.clone());
    Ok((outcome, document))
}
