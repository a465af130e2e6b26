//! Turns a port's samples and counters into its document.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;

use shortwire_measure::Distribution;
use shortwire_model::explain::{Cpu, Explain, Port, Socket, StageTime};
use shortwire_model::units::show_share;
use shortwire_sys::trace::{Count, DropCount};

use super::follower::Follower;
use super::stalls;
use crate::layout::Layout;
use crate::processes::Processes;
use crate::step::{Leg, Slot, Step};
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

type Counters = (Vec<Count>, Vec<DropCount>);

impl Totals {
    pub fn between(before: &Counters, after: &Counters, is_partial: bool) -> Self {
        let earlier: HashMap<_, _> = before
            .0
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
            counts: after.0.iter().map(count).collect(),
            drops: crate::drops::since(&before.1, &after.1),
            is_partial,
        }
    }

    fn sum(&self, part: fn(&Count) -> u64) -> u64 {
        self.counts.iter().map(part).sum()
    }

    fn by<K: Ord>(&self, key: impl Fn(&Count) -> K) -> BTreeMap<K, [u64; 3]> {
        let mut sums: BTreeMap<K, [u64; 3]> = BTreeMap::new();
        for count in &self.counts {
            let [arrived, read, sent] = sums.entry(key(count)).or_default();
            (*arrived, *read, *sent) = (
                *arrived + count.arrived,
                *read + count.read,
                *sent + count.sent,
            );
        }
        sums
    }
}

/// Whether the server's packets are known to be replies to single requests.
pub fn is_paired(follower: &Follower) -> bool {
    let (found, tally) = (&follower.found, follower.tally());
    let doubtful = tally.doubtful + tally.orphans.saturating_sub(found.strangers);
    found.whole.offered > 0 && tally.proven >= 9 * doubtful
}

/// Requests that were read and never answered. `None` where that can't be told.
pub fn unanswered(follower: &Follower, totals: &Totals, sampled: f64) -> Option<u64> {
    let (found, sent) = (&follower.found, totals.sum(|count| count.sent));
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
    let taken = match follower.sees_reads && !follower.sockets.took_trains {
        true => totals.sum(|count| count.read),
        false => totals.sum(|count| count.arrived).saturating_sub(dropped),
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
    Some(
        if found.unanswered == 0 && difference <= 2 * found.most_in_hand as u64 {
            0
        } else {
            difference
        },
    )
}

pub fn add_stalls(document: &mut Explain, stalls: stalls::Summary) {
    // The windows may have missed it, but a request did wait that long.
    let times = document
        .port
        .as_mut()
        .and_then(|port| port.time_ns.as_mut());
    if let Some((times, worst)) = times.zip(stalls.stalls.first()) {
        times.max = times.max.max(worst.duration_ns);
    }
    document.tail = stalls
        .as_tail(document.tail.as_ref())
        .or(document.tail.take());
    document.stalls = Some(stalls.stalls);
}

fn layout(steps: RangeInclusive<Step>, samples: &[Sample]) -> Layout {
    let at = |step| Leg::Server.at(step);
    let carved = [
        vec![at(Step::Wakeup), at(Step::ContextSwitch)],
        vec![at(Step::Retransmission)],
    ];
    Layout::new(at(*steps.start())..=at(*steps.end()), &carved, samples)
}

/// The stages of each group of samples.
fn stages_by<K: Ord>(
    parts: &[(Layout, &[Sample])],
    key: impl Fn(&Sample) -> Option<K>,
) -> BTreeMap<K, Vec<StageTime>> {
    let mut stages: BTreeMap<K, Vec<StageTime>> = BTreeMap::new();
    for (layout, samples) in parts {
        let mut groups: BTreeMap<K, Vec<&Sample>> = BTreeMap::new();
        samples
            .iter()
            .filter_map(|sample| Some((key(sample)?, sample)))
            .for_each(|(key, sample)| groups.entry(key).or_default().push(sample));
        for (key, group) in groups {
            stages
                .entry(key)
                .or_default()
                .extend(Waterfall::new(layout, group.into_iter(), None).times());
        }
    }
    stages
}

fn notes(port: &Port, follower: &Follower, totals: &Totals) -> Vec<String> {
    let mut notes = Vec::new();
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
    let parts: Vec<(Layout, &[Sample])> = match port.is_paired {
        true => vec![(Step::IpInput..=Step::Qdisc, &found.whole)],
        false => vec![
            (Step::IpInput..=Step::Copy, &found.receiving),
            (Step::TransportOutput..=Step::Qdisc, &found.sending),
        ],
    }
    .into_iter()
    .map(|(steps, reservoir)| (layout(steps, &reservoir.samples), &reservoir.samples[..]))
    .collect();

    let waterfalls: Vec<Waterfall<'_>> = parts
        .iter()
        .map(|(layout, samples)| Waterfall::new(layout, samples.iter(), None))
        .collect();
    let (first, kept) = (&waterfalls[0], parts[0].1.len());
    document.stages = waterfalls.iter().flat_map(Waterfall::stages).collect();
    document.samples = waterfalls
        .iter()
        .map(|waterfall| waterfall.matched.len() as u64)
        .max()
        .unwrap_or(0);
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
    waterfall::add_up(&mut document, port.is_paired);
    if let Some(slowest) = first.matched.last().filter(|_| port.is_paired) {
        let mut times = Distribution::new(slowest.total_ns);
        first
            .matched
            .iter()
            .for_each(|sample| times.record(sample.total_ns, 1));
        port.time_ns = times.summary(&[]);
    }

    let reads = |count| follower.sees_reads.then_some(count);
    (port.arrived, port.sent) = (
        totals.sum(|count| count.arrived),
        totals.sum(|count| count.sent),
    );
    port.read = reads(totals.sum(|count| count.read));
    port.unanswered = unanswered(follower, totals, port.sampled);
    let mut stages = stages_by(&parts, |sample| Some(sample.socket));
    for (socket, [_, read, sent]) in totals
        .by(|count| count.socket)
        .into_iter()
        .filter(|(_, [_, read, sent])| read + sent > 0)
    {
        let readers = found
            .readers
            .get(&socket)
            .into_iter()
            .flatten()
            .map(|&task| processes.describe(task));
        port.sockets.push(Socket {
            inode: (socket != 0).then_some(socket),
            readers: readers.collect::<BTreeSet<_>>().into_iter().collect(),
            read: reads(read),
            sent,
            stages: stages.remove(&socket).unwrap_or_default(),
        });
    }
    let (arrival, sending): (Slot, Slot) = (
        Leg::Server.at(Step::Softirq),
        Leg::Server.at(Step::IpOutput),
    );
    let mut stages = stages_by(&parts, |sample| {
        sample.cpu(arrival).or(sample.cpu(sending)).map(u32::from)
    });
    for (cpu, [arrived, read, sent]) in totals
        .by(|count| count.cpu)
        .into_iter()
        .filter(|(_, counts)| *counts != [0; 3])
    {
        port.cpus.push(Cpu {
            id: cpu as usize,
            arrived,
            read: reads(read),
            sent,
            stages: stages.remove(&cpu).unwrap_or_default(),
        });
    }

    if port.arrived + port.sent == 0 && document.kernel_drops.is_empty() {
        document.error = Some(format!(
            "no {} packet came to port {} or left it. Run this while the server has traffic, \
             check the port and --tcp, and use --pid or --netns for a server in a container.",
            document.transport.to_string().to_uppercase(),
            port.number
        ));
    }
    document.notes.extend(
        notes(&port, follower, totals)
            .into_iter()
            .chain(waterfall::caveat(&document)),
    );
    Explain {
        port: Some(port),
        ..document
    }
}
