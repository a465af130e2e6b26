//! Names and figures as every view says them.

use shortwire_model::compare::{Contrast, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::doctor::Doctor;
use shortwire_model::names::Side;
use shortwire_model::run::{Stall, Staller};
use shortwire_model::units::{show_count, show_duration};

/// `1 flow`, `2 flows`.
pub fn quantity(count: usize, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        show_count(count as u64),
        if count == 1 { "" } else { "s" }
    )
}

pub fn duration(ns: u64) -> String {
    show_duration(ns as f64)
}

/// A time that may be long: `412 ms`, `3 min 20 s`, `2 d 5 h`.
pub fn length(ns: u64) -> String {
    let seconds = ns.saturating_add(500_000_000) / 1_000_000_000;
    let (large, small, units) = match seconds {
        ..60 => return duration(ns),
        60..3600 => (seconds / 60, seconds % 60, ["min", "s"]),
        3600..86_400 => (seconds / 3600, seconds / 60 % 60, ["h", "min"]),
        _ => (seconds / 86_400, seconds / 3600 % 24, ["d", "h"]),
    };
    match small {
        0 => format!("{large} {}", units[0]),
        _ => format!("{large} {} {small} {}", units[0], units[1]),
    }
}

pub fn stage_name(side: Side, name: &str) -> String {
    if side == Side::Network {
        "network".into()
    } else {
        format!("{side} {}", name.replace('_', " "))
    }
}

/// `nothing was answered for 300 ms, 1.5 s into the run; 2 lost`. The run had this many `workers`.
pub fn stall(stall: &Stall, workers: usize) -> String {
    let who = match stall.workers {
        some if some < workers => format!("{some} of {workers} workers got no answer"),
        _ => "nothing was answered".into(),
    };
    let lost = if stall.lost > 0 {
        format!("; {} lost", show_count(stall.lost))
    } else {
        String::new()
    };
    let start_s = stall.start_ns as f64 / 1e9;
    format!(
        "{who} for {}, {start_s:.2} s into the run{lost}",
        duration(stall.duration_ns)
    )
}

pub fn staller(staller: Staller) -> &'static str {
    match staller {
        Staller::Client => "the client itself was stopped, or had no CPU",
        Staller::Server => "the server took that long, by its own clock",
        Staller::ServerOrNetwork => "it was the server or the network: the client was running",
        Staller::Unknown => "who stalled is unknown",
    }
}

/// `0.52x`, with as many digits as tell it from 0.
pub fn ratio(ratio: f64) -> String {
    let decimals = match ratio.abs() {
        1e6.. => return format!("{ratio:.0e}x"),
        100.0.. => 0,
        10.0.. => 1,
        0.0 | 0.0995.. => 2,
        small => (1.0 - small.log10().floor()).min(9.0) as usize,
    };
    format!("{ratio:.decimals$}x")
}

/// The ratio and its interval, or the difference where there is no ratio.
pub fn change(contrast: &Contrast, metric: &Metric) -> [String; 2] {
    let show = |value: f64| match contrast.ratio {
        Some(_) => ratio(value),
        None if value > 0.0 => format!("+{}", metric.show(value)),
        None => metric.show(value),
    };
    let (value, interval) = match contrast.ratio {
        Some(_) => (contrast.ratio, contrast.ratio_interval),
        None => (contrast.difference, contrast.difference_interval),
    };
    [
        value.map_or("-".into(), show),
        interval.map_or("-".into(), |ends| ends.map(show).join(" to ")),
    ]
}

/// The name of what a variant is judged against: the step before it, or else the baseline.
pub fn versus<'a>(variant: &'a Variant, baseline: &'a Variant) -> &'a str {
    match &variant.step {
        Some(step) => &step.versus,
        None => &baseline.name,
    }
}

/// A place where packets are lost, from the name of its field.
pub fn loss_place(name: &str) -> String {
    name.replace('_', " ").replace("nic", "NIC")
}

/// What follows the margin, for a metric whose smallest changes count as none.
pub fn smallest_change(metric: &Metric) -> &'static str {
    if metric.is_share() {
        ", or 0.01 percentage points"
    } else {
        ""
    }
}

/// The verdict's word, and what qualifies it.
pub fn judgement(contrast: &Contrast) -> String {
    let mut text = contrast
        .verdict
        .map(|verdict| verdict.to_string())
        .unwrap_or_default();
    if let Some(more) = contrast.more_rounds {
        text += &format!(" (about {})", quantity(more, "more round"));
    }
    let flags: Vec<String> = contrast.flags.iter().map(ToString::to_string).collect();
    if !flags.is_empty() {
        text += &format!(", but {}", flags.join(" and "));
    }
    text
}

/// A variant's value, which leaves out the rounds that have none.
pub fn value(variant: &Variant, metric: &Metric) -> String {
    match (variant.value, variant.rounds_without_value()) {
        (None, _) => "no value".into(),
        (Some(value), 0) => metric.show(value),
        (Some(value), gaps) => format!(
            "{} (none in {})",
            metric.show(value),
            quantity(gaps, "round")
        ),
    }
}

/// `rtt_ns.p50` as a reader would say it.
pub fn metric_name(metric: &str) -> String {
    let (start, field) = metric.rsplit_once('.').unwrap_or((metric, ""));
    let field = field.replace('_', ".");
    match start {
        "rtt_ns" => format!("{field} round trip"),
        "response_ns" => format!("{field} response time"),
        "port.time_ns" => format!("{field} time in the server"),
        "transactions_per_s" => "transaction rate".into(),
        "max_rate_per_s" => "highest rate".into(),
        "cpu_ns_per_transaction" => "CPU time for each request".into(),
        _ => metric.into(),
    }
}

/// What `doctor` can claim when it has no warning, and whether that is the all-clear. The all-clear
/// needs traffic, and every packet accounted for.
pub fn without_problems(doctor: &Doctor) -> (bool, String) {
    const IDLE_PER_S: f64 = 20.0;
    let uncounted: Vec<String> = doctor
        .lost
        .places()
        .into_iter()
        .filter(|(_, count)| count.is_none())
        .map(|(place, _)| loss_place(place))
        .collect();
    let skipped_neighbours = doctor
        .checks_skipped
        .iter()
        .any(|skipped| skipped.id == "dead-neighbour");
    let doubt = match doctor.unexplained {
        _ if doctor.samples < 2 => "one snapshot can't show whether packets are being lost".into(),
        Some(count @ 1..) => format!(
            "the fate of {} is unknown",
            quantity(count as usize, "packet")
        ),
        _ if !uncounted.is_empty() => format!(
            "some losses could not be counted ({})",
            uncounted.join(", ")
        ),
        None => "without IP's counters, it is unknown whether every packet is accounted for".into(),
        _ if skipped_neighbours => "packets for dead neighbours could not be counted".into(),
        _ if doctor.received_per_s.is_some_and(|rate| rate < IDLE_PER_S) => {
            return (false, "No problem found, but the host was idle.".into());
        }
        _ => return (true, "No problem found.".into()),
    };
    (false, format!("No warning, but {doubt}."))
}
