//! Axes and plots. Positions are percentages and text keeps its size, so one drawing fits any width
//! without a script.

use maud::{Markup, html};
use shortwire_model::moment::Moment;
use shortwire_model::units::show_duration;

/// As many as there are colours.
pub const MOST_SERIES: usize = 6;
const MOST_TICKS: usize = 7;
const MOST_DOTS: usize = 40;

pub fn percent(share: f64) -> String {
    let share = if share.is_finite() { share } else { 0.0 };
    format!("{:.2}%", 100.0 * share)
}

/// `20`, `1.5k` or `2M`.
pub fn short(value: f64) -> String {
    let (scale, suffix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(scale, _)| value.abs() >= *scale)
        .unwrap_or((1.0, ""));
    // The trip through text rounds it to four significant digits.
    let rounded: f64 = format!("{:.3e}", value / scale).parse().unwrap_or(0.0);
    format!("{rounded}{suffix}")
}

/// A tick's time, without trailing zeros.
pub fn time(ns: f64) -> String {
    match show_duration(ns).split_once(' ') {
        Some((number, unit)) if ns > 0.0 => {
            format!("{} {unit}", number.parse::<f64>().unwrap_or(0.0))
        }
        _ => "0".into(),
    }
}

pub struct Axis {
    pub label: String,
    range: [f64; 2],
    scale: fn(f64) -> f64,
    pub ticks: Vec<(f64, String)>,
}

fn extremes(values: impl IntoIterator<Item = f64>) -> [f64; 2] {
    let mut finite = values.into_iter().filter(|value| value.is_finite());
    let first = finite.next().unwrap_or(1.0);
    finite.fold([first; 2], |[low, high], value| {
        [low.min(value), high.max(value)]
    })
}

/// Ticks that take in `low` and `high`, at each of `factors` in every `stride`th decade.
fn log_ticks([low, high]: [f64; 2], factors: &[f64], stride: usize) -> Vec<f64> {
    let first_decade = low.log10().floor() as i32 - 1;
    let last_decade = high.log10().ceil() as i32 + stride as i32;
    let mut ticks = Vec::new();
    for decade in (first_decade..=last_decade).step_by(stride) {
        ticks.extend(factors.iter().map(|factor| factor * 10f64.powi(decade)));
    }
    let first = ticks.iter().rposition(|&tick| tick <= low).unwrap_or(0);
    let last = ticks
        .iter()
        .position(|&tick| tick >= high)
        .unwrap_or(ticks.len() - 1);
    ticks[first..=last.max(first + 1)].to_vec()
}

impl Axis {
    fn new(
        label: &str,
        scale: fn(f64) -> f64,
        ticks: Vec<f64>,
        show: impl Fn(f64) -> String,
    ) -> Self {
        Self {
            label: label.into(),
            range: extremes(ticks.iter().copied().map(scale)),
            scale,
            ticks: ticks.into_iter().map(|tick| (tick, show(tick))).collect(),
        }
    }

    /// It takes in zero.
    pub fn linear(
        label: &str,
        values: impl IntoIterator<Item = f64>,
        show: impl Fn(f64) -> String,
    ) -> Self {
        let [low, high] = extremes(values.into_iter().chain([0.0]));
        let high = if high > low { high } else { 1.0 };
        let decade = 10f64.powf(((high - low) / 5.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|factor| factor * decade)
            .into_iter()
            .find(|step| (high - low) / step <= 5.0)
            .unwrap_or(10.0 * decade);
        let steps = (low / step).floor() as i64..=(high / step).ceil() as i64;
        let ticks = steps.take(2 * MOST_TICKS).map(|count| count as f64 * step);
        Self::new(label, |value| value, ticks.collect(), show)
    }

    pub fn log(
        label: &str,
        values: impl IntoIterator<Item = f64>,
        show: impl Fn(f64) -> String,
    ) -> Self {
        let range = extremes(values.into_iter().filter(|&value| value > 0.0));
        let fine: [&[f64]; 5] = [
            &[
                1.0, 1.1, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0,
            ],
            &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
            &[1.0, 2.0, 5.0],
            &[1.0, 3.0],
            &[1.0],
        ];
        // The finest ticks that are few enough: first within each decade, then skipping decades.
        let ticks = fine
            .into_iter()
            .map(|factors| log_ticks(range, factors, 1))
            .chain((2..200).map(|stride| log_ticks(range, &[1.0], stride)))
            .find(|ticks| ticks.len() <= MOST_TICKS);
        Self::new(label, f64::log10, ticks.unwrap_or(range.to_vec()), show)
    }

    /// From zero, unless that would flatten most of the values.
    pub fn of_times(label: &str, values: impl IntoIterator<Item = f64>) -> Self {
        match extremes(values) {
            [low, high] if low > 0.0 && high > 8.0 * low => {
                Self::log(&format!("{label} (log scale)"), [low, high], time)
            }
            ends => Self::linear(label, ends, time),
        }
    }

    /// Each further nine gets the same room.
    pub fn percentiles(highest: f64) -> Self {
        let scale = |percentile: f64| -(1.0 - percentile / 100.0).max(1e-12).log10();
        let nines = (scale(highest) - 1e-6).ceil().clamp(1.0, 9.0) as i32;
        let mut ticks = vec![0.0];
        if nines < 4 {
            ticks.push(50.0);
        }
        ticks.extend((1..=nines).map(|count| 100.0 - 10f64.powi(2 - count)));
        Self::new("Percentile", scale, ticks, |tick| {
            if tick == 0.0 {
                "min".into()
            } else {
                format!("p{}", (tick * 1e7).round() / 1e7)
            }
        })
    }

    /// Times of day at round moments. A value is in seconds since the start.
    pub fn clock(since: Moment, length_ns: u64) -> Self {
        const DAY_S: u64 = 86_400;
        const ROUND_S: [u64; 16] = [
            1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10_800, 21_600, 43_200,
        ];
        let length_s = length_ns as f64 / 1e9;
        let least_s = (length_s / (MOST_TICKS - 1) as f64).ceil().max(1.0) as u64;
        let listed = ROUND_S.into_iter().find(|&step_s| step_s >= least_s);
        let step_s = listed.unwrap_or(least_s.next_multiple_of(DAY_S));
        let format = match step_s {
            ..60 => "%H:%M:%S",
            60..21_600 => "%H:%M",
            21_600..DAY_S => "%a %H:%M",
            _ => "%b %-d",
        };
        let local_s = since.ns as f64 / 1e9 + f64::from(since.offset_s);
        let first_s = (-local_s).rem_euclid(step_s.min(DAY_S) as f64);
        let ticks = (0..MOST_TICKS).map(|count| first_s + (count as u64 * step_s) as f64);
        // A little past the tick, so that rounding can't show the second before it.
        let show = |tick: f64| since.plus((tick * 1e9) as u64 + 1_000_000).show(format);
        Self {
            label: since.show("Time (UTC%:z)"),
            range: [0.0, length_s.max(1e-9)],
            scale: |value| value,
            ticks: ticks
                .filter(|&tick| tick <= length_s)
                .map(|tick| (tick, show(tick)))
                .collect(),
        }
    }

    /// From 0 to 1.
    pub fn place(&self, value: f64) -> f64 {
        (((self.scale)(value) - self.range[0]) / (self.range[1] - self.range[0])).clamp(0.0, 1.0)
    }
}

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub fn figure(title: &str, caption: &str, body: Markup) -> Markup {
    html! {
        figure {
            figcaption { b { (title) } small { (caption) } }
            (body)
        }
    }
}

pub fn plot(x: &Axis, y: &Axis, marks: Markup) -> Markup {
    let lengths = || x.ticks.iter().map(|(_, text)| text.chars().count());
    let is_crowded = lengths().sum::<usize>() + x.ticks.len() > 34;
    let has_room_for_all = lengths().max().unwrap_or(0) * x.ticks.len() < 50;
    html! {
        div.plot {
            svg role="img" aria-label={ (y.label) " against " (x.label) } {
                @for (tick, text) in &y.ticks {
                    @let at = percent(1.0 - y.place(*tick));
                    line.grid x1="0" x2="100%" y1=(at) y2=(at) {}
                    text x="-8" y=(at) dy="4" text-anchor="end" { (text) }
                }
                @for (index, (tick, text)) in x.ticks.iter().enumerate() {
                    @let at = percent(x.place(*tick));
                    line.grid x1=(at) x2=(at) y1="0" y2="100%" {}
                    @if index % 2 == 0 || has_room_for_all {
                        text.crowded[is_crowded && index % 2 == 1]
                            x=(at) y="100%" dy="18" text-anchor="middle" { (text) }
                    }
                }
                text x="-60" y="-14" { (y.label) }
                text x="50%" y="100%" dy="38" text-anchor="middle" { (x.label) }
                (marks)
            }
        }
    }
}

/// `extra` is drawn over the lines.
pub fn lines(x: &Axis, y: &Axis, series: &[Series], extra: Markup) -> Markup {
    let place = |&(along, up): &(f64, f64)| (x.place(along), 1.0 - y.place(up));
    let path = |one: &Series| {
        one.points
            .iter()
            .map(place)
            .map(|(along, down)| format!("{:.2},{:.2} ", 100.0 * along, 100.0 * down))
            .collect::<String>()
    };
    let marks = html! {
        @for (index, one) in series.iter().enumerate() {
            svg viewBox="0 0 100 100" preserveAspectRatio="none" {
                polyline class={ "s" (index) } points=(path(one)) {}
            }
            @if one.points.len() <= MOST_DOTS {
                @for (along, down) in one.points.iter().map(place) {
                    circle class={ "s" (index) } cx=(percent(along)) cy=(percent(down)) r="2.2" {}
                }
            }
        }
        (extra)
    };
    html! {
        (plot(x, y, marks))
        @if series.len() > 1 {
            div.key {
                @for (index, one) in series.iter().enumerate() {
                    span {
                        svg class={ "s" (index) } { line x1="0" x2="24" y1="5" y2="5" {} }
                        (one.name)
                    }
                }
            }
        }
    }
}

pub fn xs(series: &[Series]) -> impl Iterator<Item = f64> {
    series
        .iter()
        .flat_map(|one| one.points.iter().map(|point| point.0))
}

pub fn ys(series: &[Series]) -> impl Iterator<Item = f64> {
    series
        .iter()
        .flat_map(|one| one.points.iter().map(|point| point.1))
}

/// A bar in a row, from one share of its width to another.
pub fn span(from: f64, to: f64, colour: usize) -> Markup {
    let width = if to > from {
        (to - from).max(0.004)
    } else {
        0.0
    };
    let left = from.min(1.0 - width);
    html! {
        svg {
            rect class={ "s" (colour) }
                x=(percent(left)) width=(percent(width)) y="15%" height="70%" {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> String {
        axis.ticks
            .iter()
            .map(|(_, text)| text.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    }

    #[test]
    fn ticks_are_round_and_take_in_every_value() {
        assert_eq!(
            labels(&Axis::of_times("", [7e3, 17e3])),
            "0, 5 µs, 10 µs, 15 µs, 20 µs"
        );
        assert_eq!(
            labels(&Axis::of_times("", [7e3, 17e6])),
            "1 µs, 10 µs, 100 µs, 1 ms, 10 ms, 100 ms"
        );
        assert_eq!(
            labels(&Axis::percentiles(99.9)),
            "min, p50, p90, p99, p99.9"
        );
        for values in [
            vec![],
            vec![0.0],
            vec![5.0, 5.0],
            vec![-3.0, 1e-9],
            vec![1e-300, 1e300],
            vec![f64::NAN, f64::INFINITY],
        ] {
            for axis in [
                Axis::linear("", values.clone(), short),
                Axis::log("", values.clone(), short),
            ] {
                assert!(
                    (2..=2 * MOST_TICKS).contains(&axis.ticks.len()),
                    "{values:?}"
                );
            }
        }
    }
}
