//! The servers on a host: their listening sockets, and the threads that work for them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use shortwire_model::names::Transport;
use shortwire_model::snapshot::{Process, Socket, Thread};

use crate::delta::{HostDelta, gain, process_name, socket_name};

/// A thread that uses this share of a CPU is a worker.
const WORKING: f64 = 0.03;

pub struct Worker<'a> {
    pub process: &'a Process,
    pub thread: &'a Thread,
    /// The share of the sample that it ran.
    pub busy: f64,
    /// The share of the sample that it spent on a run queue.
    pub waiting: Option<f64>,
    /// How many times it got a CPU.
    pub turns: Option<u64>,
}

/// The sockets that listen on one address, and those of their owners' threads that ran.
pub struct Service<'a> {
    pub name: String,
    pub sockets: Vec<&'a Socket>,
    pub workers: Vec<Worker<'a>>,
}

impl<'a> HostDelta<'a> {
    /// `None` if the thread hardly ran, or is not in both samples.
    fn worker(&self, process: &'a Process, thread: &'a Thread) -> Option<Worker<'a>> {
        let earlier = self.earlier_thread(thread)?;
        let duration_ns = self.duration_ns?;
        let share = |before: Option<u64>, after: Option<u64>| {
            Some(after?.checked_sub(before?)? as f64 / duration_ns as f64)
        };
        let busy = share(earlier.cpu_ns, thread.cpu_ns)?;
        (busy >= WORKING).then_some(Worker {
            process,
            thread,
            busy,
            waiting: share(earlier.wait_ns, thread.wait_ns),
            turns: gain(earlier.turns, thread.turns),
        })
    }

    /// The listening sockets by name. Those of the busier transport come first, then those with
    /// queued or dropped packets, then the larger groups.
    fn listener_groups(&self) -> Vec<(String, Vec<&'a Socket>)> {
        let mut groups: BTreeMap<String, Vec<&Socket>> = BTreeMap::new();
        for socket in self.sockets().filter(|socket| !socket.is_connected) {
            groups.entry(socket_name(socket)).or_default().push(socket);
        }
        let prefers_udp = match (self.counter("UdpInDatagrams"), self.counter("TcpInSegs")) {
            (Some(udp), Some(tcp)) => udp >= tcp,
            (None, Some(_)) => false,
            (_, None) => true,
        };
        let mut groups: Vec<(String, Vec<&Socket>)> = groups.into_iter().collect();
        groups.sort_by_cached_key(|(_, sockets)| {
            let is_preferred = (sockets[0].transport == Transport::Udp) == prefers_udp;
            let has_traffic = sockets
                .iter()
                .any(|socket| self.had_a_queue(socket) || self.has_dropped(socket));
            Reverse((is_preferred, has_traffic, sockets.len()))
        });
        groups
    }

    /// The listeners that are at work, busiest first. A process counts once, under the address
    /// that most likely gets its traffic.
    pub fn services(&self) -> Vec<Service<'a>> {
        let mut seen_pids = BTreeSet::new();
        let mut services = Vec::new();
        for (name, sockets) in self.listener_groups() {
            let mut workers = Vec::new();
            for process in sockets.iter().flat_map(|socket| self.owners(socket)) {
                if seen_pids.insert(process.pid) {
                    let threads = process.threads.iter();
                    workers.extend(threads.filter_map(|thread| self.worker(process, thread)));
                }
            }
            // Where softirqs take every CPU, the workers hardly run, but their socket overflows.
            let is_overrun = sockets
                .iter()
                .any(|socket| self.had_a_queue(socket) && self.has_dropped(socket));
            if is_overrun || !workers.is_empty() {
                services.push(Service {
                    name,
                    sockets,
                    workers,
                });
            }
        }
        services.sort_by(|a, b| b.busy().total_cmp(&a.busy()));
        services
    }
}

impl Service<'_> {
    /// How many CPUs' worth of time its workers ran.
    pub fn busy(&self) -> f64 {
        self.workers.iter().map(|worker| worker.busy).sum()
    }

    /// `UDP 0.0.0.0:53 of nsd (pid 7)`.
    pub fn title(&self) -> String {
        match self.workers.first() {
            Some(worker) => format!("{} of {}", self.name, process_name(worker.process)),
            None => self.name.clone(),
        }
    }

    pub fn is_udp(&self) -> bool {
        self.sockets[0].transport == Transport::Udp
    }

    pub fn port(&self) -> Option<u16> {
        self.sockets[0].address.map(|address| address.port())
    }
}

impl Worker<'_> {
    pub fn pinned_cpu(&self) -> Option<usize> {
        self.thread.allowed_cpus.as_ref()?.only()
    }
}
