//! Reads one second of each port: from the probes, and from the kernel's list of sockets.

use std::fs;
use std::sync::Arc;

use shortwire_base::{Context, Error, Result};
use shortwire_model::drops::{Cause, explain};
use shortwire_model::history::Service;
use shortwire_model::names::{StallCause, Transport};
use shortwire_model::tally::Tally;
use shortwire_sys::clock;
use shortwire_sys::namespace::{Network, has_host_pids};
use shortwire_sys::netlink::{Listener, SocketList};
use shortwire_trace::ports::{Blame, Dropped, PortProbes, Reading, Stall};

use crate::container::Container;

/// The unit of /proc/stat.
const TICK_NS: u64 = 10_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Server {
    /// It listens as before, or never has, or that can't be seen.
    #[default]
    Unchanged,
    Gone,
    /// None of its sockets was there at the last look.
    Restarted,
}

/// One port between two looks. Its times are on the monotonic clock.
#[derive(Clone, Debug, Default)]
pub struct Second {
    pub start_ns: u64,
    pub end_ns: u64,
    pub tally: Tally,
    pub drops: Vec<Dropped>,
    pub stalls: Vec<Stall>,
    /// The stalls that began and the time that they added, where no other stall covers it.
    pub stalled: Vec<(StallCause, u64, u64)>,
    pub blame: Option<Blame>,
    pub server: Server,
    pub is_listening: Option<bool>,
    /// The most that the hypervisor withheld from one CPU.
    pub stolen_ns: u64,
}

#[derive(Default)]
struct Port {
    service: Service,
    listeners: Option<Vec<Listener>>,
    has_listened: bool,
    is_reachable: bool,
    is_accelerated: bool,
    stalled_until_ns: u64,
}

impl Port {
    /// Beside a server that others can reach, a socket on loopback may be another program's, such
    /// as systemd-resolved's.
    fn own_sockets(&mut self, all: &[Listener]) -> Vec<Listener> {
        self.is_reachable |= all.iter().any(|socket| !socket.is_on_loopback);
        let is_own = |socket: &&Listener| !(self.is_reachable && socket.is_on_loopback);
        all.iter().filter(is_own).copied().collect()
    }

    fn change_of_server(&self, own: &[Listener]) -> Server {
        let is_known = |listener: &Listener| self.earlier(listener).is_some();
        if !self.has_listened || own.iter().any(is_known) {
            Server::Unchanged
        } else if own.is_empty() {
            Server::Gone
        } else {
            Server::Restarted
        }
    }

    fn earlier(&self, listener: &Listener) -> Option<&Listener> {
        let mut all = self.listeners.iter().flatten();
        all.find(|earlier| earlier.inode == listener.inode)
    }

    /// The sockets' own counters give no reason, and it is nearly always a full queue.
    fn socket_drops(&self, now: &[Listener], second: &Second) -> Option<Dropped> {
        let gain = |listener: &Listener| {
            let earlier = self.earlier(listener).map_or(0, |earlier| earlier.drops);
            u64::from(listener.drops.wrapping_sub(earlier))
        };
        let count = now.iter().map(gain).sum();
        let (cause, reason) = match self.service.transport {
            Transport::Udp => (Cause::ReceiveBuffer, "SOCKET_RCVBUFF"),
            Transport::Tcp => (Cause::AcceptQueue, "TCP_LISTEN_OVERFLOW"),
        };
        (count > 0).then(|| Dropped {
            reason: reason.into(),
            cause,
            meaning: explain(reason, None).1,
            is_request: true,
            count,
            since_ns: second.start_ns,
            last_ns: second.end_ns,
        })
    }

    /// What stops one thread often stops them all, and that is one stall.
    fn count_stalls(&mut self, second: &mut Second) {
        for stall in &second.stalls {
            let count = u64::from(stall.start_ns >= self.stalled_until_ns);
            let ns = stall
                .end_ns
                .saturating_sub(stall.start_ns.max(self.stalled_until_ns));
            self.stalled_until_ns = self.stalled_until_ns.max(stall.end_ns);
            second.stalled.push((stall.blame.cause, count, ns));
            second.tally.stalls += count;
            second.tally.stalled_ns += ns;
        }
    }

    fn complete(&mut self, second: &mut Second, reading: Reading) {
        second.drops.extend(reading.drops);
        second.stalls = reading.stalls;
        second.blame = reading.blame;
        self.count_stalls(second);
        let tally = &mut second.tally;
        tally.recorded_ns = second.end_ns - second.start_ns;
        for dropped in &second.drops {
            *tally.drops.entry(dropped.reason.clone()).or_default() += dropped.count;
        }
        let Some(messages) = reading.messages.filter(|_| !self.is_accelerated) else {
            return;
        };
        tally.probed_ns = tally.recorded_ns;
        tally.requests = messages.requests;
        tally.replies = messages.replies;
        tally.time = match messages.total.count() {
            0 => messages.wait.clone(),
            _ => messages.total,
        };
        tally.wait = messages.wait;
        tally.reply = messages.reply;
        // The request that waited longest need not have been among the samples.
        for stall in second.stalls.iter().filter(|stall| !stall.is_ongoing) {
            let part = if stall.was_in_hand {
                &mut tally.reply
            } else {
                &mut tally.wait
            };
            for times in [part, &mut tally.time] {
                if stall.duration_ns() > times.max_ns {
                    times.record(stall.duration_ns(), 1);
                }
            }
        }
    }
}

/// For each CPU. The first line has their sum.
fn stolen_so_far_ns() -> Vec<u64> {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let cpus = stat
        .lines()
        .skip(1)
        .take_while(|line| line.starts_with("cpu"));
    let ticks = cpus.filter_map(|line| line.split_whitespace().nth(8)?.parse::<u64>().ok());
    ticks.map(|ticks| TICK_NS * ticks).collect()
}

fn open_socket_list(network: &Network) -> Option<SocketList> {
    network.visit(SocketList::open).flatten().ok()
}

pub struct Collector {
    network: Arc<Network>,
    container: Container,
    sockets: Option<SocketList>,
    /// The error says why there are none.
    probes: std::result::Result<PortProbes, String>,
    ports: Vec<Port>,
    looked_ns: u64,
    stolen_ns: Vec<u64>,
}

impl Collector {
    pub fn start(network: Network, container: Container, services: &[Service]) -> Result<Self> {
        let port = |&service: &Service| Port {
            service,
            ..Port::default()
        };
        let mut collector = Self {
            sockets: open_socket_list(&network),
            probes: PortProbes::start(&network, services),
            network: Arc::new(network),
            container,
            ports: services.iter().map(port).collect(),
            looked_ns: clock::now_ns(),
            stolen_ns: stolen_so_far_ns(),
        };
        // This one only sets the counters' starting points.
        let first = collector.look()?;
        if let Err(reason) = &collector.probes
            && first.iter().any(|second| second.is_listening.is_none())
        {
            return Err(Error::failed(format!(
                "there is nothing to record: {reason}, and the kernel doesn't list these sockets."
            )));
        }
        Ok(collector)
    }

    pub fn network(&self) -> Arc<Network> {
        Arc::clone(&self.network)
    }

    pub fn sees_messages(&self) -> bool {
        self.probes.as_ref().is_ok_and(PortProbes::sees_messages)
    }

    pub fn set_accelerated(&mut self, is_accelerated: impl Fn(Service) -> bool) {
        for port in &mut self.ports {
            port.is_accelerated = is_accelerated(port.service);
        }
    }

    /// What it can't see at present.
    pub fn limits(&self) -> Vec<String> {
        let mut notes = Vec::new();
        match &self.probes {
            Err(reason) => notes.push(format!(
                "Requests, times, stalls and drops outside the sockets are not recorded, because \
                 {reason}."
            )),
            Ok(probes) if !probes.sees_messages() => {
                notes.push(
                    "Requests, times and stalls are not recorded: that needs Linux 6.3.".into(),
                );
            }
            Ok(_) if !has_host_pids() => notes.push(
                "There are no stacks, and process ids are those of the outer host, since this is \
                 a PID namespace of its own."
                    .into(),
            ),
            Ok(_) => {}
        }
        if self
            .probes
            .as_ref()
            .is_ok_and(PortProbes::has_missed_events)
        {
            let note = "At times the CPUs changed tasks too often to follow, so some stalls may \
                        name no holder.";
            notes.push(note.into());
        }
        for Port {
            service,
            listeners,
            is_accelerated,
            ..
        } in &self.ports
        {
            if listeners.is_none() {
                notes.push(format!(
                    "The kernel doesn't list the sockets of {service}, so a restart shows only by \
                     its drops."
                ));
            }
            if *is_accelerated {
                notes.push(format!(
                    "While `accelerate` takes the packets of {service} past the kernel, they are \
                     not recorded."
                ));
            }
        }
        notes
    }

    /// The ports on which nothing listens.
    pub fn closed_ports(&self) -> Vec<Service> {
        let is_closed = |port: &&Port| port.listeners.as_ref().is_some_and(Vec::is_empty);
        self.ports
            .iter()
            .filter(is_closed)
            .map(|port| port.service)
            .collect()
    }

    fn follow_container(&mut self) -> Result<()> {
        if self.closed_ports().len() == self.ports.len()
            && let Some(network) = self.container.moved(&self.network)
        {
            if let Ok(probes) = &mut self.probes {
                probes.move_to(&network).doing("move the probes")?;
            }
            self.sockets = open_socket_list(&network);
            self.network = Arc::new(network);
        }
        Ok(())
    }

    fn listeners(&self, service: Service) -> Option<Vec<Listener>> {
        let is_tcp = service.transport == Transport::Tcp;
        self.sockets.as_ref()?.listeners(is_tcp, service.port).ok()
    }

    /// The second that ends now, for each port.
    pub fn look(&mut self) -> Result<Vec<Second>> {
        self.follow_container()?;
        let all_listeners: Vec<_> = self
            .ports
            .iter()
            .map(|port| self.listeners(port.service))
            .collect();
        let end_ns = clock::now_ns();
        let readings = match &mut self.probes {
            Ok(probes) => probes.look(&all_listeners).doing("read the probes")?,
            Err(_) => vec![Reading::default(); self.ports.len()],
        };
        let stolen_before_ns = std::mem::replace(&mut self.stolen_ns, stolen_so_far_ns());
        let gains_ns = self
            .stolen_ns
            .iter()
            .zip(stolen_before_ns)
            .map(|(now, before)| now.saturating_sub(before));
        let blank = Second {
            start_ns: std::mem::replace(&mut self.looked_ns, end_ns),
            end_ns,
            stolen_ns: gains_ns.max().unwrap_or(0),
            ..Second::default()
        };

        let mut seconds = Vec::new();
        for (index, (listeners, mut reading)) in all_listeners.into_iter().zip(readings).enumerate()
        {
            let port = &mut self.ports[index];
            let mut second = blank.clone();
            if let Some(all) = listeners {
                let was_reachable = port.is_reachable;
                let own = port.own_sockets(&all);
                port.has_listened &= port.is_reachable == was_reachable;
                second.server = port.change_of_server(&own);
                second.is_listening = Some(!own.is_empty());
                let is_first = !port.has_listened && !own.is_empty();
                if let Ok(probes) = &mut self.probes
                    && (is_first || second.server == Server::Restarted)
                {
                    probes
                        .meet_server(index, &own)
                        .doing("name the server's threads")?;
                }
                // The kernel frees a SYN that finds the accept queue full as if it had been used.
                if self.probes.is_err() || port.service.transport == Transport::Tcp {
                    reading
                        .drops
                        .retain(|dropped| dropped.cause != Cause::AcceptQueue);
                    second.drops.extend(port.socket_drops(&all, &second));
                }
                port.has_listened |= !own.is_empty();
                port.listeners = Some(all);
            }
            port.complete(&mut second, reading);
            seconds.push(second);
        }
        Ok(seconds)
    }
}
