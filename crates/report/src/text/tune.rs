//! A plan, and what became of it.

use shortwire_model::compare::Contrast;
use shortwire_model::condition::Metric;
use shortwire_model::tune::{Evidence, Plan, Steered, Tuning};

use super::{duration, fact, headings, labelled, labelled_list, quantity, table};
use crate::words::change;

/// Cuts a long value short, such as one for each of a thousand queues. The JSON has all of it.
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
        if let Some(reason) = &alike[0].reason {
            lines.extend(labelled("  Reason", reason));
        }
        if let Some(risk) = &alike[0].risk {
            lines.extend(labelled("  Risk", risk));
        }
    }
    let mut skipped = Vec::new();
    for alike in plan.skipped.chunk_by(|a, b| a.reason == b.reason) {
        let keys: Vec<String> = alike.iter().map(|one| one.key.to_string()).collect();
        skipped.push(format!("{} ({})", keys.join(", "), alike[0].reason));
    }
    if !skipped.is_empty() {
        lines.push(String::new());
        lines.extend(labelled_list("Skipped", &skipped));
    }
    lines
}

/// What each change did, kept or not.
pub fn proof(plan: &Plan) -> Vec<String> {
    let metric = Metric::named(plan.proof.as_ref().map_or("", |proof| &proof.metric));
    let cell = |contrast: &Option<Contrast>| {
        let Some(contrast) = contrast else {
            return "can't be tried".into();
        };
        let [change, interval] = change(contrast, &metric);
        let verdict = contrast.verdict.unwrap_or_default();
        format!("{change} ({interval}) {verdict:<7}")
    };
    let mut rows = vec![headings(&["Change", "Alone", "Beside the others", "Kept"])];
    let mut add_row = |key: String, evidence: &Option<Evidence>, kept: &str| {
        if let Some(Evidence { alone, together }) = evidence {
            rows.push(vec![key, cell(alone), cell(together), kept.into()]);
        }
    };
    for change in &plan.changes {
        add_row(change.key.to_string(), &change.evidence, "yes");
    }
    for skipped in &plan.skipped {
        add_row(skipped.key.to_string(), &skipped.evidence, "no");
    }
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
        let is_steering = tuning.steering.iter().flatten().any(|group| group.is_ours);
        let text = match tuning.command.as_str() {
            "apply" => "Nothing to change.",
            "revert" if tuning.changed => "Restored.",
            "revert" => "Nothing to revert.",
            _ if is_steering => "No setting is applied.",
            _ => "Nothing is applied.",
        };
        return vec![text.into()];
    }
    let mut rows = vec![headings(&["Setting", "Before", "Applied", "Now", "State"])];
    for setting in &tuning.settings {
        let name = match &setting.interface {
            Some(interface) => format!("{interface} {}", setting.key),
            None => setting.key.to_string(),
        };
        rows.push(vec![
            name,
            short(&setting.old),
            setting.applied.as_deref().map_or("-".into(), short),
            setting.current.as_deref().map_or("-".into(), short),
            format!("{:?}", setting.state).to_lowercase(),
        ]);
    }
    let mut lines = table(&rows);
    if let Some(ns) = tuning.reverts_in_ns {
        lines.push(format!(
            "This is undone in {} unless you run `shortwire tune confirm`.",
            duration(ns)
        ));
    }
    if tuning.command == "confirm" {
        lines.push("These are kept.".into());
    }
    lines
}

pub fn steered(steered: &Steered) -> Vec<String> {
    if steered.sockets.is_empty() {
        let state = if steered.changed {
            "is no longer"
        } else {
            "was not"
        };
        return vec![format!(
            "Port {} {state} steered by shortwire.",
            steered.port
        )];
    }
    let mut rows = vec![headings(&["Socket", "Inode", "Gets CPU", "Pinned threads"])];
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
