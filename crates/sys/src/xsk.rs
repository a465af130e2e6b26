//! An AF_XDP socket on one device queue, with its own frames. See
//! Documentation/networking/af_xdp.rst.
//!
//! Each frame belongs either to the kernel or to us, and passes between the two only through a
//! ring.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, ptr, slice};

use libc::{SOL_XDP, xdp_desc, xdp_ring_offset};
use socket2::{Domain, Socket, Type};

use crate::mapping::{Mapping, prefetch};
use crate::{check, sockopt};

/// The kernel starts each received packet this far into its frame (`XDP_PACKET_HEADROOM`).
pub const HEADROOM: usize = 256;
/// A frame can't be larger than a page.
pub const FRAME_SIZES: [usize; 2] = [2048, 4096];
/// We start each packet this far into its frame, which puts a UDP payload over IPv4 at the start of
/// a cache line.
pub const TX_OFFSET: usize = 22;
/// What a socket usually gets.
pub const TX_FRAMES: u32 = 1024;
/// The most that copy mode sends for one kick (`TX_BATCH_SIZE` in net/xdp/xsk.c).
const SENDS_PER_KICK: u32 = 32;

/// One of the four rings. We move one of its two indices, and the kernel the other.
struct Ring<T> {
    mapping: Mapping,
    offsets: xdp_ring_offset,
    mask: u32,
    /// Our index, which may be ahead of what we have published.
    own: u32,
    entry: std::marker::PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    fn map(
        fd: BorrowedFd<'_>,
        page_offset: u64,
        offsets: xdp_ring_offset,
        size: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + size as usize * size_of::<T>();
        let mapping = Mapping::of(fd, page_offset, len)?;
        Ok(Self {
            mapping,
            offsets,
            mask: size - 1,
            own: 0,
            entry: std::marker::PhantomData,
        })
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel gave this as the offset of an aligned 32-bit field, which both sides
        // use atomically.
        unsafe { AtomicU32::from_ptr(self.mapping.at(offset as usize, 4)) }
    }

    #[inline]
    fn slot(&self, index: u32) -> *mut T {
        self.mapping.at(
            self.offsets.desc as usize + (index & self.mask) as usize * size_of::<T>(),
            size_of::<T>(),
        )
    }

    #[inline]
    fn needs_wakeup(&self) -> bool {
        self.word(self.offsets.flags).load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// As the consumer: how many entries wait.
    #[inline]
    fn available(&self) -> u32 {
        self.word(self.offsets.producer)
            .load(Ordering::Acquire)
            .wrapping_sub(self.own)
    }

    /// As the consumer: the entry `ahead` of our index, which must be below [`Self::available`].
    #[inline]
    fn peek(&self, ahead: u32) -> T {
        // SAFETY: the slot is within the mapping, and holds plain integers.
        unsafe { self.slot(self.own.wrapping_add(ahead)).read() }
    }

    #[inline]
    fn consume(&mut self, count: u32) {
        self.own = self.own.wrapping_add(count);
        self.word(self.offsets.consumer)
            .store(self.own, Ordering::Release);
    }

    /// As the producer. There is always room: the ring has a slot for every frame that can be in
    /// it.
    #[inline]
    fn push(&mut self, entry: T) {
        // SAFETY: the slot is within the mapping, and the kernel has read what it last held.
        unsafe { self.slot(self.own).write(entry) };
        self.own = self.own.wrapping_add(1);
    }

    #[inline]
    fn publish(&self) {
        self.word(self.offsets.producer)
            .store(self.own, Ordering::Release);
    }
}

struct Shared {
    socket: Socket,
    frames: Mapping,
    frame_size: usize,
}

// SAFETY: the two halves use separate frames, and nothing else in here is ever written.
unsafe impl Sync for Shared {}

pub struct XskReceiver {
    rx: Ring<xdp_desc>,
    fill: Ring<u64>,
    /// The entries of `rx` that make up the current batch.
    held: u32,
    shared: Arc<Shared>,
}

/// What we remember of a frame while the kernel has it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Label {
    /// Its place in the order of sending.
    sequence: u64,
    token: u64,
}

pub struct XskSender {
    tx: Ring<xdp_desc>,
    completion: Ring<u64>,
    /// Used as a stack, so that the same few frames stay in the cache.
    free: Vec<u32>,
    /// By frame number.
    labels: Vec<Label>,
    queued: u64,
    /// How many frames the kernel may not have taken from the ring yet.
    unsent: u32,
    is_zero_copy: bool,
    shared: Arc<Shared>,
}

/// What [`bind`] needs.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub link_index: u32,
    pub queue: u32,
    /// One of [`FRAME_SIZES`].
    pub frame_size: usize,
    /// Powers of two.
    pub rx_frames: u32,
    pub tx_frames: u32,
    /// It fails if the driver doesn't have that.
    pub zero_copy: bool,
}

/// Gives the socket its frames (the UMEM).
pub(crate) fn register_frames(
    fd: BorrowedFd<'_>,
    frames: &Mapping,
    frame_size: usize,
) -> io::Result<()> {
    let area = libc::xdp_umem_reg {
        addr: frames.at::<u8>(0, frames.len) as u64,
        len: frames.len as u64,
        chunk_size: frame_size as u32,
        headroom: 0,
        flags: 0,
        tx_metadata_len: 0,
    };
    // The kernel pins the pages, so it never writes to memory that we have unmapped and reused.
    sockopt::set(fd, SOL_XDP, libc::XDP_UMEM_REG, &area)
}

fn size_rings(fd: BorrowedFd<'_>, rx_frames: u32, tx_frames: u32) -> io::Result<()> {
    for (ring, size) in [
        (libc::XDP_UMEM_FILL_RING, rx_frames),
        (libc::XDP_RX_RING, rx_frames),
        (libc::XDP_TX_RING, tx_frames),
        (libc::XDP_UMEM_COMPLETION_RING, tx_frames),
    ] {
        sockopt::set(fd, SOL_XDP, ring, &size)?;
    }
    Ok(())
}

pub(crate) fn bind_address(fd: BorrowedFd<'_>, address: &libc::sockaddr_xdp) -> io::Result<()> {
    let pointer = ptr::from_ref(address).cast();
    // SAFETY: the kernel reads the given size from `address`, which outlives the call.
    check(unsafe { libc::bind(fd.as_raw_fd(), pointer, size_of_val(address) as _) }).map(drop)
}

pub(crate) fn statistics(fd: BorrowedFd<'_>) -> io::Result<libc::xdp_statistics> {
    // SAFETY: the structure is plain integers.
    unsafe { sockopt::get(fd, SOL_XDP, libc::XDP_STATISTICS, std::mem::zeroed()) }
}

/// Binds the socket to its queue, and says whether it got zero-copy.
pub(crate) fn bind_to_queue(fd: BorrowedFd<'_>, binding: Binding) -> io::Result<bool> {
    let mode = if binding.zero_copy {
        libc::XDP_ZEROCOPY
    } else {
        libc::XDP_COPY
    };
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: libc::XDP_USE_NEED_WAKEUP | mode,
        sxdp_ifindex: binding.link_index,
        sxdp_queue_id: binding.queue,
        sxdp_shared_umem_fd: 0,
    };
    bind_address(fd, &address)?;
    // SAFETY: any bytes are a valid integer.
    let options = unsafe { sockopt::get(fd, SOL_XDP, libc::XDP_OPTIONS, 0u32) }?;
    Ok(options & libc::XDP_OPTIONS_ZEROCOPY != 0)
}

pub fn bind(binding: Binding) -> io::Result<(XskReceiver, XskSender)> {
    use libc::{
        XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING,
        XDP_UMEM_PGOFF_FILL_RING,
    };
    let Binding {
        tx_frames,
        frame_size,
        rx_frames,
        ..
    } = binding;
    let socket = Socket::new(Domain::from(libc::AF_XDP), Type::from(libc::SOCK_RAW), None)?;
    let fd = socket.as_fd();
    let frames = Mapping::anonymous((tx_frames + rx_frames) as usize * frame_size)?;
    register_frames(fd, &frames, frame_size)?;
    size_rings(fd, rx_frames, tx_frames)?;

    // SAFETY: the structure is plain integers.
    let offsets: libc::xdp_mmap_offsets =
        unsafe { sockopt::get(fd, SOL_XDP, libc::XDP_MMAP_OFFSETS, std::mem::zeroed()) }?;
    let rx = Ring::map(fd, XDP_PGOFF_RX_RING as u64, offsets.rx, rx_frames)?;
    let tx = Ring::map(fd, XDP_PGOFF_TX_RING as u64, offsets.tx, tx_frames)?;
    let completion = Ring::map(fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, tx_frames)?;
    let mut fill = Ring::map(fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, rx_frames)?;
    // The frames for receiving follow those for sending.
    for frame in tx_frames..tx_frames + rx_frames {
        fill.push(u64::from(frame) * frame_size as u64);
    }
    fill.publish();
    let is_zero_copy = bind_to_queue(fd, binding)?;

    let shared = Arc::new(Shared {
        socket,
        frames,
        frame_size,
    });
    let sender = XskSender {
        tx,
        completion,
        free: (0..tx_frames).rev().collect(),
        labels: vec![Label::default(); tx_frames as usize],
        queued: 0,
        unsent: 0,
        is_zero_copy,
        shared: Arc::clone(&shared),
    };
    let receiver = XskReceiver {
        rx,
        fill,
        held: 0,
        shared,
    };
    Ok((receiver, sender))
}

impl XskReceiver {
    pub fn socket(&self) -> &Socket {
        &self.shared.socket
    }

    /// Gives the current batch's frames back to the kernel.
    #[inline]
    pub fn release(&mut self) {
        if self.held > 0 {
            for ahead in 0..self.held {
                self.fill
                    .push(self.rx.peek(ahead).addr & !(self.shared.frame_size as u64 - 1));
            }
            self.rx.consume(std::mem::take(&mut self.held));
            self.fill.publish();
        }
    }

    /// Makes up to `most` waiting frames the current batch, and returns their number.
    #[inline]
    pub fn fetch(&mut self, most: usize) -> usize {
        self.held = self.rx.available().min(most as u32);
        // Another CPU or the device wrote them, so asking for all at once overlaps the cache
        // misses.
        for frame in self.frames() {
            for cache_line in frame.iter().step_by(64).take(3) {
                prefetch(cache_line);
            }
        }
        self.held as usize
    }

    #[inline]
    pub fn frames(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.held).map(|ahead| {
            let xdp_desc { addr, len, .. } = self.rx.peek(ahead);
            // SAFETY: the frame is in the mapping, and is ours until `release`, which needs
            // `&mut self`.
            unsafe {
                slice::from_raw_parts(
                    self.shared.frames.at::<u8>(addr as usize, len as usize),
                    len as usize,
                )
            }
        })
    }

    /// Whether the driver has stopped for lack of frames, and waits for [`Self::wake_driver`].
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.fill.needs_wakeup()
    }

    /// Wakes the driver, or polls it if busy polling is on.
    pub fn wake_driver(&self) {
        // SAFETY: no buffer is passed. The call has no result that matters: frames show up in the
        // ring.
        unsafe {
            libc::recv(
                self.socket().as_raw_fd(),
                ptr::null_mut(),
                0,
                libc::MSG_DONTWAIT,
            )
        };
    }

    pub fn statistics(&self) -> io::Result<libc::xdp_statistics> {
        statistics(self.as_fd())
    }
}

impl AsFd for XskReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket().as_fd()
    }
}

impl XskSender {
    pub fn is_zero_copy(&self) -> bool {
        self.is_zero_copy
    }

    /// Whether frames are waiting for another [`Self::flush`].
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.unsent > 0
    }

    /// Takes back the frames that the kernel is done with, and returns the label of the latest
    /// among them.
    #[inline]
    fn reclaim(&mut self) -> Option<Label> {
        let count = self.completion.available();
        let mut latest = None;
        for ahead in 0..count {
            let frame =
                (self.completion.peek(ahead) >> self.shared.frame_size.trailing_zeros()) as u32;
            self.free.push(frame);
            latest = latest.max(Some(self.labels[frame as usize]));
        }
        if count > 0 {
            self.completion.consume(count);
        }
        latest
    }

    /// A frame to write the next packet in, unless the kernel has them all.
    #[inline]
    pub fn space(&mut self) -> Option<&mut [u8]> {
        if self.free.is_empty() {
            self.reclaim();
        }
        let frame = *self.free.last()? as usize;
        let start = frame * self.shared.frame_size + TX_OFFSET;
        let len = self.shared.frame_size - TX_OFFSET;
        // SAFETY: the frame is in the mapping, and is ours while it is on the free list.
        Some(unsafe { slice::from_raw_parts_mut(self.shared.frames.at(start, len), len) })
    }

    /// Queues the first `len` bytes of the last [`Self::space`].
    #[inline]
    pub fn commit(&mut self, len: usize, token: u64) {
        if let Some(frame) = self.free.pop() {
            self.queued += 1;
            self.unsent += 1;
            self.labels[frame as usize] = Label {
                sequence: self.queued,
                token,
            };
            self.tx.push(xdp_desc {
                addr: (frame as usize * self.shared.frame_size + TX_OFFSET) as u64,
                len: len as u32,
                options: 0,
            });
        }
    }

    fn driver_is_idle(&self) -> bool {
        // The flag must be read after our index was written, or a driver that is just going idle
        // could miss it.
        std::sync::atomic::fence(Ordering::SeqCst);
        self.tx.needs_wakeup()
    }

    /// Has the kernel send what is queued, and passes the token of each frame that the device
    /// dropped to `dropped`. What it doesn't take stays queued, also after an error.
    #[inline]
    pub fn flush(&mut self, mut dropped: impl FnMut(u64)) -> io::Result<()> {
        self.tx.publish();
        let mut kicks = self.unsent.div_ceil(SENDS_PER_KICK) + 1;
        while self.unsent > 0 && kicks > 0 {
            if self.is_zero_copy && !self.driver_is_idle() {
                self.unsent = 0;
                break;
            }
            let fd = self.shared.socket.as_raw_fd();
            // SAFETY: no buffer is passed.
            let kicked = check(unsafe { libc::send(fd, ptr::null(), 0, libc::MSG_DONTWAIT) });
            match kicked {
                Ok(_) => self.unsent = 0,
                Err(error) => match error.raw_os_error() {
                    // The kernel stops at a frame that the device dropped, and completes it
                    // (`__xsk_generic_xmit`). Older kernels complete the oldest frame instead, so
                    // behind a busy NIC the token may be a neighbour's.
                    Some(libc::EBUSY) if !self.is_zero_copy => match self.reclaim() {
                        Some(label) => dropped(label.token),
                        None => kicks -= 1,
                    },
                    Some(libc::EAGAIN | libc::EBUSY | libc::ENOBUFS | libc::EINTR) => kicks -= 1,
                    _ => return Err(error),
                },
            }
        }
        self.reclaim();
        Ok(())
    }
}
