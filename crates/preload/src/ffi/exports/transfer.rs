//! The calls that receive and send. Each becomes a `recvmmsg` or a `sendmmsg`.

use core::ffi::{c_int, c_uint, c_void};
use core::ptr::null_mut;
use core::slice;

use super::returned;
use crate::descriptors::{Socket, kind};
use crate::ffi::abi::*;
use crate::ffi::message::Message;
use crate::ffi::{os, real};
use crate::{lanes, lifecycle, receive, send};

#[inline]
fn reader(fd: c_int, flags: c_int) -> Option<Socket> {
    if flags & (MSG_ERRQUEUE | MSG_OOB) != 0 {
        None
    } else {
        lifecycle::socket_to_read(fd)
    }
}

/// For the calls that work on files too. The number may have been closed behind our back, and given
/// to one.
#[inline]
fn verified(socket: Socket) -> Option<Socket> {
    (os::cookie(socket.fd) == Some(socket.cookie)).then_some(socket)
}

/// Runs a read that is libc's alone. `datagrams` says how many its result stands for.
#[inline]
fn passed_on<T: Copy>(
    fd: c_int,
    call: impl FnOnce() -> T,
    datagrams: impl FnOnce(T) -> usize,
) -> T {
    // It may sleep.
    lanes::flush();
    let outcome = call();
    lifecycle::count_unattached(fd, datagrams(outcome));
    outcome
}

#[inline]
fn one_unless_failed(len: isize) -> usize {
    usize::from(len >= 0)
}

#[inline]
fn header(buffers: *const IoVec, buffer_count: usize) -> MsgHdr {
    MsgHdr {
        name: null_mut(),
        name_len: 0,
        buffers: buffers.cast_mut(),
        buffer_count,
        control: null_mut(),
        control_len: 0,
        flags: 0,
    }
}

/// # Safety
/// That of [`Message::new`].
#[inline]
unsafe fn receive_one(socket: &Socket, header: &mut MsgHdr, flags: c_int) -> isize {
    // SAFETY: the caller's condition.
    let mut message = [unsafe { Message::new(*header) }];
    let outcome = receive::receive(socket, &mut message, flags, None);
    *header = message[0].header;
    returned(outcome.map(|_| message[0].len as usize))
}

/// # Safety
/// That of [`Message::new`].
#[inline]
unsafe fn send_one(socket: &Socket, header: MsgHdr, flags: c_int) -> isize {
    // SAFETY: the caller's condition.
    let mut message = [unsafe { Message::new(header) }];
    let outcome = send::send(socket, &mut message, flags);
    returned(outcome.map(|_| message[0].len as usize))
}

/// What `_FORTIFY_SOURCE` checks.
#[inline]
fn check_room(len: usize, room: usize) {
    if len > room {
        // SAFETY: it ends the program.
        unsafe { real::__chk_fail() };
    }
}

export! {
    fn recvmsg(fd: c_int, header: *mut MsgHdr, flags: c_int) -> isize {
        match (reader(fd, flags), header.as_mut()) {
            (Some(socket), Some(header)) => receive_one(&socket, header, flags),
            _ => passed_on(fd, || real::recvmsg(fd, header, flags), one_unless_failed),
        }
    }

    fn recvfrom(
        fd: c_int,
        base: *mut c_void,
        len: usize,
        flags: c_int,
        name: *mut c_void,
        name_len: *mut u32,
    ) -> isize {
        let lacks_length = !name.is_null() && name_len.is_null();
        let Some(socket) = reader(fd, flags).filter(|_| !lacks_length) else {
            let call = || real::recvfrom(fd, base, len, flags, name, name_len);
            return passed_on(fd, call, one_unless_failed);
        };
        let buffer = IoVec { base, len };
        let mut header = header(&buffer, 1);
        if !name.is_null() {
            header.name = name;
            header.name_len = *name_len;
        }
        let outcome = receive_one(&socket, &mut header, flags);
        if !name.is_null() {
            *name_len = header.name_len;
        }
        outcome
    }

    fn recv(fd: c_int, base: *mut c_void, len: usize, flags: c_int) -> isize {
        match reader(fd, flags) {
            Some(socket) => receive_one(&socket, &mut header(&IoVec { base, len }, 1), flags),
            None => passed_on(fd, || real::recv(fd, base, len, flags), one_unless_failed),
        }
    }

    fn read(fd: c_int, base: *mut c_void, len: usize) -> isize {
        // Unlike `recv`, a read of nothing leaves the datagram.
        let may_be_ours = kind(fd).is_udp() && len > 0;
        match may_be_ours.then(|| reader(fd, 0).and_then(verified)).flatten() {
            Some(socket) => receive_one(&socket, &mut header(&IoVec { base, len }, 1), 0),
            None => passed_on(fd, || real::read(fd, base, len), one_unless_failed),
        }
    }

    fn readv(fd: c_int, buffers: *const IoVec, count: c_int) -> isize {
        let mut header = header(buffers, count as usize);
        let may_be_ours = kind(fd).is_udp() && Message::new(header).capacity() > Some(0);
        match may_be_ours.then(|| reader(fd, 0).and_then(verified)).flatten() {
            Some(socket) => receive_one(&socket, &mut header, 0),
            None => passed_on(fd, || real::readv(fd, buffers, count), one_unless_failed),
        }
    }

    fn recvmmsg(
        fd: c_int,
        messages: *mut Message,
        count: c_uint,
        flags: c_int,
        timeout: *mut TimeSpec,
    ) -> c_int {
        let mut timeout_ns = timeout.as_ref().and_then(|timeout| timeout.to_ns());
        let is_sound = !messages.is_null() && timeout.is_null() == timeout_ns.is_none();
        let Some(socket) = reader(fd, flags).filter(|_| is_sound) else {
            let call = || real::recvmmsg(fd, messages, count, flags, timeout);
            return passed_on(fd, call, |count| count.max(0) as usize);
        };
        let messages = slice::from_raw_parts_mut(messages, count as usize);
        let outcome = receive::receive(&socket, messages, flags, timeout_ns.as_mut());
        if let Some(left_ns) = timeout_ns {
            *timeout = TimeSpec::from_ns(left_ns);
        }
        returned(outcome) as c_int
    }

    fn __read_chk(fd: c_int, base: *mut c_void, len: usize, room: usize) -> isize {
        check_room(len, room);
        read(fd, base, len)
    }

    fn __recv_chk(fd: c_int, base: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
        check_room(len, room);
        recv(fd, base, len, flags)
    }

    fn __recvfrom_chk(
        fd: c_int,
        base: *mut c_void,
        len: usize,
        room: usize,
        flags: c_int,
        name: *mut c_void,
        name_len: *mut u32,
    ) -> isize {
        check_room(len, room);
        recvfrom(fd, base, len, flags, name, name_len)
    }

    fn sendmsg(fd: c_int, header: *const MsgHdr, flags: c_int) -> isize {
        match (Socket::in_use(fd), header.as_ref()) {
            (Some(socket), Some(header)) => send_one(&socket, *header, flags),
            _ => real::sendmsg(fd, header, flags),
        }
    }

    fn sendto(
        fd: c_int,
        base: *const c_void,
        len: usize,
        flags: c_int,
        name: *const c_void,
        name_len: u32,
    ) -> isize {
        // `sendmsg` takes an address of these lengths for none, or cuts it short.
        let has_odd_name = !name.is_null() && !(1..=128).contains(&name_len);
        let Some(socket) = Socket::in_use(fd).filter(|_| !has_odd_name) else {
            return real::sendto(fd, base, len, flags, name, name_len);
        };
        let buffer = IoVec { base: base.cast_mut(), len };
        send_one(&socket, MsgHdr { name: name.cast_mut(), name_len, ..header(&buffer, 1) }, flags)
    }

    fn send(fd: c_int, base: *const c_void, len: usize, flags: c_int) -> isize {
        let buffer = IoVec { base: base.cast_mut(), len };
        match Socket::in_use(fd) {
            Some(socket) => send_one(&socket, header(&buffer, 1), flags),
            None => real::send(fd, base, len, flags),
        }
    }

    fn write(fd: c_int, base: *const c_void, len: usize) -> isize {
        let buffer = IoVec { base: base.cast_mut(), len };
        match Socket::in_use(fd).and_then(verified) {
            Some(socket) => send_one(&socket, header(&buffer, 1), 0),
            None => real::write(fd, base, len),
        }
    }

    fn writev(fd: c_int, buffers: *const IoVec, count: c_int) -> isize {
        let header = header(buffers, count as usize);
        // Unlike `write`, it sends no empty datagram.
        let has_bytes = |_: &Socket| Message::new(header).capacity() > Some(0);
        match Socket::in_use(fd).and_then(verified).filter(has_bytes) {
            Some(socket) => send_one(&socket, header, 0),
            None => real::writev(fd, buffers, count),
        }
    }

    fn sendmmsg(fd: c_int, messages: *mut Message, count: c_uint, flags: c_int) -> c_int {
        let Some(socket) = Socket::in_use(fd).filter(|_| !messages.is_null()) else {
            return real::sendmmsg(fd, messages, count, flags);
        };
        let messages = slice::from_raw_parts_mut(messages, MAX_VECTOR.min(count as usize));
        returned(send::send(&socket, messages, flags)) as c_int
    }
}
