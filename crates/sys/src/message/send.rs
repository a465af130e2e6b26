//! The sending calls. None of them blocks or raises SIGPIPE.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use super::address::RawAddress;
use super::control::Control;
use super::{BLANK_IOVEC, blank_header};
use crate::check;

pub(super) const FLAGS: libc::c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// One message to send: a datagram, or a train of them if `segment` is set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outgoing<'a> {
    pub bytes: &'a [u8],
    /// `None` on a connected socket.
    pub peer: Option<SocketAddr>,
    /// `None` lets the kernel choose.
    pub source: Option<IpAddr>,
    /// Zero keeps the socket's own.
    pub tos: u8,
    /// Has the kernel cut `bytes` into datagrams of this size (GSO).
    pub segment: Option<u16>,
}

/// Headers for a batch of sends.
pub struct Sender {
    peers: Vec<RawAddress>,
    controls: Vec<Control>,
    iovecs: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
}

// SAFETY: the raw pointers inside are written and used within one call of `send`, and never read
// again.
unsafe impl Send for Sender {}

impl Sender {
    pub fn new(batch: usize) -> Self {
        Self {
            peers: vec![RawAddress::BLANK; batch],
            controls: vec![Control::BLANK; batch],
            iovecs: vec![BLANK_IOVEC; batch],
            headers: vec![blank_header(); batch],
        }
    }

    /// Points a header at each of up to a batch of `messages`. They are valid while those are
    /// borrowed.
    #[inline]
    pub(super) fn prepare<'a>(
        &mut self,
        messages: impl Iterator<Item = Outgoing<'a>>,
    ) -> &[libc::mmsghdr] {
        let mut count = 0;
        let slots = self
            .headers
            .iter_mut()
            .zip(&mut self.iovecs)
            .zip(&mut self.peers)
            .zip(&mut self.controls);
        for ((((entry, iovec), peer), control), message) in slots.zip(messages) {
            let header = &mut entry.msg_hdr;
            *iovec = libc::iovec {
                iov_base: message.bytes.as_ptr().cast_mut().cast(),
                iov_len: message.bytes.len(),
            };
            header.msg_iov = iovec;
            header.msg_iovlen = 1;
            if let Some(address) = message.peer {
                header.msg_namelen = peer.set(address);
                header.msg_name = ptr::from_mut(peer).cast();
            } else {
                header.msg_namelen = 0;
                header.msg_name = ptr::null_mut();
            }
            header.msg_controllen = describe(&message, control) as _;
            header.msg_control = ptr::from_mut(control).cast();
            count += 1;
        }
        &self.headers[..count]
    }

    /// Sends up to a batch of `messages` in one call, and returns how many left.
    /// It fails only if the first one does: the kernel discards the error of a later one
    /// (net/socket.c).
    #[inline]
    pub fn send<'a>(
        &mut self,
        fd: BorrowedFd<'_>,
        messages: impl Iterator<Item = Outgoing<'a>>,
    ) -> io::Result<usize> {
        let count = self.prepare(messages).len() as libc::c_uint;
        let fd = fd.as_raw_fd();
        let first = self.headers[0].msg_hdr;
        // SAFETY: the first `count` headers were just pointed at buffers of `self` and at bytes
        // that are borrowed for 'a, and the kernel only reads those.
        unsafe {
            match count {
                1 if first.msg_controllen == 0 => {
                    let libc::iovec { iov_base, iov_len } = *first.msg_iov;
                    let peer = first.msg_name.cast();
                    let sent = libc::sendto(fd, iov_base, iov_len, FLAGS, peer, first.msg_namelen);
                    check(sent).map(|_| 1)
                }
                1 => check(libc::sendmsg(fd, &first, FLAGS)).map(|_| 1),
                _ => {
                    let sent = libc::sendmmsg(fd, self.headers.as_mut_ptr(), count, FLAGS as _);
                    check(sent).map(|sent| sent as usize)
                }
            }
        }
    }
}

/// Writes the control messages that `message` needs, and returns their length.
#[inline]
fn describe(message: &Outgoing<'_>, control: &mut Control) -> usize {
    let mut len = 0;
    if let Some(source) = message.source {
        len = control.put_source(len, source);
    }
    if let Some(segment) = message.segment {
        len = control.put(
            len,
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            &segment.to_ne_bytes(),
        );
    }
    if message.tos != 0 {
        // The kernel skips the entry for the IP version that the datagram doesn't use.
        let tos = libc::c_int::from(message.tos).to_ne_bytes();
        len = control.put(len, libc::SOL_IP, libc::IP_TOS, &tos);
        len = control.put(len, libc::SOL_IPV6, libc::IPV6_TCLASS, &tos);
    }
    len
}

/// Writes to a stream, and returns how much the kernel took.
#[inline]
pub fn send_bytes(fd: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    // SAFETY: the kernel reads at most `bytes.len()` bytes.
    check(unsafe { libc::send(fd.as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), FLAGS) })
        .map(|sent| sent as usize)
}
