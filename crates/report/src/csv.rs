//! Documents as CSV. A missing figure is an empty cell.

use std::io::{self, Write};

use indexmap::IndexMap;
use serde_json::value::{RawValue, to_raw_value};
use shortwire_model::Document;
use shortwire_model::compare::{Comparison, Contrast, Variant};
use shortwire_model::latency::{Latency, Percentile};
use shortwire_model::run::{Figures, Interval, Run, Setup};

/// A row for each interval, then one for the run. Every cell is a number or a name of our own.
pub struct Table<W: Write> {
    writer: ::csv::Writer<W>,
    percentiles: Vec<Percentile>,
}

fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Text from a user or a host. A spreadsheet would run it as a formula if it began with one of
/// these.
fn text(text: &str) -> String {
    let text = shortwire_model::text::printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}")
    } else {
        text
    }
}

fn encode(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<u8> {
    let mut writer = ::csv::Writer::from_writer(Vec::new());
    rows.into_iter()
        .for_each(|row| writer.write_record(row).expect("the rows are equally long"));
    writer.into_inner().expect("memory takes every write")
}

/// A row for each variant, against the baseline and then against its `versus`.
pub fn variants(comparison: &Comparison) -> Vec<u8> {
    const CONTRAST: [&str; 9] = [
        "difference",
        "difference_low",
        "difference_high",
        "ratio",
        "ratio_low",
        "ratio_high",
        "verdict",
        "more_rounds",
        "flags",
    ];
    let contrast = |found: &Contrast| {
        let ends = |value: Option<f64>, interval: Option<[f64; 2]>| {
            [
                value,
                interval.map(|ends| ends[0]),
                interval.map(|ends| ends[1]),
            ]
            .map(cell)
        };
        let flags = found
            .flags
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join("; ");
        [
            ends(found.difference, found.difference_interval),
            ends(found.ratio, found.ratio_interval),
            [cell(found.verdict), cell(found.more_rounds), flags],
        ]
        .concat()
    };
    let row = |variant: &Variant| {
        let step = variant.step.clone().unwrap_or_default();
        [
            vec![
                text(&variant.name),
                text(&comparison.metric),
                cell(variant.value),
            ],
            contrast(&variant.contrast),
            vec![text(&step.versus)],
            contrast(&step.contrast),
        ]
        .concat()
    };
    let header = ["name", "metric", "value"]
        .into_iter()
        .chain(CONTRAST)
        .chain(["versus"])
        .map(String::from)
        .chain(CONTRAST.map(|name| format!("step_{name}")));
    encode(
        [header.collect()]
            .into_iter()
            .chain(comparison.variants.iter().map(row)),
    )
}

/// Gives `row` the path and the cell of each value. It walks the text, since a tree would take many
/// times the room.
fn flatten(
    path: &str,
    value: &RawValue,
    row: &mut impl FnMut(&str, &str) -> io::Result<()>,
) -> io::Result<()> {
    let below = |name: &str| {
        if path.is_empty() {
            name.to_owned()
        } else {
            format!("{path}.{name}")
        }
    };
    let json = value.get();
    match json.as_bytes()[0] {
        b'{' => {
            let fields: IndexMap<String, &RawValue> = serde_json::from_str(json)?;
            fields
                .iter()
                .try_for_each(|(name, value)| flatten(&below(name), value, row))
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            items
                .iter()
                .enumerate()
                .try_for_each(|(index, value)| flatten(&below(&index.to_string()), value, row))
        }
        b'"' => row(path, &text(&serde_json::from_str::<String>(json)?)),
        _ if json == "null" => row(path, ""),
        _ => row(path, json),
    }
}

/// A row for each field of each document: its number, the field's path and its value.
pub fn fields(documents: &[Document]) -> io::Result<Vec<u8>> {
    let mut writer = ::csv::Writer::from_writer(Vec::new());
    writer.write_record(["document", "field", "value"])?;
    for (index, document) in documents.iter().enumerate() {
        let number = (index + 1).to_string();
        let mut row =
            |path: &str, cell: &str| Ok(writer.write_record([&number, &text(path), cell])?);
        flatten("", &to_raw_value(document)?, &mut row)?;
    }
    writer.into_inner().map_err(|error| error.into_error())
}

impl<W: Write> Table<W> {
    /// Writes the header, with columns for the `extra` percentiles too.
    pub fn new(out: W, extra: &[Percentile]) -> io::Result<Self> {
        let mut percentiles = [&Percentile::FIXED, extra].concat();
        percentiles.sort();
        percentiles.dedup();
        let mut table = Self {
            writer: ::csv::Writer::from_writer(out),
            percentiles,
        };
        table.write(
            table
                .columns("", 0, &Figures::default(), None)
                .into_iter()
                .map(|(name, _)| name),
        )?;
        Ok(table)
    }

    pub fn interval(&mut self, interval: &Interval) -> io::Result<()> {
        self.write(
            self.columns("interval", interval.start_ns, &interval.figures, None)
                .into_iter()
                .map(|(_, cell)| cell),
        )
    }

    pub fn total(&mut self, run: &Run) -> io::Result<()> {
        self.write(
            self.columns("run", 0, &run.figures, Some(&run.setup))
                .into_iter()
                .map(|(_, cell)| cell),
        )
    }

    fn write(&mut self, cells: impl Iterator<Item = String>) -> io::Result<()> {
        self.writer.write_record(cells)?;
        self.writer.flush()
    }

    fn columns(
        &self,
        kind: &str,
        start_ns: u64,
        figures: &Figures,
        setup: Option<&Setup>,
    ) -> Vec<(String, String)> {
        let mut columns = vec![
            ("kind", kind.to_owned()),
            ("start_ns", start_ns.to_string()),
            ("duration_ns", figures.duration_ns.to_string()),
        ];
        columns.extend(
            figures
                .counts
                .named()
                .map(|(name, count)| (name, count.to_string())),
        );
        columns.extend([
            ("loss", cell(figures.loss)),
            ("failure", cell(figures.failure)),
            ("offered_per_s", cell(figures.offered_per_s)),
            ("transactions_per_s", cell(figures.transactions_per_s)),
        ]);
        let mut columns: Vec<_> = columns
            .into_iter()
            .map(|(name, cell)| (name.to_owned(), cell))
            .collect();
        for (name, latency) in figures.latencies() {
            let fields = latency.map(Latency::fields).unwrap_or_default();
            let percentiles = self.percentiles.iter().map(|percentile| percentile.field());
            for field in ["min", "mean", "stddev"]
                .map(String::from)
                .into_iter()
                .chain(percentiles)
                .chain(["max".into()])
            {
                let value = fields
                    .iter()
                    .find(|(known, _)| *known == field)
                    .map(|(_, ns)| ns);
                columns.push((format!("{name}_{field}_ns"), cell(value)));
            }
        }
        columns.push((
            "size_bytes".into(),
            cell(setup.and_then(|setup| setup.size_bytes)),
        ));
        columns.push((
            "rate_per_s".into(),
            cell(setup.and_then(|setup| setup.rate_per_s)),
        ));
        columns
    }
}
