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
        let held = group
            .sockets
            .iter()
            .filter(|socket| socket.owners.contains(pid));
        held.count() == 1
    };
    let of_socket = |socket: &&Socket| threads(host, socket.owners.iter().copied().filter(has_one));
    group.sockets.iter().map(of_socket).collect()
}

/// Adds the sockets that a thread is waiting on just now, each as its inode and the thread's id.
fn add_awaited_sockets(thread: &Thread, sightings: &mut Vec<(u64, u32)>) {
    for descriptor in waiting::descriptors(thread.id).unwrap_or_default() {
        if let Some(inode) = socket_inode(thread.id, descriptor) {
            sightings.push((inode, thread.id));
        }
    }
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
        let mut sightings = match &tracer {
            Ok(tracer) => tracer.readers().unwrap_or_default(),
            Err(_) => Vec::new(),
        };
        for thread in &candidates {
            add_awaited_sockets(thread, &mut sightings);
        }
        for (inode, thread) in sightings {
            if inodes.contains(&inode) {
                sockets_of.entry(thread).or_default().insert(inode);
            }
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
        let watch = if is_complete(&workers) {
            SHORTEST_WATCH
        } else {
            LONGEST_WATCH
        };
        if began.elapsed() > watch {
            return workers;
        }
        std::thread::sleep(PAUSE);
    }
}

pub fn is_complete(workers: &Workers<'_>) -> bool {
    workers.iter().all(|threads| !threads.is_empty())
}

/// A socket gets an empty list if its threads can't be identified.
pub fn find<'a>(host: &'a Snapshot, group: &Group<'_>) -> Workers<'a> {
    let workers = by_process(host, group);
    if is_complete(&workers) {
        workers
    } else {
        by_thread(host, group)
    }
}
