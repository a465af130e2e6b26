//! Internal to shortwire: the hosts that a command works on.
//!
//! A [`Host`] is this one, or one that an [`Agent`] acts on for us. The agent is this same program:
//! a child process, the far end of the [`lab`], or what a [`launch::Launcher`] has started
//! elsewhere.

#![forbid(unsafe_code)]

pub mod agent;
pub mod claims;
pub mod generators;
mod host;
pub mod jobs;
pub mod lab;
pub mod launch;
pub mod lockout;
mod login;
pub mod server;
pub mod shell;
pub mod trial_setup;
mod veth;

pub use agent::Agent;
pub use host::{Here, Host};
