//! The sockets that share an address with SO_REUSEPORT, and how to get at them.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::{fs, io};

use shortwire_base::{Error, Result};
use shortwire_model::names::Transport;
use shortwire_model::snapshot::{Snapshot, Socket};
use shortwire_model::tune::SteeredGroup;
use shortwire_sys::reuseport;
use shortwire_sys::trace::inspect::{Owner, ProgramInspector};

use crate::cause;
use crate::delta::socket_name;

pub struct Group<'a> {
    pub name: String,
    pub transport: Transport,
    pub port: u16,
    pub sockets: Vec<&'a Socket>,
}

/// The inode of the socket that a descriptor of a process or a thread leads to.
pub fn socket_inode(pid: u32, descriptor: i32) -> Option<u64> {
    let link = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
    link.to_str()?
        .strip_prefix("socket:[")?
        .strip_suffix(']')?
        .parse()
        .ok()
}

/// Tries `act` on each process and descriptor that holds the socket, until it works.
fn through_an_owner<T>(socket: &Socket, act: impl Fn(u32, i32) -> io::Result<T>) -> io::Result<T> {
    let mut outcome = Err(io::Error::other("its process can't be seen"));
    for &pid in &socket.owners {
        let Ok(entries) = fs::read_dir(format!("/proc/{pid}/fd")) else {
            continue;
        };
        let descriptors = entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        for descriptor in descriptors {
            if socket_inode(pid, descriptor) != Some(socket.inode) {
                continue;
            }
            outcome = act(pid, descriptor);
            if outcome.is_ok() {
                return outcome;
            }
        }
    }
    outcome
}

pub fn borrow(socket: &Socket) -> Result<OwnedFd> {
    through_an_owner(socket, |pid, descriptor| {
        reuseport::borrow(pid, descriptor, socket.inode)
    })
    .map_err(|error| {
        Error::forbidden(format!(
            "cannot get at the socket {}: {}. That needs root.",
            socket_name(socket),
            cause(&error)
        ))
    })
}

impl<'a> Group<'a> {
    /// Every address that is listened on. An IPv6 socket and an IPv4 one are in different groups.
    pub fn all(host: &'a Snapshot) -> Vec<Self> {
        let mut groups: BTreeMap<String, Self> = BTreeMap::new();
        for socket in host.sockets.iter().flatten() {
            if socket.is_connected {
                continue;
            }
            let Some(address) = socket.address else {
                continue;
            };
            let name = socket_name(socket);
            let group = groups.entry(name.clone()).or_insert(Self {
                name,
                transport: socket.transport,
                port: address.port(),
                sockets: Vec::new(),
            });
            group.sockets.push(socket);
        }
        groups.into_values().collect()
    }

    /// Whose program it has, or why that can't be told. Sockets that are bound to different
    /// interfaces share only a name, so each is looked at.
    pub fn program(
        &self,
        inspector: &io::Result<ProgramInspector>,
    ) -> std::result::Result<Option<Owner>, String> {
        let inspector = inspector.as_ref().map_err(cause)?;
        let mut found = None;
        for socket in &self.sockets {
            let owner = through_an_owner(socket, |pid, descriptor| {
                inspector.owner(pid, descriptor, socket.inode)
            });
            match owner.map_err(|error| cause(&error))? {
                Some(Owner::Other) => return Ok(Some(Owner::Other)),
                owner => found = found.or(owner),
            }
        }
        Ok(found)
    }
}

/// The groups that have a program, or why that can't be told.
pub fn steered_groups(host: &Snapshot) -> std::result::Result<Vec<SteeredGroup>, String> {
    let inspector = std::cell::LazyCell::new(ProgramInspector::load);
    let mut steered = Vec::new();
    for group in Group::all(host) {
        // Root sees every process, so for root a socket without an owner is the kernel's own.
        let lacks_owner = group.sockets.iter().any(|socket| socket.owners.is_empty());
        if group.sockets.len() < 2 || (lacks_owner && shortwire_sys::capability::is_root()) {
            continue;
        }
        if let Some(owner) = group.program(&inspector)? {
            steered.push(SteeredGroup {
                name: group.name,
                port: group.port,
                transport: group.transport,
                sockets: group.sockets.len(),
                is_ours: owner == Owner::Shortwire,
            });
        }
    }
    Ok(steered)
}
