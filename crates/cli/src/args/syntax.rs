//! The command lines inside an experiment's file, read with the parser of the real ones.

use std::time::Duration;

use clap::Parser;
use shortwire_base::{Error, Result};
use shortwire_experiment::compare::variant::{Measurement, Method, Syntax};
use shortwire_measure::{client, serve};
use shortwire_trace::trips;

use super::{Cli, ClientArgs, Command, ServerArgs, clap_cause, refuse};

const TRIAL_DURATION: Duration = Duration::from_secs(1);

pub struct CommandLines;

fn check_fits_a_trial(args: &ClientArgs, is_series: bool) -> Result<()> {
    let files = [
        &args.output.out,
        &args.csv,
        &args.jsonl,
        &args.hdr_log,
        &args.raw_log,
    ];
    let has_output = args.output.json || files.iter().any(|path| path.is_some());
    refuse(&[
        (
            args.lab || args.far.is_given(),
            "--lab and --ssh go on the command line, since they hold for every variant",
        ),
        (
            has_output || !args.fail_if.is_empty(),
            "the experiment takes this client's result, so drop its output flags and --fail-if",
        ),
        (
            is_series,
            "--sizes and --generators can't be part of a trial",
        ),
    ])?;
    args.far.refuse_if_unused()
}

/// Completes a client's line into the spec of one trial.
fn traffic(
    mut args: ClientArgs,
    mut config: client::Config,
    method: Method,
    server: Option<&str>,
) -> Result<Measurement> {
    if config.count.is_none() {
        config.duration.get_or_insert(TRIAL_DURATION);
    }
    match server {
        Some(more) => {
            args.server_args = Some(format!("{} {more}", args.server_args.unwrap_or_default()))
        }
        None => args.uses_own_server = true,
    }
    let spec = args.spec(config)?;
    spec.check()?;
    if matches!(method, Method::Explain { .. }) {
        trips::check(&spec.client)?;
    }
    Ok(Measurement::Traffic(Box::new(spec), method))
}

impl Syntax for CommandLines {
    fn client(&self, line: &str, server: Option<&str>) -> Result<Measurement> {
        let words =
            shlex::split(line).ok_or_else(|| Error::invalid("it has an unfinished quote"))?;
        let cli = Cli::try_parse_from(["shortwire".into()].into_iter().chain(words))
            .map_err(|error| Error::invalid(clap_cause(&error)))?;
        match cli.command {
            Command::Ping(ping) => {
                let config = ping.config()?;
                check_fits_a_trial(&ping.client, ping.sizes.is_some())?;
                traffic(ping.client, config, Method::Plain, server)
            }
            Command::Load(load) => {
                let method = load.search().map_or(Method::Plain, Method::Search);
                let config = load.config()?;
                check_fits_a_trial(&load.client, !load.generators.is_empty())?;
                traffic(load.client, config, method, server)
            }
            Command::Explain(explain) => {
                let watching = explain.watching(TRIAL_DURATION)?;
                let config = explain.ping.config()?;
                check_fits_a_trial(&explain.ping.client, explain.ping.sizes.is_some())?;
                if let Some(watching) = watching {
                    return Ok(Measurement::Watch(watching));
                }
                let method = Method::Explain {
                    is_detailed: explain.detail,
                };
                traffic(explain.ping.client, config, method, server)
            }
            _ => Err(Error::invalid("start it with ping, load or explain")),
        }
    }

    fn server(&self, arguments: &str) -> Result<serve::Config> {
        ServerArgs::parse_after(Vec::new(), arguments)?.config()
    }
}
