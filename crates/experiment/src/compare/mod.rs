//! `compare`: an experiment's file, its rounds, and what they show.

mod analysis;
pub mod builtin;
mod contrast;
pub mod file;
pub mod rounds;
pub mod saved;
#[cfg(test)]
mod tests;

pub use analysis::{Column, Sample, analyse};
pub use contrast::{CONFIDENCE, Judge};

pub const DEFAULT_MARGIN: f64 = 0.05;
