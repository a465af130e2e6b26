//! A plan, and what became of it.

use shortwire_model::compare::Contrast;
use shortwire_model::condition::Metric;
use shortwire_model::tune::{Plan, Steered, Tuning};

use super::{INDENT, duration, fact, labelled, quantity, table, wrap};
use crate::words::change;

/// A value for each of a thousand queues is for the JSON.
fn short(value: &str) -> String {
    if value.chars().count() > 40 {
        value.chars().take(37).collect::<String>() + "..."
    } else {
        value.into()
    }
}

pub fn plan(plan: &Plan) -> Vec<String> {
    let goal = plan
        .goal
        .map(|goal| format!(", for {goal}"))
        .unwrap_or_default();
    let subject = plan.interface.as_deref().unwrap_or("the host");
    let mut lines = vec![fact(
        "Plan",
        format!(
            "{} to {subject}{goal}",
            quantity(plan.changes.len(), "change")
        ),
    )];
    for alike in plan
        .changes
        .chunk_by(|a, b| a.reason == b.reason && a.reason.is_some())
    {
        lines.push(String::new());
        for change in alike {
            let reset = if change.resets_link {
                "  (resets the link)"
            } else {
                ""
            };
            lines.push(format!(
                "{}: {} -> {}{reset}",
                change.key,
                short(change.old.as_deref().unwrap_or("?")),
                change.value
            ));
        }
        for (label, text) in [("  Reason", &alike[0].reason), ("  Risk", &alike[0].risk)] {
            lines.extend(text.iter().flat_map(|text| labelled(label, text)));
        }
    }
    for (index, alike) in plan
        .skipped
        .chunk_by(|a, b| a.reason == b.reason)
        .enumerate()
    {
        let keys: Vec<String> = alike
            .iter()
            .map(|skipped| skipped.key.to_string())
            .collect();
        lines.extend((index == 0).then(String::new));
        lines.extend(wrap(
            &fact(
                if index == 0 { "Skipped" } else { "" },
                format!("{} ({})", keys.join(", "), alike[0].reason),
            ),
            INDENT,
        ));
    }
    lines
}

/// What each change did, kept or not.
pub fn proof(plan: &Plan) -> Vec<String> {
    let metric = Metric::named(plan.proof.as_ref().map_or("", |proof| &proof.metric));
    let cell = |contrast: &Option<Contrast>| {
        contrast
            .as_ref()
            .map_or("can't be tried".into(), |contrast| {
                let [change, interval] = change(contrast, &metric);
                format!(
                    "{change} ({interval}) {:<7}",
                    contrast.verdict.unwrap_or_default()
                )
            })
    };
    let kept = plan
        .changes
        .iter()
        .map(|change| (&change.key, &change.evidence, "yes"));
    let all = kept.chain(
        plan.skipped
            .iter()
            .map(|skipped| (&skipped.key, &skipped.evidence, "no")),
    );
    let rows = all.filter_map(|(key, evidence, is_kept)| {
        evidence.as_ref().map(|found| {
            vec![
                key.to_string(),
                cell(&found.alone),
                cell(&found.together),
                is_kept.into(),
            ]
        })
    });
    let rows: Vec<Vec<String>> = [["Change", "Alone", "Beside the others", "Kept"]
        .map(String::from)
        .into()]
    .into_iter()
    .chain(rows)
    .collect();
    [vec![String::new()], table(&rows), vec![String::new()]].concat()
}

pub fn tuning(tuning: &Tuning) -> Vec<String> {
    let mut lines = settings(tuning);
    for group in tuning.steering.iter().flatten() {
        let by = if group.is_ours {
            "by CPU, with `shortwire steer`"
        } else {
            "by a program that is not shortwire's"
        };
        lines.push(format!(
            "The {} sockets on {} are steered {by}.",
            group.sockets, group.name
        ));
    }
    lines
}

fn settings(tuning: &Tuning) -> Vec<String> {
    if tuning.settings.is_empty() {
        return vec![
            match tuning.command.as_str() {
                "apply" => "Nothing to change.",
                "revert" if tuning.changed => "Restored.",
                "revert" => "Nothing to revert.",
                _ if tuning.steering.iter().flatten().any(|group| group.is_ours) => {
                    "No setting is applied."
                }
                _ => "Nothing is applied.",
            }
            .into(),
        ];
    }
    let mut rows = vec![
        ["Setting", "Before", "Applied", "Now", "State"]
            .map(String::from)
            .to_vec(),
    ];
    for setting in &tuning.settings {
        let name = setting
            .interface
            .as_ref()
            .map_or(setting.key.to_string(), |interface| {
                format!("{interface} {}", setting.key)
            });
        let [old, applied, now] = [
            Some(&setting.old),
            setting.applied.as_ref(),
            setting.current.as_ref(),
        ]
        .map(|value| value.map_or("-".into(), |value| short(value)));
        rows.push(vec![
            name,
            old,
            applied,
            now,
            format!("{:?}", setting.state).to_lowercase(),
        ]);
    }
    let deadline = tuning.reverts_in_ns.map(|ns| {
        format!(
            "This is undone in {} unless you run `shortwire tune confirm`.",
            duration(ns)
        )
    });
    table(&rows)
        .into_iter()
        .chain(deadline)
        .chain((tuning.command == "confirm").then(|| "These are kept.".into()))
        .collect()
}

pub fn steered(steered: &Steered) -> Vec<String> {
    if steered.sockets.is_empty() {
        return vec![format!(
            "Port {} {} steered by shortwire.",
            steered.port,
            if steered.changed {
                "is no longer"
            } else {
                "was not"
            }
        )];
    }
    let mut rows = vec![
        ["Socket", "Inode", "Gets CPU", "Pinned threads"]
            .map(String::from)
            .to_vec(),
    ];
    for socket in &steered.sockets {
        rows.push(vec![
            socket.name.clone(),
            socket.inode.to_string(),
            socket.cpus.to_string(),
            socket.pinned_threads.len().to_string(),
        ]);
    }
    table(&rows)
}
