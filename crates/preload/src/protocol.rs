//! What the library asks of the helper.
//!
//! Every process inherits one end of a `SOCK_SEQPACKET` pair. A request that wants an answer brings
//! a socket for it along, since processes share that end. Once all have closed it, the helper ends.

use core::ffi::CStr;

/// It holds three numbers, with colons between them: the descriptor of the inherited end, that
/// socket's `SO_COOKIE`, and the descriptor of the library's file.
pub const VARIABLE: &CStr = c"SHORTWIRE_ACCELERATE";
pub const MESSAGE_BYTES: usize = 8;

/// Where the library's descriptors go under this limit on their number, so that the program's own
/// get the numbers that they would have had.
pub fn first_private_fd(limit: u64) -> i32 {
    const HIGHEST: u64 = 4096;
    (limit / 4 * 3).min(HIGHEST) as i32
}

/// Why the library leaves a socket to the kernel for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    OneShot,
    ManyEpollSets,
    ShutDown,
    UnreadErrors,
    OwnSteering,
    OwnSeccomp,
    AsksForStamp,
    DescriptorTaken,
    StickyPacketInfo,
}

impl Refusal {
    const ALL: [Self; 9] = [
        Self::OneShot,
        Self::ManyEpollSets,
        Self::ShutDown,
        Self::UnreadErrors,
        Self::OwnSteering,
        Self::OwnSeccomp,
        Self::AsksForStamp,
        Self::DescriptorTaken,
        Self::StickyPacketInfo,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The process with this id has loaded the library. No answer.
    Loaded(u32),
    /// The answer brings the shared memory.
    Memory,
    /// It brings a UDP socket that is new or has changed. The answer is its slot's number, and
    /// brings a descriptor that is readable while any of its lanes is. Or else it is
    /// [`DECLINED`].
    Attach,
    /// It brings a UDP socket.
    Refuse(Refusal),
    /// The answer brings the lane's socket, the first socket of its queue, and the queue's frames.
    Lane(u32),
    /// A socket was closed. If an answer is wanted, it comes once the helper has checked for that.
    Closed,
    /// This process is about to end. It sends a byte on the socket for the answer once it has
    /// closed the inherited end. If it was the last, the helper closes that socket only after
    /// its report.
    Exiting,
}

pub const DECLINED: u64 = u64::MAX;

impl Request {
    pub fn encode(self) -> [u8; MESSAGE_BYTES] {
        let (kind, argument): (u64, u32) = match self {
            Self::Loaded(pid) => (1, pid),
            Self::Memory => (2, 0),
            Self::Attach => (3, 0),
            Self::Refuse(refusal) => (4, refusal as u32),
            Self::Lane(id) => (5, id),
            Self::Closed => (6, 0),
            Self::Exiting => (7, 0),
        };
        (kind << 32 | u64::from(argument)).to_ne_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let word = u64::from_ne_bytes(bytes.try_into().ok()?);
        let argument = word as u32;
        Some(match word >> 32 {
            1 => Self::Loaded(argument),
            2 => Self::Memory,
            3 => Self::Attach,
            4 => Self::Refuse(*Refusal::ALL.get(argument as usize)?),
            5 => Self::Lane(argument),
            6 => Self::Closed,
            7 => Self::Exiting,
            _ => return None,
        })
    }
}

#[cfg(test)]
#[test]
fn every_refusal_survives_the_trip() {
    for request in Refusal::ALL.map(Request::Refuse) {
        assert_eq!(Request::decode(&request.encode()), Some(request));
    }
    assert_eq!(Request::decode(b"short"), None);
}
