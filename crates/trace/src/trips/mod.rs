//! `explain` for our own round trips: a ping, in blocks that are probed and blocks that are not.

mod blocks;
pub mod far;
mod path;
mod stamps;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use shortwire_base::parameter::{CONNECTION_PER_REQUEST, DETAIL, IO, REQUESTS_PER_CONNECTION};
use shortwire_base::{Context, Error, Result};
use shortwire_measure::client::{Config, Observer, Trip};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::drops::KernelDrop;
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
    if config.has_connection_per_request() || config.requests_per_connection().is_some() {
        return Err(Error::invalid(format!(
            "explain follows one connection: drop {CONNECTION_PER_REQUEST} and \
             {REQUESTS_PER_CONNECTION}."
        )));
    }
    if config.common.io.is_bypass() {
        return Err(Error::invalid(format!(
            "{IO} {} goes past the kernel's stack, so it has no stages to explain. Use socket, \
             mmsg or io-uring.",
            config.common.io
        )));
    }
    Ok(())
}

/// The stages whose time is taken out of the others.
fn carved(sees_waits: &[Leg], is_detailed: bool, has_server_time: bool) -> Vec<Vec<Slot>> {
    let mut stages = vec![
        vec![Leg::Request.at(Step::Retransmission)],
        vec![Leg::Server.at(Step::Retransmission)],
    ];
    for leg in sees_waits {
        let waits = [Step::SocketQueue, Step::Wakeup, Step::ContextSwitch].map(|step| leg.at(step));
        if is_detailed {
            stages.extend(waits.map(|wait| vec![wait]));
        } else {
            stages.push(waits.to_vec());
        }
    }
    if has_server_time {
        stages.push(vec![SERVER_APPLICATION]);
    }
    stages
}

/// The part of `events`, which are in order of time, from one moment up to and including another.
fn between(events: &[Event], from_ns: u64, to_ns: u64) -> &[Event] {
    let start = events.partition_point(|event| event.ns < from_ns);
    let end = events.partition_point(|event| event.ns <= to_ns);
    &events[start..end]
}

/// The lost requests that no drop in this kernel accounts for.
fn unexplained_losses(run: &Run, drops: &[KernelDrop]) -> u64 {
    let counts = run.figures.counts;
    let lost = counts.lost - counts.late;
    let dropped = drops.iter().map(|drop| drop.count).sum();
    // Some of the drops may be those of requests that failed to leave, and those explain no loss.
    (lost + counts.send_errors)
        .saturating_sub(dropped)
        .min(lost)
}

impl Explainer {
    /// `server` is the namespace of a server that we started on kernel sockets.
    pub fn new(
        config: &Config,
        target: SocketAddr,
        server: Option<Network>,
        is_detailed: bool,
    ) -> Result<Self> {
        let is_tcp = config.common.transport == Transport::Tcp;
        let sees_server = server.is_some();
        let mut networks = vec![Network::own().doing("open our network namespace")?];
        if let Some(server) = server
            && server.inode != networks[0].inode
        {
            networks.push(server);
        }
        let filter = Filter {
            is_tcp,
            port: target.port(),
            target: Some(target.ip()),
            watches_server: sees_server,
            namespaces: [networks[0].inode, networks[networks.len() - 1].inode],
            salt: fastrand::u32(..),
        };
        let mut names = probes::DEFAULT.to_vec();
        if is_detailed {
            names.extend(probes::DETAIL);
        }
        let (probes, notes) = match Probes::load(&filter, networks, &names) {
            Ok(mut probes) => {
                let notes = std::mem::take(&mut probes.notes);
                (Some(probes), notes)
            }
            Err(error) if config.common.io == Io::IoUring => {
                return Err(Error::failed(format!(
                    "cannot explain io-uring, because {}. Drop {IO}.",
                    probes::refusal(&error)
                )));
            }
            Err(error) => {
                let note = format!(
                    "These few stages come from socket timestamps, because {}. With root, explain \
                     adds the wake-up and who delayed it, each stage's CPU, the stages of the \
                     lab's server, reasons for drops, and {DETAIL}.",
                    probes::refusal(&error)
                );
                (None, vec![note])
            }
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
        if !self.sees_server
            && let Some(ns) = trip.server_time_ns
        {
            let remainder = (SERVER_APPLICATION.0..=LAST.0)
                .map(Slot)
                .find(|&slot| timeline.sample.seen.has(slot));
            if let Some(remainder) = remainder {
                let moved_ns = timeline.transfer(ns, remainder, SERVER_APPLICATION);
                if moved_ns == ns {
                    timeline.sample.seen.add(SERVER_APPLICATION);
                }
            }
        }
        self.samples.offer(timeline.sample);
    }

    /// Joins the block's events to its trips. Nothing is in flight, so this delays no round trip.
    fn digest(&mut self) -> Result<()> {
        let Some(probes) = &mut self.probes else {
            return Ok(());
        };
        let mut events = std::mem::take(&mut self.events);
        let mut trips = std::mem::take(&mut self.trips);
        probes.tracer.drain(&mut events);
        probes.tracer.resume().doing("restart the probes")?;
        if self.blocks.trips() == 0 {
            self.early_drops
                .extend(events.iter().filter(|event| event.point == Point::Drop));
        }
        for event in &events {
            self.processes.meet(event);
        }
        for (index, trip) in trips.iter().enumerate() {
            if let Some(received_ns) = trip.received_ns {
                let events = between(&events, trip.sent_ns, received_ns + TRAILING_NS);
                let timeline = path::follow(trip.sent_ns, received_ns, events, self.is_tcp);
                self.keep(timeline, trip);
            } else {
                let next_ns = trips.get(index + 1).map_or(u64::MAX, |next| next.sent_ns);
                let until_ns = next_ns.min(trip.sent_ns + self.blocks.timeout_ns);
                let events = between(&events, trip.sent_ns, until_ns);
                if let Some(drop) = events.iter().find(|event| event.point == Point::Drop) {
                    self.count_drop(drop);
                }
            }
        }
        events.clear();
        trips.clear();
        self.events = events;
        self.trips = trips;
        Ok(())
    }

    fn count_drop(&mut self, drop: &Event) {
        *self.drops.entry((drop.cause, drop.at_server)).or_default() += 1;
    }

    fn kernel_drops(&self) -> Vec<KernelDrop> {
        let Some(probes) = &self.probes else {
            return Vec::new();
        };
        let mut counts = Vec::new();
        for (&(cause, is_request), &count) in &self.drops {
            counts.push(DropCount {
                cause,
                is_request,
                count,
            });
        }
        drops::describe(&probes.tracer, &counts)
    }

    fn layout(&self) -> Layout {
        let samples: &[Sample] = &self.samples.samples;
        let sees_switches = self
            .probes
            .as_ref()
            .is_some_and(|probes| probes.has("sched_switch"));
        let sees_waits: &[Leg] = if !sees_switches {
            &[]
        } else if self.sees_server {
            &[Leg::Server, Leg::Reply]
        } else {
            &[Leg::Reply]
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
        if let Some(probes) = &mut self.probes {
            probes.detach();
        }
        self.digest()
    }

    pub fn into_document(mut self, run: Run) -> Explain {
        // Where nothing ever answered, the run ended before it counted a request.
        if run.figures.counts.attempts() == 0 {
            for drop in std::mem::take(&mut self.early_drops) {
                self.count_drop(&drop);
            }
        }
        let layout = self.layout();
        let [rtt_ns, unprobed_rtt_ns] = self.blocks.round_trips(&run);
        let waterfall = Waterfall::new(
            &layout,
            self.samples.samples.iter(),
            rtt_ns.as_ref().map(|rtt| [rtt.p50, rtt.p99]),
        );
        let stages = waterfall.stages();
        let kept = self.samples.samples.len();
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
            kernel_drops: self.kernel_drops(),
            host: run.host.clone(),
            error: run.error.clone(),
            notes: [self.notes, run.notes.clone()].concat(),
            ..Explain::default()
        };
        waterfall::add_up(&mut document, true);
        let unexplained = unexplained_losses(&run, &document.kernel_drops);
        if unexplained > 0 && self.probes.as_ref().is_some_and(Probes::sees_drops) {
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
        // The probes are on during the warm-up, to learn which threads are ours.
        if let Some(probes) = &mut self.probes {
            probes.attach()?;
        }
        Ok(())
    }

    fn moved(&mut self, source_port: Option<u16>) -> Result<()> {
        let (Some(probes), Some(port)) = (&mut self.probes, source_port) else {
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
            if self.blocks.next_is_probed()
                && let Some(probes) = &mut self.probes
            {
                probes.attach()?;
            }
            self.blocks.begin();
        }
        Ok(self.probes.is_none() && self.blocks.is_probed())
    }

    fn after(&mut self, trip: &Trip) {
        let is_sample = self.blocks.record(trip);
        if self.probes.is_some() {
            if is_sample || trip.received_ns.is_none() {
                self.trips.push(*trip);
            }
        } else if is_sample && let Some(received_ns) = trip.received_ns {
            if self.is_tcp && trip.stamps.times_scheduled > 0 {
                self.devices = self.devices.min(trip.stamps.times_scheduled);
            }
            let offset_ns = clock::wall_offset_ns();
            let timeline = stamps::follow(
                trip.sent_ns,
                received_ns,
                &trip.stamps,
                self.devices,
                offset_ns,
            );
            self.keep(timeline, trip);
        }
    }
}
