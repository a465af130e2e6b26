//! Internal to shortwire: documents as text and CSV.

#![forbid(unsafe_code)]

pub mod csv;
pub mod netpipe;
pub mod prometheus;
pub mod text;
