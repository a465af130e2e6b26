//! A TCP client that opens a connection for each request. A flow is a slot for one connection at a
//! time.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;

use shortwire_base::{Context, Result};
use shortwire_sys::poll::{READABLE, WRITABLE};
use shortwire_sys::{clock, stop::Stop};

use super::backlog::Backlog;
use super::connection::Connection;
use super::framing::Framing;
use super::reader::{Outcome, Reader};
use super::{close_reason, connect_failure};
use crate::seam::{Datapath, Message, Requester, Room, Wait};
use crate::waiter::{Read, Watch};
use crate::{Flows, Options, Report, sockets};

#[derive(Default)]
struct Slot {
    connection: Option<Connection>,
    /// Holds the request until there is a connection. The buffer comes back when that ends, so the
    /// next request allocates nothing.
    request: Backlog,
    token: u64,
    /// Whether the connection has taken any bytes, which shows that its handshake succeeded.
    is_established: bool,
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
    wanted: Flows,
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
        // One connection from each source now gives a clear error for a target that takes none.
        for flow in 0..flows.sources.len().max(1) {
            sockets::describe(&sockets::connect(flows, flow, options)?, &mut report);
        }
        Ok(Self {
            slots: (0..flows.count).map(|_| Slot::default()).collect(),
            queued: Vec::with_capacity(1),
            deadlines: VecDeque::new(),
            wanted: flows.clone(),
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

    /// An error is the reason under which the request is counted.
    fn dial(&mut self, flow: usize) -> std::result::Result<(), &'static str> {
        let mut connection = Connection::open(self.wanted.target, &self.options)?;
        // Connections in TIME_WAIT would use up the source ports within a second.
        connection.reset_on_close().map_err(connect_failure)?;
        sockets::bind_source(connection.socket(), self.wanted.source(flow))
            .map_err(connect_failure)?;
        connection
            .start_connect(self.wanted.target)
            .map_err(connect_failure)?;
        self.watch
            .epoll
            .add(connection.as_fd(), flow as u64, WRITABLE)
            .map_err(connect_failure)?;

        let slot = &mut self.slots[flow];
        connection.swap_unsent(&mut slot.request);
        slot.connection = Some(connection);
        slot.is_established = false;
        slot.deadline_ns = clock::now_ns() + self.wanted.request_timeout.as_nanos() as u64;
        self.deadlines.push_back((slot.deadline_ns, flow));
        Ok(())
    }

    fn hang_up(&mut self, flow: usize) {
        let slot = &mut self.slots[flow];
        if let Some(mut connection) = slot.connection.take() {
            connection.swap_unsent(&mut slot.request);
        }
        slot.is_taken = false;
    }

    #[cold]
    fn fail_to_send(&mut self, flow: usize, reason: &'static str) {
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

    /// Writes more of the request, and says whether the connection took any of it.
    fn write(&mut self, flow: usize) -> io::Result<bool> {
        let slot = &mut self.slots[flow];
        let Some(connection) = &mut slot.connection else {
            return Ok(false);
        };
        if !connection.resume_sending()? {
            return Ok(false);
        }
        if !slot.is_established {
            slot.is_established = true;
            self.report.connections += 1;
        }
        if !connection.has_unsent() {
            self.watch
                .epoll
                .change(connection.as_fd(), flow as u64, READABLE)?;
        }
        Ok(true)
    }

    /// Drops the connections whose time is up, and returns the time that the oldest has left.
    fn expire(&mut self) -> Option<u64> {
        let now = clock::now_ns();
        while let Some(&(deadline_ns, flow)) = self.deadlines.front() {
            let slot = &self.slots[flow];
            if slot.connection.is_some() && slot.deadline_ns == deadline_ns {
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
        let mut wait = if self.newly_closed.is_empty() {
            wait.at_most(left_ns)
        } else {
            Wait::No
        };
        // Each request takes two events: the end of its handshake, and its reply. This loop goes on
        // past the first kind. Otherwise an open loop that is behind would dial faster than it
        // reads, and its own backlog would be measured as part of the round trips.
        while let Some(flow) = self.watch.next(wait).doing("wait for replies")? {
            wait = Wait::No;
            let Some(connection) = &mut self.slots[flow].connection else {
                break;
            };
            if connection.has_unsent() {
                match self.write(flow) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => self.fail_to_send(flow, connect_failure(error)),
                }
                continue;
            }
            match connection.read(&mut self.reader, flow, Read::Ready) {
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
            if let Err(reason) = self.dial(flow) {
                self.fail_to_send(flow, reason);
            }
        }
    }

    fn report(&mut self) -> Report {
        self.report.clone()
    }
}

impl Requester for DialClient {
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        let flow = self.reader.source;
        let Some(connection) = &mut self.slots[flow].connection else {
            return;
        };
        let about = Message {
            payload: &[],
            peer: self.wanted.target,
            local: self.wanted.target,
            flow,
            tos: None,
            stamp_ns: self.reader.stamp.software_ns,
        };
        let mut is_answered = false;
        let framed = connection.deliver(self.reader.bytes(), self.framing, |payload, _| {
            visit(&Message { payload, ..about });
            is_answered = true;
            false
        });
        if let Err(reason) = framed {
            visit(&Message {
                payload: connection.undelivered(),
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
        slot.request.clear();
        slot.request.push(len, token, fill);
        slot.token = token;
        slot.is_taken = true;
        self.queued.push(flow);
    }

    fn take_failures(&mut self, mut failed: impl FnMut(u64, &'static str)) {
        for (token, reason) in self.failures.drain(..) {
            failed(token, reason);
        }
    }

    fn take_closed(&mut self) -> Option<usize> {
        let flow = self.newly_closed.pop()?;
        self.slots[flow].is_taken = false;
        Some(flow)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::TcpListener;
    use std::time::Duration;

    use super::*;

    fn client_of(listener: &TcpListener) -> DialClient {
        let flows = Flows {
            reuse: crate::Reuse::Never,
            count: 8,
            ..Flows::to(listener.local_addr().unwrap(), 1, Duration::from_secs(60))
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
