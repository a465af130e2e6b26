//! Turns a port's samples and counters into its document.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;

use shortwire_base::parameter::{NETNS, PID, TCP};
use shortwire_measure::Distribution;
use shortwire_model::explain::{Cpu, Explain, Port, Socket, StageTime};
use shortwire_model::units::show_share;
use shortwire_sys::trace::{Count, DropCount};

use super::follower::Follower;
use super::stalls;
use crate::layout::Layout;
use crate::processes::Processes;
use crate::step::{Leg, Step};
use crate::tail;
use crate::timeline::Sample;
use crate::waterfall::{self, Waterfall};

/// What the counters gained while we watched.
#[derive(Default)]
pub struct Totals {
    pub counts: Vec<Count>,
    pub drops: Vec<DropCount>,
    pub is_partial: bool,
}

/// One reading of the probes' counters.
pub struct Counters {
    pub counts: Vec<Count>,
    pub drops: Vec<DropCount>,
}

/// The packets of one socket or one CPU.
#[derive(Default, PartialEq)]
struct Packets {
    arrived: u64,
    read: u64,
    sent: u64,
}

/// A part of the way through the server, and the samples that cover it. Paired requests have one
/// part. Otherwise receiving and sending are a part each.
struct Part<'a> {
    layout: Layout,
    samples: &'a [Sample],
}

impl Totals {
    pub fn between(before: &Counters, after: &Counters, is_partial: bool) -> Self {
        let earlier: HashMap<_, _> = before
            .counts
            .iter()
            .map(|count| ((count.socket, count.cpu), *count))
            .collect();
        let count = |now: &Count| {
            let then = earlier
                .get(&(now.socket, now.cpu))
                .copied()
                .unwrap_or_default();
            Count {
                arrived: now.arrived - then.arrived,
                read: now.read - then.read,
                sent: now.sent - then.sent,
                ..*now
            }
        };
        Self {
            counts: after.counts.iter().map(count).collect(),
            drops: crate::drops::since(&before.drops, &after.drops),
            is_partial,
        }
    }

    fn sum(&self, part: fn(&Count) -> u64) -> u64 {
        self.counts.iter().map(part).sum()
    }

    fn by<K: Ord>(&self, key: impl Fn(&Count) -> K) -> BTreeMap<K, Packets> {
        let mut sums: BTreeMap<K, Packets> = BTreeMap::new();
        for count in &self.counts {
            let sum = sums.entry(key(count)).or_default();
            sum.arrived += count.arrived;
            sum.read += count.read;
            sum.sent += count.sent;
        }
        sums
    }
}

/// Whether the server's packets are known to be replies to single requests.
pub fn is_paired(follower: &Follower) -> bool {
    let found = &follower.found;
    let tally = follower.tally();
    let doubtful = tally.doubtful + tally.orphans.saturating_sub(found.strangers);
    found.whole.offered > 0 && tally.proven >= 9 * doubtful
}

/// Requests that were read and never answered. `None` where that can't be told.
pub fn unanswered(follower: &Follower, totals: &Totals, sampled: f64) -> Option<u64> {
    let found = &follower.found;
    let sent = totals.sum(|count| count.sent);
    if follower.is_tcp || totals.is_partial || !(is_paired(follower) || sent == 0) {
        return None;
    }
    let dropped = totals
        .drops
        .iter()
        .filter(|drop| drop.is_request)
        .map(|drop| drop.count)
        .sum();
    // A train that a socket takes whole is one read.
    let taken = if follower.sees_reads && !follower.sockets.took_trains {
        totals.sum(|count| count.read)
    } else {
        totals.sum(|count| count.arrived).saturating_sub(dropped)
    };
    if sampled == 1.0 {
        // A request whose reply could not be told from another's is left over, and so is that
        // reply.
        let left_over =
            (found.unanswered + found.strangers).saturating_sub(follower.tally().orphans);
        return Some(left_over.min(taken));
    }
    // The counters also differ by the requests that the server had in hand at the end.
    let difference = taken.saturating_sub(sent);
    let were_in_hand = found.unanswered == 0 && difference <= 2 * found.most_in_hand as u64;
    Some(if were_in_hand { 0 } else { difference })
}

pub fn add_stalls(document: &mut Explain, stalls: stalls::Summary) {
    // The windows may have missed it, but a request did wait that long.
    if let Some(port) = &mut document.port
        && let Some(times) = &mut port.time_ns
        && let Some(worst) = stalls.stalls.first()
    {
        times.max = times.max.max(worst.duration_ns);
    }
    if let Some(tail) = stalls.as_tail(document.tail.as_ref()) {
        document.tail = Some(tail);
    }
    document.stalls = Some(stalls.stalls);
}

impl<'a> Part<'a> {
    fn new(steps: RangeInclusive<Step>, samples: &'a [Sample]) -> Self {
        let at = |step| Leg::Server.at(step);
        let carved = [
            vec![at(Step::Wakeup), at(Step::ContextSwitch)],
            vec![at(Step::Retransmission)],
        ];
        let layout = Layout::new(at(*steps.start())..=at(*steps.end()), &carved, samples);
        Self { layout, samples }
    }
}

/// The stages of each group of samples.
fn stages_by<K: Ord>(
    parts: &[Part<'_>],
    key: impl Fn(&Sample) -> Option<K>,
) -> BTreeMap<K, Vec<StageTime>> {
    let mut stages: BTreeMap<K, Vec<StageTime>> = BTreeMap::new();
    for part in parts {
        let mut groups: BTreeMap<K, Vec<&Sample>> = BTreeMap::new();
        for sample in part.samples {
            if let Some(key) = key(sample) {
                groups.entry(key).or_default().push(sample);
            }
        }
        for (key, group) in groups {
            let times = Waterfall::new(&part.layout, group.into_iter(), None).times();
            stages.entry(key).or_default().extend(times);
        }
    }
    stages
}

fn sockets(
    parts: &[Part<'_>],
    follower: &Follower,
    totals: &Totals,
    processes: &Processes,
) -> Vec<Socket> {
    let mut stages = stages_by(parts, |sample| Some(sample.socket));
    let mut sockets = Vec::new();
    for (inode, packets) in totals.by(|count| count.socket) {
        if packets.read + packets.sent == 0 {
            continue;
        }
        let tasks = follower.found.readers.get(&inode).into_iter().flatten();
        let readers: BTreeSet<_> = tasks.map(|&task| processes.describe(task)).collect();
        sockets.push(Socket {
            inode: (inode != 0).then_some(inode),
            readers: readers.into_iter().collect(),
            read: follower.sees_reads.then_some(packets.read),
            sent: packets.sent,
            stages: stages.remove(&inode).unwrap_or_default(),
        });
    }
    sockets
}

fn cpus(parts: &[Part<'_>], follower: &Follower, totals: &Totals) -> Vec<Cpu> {
    let arrival = Leg::Server.at(Step::Softirq);
    let sending = Leg::Server.at(Step::IpOutput);
    let mut stages = stages_by(parts, |sample| {
        sample.cpu(arrival).or(sample.cpu(sending)).map(u32::from)
    });
    let mut cpus = Vec::new();
    for (cpu, packets) in totals.by(|count| count.cpu) {
        if packets == Packets::default() {
            continue;
        }
        cpus.push(Cpu {
            id: cpu as usize,
            arrived: packets.arrived,
            read: follower.sees_reads.then_some(packets.read),
            sent: packets.sent,
            stages: stages.remove(&cpu).unwrap_or_default(),
        });
    }
    cpus
}

/// Fills in what comes from the samples: the stages, the tail and the time in the server.
fn add_stages(
    document: &mut Explain,
    port: &mut Port,
    parts: &[Part<'_>],
    follower: &Follower,
    processes: &Processes,
) {
    let found = &follower.found;
    let waterfalls: Vec<Waterfall<'_>> = parts
        .iter()
        .map(|part| Waterfall::new(&part.layout, part.samples.iter(), None))
        .collect();
    let first = &waterfalls[0];
    let kept = parts[0].samples.len();
    document.stages = waterfalls.iter().flat_map(Waterfall::stages).collect();
    let matched = waterfalls.iter().map(|waterfall| waterfall.matched.len());
    document.samples = matched.max().unwrap_or(0) as u64;
    document.tail = tail::find(&document.stages, &first.tail, processes, false);
    // An unanswered request was followed as far as it went.
    let followed = if port.is_paired && !follower.is_tcp {
        found.whole.offered + found.unanswered
    } else {
        found.handled
    };
    let fitting = first.matched.len() as f64 / kept.max(1) as f64;
    document.matched = (found.arrived > 0 && kept > 0)
        .then(|| (followed as f64 / found.arrived as f64).min(1.0) * fitting);
    waterfall::add_up(document, port.is_paired);
    if port.is_paired
        && let Some(slowest) = first.matched.last()
    {
        let mut times = Distribution::new(slowest.total_ns);
        for sample in &first.matched {
            times.record(sample.total_ns, 1);
        }
        port.time_ns = times.summary(&[]);
    }
}

fn notes(port: &Port, follower: &Follower, totals: &Totals) -> Vec<String> {
    let mut notes = Vec::new();
    if port.is_paired && follower.is_tcp {
        notes.push(
            "Pipelined requests that the server reads in one go can't be told apart. They count \
             as one, which is timed to the first reply."
                .into(),
        );
    }
    if !port.is_paired && port.arrived > 0 && port.sent > 0 {
        let as_with = if follower.is_tcp {
            "pipelined requests or pushed data"
        } else {
            "a game's updates"
        };
        notes.push(format!(
            "What this server sends can't be paired with what it reads, as with {as_with}. So the \
             receiving and sending sides stand alone, and the time from a request to its reply is \
             unknown."
        ));
    }
    if port.sampled < 1.0 {
        notes.push(format!(
            "To bound the overhead, messages were followed for {} of the time. The counts and the \
             stalls cover all of it.",
            show_share(port.sampled)
        ));
    }
    if follower.sockets.took_trains {
        notes.push(
            "The server reads trains of datagrams whole (UDP_GRO), so it reads less often than \
             they come."
                .into(),
        );
    }
    if totals.is_partial {
        notes.push(
            "There were more than 65,536 pairs of socket and CPU, and the counts leave the rest \
             out."
                .into(),
        );
    }
    notes
}

pub fn complete(
    mut document: Explain,
    mut port: Port,
    follower: &Follower,
    totals: &Totals,
    processes: &Processes,
) -> Explain {
    let found = &follower.found;
    port.is_paired = is_paired(follower);
    let parts = if port.is_paired {
        vec![Part::new(Step::IpInput..=Step::Qdisc, &found.whole.samples)]
    } else {
        vec![
            Part::new(Step::IpInput..=Step::Copy, &found.receiving.samples),
            Part::new(Step::TransportOutput..=Step::Qdisc, &found.sending.samples),
        ]
    };
    add_stages(&mut document, &mut port, &parts, follower, processes);

    port.arrived = totals.sum(|count| count.arrived);
    port.sent = totals.sum(|count| count.sent);
    port.read = follower.sees_reads.then(|| totals.sum(|count| count.read));
    port.unanswered = unanswered(follower, totals, port.sampled);
    port.sockets = sockets(&parts, follower, totals, processes);
    port.cpus = cpus(&parts, follower, totals);

    if port.arrived + port.sent == 0 && document.kernel_drops.is_empty() {
        document.error = Some(format!(
            "no {} packet came to port {} or left it. Run this while the server has traffic, \
             check the port and {TCP}, and use {PID} or {NETNS} for a server in a container.",
            document.transport.to_string().to_uppercase(),
            port.number
        ));
    }
    document.notes.extend(notes(&port, follower, totals));
    document.notes.extend(waterfall::caveat(&document));
    Explain {
        port: Some(port),
        ..document
    }
}
