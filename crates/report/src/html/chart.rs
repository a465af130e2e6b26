//! Axes and plots. Positions are percentages and text keeps its size, so one drawing fits any width
//! without a script.

use maud::{Markup, html};
use shortwire_model::units::show_duration;

/// As many as there are colours.
pub const MOST_SERIES: usize = 6;
const MOST_TICKS: usize = 7;
const MOST_DOTS: usize = 40;

pub fn percent(share: f64) -> String {
    format!(
        "{:.2}%",
        if share.is_finite() {
            100.0 * share
        } else {
            0.0
        }
    )
}

/// `20`, `1.5k` or `2M`.
pub fn short(value: f64) -> String {
    let (scale, suffix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(scale, _)| value.abs() >= *scale)
        .unwrap_or((1.0, ""));
    format!(
        "{}{suffix}",
        format!("{:.3e}", value / scale)
            .parse::<f64>()
            .unwrap_or(0.0)
    )
}

/// A tick's time, without idle zeros.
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
    let all = values.into_iter().filter(|value| value.is_finite());
    all.fold(None, |found: Option<[f64; 2]>, value| {
        Some(found.map_or([value; 2], |[low, high]| [low.min(value), high.max(value)]))
    })
    .unwrap_or([1.0; 2])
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
        Self::new(
            label,
            |value| value,
            steps
                .take(2 * MOST_TICKS)
                .map(|count| count as f64 * step)
                .collect(),
            show,
        )
    }

    pub fn log(
        label: &str,
        values: impl IntoIterator<Item = f64>,
        show: impl Fn(f64) -> String,
    ) -> Self {
        let [low, high] = extremes(values.into_iter().filter(|&value| value > 0.0));
        let ticks_of = |factors: &[f64], every: usize| {
            let decades = (low.log10().floor() as i32 - 1
                ..=high.log10().ceil() as i32 + every as i32)
                .step_by(every);
            let all: Vec<f64> = decades
                .flat_map(|decade| {
                    factors
                        .iter()
                        .map(move |factor| factor * 10f64.powi(decade))
                })
                .collect();
            let first = all.iter().rposition(|&tick| tick <= low).unwrap_or(0);
            all[first
                ..=all
                    .iter()
                    .position(|&tick| tick >= high)
                    .unwrap_or(all.len() - 1)
                    .max(first + 1)]
                .to_vec()
        };
        let fine: [&[f64]; 5] = [
            &[
                1.0, 1.1, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0,
            ],
            &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
            &[1.0, 2.0, 5.0],
            &[1.0, 3.0],
            &[1.0],
        ];
        let mut choices = fine
            .into_iter()
            .map(|factors| ticks_of(factors, 1))
            .chain((2..200).map(|every| ticks_of(&[1.0], every)));
        Self::new(
            label,
            f64::log10,
            choices
                .find(|ticks| ticks.len() <= MOST_TICKS)
                .unwrap_or(vec![low, high]),
            show,
        )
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
        let ticks = [0.0, 50.0]
            .into_iter()
            .filter(|&tick| tick == 0.0 || nines < 4)
            .chain((1..=nines).map(|count| 100.0 - 10f64.powi(2 - count)));
        Self::new("Percentile", scale, ticks.collect(), |tick| {
            if tick == 0.0 {
                "min".into()
            } else {
                format!("p{}", (tick * 1e7).round() / 1e7)
            }
        })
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
    html! { figure { figcaption { b { (title) } small { (caption) } } (body) } }
}

pub fn plot(x: &Axis, y: &Axis, marks: Markup) -> Markup {
    let letters: usize = x
        .ticks
        .iter()
        .map(|(_, text)| text.chars().count() + 1)
        .sum();
    let (is_crowded, longest) = (
        letters > 34,
        x.ticks
            .iter()
            .map(|(_, text)| text.chars().count())
            .max()
            .unwrap_or(0),
    );
    html! { div.plot { svg role="img" aria-label={ (y.label) " against " (x.label) } {
        @for (tick, text) in &y.ticks {
            @let at = percent(1.0 - y.place(*tick));
            line.grid x1="0" x2="100%" y1=(at) y2=(at) {}
            text x="-8" y=(at) dy="4" text-anchor="end" { (text) }
        }
        @for (index, (tick, text)) in x.ticks.iter().enumerate() {
            @let at = percent(x.place(*tick));
            line.grid x1=(at) x2=(at) y1="0" y2="100%" {}
            @if index % 2 == 0 || longest * x.ticks.len() < 50 {
                text.crowded[is_crowded && index % 2 == 1] x=(at) y="100%" dy="18" text-anchor="middle" { (text) }
            }
        }
        text x="-60" y="-14" { (y.label) }
        text x="50%" y="100%" dy="38" text-anchor="middle" { (x.label) }
        (marks)
    } } }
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
    html! {
        (plot(x, y, html! {
            @for (index, one) in series.iter().enumerate() {
                svg viewBox="0 0 100 100" preserveAspectRatio="none" { polyline class={ "s" (index) } points=(path(one)) {} }
                @for (along, down) in one.points.iter().filter(|_| one.points.len() <= MOST_DOTS).map(place) {
                    circle class={ "s" (index) } cx=(percent(along)) cy=(percent(down)) r="2.2" {}
                }
            }
            (extra)
        }))
        @if series.len() > 1 {
            div.key { @for (index, one) in series.iter().enumerate() {
                span { svg class={ "s" (index) } { line x1="0" x2="24" y1="5" y2="5" {} } (one.name) }
            } }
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
    html! { svg { rect class={ "s" (colour) } x=(percent(from.min(1.0 - width))) width=(percent(width)) y="15%" height="70%" {} } }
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
