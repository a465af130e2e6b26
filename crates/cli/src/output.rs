//! Where a command's document and messages go.

use std::io::{self, Write};
use std::path::Path;

use shortwire_base::{Context, Result};
use shortwire_model::Document;
use shortwire_model::checked::Checked;
use shortwire_model::text::{printable, printable_json};
use shortwire_report::text;

use crate::Status;
use crate::args::OutputArgs;
use crate::files::{Saved, is_stdout, registry, unless_pipe_closed};

/// Writes a line on stderr. Having nowhere to say it is no reason to stop.
pub fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

fn encode(document: &Document) -> Result<Vec<u8>> {
    let json = serde_json::to_string_pretty(document)
        .map_err(io::Error::from)
        .doing("encode the result")?;
    Ok((printable_json(&json) + "\n").into_bytes())
}

pub struct Output {
    quiet: bool,
    /// Set where the JSON goes to stdout, in place of the text.
    printed: Option<Saved>,
    saved: Option<Saved>,
}

impl Output {
    pub fn prepare(args: &OutputArgs) -> Result<Self> {
        let file = args.out.clone().filter(|path| !is_stdout(path));
        let stdout = Path::new("-");
        let printed = if args.json {
            Some(Saved::prepare("--json", stdout)?)
        } else if args.out.as_deref().is_some_and(is_stdout) {
            Some(Saved::prepare("--out", stdout)?)
        } else {
            None
        };
        Ok(Self {
            quiet: args.quiet,
            printed,
            saved: Saved::prepare_if_given("--out", &file)?,
        })
    }

    pub fn prints_json(&self) -> bool {
        self.printed.is_some()
    }

    pub fn progress(&self, line: &str) {
        if !self.quiet {
            say(line);
        }
    }

    /// Only saves the document, if that was asked for.
    pub fn save(&mut self, document: &Document) -> Result<()> {
        let Some(saved) = self.saved.take() else {
            return Ok(());
        };
        saved.write_result(&encode(document)?, document.measured_nothing())
    }

    fn print(self, document: &Document) -> Result<()> {
        if let Some(stdout) = self.printed {
            return stdout.write(&encode(document)?);
        }
        self.progress("");
        let summary = text::document(document);
        let printed = if registry::is_stdout_taken() {
            io::stderr().write_all(summary.as_bytes())
        } else {
            io::stdout()
                .write_all(summary.as_bytes())
                .and_then(|()| io::stdout().flush())
        };
        unless_pipe_closed(printed).doing("print the result")
    }

    /// Saves the document, prints it, and then writes its `notes` on stderr. It is printed even if
    /// it can't be saved.
    pub fn deliver(mut self, document: &Document, notes: &[String]) -> Result<()> {
        let saved = self.save(document);
        let printed = self.print(document);
        for note in notes {
            say(&format!("note: {note}"));
        }
        saved.and(printed)
    }
}

/// Names the `--fail-if` conditions that hold. Any that does wins over `status`.
pub fn apply_fail_if(conditions: &[Checked], mut status: Status) -> Status {
    for checked in conditions.iter().filter(|checked| checked.holds) {
        say(&format!(
            "failed: {}: {}",
            checked.condition, checked.explanation
        ));
        status = Status::ConditionHolds;
    }
    status
}
