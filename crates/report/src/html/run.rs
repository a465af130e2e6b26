//! The charts of `ping` and `load`.

use maud::{Markup, html};
use shortwire_model::intervals::Intervals;
use shortwire_model::latency::{Bin, Latency, Quantile};
use shortwire_model::run::{Moment, Remote, Run, Stall};
use shortwire_model::search::Search;
use shortwire_model::search::Trial;
use shortwire_model::sweep::Sweep;
use shortwire_model::units::{show_count, show_duration, show_rate, show_share};

use super::chart::{self, Axis, Series, figure, percent, xs, ys};
use super::{facts, host, table, tiles};
use crate::{text, words};

fn time(latency: &Option<Latency>, pick: fn(&Latency) -> u64) -> Option<String> {
    latency
        .as_ref()
        .map(|latency| show_duration(pick(latency) as f64))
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
    let (x, y) = (
        Axis::percentiles(xs(&series).fold(0.0, f64::max)),
        Axis::of_times("Round trip", ys(&series)),
    );
    html! { @if !series.is_empty() { (figure("Percentiles", caption, chart::lines(&x, &y, &series, html! {}))) } }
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
    let y = Axis::linear("Share of the answered", bins.iter().map(share), |tick| {
        format!("{}%", chart::short(tick))
    });
    let bars = html! { @for bin in bins.iter().filter(|bin| bin.count > 0) {
        @let ([from, to], height) = ([bin.from_ns, bin.to_ns].map(|ns| x.place(ns as f64)), y.place(share(bin)).max(0.008));
        rect.s0 x=(percent(from)) width=(percent(0.92 * (to - from))) y=(percent(1.0 - height)) height=(percent(height)) {
            title { (show_duration(bin.from_ns as f64)) " to " (show_duration(bin.to_ns as f64)) ": " (show_count(bin.count)) }
        }
    } };
    html! { @if total > 0.0 { (figure("Histogram", "Any bar that has a request is drawn high enough to see.", chart::plot(&x, &y, bars))) } }
}

fn timeline(moments: &[Moment], shows_rate: bool) -> Markup {
    let series = |name: &str, pick: fn(&Moment) -> Option<f64>| Series {
        name: name.into(),
        points: moments
            .iter()
            .filter_map(|moment| {
                Some((
                    (moment.start_ns as f64 + moment.duration_ns as f64 / 2.0) / 1e9,
                    pick(moment)?,
                ))
            })
            .collect(),
    };
    let times = [
        series("p50", |moment| Some(moment.p50_ns? as f64)),
        series("p99", |moment| Some(moment.p99_ns? as f64)),
        series("max", |moment| Some(moment.max_ns? as f64)),
    ];
    let (rate, failure) = (
        [series("", |moment| moment.transactions_per_s)],
        [series("", |moment| Some(100.0 * moment.failure?))],
    );
    let x = Axis::linear("Time since the warm-up (s)", xs(&rate), chart::short);
    let draw = |title, y: Axis, series: &[Series]| {
        figure(
            title,
            "A point for each second, or for several in a long run.",
            chart::lines(&x, &y, series, html! {}),
        )
    };
    html! { @if moments.len() > 2 {
        (draw("Round trip over time", Axis::of_times("Round trip", ys(&times)), &times))
        @if shows_rate { (draw("Rate over time", Axis::linear("Transactions a second", ys(&rate), chart::short), &rate)) }
        @if ys(&failure).any(|share| share > 0.0) {
            (draw("Failures over time", Axis::linear("Lost, unsent or refused", ys(&failure), |tick| format!("{}%", chart::short(tick))), &failure))
        }
    } }
}

fn search(search: &Search) -> Markup {
    let mut trials: Vec<&Trial> = search.trials.iter().collect();
    trials.sort_by(|a, b| a.rate_per_s.total_cmp(&b.rate_per_s));
    let series = |name: &str, pick: fn(&Latency) -> u64| {
        let worst = |alike: &[&Trial]| {
            Some((
                alike[0].rate_per_s,
                alike
                    .iter()
                    .filter_map(|trial| trial.response_ns.as_ref().map(pick))
                    .max()? as f64,
            ))
        };
        Series {
            name: name.into(),
            points: trials
                .chunk_by(|a, b| a.rate_per_s == b.rate_per_s)
                .filter_map(worst)
                .collect(),
        }
    };
    let series = [
        series("p50", |times| times.p50),
        series("p99", |times| times.p99),
    ];
    let (x, y) = (
        Axis::linear("Offered requests a second", xs(&series), chart::short),
        Axis::of_times("Response time", ys(&series)),
    );
    let limit = html! { @if let Some([rate, _]) = search.range_per_s {
        @let at = percent(x.place(rate));
        line.zero x1=(at) x2=(at) y1="0" y2="100%" stroke-dasharray="4 3" {}
        text x=(at) dx="-6" y="14" text-anchor="end" { "maximum " (show_rate(rate)) "/s" }
    } };
    let row = |trial: &&Trial| {
        let figures = [
            trial.transactions_per_s.map(show_rate),
            trial.failure.map(show_share),
            time(&trial.response_ns, |times| times.p50),
            time(&trial.response_ns, |times| times.p99),
        ];
        [show_rate(trial.rate_per_s)]
            .into_iter()
            .chain(figures.map(|figure| figure.unwrap_or("-".into())))
            .chain([trial
                .fault
                .as_ref()
                .map_or("passed".into(), |fault| format!("failed: {fault}"))])
            .collect()
    };
    html! {
        (figure("Latency against load", "From when a request was due, in the worst trial at each rate.", chart::lines(&x, &y, &series, limit)))
        (table(&["Offered/s", "Answered/s", "Failed", "p50", "p99", "Trial"], trials.iter().map(row)))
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

fn far_host(remote: &Option<Remote>) -> Markup {
    html! { @if let Some(remote) = remote { (host::findings(&remote.findings)) @if let Some(snapshot) = &remote.snapshot { (host::queue_maps(snapshot)) } } }
}

pub fn run(run: &Run) -> Markup {
    let (figures, rtt) = (&run.figures, &run.figures.rtt_ns);
    let generator = |part: &shortwire_model::run::Contribution| {
        let counts = part.counts.map_or(["died".into(), "-".into()], |counts| {
            [counts.sent, counts.lost].map(show_count)
        });
        [
            &[part.destination.clone()][..],
            &counts,
            &[
                time(&part.rtt_ns, |rtt| rtt.p50),
                time(&part.rtt_ns, |rtt| rtt.p99),
            ]
            .map(|time| time.unwrap_or("-".into())),
        ]
        .concat()
    };
    html! {
        @if let Some(found) = &run.search { (search(found)) h3 { "The last trial" } }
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
            ("Worst stall", run.stalls.first().map(|stall| show_duration(stall.duration_ns as f64))),
        ]))
        div.charts {
            (percentiles([("", &run.rtt_curve[..])].into_iter(), "Full round trips, of the answered requests only."))
            (histogram(&run.rtt_histogram))
            (timeline(&run.timeline, run.command != "ping"))
        }
        @if run.stalls.len() > 1 { (stalls(&run.stalls)) }
        @if let Some(parts) = &run.generators { (table(&["Generator", "Sent", "Lost", "p50", "p99"], parts.iter().map(generator))) }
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
    let series = |name: &str, pick: fn(&Latency) -> u64| Series {
        name: name.into(),
        points: runs
            .iter()
            .filter_map(|run| {
                Some((
                    run.setup.size_bytes? as f64,
                    pick(run.figures.rtt_ns.as_ref()?) as f64,
                ))
            })
            .collect(),
    };
    let series = [
        series("p50", |rtt| rtt.p50),
        series("p99", |rtt| rtt.p99),
        series("min", |rtt| rtt.min),
    ];
    let is_doubling = xs(&series).fold(0.0, f64::max)
        > 4.0
            * series[0]
                .points
                .get(series[0].points.len() / 2)
                .map_or(f64::MAX, |middle| middle.0);
    let x = if is_doubling {
        Axis::log("Payload (bytes, log scale)", xs(&series), chart::short)
    } else {
        Axis::linear("Payload (bytes)", xs(&series), chart::short)
    };
    let row = |run: &&Run| {
        let (figures, rtt) = (&run.figures, &run.figures.rtt_ns);
        let size = run.setup.size_bytes.map(|size| show_count(size as u64));
        let cells = [
            size,
            Some(show_count(figures.counts.received)),
            figures.failure.map(show_share),
            time(rtt, |rtt| rtt.min),
            time(rtt, |rtt| rtt.p50),
            time(rtt, |rtt| rtt.p99),
        ];
        cells.map(|cell| cell.unwrap_or("-".into())).into()
    };
    html! {
        (figure("Latency against size", "Full round trips, of the answered requests only.", chart::lines(&x, &Axis::of_times("Round trip", ys(&series)), &series, html! {})))
        (table(&["Bytes", "Answered", "Failed", "min", "p50", "p99"], runs.iter().map(row)))
        (facts(&text::sweep_facts(sweep)))
        (far_host(&sweep.remote))
    }
}
