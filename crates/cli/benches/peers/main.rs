//! Compares shortwire with its peers in interleaved rounds, and prints the tables of
//! docs/performance.md.
//!
//! Arguments: `--rounds N`, `--only TEXT` to keep the references and the contestants with TEXT in
//! their name, and words that a section's title must contain.

mod contestant;
mod dns_cpu;
mod large_host;
mod probes;
mod rounds;
mod sections;
mod verdicts;

use shortwire_experiment::statistics::{median, range};
use shortwire_model::units::{show_duration, show_rate};

use contestant::Metric;
use sections::Section;

const DEFAULT_ROUNDS: usize = 7;

/// A section with no peer, which prints its own table for a number of rounds.
type Solo = (&'static str, fn(usize));
const SOLOS: [Solo; 5] = [
    ("Verdicts of compare", verdicts::compare),
    ("The capacity search", verdicts::find_max),
    ("CPU for each DNS query", dns_cpu::run),
    ("Probe overhead", probes::run),
    ("A large host", large_host::run),
];

/// For each contestant, its figure in each round. A round that lost packets has none.
fn play(section: &Section, rounds: usize) -> Vec<Vec<Option<f64>>> {
    let count = section.contestants.len();
    let mut figures = vec![Vec::new(); count];
    for round in 0..rounds {
        eprintln!("{}: round {} of {rounds}", section.title, round + 1);
        let results = rounds::play(&section.contestants, section.metric);
        for ((figures, result), contestant) in
            figures.iter_mut().zip(results).zip(&section.contestants)
        {
            figures.push(
                result
                    .inspect_err(|why| eprintln!("  {}: {why}", contestant.name))
                    .ok(),
            );
        }
    }
    figures
}

fn print(section: &Section, figures: &[Vec<Option<f64>>]) {
    let middle =
        |index: usize| median(&figures[index].iter().flatten().copied().collect::<Vec<_>>());
    let merit = |index: usize| {
        middle(index).map_or(f64::MIN, |value| {
            if section.metric == Metric::RoundTrip {
                -value
            } else {
                value
            }
        })
    };
    let references = (0..figures.len()).filter(|&index| section.contestants[index].is_reference);
    let best = references
        .max_by(|a, b| merit(*a).total_cmp(&merit(*b)))
        .expect("each section has a reference");
    let heading = if section.metric == Metric::RoundTrip {
        "p50"
    } else {
        "Per second"
    };
    println!(
        "\n### {}\n\n| Contestant | {heading} | Ratio | Range |\n|---|--:|--:|--:|",
        section.title
    );
    for (index, contestant) in section
        .contestants
        .iter()
        .enumerate()
        .filter(|(index, contestant)| *index == best || !contestant.is_reference)
    {
        let ratios: Vec<f64> = figures[index]
            .iter()
            .zip(&figures[best])
            .filter_map(|(ours, theirs)| Some((*ours)? / (*theirs)?))
            .collect();
        let Some(((value, ratio), [low, high])) =
            middle(index).zip(median(&ratios)).zip(range(&ratios))
        else {
            println!("| {} | failed | | |", contestant.name);
            continue;
        };
        let value = if section.metric == Metric::RoundTrip {
            show_duration(value)
        } else {
            show_rate((value / 1e3).round() * 1e3)
        };
        let void = figures[index]
            .iter()
            .filter(|figure| figure.is_none())
            .count();
        let void = if void > 0 {
            format!(" (void rounds: {void})")
        } else {
            String::new()
        };
        let comparison = if index == best {
            "1 |".into()
        } else {
            format!("{ratio:.2} | {low:.2}-{high:.2}")
        };
        println!("| {}{void} | {value} | {comparison} |", contestant.name);
    }
}

fn main() {
    let (mut rounds, mut filters, mut only) = (DEFAULT_ROUNDS, Vec::new(), String::new());
    let mut args = std::env::args().skip(1);
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--rounds" => {
                rounds = args
                    .next()
                    .and_then(|text| text.parse().ok())
                    .expect("--rounds takes a number")
            }
            "--only" => only = args.next().expect("--only takes a part of a name"),
            "--bench" => {}
            _ => filters.push(arg.to_lowercase()),
        }
    }
    let mut sections = sections::all();
    let is_wanted = |title: &str| {
        filters
            .iter()
            .all(|word| title.to_lowercase().contains(word))
    };
    sections.retain(|section| is_wanted(section.title));
    let solos: Vec<Solo> = SOLOS
        .into_iter()
        .filter(|(title, _)| is_wanted(title))
        .collect();
    assert!(
        sections.len() + solos.len() > 0,
        "no section's title contains {filters:?}"
    );
    println!(
        "Linux {}, {rounds} rounds.",
        shortwire_sys::kernel_release()
    );
    for section in &mut sections {
        section
            .contestants
            .retain(|contestant| contestant.is_reference || contestant.name.contains(&only));
        print(section, &play(section, rounds));
    }
    for (title, run) in solos {
        println!("\n### {title}\n");
        run(rounds);
    }
}
