//! Opening a saved document.

use std::fs;
use std::path::Path;

use serde_json::Value;
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::encoding::decode;

use crate::{Error, Result, cause};

const LARGEST_DOCUMENT: u64 = 1 << 30;

/// Opens a saved document of one `kind`, which `command` makes.
pub fn document<T: serde::de::DeserializeOwned>(path: &Path, kind: &str, command: &str) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Label {
        kind: Option<Value>,
        version: Option<u32>,
    }
    let invalid = |problem: String| Error::Invalid(format!("{path:?} {problem}"));
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| {
            std::io::Read::read_to_end(&mut std::io::Read::take(file, LARGEST_DOCUMENT), &mut bytes)
        })
        .map_err(|error| invalid(format!("cannot be read: {}.", cause(&error))))?;
    let text = decode(bytes);
    let damaged = |error| invalid(format!("is not a {kind}: {error}. Save one with {command}."));
    let label: Label = serde_json::from_str(&text).map_err(damaged)?;
    match label.version.filter(|_| label.kind.is_some_and(|found| found == kind)) {
        Some(..=DOCUMENT_VERSION) => serde_json::from_str(&text).map_err(damaged),
        Some(version) => Err(invalid(format!(
            "has version {version}, and this release reads up to {DOCUMENT_VERSION}. Use a newer shortwire."
        ))),
        None => Err(invalid(format!("is not a {kind}. Save one with {command}."))),
    }
}
