//! The waterfall of `explain`.

use shortwire_model::drops::KernelDrop;
use shortwire_model::explain::{Explain, Port, Stage, StageTime, Stall};
use shortwire_model::latency::Latency;
use shortwire_model::names::{Method, Side};
use shortwire_model::units::{show_count, show_share};

use super::{duration, fact, headings, labelled, quantity, table, wrap};

const BAR_CELLS: usize = 16;
const SHOWN_STALLS: usize = 3;

/// A bar that starts where the stages before it ended.
fn step_bar(start: u64, length: u64, total: u64) -> String {
    let cell = |ns: u64| (ns as f64 / total.max(1) as f64 * BAR_CELLS as f64).round() as usize;
    let from = cell(start).min(BAR_CELLS - 1);
    let to = cell(start + length);
    let bar = if to > from && 2 * length * BAR_CELLS as u64 >= total {
        "█".repeat(to - from)
    } else if length > 0 {
        "▏".into()
    } else {
        String::new()
    };
    format!("{:<BAR_CELLS$}", " ".repeat(from) + &bar)
}

fn label(stage: &Stage, shows_side: bool) -> String {
    let name = stage.name.replace('_', " ");
    match stage.side {
        Side::Network => "network (not observed)".into(),
        side if shows_side => format!("{side} {name}"),
        _ => name,
    }
}

pub fn waterfall(stages: &[Stage], total: &str, shows_side: bool) -> Vec<String> {
    let totals = [
        stages.iter().map(|stage| stage.typical_ns).sum::<u64>(),
        stages.iter().map(|stage| stage.tail_ns).sum(),
    ];
    let has_cpus = stages.iter().any(|stage| stage.cpu.is_some());
    let mut rows = vec![headings(&["Stage", "Typical", "", "p99", ""])];
    if has_cpus {
        rows[0].extend(headings(&["CPU", "CPU hop"]));
    }
    let mut starts = [0, 0];
    for stage in stages {
        let mut row = vec![label(stage, shows_side)];
        for (column, ns) in [stage.typical_ns, stage.tail_ns].into_iter().enumerate() {
            row.extend([duration(ns), step_bar(starts[column], ns, totals[column])]);
            starts[column] += ns;
        }
        if let Some(cpu) = stage.cpu {
            row.push(cpu.to_string());
        }
        if let Some(share) = stage.cpu_change
            && share >= 0.005
        {
            row.push(format!("{:.0}%", 100.0 * share));
        }
        rows.push(row);
    }
    rows.push(vec![
        total.into(),
        duration(totals[0]),
        String::new(),
        duration(totals[1]),
    ]);
    table(&rows)
}

fn percentiles(times: &Latency) -> String {
    format!("p50 {}, p99 {}", duration(times.p50), duration(times.p99))
}

fn drop_line(drop: &KernelDrop) -> String {
    let what = match (drop.is_request, drop.count) {
        (true, count) => quantity(count as usize, "request"),
        (false, 1) => "1 reply".into(),
        (false, count) => format!("{} replies", show_count(count)),
    };
    let mut text = format!("{what}, {}", drop.reason);
    if let Some(place) = &drop.place {
        text += &format!(" in {place}");
    }
    if let Some(meaning) = &drop.meaning {
        text += &format!(": {meaning}");
    }
    fact("Dropped", text)
}

fn port_facts(explain: &Explain, port: &Port) -> Vec<String> {
    let transport = explain.transport.to_string().to_uppercase();
    let watched = duration(port.duration_ns);
    let server = format!("{transport} port {}, watched for {watched}", port.number);
    let mut packets = format!("{} arrived", show_count(port.arrived));
    if let Some(read) = port.read {
        packets += &format!(", {} read", show_count(read));
    }
    packets += &format!(", {} sent", show_count(port.sent));
    if let Some(unanswered) = port.unanswered {
        packets += &format!(", {} read but never answered", show_count(unanswered));
        if unanswered > 0 {
            let share = unanswered as f64 / (unanswered + port.sent) as f64;
            packets += &format!(" ({})", show_share(share));
        }
    }
    let mut lines = vec![fact("Server", server), fact("Packets", packets)];
    if let Some(times) = &port.time_ns {
        let max = duration(times.max);
        let text = format!("{}, max {max} from arrival to reply", percentiles(times));
        lines.push(fact("Time", text));
    }
    lines
}

fn stall_lines(stalls: &[Stall]) -> Vec<String> {
    let mut lines = Vec::new();
    for stall in stalls.iter().take(SHOWN_STALLS) {
        lines.extend(labelled(
            "Stall",
            format!("At {}. {}", duration(stall.start_ns), stall.summary),
        ));
    }
    if let Some(next) = stalls.get(SHOWN_STALLS) {
        lines.push(fact(
            "",
            format!(
                "There were more, of up to {}: see --json.",
                duration(next.duration_ns)
            ),
        ));
    }
    lines
}

/// A row for each socket or CPU: its counts, then the typical and p99 time of the stages that
/// differ between them.
fn breakdown(
    explain: &Explain,
    headings: &[&str],
    parts: Vec<(Vec<String>, &[StageTime])>,
) -> Vec<String> {
    if parts.is_empty() {
        return Vec::new();
    }
    let is_shown = |stage: &&Stage| stage.name != "qdisc";
    let names: Vec<&str> = explain
        .stages
        .iter()
        .filter(is_shown)
        .map(|stage| stage.name.as_str())
        .collect();
    let mut rows = vec![
        headings
            .iter()
            .chain(&names)
            .map(|name| name.replace('_', " "))
            .collect::<Vec<_>>(),
    ];
    for (mut typical_row, stages) in parts {
        let mut tail_row = vec![String::new(); headings.len()];
        tail_row[0] = "  at p99".into();
        for name in &names {
            let stage = stages.iter().find(|stage| stage.name == *name);
            typical_row.push(stage.map_or("-".into(), |stage| duration(stage.typical_ns)));
            tail_row.push(stage.map_or("-".into(), |stage| duration(stage.tail_ns)));
        }
        rows.push(typical_row);
        if !stages.is_empty() {
            rows.push(tail_row);
        }
    }
    [vec![String::new()], table(&rows)].concat()
}

fn port_tables(explain: &Explain, port: &Port) -> Vec<String> {
    let count = |count: Option<u64>| count.map_or("-".into(), show_count);
    let mut sockets = Vec::new();
    for socket in &port.sockets {
        let mut name = socket.inode.map_or("all".into(), |inode| inode.to_string());
        if let Some(reader) = socket.readers.last() {
            name += &format!(" {}", super::printable(&reader.name));
        }
        if socket.readers.len() > 1 {
            name += &format!(" +{}", socket.readers.len() - 1);
        }
        let counts = vec![name, count(socket.read), show_count(socket.sent)];
        sockets.push((counts, &socket.stages[..]));
    }
    let mut cpus = Vec::new();
    for cpu in &port.cpus {
        let counts = vec![cpu.id.to_string(), show_count(cpu.arrived), count(cpu.read)];
        cpus.push((counts, &cpu.stages[..]));
    }
    let mut lines = breakdown(explain, &["Socket", "Read", "Sent"], sockets);
    lines.extend(breakdown(explain, &["CPU", "Arrived", "Read"], cpus));
    lines
}

pub fn facts(explain: &Explain) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(run) = &explain.run {
        lines.extend(super::run::setup(run));
        lines.extend(super::run::outcomes(run));
    }
    if let Some(port) = &explain.port {
        lines.extend(port_facts(explain, port));
    }
    lines.extend(explain.kernel_drops.iter().map(drop_line));
    lines.extend(stall_lines(explain.stalls.as_deref().unwrap_or_default()));
    if let Some(rtt) = &explain.rtt_ns {
        lines.push(fact("Probed", percentiles(rtt)));
    }
    if let Some(rtt) = &explain.unprobed_rtt_ns {
        let means = if explain.method == Method::Bpf {
            "probes"
        } else {
            "timestamps"
        };
        let mut text = percentiles(rtt);
        if let Some(share) = explain.overhead {
            let percent = (100.0 * share).round() as i64;
            text += &format!("; the {means} change the median by {percent:+}%");
        }
        lines.push(fact("Unprobed", text));
    }
    if let Some(matched) = explain.matched {
        // Without pairing, it is the share that was followed up to its read.
        let is_unpaired = explain.port.as_ref().is_some_and(|port| !port.is_paired);
        let (label, extent) = if is_unpaired {
            ("Followed", "as far as their read, and none to a reply")
        } else {
            ("Matched", "of the probed messages")
        };
        let share = show_share(matched);
        let messages = quantity(explain.samples as usize, "message");
        let text = format!("{share} {extent}; the stages come from {messages}");
        lines.push(fact(label, text));
    }
    lines
}

pub fn lines(explain: &Explain) -> Vec<String> {
    let mut lines = facts(explain);
    for (stages, total) in explain.paths() {
        lines.push(String::new());
        lines.extend(waterfall(stages, total, explain.port.is_none()));
    }
    if let Some(port) = &explain.port {
        lines.extend(port_tables(explain, port));
    }
    if let Some(tail) = &explain.tail {
        lines.push(String::new());
        lines.extend(wrap(&format!("{} {}", tail.summary, tail.fix), ""));
    }
    lines
}
