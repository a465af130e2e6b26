//! `shortwire report`.

use std::path::PathBuf;

use shortwire_measure::Result;
use shortwire_model::{DOCUMENT_VERSION, Document, Report};
use shortwire_report::{csv, html, verdict};

use crate::args::{OutputArgs, ReportArgs};
use crate::output::{self, Output, Saved, is_stdout};
use crate::{Status, input};

pub fn run(args: &ReportArgs) -> Result<Status> {
    let page = args.out.clone().or_else(|| args.csv.is_none().then(|| "report.html".into()));
    let (shown, mut documents) = (OutputArgs { json: args.json, out: None, quiet: true }, Vec::new());
    for path in &args.documents {
        output::check_paths(
            &shown,
            &[("the document", &Some(path.clone())), ("--out", &page), ("--csv", &args.csv)],
        )?;
        documents.extend(input::documents(path)?);
    }
    let [page_file, table_file] =
        [&page, &args.csv].map(|path| path.as_deref().map(Saved::prepare).transpose());
    let (page_file, table_file) = (page_file?, table_file?);
    page_file.map_or(Ok(()), |file| file.write(html::page(&documents).as_bytes()))?;
    table_file.map_or(Ok(()), |file| file.write(&csv::fields(&documents)))?;
    let mut output = Output::prepare(&shown)?;
    output.stdout_is_taken = [&page, &args.csv].into_iter().flatten().any(|path| is_stdout(path));
    let name = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
    let verdicts = documents.iter().map(|document| verdict::of(document).text).collect();
    let report = Report { version: DOCUMENT_VERSION, html: name(&page), csv: name(&args.csv), verdicts };
    output.deliver(&Document::Report(Box::new(report)), &[]).map(|()| Status::Done)
}
