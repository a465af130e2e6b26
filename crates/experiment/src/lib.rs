//! Internal to shortwire: the lab, and the agent that acts at its far end.

#![forbid(unsafe_code)]

pub mod agent;
pub mod lab;
pub mod statistics;
