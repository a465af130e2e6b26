//! Documents as text for a terminal.

pub(crate) mod accelerate;
mod budget;
mod compare;
mod demo;
mod doctor;
mod explain;
pub(crate) mod history;
mod profile;
mod run;
pub(crate) mod selftest;
mod series;
mod serve;
mod snapshot;
mod top;
mod tune;
pub(crate) mod workload;

use shortwire_model::names::Io;
use shortwire_model::text::printable;
use shortwire_model::units::{show_count, show_cpus, show_duration};
use shortwire_model::{Breakdown, DatapathSetup, Document};

use crate::words::duration;
pub use crate::words::quantity;
pub(crate) use compare::{method, signed_time};
pub(crate) use explain::facts as explain_facts;
pub use history::incident_line;
pub(crate) use run::{facts as run_facts, unfinished as unfinished_facts};
pub use run::{interval_header, interval_line};
pub(crate) use series::sweep_facts;
pub use series::{sweep_progress, trial_progress};
pub use top::screen;

/// The lines of a frame of `top` that goes to a file.
const PLAIN_HEIGHT: usize = 100;
pub(crate) const LABEL_WIDTH: usize = 12;
const INDENT: &str = "            ";
/// A longer cell just pushes its row along. `format!` panics on a width past 65,535.
const MAX_COLUMN_WIDTH: usize = 1000;

pub fn document(document: &Document) -> String {
    let lines = match document {
        Document::Run(run) => match &run.search {
            Some(search) => series::search(run, search),
            None => run::lines(run),
        },
        Document::Sweep(sweep) => series::sweep(sweep),
        Document::Interval(interval) => vec![interval_line(interval, false)],
        Document::Intervals(intervals) => run::unfinished(intervals),
        Document::Accelerate(acceleration) => accelerate::lines(acceleration),
        Document::Serve(serve) => serve::lines(serve),
        Document::Compare(comparison) => {
            compare::lines(comparison, &crate::verdict::of(document).text)
        }
        Document::Experiments(listed) => compare::experiments(listed),
        Document::Report(report) => compare::report(report),
        Document::Demo(demo) => demo::lines(demo),
        Document::Explain(explain) => explain::lines(explain),
        Document::Profile(profile) => profile::lines(profile),
        Document::Budget(budget) => budget::lines(budget),
        Document::Snapshot(snapshot) => snapshot::lines(snapshot),
        Document::Doctor(doctor) => doctor::lines(doctor),
        Document::History(history) => history::lines(history),
        Document::Plan(plan) if plan.proof.is_some() => [
            tune::plan(plan),
            tune::proof(plan),
            wrap(&crate::verdict::of(document).text, ""),
        ]
        .concat(),
        Document::Plan(plan) => tune::plan(plan),
        Document::Tuning(tuning) => tune::tuning(tuning),
        Document::Selftest(test) => selftest::lines(test),
        Document::Steer(steered) => tune::steered(steered),
        Document::Top(top) => screen(top, usize::MAX, PLAIN_HEIGHT)
            .into_iter()
            .map(|(line, _)| line)
            .collect(),
    };
    lines
        .iter()
        .map(|line| printable(line.trim_end()) + "\n")
        .collect()
}

/// `1 worker on CPU 0`, `4 workers, unpinned`.
pub fn workers(count: usize, cpus: Option<&[usize]>) -> String {
    match cpus {
        Some(cpus) => format!(
            "{} on CPU{} {}",
            quantity(count, "worker"),
            if cpus.len() == 1 { "" } else { "s" },
            show_cpus(cpus)
        ),
        None => format!("{}, unpinned", quantity(count, "worker")),
    }
}

/// The datapath and the options that were on.
fn datapath(io: Io, setup: &DatapathSetup) -> String {
    let mut parts = vec![io.to_string()];
    if let Some(mode) = setup.xdp_mode {
        parts.push(format!("{mode} mode"));
    }
    match setup.zero_copy {
        Some(true) => parts.push("zero-copy".into()),
        Some(false) => parts.push("copying".into()),
        None => {}
    }
    if let Some(queues @ 2..) = setup.queues {
        parts.push(quantity(queues, "queue"));
    }
    match setup.qdisc_bypass {
        Some(true) => parts.push("past the qdisc".into()),
        Some(false) => parts.push("through the qdisc".into()),
        None => {}
    }
    if io != Io::Xdp {
        parts.push(if setup.spin { "spinning" } else { "blocking" }.into());
    }
    if let Some(ns) = setup.busy_poll_ns {
        parts.push(format!("busy-poll {}", show_duration(ns as f64)));
    }
    if setup.gso {
        parts.push("GSO".into());
    }
    if setup.gro {
        parts.push("GRO".into());
    }
    parts.extend(setup.congestion.clone());
    if let Some(priority) = setup.priority {
        parts.push(format!("priority {priority}"));
    }
    parts.join(", ")
}

/// A kind of answer, such as `HTTP_4XX`, is shown as a condition takes it. Other names are words.
fn reason(name: &str) -> String {
    if name.starts_with(|letter: char| letter.is_ascii_uppercase()) {
        name.into()
    } else {
        name.replace('_', " ")
    }
}

/// `3 queue drop, 1 firewall`, largest first.
fn breakdown(counts: &Breakdown) -> String {
    let mut counts: Vec<_> = counts.iter().collect();
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    counts
        .iter()
        .map(|(name, count)| format!("{} {}", show_count(**count), reason(name)))
        .collect::<Vec<_>>()
        .join(", ")
}

/// Breaks prose into lines that fit a terminal. All but the first get `indent`.
fn wrap(text: &str, indent: &str) -> Vec<String> {
    const WIDTH: usize = 100;
    let (lead, text) = text.split_at(text.len() - text.trim_start().len());
    let mut lines: Vec<String> = Vec::new();
    let mut is_in_command = false;
    // What is between backquotes is pasted into a shell, so it stays on one line.
    let breaks = |c: char| {
        is_in_command ^= c == '`';
        c == ' ' && !is_in_command
    };
    for word in text.split(breaks) {
        match lines.last_mut() {
            Some(line)
                if line.chars().count() + word.chars().count() < WIDTH
                    || line.len() < indent.len() =>
            {
                *line += &format!(" {word}")
            }
            Some(_) => lines.push(format!("{indent}{word}")),
            None => lines.push(format!("{lead}{word}")),
        }
    }
    lines
}

/// A line of a two-column summary.
fn fact(label: &str, text: impl AsRef<str>) -> String {
    format!("{label:<LABEL_WIDTH$}{}", text.as_ref())
}

/// A [`fact`] that may take several lines.
fn labelled(label: &str, text: impl AsRef<str>) -> Vec<String> {
    wrap(&fact(label, text), INDENT)
}

/// Several [`labelled`] texts, of which only the first shows the label.
fn labelled_list(label: &str, texts: &[String]) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        lines.extend(labelled(if index == 0 { label } else { "" }, text));
    }
    lines
}

/// The first row of a [`table`].
fn headings(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

/// Lays out rows in columns. The first is flush left and the others flush right.
fn table(rows: &[Vec<String>]) -> Vec<String> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let mut widths = vec![0; columns];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, MAX_COLUMN_WIDTH);
        }
    }
    let mut lines = Vec::new();
    for row in rows {
        let mut line = String::new();
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            if column == 0 {
                line += &format!("{cell:<width$}");
            } else {
                line += &format!("  {cell:>width$}");
            }
        }
        lines.push(line);
    }
    lines
}

/// A [`table`] with a remark after each row, flush left.
fn table_with_remarks(rows: &[Vec<String>], remarks: &[impl AsRef<str>]) -> Vec<String> {
    table(rows)
        .into_iter()
        .zip(remarks)
        .map(|(row, remark)| format!("{row}  {}", remark.as_ref()))
        .collect()
}

/// A bar whose `share` of `width` cells is filled. Anything above zero shows.
fn bar(share: f64, width: usize) -> String {
    let eighths = (share.min(1.0) * width as f64 * 8.0).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_kind_of_answer_keeps_the_name_that_conditions_take() {
        let counts = [("HTTP_4XX".to_owned(), 10), ("queue_drop".to_owned(), 3)];
        assert_eq!(
            super::breakdown(&counts.into()),
            "10 HTTP_4XX, 3 queue drop"
        );
    }

    #[test]
    fn a_huge_cell_is_printed_whole() {
        assert_eq!(super::table(&[vec!["x".repeat(70_000)]])[0].len(), 70_000);
    }
}
