//! The verdict of `doctor`.

use shortwire_model::doctor::{Doctor, Finding, Lost};
use shortwire_model::units::{show_count, show_rate, show_share};

use super::{duration, fact, labelled, quantity};
use crate::words;

/// `Lost` in path order, such as `NIC 0, backlog 12, firewall unknown`.
fn losses(lost: Lost) -> String {
    let place = |(name, count): (&str, Option<u64>)| {
        format!(
            "{} {}",
            name.replace('_', " ").replace("nic", "NIC"),
            count.map_or("unknown".into(), show_count)
        )
    };
    lost.places().map(place).join(", ")
}

fn finding(finding: &Finding) -> Vec<String> {
    let place = if finding.is_outer {
        " (on the host)"
    } else {
        ""
    };
    let heading = fact(
        &finding.severity.to_string().to_uppercase(),
        format!("{}{place}", finding.id),
    );
    let fix = labelled("  Fix", &finding.fix);
    [
        vec![String::new(), heading],
        labelled("", &finding.summary),
        labelled("  Why", &finding.why),
        fix,
        labelled("  Cost", &finding.cost),
    ]
    .concat()
}

/// One line for each reason.
fn skipped(doctor: &Doctor) -> Vec<String> {
    let mut reasons: Vec<(&str, Vec<&str>)> = Vec::new();
    for skipped in &doctor.checks_skipped {
        match reasons
            .iter_mut()
            .find(|(reason, _)| *reason == skipped.reason)
        {
            Some((_, ids)) => ids.push(&skipped.id),
            None => reasons.push((&skipped.reason, vec![&skipped.id])),
        }
    }
    let line = |(index, (reason, ids)): (usize, &(&str, Vec<&str>))| {
        labelled(
            if index == 0 { "Not checked" } else { "" },
            format!("{} ({reason})", ids.join(", ")),
        )
    };
    reasons.iter().enumerate().flat_map(line).collect()
}

pub fn lines(doctor: &Doctor) -> Vec<String> {
    let sample = match (doctor.samples, doctor.duration_ns) {
        (_, Some(ns)) => format!("sampled for {}", duration(ns)),
        (1, _) => "from one snapshot".into(),
        _ => "from two snapshots".into(),
    };
    let rate = doctor
        .received_per_s
        .map(|per_s| format!(", receiving {} packets/s", show_rate(per_s)))
        .unwrap_or_default();
    let mut lines = vec![fact(
        "Host",
        format!(
            "{}, {sample}{rate}; goal: {}",
            doctor.hostname.as_deref().unwrap_or("unnamed"),
            doctor.goal
        ),
    )];
    lines.extend(
        doctor
            .lost
            .total
            .iter()
            .flat_map(|_| labelled("Lost", losses(doctor.lost))),
    );
    if let Some(profile) = &doctor.profile {
        let shares: Vec<String> = profile
            .groups
            .iter()
            .take(5)
            .map(|cost| format!("{} {}", cost.name.replace('_', " "), show_share(cost.share)))
            .collect();
        lines.extend(labelled(
            "Profile",
            format!("{:.2} CPUs busy: {}", profile.busy_cpus, shares.join(", ")),
        ));
    }
    lines.extend(doctor.findings.iter().flat_map(finding));
    let counts = doctor.counts;
    let verdict = match counts.problems {
        0 => words::without_problems(doctor).1,
        _ => format!(
            "{} critical, {}.",
            counts.critical,
            quantity(counts.warning, "warning")
        ),
    };
    let info = if counts.info > 0 {
        format!(", {} for information", quantity(counts.info, "finding"))
    } else {
        String::new()
    };
    lines.push(String::new());
    lines.extend(labelled(
        "Result",
        format!(
            "{verdict} {} passed{info}.",
            quantity(doctor.checks_passed.len(), "check")
        ),
    ));
    lines.extend(skipped(doctor));
    lines
}
