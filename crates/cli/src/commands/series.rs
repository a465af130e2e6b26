//! `ping --sizes` and `load --find-max`.

use std::time::Duration;

use shortwire_base::Result;
use shortwire_experiment::topology::{Search, TRIAL_DURATION};
use shortwire_measure::client::Outcome;
use shortwire_model::run::Ending;
use shortwire_model::sweep::Sweep;
use shortwire_model::{DOCUMENT_VERSION, Document};
use shortwire_report::{netpipe, text};

use super::measure::Session;
use crate::Status;
use crate::args::{LoadArgs, PingArgs};
use crate::files::Saved;

const SIZE_DURATION: Duration = Duration::from_secs(1);

pub fn sweep(args: &PingArgs, sizes: &[usize]) -> Result<Status> {
    let mut config = args.config()?;
    config.duration = config.duration.or(config.count.is_none().then_some(SIZE_DURATION));
    args.client.check_place()?;
    let at = |&size: &usize| {
        let mut config = config.clone();
        config.content.size = Some(size);
        args.client.spec(config)
    };
    let smallest = at(sizes.iter().min().unwrap_or(&0))?;
    let largest = at(sizes.iter().max().unwrap_or(&0))?;
    let table = Saved::prepare_if_given("--netpipe", &args.netpipe)?;
    let mut session = Session::open(&args.client, &[&smallest, &largest], &[])?;
    // The largest size must not fail only once the others have run.
    session.topology.prepare(&largest)?;
    session.streams.start(&args.client)?;
    let mut sweep = Sweep { version: DOCUMENT_VERSION, ..Sweep::default() };
    for size in sizes {
        let mut outcome = match session.topology.run(&at(size)?, &session.stop) {
            Err(error) if !sweep.runs.is_empty() => {
                sweep.error = Some(format!("at {size} bytes: {error}"));
                break;
            }
            other => other?,
        };
        outcome.check(&args.client.fail_if);
        let Outcome { run, .. } = outcome;
        session.output.progress(&text::sweep_progress(&run));
        let is_last = !session.streams.run(&run) || run.ended != Ending::Completed || run.error.is_some();
        sweep.error = run.error.as_ref().map(|error| format!("at {size} bytes: {error}"));
        for note in &run.notes {
            sweep.notes.extend((!sweep.notes.contains(note)).then(|| note.clone()));
        }
        sweep.runs.push(run);
        if is_last {
            break;
        }
    }
    sweep.remote = session.far_changes(&mut sweep.error);
    let has_no_rows = sweep.runs.iter().all(|run| run.figures.rtt_ns.is_none());
    let written =
        table.map_or(Ok(()), |file| file.write_result(netpipe::table(&sweep).as_bytes(), has_no_rows));
    let (notes, error) =
        (sweep.notes.clone(), sweep.error.clone().or(written.err().map(|error| error.to_string())));
    let mut conditions = Vec::new();
    for run in &sweep.runs {
        conditions.extend(run.conditions.iter().cloned().map(|mut checked| {
            checked.explanation += &format!(" at {} bytes", run.setup.size_bytes.unwrap_or(0));
            checked
        }));
    }
    Ok(session.deliver(&Document::Sweep(Box::new(sweep)), &notes, error, &conditions))
}

pub fn find_max(args: &LoadArgs, search: &Search) -> Result<Status> {
    let mut config = args.config()?;
    config.duration.get_or_insert(TRIAL_DURATION);
    args.client.check_place()?;
    let spec = args.client.spec(config)?;
    let client = spec.check_for_generators()?;
    search.objectives.iter().try_for_each(|objective| client.check_metric(&objective.metric))?;
    let mut session = Session::open(&args.client, &[&spec], &args.generators)?;
    let Session { topology, output, streams, stop, .. } = &mut session;
    streams.start(&args.client)?;
    output.progress("finding a rate to start from ...");
    let mut outcome = topology.search(&spec, search, stop, |trial, outcome| {
        output.progress(&text::trial_progress(trial));
        if !streams.run(&outcome.run) {
            stop.raise();
        }
    })?;
    streams.close_table();
    session.conclude(&mut outcome);
    Ok(session.deliver_run(outcome))
}
