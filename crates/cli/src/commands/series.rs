//! `ping --sizes` and `load --find-max`.

use std::time::Duration;

use shortwire_base::Result;
use shortwire_experiment::sweep;
use shortwire_experiment::topology::{RunSpec, Search, TRIAL_DURATION};
use shortwire_model::Document;
use shortwire_model::checked::Checked;
use shortwire_model::sweep::Sweep;
use shortwire_report::{netpipe, text};

use super::measure::Session;
use crate::Status;
use crate::args::{LoadArgs, PingArgs};
use crate::files::Saved;

const SIZE_DURATION: Duration = Duration::from_secs(1);

fn spec_for_size(args: &PingArgs, size: usize) -> Result<RunSpec> {
    let mut config = args.config_with_size(Some(size))?;
    if config.count.is_none() {
        config.duration.get_or_insert(SIZE_DURATION);
    }
    args.client.check_place()?;
    args.client.spec(config)
}

/// The conditions of all runs, each with its size.
fn conditions_of(sweep: &Sweep) -> Vec<Checked> {
    let mut conditions = Vec::new();
    for run in &sweep.runs {
        for mut checked in run.conditions.iter().cloned() {
            checked.explanation += &format!(" at {} bytes", run.setup.size_bytes.unwrap_or(0));
            conditions.push(checked);
        }
    }
    conditions
}

pub fn sweep(args: &PingArgs, sizes: &[usize]) -> Result<Status> {
    let mut runs = Vec::new();
    for &size in sizes {
        runs.push((size, spec_for_size(args, size)?));
    }
    let (_, largest) = runs
        .iter()
        .max_by_key(|(size, _)| *size)
        .expect("a list has a size");
    let table = Saved::prepare_if_given("--netpipe", &args.netpipe)?;
    let mut session = Session::open(&args.client, largest, &[])?;
    let Session {
        topology,
        output,
        streams,
        stop,
        ..
    } = &mut session;
    // Check the largest size first, so that it is not refused only after the others have run.
    topology.prepare(largest)?;
    streams.start(&args.client)?;
    let mut sweep = sweep::run(topology, &runs, &args.client.fail_if, stop, |run| {
        output.progress(&text::sweep_progress(run));
        streams.write_run(run)
    })?;
    sweep.remote = session.far_changes(&mut sweep.error);

    let mut error = sweep.error.clone();
    if let Some(file) = table {
        let has_no_rows = sweep.runs.iter().all(|run| run.figures.rtt_ns.is_none());
        if let Err(failure) = file.write_result(netpipe::table(&sweep).as_bytes(), has_no_rows) {
            error.get_or_insert(failure.to_string());
        }
    }
    let notes = sweep.notes.clone();
    let conditions = conditions_of(&sweep);
    Ok(session.deliver(
        &Document::Sweep(Box::new(sweep)),
        &notes,
        error,
        &conditions,
    ))
}

pub fn find_max(args: &LoadArgs, search: &Search) -> Result<Status> {
    let mut config = args.config()?;
    config.duration.get_or_insert(TRIAL_DURATION);
    args.client.check_place()?;
    let spec = args.client.spec(config)?;
    let client = spec.check_for_generators()?;
    for objective in &search.objectives {
        client.check_metric(&objective.metric)?;
    }
    let mut session = Session::open(&args.client, &spec, &args.generators)?;
    let Session {
        topology,
        output,
        streams,
        stop,
        ..
    } = &mut session;
    streams.start(&args.client)?;
    output.progress("finding a rate to start from ...");
    let mut outcome = topology.search(&spec, search, stop, |trial, outcome| {
        output.progress(&text::trial_progress(trial));
        if !streams.write_run(&outcome.run) {
            stop.raise();
        }
    })?;
    streams.close_table();
    session.conclude(&mut outcome);
    Ok(session.deliver_run(outcome))
}
