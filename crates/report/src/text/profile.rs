//! The groups of `profile`.

use shortwire_model::profile::Profile;
use shortwire_model::units::{show_count, show_cpus, show_duration, show_rate, show_share};

use super::{bar, duration, fact, quantity, table_with_remarks, wrap};

/// A group below this share is not worth anyone's effort.
const WORTH_FIXING: f64 = 0.1;

fn facts(profile: &Profile) -> Vec<String> {
    let subject = match profile.pid {
        Some(pid) => format!("process {pid} and its descendants"),
        None => "the host".into(),
    };
    let cpus = show_cpus(&profile.cpus);
    let length = duration(profile.duration_ns);
    let samples = quantity(profile.samples as usize, "sample");
    let mut lines = vec![
        fact("Profile", format!("{subject}, on CPUs {cpus} for {length}")),
        fact(
            "Busy",
            format!("{:.2} CPUs, from {samples}", profile.busy_cpus),
        ),
    ];
    if let (Some(count), Some(cpu_ns)) = (profile.transactions, profile.cpu_ns_per_transaction) {
        let mut text = format!(
            "{} packets by all sockets of the namespace; for each, {} of CPU",
            show_count(count),
            show_duration(cpu_ns)
        );
        for (each, name) in [
            (profile.cycles_per_transaction, "cycles"),
            (profile.instructions_per_transaction, "instructions"),
            (profile.cache_misses_per_transaction, "cache misses"),
        ] {
            if let Some(each) = each {
                text += &format!(", {} {name}", show_rate(each));
            }
        }
        lines.push(fact("Received", text));
    }
    lines
}

pub fn lines(profile: &Profile) -> Vec<String> {
    let mut lines = facts(profile);
    let Some(largest) = profile.groups.first() else {
        return lines;
    };
    let mut rows = Vec::new();
    let mut remarks = Vec::new();
    let mut fixes = Vec::new();
    for cost in &profile.groups {
        let name = cost.name.replace('_', " ");
        if cost.share >= WORTH_FIXING
            && let Some(fix) = &cost.fix
        {
            fixes.extend(wrap(&format!("{name}: {fix}"), "  "));
        }
        let hottest: Vec<&str> = cost
            .hottest
            .iter()
            .take(2)
            .map(|hot| hot.name.as_str())
            .collect();
        let bar = bar(cost.share / largest.share, 20);
        rows.push(vec![name, show_share(cost.share)]);
        remarks.push(format!("{bar:<20}  {}", hottest.join(", ")));
    }
    lines.push(String::new());
    lines.extend(table_with_remarks(&rows, &remarks));
    if !fixes.is_empty() {
        lines.push(String::new());
        lines.extend(fixes);
    }
    lines
}
