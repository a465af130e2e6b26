//! `shortwire tune prove`.

use shortwire_base::Result;
use shortwire_experiment::compare::experiment::Written;
use shortwire_experiment::compare::{TrialOptions, TrialRunner};
use shortwire_experiment::prove::Proving;
use shortwire_experiment::topology::Topology;
use shortwire_model::Document;

use crate::Status;
use crate::args::tune::TuneArgs;
use crate::args::{CommandLines, ProveArgs};
use crate::files::{documents, registry};
use crate::output::Output;

pub fn run(tune: &TuneArgs, args: &ProveArgs) -> Result<Status> {
    let mut plan = documents::plan(&args.plan)?;
    let output = Output::prepare(&args.output)?;
    registry::protect_files_named_in("--workload", &args.workload)?;
    registry::protect_journals(&tune.state_dir)?;
    plan.allow.extend(&args.judge.allow);
    let options = TrialOptions {
        state_dir: tune.state_dir.clone(),
        server_interface: plan.interface.clone(),
        client_interface: plan.interface.clone(),
        allow: plan.allow.clone(),
        wants_stages: false,
    };
    let workload = Written {
        value: args.workload.clone(),
        place: "--workload".into(),
    };
    let proving = Proving::new(plan, workload, &args.judge.overrides(), &CommandLines)?;

    let topology = Topology::open(None, tune.far.host()?.as_ref(), &[])?;
    let runner = TrialRunner::new(topology, options, crate::stop_on_signals()?);
    let proven = proving.run(runner, &|line| output.progress(line))?;
    let notes = proven.notes.clone();
    output.deliver(&Document::Plan(Box::new(proven)), &notes)?;
    Ok(Status::Done)
}
