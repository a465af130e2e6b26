//! A TCP client that opens a connection for each request. A flow is a slot for one connection at a
//! time.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use shortwire_base::{Context, Result};
use shortwire_sys::message::send_bytes;
use shortwire_sys::poll::{READABLE, WRITABLE};
use shortwire_sys::{clock, stop::Stop};
use socket2::Socket;

use super::framing::{Framing, Inbox};
use super::reader::{Outcome, Reader};
use super::{close_reason, connect_failure};
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::waiter::{Read, Watch, is_transient};
use crate::{Flows, Options, Report, sockets};

#[derive(Default)]
struct Slot {
    socket: Option<Socket>,
    request: Vec<u8>,
    written: usize,
    token: u64,
    inbox: Inbox,
    deadline_ns: u64,
    /// It stays set after a failure until the caller has heard of that, so that no later request
    /// takes the blame.
    is_taken: bool,
}

pub struct DialClient {
    slots: Vec<Slot>,
    queued: Vec<usize>,
    /// The deadline and slot of each connection, oldest first. Those that have ended are skipped.
    deadlines: VecDeque<(u64, usize)>,
    lifetime_ns: u64,
    target: SocketAddr,
    framing: Framing,
    options: Options,
    watch: Watch,
    reader: Reader,
    failures: Vec<(u64, &'static str)>,
    newly_closed: Vec<usize>,
    report: Report,
}

impl DialClient {
    pub fn open(flows: &Flows, framing: Framing, options: &Options, stop: &Stop) -> Result<Self> {
        let mut report = Report {
            io: options.io,
            ..Report::default()
        };
        // One connection now gives a clear error for a target that takes none.
        sockets::describe(&sockets::connect(flows, 0, options)?, &mut report);
        Ok(Self {
            slots: (0..flows.count).map(|_| Slot::default()).collect(),
            queued: Vec::with_capacity(1),
            deadlines: VecDeque::new(),
            lifetime_ns: flows.connection_lifetime.unwrap_or_default().as_nanos() as u64,
            target: flows.target,
            framing,
            options: options.clone(),
            watch: Watch::new(options, stop).doing("watch the connections")?,
            reader: Reader::new(options.timestamps),
            failures: Vec::new(),
            newly_closed: Vec::new(),
            report: Report {
                incoming_cpu: None,
                ..report
            },
        })
    }

    fn dial(&mut self, flow: usize) -> io::Result<()> {
        let socket = sockets::open(self.target, &self.options).map_err(|error| {
            io::Error::from_raw_os_error(error.os_error.unwrap_or(libc::EINVAL))
        })?;
        // Closing with a reset leaves no TIME_WAIT, which would use up the source ports within a
        // second.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_nonblocking(true)?;
        match socket.connect(&self.target.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        self.watch
            .epoll
            .add(socket.as_fd(), flow as u64, WRITABLE)?;
        let slot = &mut self.slots[flow];
        (slot.socket, slot.deadline_ns) = (Some(socket), clock::now_ns() + self.lifetime_ns);
        self.deadlines.push_back((slot.deadline_ns, flow));
        Ok(())
    }

    fn hang_up(&mut self, flow: usize) {
        let slot = &mut self.slots[flow];
        (slot.socket, slot.inbox, slot.is_taken) = (None, Inbox::default(), false);
    }

    #[cold]
    fn fail_to_send(&mut self, flow: usize, error: &io::Error) {
        let reason = connect_failure(error);
        self.report.send_failures.add(reason, 1);
        self.failures.push((self.slots[flow].token, reason));
        self.hang_up(flow);
    }

    #[cold]
    fn lose(&mut self, flow: usize, reason: &'static str) {
        self.hang_up(flow);
        self.slots[flow].is_taken = true;
        self.report.closed.add(reason, 1);
        self.newly_closed.push(flow);
    }

    fn write(&mut self, flow: usize) -> io::Result<()> {
        let Slot {
            socket: Some(socket),
            request,
            written,
            ..
        } = &mut self.slots[flow]
        else {
            return Ok(());
        };
        let taken = send_bytes(socket.as_fd(), &request[*written..])?;
        self.report.connections += u64::from(*written == 0);
        *written += taken;
        if *written == request.len() {
            self.watch
                .epoll
                .change(socket.as_fd(), flow as u64, READABLE)
        } else {
            Ok(())
        }
    }

    /// Drops the connections whose time is up, and returns the time that the oldest has left.
    fn expire(&mut self) -> Option<u64> {
        let now = clock::now_ns();
        while let Some(&(deadline_ns, flow)) = self.deadlines.front() {
            if self.slots[flow].socket.is_some() && self.slots[flow].deadline_ns == deadline_ns {
                if deadline_ns > now {
                    return Some(deadline_ns - now);
                }
                self.lose(flow, "timed_out");
            }
            self.deadlines.pop_front();
        }
        None
    }
}

impl Datapath for DialClient {
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        let left_ns = self.expire();
        let mut wait = match self.newly_closed.is_empty() {
            true => wait
                .timeout_ns()
                .into_iter()
                .chain(left_ns)
                .min()
                .map_or(Wait::Forever, Wait::For),
            false => Wait::No,
        };
        // Each request takes two events. If a finished handshake counted as the caller's batch, an
        // open loop that is behind would dial faster than it reads, and its own backlog
        // would go into the round trips.
        while let Some(flow) = self.watch.next(wait).doing("wait for replies")? {
            wait = Wait::No;
            let slot = &self.slots[flow];
            let Some(socket) = &slot.socket else { break };
            if slot.written < slot.request.len() {
                match self.write(flow) {
                    Ok(()) => {}
                    Err(error) if is_transient(&error) => break,
                    Err(error) => self.fail_to_send(flow, &error),
                }
                continue;
            }
            match self.reader.read(flow, socket.as_fd(), Read::Ready) {
                Ok(Outcome::Bytes) => return Ok(true),
                Ok(Outcome::Nothing) => break,
                Ok(Outcome::End) => self.lose(flow, "by_peer"),
                Err(error) => self.lose(flow, close_reason(&error)),
            }
        }
        Ok(false)
    }

    fn flush(&mut self) {
        while let Some(flow) = self.queued.pop() {
            if let Err(error) = self.dial(flow) {
                self.fail_to_send(flow, &error);
            }
        }
    }

    fn report(&mut self) -> Report {
        self.report.clone()
    }
}

impl Requester for DialClient {
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        let (flow, stamp_ns) = (self.reader.source, self.reader.stamp.software_ns);
        let about = Message {
            payload: &[],
            peer: self.target,
            local: self.target,
            flow,
            tos: None,
            stamp_ns,
        };
        let (inbox, mut is_answered) = (&mut self.slots[flow].inbox, false);
        let framed = inbox.deliver(self.reader.bytes(), self.framing, |payload| {
            visit(&Message { payload, ..about });
            is_answered = true;
            false
        });
        if let Err(reason) = framed {
            visit(&Message {
                payload: inbox.bytes(),
                ..about
            });
            self.lose(flow, reason);
        } else if is_answered {
            self.hang_up(flow);
        }
    }

    /// Each request gets its own send time, since connecting takes a while.
    fn batch(&self) -> usize {
        1
    }

    fn room(&self, flow: usize) -> Room {
        if self.slots[flow].is_taken {
            Room::Full
        } else {
            Room::Yes
        }
    }

    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        let slot = &mut self.slots[flow];
        slot.request.resize(len, 0);
        fill(&mut slot.request);
        (slot.written, slot.token, slot.is_taken) = (0, token, true);
        self.queued.push(flow);
    }

    fn take_failures(&mut self, mut failed: impl FnMut(u64, &'static str)) {
        self.failures
            .drain(..)
            .for_each(|(token, reason)| failed(token, reason));
    }

    fn take_closed(&mut self) -> Option<usize> {
        self.newly_closed
            .pop()
            .inspect(|&flow| self.slots[flow].is_taken = false)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::TcpListener;

    use super::*;

    fn client_of(listener: &TcpListener) -> DialClient {
        let flows = Flows {
            connection_lifetime: Some(Duration::from_secs(60)),
            count: 8,
            target: listener.local_addr().unwrap(),
            first_port: None,
            largest_message: 1,
            connect_timeout: Duration::from_secs(60),
            are_busy: false,
            most_in_flight: None,
        };
        let options = Options {
            framing: Some(Framing::Any),
            ..Options::default()
        };
        DialClient::open(&flows, Framing::Any, &options, &Stop::new().unwrap()).unwrap()
    }

    #[test]
    fn an_interface_that_has_gone_is_no_lack_of_sockets() {
        let mut client = client_of(&TcpListener::bind("127.0.0.1:0").unwrap());
        client.options.interface = Some("gone0".into());
        client.queue(0, 0, 1, |_| {});
        client.flush();
        assert!(matches!(client.failures[..], [(0, reason)] if reason != "no_free_socket"));
    }

    #[test]
    fn one_receive_sends_on_every_finished_handshake() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = client_of(&listener);
        for flow in 0..8 {
            client.queue(flow, flow as u64, 1, |out| out[0] = 7);
            client.flush();
        }
        let accepted: Vec<_> = listener.incoming().take(9).collect();
        assert!(!client.receive(Wait::No).unwrap());
        assert_eq!(client.report().connections, 8);
        let mut request = [0];
        accepted[8]
            .as_ref()
            .unwrap()
            .read_exact(&mut request)
            .unwrap();
        assert_eq!(request, [7]);
    }
}
