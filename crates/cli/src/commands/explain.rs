//! `shortwire explain`.

use std::time::Duration;

use shortwire_base::{Error, Result};
use shortwire_experiment::topology::Probing;
use shortwire_model::Document;
use shortwire_model::units::show_duration;
use shortwire_remote::jobs::Watching;
use shortwire_trace::trips;

use super::measure::Session;
use crate::Status;
use crate::args::{ClientArgs, ExplainArgs};
use crate::output::Output;

const WATCH_DURATION: Duration = Duration::from_secs(10);

fn round_trips(args: &ExplainArgs) -> Result<Status> {
    if args.ping.sizes.is_some() {
        return Err(Error::invalid(
            "explain takes one --size. `shortwire ping --sizes` sweeps them.",
        ));
    }
    let config = args.ping.config()?;
    let client = &args.ping.client;
    trips::check(&config)?;
    client.check_place()?;
    let spec = client.spec(config)?;
    let mut session = Session::open(client, &spec, &[])?;
    let ready = session.topology.prepare(&spec)?;
    let mut probing = Probing::begin(&mut session.topology, &ready, args.detail)?;
    let measured = session.measure(ready, Some(&mut probing.explainer));
    let mut outcome = probing.end(&mut session.topology, measured)?;
    session.conclude(&mut outcome);
    let error = outcome.run.error.clone();
    let conditions = outcome.run.conditions.clone();
    let document = probing.into_document(outcome.run);
    let notes = document.notes.clone();
    Ok(session.deliver(
        &Document::Explain(Box::new(document)),
        &notes,
        error,
        &conditions,
    ))
}

fn server(client: &ClientArgs, watching: Watching) -> Result<Status> {
    let output = Output::prepare(&client.output)?;
    let mut host = client.far.connect()?;
    let line = format!(
        "watching port {} for {} ...",
        watching.port,
        show_duration(watching.duration.as_nanos() as f64)
    );
    let document = host.watch(watching, &crate::stop_on_signals()?, &|| {
        output.progress(&line)
    })?;
    let notes = document.notes.clone();
    let error = document.error.clone();
    output.deliver(&Document::Explain(Box::new(document)), &notes)?;
    Status::done_unless(error)
}

pub fn run(args: &ExplainArgs) -> Result<Status> {
    match args.watching(WATCH_DURATION)? {
        Some(watching) => server(&args.ping.client, watching),
        None => round_trips(args),
    }
}
