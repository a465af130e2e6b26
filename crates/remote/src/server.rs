//! The server's side of a run, on a far host or at the lab's far end.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use shortwire_base::Result;
use shortwire_host::doctor::{Extras, diagnose};
use shortwire_measure::{Common, serve};
use shortwire_model::doctor::Severity;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::explain::Explain;
use shortwire_model::names::{Goal, Transport};
use shortwire_model::run::{Remote, Run};
use shortwire_model::serve::Serve;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::units::Cpus;

use crate::agent::{Agent, Request};
use crate::host::Host;
use crate::jobs::{Scope, Watching};

/// Fixed, so that a firewall can let it through.
pub const SINK_PORT: u16 = 4322;
const UNTIL_INTERRUPTED: Duration = Duration::from_secs(100 * 366 * 86_400);

/// Returns the address that it listens on.
pub fn serve(agent: &mut Agent, config: serve::Config) -> Result<SocketAddr> {
    agent.ask(&Request::Serve(Box::new(config)))
}

/// Makes a server that has no address listen only for what is sent to `target`.
pub fn confine(agent: &mut Agent, config: &mut serve::Config, target: IpAddr) -> Result<()> {
    if config.listen.host.is_empty() {
        config.listen.host = listening_host(agent, target)?;
    }
    Ok(())
}

pub fn listening_host(agent: &mut Agent, target: IpAddr) -> Result<String> {
    agent.ask(&Request::ListeningHost(target.to_canonical()))
}

/// Starts a server of its own for bulk traffic, which then fills no buffer of the one that is
/// measured.
pub fn start_sink(agent: &mut Agent, host: String, port: u16, transport: Transport) -> Result<u16> {
    let config = serve::Config {
        common: Common {
            transport,
            cpus: Cpus::None,
            workers: Some(1),
            ..Common::default()
        },
        listen: Endpoint {
            host,
            port: Some(port),
        },
        ..serve::Config::default()
    };
    agent
        .ask(&Request::Sink(Box::new(config)))
        .map(|address: SocketAddr| address.port())
}

/// Stops the servers, and adds the report of the measured one to `run`.
pub fn stop_serving(agent: &mut Agent, run: &mut Run) {
    match agent.ask::<Option<Serve>>(&Request::StopServing) {
        Ok(server) => {
            for note in server.iter().flat_map(|server| &server.notes) {
                run.notes.push(format!("On the server: {note}"));
            }
            run.server = server;
        }
        Err(error) => run.error = Some(error.to_string()),
    }
}

/// What the host has counted since the snapshot `before`.
pub fn changes_since(agent: &mut Agent, before: &Snapshot) -> Result<Remote> {
    let now = agent.snapshot(Scope::default())?;
    let mut doctor = diagnose(Some(before), &now, Goal::Throughput, Extras::default())?;
    doctor
        .findings
        .retain(|finding| finding.severity > Severity::Info);
    let growth = |(name, count): (&String, &u64)| {
        let growth = count.checked_sub(*before.counters.get(name)?)?;
        (growth > 0).then(|| (name.clone(), growth))
    };
    Ok(Remote {
        destination: agent.host().unwrap_or_default().into(),
        counters: now.counters.iter().filter_map(growth).collect(),
        lost: doctor.lost,
        findings: doctor.findings,
        snapshot: Some(now),
    })
}

/// Follows the server's stages until [`stop_watching`], which must be the next thing that the agent
/// is asked.
pub fn start_watching(agent: &mut Agent, port: u16, transport: Transport) -> Result<()> {
    // The client has waited for its last reply by the time that this ends.
    let timeout = Duration::from_millis(100);
    agent.ask(&Request::Watch(Watching {
        scope: Scope::default(),
        port,
        transport,
        duration: UNTIL_INTERRUPTED,
        timeout,
    }))
}

pub fn stop_watching(agent: &mut Agent) -> Result<Explain> {
    agent.interrupt();
    agent.receive(None)
}
