//! One short run in a lab that is already open, from the command line that would repeat it.

use clap::Parser;

use shortwire_measure::client::Config;
use shortwire_measure::{Error, Result};
use shortwire_model::condition::Metric;
use shortwire_sys::stop::Stop;

use crate::args::{Cli, ClientArgs, Command};
use crate::stage::Stage;

const SHORT: &str = "--duration 300ms --warmup 50ms";

/// One of our own command lines for a ping or a load.
pub fn parse(command: &str) -> Result<(ClientArgs, Config)> {
    match Cli::parse_from(shlex::split(command).unwrap_or_default()).command {
        Command::Ping(ping) => ping.config().map(|config| (ping.client, config)),
        Command::Load(load) => load.config().map(|config| (load.client, config)),
        _ => unreachable!("a trial is a ping or a load"),
    }
}

pub fn run(stage: &mut Stage, command: &str, metric: &str, stop: &Stop) -> Result<f64> {
    let (metric, (args, config)) = (Metric::named(metric), parse(&format!("{command} {SHORT}"))?);
    let outcome = stage.run(&args, config, stop)?;
    match (outcome.reading(&metric).value(), outcome.run.error) {
        _ if stop.is_raised() => Err(Error::failed("it was interrupted.")),
        (Some(value), None) => Ok(value),
        (_, error) => Err(Error::failed(format!(
            "`{command}` gave no result: {}",
            error.unwrap_or("most requests were lost.".into())
        ))),
    }
}
