//! One module for each command.

pub mod budget;
pub mod demo;
pub mod explain;
pub mod measure;
pub mod profile;
pub mod serve;
mod trial;

use shortwire_measure::{Context, Result};
use shortwire_sys::stop::Stop;

/// A stop that SIGINT and SIGTERM raise, so that the command still gives its result.
fn stop_on_signals() -> Result<Stop> {
    Stop::new().and_then(|stop| stop.raise_on_signals().map(|()| stop)).doing("handle signals")
}
