//! A run as CSV: a row for each interval, then one for the whole. A missing figure is an empty cell.
//!
//! Every cell is a number or a name of our own, so nothing from a user or a host can become a formula.

use std::io::{self, Write};

use shortwire_model::latency::{Latency, Percentile};
use shortwire_model::run::{Figures, Interval, Run, Setup};

pub struct Table<W: Write> {
    writer: ::csv::Writer<W>,
    percentiles: Vec<Percentile>,
}

fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl<W: Write> Table<W> {
    /// Writes the header, with columns for the `extra` percentiles too.
    pub fn new(out: W, extra: &[Percentile]) -> io::Result<Self> {
        let mut percentiles = [&Percentile::FIXED, extra].concat();
        percentiles.sort();
        percentiles.dedup();
        let mut table = Self { writer: ::csv::Writer::from_writer(out), percentiles };
        table.write(table.columns("", 0, &Figures::default(), None).into_iter().map(|(name, _)| name))?;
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
        self.write(self.columns("run", 0, &run.figures, Some(&run.setup)).into_iter().map(|(_, cell)| cell))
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
        columns.extend(figures.counts.named().map(|(name, count)| (name, count.to_string())));
        columns.extend([
            ("loss", cell(figures.loss)),
            ("failure", cell(figures.failure)),
            ("offered_per_s", cell(figures.offered_per_s)),
            ("transactions_per_s", cell(figures.transactions_per_s)),
        ]);
        let mut columns: Vec<_> = columns.into_iter().map(|(name, cell)| (name.to_owned(), cell)).collect();
        for (name, latency) in figures.latencies() {
            let fields = latency.map(Latency::fields).unwrap_or_default();
            let percentiles = self.percentiles.iter().map(|percentile| percentile.field());
            for field in ["min", "mean", "stddev"]
                .map(String::from)
                .into_iter()
                .chain(percentiles)
                .chain(["max".into()])
            {
                let value = fields.iter().find(|(known, _)| *known == field).map(|(_, ns)| ns);
                columns.push((format!("{name}_{field}_ns"), cell(value)));
            }
        }
        columns.push(("size_bytes".into(), cell(setup.and_then(|setup| setup.size_bytes))));
        columns.push(("rate_per_s".into(), cell(setup.and_then(|setup| setup.rate_per_s))));
        columns
    }
}
