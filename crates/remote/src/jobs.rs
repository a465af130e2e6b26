//! Jobs on one host. Each is plain data, so that it runs the same here and through an agent.

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{INTERFACE, SERVER_ARGS};
use shortwire_base::{Context, Error, Result};
use shortwire_host::doctor::Extras;
use shortwire_host::read::Place;
use shortwire_host::tune::{self, Journal, Prepared, Watchdog};
use shortwire_measure::nanos;
use shortwire_model::explain::Explain;
use shortwire_model::names::Transport;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::tune::{Plan, Tuning};
use shortwire_monitor::DropReasons;
use shortwire_sys::namespace::Network;
use shortwire_sys::netlink::Netlink;
use shortwire_sys::{clock, poll, stop::Stop};
use shortwire_trace::port::{self, Watch};
use shortwire_trace::{DropWatch, profile};

use crate::login;

const PROFILE_FREQUENCY: f64 = 997.0;

/// Sleeps until a moment on the monotonic clock, or until `stop` is raised.
pub fn sleep_until(deadline_ns: u64, stop: &Stop) -> Result<()> {
    while let Some(ns @ 1..) = deadline_ns.checked_sub(clock::now_ns())
        && !stop.is_raised()
    {
        poll::wait_readable([Some(stop.as_fd())], Some(ns)).doing("wait")?;
    }
    Ok(())
}

/// The index of the interface that has `ip`.
fn owner_of(netlink: &Netlink, ip: IpAddr) -> io::Result<Option<u32>> {
    let addresses = netlink.addresses()?;
    let found = addresses.into_iter().find(|(_, address)| *address == ip);
    Ok(found.map(|(index, _)| index))
}

/// The interface that has `ip`, or else the one that leads to it.
pub fn find_interface(ip: IpAddr) -> Result<String> {
    let find = || -> io::Result<String> {
        let netlink = Netlink::open()?;
        let index = match owner_of(&netlink, ip)? {
            Some(index) => index,
            None => netlink.route(ip, None)?.link_index,
        };
        Ok(netlink.link(index)?.name)
    };
    find().map_err(|cause| {
        let fix = format!("Name it with {INTERFACE}.");
        Error::cannot(format_args!("find the interface for {ip}"), &cause, &fix)
    })
}

/// The index of the interface on which `ip` is one of this host's own addresses.
fn local_link(ip: IpAddr) -> io::Result<Option<u32>> {
    let netlink = Netlink::open()?;
    if let Some(index) = owner_of(&netlink, ip)? {
        return Ok(Some(index));
    }
    // A whole prefix can be local, as 127.0.0.0/8 is.
    let route = netlink.route(ip, None);
    match route.and_then(|route| netlink.link(route.link_index)) {
        Ok(link) if link.is_loopback => Ok(Some(link.index)),
        _ => Ok(None),
    }
}

/// What a server here must listen on, to get what is sent to `target` and nothing else.
pub fn listening_host(target: IpAddr) -> Result<String> {
    let link = local_link(target).doing("list this host's addresses")?;
    if let (IpAddr::V6(ip), Some(link)) = (target, link)
        && ip.is_unicast_link_local()
    {
        return Ok(format!("{ip}%{link}"));
    }
    if target.is_multicast() || link.is_some() {
        return Ok(target.to_string());
    }
    // Behind a NAT, the requests arrive where the login did.
    let arrival =
        login::arrival_address().filter(|ip| ip.is_ipv4() == target.is_ipv4() && !ip.is_loopback());
    arrival.map(|ip| ip.to_string()).ok_or_else(|| {
        Error::failed(format!(
            "{target} is no address of this host, and SSH did not arrive on one that could stand \
             for it. Say where to listen, with {SERVER_ARGS} '--listen ADDRESS'."
        ))
    })
}

/// The part of a host to look at.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scope {
    pub pid: Option<u32>,
    pub netns: Option<String>,
    pub interface: Option<String>,
}

impl Scope {
    pub fn network(&self) -> Result<Network> {
        let (opened, name, missing) = match (self.pid, &self.netns) {
            (Some(pid), _) => (
                Network::of_process(pid),
                format!("of process {pid}"),
                "`ss -tuanp` names the process that holds a port.",
            ),
            (_, Some(name)) => (
                Network::named(name),
                format!("{name:?}"),
                "`ip netns` lists the names.",
            ),
            _ => return Network::own().doing("open our network namespace"),
        };
        opened.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => {
                Error::invalid(format!("there is no network namespace {name}. {missing}"))
            }
            _ => Error::cannot(
                format_args!("open the network namespace {name}"),
                &cause,
                "That needs root.",
            ),
        })
    }

    pub fn place(&self) -> Result<Place> {
        Ok(Place {
            network: self.network()?,
            pid: self.pid,
            interface: self.interface.clone(),
        })
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        self.place()?.snapshot()
    }
}

/// What `doctor` needs of a live host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    pub scope: Scope,
    pub duration: Duration,
    pub profiles: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sampled {
    pub snapshots: Vec<Snapshot>,
    pub extras: Extras,
    pub notes: Vec<String>,
}

impl Sampling {
    pub fn run(&self, stop: &Stop, begun: impl FnOnce()) -> Result<Sampled> {
        let place = self.scope.place()?;
        let mut drops = DropReasons::start(&place);
        let sampling_flows = drops.watch().and_then(DropWatch::sample_flows);
        // Discard the drops from while those probes were loading too.
        drops.take(&place);
        let before = place.snapshot()?;
        let deadline_ns = clock::now_ns().saturating_add(nanos(self.duration));
        begun();
        let config = profile::Config {
            pid: None,
            cpus: None,
            duration: self.duration,
            frequency: PROFILE_FREQUENCY,
        };
        let mut profile = None;
        let mut notes = Vec::new();
        if self.profiles {
            match profile::run(&config, stop, || {}) {
                Ok((profiled, _)) => profile = Some(profiled),
                Err(error) => notes.push(format!("There is no profile: {error}")),
            }
        }
        sleep_until(deadline_ns, stop)?;
        let mut extras = drops.take(&place);
        let after = place.snapshot()?;
        extras.profile = profile;
        extras.flows = Some(sampling_flows.and_then(|()| drops.watch()?.flows(&place.network)));
        Ok(Sampled {
            snapshots: vec![before, after],
            extras,
            notes,
        })
    }
}

/// `explain --port`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watching {
    pub scope: Scope,
    pub port: u16,
    pub transport: Transport,
    pub duration: Duration,
    pub timeout: Duration,
}

impl Watching {
    pub fn run(&self, stop: &Stop, begun: impl FnOnce()) -> Result<Explain> {
        let config = port::Config {
            port: self.port,
            transport: self.transport,
            network: self.scope.network()?,
            duration: self.duration,
            timeout: self.timeout,
        };
        Watch::attach(config)?.run(stop, begun)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TuneAction {
    /// Only says what applying the plan would change.
    Preview(Plan),
    Apply {
        plan: Plan,
        watchdog: Option<Watchdog>,
    },
    Confirm,
    /// For an apply that confirms itself. `changed` says whether one was waiting.
    ConfirmOwn,
    Status,
    Revert {
        overrides: bool,
        forgets: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tune {
    pub state_dir: PathBuf,
    pub action: TuneAction,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tuned {
    pub preview: Plan,
    pub tuning: Tuning,
}

/// Starts this program again in a session of its own, and waits until it is there.
fn start_watchdog(folder: &Path, transaction: u64) -> io::Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command
        .args(["tune", "watch", &transaction.to_string(), "--state-dir"])
        .arg(std::path::absolute(folder)?);
    let mut child = command
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    child
        .stdout
        .take()
        .ok_or(io::ErrorKind::BrokenPipe)?
        .read_exact(&mut [0])
}

/// From here on a signal or a lost terminal must not leave the host half changed.
pub fn hold_signals() -> Result<Stop> {
    let stop = Stop::new().doing("handle signals")?;
    let handled = stop.raise_on_signals().and(stop.raise_on_quit());
    handled.doing("handle signals")?;
    Ok(stop)
}

fn with_steering(mut tuning: Tuning) -> Tuning {
    let host = Scope::default()
        .snapshot()
        .map_err(|error| error.to_string());
    match host.and_then(|host| tune::steered_groups(&host)) {
        Ok(groups) => tuning.steering = Some(groups),
        Err(why) => tuning.notes.push(format!(
            "Steering can't be shown, which needs root and BTF: {why}."
        )),
    }
    tuning
}

/// It needs no lock, and so no root. But queues come and go under it while another apply or a
/// revert is under way, so a failure is believed only once that is over.
fn preview(plan: &Plan, folder: &Path) -> Result<Plan> {
    let prepared = Prepared::new(plan).or_else(|error| {
        let lock = folder.is_dir().then(|| Journal::lock(folder));
        match lock {
            Some(Ok(_journal)) => Prepared::new(plan),
            _ => Err(error),
        }
    });
    Ok(prepared?.preview)
}

impl Tune {
    pub fn run(&self) -> Result<Tuned> {
        let folder = &self.state_dir;
        let tuning = match &self.action {
            TuneAction::Preview(plan) => {
                return Ok(Tuned {
                    preview: preview(plan, folder)?,
                    ..Tuned::default()
                });
            }
            TuneAction::Apply { plan, watchdog } => {
                let mut journal = Journal::lock_when_settled(folder)?;
                hold_signals()?;
                let arm = |id| {
                    start_watchdog(folder, id).map_err(|error| {
                        Error::failed(format!("cannot start the watchdog: {error}."))
                    })
                };
                // Checked again, since the host may have changed while we asked or waited.
                Prepared::new(plan)
                    .and_then(|prepared| prepared.apply(&mut journal, *watchdog, arm))
            }
            TuneAction::Confirm => tune::confirm(folder),
            TuneAction::ConfirmOwn => tune::confirm_own(folder).and_then(|changed| {
                Ok(Tuning {
                    changed,
                    ..tune::status(folder)?
                })
            }),
            TuneAction::Status => tune::status(folder).map(with_steering),
            TuneAction::Revert { overrides, forgets } => {
                hold_signals()?;
                tune::revert(folder, *overrides, *forgets)
            }
        };
        Ok(Tuned {
            tuning: tuning?,
            ..Tuned::default()
        })
    }
}
