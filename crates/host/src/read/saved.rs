//! Snapshots of another time or host: a saved tree, or a saved document.

use std::fs;
use std::path::Path;

use serde_json::Value;
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::snapshot::Snapshot;

use super::tree::Tree;
use super::{from_tree, narrow, nics, processes};
use crate::{Error, Result, cause};

const LARGEST_DOCUMENT: u64 = 1 << 30;

fn from_folder(folder: &Path) -> Result<Snapshot> {
    let tree = Tree::saved(folder)
        .map_err(|error| Error::Invalid(format!("cannot read {folder:?}: {}.", cause(&error))))?;
    let mut snapshot = from_tree(&tree, nics::saved(&tree));
    if snapshot.cpus.is_empty()
        && snapshot.nics.is_empty()
        && snapshot.counters.is_empty()
        && snapshot.sysctls.is_empty()
        && snapshot.sockets.is_none()
    {
        return Err(Error::Invalid(format!(
            "{folder:?} holds nothing about a host. Give the folder that has proc/ and sys/ in it, such as an unpacked sosreport."
        )));
    }
    processes::read(&tree, &mut snapshot, None);
    ["firewall", "audit", "qdiscs", "ntuple rules"]
        .into_iter()
        .for_each(|what| tree.mark_absent(what, "only a live host can say"));
    Ok(Snapshot { absent: tree.into_absent(), ..snapshot })
}

/// PowerShell saves redirected output as UTF-16, and other editors add a byte order mark.
pub fn as_utf8(bytes: Vec<u8>) -> Vec<u8> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
            .into_bytes()
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => rest.into(),
        _ => bytes,
    }
}

pub fn decode(bytes: Vec<u8>) -> String {
    String::from_utf8(as_utf8(bytes))
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// The lookups need their lists in order, which a file that someone has edited may not be.
fn put_in_order(snapshot: &mut Snapshot) {
    snapshot.cpus.sort_by_key(|cpu| cpu.id);
    snapshot.irqs.sort_by_key(|irq| irq.number);
    snapshot.processes.sort_by_key(|process| process.pid);
    snapshot.nics.iter_mut().for_each(|nic| nic.queues.sort_by_key(|queue| queue.index));
    snapshot.outer.iter_mut().for_each(|outer| put_in_order(outer));
}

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

fn from_file(path: &Path) -> Result<Snapshot> {
    let mut snapshot =
        document(path, "snapshot", "`shortwire snapshot --out FILE`, or unpack an archive first")?;
    put_in_order(&mut snapshot);
    Ok(snapshot)
}

pub fn open(path: &Path, interface: Option<&str>) -> Result<Snapshot> {
    let mut snapshot = if path.is_dir() { from_folder(path) } else { from_file(path) }?;
    interface.map_or(Ok(()), |name| narrow(&mut snapshot.nics, name)).map(|()| snapshot)
}
