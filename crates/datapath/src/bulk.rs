//! A plain blocking socket for bulk traffic. It keeps the kernel's default buffer, as a file
//! transfer would.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use shortwire_base::{Context, Result};
use shortwire_sys::sockopt;
use socket2::{Domain, Socket, Type};

use crate::udp::{drain_queue, may_be_icmp};
use crate::waiter::is_transient;
use crate::{Options, Report, sockets};

/// A write that is held up returns this soon, so that the sender sees a request to stop.
const WRITE_TIMEOUT: Duration = Duration::from_millis(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A little over the kernel's three tries at a neighbour.
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_millis(3500);

pub struct Bulk {
    socket: Socket,
    is_udp: bool,
}

impl Bulk {
    /// It takes the transport and the interface from `options`, and neither the priority nor the
    /// DSCP.
    pub fn connect(target: SocketAddr, options: &Options) -> Result<Self> {
        let kind = sockets::socket_type(options);
        let socket = Socket::new(Domain::for_address(target), kind, None)
            .doing("open a socket for bulk traffic")?;
        sockets::bind_to_interface(&socket, options)?;
        let bulk = Self {
            socket,
            is_udp: kind == Type::DGRAM,
        };
        bulk.reach(target).map_err(|cause| {
            sockets::connect_error(Ipv4Addr::UNSPECIFIED.into(), target, &cause, options)
        })?;
        Ok(bulk)
    }

    fn reach(&self, target: SocketAddr) -> io::Result<()> {
        self.socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        // With this option, what our own qdisc drops is not counted as sent.
        let receive_errors = if target.is_ipv4() {
            sockopt::V4_RECEIVE_ERRORS
        } else {
            sockopt::V6_RECEIVE_ERRORS
        };
        receive_errors.set(self.socket.as_fd(), i32::from(self.is_udp))?;
        self.socket.set_linger(Some(Duration::ZERO))?;
        self.socket
            .connect_timeout(&target.into(), CONNECT_TIMEOUT)?;
        if self.is_udp {
            self.await_neighbour()?;
        }
        Ok(())
    }

    /// While ARP goes unanswered the kernel takes datagrams and drops them, so a short run would
    /// count them as sent.
    fn await_neighbour(&self) -> io::Result<()> {
        self.send(&[])?;
        let began = Instant::now();
        while sockopt::unsent_bytes(self.socket.as_fd())? > 0 && began.elapsed() < NEIGHBOUR_TIMEOUT
        {
            thread::sleep(Duration::from_millis(1));
        }
        self.send(&[])?;
        Ok(())
    }

    /// Whether ICMP has said that the target can't be reached. A closed port, a firewall's refusal
    /// or a smaller MTU on the way still lets the traffic cross the link. `None` if it has said
    /// nothing.
    fn is_unreachable(&self) -> Option<bool> {
        let mut report = Report::default();
        if !drain_queue(self.socket.as_fd(), &mut report) {
            return None;
        }
        Some(report.icmp.get("host_unreachable") + report.icmp.get("network_unreachable") > 0)
    }

    /// Sends what the kernel takes within a short wait, and says how much that was.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut is_retry = false;
        loop {
            let error = match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
                Ok(sent) => return Ok(sent),
                Err(error) => error,
            };
            if is_transient(&error) || error.raw_os_error() == Some(libc::ENOBUFS) {
                return Ok(0);
            }
            if !self.is_udp || !may_be_icmp(&error) {
                return Err(error);
            }
            match self.is_unreachable() {
                Some(false) => return Ok(0),
                // The error may belong to an ICMP message that we read a moment ago. If it is this
                // host's own, the second try fails too.
                None if !is_retry => is_retry = true,
                _ => return Err(error),
            }
        }
    }
}
