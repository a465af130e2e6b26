//! The lines of `compare` and `report`.

use shortwire_model::compare::{Comparison, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::names::Verdict;
use shortwire_model::units::show_duration;
use shortwire_model::{Experiments, Report};

use super::{bar, fact, headings, labelled, printable, quantity, table, table_with_remarks, wrap};
use crate::words::{change, judgement, metric_name, stage_name, value, versus};

pub(crate) fn method(comparison: &Comparison) -> String {
    let confidence = 100.0 * comparison.confidence;
    let margin = (1e4 * comparison.margin).round() / 100.0;
    let floor = crate::words::smallest_change(&Metric::named(&comparison.metric));
    let rounds = if comparison.interleaved {
        let rounds = quantity(comparison.rounds, "interleaved round");
        format!("{rounds} in random order")
    } else {
        let runs = quantity(comparison.rounds, "saved run");
        format!("At least {runs} for each, not interleaved")
    };
    format!(
        "{rounds}. The intervals have {confidence:.0}% confidence, corrected for the number of \
         variants. \"same\" means within {margin}%{floor}."
    )
}

pub(crate) fn signed_time(ns: f64) -> String {
    format!(
        "{}{}",
        if ns < 0.0 { "-" } else { "+" },
        show_duration(ns.abs())
    )
}

/// What ends the row of the variant at `index`.
fn verdict_cell(variants: &[Variant], index: usize, has_steps: bool) -> String {
    if index == 0 {
        return "baseline".into();
    }
    let variant = &variants[index];
    let mut text = judgement(variant.main_contrast());
    let versus = versus(variant, &variants[0]);
    if has_steps && versus != variants[index - 1].name {
        text += &format!(", against {versus}");
    }
    if variant.contrast.verdict == Some(Verdict::Worse)
        && variant.main_contrast().verdict != Some(Verdict::Worse)
    {
        text += "; worse than the first";
    }
    text
}

pub fn variants(comparison: &Comparison) -> Vec<String> {
    let metric = Metric::named(&comparison.metric);
    let all = &comparison.variants;
    let has_steps = all.iter().any(|variant| variant.step.is_some());
    let longest = all
        .iter()
        .filter_map(|variant| variant.value)
        .fold(f64::MIN_POSITIVE, f64::max);
    let names: &[&str] = if has_steps {
        &[
            "Variant",
            "Value",
            "",
            "To baseline",
            "Step",
            "Step interval",
        ]
    } else {
        &["Variant", "Value", "", "Change", "Interval"]
    };
    let mut rows = vec![headings(names)];
    let mut verdicts = vec![if has_steps { "Step verdict" } else { "Verdict" }.to_owned()];
    for (index, variant) in all.iter().enumerate() {
        let length = bar((variant.value.unwrap_or(0.0) / longest).max(0.0), 12);
        let mut row = vec![
            printable(&variant.name),
            value(variant, &metric),
            format!("{length:<12}"),
        ];
        if index > 0 {
            if has_steps {
                let [to_baseline, _] = change(&variant.contrast, &metric);
                row.push(to_baseline);
            }
            row.extend(change(variant.main_contrast(), &metric));
        }
        row.resize(names.len(), String::new());
        rows.push(row);
        verdicts.push(verdict_cell(all, index, has_steps));
    }
    table_with_remarks(&rows, &verdicts)
}

fn stages(variant: &Variant) -> Vec<String> {
    let mut rows = vec![vec![
        format!("Stages of {}", printable(&variant.name)),
        "Typical".into(),
        "Change".into(),
        "Interval".into(),
    ]];
    for stage in variant.stages.iter().filter(|stage| stage.changed) {
        let interval = stage
            .difference_interval_ns
            .map(|ends| ends.map(signed_time).join(" to "))
            .unwrap_or_default();
        rows.push(vec![
            format!("  {}", stage_name(stage.side, &stage.name)),
            show_duration(stage.typical_ns),
            signed_time(stage.difference_ns.unwrap_or(0.0)),
            interval,
        ]);
    }
    let mut lines = vec![String::new()];
    if rows.len() > 1 {
        lines.extend(table(&rows));
    } else {
        lines.push(format!("No stage of {} changed clearly.", variant.name));
    }
    lines
}

pub fn lines(comparison: &Comparison, verdict: &str) -> Vec<String> {
    let mut title = comparison.name.clone();
    if let Some(place) = &comparison.place {
        title += &format!(" ({place})");
    }
    if let Some(description) = &comparison.description {
        title += &format!(": {description}");
    }
    let mut lines = labelled("Experiment", title);
    lines.push(fact(
        "Metric",
        format!(
            "{}; {} is better",
            metric_name(&comparison.metric),
            comparison.better
        ),
    ));
    if comparison.rounds > 0 {
        lines.extend(labelled("Method", method(comparison)));
        lines.push(String::new());
        lines.extend(variants(comparison));
        for variant in comparison.variants.iter().skip(1) {
            if !variant.stages.is_empty() {
                lines.extend(stages(variant));
            }
        }
    }
    if !comparison.skipped.is_empty() {
        lines.push(String::new());
    }
    for (index, skipped) in comparison.skipped.iter().enumerate() {
        let label = if index == 0 { "Skipped" } else { "" };
        let line = fact(label, format!("{}: {}", skipped.name, skipped.reason));
        lines.extend(wrap(&line, "              "));
    }
    if comparison.error.is_none() {
        lines.push(String::new());
        lines.extend(wrap(verdict, ""));
    }
    lines
}

/// A single experiment is shown as its TOML file.
pub fn experiments(listed: &Experiments) -> Vec<String> {
    match &listed.experiments[..] {
        [one] => one.toml.lines().map(String::from).collect(),
        all => all
            .iter()
            .map(|one| format!("{:<19}{}", one.name, one.description))
            .collect(),
    }
}

pub fn report(report: &Report) -> Vec<String> {
    let files = [&report.html, &report.csv]
        .into_iter()
        .flatten()
        .filter(|path| *path != "-")
        .map(|path| format!("Wrote {path}"));
    report
        .verdicts
        .iter()
        .flat_map(|verdict| wrap(verdict, "  "))
        .chain(files)
        .collect()
}
