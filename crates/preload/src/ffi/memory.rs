//! Memory that is shared with the kernel and with other processes. None of it is ever unmapped.

use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::null_mut;
use core::slice;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::abi::*;
use super::{os, real};
use crate::shared::{Shared, U32, U64};

/// `XDP_RING_NEED_WAKEUP`.
const NEEDS_WAKEUP: u32 = 1;
const PRIVATE_MEMORY: c_int = MAP_PRIVATE | MAP_ANONYMOUS;

fn map(len: usize, flags: c_int, fd: c_int, offset: i64) -> Result<*mut u8> {
    // SAFETY: with a null address the kernel picks an unused range.
    let start = unsafe { real::mmap(null_mut(), len, PROT_READ | PROT_WRITE, flags, fd, offset) };
    if start as isize == -1 {
        Err(os::errno())
    } else {
        Ok(start.cast())
    }
}

/// A mapping, as plain numbers so that threads can share it.
#[derive(Clone, Copy)]
struct Range {
    start: usize,
    len: usize,
}

impl Range {
    fn map(len: usize, fd: c_int, offset: i64) -> Result<Self> {
        let start = map(len, MAP_SHARED, fd, offset)?;
        Ok(Self {
            start: start.expose_provenance(),
            len,
        })
    }

    /// `None` unless all of `len` bytes lie within it.
    #[inline]
    fn at<T>(self, offset: usize, len: usize) -> Option<*mut T> {
        let fits = offset <= self.len && len <= self.len - offset;
        fits.then(|| core::ptr::with_exposed_provenance_mut(self.start + offset))
    }

    /// Puts private zeros in its place.
    fn blank(self) {
        // SAFETY: the range stays mapped, and holds only atomics and bytes.
        unsafe {
            real::mmap(
                self.start as *mut c_void,
                self.len,
                PROT_READ | PROT_WRITE,
                PRIVATE_MEMORY | MAP_FIXED,
                -1,
                0,
            )
        };
    }
}

/// `fd` is a file of at least `size_of::<Shared>()` bytes that can't shrink.
pub fn map_shared(fd: c_int) -> Result<&'static Shared> {
    // SAFETY: it is page-aligned and never unmapped, and any bytes are valid for it.
    Ok(unsafe { &*map(size_of::<Shared>(), MAP_SHARED, fd, 0)?.cast() })
}

#[cfg(test)]
pub fn blank_shared() -> &'static Shared {
    // SAFETY: as in `map_shared`.
    unsafe {
        &*map(size_of::<Shared>(), PRIVATE_MEMORY, -1, 0)
            .unwrap()
            .cast()
    }
}

/// A queue's frames: the UMEM. A frame belongs to whoever has it from a ring, under the queue's
/// lock.
#[derive(Clone, Copy)]
pub struct Frames(Range);

impl Frames {
    pub fn map(fd: c_int, len: usize) -> Result<Self> {
        Range::map(len, fd, 0).map(Self)
    }

    /// Empty if it is out of bounds.
    #[inline]
    pub fn bytes(&self, start: usize, len: usize) -> &[u8] {
        // SAFETY: it lies within the mapping.
        self.0
            .at(start, len)
            .map_or(&[], |bytes| unsafe { slice::from_raw_parts(bytes, len) })
    }

    #[inline]
    pub fn write(
        &self,
        start: usize,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        // SAFETY: it lies within the mapping, and the caller has the frame.
        write(unsafe { slice::from_raw_parts_mut(self.0.at(start, len)?, len) })
    }

    #[inline]
    pub fn prefetch(&self, start: usize) {
        #[cfg(target_arch = "x86_64")]
        for line in [0, 64] {
            use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch never faults.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(
                    self.0.start.wrapping_add(start).wrapping_add(line) as *const i8
                )
            };
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = start;
    }

    pub fn blank(&self) {
        self.0.blank();
    }
}

/// In the order of `struct xdp_mmap_offsets`.
#[derive(Clone, Copy)]
pub enum RingKind {
    Receive,
    Transmit,
    Fill,
    Completion,
}

/// Its indices live only in the shared mapping, so that any process can take its turn at it.
#[derive(Clone, Copy)]
pub struct Ring {
    pub producer: &'static U32,
    pub consumer: &'static U32,
    flags: &'static U32,
    words: &'static [U64],
    words_per_entry: usize,
    size: u32,
    range: Range,
}

impl Ring {
    /// Linux allows this for a socket that is bound already from version 6.4 on.
    pub fn map(socket: c_int, kind: RingKind, size: u32) -> Result<Self> {
        let (page_offset, words_per_entry) = match kind {
            RingKind::Receive => (0, 2),
            RingKind::Transmit => (0x8000_0000, 2),
            RingKind::Fill => (0x1_0000_0000, 1),
            RingKind::Completion => (0x1_8000_0000, 1),
        };
        // SAFETY: it is integers.
        let offsets: [[usize; 4]; 4] = unsafe { os::option(socket, SOL_XDP, XDP_MMAP_OFFSETS) }?;
        let [producer, consumer, entries, flags] = offsets[kind as usize];
        let count = size as usize * words_per_entry;
        if !size.is_power_of_two() {
            return Err(Errno(EINVAL));
        }
        let range = Range::map(entries + 8 * count, socket, page_offset)?;
        let word = |offset| {
            let word = range.at::<U32>(offset, 4).ok_or(Errno(EINVAL))?;
            // SAFETY: the kernel gave it as the offset of an aligned field, and the mapping stays.
            Ok(unsafe { &*word })
        };
        let words = range.at::<U64>(entries, 8 * count).ok_or(Errno(EINVAL))?;
        Ok(Self {
            producer: word(producer)?,
            consumer: word(consumer)?,
            flags: word(flags)?,
            // SAFETY: as for each word.
            words: unsafe { slice::from_raw_parts(words, count) },
            words_per_entry,
            size,
            range,
        })
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    /// The entries that the consumer has not taken.
    #[inline]
    pub fn len(&self) -> u32 {
        // In this order, a consumer that moves on meanwhile can't seem to be ahead.
        let consumer = self.consumer.get();
        self.producer.get().wrapping_sub(consumer).min(self.size)
    }

    /// One word for a frame's address, and in the rings of a lane another for its length.
    #[inline]
    pub fn entry(&self, index: u32) -> &'static [U64] {
        let first = (index & (self.size - 1)) as usize * self.words_per_entry;
        &self.words[first..first + self.words_per_entry]
    }

    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.flags.get() & NEEDS_WAKEUP != 0
    }

    pub fn blank(&self) {
        self.range.blank();
    }
}

/// A value that is set once, without a lock.
pub struct Once<T> {
    state: AtomicU8,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: one thread writes the value, and the others read it only after that.
unsafe impl<T: Sync + Send> Sync for Once<T> {}

impl<T: Copy> Once<T> {
    const EMPTY: u8 = 0;
    const WRITING: u8 = 1;
    const SET: u8 = 2;

    pub const fn new() -> Self {
        Self {
            state: AtomicU8::new(Self::EMPTY),
            value: UnsafeCell::new(MaybeUninit::zeroed()),
        }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: in that state it has been written, and never changes.
        (self.state.load(Acquire) == Self::SET)
            .then(|| unsafe { (*self.value.get()).assume_init_ref() })
    }

    pub fn set(&self, value: T) -> Option<&T> {
        if self
            .state
            .compare_exchange(Self::EMPTY, Self::WRITING, Acquire, Relaxed)
            .is_ok()
        {
            // SAFETY: only this thread got here.
            unsafe { (*self.value.get()).write(value) };
            self.state.store(Self::SET, Release);
        }
        self.get()
    }
}

/// Gives `work` room for `len` entries, without the allocator: a signal handler may have called us.
pub fn with_poll_list<T>(len: usize, work: impl FnOnce(&mut [PollFd]) -> Result<T>) -> Result<T> {
    if let Some(list) = [PollFd::default(); 64].get_mut(..len) {
        return work(list);
    }
    let bytes = len.checked_mul(size_of::<PollFd>()).ok_or(Errno(ENOMEM))?;
    let start = map(bytes, PRIVATE_MEMORY, -1, 0)?;
    // SAFETY: the mapping is ours, and zeros are valid entries.
    let outcome = work(unsafe { slice::from_raw_parts_mut(start.cast(), len) });
    // SAFETY: nothing points into it any more.
    unsafe { real::munmap(start.cast(), bytes) };
    outcome
}
