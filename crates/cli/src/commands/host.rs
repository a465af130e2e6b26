//! `shortwire snapshot` and `shortwire doctor`.

use shortwire_experiment::agent::Site;
use shortwire_experiment::errands::{Sampled, Sampling, failure};
use shortwire_host::doctor::diagnose;
use shortwire_host::read;
use shortwire_measure::Result;
use shortwire_model::Document;
use shortwire_model::units::show_duration;
use shortwire_report::prometheus;

use crate::Status;
use crate::args::{DoctorArgs, SnapshotArgs};
use crate::output::{self, Output, Saved, is_stdout, say};

pub fn snapshot(args: &SnapshotArgs) -> Result<Status> {
    output::check_paths(&args.output, &[("--from", &args.from)])?;
    let output = Output::prepare(&args.output)?;
    let mut far = args.ssh.connect()?;
    let snapshot = match &args.from {
        Some(path) => read::open(path, args.scope.interface.as_deref()).map_err(failure),
        None => Site(far.as_mut()).snapshot(args.scope.scope()),
    };
    output.deliver(&Document::Snapshot(Box::new(snapshot?)), &[]).map(|()| Status::Done)
}

fn sample(args: &DoctorArgs, output: &Output) -> Result<Sampled> {
    let mut far = args.ssh.connect()?;
    if !args.from.is_empty() {
        let open =
            |path: &std::path::PathBuf| read::open(path, args.scope.interface.as_deref()).map_err(failure);
        return Ok(Sampled {
            snapshots: args.from.iter().map(open).collect::<Result<_>>()?,
            ..Sampled::default()
        });
    }
    let sampling = Sampling { scope: args.scope.scope(), duration: args.duration, profiles: args.profile };
    let begun =
        || output.progress(&format!("sampling for {} ...", show_duration(args.duration.as_nanos() as f64)));
    Site(far.as_mut()).sample(sampling, &crate::stop_on_signals()?, begun)
}

pub fn doctor(args: &DoctorArgs) -> Result<Status> {
    for path in &args.from {
        output::check_paths(
            &args.output,
            &[("--from", &Some(path.clone())), ("--prometheus", &args.prometheus)],
        )?;
    }
    output::check_paths(&args.output, &[("--prometheus", &args.prometheus)])?;
    let mut output = Output::prepare(&args.output)?;
    output.stdout_is_taken = args.prometheus.as_deref().is_some_and(is_stdout);
    let metrics = args.prometheus.as_deref().map(Saved::prepare).transpose()?;
    let Sampled { snapshots: mut samples, extras, notes } = sample(args, &output)?;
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
