//! Builds the [`Comparison`] that is printed and saved.

use std::time::SystemTime;

use shortwire_measure::{this_host, timestamp};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::compare::Comparison;

use super::{CONFIDENCE, Column, Criteria, analyse};

/// The most notes of single trials to pass on.
const MOST_NOTES: usize = 8;

/// Most notes hold figures that differ in each round, so they are told apart by their first
/// letters.
fn kind_of(note: &str) -> String {
    let letters = note.chars().filter(|c| c.is_alphabetic());
    letters.take(30).collect()
}

/// The first note of its kind, and the variants that had one like it.
struct Note<'a> {
    text: &'a str,
    variants: Vec<&'a str>,
}

impl Note<'_> {
    fn show(&self, all_variants: usize) -> String {
        let Self { text, variants } = self;
        let has_figures = text.contains(|c: char| c.is_ascii_digit());
        match variants.len() {
            count if count == all_variants && has_figures => {
                format!("In every variant, for example: {text}")
            }
            count if count == all_variants => text.to_string(),
            1 => format!("In {:?}: {text}", variants[0]),
            count => format!("In {:?} and {} more: {text}", variants[0], count - 1),
        }
    }
}

/// What the trials noted, each kind once.
fn gather_notes(columns: &[Column]) -> Vec<String> {
    let mut notes: Vec<Note<'_>> = Vec::new();
    for Column { name, samples, .. } in columns {
        let texts = samples
            .iter()
            .flat_map(|sample| sample.error.iter().chain(&sample.notes));
        for text in texts {
            let kind = kind_of(text);
            match notes.iter_mut().find(|note| kind_of(note.text) == kind) {
                Some(note) if note.variants.last() == Some(&name.as_str()) => {}
                Some(note) => note.variants.push(name),
                None => notes.push(Note {
                    text,
                    variants: vec![name],
                }),
            }
        }
    }
    notes.truncate(MOST_NOTES);
    notes.iter().map(|note| note.show(columns.len())).collect()
}

/// All that follows from the samples. The caller adds where the experiment ran, and how it ended.
pub fn build(
    name: &str,
    columns: &[Column],
    criteria: &Criteria,
    started: SystemTime,
) -> Comparison {
    let rounds = columns.iter().map(|column| column.samples.len()).min();
    let mut samples = columns.iter().flat_map(|column| &column.samples);
    Comparison {
        version: DOCUMENT_VERSION,
        name: name.into(),
        metric: criteria.metric.name(),
        better: criteria.judge.better,
        margin: criteria.judge.margin,
        confidence: CONFIDENCE,
        interleaved: criteria.judge.is_paired,
        rounds: rounds.unwrap_or(0),
        rounds_planned: criteria.rounds,
        started_at: timestamp(started),
        variants: analyse(columns, criteria.judge),
        host: this_host(),
        server_host: samples.find_map(|sample| sample.server_host.clone()),
        notes: gather_notes(columns),
        ..Comparison::default()
    }
}
