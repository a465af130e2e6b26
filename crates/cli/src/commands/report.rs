//! `shortwire report`.

use std::path::{Path, PathBuf};

use shortwire_base::{Context, Error, Result};
use shortwire_model::{DOCUMENT_VERSION, Document, Report};
use shortwire_report::{csv, html, verdict};
use shortwire_sys::text;

use crate::Status;
use crate::args::{OutputArgs, ReportArgs};
use crate::files::{Saved, documents};
use crate::output::Output;

const USUAL_PAGE: &str = "report.html";

fn page_path(args: &ReportArgs) -> Result<Option<PathBuf>> {
    if args.out.is_some() || args.csv.is_some() {
        return Ok(args.out.clone());
    }
    if !Saved::is_free_for_a_page(Path::new(USUAL_PAGE)) {
        return Err(Error::invalid(format!(
            "there is a {USUAL_PAGE} here that shortwire didn't write. Name the page with --out."
        )));
    }
    Ok(Some(USUAL_PAGE.into()))
}

pub fn run(args: &ReportArgs) -> Result<Status> {
    let output = Output::prepare(&OutputArgs {
        json: args.json,
        out: None,
        quiet: true,
    })?;
    let page = page_path(args)?;
    let page_file = Saved::prepare_if_given("--out", &page)?;
    let table_file = Saved::prepare_if_given("--csv", &args.csv)?;
    let mut documents = Vec::new();
    for path in &args.documents {
        documents.extend(documents::results("the document", path)?);
    }

    if let Some(file) = page_file {
        file.write(html::page(&documents).as_bytes())?;
    }
    if let Some(file) = table_file {
        file.write(&csv::fields(&documents).doing("make the table")?)?;
    }
    let report = Report {
        version: DOCUMENT_VERSION,
        html: page.map(text::from_os),
        csv: args.csv.as_ref().map(text::from_os),
        verdicts: documents
            .iter()
            .map(|document| verdict::of(document).text)
            .collect(),
    };
    output.deliver(&Document::Report(Box::new(report)), &[])?;
    Ok(Status::Done)
}
