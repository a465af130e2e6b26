//! The lines of `ping` and `load`.

use shortwire_model::intervals::Intervals;
use shortwire_model::latency::{Bin, Latency};
use shortwire_model::run::{Interval, LabKind, Remote, Run};
use shortwire_model::units::{show_bits, show_count, show_duration, show_rate, show_share};

use super::{bar, breakdown, datapath, duration, fact, quantity, table, workers};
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

pub fn setup(run: &Run) -> Vec<String> {
    let setup = &run.setup;
    let size = match (setup.size_bytes, setup.reply_size_bytes) {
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
    let pace = match (setup.rate_per_s.zip(setup.pacing), setup.interval_ns) {
        (Some((rate, pacing)), _) => format!("{} requests/s, {pacing}", show_rate(rate)),
        (None, Some(interval @ 1..)) => format!("one every {}", duration(interval)),
        _ if setup.one_way => "as fast as possible".into(),
        _ if setup.window > Some(1) => {
            format!(
                "up to {} in flight",
                show_count(setup.window.unwrap_or(1) as u64)
            )
        }
        _ => "1 in flight".into(),
    };
    let mut traffic = vec![pace, quantity(setup.flows, "flow")];
    traffic.extend(
        (setup.source_ports > setup.flows)
            .then(|| format!("up to {}", quantity(setup.source_ports, "source port"))),
    );
    traffic.extend(
        setup
            .connection_per_request
            .then(|| "a connection for each request".into()),
    );
    traffic.extend(setup.one_way.then(|| "one way".into()));
    traffic.extend(setup.dscp.map(|dscp| format!("DSCP {dscp}")));
    let client = datapath(run.io, &setup.datapath);
    let mut lines = vec![
        fact(
            "Target",
            format!(
                "{}{place}, {} over {}{size}",
                run.target,
                run.protocol,
                run.transport.to_string().to_uppercase()
            ),
        ),
        fact("Traffic", traffic.join(", ")),
        fact(
            "Client",
            match &run.generators {
                Some(hosts) => format!(
                    "{client}; {} on {}",
                    quantity(setup.workers, "worker"),
                    quantity(
                        hosts.iter().filter(|host| host.counts.is_some()).count(),
                        "host"
                    )
                ),
                None => format!(
                    "{client}; {}",
                    workers(setup.workers, setup.cpus.as_deref())
                ),
            },
        ),
    ];
    lines.extend(
        run.server
            .as_ref()
            .map(|server| fact("Server", super::serve::engine(server))),
    );
    if let Some(lab) = run.lab.as_ref().filter(|lab| lab.threaded_napi) {
        let place = lab
            .napi_cpu
            .map_or("unpinned".into(), |cpu| format!("on CPU {cpu}"));
        lines.push(fact(
            "Lab",
            format!("threaded NAPI at the server's end, {place}"),
        ));
    }
    lines.extend(
        run.lab
            .as_ref()
            .and_then(|lab| lab.link_bits_per_s)
            .map(|rate| fact("Link", format!("{} from the client", show_bits(rate)))),
    );
    lines.extend(run.background.as_ref().map(|bulk| {
        fact(
            "Background",
            format!("{} to {}", show_bits(bulk.bits_per_s), bulk.target),
        )
    }));
    lines
}

pub fn far_host(remote: &Remote) -> Vec<String> {
    let places = remote
        .lost
        .places()
        .into_iter()
        .filter_map(|(name, count)| Some((name.to_owned(), count.filter(|&count| count > 0)?)))
        .collect();
    let drops = match remote.lost.total {
        Some(0) => "dropped nothing".into(),
        Some(total) => format!(
            "dropped {}, warm-up included ({})",
            super::quantity(total as usize, "packet"),
            breakdown(&places)
        ),
        None => "drops unknown".into(),
    };
    let findings = remote
        .findings
        .iter()
        .map(|finding| fact("", format!("{}: {}", finding.severity, finding.summary)));
    std::iter::once(fact("Far host", format!("{}: {drops}", remote.destination)))
        .chain(findings)
        .collect()
}

fn generators(run: &Run) -> Vec<String> {
    let Some(hosts) = &run.generators else {
        return Vec::new();
    };
    let mut rows = vec![
        ["Generator", "sent", "lost", "trans/s", "p50", "p99"]
            .map(String::from)
            .to_vec(),
    ];
    for host in hosts {
        let counts = host
            .counts
            .map_or(["died".into(), ABSENT.into()], |counts| {
                [counts.sent, counts.lost].map(show_count)
            });
        let times = host
            .rtt_ns
            .as_ref()
            .map_or([ABSENT; 2].map(String::from), |rtt| {
                [rtt.p50, rtt.p99].map(duration)
            });
        rows.push(
            [
                &[host.destination.clone()][..],
                &counts,
                &[host.transactions_per_s.map_or(ABSENT.into(), show_rate)],
                &times,
            ]
            .concat(),
        );
    }
    [vec![String::new()], table(&rows)].concat()
}

pub fn outcomes(run: &Run) -> Vec<String> {
    let (figures, counts) = (&run.figures, run.figures.counts);
    let loss = figures
        .loss
        .map(|loss| format!(" ({})", show_share(loss)))
        .unwrap_or_default();
    let [sent, received, lost] = [counts.sent, counts.received, counts.lost].map(show_count);
    let fates = if !counts.is_settled() {
        "and the server never said how many arrived".into()
    } else if run.setup.one_way {
        format!("{received} counted by the server, {lost} lost{loss}")
    } else {
        format!("{received} received, {lost} lost{loss}")
    };
    let mut lines = vec![fact("Requests", format!("{sent} sent, {fates}"))];
    let mut list = |label: &str, parts: &[(u64, &str)]| {
        let parts: Vec<_> = parts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, name)| format!("{} {name}", show_count(*count)))
            .collect();
        lines.extend((!parts.is_empty()).then(|| fact(label, parts.join(", "))));
    };
    let (outbound, inbound) = (
        run.lost_outbound.unwrap_or(0),
        run.lost_inbound.unwrap_or(0),
    );
    list(
        "Lost",
        &[
            (outbound, "on the way out"),
            (inbound, "on the way back"),
            (counts.late, "answered late"),
        ],
    );
    list(
        "Replies",
        &[
            (counts.duplicated, "duplicated"),
            (counts.reordered, "reordered"),
            (counts.refused, "refused"),
        ],
    );
    list(
        "Missed",
        &[(
            run.generator.missed.unwrap_or(0),
            "were due but never attempted",
        )],
    );
    let mut server_drops = run.server.as_ref().map(|server| server.total.drops.clone());
    server_drops
        .iter_mut()
        .for_each(|drops| _ = drops.remove("no_reply_wanted"));
    let breakdowns = [
        ("Not sent", Some(&run.send_errors_by_reason)),
        ("Invalid", Some(&run.invalid_by_reason)),
        ("ICMP", Some(&run.icmp_errors)),
        ("Dropped", Some(&run.generator.drops)),
        ("Server drop", server_drops.as_ref()),
        ("Answers", figures.answers.as_ref()),
    ];
    for (label, counts) in breakdowns {
        lines.extend(
            counts
                .filter(|counts| !counts.is_empty())
                .map(|counts| fact(label, breakdown(counts))),
        );
    }
    if run.reconnects > 0 {
        let resent = match run.resent {
            0 => String::new(),
            resent => format!("; {} times, a query was asked again", show_count(resent)),
        };
        lines.push(fact(
            "Reconnects",
            format!("{}, warm-up included{resent}", show_count(run.reconnects)),
        ));
    }
    if let Some(outage) = run
        .outage
        .filter(|&share| share > 0.0 && counts.received > 0)
    {
        let share = show_share(outage);
        lines.push(fact(
            "Outage",
            format!("requests went unanswered one after another for {share} of the time"),
        ));
    }
    if let Some(worst) = run.stalls.first().filter(|_| counts.received > 0) {
        lines.push(fact("Worst stall", words::stall(worst, run.setup.workers)));
        lines.push(fact("", words::staller(worst.stalled)));
    }
    lines.extend(run.remote.iter().flat_map(far_host));
    lines
}

fn rates(run: &Run) -> Vec<String> {
    let (figures, mut lines) = (&run.figures, Vec::new());
    if let Some((rate, offered)) = figures.transactions_per_s.zip(figures.offered_per_s) {
        let offered = if show_rate(offered) == show_rate(rate) {
            String::new()
        } else {
            format!(" ({}/s offered)", show_rate(offered))
        };
        lines.push(fact(
            "Rate",
            format!(
                "{} {}/s over {}{offered}",
                show_rate(rate),
                if run.setup.one_way {
                    "arrivals"
                } else {
                    "transactions"
                },
                duration(figures.duration_ns)
            ),
        ));
    }
    if let (None, Some(offered)) = (figures.transactions_per_s, figures.offered_per_s) {
        let time = duration(figures.duration_ns);
        lines.push(fact(
            "Rate",
            format!("{}/s offered over {time}", show_rate(offered)),
        ));
    }
    if let Some(cpu_ns) = run.cpu_ns_per_transaction {
        let arrival = run
            .incoming_cpu
            .map(|cpu| format!("; replies arrived on CPU {cpu}"))
            .unwrap_or_default();
        lines.push(fact(
            "Client CPU",
            format!(
                "{} per {}{arrival}",
                show_duration(cpu_ns),
                if run.setup.one_way {
                    "request sent"
                } else {
                    "transaction"
                }
            ),
        ));
    }
    lines
}

fn times(run: &Run, rtt: &Latency) -> Vec<String> {
    let header = rtt
        .fields()
        .into_iter()
        .map(|(field, _)| field.replace('_', "."));
    let mut rows = vec![
        std::iter::once(String::new())
            .chain(header)
            .collect::<Vec<_>>(),
    ];
    for (label, (_, latency)) in ["Round trip", "From due", "In server", "Rx to app"]
        .into_iter()
        .zip(run.figures.latencies())
    {
        let cells = latency.map(|latency| latency.fields().into_iter().map(|(_, ns)| duration(ns)));
        rows.extend(cells.map(|cells| std::iter::once(label.to_owned()).chain(cells).collect()));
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
    let row = |bin: &Bin| {
        let share = bin.count as f64 / run.figures.counts.received as f64;
        vec![
            format!("{:>8} - {:>7}", duration(bin.from_ns), duration(bin.to_ns)),
            show_count(bin.count),
            show_share(share),
        ]
    };
    let lines = table(&bins.iter().map(row).collect::<Vec<_>>());
    lines
        .into_iter()
        .zip(&bins)
        .map(|(line, bin)| format!("{line}  {}", bar(bin.count as f64 / tallest, 32)))
        .collect()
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
    lines.extend(intervals.max_rtt_ns.map(|ns| fact("Slowest", duration(ns))));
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
