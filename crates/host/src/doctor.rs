//! Runs every rule on one or two snapshots.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::doctor::{Counts, Doctor, Finding, Lost, Severity, Skipped};
use shortwire_model::drops::{Cause, KernelDrop, Traced};
use shortwire_model::names::Goal;
use shortwire_model::snapshot::Snapshot;

pub use crate::delta::Extras;

use crate::delta::{HostDelta, socket_name};
use crate::rules::{self, Report};

/// Whether both are known, and are not the same.
fn differ<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
    a.is_some() && b.is_some() && a != b
}

/// Refuses two snapshots whose counters have nothing to do with each other.
fn check_pair(before: &Snapshot, now: &Snapshot) -> Result<()> {
    let is_other_host = differ(&before.boot_id, &now.boot_id)
        || (before.boot_id.is_none() && differ(&before.hostname, &now.hostname));
    let is_reversed = before
        .uptime_ns
        .zip(now.uptime_ns)
        .is_some_and(|(before, now)| before > now);
    let problem = if is_other_host {
        "are of different hosts, or have a reboot between them. Give one of them alone."
    } else if differ(&before.namespace, &now.namespace) {
        "are of different network namespaces. Give one of them alone."
    } else if is_reversed {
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

fn examine(delta: &HostDelta<'_>, doctor: &mut Doctor) -> Vec<Ranked> {
    let is_outer = delta.is_outer;
    let mut ranked = Vec::new();
    for (section, rule) in rules::by_section() {
        if is_outer && !rule.applies_outside {
            continue;
        }
        let mut report = Report::default();
        if let Err(reason) = (rule.check)(delta, &mut report) {
            report.skip(reason);
        }
        if let Some((place, count)) = report.lost {
            let lost = doctor.lost.at(place);
            *lost = Some(lost.unwrap_or(0).saturating_add(count));
        }
        // If a rule could not count at a place, a total of 0 there would mislead: it may be the
        // container's, and say nothing of the host around it.
        if let Some(place) = report.uncounted {
            doctor.lost.at(place).take_if(|lost| *lost == 0);
        }
        doctor.unexplained = doctor.unexplained.or(report.unexplained);
        for (finding, weight) in report.findings {
            let finding = Finding {
                id: rule.id.into(),
                why: rule.why.into(),
                cost: rule.cost.into(),
                is_outer,
                ..finding
            };
            ranked.push(Ranked {
                finding,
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
            if !doctor.checks_skipped.contains(&skipped) {
                doctor.checks_skipped.push(skipped);
            }
        }
    }
    ranked
}

/// Most frequent first. The host's drops are a container's only if its way out leads through this
/// host.
fn kernel_drops(traced: &Traced, has_outer: bool) -> Vec<KernelDrop> {
    let mut counts: BTreeMap<_, u64> = BTreeMap::new();
    for drop in &traced.drops {
        if drop.is_outer && !has_outer {
            continue;
        }
        let is_routine = drop.cause() == Cause::Routine;
        let key = (
            &drop.reason,
            &drop.place,
            drop.meaning(),
            drop.is_incoming,
            is_routine,
        );
        *counts.entry(key).or_default() += drop.count;
    }
    let mut drops = Vec::new();
    for ((reason, place, meaning, is_request, is_routine), count) in counts {
        drops.push(KernelDrop {
            reason: reason.clone(),
            meaning: meaning.map(Into::into),
            place: place.clone(),
            is_request,
            is_routine,
            count,
        });
    }
    drops.sort_by_key(|drop| Reverse(drop.count));
    drops
}

/// The ids of the rules that found nothing and were not skipped.
fn passed_checks(doctor: &Doctor) -> Vec<String> {
    let is_mentioned = |id: &str| {
        doctor.findings.iter().any(|finding| finding.id == id)
            || doctor.checks_skipped.iter().any(|skipped| skipped.id == id)
    };
    rules::all()
        .filter(|rule| !is_mentioned(rule.id))
        .map(|rule| rule.id.into())
        .collect()
}

fn counts(doctor: &Doctor) -> Counts {
    let count = |severity| {
        let findings = doctor.findings.iter();
        findings
            .filter(|finding| finding.severity == severity)
            .count()
    };
    let critical = count(Severity::Critical);
    let warning = count(Severity::Warning);
    Counts {
        critical,
        warning,
        info: count(Severity::Info),
        problems: critical + warning,
        skipped: doctor.checks_skipped.len(),
    }
}

fn note_on_accelerated(now: &Snapshot) -> Option<String> {
    let accelerated = now
        .sockets
        .iter()
        .flatten()
        .filter(|socket| socket.is_accelerated);
    let mut names: Vec<String> = accelerated.map(socket_name).collect();
    names.sort();
    names.dedup();
    (!names.is_empty()).then(|| {
        format!(
            "`accelerate` takes the packets of {} past the kernel, so their counts and drops \
             can't be seen here. It reports them when the program ends.",
            names.join(", ")
        )
    })
}

/// Names the interfaces and CPUs that only the first sample has, if there are any.
fn note_on_vanished(before: &Snapshot, now: &Snapshot) -> Option<String> {
    const SHOWN: usize = 8;
    let mut gone = Vec::new();
    for old in &before.nics {
        let remains = now
            .nics
            .iter()
            .any(|nic| nic.name == old.name && nic.index == old.index);
        if !remains {
            gone.push(old.name.clone());
        }
    }
    for cpu in &before.cpus {
        if now.cpu(cpu.id).is_none() {
            gone.push(format!("CPU {}", cpu.id));
        }
    }
    if gone.is_empty() {
        return None;
    }
    let more = if gone.len() > SHOWN {
        format!(" and {} more", gone.len() - SHOWN)
    } else {
        String::new()
    };
    gone.truncate(SHOWN);
    Some(format!(
        "These went away between the samples, and are left out: {}{more}.",
        gone.join(", ")
    ))
}

pub fn diagnose(
    before: Option<&Snapshot>,
    now: &Snapshot,
    goal: Goal,
    extras: Extras,
) -> Result<Doctor> {
    if let Some(before) = before {
        check_pair(before, now)?;
    }
    let delta = HostDelta::new(before, now, goal, &extras);
    let mut doctor = Doctor {
        version: DOCUMENT_VERSION,
        hostname: now.hostname.clone(),
        taken_at: now.taken_at.clone(),
        goal,
        samples: 1 + usize::from(before.is_some()),
        duration_ns: delta.duration_ns,
        interfaces: now.nics.iter().map(|nic| nic.name.clone()).collect(),
        received_per_s: delta.received().and_then(|count| delta.per_s(count)),
        lost: Lost::default(),
        ..Doctor::default()
    };
    let mut ranked = examine(&delta, &mut doctor);
    if let Some(outer) = delta.outer() {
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
    doctor.checks_passed = passed_checks(&doctor);
    doctor.lost.total = doctor
        .lost
        .places()
        .into_iter()
        .filter_map(|(_, lost)| lost)
        .reduce(u64::saturating_add);
    doctor.counts = counts(&doctor);
    if let Some(before) = before
        && let Some(note) = note_on_vanished(before, now)
    {
        doctor.notes.push(note);
    }
    doctor.notes.extend(note_on_accelerated(now));
    let kernel_drops = delta
        .probes()
        .map(|traced| kernel_drops(traced, now.outer.is_some()));
    Ok(Doctor {
        kernel_drops,
        profile: extras.profile,
        ..doctor
    })
}
