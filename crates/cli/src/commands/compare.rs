//! `shortwire compare`.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use shortwire_experiment::compare::file::{self, Experiment};
use shortwire_experiment::compare::{builtin, saved};
use shortwire_measure::{Context, Error, Family, Result};
use shortwire_model::compare::Comparison;
use shortwire_model::run::Run;
use shortwire_model::{DOCUMENT_VERSION, Document, Experiments, Listed};
use shortwire_report::csv;
use shortwire_sys::text;

use crate::Status;
use crate::arena::experiment::{self, Rules};
use crate::arena::{Arena, usual_metric};
use crate::args::{CompareArgs, STATE_DIR};
use crate::files::{Saved, documents, input, registry};
use crate::output::Output;
use crate::stage::Stage;

fn find_builtin(name: &str) -> Result<Listed> {
    builtin::find(name).ok_or_else(|| {
        let names: Vec<String> = builtin::list().into_iter().map(|listed| listed.name).collect();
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
            "to compare saved runs, give two or more: {path:?} is one. `shortwire report` shows a single result."
        ))
    };
    if path.is_dir() {
        return Err(one_saved_run());
    }
    let toml = input::text("the experiment", path, file::MAX_BYTES as u64)?;
    if toml.trim_start().starts_with('{') {
        return Err(one_saved_run());
    }
    let experiment =
        file::parse(&toml, &format!("{path:?}"), &text::from_os(path.file_stem().unwrap_or_default()))?;
    let recipes = experiment.variants.iter().map(|variant| &variant.recipe).chain([&experiment.base]);
    for recipe in recipes {
        for command in recipe.command.iter().chain(&recipe.setup).chain(&recipe.ready).chain(&recipe.teardown)
        {
            registry::reads_words("a command of the experiment", &command.value)?;
        }
    }
    Ok(experiment)
}

fn run_experiment(args: &CompareArgs, output: &Output) -> Result<Comparison> {
    let experiment = open(&args.inputs[0])?;
    let rules = experiment::check(&experiment, &args.judge, args.stages)?;
    let stage = if args.lab {
        args.ssh.refuse_if_unused().and_then(|()| Stage::lab(Family::Any))
    } else {
        Stage::open(args.target.as_ref(), &args.ssh, &[])
    };
    let mut arena = Arena::new(stage?, args.state_dir.clone().unwrap_or(STATE_DIR.into()))?;
    if !args.lab {
        arena.interfaces = [args.interface.clone(), args.client_interface.clone()];
    }
    (arena.allow, arena.wants_stages) = (args.judge.allow.clone(), args.stages);
    arena.run(&experiment, &rules, |line| output.progress(line))
}

fn saved_runs(path: &PathBuf) -> Result<(String, Vec<Run>)> {
    let mut files = vec![path.clone()];
    if path.is_dir() {
        files = path
            .read_dir()
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .doing(format_args!("list {path:?}"))?;
        files.retain(|file| {
            file.extension().is_some_and(|ending| {
                ["json", "jsonl"].iter().any(|known| ending.eq_ignore_ascii_case(known))
            })
        });
        files.sort();
    }
    let mut runs = Vec::new();
    for file in &files {
        let mut found = Vec::new();
        for document in documents::results("the input", file)? {
            let kind = document.kind();
            found.push(match document {
                Document::Run(run) => *run,
                _ => {
                    return Err(Error::invalid(format!(
                        "{file:?} is a result of kind {kind:?}. Only those of ping and load can be compared."
                    )));
                }
            });
        }
        // A search's JSON lines hold its trials before its result.
        if found.iter().any(|run| run.search.is_some()) {
            found.retain(|run| run.search.is_some());
        }
        runs.append(&mut found);
    }
    let Some(first) = runs.first() else {
        return Err(Error::invalid(format!("{path:?} holds no .json file.")));
    };
    let load = |run: &Run| (run.setup.size_bytes, run.search.is_none().then_some(run.setup.rate_per_s));
    if runs.iter().any(|run| load(run) != load(first)) {
        return Err(Error::invalid(format!(
            "the runs in {path:?} differ in size or rate, so they are no repeats. Give each kind a file or folder of its own."
        )));
    }
    Ok((text::from_os(path), runs))
}

fn compare_saved(args: &CompareArgs) -> Result<Comparison> {
    let has_place = args.lab
        || args.target.is_some()
        || args.ssh.ssh.is_some()
        || args.interface.is_some()
        || args.client_interface.is_some()
        || args.state_dir.is_some();
    args.ssh.refuse_if_unused()?;
    if has_place || args.stages || args.judge.rounds.is_some() || !args.judge.allow.is_empty() {
        return Err(Error::invalid(
            "several files are saved runs, for which nothing is run. Give one experiment, or only --metric, --better and --margin.",
        ));
    }
    let groups: Vec<(String, Vec<Run>)> = args.inputs.iter().map(saved_runs).collect::<Result<_>>()?;
    let first = &groups[0].1[0];
    let usual = usual_metric(
        first.search.is_some(),
        first.command == "ping",
        first.setup.rate_per_s.is_some(),
        first.setup.one_way,
    );
    let metric = args
        .judge
        .metric
        .as_deref()
        .unwrap_or(usual)
        .parse()
        .map_err(|error| Error::invalid(format!("--metric: {error}.")))?;
    let mut rules = Rules::new(metric, &args.judge, &Experiment::default())?;
    rules.judge.is_paired = false;
    let columns: Vec<_> =
        groups.iter().map(|(name, runs)| saved::column(name, runs, &rules.metric)).collect();
    let is_stored = |run: &Run| {
        serde_json::to_value(run)
            .is_ok_and(|run| rules.metric.read(&run) != shortwire_model::condition::Reading::Missing)
    };
    if let Some((name, _)) =
        groups.iter().find(|(_, runs)| !runs.iter().any(|run| is_stored(run) || run.error.is_some()))
    {
        return Err(Error::invalid(format!(
            "{name:?} doesn't have {}. Choose another --metric.",
            rules.metric.name()
        )));
    }
    let mut document = rules.document("saved runs", &columns, SystemTime::now());
    document.notes.splice(0..0, saved::warnings(&groups));
    Ok(Comparison { rounds_planned: document.rounds, ..document })
}

pub fn run(args: &CompareArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    if args.inputs.is_empty() {
        let experiments = args
            .print
            .as_deref()
            .map_or_else(|| Ok(builtin::list()), |name| find_builtin(name).map(|listed| vec![listed]))?;
        return output
            .deliver(
                &Document::Experiments(Box::new(Experiments { version: DOCUMENT_VERSION, experiments })),
                &[],
            )
            .map(|()| Status::Done);
    }
    let table = Saved::prepare_if_given("--csv", &args.csv)?;
    let comparison = if args.inputs.len() > 1 { compare_saved(args) } else { run_experiment(args, &output) }?;
    let written =
        table.map_or(Ok(()), |file| file.write_result(&csv::variants(&comparison), comparison.rounds == 0));
    let (notes, error) = (comparison.notes.clone(), comparison.error.clone());
    output.deliver(&Document::Compare(Box::new(comparison)), &notes).and(written)?;
    error.map_or(Ok(Status::Done), |error| Err(Error::failed(error)))
}
