//! The calls that the library makes for itself, behind safe functions.

use core::ffi::{CStr, c_int};
use core::ptr::{self, null, null_mut};

use super::abi::*;
use super::message::{ControlWriter, Message, control_messages};
use super::real;

/// The most descriptors that a message to or from the helper brings.
pub const MOST_FDS: usize = 3;

pub fn errno() -> Errno {
    // SAFETY: it is this thread's own variable.
    Errno(unsafe { *real::__errno_location() })
}

pub fn set_errno(Errno(number): Errno) {
    // SAFETY: it is this thread's own variable.
    unsafe { *real::__errno_location() = number }
}

/// Turns libc's "negative means look at errno" into a `Result`.
#[inline]
pub fn check<T: TryInto<usize>>(returned: T) -> Result<usize> {
    returned.try_into().map_err(|_| errno())
}

fn clock_ns(clock: c_int) -> u64 {
    let mut time = TimeSpec::default();
    // SAFETY: it writes one timespec.
    unsafe { real::clock_gettime(clock, &mut time) };
    time.to_ns().unwrap_or(0)
}

pub fn now_ns() -> u64 {
    clock_ns(CLOCK_MONOTONIC)
}

/// It ticks every few milliseconds, and costs next to nothing.
pub fn coarse_now_ns() -> u64 {
    clock_ns(CLOCK_MONOTONIC_COARSE)
}

pub fn wall_ns() -> u64 {
    clock_ns(CLOCK_REALTIME)
}

pub fn process_id() -> u32 {
    // SAFETY: it has no conditions.
    unsafe { real::getpid() as u32 }
}

/// It differs between the threads of a process, whose stacks are pages apart.
#[inline]
pub fn thread_tag() -> u32 {
    // SAFETY: it has no conditions.
    (unsafe { real::pthread_self() } >> 12) as u32
}

/// Runs work of the library's own, in which the program must see no cancellation and no new errno.
pub fn unnoticed<T>(work: impl FnOnce() -> T) -> T {
    let earlier = errno();
    let mut state = 0;
    // SAFETY: it writes one int.
    unsafe { real::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let outcome = work();
    // SAFETY: the same.
    unsafe { real::pthread_setcancelstate(state, &mut state) };
    set_errno(earlier);
    outcome
}

/// Lets another thread run. Unlike yielding, this works for one of a lower priority too.
pub fn nap() {
    // SAFETY: it reads one timespec.
    unnoticed(|| unsafe { real::nanosleep(&TimeSpec::from_ns(1000), null_mut()) });
}

pub fn variable(name: &CStr) -> Option<&'static str> {
    // SAFETY: the value is null, or a string that libc never frees.
    unsafe {
        let value = real::getenv(name.as_ptr());
        if value.is_null() {
            None
        } else {
            CStr::from_ptr(value).to_str().ok()
        }
    }
}

pub fn descriptor_limit() -> u64 {
    let mut limits = [0; 2];
    // SAFETY: it writes one rlimit.
    unsafe { real::getrlimit(RLIMIT_NOFILE, &mut limits) };
    limits[0]
}

/// # Safety
/// Any bytes must be a valid `T`.
pub(super) unsafe fn option<T: Default>(fd: c_int, level: c_int, name: c_int) -> Result<T> {
    let mut value = T::default();
    let mut len = size_of::<T>() as u32;
    // SAFETY: the kernel writes at most `len` bytes.
    check(unsafe { real::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) })?;
    Ok(value)
}

pub fn socket_option(fd: c_int, name: c_int) -> Result<c_int> {
    // SAFETY: it is an integer.
    unsafe { option(fd, SOL_SOCKET, name) }
}

/// A number that no other socket has ever had. `None` if `fd` is no socket.
pub fn cookie(fd: c_int) -> Option<u64> {
    // SAFETY: it is an integer.
    unsafe { option(fd, SOL_SOCKET, SO_COOKIE) }.ok()
}

pub fn receive_timeout_ns(fd: c_int) -> Option<u64> {
    // SAFETY: it is two integers.
    let timeout: TimeVal = unsafe { option(fd, SOL_SOCKET, SO_RCVTIMEO) }.ok()?;
    timeout.to_ns().filter(|&ns| ns > 0)
}

pub fn is_nonblocking(fd: c_int) -> bool {
    // SAFETY: the command has no argument.
    unsafe { real::fcntl(fd, F_GETFL, 0) & O_NONBLOCK != 0 }
}

pub fn close(fd: c_int) {
    // SAFETY: it takes no pointer.
    unsafe { real::close(fd) };
}

pub fn close_range(first: u32, last: u32, flags: c_int) -> Result<usize> {
    // SAFETY: it takes no pointer. An older libc has no function for it.
    check(unsafe {
        real::syscall(
            call::CLOSE_RANGE,
            first as usize,
            last as usize,
            flags as usize,
            0,
            0,
            0,
        )
    })
}

/// A copy at the lowest free number from `lowest` on.
pub fn duplicate(fd: c_int, lowest: c_int) -> Result<c_int> {
    // SAFETY: the command's argument is a number.
    check(unsafe { real::fcntl(fd, F_DUPFD_CLOEXEC, lowest as usize) }).map(|fd| fd as c_int)
}

/// Closes `fd` and keeps its number taken, since another thread may be about to use it.
pub fn replace(fd: c_int, placeholder: c_int) {
    // SAFETY: it takes no pointer.
    unsafe { real::dup3(placeholder, fd, O_CLOEXEC) };
}

#[inline]
pub fn kick(socket: c_int) -> Result<()> {
    // SAFETY: no buffer is passed. Past libc's wrapper, it is no point of cancellation.
    check(unsafe {
        real::syscall(
            call::SENDTO,
            socket as usize,
            0,
            0,
            MSG_DONTWAIT as usize,
            0,
            0,
        )
    })
    .map(drop)
}

pub fn wake_receiver(socket: c_int) {
    // SAFETY: no buffer is passed.
    unsafe {
        real::syscall(
            call::RECVFROM,
            socket as usize,
            0,
            0,
            MSG_DONTWAIT as usize,
            0,
            0,
        )
    };
}

#[inline]
pub fn receive(fd: c_int, messages: &mut [Message], flags: c_int) -> Result<usize> {
    // SAFETY: a message is an mmsghdr whose pointers are valid.
    check(unsafe {
        real::recvmmsg(
            fd,
            messages.as_mut_ptr(),
            messages.len() as u32,
            flags,
            null_mut(),
        )
    })
}

#[inline]
pub fn send(fd: c_int, messages: &mut [Message], flags: c_int) -> Result<usize> {
    // SAFETY: a message is an mmsghdr whose pointers are valid.
    check(unsafe { real::sendmmsg(fd, messages.as_mut_ptr(), messages.len() as u32, flags) })
}

fn or_null<T>(value: Option<&T>) -> *const T {
    value.map_or(null(), ptr::from_ref)
}

pub fn poll(
    fds: &mut [PollFd],
    timeout_ns: Option<u64>,
    mask: Option<&SignalSet>,
) -> Result<usize> {
    let timeout = timeout_ns.map(TimeSpec::from_ns);
    // SAFETY: each pointer is null or valid.
    check(unsafe {
        real::ppoll(
            fds.as_mut_ptr(),
            fds.len() as _,
            or_null(timeout.as_ref()),
            or_null(mask),
        )
    })
}

/// `sets` are those to read, to write and for exceptions.
pub fn select<const N: usize>(
    count: usize,
    sets: &mut [[u64; N]; 3],
    timeout_ns: Option<u64>,
    mask: Option<&SignalSet>,
) -> Result<usize> {
    let timeout = timeout_ns.map(TimeSpec::from_ns);
    let count = count.min(64 * N) as c_int;
    let [read, write, except] = sets.each_mut().map(|set| set.as_mut_ptr());
    // SAFETY: each set has `count` bits, and the other pointers are null or valid.
    check(unsafe {
        real::pselect(
            count,
            read,
            write,
            except,
            or_null(timeout.as_ref()),
            or_null(mask),
        )
    })
}

pub fn epoll_control(set: c_int, operation: c_int, fd: c_int, mut event: EpollEvent) -> Result<()> {
    // SAFETY: it reads one event.
    check(unsafe { real::epoll_ctl(set, operation, fd, &mut event) }).map(drop)
}

/// Looks without waiting.
pub fn epoll_look(set: c_int, events: &mut [EpollEvent]) -> Result<usize> {
    // SAFETY: it writes at most that many events.
    check(unsafe { real::epoll_wait(set, events.as_mut_ptr(), events.len() as c_int, 0) })
}

/// Blocks these signals too, and returns the mask as it was.
pub fn block_signals(signals: u64) -> SignalSet {
    let mut old = SignalSet::default();
    // SAFETY: both are whole sets.
    unsafe { real::sigprocmask(SIG_BLOCK, &SignalSet::of(signals), &mut old) };
    old
}

pub fn set_signal_mask(mask: &SignalSet) {
    // SAFETY: it is a whole set.
    unsafe { real::sigprocmask(SIG_SETMASK, mask, null_mut()) };
}

/// A descriptor that is readable while one of these signals is pending.
pub fn watch_signals(signals: u64) -> Result<c_int> {
    // SAFETY: it is a whole set.
    check(unsafe { real::signalfd(-1, &SignalSet::of(signals), O_CLOEXEC) }).map(|fd| fd as c_int)
}

/// Whether the signal's handler restarts a call. `None` if it has no handler.
pub fn restarts_calls(signal: c_int) -> Option<bool> {
    const SIG_IGN: usize = 1;
    let mut action = SignalAction::default();
    // SAFETY: it writes one sigaction.
    unsafe { real::sigaction(signal, null(), &mut action) };
    (action.handler > SIG_IGN).then_some(action.flags & SA_RESTART != 0)
}

pub fn socket_pair() -> Result<[c_int; 2]> {
    let mut fds = [-1; 2];
    // SAFETY: it writes two ints.
    check(unsafe { real::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, &mut fds) })?;
    Ok(fds)
}

fn with_header<T>(bytes: &mut [u8], control: &mut [u8], call: impl FnOnce(&mut MsgHdr) -> T) -> T {
    let mut buffer = IoVec {
        base: bytes.as_mut_ptr().cast(),
        len: bytes.len(),
    };
    call(&mut MsgHdr {
        name: null_mut(),
        name_len: 0,
        buffers: &mut buffer,
        buffer_count: 1,
        control: control.as_mut_ptr().cast(),
        control_len: control.len(),
        flags: 0,
    })
}

pub fn send_with_fds(socket: c_int, bytes: &mut [u8], fds: &[c_int]) -> Result<usize> {
    let mut numbers = [[0; 4]; MOST_FDS];
    for (number, fd) in numbers.iter_mut().zip(fds) {
        *number = fd.to_ne_bytes();
    }
    let mut room = [0; 32];
    let mut writer = ControlWriter::new(&mut room);
    if let Some(numbers @ [_, ..]) = numbers.get(..fds.len()) {
        writer.put(SOL_SOCKET, SCM_RIGHTS, numbers.as_flattened());
    }
    let (len, _) = writer.finish();
    let control = room.get_mut(..len).unwrap_or_default();
    with_header(bytes, control, |header| {
        // SAFETY: the header's pointers are valid.
        check(unsafe { real::sendmsg(socket, header, MSG_NOSIGNAL | MSG_DONTWAIT) })
    })
}

/// Returns the message's length, and its descriptors followed by -1.
pub fn receive_with_fds(socket: c_int, bytes: &mut [u8]) -> Result<(usize, [c_int; MOST_FDS])> {
    let mut room = [0; 32];
    let (len, control_len) = with_header(bytes, &mut room, |header| {
        // SAFETY: the header's pointers are valid.
        let len = check(unsafe { real::recvmsg(socket, header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) })?;
        Ok((len, header.control_len))
    })?;
    let mut fds = [-1; MOST_FDS];
    if let Some(Some(rights)) = control_messages(room.get(..control_len).unwrap_or_default()).next()
    {
        for (fd, number) in fds.iter_mut().zip(rights.data.as_chunks().0) {
            *fd = c_int::from_ne_bytes(*number);
        }
    }
    Ok((len, fds))
}
