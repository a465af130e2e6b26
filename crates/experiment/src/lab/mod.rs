//! A private network on one machine: this process at one end of a veth pair, and an agent at the other.
//!
//! The namespaces have no names, so they vanish with their processes however those end.

pub(crate) mod network;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use shortwire_measure::{Context, Result, serve};
use shortwire_model::run::{self, LabKind, Run};
use shortwire_model::units::Cpus;
use shortwire_sys::{cpu, namespace};

use crate::agent::{Agent, Request, Response};
use network::{CLIENT, SERVER};

pub struct Lab {
    agent: Agent,
    server_ip: IpAddr,
    /// Why there are no namespaces, if the lab had to use loopback.
    fallback: Option<String>,
    /// The client interface's packet counters when the server started.
    packets_at_start: Option<(u64, u64)>,
}

/// The agent goes first, because a refusal can leave a process in a namespace that is of no use.
fn isolate_both() -> Result<Agent> {
    let mut agent = Agent::spawn()?;
    let in_user_namespace = agent.ask(&Request::Isolate, |response| match response {
        Response::Isolated { in_user_namespace } => Some(in_user_namespace),
        _ => None,
    })?;
    if in_user_namespace {
        namespace::join_user_of(agent.pid()).doing("join the lab's user namespace")?;
    }
    namespace::create_network().doing("create a second network namespace")?;
    Ok(agent)
}

/// The first `workers` CPUs that the process may use, so that runs in the lab are alike.
pub fn client_cpus(workers: usize) -> Result<Cpus> {
    Ok(Cpus::List(cpu::allowed().doing("read the CPU affinity")?.into_iter().take(workers).collect()))
}

/// Unless told otherwise, the lab's server has one worker, and keeps off the client's CPUs while it can.
fn place(config: &mut serve::Config, client_cpus: &[Option<usize>]) -> Result<()> {
    let common = &mut config.common;
    if !matches!(common.cpus, Cpus::List(_)) {
        common.workers.get_or_insert(1);
    }
    if common.cpus == Cpus::Auto {
        let mut cpus = cpu::allowed().doing("read the CPU affinity")?;
        cpus.sort_by_key(|&cpu| client_cpus.contains(&Some(cpu)));
        common.cpus = Cpus::List(cpus);
    }
    Ok(())
}

impl Lab {
    /// Moves this process into the lab for the rest of its life. It must not have started a thread yet.
    pub fn enter(ipv6: bool) -> Result<Self> {
        let mut agent = match isolate_both() {
            Ok(agent) => agent,
            Err(refusal) => {
                let server_ip = if ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
                return Ok(Self {
                    agent: Agent::spawn()?,
                    server_ip,
                    fallback: Some(refusal.message),
                    packets_at_start: None,
                });
            }
        };
        namespace::mount_own_sysfs().doing("mount a sysfs for the lab")?;
        agent.tell(&Request::Connect { client_pid: std::process::id(), ipv6 })?;
        CLIENT.configure(&SERVER, ipv6)?;
        CLIENT.await_link()?;
        agent.tell(&Request::AwaitLink)?;
        Ok(Self { agent, server_ip: SERVER.ip(ipv6), fallback: None, packets_at_start: None })
    }

    pub fn kind(&self) -> LabKind {
        if self.fallback.is_some() { LabKind::Loopback } else { LabKind::Namespaces }
    }

    /// Says that the lab fell back to loopback, and why, if it did.
    pub fn fallback_note(&self) -> Option<String> {
        self.fallback.as_ref().map(|cause| format!("The lab used loopback instead of a veth pair: {cause}"))
    }

    fn packets(&self) -> Option<(u64, u64)> {
        let link = self.fallback.is_none().then(|| CLIENT.link().ok())??;
        Some((link.packets_sent, link.packets_received))
    }

    /// Starts a server, and returns the address to measure.
    pub fn serve(&mut self, mut config: serve::Config, client_cpus: &[Option<usize>]) -> Result<SocketAddr> {
        place(&mut config, client_cpus)?;
        // On loopback we share the host's addresses and ports, so we take only what is ours alone.
        if config.listen.host.is_empty() || self.fallback.is_some() {
            config.listen.host = self.server_ip.to_string();
        }
        if self.fallback.is_some() {
            config.listen.port.get_or_insert(0);
        }
        let listening = self.agent.ask(&Request::Serve(Box::new(config)), |response| match response {
            Response::Listening(address) => Some(address),
            _ => None,
        })?;
        self.packets_at_start = self.packets();
        Ok((self.server_ip, listening.port()).into())
    }

    /// Stops the server, and adds its report and the lab's facts to `run`.
    pub fn finish(&mut self, run: &mut Run) {
        let packets = self.packets().zip(self.packets_at_start);
        run.lab = Some(run::Lab {
            network: self.kind(),
            packets_sent: packets.map(|(now, then)| now.0 - then.0),
            packets_received: packets.map(|(now, then)| now.1 - then.1),
        });
        run.notes.extend(self.fallback_note());
        let served = self.agent.ask(&Request::StopServing, |response| match response {
            Response::Served(server) => Some(*server),
            _ => None,
        });
        match served {
            Ok(server) => {
                let shares = |cpu: usize| run.setup.cpus.iter().flatten().any(|&ours| ours == cpu);
                if (run.setup.spin || server.setup.spin)
                    && server.workers.iter().filter_map(|worker| worker.cpu).any(shares)
                {
                    run.notes.push("Client and server share a CPU while one spins, so they mostly wait for each other's time slices.".into());
                }
                run.notes.extend(server.notes.iter().map(|note| format!("On the server: {note}")));
                run.server = Some(server);
            }
            Err(error) => run.error = Some(error.message),
        }
    }
}
