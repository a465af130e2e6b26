//! Receiving and sending through io_uring. Each ring must stay on the thread that made it.

use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;
use std::{io, slice};

use io_uring::types::{BufRingEntry, CancelBuilder, Fd, Napi, RecvMsgOut, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use socket2::Socket;

use super::address::RawAddress;
use super::blank_header;
use super::control::{Ancillary, Control};
use super::receive::{BUFFER, Incoming};
use super::send::{FLAGS, Outgoing, Sender};
use crate::mapping::Mapping;
use crate::stop::Stop;

/// The kernel puts a header, the peer and the control messages before the payload.
const STRIDE: usize = BUFFER + 448;
const GROUP: u16 = 0;
const STOP_KEY: u64 = u64::MAX;

/// The kernel then does the ring's work only inside our own calls, and raises a flag when there is
/// some.
fn ring(submissions: usize, completions: usize) -> io::Result<IoUring> {
    let mut builder = IoUring::builder();
    builder
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_taskrun_flag()
        .setup_submit_all();
    builder
        .setup_cqsize(completions as u32)
        .build(submissions as u32)
}

fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EINTR | libc::ETIME | libc::EBUSY | libc::EAGAIN)
    )
}

/// A buffer that the kernel has handed to us.
#[derive(Clone, Copy)]
struct HeldBuffer {
    id: u16,
    socket: usize,
    len: usize,
}

/// A multishot receive on each of some sockets, which all draw on one ring of buffers.
pub struct RingReceiver {
    ring: IoUring,
    sockets: Rc<[Socket]>,
    buffers: Mapping,
    table: Mapping,
    buffer_count: usize,
    tail: u16,
    /// Tells the kernel how much room to leave for the peer and the control messages.
    layout: Box<libc::msghdr>,
    /// One for each message of the last batch.
    held: Vec<HeldBuffer>,
    batch: usize,
    /// The sockets that have no receive in progress.
    unarmed: Vec<usize>,
    busy_polls: bool,
    _stop: Stop,
}

impl RingReceiver {
    /// Raising `stop` ends one wait.
    pub fn new(
        sockets: Rc<[Socket]>,
        batch: usize,
        with_peers: bool,
        with_ancillary: bool,
        stop: &Stop,
    ) -> io::Result<Self> {
        let buffer_count = (2 * batch).next_power_of_two().max(256);
        let mut layout = Box::new(blank_header().msg_hdr);
        // Rounded up, so that the control messages after it are aligned.
        layout.msg_namelen = if with_peers {
            RawAddress::LEN.next_multiple_of(8)
        } else {
            0
        };
        layout.msg_controllen = if with_ancillary { Control::LEN } else { 0 } as _;
        // All buffers start as ours, so the first receive gives them to the kernel.
        let unused = |id| HeldBuffer {
            id: id as u16,
            socket: 0,
            len: 0,
        };
        let mut new = Self {
            ring: ring(256, 4 * buffer_count)?,
            buffers: Mapping::anonymous(buffer_count * STRIDE)?,
            table: Mapping::anonymous(buffer_count * size_of::<BufRingEntry>())?,
            buffer_count,
            tail: 0,
            layout,
            held: (0..buffer_count).map(unused).collect(),
            batch,
            unarmed: (0..sockets.len()).collect(),
            sockets,
            busy_polls: false,
            _stop: stop.clone(),
        };
        // SAFETY: the table is page-aligned, has this many entries, and is unmapped only after the
        // ring has closed.
        unsafe {
            new.ring.submitter().register_buf_ring_with_flags(
                new.table.at::<u8>(0, 0) as u64,
                buffer_count as u16,
                GROUP,
                0,
            )
        }?;
        let poll_stop = opcode::PollAdd::new(Fd(stop.as_fd().as_raw_fd()), libc::POLLIN as u32);
        new.push(&poll_stop.build().user_data(STOP_KEY))?;
        Ok(new)
    }

    /// Makes each wait poll the sockets' device queues for up to `micros` first. Needs Linux 6.9.
    pub fn set_busy_poll(&mut self, micros: u32) -> io::Result<()> {
        self.busy_polls = true;
        self.ring
            .submitter()
            .register_napi(&mut Napi::new().set_busy_poll_timeout(micros))
    }

    /// A plain receive is cheaper, where only the payload is wanted.
    #[inline]
    fn wants_headers(&self) -> bool {
        self.layout.msg_namelen > 0 || self.layout.msg_controllen > 0
    }

    fn push(&mut self, entry: &squeue::Entry) -> io::Result<()> {
        // SAFETY: our entries point only at `layout` and at descriptors that `self` keeps, and
        // `drop` cancels them.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.ring.submit()?;
        }
        Ok(())
    }

    /// Gives the last batch's buffers back to the kernel.
    #[inline]
    fn recycle(&mut self) {
        if self.held.is_empty() {
            return;
        }
        const ENTRY_BYTES: usize = size_of::<BufRingEntry>();
        for HeldBuffer { id, .. } in self.held.drain(..) {
            let slot = usize::from(self.tail) & (self.buffer_count - 1);
            // SAFETY: the slot is in the table, and the kernel is done with it: it has handed out
            // its buffer.
            let entry: &mut BufRingEntry =
                unsafe { &mut *self.table.at(slot * ENTRY_BYTES, ENTRY_BYTES) };
            entry.set_addr(self.buffers.at::<u8>(usize::from(id) * STRIDE, STRIDE) as u64);
            entry.set_len(STRIDE as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
        }
        let first_entry = self.table.at(0, ENTRY_BYTES);
        // SAFETY: the tail is an aligned field of the table's first entry.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(first_entry).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }

    /// Lets the kernel work, and sleeps for up to `timeout_ns` until something completes.
    #[inline]
    fn enter(&mut self, timeout_ns: Option<u64>) -> io::Result<()> {
        let submission = self.ring.submission();
        let queued = submission.len();
        let has_work = submission.taskrun() || submission.cq_overflow();
        drop(submission);
        let result = match timeout_ns {
            Some(0) if !self.busy_polls && queued == 0 && !has_work => return Ok(()),
            // SAFETY: no argument is passed.
            Some(0) if !self.busy_polls => unsafe {
                self.ring.submitter().enter::<()>(
                    queued as u32,
                    0,
                    EnterFlags::GETEVENTS.bits(),
                    None,
                )
            },
            Some(ns) => self.ring.submitter().submit_with_args(
                1,
                &SubmitArgs::new().timespec(&Timespec::from(Duration::from_nanos(ns))),
            ),
            None => self.ring.submit_and_wait(1),
        };
        match result {
            Err(error) if !is_transient(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Fetches a batch, and returns its size. A socket's error goes to `on_error`, and its receive
    /// starts again.
    #[inline]
    pub fn receive(
        &mut self,
        timeout_ns: Option<u64>,
        mut on_error: impl FnMut(usize, io::Error) -> io::Result<()>,
    ) -> io::Result<usize> {
        self.recycle();
        if self.ring.completion().is_empty() {
            while let Some(index) = self.unarmed.pop() {
                let fd = Fd(self.sockets[index].as_raw_fd());
                let receive = if self.wants_headers() {
                    opcode::RecvMsgMulti::new(fd, &raw const *self.layout, GROUP).build()
                } else {
                    opcode::RecvMulti::new(fd, GROUP).build()
                };
                self.push(&receive.user_data(index as u64))?;
            }
            self.enter(timeout_ns)?;
        }
        for completed in self.ring.completion().take(self.batch) {
            if completed.user_data() == STOP_KEY {
                continue;
            }
            let index = completed.user_data() as usize;
            if !cqueue::more(completed.flags()) {
                self.unarmed.push(index);
            }
            match (cqueue::buffer_select(completed.flags()), completed.result()) {
                (Some(id), len) => self.held.push(HeldBuffer {
                    id,
                    socket: index,
                    len: len.max(0) as usize,
                }),
                // The buffers ran out. The datagrams are still in their socket.
                (None, code) if code >= 0 || code == -libc::ENOBUFS => {}
                (None, code) => on_error(index, io::Error::from_raw_os_error(-code))?,
            }
        }
        Ok(self.held.len())
    }

    /// The messages of the last batch, each with the index of its socket.
    #[inline]
    pub fn messages(&self) -> impl Iterator<Item = (usize, Incoming<'_>)> {
        self.held.iter().filter_map(|held| {
            let HeldBuffer { id, socket, len } = *held;
            let start = self.buffers.at::<u8>(usize::from(id) * STRIDE, len);
            // SAFETY: the buffer is in the mapping, and is ours until `recycle`, which needs
            // `&mut self`.
            let buffer = unsafe { slice::from_raw_parts(start, len) };
            if !self.wants_headers() {
                let incoming = Incoming {
                    bytes: buffer,
                    peer: RawAddress::BLANK.get(),
                    ancillary: Ancillary::default(),
                };
                return Some((socket, incoming));
            }
            let message = RecvMsgOut::parse(buffer, &self.layout).ok()?;
            let incoming = Incoming {
                bytes: &buffer[len - message.payload_data().len()..],
                peer: RawAddress::from_bytes(message.name_data()).get(),
                ancillary: Ancillary::parse(message.control_data()),
            };
            Some((socket, incoming))
        })
    }
}

impl Drop for RingReceiver {
    fn drop(&mut self) {
        // A ring closes in the background, and its receives would keep the port bound until then.
        let _ = self
            .ring
            .submitter()
            .register_sync_cancel(Some(Timespec::new().sec(1)), CancelBuilder::any());
        let _ = self.enter(Some(1));
    }
}

/// Sends on any number of sockets with one system call.
pub struct RingSender {
    /// Closed after a failure, so that entries which point at a caller's bytes can never run
    /// later.
    ring: Option<IoUring>,
    headers: Sender,
    fds: Vec<Fd>,
}

impl RingSender {
    pub fn new(batch: usize) -> io::Result<Self> {
        let entries = batch.next_power_of_two();
        Ok(Self {
            ring: Some(ring(entries, 2 * entries)?),
            headers: Sender::new(batch),
            fds: Vec::with_capacity(batch),
        })
    }

    /// Sends up to a batch of messages, and passes the position and error of each that fails to
    /// `on_error`.
    #[inline]
    pub fn send<'a>(
        &mut self,
        messages: impl Iterator<Item = (&'a Socket, Outgoing<'a>)>,
        mut on_error: impl FnMut(usize, io::Error),
    ) -> io::Result<()> {
        let ring = self.ring.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        self.fds.clear();
        let headers = self.headers.prepare(messages.map(|(socket, message)| {
            self.fds.push(Fd(socket.as_raw_fd()));
            message
        }));
        let mut submission = ring.submission();
        for (position, (prepared, &fd)) in headers.iter().zip(&self.fds).enumerate() {
            let header = &prepared.msg_hdr;
            // SAFETY: `prepare` has just pointed the header at live memory, and this function
            // doesn't return until the kernel has finished with it or the ring is closed. With
            // MSG_DONTWAIT a send finishes within the call that submits it.
            unsafe {
                let libc::iovec { iov_base, iov_len } = *header.msg_iov;
                let entry = match header.msg_controllen {
                    0 => opcode::Send::new(fd, iov_base.cast(), iov_len as u32)
                        .dest_addr(header.msg_name.cast())
                        .dest_addr_len(header.msg_namelen)
                        .flags(FLAGS)
                        .build(),
                    _ => opcode::SendMsg::new(fd, header).flags(FLAGS as u32).build(),
                };
                submission
                    .push(&entry.user_data(position as u64))
                    .expect("the queue was empty, and holds a batch");
            }
        }
        drop(submission);
        let mut open = headers.len();
        while open > 0 {
            if let Err(error) = ring.submit_and_wait(open)
                && error.kind() != io::ErrorKind::Interrupted
            {
                self.ring = None;
                return Err(error);
            }
            for completed in ring.completion() {
                open -= 1;
                if completed.result() < 0 {
                    on_error(
                        completed.user_data() as usize,
                        io::Error::from_raw_os_error(-completed.result()),
                    );
                }
            }
        }
        Ok(())
    }
}
