//! What the `shortwire` command needs beyond the public API: TCP, and every count of a worker. It
//! may change in any release.

use std::time::Duration;

use shortwire_datapath::stream::Framing;

pub use crate::settings::Pinning;
pub use crate::worker::{Details, Worker};
use crate::{Builder, Error, WorkerStats};

/// Serves TCP connections instead of datagrams.
pub fn over_tcp(
    mut builder: Builder,
    framing: Framing,
    congestion: Option<String>,
    stall_timeout: Duration,
) -> Builder {
    let options = &mut builder.0.options;
    options.framing = Some(framing);
    options.congestion = congestion;
    options.stall_timeout = stall_timeout;
    builder
}

pub fn details(stats: WorkerStats) -> Details {
    stats.0
}

/// The error with its kind.
pub fn cause(error: Error) -> shortwire_base::Error {
    error.0
}
