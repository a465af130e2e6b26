//! Sending on a socket: through a lane where all about the packet is known, and otherwise through
//! the kernel.

use core::ffi::c_int;
use core::net::SocketAddr;

use shortwire_frame::{Marks, Template};

use crate::control::{self, Departure};
use crate::descriptors::Socket;
use crate::ffi::abi::*;
use crate::ffi::message::Message;
use crate::ffi::os;
use crate::lane::{Lane, SENDS_PER_KICK};
use crate::routing::{Path, family};
use crate::shared::{U64, option};
use crate::{lanes, process};

/// Those that change nothing about a datagram that can be queued at once.
const PLAIN_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_CONFIRM;
/// A reply waits for others no longer than this, as long as the program goes on calling us.
const LONGEST_HOLD_NS: u64 = 50_000;
const ETHERNET_HEADER: usize = 14;

/// One datagram that can go through a lane.
struct Outgoing {
    path: Path,
    destination: SocketAddr,
    marks: Marks,
    len: usize,
}

#[inline]
fn plan(socket: &Socket, message: &Message, options: u32) -> Option<Outgoing> {
    let slot = socket.slot;
    let len = message.capacity()?;
    let destination = match message.name() {
        Some(name) => control::parse_peer(name, options)?,
        None => slot.peer()?,
    };
    let ip = destination.ip();
    let version = family(ip);
    let marks = Marks {
        tos: slot.tos[version].get() as u8,
        ttl: slot.ttl[version].get() as u8,
        fragment_id: None,
    };
    let mut departure = Departure {
        source: slot.local.get(),
        marks,
    };
    departure.read(
        message.control()?,
        ip,
        options,
        socket.shared.header.link_index.get(),
    )?;
    // The firewall was checked only for the addresses that the socket is bound and connected to.
    let is_as_bound = slot
        .local
        .get()
        .is_none_or(|local| departure.source == Some(local));
    if !is_as_bound || slot.peer().is_some_and(|peer| peer != destination) {
        return None;
    }
    let path = socket.shared.routing.path(departure.source, ip)?;
    Some(Outgoing {
        path,
        destination,
        marks: departure.marks,
        len,
    })
}

/// One step of xorshift. An IPv4 id that can be guessed would help to forge fragments.
#[inline]
fn next_random(state: &U64) -> u16 {
    let mut bits = state.get();
    bits ^= bits << 13;
    bits ^= bits >> 7;
    bits ^= bits << 17;
    state.set(bits);
    (bits.wrapping_mul(0x2545_f491_4f6c_dd1d) >> 48) as u16
}

#[inline]
fn queue(
    socket: &Socket,
    lane: &Lane,
    message: &Message,
    outgoing: &Outgoing,
    options: u32,
) -> bool {
    let Outgoing {
        path,
        destination,
        mut marks,
        len,
    } = *outgoing;
    let Some(mut locked) = lane.lock(process::holder()) else {
        return false;
    };
    if lane.state.owner.get() != socket.cookie {
        return false;
    }
    if options & option::MAY_FRAGMENT != 0 {
        marks.fragment_id = Some(next_random(&lane.state.random));
    }
    let template =
        Template::new(path.own_mac, path.next_hop, path.source, destination).with_marks(marks);
    let is_queued = locked.push(|frame| {
        let mtu = path.mtu.min(frame.len().saturating_sub(ETHERNET_HEADER));
        // With no room even for an empty datagram, the limit would read as 0 too.
        let fits = len <= template.max_payload(mtu) && template.max_payload(mtu) > 0;
        fits.then(|| {
            template.request(frame, socket.slot.local_port.get(), len, |payload| {
                message.gather(payload)
            })
        })
    });
    lane.state.sent.add_alone(is_queued.into());
    is_queued
}

/// The lane that the last datagram came on, whose queue this CPU has in its cache, or else any.
#[inline]
fn sending_lane(socket: &Socket) -> Option<(u32, &'static Lane)> {
    let usable = |place| {
        socket
            .lane(place)
            .filter(|(_, lane)| lane.state.can_send.get())
    };
    usable(socket.descriptor.last_lane.get() as usize)
        .or_else(|| (0..socket.slot.lanes().len()).find_map(usable))
}

/// Queues messages from the first on, for as long as they can go through a lane, and returns their
/// number.
#[inline]
fn queue_leading(socket: &Socket, messages: &mut [Message]) -> usize {
    let options = socket.slot.options.get();
    let Some((id, lane)) = sending_lane(socket) else {
        return 0;
    };
    let mut done = 0;
    for message in messages {
        let Some(outgoing) = plan(socket, message, options) else {
            break;
        };
        lanes::owe_kick(id);
        if !queue(socket, lane, message, &outgoing, options) {
            break;
        }
        message.len = outgoing.len as u32;
        done += 1;
        if lane.unsent() >= SENDS_PER_KICK {
            lanes::flush();
        }
    }
    done
}

/// Kicks, unless more requests wait whose replies can share the kick. So a lone request is never
/// held back.
#[inline]
fn flush_unless_more_wait(socket: &Socket) {
    let Some(lane) = lanes::owed_lane() else {
        return;
    };
    let header = &socket.shared.header;
    if lane.waiting() > 0 {
        header.wants_watching.set(true);
        // If the program turns to something else now, the helper kicks for it.
        if header.is_watching_sends.get() {
            if lane.state.unsent_since_ns.get() == 0 {
                lane.state.unsent_since_ns.set(os::now_ns());
            }
            return;
        }
    }
    lanes::flush();
}

#[inline]
pub fn flush_if_overdue() {
    if let Some(lane) = lanes::owed_lane()
        && os::now_ns().saturating_sub(lane.state.unsent_since_ns.get()) > LONGEST_HOLD_NS
    {
        lanes::flush();
    }
}

/// An ICMP error fails a connected socket's next send. One that has had a reply since its last send
/// has none.
#[inline]
fn take_error(socket: &Socket) -> Result<()> {
    let has_sent = &socket.descriptor.has_sent_since_read;
    if socket.slot.peer_port.get() != 0 {
        if has_sent.get() != 0
            && let Ok(error @ 1..) = os::socket_option(socket.fd, SO_ERROR)
        {
            return Err(Errno(error));
        }
        has_sent.set(1);
    }
    Ok(())
}

fn through_kernel(socket: &Socket, messages: &mut [Message], flags: c_int) -> Result<usize> {
    lanes::flush();
    let count = os::send(socket.fd, messages, flags)?;
    socket.slot.through_kernel.add(count as u64);
    Ok(count)
}

/// `sendmmsg`.
#[inline]
pub fn send(socket: &Socket, messages: &mut [Message], flags: c_int) -> Result<usize> {
    let slot = socket.slot;
    if flags & MSG_MORE != 0 {
        slot.has_corked.set(true);
    }
    let is_plain = flags & !PLAIN_FLAGS == 0
        && !slot.has(option::SENDS_THROUGH_KERNEL)
        && !slot.has_corked.get();
    if !is_plain || slot.lanes().is_empty() || !socket.check_lease() {
        return through_kernel(socket, messages, flags);
    }
    take_error(socket)?;
    let mut done = 0;
    while let Some(rest @ [_, ..]) = messages.get_mut(done..) {
        done += match queue_leading(socket, rest) {
            0 => match through_kernel(socket, &mut rest[..1], flags) {
                Ok(_) => 1,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            },
            queued => queued,
        };
    }
    flush_unless_more_wait(socket);
    Ok(done)
}
