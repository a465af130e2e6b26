//! The incidents and the timeline of `history`.

use shortwire_model::history::{Found, History, Incident, Service, Step};
use shortwire_model::moment::{Moment, SECOND_NS};
use shortwire_model::names::IncidentKind;
use shortwire_model::units::{show_count, show_rate};

use super::{duration, fact, labelled, wrap};
use crate::verdict;
use crate::words::{length, quantity};

const MOST_COLUMNS: u64 = 60;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// A column with nothing to draw, and one of which nothing is known.
const NONE: char = '.';
const UNKNOWN: char = '?';
const MOST_FRAMES: usize = 6;

/// A time of day, with its date if the history has more than one.
pub(crate) fn when(history: &History, moment: Moment) -> String {
    let has_one_date = [history.until, moment]
        .iter()
        .all(|other| other.show("%F") == history.since.show("%F"));
    moment.show(if has_one_date {
        "%H:%M:%S"
    } else {
        "%b %d %H:%M:%S"
    })
}

pub(crate) fn period(history: &History) -> String {
    format!(
        "{} to {}",
        history.since.show("%F %T"),
        history.until.show("%F %T (UTC%:z)")
    )
}

pub(crate) fn story(incident: &Incident) -> String {
    let still = if incident.is_ongoing {
        " It was not over when it was last seen."
    } else {
        ""
    };
    format!("{}: {}{still}", incident.service, incident.summary)
}

pub(crate) fn stack(incident: &Incident) -> Option<String> {
    let frames = &incident.stack[..incident.stack.len().min(MOST_FRAMES)];
    (!frames.is_empty()).then(|| frames.join(" < "))
}

/// For the log of `watch`.
pub fn incident_line(incident: &Incident) -> String {
    format!("{}  {}", incident.started_at.show("%F %T"), story(incident))
}

fn entry(time: &str, text: &str) -> Vec<String> {
    wrap(&format!("  {time}  {text}"), &" ".repeat(time.len() + 4))
}

/// Incidents and gaps, in order of time.
fn events(history: &History) -> Vec<String> {
    let mut events = Vec::new();
    for incident in &history.incidents {
        let time = when(history, incident.started_at);
        let mut lines = entry(&time, &story(incident));
        let blank = " ".repeat(time.len());
        if let Some(stack) = stack(incident) {
            lines.extend(entry(&blank, &format!("It was in: {stack}")));
        }
        events.push((incident.started_at.ns, lines));
    }
    for gap in &history.gaps {
        let text = match gap.duration_ns {
            0 => gap.summary.clone(),
            ns => format!("Not recorded for {}. {}", length(ns), gap.summary),
        };
        events.push((
            gap.started_at.ns,
            entry(&when(history, gap.started_at), &text),
        ));
    }
    events.sort_by_key(|(ns, _)| *ns);
    let mut lines: Vec<String> = events.into_iter().flat_map(|(_, lines)| lines).collect();
    if history.incidents_left_out > 0 {
        let more = quantity(history.incidents_left_out as usize, "shorter incident");
        lines.push(format!("  and {more}, which a shorter time shows"));
    }
    lines
}

pub(crate) fn finding(found: &Found) -> String {
    let sample = length(found.sampled_ns);
    let when = if found.duration_ns > found.sampled_ns.saturating_add(SECOND_NS / 2) {
        format!("for {}. In the first {sample}", length(found.duration_ns))
    } else {
        format!("within {sample}")
    };
    format!("{} {}, {when}: {}", found.severity, found.id, found.summary)
}

/// Divides a history's time into columns of whole steps.
struct Columns {
    first_ns: u64,
    width_ns: u64,
    count: usize,
}

impl Columns {
    fn new(history: &History) -> Self {
        let step_ns = history.step_ns.max(1);
        let first_ns = history.since.ns - history.since.ns % step_ns;
        // A recording ends a little after the turn of a second.
        let length_ns = history
            .until
            .ns
            .saturating_sub(first_ns)
            .saturating_sub(step_ns / 10);
        let steps = length_ns.div_ceil(step_ns).max(1);
        let steps_in_each = steps.div_ceil(MOST_COLUMNS);
        Self {
            first_ns,
            width_ns: step_ns.saturating_mul(steps_in_each),
            count: steps.div_ceil(steps_in_each) as usize,
        }
    }

    fn of(&self, ns: u64) -> usize {
        ((ns.saturating_sub(self.first_ns) / self.width_ns) as usize).min(self.count - 1)
    }

    /// Each column shows the highest of its steps, from 0 up to the highest of all, which is
    /// returned too.
    fn draw<'a>(
        &self,
        steps: impl Iterator<Item = &'a Step>,
        value: fn(&Step) -> Option<f64>,
    ) -> (String, f64) {
        let mut values: Vec<Option<f64>> = vec![None; self.count];
        for step in steps {
            let column = &mut values[self.of(step.started_at.ns)];
            *column = column.iter().copied().chain(value(step)).reduce(f64::max);
        }
        let highest = values.iter().flatten().copied().fold(0.0, f64::max);
        let bar = |value: Option<f64>| match value {
            None => UNKNOWN,
            Some(value) if value > 0.0 => {
                BARS[((value / highest * 8.0).ceil() as usize).clamp(1, 8) - 1]
            }
            Some(_) => NONE,
        };
        (values.into_iter().map(bar).collect(), highest)
    }

    fn marks(&self, history: &History, service: Service) -> String {
        let mut marks = vec![' '; self.count];
        for incident in history
            .incidents
            .iter()
            .filter(|incident| incident.service == service)
        {
            let start_ns = incident.started_at.ns;
            marks[self.of(start_ns)..=self.of(start_ns.saturating_add(incident.duration_ns))].fill(
                match incident.kind {
                    IncidentKind::Stall => 'S',
                    IncidentKind::Loss => 'L',
                    IncidentKind::Slow => '~',
                },
            );
        }
        marks.into_iter().collect()
    }
}

pub(crate) fn what_is_timed(total: &Step) -> &'static str {
    if total.reply_ns.is_some() {
        "arrival to reply"
    } else {
        "arrival to read"
    }
}

/// `90 NO_SOCKET, 3 SOCKET_RCVBUFF`.
fn reasons(total: &Step) -> String {
    let mut reasons: Vec<_> = total.drops_by_reason.iter().collect();
    reasons.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let show = |(reason, count): (&String, &u64)| format!("{} {reason}", show_count(*count));
    reasons.into_iter().map(show).collect::<Vec<_>>().join(", ")
}

fn totals(total: &Step) -> Vec<String> {
    let mut counts = Vec::new();
    if let Some((requests, replies)) = total.requests.zip(total.replies) {
        counts.push(format!(
            "{} requests, {} replies",
            show_count(requests),
            show_count(replies)
        ));
    }
    counts.push(match total.drops {
        0 => "0 drops".into(),
        _ => format!(
            "{} ({})",
            quantity(total.drops as usize, "drop"),
            reasons(total)
        ),
    });
    let mut lines = labelled("  In all", counts.join(", "));
    if let Some(time) = total.time_ns {
        let [p50, p99, p99_9, max] = [time.p50, time.p99, time.p99_9, time.max].map(duration);
        let what = what_is_timed(total);
        lines.push(fact(
            "  Time",
            format!("p50 {p50}, p99 {p99}, p99.9 {p99_9}, max {max}, from {what}"),
        ));
    }
    lines
}

fn timeline(history: &History, total: &Step, columns: &Columns) -> Vec<String> {
    let draw = |value| columns.draw(history.steps_of(total.service), value);
    let mut lines = vec![String::new(), total.service.to_string()];
    lines.extend(totals(total));
    if total.requests.is_some() {
        let (bars, highest) = draw(Step::requests_per_s);
        lines.push(fact(
            "  Requests",
            format!("{bars}  up to {}/s", show_rate(highest)),
        ));
    }
    if total.time_ns.is_some() {
        let (bars, highest) = draw(|step| {
            step.requests
                .map(|_| step.time_ns.map_or(0.0, |time| time.p99 as f64))
        });
        lines.push(fact(
            "  p99",
            format!("{bars}  up to {}", duration(highest as u64)),
        ));
    }
    let (bars, highest) = draw(|step| Some(step.drops as f64));
    let scale = match highest as u64 {
        0 => String::new(),
        most => format!(
            "  up to {} in {}",
            show_count(most),
            length(history.step_ns)
        ),
    };
    lines.push(fact("  Drops", bars + &scale));
    let marks = columns.marks(history, total.service);
    if !marks.trim().is_empty() {
        lines.push(fact("  Incidents", marks));
    }
    lines
}

fn axis(history: &History, columns: &Columns) -> Vec<String> {
    let [since, until] = [history.since, history.until].map(|moment| when(history, moment));
    let room = columns
        .count
        .saturating_sub(since.len())
        .max(until.len() + 1);
    let key = format!(
        "A column is {}. S stall, L loss, ~ slow, {UNKNOWN} not recorded.",
        length(columns.width_ns)
    );
    vec![fact("", format!("{since}{until:>room$}")), fact("", key)]
}

pub(super) fn lines(history: &History) -> Vec<String> {
    let host = history
        .host
        .as_ref()
        .and_then(|host| host.hostname.as_deref());
    let of_host = host.map(|name| format!("{name}, ")).unwrap_or_default();
    let mut lines = vec![format!("{of_host}{}", period(history))];
    lines.extend(wrap(&verdict::history::summary(history).text, ""));
    let events = events(history);
    if !events.is_empty() {
        lines.push(String::new());
        lines.extend(events);
    }
    if !history.findings.is_empty() {
        lines.extend([String::new(), "Findings".into()]);
        for found in &history.findings {
            lines.extend(entry(&when(history, found.started_at), &finding(found)));
        }
    }
    let columns = Columns::new(history);
    for total in &history.ports {
        lines.extend(timeline(history, total, &columns));
    }
    if !history.ports.is_empty() {
        lines.extend(axis(history, &columns));
    }
    lines
}
