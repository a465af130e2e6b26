//! `explain` for our own round trips: a ping, in blocks that are probed and blocks that are not.

mod blocks;
pub mod far;
mod path;
mod stamps;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use shortwire_base::{Context, Error, Result};
use shortwire_measure::client::{Config, Observer, Trip};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::explain::Explain;
use shortwire_model::names::{Io, Method, Transport};
use shortwire_model::run::Run;
use shortwire_model::units::show_count;
use shortwire_sys::clock;
use shortwire_sys::namespace::Network;
use shortwire_sys::trace::{DropCount, Event, Filter, Point};

use crate::layout::Layout;
use crate::probes::{self, Probes};
use crate::processes::Processes;
use crate::step::{FIRST, LAST, Leg, Slot, Step};
use crate::timeline::{Sample, Timeline};
use crate::waterfall::{self, Reservoir, Waterfall};
use crate::{drops, tail};
use blocks::Blocks;

/// A probe's event may come this long after the reader has already had the message.
const TRAILING_NS: u64 = 5_000;
const NO_DROP_SEEN: &str = "This kernel was not seen to drop";
const SERVER_APPLICATION: Slot = Leg::Server.at(Step::Application);

pub struct Explainer {
    /// `None` where the socket's timestamps are used instead.
    probes: Option<Probes>,
    is_tcp: bool,
    is_detailed: bool,
    sees_server: bool,
    /// The devices that a request passes on its way out: the fewest times that any was stamped at
    /// a queue.
    devices: usize,
    blocks: Blocks,
    /// The trips of this block that were probed or lost, and the events that belong to them.
    trips: Vec<Trip>,
    events: Vec<Event>,
    samples: Reservoir,
    processes: Processes,
    /// The first drop during each lost request, and those before any request was counted.
    drops: BTreeMap<((u32, u64), bool), u64>,
    early_drops: Vec<Event>,
    notes: Vec<String>,
}

/// Refuses what has no stages, before anything is started.
pub fn check(config: &Config) -> Result<()> {
    if config.connection_per_request {
        return Err(Error::invalid(
            "explain follows one connection: drop --connection-per-request.",
        ));
    }
    match config.common.io.is_bypass() {
        true => Err(Error::invalid(format!(
            "--io {} goes past the kernel's stack, so it has no stages to explain. Use socket, \
             mmsg or io-uring.",
            config.common.io
        ))),
        false => Ok(()),
    }
}

/// The stages whose time is taken out of the others.
fn carved(sees_waits: &[Leg], is_detailed: bool, has_server_time: bool) -> Vec<Vec<Slot>> {
    let mut stages =
        Vec::from([Leg::Request, Leg::Server].map(|leg| vec![leg.at(Step::Retransmission)]));
    for leg in sees_waits {
        let waits = [Step::SocketQueue, Step::Wakeup, Step::ContextSwitch].map(|step| leg.at(step));
        stages.extend(
            waits
                .chunks(if is_detailed { 1 } else { waits.len() })
                .map(<[_]>::to_vec),
        );
    }
    stages.extend(has_server_time.then(|| vec![SERVER_APPLICATION]));
    stages
}

impl Explainer {
    /// `server` is the namespace of a server that we started on kernel sockets.
    pub fn new(
        config: &Config,
        target: SocketAddr,
        server: Option<Network>,
        is_detailed: bool,
    ) -> Result<Self> {
        let (is_tcp, sees_server) = (config.common.transport == Transport::Tcp, server.is_some());
        let mut networks = vec![Network::own().doing("open our network namespace")?];
        networks.extend(server.filter(|server| server.inode != networks[0].inode));
        let filter = Filter {
            is_tcp,
            port: target.port(),
            target: Some(target.ip()),
            watches_server: sees_server,
            namespaces: [networks[0].inode, networks[networks.len() - 1].inode],
            salt: fastrand::u32(..),
        };
        let names = [
            &probes::DEFAULT[..],
            if is_detailed { &probes::DETAIL } else { &[] },
        ]
        .concat();
        let (probes, notes) = match Probes::load(&filter, networks, &names) {
            Ok(mut probes) => {
                let notes = std::mem::take(&mut probes.notes);
                (Some(probes), notes)
            }
            Err(error) if config.common.io == Io::IoUring => {
                return Err(Error::failed(format!(
                    "cannot explain io-uring, because {}. Drop --io.",
                    probes::refusal(&error)
                )));
            }
            Err(error) => (
                None,
                vec![format!(
                    "These few stages come from socket timestamps, because {}. With root, explain \
                     adds the wake-up and who delayed it, each stage's CPU, the stages of the \
                     lab's server, reasons for drops, and --detail.",
                    probes::refusal(&error)
                )],
            ),
        };
        Ok(Self {
            sees_server: sees_server && probes.is_some(),
            probes,
            is_tcp,
            is_detailed,
            devices: usize::MAX,
            blocks: Blocks::new(config),
            trips: Vec::new(),
            events: Vec::new(),
            samples: Reservoir::default(),
            processes: Processes::default(),
            drops: BTreeMap::new(),
            early_drops: Vec::new(),
            notes,
        })
    }

    fn keep(&mut self, mut timeline: Timeline, trip: &Trip) {
        // A server that we can't see may say how long it took. That is a measurement too, on its
        // own clock.
        if let Some(ns) = trip.server_time_ns.filter(|_| !self.sees_server) {
            let after = (SERVER_APPLICATION.0..=LAST.0)
                .map(Slot)
                .find(|&slot| timeline.sample.seen.has(slot));
            if after
                .is_some_and(|remainder| timeline.transfer(ns, remainder, SERVER_APPLICATION) == ns)
            {
                timeline.sample.seen.add(SERVER_APPLICATION);
            }
        }
        self.samples.offer(timeline.sample);
    }

    /// Joins the block's events to its trips. Nothing is in flight, so this delays no round trip.
    fn digest(&mut self) -> Result<()> {
        let Some(probes) = &mut self.probes else {
            return Ok(());
        };
        let (mut events, mut trips) = (
            std::mem::take(&mut self.events),
            std::mem::take(&mut self.trips),
        );
        probes.tracer.drain(&mut events);
        probes.tracer.resume().doing("restart the probes")?;
        if self.blocks.trips() == 0 {
            self.early_drops
                .extend(events.iter().filter(|event| event.point == Point::Drop));
        }
        events.iter().for_each(|event| self.processes.meet(event));
        let between = |from, to| {
            &events[events.partition_point(|event| event.ns < from)
                ..events.partition_point(|event| event.ns <= to)]
        };
        for (index, trip) in trips.iter().enumerate() {
            match trip.received_ns {
                Some(received_ns) => {
                    let events = between(trip.sent_ns, received_ns + TRAILING_NS);
                    self.keep(
                        path::follow(trip.sent_ns, received_ns, events, self.is_tcp),
                        trip,
                    );
                }
                None => {
                    let until = trips.get(index + 1).map_or(u64::MAX, |next| next.sent_ns);
                    if let Some(drop) = between(
                        trip.sent_ns,
                        until.min(trip.sent_ns + self.blocks.timeout_ns),
                    )
                    .iter()
                    .find(|event| event.point == Point::Drop)
                    {
                        *self.drops.entry((drop.cause, drop.at_server)).or_default() += 1;
                    }
                }
            }
        }
        events.clear();
        trips.clear();
        (self.events, self.trips) = (events, trips);
        Ok(())
    }

    fn layout(&self) -> Layout {
        let samples: &[Sample] = &self.samples.samples;
        let sees_waits: &[Leg] = match self
            .probes
            .as_ref()
            .is_some_and(|probes| probes.has("sched_switch"))
        {
            true if self.sees_server => &[Leg::Server, Leg::Reply],
            true => &[Leg::Reply],
            false => &[],
        };
        let has_server_time = !self.sees_server
            && samples
                .iter()
                .any(|sample| sample.seen.has(SERVER_APPLICATION));
        Layout::new(
            FIRST..=LAST,
            &carved(sees_waits, self.is_detailed, has_server_time),
            samples,
        )
    }

    /// Call it as soon as the run has ended.
    pub fn stop(&mut self) -> Result<()> {
        self.probes.iter_mut().for_each(Probes::detach);
        self.digest()
    }

    pub fn into_document(mut self, run: Run) -> Explain {
        // Where nothing ever answered, the run ended before it counted a request.
        if run.figures.counts.attempts() == 0 {
            self.early_drops
                .iter()
                .for_each(|drop| *self.drops.entry((drop.cause, drop.at_server)).or_default() += 1);
        }
        let drops: Vec<DropCount> = self
            .drops
            .iter()
            .map(|(&(cause, is_request), &count)| DropCount {
                cause,
                is_request,
                count,
            })
            .collect();
        let (layout, [rtt_ns, unprobed_rtt_ns]) = (self.layout(), self.blocks.round_trips(&run));
        let waterfall = Waterfall::new(
            &layout,
            self.samples.samples.iter(),
            rtt_ns.as_ref().map(|rtt| [rtt.p50, rtt.p99]),
        );
        let (stages, kept) = (waterfall.stages(), self.samples.samples.len());
        let mut document = Explain {
            version: DOCUMENT_VERSION,
            method: if self.probes.is_some() {
                Method::Bpf
            } else {
                Method::Timestamps
            },
            probes: self.probes.as_ref().map(Probes::names).unwrap_or_default(),
            transport: run.transport,
            started_at: run.started_at.clone(),
            counts: Some(run.figures.counts),
            rtt_ns,
            unprobed_rtt_ns,
            overhead: self.blocks.overhead(),
            matched: (kept > 0).then(|| waterfall.matched.len() as f64 / kept as f64),
            samples: waterfall.matched.len() as u64,
            tail: tail::find(&stages, &waterfall.tail, &self.processes, true),
            stages,
            kernel_drops: self
                .probes
                .as_ref()
                .map(|probes| drops::describe(&probes.tracer, &drops))
                .unwrap_or_default(),
            host: run.host.clone(),
            error: run.error.clone(),
            notes: [self.notes, run.notes.clone()].concat(),
            ..Explain::default()
        };
        waterfall::add_up(&mut document, true);
        let counts = run.figures.counts;
        // The drops may be those of requests that failed to leave, which are known to have stayed
        // here.
        let lost = counts.lost - counts.late;
        let dropped = document.kernel_drops.iter().map(|drop| drop.count).sum();
        let unexplained = (lost + counts.send_errors)
            .saturating_sub(dropped)
            .min(lost);
        if unexplained > 0
            && self
                .probes
                .as_ref()
                .is_some_and(|probes| probes.sees_drops())
        {
            document.notes.push(format!(
                "{NO_DROP_SEEN} {} of the unanswered requests. They may have been lost on another \
                 host, in a NIC or an XDP program, or after a NAT or a tunnel had changed their \
                 port. Or the server ignored them.",
                show_count(unexplained)
            ));
        }
        document.notes.extend(waterfall::caveat(&document));
        Explain {
            run: Some(run),
            ..document
        }
    }
}

impl Observer for Explainer {
    fn connected(&mut self, source_port: Option<u16>) -> Result<()> {
        self.moved(source_port)?;
        // During the warm-up they learn which threads are ours.
        self.probes.as_mut().map_or(Ok(()), Probes::attach)
    }

    fn moved(&mut self, source_port: Option<u16>) -> Result<()> {
        let Some((probes, port)) = self.probes.as_mut().zip(source_port) else {
            return Ok(());
        };
        probes
            .tracer
            .set_client_port(port)
            .doing("tell the probes our port")
    }

    fn before(&mut self) -> Result<bool> {
        if self.blocks.is_over() {
            self.stop()?;
            let is_probed = self.blocks.next_is_probed();
            if let Some(probes) = self.probes.as_mut().filter(|_| is_probed) {
                probes.attach()?;
            }
            self.blocks.begin();
        }
        Ok(self.probes.is_none() && self.blocks.is_probed())
    }

    fn after(&mut self, trip: &Trip) {
        let is_sample = self.blocks.record(trip);
        match trip.received_ns {
            Some(received_ns) if is_sample && self.probes.is_none() => {
                if self.is_tcp && trip.stamps.times_scheduled > 0 {
                    self.devices = self.devices.min(trip.stamps.times_scheduled);
                }
                let offset_ns = clock::wall_offset_ns();
                self.keep(
                    stamps::follow(
                        trip.sent_ns,
                        received_ns,
                        &trip.stamps,
                        self.devices,
                        offset_ns,
                    ),
                    trip,
                );
            }
            received_ns if self.probes.is_some() && (is_sample || received_ns.is_none()) => {
                self.trips.push(*trip)
            }
            _ => {}
        }
    }
}
