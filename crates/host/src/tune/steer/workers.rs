//! Which threads work for which socket of a group.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use shortwire_model::snapshot::{Snapshot, Socket, Thread};
use shortwire_sys::trace::inspect::ReaderTracer;
use shortwire_sys::waiting;

use super::group::{Group, socket_inode};

/// Long enough to see a thread that takes turns at several sockets.
const SHORTEST_WATCH: Duration = Duration::from_millis(200);
const LONGEST_WATCH: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(5);

/// The threads of each of a group's sockets, in their order.
pub type Workers<'a> = Vec<Vec<&'a Thread>>;

fn threads(host: &Snapshot, pids: impl Iterator<Item = u32>) -> Vec<&Thread> {
    pids.filter_map(|pid| host.process(pid))
        .flat_map(|process| &process.threads)
        .collect()
}

/// A process that has only one socket of the group must work for that one, with all its threads.
fn by_process<'a>(host: &'a Snapshot, group: &Group<'_>) -> Workers<'a> {
    let has_one = |pid: &u32| {
        group
            .sockets
            .iter()
            .filter(|socket| socket.owners.contains(pid))
            .count()
            == 1
    };
    let of_socket = |socket: &&Socket| threads(host, socket.owners.iter().copied().filter(has_one));
    group.sockets.iter().map(of_socket).collect()
}

/// A thread works for the one socket of the group that it waits on, or that it reads if it never
/// waits.
fn by_thread<'a>(host: &'a Snapshot, group: &Group<'_>) -> Workers<'a> {
    let inodes: Vec<u64> = group.sockets.iter().map(|socket| socket.inode).collect();
    let owners: BTreeSet<u32> = group
        .sockets
        .iter()
        .flat_map(|socket| &socket.owners)
        .copied()
        .collect();
    let candidates = threads(host, owners.into_iter());
    let tracer = ReaderTracer::start(&inodes);
    let mut sockets_of: HashMap<u32, BTreeSet<u64>> = HashMap::new();
    let began = Instant::now();
    loop {
        let mut sightings = tracer
            .as_ref()
            .ok()
            .and_then(|tracer| tracer.readers().ok())
            .unwrap_or_default();
        for thread in &candidates {
            let awaited = waiting::descriptors(thread.id)
                .unwrap_or_default()
                .into_iter();
            sightings.extend(
                awaited.filter_map(|descriptor| {
                    Some((socket_inode(thread.id, descriptor)?, thread.id))
                }),
            );
        }
        for (inode, thread) in sightings
            .into_iter()
            .filter(|(inode, _)| inodes.contains(inode))
        {
            sockets_of.entry(thread).or_default().insert(inode);
        }

        let has_only = |thread: &Thread, inode: u64| {
            sockets_of
                .get(&thread.id)
                .is_some_and(|seen| seen.iter().eq([&inode]))
        };
        let of_socket = |&inode: &u64| {
            candidates
                .iter()
                .copied()
                .filter(|thread| has_only(thread, inode))
                .collect()
        };
        let workers: Workers<'a> = inodes.iter().map(of_socket).collect();
        if began.elapsed()
            > if is_complete(&workers) {
                SHORTEST_WATCH
            } else {
                LONGEST_WATCH
            }
        {
            return workers;
        }
        std::thread::sleep(PAUSE);
    }
}

pub fn is_complete(workers: &Workers<'_>) -> bool {
    workers.iter().all(|threads| !threads.is_empty())
}

/// A socket whose threads can't be told has none.
pub fn find<'a>(host: &'a Snapshot, group: &Group<'_>) -> Workers<'a> {
    let workers = by_process(host, group);
    if is_complete(&workers) {
        workers
    } else {
        by_thread(host, group)
    }
}
