//! The waterfall of `explain`.

use maud::{Markup, html};
use shortwire_model::explain::{Explain, Socket, Stage};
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

fn legend(stages: &[Stage]) -> Markup {
    html! {
        div.key {
            @for (index, (group, name)) in GROUPS.iter().enumerate() {
                @if stages.iter().any(|stage| stage.group == *group) {
                    span {
                        svg class={ "s" (index) } { rect width="24" height="10" {} }
                        (name)
                    }
                }
            }
        }
    }
}

fn waterfall(stages: &[Stage], total_name: &str) -> Markup {
    // Each pair has the typical column, then that of p99.
    let times = |stage: &Stage| [stage.typical_ns as f64, stage.tail_ns as f64];
    let mut totals = [0.0; 2];
    let mut ends = Vec::new();
    for stage in stages {
        totals[0] += stage.typical_ns as f64;
        totals[1] += stage.tail_ns as f64;
        ends.push(totals);
    }
    let colour = |stage: &Stage| {
        GROUPS
            .iter()
            .position(|(group, _)| *group == stage.group)
            .unwrap_or(0)
    };
    html! {
        div.row.pair.head {
            span { "Stage" }
            span { "Typical message" }
            span { "Message at p99" }
        }
        @for (stage, ends) in stages.iter().zip(&ends) {
            div.row.pair {
                span { (stage_name(stage.side, &stage.name)) }
                @for ((ns, end), total) in times(stage).into_iter().zip(ends).zip(totals) {
                    div.timed {
                        span { (show_duration(ns)) }
                        (span((end - ns) / total, end / total, colour(stage)))
                    }
                }
            }
        }
        div.row.pair.head {
            span { (total_name) }
            @for total in totals {
                div.timed { span { (show_duration(total)) } }
            }
        }
        (legend(stages))
    }
}

fn socket_row(socket: &Socket) -> Vec<String> {
    let readers: Vec<String> = socket
        .readers
        .iter()
        .map(|reader| format!("{} ({})", reader.name, reader.pid))
        .collect();
    vec![
        socket.inode.map_or("all".into(), |inode| inode.to_string()),
        readers.join(", "),
        socket.read.map_or("-".into(), show_count),
        show_count(socket.sent),
    ]
}

pub fn explain(explain: &Explain) -> Markup {
    let caption = "In path order. Each bar starts where the one above ends, and each column spans \
                   its own total.";
    html! {
        @for (stages, total) in explain.paths() {
            (figure("Stage waterfall", caption, waterfall(stages, total)))
        }
        @if let Some(tail) = &explain.tail {
            p { (tail.summary) " " (prose(&tail.fix)) }
        }
        @if let Some(port) = explain.port.as_ref().filter(|port| !port.sockets.is_empty()) {
            (table(&["Socket", "Read by", "Read", "Sent"], port.sockets.iter().map(socket_row)))
        }
        (facts(&text::explain_facts(explain)))
    }
}
