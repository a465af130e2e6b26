//! Refusing a configuration that makes no sense.

use shortwire_base::{Error, Result};

pub fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(problem())) }
}

/// Fails with the first of `problems` that applies.
pub fn refuse(problems: &[(bool, &str)]) -> Result<()> {
    problems.iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, problem)| Err(Error::invalid(*problem)))
}
