//! The files that grow while a run goes on: CSV, JSON lines, the HdrHistogram log and the raw log.

use std::io::{self, Write};
use std::path::PathBuf;

use shortwire_base::{Context, Result};
use shortwire_measure::client::Samples;
use shortwire_measure::interval_log;
use shortwire_model::Document;
use shortwire_model::run::{Figures, Interval, Run};
use shortwire_model::text::printable_json;
use shortwire_report::csv::Table;

use crate::args::ClientArgs;
use crate::files::{Deferred, unless_pipe_closed};

enum Format {
    /// `None` until the run starts, and once it takes no more rows.
    Csv(Option<Box<Table<Deferred>>>),
    JsonLines,
    HdrLog,
    /// The run writes it itself.
    RawLog,
}

fn write_line(file: &mut Deferred, document: &Document) -> io::Result<()> {
    file.write_all((printable_json(&serde_json::to_string(document)?) + "\n").as_bytes())
}

struct Stream {
    file: Deferred,
    format: Format,
    /// Nothing more is written after a failure.
    state: io::Result<()>,
}

pub struct Streams(Vec<Stream>);

impl Streams {
    pub fn prepare(args: &ClientArgs) -> Result<Self> {
        let named: [(&str, &Option<PathBuf>, Format); 4] = [
            ("--csv", &args.csv, Format::Csv(None)),
            ("--jsonl", &args.jsonl, Format::JsonLines),
            ("--hdr-log", &args.hdr_log, Format::HdrLog),
            ("--raw-log", &args.raw_log, Format::RawLog),
        ];
        let mut streams = Vec::new();
        for (flag, path, format) in named {
            if let Some(path) = path {
                streams.push(Stream {
                    file: Deferred::prepare(flag, path)?,
                    format,
                    state: Ok(()),
                });
            }
        }
        Ok(Self(streams))
    }

    /// Call it once the run is sure to start. Returns the raw log.
    pub fn start(&mut self, args: &ClientArgs) -> Result<Option<Box<dyn Write + Send>>> {
        let mut raw_log: Option<Box<dyn Write + Send>> = None;
        for Stream { file, format, .. } in &mut self.0 {
            let action = format!("write {:?}", file.path);
            file.start().doing(&action)?;
            match format {
                Format::Csv(table) => {
                    *table = Some(Box::new(
                        Table::new(file.clone(), &args.percentiles).doing(&action)?,
                    ));
                }
                Format::RawLog => raw_log = Some(Box::new(file.clone())),
                Format::JsonLines | Format::HdrLog => {}
            }
        }
        Ok(raw_log)
    }

    /// Ends the CSV file, for a last run that only repeats one of its rows.
    pub fn close_table(&mut self) {
        for stream in &mut self.0 {
            if let Format::Csv(table) = &mut stream.format {
                *table = None;
            }
        }
    }

    /// Returns false once a stream has failed.
    fn write(
        &mut self,
        figures: &Figures,
        write: impl Fn(&mut Format, &mut Deferred) -> io::Result<()>,
    ) -> bool {
        for stream in &mut self.0 {
            // A file gives up its earlier contents only once something has been sent.
            if stream.state.is_ok() && figures.counts.sent > 0 {
                stream.state = stream.file.replace();
            }
            if stream.state.is_ok() {
                stream.state = write(&mut stream.format, &mut stream.file);
            }
        }
        self.0.iter().all(|stream| stream.state.is_ok())
    }

    /// Returns false once a stream has failed.
    pub fn write_interval(&mut self, interval: &Interval, samples: &Samples<'_>) -> bool {
        self.write(&interval.figures, |format, file| match format {
            Format::Csv(Some(table)) => table.interval(interval),
            Format::JsonLines => write_line(file, &Document::Interval(Box::new(interval.clone()))),
            Format::HdrLog => interval_log::append(file, interval, samples),
            Format::Csv(None) | Format::RawLog => Ok(()),
        })
    }

    /// Returns false once a stream has failed.
    pub fn write_run(&mut self, run: &Run) -> bool {
        self.write(&run.figures, |format, file| match format {
            Format::Csv(Some(table)) => table.total(run),
            Format::JsonLines => write_line(file, &Document::Run(Box::new(run.clone()))),
            Format::HdrLog => file.flush(),
            Format::Csv(None) | Format::RawLog => Ok(()),
        })
    }

    pub fn finish(self) -> Result<()> {
        for Stream { file, state, .. } in self.0 {
            unless_pipe_closed(state).doing(format_args!("write {:?}", file.path))?;
            file.say_if_kept();
        }
        Ok(())
    }
}
