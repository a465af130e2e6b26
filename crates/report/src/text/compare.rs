//! The lines of `compare` and `report`.

use shortwire_model::compare::{Comparison, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::names::Verdict;
use shortwire_model::units::show_duration;
use shortwire_model::{Experiments, Report};

use super::{bar, fact, labelled, printable, quantity, table, wrap};
use crate::words::{change, judgement, metric_name, stage_name, value};

pub(crate) fn method(comparison: &Comparison) -> String {
    let (confidence, margin) = (
        100.0 * comparison.confidence,
        (1e4 * comparison.margin).round() / 100.0,
    );
    let floor = crate::words::smallest_change(&Metric::named(&comparison.metric));
    let rounds = match comparison.interleaved {
        true => format!(
            "{} in random order",
            quantity(comparison.rounds, "interleaved round")
        ),
        false => format!(
            "At least {} for each, not interleaved",
            quantity(comparison.rounds, "saved run")
        ),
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

pub fn variants(comparison: &Comparison) -> Vec<String> {
    let (metric, all) = (Metric::named(&comparison.metric), &comparison.variants);
    let has_steps = all.iter().any(|variant| variant.step.is_some());
    let longest = all
        .iter()
        .filter_map(|variant| variant.value)
        .fold(f64::MIN_POSITIVE, f64::max);
    let headings = if has_steps {
        &[
            "Variant",
            "Value",
            "",
            "To baseline",
            "Step",
            "Step interval",
        ][..]
    } else {
        &["Variant", "Value", "", "Change", "Interval"]
    };
    let (mut rows, mut verdicts) = (
        vec![headings.iter().map(ToString::to_string).collect::<Vec<_>>()],
        vec![if has_steps { "Step verdict" } else { "Verdict" }.to_owned()],
    );
    for (index, variant) in all.iter().enumerate() {
        let length = bar((variant.value.unwrap_or(0.0) / longest).max(0.0), 12);
        let mut row = vec![
            printable(&variant.name),
            value(variant, &metric),
            format!("{length:<12}"),
        ];
        if index > 0 {
            row.extend(has_steps.then(|| change(&variant.contrast, &metric)[0].clone()));
            row.extend(change(variant.main_contrast(), &metric));
        }
        row.resize(headings.len(), String::new());
        rows.push(row);
        let versus = variant
            .step
            .as_ref()
            .map_or(&all[0].name, |step| &step.versus);
        let versus = if has_steps && index > 0 && *versus != all[index - 1].name {
            format!(", against {versus}")
        } else {
            String::new()
        };
        verdicts.push(if index == 0 {
            "baseline".into()
        } else {
            let is_behind = variant.contrast.verdict == Some(Verdict::Worse)
                && variant.main_contrast().verdict != Some(Verdict::Worse);
            judgement(variant.main_contrast())
                + &versus
                + if is_behind {
                    "; worse than the first"
                } else {
                    ""
                }
        });
    }
    table(&rows)
        .into_iter()
        .zip(verdicts)
        .map(|(row, verdict)| format!("{row}  {verdict}"))
        .collect()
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
    [
        vec![String::new()],
        if rows.len() > 1 {
            table(&rows)
        } else {
            vec![format!("No stage of {} changed clearly.", variant.name)]
        },
    ]
    .concat()
}

pub fn lines(comparison: &Comparison, verdict: &str) -> Vec<String> {
    let place = comparison
        .place
        .as_ref()
        .map(|place| format!(" ({place})"))
        .unwrap_or_default();
    let about = comparison
        .description
        .as_ref()
        .map(|text| format!(": {text}"))
        .unwrap_or_default();
    let mut lines = labelled("Experiment", format!("{}{place}{about}", comparison.name));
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
        lines.extend(
            comparison
                .variants
                .iter()
                .skip(1)
                .filter(|variant| !variant.stages.is_empty())
                .flat_map(stages),
        );
    }
    for (index, skipped) in comparison.skipped.iter().enumerate() {
        lines.extend((index == 0).then(String::new));
        lines.extend(wrap(
            &fact(
                if index == 0 { "Skipped" } else { "" },
                format!("{}: {}", skipped.name, skipped.reason),
            ),
            "              ",
        ));
    }
    if comparison.error.is_none() {
        lines.push(String::new());
        lines.extend(wrap(verdict, ""));
    }
    lines
}

/// One alone is shown as its file.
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
