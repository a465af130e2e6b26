//! `shortwire tune` and `shortwire steer`.

use std::io::{self, IsTerminal};
use std::path::Path;

use shortwire_base::{Context, Error, Result};
use shortwire_experiment::selftest;
use shortwire_host::read;
use shortwire_host::tune::{self, Request, Steering, Watchdog};
use shortwire_measure::{Family, resolve};
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::Transport;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::tune::{Plan, Tuning};
use shortwire_model::{DOCUMENT_VERSION, Document};
use shortwire_protocols::Protocol;
use shortwire_remote::jobs::{Scope, TuneAction, hold_signals};
use shortwire_remote::launch::FarHost;
use shortwire_remote::{Here, Host, lockout};
use shortwire_report::text;

use crate::Status;
use crate::args::tune::{
    Action, ApplyArgs, ExportArgs, Format, PlanArgs, SelftestArgs, SteerArgs, TuneArgs,
};
use crate::args::{OutputArgs, not_zero};
use crate::files::{Saved, documents, is_descriptor, registry};
use crate::output::{Output, say};

/// The host to tune, and the way to reach it anew if it is not this one.
struct Place {
    host: Box<dyn Host>,
    far: Option<FarHost>,
}

impl Place {
    fn connect(far: Option<FarHost>) -> Result<Self> {
        let host: Box<dyn Host> = match &far {
            Some(far) => Box::new(far.connect()?),
            None => Box::new(Here),
        };
        Ok(Self { host, far })
    }

    fn tune(&mut self, folder: &Path, action: TuneAction) -> Result<Tuning> {
        Ok(self.host.tune(folder, action)?.tuning)
    }
}

fn snapshot(place: &mut Place, from: Option<&Path>, interface: Option<&str>) -> Result<Snapshot> {
    match from {
        Some(_) if place.far.is_some() => Err(Error::invalid("give --from or --ssh, not both.")),
        Some(path) => documents::host(path, interface),
        None => place.host.snapshot(Scope {
            interface: interface.map(Into::into),
            ..Scope::default()
        }),
    }
}

fn export(place: &mut Place, args: &ExportArgs, folder: &Path) -> Result<Status> {
    let plan = documents::plan(&args.plan)?;
    let absolute = |path: &Path| std::path::absolute(path).doing("find the current folder");
    let text = match (args.format, args.from.as_deref()) {
        (Format::Shell, from) => {
            tune::shell_script(&plan, &snapshot(place, from, plan.interface.as_deref())?)
        }
        (Format::Systemd, from) if from.is_some() || place.far.is_some() => {
            return Err(Error::invalid(
                "--from and --ssh are for --format shell: a unit looks at its host when it runs.",
            ));
        }
        (Format::Systemd, _) => {
            let is_there_at_boot = args.plan.is_file() && !is_descriptor(&args.plan);
            let file = is_there_at_boot.then(|| absolute(&args.plan)).transpose()?;
            let program = std::env::current_exe().doing("find this program")?;
            tune::systemd_unit(&plan, file.as_deref(), &program, &absolute(folder)?)
        }
    };
    Saved::prepare("the export", Path::new("-"))?
        .write(text?.as_bytes())
        .map(|()| Status::Done)
}

pub fn steer(args: &SteerArgs) -> Result<Status> {
    registry::protect_journals(&args.state_dir)?;
    let output = Output::prepare(&args.output)?;
    let host = read::Place {
        network: args.place.scope().network()?,
        pid: None,
        interface: None,
    }
    .snapshot()?;
    let transport = if args.tcp {
        Transport::Tcp
    } else {
        Transport::Udp
    };
    let steering = Steering {
        port: args.port,
        transport,
        pins: args.pin,
        replaces: args.replace,
        state_dir: &args.state_dir,
    };
    let steered = if args.undo {
        steering.undo(&host)
    } else {
        steering.steer(&host)
    }?;
    let notes = steered.notes.clone();
    output.deliver(&Document::Steer(Box::new(steered)), &notes)?;
    Ok(Status::Done)
}

fn plan(place: &mut Place, args: &PlanArgs) -> Result<Status> {
    let output = Output::prepare(&args.output)?;
    let snapshot = snapshot(place, args.from.as_deref(), Some(&args.interface))?;
    let request = Request {
        interface: args.interface.clone(),
        goal: args.goal,
        cpus: args.cpus.clone(),
        port: args.port,
        is_host_wide: args.host_wide,
        allow: args.allow.clone(),
    };
    let plan = tune::plan(&snapshot, &request)?;
    let notes = plan.notes.clone();
    output.deliver(&Document::Plan(Box::new(plan)), &notes)?;
    Ok(Status::Done)
}

fn ask(preview: &Plan) -> Result<()> {
    text::document(&Document::Plan(Box::new(preview.clone())))
        .lines()
        .for_each(say);
    for note in &preview.notes {
        say(&format!("note: {note}"));
    }
    confirm("Apply this?")
}

fn confirm(question: &str) -> Result<()> {
    if !io::stdin().is_terminal() {
        return Err(Error::invalid(
            "there is no terminal to ask on, so nothing is changed. Add --yes to go ahead.",
        ));
    }
    say(&format!("{question} [y/N]"));
    let mut answer = String::new();
    io::stdin()
        .read_line(&mut answer)
        .doing("read the answer")?;
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        Ok(())
    } else {
        Err(Error::failed("nothing is changed."))
    }
}

fn apply(place: &mut Place, args: &ApplyArgs, folder: &Path) -> Result<Tuning> {
    let revert_after = args
        .revert_after
        .map(|after| not_zero(after, "--revert-after"))
        .transpose()?;
    let mut plan = match &args.plan {
        Some(path) => documents::plan(path)?,
        None => Plan {
            version: DOCUMENT_VERSION,
            interface: args.interface.clone(),
            changes: args.set.clone(),
            ..Plan::default()
        },
    };
    plan.allow.extend(&args.allow);
    let preview = place
        .host
        .tune(folder, TuneAction::Preview(plan.clone()))?
        .preview;
    if !args.yes && !preview.changes.is_empty() {
        ask(&preview)?;
    }
    match (revert_after, &place.far) {
        (Some(after), _) => {
            let watchdog = Some(Watchdog {
                after,
                confirms_itself: false,
            });
            place.tune(folder, TuneAction::Apply { plan, watchdog })
        }
        (None, Some(far)) => lockout::apply_there(far, &mut *place.host, folder, plan),
        (None, None) => lockout::apply_here(folder, plan),
    }
}

fn selftest(args: &SelftestArgs, folder: &Path) -> Result<Status> {
    registry::protect_journals(folder)?;
    let output = Output::prepare(&args.output)?;
    let port = Protocol::Native.facts().port;
    let find =
        |target: &Endpoint| resolve(&target.host, target.port.unwrap_or(port), Family::default());
    let target = args.target.as_ref().map(find).transpose()?;
    let ask = || {
        say(&format!(
            "This changes each setting of {} in turn, and puts it back. Its link may go down many \
             times, for seconds each, so use a port that nothing depends on.",
            args.interface
        ));
        if !args.yes {
            confirm("Go ahead?")?;
        }
        hold_signals()
    };
    let request = selftest::Request {
        interface: &args.interface,
        target,
        state_dir: folder,
    };
    let test = request.run(ask, |name| say(&format!("trying {name}")))?;
    let notes = test.notes.clone();
    let error = test.error.clone();
    output.deliver(&Document::Selftest(Box::new(test)), &notes)?;
    Status::done_unless(error)
}

fn report(
    args: &OutputArgs,
    far_host: Option<&str>,
    act: impl FnOnce() -> Result<Tuning>,
) -> Result<Status> {
    let output = Output::prepare(args)?;
    let mut tuning = act()?;
    if let Some(host) = far_host
        && tuning.command != "revert"
        && !tuning.settings.is_empty()
    {
        let commands = if tuning.reverts_in_ns.is_some() {
            "`tune confirm` and `tune revert` need"
        } else {
            "`tune revert` needs"
        };
        tuning.notes.push(format!(
            "This is on {host}, so {commands} the same --ssh or --exec flags."
        ));
    }
    let notes = tuning.notes.clone();
    let error = tuning.error.clone();
    output.deliver(&Document::Tuning(Box::new(tuning)), &notes)?;
    Status::done_unless(error)
}

pub fn run(args: &TuneArgs) -> Result<Status> {
    match &args.action {
        Action::Prove(prove) => return super::prove::run(args, prove),
        Action::Selftest(_) if args.far.is_given() => {
            return Err(Error::invalid(
                "tune selftest takes no --ssh or --exec: log in to that host, and run it there.",
            ));
        }
        Action::Selftest(own) => return selftest(own, &args.state_dir),
        _ => {}
    }
    let folder = &args.state_dir;
    let place = &mut Place::connect(args.far.host()?)?;
    registry::protect_journals(folder)?;
    let far_name = place.far.as_ref().map(|far| far.name().to_owned());
    let far_host = far_name.as_deref();
    match &args.action {
        Action::Plan(args) => plan(place, args),
        Action::Prove(_) | Action::Selftest(_) => unreachable!("they have returned above"),
        Action::Export(args) => export(place, args, folder),
        Action::Apply(own) => report(&own.output, far_host, || apply(place, own, folder)),
        Action::Confirm(output) => {
            report(output, far_host, || place.tune(folder, TuneAction::Confirm))
        }
        Action::Status(output) => {
            report(output, far_host, || place.tune(folder, TuneAction::Status))
        }
        Action::Revert(args) => {
            let action = TuneAction::Revert {
                overrides: args.force,
                forgets: args.forget,
            };
            report(&args.output, far_host, || place.tune(folder, action))
        }
        Action::Watch { transaction } => {
            shortwire_sys::stop::leave_session().doing("leave the terminal's session")?;
            let stop = hold_signals()?;
            // The process that started this watchdog waits for one byte.
            let _ = io::Write::write_all(&mut io::stdout(), b"\n");
            tune::watch(folder, *transaction, &stop).map(|()| Status::Done)
        }
    }
}
