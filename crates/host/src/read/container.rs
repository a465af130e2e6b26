//! A live snapshot of one network namespace, with the way out of it if that is a container's.

use std::collections::BTreeSet;

use shortwire_base::{Error, Result};
use shortwire_model::snapshot::{Nic, Snapshot};
use shortwire_sys::namespace::Network;
use shortwire_sys::netlink::{Link, Netlink};

use super::tree::Tree;
use super::{conntrack_sums, failed, from_kernel, live, narrow, processes, sysctls};

pub struct Place {
    pub network: Network,
    /// A process to include, whether it has a socket or not.
    pub pid: Option<u32>,
    pub interface: Option<String>,
}

/// Our own namespace's part of the path: the peers of the container's veths, their bridges, and the
/// hardware.
fn way_out(network: &Network, inner: &[Link]) -> Result<Option<Box<Snapshot>>> {
    let netlink = Netlink::open().map_err(|error| failed("open a netlink socket", &error))?;
    // Listing the links is what gives their peers' namespaces an id.
    let links = netlink
        .links()
        .map_err(|error| failed("list the interfaces", &error))?;
    let Some(id) = netlink.namespace_id(network) else {
        return Ok(None);
    };
    let is_peer = |link: &&Link| {
        link.parent.is_some_and(|(index, there)| {
            there == Some(id) && inner.iter().any(|link| link.index == index)
        })
    };
    let path: BTreeSet<u32> = links
        .iter()
        .filter(is_peer)
        .flat_map(|link| [Some(link.index), link.master])
        .flatten()
        .collect();
    if path.is_empty() {
        return Ok(None);
    }
    let is_on_path = |nic: &Nic| {
        nic.index.is_some_and(|index| path.contains(&index))
            || (nic.kind.is_none() && nic.is_up == Some(true))
    };
    let (tree, outer, _) = from_kernel(|nics| {
        nics.retain(is_on_path);
        Ok(())
    })?;
    Ok(Some(Box::new(Snapshot {
        sockets: None,
        absent: tree.into_absent(),
        ..outer
    })))
}

impl Place {
    /// Conntrack's count of its drops, which wraps.
    pub fn conntrack_drops(&self) -> Option<u32> {
        let sums = self
            .network
            .visit(|| conntrack_sums(&Tree::live()))
            .ok()??;
        sums.get("drop").map(|&drops| drops as u32)
    }

    /// The calling thread must be in the namespace.
    fn read_inside(&self) -> Result<(Snapshot, Vec<Link>)> {
        let (tree, mut snapshot, links) = from_kernel(|nics| match &self.interface {
            Some(name) => narrow(nics, name),
            None => Ok(()),
        })?;
        processes::read(&tree, &mut snapshot, self.pid);
        live::add_buffer_sizes(&tree, snapshot.sockets.as_deref_mut().unwrap_or_default());
        snapshot.audit = live::audit(&tree);
        snapshot.absent = tree.into_absent();
        Ok((snapshot, links))
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        let entered = self.network.visit(|| self.read_inside()).map_err(|error| {
            let message = format!(
                "cannot enter the network namespace: {}. That needs root.",
                crate::cause(&error)
            );
            Error::caused_by(&error, message)
        })?;
        let (mut snapshot, mut links) = entered?;
        if Network::own().is_ok_and(|own| own.inode != self.network.inode) {
            // The sysctls that are the whole host's don't show inside a namespace.
            for (name, value) in sysctls(&Tree::live()) {
                if name.starts_with("net.core.") {
                    snapshot.sysctls.entry(name).or_insert(value);
                }
            }
            links.retain(|link| snapshot.nics.iter().any(|nic| nic.name == link.name));
            snapshot.outer = way_out(&self.network, &links)?;
        }
        Ok(snapshot)
    }
}
