//! `shortwire profile`.

use shortwire_base::{Context, Error, Result};
use shortwire_model::Document;
use shortwire_model::units::show_duration;
use shortwire_trace::profile;

use crate::Status;
use crate::args::ProfileArgs;
use crate::files::Saved;
use crate::output::Output;

pub fn run(args: &ProfileArgs) -> Result<Status> {
    let config = args.config()?;
    let output = Output::prepare(&args.output)?;
    let svg = Saved::prepare_if_given("--svg", &args.svg)?;
    let folded = Saved::prepare_if_given("--folded", &args.folded)?;
    let stop = crate::stop_on_signals()?;
    let begun = || {
        output.progress(&format!(
            "sampling for {} ...",
            show_duration(config.duration.as_nanos() as f64)
        ))
    };
    let (profile, stacks) = profile::run(&config, &stop, begun)?;

    let title = config
        .pid
        .map_or("Kernel stacks of the host".into(), |pid| {
            format!("Kernel stacks of process {pid}")
        });
    let draw = |file: Saved| match stacks.samples() {
        0 => Err(Error::failed(
            "there is no flame graph, because no sample found a CPU busy. Profile under load.",
        )),
        _ => file.write(&stacks.flame_graph(&title).doing("draw the flame graph")?),
    };
    let files = folded
        .map_or(Ok(()), |file| {
            file.write_result(stacks.folded().as_bytes(), stacks.samples() == 0)
        })
        .and(svg.map_or(Ok(()), draw));
    let notes = profile.notes.clone();
    output
        .deliver(&Document::Profile(Box::new(profile)), &notes)
        .and(files)
        .map(|()| Status::Done)
}
