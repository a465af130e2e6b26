//! Reading a socket: from its lanes, and from the kernel.

use core::ffi::c_int;
use core::net::SocketAddr;

use shortwire_frame::{Address, Datagram, Frame, Marks, Visitor};

use crate::control::{self, Arrival};
use crate::descriptors::Socket;
use crate::ffi::abi::*;
use crate::ffi::message::Message;
use crate::ffi::os;
use crate::lane::Lane;
use crate::protocol::Refusal;
use crate::shared::option;
use crate::wait::{self, Deadline, Wakeup};
use crate::{lanes, lifecycle, process, send};

/// After this many datagrams, the kernel and the next lane get their turn.
const TURN: u32 = 64;

/// Where a datagram was peeked at.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    None,
    Kernel,
    /// By its place among the socket's lanes.
    Lane(usize),
}

impl Socket {
    #[inline]
    fn peeked(&self) -> Source {
        match self.descriptor.peeked.get() {
            0 => Source::None,
            1 => Source::Kernel,
            other => Source::Lane(other as usize - 2),
        }
    }

    #[inline]
    fn set_peeked(&self, source: Source) {
        self.descriptor.peeked.set(match source {
            Source::None => 0,
            Source::Kernel => 1,
            Source::Lane(place) => place as u32 + 2,
        });
    }
}

/// A datagram that the kernel would have given this socket.
struct Accepted<'a> {
    payload: &'a [u8],
    peer: SocketAddr,
    arrival: Arrival,
}

/// The facts of a frame, without the borrow that its visitor gets.
#[derive(Clone, Copy)]
struct Parsed {
    payload_at: usize,
    payload_len: usize,
    peer: SocketAddr,
    local: SocketAddr,
    marks: Marks,
}

struct Parsing<'a>(&'a [u8], &'a mut Option<Parsed>);

impl Visitor for Parsing<'_> {
    #[inline(always)]
    fn visit<A: Address>(
        self,
        datagram: Datagram<'_, A>,
    ) -> core::result::Result<(), &'static str> {
        let message = datagram.message(false);
        *self.1 = Some(Parsed {
            payload_at: message
                .payload
                .as_ptr()
                .addr()
                .wrapping_sub(self.0.as_ptr().addr()),
            payload_len: message.payload.len(),
            peer: message.peer,
            local: message.local,
            marks: datagram.marks(),
        });
        Ok(())
    }
}

#[inline]
fn accept<'a>(socket: &Socket, bytes: &'a [u8]) -> Option<Accepted<'a>> {
    let may_be_unfinished = socket.shared.header.takes_unfinished_checksums.get();
    let frame = Frame {
        may_be_unfinished,
        ..Frame::new(bytes)
    };
    let mut parsed = None;
    frame.parse(Parsing(bytes, &mut parsed)).ok()?;
    let Parsed {
        payload_at,
        payload_len,
        peer,
        local,
        marks,
    } = parsed?;
    if socket.shared.routing.is_martian(peer.ip()) {
        return None;
    }
    Some(Accepted {
        payload: bytes.get(payload_at..)?.get(..payload_len)?,
        peer,
        arrival: Arrival {
            local: local.ip(),
            marks,
            stamp: *bytes.first_chunk()?,
        },
    })
}

/// Shows `look` the first good datagram of a lane, and removes it unless it `peeks`.
#[inline]
fn first_of<T>(
    socket: &Socket,
    lane: &Lane,
    peeks: bool,
    look: impl FnOnce(&Accepted<'_>) -> T,
) -> Option<T> {
    if lane.waiting() == 0 {
        lane.wake_driver();
        return None;
    }
    let mut locked = lane.lock(process::holder())?;
    if lane.state.owner.get() != socket.cookie {
        return None;
    }
    loop {
        if let Some(datagram) = accept(socket, locked.front()?) {
            let seen = look(&datagram);
            if !peeks {
                locked.pop();
                lane.state.received.add_alone(1);
            }
            return Some(seen);
        }
        locked.pop();
        lane.state.bad_frames.add_alone(1);
    }
}

/// The same for the first of the socket's lanes that has one, starting with the one whose turn it
/// is.
#[inline]
fn first_in_lanes<T>(
    socket: &Socket,
    peeks: bool,
    mut look: impl FnMut(&Accepted<'_>) -> T,
) -> Option<T> {
    let count = socket.slot.lanes().len();
    let descriptor = socket.descriptor;
    let first = match socket.peeked() {
        Source::Lane(place) => place,
        _ => {
            descriptor.last_lane.get() as usize
                + usize::from(descriptor.datagrams.get().is_multiple_of(TURN))
        }
    };
    for step in 0..count {
        let place = if count == 1 {
            0
        } else {
            (first + step) % count
        };
        let Some((_, lane)) = socket.lane(place) else {
            continue;
        };
        if let Some(seen) = first_of(socket, lane, peeks, &mut look) {
            descriptor.last_lane.set(place as u32);
            return Some(seen);
        }
    }
    None
}

/// Whether a read would get a datagram from a lane.
pub fn has_datagram(socket: &Socket) -> bool {
    socket
        .lanes()
        .any(|lane| first_of(socket, lane, true, |_| ()).is_some())
}

/// `FIONREAD`. `in_kernel` is what the kernel says.
pub fn next_len(socket: &Socket, in_kernel: usize) -> usize {
    socket.slot.was_read.set(true);
    if in_kernel == 0 || matches!(socket.peeked(), Source::Lane(_)) {
        // The kernel also says 0 for an empty datagram, which then must not overtake this one.
        if socket.peeked() != Source::Kernel
            && let Some(len) = first_in_lanes(socket, true, |datagram| datagram.payload.len())
        {
            socket.set_peeked(Source::Lane(socket.descriptor.last_lane.get() as usize));
            return len;
        }
    }
    if in_kernel > 0 {
        socket.set_peeked(Source::Kernel);
    }
    in_kernel
}

#[inline]
fn deliver(socket: &Socket, datagram: &Accepted<'_>, message: &mut Message, flags: c_int) {
    let options = socket.slot.options.get();
    let whole = datagram.payload.len();
    let copied = message.scatter(datagram.payload);
    control::set_peer(message, datagram.peer, options & option::IS_IPV6 != 0);
    let is_control_cut = message.set_control(|out| {
        if options & option::CONTROL != 0 {
            control::write(out, options, &datagram.arrival, socket.shared);
        }
    });
    let mut outcome = flags & MSG_CMSG_CLOEXEC;
    if copied < whole {
        outcome |= MSG_TRUNC;
    }
    if is_control_cut {
        outcome |= MSG_CTRUNC;
    }
    message.set_flags(outcome);
    message.len = if flags & MSG_TRUNC != 0 {
        whole
    } else {
        copied
    } as u32;
}

#[inline]
fn note_read(socket: &Socket, count: usize, source: Source, peeks: bool) {
    let descriptor = socket.descriptor;
    if peeks {
        socket.set_peeked(source);
    } else {
        socket.set_peeked(Source::None);
        descriptor
            .datagrams
            .set(descriptor.datagrams.get().wrapping_add(count as u32));
        descriptor.has_sent_since_read.set(0);
    }
}

fn from_kernel(socket: &Socket, messages: &mut [Message], flags: c_int) -> Result<usize> {
    let peeks = flags & MSG_PEEK != 0;
    let activations = socket.slot.activations.get();
    let outcome = os::receive(socket.fd, messages, flags);
    if outcome.is_ok_and(|count| count < messages.len()) || outcome == Err(Errno(EAGAIN)) {
        socket.descriptor.drained_at.set(activations);
    }
    match outcome {
        Ok(count) => {
            note_read(socket, count, Source::Kernel, peeks);
            socket
                .slot
                .through_kernel
                .add(if peeks { 0 } else { count as u64 });
        }
        Err(_) if socket.peeked() == Source::Kernel => socket.set_peeked(Source::None),
        Err(_) => {}
    }
    outcome
}

#[inline]
fn is_kernels_turn(socket: &Socket) -> bool {
    let descriptor = socket.descriptor;
    match socket.peeked() {
        Source::Kernel => true,
        Source::Lane(_) => false,
        Source::None => {
            // What it got before the socket had lanes is older than all in them.
            descriptor.drained_at.get() != socket.slot.activations.get()
                || descriptor.datagrams.get().is_multiple_of(TURN)
        }
    }
}

/// Fills some of `messages` without waiting.
#[inline]
fn fetch(socket: &Socket, messages: &mut [Message], flags: c_int) -> Result<usize> {
    let without_waiting = flags & !MSG_WAITFORONE | MSG_DONTWAIT;
    let is_sound = messages.first().and_then(Message::capacity).is_some();
    let looks_first = is_kernels_turn(socket) || !is_sound;
    if looks_first {
        match from_kernel(socket, messages, without_waiting) {
            Err(Errno(EAGAIN)) if is_sound => {}
            outcome => return outcome,
        }
    }
    let peeks = flags & MSG_PEEK != 0;
    if let Some(message) = messages.first_mut()
        && first_in_lanes(socket, peeks, |datagram| {
            deliver(socket, datagram, message, flags)
        })
        .is_some()
    {
        note_read(
            socket,
            1,
            Source::Lane(socket.descriptor.last_lane.get() as usize),
            peeks,
        );
        return Ok(1);
    }
    if looks_first {
        Err(Errno(EAGAIN))
    } else {
        from_kernel(socket, messages, without_waiting)
    }
}

fn is_nonblocking(socket: &Socket) -> bool {
    let known = &socket.slot.is_known_nonblocking;
    if !known.get() {
        known.set(os::is_nonblocking(socket.fd));
    }
    known.get()
}

/// Waits for the next datagram, as a blocking read does.
fn fetch_blocking(socket: &Socket, messages: &mut [Message], flags: c_int) -> Result<usize> {
    let deadline = Deadline::after(os::receive_timeout_ns(socket.fd));
    loop {
        let woken = wait::for_datagram(socket, deadline)?;
        socket.slot.was_read.set(true);
        match fetch(socket, messages, flags) {
            Err(Errno(EAGAIN)) => {}
            outcome => return outcome,
        }
        match woken {
            Wakeup::Data if Socket::in_use(socket.fd).is_some() => continue,
            Wakeup::Data => {}
            Wakeup::Deadline => return Err(Errno(EAGAIN)),
            // Such a socket polls as ready for good, while a read of it sleeps or gives nothing.
            Wakeup::Error => lifecycle::refuse(socket.fd, Refusal::UnreadErrors),
            Wakeup::Shutdown => lifecycle::refuse(socket.fd, Refusal::ShutDown),
        }
        return from_kernel(socket, messages, flags | MSG_WAITFORONE);
    }
}

/// `recvmmsg`. As in the kernel, `timeout_ns` is looked at only after each datagram, and is left at
/// what remains.
#[inline]
pub fn receive(
    socket: &Socket,
    messages: &mut [Message],
    flags: c_int,
    timeout_ns: Option<&mut u64>,
) -> Result<usize> {
    socket.slot.was_read.set(true);
    send::flush_if_overdue();
    let pending = &socket.descriptor.pending_error;
    if pending.get() != 0 {
        let error = Errno(pending.get() as c_int);
        pending.set(0);
        return Err(error);
    }
    let deadline = Deadline::after(timeout_ns.as_deref().copied());
    let mut done = 0;
    while let Some(rest @ [_, ..]) = messages.get_mut(done..) {
        let rest = if timeout_ns.is_some() {
            &mut rest[..1]
        } else {
            rest
        };
        let mut outcome = fetch(socket, rest, flags);
        if outcome == Err(Errno(EAGAIN)) {
            lanes::flush();
            socket.check_lease();
            let has_enough = done > 0 && flags & MSG_WAITFORONE != 0;
            if !has_enough && flags & MSG_DONTWAIT == 0 && !is_nonblocking(socket) {
                outcome = fetch_blocking(socket, rest, flags);
            }
        }
        match outcome {
            Ok(count) => done += count,
            Err(error) if done == 0 => return Err(error),
            Err(error) => {
                if error != Errno(EAGAIN) && error != Errno(EINTR) {
                    pending.set(error.0 as u32);
                }
                break;
            }
        }
        if deadline.has_passed() {
            break;
        }
    }
    if let Some(timeout_ns) = timeout_ns {
        *timeout_ns = deadline.left_ns().unwrap_or(0);
    }
    Ok(done)
}
