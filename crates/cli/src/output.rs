//! Where a command's document and messages go.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use shortwire_measure::{Context, Error, Result};
use shortwire_model::Document;
use shortwire_report::text;
use tempfile::NamedTempFile;

use crate::args::OutputArgs;

/// Writes a line on stderr. Having nowhere to say it is no reason to stop.
pub fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", text::printable(line));
}

pub fn is_stdout(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|name| path == Path::new(name))
}

/// A path that can't be written is a bad argument, and is found before the run rather than after it.
pub fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::invalid(
        Error::cannot(
            format_args!("write {path:?}"),
            cause,
            "Choose a file in a folder that exists and is writable.",
        )
        .message,
    )
}

/// A reader that has gone away, such as `head`, has all that it wanted.
pub fn unless_pipe_closed(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// Refuses two outputs to one place, and an output over an input. `files` are the flags besides `args`.
pub fn check_paths(args: &OutputArgs, files: &[(&str, &Option<PathBuf>)]) -> Result<()> {
    let json = args.json.then(|| PathBuf::from("-"));
    let out = args.out.clone().filter(|path| !(args.json && is_stdout(path)));
    let named = [&[("--json", &json), ("--out", &out)], files].concat();
    let identity = |path: &Path| {
        (!is_stdout(path)).then(|| path.canonicalize().or_else(|_| path::absolute(path)).unwrap_or_default())
    };
    let used: Vec<_> = named
        .iter()
        .filter_map(|(flag, path)| Some((flag, path.as_deref()?)))
        .filter(|(_, path)| *path != Path::new("/dev/null"))
        .collect();
    for (index, (flag, path)) in used.iter().enumerate() {
        if let Some((earlier, _)) = used[..index].iter().find(|(_, other)| identity(other) == identity(path))
        {
            let place = if is_stdout(path) { "stdout".into() } else { format!("{path:?}") };
            return Err(Error::invalid(format!(
                "{earlier} and {flag} both use {place}. Give each a file of its own."
            )));
        }
    }
    Ok(())
}

enum Destination {
    /// Written beside its place and then renamed, so that an earlier result is never half replaced.
    Replaced(PathBuf),
    /// A pipe, a device or an inherited descriptor.
    InPlace(File),
    Stdout,
}

fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::metadata(folder)?;
    let permissions = fs::metadata(path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let draft = tempfile::Builder::new().prefix(".shortwire").permissions(permissions).tempfile_in(folder);
    // Its errors name the draft, which means nothing to the user.
    draft.map_err(|error| error.kind().into())
}

impl Destination {
    fn prepare(path: &Path) -> io::Result<Self> {
        if is_stdout(path) {
            return Ok(Self::Stdout);
        }
        if path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let is_descriptor =
            ["/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|start| path.starts_with(start));
        // `canonicalize` reads links itself, so the kernel must first agree to follow them (fs.protected_symlinks).
        let path = match fs::metadata(path) {
            Ok(found) if is_descriptor || !found.is_file() => {
                return File::options().append(true).open(path).map(Self::InPlace);
            }
            Ok(_) => fs::canonicalize(path)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => path.to_owned(),
            Err(error) => return Err(error),
        };
        draft_beside(&path).map(|_| Self::Replaced(path))
    }

    fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => {
                unless_pipe_closed(io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()))
            }
            Self::InPlace(mut file) => file.write_all(bytes),
            Self::Replaced(path) => {
                let mut draft = draft_beside(&path)?;
                draft.as_file_mut().write_all(bytes)?;
                draft.as_file().sync_all()?;
                draft.persist(path).map(drop).map_err(|error| error.error)
            }
        }
    }
}

/// A file that is written whole at the end, and known to be writable from the start.
pub struct Saved(PathBuf, Destination);

impl Saved {
    pub fn prepare(path: &Path) -> Result<Self> {
        Ok(Self(path.to_owned(), Destination::prepare(path).map_err(|cause| unwritable(path, &cause))?))
    }

    pub fn write(self, bytes: &[u8]) -> Result<()> {
        self.1.write(bytes).doing(format_args!("write {:?}", self.0))
    }
}

fn encode(document: &Document) -> Result<String> {
    Ok(serde_json::to_string_pretty(document).map_err(io::Error::from).doing("encode the result")? + "\n")
}

pub struct Output {
    json: bool,
    quiet: bool,
    saved: Option<Saved>,
    /// Set when a stream has stdout, so that the summary goes to stderr.
    pub stdout_is_taken: bool,
}

impl Output {
    pub fn prepare(args: &OutputArgs) -> Result<Self> {
        let file = args.out.as_deref().filter(|path| !is_stdout(path));
        let json = args.json || args.out.as_deref().is_some_and(is_stdout);
        Ok(Self {
            json,
            quiet: args.quiet,
            saved: file.map(Saved::prepare).transpose()?,
            stdout_is_taken: false,
        })
    }

    pub fn progress(&self, line: &str) {
        if !self.quiet {
            say(line);
        }
    }

    /// Only saves the document, if that was asked for.
    pub fn save(self, document: &Document) -> Result<()> {
        self.saved.map_or(Ok(()), |saved| saved.write(encode(document)?.as_bytes()))
    }

    /// Prints and saves the document, then gives its `notes`. One failing doesn't prevent the other.
    pub fn deliver(self, document: &Document, notes: &[String]) -> Result<()> {
        let shown = if self.json { encode(document)? } else { text::document(document) };
        if !self.json {
            self.progress("");
        }
        let (stdout_is_taken, saved) = (self.stdout_is_taken, self.save(document));
        let printed = match stdout_is_taken {
            true => io::stderr().write_all(shown.as_bytes()),
            false => io::stdout().write_all(shown.as_bytes()).and_then(|()| io::stdout().flush()),
        };
        notes.iter().for_each(|note| say(&format!("note: {note}")));
        saved.and(unless_pipe_closed(printed).doing("print the result"))
    }
}
