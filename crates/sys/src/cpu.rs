//! CPU affinity, for hosts past the 1,024 CPUs of libc's `cpu_set_t` too.

use std::io;

use libc::c_ulong;

use crate::check;

/// The kernel's largest `NR_CPUS`.
const MAX_CPUS: usize = 8192;
const WORD_BITS: usize = c_ulong::BITS as usize;
type Mask = [c_ulong; MAX_CPUS / WORD_BITS];

fn affinity() -> io::Result<Mask> {
    let mut mask: Mask = [0; _];
    // SAFETY: the kernel writes at most the given size, which is the size of `mask`.
    check(unsafe { libc::sched_getaffinity(0, size_of::<Mask>(), mask.as_mut_ptr().cast()) })?;
    Ok(mask)
}

fn set_affinity(thread: libc::pid_t, mask: &Mask) -> io::Result<()> {
    // SAFETY: the kernel reads at most the given size, which is the size of `mask`.
    check(unsafe { libc::sched_setaffinity(thread, size_of::<Mask>(), mask.as_ptr().cast()) })
        .map(drop)
}

/// The CPUs that the calling thread may run on, in rising order.
pub fn allowed() -> io::Result<Vec<usize>> {
    let mask = affinity()?;
    Ok((0..MAX_CPUS)
        .filter(|cpu| mask[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1)
        .collect())
}

/// Confines the calling thread to one CPU.
pub fn pin(cpu: usize) -> io::Result<()> {
    pin_thread(0, cpu)
}

/// Confines the thread with this id to one CPU.
pub fn pin_thread(thread: u32, cpu: usize) -> io::Result<()> {
    confine_thread(thread, [cpu])
}

pub fn confine_thread(thread: u32, cpus: impl IntoIterator<Item = usize>) -> io::Result<()> {
    let mut mask: Mask = [0; _];
    for cpu in cpus {
        let word = mask
            .get_mut(cpu / WORD_BITS)
            .ok_or(io::ErrorKind::InvalidInput)?;
        *word |= 1 << (cpu % WORD_BITS);
    }
    set_affinity(thread as libc::pid_t, &mask)
}

/// Whether a thread could be pinned to `cpu`. This is wider than [`allowed`]: an isolated CPU is in
/// nobody's default mask, yet it is the best place for a worker.
pub fn is_usable(cpu: usize) -> bool {
    // Tried on this very thread and then undone, because a process with a second thread can't enter
    // the lab.
    affinity().is_ok_and(|before| pin(cpu).is_ok() && set_affinity(0, &before).is_ok())
}

/// The CPU that the calling thread is on right now.
pub fn current() -> usize {
    rustix::thread::sched_getcpu()
}

/// The cheapest call into the kernel.
#[inline]
pub fn null_call() {
    std::hint::black_box(rustix::process::getppid());
}
