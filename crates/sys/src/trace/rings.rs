//! The reading side of the probes' rings: `struct ring` and `emit` of bpf/emit.h.
//!
//! They are plain arrays, since the calls and the lock of the kernel's own ring buffer cost more
//! than all the rest of a probe.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use super::event::WORDS;
use crate::bpf::syscall::Map;
use crate::mapping::Mapping;

/// Each has its two positions at the start of a block of this size.
const RING_BYTES: usize = 128;

pub struct Rings {
    positions: Mapping,
    events: Mapping,
    count: usize,
    slots: usize,
}

pub(super) fn word(mapping: &Mapping, offset: usize) -> &AtomicU64 {
    assert!(offset.is_multiple_of(8));
    // SAFETY: it is aligned and inside the mapping, which outlives it. The probes write whole
    // aligned fields.
    unsafe { AtomicU64::from_ptr(mapping.at(offset, 8)) }
}

impl Rings {
    pub fn new(positions: &Map, events: &Map) -> io::Result<Self> {
        let count = positions.max_entries as usize;
        let all_slots = events.max_entries as usize;
        Ok(Self {
            positions: Mapping::of(positions.fd.as_fd(), 0, count * RING_BYTES)?,
            events: Mapping::of(events.fd.as_fd(), 0, all_slots * WORDS * 8)?,
            count,
            slots: all_slots / count,
        })
    }

    /// Visits and frees the events that are complete now.
    pub fn drain(&mut self, mut visit: impl FnMut([u64; WORDS])) {
        for ring in 0..self.count {
            let written = word(&self.positions, ring * RING_BYTES);
            let read = word(&self.positions, ring * RING_BYTES + 8);
            let mut position = read.load(Ordering::Relaxed);
            let end = written.load(Ordering::Acquire);
            while position < end {
                let slot = ring * self.slots + position as usize % self.slots;
                let field = |index: usize| word(&self.events, (slot * WORDS + index) * 8);
                // An event's time is written last, and is zero until then.
                if field(0).load(Ordering::Acquire) == 0 {
                    break;
                }
                visit(std::array::from_fn(|index| {
                    field(index).load(Ordering::Relaxed)
                }));
                field(0).store(0, Ordering::Relaxed);
                position += 1;
            }
            read.store(position, Ordering::Release);
        }
    }
}
