//! `shortwire tune` and `shortwire steer`.

use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use shortwire_host::read::{self, Place};
use shortwire_host::tune::{self, Journal, Prepared, Request, Steering};
use shortwire_measure::{Context, Error, Result};
use shortwire_model::names::Transport;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::tune::{Plan, Tuning};
use shortwire_model::{DOCUMENT_VERSION, Document};
use shortwire_report::text;
use shortwire_sys::namespace::Network;

use super::host::failure;
use crate::Status;
use crate::args::tune::{Action, ApplyArgs, ExportArgs, Format, PlanArgs, SteerArgs, TuneArgs};
use crate::args::{OutputArgs, not_zero};
use crate::output::{self, Output, Saved, say};

fn snapshot(from: Option<&Path>, interface: Option<&str>) -> Result<Snapshot> {
    let network = Network::own().doing("open our network namespace")?;
    let live = || Place { network, pid: None, interface: interface.map(Into::into) }.snapshot();
    from.map_or_else(live, |path| read::open(path, interface)).map_err(failure)
}

fn open_plan(path: &Path) -> Result<Plan> {
    read::document(path, "plan", "`shortwire tune plan --out FILE`").map_err(failure)
}

fn export(args: &ExportArgs, folder: &Path) -> Result<Status> {
    let (plan, absolute) =
        (open_plan(&args.plan)?, |path: &Path| std::path::absolute(path).doing("find the current folder"));
    let text = match (args.format, args.from.as_deref()) {
        (Format::Shell, from) => tune::shell_script(&plan, &snapshot(from, plan.interface.as_deref())?),
        (Format::Systemd, Some(_)) => {
            return Err(Error::invalid(
                "--from is for --format shell: a unit looks at its host when it runs.",
            ));
        }
        (Format::Systemd, None) => tune::systemd_unit(
            &plan,
            &absolute(&args.plan)?,
            &std::env::current_exe().doing("find this program")?,
            &absolute(folder)?,
        ),
    };
    Saved::prepare(Path::new("-"))?.write(text.map_err(failure)?.as_bytes()).map(|()| Status::Done)
}

pub fn steer(args: &SteerArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    let host =
        Place { network: args.place.network()?, pid: None, interface: None }.snapshot().map_err(failure)?;
    let transport = if args.tcp { Transport::Tcp } else { Transport::Udp };
    let steering = Steering { port: args.port, transport, pins: args.pin, state_dir: &args.state_dir };
    let steered = if args.undo { steering.undo(&host) } else { steering.steer(&host) }.map_err(failure)?;
    let notes = steered.notes.clone();
    output.deliver(&Document::Steer(Box::new(steered)), &notes).map(|()| Status::Done)
}

fn plan(args: &PlanArgs) -> Result<Status> {
    output::check_paths(&args.output, &[("--from", &args.from)])?;
    let output = Output::prepare(&args.output)?;
    let snapshot = snapshot(args.from.as_deref(), Some(&args.interface))?;
    let request = Request {
        interface: args.interface.clone(),
        goal: args.goal,
        cpus: args.cpus.clone(),
        port: args.port,
        is_host_wide: args.host_wide,
        allow: args.allow.clone(),
    };
    let plan = tune::plan(&snapshot, &request).map_err(failure)?;
    let notes = plan.notes.clone();
    output.deliver(&Document::Plan(Box::new(plan)), &notes).map(|()| Status::Done)
}

fn ask(preview: &Plan) -> Result<()> {
    text::document(&Document::Plan(Box::new(preview.clone()))).lines().for_each(say);
    preview.notes.iter().for_each(|note| say(&format!("note: {note}")));
    if !io::stdin().is_terminal() {
        return Err(Error::invalid(
            "there is no terminal to ask on, so nothing is changed. Add --yes to apply this.",
        ));
    }
    say("Apply this? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).doing("read the answer")?;
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        Ok(())
    } else {
        Err(Error::failed("nothing is changed."))
    }
}

/// Starts this program again in a session of its own, and waits until it is there.
fn start_watchdog(folder: &Path, transaction: u64) -> io::Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command
        .args(["tune", "watch", &transaction.to_string(), "--state-dir"])
        .arg(std::path::absolute(folder)?);
    let mut child =
        command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?.read_exact(&mut [0])
}

/// From here on a signal or a lost terminal must not leave the host half changed.
fn hold_signals() -> Result<()> {
    super::stop_on_signals()?.raise_on_terminal_signals().doing("handle signals")
}

fn apply(args: &ApplyArgs, folder: &Path) -> Result<Tuning> {
    let revert_after = args.revert_after.map(|after| not_zero(after, "--revert-after")).transpose()?;
    let mut plan = match &args.plan {
        Some(path) => open_plan(path)?,
        None => Plan {
            version: DOCUMENT_VERSION,
            interface: args.interface.clone(),
            changes: args.set.clone(),
            ..Plan::default()
        },
    };
    plan.allow.extend(&args.allow);
    let preview = Prepared::new(&plan).map_err(failure)?.preview;
    if !args.yes && !preview.changes.is_empty() {
        ask(&preview)?;
    }
    let mut journal = Journal::lock(folder).map_err(failure)?;
    hold_signals()?;
    let arm = |id| {
        start_watchdog(folder, id)
            .map_err(|error| shortwire_host::Error::Failed(format!("cannot start the watchdog: {error}.")))
    };
    // Checked again, since the host may have changed while we asked or waited.
    Prepared::new(&plan).and_then(|prepared| prepared.apply(&mut journal, revert_after, arm)).map_err(failure)
}

fn report(args: &OutputArgs, act: impl FnOnce() -> Result<Tuning>) -> Result<Status> {
    let (output, tuning) = (Output::prepare(args)?, act()?);
    let (notes, error) = (tuning.notes.clone(), tuning.error.clone());
    output.deliver(&Document::Tuning(Box::new(tuning)), &notes)?;
    error.map_or(Ok(Status::Done), |error| Err(Error::failed(error)))
}

pub fn run(args: &TuneArgs) -> Result<Status> {
    let folder = &args.state_dir;
    match &args.action {
        Action::Plan(args) => plan(args),
        Action::Export(args) => export(args, folder),
        Action::Apply(args) => {
            output::check_paths(&args.output, &[("the plan", &args.plan)])?;
            report(&args.output, || apply(args, folder))
        }
        Action::Confirm(output) => report(output, || tune::confirm(folder).map_err(failure)),
        Action::Status(output) => report(output, || tune::status(folder).map_err(failure)),
        Action::Revert(args) => report(&args.output, || {
            hold_signals().and_then(|()| tune::revert(folder, args.force, args.forget).map_err(failure))
        }),
        Action::Watch { transaction } => {
            shortwire_sys::stop::leave_session().doing("leave the terminal's session")?;
            hold_signals()?;
            let _ = io::Write::write_all(&mut io::stdout(), b"\n");
            tune::watch(folder, *transaction).map_err(failure).map(|()| Status::Done)
        }
    }
}
