//! Runs every rule on one or two snapshots.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::doctor::{Counts, Doctor, Finding, Lost, Severity, Skipped};
use shortwire_model::drops::KernelDrop;
use shortwire_model::drops::{Cause, Traced};
use shortwire_model::names::Goal;
use shortwire_model::snapshot::Snapshot;

pub use crate::case::Extras;

use crate::case::Case;
use crate::rules::{self, Report};

/// Refuses two snapshots whose counters have nothing to do with each other.
fn check_pair(before: &Snapshot, now: &Snapshot) -> Result<()> {
    let differ = |a: &Option<String>, b: &Option<String>| a.is_some() && b.is_some() && a != b;
    let problem = if differ(&before.boot_id, &now.boot_id)
        || (before.boot_id.is_none() && differ(&before.hostname, &now.hostname))
    {
        "are of different hosts, or have a reboot between them. Give one of them alone."
    } else if before
        .namespace
        .zip(now.namespace)
        .is_some_and(|(a, b)| a != b)
    {
        "are of different network namespaces. Give one of them alone."
    } else if before
        .uptime_ns
        .zip(now.uptime_ns)
        .is_some_and(|(a, b)| a > b)
    {
        "are in the wrong order, or have a reboot between them. Give the earlier one first."
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("the two snapshots {problem}")))
}

/// A finding, and what decides its place in the list.
struct Ranked {
    finding: Finding,
    /// The rules' sections put causes before their symptoms.
    section: usize,
    /// The lost packets that it explains.
    weight: u64,
}

fn examine(case: &Case<'_>, doctor: &mut Doctor) -> Vec<Ranked> {
    let (mut ranked, is_outer) = (Vec::new(), case.is_outer);
    for (section, rule) in rules::by_section().filter(|(_, rule)| rule.applies_outside || !is_outer)
    {
        let mut report = Report::default();
        if let Err(reason) = (rule.check)(case, &mut report) {
            report.skip(reason);
        }
        if let Some((place, count)) = report.lost {
            let lost = doctor.lost.at(place);
            *lost = Some(lost.unwrap_or(0).saturating_add(count));
        }
        // Nothing lost inside a container is no news of the host around it.
        if let Some(place) = report.uncounted {
            doctor.lost.at(place).take_if(|lost| *lost == 0);
        }
        doctor.unexplained = doctor.unexplained.or(report.unexplained);
        for (finding, weight) in report.findings {
            let (id, why, cost) = (rule.id.into(), rule.why.into(), rule.cost.into());
            ranked.push(Ranked {
                finding: Finding {
                    id,
                    why,
                    cost,
                    is_outer,
                    ..finding
                },
                section,
                weight,
            });
        }
        for reason in report.skipped {
            let skipped = Skipped {
                id: rule.id.into(),
                reason: if is_outer {
                    format!("on the host, {reason}")
                } else {
                    reason
                },
            };
            doctor
                .checks_skipped
                .extend((!doctor.checks_skipped.contains(&skipped)).then_some(skipped));
        }
    }
    ranked
}

/// Most frequent first. The host's drops are a container's only if its way out leads through this
/// host.
fn kernel_drops(traced: &Traced, has_outer: bool) -> Vec<KernelDrop> {
    let mut counts: BTreeMap<_, u64> = BTreeMap::new();
    for drop in traced
        .drops
        .iter()
        .filter(|drop| has_outer || !drop.is_outer)
    {
        let is_routine = drop.cause() == Cause::Routine;
        *counts
            .entry((
                &drop.reason,
                &drop.place,
                drop.meaning(),
                drop.is_incoming,
                is_routine,
            ))
            .or_default() += drop.count;
    }
    let mut drops = Vec::new();
    for ((reason, place, meaning, is_request, is_routine), count) in counts {
        let (reason, place, meaning) = (reason.clone(), place.clone(), meaning.map(Into::into));
        drops.push(KernelDrop {
            reason,
            meaning,
            place,
            is_request,
            is_routine,
            count,
        });
    }
    drops.sort_by_key(|drop| Reverse(drop.count));
    drops
}

pub fn diagnose(
    before: Option<&Snapshot>,
    now: &Snapshot,
    goal: Goal,
    extras: Extras,
) -> Result<Doctor> {
    before.map_or(Ok(()), |before| check_pair(before, now))?;
    let case = Case::new(before, now, goal, &extras);
    let mut doctor = Doctor {
        version: DOCUMENT_VERSION,
        hostname: now.hostname.clone(),
        taken_at: now.taken_at.clone(),
        goal,
        samples: 1 + usize::from(before.is_some()),
        duration_ns: case.duration_ns,
        interfaces: now.nics.iter().map(|nic| nic.name.clone()).collect(),
        received_per_s: case.received().and_then(|count| case.per_s(count)),
        lost: Lost::default(),
        ..Doctor::default()
    };
    let mut ranked = examine(&case, &mut doctor);
    if let Some(outer) = case.outer() {
        ranked.extend(examine(&outer, &mut doctor));
    }
    // The sort is stable, so among equals the rules' order stands.
    ranked.sort_by_key(|each| {
        (
            Reverse(each.finding.severity),
            each.section,
            Reverse(each.weight),
        )
    });
    doctor.findings = ranked.into_iter().map(|each| each.finding).collect();
    let is_mentioned = |id: &str| {
        doctor.findings.iter().any(|finding| finding.id == id)
            || doctor.checks_skipped.iter().any(|skipped| skipped.id == id)
    };
    doctor.checks_passed = rules::all()
        .filter(|rule| !is_mentioned(rule.id))
        .map(|rule| rule.id.into())
        .collect();
    doctor.lost.total = doctor
        .lost
        .places()
        .into_iter()
        .filter_map(|(_, lost)| lost)
        .reduce(u64::saturating_add);
    let count = |severity| {
        doctor
            .findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    };
    let [critical, warning, info] =
        [Severity::Critical, Severity::Warning, Severity::Info].map(count);
    doctor.counts = Counts {
        critical,
        warning,
        info,
        problems: critical + warning,
        skipped: doctor.checks_skipped.len(),
    };
    if let Some(before) = before {
        let gone = before.nics.iter().filter(|old| {
            !now.nics
                .iter()
                .any(|nic| (&nic.name, nic.index) == (&old.name, old.index))
        });
        let mut gone: Vec<String> = gone.map(|nic| nic.name.clone()).collect();
        gone.extend(
            before
                .cpus
                .iter()
                .filter(|cpu| now.cpu(cpu.id).is_none())
                .map(|cpu| format!("CPU {}", cpu.id)),
        );
        let more = if gone.len() > 8 {
            format!(" and {} more", gone.split_off(8).len())
        } else {
            String::new()
        };
        doctor.notes.extend((!gone.is_empty()).then(|| {
            format!(
                "These went away between the samples, and are left out: {}{more}.",
                gone.join(", ")
            )
        }));
    }
    let kernel_drops = case
        .probes()
        .map(|traced| kernel_drops(traced, now.outer.is_some()));
    Ok(Doctor {
        kernel_drops,
        profile: extras.profile,
        ..doctor
    })
}
