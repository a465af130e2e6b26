//! A plain blocking socket for bulk traffic. It keeps the kernel's default buffer, as a file transfer would.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use shortwire_sys::sockopt;
use socket2::{Domain, Socket, Type};

use crate::udp::may_be_icmp;
use crate::waiter::{NAP, is_transient};
use crate::{Context, Options, Result, sockets};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Bulk {
    socket: Socket,
    is_udp: bool,
}

impl Bulk {
    /// It takes the transport and the interface from `options`, and neither the priority nor the DSCP.
    pub fn connect(target: SocketAddr, options: &Options) -> Result<Self> {
        let kind = if options.framing.is_some() { Type::STREAM } else { Type::DGRAM };
        let socket =
            Socket::new(Domain::for_address(target), kind, None).doing("open a socket for bulk traffic")?;
        sockets::bind_to_interface(&socket, options)?;
        let connect = || {
            socket.set_write_timeout(Some(NAP))?;
            // With it, what our own qdisc drops is not counted as sent.
            let errors =
                if target.is_ipv4() { sockopt::V4_RECEIVE_ERRORS } else { sockopt::V6_RECEIVE_ERRORS };
            errors.set(socket.as_fd(), i32::from(options.framing.is_none()))?;
            socket.set_linger(Some(Duration::ZERO))?;
            socket.connect_timeout(&target.into(), CONNECT_TIMEOUT)
        };
        connect().map_err(|cause| sockets::connect_error(target, &cause, options))?;
        Ok(Self { socket, is_udp: kind == Type::DGRAM })
    }

    /// Sends what the kernel takes within a short wait, and says how much that was.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            // An ICMP error, as from a closed port or a smaller MTU on the way, still lets the traffic cross the link.
            Err(error)
                if is_transient(&error)
                    || error.raw_os_error() == Some(libc::ENOBUFS)
                    || (self.is_udp && may_be_icmp(&error)) =>
            {
                Ok(0)
            }
            other => other,
        }
    }
}
