//! `shortwire watch` and `shortwire history`.

use std::os::fd::AsFd;
use std::path::Path;
use std::thread;

use jiff::ZonedDateTime;
use jiff::tz::TimeZone;
use shortwire_base::{Error, Result};
use shortwire_model::Document;
use shortwire_model::history::{History, Incident};
use shortwire_model::moment::SECOND_NS;
use shortwire_monitor::endpoint;
use shortwire_monitor::recorder::{Recorder, SharedTotals};
use shortwire_monitor::store::{self, Query};
use shortwire_report::{prometheus, text};
use shortwire_sys::stop::Stop;
use shortwire_sys::{clock, poll};

use crate::Status;
use crate::args::{HistoryArgs, WatchArgs};
use crate::files::{Saved, registry};
use crate::output::{Output, say};

const TEXTFILE_PERIOD_NS: u64 = 5 * SECOND_NS;

fn protect_store(folder: &Path) -> Result<()> {
    for path in store::files(folder).iter().filter(|path| path.exists()) {
        registry::protect_input("the store", path)?;
    }
    Ok(())
}

fn metrics(totals: &SharedTotals) -> String {
    totals.with(|totals| prometheus::of_watch(totals))
}

/// A file that can't be written is no reason to stop recording, and is said once.
fn keep_textfile(file: &Saved, totals: &SharedTotals, stop: &Stop) {
    let mut was_written = true;
    while !stop.is_raised() {
        let written = file.rewrite(metrics(totals).as_bytes());
        if let (Err(error), true) = (&written, was_written) {
            say(&format!("warning: {error}"));
        }
        was_written = written.is_ok();
        let _ = poll::wait_readable([Some(stop.as_fd())], Some(TEXTFILE_PERIOD_NS));
    }
}

fn prepare_textfile(args: &WatchArgs) -> Result<Option<Saved>> {
    let file = Saved::prepare_if_given("--prometheus", &args.prometheus)?;
    if file.as_ref().is_some_and(|file| !file.is_plain_file()) {
        return Err(Error::invalid(
            "--prometheus needs a plain file, which is replaced every few seconds. \
             --metrics-listen serves the same over HTTP.",
        ));
    }
    Ok(file)
}

fn deliver(output: Output, mut history: History, notes: &[String]) -> Result<Status> {
    history.move_to(&TimeZone::system());
    output.deliver(&Document::History(Box::new(history)), notes)?;
    Ok(Status::Done)
}

pub fn watch(args: &WatchArgs) -> Result<Status> {
    let config = args.config()?;
    let ports: Vec<String> = config.services.iter().map(ToString::to_string).collect();
    let stop = crate::stop_on_signals()?;
    let recorder = Recorder::start(config)?;
    protect_store(&args.store)?;
    let output = Output::prepare(&args.output)?;
    let textfile = prepare_textfile(args)?;
    let totals = recorder.totals();
    if let Some(address) = args.metrics_listen {
        let totals = totals.clone();
        let bound = endpoint::serve(address, move || metrics(&totals))?;
        output.progress(&format!("serving the metrics at http://{bound}/metrics"));
    }
    for service in recorder.closed_ports() {
        say(&format!(
            "note: Nothing listens on {service} yet. A TCP server takes --tcp-port, and one in a \
             container --pid."
        ));
    }
    output.progress(&format!(
        "watching {}, into {:?} ...",
        ports.join(", "),
        args.store
    ));

    let announce = |incident: &Incident| {
        let mut incident = incident.clone();
        incident.started_at.move_to(&TimeZone::system());
        output.progress(&text::incident_line(&incident));
    };
    let since_ns = thread::scope(|scope| {
        if let Some(file) = &textfile {
            scope.spawn(|| keep_textfile(file, &totals, &stop));
        }
        let recorded = recorder.run(args.duration, &stop, announce);
        stop.raise();
        recorded
    })?;
    let written = textfile.map_or(Ok(()), |file| file.rewrite(metrics(&totals).as_bytes()));

    let until_ns = clock::wall_ns();
    let query = Query {
        store: args.store.clone(),
        // The clock may have been set back.
        since_ns: since_ns.filter(|&since_ns| since_ns < until_ns),
        until_ns,
        port: None,
    };
    // The notes were said as they arose.
    let status = deliver(output, store::history(&query)?, &[])?;
    written.map(|()| status)
}

pub fn history(args: &HistoryArgs) -> Result<Status> {
    let query = args.query(&ZonedDateTime::now())?;
    if !args.far.is_given() {
        protect_store(&args.store)?;
    }
    let output = Output::prepare(&args.output)?;
    let history = args.far.connect()?.history(query)?;
    let notes = history.notes.clone();
    deliver(output, history, &notes)
}
