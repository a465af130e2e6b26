//! Reads an experiment's TOML file.

mod keys;
mod source;

use std::fmt::Display;

use indexmap::IndexMap;
use serde::Deserialize;
use shortwire_base::{Error, Result};
use shortwire_model::setting::Key;
use shortwire_model::tune::Change;
use shortwire_model::units::{parse_count, parse_link_speed, parse_margin};
use shortwire_remote::lab;
use toml::de::{DeTable, Deserializer};
use toml::{Spanned, Value};

use super::experiment::{Experiment, Recipe, Text, Variant, Written};
use source::Source;

pub const MAX_BYTES: usize = 1 << 20;
const MAX_ROUNDS: u64 = 100_000;
const MAX_VARIANTS: usize = 1000;

/// People write `rounds = 4` and `rounds = "4"` alike, so any single value is taken as text.
type Field = Option<Spanned<Value>>;
type Settings = IndexMap<String, Spanned<Value>>;

/// The top of the file, or a variant. [`keys::tidy`] knows which keys belong to which.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Table {
    version: Field,
    name: Field,
    description: Field,
    rounds: Field,
    metric: Field,
    better: Field,
    margin: Field,
    ladder: Field,
    optional: Field,
    lab_rate: Field,
    variant: Vec<Spanned<Table>>,
    versus: Field,
    client: Field,
    command: Field,
    server: Field,
    settings: Settings,
    client_settings: Settings,
    setup: Field,
    ready: Field,
    teardown: Field,
}

pub fn parse_rounds(text: &str) -> std::result::Result<usize, String> {
    match parse_count(text) {
        Ok(rounds @ 2..=MAX_ROUNDS) => Ok(rounds as usize),
        _ => Err(format!("write a number from 2 to {MAX_ROUNDS}")),
    }
}

fn parse_truth(text: &str) -> std::result::Result<bool, &'static str> {
    text.to_lowercase()
        .parse()
        .map_err(|_| "write true or false")
}

fn parse_lab_rate(text: &str) -> std::result::Result<f64, String> {
    let bits_per_s = parse_link_speed(text).map_err(|error| error.0)?;
    Ok(lab::check_rate(bits_per_s)?)
}

fn check_version(text: &str) -> std::result::Result<(), &'static str> {
    if text == "1" {
        Ok(())
    } else {
        Err("this release reads version 1: use a newer shortwire")
    }
}

struct Reader<'a> {
    source: Source<'a>,
}

impl Reader<'_> {
    fn scalar(&self, key: &str, value: &Spanned<Value>) -> Result<Text> {
        let text = match value.get_ref() {
            Value::String(text) => text.trim().into(),
            Value::Integer(number) => number.to_string(),
            // As it was written, since 1.10 may be a name.
            Value::Float(_) => self.source.text[value.span()].replace('_', ""),
            Value::Boolean(truth) => truth.to_string(),
            _ => {
                return Err(self
                    .source
                    .blame(value.span(), key, "write one value, in quotes"));
            }
        };
        Ok(Written {
            value: text,
            place: self.source.place(value.span(), key),
        })
    }

    fn text(&self, key: &str, field: &Field) -> Result<Option<Text>> {
        field
            .as_ref()
            .map(|value| self.scalar(key, value))
            .transpose()
    }

    fn parsed<T, E: Display>(
        &self,
        key: &str,
        field: &Field,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(key, field)? else {
            return Ok(None);
        };
        parse(&text.value)
            .map(Some)
            .map_err(|error| text.blame(error))
    }

    /// This table's part of a list that adds up along a ladder.
    fn piece(&self, key: &str, field: &Field) -> Result<Vec<Text>> {
        let piece = self.text(key, field)?.filter(|text| !text.value.is_empty());
        Ok(piece.into_iter().collect())
    }

    fn changes(&self, key: &str, settings: &Settings) -> Result<Vec<Written<Change>>> {
        let mut changes = Vec::new();
        for (name, value) in settings {
            let text = self.scalar(&format!("{key}.{name}"), value)?;
            let setting: Key = name.parse().map_err(|error| text.blame(error))?;
            let value = setting
                .value(&text.value)
                .map_err(|error| text.blame(error))?;
            changes.push(Written {
                value: Change::new(setting, value),
                place: text.place,
            });
        }
        Ok(changes)
    }

    fn recipe(&self, table: &Table) -> Result<Recipe> {
        Ok(Recipe {
            client: self.piece("client", &table.client)?,
            command: self.text("command", &table.command)?,
            server: self.piece("server", &table.server)?,
            settings: self.changes("settings", &table.settings)?,
            client_settings: self.changes("client_settings", &table.client_settings)?,
            setup: self.piece("setup", &table.setup)?,
            ready: self.piece("ready", &table.ready)?,
            teardown: self.piece("teardown", &table.teardown)?,
        })
    }

    fn variant(&self, table: &Spanned<Table>, earlier: &[Variant]) -> Result<Variant> {
        let unnamed = || Written {
            value: String::new(),
            place: self.source.place(table.span(), "name"),
        };
        let name = self
            .text("name", &table.get_ref().name)?
            .unwrap_or_else(unnamed);
        let versus = self.text("versus", &table.get_ref().versus)?;
        let recipe = self.recipe(table.get_ref())?;

        let is_known = |name: &Text| earlier.iter().any(|other| other.name.value == name.value);
        if name.value.is_empty() {
            return Err(name.blame("each variant needs a name"));
        }
        if is_known(&name) {
            return Err(name.blame("an earlier variant has that name too"));
        }
        if earlier.len() == MAX_VARIANTS {
            return Err(name.blame(format_args!(
                "an experiment has {MAX_VARIANTS} variants at most"
            )));
        }
        if let Some(unknown) = versus.as_ref().filter(|versus| !is_known(versus)) {
            return Err(unknown.blame("no earlier variant has that name"));
        }
        Ok(Variant {
            name,
            versus,
            recipe,
        })
    }

    fn experiment(&self, file: &Table, default_name: &str) -> Result<Experiment> {
        let mut experiment = Experiment {
            name: self
                .text("name", &file.name)?
                .map_or(default_name.into(), |name| name.value),
            description: self
                .text("description", &file.description)?
                .map(|text| text.value),
            rounds: self.parsed("rounds", &file.rounds, parse_rounds)?,
            metric: self.text("metric", &file.metric)?,
            better: self.parsed("better", &file.better, str::parse)?,
            margin: self.parsed("margin", &file.margin, parse_margin)?,
            is_ladder: self
                .parsed("ladder", &file.ladder, parse_truth)?
                .unwrap_or(false),
            is_optional: self
                .parsed("optional", &file.optional, parse_truth)?
                .unwrap_or(false),
            lab_rate: self.parsed("lab_rate", &file.lab_rate, parse_lab_rate)?,
            base: self.recipe(file)?,
            variants: Vec::new(),
        };
        for table in &file.variant {
            experiment
                .variants
                .push(self.variant(table, &experiment.variants)?);
        }
        if experiment.variants.len() < 2 {
            let problem = "an experiment needs at least two [[variant]] tables. `shortwire \
                           compare --list` has examples";
            return Err(Error::invalid(problem).at(self.source.last_line("variant")));
        }
        Ok(experiment)
    }
}

/// `origin` is how errors name the text, and `name` is the experiment's unless it has its own.
pub fn parse(text: &str, origin: &str, name: &str) -> Result<Experiment> {
    #[derive(Deserialize)]
    struct Versioned {
        #[serde(alias = "Version", alias = "VERSION")]
        version: Field,
    }

    let reader = Reader {
        source: Source::new(text, origin),
    };
    let source = &reader.source;
    let syntax_error = |error| source.syntax_error(&error);
    let mut toml = DeTable::parse(&source.text).map_err(syntax_error)?;
    // First, since a newer version may have keys that this one doesn't know.
    let versioned =
        Versioned::deserialize(Deserializer::from(toml.clone())).map_err(syntax_error)?;
    reader.parsed("version", &versioned.version, check_version)?;

    keys::tidy(source, toml.get_mut())?;
    let file = Table::deserialize(Deserializer::from(toml)).map_err(syntax_error)?;
    reader.parsed("version", &file.version, check_version)?;
    reader.experiment(&file, name)
}
