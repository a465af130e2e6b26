//! The lines of `demo`.

use shortwire_model::run::LabKind;
use shortwire_model::units::{show_duration, show_rate};
use shortwire_model::{Contest, Demo};

use super::{bar, table};

fn contest(contest: &Contest) -> Vec<String> {
    let both = [&contest.baseline, &contest.challenger];
    let show = |value| {
        if contest.metric.contains("_ns") { show_duration(value) } else { format!("{}/s", show_rate(value)) }
    };
    let longest = contest.baseline.value.max(contest.challenger.value);
    let rows =
        table(&both.map(|side| vec![format!("  {:<8}", side.name), format!("{:>11}", show(side.value))]));
    let [low, high] = contest.ratio_range;
    let mut lines = vec![String::new(), contest.name.clone()];
    lines
        .extend(rows.iter().zip(both).map(|(row, side)| format!("{row}  {}", bar(side.value / longest, 40))));
    lines.push(format!(
        "  {} is {:.2}x {} ({low:.2}x to {high:.2}x over the rounds)",
        contest.challenger.name, contest.ratio, contest.baseline.name
    ));
    lines
}

pub fn lines(demo: &Demo) -> Vec<String> {
    let network = match demo.lab {
        LabKind::Namespaces => "a veth pair between two private network namespaces",
        LabKind::Loopback => "loopback",
    };
    let mut lines = vec![format!("Medians of {} alternating rounds, over {network}.", demo.rounds)];
    lines.extend(demo.contests.iter().flat_map(contest));
    lines.extend([String::new(), "Repeat any of them:".into()]);
    let sides = demo.contests.iter().flat_map(|contest| [&contest.baseline, &contest.challenger]);
    lines.extend(sides.map(|side| format!("  {}", side.command)));
    lines.extend([
        String::new(),
        "On your own network: `shortwire serve` on one host, `shortwire ping HOST` on another.".into(),
    ]);
    lines
}
