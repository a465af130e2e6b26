//! Opening a client's workers on `af-packet` or `af-xdp`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use shortwire_base::parameter::{IO, WORKERS};
use shortwire_base::{Context, Error, Result};
use shortwire_frame::{Marks, Template};
use shortwire_sys::packet::Fanout;
use shortwire_sys::{clock, stop::Stop};

use super::af_xdp::{QueueId, Shared};
use super::client::{Directory, Read, Sender};
use super::handover::Handover;
use super::nic::Nic;
use super::open::redirect;
use super::placement::{self, Candidate};
use super::port::Ports;
use super::wire::{Failures, Outlet, Wire};
use super::{FrameClient, PacketWire, XdpWire};
use crate::open::{AnyRequester, ClientOpener, Clients, Load};
use crate::seam::{Message, Wait};
use crate::{Io, Options};

/// The most time spent waiting for probes that get no reply, unless one timeout is more.
const PROBE_PATIENCE_NS: u64 = 3_000_000_000;
const MOST_PORTS: usize = 60_000;

/// What all frames of a run have in common.
struct Route {
    name: String,
    macs: [[u8; 6]; 2],
    target: SocketAddr,
    sources: Vec<IpAddr>,
    marks: Marks,
    io: Io,
    largest_message: usize,
}

impl Route {
    fn sender(&self, source: IpAddr, port: u16) -> Sender {
        let [own, next_hop] = self.macs;
        Sender {
            address: SocketAddr::new(source, port),
            template: Template::new(own, next_hop, source, self.target).with_marks(self.marks),
        }
    }

    fn check_fits(&self, wire: &impl Wire) -> Result<()> {
        let most = self
            .sender(self.sources[0], 0)
            .template
            .max_payload(wire.mtu());
        if most < self.largest_message {
            return Err(Error::invalid(format!(
                "the {} datapath can't fragment, and a frame on {} holds {most} bytes of payload. \
                 Use a smaller size, or {IO} auto.",
                self.io.name(),
                self.name
            )));
        }
        Ok(())
    }
}

/// The workers' ports follow each other, and each flow has the source that it was given.
fn senders_in_order(load: &Load<'_>, route: &Route, first_port: u16) -> Vec<Vec<Sender>> {
    let mut ports = first_port..=u16::MAX;
    let mut all = Vec::new();
    for flows in load.workers {
        let sources = if flows.sources.is_empty() {
            &route.sources
        } else {
            &flows.sources
        };
        let own = sources.iter().cycle().take(flows.count).zip(&mut ports);
        all.push(
            own.map(|(&source, port)| route.sender(source, port))
                .collect(),
        );
    }
    all
}

/// Holds ports for all workers. Those of several sources are held on every address.
fn reserve(load: &Load<'_>, route: &Route, nic: &Nic, count: usize) -> Result<Ports> {
    let address = match route.sources[..] {
        [only] => only,
        _ if route.target.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    };
    Ports::reserve(address, nic.link.index, load.workers[0].first_port, count)
}

fn total_ports(load: &Load<'_>) -> usize {
    load.workers.iter().map(|flows| flows.count).sum()
}

/// The kernel hands each reply to the ring of the worker that has its port.
fn packet_clients(
    load: &Load<'_>,
    nic: &Nic,
    route: Route,
    options: &Options,
    stop: &Stop,
) -> Result<Clients> {
    let ports = Arc::new(reserve(load, &route, nic, total_ports(load))?);
    let senders = senders_in_order(load, &route, ports.first.port());
    let mut wires = Vec::new();
    for _ in load.workers {
        wires.push(PacketWire::open(nic, Arc::clone(&ports), options, stop)?);
    }
    route.check_fits(&wires[0])?;
    if wires.len() > 1 {
        let first_ports = senders.iter().map(|own| own[0].address.port()).collect();
        PacketWire::share(&mut wires, &Fanout::Ports(first_ports))?;
    }
    let directory = Arc::new(Directory::new(senders));
    let mut openers = Vec::<ClientOpener>::new();
    for (worker, wire) in wires.into_iter().enumerate() {
        let client = FrameClient::new(
            wire,
            Arc::clone(&directory),
            worker,
            None,
            route.target,
            options,
        );
        openers.push(Box::new(move || Ok(AnyRequester::AfPacket(client))));
    }
    Ok(Clients { openers, probes: 0 })
}

/// Sends probes on a wire that has all the queues.
struct Prober<'a> {
    wire: XdpWire,
    load: &'a Load<'a>,
    route: &'a Route,
    first_port: u16,
    stop: &'a Stop,
    patience_ns: u64,
    sent: u64,
}

impl Prober<'_> {
    fn send(&mut self, round: &[(Candidate, usize)], failures: &mut Failures) {
        for &(candidate, worker) in round {
            let Sender { address, template } = self.route.sender(
                self.route.sources[candidate.source],
                self.first_port + candidate.port as u16,
            );
            let request = (self.load.probe)(self.sent);
            let fits = request.len() <= template.max_payload(self.wire.mtu());
            // A worker's first queue has its own number.
            let outlet = self.wire.outlet(worker);
            if fits && let Ok(out) = outlet.space() {
                let len = template.request(out, address.port(), request.len(), |out| {
                    out.copy_from_slice(&request)
                });
                outlet.commit(len, 0);
                self.sent += 1;
            }
        }
        self.wire.flush(failures);
    }

    /// The ports of a round follow each other.
    fn probe(&mut self, round: &[(Candidate, usize)]) -> Vec<Option<usize>> {
        let mut receivers = vec![None; round.len()];
        let timeout_ns = self.load.workers[0].request_timeout.as_nanos() as u64;
        let wait_ns = timeout_ns.min(self.patience_ns);
        if wait_ns == 0 {
            return receivers;
        }
        let mut failures = Failures::default();
        self.send(round, &mut failures);
        let first_port = self.first_port + round[0].0.port as u16;
        let end_ns = clock::now_ns() + wait_ns;
        while receivers.contains(&None) && !self.stop.is_raised() {
            let Some(left_ns) = end_ns.checked_sub(clock::now_ns()) else {
                let is_silent =
                    receivers.iter().all(Option::is_none) && self.sent == round.len() as u64;
                self.patience_ns = if is_silent {
                    0
                } else {
                    self.patience_ns - wait_ns
                };
                break;
            };
            if !self
                .wire
                .fetch(round.len(), Wait::For(left_ns), &mut failures)
                .unwrap_or(false)
            {
                continue;
            }
            let worker = self.wire.current_outlet() % self.load.workers.len();
            let mut take = |reply: Message<'_>| {
                let place = usize::from(reply.local.port().wrapping_sub(first_port));
                if let Some(receiver) = receivers
                    .get_mut(place)
                    .filter(|_| reply.peer == self.route.target)
                {
                    *receiver = Some(worker);
                }
                Ok(())
            };
            self.wire.visit(|frame, _| {
                _ = frame.parse(Read {
                    take: &mut take,
                    with_tos: false,
                })
            });
        }
        receivers
    }

    /// Where ids are scarce each flow has several ports, which are found one set after another.
    fn find_senders(&mut self, ports: usize) -> Vec<Vec<Sender>> {
        let (route, sets) = (self.route, self.load.ports_per_flow);
        let shares: Vec<usize> = self
            .load
            .workers
            .iter()
            .map(|flows| flows.count / sets)
            .collect();
        let mut senders: Vec<Vec<Sender>> = shares.iter().map(|_| Vec::new()).collect();
        let (per_set, first_port) = (ports / sets, self.first_port);
        for set in 0..sets {
            let range = set * per_set..(set + 1) * per_set;
            let placed = placement::place(&shares, route.sources.len(), range, &mut |round| {
                self.probe(round)
            });
            for (own, candidates) in senders.iter_mut().zip(placed) {
                let sender = |found: Candidate| {
                    route.sender(route.sources[found.source], first_port + found.port as u16)
                };
                own.extend(candidates.into_iter().map(sender));
            }
        }
        senders
    }
}

/// Enough to choose from, as far as there are ports and descriptors.
fn ports_for_xdp(load: &Load<'_>) -> usize {
    let (needed, workers, sets) = (total_ports(load), load.workers.len(), load.ports_per_flow);
    if workers == 1 || load.workers[0].first_port.is_some() {
        return needed;
    }
    let most = MOST_PORTS.min(shortwire_sys::limits::raise_descriptor_limit() as usize / 4 * 3);
    (sets * placement::ports_to_try(needed / sets, workers))
        .min(most)
        .max(needed)
}

fn check_workers(shared: &Shared, workers: usize, name: &str) -> Result<()> {
    let queues = shared.sending_queues();
    if workers > queues {
        return Err(Error::invalid(format!(
            "af-xdp has at most one worker for each queue, and {name} has {queues}. Use fewer \
             {WORKERS}, or add queues with `ethtool -L`."
        )));
    }
    Ok(())
}

/// The queues are dealt out to the workers in turn.
fn xdp_clients(
    load: &Load<'_>,
    nic: Nic,
    route: Route,
    options: &Options,
    stop: &Stop,
) -> Result<Clients> {
    let workers = load.workers.len();
    let port_count = ports_for_xdp(load);
    let ports = reserve(load, &route, &nic, port_count)?;
    let first_port = ports.first.port();
    let shared = redirect(nic, route.sources.clone(), ports, options, true)?;
    check_workers(&shared, workers, &route.name)?;
    let queues = shared.queues();

    let (senders, probes, mut handovers) = if workers == 1 {
        (senders_in_order(load, &route, first_port), 0, Vec::new())
    } else {
        let wire = XdpWire::open(&shared, &queues, Some(1), None, options, stop)?;
        let mut prober = Prober {
            wire,
            load,
            route: &route,
            first_port,
            stop,
            patience_ns: PROBE_PATIENCE_NS.max(load.workers[0].request_timeout.as_nanos() as u64),
            sent: 0,
        };
        let senders = prober.find_senders(port_count);
        (
            senders,
            prober.sent,
            Handover::among(workers).doing("connect the workers")?,
        )
    };
    handovers.reverse();

    let (route, directory) = (Arc::new(route), Arc::new(Directory::new(senders)));
    let mut openers = Vec::<ClientOpener>::new();
    for (worker, flows) in load.workers.iter().enumerate() {
        let own: Vec<QueueId> = queues
            .iter()
            .skip(worker)
            .step_by(workers)
            .copied()
            .collect();
        let (shared, route, directory) = (shared.clone(), route.clone(), directory.clone());
        let (options, stop, most_in_flight) = (options.clone(), stop.clone(), flows.most_in_flight);
        let handover = handovers.pop();
        openers.push(Box::new(move || {
            let bell = handover.as_ref().map(Handover::bell);
            let wire = XdpWire::open(&shared, &own, most_in_flight, bell, &options, &stop)?;
            route.check_fits(&wire)?;
            Ok(AnyRequester::AfXdp(FrameClient::new(
                wire,
                directory,
                worker,
                handover,
                route.target,
                &options,
            )))
        }));
    }
    Ok(Clients { openers, probes })
}

pub fn connect(load: &Load<'_>, options: &Options, stop: &Stop) -> Result<Clients> {
    let first = &load.workers[0];
    let (nic, path) = Nic::for_client(first.target, options)?;
    let mut sources: Vec<IpAddr> = load
        .workers
        .iter()
        .flat_map(|flows| flows.sources.clone())
        .collect();
    sources.sort_unstable();
    sources.dedup();
    if sources.is_empty() {
        sources.push(path.source);
    }
    let route = Route {
        name: nic.to_string(),
        macs: [nic.mac, path.next_hop],
        target: SocketAddr::new(first.target.ip().to_canonical(), first.target.port()),
        sources,
        marks: Marks {
            tos: options.request_tos,
            ..Marks::default()
        },
        io: options.io,
        largest_message: first.largest_message,
    };
    match options.io {
        Io::AfPacket => packet_clients(load, &nic, route, options, stop),
        _ => xdp_clients(load, nic, route, options, stop),
    }
}
