//! The charts of `compare` and `tune prove`.

use maud::{Markup, html};
use shortwire_model::compare::{Comparison, Contrast, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::names::{Better, Verdict};
use shortwire_model::tune::{Evidence, Plan};
use shortwire_model::units::show_duration;

use super::chart::{self, Axis, MOST_SERIES, Series, figure, percent, span, xs, ys};
use super::{command, prose};
use crate::text;
use crate::words::{change, judgement, metric_name, stage_name, value};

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
                div.track { svg class=(row.class) {
                    @if let Some([low, high]) = band { rect.band x=(at(low)) width=(percent(axis.place(high) - axis.place(low))) y="-40%" height="180%" {} }
                    @for (tick, _) in &axis.ticks { line.grid x1=(at(*tick)) x2=(at(*tick)) y1="-40%" y2="140%" {} }
                    line.zero x1=(at(neutral)) x2=(at(neutral)) y1="-40%" y2="140%" {}
                    @if let Some([low, high]) = row.interval { line.range x1=(at(low)) x2=(at(high)) y1="50%" y2="50%" {} }
                    @if let Some(value) = row.value { circle cx=(at(value)) cy="50%" r="4.5" {} }
                } }
                span { (row.words) }
            }
        }
        div.row.head { span {} div.track { svg style="height: 2.4rem; font-weight: 400" {
            @for (tick, text) in &axis.ticks { text x=(at(*tick)) y="14" text-anchor="middle" { (text) } }
            text x="50%" y="32" text-anchor="middle" { (axis.label) }
        } } span {} }
    }
}

fn spread(rows: &[Estimate]) -> impl Iterator<Item = f64> {
    rows.iter().flat_map(|row| {
        row.value
            .into_iter()
            .chain(row.interval.into_iter().flatten())
    })
}

fn contrasts<'a>(
    all: impl Iterator<Item = (Markup, &'a Contrast)>,
    comparison: &Comparison,
) -> Markup {
    let (metric, all): (_, Vec<_>) = (Metric::named(&comparison.metric), all.collect());
    let has_ratios = all
        .iter()
        .all(|(_, contrast)| contrast.difference.is_none() || contrast.ratio > Some(0.0));
    let row = |(label, contrast): (Markup, &Contrast)| {
        let ([change, interval], class) = (
            change(contrast, &metric),
            contrast.verdict.unwrap_or_default().to_string(),
        );
        let (value, range) = if has_ratios {
            (contrast.ratio, contrast.ratio_interval)
        } else {
            (contrast.difference, contrast.difference_interval)
        };
        let words = html! { b class=(class) { (judgement(&Contrast { more_rounds: None, ..contrast.clone() })) } small { (change) " (" (interval) ")" }
        @if let Some(more) = contrast.more_rounds { small { "needs about " (text::quantity(more, "more round")) } } };
        Estimate {
            label,
            value,
            interval: range
                .map(|[low, high]| [if has_ratios { low.max(high / 1e3) } else { low }, high]),
            class,
            words,
        }
    };
    let rows: Vec<Estimate> = all.into_iter().map(row).collect();
    let way = if comparison.better == Better::Lower {
        "left"
    } else {
        "right"
    };
    let band = [1.0 - comparison.margin, 1.0 + comparison.margin];
    match has_ratios {
        true => intervals(
            &rows,
            &Axis::log(
                &format!("Ratio (log scale); {way} is better"),
                spread(&rows).chain(band),
                |tick| format!("{}x", (tick * 1e9).round() / 1e9),
            ),
            1.0,
            Some(band),
        ),
        false => intervals(
            &rows,
            &Axis::linear(
                &format!("Difference; {way} is better"),
                spread(&rows),
                |tick| metric.show(tick),
            ),
            0.0,
            None,
        ),
    }
}

fn values(comparison: &Comparison) -> Markup {
    let metric = Metric::named(&comparison.metric);
    let longest = comparison
        .variants
        .iter()
        .filter_map(|variant| variant.value)
        .fold(f64::MIN_POSITIVE, f64::max);
    html! { @for variant in &comparison.variants {
        div.row { span { (variant.name) } div.track { (span(0.0, variant.value.unwrap_or(0.0) / longest, 0)) } b { (value(variant, &metric)) } }
    } }
}

fn stage_changes(variant: &Variant, baseline: &str) -> Markup {
    let row = |stage: &shortwire_model::compare::StageChange| {
        let class = if !stage.changed {
            "same"
        } else if stage.difference_ns < Some(0.0) {
            "better"
        } else {
            "worse"
        };
        let words = html! { span class=(class) { (text::signed_time(stage.difference_ns.unwrap_or(0.0))) } ", to " (show_duration(stage.typical_ns)) };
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
        contrast.verdict.map_or(f64::MAX, |verdict| {
            contrast.ratio.map_or(0.0, |ratio| ratio.ln().abs())
                + f64::from(matches!(verdict, Verdict::Better | Verdict::Worse))
        })
    };
    let mut indexes: Vec<usize> = (0..variants.len()).collect();
    indexes.sort_by(|a, b| size(*b).total_cmp(&size(*a)));
    indexes.truncate(MOST_SERIES);
    indexes.sort_unstable();
    indexes.into_iter().map(|at| &variants[at]).collect()
}

fn distributions(comparison: &Comparison, what: &str) -> Markup {
    let (shown, metric) = (
        chosen(&comparison.variants),
        Metric::named(&comparison.metric),
    );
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
    let x = Axis::linear(
        if comparison.interleaved {
            "Round"
        } else {
            "Saved run"
        },
        xs(&series).chain([4.0]),
        chart::short,
    );
    html! { div.charts {
        (super::run::percentiles(shown.iter().map(|variant| (&*variant.name, &variant.rtt_curve[..])), &format!("Means over the rounds.{only}")))
        (figure("Each round", &format!("Lines that move together show the machine's drift.{only}"), chart::lines(&x, &y, &series, html! {})))
    } }
}

fn recipe(variant: &Variant) -> String {
    let recipe = &variant.recipe;
    let settings = [
        ("on the server's side:", &recipe.settings),
        ("on this host:", &recipe.client_settings),
    ];
    let settings = settings.into_iter().flat_map(|(label, all)| {
        all.iter()
            .map(move |(key, value)| format!("# {label} {key}={value}"))
    });
    let scripts = [
        ("setup", &recipe.setup),
        ("ready", &recipe.ready),
        ("teardown", &recipe.teardown),
    ];
    let scripts = scripts
        .into_iter()
        .flat_map(|(label, all)| all.iter().map(move |text| format!("# {label}: {text}")));
    let ours = [&recipe.server, &recipe.client]
        .into_iter()
        .flatten()
        .map(|line| format!("shortwire {line}"));
    settings
        .chain(scripts)
        .chain(ours)
        .chain(recipe.command.clone())
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn comparison(comparison: &Comparison) -> Markup {
    let Some((base, others)) = comparison
        .variants
        .split_first()
        .filter(|_| comparison.rounds > 0)
    else {
        return skipped(comparison);
    };
    let what = metric_name(&comparison.metric);
    let has_steps = others.iter().any(|variant| variant.step.is_some());
    let label = |variant: &Variant| html! { (variant.name) @if has_steps { small { "against " (variant.step.as_ref().map_or(&base.name, |step| &step.versus)) } } };
    let title = if has_steps {
        "Each step".into()
    } else {
        format!("Each variant against \"{}\"", base.name)
    };
    html! {
        @if let Some(description) = &comparison.description { p { (description) "." } }
        (figure("Values", &format!("The {what}, averaged over the rounds. {} is better.", if comparison.better == Better::Lower { "Lower" } else { "Higher" }), values(comparison)))
        (figure(&title, &format!("{} That is the grey band.", text::method(comparison)), contrasts(others.iter().map(|variant| (label(variant), variant.main_contrast())), comparison)))
        @for variant in others.iter().filter(|variant| !variant.stages.is_empty()) {
            @let versus = variant.step.as_ref().map_or(&base.name, |step| &step.versus);
            @if others.len() == 1 || variant.stages.iter().any(|stage| stage.changed) { (stage_changes(variant, versus)) }
            @else { p.soft { "No stage surely changed from \"" (versus) "\" to \"" (variant.name) "\"." } }
        }
        (distributions(comparison, &what))
        (skipped(comparison))
        h3 { "What each variant ran" @if let Some(place) = &comparison.place { " (" (place) ")" } }
        @for variant in &comparison.variants { small { (variant.name) } (command(&recipe(variant))) }
    }
}

fn skipped(comparison: &Comparison) -> Markup {
    html! { @if !comparison.skipped.is_empty() { h3 { "Skipped" } ul { @for step in &comparison.skipped { li { b { (step.name) } ": " (prose(&step.reason)) } } } } }
}

pub fn plan(plan: &Plan) -> Markup {
    let kept = plan
        .changes
        .iter()
        .map(|change| (&change.key, &change.evidence));
    let evidence = kept
        .chain(
            plan.skipped
                .iter()
                .map(|skipped| (&skipped.key, &skipped.evidence)),
        )
        .filter_map(|(key, evidence)| Some((key, evidence.as_ref()?)));
    let rows = evidence.flat_map(|(key, Evidence { alone, together })| {
        [("alone", alone), ("beside the others", together)]
            .into_iter()
            .filter_map(move |(how, contrast)| {
                Some((html! { (key) small { (how) } }, contrast.as_ref()?))
            })
    });
    html! {
        @for change in &plan.changes {
            div.verdict {
                code { (change.key) ": " @if let Some(old) = &change.old { (old) " → " } (change.value) } @if change.resets_link { " (resets the link)" }
                @if let Some(reason) = &change.reason { p { (prose(reason)) } }
                @if let Some(risk) = &change.risk { p.soft { "Risk: " (prose(risk)) } }
            }
        }
        @if !plan.skipped.is_empty() { h3 { "Left out" } ul { @for skipped in &plan.skipped { li { code { (skipped.key) } ": " (prose(&skipped.reason)) } } } }
        @if let Some(proof) = &plan.proof {
            (figure("The evidence for each change", "With the change against without it. The grey band is too small to count.", contrasts(rows, proof)))
            h3 { "The last experiment" }
            (comparison(proof))
        }
    }
}
