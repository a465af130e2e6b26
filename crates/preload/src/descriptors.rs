//! What the library knows of each of the program's descriptors.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use crate::ffi::abi::{IPPROTO_UDP, SO_PROTOCOL, SO_TYPE, SOCK_DGRAM};
use crate::ffi::os;
use crate::process;
use crate::shared::{LocalFlag, Shared, Slot, U16, U32, U64, option};

/// A socket with a higher number is left to the kernel.
pub const MAX_FDS: usize = 16_384;
/// The epoll sets that one descriptor can be in.
const MAX_REGISTRATIONS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Kind {
    Unknown,
    Other,
    /// One of the library's own, which the program doesn't know of.
    Private,
    /// A UDP socket that the helper has not been shown yet.
    Udp,
    /// One that the helper has no use for, as it is now.
    Declined,
    Attached,
}

/// The socket's place in an epoll set.
#[derive(Default)]
pub struct Registration {
    /// The set's descriptor plus one, or 0 if this is unused.
    pub set: U32,
    pub events: U32,
    pub data: U64,
}

/// A UDP socket's descriptor. Two threads that share one only disturb each other's hints.
#[repr(align(64))]
pub struct Descriptor {
    pub cookie: U64,
    pub slot: U32,
    /// It is readable while any of the socket's lanes is.
    pub ready_fd: U32,
    /// The datagrams that were read through it.
    pub datagrams: U32,
    /// The slot's `activations` when the kernel's queue was last seen empty.
    pub drained_at: U32,
    /// Where a datagram was peeked at, so that the next read gets that one: a
    /// [`crate::receive::Source`].
    pub peeked: U32,
    /// The place among the socket's lanes of the one that was read last.
    pub last_lane: U32,
    pub has_sent_since_read: U32,
    pub is_copy: LocalFlag,
    /// An error that came after some messages of a call, and is kept for the next.
    pub pending_error: U32,
    pub registrations: [Registration; MAX_REGISTRATIONS],
}

impl Descriptor {
    const fn new() -> Self {
        Self {
            cookie: U64::new(0),
            slot: U32::new(0),
            ready_fd: U32::new(0),
            datagrams: U32::new(0),
            drained_at: U32::new(0),
            peeked: U32::new(0),
            last_lane: U32::new(0),
            has_sent_since_read: U32::new(0),
            is_copy: LocalFlag::new(false),
            pending_error: U32::new(0),
            registrations: [const {
                Registration {
                    set: U32::new(0),
                    events: U32::new(0),
                    data: U64::new(0),
                }
            }; _],
        }
    }

    pub fn reset(&self) {
        for hint in [
            &self.datagrams,
            &self.drained_at,
            &self.peeked,
            &self.has_sent_since_read,
            &self.pending_error,
        ] {
            hint.set(0);
        }
        for registration in &self.registrations {
            registration.set.set(0);
        }
    }
}

// Pages of these that are never touched take no memory.
static KINDS: [U16; MAX_FDS] = [const { U16::new(0) }; _];
static DESCRIPTORS: [Descriptor; MAX_FDS] = [const { Descriptor::new() }; _];
/// A bit for each descriptor that is attached.
static ATTACHED: [U64; MAX_FDS / 64] = [const { U64::new(0) }; _];
static HIGHEST_ATTACHED: U32 = U32::new(0);

#[inline]
pub fn kind(fd: c_int) -> Kind {
    const KNOWN: [Kind; 6] = [
        Kind::Unknown,
        Kind::Other,
        Kind::Private,
        Kind::Udp,
        Kind::Declined,
        Kind::Attached,
    ];
    let number = KINDS.get(fd as usize).map(|kind| usize::from(kind.get()));
    number
        .and_then(|number| KNOWN.get(number).copied())
        .unwrap_or(Kind::Other)
}

pub fn set_kind(fd: c_int, kind: Kind) {
    let Some(cell) = KINDS.get(fd as usize) else {
        return;
    };
    let was_attached = cell
        .0
        .swap(kind as u16, core::sync::atomic::Ordering::AcqRel)
        == Kind::Attached as u16;
    let (word, bit) = (&ATTACHED[fd as usize / 64].0, 1 << (fd % 64));
    if kind == Kind::Attached {
        word.fetch_or(bit, Relaxed);
        HIGHEST_ATTACHED.0.fetch_max(fd as u32, Relaxed);
    } else if was_attached {
        word.fetch_and(!bit, Relaxed);
    }
}

impl Kind {
    #[inline]
    pub fn is_udp(self) -> bool {
        matches!(self, Self::Udp | Self::Declined | Self::Attached)
    }
}

#[inline]
pub fn descriptor(fd: c_int) -> Option<&'static Descriptor> {
    DESCRIPTORS.get(fd as usize)
}

/// Where a UDP socket's descriptor came from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Socket,
    /// It was duplicated, inherited or passed, so its socket may have lanes already.
    Copy,
}

pub fn mark_udp(fd: c_int, origin: Origin) {
    if let Some(descriptor) = descriptor(fd) {
        descriptor.reset();
        descriptor.is_copy.set(origin == Origin::Copy);
        set_kind(fd, Kind::Udp);
    }
}

#[cold]
fn probe(fd: c_int) -> Kind {
    let earlier = os::errno();
    let is_udp = os::socket_option(fd, SO_PROTOCOL) == Ok(IPPROTO_UDP)
        && os::socket_option(fd, SO_TYPE) == Ok(SOCK_DGRAM);
    os::set_errno(earlier);
    if is_udp {
        mark_udp(fd, Origin::Copy);
    } else {
        set_kind(fd, Kind::Other);
    }
    kind(fd)
}

/// As [`kind`], but one that was inherited or passed to the program is looked at first.
#[inline]
pub fn find_kind(fd: c_int) -> Kind {
    match kind(fd) {
        Kind::Unknown if process::has_helper() => probe(fd),
        known => known,
    }
}

/// The numbers of the bits that are set in `words`.
pub fn set_bits(words: impl Iterator<Item = u64>) -> impl Iterator<Item = c_int> {
    (0..)
        .step_by(64)
        .zip(words)
        .flat_map(|(first, mut word): (c_int, u64)| {
            core::iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros() as c_int)?;
                word &= word - 1;
                Some(first + bit)
            })
        })
}

pub fn attached_fds() -> impl Iterator<Item = c_int> {
    let words = HIGHEST_ATTACHED.get() as usize / 64 + 1;
    set_bits(ATTACHED.iter().take(words).map(U64::get))
}

/// An attached socket, for the length of one call.
#[derive(Clone, Copy)]
pub struct Socket {
    pub fd: c_int,
    pub descriptor: &'static Descriptor,
    pub slot: &'static Slot,
    pub shared: &'static Shared,
    pub cookie: u64,
}

impl Socket {
    /// `None` also if the helper has given its slot to another, since it was closed behind our
    /// back.
    #[inline]
    pub fn of(fd: c_int) -> Option<Self> {
        if kind(fd) != Kind::Attached {
            return None;
        }
        let descriptor = descriptor(fd)?;
        let shared = process::shared()?;
        let slot = shared.slots.get(descriptor.slot.get() as usize)?;
        let cookie = descriptor.cookie.get();
        (slot.cookie.get() == cookie).then_some(Self {
            fd,
            descriptor,
            slot,
            shared,
            cookie,
        })
    }

    /// `None` also if it is refused for good.
    #[inline]
    pub fn in_use(fd: c_int) -> Option<Self> {
        Self::of(fd).filter(|socket| !socket.slot.has(option::IS_REFUSED))
    }

    pub fn ready_fd(&self) -> c_int {
        self.descriptor.ready_fd.get() as c_int
    }
}
