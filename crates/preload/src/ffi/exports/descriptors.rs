//! The calls that make, change and close descriptors.

use core::ffi::{c_int, c_uint, c_ulong, c_void};

use super::returned;
use crate::descriptors::{Kind, Origin, Socket, kind};
use crate::ffi::abi::*;
use crate::ffi::real;
use crate::protocol::Refusal;
use crate::{lifecycle, receive};

fn opened(fd: c_int) -> c_int {
    lifecycle::opened(fd, None);
    fd
}

fn duplicated(old: c_int, new: c_int) -> c_int {
    if old != new {
        lifecycle::opened(new, kind(old).is_udp().then_some(Origin::Copy));
    }
    new
}

/// Runs `dup2` or `dup3`.
fn replacing(old: c_int, new: c_int, call: impl FnOnce() -> c_int) -> c_int {
    if old == new {
        return call();
    }
    duplicated(old, lifecycle::closing(new, call))
}

fn on_success(outcome: c_int, follow: impl FnOnce()) -> c_int {
    if outcome == 0 {
        follow();
    }
    outcome
}

fn after_fcntl(fd: c_int, command: c_int, argument: usize, outcome: c_int) -> c_int {
    match command {
        F_DUPFD | F_DUPFD_CLOEXEC => duplicated(fd, outcome),
        F_SETFL => on_success(outcome, || {
            lifecycle::blocking_changed(fd);
            if argument as c_int & O_ASYNC != 0 {
                lifecycle::changed(fd);
            }
        }),
        _ => outcome,
    }
}

export! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        const TYPE_BITS: c_int = 0xf;
        let fd = real::socket(domain, kind, protocol);
        let is_udp = matches!(domain, AF_INET | AF_INET6)
            && kind & TYPE_BITS == SOCK_DGRAM
            && matches!(protocol, 0 | IPPROTO_UDP);
        lifecycle::opened(fd, is_udp.then_some(Origin::Socket));
        fd
    }

    fn accept(fd: c_int, name: *mut c_void, len: *mut u32) -> c_int {
        opened(real::accept(fd, name, len))
    }

    fn accept4(fd: c_int, name: *mut c_void, len: *mut u32, flags: c_int) -> c_int {
        opened(real::accept4(fd, name, len, flags))
    }

    fn bind(fd: c_int, name: *const c_void, len: u32) -> c_int {
        on_success(real::bind(fd, name, len), || {
            // The kernel has read it, and both IP versions have the port in the same place.
            let port = if len >= 4 { name.cast::<u16>().add(1).read_unaligned() } else { 0 };
            lifecycle::bound(fd, u16::from_be(port));
        })
    }

    fn connect(fd: c_int, name: *const c_void, len: u32) -> c_int {
        on_success(real::connect(fd, name, len), || lifecycle::connected(fd))
    }

    fn shutdown(fd: c_int, how: c_int) -> c_int {
        lifecycle::refuse(fd, Refusal::ShutDown);
        real::shutdown(fd, how)
    }

    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: u32) -> c_int {
        on_success(real::setsockopt(fd, level, name, value, len), || match (level, name) {
            (SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF) => {
                lifecycle::refuse(fd, Refusal::OwnSteering);
            }
            (SOL_IPV6, IPV6_PKTINFO) => lifecycle::refuse(fd, Refusal::StickyPacketInfo),
            // It is read anew for each wait, and some programs set it as often.
            (SOL_SOCKET, SO_RCVTIMEO) => {}
            _ => lifecycle::changed(fd),
        })
    }

    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        after_fcntl(fd, command, argument, real::fcntl(fd, command, argument))
    }

    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
        after_fcntl(fd, command, argument, real::fcntl64(fd, command, argument))
    }

    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        if matches!(request as u32, SIOCGSTAMP | SIOCGSTAMPNS) {
            lifecycle::refuse(fd, Refusal::AsksForStamp);
        }
        on_success(real::ioctl(fd, request, argument), || match request as u32 {
            FIONREAD => {
                if let Some(socket) = Socket::in_use(fd) {
                    let len = argument.cast::<c_int>();
                    *len = receive::next_len(&socket, *len as usize) as c_int;
                }
            }
            FIONBIO => lifecycle::blocking_changed(fd),
            FIOASYNC => lifecycle::changed(fd),
            _ => {}
        })
    }

    fn dup(fd: c_int) -> c_int {
        duplicated(fd, real::dup(fd))
    }

    fn dup2(fd: c_int, new: c_int) -> c_int {
        replacing(fd, new, || real::dup2(fd, new))
    }

    fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int {
        replacing(fd, new, || real::dup3(fd, new, flags))
    }

    fn close(fd: c_int) -> c_int {
        if kind(fd) == Kind::Private {
            // Without the library, nothing would be open there.
            return returned(Err(Errno(EBADF))) as c_int;
        }
        lifecycle::closing(fd, || real::close(fd))
    }

    fn fclose(stream: *mut c_void) -> c_int {
        let fd = crate::ffi::os::unnoticed(|| real::fileno(stream));
        lifecycle::closing(fd, || real::fclose(stream))
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        returned(lifecycle::close_range(first, last, flags)) as c_int
    }

    fn closefrom(first: c_int) -> c_int {
        match lifecycle::close_range(first.max(0) as c_uint, c_uint::MAX, 0) {
            Ok(_) => 0,
            Err(_) => real::closefrom(first),
        }
    }
}
