//! The waterfall of `explain`.

use maud::{Markup, html};
use shortwire_model::explain::{Explain, Stage};
use shortwire_model::names::Group;
use shortwire_model::units::{show_count, show_duration};

use super::chart::{figure, span};
use super::{facts, prose, table};
use crate::text;
use crate::words::stage_name;

/// In the order of the colours.
const GROUPS: [(Group, &str); 6] = [
    (Group::Send, "send"),
    (Group::Queue, "queue"),
    (Group::Receive, "receive"),
    (Group::Wakeup, "wake-up"),
    (Group::Application, "application"),
    (Group::Network, "network (not observed)"),
];

fn waterfall(stages: &[Stage], total_name: &str) -> Markup {
    let times = |stage: &Stage| [stage.typical_ns as f64, stage.tail_ns as f64];
    let ends: Vec<[f64; 2]> = stages
        .iter()
        .map(times)
        .scan([0.0; 2], |sums, own| {
            *sums = [sums[0] + own[0], sums[1] + own[1]];
            Some(*sums)
        })
        .collect();
    let totals = ends.last().copied().unwrap_or_default();
    let colour = |stage: &Stage| {
        GROUPS
            .iter()
            .position(|(group, _)| *group == stage.group)
            .unwrap_or(0)
    };
    html! {
        div.row.pair.head { span { "Stage" } span { "Typical message" } span { "Message at p99" } }
        @for (stage, ends) in stages.iter().zip(&ends) {
            div.row.pair {
                span { (stage_name(stage.side, &stage.name)) }
                @for ((ns, end), total) in times(stage).into_iter().zip(ends).zip(totals) {
                    div.timed { span { (show_duration(ns)) } (span((end - ns) / total, end / total, colour(stage))) }
                }
            }
        }
        div.row.pair.head { span { (total_name) } @for total in totals { div.timed { span { (show_duration(total)) } } } }
        div.key { @for (index, (_, name)) in GROUPS.iter().enumerate().filter(|(_, (group, _))| stages.iter().any(|stage| stage.group == *group)) {
            span { svg class={ "s" (index) } { rect width="24" height="10" {} } (name) }
        } }
    }
}

pub fn explain(explain: &Explain) -> Markup {
    let count = |count: Option<u64>| count.map_or("-".into(), show_count);
    html! {
        @for (stages, total) in explain.paths() {
            (figure("Stage waterfall", "In path order. Each bar starts where the one above ends, and each column spans its own total.", waterfall(stages, total)))
        }
        @if let Some(tail) = &explain.tail { p { (tail.summary) " " (prose(&tail.fix)) } }
        @if let Some(port) = explain.port.as_ref().filter(|port| !port.sockets.is_empty()) {
            (table(&["Socket", "Read by", "Read", "Sent"], port.sockets.iter().map(|socket| {
                let readers: Vec<String> = socket.readers.iter().map(|reader| format!("{} ({})", reader.name, reader.pid)).collect();
                vec![socket.inode.map_or("all".into(), |inode| inode.to_string()), readers.join(", "), count(socket.read), show_count(socket.sent)]
            })))
        }
        (facts(&text::explain_facts(explain)))
    }
}
