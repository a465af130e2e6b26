//! One short run in a lab that is already open, from the command line that would repeat it.

use clap::Parser;

use shortwire_base::{Error, Result};
use shortwire_experiment::topology::{RunSpec, Topology};
use shortwire_model::condition::Metric;
use shortwire_sys::stop::Stop;

use crate::args::{Cli, Command};

const SHORT: &str = "--duration 300ms --warmup 50ms";

/// One of our own command lines for a ping or a load.
pub fn parse(command: &str) -> Result<RunSpec> {
    match Cli::parse_from(shlex::split(command).unwrap_or_default()).command {
        Command::Ping(ping) => ping.client.spec(ping.config()?),
        Command::Load(load) => load.client.spec(load.config()?),
        _ => unreachable!("a trial is a ping or a load"),
    }
}

pub fn run(topology: &mut Topology, command: &str, metric: &str, stop: &Stop) -> Result<f64> {
    let (metric, spec) = (Metric::named(metric), parse(&format!("{command} {SHORT}"))?);
    let outcome = topology.run(&spec, stop)?;
    match (outcome.reading(&metric).value(), outcome.run.error) {
        _ if stop.is_interrupted() => Err(Error::interrupted("it was interrupted.")),
        (Some(value), None) => Ok(value),
        (_, error) => Err(Error::failed(format!(
            "`{command}` gave no result: {}",
            error.unwrap_or("most requests were lost.".into())
        ))),
    }
}
