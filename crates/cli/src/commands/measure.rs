//! `shortwire ping` and `shortwire load`: what every kind of run shares, and the single run.

use shortwire_base::Result;
use shortwire_experiment::topology::{Ready, RunSpec, Topology};
use shortwire_measure::client::{Config, Hooks, Observer, Outcome};
use shortwire_model::Document;
use shortwire_model::checked::Checked;
use shortwire_model::run::Remote;
use shortwire_model::snapshot::Snapshot;
use shortwire_remote::jobs::Scope;
use shortwire_remote::{Host, server};
use shortwire_report::text;
use shortwire_sys::stop::Stop;

use crate::Status;
use crate::args::ClientArgs;
use crate::output::{Output, apply_fail_if, say};
use crate::streams::Streams;

/// A command's topology and outputs, from the checks of its arguments to its document.
pub struct Session<'a> {
    pub args: &'a ClientArgs,
    pub topology: Topology,
    pub output: Output,
    pub streams: Streams,
    pub stop: Stop,
    far_before: Option<Snapshot>,
}

fn open_topology(args: &ClientArgs, generators: &[String]) -> Result<Topology> {
    // The flags for a far host are for the generators too.
    let host = if args.far.is_given() || generators.is_empty() {
        args.far.host()?
    } else {
        None
    };
    if args.lab {
        return Topology::enter_lab(args.family());
    }
    let generators: Vec<_> = generators
        .iter()
        .map(|name| args.far.over_ssh(name))
        .collect::<Result<_>>()?;
    Topology::open(args.target.as_ref(), host.as_ref(), &generators)
}

impl<'a> Session<'a> {
    /// Checks `spec` before anything is started.
    pub fn open(args: &'a ClientArgs, spec: &RunSpec, generators: &[String]) -> Result<Self> {
        let client = if generators.is_empty() {
            spec.check()
        } else {
            spec.check_for_generators()
        }?;
        for condition in &args.fail_if {
            client.check_metric(&condition.metric)?;
        }
        // This fails if the window or the count is too small to share among the generators.
        spec.client.part(0, generators.len().max(1))?;
        let output = Output::prepare(&args.output)?;
        let streams = Streams::prepare(args)?;
        let mut topology = open_topology(args, generators)?;
        let far_before = topology
            .remote_agent()
            .map(|agent| agent.snapshot(Scope::default()))
            .transpose()?;
        Ok(Self {
            args,
            topology,
            output,
            streams,
            stop: crate::stop_on_signals()?,
            far_before,
        })
    }

    /// One run with its progress. Follow it with [`Self::conclude`].
    pub fn measure(
        &mut self,
        ready: Ready,
        observer: Option<&mut dyn Observer>,
    ) -> Result<Outcome> {
        let Self {
            topology,
            output,
            streams,
            stop,
            ..
        } = self;
        let has_response = ready.client.config().is_paced();
        let is_timed = !ready.client.config().is_one_way();
        let hooks = Hooks {
            observer: observer.map(|observer| observer as _),
            raw_log: streams.start(self.args)?,
            start: None,
        };
        let mut header = Some(text::interval_header(has_response));
        topology.measure(ready, stop, hooks, |interval, samples| {
            if is_timed {
                if let Some(header) = header.take() {
                    output.progress(&header);
                }
                output.progress(&text::interval_line(interval, has_response));
            }
            if !streams.write_interval(interval, samples) {
                stop.raise();
            }
        })
    }

    /// What the host of `--ssh` has counted since the start. A failure becomes `error`, unless
    /// there is one.
    pub fn far_changes(&mut self, error: &mut Option<String>) -> Option<Remote> {
        let agent = self.topology.remote_agent()?;
        match server::changes_since(agent, self.far_before.as_ref()?) {
            Ok(changes) => Some(changes),
            Err(failure) => {
                error.get_or_insert(failure.to_string());
                None
            }
        }
    }

    pub fn conclude(&mut self, outcome: &mut Outcome) {
        outcome.run.remote = self.far_changes(&mut outcome.run.error);
        outcome.check(&self.args.fail_if);
        self.streams.write_run(&outcome.run);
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
        let mut errors = Vec::from_iter(error);
        for failure in results.into_iter().filter_map(Result::err) {
            errors.push(failure.to_string());
        }
        for error in &errors {
            say(&format!("error: {error}"));
        }
        let status = if errors.is_empty() {
            Status::Done
        } else {
            Status::Failed
        };
        apply_fail_if(conditions, status)
    }

    pub fn deliver_run(self, Outcome { run, .. }: Outcome) -> Status {
        let notes = run.notes.clone();
        let error = run.error.clone();
        let conditions = run.conditions.clone();
        self.deliver(&Document::Run(Box::new(run)), &notes, error, &conditions)
    }
}

pub fn run(args: &ClientArgs, config: Config, generators: &[String]) -> Result<Status> {
    args.check_place()?;
    let is_silent = config.is_one_way() || !generators.is_empty();
    let spec = args.spec(config)?;
    let mut session = Session::open(args, &spec, generators)?;
    let ready = session.topology.prepare(&spec)?;
    if is_silent {
        session
            .output
            .progress(&format!("sending to {} ...", ready.target));
    }
    let mut outcome = session.measure(ready, None)?;
    session.topology.finish(&mut outcome.run);
    session.conclude(&mut outcome);
    Ok(session.deliver_run(outcome))
}
