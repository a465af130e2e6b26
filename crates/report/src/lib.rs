//! Internal to shortwire: documents as text, CSV and HTML.

#![forbid(unsafe_code)]

pub mod csv;
pub mod html;
pub mod netpipe;
pub mod prometheus;
pub mod text;
pub mod verdict;
mod words;
