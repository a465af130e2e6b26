//! Internal to shortwire: runs, series of runs, and experiments.
//!
//! A [`topology::RunSpec`] says what to run, and a [`topology::Topology`] where. All else here
//! makes many such runs, and judges them.

#![forbid(unsafe_code)]

pub mod budget;
pub mod capacity;
pub mod compare;
pub mod prove;
pub mod selftest;
pub mod statistics;
pub mod sweep;
pub mod topology;
