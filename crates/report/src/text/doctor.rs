//! The findings of `doctor`.

use shortwire_model::doctor::{Doctor, Finding, Lost};
use shortwire_model::units::{show_count, show_rate, show_share};

use super::{duration, fact, labelled, labelled_list, quantity};
use crate::words;

/// `Lost` in path order, such as `NIC 0, backlog 12, firewall unknown`.
fn losses(lost: Lost) -> String {
    let place = |(name, count): (&str, Option<u64>)| {
        format!(
            "{} {}",
            words::loss_place(name),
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
    let texts: Vec<String> = reasons
        .iter()
        .map(|(reason, ids)| format!("{} ({reason})", ids.join(", ")))
        .collect();
    labelled_list("Not checked", &texts)
}

fn host(doctor: &Doctor) -> String {
    let sample = match (doctor.samples, doctor.duration_ns) {
        (_, Some(ns)) => format!("sampled for {}", duration(ns)),
        (1, _) => "from one snapshot".into(),
        _ => "from two snapshots".into(),
    };
    let rate = match doctor.received_per_s {
        Some(per_s) => format!(", receiving {} packets/s", show_rate(per_s)),
        None => String::new(),
    };
    let name = doctor.hostname.as_deref().unwrap_or("unnamed");
    format!("{name}, {sample}{rate}; goal: {}", doctor.goal)
}

fn result(doctor: &Doctor) -> String {
    let counts = doctor.counts;
    let problems = if counts.problems == 0 {
        let (_, text) = words::without_problems(doctor);
        text
    } else {
        let warnings = quantity(counts.warning, "warning");
        format!("{} critical, {warnings}.", counts.critical)
    };
    let checks = quantity(doctor.checks_passed.len(), "check");
    let info = if counts.info > 0 {
        format!(", {} for information", quantity(counts.info, "finding"))
    } else {
        String::new()
    };
    format!("{problems} {checks} passed{info}.")
}

pub fn lines(doctor: &Doctor) -> Vec<String> {
    let mut lines = vec![fact("Host", host(doctor))];
    if doctor.lost.total.is_some() {
        lines.extend(labelled("Lost", losses(doctor.lost)));
    }
    if let Some(profile) = &doctor.profile {
        let shares: Vec<String> = profile
            .groups
            .iter()
            .take(5)
            .map(|cost| format!("{} {}", cost.name.replace('_', " "), show_share(cost.share)))
            .collect();
        let text = format!("{:.2} CPUs busy: {}", profile.busy_cpus, shares.join(", "));
        lines.extend(labelled("Profile", text));
    }
    lines.extend(doctor.findings.iter().flat_map(finding));
    lines.push(String::new());
    lines.extend(labelled("Result", result(doctor)));
    lines.extend(skipped(doctor));
    lines
}
