//! `shortwire profile`.

use shortwire_measure::{Context, Error, Result};
use shortwire_model::Document;
use shortwire_model::units::show_duration;
use shortwire_trace::profile;

use crate::Status;
use crate::args::ProfileArgs;
use crate::output::{self, Output, Saved, is_stdout};

pub fn run(args: &ProfileArgs) -> Result<Status> {
    let config = args.config()?;
    output::check_paths(&args.output, &[("--svg", &args.svg), ("--folded", &args.folded)])?;
    let mut output = Output::prepare(&args.output)?;
    output.stdout_is_taken = [&args.svg, &args.folded].into_iter().flatten().any(|path| is_stdout(path));
    let [svg, folded] = [&args.svg, &args.folded].map(|path| path.as_deref().map(Saved::prepare).transpose());
    let (svg, folded, stop) = (svg?, folded?, crate::stop_on_signals()?);
    let begun =
        || output.progress(&format!("sampling for {} ...", show_duration(config.duration.as_nanos() as f64)));
    let (profile, stacks) = profile::run(&config, &stop, begun)?;

    let title = config
        .pid
        .map_or("Kernel stacks of the host".into(), |pid| format!("Kernel stacks of process {pid}"));
    let draw = |file: Saved| match stacks.samples() {
        0 => Err(Error::failed(
            "there is no flame graph, because no sample found a CPU busy. Profile under load.",
        )),
        _ => file.write(&stacks.flame_graph(&title).doing("draw the flame graph")?),
    };
    let files =
        folded.map_or(Ok(()), |file| file.write(stacks.folded().as_bytes())).and(svg.map_or(Ok(()), draw));
    let notes = profile.notes.clone();
    output.deliver(&Document::Profile(Box::new(profile)), &notes).and(files).map(|()| Status::Done)
}
