//! The waterfall of `explain`.

use shortwire_model::drops::KernelDrop;
use shortwire_model::explain::{Explain, Port, Stage, StageTime, Stall};
use shortwire_model::latency::Latency;
use shortwire_model::names::{Method, Side};
use shortwire_model::units::{show_count, show_share};

use super::{duration, fact, labelled, quantity, table, wrap};

const BAR_CELLS: usize = 16;
const SHOWN_STALLS: usize = 3;

/// A bar that starts where the stages before it ended.
fn step_bar(start: u64, length: u64, total: u64) -> String {
    let cell = |ns: u64| (ns as f64 / total.max(1) as f64 * BAR_CELLS as f64).round() as usize;
    let (from, to) = (cell(start).min(BAR_CELLS - 1), cell(start + length));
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
    let headings = ["Stage", "Typical", "", "p99", "", "CPU", "CPU hop"];
    let mut rows = vec![
        headings
            .into_iter()
            .take(if has_cpus { 7 } else { 5 })
            .map(String::from)
            .collect(),
    ];
    let mut starts = [0, 0];
    for stage in stages {
        let mut row = vec![label(stage, shows_side)];
        for (column, ns) in [stage.typical_ns, stage.tail_ns].into_iter().enumerate() {
            row.extend([duration(ns), step_bar(starts[column], ns, totals[column])]);
            starts[column] += ns;
        }
        row.extend(stage.cpu.map(|cpu| cpu.to_string()));
        row.extend(
            stage
                .cpu_change
                .filter(|&share| share >= 0.005)
                .map(|share| format!("{:.0}%", 100.0 * share)),
        );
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
    let place = drop
        .place
        .as_ref()
        .map(|place| format!(" in {place}"))
        .unwrap_or_default();
    let meaning = drop
        .meaning
        .as_ref()
        .map(|meaning| format!(": {meaning}"))
        .unwrap_or_default();
    fact(
        "Dropped",
        format!("{what}, {}{place}{meaning}", drop.reason),
    )
}

fn port_facts(explain: &Explain, port: &Port) -> Vec<String> {
    let transport = explain.transport.to_string().to_uppercase();
    let share = port
        .unanswered
        .filter(|&count| count > 0)
        .map(|count| count as f64 / (count + port.sent) as f64);
    let unanswered = format!(
        "read but never answered{}",
        share
            .map(|share| format!(" ({})", show_share(share)))
            .unwrap_or_default()
    );
    let counts = [
        (Some(port.arrived), "arrived"),
        (port.read, "read"),
        (Some(port.sent), "sent"),
        (port.unanswered, &unanswered),
    ];
    let counts: Vec<String> = counts
        .iter()
        .filter_map(|(count, what)| Some(format!("{} {what}", show_count((*count)?))))
        .collect();
    let mut lines = vec![
        fact(
            "Server",
            format!(
                "{transport} port {}, watched for {}",
                port.number,
                duration(port.duration_ns)
            ),
        ),
        fact("Packets", counts.join(", ")),
    ];
    let with_max = |times: &Latency| {
        format!(
            "{}, max {} from arrival to reply",
            percentiles(times),
            duration(times.max)
        )
    };
    lines.extend(
        port.time_ns
            .iter()
            .map(|times| fact("Time", with_max(times))),
    );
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
    for (counts, stages) in parts {
        let times = |pick: fn(&StageTime) -> u64| {
            let time = move |name: &&str| {
                stages
                    .iter()
                    .find(|stage| stage.name == *name)
                    .map_or("-".into(), |stage| duration(pick(stage)))
            };
            names.iter().map(time)
        };
        rows.push(
            counts
                .into_iter()
                .chain(times(|stage| stage.typical_ns))
                .collect(),
        );
        let blanks = headings[1..].iter().map(|_| String::new());
        rows.extend((!stages.is_empty()).then(|| {
            ["  at p99".into()]
                .into_iter()
                .chain(blanks)
                .chain(times(|stage| stage.tail_ns))
                .collect()
        }));
    }
    [vec![String::new()], table(&rows)].concat()
}

fn port_tables(explain: &Explain, port: &Port) -> Vec<String> {
    let count = |count: Option<u64>| count.map_or("-".into(), show_count);
    let sockets = port.sockets.iter().map(|socket| {
        let mut name = socket.inode.map_or("all".into(), |inode| inode.to_string());
        name.extend(
            socket
                .readers
                .last()
                .map(|reader| format!(" {}", super::printable(&reader.name))),
        );
        name.extend((socket.readers.len() > 1).then(|| format!(" +{}", socket.readers.len() - 1)));
        (
            vec![name, count(socket.read), show_count(socket.sent)],
            &socket.stages[..],
        )
    });
    let cpus = port.cpus.iter().map(|cpu| {
        (
            vec![cpu.id.to_string(), show_count(cpu.arrived), count(cpu.read)],
            &cpu.stages[..],
        )
    });
    let tables = [
        breakdown(explain, &["Socket", "Read", "Sent"], sockets.collect()),
        breakdown(explain, &["CPU", "Arrived", "Read"], cpus.collect()),
    ];
    tables
        .into_iter()
        .filter(|lines| lines.len() > 2)
        .flatten()
        .collect()
}

pub fn facts(explain: &Explain) -> Vec<String> {
    let mut lines: Vec<String> = explain
        .run
        .iter()
        .flat_map(|run| [super::run::setup(run), super::run::outcomes(run)].concat())
        .collect();
    lines.extend(
        explain
            .port
            .iter()
            .flat_map(|port| port_facts(explain, port)),
    );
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
        let overhead = explain.overhead.map(|share| {
            format!(
                "; the {means} change the median by {:+}%",
                (100.0 * share).round() as i64
            )
        });
        lines.push(fact(
            "Unprobed",
            percentiles(rtt) + &overhead.unwrap_or_default(),
        ));
    }
    if let Some(matched) = explain.matched {
        // Without pairing, it is the share that was followed up to its read.
        let is_unpaired = explain.port.as_ref().is_some_and(|port| !port.is_paired);
        lines.push(fact(
            if is_unpaired { "Followed" } else { "Matched" },
            format!(
                "{}{}; the stages come from {}",
                show_share(matched),
                if is_unpaired {
                    " as far as their read, and none to a reply"
                } else {
                    " of the probed messages"
                },
                quantity(explain.samples as usize, "message")
            ),
        ));
    }
    lines
}

pub fn lines(explain: &Explain) -> Vec<String> {
    let mut lines = facts(explain);
    for (stages, total) in explain.paths() {
        lines.push(String::new());
        lines.extend(waterfall(stages, total, explain.port.is_none()));
    }
    lines.extend(
        explain
            .port
            .iter()
            .flat_map(|port| port_tables(explain, port)),
    );
    if let Some(tail) = &explain.tail {
        lines.push(String::new());
        lines.extend(wrap(&format!("{} {}", tail.summary, tail.fix), ""));
    }
    lines
}
