//! `steer`: gives a running SO_REUSEPORT server a socket for each CPU.

mod group;
mod workers;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;

use shortwire_base::parameter::{NETNS, PID, PIN, REPLACE, TCP};
use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::{Goal, Transport};
use shortwire_model::setting::Knob;
use shortwire_model::snapshot::{Snapshot, Thread};
use shortwire_model::tune::{Change, Plan, Steered, SteeredSocket};
use shortwire_sys::reuseport;
use shortwire_sys::trace::inspect::{Owner, ProgramInspector};

use super::{Journal, Prepared, revert, services};
use crate::cause;
use crate::delta::{Extras, HostDelta};
pub use group::steered_groups;
use group::{Group, borrow};

pub struct Steering<'a> {
    pub port: u16,
    pub transport: Transport,
    pub pins: bool,
    /// Whether a program that isn't ours may be replaced or removed.
    pub replaces: bool,
    pub state_dir: &'a Path,
}

/// The CPUs that packets can arrive on: by the NICs' IRQs and RPS, or any CPU where there are only
/// virtual links.
fn receiving_cpus(host: &Snapshot) -> CpuSet {
    let outermost = host.outer.as_deref().unwrap_or(host);
    let no_extras = Extras::default();
    let delta = HostDelta::new(None, outermost, Goal::Throughput, &no_extras);
    let mut cpus = Vec::new();
    for nic in &outermost.nics {
        let is_hardware = nic.kind.is_none();
        if !is_hardware || nic.is_up != Some(true) {
            continue;
        }
        let is_used = |index: usize| {
            nic.rss_table
                .as_ref()
                .is_none_or(|table| table.contains(&index))
        };
        for queue in nic.queues.iter().filter(|queue| is_used(queue.index)) {
            match queue.rps_cpus.as_ref().filter(|cpus| !cpus.is_empty()) {
                Some(helpers) => cpus.extend(helpers.iter()),
                None => cpus.extend(queue.rx_irq.and_then(|irq| delta.irq_cpu(irq))),
            }
        }
    }
    if cpus.is_empty() {
        host.cpus.iter().map(|cpu| cpu.id).collect()
    } else {
        cpus.into_iter().collect()
    }
}

/// Returns the CPUs of each socket, given the CPU that each socket's worker is pinned to, if any. A
/// CPU goes to a socket whose worker is pinned there, or else to the one with the fewest so far.
fn deal(cpus: &CpuSet, pinned: &[Option<usize>]) -> Vec<Vec<usize>> {
    let mut dealt = vec![Vec::new(); pinned.len()];
    let (taken, free): (Vec<usize>, Vec<usize>) =
        cpus.iter().partition(|&cpu| pinned.contains(&Some(cpu)));
    for cpu in taken.into_iter().chain(free) {
        let index =
            (0..dealt.len()).min_by_key(|&index| (pinned[index] != Some(cpu), dealt[index].len()));
        if let Some(index) = index {
            dealt[index].push(cpu);
        }
    }
    dealt
}

/// The CPUs of each worker, by its thread's id.
type Placement = BTreeMap<u32, CpuSet>;

/// Attaches the program to a group. Returns whether it took the place of another.
fn attach(descriptors: &[OwnedFd], sockets: &[SteeredSocket]) -> Result<bool> {
    let mut socket_of_cpu = Vec::new();
    for (index, socket) in sockets.iter().enumerate() {
        socket_of_cpu.extend(socket.cpus.iter().map(|cpu| (cpu, index)));
    }
    reuseport::attach(descriptors, &socket_of_cpu).map_err(|error| {
        Error::failed(format!(
            "cannot attach the program: {}. `shortwire steer --undo` removes what was done.",
            cause(&error)
        ))
    })
}

impl Steering<'_> {
    fn groups<'a>(&self, host: &'a Snapshot) -> Result<Vec<Group<'a>>> {
        let mut groups = Group::all(host);
        groups.retain(|group| (group.transport, group.port) == (self.transport, self.port));
        if groups.is_empty() {
            return Err(Error::failed(format!(
                "nothing listens on port {}. Check {TCP}, and use {PID} or {NETNS} for a \
                 container.",
                self.port
            )));
        }
        groups.retain(|group| group.sockets.len() > 1);
        Ok(groups)
    }

    fn document(&self) -> Steered {
        Steered {
            version: DOCUMENT_VERSION,
            port: self.port,
            transport: self.transport,
            ..Steered::default()
        }
    }

    /// Returns a note for each program that is not known to be ours, and will be lost.
    fn check_programs(&self, groups: &[Group<'_>]) -> Result<Vec<String>> {
        let inspector = ProgramInspector::load();
        let mut notes = Vec::new();
        for group in groups {
            let name = &group.name;
            let problem = match group.program(&inspector) {
                Ok(None | Some(Owner::Shortwire)) => continue,
                Ok(Some(Owner::Other)) => {
                    format!("the sockets on {name} have a steering program that is not shortwire's")
                }
                Err(why) => format!(
                    "cannot tell whether the sockets on {name} have a program of the server's \
                     own: {why}"
                ),
            };
            if !self.replaces {
                return Err(Error::failed(format!(
                    "{problem}. Nothing is changed. {REPLACE} takes its place, and only the \
                     server can bring it back."
                )));
            }
            notes.push(format!(
                "Any program that the server had on {name} is gone. Restart the server to get it \
                 back."
            ));
        }
        Ok(notes)
    }

    /// Shares `cpus` out among a group's sockets. A worker that has a place from another group
    /// keeps it.
    fn place(
        &self,
        host: &Snapshot,
        group: &Group<'_>,
        cpus: &CpuSet,
        placement: &mut Placement,
    ) -> Result<Vec<SteeredSocket>> {
        let workers = workers::find(host, group);
        if self.pins && !workers::is_complete(&workers) {
            return Err(Error::failed(format!(
                "not every socket on {} was seen to have a thread that reads it and no other. \
                 Drop {PIN}, and pin the workers in the server.",
                group.name
            )));
        }
        let pinned = |threads: &Vec<&Thread>| {
            let thread = threads.first()?;
            match placement.get(&thread.id) {
                Some(cpus) => cpus.iter().next(),
                None => thread.allowed_cpus.as_ref()?.only(),
            }
        };
        let dealt = deal(cpus, &workers.iter().map(pinned).collect::<Vec<_>>());

        let mut sockets = Vec::new();
        for ((socket, threads), cpus) in group.sockets.iter().zip(workers).zip(dealt) {
            let cpus: CpuSet = cpus.into_iter().collect();
            for thread in &threads {
                let placed = placement.entry(thread.id).or_insert_with(|| cpus.clone());
                if self.pins && *placed != cpus {
                    return Err(Error::failed(format!(
                        "the server's addresses have different workers, so no pinning suits them \
                         all. Drop {PIN}."
                    )));
                }
            }
            let pinned_threads = if self.pins {
                threads.iter().map(|thread| thread.id).collect()
            } else {
                Vec::new()
            };
            sockets.push(SteeredSocket {
                name: group.name.clone(),
                inode: socket.inode,
                cpus,
                pinned_threads,
            });
        }
        Ok(sockets)
    }

    fn pin(&self, placement: &Placement) -> Result<()> {
        let mut plan = Plan::default();
        for (&thread, cpus) in placement {
            if let Some(name) = services::thread_name(thread) {
                let key = Knob::Pin.named(name);
                plan.changes.push(Change::new(key, cpus.to_string()));
            }
        }
        let mut journal = Journal::lock_when_settled(self.state_dir)?;
        Prepared::new(&plan)?
            .for_steering(self.transport, self.port)
            .apply(&mut journal, None, |_| Ok(()))
            .map(drop)
    }

    pub fn steer(&self, host: &Snapshot) -> Result<Steered> {
        let groups = self.groups(host)?;
        let cpus = receiving_cpus(host);
        let Some(largest) = groups.iter().map(|group| group.sockets.len()).max() else {
            return Err(Error::failed(format!(
                "port {} has one socket, so there is nothing to steer. Turn on the server's \
                 SO_REUSEPORT.",
                self.port
            )));
        };
        if cpus.len() < largest {
            return Err(Error::failed(format!(
                "packets arrive only on CPU {cpus}, so some of the {largest} sockets would get \
                 them all and the others none. Spread the IRQs first: `shortwire tune plan`."
            )));
        }
        let borrow_all =
            |group: &Group<'_>| group.sockets.iter().map(|socket| borrow(socket)).collect();
        let borrowed: Vec<Vec<OwnedFd>> = groups.iter().map(borrow_all).collect::<Result<_>>()?;
        let mut steered = Steered {
            changed: true,
            notes: self.check_programs(&groups)?,
            ..self.document()
        };

        let mut placement = Placement::new();
        let mut placed = Vec::new();
        for group in &groups {
            placed.push(self.place(host, group, &cpus, &mut placement)?);
        }
        if self.pins {
            self.pin(&placement)?;
        }
        for (descriptors, sockets) in borrowed.iter().zip(placed) {
            steered.replaced_program |= attach(descriptors, &sockets)?;
            steered.sockets.extend(sockets);
        }
        steered
            .notes
            .push("The steering lasts until the server opens new sockets.".into());
        Ok(steered)
    }

    /// Returns whether that changed anything.
    fn unpin(&self) -> Result<bool> {
        let position = |journal: &Journal| {
            journal
                .transactions
                .iter()
                .rposition(|transaction| transaction.steered == Some((self.transport, self.port)))
        };
        if position(&Journal::read(self.state_dir)?).is_none() {
            return Ok(false);
        }
        let mut journal = Journal::lock(self.state_dir)?;
        let mut tuning = revert::document("revert");
        while let Some(at) = position(&journal) {
            revert::undo_at(&mut journal, at, &mut tuning)?;
        }
        Ok(tuning.changed)
    }

    pub fn undo(&self, host: &Snapshot) -> Result<Steered> {
        let mut steered = Steered {
            changed: self.unpin()?,
            ..self.document()
        };
        let inspector = ProgramInspector::load();
        for group in self.groups(host).unwrap_or_default() {
            let name = &group.name;
            let member = borrow(group.sockets[0])?;
            match group.program(&inspector) {
                Ok(None) => {}
                Ok(Some(Owner::Other)) if !self.replaces => {
                    steered.notes.push(format!(
                        "The program on {name} is not shortwire's, and was left in place."
                    ));
                }
                Err(why) if !self.replaces => {
                    return Err(Error::failed(format!(
                        "cannot tell whose program the sockets on {name} have: {why}. With \
                         {REPLACE} it is removed all the same."
                    )));
                }
                _ => {
                    steered.changed |= reuseport::detach(&member).map_err(|error| {
                        Error::failed(format!("cannot remove the program: {}.", cause(&error)))
                    })?;
                }
            }
        }
        Ok(steered)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pinned_worker_keeps_its_cpu_and_the_rest_are_shared_out() {
        assert_eq!(
            super::deal(&"0-4".parse().unwrap(), &[None, Some(0), Some(9)]),
            [vec![1, 3], vec![0, 4], vec![2]]
        );
    }
}
