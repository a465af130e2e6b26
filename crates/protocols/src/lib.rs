//! Internal to shortwire: wire formats. Nothing here touches a socket.
//!
//! Each protocol is one module with two types. Its `Spec` is what the user asked for, checked. Its
//! `Client` is a [`Codec`], which writes requests and recognises replies for one worker.

#![forbid(unsafe_code)]

mod bytes;
mod codec;
mod inputs;
#[macro_use]
mod list;
mod spec;
#[cfg(test)]
mod tests;

pub use codec::{Answer, Codec, IdSpace, MAX_ANSWER_KINDS, Matching, Reply, Request};
pub use inputs::{DEFAULT_SIZE, Inputs, Secret, Sizes};
pub use spec::{Context, Facts, Spec, WithCodec};

pub mod cache;
pub mod dns;
pub mod echo;
pub mod memcached;
pub mod native;
pub mod ntp;
pub mod payload;
pub mod radius;
pub mod redis;
pub mod session;
pub mod snmp;
pub mod sockperf;

protocols! {
    Native in native,
    Echo in echo,
    Sockperf in sockperf,
    Dns in dns,
    Ntp in ntp,
    Radius in radius,
    Snmp in snmp,
    Redis in redis,
    Memcached in memcached,
    Payload in payload,
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
