//! Opening stored results, plans and hosts.

use std::fs;
use std::io::{BufRead, Read};
use std::path::Path;

use shortwire_base::{Context, Error, ErrorKind, Result};
use shortwire_host::read::{self, SAVED_PARTS};
use shortwire_model::Document;
use shortwire_model::intervals::Gatherer;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::tune::Plan;

use super::input::{self, Reader};
use super::{archive, registry, unreadable};
use crate::output::say;

/// Intervals don't count, since they are summed as they are read.
const MAX_BYTES: u64 = 1 << 30;
/// A longer line is read with the rest of its file.
const LONGEST_LINE: u64 = 16 << 20;

/// Whether parsing it would take far more memory than its size suggests, since even the shortest
/// value takes some. No real document comes near these limits.
fn is_too_dense(json: &[u8]) -> bool {
    let count = |wanted: u8| json.iter().filter(|&&byte| byte == wanted).count();
    count(b',') > 1_000_000 + json.len() / 4 || count(b'{') > 100_000 + json.len() / 24
}

#[derive(Default)]
struct Found {
    documents: Vec<Document>,
    /// Those since the last finished result, which has its own in its timeline.
    intervals: Gatherer,
    is_any: bool,
}

impl Found {
    fn add(&mut self, document: Document) {
        self.is_any = true;
        if let Document::Interval(interval) = document {
            self.intervals.add(&interval);
        } else {
            self.intervals = Gatherer::default();
            self.documents.push(document);
        }
    }
}

/// Parses one line at a time, since the JSON lines of a long run are larger than memory. It stops
/// at the first line that is no whole document, and returns that with the number of lines before
/// it.
fn parse_lines(
    reader: &mut impl BufRead,
    path: &Path,
    found: &mut Found,
) -> Result<(Vec<u8>, u64)> {
    let mut text = Vec::new();
    let mut lines = 0;
    let mut kept_bytes = 0;
    loop {
        text.clear();
        let read = reader
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut text);
        let len = read.map_err(|cause| unreadable(path, &cause))? as u64;
        if len == 0 || is_too_dense(&text) {
            break;
        }
        if !text.trim_ascii().is_empty() {
            let Ok(document) = serde_json::from_slice(&text) else {
                break;
            };
            if !matches!(document, Document::Interval(_)) {
                kept_bytes += len;
            }
            found.add(document);
        }
        if kept_bytes > MAX_BYTES {
            return Err(input::too_large(path, MAX_BYTES));
        }
        lines += 1;
    }
    Ok((text, lines))
}

/// One document, or several as in JSON lines. `refusal` makes the error from what is wrong with the
/// text.
fn parse(reader: Reader, path: &Path, refusal: impl Fn(&str) -> Error) -> Result<Vec<Document>> {
    let mut reader = input::decoded(reader);
    let mut found = Found::default();
    let (text, lines) = parse_lines(&mut reader, path, &mut found)?;

    if !found.is_any && fs::metadata(path).is_ok_and(|file| file.len() > MAX_BYTES) {
        return Err(input::too_large(path, MAX_BYTES));
    }
    let is_last_line_cut = found.is_any && !text.is_empty() && !text.ends_with(b"\n");
    // The rest is parsed as a whole. Blank lines stand in for those already taken, so that an error
    // still has the right line number.
    let earlier_lines = std::io::repeat(b'\n').take(lines);
    let rest = input::read_up_to(
        earlier_lines.chain(&text[..]).chain(reader),
        path,
        MAX_BYTES,
    )?;
    if rest.len() as u64 > MAX_BYTES {
        return Err(input::too_large(path, MAX_BYTES));
    }
    if is_too_dense(&rest) {
        return Err(refusal("it has far more values than a result of its size"));
    }
    for document in serde_json::Deserializer::from_str(&String::from_utf8_lossy(&rest)).into_iter()
    {
        match document {
            Ok(document) => found.add(document),
            Err(error) if error.is_eof() && is_last_line_cut => {
                say(&format!(
                    "note: The last line of {path:?} was cut short, and is left out."
                ));
            }
            Err(error) => return Err(refusal(&error.to_string())),
        }
    }
    if let Some(unfinished) = found.intervals.finish() {
        found
            .documents
            .push(Document::Intervals(Box::new(unfinished)));
    }
    if found.documents.is_empty() {
        Err(refusal("it holds nothing"))
    } else {
        Ok(found.documents)
    }
}

fn open(role: &str, path: &Path) -> Result<Reader> {
    input::uncompressed(input::open(role, path)?, path)
}

pub fn results(role: &str, path: &Path) -> Result<Vec<Document>> {
    parse(open(role, path)?, path, |problem| {
        Error::invalid(format!(
            "{path:?} is no result that can be opened: {problem}. Save one with any command's \
             --out."
        ))
    })
}

/// The file's only document, if `pick` takes it. `command` is what saves one of that `kind`.
fn only<T>(
    reader: Reader,
    path: &Path,
    [kind, command]: [&str; 2],
    pick: fn(Document) -> Option<T>,
) -> Result<T> {
    let refusal = |problem: &str| {
        Error::invalid(format!(
            "{path:?} is not a {kind}: {problem}. Save one with `{command}`."
        ))
    };
    let [document] = parse(reader, path, refusal)?
        .try_into()
        .map_err(|_| refusal("it holds several documents"))?;
    let found = document.kind();
    pick(document).ok_or_else(|| refusal(&format!("its kind is {found:?}")))
}

pub fn plan(path: &Path) -> Result<Plan> {
    let pick = |document| match document {
        Document::Plan(plan) => Some(*plan),
        _ => None,
    };
    only(
        open("the plan", path)?,
        path,
        ["plan", "shortwire tune plan --out FILE"],
        pick,
    )
}

/// A saved snapshot, a folder with a copy of /proc and /sys, or an archive of such a folder.
pub fn host(path: &Path, interface: Option<&str>) -> Result<Snapshot> {
    if path.is_dir() {
        for part in SAVED_PARTS {
            registry::protect_tree("--from", &path.join(part))?;
        }
        return read::from_folder(path, path, interface);
    }
    let peeked = input::peek(open("--from", path)?, archive::HEADER_BYTES);
    let (start, reader) = peeked.map_err(|cause| unreadable(path, &cause))?;
    if archive::is_tar(&start) {
        let folder = tempfile::tempdir().doing("make a temporary folder")?;
        let root = archive::unpack(reader, folder.path()).map_err(|cause| {
            let fix = "Unpack it yourself, and give the folder.";
            Error::cannot(format_args!("unpack {path:?}"), &cause, fix)
                .with_kind(ErrorKind::Invalid)
        })?;
        return read::from_folder(&root, path, interface);
    }
    let pick = |document| match document {
        Document::Snapshot(snapshot) => Some(*snapshot),
        _ => None,
    };
    let snapshot = only(
        reader,
        path,
        ["snapshot", "shortwire snapshot --out FILE"],
        pick,
    )?;
    read::from_document(snapshot, interface)
}
