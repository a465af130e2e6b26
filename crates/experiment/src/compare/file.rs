//! An experiment's TOML file. Each value keeps its line and key, for errors that only a later check finds.

use std::ops::Range;

use shortwire_base::{Error, Result};
use shortwire_model::names::Better;
use shortwire_model::setting::Key;
use shortwire_model::tune::Change;
use shortwire_model::units::{parse_count, parse_link_speed, parse_margin};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub const MAX_BYTES: usize = 1 << 20;
pub const DEFAULT_ROUNDS: usize = 10;
const MAX_ROUNDS: u64 = 100_000;
const MAX_VARIANTS: usize = 1000;
const RECIPE_KEYS: &str = "client, command, server, settings, client_settings, setup, ready, teardown";
const TOP_KEYS: &str =
    "version, name, description, rounds, metric, better, margin, ladder, optional, lab_rate, variant";

/// A value, and where it was written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Written<T> {
    pub value: T,
    /// Such as `"a.toml", line 3, key client`.
    pub place: String,
}

pub type Text = Written<String>;

impl<T> Written<T> {
    pub fn blame(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid(problem.to_string()).at(&self.place)
    }
}

/// What to run. The lists add up, from the top of the file through each step of a ladder.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recipe {
    pub client: Vec<Text>,
    pub command: Option<Text>,
    pub server: Vec<Text>,
    pub settings: Vec<Written<Change>>,
    pub client_settings: Vec<Written<Change>>,
    pub setup: Vec<Text>,
    pub ready: Vec<Text>,
    pub teardown: Vec<Text>,
}

impl Recipe {
    /// Whether it has settings and nothing else.
    pub fn is_only_settings(&self) -> bool {
        let (settings, client_settings) = (self.settings.clone(), self.client_settings.clone());
        *self != Self::default() && *self == Self { settings, client_settings, ..Self::default() }
    }

    pub fn then(&self, more: &Self) -> Self {
        fn join<T: Clone>(first: &[T], second: &[T]) -> Vec<T> {
            [first, second].concat()
        }
        Self {
            client: join(&self.client, &more.client),
            command: more.command.clone().or(self.command.clone()),
            server: join(&self.server, &more.server),
            settings: join(&self.settings, &more.settings),
            client_settings: join(&self.client_settings, &more.client_settings),
            setup: join(&self.setup, &more.setup),
            ready: join(&self.ready, &more.ready),
            teardown: join(&self.teardown, &more.teardown),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variant {
    pub name: Text,
    pub versus: Option<Text>,
    pub recipe: Recipe,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Experiment {
    pub name: String,
    pub description: Option<String>,
    pub rounds: Option<usize>,
    pub metric: Option<Text>,
    pub better: Option<Better>,
    pub margin: Option<f64>,
    /// Each variant adds to the one before it.
    pub is_ladder: bool,
    /// A variant that can't run is skipped.
    pub is_optional: bool,
    pub lab_rate: Option<f64>,
    pub base: Recipe,
    pub variants: Vec<Variant>,
}

struct Source<'a> {
    name: &'a str,
    /// Where each line but the first begins.
    starts: Vec<usize>,
}

type Entry<'a> = Written<&'a DeValue<'a>>;

impl Entry<'_> {
    fn with<T>(&self, value: T) -> Written<T> {
        Written { value, place: self.place.clone() }
    }

    /// A number or a truth value is as good as its text.
    fn scalar(&self) -> Result<String> {
        Ok(match self.value {
            DeValue::String(text) => text.trim().into(),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_err(|error| self.blame(error))?
                .to_string(),
            DeValue::Float(number) => number.as_str().into(),
            DeValue::Boolean(truth) => truth.to_string(),
            _ => return Err(self.blame("write one value, in quotes")),
        })
    }

    fn text(&self) -> Result<Text> {
        Ok(self.with(self.scalar()?))
    }

    fn parsed<T, E: std::fmt::Display>(
        &self,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<T> {
        parse(&self.scalar()?).map_err(|error| self.blame(error))
    }

    fn truth(&self) -> Result<bool> {
        self.parsed(|text| text.to_lowercase().parse().map_err(|_| "write true or false"))
    }
}

impl Source<'_> {
    fn line(&self, span: Range<usize>) -> usize {
        1 + self.starts.partition_point(|&start| start <= span.start)
    }

    /// Each key as it was written, and its value.
    fn entries<'a>(&self, table: &'a DeTable<'a>, prefix: &str) -> Vec<(String, Entry<'a>)> {
        let entry = |(key, value): (&Spanned<std::borrow::Cow<'_, str>>, &'a Spanned<DeValue<'a>>)| {
            let place =
                format!("{}, line {}, key `{prefix}{}`", self.name, self.line(key.span()), key.get_ref());
            (key.get_ref().to_string(), Written { value: value.get_ref(), place })
        };
        table.iter().map(entry).collect()
    }

    /// A key with dots needs no quotes, though TOML makes nested tables of it.
    fn settings(
        &self,
        entry: &Entry<'_>,
        label: &str,
        prefix: &str,
        out: &mut Vec<Written<Change>>,
    ) -> Result<()> {
        let DeValue::Table(table) = entry.value else {
            return Err(entry.blame("write a table, such as { gro = \"off\" }"));
        };
        for (name, inner) in self.entries(table, &format!("{label}.{prefix}")) {
            if matches!(inner.value, DeValue::Table(_)) {
                self.settings(&inner, label, &format!("{prefix}{name}."), out)?;
                continue;
            }
            let key: Key = format!("{prefix}{name}").parse().map_err(|error| inner.blame(error))?;
            let value = inner.parsed(|text| key.value(text))?;
            out.push(inner.with(Change::new(key, value)));
        }
        Ok(())
    }

    fn recipe(&self, key: &str, entry: &Entry<'_>, recipe: &mut Recipe, other_keys: &str) -> Result<()> {
        let list = match key {
            "settings" => return self.settings(entry, key, "", &mut recipe.settings),
            "client_settings" => return self.settings(entry, key, "", &mut recipe.client_settings),
            "command" => return entry.text().map(|text| recipe.command = Some(text)),
            "client" => &mut recipe.client,
            "server" => &mut recipe.server,
            "setup" => &mut recipe.setup,
            "ready" => &mut recipe.ready,
            "teardown" => &mut recipe.teardown,
            _ => {
                return Err(entry.blame(format_args!(
                    "there is no such key here. The keys are {other_keys}, {RECIPE_KEYS}"
                )));
            }
        };
        list.extend(Some(entry.text()?).filter(|text| !text.value.is_empty()));
        Ok(())
    }

    fn variant(&self, item: &Spanned<DeValue<'_>>, earlier: &[Variant]) -> Result<Variant> {
        let mut variant = Variant::default();
        variant.name.place = format!("{}, line {}, key `name`", self.name, self.line(item.span()));
        let DeValue::Table(table) = item.get_ref() else {
            return Err(variant.name.blame("start each variant with [[variant]]"));
        };
        for (key, entry) in self.entries(table, "") {
            match normal(&key).as_str() {
                "name" => variant.name = entry.text()?,
                "versus" => variant.versus = Some(entry.text()?),
                key if TOP_KEYS.split(", ").any(|top| top == key) => {
                    return Err(entry.blame("it belongs at the top, before the first [[variant]]"));
                }
                key => self.recipe(key, &entry, &mut variant.recipe, "name, versus")?,
            }
        }
        let is_known = |name: &str| earlier.iter().any(|other| other.name.value == name);
        match &variant.versus {
            _ if variant.name.value.is_empty() => Err(variant.name.blame("each variant needs a name")),
            _ if is_known(&variant.name.value) => {
                Err(variant.name.blame("an earlier variant has that name too"))
            }
            _ if earlier.len() == MAX_VARIANTS => {
                Err(variant.name.blame(format_args!("an experiment has {MAX_VARIANTS} variants at most")))
            }
            Some(versus) if !is_known(&versus.value) => Err(versus.blame("no earlier variant has that name")),
            _ => Ok(variant),
        }
    }
}

fn normal(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

pub fn parse_rounds(text: &str) -> std::result::Result<usize, String> {
    let rounds = parse_count(text).ok().filter(|rounds| (2..=MAX_ROUNDS).contains(rounds));
    rounds.map(|rounds| rounds as usize).ok_or(format!("write a number from 2 to {MAX_ROUNDS}"))
}

/// `origin` is how errors name the text, and `name` is the experiment's unless it has its own.
pub fn parse(text: &str, origin: &str, name: &str) -> Result<Experiment> {
    // Pasted text has no-break spaces, and old editors end lines with a lone CR. TOML allows neither.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    let source = Source { name: origin, starts: text.match_indices('\n').map(|(at, _)| at + 1).collect() };
    let table = DeTable::parse(&text).map_err(|error| {
        let line = source.line(error.span().unwrap_or_default());
        let written: String =
            text.lines().nth(line - 1).unwrap_or_default().trim().chars().take(80).collect();
        let key =
            written.split_once('=').map(|(key, _)| format!(", key `{}`", key.trim())).unwrap_or_default();
        Error::invalid(format!(
            "{origin}, line {line}{key}: {}. The line is: {written}",
            error.message().trim_end().replace('\n', ", ")
        ))
    })?;
    let mut experiment = Experiment { name: name.into(), ..Experiment::default() };
    for (key, entry) in source.entries(table.get_ref(), "") {
        match (normal(&key).as_str(), entry.value) {
            ("version", _) if entry.scalar()? == "1" => {}
            ("version", _) => return Err(entry.blame("this release reads version 1: use a newer shortwire")),
            ("name", _) => experiment.name = entry.scalar()?,
            ("description", _) => experiment.description = Some(entry.scalar()?),
            ("rounds", _) => experiment.rounds = Some(entry.parsed(parse_rounds)?),
            ("metric", _) => experiment.metric = Some(entry.text()?),
            ("better", _) => experiment.better = Some(entry.parsed(str::parse)?),
            ("margin", _) => experiment.margin = Some(entry.parsed(parse_margin)?),
            ("ladder", _) => experiment.is_ladder = entry.truth()?,
            ("optional", _) => experiment.is_optional = entry.truth()?,
            ("lab_rate", _) => {
                experiment.lab_rate = Some(
                    entry
                        .parsed(parse_link_speed)
                        .and_then(|rate| crate::lab::check_rate(rate).map_err(|error| entry.blame(error)))?,
                )
            }
            ("variant", DeValue::Array(items)) => {
                for item in items.iter() {
                    experiment.variants.push(source.variant(item, &experiment.variants)?);
                }
            }
            ("variant", _) => {
                return Err(entry.blame("start each variant with [[variant]], in two pairs of brackets"));
            }
            (key, _) => source.recipe(key, &entry, &mut experiment.base, TOP_KEYS)?,
        }
    }
    if experiment.variants.len() < 2 {
        let last = text.lines().count().max(1);
        return Err(Error::invalid(format!(
            "{origin}, line {last}, key `variant`: an experiment needs at least two [[variant]] tables. `shortwire compare --list` has examples."
        )));
    }
    Ok(experiment)
}
