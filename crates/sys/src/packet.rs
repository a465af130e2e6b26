//! An AF_PACKET socket with mapped rings. See Documentation/networking/packet_mmap.rst.
//!
//! It uses `TPACKET_V2`, since V3 holds packets back until a block fills or a timer of a
//! millisecond ends. The status word at the start of each frame says whether the kernel or we own
//! it.

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, ptr, slice};

use libc::{SOL_PACKET, tpacket2_hdr};
use socket2::{Domain, Socket, Type};

use crate::mapping::{Mapping, prefetch};
use crate::{check, filter, sockopt};

/// Where a frame to send starts: `TPACKET2_HDRLEN - sizeof(struct sockaddr_ll)`.
const TX_DATA: usize = 32;
/// More than the kernel puts before a received packet, plus its link header.
const OVERHEAD: usize = 128;
/// A group has its own hook, which doesn't heed its members' `PACKET_IGNORE_OUTGOING`. Kernels
/// before 6.2 ignore this.
const FANOUT_IGNORE_OUTGOING: u32 = 0x4000;
const DEFAULT_FANOUT_MEMBERS: usize = 256;
const RX_BYTES: usize = 4 << 20;
const TX_BYTES: usize = 2 << 20;
/// The largest page size of the architectures that we run on.
const BLOCK: usize = 1 << 16;

struct Shared {
    socket: Socket,
    rings: Mapping,
    frame_size: usize,
}

// SAFETY: the two halves use separate rings, and nothing else in here is ever written.
unsafe impl Sync for Shared {}

/// One of the two rings, and our place in it.
struct Ring {
    shared: Arc<Shared>,
    start: usize,
    bytes: usize,
    /// The offset in the ring of our next frame.
    head: usize,
}

impl Ring {
    /// The offset in the mapping of the frame `ahead` of our next one.
    #[inline]
    fn offset(&self, ahead: usize) -> usize {
        self.start + ((self.head + ahead * self.shared.frame_size) & (self.bytes - 1))
    }

    #[inline]
    fn header(&self, ahead: usize) -> *mut tpacket2_hdr {
        self.shared
            .rings
            .at(self.offset(ahead), size_of::<tpacket2_hdr>())
    }

    #[inline]
    fn status(&self, ahead: usize) -> &AtomicU32 {
        // SAFETY: the status is the header's first, aligned field, and both sides use it
        // atomically.
        unsafe { AtomicU32::from_ptr(self.header(ahead).cast()) }
    }

    #[inline]
    fn advance(&mut self, frames: usize) {
        self.head = self.offset(frames) - self.start;
    }

    #[inline]
    fn frames(&self) -> usize {
        self.bytes >> self.shared.frame_size.trailing_zeros()
    }
}

/// A received frame.
#[derive(Clone, Copy, Debug)]
pub struct Captured<'a> {
    pub bytes: &'a [u8],
    /// The outer VLAN tag, which the kernel takes out of the frame.
    pub tag: Option<[u8; 4]>,
    /// It came from this host, and its checksum was left for a device to finish.
    pub checksum_is_pending: bool,
    pub stamp_ns: u64,
}

pub struct PacketReceiver {
    ring: Ring,
    held: usize,
}

pub struct PacketSender {
    ring: Ring,
    /// The frames from the head on that wait for a flush.
    queued: Vec<QueuedFrame>,
}

#[derive(Clone, Copy)]
struct QueuedFrame {
    token: u64,
    len: usize,
}

/// Has the kernel make a ring of `bytes`. `ring` is `PACKET_RX_RING` or `PACKET_TX_RING`.
fn request_ring(
    socket: &Socket,
    ring: libc::c_int,
    bytes: usize,
    frame_size: usize,
) -> io::Result<()> {
    let request = libc::tpacket_req {
        tp_block_size: BLOCK as u32,
        tp_block_nr: (bytes / BLOCK) as u32,
        tp_frame_size: frame_size as u32,
        tp_frame_nr: (bytes / frame_size) as u32,
    };
    sockopt::set(socket.as_fd(), SOL_PACKET, ring, &request)
}

/// Which member of a group gets a packet.
pub enum Fanout {
    /// By its flow.
    Hash,
    /// By the CPU that it arrives on. Each member has one.
    Cpus(Vec<usize>),
    /// By its destination port. Each member has those from its own first to the next member's.
    Ports(Vec<u16>),
}

/// Opens a socket that takes the unfragmented UDP packets which come to `ports` on a link.
/// It receives nothing until [`PacketReceiver::bind`].
pub fn open(
    mtu: usize,
    ports: RangeInclusive<u16>,
    bypass_qdisc: bool,
) -> io::Result<(PacketReceiver, PacketSender)> {
    let socket = Socket::new(Domain::PACKET, Type::from(libc::SOCK_RAW), None)?;
    let fd = socket.as_fd();
    filter::accept_udp_ports(fd, ports)?;
    let set = |name, value: libc::c_int| sockopt::set(fd, SOL_PACKET, name, &value);
    let version = libc::tpacket_versions::TPACKET_V2;
    set(libc::PACKET_VERSION, version as libc::c_int)?;
    // With this the kernel skips a frame that it finds malformed, which is how we withdraw one.
    set(libc::PACKET_LOSS, 1)?;
    set(libc::PACKET_IGNORE_OUTGOING, 1)?;
    set(libc::PACKET_QDISC_BYPASS, bypass_qdisc.into())?;

    let frame_size = (mtu + OVERHEAD).next_power_of_two().clamp(2048, BLOCK);
    request_ring(&socket, libc::PACKET_RX_RING, RX_BYTES, frame_size)?;
    request_ring(&socket, libc::PACKET_TX_RING, TX_BYTES, frame_size)?;
    let rings = Mapping::of(fd, 0, RX_BYTES + TX_BYTES)?;
    let shared = Arc::new(Shared {
        socket,
        rings,
        frame_size,
    });
    let tx = Ring {
        shared: Arc::clone(&shared),
        start: RX_BYTES,
        bytes: TX_BYTES,
        head: 0,
    };
    let sender = PacketSender {
        queued: Vec::with_capacity(tx.frames()),
        ring: tx,
    };
    let rx = Ring {
        shared,
        start: 0,
        bytes: RX_BYTES,
        head: 0,
    };
    Ok((PacketReceiver { ring: rx, held: 0 }, sender))
}

impl PacketReceiver {
    pub fn socket(&self) -> &Socket {
        &self.ring.shared.socket
    }

    /// The longest frame that both rings hold.
    pub fn max_frame(&self) -> usize {
        self.ring.shared.frame_size - OVERHEAD + 22
    }

    pub fn bind(&self, link_index: u32) -> io::Result<()> {
        // SAFETY: all zeros is a valid sockaddr_ll.
        let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        address.sll_family = libc::AF_PACKET as u16;
        // Only a socket for all protocols learns a frame's VLAN tag.
        address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
        address.sll_ifindex = link_index as i32;
        // SAFETY: the kernel reads the given size from `address`, which outlives the call.
        check(unsafe {
            libc::bind(
                self.socket().as_raw_fd(),
                (&raw const address).cast(),
                size_of_val(&address) as _,
            )
        })
        .map(drop)
    }

    /// Joins the `group` of `members` that shares a link's packets, or starts one, and returns its
    /// id.
    pub fn share(&self, group: Option<u16>, members: usize, fanout: &Fanout) -> io::Result<u16> {
        let fd = self.socket().as_fd();
        let program = match fanout {
            Fanout::Hash => None,
            Fanout::Cpus(cpus) => Some(filter::index_of_cpu_or_hash(cpus)),
            Fanout::Ports(first_ports) => Some(filter::index_of_port(first_ports)),
        };
        let kind = if program.is_some() {
            libc::PACKET_FANOUT_CBPF
        } else {
            libc::PACKET_FANOUT_HASH
        };
        let fresh = if group.is_none() {
            libc::PACKET_FANOUT_FLAG_UNIQUEID
        } else {
            0
        };
        let joining = u32::from(group.unwrap_or(0)) | (kind | fresh | FANOUT_IGNORE_OUTGOING) << 16;
        if members <= DEFAULT_FANOUT_MEMBERS {
            sockopt::set(fd, SOL_PACKET, libc::PACKET_FANOUT, &joining)?;
        } else {
            // struct fanout_args, from Linux 5.11.
            let arguments = [joining, members as u32];
            sockopt::set(fd, SOL_PACKET, libc::PACKET_FANOUT, &arguments)?;
        }
        if let Some(program) = program {
            filter::attach(fd, SOL_PACKET, libc::PACKET_FANOUT_DATA, &program)?;
        }
        // SAFETY: any bytes are a valid integer.
        Ok(unsafe { sockopt::get(fd, SOL_PACKET, libc::PACKET_FANOUT, 0u32) }? as u16)
    }

    /// Gives the last batch back to the kernel, makes up to `most` waiting frames the next, and
    /// returns their number.
    #[inline]
    pub fn fetch(&mut self, most: usize) -> usize {
        for ahead in 0..self.held {
            self.ring
                .status(ahead)
                .store(libc::TP_STATUS_KERNEL, Ordering::Release);
        }
        self.ring.advance(self.held);

        let most = most.min(self.ring.frames());
        let mut held = 0;
        while held < most {
            if self.ring.status(held).load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                break;
            }
            let start = self.ring.header(held).cast::<u8>();
            for offset in [64, 128, 192] {
                prefetch(start.wrapping_add(offset));
            }
            held += 1;
        }
        self.held = held;
        self.held
    }

    #[inline]
    pub fn frames(&self) -> impl Iterator<Item = Captured<'_>> {
        (0..self.held).map(|ahead| {
            // SAFETY: the frame is in the mapping, and is ours until the next `fetch`, which needs
            // `&mut self`.
            let header = unsafe { self.ring.header(ahead).read() };
            let start = self.ring.offset(ahead) + usize::from(header.tp_mac);
            let len = header.tp_snaplen as usize;
            let data = self.ring.shared.rings.at::<u8>(start, len);
            // SAFETY: these bytes are part of that same frame.
            let bytes = unsafe { slice::from_raw_parts(data, len) };
            let tag = (u32::from(header.tp_vlan_tpid) << 16 | u32::from(header.tp_vlan_tci))
                .to_be_bytes();
            Captured {
                bytes,
                tag: (header.tp_status & libc::TP_STATUS_VLAN_VALID != 0).then_some(tag),
                checksum_is_pending: header.tp_status & libc::TP_STATUS_CSUMNOTREADY != 0,
                stamp_ns: u64::from(header.tp_sec) * 1_000_000_000 + u64::from(header.tp_nsec),
            }
        })
    }

    /// Packets that found the ring full since the last call.
    pub fn take_drops(&self) -> io::Result<u32> {
        let fd = self.socket().as_fd();
        // SAFETY: struct tpacket_stats is two integers, for which any bytes are valid.
        let [_packets, drops] =
            unsafe { sockopt::get(fd, SOL_PACKET, libc::PACKET_STATISTICS, [0u32; 2]) }?;
        Ok(drops)
    }
}

/// The kernel passes over frames that are longer than an MTU that has shrunk, and only its count of
/// bytes shows that.
#[inline]
fn report_skipped(
    taken: &[QueuedFrame],
    sent_bytes: usize,
    failed: &mut impl FnMut(u64, &io::Error),
) {
    let taken_bytes: usize = taken.iter().map(|frame| frame.len).sum();
    let mut missing = taken_bytes.saturating_sub(sent_bytes);
    if missing > 0 {
        let mut longest_last = taken.to_vec();
        longest_last.sort_by_key(|frame| frame.len);
        while missing > 0
            && let Some(QueuedFrame { token, len }) = longest_last.pop()
        {
            failed(token, &io::Error::from_raw_os_error(libc::EMSGSIZE));
            missing = missing.saturating_sub(len);
        }
    }
}

impl PacketSender {
    /// A frame to write the next packet in, unless the kernel has them all.
    #[inline]
    pub fn space(&mut self) -> Option<&mut [u8]> {
        let ahead = self.queued.len();
        let busy = libc::TP_STATUS_SEND_REQUEST | libc::TP_STATUS_SENDING;
        if ahead == self.ring.frames()
            || self.ring.status(ahead).load(Ordering::Acquire) & busy != 0
        {
            return None;
        }
        let len = self.ring.shared.frame_size - TX_DATA;
        let start = self.ring.offset(ahead) + TX_DATA;
        // SAFETY: the frame is in the mapping, and its status says that it is ours.
        Some(unsafe { slice::from_raw_parts_mut(self.ring.shared.rings.at(start, len), len) })
    }

    #[inline]
    fn set_len(&mut self, ahead: usize, len: u32) {
        // SAFETY: the header is in the mapping, and the kernel reads it only during our own call to
        // send.
        unsafe { (&raw mut (*self.ring.header(ahead)).tp_len).write(len) };
    }

    /// Queues the first `len` bytes of the last [`Self::space`], which must have given a frame.
    #[inline]
    pub fn commit(&mut self, len: usize, token: u64) {
        self.set_len(self.queued.len(), len as u32);
        self.ring
            .status(self.queued.len())
            .store(libc::TP_STATUS_SEND_REQUEST, Ordering::Release);
        self.queued.push(QueuedFrame { token, len });
    }

    /// Has the kernel send the frames that wait, and returns the bytes that it sent.
    #[inline]
    fn kick(&self) -> io::Result<isize> {
        let fd = self.ring.shared.socket.as_raw_fd();
        // SAFETY: no buffer is passed.
        check(unsafe { libc::send(fd, ptr::null(), 0, libc::MSG_DONTWAIT) })
    }

    /// Sends what is queued. Each frame either leaves, or has its token and error passed to
    /// `failed`.
    #[inline]
    pub fn flush(&mut self, mut failed: impl FnMut(u64, &io::Error)) {
        let count = self.queued.len();
        let mut taken = 0;
        let mut withdrawn = None;
        while taken < count {
            let result = self.kick();
            let waits = |ahead: usize| {
                self.ring.status(ahead).load(Ordering::Acquire) & libc::TP_STATUS_SEND_REQUEST != 0
            };
            let before = taken;
            taken = if waits(count - 1) {
                (taken..count).find(|&ahead| waits(ahead)).unwrap_or(count)
            } else {
                count
            };
            if let Ok(bytes) = result {
                report_skipped(&self.queued[before..taken], bytes as usize, &mut failed);
            }
            match result {
                _ if taken == count => {}
                Ok(_) if taken > before => {}
                // The kernel stops at a frame that was dropped, and would try it again
                // (`tpacket_snd`).
                Err(error)
                    if error.raw_os_error() == Some(libc::ENOBUFS) && withdrawn != Some(taken) =>
                {
                    failed(self.queued[taken].token, &error);
                    // Withdraw the frame by emptying it. The kernel skips an empty frame in silence
                    // (`dev_validate_header`), but would log one that is too long.
                    self.set_len(taken, 0);
                    self.queued[taken].len = 0;
                    withdrawn = Some(taken);
                }
                // The kernel makes no progress, so we take the remaining frames back. Its position
                // in the ring stays equal to ours.
                result => {
                    let error = result
                        .err()
                        .unwrap_or_else(|| io::Error::from_raw_os_error(libc::EAGAIN));
                    for ahead in taken..count {
                        self.ring
                            .status(ahead)
                            .store(libc::TP_STATUS_AVAILABLE, Ordering::Release);
                        if withdrawn != Some(ahead) {
                            failed(self.queued[ahead].token, &error);
                        }
                    }
                    break;
                }
            }
        }
        self.ring.advance(taken);
        self.queued.clear();
    }
}
