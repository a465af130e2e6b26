//! A file that is written whole at the end, and known to be writable from the start.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use shortwire_base::{Context, Result};
use shortwire_report::html;
use tempfile::NamedTempFile;

use super::{folder_of, is_descriptor, is_stdout, registry, unless_pipe_closed, unwritable};
use crate::output::say;

pub(super) enum Destination {
    /// A plain file, by its real path. It may not exist yet.
    File(PathBuf),
    /// A pipe, a device or an inherited descriptor.
    Appended(File),
    Stdout,
}

fn draft_beside(path: &Path, mode: u32) -> io::Result<NamedTempFile> {
    fs::metadata(folder_of(path))?;
    let mut builder = tempfile::Builder::new();
    let draft = builder
        .prefix(".shortwire")
        .permissions(Permissions::from_mode(mode));
    // Its errors name the draft, which means nothing to the user.
    draft
        .tempfile_in(folder_of(path))
        .map_err(|error| error.kind().into())
}

/// Writes beside the file and then renames, so that an earlier result is never half replaced.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    let mut draft = draft_beside(path, if old.is_some() { 0o600 } else { 0o666 })?;
    if let Some(old) = old {
        fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
        draft.as_file().set_permissions(old.permissions())?;
    }
    draft.as_file_mut().write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|error| error.error)
}

fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
    // A dangling symlink is written through, since a rename would replace the link.
    if path.is_symlink() {
        return fs::write(path, bytes);
    }
    match replace(path, bytes) {
        // The owner or the folder is not ours to change, or the file is a mount, as in a container.
        Err(error)
            if matches!(
                error.kind(),
                PermissionDenied | InvalidInput | ResourceBusy | ReadOnlyFilesystem
            ) =>
        {
            fs::write(path, bytes)
        }
        other => other,
    }
}

impl Destination {
    fn open(path: &Path) -> io::Result<Self> {
        if is_stdout(path) {
            return Ok(Self::Stdout);
        }
        if path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        // `canonicalize` reads links itself, so the kernel must first agree to follow them
        // (fs.protected_symlinks).
        match fs::metadata(path) {
            Ok(found) if is_descriptor(path) || !found.is_file() => {
                File::options().append(true).open(path).map(Self::Appended)
            }
            // Checked by hand, because root could open a read-only file for writing.
            Ok(found) if found.permissions().readonly() => Err(io::Error::other("it is read-only")),
            Ok(_) => {
                File::options().write(true).open(path)?;
                fs::canonicalize(path).map(Self::File)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                draft_beside(path, 0o600).map(|_| Self::File(path.to_owned()))
            }
            Err(error) => Err(error),
        }
    }

    /// Checks that an output may be written, and changes nothing.
    pub(super) fn prepare(role: &str, path: &Path) -> Result<Self> {
        registry::claim_output(role, path)?;
        Self::open(path).map_err(|cause| unwritable(path, &cause))
    }

    pub(super) fn has_contents(&self) -> bool {
        matches!(self, Self::File(path) if fs::metadata(path).is_ok_and(|found| found.len() > 0))
    }
}

pub(super) fn say_kept(path: &Path) {
    say(&format!(
        "note: Nothing was measured, so {path:?} is left as it was."
    ));
}

pub struct Saved {
    path: PathBuf,
    destination: Destination,
}

impl Saved {
    pub fn prepare(role: &str, path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            destination: Destination::prepare(role, path)?,
        })
    }

    pub fn prepare_if_given(role: &str, path: &Option<PathBuf>) -> Result<Option<Self>> {
        path.as_deref()
            .map(|path| Self::prepare(role, path))
            .transpose()
    }

    /// Whether a page may go to a name that the user didn't give: it is free, or holds one of our
    /// pages.
    pub fn is_free_for_a_page(path: &Path) -> bool {
        let holds_our_page = || {
            let mut start = Vec::new();
            let read = File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut start));
            read.is_ok() && html::is_our_page(&String::from_utf8_lossy(&start))
        };
        fs::symlink_metadata(path).is_err() || (path.is_file() && holds_our_page())
    }

    pub fn is_plain_file(&self) -> bool {
        matches!(self.destination, Destination::File(_))
    }

    pub fn write(self, bytes: &[u8]) -> Result<()> {
        self.rewrite(bytes)
    }

    /// For a plain file that is replaced again and again.
    pub fn rewrite(&self, bytes: &[u8]) -> Result<()> {
        let written = match &self.destination {
            Destination::Stdout => unless_pipe_closed(
                io::stdout()
                    .write_all(bytes)
                    .and_then(|()| io::stdout().flush()),
            ),
            Destination::Appended(file) => (&*file).write_all(bytes),
            Destination::File(path) => write_file(path, bytes),
        };
        written.doing(format_args!("write {:?}", self.path))
    }

    /// A result in which nothing was measured doesn't take the place of an earlier one.
    pub fn write_result(self, bytes: &[u8], measured_nothing: bool) -> Result<()> {
        if measured_nothing && self.destination.has_contents() {
            say_kept(&self.path);
            return Ok(());
        }
        self.write(bytes)
    }
}
