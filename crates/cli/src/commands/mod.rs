//! One module for each command.

pub mod budget;
pub mod compare;
pub mod demo;
pub mod explain;
pub mod host;
pub mod manuals;
pub mod measure;
pub mod profile;
mod prove;
pub mod report;
pub mod series;
pub mod serve;
pub mod top;
mod trial;
pub mod tune;

use shortwire_model::run::Checked;

use crate::Status;
use crate::output::say;

/// Names the `--fail-if` conditions that hold. Any that does wins over `status`.
fn judge(conditions: &[Checked], mut status: Status) -> Status {
    for checked in conditions.iter().filter(|checked| checked.holds) {
        say(&format!("failed: {}: {}", checked.condition, checked.explanation));
        status = Status::ConditionHolds;
    }
    status
}
