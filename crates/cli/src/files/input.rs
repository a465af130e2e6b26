//! Reading the files that users name. `-` is stdin.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::OnceLock;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;
use shortwire_base::{Error, Result};
use shortwire_model::units::show_count;

use super::{is_stdin, registry, unreadable};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";

pub type Reader = Box<dyn Read>;

pub fn open(role: &str, path: &Path) -> Result<Reader> {
    registry::protect_input(role, path)?;
    if is_stdin(path) {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(
        File::open(path).map_err(|cause| unreadable(path, &cause))?,
    ))
}

/// For a file that an experiment reads once for each variant, which stdin can't give. So stdin is
/// kept in memory, up to `limit`.
pub fn open_again(role: &str, path: &Path, limit: u64) -> Result<Reader> {
    static STDIN: OnceLock<Vec<u8>> = OnceLock::new();
    let reader = open(role, path)?;
    if !is_stdin(path) {
        return Ok(reader);
    }
    let mut bytes = Vec::new();
    if STDIN.get().is_none() {
        bytes = read_up_to(reader, path, limit)?;
    }
    if bytes.len() as u64 > limit {
        return Err(Error::invalid(format!(
            "{role} takes {} bytes from stdin at most.",
            show_count(limit)
        )));
    }
    Ok(Box::new(&STDIN.get_or_init(|| bytes)[..]))
}

/// The first bytes, and a reader that still has them.
pub fn peek(mut reader: Reader, len: u64) -> io::Result<(Vec<u8>, Reader)> {
    let mut start = Vec::new();
    reader.by_ref().take(len).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(reader))))
}

pub fn uncompressed(reader: Reader, path: &Path) -> Result<Reader> {
    let (start, reader) =
        peek(reader, XZ_MAGIC.len() as u64).map_err(|cause| unreadable(path, &cause))?;
    Ok(if start.starts_with(GZIP_MAGIC) {
        Box::new(MultiGzDecoder::new(reader))
    } else if start.starts_with(XZ_MAGIC) {
        Box::new(XzReader::new(BufReader::new(reader), true))
    } else {
        reader
    })
}

/// A byte order mark is taken off, and UTF-16 becomes UTF-8. Other bytes pass as they are.
pub fn decoded(reader: Reader) -> impl BufRead {
    let decoder = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(reader);
    BufReader::with_capacity(1 << 16, decoder)
}

/// Reads one byte past `limit`, so that the caller can tell.
pub fn read_up_to(reader: impl Read, path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| unreadable(path, &cause))?;
    Ok(bytes)
}

pub(super) fn too_large(path: &Path, limit: u64) -> Error {
    Error::invalid(format!(
        "{path:?} is larger than {} MiB, so it is not the right file.",
        limit >> 20
    ))
}

pub fn text(role: &str, path: &Path, limit: u64) -> Result<String> {
    text_of(open(role, path)?, path, limit)
}

pub fn text_of(file: Reader, path: &Path, limit: u64) -> Result<String> {
    let bytes = read_up_to(decoded(uncompressed(file, path)?), path, limit)?;
    if bytes.len() as u64 > limit {
        return Err(too_large(path, limit));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
