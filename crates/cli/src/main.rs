//! The `shortwire` command.

#![forbid(unsafe_code)]

mod args;
mod commands;
mod files;
mod output;
mod streams;

use std::process::ExitCode;

use clap::FromArgMatches;
use shortwire_base::{Context, Error, ErrorKind, Result, parameter};
use shortwire_sys::stop::Stop;

use args::{Cli, Command};

/// The exit statuses. Scripts depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    ConditionHolds = 3,
}

impl Status {
    /// How a command ends once it has delivered a document that has this `error`.
    fn done_unless(error: Option<String>) -> Result<Self> {
        match error {
            Some(error) => Err(Error::failed(error)),
            None => Ok(Self::Done),
        }
    }
}

/// A stop that SIGINT, SIGTERM and SIGHUP raise, so that the command still gives its result.
fn stop_on_signals() -> Result<Stop> {
    let stop = Stop::new().doing("handle signals")?;
    stop.raise_on_signals().doing("handle signals")?;
    Ok(stop)
}

fn run(command: Command) -> Result<Status> {
    match command {
        Command::Serve(args) => commands::serve::run(&args),
        Command::Ping(args) => match &args.sizes {
            Some(sizes) => commands::series::sweep(&args, sizes),
            None => commands::measure::run(&args.client, args.config()?, &[]),
        },
        Command::Load(args) => match args.search() {
            Some(search) => commands::series::find_max(&args, &search),
            None => commands::measure::run(&args.client, args.config()?, &args.generators),
        },
        Command::Explain(args) => commands::explain::run(&args),
        Command::Profile(args) => commands::profile::run(&args),
        Command::Budget(args) => commands::budget::run(&args),
        Command::Doctor(args) => commands::host::doctor(&args),
        Command::Top(args) => commands::top::run(&args),
        Command::Watch(args) => commands::watch::watch(&args),
        Command::History(args) => commands::watch::history(&args),
        Command::Snapshot(args) => commands::host::snapshot(&args),
        Command::Tune(args) => commands::tune::run(&args),
        Command::Steer(args) => commands::tune::steer(&args),
        Command::Accelerate(args) => commands::accelerate::run(&args),
        Command::Compare(args) => commands::compare::run(&args),
        Command::Report(args) => commands::report::run(&args),
        Command::Demo(args) => commands::demo::run(&args),
        Command::WriteManuals { share } => commands::manuals::run(&share),
        Command::Agent => {
            Ok(shortwire_remote::agent::run().map_or(Status::Failed, |()| Status::Done))
        }
    }
}

fn main() -> ExitCode {
    parameter::spell_with(args::flag);
    let cli = match args::definition()
        .try_get_matches()
        .and_then(|matches| Cli::from_arg_matches(&matches))
    {
        Ok(cli) => cli,
        // clap quotes the bad argument, so its message goes through `say`, which escapes control
        // characters.
        Err(error) if error.use_stderr() => {
            error.to_string().lines().for_each(output::say);
            return ExitCode::from(Status::BadInput as u8);
        }
        Err(help) => help.exit(),
    };
    let status = run(cli.command).unwrap_or_else(|error| {
        output::say(&format!("error: {error}"));
        if error.kind == ErrorKind::Invalid {
            Status::BadInput
        } else {
            Status::Failed
        }
    });
    ExitCode::from(status as u8)
}
