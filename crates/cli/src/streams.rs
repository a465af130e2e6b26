//! The files that grow while a run goes on: CSV, JSON lines and the HdrHistogram log.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use shortwire_measure::client::Samples;
use shortwire_measure::{Context, Result, interval_log};
use shortwire_model::Document;
use shortwire_model::run::{Interval, Run};
use shortwire_report::csv::Table;

use crate::args::ClientArgs;
use crate::output::{is_stdout, unless_pipe_closed, unwritable};

type Sink = Box<dyn Write + Send>;

enum Format {
    Csv(Box<Table<Sink>>),
    JsonLines(Sink),
    HdrLog(Sink),
}

fn write_line(sink: &mut Sink, document: &Document) -> io::Result<()> {
    sink.write_all((serde_json::to_string(document)? + "\n").as_bytes())
}

struct Stream {
    path: PathBuf,
    format: Format,
    /// Nothing more is written after a failure.
    state: io::Result<()>,
}

pub struct Streams {
    all: Vec<Stream>,
    use_stdout: bool,
}

fn create(path: &Path) -> Result<Sink> {
    Ok(match is_stdout(path) {
        true => Box::new(io::stdout()),
        false => Box::new(File::create(path).map_err(|cause| unwritable(path, &cause))?),
    })
}

impl Streams {
    pub fn new(args: &ClientArgs) -> Self {
        let paths = [&args.csv, &args.jsonl, &args.hdr_log, &args.raw_log];
        Self { all: Vec::new(), use_stdout: paths.into_iter().flatten().any(|path| is_stdout(path)) }
    }

    /// Replaces the files, so call it only once the run is sure to start. Returns the raw log, which the run writes itself.
    pub fn open(&mut self, args: &ClientArgs) -> Result<Option<Sink>> {
        let mut open = |path: &Option<PathBuf>, format: &dyn Fn(Sink) -> io::Result<Format>| -> Result<()> {
            let Some(path) = path else { return Ok(()) };
            self.all.push(Stream {
                path: path.clone(),
                format: format(create(path)?).doing(format_args!("write {path:?}"))?,
                state: Ok(()),
            });
            Ok(())
        };
        open(&args.csv, &|sink| Ok(Format::Csv(Box::new(Table::new(sink, &args.percentiles)?))))?;
        open(&args.jsonl, &|sink| Ok(Format::JsonLines(sink)))?;
        open(&args.hdr_log, &|sink| Ok(Format::HdrLog(sink)))?;
        args.raw_log.as_deref().map(create).transpose()
    }

    pub fn use_stdout(&self) -> bool {
        self.use_stdout
    }

    /// Ends the CSV file, for a last run that only repeats one of its rows.
    pub fn close_table(&mut self) {
        self.all.retain(|stream| !matches!(stream.format, Format::Csv(_)) || stream.state.is_err());
    }

    /// Returns false once a stream has failed.
    fn write(&mut self, write: impl Fn(&mut Format) -> io::Result<()>) -> bool {
        for stream in self.all.iter_mut().filter(|stream| stream.state.is_ok()) {
            stream.state = write(&mut stream.format);
        }
        self.all.iter().all(|stream| stream.state.is_ok())
    }

    /// Returns false once a stream has failed.
    pub fn interval(&mut self, interval: &Interval, samples: &Samples<'_>) -> bool {
        self.write(|format| match format {
            Format::Csv(table) => table.interval(interval),
            Format::JsonLines(sink) => write_line(sink, &Document::Interval(Box::new(interval.clone()))),
            Format::HdrLog(sink) => interval_log::append(sink, interval, samples),
        })
    }

    /// Returns false once a stream has failed.
    pub fn run(&mut self, run: &Run) -> bool {
        self.write(|format| match format {
            Format::Csv(table) => table.total(run),
            Format::JsonLines(sink) => write_line(sink, &Document::Run(Box::new(run.clone()))),
            Format::HdrLog(sink) => sink.flush(),
        })
    }

    pub fn finish(self) -> Result<()> {
        self.all.into_iter().try_for_each(|Stream { path, state, .. }| {
            unless_pipe_closed(state).doing(format_args!("write {path:?}"))
        })
    }
}
