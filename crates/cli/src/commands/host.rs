//! `shortwire snapshot` and `shortwire doctor`.

use shortwire_base::Result;
use shortwire_host::doctor::diagnose;
use shortwire_model::Document;
use shortwire_model::units::show_duration;
use shortwire_remote::jobs::{Sampled, Sampling};
use shortwire_report::prometheus;

use crate::Status;
use crate::args::{DoctorArgs, SnapshotArgs};
use crate::files::{Saved, documents};
use crate::output::{Output, apply_fail_if, say};

pub fn snapshot(args: &SnapshotArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    let mut host = args.far.connect()?;
    let snapshot = match &args.from {
        Some(path) => documents::host(path, args.scope.interface.as_deref()),
        None => host.snapshot(args.scope.scope()),
    };
    output.deliver(&Document::Snapshot(Box::new(snapshot?)), &[])?;
    Ok(Status::Done)
}

fn sample(args: &DoctorArgs, output: &Output) -> Result<Sampled> {
    let mut host = args.far.connect()?;
    if !args.from.is_empty() {
        let open =
            |path: &std::path::PathBuf| documents::host(path, args.scope.interface.as_deref());
        return Ok(Sampled {
            snapshots: args.from.iter().map(open).collect::<Result<_>>()?,
            ..Sampled::default()
        });
    }
    let sampling = Sampling {
        scope: args.scope.scope(),
        duration: args.duration,
        profiles: args.profile,
    };
    let begun = || {
        output.progress(&format!(
            "sampling for {} ...",
            show_duration(args.duration.as_nanos() as f64)
        ))
    };
    host.sample(sampling, &crate::stop_on_signals()?, &begun)
}

pub fn doctor(args: &DoctorArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    let metrics = Saved::prepare_if_given("--prometheus", &args.prometheus)?;
    let Sampled {
        snapshots: mut samples,
        extras,
        notes,
    } = sample(args, &output)?;
    let now = samples.pop().unwrap_or_default();
    let mut doctor = diagnose(samples.first(), &now, args.goal, extras)?;
    doctor.notes.extend(notes);
    let figures = serde_json::to_value(&doctor).unwrap_or_default();
    doctor.conditions = args
        .fail_if
        .iter()
        .map(|condition| condition.check_as_failure(condition.metric.read(&figures)))
        .collect();

    let written = match metrics {
        Some(file) => file.write(prometheus::metrics(&doctor, &now).as_bytes()),
        None => Ok(()),
    };
    let notes = doctor.notes.clone();
    let conditions = doctor.conditions.clone();
    let delivered = output
        .deliver(&Document::Doctor(Box::new(doctor)), &notes)
        .and(written);
    let status = match delivered {
        Ok(()) => Status::Done,
        Err(error) => {
            say(&format!("error: {error}"));
            Status::Failed
        }
    };
    Ok(apply_fail_if(&conditions, status))
}
