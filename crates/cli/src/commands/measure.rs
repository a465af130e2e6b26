//! `shortwire ping` and `shortwire load`.

use shortwire_experiment::lab::{self, Lab};
use shortwire_measure::client::{Client, Config, Mode};
use shortwire_measure::{Family, Result, resolve};
use shortwire_model::Document;
use shortwire_model::units::Cpus;
use shortwire_report::text;

use crate::Status;
use crate::args::ClientArgs;
use crate::output::{Output, say};
use crate::streams::{self, Streams};

/// Checks a run, and places it on the lab's CPUs if it uses the lab.
pub fn prepare(args: &ClientArgs, mut config: Config) -> Result<Client> {
    if args.lab && config.common.cpus == Cpus::Auto {
        config.common.cpus = lab::client_cpus(config.common.workers.unwrap_or(1))?;
    }
    let client = Client::new(&config)?;
    args.fail_if.iter().try_for_each(|condition| client.check_condition(condition))?;
    Ok(client)
}

pub fn run(args: &ClientArgs, config: Config) -> Result<Status> {
    let has_response = matches!(config.mode, Mode::Rate { .. });
    let protocol = config.common.protocol;
    let client = prepare(args, config)?;
    streams::check_paths(args)?;
    let mut output = Output::prepare(&args.output)?;
    let (target, mut lab) = match &args.target {
        Some(target) => {
            (resolve(&target.host, target.port.unwrap_or(protocol.default_port()), args.family())?, None)
        }
        None => {
            let server = args.server_config()?;
            let mut lab = Lab::enter(args.family() == Family::V6)?;
            (lab.serve(server, &client, args.lab_napi.unwrap_or_default())?, Some(lab))
        }
    };
    client.check_target(target)?;
    let mut streams = Streams::open(args)?;
    output.stdout_is_taken = streams.use_stdout();

    let stop = super::stop_on_signals()?;
    let mut header = Some(text::interval_header(has_response));
    let mut outcome = client.run(target, &stop, |interval, samples| {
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

    let run = outcome.run;
    let streamed = streams.finish(&run);
    let delivered = output.deliver(&Document::Run(Box::new(run.clone())), &run.notes);
    let errors: Vec<String> = run
        .error
        .into_iter()
        .chain([streamed, delivered].into_iter().filter_map(|result| Some(result.err()?.message)))
        .collect();
    errors.iter().for_each(|error| say(&format!("error: {error}")));
    let mut status = if errors.is_empty() { Status::Done } else { Status::Failed };
    for checked in run.conditions.iter().filter(|checked| checked.holds) {
        say(&format!("failed: {}: {}", checked.condition, checked.explanation));
        status = Status::ConditionHolds;
    }
    Ok(status)
}
