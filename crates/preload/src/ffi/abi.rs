//! Linux's structures and numbers on 64-bit x86 and Arm. The library can't depend on the `libc`
//! crate, so a test compares these with it.

use core::ffi::{c_int, c_void};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = core::result::Result<T, Errno>;

macro_rules! numbers {
    ($($name:ident: $kind:ty = $value:expr;)+) => {
        $(pub const $name: $kind = $value;)+

        #[cfg(test)]
        #[test]
        fn the_numbers_are_those_of_libc() {
            $(assert_eq!($name, libc::$name as $kind, stringify!($name));)+
        }
    };
}

numbers! {
    AF_UNIX: c_int = 1;
    AF_INET: c_int = 2;
    AF_INET6: c_int = 10;
    SOCK_DGRAM: c_int = 2;
    SOCK_SEQPACKET: c_int = 5;
    SOCK_CLOEXEC: c_int = 0o2_000_000;
    IPPROTO_UDP: c_int = 17;
    SOL_IP: c_int = 0;
    SOL_SOCKET: c_int = 1;
    SOL_IPV6: c_int = 41;
    SOL_XDP: c_int = 283;
    SO_ERROR: c_int = 4;
    SO_RCVTIMEO: c_int = 20;
    SO_TIMESTAMP: c_int = 29;
    SO_TIMESTAMPNS: c_int = 35;
    SO_PROTOCOL: c_int = 38;
    SO_TYPE: c_int = 3;
    SO_ATTACH_REUSEPORT_CBPF: c_int = 51;
    SO_ATTACH_REUSEPORT_EBPF: c_int = 52;
    SO_COOKIE: c_int = 57;
    SCM_RIGHTS: c_int = 1;
    XDP_MMAP_OFFSETS: c_int = 1;
    IP_TOS: c_int = 1;
    IP_TTL: c_int = 2;
    IP_PKTINFO: c_int = 8;
    IPV6_PKTINFO: c_int = 50;
    IPV6_HOPLIMIT: c_int = 52;
    IPV6_TCLASS: c_int = 67;
    MSG_OOB: c_int = 1;
    MSG_PEEK: c_int = 2;
    MSG_CTRUNC: c_int = 8;
    MSG_TRUNC: c_int = 0x20;
    MSG_DONTWAIT: c_int = 0x40;
    MSG_CONFIRM: c_int = 0x800;
    MSG_ERRQUEUE: c_int = 0x2000;
    MSG_NOSIGNAL: c_int = 0x4000;
    MSG_MORE: c_int = 0x8000;
    MSG_WAITFORONE: c_int = 0x1_0000;
    MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
    EINTR: c_int = 4;
    EBADF: c_int = 9;
    EAGAIN: c_int = 11;
    ENOMEM: c_int = 12;
    EFAULT: c_int = 14;
    EBUSY: c_int = 16;
    EEXIST: c_int = 17;
    EINVAL: c_int = 22;
    ENOSYS: c_int = 38;
    F_DUPFD: c_int = 0;
    F_GETFL: c_int = 3;
    F_SETFL: c_int = 4;
    F_DUPFD_CLOEXEC: c_int = 1030;
    O_NONBLOCK: c_int = 0o4000;
    O_ASYNC: c_int = 0o20_000;
    O_CLOEXEC: c_int = 0o2_000_000;
    EPOLL_CTL_ADD: c_int = 1;
    EPOLL_CTL_DEL: c_int = 2;
    EPOLL_CTL_MOD: c_int = 3;
    CLOCK_REALTIME: c_int = 0;
    CLOCK_MONOTONIC: c_int = 1;
    CLOCK_MONOTONIC_COARSE: c_int = 6;
    SIG_BLOCK: c_int = 0;
    SIG_SETMASK: c_int = 2;
    SA_RESTART: c_int = 0x1000_0000;
    PROT_READ: c_int = 1;
    PROT_WRITE: c_int = 2;
    MAP_SHARED: c_int = 1;
    MAP_PRIVATE: c_int = 2;
    MAP_FIXED: c_int = 0x10;
    MAP_ANONYMOUS: c_int = 0x20;
    PR_SET_SECCOMP: c_int = 22;
    POLLIN: i16 = 1;
    POLLERR: i16 = 8;
    POLLHUP: i16 = 0x10;
    POLLNVAL: i16 = 0x20;
    POLLRDNORM: i16 = 0x40;
    POLLRDHUP: i16 = 0x2000;
    EPOLLIN: u32 = 1;
    EPOLLRDNORM: u32 = 0x40;
    EPOLLEXCLUSIVE: u32 = 1 << 28;
    EPOLLONESHOT: u32 = 1 << 30;
    EPOLLET: u32 = 1 << 31;
    FIONREAD: u32 = 0x541b;
    FIONBIO: u32 = 0x5421;
    FIOASYNC: u32 = 0x5452;
}

/// The numbers that `syscall()` takes.
pub mod call {
    use core::ffi::c_long;

    const IS_X86: bool = cfg!(target_arch = "x86_64");
    pub const CLOSE: c_long = if IS_X86 { 3 } else { 57 };
    pub const DUP3: c_long = if IS_X86 { 292 } else { 24 };
    pub const SENDTO: c_long = if IS_X86 { 44 } else { 206 };
    pub const RECVFROM: c_long = if IS_X86 { 45 } else { 207 };
    pub const RECVMSG: c_long = if IS_X86 { 47 } else { 212 };
    pub const SENDMSG: c_long = if IS_X86 { 46 } else { 211 };
    pub const SENDMMSG: c_long = if IS_X86 { 307 } else { 269 };
    pub const RECVMMSG: c_long = if IS_X86 { 299 } else { 243 };
    pub const SECCOMP: c_long = if IS_X86 { 317 } else { 277 };
    pub const CLOSE_RANGE: c_long = 436;
}

pub const SIOCGSTAMP: u32 = 0x8906;
pub const SIOCGSTAMPNS: u32 = 0x8907;
pub const CLOSE_RANGE_CLOEXEC: c_int = 4;
pub const RLIMIT_NOFILE: c_int = 7;
pub const PTHREAD_CANCEL_DISABLE: c_int = 1;
/// `UIO_MAXIOV`, which limits buffers and messages alike.
pub const MAX_VECTOR: usize = 1024;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IoVec {
    pub base: *mut c_void,
    pub len: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct MsgHdr {
    pub name: *mut c_void,
    pub name_len: u32,
    pub buffers: *mut IoVec,
    pub buffer_count: usize,
    pub control: *mut c_void,
    pub control_len: usize,
    pub flags: c_int,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PollFd {
    pub fd: c_int,
    pub events: i16,
    pub ready: i16,
}

#[derive(Clone, Copy, Default)]
#[cfg_attr(target_arch = "x86_64", repr(C, packed))]
#[cfg_attr(not(target_arch = "x86_64"), repr(C))]
pub struct EpollEvent {
    pub events: u32,
    pub data: u64,
}

/// A `timespec` or a `timeval`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Time<const PER_SECOND: u64> {
    seconds: i64,
    fraction: i64,
}

pub type TimeSpec = Time<1_000_000_000>;
pub type TimeVal = Time<1_000_000>;

impl<const PER_SECOND: u64> Time<PER_SECOND> {
    const UNIT_NS: u64 = 1_000_000_000 / PER_SECOND;

    pub fn from_ns(ns: u64) -> Self {
        Self {
            seconds: (ns / 1_000_000_000) as i64,
            fraction: (ns % 1_000_000_000 / Self::UNIT_NS) as i64,
        }
    }

    /// `None` if it is not valid.
    pub fn to_ns(self) -> Option<u64> {
        let seconds = u64::try_from(self.seconds).ok()?;
        let fraction = u64::try_from(self.fraction)
            .ok()
            .filter(|&fraction| fraction < PER_SECOND)?;
        Some(
            seconds
                .saturating_mul(1_000_000_000)
                .saturating_add(fraction * Self::UNIT_NS),
        )
    }

    pub fn is_negative(self) -> bool {
        self.seconds < 0 || self.fraction < 0
    }

    pub fn to_ns_leniently(self) -> u64 {
        let seconds_ns = (self.seconds as u64).saturating_mul(1_000_000_000);
        seconds_ns.saturating_add((self.fraction as u64).saturating_mul(Self::UNIT_NS))
    }

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.fraction as u64) << 64 | u128::from(self.seconds as u64)).to_le_bytes()
    }
}

/// Linux has 64 signals, but libc's set has room for 1,024.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SignalSet(pub [u64; 16]);

impl SignalSet {
    pub fn of(signals: u64) -> Self {
        let mut set = Self::default();
        set.0[0] = signals;
        set
    }
}

#[derive(Default)]
#[repr(C)]
pub struct SignalAction {
    pub handler: usize,
    pub mask: SignalSet,
    pub flags: c_int,
    pub restorer: usize,
}

#[cfg(test)]
#[test]
fn the_structures_are_those_of_libc() {
    use core::mem::offset_of;
    assert_eq!(size_of::<MsgHdr>(), size_of::<libc::msghdr>());
    assert_eq!(
        offset_of!(MsgHdr, flags),
        offset_of!(libc::msghdr, msg_flags)
    );
    assert_eq!(size_of::<EpollEvent>(), size_of::<libc::epoll_event>());
    assert_eq!(size_of::<SignalAction>(), size_of::<libc::sigaction>());
    assert_eq!(
        offset_of!(SignalAction, flags),
        offset_of!(libc::sigaction, sa_flags)
    );
    let ours = [
        call::CLOSE,
        call::SENDTO,
        call::SENDMSG,
        call::SENDMMSG,
        call::DUP3,
        call::RECVFROM,
        call::RECVMSG,
        call::RECVMMSG,
        call::SECCOMP,
        call::CLOSE_RANGE,
    ];
    let theirs = [
        libc::SYS_close,
        libc::SYS_sendto,
        libc::SYS_sendmsg,
        libc::SYS_sendmmsg,
        libc::SYS_dup3,
        libc::SYS_recvfrom,
        libc::SYS_recvmsg,
        libc::SYS_recvmmsg,
        libc::SYS_seccomp,
        libc::SYS_close_range,
    ];
    assert_eq!(ours, theirs);
}
