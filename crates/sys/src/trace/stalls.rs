//! What the probes know of stalls that have not ended: the structures of bpf/stalls.h.

use std::io;

use super::{Activity, u32_at, u64_at};
use crate::bpf::Object;

/// The size of `struct thread`, and where its `activity` is. `left_cpu`, `since_ns` and
/// `progress_ns` follow.
const THREAD_BYTES: usize = 160;
const ACTIVITY: usize = 72;

#[derive(Clone, Copy, Debug)]
pub struct ThreadState {
    pub activity: Activity,
    pub since_ns: u64,
    pub left_cpu: u16,
    /// Its last read or send on the port.
    pub progress_ns: u64,
}

/// A socket that was last seen with data in it.
#[derive(Clone, Copy, Debug)]
pub struct Unread {
    pub since_ns: u64,
    pub last_reader: Option<u32>,
    /// Its place among the ports of `watch`.
    pub port: usize,
}

pub struct StallMaps<'a>(pub(super) &'a Object);

impl StallMaps<'_> {
    /// Watches a thread before it has used the port, since its first read may be the end of a
    /// stall.
    pub fn watch_thread(&self, id: u32, activity: Activity, since_ns: u64) -> io::Result<()> {
        let mut thread = [0; THREAD_BYTES];
        thread[ACTIVITY..][..4].copy_from_slice(&(activity as u32).to_ne_bytes());
        thread[ACTIVITY + 8..][..8].copy_from_slice(&since_ns.to_ne_bytes());
        self.0.maps["threads"].set(&id.to_ne_bytes(), &thread)
    }

    pub fn thread(&self, id: u32) -> Option<ThreadState> {
        let thread = self.0.maps["threads"].get(&id.to_ne_bytes()).ok()?;
        Some(ThreadState {
            activity: Activity::from_code(u32_at(&thread, ACTIVITY)),
            left_cpu: u32_at(&thread, ACTIVITY + 4) as u16,
            since_ns: u64_at(&thread, ACTIVITY + 8),
            progress_ns: u64_at(&thread, ACTIVITY + 16),
        })
    }

    /// Each by its inode, or over TCP by a number for its connection.
    pub fn unread(&self) -> io::Result<Vec<(u64, Unread)>> {
        let mut sockets = Vec::new();
        for (key, queue) in self.0.maps["queues"].entries()? {
            let ready_ns = u64_at(&queue, 0);
            let read_ns = u64_at(&queue, 8);
            let reader = u32_at(&queue, 24);
            let has_more = u32_at(&queue, 32) != 0;
            let since_ns = if has_more {
                read_ns
            } else if ready_ns > read_ns {
                ready_ns
            } else {
                continue;
            };
            let unread = Unread {
                since_ns,
                last_reader: (reader != 0).then_some(reader),
                port: u64_at(&queue, 40) as usize,
            };
            sockets.push((u64_at(&key, 0), unread));
        }
        Ok(sockets)
    }

    /// Each CPU that is not idle, with the thread that has it and since when.
    pub fn running(&self) -> io::Result<Vec<(u16, u32, u64)>> {
        let cpus = self.0.maps["holders"].first_for_each_cpu()?;
        let mut busy = Vec::new();
        for (cpu, [since_ns, thread]) in (0..).zip(cpus) {
            if thread != 0 {
                busy.push((cpu, thread as u32, since_ns));
            }
        }
        Ok(busy)
    }
}
