//! For `watch`: what the probes have seen of some ports, one look at a time.

mod dropped;
mod stalls;

use std::io;

use shortwire_model::history::Service;
use shortwire_model::names::Transport;
use shortwire_model::tally::Times;
use shortwire_sys::clock;
use shortwire_sys::namespace::Network;
use shortwire_sys::netlink::Listener;
use shortwire_sys::trace::Activity;
use shortwire_sys::trace::watch::{Counted, Histogram, PortTracer, WatchedPort};

pub use dropped::Dropped;
pub use shortwire_sys::trace::watch::MOST_PORTS;
pub use stalls::{Blame, Stall};

use crate::probes::refusal;
use crate::server;
use dropped::DropLog;
use stalls::Explainer;

/// Between this many requests of a port, and twice as many, are timed between two looks.
const SAMPLES: u64 = 1000;
/// The share of the pairs that must have evidence, and how much an earlier look's pairs still
/// weigh.
const EVIDENT_SHARE: f64 = 0.9;
const PAIRING_MEMORY: f64 = 0.9;
/// A server that begins to block before it replies gives no evidence any more, just when its times
/// matter. So a port that has had this many good pairs stays paired for ten minutes.
const FEWEST_LASTING_PAIRS: f64 = 50.0;
const LASTING_LOOKS: u64 = 600;
const MOST_READERS: usize = 256;
/// How often to forget the samples whose reply has not come.
const FORGETTING_PERIOD_NS: u64 = 60_000_000_000;
/// A look in which requests were quicker than this needs no explaining.
const QUICK_NS: u64 = 1_000_000;
/// How often to search for a worker that is stuck while others serve.
const SEARCH_PERIOD_NS: u64 = 10_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Messages {
    pub requests: u64,
    pub replies: u64,
    pub wait: Times,
    /// These two are empty unless replies are paired with requests.
    pub reply: Times,
    pub total: Times,
}

/// What is new for one port.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// `None` where they can't be seen.
    pub messages: Option<Messages>,
    pub drops: Vec<Dropped>,
    /// In order of their start. One that has not ended comes again in the next reading.
    pub stalls: Vec<Stall>,
    /// What held the server's threads up, if requests were slow and the probes show why.
    pub blame: Option<Blame>,
}

#[derive(Default)]
struct PortState {
    is_tcp: bool,
    evident: f64,
    guessed: f64,
    /// The looks for which it stays paired, whatever the evidence.
    paired_looks: u64,
    /// The threads that have read the port, and one that holds its socket.
    readers: Vec<u32>,
    owner: Option<u32>,
    /// Whether anything has come since the last look with a read, and since the last search.
    awaits_read: bool,
    had_traffic: bool,
    is_stalled: bool,
}

impl PortState {
    fn note(&mut self, counted: &Counted) {
        if counted.evident + counted.guessed > 0 {
            self.evident = PAIRING_MEMORY * self.evident + counted.evident as f64;
            self.guessed = PAIRING_MEMORY * self.guessed + counted.guessed as f64;
        }
        self.paired_looks = self.paired_looks.saturating_sub(1);
        if self.has_evidence() && self.evident >= FEWEST_LASTING_PAIRS {
            self.paired_looks = LASTING_LOOKS;
        }
        for &(thread, _) in &counted.readers {
            self.readers.retain(|&known| known != thread);
            self.readers.push(thread);
        }
        self.readers
            .drain(..self.readers.len().saturating_sub(MOST_READERS));
        self.awaits_read = counted.reads == 0 && (self.awaits_read || counted.requests > 0);
        self.had_traffic |= counted.requests > 0;
    }

    fn has_evidence(&self) -> bool {
        self.evident > EVIDENT_SHARE * (self.evident + self.guessed)
    }

    fn is_paired(&self) -> bool {
        self.paired_looks > 0 || self.has_evidence()
    }

    /// The thread that is to read a socket which none has read yet. Of several, only one that is
    /// stopped is known to be it.
    fn likely_reader(&self) -> Option<u32> {
        let is_stopped = |&thread: &u32| server::activity(thread) == Activity::Stopped;
        match self.readers[..] {
            [] => self.owner,
            [only] => Some(only),
            _ => self.readers.iter().copied().find(is_stopped),
        }
    }
}

fn times(histogram: &Histogram) -> Times {
    Times::new(histogram.sum_ns, histogram.max_ns, histogram.counts.clone())
}

fn messages(counted: &Counted, is_paired: bool) -> Messages {
    let [wait, reply, total] = counted.times.each_ref().map(times);
    let if_paired = |times: Times| if is_paired { times } else { Times::default() };
    Messages {
        requests: counted.requests,
        replies: counted.replies,
        wait,
        reply: if_paired(reply),
        total: if_paired(total),
    }
}

pub struct PortProbes {
    tracer: PortTracer,
    ports: Vec<PortState>,
    drops: DropLog,
    explainer: Explainer,
    looked_ns: u64,
    searched_ns: u64,
}

impl PortProbes {
    /// The error says why the probes can't run, to follow "because".
    pub fn start(network: &Network, services: &[Service]) -> Result<Self, String> {
        let watched = |service: &Service| WatchedPort {
            number: service.port,
            is_tcp: service.transport == Transport::Tcp,
        };
        let ports: Vec<WatchedPort> = services.iter().map(watched).collect();
        let tracer = PortTracer::start(network.inode, &ports, fastrand::u32(..))
            .map_err(|error| refusal(&error))?;
        let state = |port: &WatchedPort| PortState {
            is_tcp: port.is_tcp,
            ..PortState::default()
        };
        Ok(Self {
            drops: DropLog::new(&tracer),
            tracer,
            ports: ports.iter().map(state).collect(),
            explainer: Explainer::default(),
            looked_ns: clock::now_ns(),
            searched_ns: clock::now_ns(),
        })
    }

    pub fn sees_messages(&self) -> bool {
        self.tracer.sees_sockets
    }

    /// Whether the host has ever made more events than there was room for.
    pub fn has_missed_events(&self) -> bool {
        self.explainer.has_missed_events
    }

    pub fn move_to(&mut self, network: &Network) -> io::Result<()> {
        self.tracer.move_to(network.inode)
    }

    /// Watches the threads that hold a port's new sockets, since their first read may be the end of
    /// a stall.
    pub fn meet_server(&mut self, port: usize, sockets: &[Listener]) -> io::Result<()> {
        let inodes: Vec<u64> = sockets.iter().map(|socket| socket.inode).collect();
        let maps = self.tracer.stall_maps();
        let threads = server::threads_holding(&inodes);
        self.ports[port].owner = threads.first().copied();
        self.ports[port].readers.clear();
        for thread in threads {
            if maps.thread(thread).is_none() {
                maps.watch_thread(thread, server::activity(thread), clock::now_ns())?;
            }
        }
        Ok(())
    }

    /// Walking the sockets costs as much as there are connections, so it needs a reason.
    fn should_search(&self, readings: &[Reading], now: u64) -> bool {
        let is_due = now >= self.searched_ns + SEARCH_PERIOD_NS;
        self.ports.iter().zip(readings).any(|(port, reading)| {
            let has_overflowed = reading.drops.iter().any(Dropped::is_overflow);
            port.awaits_read || port.is_stalled || has_overflowed || (is_due && port.had_traffic)
        })
    }

    /// Adds the stalls that have not ended.
    fn search(
        &mut self,
        listeners: &[Option<Vec<Listener>>],
        readings: &mut [Reading],
        now: u64,
    ) -> io::Result<()> {
        self.searched_ns = now;
        for port in &mut self.ports {
            (port.had_traffic, port.is_stalled) = (false, false);
        }
        let mut unread = self.tracer.stall_maps().unread()?;
        // Each reader gets one stall, from the socket that has waited longest.
        unread.sort_by_key(|(_, unread)| unread.since_ns);
        let mut readers = Vec::new();
        for (key, unread) in unread {
            let port = &mut self.ports[unread.port];
            // The probes don't see a UDP socket close.
            let mut sockets = listeners[unread.port].iter().flatten();
            let is_open =
                port.is_tcp || sockets.any(|open| open.inode == key && open.has_unread_data);
            let Some(thread) = unread.last_reader.or_else(|| port.likely_reader()) else {
                continue;
            };
            if !is_open || readers.contains(&(unread.port, thread)) {
                continue;
            }
            readers.push((unread.port, thread));
            if let Some(stall) = self
                .explainer
                .ongoing(&self.tracer, thread, unread.since_ns, now)
            {
                port.is_stalled = true;
                readings[unread.port].stalls.push(stall);
            }
        }
        // Once a search has found nothing, only new arrivals call for another.
        for port in &mut self.ports {
            port.awaits_read = false;
        }
        Ok(())
    }

    /// What is new since the last look, in the order of the ports. `listeners` are their sockets.
    pub fn look(&mut self, listeners: &[Option<Vec<Listener>>]) -> io::Result<Vec<Reading>> {
        // These come first, since naming a new kind of drop takes a while.
        let all_counted: Vec<Counted> = (0..self.ports.len())
            .map(|port| self.tracer.take(port, SAMPLES))
            .collect();
        let mut readings = vec![Reading::default(); self.ports.len()];
        for (port, dropped) in self.drops.take(&mut self.tracer)? {
            readings[port].drops.push(dropped);
        }
        if !self.sees_messages() {
            return Ok(readings);
        }
        for (index, counted) in all_counted.iter().enumerate() {
            self.ports[index].note(counted);
            self.explainer.note_readers(&counted.readers);
            readings[index].messages = Some(messages(counted, self.ports[index].is_paired()));
        }

        let now = clock::now_ns();
        for event in self.explainer.drain(&mut self.tracer, now) {
            let port = event.flow as usize;
            let is_paired = self.ports[port].is_paired();
            let stall = self.explainer.ended(&self.tracer, &event, is_paired);
            readings[port].stalls.extend(stall);
        }
        if self.should_search(&readings, now) {
            self.search(listeners, &mut readings, now)?;
        }
        for (reading, counted) in readings.iter_mut().zip(&all_counted) {
            reading.stalls.sort_by_key(|stall| stall.start_ns);
            self.explainer.name_stack_of_longest(&mut reading.stalls);
            if let Some(messages) = &reading.messages
                && messages
                    .wait
                    .percentile(99.0)
                    .max(messages.total.percentile(99.0))
                    > Some(QUICK_NS)
            {
                let is_in_reply = messages.reply.sum_ns > messages.wait.sum_ns;
                let time = self.looked_ns..now;
                reading.blame = self.explainer.blame_slowness(
                    &self.tracer,
                    &counted.readers,
                    time,
                    is_in_reply,
                );
            }
        }
        if now / FORGETTING_PERIOD_NS != self.looked_ns / FORGETTING_PERIOD_NS {
            self.tracer.forget_awaited()?;
        }
        self.looked_ns = now;
        Ok(readings)
    }
}
