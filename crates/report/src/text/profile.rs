//! The groups of `profile`.

use shortwire_model::profile::{Cost, Profile};
use shortwire_model::units::{show_count, show_cpus, show_duration, show_rate, show_share};

use super::{bar, duration, fact, quantity, table, wrap};

/// A group below this share is not worth anyone's effort.
const WORTH_FIXING: f64 = 0.1;

pub fn lines(profile: &Profile) -> Vec<String> {
    let subject = profile.pid.map_or("the host".into(), |pid| {
        format!("process {pid} and its descendants")
    });
    let mut lines = vec![
        fact(
            "Profile",
            format!(
                "{subject}, on CPUs {} for {}",
                show_cpus(&profile.cpus),
                duration(profile.duration_ns)
            ),
        ),
        fact(
            "Busy",
            format!(
                "{:.2} CPUs, from {}",
                profile.busy_cpus,
                quantity(profile.samples as usize, "sample")
            ),
        ),
    ];
    if let Some((count, cpu_ns)) = profile.transactions.zip(profile.cpu_ns_per_transaction) {
        let counted = [
            (profile.cycles_per_transaction, "cycles"),
            (profile.instructions_per_transaction, "instructions"),
            (profile.cache_misses_per_transaction, "cache misses"),
        ];
        let counted: String = counted
            .iter()
            .filter_map(|(each, name)| Some(format!(", {} {name}", show_rate((*each)?))))
            .collect();
        lines.push(fact(
            "Received",
            format!(
                "{} packets by all sockets of the namespace; for each, {} of CPU{counted}",
                show_count(count),
                show_duration(cpu_ns)
            ),
        ));
    }
    let Some(largest) = profile.groups.first() else {
        return lines;
    };
    let name = |cost: &Cost| cost.name.replace('_', " ");
    let rows: Vec<_> = profile
        .groups
        .iter()
        .map(|cost| vec![name(cost), show_share(cost.share)])
        .collect();
    lines.push(String::new());
    lines.extend(
        table(&rows)
            .into_iter()
            .zip(&profile.groups)
            .map(|(line, cost)| {
                let hottest: Vec<&str> = cost
                    .hottest
                    .iter()
                    .take(2)
                    .map(|hot| hot.name.as_str())
                    .collect();
                format!(
                    "{line}  {:<20}  {}",
                    bar(cost.share / largest.share, 20),
                    hottest.join(", ")
                )
            }),
    );
    let fixes = profile
        .groups
        .iter()
        .filter(|cost| cost.share >= WORTH_FIXING);
    let fixes: Vec<String> = fixes
        .filter_map(|cost| {
            Some(wrap(
                &format!("{}: {}", name(cost), cost.fix.as_ref()?),
                "  ",
            ))
        })
        .flatten()
        .collect();
    lines.extend(
        (!fixes.is_empty())
            .then(String::new)
            .into_iter()
            .chain(fixes),
    );
    lines
}
