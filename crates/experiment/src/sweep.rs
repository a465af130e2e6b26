//! `ping --sizes`: one run for each size.

use shortwire_base::Result;
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::condition::Condition;
use shortwire_model::run::{Ending, Run};
use shortwire_model::sweep::Sweep;
use shortwire_sys::stop::Stop;

use crate::topology::{RunSpec, Topology};

fn at_size(size: usize, error: impl std::fmt::Display) -> String {
    format!("at {size} bytes: {error}")
}

/// Goes through `runs`, each with its size, until one fails. `report` is told of each, and says
/// whether to go on.
pub fn run(
    topology: &mut Topology,
    runs: &[(usize, RunSpec)],
    conditions: &[Condition],
    stop: &Stop,
    mut report: impl FnMut(&Run) -> bool,
) -> Result<Sweep> {
    let mut sweep = Sweep {
        version: DOCUMENT_VERSION,
        ..Sweep::default()
    };
    for (size, spec) in runs {
        let mut outcome = match topology.run(spec, stop) {
            Ok(outcome) => outcome,
            Err(error) if sweep.runs.is_empty() => return Err(error),
            Err(error) => {
                sweep.error = Some(at_size(*size, error));
                break;
            }
        };
        outcome.check(conditions);
        let run = outcome.run;
        let goes_on = report(&run) && run.ended == Ending::Completed && run.error.is_none();
        sweep.error = run.error.as_ref().map(|error| at_size(*size, error));
        for note in &run.notes {
            if !sweep.notes.contains(note) {
                sweep.notes.push(note.clone());
            }
        }
        sweep.runs.push(run);
        if !goes_on {
            break;
        }
    }
    Ok(sweep)
}
