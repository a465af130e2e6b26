//! One request on its way through a server, and the threads that handle it.

use std::collections::{HashMap, VecDeque};

use shortwire_sys::trace::{Activity, Event};

use crate::activity::History;
use crate::step::{Leg, Step};
use crate::timeline::{Handler, Timeline};

/// Reads further apart than this are not one batch.
const BURST_GAP_NS: u64 = 50_000;
const MOST_WAITS: usize = 256;
/// The probes report what a thread does only where that lasts this long.
const SHORTEST_SPAN_NS: u64 = 1_000_000;
/// A request that wakes its reader does so within this time.
const WAKE_NS: u64 = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub ns: u64,
    pub cpu: u16,
    pub thread: u32,
}

impl From<&Event> for Moment {
    fn from(event: &Event) -> Self {
        Self {
            ns: event.ns,
            cpu: event.cpu,
            thread: event.thread,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub arrived: Moment,
    pub buffer: u64,
    pub flow: u32,
    pub id: u32,
    pub digest: u32,
    pub has_known_id: bool,
    /// More than 1 for a train that has not been split.
    pub datagrams: u16,
    /// False if it came so late in a sampling window that only a quick one could be seen to its
    /// end.
    pub is_measured: bool,
    pub socket: u64,
    pub queued: Option<Moment>,
    pub read: Option<Moment>,
    /// The process that read it.
    pub process: u32,
    /// How often its reader had slept by then.
    pub sleeps: u32,
    /// The number of the burst of reads that it was in.
    pub burst: u64,
    /// Whether its socket had more to read.
    pub left_more: bool,
}

impl Request {
    pub fn new(arrival: &Event, is_measured: bool) -> Self {
        let Event {
            buffer,
            flow,
            id,
            digest,
            has_known_id,
            ..
        } = *arrival;
        Self {
            arrived: arrival.into(),
            buffer,
            flow,
            id,
            digest,
            has_known_id,
            datagrams: arrival.datagrams.max(1),
            is_measured,
            socket: 0,
            queued: None,
            read: None,
            process: 0,
            sleeps: 0,
            burst: 0,
            left_more: false,
        }
    }

    /// The datagrams of a train. Only the first one's payload is known.
    pub fn split(self) -> impl Iterator<Item = Self> {
        let first = Self {
            datagrams: 1,
            ..self
        };
        let later = Self {
            id: 0,
            digest: 0,
            has_known_id: false,
            ..first
        };
        std::iter::once(first).chain(std::iter::repeat_n(later, usize::from(self.datagrams) - 1))
    }

    /// Whether its reader sent `reply`, and had not slept since.
    pub fn is_answered_at_once(&self, reply: &Event) -> bool {
        self.read.is_some_and(|read| read.thread == reply.thread) && self.sleeps == reply.sleeps
    }

    /// How its reader came to read it.
    pub fn pickup(&self, threads: &Threads) -> Pickup {
        let Some((queued, read)) = self.queued.zip(self.read) else {
            return Pickup::WhileAwake;
        };
        let last_waking_ns = threads
            .runs_after(read.thread, queued.ns)
            .filter(|run| run.wake.slept && run.ns <= read.ns)
            .map(|run| run.since_ns)
            .max();
        match last_waking_ns {
            None => Pickup::WhileAwake,
            Some(waking_ns) if waking_ns <= queued.ns + WAKE_NS => Pickup::Woken,
            Some(_) => Pickup::AfterASleep,
        }
    }

    fn handler(
        &self,
        read: Moment,
        reply: Option<&Event>,
        threads: &Threads,
        history: &History,
    ) -> Handler {
        let spent = |from_ns: u64, to_ns: u64| {
            let mut spent = history.spent(read.thread, self.process, from_ns, to_ns);
            // It was running at the end, and that is reported only once it is over.
            spent.ns[Activity::Running as usize] += to_ns
                .saturating_sub(from_ns)
                .saturating_sub(spent.total_ns());
            spent
        };
        let has_read_since = threads
            .all
            .get(&read.thread)
            .is_some_and(|thread| thread.read_ns > read.ns);
        Handler {
            until_read: spent(self.arrived.ns, read.ns),
            until_reply: spent(read.ns, reply.map_or(read.ns, |reply| reply.ns)),
            set_it_aside: reply
                .is_some_and(|reply| has_read_since || !self.is_answered_at_once(reply)),
        }
    }

    /// When it was last seen.
    pub fn last_ns(&self) -> u64 {
        self.read.or(self.queued).unwrap_or(self.arrived).ns
    }

    /// Takes out the waits for a CPU of the thread that read it, or else of the one that replied.
    /// Another thread's waits may have nothing to do with this request.
    fn carve_waits(
        &self,
        timeline: &mut Timeline,
        reply: Option<&Event>,
        threads: &Threads,
        history: &History,
    ) {
        let thread = match (self.read, reply) {
            (Some(read), _) => read.thread,
            (None, Some(reply)) => reply.thread,
            (None, None) => return,
        };
        let from_ns = match self.queued {
            Some(queued) if queued.thread != thread => queued.ns,
            _ => self.arrived.ns,
        };
        let until_ns = match reply {
            Some(reply) if reply.thread == thread => reply.ns,
            _ => self.last_ns(),
        };
        for run in threads.runs_after(thread, from_ns) {
            let holds = history.holds(run.cpu, run.since_ns, run.ns);
            timeline.carve_wait(run, holds, from_ns, until_ns, Leg::Server);
        }
    }

    /// Its way so far, and through `reply` if it has one.
    pub fn timeline(
        &self,
        reply: Option<&Event>,
        threads: &Threads,
        history: &History,
    ) -> Timeline {
        let mut timeline = Timeline::new(self.arrived.ns);
        timeline.sample.socket = if self.queued.is_some() {
            self.socket
        } else {
            reply.map_or(0, |reply| reply.socket)
        };
        timeline.sample.process = self.process;
        for (step, moment) in [
            (Step::Softirq, Some(self.arrived)),
            (Step::TransportInput, self.queued),
            (Step::Copy, self.read),
        ] {
            if let Some(moment) = moment {
                timeline.mark(Leg::Server.at(step), moment.ns, Some(moment.cpu));
            }
        }
        if let Some(reply) = reply {
            mark_sending(&mut timeline, reply);
        }
        self.carve_waits(&mut timeline, reply, threads, history);
        if let Some(read) = self.read
            && timeline.sample.total_ns >= SHORTEST_SPAN_NS
        {
            timeline.sample.handler = Some(Box::new(self.handler(read, reply, threads, history)));
        }
        timeline
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pickup {
    /// The request woke its reader.
    Woken,
    WhileAwake,
    /// The reader slept on while the request waited, as one does that works by a clock.
    AfterASleep,
}

pub fn mark_sending(timeline: &mut Timeline, reply: &Event) {
    timeline.mark(
        Leg::Server.at(Step::Application),
        reply.since_ns,
        Some(reply.cpu),
    );
    timeline.mark(Leg::Server.at(Step::IpOutput), reply.ns, Some(reply.cpu));
}

/// Reads by one thread with no send, sleep or pause between them.
#[derive(Clone, Copy)]
struct Burst {
    number: u64,
    /// The thread's count of sleeps, and the time, at the last of the reads.
    sleeps: u32,
    last_ns: u64,
}

#[derive(Default)]
struct Thread {
    runs: VecDeque<Event>,
    last_ns: u64,
    read_ns: u64,
    burst: Option<Burst>,
}

#[derive(Default)]
pub struct Threads {
    all: HashMap<u32, Thread>,
    bursts: u64,
}

impl Threads {
    fn of(&mut self, event: &Event) -> &mut Thread {
        let thread = self.all.entry(event.thread).or_default();
        thread.last_ns = event.ns;
        thread
    }

    /// Latest first.
    fn runs_after(&self, thread: u32, ns: u64) -> impl Iterator<Item = &Event> {
        let runs = self
            .all
            .get(&thread)
            .into_iter()
            .flat_map(|thread| thread.runs.iter().rev());
        runs.take_while(move |run| run.ns > ns)
    }

    pub fn note_run(&mut self, run: &Event) {
        let runs = &mut self.of(run).runs;
        if runs.len() == MOST_WAITS {
            runs.pop_front();
        }
        runs.push_back(*run);
    }

    /// Returns the number of the burst that this read is in.
    pub fn note_read(&mut self, read: &Event) -> u64 {
        self.bursts += 1;
        let fresh = self.bursts;
        let thread = self.of(read);
        thread.read_ns = read.ns;
        let continues = |burst: Burst| {
            burst.sleeps == read.sleeps && read.ns.saturating_sub(burst.last_ns) < BURST_GAP_NS
        };
        let number = match thread.burst {
            Some(burst) if continues(burst) => burst.number,
            _ => fresh,
        };
        thread.burst = Some(Burst {
            number,
            sleeps: read.sleeps,
            last_ns: read.ns,
        });
        number
    }

    pub fn note_send(&mut self, reply: &Event) {
        self.of(reply).burst = None;
    }

    pub fn forget_before(&mut self, ns: u64) {
        self.all.retain(|_, thread| thread.last_ns >= ns);
    }
}
