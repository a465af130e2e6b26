//! Internal to shortwire: the error that every crate returns. Code goes by its kind, and people by
//! its text.

#![forbid(unsafe_code)]

pub mod parameter;

use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The request makes no sense, on any host.
    Invalid,
    /// This host could not do it.
    Failed,
    /// It could with more privileges.
    Forbidden,
    /// The peer could not be reached.
    Unreachable,
    /// The peer did not answer a source address that the user chose.
    NoWayBack,
    /// It was told to stop, and nothing went wrong.
    Interrupted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    /// Names the operation, the object, the cause and, where there is one, the fix.
    message: String,
    /// What the user wrote that brought it about, such as a file's line and key.
    location: Option<String>,
    /// The `errno` behind it.
    pub os_error: Option<i32>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            location: None,
            os_error: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Forbidden, message)
    }

    pub fn interrupted(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Interrupted, message)
    }

    /// A failure whose kind follows from `cause`.
    pub fn caused_by(cause: &io::Error, message: impl Into<String>) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::PermissionDenied => ErrorKind::Forbidden,
            _ => ErrorKind::Failed,
        };
        Self {
            os_error: cause.raw_os_error(),
            ..Self::new(kind, message)
        }
    }

    /// "cannot `action`: `cause`. `fix`"
    pub fn cannot(action: impl fmt::Display, cause: &io::Error, fix: &str) -> Self {
        let fix = match cause.raw_os_error() {
            Some(libc::EMFILE) => &format!(
                "This process may have {} descriptors open: raise the limit with `ulimit -n`, or \
                 use fewer flows.",
                shortwire_sys::limits::descriptor_limit()
            ),
            _ => fix,
        };
        Self::caused_by(
            cause,
            format!("cannot {action}: {}. {fix}", describe(cause)).trim_end(),
        )
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Blames it on a place in the user's input, instead of on any that it had.
    pub fn at(self, location: impl Into<String>) -> Self {
        let message = format!("{}.", self.message.trim_end_matches('.'));
        Self {
            message,
            location: Some(location.into()),
            ..self
        }
    }

    /// The same error in other words, which are made from its present ones.
    pub fn reworded(self, reword: impl FnOnce(&Self) -> String) -> Self {
        Self {
            message: reword(&self),
            location: None,
            ..self
        }
    }

    pub fn without_location(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Some(location) => write!(formatter, "{location}: {}", self.message),
            None => formatter.write_str(&self.message),
        }
    }
}

impl std::error::Error for Error {}

/// An error of the system without its number.
pub fn describe(cause: &io::Error) -> String {
    cause
        .to_string()
        .split(" (os error")
        .next()
        .unwrap_or_default()
        .into()
}

/// Fails with [`ErrorKind::Invalid`] and a formatted message, unless a condition holds.
#[macro_export]
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err($crate::Error::invalid(format!($($message)+)));
        }
    };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kind_comes_from_the_cause_and_not_from_the_words() {
        let cannot = |code| Error::cannot("open /root", &io::Error::from_raw_os_error(code), "");
        assert_eq!(cannot(libc::EPERM).kind, ErrorKind::Forbidden);
        assert_eq!(cannot(libc::ENOENT).kind, ErrorKind::Failed);
        assert_eq!(
            cannot(libc::ENOENT).to_string(),
            "cannot open /root: No such file or directory."
        );
    }

    #[test]
    fn a_later_location_replaces_an_earlier_one() {
        let error = Error::invalid("it is wrong").at("a flag").at("line 3");
        assert_eq!(
            (error.to_string().as_str(), error.without_location()),
            ("line 3: it is wrong.", "it is wrong.")
        );
    }
}
