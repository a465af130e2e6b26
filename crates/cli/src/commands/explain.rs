//! `shortwire explain`.

use std::time::Duration;

use shortwire_experiment::errands::{Site, Watching};
use shortwire_experiment::remote;
use shortwire_measure::{Context, Error, Result};
use shortwire_model::Document;
use shortwire_model::units::show_duration;
use shortwire_sys::namespace::Network;
use shortwire_trace::trips::{self, Explainer};

use super::measure::Session;
use crate::Status;
use crate::args::{ExplainArgs, not_zero};
use crate::output::{Output, say};
use crate::stage::Far;

const WATCH_DURATION: Duration = Duration::from_secs(10);

fn round_trips(args: &ExplainArgs) -> Result<Status> {
    if args.place.pid.is_some() || args.place.netns.is_some() {
        return Err(Error::invalid(
            "--pid and --netns need --port. To send from a namespace, use `ip netns exec` or `nsenter`.",
        ));
    }
    if args.ping.sizes.is_some() {
        return Err(Error::invalid("explain takes one --size. `shortwire ping --sizes` sweeps them."));
    }
    let (config, client) = (args.ping.config()?, &args.ping.client);
    trips::check(&config)?;
    let (transport, mut session) =
        (config.common.transport, Session::open(client, std::slice::from_ref(&config), &[])?);
    let ready = session.stage.prepare(client, config)?;
    if ready.target.ip().is_multicast() {
        return Err(Error::invalid("explain needs one host, not a multicast group."));
    }
    let server = match &session.stage.far {
        Far::Lab(lab) if ready.has_socket_server => {
            Some(Network::of_process(lab.server_pid()).doing("open the server's network namespace")?)
        }
        _ => None,
    };
    let mut explainer = Explainer::new(ready.client.config(), ready.target, server, args.detail)?;
    let watching =
        session.stage.host().map(|agent| remote::start_watching(agent, ready.target.port(), transport));
    let mut outcome = session.measure(ready, Some(&mut explainer))?;
    explainer.stop()?;
    let far = watching
        .zip(session.stage.host())
        .map(|(started, agent)| started.and_then(|()| remote::stop_watching(agent)));
    session.stage.finish(&mut outcome.run);
    session.conclude(&mut outcome);
    let (error, conditions) = (outcome.run.error.clone(), outcome.run.conditions.clone());
    let mut document = explainer.into_document(outcome.run);
    match far {
        Some(Ok(far)) => trips::far::join(&mut document, far),
        Some(Err(error)) => {
            document.notes.push(format!("The server's stages are left in the network's: {error}"))
        }
        None => {}
    }
    let notes = document.notes.clone();
    Ok(session.deliver(&Document::Explain(Box::new(document)), &notes, error, &conditions))
}

fn server(args: &ExplainArgs, port: u16) -> Result<Status> {
    let client = &args.ping.client;
    let duration = not_zero(client.duration.unwrap_or(WATCH_DURATION), "--duration")?;
    let timeout = not_zero(client.timeout, "--timeout")?;
    let watching =
        Watching { scope: args.place.scope(), port, transport: client.common.transport(), duration, timeout };
    let output = Output::prepare(&client.output)?;
    let mut far = client.ssh.connect()?;
    let stop = super::stop_on_signals()?;
    let begun = || {
        output
            .progress(&format!("watching port {port} for {} ...", show_duration(duration.as_nanos() as f64)))
    };
    let document = Site(far.as_mut()).watch(watching, &stop, begun)?;
    let (notes, error) = (document.notes.clone(), document.error.clone());
    output.deliver(&Document::Explain(Box::new(document)), &notes)?;
    error.iter().for_each(|error| say(&format!("error: {error}")));
    Ok(if error.is_some() { Status::Failed } else { Status::Done })
}

pub fn run(args: &ExplainArgs) -> Result<Status> {
    args.port.map_or_else(|| round_trips(args), |port| server(args, port))
}
