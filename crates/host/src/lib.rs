//! Internal to shortwire: reads a host into a snapshot, and finds what is wrong with it.

#![forbid(unsafe_code)]

mod accounting;
mod case;
pub mod doctor;
mod drivers;
mod placement;
pub mod read;
mod rules;
pub mod top;
pub mod tune;

/// Its message names the operation, the object, the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The arguments or an input file are at fault.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// An error's text without its number.
fn cause(error: &std::io::Error) -> String {
    error.to_string().split(" (os error").next().unwrap_or_default().to_lowercase()
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
