//! The datapaths on kernel UDP sockets: `socket`, `mmsg` and `io-uring`.
//! `socket` is `mmsg` with batches of one and no offloads.

mod client;
mod errors;
mod peer_socket;
mod server;
mod transmit;
mod uring;

use std::io;
use std::os::fd::AsFd;

use shortwire_base::Result;
use shortwire_sys::message::{Incoming, Receiver};
use shortwire_sys::sockopt;
use socket2::Socket;

pub use client::UdpClient;
pub use errors::{drain_queue, may_be_icmp, send_failure};
pub use server::{Listener, Sharing, UdpServer};
pub use uring::Uring;

use crate::waiter::{Read, is_transient};
use crate::{Flows, Io, Options, Report, echo_loop, sockets};

/// The batch size of `options.io`.
fn batch(options: &Options) -> usize {
    if options.io == Io::Socket {
        1
    } else {
        options.batch
    }
}

/// Records which of the wanted offloads are available, and turns GRO on unless that is `deferred`.
fn enable_offloads(socket: &Socket, options: &Options, deferred: bool, report: &mut Report) {
    let batched = batch(options) > 1;
    report.gro = batched
        && options.gro
        && sockopt::UDP_GRO
            .set(socket.as_fd(), i32::from(!deferred))
            .is_ok();
    report.gso = batched && options.gso && sockopt::UDP_SEGMENT.get(socket.as_fd()).is_ok();
}

/// Opens a connected socket for each flow.
fn connect_all(flows: &Flows, options: &Options) -> Result<(Vec<Socket>, Report)> {
    let mut report = Report {
        io: options.io,
        ..Report::default()
    };
    let sockets: Vec<Socket> = (0..flows.count)
        .map(|flow| sockets::connect(flows, flow, options))
        .collect::<Result<_>>()?;
    for socket in &sockets {
        enable_offloads(socket, options, false, &mut report);
    }
    Ok((sockets, report))
}

/// Receives one message or `many`, and returns how many came.
#[inline]
fn receive(
    receiver: &mut Receiver,
    socket: &Socket,
    read: Read,
    many: bool,
    report: &mut Report,
) -> io::Result<usize> {
    let fd = socket.as_fd();
    let block = read == Read::Block;
    let mut attempt = || {
        if many {
            receiver.receive_many(fd, block)
        } else {
            receiver.receive_one(fd, block)
        }
    };
    let mut result = attempt();
    for _ in 1..read.tries() {
        if !many && result.as_ref().is_err_and(is_transient) {
            result = attempt();
        }
    }
    match result {
        Ok(count) => Ok(count),
        Err(error) if is_transient(&error) && read != Read::Ready => Ok(0),
        // A socket that was ready without data has entries in its error queue, and stays ready
        // until they are read.
        Err(error) if is_transient(&error) || errors::may_be_icmp(&error) => {
            errors::drain_queue(fd, report);
            Ok(0)
        }
        Err(error) => Err(error),
    }
}

/// Visits the datagrams of a message: one, or those of a GRO train.
#[inline]
fn for_each_datagram<'a>(incoming: &Incoming<'a>, mut visit: impl FnMut(&'a [u8])) {
    let segment = match incoming.ancillary.segment {
        None | Some(0) => usize::MAX,
        Some(size) => size,
    };
    let mut rest = incoming.bytes;
    loop {
        let (datagram, later) = rest.split_at(segment.min(rest.len()));
        visit(datagram);
        rest = later;
        if rest.is_empty() {
            return;
        }
    }
}

/// Whether a message is an echo server's reply, and so is dropped. Its TTL is known only where that
/// is wanted.
#[inline]
fn drops_echo(incoming: &Incoming<'_>, report: &mut Report) -> bool {
    let is_echo = incoming.ancillary.ttl.is_some_and(echo_loop::is_reply);
    if is_echo {
        for_each_datagram(incoming, |_| {
            report.receive_drops.add(echo_loop::FROM_ECHO_SERVER, 1)
        });
    }
    is_echo
}

/// Follows a socket's 32-bit count of drops.
#[derive(Clone, Copy, Default)]
struct DropCounter {
    last: u32,
}

impl DropCounter {
    fn sample(&mut self, socket: &Socket, report: &mut Report) {
        if let Ok(now) = sockopt::drops(socket.as_fd()) {
            report
                .receive_drops
                .add("socket_buffer_full", now.wrapping_sub(self.last).into());
            self.last = now;
        }
    }
}
