//! Internal to shortwire: `serve`, `ping` and `load`.

#![forbid(unsafe_code)]

pub mod client;
mod common;
mod distribution;
mod egress;
mod facts;
mod ids;
pub mod interval_log;
mod ledger;
mod pacer;
mod resolve;
pub mod serve;
mod tally;

pub use common::Common;
pub use distribution::Distribution;
pub use facts::{nanos, this_host, timestamp};
pub use ledger::HORIZON_TIMEOUTS;
pub use resolve::{Family, resolve};
pub use shortwire_datapath::Stamps;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
