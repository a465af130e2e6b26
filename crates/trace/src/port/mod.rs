//! `explain --port`: the stages inside a server that is already running.
//!
//! Counters see every packet. Events flow until their ring is full, and again after it is next
//! read, about once a second. That bounds their cost whatever the traffic. Stalls, and the little
//! that explains them, are never paused.

mod connections;
mod evidence;
mod follower;
mod pairing;
mod request;
mod sockets;
mod stalls;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use shortwire_base::parameter::TIMEOUT;
use shortwire_base::{Context, Error, Result};
use shortwire_measure::{nanos, this_host, timestamp};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::explain::{Explain, Port};
use shortwire_model::names::Transport;
use shortwire_sys::namespace::Network;
use shortwire_sys::stop::Stop;
use shortwire_sys::trace::{Event, Filter, Point, Unread};
use shortwire_sys::{clock, poll};

use crate::probes::{self, Probes};
use crate::processes::Processes;
use crate::{drops, ongoing, server};
use follower::Follower;
use stalls::Stalls;
use summary::{Counters, Totals};

const MS: u64 = 1_000_000;
/// The time between readings of the ring. It varies, so that the windows don't keep step with the
/// server's own timers.
const PERIOD_NS: std::ops::Range<u64> = 750 * MS..1250 * MS;
/// A server that fills the ring this soon is busy enough to miss the CPU that a window takes. Its
/// windows begin this far apart.
const BRIEF_WINDOW_NS: u64 = 250 * MS;
const REST_NS: u64 = 2500 * MS;
/// Events from different CPUs reach the ring slightly out of order, so the newest wait for the next
/// reading.
const HELD_BACK_NS: u64 = 2 * MS;

/// What threads and CPUs did is kept for this long, to explain a stall when it ends.
const HISTORY_NS: u64 = 60_000 * MS;

/// A reply is still paired after this many timeouts, so that a very slow one shows in the tail.
const HORIZON_TIMEOUTS: u64 = 10;

pub struct Config {
    pub port: u16,
    pub transport: Transport,
    pub network: Network,
    pub duration: Duration,
    /// How long the last requests get for their reply.
    pub timeout: Duration,
}

pub struct Watch {
    probes: Probes,
    follower: Follower,
    stalls: Stalls,
    processes: Processes,
    network: Network,
    events: Vec<Event>,
    port: u16,
    transport: Transport,
    duration_ns: u64,
    timeout_ns: u64,
    /// When events last began to flow, and the time so far in which they didn't.
    resumed_ns: u64,
    missed_ns: u64,
    /// From where the last window was cut, until the next may begin.
    rest: Option<std::ops::Range<u64>>,
}

/// The probes would see none of its requests, and the port would seem idle.
fn refuse_accelerated(network: &Network, transport: Transport, port: u16) -> Result<()> {
    if server::has_accelerated(network, &server::sockets(network, transport, port)) {
        return Err(Error::failed(format!(
            "cannot see into port {port}: `accelerate` takes its packets past the kernel. Run its \
             server without that to explain it."
        )));
    }
    Ok(())
}

impl Watch {
    pub fn attach(config: Config) -> Result<Self> {
        refuse_accelerated(&config.network, config.transport, config.port)?;
        let is_tcp = config.transport == Transport::Tcp;
        let namespaces = [config.network.inode; 2];
        let filter = Filter {
            is_tcp,
            port: config.port,
            target: None,
            watches_server: true,
            namespaces,
            salt: fastrand::u32(..),
        };
        let mut probes = Probes::load(&filter, Vec::new(), &probes::DEFAULT).map_err(|error| {
            Error::caused_by(
                &error,
                format!(
                    "cannot watch port {}, because {}. Without that, `shortwire explain TARGET` \
                     still shows the client's side.",
                    config.port,
                    probes::refusal(&error)
                ),
            )
        })?;
        probes.attach()?;
        let sockets = server::sockets(&config.network, config.transport, config.port);
        for thread in server::threads(&sockets) {
            probes
                .tracer
                .stall_maps()
                .watch_thread(thread, server::activity(thread), clock::now_ns())
                .doing("name the server's threads")?;
        }
        let sees_reads = probes.has("sk_data_ready") && probes.has("sock_recv_length");
        Ok(Self {
            follower: Follower::new(is_tcp, sees_reads),
            probes,
            stalls: Stalls::default(),
            processes: Processes::default(),
            network: config.network,
            events: Vec::new(),
            port: config.port,
            transport: config.transport,
            duration_ns: nanos(config.duration),
            timeout_ns: nanos(config.timeout),
            resumed_ns: 0,
            missed_ns: 0,
            rest: None,
        })
    }

    fn counters(&self) -> Result<Counters> {
        let tracer = &self.probes.tracer;
        Ok(Counters {
            counts: tracer.counts().doing("read the probes' counters")?,
            drops: tracer.drops().doing("read the probes' counters")?,
        })
    }

    /// Keeps the events of messages for later, and deals with those that never pause.
    fn take_in(&mut self, fresh: Vec<Event>, now: u64) {
        for event in fresh {
            self.processes.meet(&event);
            self.follower.history.note(&event);
            match event.point {
                Point::Held | Point::Span => {}
                Point::Stall => self.stalls.note(&event),
                _ => self.events.push(event),
            }
        }
        self.events.sort_by_key(|event| event.ns);
        self.stalls
            .explain_before(now.saturating_sub(PERIOD_NS.start), &self.follower.history);
        self.follower
            .history
            .forget_before(now.saturating_sub(HISTORY_NS));
    }

    /// The stall of a socket that still has data, unless its reader has been serving others.
    fn ongoing_stall(&mut self, unread: Unread, owners: &[u32], now: u64) -> Option<Event> {
        let thread = unread.last_reader.or(owners.first().copied())?;
        let maps = self.probes.tracer.stall_maps();
        let [span, stall] = ongoing::stall(&maps, thread, unread.since_ns, now)?;
        self.follower.history.note(&span);
        self.processes.meet(&stall);
        Some(stall)
    }

    /// Explains the last stalls, also those that have not ended. Call it once the probes are
    /// detached at `now`.
    fn finish_stalls(&mut self, now: u64) -> Result<()> {
        let mut fresh = Vec::new();
        self.probes.tracer.drain(&mut fresh);
        let maps = self.probes.tracer.stall_maps();
        fresh.extend(ongoing::holds(&maps, now).doing("read the probes' state")?);
        self.take_in(fresh, now);
        self.stalls.explain_before(u64::MAX, &self.follower.history);

        // The probes don't see a socket close, so /proc must confirm that data still waits.
        let mut sockets = server::sockets(&self.network, self.transport, self.port);
        sockets.retain(|socket| socket.has_unread_data);
        let mut unread = self
            .probes
            .tracer
            .stall_maps()
            .unread()
            .doing("read the probes' state")?;
        unread.retain(|(key, _)| {
            sockets
                .iter()
                .any(|socket| socket.inode == *key || self.transport == Transport::Tcp)
        });
        let owners = server::threads(&sockets);
        // Each reader gets one stall, from the socket that has waited longest.
        unread.sort_by_key(|(_, unread)| unread.since_ns);
        let mut readers = HashSet::new();
        for (_, unread) in unread {
            if readers.insert(unread.last_reader)
                && let Some(stall) = self.ongoing_stall(unread, &owners, now)
            {
                self.stalls.explain(&stall, true, &self.follower.history);
            }
        }
        Ok(())
    }

    /// Lets events flow again, once the rest or the watch is over.
    fn end_rest(&mut self, end_ns: u64) -> Result<()> {
        let now = clock::now_ns();
        let Some(rest) = self.rest.take_if(|rest| now >= rest.end.min(end_ns)) else {
            return Ok(());
        };
        self.resumed_ns = now;
        self.missed_ns += now.min(end_ns).saturating_sub(rest.start);
        self.probes.tracer.resume().doing("restart the probes")
    }

    /// Follows the events so far. Requests that arrived after `end_ns` give no sample.
    fn read_events(&mut self, end_ns: u64) -> Result<()> {
        let now = clock::now_ns();
        let tracer = &mut self.probes.tracer;
        let mut fresh = Vec::new();
        tracer.drain(&mut fresh);
        if self.rest.is_some() {
            self.take_in(fresh, now);
            self.events.clear();
            return self.end_rest(end_ns);
        }
        // Asked after the ring has room again, so that no gap goes unnoticed.
        let is_cut_short = tracer.is_paused().doing("read the probes' state")?;
        if is_cut_short {
            tracer.drain(&mut fresh);
        }
        self.take_in(fresh, now);
        let last_ns = self.events.last().map_or(now, |event| event.ns);
        // A slow request in the second half of a window would outlast it, and only the quick ones
        // would be seen.
        let first_ns = self.events.first().map_or(now, |event| event.ns);
        let cut_ns = if is_cut_short {
            first_ns.midpoint(last_ns).min(end_ns)
        } else {
            end_ns
        };
        let ready = self
            .events
            .partition_point(|event| is_cut_short || event.ns + HELD_BACK_NS < now);
        for event in self.events.drain(..ready) {
            if event.ns >= self.resumed_ns {
                self.follower.take(&event, cut_ns);
            }
        }
        if is_cut_short {
            self.follower.start_over();
            let window_ns = last_ns - first_ns;
            let rest_ns = if window_ns < BRIEF_WINDOW_NS {
                REST_NS
            } else {
                0
            };
            self.rest = Some(cut_ns..first_ns + rest_ns);
            self.end_rest(end_ns)?;
        } else {
            self.follower
                .tidy(now, HORIZON_TIMEOUTS.saturating_mul(self.timeout_ns));
        }
        Ok(())
    }

    /// Gives the requests that arrived before `end_ns` time to be answered. If events were missed,
    /// the unanswered are counted from the counters, and there is nothing to wait for.
    fn await_last_replies(&mut self, end_ns: u64, stop: &Stop) -> Result<()> {
        loop {
            std::thread::sleep(Duration::from_nanos(5 * HELD_BACK_NS));
            self.read_events(end_ns)?;
            let patience_ns = if stop.is_raised() {
                self.timeout_ns.min(1000 * MS)
            } else {
                self.timeout_ns
            };
            if self.missed_ns > 0
                || clock::now_ns() - end_ns > patience_ns
                || !self.follower.pairing.awaits_measured()
            {
                return Ok(());
            }
        }
    }

    /// Watches until the time is up or `stop` is raised. `begun` is called once it does.
    pub fn run(mut self, stop: &Stop, begun: impl FnOnce()) -> Result<Explain> {
        // The probes went on one by one, so only what follows this moment was seen by all.
        let started = SystemTime::now();
        let before = self.counters()?;
        let began_ns = clock::now_ns();
        self.resumed_ns = began_ns;
        let deadline_ns = began_ns.saturating_add(self.duration_ns);
        begun();
        loop {
            let left_ns = deadline_ns.saturating_sub(clock::now_ns());
            let pause_ns = fastrand::u64(PERIOD_NS).min(left_ns);
            poll::wait_readable([Some(stop.as_fd())], Some(pause_ns)).doing("wait")?;
            if stop.is_raised() || clock::now_ns() >= deadline_ns {
                break;
            }
            self.read_events(u64::MAX)?;
        }
        let end_ns = clock::now_ns();
        let after = self.counters()?;
        self.await_last_replies(end_ns, stop)?;
        let detached_ns = clock::now_ns();
        self.probes.detach();
        refuse_accelerated(&self.network, self.transport, self.port)?;
        self.finish_stalls(detached_ns)?;
        self.follower.start_over();

        let totals = Totals::between(&before, &after, self.probes.tracer.is_full(&after.counts));
        Ok(self.into_document(started, began_ns..end_ns, &totals))
    }

    fn into_document(
        self,
        started: SystemTime,
        watched_ns: std::ops::Range<u64>,
        totals: &Totals,
    ) -> Explain {
        let document = Explain {
            version: DOCUMENT_VERSION,
            probes: self.probes.names(),
            transport: self.transport,
            started_at: timestamp(started),
            kernel_drops: drops::describe(&self.probes.tracer, &totals.drops),
            host: this_host(),
            notes: self.probes.notes,
            ..Explain::default()
        };
        let duration_ns = watched_ns.end - watched_ns.start;
        let sampled = 1.0 - (self.missed_ns as f64 / duration_ns.max(1) as f64).min(1.0);
        let port = Port {
            number: self.port,
            duration_ns,
            sampled,
            ..Default::default()
        };
        let mut document =
            summary::complete(document, port, &self.follower, totals, &self.processes);
        if self.follower.sees_reads {
            let is_paired = summary::is_paired(&self.follower);
            let stalls = self
                .stalls
                .summarise(watched_ns, is_paired, &self.processes);
            summary::add_stalls(&mut document, stalls);
        } else {
            let note = "Stalls were not looked for: that needs Linux 6.3.";
            document.notes.push(note.into());
        }
        if let Some(port) = &document.port
            && port.unanswered.is_some_and(|count| count > 0)
            && let Some(times) = &port.time_ns
            && times.max > self.timeout_ns
        {
            document.notes.push(format!(
                "Some replies took longer than {TIMEOUT}, so some unanswered requests may only be \
                 slow. Raise it."
            ));
        }
        document
    }
}
