//! What every command produces. Text, JSON, CSV and HTML are views of it.

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{budget, compare, doctor, explain, profile, run, series, serve, snapshot, top, tune};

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

        // By hand, since serde's own tagging can't read maps whose keys are numbers, and can't look at the version first.
        impl<'a> Deserialize<'a> for Document {
            fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
                let mut value = Value::deserialize(from)?;
                let kind = value.as_object_mut().and_then(|fields| fields.shift_remove("kind"));
                match (kind.as_ref().and_then(Value::as_str), value["version"].as_u64()) {
                    (None, _) | (_, None) => return Err(D::Error::custom("it has no `kind` and `version`")),
                    (_, Some(version)) if version > DOCUMENT_VERSION.into() => {
                        return Err(D::Error::custom(format!("it has version {version}, and this release reads up to {DOCUMENT_VERSION}: use a newer shortwire")));
                    }
                    $((Some($kind), _) => serde_json::from_value(value).map(Self::$variant),)+
                    (Some(other), _) => return Err(D::Error::custom(format!("this release knows no kind {other:?}"))),
                }
                .map_err(D::Error::custom)
            }
        }
    };
}

documents! {
    Run(run::Run) = "run",
    Interval(run::Interval) = "interval",
    Sweep(series::Sweep) = "sweep",
    Serve(serve::Serve) = "serve",
    Explain(explain::Explain) = "explain",
    Profile(profile::Profile) = "profile",
    Budget(budget::Budget) = "budget",
    Snapshot(snapshot::Snapshot) = "snapshot",
    Doctor(doctor::Doctor) = "doctor",
    Top(top::Top) = "top",
    Plan(tune::Plan) = "plan",
    Tuning(tune::Tuning) = "tuning",
    Steer(tune::Steered) = "steer",
    Compare(compare::Comparison) = "compare",
    Experiments(Experiments) = "experiments",
    Report(Report) = "report",
    Demo(Demo) = "demo",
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
    pub document: Document,
}

#[cfg(test)]
#[test]
fn the_published_schemas_are_those_of_the_types() {
    for (kind, schema) in schemas() {
        let (path, mut schema) =
            (format!("{}/../../docs/schema/{kind}.json", env!("CARGO_MANIFEST_DIR")), schema.to_value());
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
