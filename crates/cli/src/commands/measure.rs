//! `shortwire ping` and `shortwire load`.

use std::net::SocketAddr;

use shortwire_experiment::lab::{self, Lab};
use shortwire_measure::client::{Client, Config, Mode, Observer};
use shortwire_measure::{Context, Family, Result, resolve};
use shortwire_model::Document;
use shortwire_model::run::Run;
use shortwire_model::units::Cpus;
use shortwire_report::text;
use shortwire_sys::namespace::Network;

use crate::Status;
use crate::args::ClientArgs;
use crate::output::{self, Output, say};
use crate::streams::Streams;

/// Checks a run, and places it on the lab's CPUs if it uses the lab.
pub fn prepare(args: &ClientArgs, mut config: Config) -> Result<Client> {
    if args.lab && config.common.cpus == Cpus::Auto {
        config.common.cpus = lab::client_cpus(config.common.workers.unwrap_or(1))?;
    }
    let client = Client::new(&config)?;
    args.fail_if.iter().try_for_each(|condition| client.check_condition(condition))?;
    Ok(client)
}

/// A run whose arguments are checked, and whose server is ready.
pub struct Session<'a> {
    args: &'a ClientArgs,
    pub client: Client,
    pub target: SocketAddr,
    lab: Option<Lab>,
    output: Output,
}

/// A run that has ended, and is yet to be shown.
pub struct Measured {
    pub run: Run,
    output: Output,
    streamed: Result<()>,
}

impl<'a> Session<'a> {
    pub fn open(args: &'a ClientArgs, config: Config) -> Result<Self> {
        let default_port = config.common.protocol.default_port();
        let client = prepare(args, config)?;
        let files = [
            ("--queries", &args.queries),
            ("--csv", &args.csv),
            ("--jsonl", &args.jsonl),
            ("--hdr-log", &args.hdr_log),
        ];
        output::check_paths(&args.output, &files)?;
        let output = Output::prepare(&args.output)?;
        let (target, lab) = match &args.target {
            Some(target) => {
                (resolve(&target.host, target.port.unwrap_or(default_port), args.family())?, None)
            }
            None => {
                let server = args.server_config()?;
                let mut lab = Lab::enter(args.family() == Family::V6)?;
                (lab.serve(server, &client, args.lab_napi.unwrap_or_default())?, Some(lab))
            }
        };
        client.check_target(target)?;
        Ok(Self { args, client, target, lab, output })
    }

    /// The namespace of the server, if we started it and it uses the kernel's sockets.
    pub fn server_network(&self) -> Result<Option<Network>> {
        match &self.lab {
            Some(lab) if !self.args.server_config()?.common.io.is_bypass() => {
                Network::of_process(lab.server_pid()).map(Some).doing("open the server's network namespace")
            }
            _ => Ok(None),
        }
    }

    pub fn measure(self, observer: Option<&mut dyn Observer>) -> Result<Measured> {
        let Self { args, client, target, mut lab, mut output } = self;
        let has_response = matches!(client.config().mode, Mode::Rate { .. });
        let mut streams = Streams::open(args)?;
        output.stdout_is_taken = streams.use_stdout();

        let stop = super::stop_on_signals()?;
        let mut header = Some(text::interval_header(has_response));
        let mut outcome = client.run_observed(target, &stop, observer, |interval, samples| {
            if let Some(header) = header.take() {
                output.progress(&header);
            }
            output.progress(&text::interval_line(interval, has_response));
            if !streams.interval(interval, samples) {
                stop.raise();
            }
        })?;
        if let Some(lab) = &mut lab {
            lab.finish(&mut outcome.run);
        }
        outcome.check(&args.fail_if);
        Ok(Measured { streamed: streams.finish(&outcome.run), run: outcome.run, output })
    }
}

impl Measured {
    /// Shows `document`, and then what went wrong with the run.
    pub fn deliver(self, document: &Document, notes: &[String]) -> Status {
        let delivered = self.output.deliver(document, notes);
        let failures =
            [self.streamed, delivered].into_iter().filter_map(|result| Some(result.err()?.message));
        let errors: Vec<String> = self.run.error.into_iter().chain(failures).collect();
        errors.iter().for_each(|error| say(&format!("error: {error}")));
        super::judge(&self.run.conditions, if errors.is_empty() { Status::Done } else { Status::Failed })
    }
}

pub fn run(args: &ClientArgs, config: Config) -> Result<Status> {
    let measured = Session::open(args, config)?.measure(None)?;
    let (document, notes) = (Document::Run(Box::new(measured.run.clone())), measured.run.notes.clone());
    Ok(measured.deliver(&document, &notes))
}
