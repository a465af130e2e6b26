//! Checks that source addresses are ours, and that the server's replies to them come back here.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;

use shortwire_base::{Context, Error, ErrorKind, Result};
use shortwire_sys::netlink::Netlink;
use shortwire_sys::poll::PollList;
use shortwire_sys::{clock, stop::Stop};
use socket2::Socket;

use crate::{Flows, Options, sockets};

/// One address is tried first, and then groups of this size. That bounds what a stranger could get.
const GROUP: usize = 128;
const TRIES: usize = 3;
/// Long enough for a limit on a server's rate of replies to be lifted.
const LEAST_WAIT_NS: u64 = 1_000_000_000;

/// The first of `sources` that this host would not deliver to itself.
pub fn first_foreign(sources: &[IpAddr]) -> Result<Option<IpAddr>> {
    let netlink = Netlink::open().doing("open a netlink socket")?;
    let is_local = |ip: IpAddr| netlink.route(ip, None).is_ok_and(|route| route.is_local);
    Ok(sources
        .iter()
        .copied()
        .find(|&ip| ip.is_unspecified() || !is_local(ip)))
}

/// Sends a datagram from each flow, and waits for any reply.
pub struct Prober<'a> {
    pub flows: &'a Flows,
    pub options: &'a Options,
    pub stop: &'a Stop,
    /// Makes the request with this number.
    pub request: &'a dyn Fn(u64) -> Vec<u8>,
    pub sent: u64,
}

impl Prober<'_> {
    /// Fails at the first source that gets no reply.
    pub fn run(&mut self) -> Result<()> {
        let rest: Vec<usize> = (1..self.flows.count).collect();
        for group in [&[0][..]].into_iter().chain(rest.chunks(GROUP)) {
            if let Some(flow) = self.first_unanswered(group)? {
                let (target, source) = (self.flows.target, self.flows.source(flow).ip());
                let message = format!("{target} did not answer {TRIES} probes from {source}.");
                return Err(Error::new(ErrorKind::NoWayBack, message));
            }
        }
        Ok(())
    }

    fn first_unanswered(&mut self, group: &[usize]) -> Result<Option<usize>> {
        let mut waiting = Vec::new();
        for &flow in group {
            waiting.push((flow, sockets::connect(self.flows, flow, self.options)?));
        }
        for _ in 0..TRIES {
            for (_, socket) in &waiting {
                let request = (self.request)(self.sent);
                socket
                    .send(&request)
                    .map_err(|cause| self.refusal(&cause))?;
                self.sent += 1;
            }
            self.await_replies(&mut waiting)?;
        }
        Ok(waiting.first().map(|(flow, _)| *flow))
    }

    /// Takes each socket that gets a reply out of `waiting`.
    fn await_replies(&self, waiting: &mut Vec<(usize, Socket)>) -> Result<()> {
        let wait_ns = LEAST_WAIT_NS.max(self.flows.request_timeout.as_nanos() as u64);
        let end_ns = clock::now_ns() + wait_ns;
        while !waiting.is_empty()
            && let Some(left_ns) = end_ns.checked_sub(clock::now_ns())
        {
            if self.stop.is_raised() {
                return Err(Error::failed(
                    "interrupted while probing the source addresses.",
                ));
            }
            let fds = waiting.iter().map(|(_, socket)| socket.as_fd());
            let mut list = PollList::new(fds.chain([self.stop.as_fd()]));
            list.wait(Some(left_ns)).doing("wait for replies")?;
            for index in (0..waiting.len()).rev() {
                if list.take_ready(index) {
                    let (_, socket) = waiting.remove(index);
                    // An ICMP error makes a socket ready too.
                    if let Some(cause) = socket.take_error().doing("read a socket's error")? {
                        return Err(self.refusal(&cause));
                    }
                }
            }
        }
        Ok(())
    }

    fn refusal(&self, cause: &io::Error) -> Error {
        let fix = match cause.kind() {
            io::ErrorKind::ConnectionRefused => {
                "Nothing listens on that UDP port, or a firewall rejects it."
            }
            _ => "Check the address, the routes and any firewall on the way.",
        };
        Error::cannot(format_args!("probe {}", self.flows.target), cause, fix)
            .with_kind(ErrorKind::Unreachable)
    }
}
