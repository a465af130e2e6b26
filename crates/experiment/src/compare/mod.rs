//! `compare`: an experiment's file, its rounds, and what they show.
//!
//! A *trial* measures one variant once, and gives a [`Sample`]. A *round* is one trial of every
//! variant. A variant passes through these types:
//!
//! 1. [`experiment::Variant`]: its text in the file.
//! 2. [`variant::VariantSpec`]: that text, parsed.
//! 3. [`Admitted`]: the spec, once the hosts have checked its settings.
//! 4. [`Column`]: its samples, one for each round.
//! 5. [`shortwire_model::compare::Variant`]: its figures and verdict in the document.
//!
//! Start reading at [`Comparing::run`].

mod analysis;
pub mod builtin;
mod comparing;
mod contrast;
mod criteria;
pub mod document;
pub mod experiment;
pub mod file;
pub mod rounds;
mod sample;
pub mod saved;
mod testbench;
#[cfg(test)]
mod tests;
mod trial_runner;
pub mod variant;

pub use analysis::{Column, analyse};
pub use comparing::Comparing;
pub use contrast::{CONFIDENCE, Judge};
pub use criteria::{Criteria, Overrides};
pub use sample::{Sample, StageTime, Tail};
pub use testbench::{Admitted, Testbench, label};
pub use trial_runner::{TrialOptions, TrialRunner};

pub const DEFAULT_MARGIN: f64 = 0.05;
