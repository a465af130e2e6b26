//! `ping --sizes` and `load --find-max`.

use std::time::Duration;

use shortwire_measure::Result;
use shortwire_measure::client::{Config, Outcome};
use shortwire_model::run::Ending;
use shortwire_model::series::Sweep;
use shortwire_model::{DOCUMENT_VERSION, Document};
use shortwire_report::{netpipe, text};

use super::measure::Session;
use crate::args::{LoadArgs, PingArgs};
use crate::files::Saved;
use crate::stage::{TRIAL_DURATION, search};
use crate::{Status, stage};

const SIZE_DURATION: Duration = Duration::from_secs(1);

pub fn sweep(args: &PingArgs, sizes: &[usize]) -> Result<Status> {
    let mut config = args.config()?;
    config.duration = config.duration.or(config.count.is_none().then_some(SIZE_DURATION));
    let at = |&size: &usize| {
        let mut config = config.clone();
        config.content.size = Some(size);
        config
    };
    let extremes: Vec<Config> =
        [sizes.iter().min(), sizes.iter().max()].into_iter().flatten().map(at).collect();
    let table = Saved::prepare_if_given("--netpipe", &args.netpipe)?;
    let mut session = Session::open(&args.client, &extremes, &[])?;
    // The largest size must not fail only once the others have run.
    session.stage.prepare(&args.client, extremes[1].clone())?;
    session.streams.start(&args.client)?;
    let mut sweep = Sweep { version: DOCUMENT_VERSION, ..Sweep::default() };
    for size in sizes {
        let mut outcome = match session.stage.run(&args.client, at(size), &session.stop) {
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
        (sweep.notes.clone(), sweep.error.clone().or(written.err().map(|error| error.message)));
    let mut conditions = Vec::new();
    for run in &sweep.runs {
        conditions.extend(run.conditions.iter().cloned().map(|mut checked| {
            checked.explanation += &format!(" at {} bytes", run.setup.size_bytes.unwrap_or(0));
            checked
        }));
    }
    Ok(session.deliver(&Document::Sweep(Box::new(sweep)), &notes, error, &conditions))
}

pub fn find_max(args: &LoadArgs) -> Result<Status> {
    let mut config = args.config()?;
    config.duration.get_or_insert(TRIAL_DURATION);
    let client = stage::check(&args.client, &config, false)?;
    args.slo.iter().try_for_each(|slo| client.check_metric(&slo.metric))?;
    let mut session = Session::open(&args.client, std::slice::from_ref(&config), &args.generators)?;
    let Session { stage, output, streams, stop, .. } = &mut session;
    streams.start(&args.client)?;
    output.progress("finding a rate to start from ...");
    let mut outcome = search(
        stage,
        &args.client,
        &config,
        (&args.slo, args.pacing.unwrap_or_default()),
        stop,
        |trial, outcome| {
            output.progress(&text::trial_progress(trial));
            if !streams.run(&outcome.run) {
                stop.raise();
            }
        },
    )?;
    streams.close_table();
    session.conclude(&mut outcome);
    Ok(session.deliver_run(outcome))
}
