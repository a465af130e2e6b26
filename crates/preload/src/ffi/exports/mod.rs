//! The functions that the program calls in place of libc's.
//!
//! Each has the safety conditions of the C function of its name, and passes its arguments on to
//! that one unless they are about a UDP socket. Its caller's conditions are what makes each body
//! sound.

/// Defines C functions, which are exported only from the shared library.
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),* $(,)?) -> $returned:ty $body:block)+) => {$(
        $(#[$doc])*
        #[cfg_attr(as_library, unsafe(no_mangle))]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> $returned {
            // SAFETY: the conditions of the C function.
            #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
            unsafe { $body }
        }
    )+};
}

mod descriptors;
mod transfer;
mod waiting;

use core::ffi::{c_char, c_int, c_long};

use super::abi::{PR_SET_SECCOMP, Result, SignalAction, call};
use super::{os, real};
use crate::protocol::Refusal;
use crate::{lanes, lifecycle, process, wait};

/// As C returns it.
#[inline]
fn returned(outcome: Result<usize>) -> isize {
    match outcome {
        Ok(count) => count as isize,
        Err(error) => {
            os::set_errno(error);
            -1
        }
    }
}

extern "C" fn after_fork() {
    process::after_fork();
}

extern "C" fn start() {
    real::find_all();
    // SAFETY: the handler stays loaded, and the other arguments may be null.
    os::unnoticed(|| unsafe { real::__register_atfork(0, 0, after_fork, 0) });
    lifecycle::start();
}

extern "C" fn end() {
    lanes::flush();
    os::unnoticed(process::before_exit);
}

#[cfg_attr(as_library, used, unsafe(link_section = ".init_array"))]
static START: extern "C" fn() = start;
#[cfg_attr(as_library, used, unsafe(link_section = ".fini_array"))]
static END: extern "C" fn() = end;

/// A filter of the program's own would kill it for the calls that the library makes.
fn before_seccomp_filter() {
    lifecycle::give_up(Refusal::OwnSeccomp);
}

fn after_new_handler<T>(outcome: T) -> T {
    wait::handlers_changed();
    outcome
}

export! {
    fn _exit(status: c_int) -> c_int {
        end();
        real::_exit(status)
    }

    fn sigaction(signal: c_int, action: *const SignalAction, old: *mut SignalAction) -> c_int {
        after_new_handler(real::sigaction(signal, action, old))
    }

    fn signal(signal: c_int, handler: isize) -> isize {
        after_new_handler(real::signal(signal, handler))
    }

    fn __sysv_signal(signal: c_int, handler: isize) -> isize {
        after_new_handler(real::__sysv_signal(signal, handler))
    }

    fn siginterrupt(signal: c_int, interrupts: c_int) -> c_int {
        after_new_handler(real::siginterrupt(signal, interrupts))
    }

    fn setuid(id: u32) -> c_int {
        wait::changing_ids(|| real::setuid(id))
    }

    fn setgid(id: u32) -> c_int {
        wait::changing_ids(|| real::setgid(id))
    }

    fn seteuid(id: u32) -> c_int {
        wait::changing_ids(|| real::seteuid(id))
    }

    fn setegid(id: u32) -> c_int {
        wait::changing_ids(|| real::setegid(id))
    }

    fn setreuid(real_id: u32, effective: u32) -> c_int {
        wait::changing_ids(|| real::setreuid(real_id, effective))
    }

    fn setregid(real_id: u32, effective: u32) -> c_int {
        wait::changing_ids(|| real::setregid(real_id, effective))
    }

    fn setresuid(real_id: u32, effective: u32, saved: u32) -> c_int {
        wait::changing_ids(|| real::setresuid(real_id, effective, saved))
    }

    fn setresgid(real_id: u32, effective: u32, saved: u32) -> c_int {
        wait::changing_ids(|| real::setresgid(real_id, effective, saved))
    }

    fn setgroups(count: usize, groups: *const u32) -> c_int {
        wait::changing_ids(|| real::setgroups(count, groups))
    }

    fn initgroups(user: *const c_char, group: u32) -> c_int {
        wait::changing_ids(|| real::initgroups(user, group))
    }

    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        if option == PR_SET_SECCOMP {
            before_seccomp_filter();
        }
        real::prctl(option, a, b, c, d)
    }

    /// Some programs call the kernel by number where their libc once had no function.
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        const SECCOMP_SET_MODE_FILTER: u32 = 1;
        let fd = a as c_int;
        match number {
            call::CLOSE => descriptors::close(fd).into(),
            call::CLOSE_RANGE => descriptors::close_range(a as _, b as _, c as _).into(),
            call::DUP3 => descriptors::dup3(fd, b as _, c as _).into(),
            call::RECVFROM => transfer::recvfrom(fd, b as _, c, d as _, e as _, f as _) as c_long,
            call::RECVMSG => transfer::recvmsg(fd, b as _, c as _) as c_long,
            call::RECVMMSG => transfer::recvmmsg(fd, b as _, c as _, d as _, e as _).into(),
            call::SENDMSG => transfer::sendmsg(fd, b as _, c as _) as c_long,
            call::SENDMMSG => transfer::sendmmsg(fd, b as _, c as _, d as _).into(),
            _ => {
                // Without a filter, it only asks what the kernel supports.
                if number == call::SECCOMP && a as u32 == SECCOMP_SET_MODE_FILTER && c != 0 {
                    before_seccomp_filter();
                }
                real::syscall(number, a, b, c, d, e, f)
            }
        }
    }
}
