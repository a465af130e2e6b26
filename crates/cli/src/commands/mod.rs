//! One module for each command.

pub mod accelerate;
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
pub mod tune;
pub mod watch;
