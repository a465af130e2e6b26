//! `shortwire demo`: the whole loop in the lab, with the command line that repeats each part.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use clap::Parser;
use jiff::tz::TimeZone;
use shortwire_base::{Context, Error, ErrorKind, Result};
use shortwire_experiment::compare::{
    Comparing, Criteria, Overrides, TrialOptions, TrialRunner, builtin,
};
use shortwire_experiment::topology::{Far, RunSpec, Topology};
use shortwire_host::doctor::diagnose;
use shortwire_measure::Family;
use shortwire_measure::client::Hooks;
use shortwire_model::names::Goal;
use shortwire_model::run::LabKind;
use shortwire_model::{Chapter, DOCUMENT_VERSION, Demo, Document};
use shortwire_monitor::recorder::Recorder;
use shortwire_monitor::store::{self, Query};
use shortwire_protocols::Protocol;
use shortwire_remote::jobs::{Sampled, Sampling, Scope};
use shortwire_report::html;
use shortwire_sys::{clock, cpu, stop::Stop};

use crate::Status;
use crate::args::{Cli, Command, CommandLines, OutputArgs};
use crate::files::Saved;
use crate::output::Output;

const LINK: &str = "--lab --lab-rate 100M --interval 1ms";
const STALLING: &str =
    "shortwire load --lab --window 2 --count 2 --warmup 0 --server-args=--work=200ms";
const RECORDING: Duration = Duration::from_secs(3);
const ROUNDS: usize = 7;
/// Long enough for the bulk traffic to have built its queue.
const SETTLING: Duration = Duration::from_millis(700);

struct Story<'a> {
    runner: TrialRunner,
    chapters: Vec<Chapter>,
    output: &'a Output,
}

impl Story<'_> {
    fn tell(
        &mut self,
        title: &str,
        command: &str,
        make: impl FnOnce(&mut TrialRunner) -> Result<Document>,
    ) -> Result<()> {
        self.output
            .progress(&format!("{}. {title} ...", self.chapters.len() + 1));
        let document = make(&mut self.runner);
        if self.runner.stop.is_interrupted() {
            return Err(Error::interrupted("the demo was interrupted."));
        }
        self.chapters.push(Chapter {
            title: title.into(),
            command: command.into(),
            document: document?,
        });
        Ok(())
    }

    fn ping(&mut self, title: &str, flags: &str) -> Result<()> {
        let command = format!("shortwire ping {flags}");
        self.tell(title, &command, |runner| ping(runner, &command))
    }

    fn explain(&mut self, title: &str, flags: &str) -> Result<()> {
        self.tell(title, &format!("shortwire explain {flags}"), |runner| {
            let spec = parse(&format!("shortwire ping {flags}"))?;
            let (_, explained) = runner.topology.explain(&spec, false, &runner.stop)?;
            Ok(Document::Explain(Box::new(explained)))
        })
    }

    /// A built-in experiment, with those of its steps that `keeps` picks.
    fn compare(&mut self, title: &str, name: &str, keeps: impl Fn(&str) -> bool) -> Result<()> {
        let toml = builtin::find(name).map(|listed| listed.toml);
        let mut experiment = builtin::parse(name, &toml.unwrap_or_default())?;
        let all = experiment.variants.len();
        experiment
            .variants
            .retain(|variant| keeps(&variant.name.value));
        let part = if experiment.variants.len() < all {
            "  # runs more steps than are shown here"
        } else {
            ""
        };
        let overrides = Overrides {
            rounds: Some(ROUNDS),
            ..Overrides::default()
        };
        let criteria = Criteria::for_experiment(&experiment, &overrides, false, &CommandLines)?;
        let command = format!("shortwire compare {name} --lab --rounds {ROUNDS}{part}");
        self.tell(title, &command, |runner| {
            runner.topology.lab_rate = experiment.lab_rate;
            let comparing = Comparing {
                experiment: &experiment,
                criteria: &criteria,
                syntax: &CommandLines,
                testbench: runner,
            };
            let mut comparison = comparing.run(|_| {})?;
            match comparison.error.take() {
                Some(error) => Err(Error::failed(error)),
                None => Ok(Document::Compare(Box::new(comparison))),
            }
        })
    }

    /// Records the lab's server while it is slow to answer two requests.
    fn watch_a_stall(&mut self) -> Result<()> {
        let Far::Lab(lab) = &self.runner.topology.far else {
            return Ok(());
        };
        let folder = tempfile::tempdir().doing("make a folder for the recording")?;
        let port = Protocol::Native.facts().port;
        let command = format!("shortwire watch --port {port} --pid {}", lab.server_pid());
        let words = command.split(' ').map(OsStr::new);
        let Command::Watch(watch) =
            Cli::parse_from(words.chain(["--store".as_ref(), folder.path().as_os_str()])).command
        else {
            unreachable!("that is its command line");
        };
        let shown =
            format!("shortwire watch --port {port}  # on the server, and later: shortwire history");
        self.tell(
            "Record a server, and find its stall afterwards",
            &shown,
            |runner| {
                let TrialRunner { topology, stop, .. } = runner;
                let ready = topology.prepare(&parse(STALLING)?)?;
                let recorder = Recorder::start(watch.config()?)?;
                let since_ns = std::thread::scope(|scope| {
                    let recording = scope.spawn(|| recorder.run(Some(RECORDING), stop, |_| {}));
                    std::thread::sleep(RECORDING / 2);
                    let measured = topology.measure(ready, stop, Hooks::default(), |_, _| {});
                    let since_ns = recording.join().expect("the recorder doesn't panic");
                    topology.finish(&mut measured?.run);
                    since_ns
                })?;
                let query = Query {
                    store: watch.store.clone(),
                    since_ns,
                    until_ns: clock::wall_ns(),
                    port: None,
                };
                let mut history = store::history(&query)?;
                history.move_to(&TimeZone::system());
                Ok(Document::History(Box::new(history)))
            },
        )
    }

    fn find_and_fix_a_fault(&mut self) -> Result<()> {
        let faulty = format!("{LINK} --background");
        self.ping(
            "Measure a 100 Mbit/s link",
            &format!("{LINK} --duration 1s"),
        )?;

        // The host is sampled while the fault lasts, and diagnosed two chapters later.
        let mut sampled = None;
        let title = "Plant a fault: bulk traffic on that link";
        let command = format!("shortwire ping {faulty} --duration 2s");
        self.tell(title, &command, |runner| {
            let stop = runner.stop.clone();
            std::thread::scope(|scope| {
                scope.spawn(|| sampled = Some(sample_once_settled(&stop)));
                ping(runner, &command)
            })
        })?;
        self.explain("Find the stage", &format!("{faulty} --duration 1s"))?;
        let title = "Diagnose the host, as it was during the fault";
        self.tell(title, "shortwire doctor", |_| {
            doctor(sampled.transpose()?.unwrap_or_default())
        })?;
        self.ping(
            "Fix it with a priority",
            &format!("{faulty} --priority 6 --duration 1s"),
        )?;
        self.compare("Prove the fix", "head-of-queue", |_| true)
    }
}

fn sample_once_settled(stop: &Stop) -> Result<Sampled> {
    std::thread::sleep(SETTLING);
    let sampling = Sampling {
        scope: Scope::default(),
        duration: SETTLING,
        profiles: false,
    };
    sampling.run(stop, || {})
}

fn doctor(sampled: Sampled) -> Result<Document> {
    let mut snapshots = sampled.snapshots.into_iter();
    let before = snapshots.next();
    let now = snapshots.next().unwrap_or_default();
    let doctor = diagnose(before.as_ref(), &now, Goal::Throughput, sampled.extras)?;
    Ok(Document::Doctor(Box::new(doctor)))
}

/// One of the demo's own command lines.
fn parse(command: &str) -> Result<RunSpec> {
    match Cli::parse_from(command.split(' ')).command {
        Command::Ping(ping) => ping.client.spec(ping.config()?),
        Command::Load(load) => load.client.spec(load.config()?),
        _ => unreachable!("the demo's runs are pings and loads"),
    }
}

fn ping(runner: &mut TrialRunner, command: &str) -> Result<Document> {
    let mut run = runner.topology.run(&parse(command)?, &runner.stop)?.run;
    match run.error.take() {
        Some(error) => Err(Error::failed(error)),
        None => Ok(Document::Run(Box::new(run))),
    }
}

/// Returns the page's name: the first that no file of the user's has.
fn save_page(page: &str) -> Result<String> {
    let mut name = "shortwire-demo.html".to_owned();
    let mut number = 1;
    while !Saved::is_free_for_a_page(Path::new(&name)) {
        number += 1;
        name = format!("shortwire-demo-{number}.html");
    }
    Saved::prepare("the page", Path::new(&name))?.write(page.as_bytes())?;
    Ok(name)
}

pub fn run(args: &OutputArgs) -> Result<Status> {
    let output = Output::prepare(args)?;
    // Asked before the lab is entered, since its user namespace makes anyone root.
    let is_root = shortwire_sys::capability::is_root();
    let mut story = Story {
        runner: TrialRunner::new(
            Topology::enter_lab(Family::Any)?,
            TrialOptions::default(),
            crate::stop_on_signals()?,
        ),
        chapters: Vec::new(),
        output: &output,
    };
    let mut notes: Vec<String> = story.runner.topology.fallback_note().into_iter().collect();
    let lab = if notes.is_empty() {
        LabKind::Namespaces
    } else {
        LabKind::Loopback
    };
    match story.runner.topology.check_shaping() {
        Ok(()) => story.find_and_fix_a_fault()?,
        Err(error) => {
            notes.push(format!("No fault was planted: {error}"));
            story.ping("Measure", "--lab --duration 2s")?;
            story.explain("Find the stages", "--lab --duration 2s")?;
        }
    }
    // Two ends that spin on one CPU only wait for each other's time slices.
    if cpu::allowed().is_ok_and(|cpus| cpus.len() > 1) {
        // The unchanged server is this program, and nothing can be loaded into a static one.
        let accelerates = is_root && !cfg!(target_feature = "crt-static");
        let keeps = |step: &str| match step {
            "blocking" | "spinning" | "pinned" => true,
            "bypass: unchanged server" => accelerates,
            _ => is_root && step.starts_with("bypass"),
        };
        let title = if accelerates {
            "Go faster, in the last step with `shortwire accelerate`"
        } else {
            "Go faster"
        };
        story.compare(title, "latency-ladder", keeps)?;
    } else {
        notes.push(
            "Spinning was left out: it needs a CPU for each end, and this process may use only \
             one."
                .into(),
        );
    }
    if is_root {
        match story.watch_a_stall() {
            Err(error) if error.kind != ErrorKind::Interrupted => {
                notes.push(format!("Nothing was recorded: {error}"))
            }
            other => other?,
        }
    } else {
        notes.push(
            "With root, the demo adds every stage of the round trip, the datapaths that bypass \
             the kernel, `accelerate` and `watch`."
                .into(),
        );
    }
    let mut demo = Demo {
        version: DOCUMENT_VERSION,
        lab,
        chapters: story.chapters,
        report: None,
        notes,
    };
    let page = html::page(&[Document::Demo(Box::new(demo.clone()))]);
    match save_page(&page) {
        Ok(name) => demo.report = Some(name),
        Err(error) => demo.notes.push(format!("There is no report: {error}")),
    }
    let notes = demo.notes.clone();
    output.deliver(&Document::Demo(Box::new(demo)), &notes)?;
    Ok(Status::Done)
}
