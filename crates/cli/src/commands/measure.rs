//! `shortwire ping` and `shortwire load`: what every kind of run shares, and the single run.

use shortwire_experiment::agent::Site;
use shortwire_experiment::errands::Scope;
use shortwire_experiment::remote;
use shortwire_measure::Result;
use shortwire_measure::client::{Config, Hooks, Mode, Observer, Outcome};
use shortwire_model::Document;
use shortwire_model::run::{Checked, Remote};
use shortwire_model::snapshot::Snapshot;
use shortwire_report::text;
use shortwire_sys::stop::Stop;

use crate::Status;
use crate::args::ClientArgs;
use crate::output::{Output, say};
use crate::stage::{self, Ready, Stage};
use crate::streams::Streams;

/// A command's stage and outputs, from the checks of its arguments to its document.
pub struct Session<'a> {
    pub args: &'a ClientArgs,
    pub stage: Stage,
    pub output: Output,
    pub streams: Streams,
    pub stop: Stop,
    far_before: Option<Snapshot>,
}

impl<'a> Session<'a> {
    pub fn open(args: &'a ClientArgs, configs: &[Config], generators: &[String]) -> Result<Self> {
        args.check_place()?;
        for config in configs {
            stage::check(args, config, generators.is_empty())?;
            config.part(0, generators.len().max(1))?;
            args.server_config(config)?;
        }
        let output = Output::prepare(&args.output)?;
        let streams = Streams::prepare(args)?;
        let mut stage = if args.lab {
            args.ssh.refuse_if_unused().and_then(|()| Stage::lab(args.family()))
        } else {
            Stage::open(args.target.as_ref(), &args.ssh, generators)
        }?;
        let far_before =
            stage.host().map(|agent| Site(Some(agent)).snapshot(Scope::default())).transpose()?;
        Ok(Self { args, stage, output, streams, stop: crate::stop_on_signals()?, far_before })
    }

    /// One run with its progress. Follow it with [`Self::conclude`].
    pub fn measure(&mut self, ready: Ready, observer: Option<&mut dyn Observer>) -> Result<Outcome> {
        let Self { stage, output, streams, stop, .. } = self;
        let (has_response, is_timed) =
            (matches!(ready.client.config().mode, Mode::Rate { .. }), !ready.client.config().one_way);
        let hooks = Hooks {
            observer: observer.map(|observer| observer as _),
            raw_log: streams.start(self.args)?,
            start: None,
        };
        let mut header = Some(text::interval_header(has_response));
        stage.measure(ready, stop, hooks, |interval, samples| {
            if is_timed {
                header.take().iter().for_each(|header| output.progress(header));
                output.progress(&text::interval_line(interval, has_response));
            }
            if !streams.interval(interval, samples) {
                stop.raise();
            }
        })
    }

    /// What the host of `--ssh` has counted since the start. A failure becomes `error`, unless there is one.
    pub fn far_changes(&mut self, error: &mut Option<String>) -> Option<Remote> {
        let (agent, before) = self.stage.host().zip(self.far_before.as_ref())?;
        remote::changes_since(agent, before)
            .inspect_err(|failure| _ = error.get_or_insert(failure.message.clone()))
            .ok()
    }

    pub fn conclude(&mut self, outcome: &mut Outcome) {
        outcome.run.remote = self.far_changes(&mut outcome.run.error);
        outcome.check(&self.args.fail_if);
        self.streams.run(&outcome.run);
    }

    /// Shows `document`, and then what went wrong.
    pub fn deliver(
        self,
        document: &Document,
        notes: &[String],
        error: Option<String>,
        conditions: &[Checked],
    ) -> Status {
        let results = [self.streams.finish(), self.output.deliver(document, notes)];
        let errors: Vec<String> = error
            .into_iter()
            .chain(results.into_iter().filter_map(|result| Some(result.err()?.message)))
            .collect();
        errors.iter().for_each(|error| say(&format!("error: {error}")));
        super::judge(conditions, if errors.is_empty() { Status::Done } else { Status::Failed })
    }

    pub fn deliver_run(self, Outcome { run, .. }: Outcome) -> Status {
        let (notes, error, conditions) = (run.notes.clone(), run.error.clone(), run.conditions.clone());
        self.deliver(&Document::Run(Box::new(run)), &notes, error, &conditions)
    }
}

pub fn run(args: &ClientArgs, config: Config, generators: &[String]) -> Result<Status> {
    let mut session = Session::open(args, std::slice::from_ref(&config), generators)?;
    let is_silent = config.one_way || !generators.is_empty();
    let ready = session.stage.prepare(args, config)?;
    if is_silent {
        session.output.progress(&format!("sending to {} ...", ready.target));
    }
    let mut outcome = session.measure(ready, None)?;
    session.stage.finish(&mut outcome.run);
    session.conclude(&mut outcome);
    Ok(session.deliver_run(outcome))
}
