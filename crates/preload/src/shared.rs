//! The memory that the helper shares with every process of the program.
//!
//! It is all atomics, so any bytes are a valid value. The program can write to all of it, so the
//! helper bounds whatever it reads here, and keeps its own copy of what it decides by.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};

use crate::routing::Routing;

pub const MAX_SLOTS: usize = 1024;
pub const MAX_LANES: usize = 1024;
pub const MAX_QUEUES: usize = 256;
/// Also for a reuseport group as a whole.
pub const MAX_LANES_PER_SOCKET: usize = 256;
/// The entries of a lane's receive ring.
pub const RX_RING: u32 = 1024;
/// A queue's frames for sending, and so the entries of a lane's transmit ring.
pub const TX_FRAMES: u32 = 512;

macro_rules! cell {
    ($name:ident, $atomic:ty, $value:ty) => {
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name(pub $atomic);

        impl $name {
            pub const fn new(value: $value) -> Self {
                Self(<$atomic>::new(value))
            }

            #[inline]
            pub fn get(&self) -> $value {
                self.0.load(Acquire)
            }

            #[inline]
            pub fn set(&self, value: $value) {
                self.0.store(value, Release);
            }
        }
    };
}

cell!(U16, AtomicU16, u16);
cell!(U32, AtomicU32, u32);
cell!(U64, AtomicU64, u64);
// Only for memory of one process: not every byte is a valid bool.
cell!(LocalFlag, AtomicBool, bool);

impl U64 {
    /// For a counter that a lock guards.
    #[inline]
    pub fn add_alone(&self, count: u64) {
        self.set(self.get().wrapping_add(count));
    }

    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    pub fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}

#[derive(Default)]
#[repr(transparent)]
pub struct Flag(U32);

impl Flag {
    #[inline]
    pub fn get(&self) -> bool {
        self.0.get() != 0
    }

    /// It writes only a change, so that the cache line can stay with all its readers.
    #[inline]
    pub fn set(&self, value: bool) {
        if self.get() != value {
            self.0.set(value.into());
        }
    }
}

/// An IP address as one number, with IPv4 mapped into IPv6.
#[inline]
pub fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Ip([U64; 2]);

impl Ip {
    #[inline]
    pub fn bits(&self) -> u128 {
        u128::from(self.0[0].get()) << 64 | u128::from(self.0[1].get())
    }

    #[inline]
    pub fn set_bits(&self, bits: u128) {
        self.0[0].set((bits >> 64) as u64);
        self.0[1].set(bits as u64);
    }

    /// `None` for the unspecified address.
    #[inline]
    pub fn get(&self) -> Option<IpAddr> {
        Some(Ipv6Addr::from_bits(self.bits()).to_canonical()).filter(|ip| !ip.is_unspecified())
    }

    pub fn set(&self, ip: Option<IpAddr>) {
        self.set_bits(ip.map_or(0, bits));
    }
}

#[derive(Default)]
#[repr(transparent)]
pub struct Mac(U64);

impl Mac {
    #[inline]
    pub fn get(&self) -> [u8; 6] {
        let [a, b, c, d, e, f, ..] = self.0.get().to_le_bytes();
        [a, b, c, d, e, f]
    }

    pub fn set(&self, [a, b, c, d, e, f]: [u8; 6]) {
        self.0.set(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]));
    }
}

#[repr(C, align(64))]
pub struct Header {
    /// On the coarse monotonic clock. Past it, nobody keeps the routes or watches the firewall.
    pub lease_ns: U64,
    pub spins: Flag,
    pub link_index: U32,
    /// No slot from this number on was ever used.
    pub slot_count: U32,
    /// A frame that never crossed a wire may have a checksum that was left for a NIC to finish.
    pub takes_unfinished_checksums: Flag,
    /// While it is set, the helper sends what a program has left in a transmit ring within
    /// moments.
    pub is_watching_sends: Flag,
    /// The library sets it while it would put off a kick, and the helper clears it now and then.
    pub wants_watching: Flag,
}

/// The bits of [`Slot::options`].
pub mod option {
    pub const IS_IPV6: u32 = 1;
    pub const IS_V6_ONLY: u32 = 1 << 1;
    pub const V4_PACKET_INFO: u32 = 1 << 2;
    pub const V4_TOS: u32 = 1 << 3;
    pub const V4_TTL: u32 = 1 << 4;
    pub const V6_PACKET_INFO: u32 = 1 << 5;
    pub const V6_TOS: u32 = 1 << 6;
    pub const V6_TTL: u32 = 1 << 7;
    pub const STAMP_US: u32 = 1 << 8;
    pub const STAMP_NS: u32 = 1 << 9;
    /// Any of those that bring a control message.
    pub const CONTROL: u32 = (1 << 10) - V4_PACKET_INFO;
    pub const MAY_FRAGMENT: u32 = 1 << 10;
    /// It has an option that changes its packets or their way, and that only the kernel knows.
    pub const SENDS_THROUGH_KERNEL: u32 = 1 << 11;
    /// It will never have lanes again, so its calls can go straight to the kernel.
    pub const IS_REFUSED: u32 = 1 << 12;
}

/// One socket. The helper writes it, but for its last fields.
#[repr(C, align(64))]
pub struct Slot {
    /// The socket's `SO_COOKIE`, or 0 while the slot is free.
    pub cookie: U64,
    pub options: U32,
    pub local_port: U16,
    pub peer_port: U16,
    pub local: Ip,
    pub peer: Ip,
    /// For IPv4 and for IPv6.
    pub tos: [U16; 2],
    pub ttl: [U16; 2],
    /// How often it was given lanes. What the kernel holds from before that is read first.
    pub activations: U32,
    pub lane_count: U32,
    pub lanes: [U16; MAX_LANES_PER_SOCKET],
    /// The program has read it through the library. The helper clears it when it takes the lanes
    /// away.
    pub was_read: Flag,
    pub is_known_nonblocking: Flag,
    /// It has used `MSG_MORE`, so the kernel may hold the start of its next datagram.
    pub has_corked: Flag,
    pub through_kernel: U64,
}

impl Slot {
    #[inline]
    pub fn has(&self, option: u32) -> bool {
        self.options.get() & option != 0
    }

    #[inline]
    pub fn peer(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.peer.get()?, self.peer_port.get()))
    }

    #[inline]
    pub fn lanes(&self) -> &[U16] {
        self.lanes
            .get(..self.lane_count.get() as usize)
            .unwrap_or_default()
    }
}

/// Its queue's lock guards it.
#[repr(C, align(64))]
pub struct LaneState {
    /// The cookie of the socket that it serves, or 0.
    pub owner: U64,
    pub queue: U32,
    pub can_send: Flag,
    pub received: U64,
    pub sent: U64,
    /// Frames that the kernel would have dropped too.
    pub bad_frames: U64,
    /// When the oldest frame that waits for a kick was queued.
    pub unsent_since_ns: U64,
    /// The state of the generator of IPv4 ids.
    pub random: U64,
}

#[repr(C, align(64))]
pub struct QueueState {
    /// 0, or the process and thread that hold it.
    pub lock: U64,
    /// How often it was taken, which tells a busy lock from a stuck one.
    pub turns: U32,
    pub frame_size: U32,
    pub rx_frames: U32,
    pub is_zero_copy: Flag,
    /// A stack of the frames that are free for sending, so that the same few stay in the cache.
    pub free_count: U32,
    pub free: [U16; TX_FRAMES as usize],
}

#[repr(C)]
pub struct Shared {
    pub header: Header,
    pub routing: Routing,
    pub queues: [QueueState; MAX_QUEUES],
    pub lanes: [LaneState; MAX_LANES],
    pub slots: [Slot; MAX_SLOTS],
}

impl Shared {
    pub fn slots_in_use(&self) -> &[Slot] {
        self.slots
            .get(..self.header.slot_count.get() as usize)
            .unwrap_or_default()
    }
}
