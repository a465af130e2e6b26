//! What `tune selftest` found.

use shortwire_model::selftest::{DatapathTrial, Outcome, Selftest, SettingTrial};

use super::{fact, headings, labelled, quantity, table};

fn outcome(outcome: Outcome) -> String {
    match outcome {
        Outcome::Works => "works",
        Outcome::NotOffered => "not offered",
        Outcome::Refused => "refused",
        Outcome::NotRestored => "NOT RESTORED",
    }
    .into()
}

fn link(was_reset: bool) -> String {
    if was_reset { "went down" } else { "stayed up" }.into()
}

fn setting(trial: &SettingTrial) -> Vec<String> {
    let mut others: Vec<String> = trial
        .side_effects
        .iter()
        .map(|moved| moved.key.knob.to_string())
        .collect();
    others.dedup();
    let value = trial.value.clone().unwrap_or_default();
    vec![
        trial.key.to_string(),
        value,
        outcome(trial.outcome),
        link(trial.reset_link),
        others.join(", "),
    ]
}

fn name(trial: &DatapathTrial) -> String {
    trial
        .xdp_mode
        .map_or(trial.io.to_string(), |mode| format!("{}, {mode}", trial.io))
}

fn datapath(trial: &DatapathTrial) -> Vec<String> {
    let answered = trial
        .received
        .zip(trial.sent)
        .map(|(received, sent)| format!("{received} of {sent}"));
    let zero_copy = trial
        .zero_copy
        .map_or("-", |is_on| if is_on { "yes" } else { "no" });
    vec![
        name(trial),
        outcome(trial.outcome),
        link(trial.reset_link),
        zero_copy.into(),
        answered.unwrap_or("-".into()),
    ]
}

pub fn summary(test: &Selftest) -> String {
    let settings = test
        .settings
        .iter()
        .filter(|trial| trial.outcome == Outcome::Works)
        .count();
    let datapaths = test
        .datapaths
        .iter()
        .filter(|trial| trial.outcome == Outcome::Works)
        .count();
    let end = if test.error.is_none() {
        "is as it was"
    } else {
        "is NOT as it was"
    };
    format!(
        "{} and {} worked. {} {end}.",
        quantity(settings, "setting"),
        quantity(datapaths, "datapath"),
        test.nic.name
    )
}

pub fn lines(test: &Selftest) -> Vec<String> {
    let (missing, tried): (Vec<&SettingTrial>, Vec<&SettingTrial>) = test
        .settings
        .iter()
        .partition(|trial| trial.outcome == Outcome::NotOffered);
    let mut settings = vec![headings(&[
        "Setting",
        "Tried",
        "Outcome",
        "Link",
        "Also changed",
    ])];
    settings.extend(tried.into_iter().map(setting));
    let mut datapaths = vec![headings(&[
        "Datapath",
        "Outcome",
        "Link",
        "Zero-copy",
        "Answered",
    ])];
    datapaths.extend(test.datapaths.iter().map(datapath));

    let driver = test.nic.driver.as_deref().unwrap_or("an unknown driver");
    let mut lines = vec![fact(
        "Interface",
        format!("{}, {driver} on Linux {}", test.nic.name, test.host.kernel),
    )];
    for rows in [settings, datapaths] {
        lines.push(String::new());
        lines.extend(table(&rows));
    }
    lines.push(String::new());
    if !missing.is_empty() {
        let keys: Vec<String> = missing
            .iter()
            .map(|trial| trial.key.knob.to_string())
            .collect();
        lines.extend(labelled("Not offered", keys.join(", ")));
    }
    for trial in &test.settings {
        if let Some(error) = &trial.error {
            lines.extend(labelled("Refused", error));
        }
    }
    for trial in &test.datapaths {
        if let Some(error) = &trial.error {
            lines.extend(labelled("Refused", format!("{}: {error}", name(trial))));
        }
    }
    lines.extend(labelled("Result", summary(test)));
    lines
}
