//! `shortwire explain`.

use std::time::Duration;

use shortwire_experiment::errands::{Site, Watching};
use shortwire_experiment::remote;
use shortwire_measure::client::{Config, Hooks, Outcome};
use shortwire_measure::{Context, Error, Result};
use shortwire_model::Document;
use shortwire_model::explain::Explain;
use shortwire_model::run::Run;
use shortwire_model::units::show_duration;
use shortwire_sys::{namespace::Network, stop::Stop};
use shortwire_trace::trips::{self, Explainer};

use super::measure::Session;
use crate::Status;
use crate::args::{ClientArgs, ExplainArgs};
use crate::output::Output;
use crate::stage::{Far, Ready, Stage};

const WATCH_DURATION: Duration = Duration::from_secs(10);

/// The probes of both ends, around one run.
struct Probing {
    explainer: Explainer,
    /// Set with `--ssh`: the far host's stages once it has ended, or why there are none.
    far: Option<Result<Explain>>,
}

impl Probing {
    fn begin(stage: &mut Stage, ready: &Ready, is_detailed: bool) -> Result<Self> {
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
    fn end(&mut self, stage: &mut Stage, measured: Result<Outcome>) -> Result<Outcome> {
        let stopped = self.explainer.stop();
        if let Some((far @ Ok(_), agent)) = self.far.as_mut().zip(stage.host()) {
            *far = remote::stop_watching(agent);
        }
        let mut outcome = stopped.and(measured)?;
        stage.finish(&mut outcome.run);
        Ok(outcome)
    }

    fn into_document(self, run: Run) -> Explain {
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
pub fn quietly(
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

fn round_trips(args: &ExplainArgs) -> Result<Status> {
    if args.ping.sizes.is_some() {
        return Err(Error::invalid("explain takes one --size. `shortwire ping --sizes` sweeps them."));
    }
    let (config, client) = (args.ping.config()?, &args.ping.client);
    trips::check(&config)?;
    let mut session = Session::open(client, std::slice::from_ref(&config), &[])?;
    let ready = session.stage.prepare(client, config)?;
    let mut probing = Probing::begin(&mut session.stage, &ready, args.detail)?;
    let measured = session.measure(ready, Some(&mut probing.explainer));
    let mut outcome = probing.end(&mut session.stage, measured)?;
    session.conclude(&mut outcome);
    let (error, conditions) = (outcome.run.error.clone(), outcome.run.conditions.clone());
    let document = probing.into_document(outcome.run);
    let notes = document.notes.clone();
    Ok(session.deliver(&Document::Explain(Box::new(document)), &notes, error, &conditions))
}

fn server(client: &ClientArgs, watching: Watching) -> Result<Status> {
    let (output, mut far) = (Output::prepare(&client.output)?, client.ssh.connect()?);
    let line = format!(
        "watching port {} for {} ...",
        watching.port,
        show_duration(watching.duration.as_nanos() as f64)
    );
    let document =
        Site(far.as_mut()).watch(watching, &super::stop_on_signals()?, || output.progress(&line))?;
    let (notes, error) = (document.notes.clone(), document.error.clone());
    output.deliver(&Document::Explain(Box::new(document)), &notes)?;
    error.map_or(Ok(Status::Done), |error| Err(Error::failed(error)))
}

pub fn run(args: &ExplainArgs) -> Result<Status> {
    args.watching(WATCH_DURATION)?
        .map_or_else(|| round_trips(args), |watching| server(&args.ping.client, watching))
}
