//! Documents as CSV. A missing figure is an empty cell.

use std::io::{self, Write};

use indexmap::IndexMap;
use serde_json::value::{RawValue, to_raw_value};
use shortwire_model::Document;
use shortwire_model::compare::{Comparison, Contrast};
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
    for row in rows {
        writer.write_record(row).expect("the rows are equally long");
    }
    writer.into_inner().expect("memory takes every write")
}

const CONTRAST_COLUMNS: [&str; 9] = [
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

fn contrast_cells(contrast: &Contrast) -> [String; 9] {
    let flags: Vec<String> = contrast.flags.iter().map(ToString::to_string).collect();
    [
        cell(contrast.difference),
        cell(contrast.difference_interval.map(|[low, _]| low)),
        cell(contrast.difference_interval.map(|[_, high]| high)),
        cell(contrast.ratio),
        cell(contrast.ratio_interval.map(|[low, _]| low)),
        cell(contrast.ratio_interval.map(|[_, high]| high)),
        cell(contrast.verdict),
        cell(contrast.more_rounds),
        flags.join("; "),
    ]
}

/// A row for each variant, against the baseline and then against its `versus`.
pub fn variants(comparison: &Comparison) -> Vec<u8> {
    let mut header = ["name", "metric", "value"].map(String::from).to_vec();
    header.extend(CONTRAST_COLUMNS.map(String::from));
    header.push("versus".into());
    header.extend(CONTRAST_COLUMNS.map(|name| format!("step_{name}")));
    let mut rows = vec![header];
    for variant in &comparison.variants {
        let step = variant.step.clone().unwrap_or_default();
        let mut row = vec![
            text(&variant.name),
            text(&comparison.metric),
            cell(variant.value),
        ];
        row.extend(contrast_cells(&variant.contrast));
        row.push(text(&step.versus));
        row.extend(contrast_cells(&step.contrast));
        rows.push(row);
    }
    encode(rows)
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
            for (name, value) in &fields {
                flatten(&below(name), value, row)?;
            }
            Ok(())
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            for (index, value) in items.iter().enumerate() {
                flatten(&below(&index.to_string()), value, row)?;
            }
            Ok(())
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
        let columns = table.columns("", 0, &Figures::default(), None);
        table.write(columns.into_iter().map(|(name, _)| name))?;
        Ok(table)
    }

    pub fn interval(&mut self, interval: &Interval) -> io::Result<()> {
        let columns = self.columns("interval", interval.start_ns, &interval.figures, None);
        self.write(columns.into_iter().map(|(_, cell)| cell))
    }

    pub fn total(&mut self, run: &Run) -> io::Result<()> {
        let columns = self.columns("run", 0, &run.figures, Some(&run.setup));
        self.write(columns.into_iter().map(|(_, cell)| cell))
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
        let mut columns = Vec::new();
        let mut add = |name: &str, cell: String| columns.push((name.to_owned(), cell));
        add("kind", kind.to_owned());
        add("start_ns", start_ns.to_string());
        add("duration_ns", figures.duration_ns.to_string());
        for (name, count) in figures.counts.named() {
            add(name, count.to_string());
        }
        add("loss", cell(figures.loss));
        add("failure", cell(figures.failure));
        add("offered_per_s", cell(figures.offered_per_s));
        add("transactions_per_s", cell(figures.transactions_per_s));

        let mut statistics = ["min", "mean", "stddev"].map(String::from).to_vec();
        statistics.extend(self.percentiles.iter().map(|percentile| percentile.field()));
        statistics.push("max".into());
        for (name, latency) in figures.latencies() {
            let fields = latency.map(Latency::fields).unwrap_or_default();
            for statistic in &statistics {
                let field = fields.iter().find(|(known, _)| known == statistic);
                let value = field.map(|(_, ns)| ns);
                add(&format!("{name}_{statistic}_ns"), cell(value));
            }
        }
        add("size_bytes", cell(setup.and_then(|setup| setup.size_bytes)));
        add("rate_per_s", cell(setup.and_then(|setup| setup.rate_per_s)));
        columns
    }
}
