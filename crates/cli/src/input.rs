//! Reading the files that users name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use shortwire_measure::{Error, Result};
use shortwire_model::Document;
use shortwire_model::encoding::decode;

const MAX_DOCUMENT_BYTES: usize = 1 << 30;

/// Reads one byte past `limit`, so that the caller can tell.
pub fn bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes)
        .map_err(|cause| Error::invalid(Error::cannot(format_args!("read {path:?}"), &cause, "").message))
}

pub fn text(path: &Path, limit: usize) -> Result<String> {
    match bytes(path, limit)? {
        bytes if bytes.len() > limit => Err(Error::invalid(format!(
            "{path:?} is larger than {} MiB, so it is not the right file.",
            limit >> 20
        ))),
        bytes => Ok(decode(bytes)),
    }
}

/// One, or several as in JSON lines. Their intervals are left out, since a run has those in its timeline.
pub fn documents(path: &Path) -> Result<Vec<Document>> {
    let problem = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!(
            "{path:?} is no result that can be opened: {cause}. Save one with any command's --out."
        ))
    };
    let text = text(path, MAX_DOCUMENT_BYTES)?;
    let all = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .filter(|found| !matches!(found, Ok(Document::Interval(_))));
    let documents: Vec<Document> = all.collect::<serde_json::Result<_>>().map_err(|cause| problem(&cause))?;
    if documents.is_empty() { Err(problem(&"it holds no finished one")) } else { Ok(documents) }
}
