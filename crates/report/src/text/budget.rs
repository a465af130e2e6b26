//! The figures of `budget`.

use shortwire_model::budget::{Budget, Cost, Datapath};
use shortwire_model::units::{show_duration, show_rate};

use super::{fact, table};

/// With the decimal that matters when a packet has only tens of nanoseconds.
fn time(ns: f64) -> String {
    match ns {
        ..10.0 => format!("{ns:.2} ns"),
        ..1000.0 => format!("{ns:.1} ns"),
        _ => show_duration(ns),
    }
}

/// A table, each of whose rows may end with the reason why it has no figures.
fn with_reasons(
    headings: &[&str],
    rows: impl Iterator<Item = (Vec<String>, Option<String>)>,
) -> Vec<String> {
    let (rows, reasons): (Vec<_>, Vec<_>) =
        [(headings.iter().map(|&text| text.into()).collect(), None)]
            .into_iter()
            .chain(rows)
            .unzip();
    let lines = table(&rows).into_iter().zip(reasons).map(|(line, why)| {
        line + &why
            .map(|why| format!("  skipped: {why}"))
            .unwrap_or_default()
    });
    [String::new()].into_iter().chain(lines).collect()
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
    let cost = |cost: &Cost| {
        let figures = cost.time_ns.map(time).into_iter().chain(
            cost.share
                .map(|share| format!("{}%", show_rate(100.0 * share))),
        );
        let name = cost.name.replace('_', " ");
        let name = if name.ends_with(" hit") {
            name.replacen('l', "L", 1)
        } else {
            name
        };
        (
            [name].into_iter().chain(figures).collect(),
            cost.skipped.clone(),
        )
    };
    lines.extend(budget.costs.iter().flat_map(|costs| {
        with_reasons(
            &["On this host", "Time", "Of the budget"],
            costs.iter().map(cost),
        )
    }));
    let datapath = |datapath: &Datapath| {
        let figures = datapath
            .transactions_per_s
            .map(|per_s| show_rate((per_s / 1e3).round() * 1e3))
            .into_iter();
        let figures = figures.chain(datapath.cores.map(|cores| format!("{cores:.1}")));
        (
            [datapath.io.to_string()]
                .into_iter()
                .chain(figures)
                .collect(),
            datapath.skipped.clone(),
        )
    };
    let headings = ["Datapath", "Answers/s on one core", "Cores for line rate"];
    lines.extend(
        budget
            .datapaths
            .iter()
            .flat_map(|datapaths| with_reasons(&headings, datapaths.iter().map(datapath))),
    );
    lines
}
