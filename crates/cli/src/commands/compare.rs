//! `shortwire compare`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use shortwire_base::{Context, Error, Result};
use shortwire_experiment::compare::experiment::Experiment;
use shortwire_experiment::compare::file;
use shortwire_experiment::compare::{
    Comparing, Criteria, TrialOptions, TrialRunner, builtin, saved,
};
use shortwire_experiment::topology::Topology;
use shortwire_measure::Family;
use shortwire_model::checked::Checked;
use shortwire_model::compare::Comparison;
use shortwire_model::condition::Metric;
use shortwire_model::run::Run;
use shortwire_model::{DOCUMENT_VERSION, Document, Experiments, Listed};
use shortwire_report::csv;
use shortwire_sys::text;

use crate::Status;
use crate::args::{CommandLines, CompareArgs, STATE_DIR};
use crate::files::{Saved, documents, input, registry};
use crate::output::{Output, apply_fail_if};

fn find_builtin(name: &str) -> Result<Listed> {
    builtin::find(name).ok_or_else(|| {
        let names: Vec<String> = builtin::list()
            .into_iter()
            .map(|listed| listed.name)
            .collect();
        Error::invalid(format!(
            "there is no file or built-in experiment {name:?}. The built-in ones are {}.",
            names.join(", ")
        ))
    })
}

/// `path` is a file, `-` for stdin, or the name of a built-in experiment.
fn read_experiment(path: &Path) -> Result<Experiment> {
    let name = text::from_os(path);
    let is_builtin = !path.exists() || (path.is_dir() && builtin::find(&name).is_some());
    if name != "-" && is_builtin {
        let listed = find_builtin(&name)?;
        return builtin::parse(&listed.name, &listed.toml);
    }
    let one_saved_run = || {
        Error::invalid(format!(
            "to compare saved runs, give two or more: {path:?} is one. `shortwire report` shows a \
             single result."
        ))
    };
    if path.is_dir() {
        return Err(one_saved_run());
    }
    let toml = input::text("the experiment", path, file::MAX_BYTES as u64)?;
    if toml.trim_start().starts_with('{') {
        return Err(one_saved_run());
    }
    let default_name = text::from_os(path.file_stem().unwrap_or_default());
    let experiment = file::parse(&toml, &format!("{path:?}"), &default_name)?;
    let recipes = experiment.variants.iter().map(|variant| &variant.recipe);
    for recipe in recipes.chain([&experiment.base]) {
        for command in recipe.shell_commands() {
            registry::protect_files_named_in("a command of the experiment", &command.value)?;
        }
    }
    Ok(experiment)
}

/// `names` start with the baseline's.
fn check_gates<'a>(
    args: &CompareArgs,
    metric: &Metric,
    names: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let names: Vec<&str> = names.skip(1).collect();
    for gate in &args.fail_if {
        gate.check_fits(metric, &names)
            .map_err(|problem| Error::invalid(format!("--fail-if {problem}.")))?;
    }
    Ok(())
}

fn run_experiment(args: &CompareArgs, output: &Output) -> Result<Comparison> {
    let experiment = read_experiment(&args.inputs[0])?;
    let overrides = args.judge.overrides();
    let criteria = Criteria::for_experiment(&experiment, &overrides, args.stages, &CommandLines)?;
    let names = experiment
        .variants
        .iter()
        .map(|variant| variant.name.value.as_str());
    check_gates(args, &criteria.metric, names)?;
    let options = TrialOptions {
        state_dir: args.state_dir.clone().unwrap_or(STATE_DIR.into()),
        server_interface: args.interface.clone(),
        client_interface: args.client_interface.clone(),
        allow: args.judge.allow.clone(),
        wants_stages: args.stages,
    };
    registry::protect_journals(&options.state_dir)?;

    let host = args.far.host()?;
    let mut topology = if args.lab {
        Topology::enter_lab(Family::Any)?
    } else {
        Topology::open(args.target.as_ref(), host.as_ref(), &[])?
    };
    topology.lab_rate = experiment.lab_rate;
    let mut runner = TrialRunner::new(topology, options, crate::stop_on_signals()?);
    let comparing = Comparing {
        experiment: &experiment,
        criteria: &criteria,
        syntax: &CommandLines,
        testbench: &mut runner,
    };
    comparing.run(|line| output.progress(line))
}

/// The file itself, or the results in a folder.
fn result_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let listed = path
        .read_dir()
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed.doing(format_args!("list {path:?}"))?;
    let is_json = |ending: &OsStr| {
        ending.eq_ignore_ascii_case("json") || ending.eq_ignore_ascii_case("jsonl")
    };
    files.retain(|file| file.extension().is_some_and(is_json));
    files.sort();
    Ok(files)
}

fn runs_in(file: &Path) -> Result<Vec<Run>> {
    let as_run = |document: Document| match document {
        Document::Run(run) => Ok(*run),
        other => Err(Error::invalid(format!(
            "{file:?} is a result of kind {:?}. Only those of ping and load can be compared.",
            other.kind()
        ))),
    };
    documents::results("the input", file)?
        .into_iter()
        .map(as_run)
        .collect()
}

fn compare_saved(args: &CompareArgs) -> Result<Comparison> {
    let has_place = args.lab
        || args.target.is_some()
        || args.far.is_given()
        || args.interface.is_some()
        || args.client_interface.is_some()
        || args.state_dir.is_some();
    args.far.refuse_if_unused()?;
    if has_place || args.stages || args.judge.rounds.is_some() || !args.judge.allow.is_empty() {
        return Err(Error::invalid(
            "several files are saved runs, for which nothing is run. Give one experiment, or only \
             --metric, --better and --margin.",
        ));
    }
    let mut variants = Vec::new();
    for path in &args.inputs {
        let name = text::from_os(path);
        let files = result_files(path)?
            .iter()
            .map(|file| runs_in(file))
            .collect::<Result<_>>()?;
        let runs = saved::repeats(&name, files)?;
        variants.push((name, runs));
    }
    let comparison = saved::compare(&variants, &args.judge.overrides())?;
    let names = variants.iter().map(|(name, _)| name.as_str());
    check_gates(args, &Metric::named(&comparison.metric), names)?;
    Ok(comparison)
}

/// `--list` and `--print`.
fn show_builtin(args: &CompareArgs, output: Output) -> Result<Status> {
    let experiments = match &args.print {
        Some(name) => vec![find_builtin(name)?],
        None => builtin::list(),
    };
    let listing = Experiments {
        version: DOCUMENT_VERSION,
        experiments,
    };
    output.deliver(&Document::Experiments(Box::new(listing)), &[])?;
    Ok(Status::Done)
}

pub fn run(args: &CompareArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    if args.inputs.is_empty() {
        return show_builtin(args, output);
    }
    let csv_file = Saved::prepare_if_given("--csv", &args.csv)?;
    let mut comparison = if args.inputs.len() > 1 {
        compare_saved(args)?
    } else {
        run_experiment(args, &output)?
    };
    let conditions: Vec<Checked> = args
        .fail_if
        .iter()
        .flat_map(|gate| gate.check(&comparison))
        .collect();
    comparison.conditions = conditions.clone();
    // The result is delivered even if the CSV file can't be written.
    let csv_written = match csv_file {
        Some(file) => file.write_result(&csv::variants(&comparison), comparison.rounds == 0),
        None => Ok(()),
    };
    let notes = comparison.notes.clone();
    let error = comparison.error.clone();
    output.deliver(&Document::Compare(Box::new(comparison)), &notes)?;
    csv_written?;
    Ok(apply_fail_if(&conditions, Status::done_unless(error)?))
}
