//! Changing a host reversibly: a plan, the settings that it names, and the journal that undoes
//! them.

mod apply;
mod expand;
mod export;
mod irqbalance;
mod journal;
mod kernel;
mod machine;
mod place;
mod planner;
mod prepare;
mod revert;
pub mod selftest;
mod services;
#[cfg(test)]
mod simulated;
mod steer;
mod values;

pub use apply::Watchdog;
pub use export::{shell_script, systemd_unit};
pub use journal::Journal;
pub use planner::{Request, plan};
pub use prepare::Prepared;
pub use revert::{confirm, confirm_own, revert, revert_one, status, watch};
pub use steer::{Steering, steered_groups};
