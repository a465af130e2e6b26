//! One error type for everything that opens or drives a datapath.

use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request makes no sense, on any host.
    Invalid,
    /// This host could not do it.
    Failed,
    /// The peer could not be reached.
    Unreachable,
}

/// Its message names the operation, the object, the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Invalid, message: message.into() }
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Failed, message: message.into() }
    }

    /// "cannot `action`: `cause`. `fix`"
    pub fn cannot(action: impl fmt::Display, cause: &io::Error, fix: &str) -> Self {
        let fix = match cause.raw_os_error() {
            Some(libc::EMFILE) => &format!(
                "This process may have {} descriptors open: raise the limit with `ulimit -n`, or use fewer flows.",
                shortwire_sys::limits::descriptor_limit()
            ),
            _ => fix,
        };
        let cause = cause.to_string();
        let cause = cause.split(" (os error").next().unwrap_or_default();
        Self::failed(format!("cannot {action}: {cause}. {fix}").trim_end())
    }
}

pub trait Context<T> {
    /// Says what was being done, as in "open a socket".
    fn doing(self, action: impl fmt::Display) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    #[inline]
    fn doing(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::cannot(action, &cause, ""))
    }
}
