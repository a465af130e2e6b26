//! A plain blocking socket for bulk traffic. It keeps the kernel's default buffer, as a file
//! transfer would.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use shortwire_base::{Context, Result};
use shortwire_sys::sockopt;
use socket2::{Domain, Socket, Type};

use crate::udp::{drain_queue, may_be_icmp};
use crate::waiter::{NAP, is_transient};
use crate::{Options, Report, sockets};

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
        let kind = if options.framing.is_some() {
            Type::STREAM
        } else {
            Type::DGRAM
        };
        let socket = Socket::new(Domain::for_address(target), kind, None)
            .doing("open a socket for bulk traffic")?;
        sockets::bind_to_interface(&socket, options)?;
        let connect = || {
            socket.set_write_timeout(Some(NAP))?;
            // With it, what our own qdisc drops is not counted as sent.
            let errors = if target.is_ipv4() {
                sockopt::V4_RECEIVE_ERRORS
            } else {
                sockopt::V6_RECEIVE_ERRORS
            };
            errors.set(socket.as_fd(), i32::from(options.framing.is_none()))?;
            socket.set_linger(Some(Duration::ZERO))?;
            socket.connect_timeout(&target.into(), CONNECT_TIMEOUT)
        };
        let bulk = connect().map(|()| Self {
            socket,
            is_udp: kind == Type::DGRAM,
        });
        bulk.and_then(Self::await_neighbour)
            .map_err(|cause| sockets::connect_error(target, &cause, options))
    }

    /// While ARP goes unanswered the kernel takes datagrams and drops them, so a short run would
    /// count them as sent.
    fn await_neighbour(self) -> io::Result<Self> {
        if self.is_udp {
            self.send(&[])?;
            let began = Instant::now();
            while sockopt::unsent_bytes(self.socket.as_fd())? > 0
                && began.elapsed() < NEIGHBOUR_TIMEOUT
            {
                thread::sleep(Duration::from_millis(1));
            }
            self.send(&[])?;
        }
        Ok(self)
    }

    /// Whether ICMP has said that the target can't be reached. A closed port, a firewall's refusal
    /// or a smaller MTU on the way still lets the traffic cross the link. `None` if it has said
    /// nothing.
    fn is_unreachable(&self) -> Option<bool> {
        let mut report = Report::default();
        drain_queue(self.socket.as_fd(), &mut report).then(|| {
            report.icmp.get("host_unreachable") + report.icmp.get("network_unreachable") > 0
        })
    }

    /// Sends what the kernel takes within a short wait, and says how much that was.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut is_retry = false;
        loop {
            return match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
                Err(error)
                    if is_transient(&error) || error.raw_os_error() == Some(libc::ENOBUFS) =>
                {
                    Ok(0)
                }
                Err(error) if self.is_udp && may_be_icmp(&error) => match self.is_unreachable() {
                    Some(false) => Ok(0),
                    // The error may be that of a message which we read a moment ago. One of this
                    // host's own repeats.
                    None if !std::mem::replace(&mut is_retry, true) => continue,
                    _ => Err(error),
                },
                other => other,
            };
        }
    }
}
