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
#[cfg(test)]
mod planner_tests;
mod revert;
pub mod selftest;
mod services;
#[cfg(test)]
mod simulated;
mod steer;
mod values;

pub use apply::{Prepared, Watchdog};
pub use export::{shell_script, systemd_unit};
pub use journal::Journal;
pub use planner::{Request, plan};
pub use revert::{confirm, confirm_own, revert, revert_one, status, watch};
pub use steer::{Steering, steered_groups};
