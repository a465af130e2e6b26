//! Whole hosts, against all rules at once.

use proptest::prelude::*;
use serde_json::Value;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::Snapshot;

use super::fixture::Host;
use crate::doctor::{Extras, diagnose};

#[test]
fn a_healthy_host_passes_every_check() {
    let doctor = Host::healthy().doctor();
    assert_eq!(
        (doctor.findings, doctor.checks_skipped, doctor.lost.total),
        (vec![], vec![], Some(0))
    );
    assert_eq!(doctor.checks_passed.len(), super::all().count());
}

#[test]
fn with_nothing_to_look_at_no_check_that_applies_passes() {
    let nothing = Snapshot {
        absent: vec![shortwire_model::snapshot::Absent {
            what: "conntrack".into(),
            reason: "no file".into(),
        }],
        ..Snapshot::default()
    };
    for before in [None, Some(&nothing)] {
        let doctor = diagnose(before, &nothing, Goal::Latency, Extras::default()).unwrap();
        assert_eq!(
            (doctor.findings, doctor.checks_passed, doctor.lost.total),
            (vec![], vec![], None)
        );
    }
}

/// The host of Makita's "Boost UDP Transaction Performance": 20 cores, and an 82599 whose table
/// reaches 16 queues.
fn makita() -> Host {
    let mut host = Host::new(20, 20, |cpu| cpu / 5 % 2);
    host.use_queues(0..16)
        .sockets(1)
        .unpin()
        .load(0..20, 0.0, 0.3);
    host
}

#[track_caller]
fn next_step(host: &Host, id: &str) -> String {
    let doctor = host.doctor();
    assert!(
        doctor.findings[0].id == id && doctor.counts.problems > 0,
        "{:#?}",
        doctor.findings
    );
    doctor.findings[0].fix.clone()
}

#[test]
fn each_of_makitas_observations_leads_to_his_next_step() {
    let node_0: Vec<usize> = (0..5).chain(10..15).collect();
    let mut host = makita();
    host.place_irqs(|queue| node_0[queue % 10])
        .load(node_0.clone(), 1.0, 0.0);
    assert!(next_step(&host, "irqs-stacked").contains("104:4 105:5 106:6"));

    let mut host = makita();
    host.load(0..16, 1.0, 0.0);
    // CPUs 16-19 are on node 1, and so are those of the queues that get them.
    assert!(
        next_step(&host, "more-cores-than-queues").contains("in 5:10020 6:20040 7:40080 8:80100;")
    );

    (6..10).for_each(|queue| {
        host.now.nics[0].queues[queue].rps_cpus = Some(CpuSet::from_iter([queue, queue + 10]))
    });
    assert!(next_step(host.load(0..20, 0.98, 0.02), "shared-socket").contains("SO_REUSEPORT"));

    assert!(
        next_step(
            host.sockets(20).load(0..20, 0.6, 0.37),
            "reuseport-unsteered"
        )
        .contains("SO_ATTACH_REUSEPORT_CBPF")
    );
    host.finding("unpinned-workers", shortwire_model::doctor::Severity::Info);
}

#[test]
fn a_cpu_or_nic_that_comes_or_goes_is_a_gap() {
    for is_gone in [true, false] {
        let mut host = Host::healthy();
        let short = if is_gone {
            &mut host.now
        } else {
            &mut host.before
        };
        short.cpus.remove(1);
        short.nics.clear();
        host.assert_no_problem();
        assert_eq!(
            host.doctor().notes.concat().contains("eth0, CPU 1"),
            is_gone
        );
    }
}

#[test]
fn counters_that_were_reset_are_a_gap() {
    let mut host = Host::healthy();
    std::mem::swap(&mut host.before, &mut host.now);
    host.before.uptime_ns = Some(1);
    host.now.uptime_ns = Some(1_000_000_001);
    host.assert_no_problem();
}

#[test]
fn snapshots_that_dont_belong_together_are_refused() {
    let mut host = Host::healthy();
    let refusal = |before, now| {
        diagnose(Some(before), now, Goal::Throughput, Extras::default())
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(&host.now, &host.before).contains("wrong order"));
    host.before.boot_id = Some("a".into());
    host.now.boot_id = Some("b".into());
    assert!(
        diagnose(
            Some(&host.before),
            &host.now,
            Goal::Throughput,
            Extras::default()
        )
        .is_err()
    );
}

fn scramble(value: &mut Value, random: &mut fastrand::Rng) {
    match value {
        Value::Number(_) if random.u8(..12) == 0 => {
            *value = [0, 1, 3, 8191, u64::from(u32::MAX), u64::MAX][random.usize(..6)].into()
        }
        Value::Array(items) => {
            items.retain(|_| random.u8(..20) > 0);
            items.iter_mut().for_each(|item| scramble(item, random));
        }
        Value::Object(fields) => {
            fields.retain(|_, _| random.u8(..40) > 0);
            let is_narrow = |name: &str| {
                [
                    "index", "number", "pid", "id", "rx_irq", "tx_irq", "owners", "version",
                ]
                .contains(&name)
            };
            fields
                .iter_mut()
                .filter(|(name, _)| !is_narrow(name))
                .for_each(|(_, field)| scramble(field, random));
        }
        _ => {}
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_finding_on_any_snapshots_has_evidence_and_a_fix(seed: u64, is_latency: bool) {
        let (mut random, mut host) = (fastrand::Rng::with_seed(seed), makita());
        host.load(0..16, 1.0, 0.0);
        let [before, now]: [Snapshot; 2] = [&host.before, &host.now].map(|snapshot| {
            let mut value = serde_json::to_value(snapshot).unwrap();
            scramble(&mut value, &mut random);
            serde_json::from_value(value).unwrap()
        });
        let goal = if is_latency { Goal::Latency } else { Goal::Throughput };
        let frame = crate::top::frame(&before, &now, goal, Extras::default());
        for finding in frame.map(|top| top.findings).unwrap_or_default() {
            prop_assert!(!finding.evidence.is_empty() && !finding.fix.is_empty(), "{finding:?}");
        }
    }
}
