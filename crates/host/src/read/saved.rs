//! Snapshots of another time or host: a saved tree, or a saved document.

use std::path::Path;

use shortwire_base::{Error, Result};
use shortwire_model::snapshot::Snapshot;

use super::tree::Tree;
use super::{from_tree, narrow, nics, processes};
use crate::cause;

/// What is read of a saved folder.
pub const SAVED_PARTS: [&str; 4] = ["proc", "sys", "sos_commands", "hostname"];

/// Errors call the folder `name`.
pub fn from_folder(folder: &Path, name: &Path, interface: Option<&str>) -> Result<Snapshot> {
    let tree = Tree::saved(folder)
        .map_err(|error| Error::invalid(format!("cannot read {name:?}: {}.", cause(&error))))?;
    let mut snapshot = from_tree(&tree, nics::saved(&tree));
    if snapshot.cpus.is_empty()
        && snapshot.nics.is_empty()
        && snapshot.counters.is_empty()
        && snapshot.sysctls.is_empty()
        && snapshot.sockets.is_none()
    {
        return Err(Error::invalid(format!(
            "{name:?} holds nothing about a host. Give a sosreport, or the folder that has proc/ \
             and sys/ in it."
        )));
    }
    processes::read(&tree, &mut snapshot, None);
    for what in ["firewall", "audit", "qdiscs", "ntuple rules"] {
        tree.mark_absent(what, "only a live host can say");
    }
    snapshot.absent = tree.into_absent();
    from_document(snapshot, interface)
}

/// The lookups need their lists in order, which a file that someone has edited may not be.
fn put_in_order(snapshot: &mut Snapshot) {
    snapshot.cpus.sort_by_key(|cpu| cpu.id);
    snapshot.irqs.sort_by_key(|irq| irq.number);
    snapshot.processes.sort_by_key(|process| process.pid);
    for nic in &mut snapshot.nics {
        nic.queues.sort_by_key(|queue| queue.index);
    }
    if let Some(outer) = &mut snapshot.outer {
        put_in_order(outer);
    }
}

pub fn from_document(mut snapshot: Snapshot, interface: Option<&str>) -> Result<Snapshot> {
    put_in_order(&mut snapshot);
    if let Some(name) = interface {
        narrow(&mut snapshot.nics, name)?;
    }
    Ok(snapshot)
}
