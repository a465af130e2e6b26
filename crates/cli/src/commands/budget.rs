//! `shortwire budget`.

use shortwire_base::Result;
use shortwire_experiment::budget::measure;
use shortwire_experiment::topology::Topology;
use shortwire_measure::Family;
use shortwire_model::Document;
use shortwire_trace::budget::calculate;

use crate::Status;
use crate::args::BudgetArgs;
use crate::output::Output;

pub fn run(args: &BudgetArgs) -> Result<Status> {
    let mut budget = calculate(args.link, args.size())?;
    let output = Output::prepare(&args.output)?;
    if args.measure {
        let mut lab = Topology::enter_lab(if args.ipv6 { Family::V6 } else { Family::Any })?;
        let stop = crate::stop_on_signals()?;
        measure(&mut budget, &mut lab, &stop, |line| output.progress(line))?;
    }
    let notes = budget.notes.clone();
    output.deliver(&Document::Budget(Box::new(budget)), &notes)?;
    Ok(Status::Done)
}
