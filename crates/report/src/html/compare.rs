//! The charts of `compare` and `tune prove`.

use maud::{Markup, html};
use shortwire_model::compare::{Comparison, Contrast, StageChange, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::names::{Better, Verdict};
use shortwire_model::tune::{Evidence, Plan};
use shortwire_model::units::show_duration;

use super::chart::{self, Axis, MOST_SERIES, Series, figure, percent, span, xs, ys};
use super::{command, prose};
use crate::text;
use crate::words::{change, judgement, metric_name, stage_name, value, versus};

/// One row of a chart of intervals.
struct Estimate {
    label: Markup,
    value: Option<f64>,
    interval: Option<[f64; 2]>,
    class: String,
    words: Markup,
}

/// `neutral` is "no change", and `band` the range around it that doesn't matter.
fn intervals(rows: &[Estimate], axis: &Axis, neutral: f64, band: Option<[f64; 2]>) -> Markup {
    let at = |value: f64| percent(axis.place(value));
    html! {
        @for row in rows {
            div.row {
                span { (row.label) }
                div.track {
                    svg class=(row.class) {
                        @if let Some([low, high]) = band {
                            @let width = percent(axis.place(high) - axis.place(low));
                            rect.band x=(at(low)) width=(width) y="-40%" height="180%" {}
                        }
                        @for (tick, _) in &axis.ticks {
                            line.grid x1=(at(*tick)) x2=(at(*tick)) y1="-40%" y2="140%" {}
                        }
                        line.zero x1=(at(neutral)) x2=(at(neutral)) y1="-40%" y2="140%" {}
                        @if let Some([low, high]) = row.interval {
                            line.range x1=(at(low)) x2=(at(high)) y1="50%" y2="50%" {}
                        }
                        @if let Some(value) = row.value {
                            circle cx=(at(value)) cy="50%" r="4.5" {}
                        }
                    }
                }
                span { (row.words) }
            }
        }
        div.row.head {
            span {}
            div.track {
                svg style="height: 2.4rem; font-weight: 400" {
                    @for (tick, text) in &axis.ticks {
                        text x=(at(*tick)) y="14" text-anchor="middle" { (text) }
                    }
                    text x="50%" y="32" text-anchor="middle" { (axis.label) }
                }
            }
            span {}
        }
    }
}

/// Every value that the axis must take in.
fn spread(rows: &[Estimate]) -> Vec<f64> {
    let mut values = Vec::new();
    for row in rows {
        values.extend(row.value);
        values.extend(row.interval.into_iter().flatten());
    }
    values
}

fn estimate(label: Markup, contrast: &Contrast, metric: &Metric, as_ratio: bool) -> Estimate {
    let [change, range] = change(contrast, metric);
    let class = contrast.verdict.unwrap_or_default().to_string();
    let verdict = judgement(&Contrast {
        more_rounds: None,
        ..contrast.clone()
    });
    let words = html! {
        b class=(class) { (verdict) }
        small { (change) " (" (range) ")" }
        @if let Some(more) = contrast.more_rounds {
            small { "needs about " (text::quantity(more, "more round")) }
        }
    };
    let (value, interval) = if as_ratio {
        // A log scale can't show an interval that reaches down to zero.
        let interval = contrast
            .ratio_interval
            .map(|[low, high]| [low.max(high / 1e3), high]);
        (contrast.ratio, interval)
    } else {
        (contrast.difference, contrast.difference_interval)
    };
    Estimate {
        label,
        value,
        interval,
        class,
        words,
    }
}

fn contrasts(all: Vec<(Markup, &Contrast)>, comparison: &Comparison) -> Markup {
    let metric = Metric::named(&comparison.metric);
    let has_ratios = all.iter().all(|(_, contrast)| {
        contrast.difference.is_none() || contrast.ratio.is_some_and(|ratio| ratio > 0.0)
    });
    let rows: Vec<Estimate> = all
        .into_iter()
        .map(|(label, contrast)| estimate(label, contrast, &metric, has_ratios))
        .collect();
    let way = if comparison.better == Better::Lower {
        "left"
    } else {
        "right"
    };
    let mut values = spread(&rows);
    if has_ratios {
        let band = [1.0 - comparison.margin, 1.0 + comparison.margin];
        values.extend(band);
        let label = format!("Ratio (log scale); {way} is better");
        let axis = Axis::log(&label, values, |tick| {
            format!("{}x", (tick * 1e9).round() / 1e9)
        });
        intervals(&rows, &axis, 1.0, Some(band))
    } else {
        let label = format!("Difference; {way} is better");
        let axis = Axis::linear(&label, values, |tick| metric.show(tick));
        intervals(&rows, &axis, 0.0, None)
    }
}

fn values(comparison: &Comparison) -> Markup {
    let metric = Metric::named(&comparison.metric);
    let longest = comparison
        .variants
        .iter()
        .filter_map(|variant| variant.value)
        .fold(f64::MIN_POSITIVE, f64::max);
    let rows = html! {
        @for variant in &comparison.variants {
            div.row {
                span { (variant.name) }
                div.track { (span(0.0, variant.value.unwrap_or(0.0) / longest, 0)) }
                b { (value(variant, &metric)) }
            }
        }
    };
    let what = metric_name(&comparison.metric);
    let way = if comparison.better == Better::Lower {
        "Lower"
    } else {
        "Higher"
    };
    let caption = format!("The {what}, averaged over the rounds. {way} is better.");
    figure("Values", &caption, rows)
}

fn stage_changes(variant: &Variant, baseline: &str) -> Markup {
    let row = |stage: &StageChange| {
        let class = if !stage.changed {
            "same"
        } else if stage.difference_ns.is_none_or(|ns| ns < 0.0) {
            "better"
        } else {
            "worse"
        };
        let words = html! {
            span class=(class) { (text::signed_time(stage.difference_ns.unwrap_or(0.0))) }
            ", to " (show_duration(stage.typical_ns))
        };
        Estimate {
            label: html! { (stage_name(stage.side, &stage.name)) },
            value: stage.difference_ns,
            interval: stage.difference_interval_ns,
            class: class.into(),
            words,
        }
    };
    let rows: Vec<Estimate> = variant.stages.iter().map(row).collect();
    let axis = Axis::linear("Change in the typical time", spread(&rows), |tick| {
        format!(
            "{}{}",
            if tick < 0.0 { "-" } else { "" },
            chart::time(tick.abs())
        )
    });
    let caption = "A stage that surely changed is in colour. Time that merely moved shows as a \
                   gain in one and a loss in another.";
    figure(
        &format!("Stages of \"{}\" against \"{baseline}\"", variant.name),
        caption,
        intervals(&rows, &axis, 0.0, None),
    )
}

/// The baseline and those that changed most, where there are too many to tell their lines apart.
fn chosen(variants: &[Variant]) -> Vec<&Variant> {
    let size = |at: usize| {
        let contrast = variants[at].main_contrast();
        // The baseline has no verdict, and is always drawn.
        let Some(verdict) = contrast.verdict else {
            return f64::MAX;
        };
        let is_clear = matches!(verdict, Verdict::Better | Verdict::Worse);
        contrast.ratio.map_or(0.0, |ratio| ratio.ln().abs()) + f64::from(is_clear)
    };
    let mut indexes: Vec<usize> = (0..variants.len()).collect();
    indexes.sort_by(|a, b| size(*b).total_cmp(&size(*a)));
    indexes.truncate(MOST_SERIES);
    indexes.sort_unstable();
    indexes.into_iter().map(|at| &variants[at]).collect()
}

fn distributions(comparison: &Comparison, what: &str) -> Markup {
    let shown = chosen(&comparison.variants);
    let metric = Metric::named(&comparison.metric);
    let only = if shown.len() < comparison.variants.len() {
        " Only the baseline and the largest changes are drawn."
    } else {
        ""
    };
    let series = |variant: &&Variant| Series {
        name: variant.name.clone(),
        points: variant
            .values
            .iter()
            .zip(1..)
            .filter_map(|(value, round)| Some((f64::from(round), (*value)?)))
            .collect(),
    };
    let series: Vec<Series> = shown.iter().map(series).collect();
    let y = if metric.is_duration() {
        Axis::of_times(what, ys(&series))
    } else {
        Axis::linear(what, ys(&series), |tick| {
            if metric.is_share() {
                format!("{}%", chart::short(100.0 * tick))
            } else {
                chart::short(tick)
            }
        })
    };
    let unit = if comparison.interleaved {
        "Round"
    } else {
        "Saved run"
    };
    let x = Axis::linear(unit, xs(&series).chain([4.0]), chart::short);
    let curves = shown
        .iter()
        .map(|variant| (&*variant.name, &variant.rtt_curve[..]));
    let caption = format!("Lines that move together show the machine's drift.{only}");
    html! {
        div.charts {
            (super::run::percentiles(curves, &format!("Means over the rounds.{only}")))
            (figure("Each round", &caption, chart::lines(&x, &y, &series, html! {})))
        }
    }
}

fn recipe(variant: &Variant) -> String {
    let recipe = &variant.recipe;
    let mut lines = Vec::new();
    for (key, value) in &recipe.settings {
        lines.push(format!("# on the server's side: {key}={value}"));
    }
    for (key, value) in &recipe.client_settings {
        lines.push(format!("# on this host: {key}={value}"));
    }
    for (label, scripts) in [
        ("setup", &recipe.setup),
        ("ready", &recipe.ready),
        ("teardown", &recipe.teardown),
    ] {
        lines.extend(scripts.iter().map(|script| format!("# {label}: {script}")));
    }
    for arguments in [&recipe.server, &recipe.client].into_iter().flatten() {
        lines.push(format!("shortwire {arguments}"));
    }
    lines.extend(recipe.command.clone());
    lines.join("\n")
}

fn changes(comparison: &Comparison, base: &Variant, others: &[Variant]) -> Markup {
    let has_steps = others.iter().any(|variant| variant.step.is_some());
    let mut rows = Vec::new();
    for variant in others {
        let label = html! {
            (variant.name)
            @if has_steps {
                small { "against " (versus(variant, base)) }
            }
        };
        rows.push((label, variant.main_contrast()));
    }
    let title = if has_steps {
        "Each step".into()
    } else {
        format!("Each variant against \"{}\"", base.name)
    };
    let caption = format!("{} That is the grey band.", text::method(comparison));
    figure(&title, &caption, contrasts(rows, comparison))
}

pub fn comparison(comparison: &Comparison) -> Markup {
    let (base, others) = match comparison.variants.split_first() {
        Some(variants) if comparison.rounds > 0 => variants,
        _ => return skipped(comparison),
    };
    html! {
        @if let Some(description) = &comparison.description {
            p { (description) "." }
        }
        (values(comparison))
        (changes(comparison, base, others))
        @for variant in others.iter().filter(|variant| !variant.stages.is_empty()) {
            @let versus = versus(variant, base);
            @if others.len() == 1 || variant.stages.iter().any(|stage| stage.changed) {
                (stage_changes(variant, versus))
            } @else {
                p.soft {
                    "No stage surely changed from \"" (versus) "\" to \"" (variant.name) "\"."
                }
            }
        }
        (distributions(comparison, &metric_name(&comparison.metric)))
        (skipped(comparison))
        h3 {
            "What each variant ran"
            @if let Some(place) = &comparison.place { " (" (place) ")" }
        }
        @for variant in &comparison.variants {
            small { (variant.name) }
            (command(&recipe(variant)))
        }
    }
}

fn skipped(comparison: &Comparison) -> Markup {
    html! {
        @if !comparison.skipped.is_empty() {
            h3 { "Skipped" }
            ul {
                @for step in &comparison.skipped {
                    li { b { (step.name) } ": " (prose(&step.reason)) }
                }
            }
        }
    }
}

fn evidence(plan: &Plan, proof: &Comparison) -> Markup {
    let kept = plan
        .changes
        .iter()
        .map(|change| (&change.key, &change.evidence));
    let left_out = plan
        .skipped
        .iter()
        .map(|skipped| (&skipped.key, &skipped.evidence));
    let mut rows = Vec::new();
    for (key, evidence) in kept.chain(left_out) {
        let Some(Evidence { alone, together }) = evidence else {
            continue;
        };
        for (how, contrast) in [("alone", alone), ("beside the others", together)] {
            if let Some(contrast) = contrast {
                rows.push((html! { (key) small { (how) } }, contrast));
            }
        }
    }
    figure(
        "The evidence for each change",
        "With the change against without it. The grey band is too small to count.",
        contrasts(rows, proof),
    )
}

pub fn plan(plan: &Plan) -> Markup {
    html! {
        @for change in &plan.changes {
            div.verdict {
                code {
                    (change.key) ": "
                    @if let Some(old) = &change.old { (old) " → " }
                    (change.value)
                }
                @if change.resets_link { " (resets the link)" }
                @if let Some(reason) = &change.reason {
                    p { (prose(reason)) }
                }
                @if let Some(risk) = &change.risk {
                    p.soft { "Risk: " (prose(risk)) }
                }
            }
        }
        @if !plan.skipped.is_empty() {
            h3 { "Left out" }
            ul {
                @for skipped in &plan.skipped {
                    li { code { (skipped.key) } ": " (prose(&skipped.reason)) }
                }
            }
        }
        @if let Some(proof) = &plan.proof {
            (evidence(plan, proof))
            h3 { "The last experiment" }
            (comparison(proof))
        }
    }
}
