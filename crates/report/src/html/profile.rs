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

impl Frame<'_> {
    /// The colour that has most of its samples.
    fn colour(&self) -> usize {
        (0..MOST_SERIES)
            .max_by(|&a, &b| self.by_colour[a].total_cmp(&self.by_colour[b]))
            .unwrap_or(0)
    }
}

fn callees(frame: &Frame<'_>, whole: f64) -> Markup {
    html! {
        @for (name, callee) in &frame.callees {
            @if callee.samples >= THINNEST * whole {
                @let is_thin = callee.samples < THINNEST_NAMED * whole;
                @let width = percent(callee.samples / frame.samples);
                @let colour = callee.colour();
                div.frame.thin[is_thin] style={ "width:" (width) ";--tint:var(--c" (colour) ")" } {
                    span title={ (name) ": " (show_share(callee.samples / whole)) } { (name) }
                    @if !callee.callees.is_empty() {
                        div { (callees(callee, whole)) }
                    }
                }
            }
        }
    }
}

/// The largest groups have a colour each, and the rest share the last.
fn colour(profile: &Profile, group: &str) -> usize {
    let last = MOST_SERIES - 1;
    let rank = profile.groups.iter().position(|cost| cost.name == group);
    rank.unwrap_or(last).min(last)
}

fn flame_graph(profile: &Profile) -> Markup {
    let mut root = Frame {
        samples: profile.samples as f64,
        ..Frame::default()
    };
    for stack in &profile.stacks {
        let colour = colour(profile, &stack.group);
        let mut frame = &mut root;
        for name in stack.frames.split(';').take(DEEPEST) {
            frame = frame.callees.entry(name).or_default();
            frame.samples += stack.samples as f64;
            frame.by_colour[colour] += stack.samples as f64;
        }
    }
    figure(
        "Flame graph",
        "Callers are above what they call, and width is the share of the samples. A frame has the \
         colour of its largest cost above.",
        html! { div.flame { (callees(&root, root.samples)) } },
    )
}

fn costs(profile: &Profile) -> Markup {
    let largest = profile.groups.first().map_or(1.0, |cost| cost.share);
    let rows = html! {
        @for cost in &profile.groups {
            div.row {
                span { (cost.name.replace('_', " ")) }
                div.timed {
                    span { (show_share(cost.share)) }
                    (span(0.0, cost.share / largest, colour(profile, &cost.name)))
                }
                small {
                    @if let Some(hot) = cost.hottest.first() { (hot.name) }
                }
            }
        }
    };
    figure(
        "Where the CPU time goes",
        "The share of the busy samples, and the hottest function or process.",
        rows,
    )
}

pub fn profile(profile: &Profile) -> Markup {
    html! {
        (tiles(&[
            ("Busy CPUs", Some(format!("{:.2}", profile.busy_cpus))),
            ("Samples", Some(show_count(profile.samples))),
            ("CPU for each transaction", profile.cpu_ns_per_transaction.map(show_duration)),
        ]))
        @if profile.samples > 0 {
            (costs(profile))
            ul {
                @for cost in profile.groups.iter().filter(|cost| cost.share >= 0.05) {
                    @if let Some(fix) = &cost.fix {
                        li { b { (cost.name.replace('_', " ")) } ": " (prose(fix)) }
                    }
                }
            }
            (flame_graph(profile))
        }
    }
}
