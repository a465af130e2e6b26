//! The reading side of a BPF ring buffer (kernel/bpf/ringbuf.c).

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use aya_obj::generated::{BPF_RINGBUF_BUSY_BIT, BPF_RINGBUF_DISCARD_BIT};

use super::syscall::Map;
use crate::mapping::Mapping;

const HEADER: usize = 8;

pub struct Ring {
    consumer: Mapping,
    /// The producer's position on a page of its own, then the data twice over, so that no record wraps.
    data: Mapping,
    page: usize,
    size: usize,
}

impl Ring {
    pub fn new(map: &Map) -> io::Result<Self> {
        let (page, size) = (rustix::param::page_size(), map.max_entries as usize);
        Ok(Self {
            consumer: Mapping::of(map.fd.as_fd(), 0, page)?,
            data: Mapping::read_only(map.fd.as_fd(), page as u64, page + 2 * size)?,
            page,
            size,
        })
    }

    /// Visits and frees the records that are complete now.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u8])) {
        // SAFETY: each mapping starts with an aligned position, which the kernel accesses atomically too.
        let (consumed, produced) = unsafe {
            (AtomicUsize::from_ptr(self.consumer.at(0, 8)), AtomicUsize::from_ptr(self.data.at(0, 8)))
        };
        // Only relaxed loads are allowed on read-only memory, so a fence gives them their order.
        let acquire = || std::sync::atomic::fence(Ordering::Acquire);
        let (mut position, end) = (consumed.load(Ordering::Relaxed), produced.load(Ordering::Relaxed));
        acquire();
        while position != end {
            let at = self.page + position % self.size;
            // SAFETY: a record's header is 8-aligned, and the kernel writes its length atomically.
            let header = unsafe { AtomicU32::from_ptr(self.data.at(at, HEADER)) }.load(Ordering::Relaxed);
            acquire();
            if header & BPF_RINGBUF_BUSY_BIT != 0 {
                break;
            }
            let len = (header & !BPF_RINGBUF_DISCARD_BIT) as usize;
            if header & BPF_RINGBUF_DISCARD_BIT == 0 {
                // SAFETY: the record is complete, and the kernel leaves it alone until our position passes it.
                visit(unsafe { std::slice::from_raw_parts(self.data.at(at + HEADER, len), len) });
            }
            position = position.wrapping_add((HEADER + len).next_multiple_of(8));
        }
        consumed.store(position, Ordering::Release);
    }
}
