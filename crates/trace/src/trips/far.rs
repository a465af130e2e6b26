//! Puts the stages that another host measured on its own clock in place of a part of our remainder.
//!
//! Only durations cross over. The hosts can't say which of their messages are the same, so the far
//! side's columns are those of its own typical and slow messages, and are cut down where our
//! remainder has no room for them.

use shortwire_model::drops::KernelDrop;
use shortwire_model::explain::{Explain, Stage, Tail};
use shortwire_model::names::{Group, Side};

use crate::processes::Processes;
use crate::{tail, waterfall};

/// A server that got over this many times our requests had other clients: a quick warm-up can't
/// account for so many.
const OTHERS_FROM: f64 = 2.0;

fn total(stages: &[Stage], column: fn(&Stage) -> u64) -> u64 {
    stages.iter().map(column).sum()
}

/// Scales `ns`, a part of `whole`, by as much as makes the whole fit `room`.
fn shrink(ns: u64, whole: u64, room: u64) -> u64 {
    if whole <= room {
        ns
    } else {
        (u128::from(ns) * u128::from(room) / u128::from(whole)) as u64
    }
}

/// Shrinks the columns of `stages` to fit the room for each. The typical column shrinks evenly.
/// The p99 column first loses what it adds to the typical one.
fn fit(stages: &mut [Stage], typical_room: u64, tail_room: u64) {
    let base = |stage: &Stage| stage.tail_ns.min(stage.typical_ns);
    let typical_total = total(stages, |stage| stage.typical_ns);
    let base_total = total(stages, base);
    let excess_total = total(stages, |stage| stage.tail_ns) - base_total;
    let excess_room = tail_room.saturating_sub(base_total);
    for stage in stages {
        let excess = shrink(stage.tail_ns - base(stage), excess_total, excess_room);
        stage.tail_ns = shrink(base(stage), base_total, tail_room) + excess;
        stage.typical_ns = shrink(stage.typical_ns, typical_total, typical_room);
    }
}

fn had_other_clients(ours: &Explain, far: &Explain) -> bool {
    let (Some(run), Some(port)) = (&ours.run, &far.port) else {
        return false;
    };
    let warmup_share = run.setup.warmup_ns as f64 / run.figures.duration_ns.max(1) as f64;
    let sent = run.figures.counts.attempts() as f64 * (1.0 + warmup_share);
    port.arrived as f64 > OTHERS_FROM * sent
}

/// Replaces the stages outside the client, which start at index `first`, with the server's own.
/// The time that is left over is the network's.
fn replace_remainder(ours: &mut Explain, first: usize, mut server: Vec<Stage>) {
    let remainder: Vec<Stage> = ours
        .stages
        .extract_if(.., |stage| stage.side != Side::Client)
        .collect();
    // Where the far host saw no application stage, keep the time that the server's replies gave.
    if server.iter().all(|stage| stage.group != Group::Application) {
        let first_send = server.iter().position(|stage| stage.group == Group::Send);
        let at = first_send.unwrap_or(server.len());
        let reported = remainder.iter().filter(|stage| stage.side == Side::Server);
        server.splice(at..at, reported.cloned());
    }
    let typical_room = total(&remainder, |stage| stage.typical_ns);
    let tail_room = total(&remainder, |stage| stage.tail_ns);
    if total(&server, |stage| stage.typical_ns) > typical_room {
        let note = "The server's typical stages are scaled down, since they took longer than our \
                    round trip left for them.";
        ours.notes.push(note.into());
    }
    fit(&mut server, typical_room, tail_room);
    let network = Stage {
        name: "network".into(),
        side: Side::Network,
        group: Group::Network,
        covers: vec!["network".into()],
        typical_ns: typical_room - total(&server, |stage| stage.typical_ns),
        tail_ns: tail_room - total(&server, |stage| stage.tail_ns),
        ..Stage::default()
    };
    ours.stages
        .splice(first..first, std::iter::once(network).chain(server));
}

/// The tail of the joined `stages`. If either host had blamed the same stage, its finding is kept,
/// since that host also knows who held the CPU.
fn joined_tail(stages: &[Stage], ours: Option<Tail>, far: Option<Tail>) -> Option<Tail> {
    let found = tail::find(stages, &[], &Processes::default(), true)?;
    let excess_ns = found.excess_ns;
    let is_same = |known: &Tail| known.stage == found.stage && known.side == found.side;
    let known = ours.filter(is_same).or(far.filter(is_same));
    Some(tail::resized(known.unwrap_or(found), excess_ns))
}

/// Adds the server's drops, and takes back the note on unexplained losses if they explain all.
fn join_drops(ours: &mut Explain, far: Vec<KernelDrop>) {
    let far_drops: u64 = far.iter().map(|drop| drop.count).sum();
    let own_drops: u64 = ours.kernel_drops.iter().map(|drop| drop.count).sum();
    let lost = ours
        .counts
        .map_or(0, |counts| counts.lost.saturating_sub(counts.late));
    if far_drops > 0 && own_drops + far_drops >= lost {
        ours.notes
            .retain(|note| !note.starts_with(super::NO_DROP_SEEN));
    }
    ours.kernel_drops.extend(far);
}

/// `far` is the document of `explain --port` on the server's host, over the same run.
pub fn join(ours: &mut Explain, far: Explain) {
    let first_unseen = ours
        .stages
        .iter()
        .position(|stage| stage.side != Side::Client);
    let first = match first_unseen {
        Some(first) if !far.stages.is_empty() => first,
        _ => {
            let note = "The server's host saw too few of the requests to give its stages.";
            ours.notes.push(note.into());
            return;
        }
    };
    if had_other_clients(ours, &far) {
        let note =
            "The server had other clients too, and its stages are those of all their requests.";
        ours.notes.push(note.into());
    }
    replace_remainder(ours, first, far.stages);
    ours.tail = joined_tail(&ours.stages, ours.tail.take(), far.tail);
    waterfall::add_up(ours, true);
    join_drops(ours, far.kernel_drops);
    ours.stalls = far.stalls;
    ours.notes.push(
        "The server's columns come from its own typical and slow requests, so the split of p99 \
         between it and the network is an estimate. Its probes stayed on, so their cost is in the \
         unprobed round trips too."
            .into(),
    );
    for note in &far.notes {
        ours.notes.push(format!("On the server: {note}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn document(stages: &[(Side, Group, u64, u64)]) -> Explain {
        let stage = |&(side, group, typical_ns, tail_ns): &(Side, Group, u64, u64)| Stage {
            name: group.to_string(),
            side,
            group,
            typical_ns,
            tail_ns,
            ..Stage::default()
        };
        Explain {
            stages: stages.iter().map(stage).collect(),
            ..Explain::default()
        }
    }

    #[test]
    fn the_tail_is_as_long_as_the_table_says() {
        let mut ours = document(&[
            (Side::Client, Group::Send, 5, 5),
            (Side::Network, Group::Network, 100, 900),
        ]);
        ours.tail = tail::find(&ours.stages, &[], &Processes::default(), true);
        join(
            &mut ours,
            document(&[(Side::Server, Group::Application, 40, 240)]),
        );
        let tail = ours.tail.unwrap();
        assert_eq!((tail.side, tail.excess_ns), (Side::Network, 600));
        assert!(tail.summary.contains("600 ns longer"), "{}", tail.summary);
    }

    #[test]
    fn a_tail_that_the_client_caused_is_not_blamed_on_the_server() {
        let mut ours = document(&[
            (Side::Client, Group::Send, 5, 900),
            (Side::Network, Group::Network, 100, 110),
            (Side::Client, Group::Receive, 5, 5),
        ]);
        join(
            &mut ours,
            document(&[
                (Side::Server, Group::Wakeup, 20, 520),
                (Side::Server, Group::Application, 40, 40),
            ]),
        );
        let columns: Vec<_> = ours
            .stages
            .iter()
            .map(|stage| (stage.typical_ns, stage.tail_ns))
            .collect();
        assert_eq!(columns, [(5, 900), (40, 0), (20, 70), (40, 40), (5, 5)]);
        assert_eq!(
            (ours.typical_ns, ours.tail_ns, ours.tail.unwrap().side),
            (Some(110), Some(1015), Side::Client)
        );
    }
}
