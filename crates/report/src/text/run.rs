//! The lines of `ping` and `load`.

use shortwire_model::Breakdown;
use shortwire_model::intervals::Intervals;
use shortwire_model::latency::{Bin, Latency};
use shortwire_model::run::{Ending, Interval, LabKind, Remote, Run, Setup};
use shortwire_model::units::{show_bits, show_count, show_duration, show_rate, show_share};

use super::{
    bar, breakdown, datapath, duration, fact, headings, quantity, table, table_with_remarks,
    workers, workload,
};
use crate::words;

const ABSENT: &str = "-";
const MAX_BARS: usize = 10;

fn interval_columns(time: &str, rate: &str, lost: &str, times: [&str; 6]) -> String {
    format!("{time:>6} {rate:>10} {lost:>6}") + &times.map(|time| format!(" {time:>8}")).concat()
}

/// With `has_response`, the 99th percentile of the response time takes the deviation's column.
pub fn interval_header(has_response: bool) -> String {
    let times = if has_response {
        ["RTT min", "mean", "p50", "p99", "max", "resp p99"]
    } else {
        ["RTT min", "mean", "stddev", "p50", "p99", "max"]
    };
    interval_columns("time", "trans/s", "lost", times)
}

pub fn interval_line(interval: &Interval, has_response: bool) -> String {
    let figures = &interval.figures;
    let times = match (
        &figures.rtt_ns,
        figures.response_ns.as_ref().filter(|_| has_response),
    ) {
        (Some(rtt), Some(response)) => {
            [rtt.min, rtt.mean, rtt.p50, rtt.p99, rtt.max, response.p99].map(duration)
        }
        (Some(rtt), None) => {
            [rtt.min, rtt.mean, rtt.stddev, rtt.p50, rtt.p99, rtt.max].map(duration)
        }
        (None, _) => [ABSENT; 6].map(String::from),
    };
    let mut line = interval_columns(
        &format!(
            "{:.1}s",
            (interval.start_ns + figures.duration_ns) as f64 / 1e9
        ),
        &figures.transactions_per_s.map_or(ABSENT.into(), show_rate),
        &show_count(figures.counts.lost),
        times.each_ref().map(String::as_str),
    );
    for (count, name) in [
        (figures.counts.send_errors, "unsent"),
        (figures.counts.refused, "refused"),
        (figures.counts.invalid, "invalid"),
    ] {
        if count > 0 {
            line += &format!("  {} {name}", show_count(count));
        }
    }
    line
}

fn target(run: &Run) -> String {
    let size = match (run.setup.size_bytes, run.setup.reply_size_bytes) {
        (Some(size), Some(reply)) if size != reply => {
            format!(", {size} bytes out and {reply} back")
        }
        (Some(size), _) => format!(", {}", quantity(size, "byte")),
        _ => String::new(),
    };
    let place = match run.lab.as_ref().map(|lab| lab.network) {
        Some(LabKind::Namespaces) => " (lab, over veth)",
        Some(LabKind::Loopback) => " (lab, over loopback)",
        None => "",
    };
    let transport = match &run.setup.tls {
        Some(tls) if tls.http_path.is_some() => "HTTPS".into(),
        Some(_) => "TLS".into(),
        None => run.transport.to_string().to_uppercase(),
    };
    format!(
        "{}{place}, {} over {transport}{size}",
        run.target, run.protocol
    )
}

fn traffic(setup: &Setup) -> String {
    let pace = if let (Some(rate), Some(pacing)) = (setup.rate_per_s, setup.pacing) {
        format!("{} requests/s, {pacing}", show_rate(rate))
    } else if let Some(interval @ 1..) = setup.interval_ns {
        format!("one every {}", duration(interval))
    } else if setup.one_way {
        "as fast as possible".into()
    } else if let Some(window @ 2..) = setup.window {
        format!("up to {} in flight", show_count(window as u64))
    } else {
        "1 in flight".into()
    };
    let mut parts = vec![pace, quantity(setup.flows, "flow")];
    if setup.source_ports > setup.flows {
        let ports = quantity(setup.source_ports, "source port");
        parts.push(format!("up to {ports}"));
    }
    if setup.connection_per_request {
        parts.push("a connection for each request".into());
    }
    if let Some(requests) = setup.requests_per_connection {
        parts.push(format!(
            "{} on each connection",
            quantity(requests as usize, "request")
        ));
    }
    if setup.one_way {
        parts.push("one way".into());
    }
    if let Some(dscp) = setup.dscp {
        parts.push(format!("DSCP {dscp}"));
    }
    parts.join(", ")
}

fn client(run: &Run) -> String {
    let setup = &run.setup;
    let path = datapath(run.io, &setup.datapath);
    let Some(hosts) = &run.generators else {
        return format!("{path}; {}", workers(setup.workers, setup.cpus.as_deref()));
    };
    let survivors = hosts.iter().filter(|host| host.counts.is_some()).count();
    format!(
        "{path}; {} on {}",
        quantity(setup.workers, "worker"),
        quantity(survivors, "host")
    )
}

pub fn setup(run: &Run) -> Vec<String> {
    let mut lines = vec![
        fact("Target", target(run)),
        fact("Traffic", traffic(&run.setup)),
    ];
    lines.extend(workload::setup(run));
    lines.push(fact("Client", client(run)));
    if let Some(server) = &run.server {
        lines.push(fact("Server", super::serve::engine(server)));
    }
    if let Some(lab) = &run.lab {
        if lab.threaded_napi {
            let place = lab
                .napi_cpu
                .map_or("unpinned".into(), |cpu| format!("on CPU {cpu}"));
            let text = format!("threaded NAPI at the server's end, {place}");
            lines.push(fact("Lab", text));
        }
        if let Some(rate) = lab.link_bits_per_s {
            lines.push(fact("Link", format!("{} from the client", show_bits(rate))));
        }
    }
    if let Some(bulk) = &run.background {
        let text = format!("{} to {}", show_bits(bulk.bits_per_s), bulk.target);
        lines.push(fact("Background", text));
    }
    lines
}

pub fn far_host(remote: &Remote) -> Vec<String> {
    let mut places = Breakdown::new();
    for (name, count) in remote.lost.places() {
        if let Some(count @ 1..) = count {
            places.insert(name.to_owned(), count);
        }
    }
    let drops = match remote.lost.total {
        Some(0) => "dropped nothing".into(),
        Some(total) => format!(
            "dropped {}, warm-up included ({})",
            quantity(total as usize, "packet"),
            breakdown(&places)
        ),
        None => "drops unknown".into(),
    };
    let mut lines = vec![fact("Far host", format!("{}: {drops}", remote.destination))];
    for finding in &remote.findings {
        let text = format!("{}: {}", finding.severity, finding.summary);
        lines.push(fact("", text));
    }
    lines
}

fn generators(run: &Run) -> Vec<String> {
    let Some(hosts) = &run.generators else {
        return Vec::new();
    };
    let mut rows = vec![headings(&[
        "Generator",
        "sent",
        "lost",
        "trans/s",
        "p50",
        "p99",
    ])];
    for host in hosts {
        let [sent, lost] = match host.counts {
            Some(counts) => [counts.sent, counts.lost].map(show_count),
            None => ["died".into(), ABSENT.into()],
        };
        let rate = host.transactions_per_s.map_or(ABSENT.into(), show_rate);
        let [p50, p99] = match &host.rtt_ns {
            Some(rtt) => [rtt.p50, rtt.p99].map(duration),
            None => [ABSENT.into(), ABSENT.into()],
        };
        rows.push(vec![host.destination.clone(), sent, lost, rate, p50, p99]);
    }
    [vec![String::new()], table(&rows)].concat()
}

fn requests(run: &Run) -> String {
    let counts = run.figures.counts;
    let loss = match run.figures.loss {
        Some(loss) => format!(" ({})", show_share(loss)),
        None => String::new(),
    };
    let [sent, received, lost] = [counts.sent, counts.received, counts.lost].map(show_count);
    if !counts.is_settled() {
        format!("{sent} sent, and the server never said how many arrived")
    } else if run.setup.one_way {
        format!("{sent} sent, {received} counted by the server, {lost} lost{loss}")
    } else {
        format!("{sent} sent, {received} received, {lost} lost{loss}")
    }
}

/// Adds a line with the counts that are not zero, if there are any.
fn push_counts(lines: &mut Vec<String>, label: &str, counts: &[(u64, &str)]) {
    let parts: Vec<String> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, name)| format!("{} {name}", show_count(*count)))
        .collect();
    if !parts.is_empty() {
        lines.push(fact(label, parts.join(", ")));
    }
}

/// A line for each kind of count that the run keeps by reason.
fn breakdowns(run: &Run) -> Vec<String> {
    let mut server_drops = match &run.server {
        Some(server) => server.total.drops.clone(),
        None => Breakdown::new(),
    };
    server_drops.remove("no_reply_wanted");
    let mut lines = Vec::new();
    for (label, counts) in [
        ("Not sent", Some(&run.send_errors_by_reason)),
        ("Invalid", Some(&run.invalid_by_reason)),
        ("ICMP", Some(&run.icmp_errors)),
        ("Dropped", Some(&run.generator.drops)),
        ("Server drop", Some(&server_drops)),
        ("Answers", run.figures.answers.as_ref()),
    ] {
        if let Some(counts) = counts
            && !counts.is_empty()
        {
            lines.push(fact(label, breakdown(counts)));
        }
    }
    lines
}

pub fn outcomes(run: &Run) -> Vec<String> {
    let counts = run.figures.counts;
    let mut lines = vec![fact("Requests", requests(run))];
    let lost = [
        (run.lost_outbound.unwrap_or(0), "on the way out"),
        (run.lost_inbound.unwrap_or(0), "on the way back"),
        (counts.late, "answered late"),
    ];
    push_counts(&mut lines, "Lost", &lost);
    let replies = [
        (counts.duplicated, "duplicated"),
        (counts.reordered, "reordered"),
        (counts.refused, "refused"),
    ];
    push_counts(&mut lines, "Replies", &replies);
    if let Some(missed @ 1..) = run.generator.missed {
        let text = format!("{} were due but never attempted", show_count(missed));
        lines.push(fact("Missed", text));
    }
    lines.extend(breakdowns(run));
    lines.extend(run.handshakes.iter().map(workload::handshakes));
    if run.reconnects > 0 {
        let mut text = format!("{}, warm-up included", show_count(run.reconnects));
        if run.resent > 0 {
            let resent = show_count(run.resent);
            text += &format!("; {resent} times, a query was asked again");
        }
        lines.push(fact("Reconnects", text));
    }
    if counts.received > 0 {
        if let Some(outage) = run.outage
            && outage > 0.0
        {
            let share = show_share(outage);
            let text =
                format!("requests went unanswered one after another for {share} of the time");
            lines.push(fact("Outage", text));
        }
        if let Some(worst) = run.stalls.first() {
            lines.push(fact("Worst stall", words::stall(worst, run.setup.workers)));
            lines.push(fact("", words::staller(worst.stalled)));
        }
    }
    if let Some(remote) = &run.remote {
        lines.extend(far_host(remote));
    }
    lines
}

fn rates(run: &Run) -> Vec<String> {
    let figures = &run.figures;
    let (rate_unit, cpu_unit) = if run.setup.one_way {
        ("arrivals", "request sent")
    } else {
        ("transactions", "transaction")
    };
    let mut lines = Vec::new();
    if let Some(offered) = figures.offered_per_s.map(show_rate) {
        let time = duration(figures.duration_ns);
        let text = match figures.transactions_per_s.map(show_rate) {
            Some(rate) if rate == offered => format!("{rate} {rate_unit}/s over {time}"),
            Some(rate) => format!("{rate} {rate_unit}/s over {time} ({offered}/s offered)"),
            None => format!("{offered}/s offered over {time}"),
        };
        lines.push(fact("Rate", text));
    }
    if run.ended == Ending::Interrupted {
        lines.push(fact("Ended", "early, by a signal"));
    }
    if let Some(cpu_ns) = run.cpu_ns_per_transaction {
        let mut text = format!("{} per {cpu_unit}", show_duration(cpu_ns));
        if let Some(cpu) = run.incoming_cpu {
            text += &format!("; replies arrived on CPU {cpu}");
        }
        lines.push(fact("Client CPU", text));
    }
    lines
}

fn times(run: &Run, rtt: &Latency) -> Vec<String> {
    let mut header = vec![String::new()];
    for (field, _) in rtt.fields() {
        header.push(field.replace('_', "."));
    }
    let row = |label: String, latency: &Latency| -> Vec<String> {
        let times = latency.fields().into_iter().map(|(_, ns)| duration(ns));
        [label].into_iter().chain(times).collect()
    };
    let mut rows = vec![header];
    let labels = ["Round trip", "From due", "In server", "Rx to app"];
    for (label, (_, latency)) in labels.into_iter().zip(run.figures.latencies()) {
        if let Some(latency) = latency {
            rows.push(row(label.into(), latency));
        }
    }
    // These are parts of the first row.
    let kinds = workload::times_by_answer(run).into_iter();
    rows.splice(
        2..2,
        kinds.map(|(kind, _, latency)| row(format!("  {kind}"), latency)),
    );
    for (label, _, latency) in workload::times_of_handshakes(run) {
        rows.push(row(label.into(), latency));
    }
    let counts = run.figures.counts;
    let others = match counts.lost + counts.send_errors {
        0 => String::new(),
        missing => format!(", not the {} without a reply", show_count(missing)),
    };
    let mut lines = table(&rows);
    lines.push(format!(
        "Full round trips (not halved) of the {}{others}.",
        quantity(counts.received as usize, "answered request")
    ));
    lines
}

/// Joins the bins at both ends, which hold the outliers, until there are few enough.
fn fewer_bins(bins: &[Bin]) -> Vec<Bin> {
    let mut bins = bins.to_vec();
    while bins.len() > MAX_BARS {
        let last = bins.len() - 2;
        let at = if bins[0].count + bins[1].count < bins[last].count + bins[last + 1].count {
            0
        } else {
            last
        };
        let next = bins.remove(at + 1);
        bins[at] = Bin {
            from_ns: bins[at].from_ns,
            to_ns: next.to_ns,
            count: bins[at].count + next.count,
        };
    }
    bins
}

fn histogram(run: &Run) -> Vec<String> {
    let bins = fewer_bins(&run.rtt_histogram);
    let tallest = bins.iter().map(|bin| bin.count).max().unwrap_or(1) as f64;
    let mut rows = Vec::new();
    let mut bars = Vec::new();
    for bin in &bins {
        let share = bin.count as f64 / run.figures.counts.received as f64;
        rows.push(vec![
            format!("{:>8} - {:>7}", duration(bin.from_ns), duration(bin.to_ns)),
            show_count(bin.count),
            show_share(share),
        ]);
        bars.push(bar(bin.count as f64 / tallest, 32));
    }
    table_with_remarks(&rows, &bars)
}

/// A run that was killed.
pub fn unfinished(intervals: &Intervals) -> Vec<String> {
    let counts = intervals.counts;
    let [sent, received, lost] = [counts.sent, counts.received, counts.lost].map(show_count);
    let mut lines = vec![
        fact("Recorded", duration(intervals.duration_ns)),
        fact(
            "Requests",
            format!("{sent} sent, {received} received, {lost} lost"),
        ),
    ];
    if let Some(ns) = intervals.max_rtt_ns {
        lines.push(fact("Slowest", duration(ns)));
    }
    lines
}

pub fn facts(run: &Run) -> Vec<String> {
    [setup(run), outcomes(run), rates(run)].concat()
}

pub fn lines(run: &Run) -> Vec<String> {
    let mut lines = [facts(run), generators(run)].concat();
    if let Some(rtt) = &run.figures.rtt_ns {
        lines.push(String::new());
        lines.extend(times(run, rtt));
        lines.push(String::new());
        lines.extend(histogram(run));
    }
    lines
}
