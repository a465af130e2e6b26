//! `epoll`. The descriptor that stands for a socket's lanes joins the program's own set, with the
//! same user data.
//!
//! So a wait needs no help from the library, and one that goes past libc works too.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use crate::descriptors::{self, Descriptor, Registration, Socket};
use crate::ffi::abi::*;
use crate::ffi::os;
use crate::protocol::Refusal;
use crate::shared::U64;
use crate::wait::{self, Deadline};
use crate::{lifecycle, process, receive};

/// A Bloom filter of the user data that may come twice from one wait.
static DOUBLED: [U64; 64] = [const { U64::new(0) }; _];

#[inline]
fn filter_place(data: u64) -> (&'static U64, u64) {
    let mixed = (data.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52) as usize;
    (&DOUBLED[mixed / 64], 1 << (mixed % 64))
}

impl Registration {
    fn set_fd(&self) -> Option<c_int> {
        self.set.get().checked_sub(1).map(|set| set as c_int)
    }

    fn event(&self) -> EpollEvent {
        EpollEvent {
            events: self.events.get(),
            data: self.data.get(),
        }
    }
}

impl Descriptor {
    fn registration(&self, set: Option<c_int>) -> Option<&Registration> {
        self.registrations
            .iter()
            .find(|registration| registration.set_fd() == set)
    }
}

fn add_lanes(socket: &Socket, set: c_int, event: EpollEvent) {
    let (word, bit) = filter_place(event.data);
    word.0.fetch_or(bit, Relaxed);
    let event = EpollEvent {
        events: event.events & (EPOLLIN | EPOLLRDNORM | EPOLLET),
        data: event.data,
    };
    let added = match os::epoll_control(set, EPOLL_CTL_MOD, socket.ready_fd(), event) {
        Ok(()) => Ok(()),
        Err(_) => os::epoll_control(set, EPOLL_CTL_ADD, socket.ready_fd(), event),
    };
    // The kernel limits how deep sets nest, and how many may watch one descriptor.
    if added.is_err() {
        lifecycle::refuse_locked(socket.fd, Refusal::ManyEpollSets);
    }
}

/// For a socket that was in these sets before it was attached.
pub fn add_to_sets(socket: &Socket) {
    for registration in &socket.descriptor.registrations {
        let Some(set) = registration.set_fd() else {
            continue;
        };
        // The set may have been closed since, and its number may stand for another. An exclusive
        // entry can't be modified.
        match os::epoll_control(set, EPOLL_CTL_MOD, socket.fd, registration.event()) {
            Ok(()) => add_lanes(socket, set, registration.event()),
            Err(Errno(EINVAL)) if registration.events.get() & EPOLLEXCLUSIVE != 0 => {
                add_lanes(socket, set, registration.event())
            }
            Err(_) => registration.set.set(0),
        }
    }
}

fn record(set: c_int, operation: c_int, fd: c_int, event: EpollEvent) -> Option<()> {
    let descriptor = descriptors::descriptor(fd)?;
    let known = descriptor.registration(Some(set));
    if operation == EPOLL_CTL_DEL {
        known?.set.set(0);
        return os::epoll_control(set, operation, Socket::of(fd)?.ready_fd(), event).ok();
    }
    // Two entries would each fire once.
    let is_one_shot = event.events & EPOLLONESHOT != 0;
    let Some(registration) = known
        .or(descriptor.registration(None))
        .filter(|_| !is_one_shot)
    else {
        if let Some(known) = known {
            known.set.set(0);
        }
        let is_refused = Socket::of(fd).is_some() && Socket::in_use(fd).is_none();
        if !is_refused {
            lifecycle::refuse_locked(
                fd,
                if is_one_shot {
                    Refusal::OneShot
                } else {
                    Refusal::ManyEpollSets
                },
            );
        }
        return None;
    };
    registration.events.set(event.events);
    registration.data.set(event.data);
    registration.set.set(set as u32 + 1);
    add_lanes(&Socket::in_use(fd)?, set, event);
    Some(())
}

/// Follows a successful `epoll_ctl`.
#[inline]
pub fn controlled(set: c_int, operation: c_int, fd: c_int, event: EpollEvent) {
    if descriptors::find_kind(fd).is_udp() && process::has_helper() {
        process::set_up(|| record(set, operation, fd, event));
        if operation != EPOLL_CTL_DEL {
            lifecycle::socket_to_read(fd);
        }
    }
}

/// Joins the two events that one socket can have, and returns the number that are left.
#[inline]
pub fn merge(events: &mut [EpollEvent]) -> usize {
    let mut kept = 0;
    for next in 0..events.len() {
        let event = events[next];
        let (word, bit) = filter_place(event.data);
        let earlier = if word.get() & bit == 0 {
            &mut []
        } else {
            &mut events[..kept]
        };
        match earlier
            .iter_mut()
            .find(|other| { other.data } == { event.data })
        {
            Some(twin) => twin.events |= event.events,
            None => {
                events[kept] = event;
                kept += 1;
            }
        }
    }
    kept
}

/// Takes out the events of blocking sockets whose lanes held only bad frames, since a read would
/// then sleep (`udp_poll`). It returns the number that are left.
#[inline]
pub fn drop_false_alarms(set: c_int, events: &mut [EpollEvent]) -> usize {
    let mut count = events.len();
    for socket in descriptors::attached_fds().filter_map(Socket::in_use) {
        if !socket.slot.is_known_nonblocking.get()
            && socket.has_frames()
            && !receive::has_datagram(&socket)
            && let Some(registration) = socket.descriptor.registration(Some(set))
            && let Some(place) = events
                .iter()
                .take(count)
                .position(|event| { event.data } == registration.data.get())
        {
            let mut list = [PollFd {
                fd: socket.fd,
                events: registration.events.get() as i16,
                ready: 0,
            }];
            let _ = os::unnoticed(|| os::poll(&mut list, Some(0), None));
            events[place].events = list[0].ready as u32;
            if list[0].ready == 0 {
                count -= 1;
                events.swap(place, count);
            }
        }
    }
    count
}

/// With `--spin`, waits without sleeping. `None` if the wait is libc's to do.
#[inline]
pub fn spin(
    set: c_int,
    events: &mut [EpollEvent],
    timeout_ns: Option<u64>,
    mask: Option<&SignalSet>,
) -> Option<Result<usize>> {
    if !process::shared()?.header.spins.get() || timeout_ns == Some(0) {
        return None;
    }
    let is_in_set = |socket: &Socket| {
        let registration = socket.descriptor.registration(Some(set));
        registration
            .is_some_and(|registration| registration.events.get() & (EPOLLIN | EPOLLRDNORM) != 0)
    };
    let sockets = || {
        descriptors::attached_fds()
            .filter_map(Socket::in_use)
            .filter(is_in_set)
    };
    sockets().find(|socket| !socket.slot.lanes().is_empty())?;
    let has_frames = || sockets().any(|socket| socket.has_frames());
    Some(match os::epoll_look(set, events) {
        Ok(0) => wait::spin(Deadline::after(timeout_ns), mask, 0, has_frames, || {
            os::epoll_look(set, events)
        }),
        outcome => outcome,
    })
}
