//! What users have stored must open whole in every later release. The samples are never
//! regenerated.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shortwire_model::Document;
use shortwire_testbed::{Bed, Process};

use crate::compare::File;
use crate::support::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");
const SCHEMAS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/schema");

fn files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

/// Checks saved documents against the published schemas, with a validator that we didn't write.
pub fn assert_valid(paths: &[String]) {
    let program = "import json, sys, jsonschema
for path in sys.argv[2:]:
    document = json.load(open(path))
    schema = json.load(open(f'{sys.argv[1]}/{document[\"kind\"]}.json'))
    jsonschema.Draft202012Validator(schema).validate(document)";
    Process::spawn(&format!(
        "/usr/bin/{} {SCHEMAS} {}",
        python(program),
        paths.join(" ")
    ))
    .finish()
    .expect_status(0);
}

/// Later releases may add fields.
pub fn is_within(stored: &Value, opened: &Value) -> bool {
    match (stored, opened) {
        (Value::Object(old), Value::Object(new)) => old
            .iter()
            .all(|(name, value)| new.get(name).is_some_and(|other| is_within(value, other))),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => stored == opened,
    }
}

#[test]
fn a_sample_of_every_kind_opens_whole_and_fits_its_schema() {
    let samples = files(format!("{SAMPLES}/1"));
    for schema in files(SCHEMAS) {
        assert!(
            samples
                .iter()
                .any(|sample| sample.file_name() == schema.file_name()),
            "{schema:?} has no sample"
        );
    }
    for path in &samples {
        let text = fs::read_to_string(path).unwrap();
        let opened =
            serde_json::to_value(serde_json::from_str::<Document>(&text).unwrap()).unwrap();
        assert!(
            is_within(&serde_json::from_str(&text).unwrap(), &opened),
            "{path:?}"
        );
    }
    let paths: Vec<String> = samples
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    assert_valid(&paths);
    let results: Vec<&str> = paths
        .iter()
        .map(String::as_str)
        .filter(|path| !path.ends_with("interval.json"))
        .collect();
    assert_mentions(
        &shortwire(&format!("report {} --out -", results.join(" ")))
            .expect_status(0)
            .stdout,
        &["Flame graph"],
    );
    assert_eq!(
        run(&format!("doctor --from {SAMPLES}/1/snapshot.json"))["hostname"],
        "example"
    );
    let compared = run(&format!("compare {SAMPLES}/experiment-1.toml --lab"));
    assert_eq!(compared["variants"][1]["recipe"]["settings"]["gro"], "on");
}

#[test]
fn a_stored_journal_still_reverts() {
    let Some(bed) = Bed::new() else { return };
    let file = File::new("");
    let tune = format!("tune --state-dir {}", file.path("state"));
    run_in(
        &bed.server,
        &format!("{tune} apply {SAMPLES}/1/plan.json --yes"),
    );
    // A journal holds for one boot, namespace and device, so the sample takes on those of the new
    // one.
    let path = files(file.path("state"))
        .into_iter()
        .find(|path| path.extension().is_some())
        .unwrap();
    let [new, mut stored]: [Value; 2] = [&path, &format!("{SAMPLES}/journal-1.json").into()]
        .map(|path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap());
    for pointer in ["/boot", "/namespace", "/transactions/0/interface"] {
        *stored.pointer_mut(pointer).unwrap() = new.pointer(pointer).unwrap().clone();
    }
    fs::write(path, stored.to_string()).unwrap();
    assert_eq!(
        run_in(&bed.server, &format!("{tune} revert"))["settings"][0]["state"],
        "restored"
    );
    assert!(
        bed.server
            .must("ethtool -k eth0")
            .contains("generic-receive-offload: off")
    );
}
