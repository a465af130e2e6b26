//! An experiment as its file describes it. Each value keeps its line and key, for errors that only
//! a later check finds.

use shortwire_base::Error;
use shortwire_model::names::Better;
use shortwire_model::tune::Change;

pub const DEFAULT_ROUNDS: usize = 10;

/// A value, and where it was written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Written<T> {
    pub value: T,
    /// Such as `"a.toml", line 3, key client`.
    pub place: String,
}

pub type Text = Written<String>;

impl<T> Written<T> {
    /// An error that points at where this value was written.
    pub fn blame(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid(problem.to_string()).at(&self.place)
    }
}

/// What to run, as it was written. The lists add up, from the top of the file through each step of
/// a ladder. The model's `compare::Recipe` is the same as plain text, for the document.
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
        let rest = Self {
            settings: Vec::new(),
            client_settings: Vec::new(),
            ..self.clone()
        };
        self.changes().next().is_some() && rest == Self::default()
    }

    /// The settings of both hosts.
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        let both = self.settings.iter().chain(&self.client_settings);
        both.map(|setting| &setting.value)
    }

    pub fn shell_commands(&self) -> impl Iterator<Item = &Text> {
        self.command
            .iter()
            .chain(&self.setup)
            .chain(&self.ready)
            .chain(&self.teardown)
    }

    /// This recipe with `more` added to it.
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

/// One `[[variant]]` table.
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
