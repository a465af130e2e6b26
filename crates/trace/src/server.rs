//! What /proc says of the sockets on a port, and of the threads that could read them.

use std::collections::HashSet;
use std::fs;

use shortwire_model::accelerate::CLAIM_PREFIX;
use shortwire_model::names::Transport;
use shortwire_sys::claim;
use shortwire_sys::namespace::Network;
use shortwire_sys::trace::Activity;

use crate::processes::{self, numbers_in};

const TCP_LISTEN: &str = "0A";

pub struct Socket {
    pub inode: u64,
    pub has_unread_data: bool,
}

fn parse(row: &str, port: u16) -> Option<Socket> {
    let words: Vec<&str> = row.split_whitespace().collect();
    let inode = words.get(9)?.parse().ok()?;
    let (_, local_port) = words[1].rsplit_once(':')?;
    let (_, rx_queue) = words[4].split_once(':')?;
    let unread = u64::from_str_radix(rx_queue, 16).ok()?;
    let has_port = u16::from_str_radix(local_port, 16) == Ok(port);
    has_port.then_some(Socket {
        inode,
        has_unread_data: unread > 0 && words[3] != TCP_LISTEN,
    })
}

pub fn sockets(network: &Network, transport: Transport, port: u16) -> Vec<Socket> {
    let read = |version: &str| {
        fs::read_to_string(format!("/proc/thread-self/net/{transport}{version}"))
            .unwrap_or_default()
    };
    let tables = network.visit(|| read("") + &read("6")).unwrap_or_default();
    tables.lines().filter_map(|row| parse(row, port)).collect()
}

/// Whether `accelerate` takes the packets of any of them past the kernel.
pub fn has_accelerated(network: &Network, sockets: &[Socket]) -> bool {
    let claimed = network
        .visit(|| claim::held(CLAIM_PREFIX))
        .flatten()
        .unwrap_or_default();
    sockets
        .iter()
        .any(|socket| claimed.contains(&socket.inode.to_string()))
}

/// Whether one of a process's descriptors links to any of `targets`.
fn holds_any(pid: u32, targets: &HashSet<String>) -> bool {
    let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else {
        return false;
    };
    descriptors
        .flatten()
        .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
        .any(|link| link.to_str().is_some_and(|link| targets.contains(link)))
}

/// The threads of the processes that hold any of `sockets`.
pub fn threads(sockets: &[Socket]) -> Vec<u32> {
    let inodes: Vec<u64> = sockets.iter().map(|socket| socket.inode).collect();
    threads_holding(&inodes)
}

/// The same, for sockets that are given by their inodes.
pub fn threads_holding(sockets: &[u64]) -> Vec<u32> {
    // In a PID namespace of our own, the numbers in /proc are not those that the probes see.
    if sockets.is_empty() || !shortwire_sys::namespace::has_host_pids() {
        return Vec::new();
    }
    let names: HashSet<String> = sockets
        .iter()
        .map(|inode| format!("socket:[{inode}]"))
        .collect();
    let mut threads = Vec::new();
    for pid in numbers_in("/proc") {
        if holds_any(pid, &names) {
            threads.extend(numbers_in(&format!("/proc/{pid}/task")));
        }
    }
    threads
}

pub fn activity(thread: u32) -> Activity {
    match processes::state(thread) {
        Some('R') => Activity::Running,
        Some('T' | 't') => Activity::Stopped,
        _ => Activity::Sleeping,
    }
}
