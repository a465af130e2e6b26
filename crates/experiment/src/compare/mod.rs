//! `compare`: an experiment's file, its rounds, and what they show.

mod analysis;
pub mod builtin;
mod contrast;
pub mod experiment;
pub mod file;
pub mod rounds;
mod rules;
mod run;
mod runner;
pub mod saved;
#[cfg(test)]
mod tests;
pub mod variant;

pub use analysis::{Column, Sample, analyse};
pub use contrast::{CONFIDENCE, Judge};
pub use rules::{Overrides, Rules};
pub use run::{Admitted, Comparing, Testbench};
pub use runner::{Options, TrialRunner};

pub const DEFAULT_MARGIN: f64 = 0.05;
