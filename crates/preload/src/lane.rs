//! A lane: one AF_XDP socket with its rings, mapped into this process.
//!
//! The lanes of one NIC queue share its frames, its fill ring and its completion ring, so one lock
//! guards them all. Each step publishes one index at most. A process that is killed with the lock
//! therefore costs one frame, and the helper only has to release the lock.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::fence;

use crate::ffi::abi::{EAGAIN, EBUSY, Errno, Result};
use crate::ffi::memory::{Frames, Ring, RingKind};
use crate::ffi::os;
use crate::shared::{LaneState, QueueState, RX_RING, TX_FRAMES};

/// The most that copy mode sends for one kick (`TX_BATCH_SIZE` in net/xdp/xsk.c).
pub const SENDS_PER_KICK: u32 = 32;
/// Each packet starts this far into its frame, which puts an IPv4 payload on a cache line.
const TX_OFFSET: usize = 22;
const SPINS_BEFORE_YIELDING: u32 = 200;
/// A holder that takes longer has been stopped or killed.
const LOCK_PATIENCE_NS: u64 = 20_000_000;

/// What the lanes of a queue share.
#[derive(Clone, Copy)]
pub struct Queue {
    pub state: &'static QueueState,
    frames: Frames,
    fill: Ring,
    completion: Ring,
    frame_size: u64,
}

impl Queue {
    /// `socket` is the queue's first, which registered the `frames`.
    pub fn map(state: &'static QueueState, socket: c_int, frames: c_int) -> Result<Self> {
        let frame_size = state.frame_size.get();
        let rx_frames = state.rx_frames.get();
        let len = (TX_FRAMES as usize + rx_frames as usize) * frame_size as usize;
        Ok(Self {
            state,
            frames: Frames::map(frames, len)?,
            fill: Ring::map(socket, RingKind::Fill, rx_frames)?,
            completion: Ring::map(socket, RingKind::Completion, TX_FRAMES)?,
            frame_size: frame_size.into(),
        })
    }

    /// For the helper, once: the first frames are for sending, and the kernel gets the others.
    pub fn deal_frames(&self) {
        for (frame, place) in (0..).zip(&self.state.free) {
            place.set(frame);
        }
        self.state.free_count.set(TX_FRAMES);
        for frame in TX_FRAMES..TX_FRAMES + self.fill.size() {
            self.refill(u64::from(frame) * self.frame_size);
        }
    }

    #[inline]
    fn refill(&self, address: u64) {
        let producer = self.fill.producer.get();
        self.fill.entry(producer)[0].set(address & !self.frame_size.wrapping_sub(1));
        self.fill.producer.set(producer.wrapping_add(1));
    }

    /// Takes back the frames that the kernel has sent.
    fn reclaim(&self) {
        let first = self.completion.consumer.get();
        let count = self.completion.len();
        let mut free = self.state.free_count.get();
        for index in (0..count).map(|ahead| first.wrapping_add(ahead)) {
            if let Some(place) = self.state.free.get(free as usize) {
                let address = self.completion.entry(index)[0].get();
                place.set(address.unbounded_shr(self.frame_size.trailing_zeros()) as u16);
                free += 1;
            }
        }
        self.completion.consumer.set(first.wrapping_add(count));
        self.state.free_count.set(free);
    }

    /// Lets go of the memory, and of the kernel's sockets with it. The rings then read as empty.
    pub fn blank(&self) {
        self.fill.blank();
        self.completion.blank();
        self.frames.blank();
    }

    #[inline]
    fn try_lock(&self, holder: u64) -> core::result::Result<u64, u64> {
        self.state
            .lock
            .0
            .compare_exchange(0, holder, Acquire, Relaxed)
    }

    #[cold]
    fn await_lock(&self, holder: u64, mut other: u64) -> bool {
        let give_up_ns = os::now_ns() + LOCK_PATIENCE_NS;
        for tries in 0.. {
            // A signal handler has interrupted the holder, who can't go on until that returns.
            if other == holder {
                break;
            }
            if tries < SPINS_BEFORE_YIELDING {
                core::hint::spin_loop();
            } else if os::now_ns() < give_up_ns {
                os::nap();
            } else {
                break;
            }
            match self.try_lock(holder) {
                Ok(_) => return true,
                Err(now) => other = now,
            }
        }
        false
    }
}

#[derive(Clone, Copy)]
pub struct Lane {
    pub state: &'static LaneState,
    pub queue: Queue,
    pub socket: c_int,
    rx: Ring,
    tx: Ring,
}

impl Lane {
    pub fn map(state: &'static LaneState, queue: Queue, socket: c_int) -> Result<Self> {
        let rx = Ring::map(socket, RingKind::Receive, RX_RING)?;
        let tx = Ring::map(socket, RingKind::Transmit, TX_FRAMES)?;
        Ok(Self {
            state,
            queue,
            socket,
            rx,
            tx,
        })
    }

    pub fn blank(&self) {
        self.rx.blank();
        self.tx.blank();
    }

    /// The frames that wait to be read.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.rx.len()
    }

    /// It changes whenever a frame is read.
    pub fn read_position(&self) -> u32 {
        self.rx.consumer.get()
    }

    /// The frames that wait for a kick.
    #[inline]
    pub fn unsent(&self) -> u32 {
        self.tx.len()
    }

    /// Has the kernel send what is queued. It needs no lock.
    pub fn kick(&self) {
        if self.queue.state.is_zero_copy.get() {
            // The flag must be read after our index was written, or a driver that is just going
            // idle could miss it.
            fence(SeqCst);
            if self.tx.needs_wakeup() {
                let _ = os::kick(self.socket);
            }
            return;
        }
        let mut stalls = 0;
        for _ in 0..TX_FRAMES {
            let unsent = self.unsent();
            if unsent == 0 || stalls == 2 {
                return;
            }
            match os::kick(self.socket) {
                // The kernel stops after a batch, and at a frame that the device dropped.
                Ok(()) | Err(Errno(EAGAIN | EBUSY)) => stalls += u32::from(self.unsent() >= unsent),
                Err(_) => return,
            }
        }
    }

    /// A zero-copy driver that has run out of frames waits to be told of new ones.
    #[inline]
    pub fn wake_driver(&self) {
        if self.queue.state.is_zero_copy.get() && self.queue.fill.needs_wakeup() {
            os::wake_receiver(self.socket);
        }
    }

    /// `holder` has the process id in its upper half, and names the thread in its lower.
    #[inline]
    pub fn lock(&self, holder: u64) -> Option<Locked<'_>> {
        if let Err(other) = self.queue.try_lock(holder)
            && !self.queue.await_lock(holder, other)
        {
            return None;
        }
        let turns = &self.queue.state.turns;
        turns.set(turns.get().wrapping_add(1));
        Some(Locked(self))
    }
}

pub struct Locked<'a>(&'a Lane);

impl Locked<'_> {
    #[inline]
    pub fn front(&self) -> Option<&[u8]> {
        let Lane { rx, queue, .. } = self.0;
        if rx.len() == 0 {
            return None;
        }
        let consumer = rx.consumer.get();
        if rx.len() > 1 {
            // Another CPU or the device wrote it, so asking now overlaps the cache miss with this
            // frame's work.
            queue
                .frames
                .prefetch(rx.entry(consumer.wrapping_add(1))[0].get() as usize);
        }
        let entry = rx.entry(consumer);
        let start = entry[0].get() as usize;
        let len = entry.get(1)?.get() as u32 as usize;
        Some(queue.frames.bytes(start, len))
    }

    /// Gives the frame of [`Self::front`] back to the kernel.
    #[inline]
    pub fn pop(&mut self) {
        let rx = &self.0.rx;
        let consumer = rx.consumer.get();
        let address = rx.entry(consumer)[0].get();
        rx.consumer.set(consumer.wrapping_add(1));
        self.0.queue.refill(address);
    }

    /// Queues the packet that `write` puts in a frame, and whose length it returns. False if there
    /// is no frame or no packet.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        let Lane { tx, queue, .. } = self.0;
        if queue.completion.len() >= SENDS_PER_KICK || queue.state.free_count.get() == 0 {
            queue.reclaim();
        }
        let top = queue.state.free_count.get().wrapping_sub(1);
        let Some(frame) = queue.state.free.get(top as usize) else {
            return false;
        };
        let start = usize::from(frame.get()) * queue.frame_size as usize + TX_OFFSET;
        let room = (queue.frame_size as usize).saturating_sub(TX_OFFSET);
        let Some(len) = queue.frames.write(start, room, write) else {
            return false;
        };

        queue.state.free_count.set(top);
        let producer = tx.producer.get();
        if let [address, len_and_options] = tx.entry(producer) {
            address.set(start as u64);
            len_and_options.set(len as u64);
        }
        tx.producer.set(producer.wrapping_add(1));
        true
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.queue.state.lock.set(0);
    }
}
