//! Follows descriptors as the program makes, changes and closes them, and shows the helper its
//! sockets.

use core::ffi::c_int;

use crate::descriptors::{self, Kind, MAX_FDS, Origin, Socket, descriptor, kind, set_kind};
use crate::ffi::abi::{CLOSE_RANGE_CLOEXEC, Result};
use crate::ffi::os;
use crate::protocol::{DECLINED, Refusal, Request, first_private_fd};
use crate::shared::{Slot, U32};
use crate::{epoll, lanes, process};

/// A resolver opens a socket for each query, and showing those to the helper would only slow it
/// down. So a socket that is connected first has to bring this many datagrams.
const DATAGRAMS_TO_ATTACH: u32 = 8;
/// So has any other, once this many have been closed without having brought them.
const MOST_SHORT_LIVED: u32 = 8;

static SHORT_LIVED: U32 = U32::new(0);

pub fn start() {
    if let Some(inherited) = os::unnoticed(process::start) {
        set_kind(inherited.channel, Kind::Private);
        set_kind(inherited.library, Kind::Private);
    }
}

/// Moves a descriptor from the helper out of the program's way.
pub fn make_private(fd: c_int) -> Option<c_int> {
    let moved = os::duplicate(fd, first_private_fd(os::descriptor_limit()));
    os::close(fd);
    let moved = moved.ok()?;
    if moved as usize >= MAX_FDS {
        os::close(moved);
        return None;
    }
    set_kind(moved, Kind::Private);
    Some(moved)
}

pub fn close_private(fd: c_int) {
    set_kind(fd, Kind::Unknown);
    os::close(fd);
}

fn attach_under_lock(fd: c_int) -> Option<()> {
    let shared = process::fetch_shared()?;
    let descriptor = descriptor(fd)?;
    let Some(answer) = process::ask(Request::Attach, Some(fd)) else {
        // A helper that is only slow still gets the request, and the lanes that it has made stay
        // ours.
        return Socket::of(fd).map(drop);
    };
    if answer.value == DECLINED {
        return None;
    }
    shared
        .slots
        .get(answer.value as usize)?
        .is_known_nonblocking
        .set(false);
    let [ready_fd, ..] = answer.fds;
    if Socket::of(fd).is_some_and(|socket| u64::from(socket.descriptor.slot.get()) == answer.value)
    {
        os::close(ready_fd);
        return Some(());
    }
    detach(fd);
    descriptor.ready_fd.set(make_private(ready_fd)? as u32);
    descriptor.slot.set(answer.value as u32);
    descriptor
        .cookie
        .set(shared.slots.get(answer.value as usize)?.cookie.get());
    set_kind(fd, Kind::Attached);
    epoll::add_to_sets(&Socket::of(fd)?);
    Some(())
}

/// Shows the helper the socket as it is now.
#[cold]
fn attach(fd: c_int) {
    process::set_up(|| {
        if kind(fd).is_udp() && attach_under_lock(fd).is_none() {
            detach(fd);
            set_kind(fd, Kind::Declined);
        }
    });
}

fn detach(fd: c_int) {
    if let Some(descriptor) = descriptor(fd).filter(|_| kind(fd) == Kind::Attached) {
        set_kind(fd, Kind::Udp);
        // Like the socket itself, it leaves an epoll set once all have closed it, the helper too.
        close_private(descriptor.ready_fd.get() as c_int);
    }
}

/// Whether the helper has a slot for it, through whichever descriptor of whichever process.
fn has_slot(fd: c_int) -> bool {
    let known = || {
        let cookie = os::cookie(fd)?;
        Some(
            process::fetch_shared()?
                .slots_in_use()
                .iter()
                .any(|slot| slot.cookie.get() == cookie),
        )
    };
    kind(fd) == Kind::Attached || process::set_up(known).flatten().unwrap_or(false)
}

fn is_worth_attaching(fd: c_int) -> bool {
    let Some(descriptor) = descriptor(fd) else {
        return false;
    };
    let datagrams = descriptor.datagrams.get();
    descriptor.is_copy.get()
        || datagrams >= DATAGRAMS_TO_ATTACH
        || (datagrams == 0 && SHORT_LIVED.get() < MOST_SHORT_LIVED)
}

/// The socket behind a descriptor that the program reads or waits for.
#[inline]
pub fn socket_to_read(fd: c_int) -> Option<Socket> {
    match descriptors::find_kind(fd) {
        Kind::Attached if Socket::of(fd).is_some() => {}
        Kind::Attached => attach(fd),
        Kind::Udp if is_worth_attaching(fd) => attach(fd),
        _ => return None,
    }
    Socket::in_use(fd)
}

/// The kernel has given the program datagrams on a socket that is not attached.
#[inline]
pub fn count_unattached(fd: c_int, datagrams: usize) {
    if datagrams > 0
        && let known @ (Kind::Udp | Kind::Declined) = kind(fd)
        && let Some(descriptor) = descriptor(fd)
    {
        let before = descriptor.datagrams.get();
        descriptor
            .datagrams
            .set(before.saturating_add(datagrams as u32));
        // It may have been declined for having no port yet, which its first send has given it.
        if known == Kind::Declined
            && before < DATAGRAMS_TO_ATTACH
            && descriptor.datagrams.get() >= DATAGRAMS_TO_ATTACH
        {
            set_kind(fd, Kind::Udp);
        }
    }
}

/// The helper must know of such a socket at once, or its packets would go to the other's lanes.
fn shares_diverted_port(port: u16) -> bool {
    let is_diverted = |slot: &Slot| slot.local_port.get() == port && !slot.lanes().is_empty();
    port != 0
        && process::shared().is_some_and(|shared| shared.slots_in_use().iter().any(is_diverted))
}

pub fn bound(fd: c_int, port: u16) {
    if descriptors::find_kind(fd).is_udp() && (is_worth_attaching(fd) || shares_diverted_port(port))
    {
        attach(fd);
    }
}

pub fn connected(fd: c_int) {
    changed(fd);
    if let Some(descriptor) =
        descriptor(fd).filter(|_| matches!(kind(fd), Kind::Udp | Kind::Declined))
    {
        // With a count above 0, it has to prove itself.
        descriptor
            .datagrams
            .set(descriptor.datagrams.get().clamp(1, DATAGRAMS_TO_ATTACH - 1));
    }
}

/// Its peer or an option has changed, which the helper must know before the next packet.
pub fn changed(fd: c_int) {
    if descriptors::find_kind(fd).is_udp() && has_slot(fd) {
        attach(fd);
    }
}

pub fn blocking_changed(fd: c_int) {
    match Socket::of(fd) {
        Some(socket) => socket.slot.is_known_nonblocking.set(false),
        None => changed(fd),
    }
}

/// For use under the lock.
pub fn refuse_locked(fd: c_int, why: Refusal) {
    process::ask(Request::Refuse(why), Some(fd));
}

/// Leaves a socket to the kernel from now on. By the time that this returns, the kernel has what
/// was in its lanes.
#[cold]
pub fn refuse(fd: c_int, why: Refusal) {
    let is_refused = Socket::of(fd).is_some() && Socket::in_use(fd).is_none();
    if descriptors::find_kind(fd).is_udp() && !is_refused {
        lanes::flush();
        process::set_up(|| refuse_locked(fd, why));
    }
}

/// The library makes no call of its own in this process any more.
#[cold]
pub fn give_up(why: Refusal) {
    lanes::flush();
    process::set_up(|| {
        for fd in descriptors::attached_fds() {
            refuse_locked(fd, why);
            detach(fd);
            set_kind(fd, Kind::Declined);
        }
        process::detach();
    });
}

/// The number no longer stands for what it did. Says whether that was an attached socket.
fn forget(fd: c_int) -> bool {
    match kind(fd) {
        Kind::Unknown => false,
        Kind::Other => {
            if (fd as usize) < MAX_FDS {
                set_kind(fd, Kind::Unknown);
            }
            false
        }
        known => {
            if known == Kind::Attached && process::owns_memory() {
                lanes::flush();
                let is_short_lived = descriptor(fd)
                    .is_some_and(|closed| closed.datagrams.get() < DATAGRAMS_TO_ATTACH);
                SHORT_LIVED.set(SHORT_LIVED.get().saturating_add(is_short_lived.into()));
            }
            let forgotten = process::set_up(|| {
                detach(fd);
                set_kind(fd, Kind::Unknown);
            });
            forgotten.is_some() && known == Kind::Attached
        }
    }
}

/// The kernel has just given out this number. `udp` is set if it stands for a UDP socket.
#[inline]
pub fn opened(fd: c_int, udp: Option<Origin>) {
    forget(fd);
    if let Some(origin) = udp
        && process::has_helper()
        && process::owns_memory()
    {
        descriptors::mark_udp(fd, origin);
    }
}

/// Runs a call that closes `fd`, or puts something else in its place.
#[inline]
pub fn closing<T>(fd: c_int, call: impl FnOnce() -> T) -> T {
    if kind(fd) == Kind::Private {
        give_up(Refusal::DescriptorTaken);
    }
    let was_attached = forget(fd);
    let outcome = call();
    if was_attached {
        announce_closing(is_in_epoll_set(fd));
    }
    outcome
}

/// Also for a descriptor that was closed just now.
fn is_in_epoll_set(fd: c_int) -> bool {
    descriptor(fd).is_some_and(|known| known.registrations.iter().any(|entry| entry.set.get() != 0))
}

/// Until the helper has let go of its lanes, an epoll set could report a socket that is gone.
fn announce_closing(was_in_epoll_set: bool) {
    os::unnoticed(|| {
        if was_in_epoll_set {
            process::ask(Request::Closed, None);
        } else {
            process::tell(Request::Closed);
        }
    });
}

/// A program that closes every descriptor from some number on must spare those that it doesn't know
/// of.
pub fn close_range(first: u32, last: u32, flags: c_int) -> Result<usize> {
    let known = first..=last.min(MAX_FDS as u32 - 1);
    let mut has_closed_attached = false;
    if flags & CLOSE_RANGE_CLOEXEC == 0 {
        for fd in known
            .clone()
            .map(|fd| fd as c_int)
            .filter(|&fd| kind(fd) != Kind::Private)
        {
            has_closed_attached |= forget(fd);
        }
    }
    let mut from = first;
    for private in known.filter(|&fd| kind(fd as c_int) == Kind::Private) {
        if from < private {
            os::close_range(from, private - 1, flags)?;
        }
        from = private + 1;
    }
    if from <= last || from == first {
        os::close_range(from, last, flags)?;
    }
    if has_closed_attached {
        announce_closing(true);
    }
    Ok(0)
}
