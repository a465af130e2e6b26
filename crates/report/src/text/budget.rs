//! The figures of `budget`.

use shortwire_model::budget::{Budget, Cost, Datapath};
use shortwire_model::units::{show_duration, show_rate};

use super::{fact, headings, table};

/// With the decimal that matters when a packet has only tens of nanoseconds.
fn time(ns: f64) -> String {
    match ns {
        ..10.0 => format!("{ns:.2} ns"),
        ..1000.0 => format!("{ns:.1} ns"),
        _ => show_duration(ns),
    }
}

struct Row<'a> {
    cells: Vec<String>,
    /// Why it has no figures.
    skipped: Option<&'a str>,
}

fn cost_row(cost: &Cost) -> Row<'_> {
    let mut name = cost.name.replace('_', " ");
    if name.ends_with(" hit") {
        name = name.replacen('l', "L", 1);
    }
    let mut cells = vec![name];
    if let Some(ns) = cost.time_ns {
        cells.push(time(ns));
    }
    if let Some(share) = cost.share {
        cells.push(format!("{}%", show_rate(100.0 * share)));
    }
    Row {
        cells,
        skipped: cost.skipped.as_deref(),
    }
}

fn datapath_row(datapath: &Datapath) -> Row<'_> {
    let mut cells = vec![datapath.io.to_string()];
    if let Some(per_s) = datapath.transactions_per_s {
        cells.push(show_rate((per_s / 1e3).round() * 1e3));
    }
    if let Some(cores) = datapath.cores {
        cells.push(format!("{cores:.1}"));
    }
    Row {
        cells,
        skipped: datapath.skipped.as_deref(),
    }
}

/// A blank line and a table, each of whose rows may end with the reason why it has no figures.
fn with_reasons<'a>(names: &[&str], rows: impl Iterator<Item = Row<'a>>) -> Vec<String> {
    let mut cells = vec![headings(names)];
    let mut reasons = vec![None];
    for row in rows {
        cells.push(row.cells);
        reasons.push(row.skipped);
    }
    let mut lines = vec![String::new()];
    for (line, reason) in table(&cells).into_iter().zip(reasons) {
        lines.push(match reason {
            Some(why) => format!("{line}  skipped: {why}"),
            None => line,
        });
    }
    lines
}

pub fn lines(budget: &Budget) -> Vec<String> {
    let speed = match budget.link_bits_per_s {
        bits @ 1e9.. => format!("{} Gbit/s", bits / 1e9),
        bits => format!("{} Mbit/s", bits / 1e6),
    };
    let payload = budget
        .payload_bytes
        .map(|bytes| format!(" for a payload of {bytes}"))
        .unwrap_or_default();
    let mut lines = vec![
        fact("Link", speed),
        fact(
            "Frame",
            format!(
                "{} bytes{payload}, {} on the wire",
                budget.frame_bytes, budget.wire_bytes
            ),
        ),
        fact(
            "Line rate",
            format!("{} packets/s", show_rate(budget.packets_per_s)),
        ),
        fact(
            "Budget",
            format!("{} for each packet", time(budget.ns_per_packet)),
        ),
    ];
    if let Some(costs) = &budget.costs {
        let names = ["On this host", "Time", "Of the budget"];
        lines.extend(with_reasons(&names, costs.iter().map(cost_row)));
    }
    if let Some(datapaths) = &budget.datapaths {
        let names = ["Datapath", "Answers/s on one core", "Cores for line rate"];
        lines.extend(with_reasons(&names, datapaths.iter().map(datapath_row)));
    }
    lines
}
