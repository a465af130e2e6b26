//! `shortwire compare`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use shortwire_base::{Context, Error, Result};
use shortwire_experiment::compare::experiment::Experiment;
use shortwire_experiment::compare::file::{self};
use shortwire_experiment::compare::{Comparing, Options, Rules, TrialRunner, builtin, saved};
use shortwire_experiment::topology::Topology;
use shortwire_measure::Family;
use shortwire_model::compare::Comparison;
use shortwire_model::run::Run;
use shortwire_model::{DOCUMENT_VERSION, Document, Experiments, Listed};
use shortwire_report::csv;
use shortwire_sys::text;

use crate::Status;
use crate::args::{CommandLines, CompareArgs, STATE_DIR};
use crate::files::{Saved, documents, input, registry};
use crate::output::Output;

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

fn open(path: &Path) -> Result<Experiment> {
    let name = text::from_os(path);
    if name != "-" && (!path.exists() || (path.is_dir() && builtin::find(&name).is_some())) {
        let listed = find_builtin(&name)?;
        return file::parse(&listed.toml, &listed.name, &listed.name);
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
    let experiment = file::parse(
        &toml,
        &format!("{path:?}"),
        &text::from_os(path.file_stem().unwrap_or_default()),
    )?;
    let recipes = experiment
        .variants
        .iter()
        .map(|variant| &variant.recipe)
        .chain([&experiment.base]);
    for recipe in recipes {
        for command in recipe
            .command
            .iter()
            .chain(&recipe.setup)
            .chain(&recipe.ready)
            .chain(&recipe.teardown)
        {
            registry::reads_words("a command of the experiment", &command.value)?;
        }
    }
    Ok(experiment)
}

fn run_experiment(args: &CompareArgs, output: &Output) -> Result<Comparison> {
    let experiment = open(&args.inputs[0])?;
    let rules = Rules::of(
        &experiment,
        &args.judge.overrides(),
        args.stages,
        &CommandLines,
    )?;
    let options = Options {
        state_dir: args.state_dir.clone().unwrap_or(STATE_DIR.into()),
        server_interface: args.interface.clone(),
        client_interface: args.client_interface.clone(),
        allow: args.judge.allow.clone(),
        wants_stages: args.stages,
    };
    registry::reads_journals(&options.state_dir)?;

    let host = args.far.host()?;
    let mut topology = match args.lab {
        true => Topology::lab(Family::Any)?,
        false => Topology::open(args.target.as_ref(), host.as_ref(), &[])?,
    };
    topology.lab_rate = experiment.lab_rate;
    let hosts = &mut TrialRunner::new(topology, options, crate::stop_on_signals()?);
    Comparing {
        experiment: &experiment,
        rules: &rules,
        syntax: &CommandLines,
        hosts,
    }
    .run(|line| output.progress(line))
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
    saved::compare(&variants, &args.judge.overrides())
}

pub fn run(args: &CompareArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    if args.inputs.is_empty() {
        let experiments = args.print.as_deref().map_or_else(
            || Ok(builtin::list()),
            |name| find_builtin(name).map(|listed| vec![listed]),
        )?;
        return output
            .deliver(
                &Document::Experiments(Box::new(Experiments {
                    version: DOCUMENT_VERSION,
                    experiments,
                })),
                &[],
            )
            .map(|()| Status::Done);
    }
    let table = Saved::prepare_if_given("--csv", &args.csv)?;
    let comparison = if args.inputs.len() > 1 {
        compare_saved(args)
    } else {
        run_experiment(args, &output)
    }?;
    let written = table.map_or(Ok(()), |file| {
        file.write_result(&csv::variants(&comparison), comparison.rounds == 0)
    });
    let (notes, error) = (comparison.notes.clone(), comparison.error.clone());
    output
        .deliver(&Document::Compare(Box::new(comparison)), &notes)
        .and(written)?;
    error.map_or(Ok(Status::Done), |error| Err(Error::failed(error)))
}
