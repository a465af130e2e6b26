//! Snapshots of another time or host: a saved tree, or a saved document.

use std::path::Path;

use shortwire_model::snapshot::Snapshot;

use super::document::document;
use super::tree::Tree;
use super::{from_tree, narrow, nics, processes};
use crate::{Error, Result, cause};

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

/// The lookups need their lists in order, which a file that someone has edited may not be.
fn put_in_order(snapshot: &mut Snapshot) {
    snapshot.cpus.sort_by_key(|cpu| cpu.id);
    snapshot.irqs.sort_by_key(|irq| irq.number);
    snapshot.processes.sort_by_key(|process| process.pid);
    snapshot.nics.iter_mut().for_each(|nic| nic.queues.sort_by_key(|queue| queue.index));
    snapshot.outer.iter_mut().for_each(|outer| put_in_order(outer));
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
