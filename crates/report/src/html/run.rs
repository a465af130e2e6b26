//! The charts of `ping` and `load`.

use maud::{Markup, html};
use shortwire_model::intervals::Intervals;
use shortwire_model::latency::{Bin, Latency, Quantile};
use shortwire_model::run::{Contribution, Moment, Remote, Run, Stall};
use shortwire_model::search::{Search, Trial};
use shortwire_model::sweep::Sweep;
use shortwire_model::units::{show_count, show_duration, show_rate, show_share};

use super::chart::{self, Axis, Series, figure, percent, xs, ys};
use super::{facts, host, table, tiles};
use crate::{text, words};

const ANSWERED_ONLY: &str = "Full round trips, of the answered requests only.";

fn time(latency: &Option<Latency>, pick: fn(&Latency) -> u64) -> Option<String> {
    latency
        .as_ref()
        .map(|latency| show_duration(pick(latency) as f64))
}

fn cell(figure: Option<String>) -> String {
    figure.unwrap_or("-".into())
}

fn percent_tick(tick: f64) -> String {
    format!("{}%", chart::short(tick))
}

pub fn percentiles<'a>(
    curves: impl Iterator<Item = (&'a str, &'a [Quantile])>,
    caption: &str,
) -> Markup {
    let series = |(name, curve): (&str, &[Quantile])| Series {
        name: name.into(),
        points: curve
            .iter()
            .map(|point| (point.percentile, point.ns as f64))
            .collect(),
    };
    let series: Vec<Series> = curves
        .filter(|(_, curve)| curve.len() > 1)
        .map(series)
        .collect();
    if series.is_empty() {
        return html! {};
    }
    let x = Axis::percentiles(xs(&series).fold(0.0, f64::max));
    let y = Axis::of_times("Round trip", ys(&series));
    figure(
        "Percentiles",
        caption,
        chart::lines(&x, &y, &series, html! {}),
    )
}

fn histogram(bins: &[Bin]) -> Markup {
    let total = bins.iter().map(|bin| bin.count as f64).sum::<f64>();
    let share = |bin: &Bin| 100.0 * bin.count as f64 / total;
    let x = Axis::log(
        "Round trip (log scale)",
        bins.iter()
            .flat_map(|bin| [bin.from_ns as f64, bin.to_ns as f64]),
        chart::time,
    );
    let y = Axis::linear(
        "Share of the answered",
        bins.iter().map(share),
        percent_tick,
    );
    let bars = html! {
        @for bin in bins.iter().filter(|bin| bin.count > 0) {
            @let left = x.place(bin.from_ns as f64);
            @let width = 0.92 * (x.place(bin.to_ns as f64) - left);
            @let height = y.place(share(bin)).max(0.008);
            rect.s0
                x=(percent(left)) width=(percent(width))
                y=(percent(1.0 - height)) height=(percent(height))
            {
                title {
                    (words::duration(bin.from_ns)) " to " (words::duration(bin.to_ns))
                    ": " (show_count(bin.count))
                }
            }
        }
    };
    let caption = "Any bar that has a request is drawn high enough to see.";
    html! {
        @if total > 0.0 {
            (figure("Histogram", caption, chart::plot(&x, &y, bars)))
        }
    }
}

fn timeline(moments: &[Moment], shows_rate: bool) -> Markup {
    if moments.len() <= 2 {
        return html! {};
    }
    let series = |name: &str, pick: fn(&Moment) -> Option<f64>| {
        let mut points = Vec::new();
        for moment in moments {
            if let Some(value) = pick(moment) {
                let middle_ns = moment.start_ns as f64 + moment.duration_ns as f64 / 2.0;
                points.push((middle_ns / 1e9, value));
            }
        }
        Series {
            name: name.into(),
            points,
        }
    };
    let times = [
        series("p50", |moment| Some(moment.p50_ns? as f64)),
        series("p99", |moment| Some(moment.p99_ns? as f64)),
        series("max", |moment| Some(moment.max_ns? as f64)),
    ];
    let rate = [series("", |moment| moment.transactions_per_s)];
    let failure = [series("", |moment| Some(100.0 * moment.failure?))];
    let x = Axis::linear("Time since the warm-up (s)", xs(&rate), chart::short);
    let draw = |title, y: Axis, series: &[Series]| {
        figure(
            title,
            "A point for each second, or for several in a long run.",
            chart::lines(&x, &y, series, html! {}),
        )
    };
    html! {
        (draw("Round trip over time", Axis::of_times("Round trip", ys(&times)), &times))
        @if shows_rate {
            @let y = Axis::linear("Transactions a second", ys(&rate), chart::short);
            (draw("Rate over time", y, &rate))
        }
        @if ys(&failure).any(|share| share > 0.0) {
            @let y = Axis::linear("Lost, unsent or refused", ys(&failure), percent_tick);
            (draw("Failures over time", y, &failure))
        }
    }
}

/// The worst time at each rate. `trials` are in order of rate.
fn worst_times(name: &str, trials: &[&Trial], pick: fn(&Latency) -> u64) -> Series {
    let mut points = Vec::new();
    for alike in trials.chunk_by(|a, b| a.rate_per_s == b.rate_per_s) {
        let times = alike.iter().filter_map(|trial| trial.response_ns.as_ref());
        if let Some(worst_ns) = times.map(pick).max() {
            points.push((alike[0].rate_per_s, worst_ns as f64));
        }
    }
    Series {
        name: name.into(),
        points,
    }
}

fn trial_row(trial: &Trial) -> Vec<String> {
    let outcome = match &trial.fault {
        Some(fault) => format!("failed: {fault}"),
        None => "passed".into(),
    };
    vec![
        show_rate(trial.rate_per_s),
        cell(trial.transactions_per_s.map(show_rate)),
        cell(trial.failure.map(show_share)),
        cell(time(&trial.response_ns, |times| times.p50)),
        cell(time(&trial.response_ns, |times| times.p99)),
        outcome,
    ]
}

fn search(search: &Search) -> Markup {
    let mut trials: Vec<&Trial> = search.trials.iter().collect();
    trials.sort_by(|a, b| a.rate_per_s.total_cmp(&b.rate_per_s));
    let series = [
        worst_times("p50", &trials, |times| times.p50),
        worst_times("p99", &trials, |times| times.p99),
    ];
    let x = Axis::linear("Offered requests a second", xs(&series), chart::short);
    let y = Axis::of_times("Response time", ys(&series));
    let limit = html! {
        @if let Some([rate, _]) = search.range_per_s {
            @let at = percent(x.place(rate));
            line.zero x1=(at) x2=(at) y1="0" y2="100%" stroke-dasharray="4 3" {}
            text x=(at) dx="-6" y="14" text-anchor="end" { "maximum " (show_rate(rate)) "/s" }
        }
    };
    let caption = "From when a request was due, in the worst trial at each rate.";
    let headings = ["Offered/s", "Answered/s", "Failed", "p50", "p99", "Trial"];
    html! {
        (figure("Latency against load", caption, chart::lines(&x, &y, &series, limit)))
        (table(&headings, trials.into_iter().map(trial_row)))
    }
}

fn stalls(stalls: &[Stall]) -> Markup {
    let row = |stall: &Stall| {
        vec![
            words::staller(stall.stalled).into(),
            format!("{:.2} s", stall.start_ns as f64 / 1e9),
            show_duration(stall.duration_ns as f64),
            show_count(stall.lost),
        ]
    };
    table(
        &["Longest stalls", "From", "Lasted", "Lost"],
        stalls.iter().map(row),
    )
}

fn times_table(heading: &str, rows: Vec<(&str, u64, &Latency)>) -> Markup {
    let cells = |&(name, count, times): &(&str, u64, &Latency)| {
        let times = [times.min, times.p50, times.p99, times.max].map(words::duration);
        [&[name.into(), show_count(count)], &times[..]].concat()
    };
    html! {
        @if !rows.is_empty() {
            (table(&[heading, "Count", "min", "p50", "p99", "max"], rows.iter().map(cells)))
        }
    }
}

fn far_host(remote: &Option<Remote>) -> Markup {
    html! {
        @if let Some(remote) = remote {
            (host::findings(&remote.findings))
            @if let Some(snapshot) = &remote.snapshot {
                (host::queue_maps(snapshot))
            }
        }
    }
}

fn generator_row(generator: &Contribution) -> Vec<String> {
    let (sent, lost) = match generator.counts {
        Some(counts) => (show_count(counts.sent), show_count(counts.lost)),
        None => ("died".into(), "-".into()),
    };
    vec![
        generator.destination.clone(),
        sent,
        lost,
        cell(time(&generator.rtt_ns, |rtt| rtt.p50)),
        cell(time(&generator.rtt_ns, |rtt| rtt.p99)),
    ]
}

pub fn run(run: &Run) -> Markup {
    let figures = &run.figures;
    let rtt = &figures.rtt_ns;
    html! {
        @if let Some(found) = &run.search {
            (search(found))
            h3 { "The last trial" }
        }
        (tiles(&[
            ("Minimum", time(rtt, |rtt| rtt.min)),
            ("Median", time(rtt, |rtt| rtt.p50)),
            ("p99", time(rtt, |rtt| rtt.p99)),
            ("p99.9", time(rtt, |rtt| rtt.p99_9)),
            ("p99 from due", time(&figures.response_ns, |response| response.p99)),
            ("Maximum", time(rtt, |rtt| rtt.max)),
            ("Rate", figures.transactions_per_s.map(|rate| format!("{}/s", show_rate(rate)))),
            ("Failed", figures.failure.map(show_share)),
            ("Outage", run.outage.filter(|&share| share > 0.0).map(show_share)),
            ("Worst stall", run.stalls.first().map(|stall| words::duration(stall.duration_ns))),
        ]))
        div.charts {
            (percentiles([("", &run.rtt_curve[..])].into_iter(), ANSWERED_ONLY))
            (histogram(&run.rtt_histogram))
            (timeline(&run.timeline, run.command != "ping"))
        }
        (times_table("Answer", text::workload::times_by_answer(run)))
        (times_table("TLS", text::workload::times_of_handshakes(run)))
        @if run.stalls.len() > 1 {
            (stalls(&run.stalls))
        }
        @if let Some(generators) = &run.generators {
            @let rows = generators.iter().map(generator_row);
            (table(&["Generator", "Sent", "Lost", "p50", "p99"], rows))
        }
        (facts(&text::run_facts(run)))
        (far_host(&run.remote))
    }
}

pub fn unfinished(intervals: &Intervals) -> Markup {
    html! {
        div.charts { (timeline(&intervals.timeline, true)) }
        (facts(&text::unfinished_facts(intervals)))
    }
}

pub fn sweep(sweep: &Sweep) -> Markup {
    let mut runs: Vec<&Run> = sweep.runs.iter().collect();
    runs.sort_by_key(|run| run.setup.size_bytes);
    let series = |name: &str, pick: fn(&Latency) -> u64| {
        let mut points = Vec::new();
        for run in &runs {
            if let (Some(size), Some(rtt)) = (run.setup.size_bytes, &run.figures.rtt_ns) {
                points.push((size as f64, pick(rtt) as f64));
            }
        }
        Series {
            name: name.into(),
            points,
        }
    };
    let series = [
        series("p50", |rtt| rtt.p50),
        series("p99", |rtt| rtt.p99),
        series("min", |rtt| rtt.min),
    ];
    let largest = xs(&series).fold(0.0, f64::max);
    let middle = series[0].points.get(series[0].points.len() / 2);
    let is_doubling = middle.is_some_and(|&(size, _)| largest > 4.0 * size);
    let x = if is_doubling {
        Axis::log("Payload (bytes, log scale)", xs(&series), chart::short)
    } else {
        Axis::linear("Payload (bytes)", xs(&series), chart::short)
    };
    let y = Axis::of_times("Round trip", ys(&series));
    let row = |run: &&Run| {
        let figures = &run.figures;
        vec![
            cell(run.setup.size_bytes.map(|size| show_count(size as u64))),
            show_count(figures.counts.received),
            cell(figures.failure.map(show_share)),
            cell(time(&figures.rtt_ns, |rtt| rtt.min)),
            cell(time(&figures.rtt_ns, |rtt| rtt.p50)),
            cell(time(&figures.rtt_ns, |rtt| rtt.p99)),
        ]
    };
    html! {
        (figure("Latency against size", ANSWERED_ONLY, chart::lines(&x, &y, &series, html! {})))
        (table(&["Bytes", "Answered", "Failed", "min", "p50", "p99"], runs.iter().map(row)))
        (facts(&text::sweep_facts(sweep)))
        (far_host(&sweep.remote))
    }
}
