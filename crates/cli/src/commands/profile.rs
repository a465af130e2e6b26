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

    let title = match config.pid {
        Some(pid) => format!("Stacks of process {pid}"),
        None => "Kernel stacks of the host".into(),
    };
    let draw = |file: Saved| match stacks.samples() {
        0 => Err(Error::failed(
            "there is no flame graph, because no sample found a CPU busy. Profile under load.",
        )),
        _ => file.write(&stacks.flame_graph(&title).doing("draw the flame graph")?),
    };
    // Every output is tried before any failure is returned.
    let folded_written = match folded {
        Some(file) => file.write_result(stacks.folded().as_bytes(), stacks.samples() == 0),
        None => Ok(()),
    };
    let svg_written = match svg {
        Some(file) => draw(file),
        None => Ok(()),
    };
    let notes = profile.notes.clone();
    output.deliver(&Document::Profile(Box::new(profile)), &notes)?;
    folded_written?;
    svg_written?;
    Ok(Status::Done)
}
