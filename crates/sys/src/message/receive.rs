//! The receiving calls.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use super::address::RawAddress;
use super::control::{Ancillary, Control, Stamp, entries, field};
use super::{BLANK_IOVEC, blank_header};
use crate::check;

/// Holds the largest datagram or GRO train, so nothing is ever cut short.
pub(super) const BUFFER: usize = 65_536;
/// Buffers a power of two apart would all share a few cache sets.
const STRIDE: usize = BUFFER + 192;

/// One received message: a datagram, or a train of them if `ancillary.segment` is set.
#[derive(Clone, Copy, Debug)]
pub struct Incoming<'a> {
    pub bytes: &'a [u8],
    /// Meaningful only if the [`Receiver`] asked for peers.
    pub peer: SocketAddr,
    pub ancillary: Ancillary,
}

/// Buffers for a batch of datagrams. Pages that no datagram reaches stay unmapped.
pub struct Receiver {
    // Vectors rather than boxes: `headers` points into them, and moving a box would invalidate
    // that.
    bytes: Vec<u8>,
    peers: Vec<RawAddress>,
    controls: Vec<Control>,
    iovecs: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
    peer_len: libc::socklen_t,
    control_len: usize,
    filled: usize,
}

// SAFETY: every raw pointer inside points into a buffer that the same value owns.
unsafe impl Send for Receiver {}

impl Receiver {
    /// Each of `with_peers` and `with_ancillary` costs the kernel a copy per datagram.
    pub fn new(batch: usize, with_peers: bool, with_ancillary: bool) -> Self {
        assert!(batch > 0);
        let mut new = Self {
            bytes: vec![0; batch * STRIDE],
            peers: vec![RawAddress::BLANK; batch],
            controls: vec![Control::BLANK; batch],
            iovecs: vec![BLANK_IOVEC; batch],
            headers: vec![blank_header(); batch],
            peer_len: if with_peers { RawAddress::LEN } else { 0 },
            control_len: if with_ancillary { Control::LEN } else { 0 },
            filled: batch,
        };
        for slot in 0..batch {
            let iov_base = new.bytes.as_mut_ptr().wrapping_add(slot * STRIDE).cast();
            new.iovecs[slot] = libc::iovec {
                iov_base,
                iov_len: BUFFER,
            };
        }
        for (slot, entry) in new.headers.iter_mut().enumerate() {
            let header = &mut entry.msg_hdr;
            header.msg_iov = new.iovecs.as_mut_ptr().wrapping_add(slot);
            header.msg_iovlen = 1;
            if with_peers {
                header.msg_name = new.peers.as_mut_ptr().wrapping_add(slot).cast();
            }
            header.msg_control = new.controls.as_mut_ptr().wrapping_add(slot).cast();
        }
        new.clear();
        new
    }

    /// Asks for ancillary data from now on, and forgets the last batch.
    pub fn add_ancillary(&mut self) {
        self.control_len = Control::LEN;
        // This has `clear` reset every header.
        self.filled = self.headers.len();
        self.clear();
    }

    /// Forgets the last batch.
    #[inline]
    fn clear(&mut self) {
        for entry in &mut self.headers[..self.filled] {
            entry.msg_hdr.msg_namelen = self.peer_len;
            entry.msg_hdr.msg_controllen = self.control_len as _;
        }
        self.filled = 0;
    }

    /// Receives one message with the cheapest call that gives what was asked for.
    #[inline]
    pub fn receive_one(&mut self, fd: BorrowedFd<'_>, block: bool) -> io::Result<usize> {
        self.clear();
        let flags = if block { 0 } else { libc::MSG_DONTWAIT };
        let header = &mut self.headers[0].msg_hdr;
        // SAFETY: the header's pointers and lengths describe buffers that `self` owns, and nothing
        // borrows them.
        let len = check(unsafe {
            if self.control_len > 0 {
                libc::recvmsg(fd.as_raw_fd(), header, flags)
            } else {
                let peer_len = if self.peer_len > 0 {
                    &raw mut header.msg_namelen
                } else {
                    ptr::null_mut()
                };
                libc::recvfrom(
                    fd.as_raw_fd(),
                    self.iovecs[0].iov_base,
                    BUFFER,
                    flags,
                    header.msg_name.cast(),
                    peer_len,
                )
            }
        })?;
        self.headers[0].msg_len = len as _;
        self.filled = 1;
        Ok(1)
    }

    /// Receives what is waiting, up to the batch size. With `block`, waits for the first message
    /// only.
    #[inline]
    pub fn receive_many(&mut self, fd: BorrowedFd<'_>, block: bool) -> io::Result<usize> {
        self.clear();
        let flags = if block {
            libc::MSG_WAITFORONE
        } else {
            libc::MSG_DONTWAIT
        };
        let headers = self.headers.as_mut_ptr();
        let count = self.headers.len();
        // SAFETY: each of the `count` headers describes buffers that `self` owns, and nothing
        // borrows them.
        self.filled = check(unsafe {
            libc::recvmmsg(
                fd.as_raw_fd(),
                headers,
                count as _,
                flags as _,
                ptr::null_mut(),
            )
        })? as usize;
        Ok(self.filled)
    }

    /// The stamp of the last message received.
    pub fn stamp(&self) -> Stamp {
        let Some(last) = self.filled.checked_sub(1) else {
            return Stamp::default();
        };
        let control_len = self.headers[last].msg_hdr.msg_controllen;
        Stamp::parse(self.controls[last].filled(control_len as _))
    }

    /// The messages of the last receive.
    #[inline]
    pub fn messages(&self) -> impl Iterator<Item = Incoming<'_>> {
        self.headers[..self.filled]
            .iter()
            .enumerate()
            .map(|(slot, entry)| Incoming {
                bytes: &self.bytes[slot * STRIDE..][..entry.msg_len as usize],
                peer: self.peers[slot].get(),
                ancillary: Ancillary::parse(
                    self.controls[slot].filled(entry.msg_hdr.msg_controllen as _),
                ),
            })
    }
}

/// `recvmsg` with a control buffer. Returns the lengths of the data and of the control messages.
fn receive_with_control(
    fd: BorrowedFd<'_>,
    buffer: &mut [u8],
    control: &mut Control,
    flags: libc::c_int,
) -> io::Result<(usize, usize)> {
    let mut iovec = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let mut header = blank_header().msg_hdr;
    header.msg_iov = &raw mut iovec;
    header.msg_iovlen = 1;
    header.msg_control = ptr::from_mut(control).cast();
    header.msg_controllen = Control::LEN as _;
    // SAFETY: the header describes `buffer` and `control`, which are borrowed for the whole call.
    let len = check(unsafe { libc::recvmsg(fd.as_raw_fd(), &mut header, flags) })?;
    Ok((len as usize, header.msg_controllen as _))
}

/// How to read from a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Take {
    Now,
    Blocking,
    /// As `Now`, but the bytes stay in the socket for a later read.
    Peek,
}

/// Reads from a stream. Returns the length, and the kernel's receive stamp if `stamped` asks for
/// it.
#[inline]
pub fn receive_into(
    fd: BorrowedFd<'_>,
    buffer: &mut [u8],
    take: Take,
    stamped: bool,
) -> io::Result<(usize, Stamp)> {
    let flags = match take {
        Take::Now => libc::MSG_DONTWAIT,
        Take::Blocking => 0,
        Take::Peek => libc::MSG_DONTWAIT | libc::MSG_PEEK,
    };
    if stamped {
        let mut control = Control::BLANK;
        let (len, control_len) = receive_with_control(fd, buffer, &mut control, flags)?;
        return Ok((len, Stamp::parse(control.filled(control_len))));
    }
    // SAFETY: the kernel writes at most `buffer.len()` bytes.
    let len = check(unsafe {
        libc::recv(
            fd.as_raw_fd(),
            buffer.as_mut_ptr().cast(),
            buffer.len(),
            flags,
        )
    })?;
    Ok((len as usize, Stamp::default()))
}

/// An entry of a socket's error queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queued {
    /// An ICMP message came back, which means this errno.
    Icmp(i32),
    /// A packet of ours was about to enter the device's queue.
    Scheduled(Stamp),
    /// It reached the driver, or left the NIC.
    Sent(Stamp),
    /// A failure on this host, which the send has reported already.
    Other,
}

/// Takes the oldest entry of the error queue that `IP_RECVERR` and `SO_TIMESTAMPING` fill, if there
/// is one.
pub fn take_queued_error(fd: BorrowedFd<'_>) -> Option<Queued> {
    let mut control = Control::BLANK;
    let flags = libc::MSG_ERRQUEUE | libc::MSG_DONTWAIT;
    let (_, len) = receive_with_control(fd, &mut [], &mut control, flags).ok()?;
    let control = control.filled(len);
    let queued = entries(control).find_map(|(level, kind, data)| match (level, kind) {
        (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR) => {
            parse_extended_error(data, control)
        }
        _ => None,
    });
    Some(queued.unwrap_or(Queued::Other))
}

/// Reads a `struct sock_extended_err`. Any stamp is elsewhere in `control`.
fn parse_extended_error(data: &[u8], control: &[u8]) -> Option<Queued> {
    const SCM_TSTAMP_SCHED: u32 = 1;
    const DESTINATION_UNREACHABLE: u8 = 3;
    let errno = i32::from_ne_bytes(field(data, 0)?);
    let [origin, icmp_type, icmp_code] = field(data, 4)?;
    let stamp_kind = u32::from_ne_bytes(field(data, 8)?);
    // The codes for "administratively prohibited". Only ICMPv6 gives that an errno of its own.
    let is_prohibited = icmp_type == DESTINATION_UNREACHABLE && matches!(icmp_code, 9 | 10 | 13);
    Some(match origin {
        libc::SO_EE_ORIGIN_ICMP if is_prohibited => Queued::Icmp(libc::EACCES),
        libc::SO_EE_ORIGIN_ICMP | libc::SO_EE_ORIGIN_ICMP6 => Queued::Icmp(errno),
        libc::SO_EE_ORIGIN_TIMESTAMPING if stamp_kind == SCM_TSTAMP_SCHED => {
            Queued::Scheduled(Stamp::parse(control))
        }
        libc::SO_EE_ORIGIN_TIMESTAMPING => Queued::Sent(Stamp::parse(control)),
        _ => Queued::Other,
    })
}
