//! A plan as a shell script or a systemd unit, for the next boot.

mod script;
mod unit;

pub use script::shell_script;
pub use unit::systemd_unit;
