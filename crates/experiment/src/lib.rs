//! Internal to shortwire: the lab, other hosts, the agent that acts there, and series of runs.

#![forbid(unsafe_code)]

pub mod agent;
pub mod capacity;
pub mod claims;
pub mod compare;
pub mod conditions;
pub mod generators;
pub mod jobs;
pub mod lab;
pub mod launch;
pub mod lockout;
mod login;
pub mod prove;
pub mod remote;
pub mod selftest;
pub mod shell;
pub mod statistics;
pub mod topology;
