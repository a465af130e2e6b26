//! libc's own functions. Those that the library stands in for are found behind it, by `dlsym`.

use core::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};

use super::abi::{EpollEvent, IoVec, MsgHdr, PollFd, SignalAction, SignalSet, TimeSpec, TimeVal};
use super::message::Message;

unsafe extern "C" {
    pub fn abort() -> !;
    pub fn __errno_location() -> *mut c_int;
    pub fn clock_gettime(clock: c_int, time: *mut TimeSpec) -> c_int;
    pub fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    pub fn fileno(stream: *mut c_void) -> c_int;
    pub fn getenv(name: *const c_char) -> *const c_char;
    pub fn getpid() -> c_int;
    pub fn getrlimit(resource: c_int, limits: *mut [u64; 2]) -> c_int;
    pub fn getsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: *mut u32,
    ) -> c_int;
    pub fn mmap(
        at: *mut c_void,
        len: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    pub fn munmap(at: *mut c_void, len: usize) -> c_int;
    pub fn nanosleep(time: *const TimeSpec, left: *mut TimeSpec) -> c_int;
    pub fn pthread_self() -> usize;
    pub fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    pub fn signalfd(fd: c_int, mask: *const SignalSet, flags: c_int) -> c_int;
    pub fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    pub fn socketpair(domain: c_int, kind: c_int, protocol: c_int, fds: *mut [c_int; 2]) -> c_int;
}

macro_rules! behind_us {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $returned:ty;)+) => {
        #[cfg(not(as_library))]
        #[allow(clashing_extern_declarations, reason = "variadic ones are declared with fixed arguments")]
        unsafe extern "C" {
            $(pub fn $name($($argument: $kind),*) -> $returned;)+
        }

        #[cfg(as_library)]
        mod addresses {
            use core::sync::atomic::AtomicUsize;
            $(pub static $name: AtomicUsize = AtomicUsize::new(0);)+
        }

        $(
            #[cfg(as_library)]
            #[inline]
            pub unsafe fn $name($($argument: $kind),*) -> $returned {
                let address = find(&addresses::$name, concat!(stringify!($name), "\0"));
                // SAFETY: that is the function's type, and the caller meets its conditions.
                unsafe {
                    match core::mem::transmute::<usize, Option<unsafe extern "C" fn($($kind),*) -> $returned>>(address) {
                        Some(function) => function($($argument),*),
                        None => {
                            *__errno_location() = super::abi::ENOSYS;
                            -1
                        }
                    }
                }
            }
        )+

        /// `dlsym` is not safe in a signal handler, so every function is looked up at the start.
        pub fn find_all() {
            #[cfg(as_library)]
            { $(find(&addresses::$name, concat!(stringify!($name), "\0"));)+ }
        }
    };
}

/// Another library's constructor may call us before ours has run.
#[cfg(as_library)]
#[inline]
fn find(known: &core::sync::atomic::AtomicUsize, name: &str) -> usize {
    use core::sync::atomic::Ordering::Relaxed;
    const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;
    if known.load(Relaxed) == 0 {
        // SAFETY: the name ends with a NUL.
        known.store(
            unsafe { dlsym(RTLD_NEXT, name.as_ptr().cast()) } as usize,
            Relaxed,
        );
    }
    known.load(Relaxed)
}

// On both architectures, variadic integers are passed like fixed ones.
behind_us! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn accept(fd: c_int, name: *mut c_void, len: *mut u32) -> c_int;
    fn accept4(fd: c_int, name: *mut c_void, len: *mut u32, flags: c_int) -> c_int;
    fn bind(fd: c_int, name: *const c_void, len: u32) -> c_int;
    fn connect(fd: c_int, name: *const c_void, len: u32) -> c_int;
    fn shutdown(fd: c_int, how: c_int) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: u32) -> c_int;
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int;
    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;
    fn dup(fd: c_int) -> c_int;
    fn dup2(fd: c_int, new: c_int) -> c_int;
    fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int;
    fn close(fd: c_int) -> c_int;
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int;
    fn closefrom(first: c_int) -> c_int;
    fn fclose(stream: *mut c_void) -> c_int;
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    fn readv(fd: c_int, buffers: *const IoVec, count: c_int) -> isize;
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, name: *mut c_void, name_len: *mut u32) -> isize;
    fn recvmsg(fd: c_int, header: *mut MsgHdr, flags: c_int) -> isize;
    fn recvmmsg(fd: c_int, messages: *mut Message, count: c_uint, flags: c_int, timeout: *mut TimeSpec) -> c_int;
    fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    fn writev(fd: c_int, buffers: *const IoVec, count: c_int) -> isize;
    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, name: *const c_void, name_len: u32) -> isize;
    fn sendmsg(fd: c_int, header: *const MsgHdr, flags: c_int) -> isize;
    fn sendmmsg(fd: c_int, messages: *mut Message, count: c_uint, flags: c_int) -> c_int;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
    fn ppoll(fds: *mut PollFd, count: c_ulong, timeout: *const TimeSpec, mask: *const SignalSet) -> c_int;
    fn select(count: c_int, read: *mut u64, write: *mut u64, except: *mut u64, timeout: *mut TimeVal) -> c_int;
    fn pselect(count: c_int, read: *mut u64, write: *mut u64, except: *mut u64, timeout: *const TimeSpec, mask: *const SignalSet) -> c_int;
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut EpollEvent) -> c_int;
    fn epoll_wait(set: c_int, events: *mut EpollEvent, most: c_int, timeout_ms: c_int) -> c_int;
    fn epoll_pwait(set: c_int, events: *mut EpollEvent, most: c_int, timeout_ms: c_int, mask: *const SignalSet) -> c_int;
    fn epoll_pwait2(set: c_int, events: *mut EpollEvent, most: c_int, timeout: *const TimeSpec, mask: *const SignalSet) -> c_int;
    fn sigaction(signal: c_int, action: *const SignalAction, old: *mut SignalAction) -> c_int;
    fn signal(signal: c_int, handler: isize) -> isize;
    fn __sysv_signal(signal: c_int, handler: isize) -> isize;
    fn setuid(id: u32) -> c_int;
    fn setgid(id: u32) -> c_int;
    fn seteuid(id: u32) -> c_int;
    fn setegid(id: u32) -> c_int;
    fn setreuid(real_id: u32, effective: u32) -> c_int;
    fn setregid(real_id: u32, effective: u32) -> c_int;
    fn setresuid(real_id: u32, effective: u32, saved: u32) -> c_int;
    fn setresgid(real_id: u32, effective: u32, saved: u32) -> c_int;
    fn setgroups(count: usize, groups: *const u32) -> c_int;
    fn initgroups(user: *const c_char, group: u32) -> c_int;
    fn siginterrupt(signal: c_int, interrupts: c_int) -> c_int;
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int;
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long;
    fn _exit(status: c_int) -> c_int;
    fn __chk_fail() -> c_int;
    fn __register_atfork(prepare: usize, parent: usize, child: extern "C" fn(), library: usize) -> c_int;
}
