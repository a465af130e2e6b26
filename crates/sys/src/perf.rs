//! Sampling kernel stacks and reading CPU counters, with `perf_event_open`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};

use crate::check;
use crate::mapping::Mapping;

/// A quarter of a second of the deepest stacks at 1 kHz. An unprivileged user may lock 512 KiB for
/// each CPU.
const RING_BYTES: usize = 256 << 10;

/// What to observe.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    Cpu(usize),
    /// A thread, and those that it starts from now on.
    Thread(u32),
}

fn open(mut attributes: perf_event_attr, scope: Scope) -> io::Result<File> {
    attributes.size = size_of::<perf_event_attr>() as u32;
    let (thread, cpu) = match scope {
        Scope::Cpu(cpu) => (-1, cpu as i32),
        Scope::Thread(thread) => (thread as i32, -1),
    };
    attributes.set_inherit((cpu < 0).into());
    // SAFETY: the attributes are a whole structure of the stated size, and the new descriptor is
    // ours alone.
    unsafe {
        let fd = perf_event_open_sys::perf_event_open(
            &mut attributes,
            thread,
            cpu,
            -1,
            perf::PERF_FLAG_FD_CLOEXEC.into(),
        );
        Ok(File::from_raw_fd(check(fd)?))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Countable {
    Cycles,
    Instructions,
    CacheMisses,
    /// Nanoseconds on a CPU. The kernel counts these itself, so every host has them.
    TaskClock,
}

pub struct Counter(File);

impl Counter {
    pub fn open(what: Countable, scope: Scope) -> io::Result<Self> {
        let mut attributes = perf_event_attr::default();
        let (kind, config) = match what {
            Countable::Cycles => (perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CPU_CYCLES),
            Countable::Instructions => (perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_INSTRUCTIONS),
            Countable::CacheMisses => (perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CACHE_MISSES),
            Countable::TaskClock => (perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_TASK_CLOCK),
        };
        attributes.type_ = kind;
        attributes.config = config.into();
        attributes.read_format =
            (perf::PERF_FORMAT_TOTAL_TIME_ENABLED | perf::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
        open(attributes, scope).map(Self)
    }

    /// The count since it was opened. `None` if it had to share the hardware, and so missed part of
    /// the time.
    pub fn read(&self) -> Option<u64> {
        let mut bytes = [0; 24];
        (&self.0).read_exact(&mut bytes).ok()?;
        let [count, enabled, running] =
            std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index]));
        (running >= enabled - enabled / 100).then_some(count)
    }
}

pub struct Sample<'a> {
    /// 0 for an idle CPU, and for a process outside our PID namespace.
    pub process: u32,
    /// Kernel addresses, innermost first. It is empty in user space.
    pub stack: &'a [u64],
    /// The process's own addresses, innermost first, if they were asked for.
    pub user_stack: &'a [u64],
}

/// Samples one CPU on a timer, which needs no hardware counter.
pub struct Sampler {
    _event: File,
    ring: Mapping,
    page: usize,
    /// Samples that found the ring full.
    pub lost: u64,
}

impl Sampler {
    pub fn open(cpu: usize, period_ns: u64, takes_user_stacks: bool) -> io::Result<Self> {
        let mut attributes = perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            config: perf::PERF_COUNT_SW_CPU_CLOCK.into(),
            ..perf_event_attr::default()
        };
        attributes.__bindgen_anon_1.sample_period = period_ns;
        attributes.sample_type = (perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_CALLCHAIN).into();
        attributes.set_exclude_callchain_user((!takes_user_stacks).into());
        let event = open(attributes, Scope::Cpu(cpu))?;
        let page = rustix::param::page_size();
        Ok(Self {
            ring: Mapping::of(event.as_fd(), 0, page + RING_BYTES)?,
            _event: event,
            page,
            lost: 0,
        })
    }

    pub fn drain(&mut self, mut visit: impl FnMut(&Sample<'_>)) {
        let position = |offset| {
            // SAFETY: both positions are aligned fields of the first page, which the kernel
            // accesses atomically.
            unsafe { AtomicU64::from_ptr(self.ring.at(offset, 8)) }
        };
        let head =
            position(std::mem::offset_of!(perf_event_mmap_page, data_head)).load(Ordering::Acquire);
        let tail = position(std::mem::offset_of!(perf_event_mmap_page, data_tail));
        // SAFETY: records are 8-aligned, and the kernel leaves those between the tail and the head
        // alone.
        let word = |at: u64| unsafe {
            self.ring
                .at::<u64>(self.page + at as usize % RING_BYTES, 8)
                .read()
        };
        let mut at = tail.load(Ordering::Relaxed);
        let mut stack = Vec::new();
        while at < head {
            let header = word(at);
            let kind = header as u32;
            let size = (header >> 48).max(8);
            if kind == perf::PERF_RECORD_SAMPLE {
                let frames = (at + 24..at + size).step_by(8).map(word);
                stack.clear();
                stack.extend(frames.filter(|&address| address != perf::PERF_CONTEXT_KERNEL));
                // Other marks than that of the user's part begin a guest's, which has no names
                // here.
                let mut parts = stack.split(|&address| address == perf::PERF_CONTEXT_USER);
                let mut next_part = || {
                    let part = parts.next().unwrap_or_default();
                    let mut pieces = part.split(|&address| address >= perf::PERF_CONTEXT_MAX);
                    pieces.next().unwrap_or_default()
                };
                visit(&Sample {
                    process: word(at + 8) as u32,
                    stack: next_part(),
                    user_stack: next_part(),
                });
            } else if kind == perf::PERF_RECORD_LOST {
                self.lost += word(at + 16);
            }
            at += size;
        }
        tail.store(head, Ordering::Release);
    }
}
