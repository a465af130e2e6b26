//! What `accelerate` diverts packets with: the program of bpf/divert.c, and AF_XDP sockets whose
//! rings are mapped by other processes.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::SOL_XDP;
use socket2::{Domain, Socket, Type};

use crate::bpf::syscall::Kind;
use crate::bpf::{Aligned, Object};
use crate::mapping::Mapping;
use crate::xdp::Program;
use crate::xsk::{self, Binding};
use crate::{as_v6, handover, sockopt};

static DIVERT: &Aligned<[u8]> = &Aligned(*include_bytes!("../bpf/divert.o"));

/// The lanes that one [`Target`] can have.
pub const MAX_TARGET_LANES: usize = 256;

/// Which packets a [`Target`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub local: IpAddr,
    pub port: u16,
    /// Such a key counts only if the one without a peer says [`Target::has_peers`].
    pub peer: Option<SocketAddr>,
}

/// Lane `i` is on queue `i % queues`. With no lanes, the kernel gets the packets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub lanes: Vec<u16>,
    pub wants_stamps: bool,
    pub has_peers: bool,
}

impl Key {
    fn encode(&self) -> Vec<u8> {
        let peer = self.peer.map_or([0; 16], |peer| as_v6(peer.ip()));
        let peer_port = self.peer.map_or(0, |peer| peer.port());
        let ports = [self.port, peer_port].map(u16::to_be_bytes);
        [&as_v6(self.local), &peer, ports.as_flattened()].concat()
    }
}

impl Target {
    fn encode(&self) -> Vec<u8> {
        let flags = u16::from(self.wants_stamps) | u16::from(self.has_peers) << 1;
        let mut words = vec![self.lanes.len() as u16, flags];
        words.extend(&self.lanes);
        words.resize(2 + MAX_TARGET_LANES, 0);
        words.into_iter().flat_map(u16::to_ne_bytes).collect()
    }
}

impl Program {
    /// An IP packet above `longest_packet` bytes is left to the kernel.
    pub fn divert(
        mac: [u8; 6],
        queues: u32,
        longest_packet: u32,
        max_lanes: u32,
    ) -> io::Result<Self> {
        let settings = [
            &queues.to_ne_bytes()[..],
            &longest_packet.to_ne_bytes(),
            &mac,
            &[0; 2],
        ]
        .concat();
        let object = Object::open(DIVERT, &settings, &[("lanes", max_lanes)])?;
        Ok(Self {
            fd: object.load("divert", Kind::Xdp)?,
            maps: object.maps,
        })
    }

    /// For [`Self::divert`], like the three that follow.
    pub fn set_lane(&self, id: u16, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.maps["lanes"].set(
            &u32::from(id).to_ne_bytes(),
            &socket.as_raw_fd().to_ne_bytes(),
        )
    }

    /// Past this time on the coarse monotonic clock, the kernel gets every packet.
    pub fn set_lease(&self, until_ns: u64) -> io::Result<()> {
        self.maps["lease"].set(&[0; 4], &until_ns.to_ne_bytes())
    }

    pub fn set_target(&self, key: &Key, target: &Target) -> io::Result<()> {
        self.maps["targets"].set(&key.encode(), &target.encode())
    }

    pub fn remove_target(&self, key: &Key) -> io::Result<()> {
        self.maps["targets"].remove(&key.encode())
    }
}

fn open() -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_XDP), Type::from(libc::SOCK_RAW), None)
}

/// The frames of one device queue, and the socket that registered them. It gets no packet itself.
pub struct QueueFrames {
    pub socket: OwnedFd,
    pub file: OwnedFd,
    binding: Binding,
}

impl QueueFrames {
    /// `prepare` gets the socket and the file before the socket is bound, since a zero-copy driver
    /// takes frames from the fill ring at once.
    pub fn bind(
        binding: Binding,
        prepare: impl FnOnce(BorrowedFd<'_>, BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<Self> {
        let tx_frames = binding.tx_frames;
        let len = (tx_frames + binding.rx_frames) as usize * binding.frame_size;
        let file = handover::memory(c"shortwire-frames", len)?;
        let socket = open()?;
        let fd = socket.as_fd();
        xsk::register_frames(fd, &Mapping::of(file.as_fd(), 0, len)?, binding.frame_size)?;
        sockopt::set(fd, SOL_XDP, libc::XDP_UMEM_FILL_RING, &binding.rx_frames)?;
        sockopt::set(fd, SOL_XDP, libc::XDP_UMEM_COMPLETION_RING, &tx_frames)?;
        // A socket can't be bound without a ring of its own.
        sockopt::set(fd, SOL_XDP, libc::XDP_RX_RING, &1u32)?;
        prepare(fd, file.as_fd())?;
        xsk::bind_to_queue(fd, binding)?;
        Ok(Self {
            socket: socket.into(),
            file,
            binding,
        })
    }

    /// Another socket on the same queue and frames, with rings of its own to receive and send.
    pub fn open_lane(&self, rx_ring: u32) -> io::Result<OwnedFd> {
        let socket = open()?;
        let fd = socket.as_fd();
        sockopt::set(fd, SOL_XDP, libc::XDP_RX_RING, &rx_ring)?;
        sockopt::set(fd, SOL_XDP, libc::XDP_TX_RING, &self.binding.tx_frames)?;
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: libc::XDP_SHARED_UMEM,
            sxdp_ifindex: self.binding.link_index,
            sxdp_queue_id: self.binding.queue,
            sxdp_shared_umem_fd: self.socket.as_raw_fd() as u32,
        };
        xsk::bind_address(fd, &address)?;
        Ok(socket.into())
    }
}

/// The packets that found a lane's ring full, or its queue without a free frame.
pub fn lane_drops(lane: BorrowedFd<'_>) -> io::Result<u64> {
    let statistics = xsk::statistics(lane)?;
    Ok(statistics.rx_dropped + statistics.rx_ring_full)
}
