//! Internal to shortwire: `serve`, `ping` and `load`.

#![forbid(unsafe_code)]

mod checks;
pub mod client;
mod common;
mod distribution;
mod egress;
mod facts;
mod ids;
pub mod interval_log;
mod ledger;
mod pacer;
pub mod protocol;
mod resolve;
pub mod serve;
mod tally;

pub use checks::refuse;
use checks::require;
pub use common::Common;
pub use distribution::Distribution;
pub use facts::{nanos, this_host, timestamp};
pub use ledger::HORIZON_TIMEOUTS;
pub use protocol::Secret;
pub use protocol::dns::{Edns, Queries};
pub use protocol::payload::Payload;
pub use protocol::radius::Login;
pub use protocol::snmp::Oid;
pub use resolve::{Family, resolve};
pub use shortwire_datapath::Stamps;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
