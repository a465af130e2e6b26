//! What every command produces. Text, JSON, CSV and HTML are views of it.

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::{
    accelerate, budget, compare, doctor, explain, history, intervals, profile, run, selftest,
    serve, snapshot, sweep, top, tune,
};

/// The version of every kind of document. Adding a field doesn't change it.
pub const DOCUMENT_VERSION: u32 = 1;

macro_rules! documents {
    ($($variant:ident($inner:ty) = $kind:literal),+ $(,)?) => {
        #[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
        #[serde(tag = "kind")]
        pub enum Document {
            $(#[serde(rename = $kind)] $variant(Box<$inner>)),+
        }

        impl Document {
            pub fn kind(&self) -> &'static str {
                match self { $(Self::$variant(_) => $kind),+ }
            }
        }

        #[cfg(test)]
        fn schemas() -> Vec<(&'static str, schemars::Schema)> {
            vec![$(($kind, schemars::schema_for!($inner))),+]
        }

        fn parse_kind(kind: &str, json: &str) -> serde_json::Result<Document> {
            match kind {
                $($kind => serde_json::from_str(json).map(Document::$variant),)+
                other => Err(Error::custom(format!("this release knows no kind {other:?}"))),
            }
        }
    };
}

/// What is read of a document first, to learn how to read the rest.
#[derive(Deserialize)]
struct Label {
    kind: String,
    version: u64,
}

impl Label {
    fn of(json: &str) -> Result<Self, String> {
        let label = match serde_json::from_str::<Self>(json) {
            // serde would take an array for a struct too.
            Ok(label) if json.starts_with('{') => label,
            _ => return Err("it has no `kind` and `version`".into()),
        };
        if label.version > DOCUMENT_VERSION.into() {
            return Err(format!(
                "it has version {}, and this release reads up to {DOCUMENT_VERSION}: use a newer \
                 shortwire",
                label.version
            ));
        }
        Ok(label)
    }
}

// By hand, since serde's own tagging can't read maps whose keys are numbers, can't look at the
// version first, and builds a tree of the whole document that takes many times its size.
impl<'a> Deserialize<'a> for Document {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(from)?;
        let label = Label::of(json.get()).map_err(Error::custom)?;
        parse_kind(&label.kind, json.get()).map_err(Error::custom)
    }
}

/// Demos within demos could nest without end.
fn any_but_a_demo<'a, D: Deserializer<'a>>(from: D) -> Result<Document, D::Error> {
    let json = Box::<RawValue>::deserialize(from)?;
    match Label::of(json.get()).map_err(Error::custom)?.kind.as_str() {
        "demo" => Err(Error::custom("a demo has a demo as a chapter")),
        kind => parse_kind(kind, json.get()).map_err(Error::custom),
    }
}

documents! {
    Run(run::Run) = "run",
    Interval(run::Interval) = "interval",
    Intervals(intervals::Intervals) = "intervals",
    Sweep(sweep::Sweep) = "sweep",
    Serve(serve::Serve) = "serve",
    Accelerate(accelerate::Acceleration) = "accelerate",
    Explain(explain::Explain) = "explain",
    Profile(profile::Profile) = "profile",
    Budget(budget::Budget) = "budget",
    Snapshot(snapshot::Snapshot) = "snapshot",
    Doctor(doctor::Doctor) = "doctor",
    Top(top::Top) = "top",
    History(history::History) = "history",
    Plan(tune::Plan) = "plan",
    Tuning(tune::Tuning) = "tuning",
    Selftest(selftest::Selftest) = "selftest",
    Steer(tune::Steered) = "steer",
    Compare(compare::Comparison) = "compare",
    Experiments(Experiments) = "experiments",
    Report(Report) = "report",
    Demo(Demo) = "demo",
}

impl Document {
    /// Whether it is of a run or an experiment that ended before it had measured anything.
    pub fn measured_nothing(&self) -> bool {
        match self {
            Self::Run(run) => {
                run.figures.counts.sent == 0
                    && run
                        .search
                        .as_ref()
                        .is_none_or(|search| search.trials.is_empty())
            }
            Self::Sweep(sweep) => sweep.runs.iter().all(|run| run.figures.counts.sent == 0),
            Self::Explain(explain) => explain.counts.is_some_and(|counts| counts.sent == 0),
            Self::Compare(comparison) => comparison.rounds == 0,
            _ => false,
        }
    }
}

/// The built-in experiments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Experiments {
    pub version: u32,
    pub experiments: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Listed {
    pub name: String,
    pub description: String,
    pub toml: String,
}

/// What `report` wrote.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub version: u32,
    pub html: Option<String>,
    pub csv: Option<String>,
    /// One for each document, in order.
    pub verdicts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Demo {
    pub version: u32,
    pub lab: run::LabKind,
    pub chapters: Vec<Chapter>,
    /// The HTML file, if it could be written.
    pub report: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Chapter {
    pub title: String,
    /// What repeats it.
    pub command: String,
    #[serde(deserialize_with = "any_but_a_demo")]
    pub document: Document,
}

#[cfg(test)]
#[test]
fn the_published_schemas_are_those_of_the_types() {
    for (kind, schema) in schemas() {
        let path = format!(
            "{}/../../docs/schema/{kind}.json",
            env!("CARGO_MANIFEST_DIR")
        );
        let mut schema = schema.to_value();
        schema["properties"]["kind"] = serde_json::json!({"const": kind});
        let mut required = schema["required"].as_array().cloned().unwrap_or_default();
        required.push("kind".into());
        schema["required"] = required.into();
        let text = format!("{schema}\n");
        if std::env::var_os("SHORTWIRE_REGENERATE").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        assert!(
            std::fs::read_to_string(&path).is_ok_and(|found| found == text),
            "{path} is out of date: run this test with SHORTWIRE_REGENERATE=1"
        );
    }
}
