//! Passes a reply that came to the wrong `af-xdp` worker on to the one that sent its request.
//!
//! It is the slow path, for a NIC whose choice of queue doesn't follow the port, or changes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use shortwire_sys::xsk::FRAME_SIZES;
use socket2::{Domain, Socket, Type};

use crate::sockets;

const PORT_BYTES: usize = 2;

/// Aligned so that looking into one box touches no other's cache line.
#[repr(align(128))]
struct Mailbox {
    /// It spares the owner a system call to find nothing.
    waiting: AtomicUsize,
    slot: Socket,
    door: Socket,
}

struct Office {
    boxes: Vec<Mailbox>,
    /// The workers that may still be waiting for a reply.
    running: AtomicUsize,
}

/// One worker's part in it.
pub struct Handover {
    office: Arc<Office>,
    worker: usize,
    is_running: bool,
    /// A port, and then a payload.
    buffer: Vec<u8>,
}

impl Handover {
    pub fn among(workers: usize) -> io::Result<Vec<Self>> {
        let mut boxes = Vec::new();
        for _ in 0..workers {
            let (slot, door) = Socket::pair(Domain::UNIX, Type::DGRAM.nonblocking(), None)?;
            sockets::enlarge_send_buffer(&slot)?;
            boxes.push(Mailbox {
                waiting: AtomicUsize::new(0),
                slot,
                door,
            });
        }
        let office = Arc::new(Office {
            boxes,
            running: AtomicUsize::new(workers),
        });
        let part = |worker| Self {
            office: Arc::clone(&office),
            worker,
            is_running: true,
            buffer: vec![0; PORT_BYTES + FRAME_SIZES[1]],
        };
        Ok((0..workers).map(part).collect())
    }

    /// Readable while a reply waits for this worker.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.office.boxes[self.worker].door.as_fd()
    }

    /// Says whether there was room for it.
    #[cold]
    pub fn pass(&self, worker: usize, port: u16, payload: &[u8]) -> bool {
        let mailbox = &self.office.boxes[worker];
        let port = port.to_ne_bytes();
        let parts = [io::IoSlice::new(&port), io::IoSlice::new(payload)];
        let is_sent = mailbox.slot.send_vectored(&parts).is_ok();
        mailbox.waiting.fetch_add(is_sent.into(), Ordering::Release);
        is_sent
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.office.boxes[self.worker]
            .waiting
            .load(Ordering::Acquire)
    }

    /// The port and the payload of a reply that [`Self::waiting`] has counted.
    #[cold]
    pub fn take(&mut self) -> Option<(u16, &[u8])> {
        let mailbox = &self.office.boxes[self.worker];
        let len = io::Read::read(&mut &mailbox.door, &mut self.buffer).ok()?;
        mailbox.waiting.fetch_sub(1, Ordering::Relaxed);
        let (port, payload) = self.buffer[..len].split_first_chunk()?;
        Some((u16::from_ne_bytes(*port), payload))
    }

    /// This worker expects no more replies.
    pub fn finish(&mut self) {
        if std::mem::take(&mut self.is_running) {
            self.office.running.fetch_sub(1, Ordering::Relaxed);
        }
    }

    pub fn is_anyone_running(&self) -> bool {
        self.office.running.load(Ordering::Relaxed) > 0
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        self.finish();
    }
}
