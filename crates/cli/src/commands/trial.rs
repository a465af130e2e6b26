//! One short run in a lab that is already open, from the command line that would repeat it.

use clap::Parser;

use shortwire_measure::{Error, Result};
use shortwire_model::condition::{Metric, Reading};
use shortwire_sys::stop::Stop;

use crate::args::{Cli, Command};
use crate::stage::Stage;

const SHORT: &str = "--duration 300ms --warmup 50ms";

pub fn run(stage: &mut Stage, command: &str, metric: &str, stop: &Stop) -> Result<f64> {
    let metric: Metric = metric.parse().map_err(|error| Error::failed(format!("{error}")))?;
    let words = shlex::split(&format!("{command} {SHORT}")).unwrap_or_default();
    let (config, args) = match Cli::parse_from(words).command {
        Command::Ping(ping) => (ping.config()?, ping.client),
        Command::Load(load) => (load.config()?, load.client),
        _ => unreachable!("a trial is a ping or a load"),
    };
    let outcome = stage.run(&args, config, stop)?;
    match (outcome.reading(&metric), outcome.run.error) {
        _ if stop.is_raised() => Err(Error::failed("it was interrupted.")),
        (Reading::Value(value), None) => Ok(value),
        (_, error) => Err(Error::failed(format!(
            "`{command}` gave no result: {}",
            error.unwrap_or("most requests were lost.".into())
        ))),
    }
}
