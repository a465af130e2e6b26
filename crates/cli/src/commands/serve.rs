//! `shortwire serve`.

use std::os::fd::AsFd;
use std::time::Instant;

use shortwire_base::{Context, Result};
use shortwire_measure::serve;
use shortwire_model::Document;
use shortwire_report::text;
use shortwire_sys::poll;

use crate::Status;
use crate::args::ServeArgs;
use crate::output::Output;

pub fn run(args: &ServeArgs) -> Result<Status> {
    let config = args.server.config()?;
    let output = Output::prepare(&args.output)?;
    let stop = crate::stop_on_signals()?;
    let serving = serve::start(&config, &stop)?;
    let cpus: Option<Vec<usize>> = serving.cpus().iter().copied().collect();
    output.progress(&format!(
        "listening on {} ({} over {}, {}, {})",
        serving.address(),
        config.protocol,
        config.common.transport.to_string().to_uppercase(),
        serving.io(),
        if serving.cpus().is_empty() {
            "inside the kernel".into()
        } else {
            text::workers(serving.cpus().len(), cpus.as_deref())
        },
    ));

    let started = Instant::now();
    loop {
        let left_ns = args
            .duration
            .map(|duration| duration.saturating_sub(started.elapsed()).as_nanos() as u64);
        if stop.is_raised() || left_ns == Some(0) {
            break;
        }
        poll::wait_readable([Some(stop.as_fd())], left_ns).doing("wait for a signal")?;
    }
    let served = serving.finish()?;
    let notes = served.notes.clone();
    output.deliver(&Document::Serve(Box::new(served)), &notes)?;
    Ok(Status::Done)
}
