//! The costs and the flame graph of `profile`.

use std::collections::BTreeMap;

use maud::{Markup, html};
use shortwire_model::profile::Profile;
use shortwire_model::units::{show_count, show_duration, show_share};

use super::chart::{MOST_SERIES, figure, percent, span};
use super::{prose, tiles};

/// A frame below this share is too thin to draw, and one below the next too thin for a name.
const THINNEST: f64 = 0.002;
const THINNEST_NAMED: f64 = 0.03;
const DEEPEST: usize = 128;

#[derive(Default)]
struct Frame<'a> {
    samples: f64,
    by_colour: [f64; MOST_SERIES],
    callees: BTreeMap<&'a str, Frame<'a>>,
}

fn callees(frame: &Frame<'_>, whole: f64) -> Markup {
    html! { @for (name, callee) in frame.callees.iter().filter(|(_, callee)| callee.samples >= THINNEST * whole) {
        @let colour = (0..MOST_SERIES).max_by(|a, b| callee.by_colour[*a].total_cmp(&callee.by_colour[*b])).unwrap_or(0);
        div.frame.thin[callee.samples < THINNEST_NAMED * whole] style={ "width:" (percent(callee.samples / frame.samples)) ";--tint:var(--c" (colour) ")" } {
            span title={ (name) ": " (show_share(callee.samples / whole)) } { (name) }
            @if !callee.callees.is_empty() { div { (callees(callee, whole)) } }
        }
    } }
}

pub fn profile(profile: &Profile) -> Markup {
    // The largest groups have a colour each, and the rest share the last.
    let colour = |group: &str| {
        profile
            .groups
            .iter()
            .take(MOST_SERIES - 1)
            .position(|cost| cost.name == group)
            .unwrap_or(MOST_SERIES - 1)
    };
    let mut root = Frame {
        samples: profile.samples as f64,
        ..Frame::default()
    };
    for stack in &profile.stacks {
        stack
            .frames
            .split(';')
            .take(DEEPEST)
            .fold(&mut root, |caller, name| {
                let frame = caller.callees.entry(name).or_default();
                frame.samples += stack.samples as f64;
                frame.by_colour[colour(&stack.group)] += stack.samples as f64;
                frame
            });
    }
    let largest = profile.groups.first().map_or(1.0, |cost| cost.share);
    let costs = html! { @for cost in &profile.groups {
        div.row {
            span { (cost.name.replace('_', " ")) }
            div.timed { span { (show_share(cost.share)) } (span(0.0, cost.share / largest, colour(&cost.name))) }
            small { @if let Some(hot) = cost.hottest.first() { (hot.name) } }
        }
    } };
    let caption = "Callers are above what they call, and width is the share of the samples. A \
                   frame has the colour of its largest cost above.";
    html! {
        (tiles(&[
            ("Busy CPUs", Some(format!("{:.2}", profile.busy_cpus))),
            ("Samples", Some(show_count(profile.samples))),
            ("CPU for each transaction", profile.cpu_ns_per_transaction.map(show_duration)),
        ]))
        @if profile.samples > 0 {
            (figure("Where the CPU time goes", "The share of the busy samples, and the hottest function or process.", costs))
            ul { @for cost in profile.groups.iter().filter(|cost| cost.share >= 0.05) { @if let Some(fix) = &cost.fix { li { b { (cost.name.replace('_', " ")) } ": " (prose(fix)) } } } }
            (figure("Flame graph", caption, html! { div.flame { (callees(&root, root.samples)) } }))
        }
    }
}
