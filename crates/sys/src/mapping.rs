//! Memory that is shared with the kernel.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Page-aligned, and zero at first.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    pub len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and gives out only raw pointers.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Pages that are never touched take no memory.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: with a null address the kernel picks an unused range, and the advice is for that
        // range.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE)?;
            // It fails only on a kernel without huge pages, which is what we want.
            let _ = mm::madvise(start, len, Advice::LinuxNoHugepage);
            Self::new(start.cast(), len)
        }
    }

    pub fn of(fd: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: with a null address the kernel picks an unused range.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                READ_WRITE,
                MapFlags::SHARED | MapFlags::POPULATE,
                fd,
                offset,
            )
        }?;
        Self::new(start.cast(), len)
    }

    fn new(start: *mut u8, len: usize) -> io::Result<Self> {
        Ok(Self {
            start: NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?,
            len,
        })
    }

    /// A pointer to `len` bytes at `offset`. It panics unless they lie within the mapping.
    #[inline]
    pub fn at<T>(&self, offset: usize, len: usize) -> *mut T {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.as_ptr().wrapping_add(offset).cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and its owner has given up every pointer into
        // it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Starts to fetch the cache line at `address`, which need not be valid.
#[inline]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
