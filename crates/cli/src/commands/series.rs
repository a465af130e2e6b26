//! `ping --sizes` and `load --find-max`.

use std::time::Duration;

use shortwire_experiment::capacity::{self, Trials};
use shortwire_experiment::errands::sleep_until;
use shortwire_measure::client::{Config, Mode, Outcome};
use shortwire_measure::{Error, HORIZON_TIMEOUTS, Result, nanos};
use shortwire_model::condition::Condition;
use shortwire_model::names::Pacing;
use shortwire_model::run::Ending;
use shortwire_model::series::{Sweep, Trial};
use shortwire_model::{DOCUMENT_VERSION, Document};
use shortwire_report::{netpipe, text};
use shortwire_sys::{clock, stop::Stop};

use super::measure::Session;
use crate::args::{ClientArgs, LoadArgs, PingArgs};
use crate::output::{self, Saved, is_stdout};
use crate::stage::Stage;
use crate::{Status, stage};

const SIZE_DURATION: Duration = Duration::from_secs(1);
const TRIAL_DURATION: Duration = Duration::from_secs(2);
const SETTLE_TRIES: usize = 20;
const SETTLE_PAUSE_NS: u64 = 100_000_000;

pub fn sweep(args: &PingArgs, sizes: &[usize]) -> Result<Status> {
    let mut config = args.config()?;
    config.duration = config.duration.or(config.count.is_none().then_some(SIZE_DURATION));
    let at = |&size: &usize| {
        let mut config = config.clone();
        config.content.size = Some(size);
        config
    };
    output::check_paths(
        &args.client.output,
        &[&args.client.files()[..], &[("--netpipe", &args.netpipe)]].concat(),
    )?;
    let extremes: Vec<Config> =
        [sizes.iter().min(), sizes.iter().max()].into_iter().flatten().map(at).collect();
    let table = args.netpipe.as_deref().map(Saved::prepare).transpose()?;
    let mut session = Session::open(&args.client, &extremes, &[])?;
    session.output.stdout_is_taken |= args.netpipe.as_deref().is_some_and(is_stdout);
    // The largest size must not fail only once the others have run.
    session.stage.prepare(&args.client, extremes[1].clone())?;
    session.streams.open(&args.client)?;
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
    let written = table.map_or(Ok(()), |file| file.write(netpipe::table(&sweep).as_bytes()));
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

struct Search<'a, F> {
    stage: &'a mut Stage,
    args: &'a ClientArgs,
    config: &'a Config,
    pacing: Pacing,
    stop: &'a Stop,
    /// Each trial goes on in the query file where the last one ended, or a resolver would answer from its cache.
    next_query: u64,
    report: F,
}

impl<F: FnMut(&Trial, &Outcome)> Trials for Search<'_, F> {
    fn run(&mut self, rate_per_s: Option<f64>) -> Result<Outcome> {
        let mode = rate_per_s.map_or(Mode::Window(None), |per_s| Mode::Rate { per_s, pacing: self.pacing });
        let outcome = self.stage.run(
            self.args,
            Config { mode, first_query: self.next_query, ..self.config.clone() },
            self.stop,
        )?;
        self.next_query += outcome.run.figures.counts.attempts();
        Ok(outcome)
    }

    /// A request that is answered has been through the whole queue.
    fn settle(&mut self) -> Result<()> {
        let count = Some(self.stage.generators().max(1) as u64);
        let probe =
            Config { count, duration: None, warmup: Duration::ZERO, background: None, ..self.config.clone() };
        if self.config.source_ports.is_some() {
            // The next trial has the same ports, and knows nothing of the ids that this one used.
            sleep_until(clock::now_ns() + HORIZON_TIMEOUTS * nanos(self.config.timeout), self.stop)?;
        }
        let mut error = None;
        for _ in 0..SETTLE_TRIES {
            let run = self.stage.run(self.args, probe.clone(), self.stop)?.run;
            if self.stop.is_raised() || run.figures.counts.received > 0 {
                return Ok(());
            }
            error = run.error;
            // A probe that is refused at once must not use up the tries within a moment.
            sleep_until(clock::now_ns() + SETTLE_PAUSE_NS, self.stop)?;
        }
        Err(Error::failed(error.unwrap_or_default()))
    }

    fn report(&mut self, trial: &Trial, outcome: &Outcome) {
        (self.report)(trial, outcome);
    }
}

pub fn search(
    stage: &mut Stage,
    args: &ClientArgs,
    config: &Config,
    (slos, pacing): (&[Condition], Pacing),
    stop: &Stop,
    report: impl FnMut(&Trial, &Outcome),
) -> Result<Outcome> {
    capacity::find_max(
        slos,
        config.duration.unwrap_or(TRIAL_DURATION),
        &mut Search { stage, args, config, pacing, stop, next_query: 0, report },
    )
}

pub fn find_max(args: &LoadArgs) -> Result<Status> {
    let mut config = args.config()?;
    config.duration.get_or_insert(TRIAL_DURATION);
    let client = stage::check(&args.client, &config, false)?;
    args.slo.iter().try_for_each(|slo| client.check_metric(&slo.metric))?;
    let mut session = Session::open(&args.client, std::slice::from_ref(&config), &args.generators)?;
    let Session { stage, output, streams, stop, .. } = &mut session;
    streams.open(&args.client)?;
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
