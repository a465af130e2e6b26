//! Which descriptors a sleeping thread of another process waits to read, by its system call in
//! /proc.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use libc::c_long;

/// More than a worker would poll one by one.
const MOST_DESCRIPTORS: u64 = 1 << 16;

#[derive(Clone, Copy)]
enum Call {
    Read,
    Epoll,
    Poll,
    Select,
}

const CALLS: &[(c_long, Call)] = &[
    (libc::SYS_read, Call::Read),
    (libc::SYS_recvfrom, Call::Read),
    (libc::SYS_recvmsg, Call::Read),
    (libc::SYS_recvmmsg, Call::Read),
    (libc::SYS_accept, Call::Read),
    (libc::SYS_accept4, Call::Read),
    (libc::SYS_epoll_pwait, Call::Epoll),
    (libc::SYS_epoll_pwait2, Call::Epoll),
    (libc::SYS_ppoll, Call::Poll),
    (libc::SYS_pselect6, Call::Select),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_epoll_wait, Call::Epoll),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_poll, Call::Poll),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_select, Call::Select),
];

fn memory(thread: u32, address: u64, len: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    File::open(format!("/proc/{thread}/mem"))
        .ok()?
        .read_exact_at(&mut bytes, address)
        .ok()?;
    Some(bytes)
}

/// `None` while it runs, or sleeps in another call.
pub fn descriptors(thread: u32) -> Option<Vec<i32>> {
    let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let mut words = line.split_whitespace();
    let number: c_long = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let first = argument()?;
    let second = argument()?;
    let (_, call) = CALLS.iter().find(|(known, _)| *known == number)?;
    match call {
        Call::Read => Some(vec![first as i32]),
        Call::Epoll => {
            let info =
                fs::read_to_string(format!("/proc/{thread}/fdinfo/{}", first as i32)).ok()?;
            let target = |line: &str| {
                line.strip_prefix("tfd:")?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()
            };
            Some(info.lines().filter_map(target).collect())
        }
        Call::Poll => {
            // Each `struct pollfd` is a descriptor and two shorts.
            let entries = memory(thread, first, 8 * second.min(MOST_DESCRIPTORS))?;
            let (words, _) = entries.as_chunks();
            let fds = words.iter().step_by(2).copied();
            Some(fds.map(i32::from_ne_bytes).collect())
        }
        Call::Select => {
            let count = first.min(MOST_DESCRIPTORS);
            let bits = memory(thread, second, count.div_ceil(8))?;
            let is_set = |&fd: &i32| bits[fd as usize / 8] >> (fd % 8) & 1 == 1;
            Some((0..count as i32).filter(is_set).collect())
        }
    }
}
