//! Internal to shortwire: reads a host into a snapshot, and finds what is wrong with it.

#![forbid(unsafe_code)]

mod accounting;
mod delta;
pub mod doctor;
mod drivers;
mod placement;
pub mod read;
mod rules;
mod services;
pub mod top;
pub mod tune;

/// An error of the system, as part of a sentence.
fn cause(error: &std::io::Error) -> String {
    shortwire_base::describe(error).to_lowercase()
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
