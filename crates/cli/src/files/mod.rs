//! The files that a command reads and writes. Each is opened through here, so that no output can
//! replace an input.

mod archive;
mod deferred;
pub mod documents;
pub mod input;
pub mod registry;
mod saved;

use std::io;
use std::path::Path;

use shortwire_base::{Error, ErrorKind};

pub use deferred::Deferred;
pub use saved::Saved;

fn is_stdin(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"]
        .iter()
        .any(|name| path == Path::new(name))
}

pub fn is_stdout(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"]
        .iter()
        .any(|name| path == Path::new(name))
}

/// Whether a path stands for one of this process's descriptors, and so means nothing to another.
pub fn is_descriptor(path: &Path) -> bool {
    let starts = ["/dev/stderr", "/dev/fd", "/proc/self/fd"];
    is_stdin(path) || is_stdout(path) || starts.iter().any(|start| path.starts_with(start))
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    Error::cannot(format_args!("read {path:?}"), cause, "").with_kind(ErrorKind::Invalid)
}

/// A path that can't be written is a bad argument, and is found before the run rather than after
/// it.
fn unwritable(path: &Path, cause: &io::Error) -> Error {
    let fix = "Choose a file that may be written, in a folder that exists.";
    Error::cannot(format_args!("write {path:?}"), cause, fix).with_kind(ErrorKind::Invalid)
}

/// A reader that has gone away, such as `head`, has all that it wanted.
pub fn unless_pipe_closed(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
