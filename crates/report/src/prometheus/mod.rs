//! Metrics in Prometheus's text format.

mod host;
mod ports;

use std::collections::BTreeMap;

use shortwire_model::doctor::Doctor;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::text::printable_lines;
use shortwire_model::watch::Totals;

type Labels<'a> = Vec<(&'a str, String)>;

#[derive(Default)]
struct Exposition(String);

fn escape(value: &str) -> String {
    printable_lines(value)
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('\n', "\\n")
}

/// `{name="value",...}`, or nothing where there are no labels.
fn label_set(labels: &[(&str, String)]) -> String {
    if labels.is_empty() {
        return String::new();
    }
    let pairs: Vec<String> = labels
        .iter()
        .map(|(name, value)| format!("{name}=\"{}\"", escape(value)))
        .collect();
    format!("{{{}}}", pairs.join(","))
}

impl Exposition {
    /// Samples with the same labels are added up, since a repeated series would make the collector
    /// drop the file.
    fn family<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) {
        let mut series: BTreeMap<String, f64> = BTreeMap::new();
        for (labels, value) in samples {
            *series.entry(label_set(&labels)).or_default() += value;
        }
        if series.is_empty() {
            return;
        }
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.heading(name, help, kind);
        for (labels, value) in series {
            self.0 += &format!("shortwire_{name}{labels} {value}\n");
        }
    }

    fn heading(&mut self, name: &str, help: &str, kind: &str) {
        self.0 += &format!("# HELP shortwire_{name} {help}\n# TYPE shortwire_{name} {kind}\n");
    }
}

pub fn metrics(doctor: &Doctor, host: &Snapshot) -> String {
    let mut exposition = Exposition::default();
    exposition.check(doctor, host);
    exposition.0
}

pub fn of_watch(totals: &Totals) -> String {
    let mut exposition = Exposition::default();
    exposition.watch(totals);
    if let Some((doctor, host)) = &totals.check {
        exposition.check(doctor, host);
    }
    exposition.0
}
