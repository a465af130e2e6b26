//! A history: for each port a heat map of its times and a chart of its traffic, and then the
//! incidents with their evidence.

use maud::{Markup, html};
use shortwire_model::history::{History, Incident, Service, Step};
use shortwire_model::moment::Moment;
use shortwire_model::units::show_count;

use super::chart::{self, Axis, percent};
use super::{prose, table, tiles};
use crate::text::history::{finding, period, story, what_is_timed, when};
use crate::words::{duration, length, quantity};

/// So that a short incident or gap still shows.
const NARROWEST: f64 = 0.003;
/// An incident's number is left out if it is nearer than this to the last.
const LABEL_ROOM: f64 = 0.025;
/// The rarest cell of a heat map has this opacity, and the fullest has 1.
const FAINTEST: f64 = 0.18;

/// The charts' common axis of time.
struct Timeline<'a> {
    history: &'a History,
    axis: Axis,
}

impl Timeline<'_> {
    /// The left edge and the width of a stretch of time, as shares.
    fn place(&self, start: Moment, length_ns: u64) -> (f64, f64) {
        let at = |ns: u64| {
            self.axis
                .place((ns as f64 - self.history.since.ns as f64) / 1e9)
        };
        let left = at(start.ns);
        (left, at(start.ns.saturating_add(length_ns)) - left)
    }

    fn cell(&self, step: &Step, top: f64, height: f64, opacity: f64) -> Markup {
        let (left, width) = self.place(step.started_at, self.history.step_ns);
        html! {
            rect x=(percent(left)) width=(percent(width)) y=(percent(top)) height=(percent(height))
                opacity=(format!("{opacity:.2}")) {}
        }
    }

    fn gaps(&self) -> Markup {
        html! {
            @for gap in &self.history.gaps {
                @let (left, width) = self.place(gap.started_at, gap.duration_ns);
                rect.gap x=(percent(left)) width=(percent(width.max(NARROWEST))) y="0" height="100%" {
                    title { (when(self.history, gap.started_at)) " " (gap.summary) }
                }
            }
        }
    }

    /// `place` is its left edge and its width.
    fn mark(&self, incident: &Incident, place: (f64, f64), number: Option<usize>) -> Markup {
        let [x, width] = [place.0, place.1.max(NARROWEST)].map(percent);
        html! {
            g.mark {
                title { (when(self.history, incident.started_at)) " " (incident.summary) }
                rect x=(x) width=(width) y="0" height="100%" opacity="0.14" {}
                rect x=(x) width=(width) y="0" height="5" {}
                @if let Some(number) = number { text x=(x) y="-2" { (number) } }
            }
        }
    }

    fn incidents(&self, service: Service) -> Markup {
        let mut marks = Vec::new();
        let mut labelled_at = f64::MIN;
        for (incident, number) in self.history.incidents.iter().zip(1..) {
            if incident.service != service {
                continue;
            }
            let (left, width) = self.place(incident.started_at, incident.duration_ns);
            let has_room = left >= labelled_at + LABEL_ROOM;
            if has_room {
                labelled_at = left;
            }
            marks.push(self.mark(incident, (left, width), has_room.then_some(number)));
        }
        html! { @for mark in marks { (mark) } }
    }

    fn plot(&self, service: Service, y: &Axis, marks: Markup) -> Markup {
        chart::plot(
            &self.axis,
            y,
            html! { (self.gaps()) (marks) (self.incidents(service)) },
        )
    }

    fn heat_map(&self, total: &Step) -> Markup {
        let steps = || self.history.steps_of(total.service);
        let buckets = || steps().flat_map(|step| &step.histogram);
        let edges = buckets().flat_map(|&[start_ns, end_ns, _]| [start_ns as f64, end_ns as f64]);
        let y = Axis::log("Time (log scale)", edges, chart::time);
        let fullest = buckets()
            .map(|[.., count]| *count)
            .max()
            .unwrap_or(1)
            .max(2) as f64;
        let cells = html! {
            g.heat {
                @for step in steps() {
                    @for &[start_ns, end_ns, count] in &step.histogram {
                        @let [low, high] = [start_ns, end_ns].map(|ns| y.place(ns.max(1) as f64));
                        @let share = (count.max(1) as f64).ln() / fullest.ln();
                        (self.cell(step, 1.0 - high, high - low, FAINTEST + (1.0 - FAINTEST) * share))
                    }
                }
            }
        };
        let caption = format!(
            "From {}. The stronger a cell's colour, the more requests took that time, on a log \
             scale from 1 to {} in {}. Incidents are red and numbered, and hatching marks what \
             was not recorded.",
            what_is_timed(total),
            show_count(fullest as u64),
            length(self.history.step_ns)
        );
        let title = format!("Time inside this host, {}", total.service);
        chart::figure(&title, &caption, self.plot(total.service, &y, cells))
    }

    fn bars(
        &self,
        service: Service,
        name: &str,
        colour: &str,
        per_s: fn(&Step) -> Option<f64>,
    ) -> Markup {
        let steps = || self.history.steps_of(service);
        let y = Axis::linear("Per second", steps().filter_map(per_s), chart::short);
        let bars = html! {
            g class=(colour) {
                @for step in steps() {
                    @if let Some(value) = per_s(step).filter(|&value| value > 0.0) {
                        @let height = y.place(value).max(0.01);
                        (self.cell(step, 1.0 - height, height, 0.8))
                    }
                }
            }
        };
        let caption = format!("The mean of each {}.", length(self.history.step_ns));
        chart::figure(
            &format!("{name}, {service}"),
            &caption,
            self.plot(service, &y, bars),
        )
    }

    fn port(&self, total: &Step) -> Markup {
        let time = total.time_ns;
        let drops_per_s =
            |step: &Step| Some(step.drops as f64 * 1e9 / step.recorded_ns.max(1) as f64);
        html! {
            h3 { (total.service) }
            (tiles(&[
                ("Requests", total.requests.map(|count| chart::short(count as f64))),
                ("Drops", Some(chart::short(total.drops as f64))),
                ("Stalled", total.stalled_ns.map(length)),
                ("p50", time.map(|time| duration(time.p50))),
                ("p99", time.map(|time| duration(time.p99))),
                ("Longest", time.map(|time| duration(time.max))),
            ]))
            @if time.is_some() { (self.heat_map(total)) }
            div.charts {
                @if total.requests.is_some() {
                    (self.bars(total.service, "Requests", "s2", Step::requests_per_s))
                }
                @if total.drops > 0 || total.requests.is_none() {
                    (self.bars(total.service, "Drops", "s1", drops_per_s))
                }
            }
        }
    }
}

fn seconds(incident: &Incident) -> Markup {
    let row = |second: &Step| {
        let count = |count: Option<u64>| count.map(show_count).unwrap_or_default();
        let times = second
            .time_ns
            .map(|time| [time.p50, time.p99, time.max].map(duration));
        let mut cells = vec![second.started_at.show("%H:%M:%S")];
        cells.extend([second.requests, second.replies, Some(second.drops)].map(count));
        cells.extend(times.unwrap_or_default());
        cells
    };
    let headings = [
        "Second", "Requests", "Replies", "Drops", "p50", "p99", "Longest",
    ];
    table(&headings, incident.seconds.iter().map(row))
}

fn incident(history: &History, incident: &Incident, number: usize) -> Markup {
    html! {
        div.verdict.bad {
            b { (number) ". " (when(history, incident.started_at)) }
            p { (story(incident)) }
            @if let Some(fix) = &incident.fix { p.soft { (prose(fix)) } }
            details {
                summary { "Evidence" }
                @if !incident.stack.is_empty() {
                    p { "Where the thread was, innermost first:" }
                    pre { (incident.stack.join("\n")) }
                }
                @for found in &incident.findings { p { (prose(&finding(found))) } }
                (seconds(incident))
            }
        }
    }
}

pub fn history(history: &History) -> Markup {
    let timeline = Timeline {
        history,
        axis: Axis::clock(history.since, history.length_ns()),
    };
    html! {
        p.soft { (period(history)) }
        svg.patterns aria-hidden="true" {
            pattern #unrecorded width="6" height="6" patternUnits="userSpaceOnUse"
                patternTransform="rotate(45)" { line x1="1" x2="1" y1="0" y2="6" {} }
        }
        @for total in &history.ports { (timeline.port(total)) }
        @if !history.incidents.is_empty() {
            h3 { "Incidents" }
            @for (one, number) in history.incidents.iter().zip(1..) { (incident(history, one, number)) }
            @if history.incidents_left_out > 0 {
                p { "Left out: " (quantity(history.incidents_left_out as usize, "shorter incident")) "." }
            }
        }
        @if !history.gaps.is_empty() {
            h3 { "Not recorded" }
            ul {
                @for gap in &history.gaps {
                    li { (when(history, gap.started_at)) ", for " (length(gap.duration_ns)) ". " (prose(&gap.summary)) }
                }
            }
        }
        @if !history.findings.is_empty() {
            h3 { "Findings" }
            ul {
                @for found in &history.findings {
                    li { (when(history, found.started_at)) ", " (prose(&finding(found))) " " (prose(&found.fix)) }
                }
            }
        }
    }
}
