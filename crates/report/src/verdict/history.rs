//! What a history comes down to.

use shortwire_model::history::History;
use shortwire_model::names::IncidentKind;

use super::Summary;
use crate::words::{length, quantity};

/// What qualifies "no incident": it can't be said of a time that nobody saw.
fn reservations(history: &History) -> Vec<String> {
    let mut sentences = Vec::new();
    let unrecorded_ns = history
        .gaps
        .iter()
        .map(|gap| gap.duration_ns)
        .fold(0, u64::saturating_add);
    if unrecorded_ns > 0 {
        sentences.push(format!("Nothing is known of {}.", length(unrecorded_ns)));
    }
    for port in &history.ports {
        if port.probed_ns < port.recorded_ns {
            let when = if port.probed_ns == 0 {
                ""
            } else {
                " for part of the time"
            };
            sentences.push(format!(
                "Stalls and slow spells of {} could not be seen{when}.",
                port.service
            ));
        } else if port.requests == Some(0) && port.drops == 0 {
            sentences.push(format!("No request came to {}.", port.service));
        }
    }
    sentences
}

pub fn summary(history: &History) -> Summary {
    if history.ports.is_empty() && history.incidents.is_empty() {
        return Summary::plain("Nothing was recorded in this time.".into());
    }
    let reservations = reservations(history);
    let count = history.incidents.len() + history.incidents_left_out as usize;
    let first = match history
        .incidents
        .iter()
        .max_by_key(|incident| incident.duration_ns)
    {
        None => "There was no incident in the time that was recorded.".into(),
        Some(longest) => {
            let kind = match longest.kind {
                IncidentKind::Stall => "stall",
                IncidentKind::Loss => "loss",
                IncidentKind::Slow => "slow spell",
            };
            let (verb, which) = if count == 1 {
                ("was", ": a")
            } else {
                ("were", ". The longest was a")
            };
            format!(
                "There {verb} {}{which} {kind} on {} at {}.",
                quantity(count, "incident"),
                longest.service,
                longest.started_at.show("%H:%M:%S on %-d %b")
            )
        }
    };
    let is_all_well = reservations.is_empty() && history.findings.is_empty();
    let text = [vec![first], reservations].concat().join(" ");
    match count {
        0 if is_all_well => Summary::good(text),
        0 => Summary::plain(text),
        _ => Summary::bad(text),
    }
}
