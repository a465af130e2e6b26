//! Giving the kernel the datagrams that were left in a lane, so that their socket still gets them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use shortwire_frame::{Address, Datagram, Frame, Marks, Message, Template, Visitor};
use shortwire_preload::map_shared;
use shortwire_preload::routing::Routing;
use shortwire_preload::shared::Shared;
use shortwire_sys::{handover, sockopt};
use socket2::{Domain, Socket, Type};

use crate::demux::Candidate;
use crate::lanes::os_error;

const ETHERNET_HEADER: usize = 14;
const ROOM_FOR_HEADERS: usize = 128;

/// Raw sockets, whose packets to our own addresses come back by the loopback interface.
pub struct HandBack {
    v4: Socket,
    v6: Option<Socket>,
    takes_unfinished_checksums: bool,
    /// On that way the kernel checks no source, so we do.
    pub routing: &'static Routing,
}

/// The program can write to its frames, so it must not get to choose where we send them.
#[derive(Clone, Copy)]
pub struct Allowed<'a> {
    /// Those of this host.
    pub addresses: &'a [IpAddr],
    pub socket: Candidate,
}

#[derive(Clone, Copy)]
pub enum Handed {
    Back,
    /// The kernel would have dropped it.
    Bad,
    Lost,
}

struct Resending<'a> {
    sockets: &'a HandBack,
    allowed: Allowed<'a>,
    outcome: &'a mut Handed,
}

impl Visitor for Resending<'_> {
    fn visit<A: Address>(self, datagram: Datagram<'_, A>) -> Result<(), &'static str> {
        let Allowed { addresses, socket } = self.allowed;
        let message = datagram.message(false);
        let local = message.local;
        let is_its_own = local.port() == socket.local.port()
            && socket.takes(local.ip())
            && addresses.contains(&local.ip());
        *self.outcome = if self.sockets.routing.is_martian(message.peer.ip()) {
            Handed::Bad
        } else if is_its_own && self.sockets.inject(&message, datagram.marks()).is_ok() {
            Handed::Back
        } else {
            Handed::Lost
        };
        Ok(())
    }
}

impl HandBack {
    pub fn open(link_index: u32, takes_unfinished_checksums: bool) -> io::Result<Self> {
        let raw = |domain| {
            Socket::new(
                domain,
                Type::RAW.nonblocking(),
                Some(libc::IPPROTO_RAW.into()),
            )
        };
        let v4 = raw(Domain::IPV4)?;
        sockopt::set_v4_multicast_link(v4.as_fd(), link_index)?;
        let v6 = raw(Domain::IPV6).ok();
        if let Some(v6) = &v6 {
            v6.set_multicast_if_v6(link_index)?;
        }
        let memory = handover::memory(c"shortwire-routes", size_of::<Shared>())?;
        let routing = &map_shared(memory.as_raw_fd()).map_err(os_error)?.routing;
        Ok(Self {
            v4,
            v6,
            takes_unfinished_checksums,
            routing,
        })
    }

    fn inject(&self, message: &Message<'_>, mut marks: Marks) -> io::Result<()> {
        let Message {
            payload,
            peer,
            local,
            ..
        } = *message;
        // With no hops left, a packet for a group stays on this host.
        if local.ip().is_multicast() {
            marks.ttl = 0;
        }
        let template = Template::new([0; 6], [0; 6], peer.ip(), local).with_marks(marks);
        let mut frame = vec![0; payload.len() + ROOM_FOR_HEADERS];
        let len = template.request(&mut frame, peer.port(), payload.len(), |room| {
            room.copy_from_slice(payload)
        });
        let socket = if local.is_ipv4() {
            &self.v4
        } else {
            self.v6.as_ref().ok_or(io::ErrorKind::Unsupported)?
        };
        socket.send_to(
            &frame[ETHERNET_HEADER..len],
            &SocketAddr::new(local.ip(), 0).into(),
        )?;
        Ok(())
    }

    pub fn send(&self, frame: &[u8], allowed: Allowed<'_>) -> Handed {
        // A copy, which can't change between the check and the sending.
        let copy = frame.to_vec();
        let frame = Frame {
            may_be_unfinished: self.takes_unfinished_checksums,
            ..Frame::new(&copy)
        };
        let mut outcome = Handed::Bad;
        let parsed = frame.parse(Resending {
            sockets: self,
            allowed,
            outcome: &mut outcome,
        });
        parsed.map_or(Handed::Bad, |()| outcome)
    }
}
