//! Keeps an output from replacing an input or another output. Nothing here reads or writes a file's
//! contents.
//!
//! A command registers all its files before it writes any, so their order doesn't matter.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use shortwire_base::{Error, Result};

use super::{folder_of, is_stdin, is_stdout};

/// A device and an inode.
type Inode = (u64, u64);

/// What a path leads to, through any links.
#[derive(PartialEq)]
enum Target {
    Stdin,
    Stdout,
    Existing(Inode),
    /// A name that a folder doesn't have yet.
    New(Inode, OsString),
    /// All that lies under a folder's real path.
    Tree(PathBuf),
}

struct Use {
    /// The flag, or what the file is to the command.
    role: String,
    is_output: bool,
    path: PathBuf,
    target: Target,
}

static USES: Mutex<Vec<Use>> = Mutex::new(Vec::new());

fn uses() -> MutexGuard<'static, Vec<Use>> {
    USES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn inode(metadata: &Metadata) -> Inode {
    (metadata.dev(), metadata.ino())
}

/// The file that the shell has redirected a descriptor to.
fn redirection(descriptor: BorrowedFd<'_>) -> Option<Target> {
    let metadata = File::from(descriptor.try_clone_to_owned().ok()?)
        .metadata()
        .ok()?;
    metadata
        .is_file()
        .then(|| Target::Existing(inode(&metadata)))
}

impl Use {
    fn lies_in(&self, other: &Self) -> bool {
        let Target::Tree(root) = &other.target else {
            return false;
        };
        self.is_output
            && self
                .path
                .canonicalize()
                .is_ok_and(|real| real.starts_with(root))
    }

    fn clashes_with(&self, other: &Self) -> bool {
        match (&self.target, &other.target) {
            (Target::Stdin, Target::Stdin) => self.role != other.role,
            _ if !self.is_output && !other.is_output => false,
            (ours, theirs) => ours == theirs || self.lies_in(other) || other.lies_in(self),
        }
    }
}

fn add(role: &str, is_output: bool, path: &Path, target: Target) -> Result<()> {
    let new = Use {
        role: role.into(),
        is_output,
        path: path.into(),
        target,
    };
    let mut uses = uses();
    // Inputs can be thousands, and need no comparing with each other.
    let may_clash = |earlier: &&Use| is_output || earlier.is_output || new.target == Target::Stdin;
    if let Some(earlier) = uses
        .iter()
        .filter(may_clash)
        .find(|earlier| earlier.clashes_with(&new))
    {
        let place = match &new.target {
            Target::Stdin => "stdin".into(),
            Target::Stdout => "stdout".into(),
            _ if is_output => format!("{path:?}"),
            _ => format!("{:?}", earlier.path),
        };
        return Err(Error::invalid(format!(
            "{} and {role} both use {place}. Give each a file of its own.",
            earlier.role
        )));
    }
    uses.push(new);
    Ok(())
}

pub fn protect_input(role: &str, path: &Path) -> Result<()> {
    let target = if is_stdin(path) {
        add(role, false, path, Target::Stdin)?;
        redirection(io::stdin().as_fd())
    } else {
        fs::metadata(path)
            .ok()
            .filter(Metadata::is_file)
            .map(|found| Target::Existing(inode(&found)))
    };
    match target {
        Some(target) => add(role, false, path, target),
        None => Ok(()),
    }
}

pub fn protect_tree(role: &str, path: &Path) -> Result<()> {
    match path.canonicalize() {
        Ok(root) => add(role, false, path, Target::Tree(root)),
        Err(_) => Ok(()),
    }
}

/// Takes each word of a shell command that names a file as an input.
pub fn protect_files_named_in(role: &str, command: &str) -> Result<()> {
    let words = shlex::split(command).unwrap_or_default();
    let pieces = command.split(|c: char| c.is_whitespace() || "=<>;&|()`'\"".contains(c));
    for word in words.iter().map(String::as_str).chain(pieces) {
        let path = Path::new(word);
        if !is_stdin(path) && !is_stdout(path) {
            protect_input(role, path)?;
        }
    }
    Ok(())
}

/// The journals in a state folder are all that can undo a tuning.
pub fn protect_journals(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(b"journal-")
        {
            protect_input("the journal", &entry.path())?;
        }
    }
    Ok(())
}

pub(super) fn claim_output(role: &str, path: &Path) -> Result<()> {
    let target = if is_stdout(path) {
        add(role, true, path, Target::Stdout)?;
        redirection(io::stdout().as_fd())
    } else {
        match fs::metadata(path) {
            // Such as /dev/null, which any number of outputs can share.
            Ok(found) if found.file_type().is_char_device() => None,
            Ok(found) => Some(Target::Existing(inode(&found))),
            Err(_) => {
                let folder = fs::metadata(folder_of(path)).ok();
                folder
                    .zip(path.file_name())
                    .map(|(folder, name)| Target::New(inode(&folder), name.into()))
            }
        }
    };
    match target {
        Some(target) => add(role, true, path, target),
        None => Ok(()),
    }
}

pub fn is_stdout_taken() -> bool {
    uses().iter().any(|used| used.target == Target::Stdout)
}
