//! Internal to shortwire: `explain`, `profile`, `budget`, and the probes of `watch`.

#![forbid(unsafe_code)]

mod activity;
pub mod budget;
mod drop_watch;
mod drops;
mod layout;
mod ongoing;
pub mod port;
pub mod ports;
mod probes;
mod processes;
pub mod profile;
mod server;
mod step;
mod symbols;
mod tail;
mod timeline;
pub mod trips;
mod user_symbols;
mod waterfall;

pub use drop_watch::DropWatch;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
