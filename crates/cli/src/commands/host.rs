//! `shortwire snapshot` and `shortwire doctor`.

use std::os::fd::AsFd;

use shortwire_host::doctor::{Extras, diagnose};
use shortwire_host::read;
use shortwire_measure::{Context, Error, Result, nanos};
use shortwire_model::Document;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::units::show_duration;
use shortwire_report::prometheus;
use shortwire_sys::{clock, poll, stop::Stop};
use shortwire_trace::{DropWatch, profile};

use crate::Status;
use crate::args::{DoctorArgs, SnapshotArgs};
use crate::output::{self, Output, Saved, is_stdout, say};

const PROFILE_FREQUENCY: f64 = 997.0;

pub fn failure(error: shortwire_host::Error) -> Error {
    match error {
        shortwire_host::Error::Invalid(message) => Error::invalid(message),
        shortwire_host::Error::Failed(message) => Error::failed(message),
    }
}

/// Sleeps until a moment on the monotonic clock, or until `stop` is raised.
pub fn sleep_until(deadline_ns: u64, stop: &Stop) -> Result<()> {
    while let Some(ns @ 1..) = deadline_ns.checked_sub(clock::now_ns()).filter(|_| !stop.is_raised()) {
        poll::wait_readable([Some(stop.as_fd())], Some(ns)).doing("wait")?;
    }
    Ok(())
}

pub fn snapshot(args: &SnapshotArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    let snapshot = match &args.from {
        Some(path) => read::open(path, args.scope.interface.as_deref()),
        None => args.scope.place()?.snapshot(),
    };
    output.deliver(&Document::Snapshot(Box::new(snapshot.map_err(failure)?)), &[]).map(|()| Status::Done)
}

fn sample(args: &DoctorArgs, output: &Output, notes: &mut Vec<String>) -> Result<(Vec<Snapshot>, Extras)> {
    let (place, stop) = (args.scope.place()?, super::stop_on_signals()?);
    let mut drops = DropWatch::start(&place.network);
    // Counted from here, so that they cover the same time as the snapshots.
    let mut take_drops = || drops.as_mut().map_err(|reason| reason.clone()).and_then(DropWatch::take);
    let _ = take_drops();
    let before = place.snapshot().map_err(failure)?;
    let deadline_ns = clock::now_ns().saturating_add(nanos(args.duration));
    output.progress(&format!("sampling for {} ...", show_duration(args.duration.as_nanos() as f64)));
    let config =
        profile::Config { pid: None, cpus: None, duration: args.duration, frequency: PROFILE_FREQUENCY };
    let profiled = args.profile.then(|| profile::run(&config, &stop, || {})).transpose();
    let profile = profiled
        .inspect_err(|error| notes.push(format!("There is no profile: {error}")))
        .ok()
        .flatten()
        .map(|(profile, _)| profile);
    sleep_until(deadline_ns, &stop)?;
    let kernel_drops = Some(take_drops());
    Ok((vec![before, place.snapshot().map_err(failure)?], Extras { kernel_drops, profile }))
}

pub fn doctor(args: &DoctorArgs) -> Result<Status> {
    for path in &args.from {
        output::check_paths(
            &args.output,
            &[("--from", &Some(path.clone())), ("--prometheus", &args.prometheus)],
        )?;
    }
    output::check_paths(&args.output, &[("--prometheus", &args.prometheus)])?;
    let (mut output, mut notes) = (Output::prepare(&args.output)?, Vec::new());
    output.stdout_is_taken = args.prometheus.as_deref().is_some_and(is_stdout);
    let metrics = args.prometheus.as_deref().map(Saved::prepare).transpose()?;
    let (mut samples, extras) = match args.from.is_empty() {
        true => sample(args, &output, &mut notes)?,
        false => {
            let open = |path: &std::path::PathBuf| {
                read::open(path, args.scope.interface.as_deref()).map_err(failure)
            };
            (args.from.iter().map(open).collect::<Result<_>>()?, Extras::default())
        }
    };
    let now = samples.pop().unwrap_or_default();
    let mut doctor = diagnose(samples.first(), &now, args.goal, extras).map_err(failure)?;
    doctor.notes.extend(notes);
    let figures = serde_json::to_value(&doctor).unwrap_or_default();
    doctor.conditions = args
        .fail_if
        .iter()
        .map(|condition| condition.check_as_failure(condition.metric.read(&figures)))
        .collect();

    let written = metrics.map_or(Ok(()), |file| file.write(prometheus::metrics(&doctor, &now).as_bytes()));
    let (notes, conditions) = (doctor.notes.clone(), doctor.conditions.clone());
    let delivered = output.deliver(&Document::Doctor(Box::new(doctor)), &notes).and(written);
    let status = delivered.map_or_else(
        |error| {
            say(&format!("error: {error}"));
            Status::Failed
        },
        |()| Status::Done,
    );
    Ok(super::judge(&conditions, status))
}
