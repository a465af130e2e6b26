//! `shortwire explain`.

use std::time::Duration;

use shortwire_measure::{Error, Result};
use shortwire_model::Document;
use shortwire_model::units::show_duration;
use shortwire_trace::port::{self, Watch};
use shortwire_trace::trips::{self, Explainer};

use super::measure::Session;
use crate::Status;
use crate::args::{ExplainArgs, not_zero};
use crate::output::{Output, say};

const WATCH_DURATION: Duration = Duration::from_secs(10);

fn round_trips(args: &ExplainArgs) -> Result<Status> {
    if args.place.pid.is_some() || args.place.netns.is_some() {
        return Err(Error::invalid(
            "--pid and --netns need --port. To send from a namespace, use `ip netns exec` or `nsenter`.",
        ));
    }
    let config = args.ping.config()?;
    trips::check(&config)?;
    let session = Session::open(&args.ping.client, config)?;
    let mut explainer =
        Explainer::new(session.client.config(), session.target, session.server_network()?, args.detail)?;
    let measured = session.measure(Some(&mut explainer))?;
    explainer.stop()?;
    let document = explainer.into_document(measured.run.clone());
    let notes = document.notes.clone();
    Ok(measured.deliver(&Document::Explain(Box::new(document)), &notes))
}

fn server(args: &ExplainArgs, port: u16) -> Result<Status> {
    let client = &args.ping.client;
    let duration = not_zero(client.duration.unwrap_or(WATCH_DURATION), "--duration")?;
    let timeout = not_zero(client.timeout, "--timeout")?;
    let config = port::Config {
        port,
        transport: client.common.transport(),
        network: args.place.network()?,
        duration,
        timeout,
    };
    let output = Output::prepare(&client.output)?;
    let stop = super::stop_on_signals()?;
    let begun = || {
        output
            .progress(&format!("watching port {port} for {} ...", show_duration(duration.as_nanos() as f64)))
    };
    let document = Watch::attach(config)?.run(&stop, begun)?;
    let (notes, error) = (document.notes.clone(), document.error.clone());
    output.deliver(&Document::Explain(Box::new(document)), &notes)?;
    error.iter().for_each(|error| say(&format!("error: {error}")));
    Ok(if error.is_some() { Status::Failed } else { Status::Done })
}

pub fn run(args: &ExplainArgs) -> Result<Status> {
    args.port.map_or_else(|| round_trips(args), |port| server(args, port))
}
