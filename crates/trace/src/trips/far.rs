//! Puts the stages that another host measured on its own clock in place of a part of our remainder.
//!
//! Only durations cross over. The hosts can't say which of their messages are the same, so the far
//! side's columns are those of its own typical and slow messages, and are cut down where our
//! remainder has no room for them.

use shortwire_model::explain::{Explain, Stage, Tail};
use shortwire_model::names::{Group, Side};

use crate::processes::Processes;
use crate::{tail, waterfall};

/// This many times our own requests can't be only a quick warm-up.
const OTHERS_FROM: f64 = 2.0;

fn total(stages: &[Stage], column: fn(&Stage) -> u64) -> u64 {
    stages.iter().map(column).sum()
}

/// Shrinks the columns of `stages` to fit `room`: the typical one evenly, and of the other only
/// what it adds.
fn fit(stages: &mut [Stage], [typical_room, tail_room]: [u64; 2]) {
    let shrink = |ns: u64, of: u64, room: u64| {
        if of <= room {
            ns
        } else {
            (u128::from(ns) * u128::from(room) / u128::from(of)) as u64
        }
    };
    let base = |stage: &Stage| stage.tail_ns.min(stage.typical_ns);
    let [typical, bases, tails] = [
        |stage: &Stage| stage.typical_ns,
        base,
        |stage: &Stage| stage.tail_ns,
    ]
    .map(|column| total(stages, column));
    for stage in stages {
        let excess = shrink(
            stage.tail_ns - base(stage),
            tails - bases,
            tail_room.saturating_sub(bases),
        );
        stage.tail_ns = shrink(base(stage), bases, tail_room) + excess;
        stage.typical_ns = shrink(stage.typical_ns, typical, typical_room);
    }
}

/// `far` is the document of `explain --port` on the server's host, over the same run.
pub fn join(ours: &mut Explain, far: Explain) {
    let (first, mut inner) = (
        ours.stages
            .iter()
            .position(|stage| stage.side != Side::Client),
        far.stages,
    );
    let Some(first) = first.filter(|_| !inner.is_empty()) else {
        return ours
            .notes
            .push("The server's host saw too few of the requests to give its stages.".into());
    };
    let unseen: Vec<Stage> = ours
        .stages
        .extract_if(.., |stage| stage.side != Side::Client)
        .collect();
    if inner.iter().all(|stage| stage.group != Group::Application) {
        let at = inner
            .iter()
            .position(|stage| stage.group == Group::Send)
            .unwrap_or(inner.len());
        inner.splice(
            at..at,
            unseen
                .iter()
                .filter(|stage| stage.side == Side::Server)
                .cloned(),
        );
    }
    let room = [
        total(&unseen, |stage| stage.typical_ns),
        total(&unseen, |stage| stage.tail_ns),
    ];
    let sent = ours.run.as_ref().map(|run| {
        run.figures.counts.attempts() as f64
            * (1.0 + run.setup.warmup_ns as f64 / run.figures.duration_ns.max(1) as f64)
    });
    if far
        .port
        .zip(sent)
        .is_some_and(|(port, sent)| port.arrived as f64 > OTHERS_FROM * sent)
    {
        ours.notes.push(
            "The server had other clients too, and its stages are those of all their requests."
                .into(),
        );
    }
    if total(&inner, |stage| stage.typical_ns) > room[0] {
        ours.notes.push(
            "The server's typical stages are scaled down, since they took longer than our round \
             trip left for them."
                .into(),
        );
    }
    fit(&mut inner, room);
    let network = Stage {
        name: "network".into(),
        side: Side::Network,
        group: Group::Network,
        covers: vec!["network".into()],
        typical_ns: room[0] - total(&inner, |stage| stage.typical_ns),
        tail_ns: room[1] - total(&inner, |stage| stage.tail_ns),
        ..Stage::default()
    };
    ours.stages
        .splice(first..first, std::iter::once(network).chain(inner));
    let found = tail::find(&ours.stages, &[], &Processes::default(), true);
    // The host that has the stage also knows who held its CPU.
    let is_same = |known: &_| {
        Some(known)
            .zip(found.as_ref())
            .is_some_and(|(known, found): (&Tail, _)| {
                (&known.stage, known.side) == (&found.stage, found.side)
            })
    };
    let known = [ours.tail.take(), far.tail]
        .into_iter()
        .flatten()
        .find(is_same);
    ours.tail = found.map(|found| tail::resized(known.unwrap_or(found.clone()), found.excess_ns));
    waterfall::add_up(ours, true);
    let far_drops: u64 = far.kernel_drops.iter().map(|drop| drop.count).sum();
    let own_drops: u64 = ours.kernel_drops.iter().map(|drop| drop.count).sum();
    let lost = ours
        .counts
        .map_or(0, |counts| counts.lost.saturating_sub(counts.late));
    let is_all_explained = far_drops > 0 && own_drops + far_drops >= lost;
    ours.notes
        .retain(|note| !is_all_explained || !note.starts_with(super::NO_DROP_SEEN));
    ours.stalls = far.stalls;
    ours.kernel_drops.extend(far.kernel_drops);
    ours.notes.push(
        "The server's columns come from its own typical and slow requests, so the split of p99 \
         between it and the network is an estimate. Its probes stayed on, so their cost is in the \
         unprobed round trips too."
            .into(),
    );
    ours.notes.extend(
        far.notes
            .iter()
            .map(|note| format!("On the server: {note}")),
    );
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
