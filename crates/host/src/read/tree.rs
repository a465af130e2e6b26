//! The files that a snapshot is read from: this host's, or a saved copy of another's.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use encoding_rs_io::DecodeReaderBytes;
use shortwire_model::snapshot::Absent;
use shortwire_sys::text;

/// Twenty times the /proc/interrupts of a host with 1,152 CPUs and 4,000 IRQs.
const LARGEST_FILE: u64 = 1 << 30;
const LARGEST_SMALL_FILE: u64 = 16 << 20;

pub struct Tree {
    root: PathBuf,
    pub is_live: bool,
    /// The folders that depend on the network namespace.
    pub net: String,
    /// `None` where it would show another one.
    pub class_net: Option<String>,
    absent: RefCell<Vec<Absent>>,
}

impl Tree {
    pub fn live() -> Self {
        Self {
            root: "/".into(),
            is_live: true,
            net: "proc/thread-self/net".into(),
            class_net: Some("sys/class/net".into()),
            absent: RefCell::default(),
        }
    }

    pub fn saved(folder: &Path) -> io::Result<Self> {
        let mut tree = Self {
            root: folder.canonicalize()?,
            is_live: false,
            net: "proc/net".into(),
            ..Self::live()
        };
        // In a sosreport proc/net is a link, or only the collecting process's own folder was kept.
        if tree.list(&tree.net).is_empty() {
            let mut folders = tree
                .list("proc")
                .into_iter()
                .map(|name| format!("proc/{name}/net"));
            tree.net = folders
                .find(|folder| !tree.list(folder).is_empty())
                .unwrap_or(tree.net);
        }
        Ok(tree)
    }

    /// A saved tree may come from anyone, so its links must not lead out of it.
    fn resolve(&self, path: &str) -> io::Result<PathBuf> {
        if self.is_live {
            return Ok(self.root.join(path));
        }
        let real = self.root.join(path).canonicalize()?;
        if !real.starts_with(&self.root) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(real)
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn Read>> {
        let path = self.resolve(path)?;
        if self.is_live {
            return Ok(Box::new(File::open(path)?));
        }
        // Opening a pipe or a device could hang.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        Ok(Box::new(DecodeReaderBytes::new(File::open(path)?)))
    }

    pub fn exists(&self, path: &str) -> bool {
        self.resolve(path).is_ok_and(|path| path.exists())
    }

    pub fn text(&self, path: &str) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.open(path)?
            .take(LARGEST_SMALL_FILE)
            .read_to_end(&mut bytes)?;
        Ok(text::from_bytes(&bytes))
    }

    pub fn value<T: FromStr>(&self, path: &str) -> Option<T> {
        self.text(path).ok()?.trim().parse().ok()
    }

    /// For a file that may be large. A last line without its end was cut short, and is left out.
    pub fn lines(&self, path: &str) -> io::Result<impl Iterator<Item = String> + use<>> {
        let mut reader = BufReader::with_capacity(1 << 16, self.open(path)?.take(LARGEST_FILE));
        let mut line = Vec::new();
        Ok(std::iter::from_fn(move || {
            line.clear();
            reader
                .by_ref()
                .take(LARGEST_SMALL_FILE)
                .read_until(b'\n', &mut line)
                .ok()?;
            Some(text::from_bytes(line.strip_suffix(b"\n")?.trim_ascii_end()))
        }))
    }

    /// The names in a folder, sorted.
    pub fn list(&self, path: &str) -> Vec<String> {
        let Ok(entries) = self.resolve(path).and_then(fs::read_dir) else {
            return Vec::new();
        };
        let mut names: Vec<String> = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// The numbers that follow `prefix` in a folder's names, in rising order.
    pub fn numbered<T: FromStr + Ord>(&self, path: &str, prefix: &str) -> Vec<T> {
        let mut numbers: Vec<T> = self
            .list(path)
            .iter()
            .filter_map(|name| name.strip_prefix(prefix)?.parse().ok())
            .collect();
        numbers.sort();
        numbers
    }

    /// The last part of what a link points to.
    pub fn link_name(&self, folder: &str, name: &str) -> Option<String> {
        let target = fs::read_link(self.resolve(folder).ok()?.join(name)).ok()?;
        Some(target.file_name()?.to_str()?.to_owned())
    }

    pub fn mark_absent(&self, what: impl Into<String>, reason: impl Into<String>) {
        self.absent.borrow_mut().push(Absent {
            what: what.into(),
            reason: reason.into(),
        });
    }

    /// Records why `what` is missing, if it is. `source` is the file or the interface that it comes
    /// from.
    pub fn need<T>(&self, what: &str, source: &str, result: io::Result<T>) -> Option<T> {
        let source = source.replace("thread-self/", "");
        let note = |error: &io::Error| match error.kind() {
            io::ErrorKind::NotFound if self.is_live => format!("this kernel has no /{source}"),
            io::ErrorKind::NotFound => format!("the folder has no {source}"),
            io::ErrorKind::PermissionDenied if shortwire_sys::capability::is_root() => {
                format!("reading {source} needs root on the host itself")
            }
            io::ErrorKind::PermissionDenied => format!("reading {source} needs root"),
            io::ErrorKind::InvalidData => format!("{source} is empty or damaged"),
            _ => format!("cannot read {source}: {}", crate::cause(error)),
        };
        result
            .inspect_err(|error| self.mark_absent(what, note(error)))
            .ok()
    }

    /// Reads a file's lines with `parse`, which gives `None` if they make no sense.
    pub fn parse<T>(
        &self,
        what: &str,
        path: &str,
        parse: impl FnOnce(&mut dyn Iterator<Item = String>) -> Option<T>,
    ) -> Option<T> {
        let parsed = self
            .lines(path)
            .and_then(|mut lines| parse(&mut lines).ok_or(io::ErrorKind::InvalidData.into()));
        self.need(what, path, parsed)
    }

    pub fn into_absent(self) -> Vec<Absent> {
        self.absent.into_inner()
    }
}
