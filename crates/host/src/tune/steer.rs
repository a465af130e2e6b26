//! `steer`: gives a running SO_REUSEPORT server a socket for each CPU.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::{Goal, Transport};
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Snapshot, Socket};
use shortwire_model::tune::{Change, Plan, Steered, SteeredSocket};
use shortwire_sys::reuseport;

use super::{Journal, Prepared, revert, services};
use crate::case::{Case, Extras, socket_name};
use crate::{Error, Result, cause};

pub struct Steering<'a> {
    pub port: u16,
    pub transport: Transport,
    pub pins: bool,
    pub state_dir: &'a Path,
}

fn borrow(socket: &Socket) -> Result<OwnedFd> {
    let (target, mut error) = (format!("socket:[{}]", socket.inode), None);
    for &pid in &socket.owners {
        let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let holding = entries.filter(|entry| {
            fs::read_link(entry.path()).is_ok_and(|link| link.as_os_str() == target.as_str())
        });
        for descriptor in holding.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            match reuseport::borrow(pid, descriptor, socket.inode) {
                Ok(borrowed) => return Ok(borrowed),
                Err(refusal) => error = Some(cause(&refusal)),
            }
        }
    }
    Err(Error::Failed(format!(
        "cannot get at the socket {}: {}. That needs root.",
        socket_name(socket),
        error.unwrap_or("its process can't be seen".into())
    )))
}

/// The CPUs that packets can arrive on: by the NICs' IRQs and RPS, or any CPU where there are only virtual links.
fn receiving_cpus(host: &Snapshot) -> CpuSet {
    let (outermost, none) = (host.outer.as_deref().unwrap_or(host), Extras::default());
    let case = Case::new(None, outermost, Goal::Throughput, &none);
    let mut cpus = Vec::new();
    for nic in outermost.nics.iter().filter(|nic| nic.kind.is_none() && nic.is_up == Some(true)) {
        let is_used = |index: usize| nic.rss_table.as_ref().is_none_or(|table| table.contains(&index));
        for queue in nic.queues.iter().filter(|queue| is_used(queue.index)) {
            match queue.rps_cpus.as_ref().filter(|cpus| !cpus.is_empty()) {
                Some(helpers) => cpus.extend(helpers.iter()),
                None => cpus.extend(queue.rx_irq.and_then(|irq| case.irq_cpu(irq))),
            }
        }
    }
    if cpus.is_empty() { host.cpus.iter().map(|cpu| cpu.id).collect() } else { cpus.into_iter().collect() }
}

/// The threads of the processes that have only this socket of the group, and so must be its workers.
fn workers<'a>(
    host: &'a Snapshot,
    group: &[&Socket],
    socket: &Socket,
) -> Vec<&'a shortwire_model::snapshot::Thread> {
    let is_its_own = |pid: &&u32| group.iter().filter(|other| other.owners.contains(pid)).count() == 1;
    socket
        .owners
        .iter()
        .filter(is_its_own)
        .filter_map(|&pid| host.process(pid))
        .flat_map(|process| &process.threads)
        .collect()
}

/// Each CPU's socket: that of a worker pinned there, or else the one with fewest CPUs so far.
fn deal(cpus: &CpuSet, pinned: &[Option<usize>]) -> Vec<Vec<usize>> {
    let mut dealt = vec![Vec::new(); pinned.len()];
    let (taken, free): (Vec<usize>, Vec<usize>) = cpus.iter().partition(|&cpu| pinned.contains(&Some(cpu)));
    for cpu in taken.into_iter().chain(free) {
        let index = (0..dealt.len()).min_by_key(|&index| (pinned[index] != Some(cpu), dealt[index].len()));
        index.into_iter().for_each(|index| dealt[index].push(cpu));
    }
    dealt
}

impl Steering<'_> {
    fn groups<'a>(&self, host: &'a Snapshot) -> Result<Vec<Vec<&'a Socket>>> {
        let mut groups: BTreeMap<String, Vec<&Socket>> = BTreeMap::new();
        let is_ours = |socket: &&Socket| {
            socket.transport == self.transport
                && !socket.is_connected
                && socket.address.is_some_and(|address| address.port() == self.port)
        };
        host.sockets
            .iter()
            .flatten()
            .filter(is_ours)
            .for_each(|socket| groups.entry(socket_name(socket)).or_default().push(socket));
        match groups.is_empty() {
            true => Err(Error::Failed(format!(
                "nothing listens on port {}. Check --tcp, and use --pid or --netns for a container.",
                self.port
            ))),
            false => Ok(groups.into_values().filter(|group| group.len() > 1).collect()),
        }
    }

    fn document(&self) -> Steered {
        Steered {
            version: DOCUMENT_VERSION,
            port: self.port,
            transport: self.transport,
            ..Steered::default()
        }
    }

    pub fn steer(&self, host: &Snapshot) -> Result<Steered> {
        let (groups, cpus, mut steered) = (self.groups(host)?, receiving_cpus(host), self.document());
        let Some(largest) = groups.iter().map(Vec::len).max() else {
            return Err(Error::Failed(format!(
                "port {} has one socket, so there is nothing to steer. Turn on the server's SO_REUSEPORT.",
                self.port
            )));
        };
        if cpus.len() < largest {
            return Err(Error::Failed(format!(
                "packets arrive only on CPU {cpus}, so some of the {largest} sockets would get them all and the others none. Spread the IRQs first: `shortwire tune plan`."
            )));
        }
        let borrowed: Vec<Vec<OwnedFd>> = groups
            .iter()
            .map(|group| group.iter().map(|socket| borrow(socket)).collect())
            .collect::<Result<_>>()?;
        let (mut pins, mut places) = (Vec::new(), Vec::new());
        let mut given: BTreeMap<u32, CpuSet> = BTreeMap::new();
        for group in &groups {
            // A worker may have a socket in several groups, as for IPv4 and IPv6, and must get the same CPUs in each.
            let pinned = |socket: &&Socket| {
                let thread = *workers(host, group, socket).first()?;
                given
                    .get(&thread.id)
                    .map_or_else(|| thread.allowed_cpus.as_ref()?.only(), |cpus| cpus.iter().next())
            };
            let dealt = deal(&cpus, &group.iter().map(pinned).collect::<Vec<_>>());
            places.push(
                dealt
                    .iter()
                    .enumerate()
                    .flat_map(|(index, cpus)| cpus.iter().map(move |&cpu| (cpu, index)))
                    .collect::<Vec<_>>(),
            );
            for (socket, cpus) in group.iter().zip(dealt) {
                let (cpus, threads): (CpuSet, Vec<u32>) = (
                    cpus.into_iter().collect(),
                    workers(host, group, socket)
                        .iter()
                        .map(|thread| thread.id)
                        .filter(|_| self.pins)
                        .collect(),
                );
                if self.pins && threads.is_empty() {
                    return Err(Error::Failed("cannot tell which thread reads which socket, since one process has several. Drop --pin, and pin them in the server.".into()));
                }
                if threads.iter().any(|&id| *given.entry(id).or_insert_with(|| cpus.clone()) != cpus) {
                    return Err(Error::Failed("the server's addresses have different workers, so no pinning suits them all. Drop --pin.".into()));
                }
                let pin = |name| Change {
                    key: Key { name, ..Knob::Pin.key() },
                    value: cpus.to_string(),
                    old: None,
                    reason: None,
                    risk: None,
                    resets_link: false,
                    evidence: None,
                };
                pins.extend(threads.iter().filter_map(|&id| services::thread_name(id)).map(pin));
                steered.sockets.push(SteeredSocket {
                    name: socket_name(socket),
                    inode: socket.inode,
                    cpus,
                    pinned_threads: threads,
                });
            }
        }
        if self.pins {
            let mut journal = Journal::lock(self.state_dir)?;
            Prepared::new(&Plan { changes: pins, ..Plan::default() })?
                .for_steering(self.transport, self.port)
                .apply(&mut journal, None, |_| Ok(()))?;
        }
        for (sockets, places) in borrowed.iter().zip(places) {
            let failed = |error| {
                Error::Failed(format!(
                    "cannot attach the program: {}. `shortwire steer --undo` removes what was done.",
                    cause(&error)
                ))
            };
            steered.replaced_program |= reuseport::attach(sockets, &places).map_err(failed)?;
        }
        let warning = if steered.replaced_program {
            "This replaced the program that the sockets had"
        } else {
            "This would have replaced any program of the server's own"
        };
        steered.notes.push(format!(
            "{warning}, which can't be brought back. The steering lasts until the server opens new sockets."
        ));
        Ok(Steered { changed: true, ..steered })
    }

    pub fn undo(&self, host: &Snapshot) -> Result<Steered> {
        let mut steered = self.document();
        for group in self.groups(host).unwrap_or_default() {
            steered.changed |= reuseport::detach(&borrow(group[0])?)
                .map_err(|error| Error::Failed(format!("cannot remove the program: {}.", cause(&error))))?;
        }
        let position = |journal: &Journal| {
            journal
                .transactions
                .iter()
                .rposition(|transaction| transaction.steered == Some((self.transport, self.port)))
        };
        if position(&Journal::read(self.state_dir)?).is_some() {
            let (mut journal, mut tuning) = (Journal::lock(self.state_dir)?, revert::document("revert"));
            while let Some(at) = position(&journal) {
                revert::undo_at(&mut journal, at, &mut tuning)?;
            }
            steered.changed |= tuning.changed;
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
