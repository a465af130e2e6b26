//! Runs every rule on one or two snapshots.

use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::doctor::{Counts, Doctor, Finding, Lost, Severity, Skipped};
use shortwire_model::names::Goal;
use shortwire_model::snapshot::Snapshot;

pub use crate::case::Extras;

use crate::case::Case;
use crate::rules::{self, Report};
use crate::{Error, Result};

/// Refuses two snapshots whose counters have nothing to do with each other.
fn check_pair(before: &Snapshot, now: &Snapshot) -> Result<()> {
    let differ = |a: &Option<String>, b: &Option<String>| a.is_some() && b.is_some() && a != b;
    let problem = if differ(&before.boot_id, &now.boot_id)
        || (before.boot_id.is_none() && differ(&before.hostname, &now.hostname))
    {
        "are of different hosts, or have a reboot between them. Give one of them alone."
    } else if before.namespace.zip(now.namespace).is_some_and(|(a, b)| a != b) {
        "are of different network namespaces. Give one of them alone."
    } else if before.uptime_ns.zip(now.uptime_ns).is_some_and(|(a, b)| a > b) {
        "are in the wrong order, or have a reboot between them. Give the earlier one first."
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("the two snapshots {problem}")))
}

fn examine(case: &Case<'_>, is_outer: bool, doctor: &mut Doctor) {
    for rule in rules::all().filter(|rule| rule.applies_outside || !is_outer) {
        let mut report = Report::default();
        if let Err(reason) = (rule.check)(case, &mut report) {
            report.skip(reason);
        }
        if let Some((.., lost)) = doctor.lost.places().into_iter().find(|(_, id, _)| *id == rule.id) {
            // Nothing lost inside a container is no news of the host around it.
            let is_unknown =
                is_outer && report.lost.is_none() && !report.skipped.is_empty() && *lost == Some(0);
            *lost = [*lost, report.lost]
                .into_iter()
                .flatten()
                .reduce(u64::saturating_add)
                .filter(|_| !is_unknown);
        }
        let finding = |finding| Finding {
            id: rule.id.into(),
            why: rule.why.into(),
            cost: rule.cost.into(),
            is_outer,
            ..finding
        };
        doctor.findings.extend(report.findings.into_iter().map(finding));
        for reason in report.skipped {
            let skipped = Skipped {
                id: rule.id.into(),
                reason: if is_outer { format!("on the host, {reason}") } else { reason },
            };
            doctor.checks_skipped.extend((!doctor.checks_skipped.contains(&skipped)).then_some(skipped));
        }
    }
}

pub fn diagnose(before: Option<&Snapshot>, now: &Snapshot, goal: Goal, extras: Extras) -> Result<Doctor> {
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
    examine(&case, false, &mut doctor);
    if let Some(outer) = &now.outer {
        examine(
            &Case::new(before.and_then(|before| before.outer.as_deref()), outer, goal, &Extras::default()),
            true,
            &mut doctor,
        );
    }
    // The sort is stable, so among equals the rules' order stands: causes before their symptoms.
    doctor.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    let is_mentioned = |id: &str| {
        doctor.findings.iter().any(|finding| finding.id == id)
            || doctor.checks_skipped.iter().any(|skipped| skipped.id == id)
    };
    doctor.checks_passed =
        rules::all().filter(|rule| !is_mentioned(rule.id)).map(|rule| rule.id.into()).collect();
    doctor.lost.total =
        doctor.lost.places().into_iter().filter_map(|(.., lost)| *lost).reduce(u64::saturating_add);
    let count = |severity| doctor.findings.iter().filter(|finding| finding.severity == severity).count();
    let [critical, warning, info] = [Severity::Critical, Severity::Warning, Severity::Info].map(count);
    doctor.counts = Counts {
        critical,
        warning,
        info,
        problems: critical + warning,
        skipped: doctor.checks_skipped.len(),
    };
    if let Some(before) = before {
        let gone = before
            .nics
            .iter()
            .filter(|old| !now.nics.iter().any(|nic| (&nic.name, nic.index) == (&old.name, old.index)));
        let mut gone: Vec<String> = gone.map(|nic| nic.name.clone()).collect();
        gone.extend(
            before.cpus.iter().filter(|cpu| now.cpu(cpu.id).is_none()).map(|cpu| format!("CPU {}", cpu.id)),
        );
        let more =
            if gone.len() > 8 { format!(" and {} more", gone.split_off(8).len()) } else { String::new() };
        doctor.notes.extend((!gone.is_empty()).then(|| {
            format!("These went away between the samples, and are left out: {}{more}.", gone.join(", "))
        }));
    }
    Ok(Doctor {
        kernel_drops: extras.kernel_drops.and_then(std::result::Result::ok),
        profile: extras.profile,
        ..doctor
    })
}
