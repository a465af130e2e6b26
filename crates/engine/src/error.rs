//! The library's error.

use std::fmt;

/// Why a server could not start or had to stop. The text names the cause and, where there is one,
/// the fix.
#[derive(Debug)]
pub struct Error(pub(crate) shortwire_base::Error);

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Error {}
