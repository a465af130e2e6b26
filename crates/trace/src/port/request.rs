//! One request on its way through a server, and the threads that handle it.

use std::collections::{HashMap, VecDeque};

use shortwire_sys::trace::Event;

use crate::step::{Leg, Step};
use crate::timeline::Timeline;

/// Reads further apart than this are not one batch.
const BURST_GAP_NS: u64 = 50_000;
const MOST_WAITS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub ns: u64,
    pub cpu: u16,
    pub thread: u32,
}

impl From<&Event> for Moment {
    fn from(event: &Event) -> Self {
        Self { ns: event.ns, cpu: event.cpu, thread: event.thread }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub arrived: Moment,
    pub buffer: u64,
    pub flow: u32,
    pub id: u32,
    pub digest: u32,
    /// False if it came so late in a sampling window that only a quick one could be seen to its end.
    pub is_measured: bool,
    pub socket: u64,
    pub queued: Option<Moment>,
    pub read: Option<Moment>,
    /// Of its reader: the number of sleeps so far, and of the run of reads that it was in.
    pub sleeps: u32,
    pub burst: u64,
}

impl Request {
    pub fn new(arrival: &Event, is_measured: bool) -> Self {
        let Event { buffer, flow, id, digest, .. } = *arrival;
        Self {
            arrived: arrival.into(),
            buffer,
            flow,
            id,
            digest,
            is_measured,
            socket: 0,
            queued: None,
            read: None,
            sleeps: 0,
            burst: 0,
        }
    }

    /// When it was last seen.
    pub fn last_ns(&self) -> u64 {
        self.read.or(self.queued).unwrap_or(self.arrived).ns
    }

    /// Its way so far, and through `reply` if it has one.
    pub fn timeline(&self, reply: Option<&Event>, threads: &Threads) -> Timeline {
        let mut timeline = Timeline::new(self.arrived.ns);
        timeline.sample.socket =
            if self.queued.is_some() { self.socket } else { reply.map_or(0, |reply| reply.socket) };
        for (step, moment) in [
            (Step::Softirq, Some(self.arrived)),
            (Step::TransportInput, self.queued),
            (Step::Copy, self.read),
        ] {
            moment
                .into_iter()
                .for_each(|moment| timeline.mark(Leg::Server.at(step), moment.ns, Some(moment.cpu)));
        }
        reply.into_iter().for_each(|reply| mark_sending(&mut timeline, reply));
        // Another thread's waits may have nothing to do with this request.
        let thread = self.read.map(|read| read.thread).or(reply.map(|reply| reply.thread));
        let until_ns =
            reply.filter(|reply| Some(reply.thread) == thread).map_or(self.last_ns(), |reply| reply.ns);
        let from_ns = self.queued.filter(|queued| Some(queued.thread) != thread).unwrap_or(self.arrived).ns;
        let runs = thread
            .and_then(|thread| threads.all.get(&thread))
            .into_iter()
            .flat_map(|thread| thread.runs.iter().rev());
        runs.take_while(|run| run.ns > from_ns)
            .for_each(|run| timeline.carve_wait(run, from_ns, until_ns, Leg::Server));
        timeline
    }
}

pub fn mark_sending(timeline: &mut Timeline, reply: &Event) {
    timeline.mark(Leg::Server.at(Step::Application), reply.since_ns, Some(reply.cpu));
    timeline.mark(Leg::Server.at(Step::IpOutput), reply.ns, Some(reply.cpu));
}

#[derive(Default)]
struct Thread {
    runs: VecDeque<Event>,
    last_ns: u64,
    /// The number of its run of reads, while that lasts, and its sleeps and time at the last of them.
    burst: Option<(u64, u32, u64)>,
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

    pub fn note_run(&mut self, run: &Event) {
        let runs = &mut self.of(run).runs;
        if runs.len() == MOST_WAITS {
            runs.pop_front();
        }
        runs.push_back(*run);
    }

    /// Returns the number of the run of reads that this one is in. A send, a sleep or a pause ends a run.
    pub fn note_read(&mut self, read: &Event) -> u64 {
        self.bursts += 1;
        let fresh = self.bursts;
        let burst = &mut self.of(read).burst;
        let ongoing = burst
            .filter(|&(_, sleeps, ns)| sleeps == read.sleeps && read.ns.saturating_sub(ns) < BURST_GAP_NS);
        burst.insert((ongoing.map_or(fresh, |(number, ..)| number), read.sleeps, read.ns)).0
    }

    pub fn note_send(&mut self, reply: &Event) {
        self.of(reply).burst = None;
    }

    pub fn forget_before(&mut self, ns: u64) {
        self.all.retain(|_, thread| thread.last_ns >= ns);
    }
}
