//! Sleeping and spinning, with signals acting as they would on the call that the program made.

use core::ffi::c_int;

use crate::descriptors::Socket;
use crate::ffi::abi::*;
use crate::ffi::os;
use crate::shared::{LocalFlag, U64};

/// While it spins, the library asks the kernel this often about signals and other descriptors.
const LOOK_EVERY_NS: u64 = 20_000;
const ALL_SIGNALS: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Deadline(Option<u64>);

impl Deadline {
    #[inline]
    pub fn after(timeout_ns: Option<u64>) -> Self {
        Self(timeout_ns.map(|ns| {
            if ns == 0 {
                0
            } else {
                os::now_ns().saturating_add(ns)
            }
        }))
    }

    #[inline]
    pub fn left_ns(self) -> Option<u64> {
        self.0.map(|at| {
            if at == 0 {
                0
            } else {
                at.saturating_sub(os::now_ns())
            }
        })
    }

    #[inline]
    pub fn has_passed(self) -> bool {
        self.left_ns() == Some(0)
    }
}

/// The signals that have a handler, by whether it was installed with `SA_RESTART`.
#[derive(Clone, Copy, Default)]
pub struct Handlers {
    restarting: u64,
    interrupting: u64,
}

static RESTARTING: U64 = U64::new(0);
static INTERRUPTING: U64 = U64::new(0);
static ID_CHANGES: U64 = U64::new(0);
static ARE_HANDLERS_KNOWN: LocalFlag = LocalFlag::new(false);

/// glibc has every thread change its ids, by a signal that restarts their calls and that
/// `sigaction` doesn't show.
pub fn changing_ids<T>(change: impl FnOnce() -> T) -> T {
    ID_CHANGES.add(1);
    change()
}

pub fn handlers_changed() {
    ARE_HANDLERS_KNOWN.set(false);
}

fn handlers() -> Handlers {
    if !ARE_HANDLERS_KNOWN.get() {
        ARE_HANDLERS_KNOWN.set(true);
        let with = |restarts| {
            let signals = (1..=64).filter(|&signal| os::restarts_calls(signal) == Some(restarts));
            signals.fold(0, |set, signal: c_int| set | 1 << (signal - 1))
        };
        RESTARTING.set(with(true));
        INTERRUPTING.set(with(false));
    }
    Handlers {
        restarting: RESTARTING.get(),
        interrupting: INTERRUPTING.get(),
    }
}

/// Runs the handlers of pending signals that `mask` lets through. Only those in `restarting` don't
/// interrupt.
fn take_signals(mask: u64, restarting: u64) -> Result<()> {
    os::poll(&mut [], Some(0), Some(&SignalSet::of(mask | restarting)))?;
    if restarting != 0 {
        let _ = os::poll(&mut [], Some(0), Some(&SignalSet::of(mask | !restarting)));
    }
    Ok(())
}

/// Spins until `look` finds something, and returns what it found, or 0 at the deadline.
///
/// A handler that ran between two looks would go unnoticed, so signals are blocked, and let in at
/// known moments.
pub fn spin(
    deadline: Deadline,
    mask: Option<&SignalSet>,
    restarting: u64,
    has_frames: impl Fn() -> bool,
    mut look: impl FnMut() -> Result<usize>,
) -> Result<usize> {
    let own_mask = os::block_signals(ALL_SIGNALS);
    let mask = mask.unwrap_or(&own_mask).0[0];
    let mut spin = || loop {
        let next_look_ns = os::now_ns() + LOOK_EVERY_NS;
        while !has_frames() && os::now_ns() < next_look_ns {
            core::hint::spin_loop();
        }
        let found = look()?;
        if found > 0 {
            return Ok(found);
        }
        take_signals(mask, restarting)?;
        if deadline.has_passed() {
            return Ok(0);
        }
    };
    let outcome = spin();
    os::set_signal_mask(&own_mask);
    outcome
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wakeup {
    Data,
    Deadline,
    Error,
    Shutdown,
}

/// Sleeps like a read, which goes on after a handler with `SA_RESTART`. `ppoll` itself never does.
/// The last of `list` is left for this function's own use.
fn sleep_like_a_read(list: &mut [PollFd; 3], handlers: Handlers) -> Result<usize> {
    if handlers.interrupting == 0 {
        return match os::poll(list, None, None) {
            Err(Errno(EINTR)) if self::handlers().interrupting == 0 => Ok(1),
            outcome => outcome,
        };
    }
    if handlers.restarting == 0 {
        return os::poll(list, None, None);
    }
    // With both kinds, those that restart end the sleep through a descriptor, and are handled after
    // it.
    let mask = os::block_signals(0).0[0];
    let Ok(signals) = os::watch_signals(handlers.restarting & !mask) else {
        return os::poll(list, None, None);
    };
    list[2] = PollFd {
        fd: signals,
        events: POLLIN,
        ready: 0,
    };
    let outcome = os::poll(list, None, Some(&SignalSet::of(mask | handlers.restarting)));
    os::close(signals);
    outcome
}

/// Waits until a blocking read of `socket` should look again.
pub fn for_datagram(socket: &Socket, deadline: Deadline) -> Result<Wakeup> {
    let mut list = [
        PollFd {
            fd: socket.fd,
            events: POLLIN | POLLRDHUP,
            ready: 0,
        },
        PollFd {
            fd: socket.ready_fd(),
            events: POLLIN,
            ready: 0,
        },
        PollFd {
            fd: -1,
            ..PollFd::default()
        },
    ];
    let timeout_ns = deadline.left_ns();
    // With `SO_RCVTIMEO`, no handler restarts the read.
    let handlers = if timeout_ns.is_some() {
        Handlers::default()
    } else {
        handlers()
    };
    let found = if socket.shared.header.spins.get() && !socket.slot.lanes().is_empty() {
        let look = || {
            if socket.has_frames() {
                Ok(1)
            } else {
                os::poll(&mut list, Some(0), None)
            }
        };
        spin(
            deadline,
            None,
            handlers.restarting,
            || socket.has_frames(),
            look,
        )?
    } else if timeout_ns.is_some() {
        os::poll(&mut list, timeout_ns, None)?
    } else {
        let id_changes = ID_CHANGES.get();
        match sleep_like_a_read(&mut list, handlers) {
            Err(Errno(EINTR)) if ID_CHANGES.get() != id_changes => 1,
            outcome => outcome?,
        }
    };
    Ok(match list[0].ready {
        _ if found == 0 => Wakeup::Deadline,
        ready if ready & POLLNVAL != 0 => return Err(Errno(EBADF)),
        ready if ready & (POLLRDHUP | POLLHUP) != 0 => Wakeup::Shutdown,
        ready if ready & POLLERR != 0 => Wakeup::Error,
        _ if deadline.has_passed() => Wakeup::Deadline,
        _ => Wakeup::Data,
    })
}
