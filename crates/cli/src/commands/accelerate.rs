//! `shortwire accelerate`.

use shortwire_base::{Result, require};
use shortwire_model::Document;
use shortwire_report::text;

use crate::Status;
use crate::args::{AccelerateArgs, OutputArgs};
use crate::files::is_stdout;
use crate::output::{Output, say};

pub fn run(args: &AccelerateArgs) -> Result<Status> {
    require!(
        !args.out.as_deref().is_some_and(is_stdout),
        "stdout is the program's: give --out a file."
    );
    let mut output = Output::prepare(&OutputArgs {
        out: args.out.clone(),
        ..OutputArgs::default()
    })?;
    // From here on this is the helper's process, and the program has ended.
    let finished = shortwire_accelerate::run(&args.options(), say)?;
    let document = Document::Accelerate(Box::new(finished.acceleration.clone()));
    let saved = output.save(&document);
    say("");
    text::document(&document).lines().for_each(say);
    for note in &finished.acceleration.notes {
        say(&format!("note: {note}"));
    }
    saved.map(|()| Status::Done)
}
