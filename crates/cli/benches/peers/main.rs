//! Compares shortwire with its peers in interleaved rounds, and prints the tables of
//! docs/performance.md.
//!
//! Arguments: `--rounds N`, `--only TEXT` to keep the references and the contestants with TEXT in
//! their name, and words that a section's title must contain.

mod accelerate;
mod client_cpu;
mod contestant;
mod floor;
mod large_host;
mod memory;
mod probes;
mod rounds;
mod sections;
mod summary;
mod verdicts;
mod watch;
mod workers;

use shortwire_experiment::statistics::median;
use shortwire_model::units::show_duration;

use contestant::Metric;
use sections::Section;
use summary::{Summary, show_rounded_rate};

const DEFAULT_ROUNDS: usize = 7;

/// A section with no peer, which prints its own table for a number of rounds.
type Solo = (&'static str, fn(usize));
const SOLOS: [Solo; 11] = [
    ("Unchanged programs under accelerate", accelerate::run),
    ("The cost of watch", watch::run),
    ("Verdicts of compare", verdicts::compare),
    ("The capacity search", verdicts::find_max),
    ("CPU for each DNS query", client_cpu::dns),
    ("CPU for each encrypted query", client_cpu::encrypted_dns),
    ("CPU for each Redis request", client_cpu::redis),
    ("A second worker", workers::run),
    ("Probe overhead", probes::run),
    ("A large host", large_host::run),
    ("Memory", memory::run),
];

/// One contestant's figure in each round. A round that lost packets is void, and has none.
type Figures = Vec<Option<f64>>;

/// The figures of each contestant, in the section's order.
fn play(section: &Section, rounds: usize) -> Vec<Figures> {
    let mut figures = vec![Figures::new(); section.contestants.len()];
    for round in 0..rounds {
        eprintln!("{}: round {} of {rounds}", section.title, round + 1);
        let results = rounds::play(&section.contestants, section.metric);
        for (index, result) in results.into_iter().enumerate() {
            if let Err(why) = &result {
                eprintln!("  {}: {why}", section.contestants[index].name);
            }
            figures[index].push(result.ok());
        }
    }
    figures
}

fn median_figure(figures: &Figures) -> Option<f64> {
    let valid: Vec<f64> = figures.iter().flatten().copied().collect();
    median(&valid)
}

/// The index of the reference with the best median.
fn best_reference(section: &Section, figures: &[Figures]) -> usize {
    let merit = |index: usize| match (median_figure(&figures[index]), section.metric) {
        (None, _) => f64::MIN,
        (Some(time), Metric::RoundTrip) => -time,
        (Some(rate), Metric::Transactions) => rate,
    };
    (0..figures.len())
        .filter(|&index| section.contestants[index].is_reference)
        .max_by(|a, b| merit(*a).total_cmp(&merit(*b)))
        .expect("each section has a reference")
}

/// The ratio in each round that is valid for both.
fn ratios(figures: &Figures, reference: &Figures) -> Vec<f64> {
    let mut ratios = Vec::new();
    for pair in figures.iter().zip(reference) {
        if let (Some(ours), Some(theirs)) = pair {
            ratios.push(ours / theirs);
        }
    }
    ratios
}

/// Only the first `rows` contestants get a row, since the others are their floors.
fn print_table(section: &Section, rows: usize, figures: &[Figures]) {
    let best = best_reference(section, figures);
    let heading = match section.metric {
        Metric::RoundTrip => "p50",
        Metric::Transactions => "Per second",
    };
    println!("\n### {}\n", section.title);
    println!("| Contestant | {heading} | Ratio | Range | Floor |");
    println!("|---|--:|--:|--:|--:|");
    for (index, contestant) in section.contestants[..rows].iter().enumerate() {
        if contestant.is_reference && index != best {
            continue;
        }
        let own = &figures[index];
        let ratio = Summary::of(&ratios(own, &figures[best]));
        let (Some(value), Some(ratio)) = (median_figure(own), ratio) else {
            println!("| {} | failed | | | |", contestant.name);
            continue;
        };
        let value = match section.metric {
            Metric::RoundTrip => show_duration(value),
            Metric::Transactions => show_rounded_rate(value),
        };
        let void = match own.iter().filter(|figure| figure.is_none()).count() {
            0 => String::new(),
            count => format!(" (void rounds: {count})"),
        };
        let comparison = if index == best {
            "1 |".into()
        } else {
            ratio.ratio_cells()
        };
        let floor = contestant
            .floor
            .as_ref()
            .and_then(|floor| section.place_of(floor));
        let floor = floor.and_then(|floor| Summary::of(&ratios(&figures[floor], &figures[best])));
        let floor = floor.map_or(String::new(), |floor| format!("{:.2}", floor.median));
        println!(
            "| {}{void} | {value} | {comparison} | {floor} |",
            contestant.name
        );
    }
}

struct Options {
    rounds: usize,
    /// What the name of a contestant must contain, unless it is a reference.
    only: String,
    /// What the title of a section must contain, in lower case.
    words: Vec<String>,
}

impl Options {
    fn parse() -> Self {
        let mut options = Self {
            rounds: DEFAULT_ROUNDS,
            only: String::new(),
            words: Vec::new(),
        };
        let mut args = std::env::args().skip(1);
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--rounds" => {
                    let rounds = args.next().and_then(|text| text.parse().ok());
                    options.rounds = rounds.expect("--rounds takes a number");
                }
                "--only" => options.only = args.next().expect("--only takes a part of a name"),
                "--bench" => {}
                _ => options.words.push(arg.to_lowercase()),
            }
        }
        options
    }
}

fn main() {
    let Options {
        rounds,
        only,
        words,
    } = Options::parse();
    let is_wanted = |title: &str| words.iter().all(|word| title.to_lowercase().contains(word));
    let mut sections = sections::all();
    sections.retain(|section| is_wanted(section.title));
    let mut solos = SOLOS.to_vec();
    solos.retain(|(title, _)| is_wanted(title));
    assert!(
        sections.len() + solos.len() > 0,
        "no section's title contains {words:?}"
    );

    println!(
        "Linux {}, {rounds} rounds.",
        shortwire_sys::kernel_release()
    );
    for section in &mut sections {
        section
            .contestants
            .retain(|contestant| contestant.is_reference || contestant.name.contains(&only));
        let rows = section.contestants.len();
        section.add_floors();
        print_table(section, rows, &play(section, rounds));
    }
    for (title, run) in solos {
        println!("\n### {title}\n");
        run(rounds);
    }
}
