//! Internal to shortwire: `watch` and `history`.
//!
//! Each second the collector reads the probes, the detector looks for incidents in what it read,
//! and the writer's thread puts both in the store. Another thread runs `doctor`'s checks.

#![forbid(unsafe_code)]

mod checks;
mod collector;
mod container;
mod drop_reasons;
pub mod endpoint;
mod incidents;
pub mod recorder;
pub mod store;
mod writer;

pub use drop_reasons::DropReasons;
