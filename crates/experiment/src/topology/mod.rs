//! Where runs take place: against a server that is there already, in the lab, or with other hosts.

mod probing;
mod search;
mod spec;

use std::net::{IpAddr, SocketAddr};

use shortwire_base::parameter::{BACKGROUND_TO, SSH};
use shortwire_base::{Error, Result};
use shortwire_measure::client::{Client, Config, Hooks, Outcome, Samples};
use shortwire_measure::{Family, resolve};
use shortwire_model::endpoint::Endpoint;
use shortwire_model::run::{Interval, Run};
use shortwire_model::units::Cpus;
use shortwire_protocols::Protocol;
use shortwire_remote::lab::{self, Lab};
use shortwire_remote::launch::FarHost;
use shortwire_remote::{Agent, Host, generators, server as far_server};
use shortwire_sys::stop::Stop;

pub use probing::Probing;
pub use search::{Search, TRIAL_DURATION};
pub use spec::RunSpec;

/// Where the server is, and what control we have there.
pub enum Far {
    /// The user's own server, on a host where we have no agent. We can only send to it.
    Unmanaged,
    /// The lab's second network namespace, where an agent runs our server.
    Lab(Lab),
    /// The host of `--ssh` or `--exec`.
    Host(Agent),
}

pub struct Topology {
    pub far: Far,
    target: Endpoint,
    /// For the runs that have no rate of their own.
    pub lab_rate: Option<f64>,
    generators: Vec<Agent>,
}

/// A run that is checked, and whose server is ready.
pub struct Ready {
    /// With generators, it only merges their results.
    pub client: Client,
    config: Config,
    pub target: SocketAddr,
    /// Whether we started a server on the kernel's sockets.
    pub has_socket_server: bool,
}

fn start_in_lab(lab: &mut Lab, spec: &mut RunSpec, port: Option<u16>) -> Result<SocketAddr> {
    let common = &mut spec.client.common;
    if common.cpus == Cpus::Auto {
        common.cpus = lab::client_cpus(common.workers.unwrap_or(1))?;
    }
    let client = spec.check()?;
    lab.shape(spec.lab_rate)?;
    if let Some(sources) = spec.client.sources {
        lab.route_sources(sources)?;
    }
    let napi = spec.lab_napi.unwrap_or_default();
    let mut target = lab.serve(spec.server.clone(), &client, napi, &mut spec.client)?;
    if let Some(port @ 1..) = port {
        target.set_port(port);
    }
    Ok(target)
}

fn start_on_host(agent: &mut Agent, spec: &mut RunSpec, target: SocketAddr) -> Result<()> {
    let Some(server) = &mut spec.server else {
        return Ok(());
    };
    server.listen.port.get_or_insert(target.port());
    if target.ip().is_multicast() {
        server.listen.host = target.ip().to_string();
    }
    far_server::confine(agent, server, target.ip())?;
    if server.common.io.is_bypass() && server.common.interface.is_none() {
        server.common.interface = agent.find_interface(target.ip()).ok();
    }
    far_server::serve(agent, server.clone()).map(drop)
}

impl Topology {
    /// Without a `target`, each run brings its own.
    pub fn open(
        target: Option<&Endpoint>,
        host: Option<&FarHost>,
        generators: &[FarHost],
    ) -> Result<Self> {
        let mut target = target.cloned().unwrap_or_default();
        let mut far = Far::Unmanaged;
        if let Some(host) = host {
            if target.host.is_empty() {
                target.host = host.launcher.default_target()?.unwrap_or_default();
            }
            far = Far::Host(host.connect()?);
        }
        let generators = generators
            .iter()
            .map(FarHost::connect)
            .collect::<Result<_>>()?;
        Ok(Self {
            far,
            target,
            generators,
            lab_rate: None,
        })
    }

    /// Builds the lab, and moves this process into the client's network namespace for good. Call it
    /// before any thread is started, since the kernel lets only a single thread join a user
    /// namespace.
    pub fn enter_lab(family: Family) -> Result<Self> {
        let lab = Lab::enter(family == Family::V6)?;
        let target = Endpoint {
            host: lab.server_ip().to_string(),
            port: None,
        };
        Ok(Self {
            far: Far::Lab(lab),
            target,
            generators: Vec::new(),
            lab_rate: None,
        })
    }

    pub fn is_lab(&self) -> bool {
        matches!(self.far, Far::Lab(_))
    }

    /// For a document.
    pub fn place(&self) -> Option<String> {
        match &self.far {
            Far::Lab(lab) if lab.fallback_note().is_some() => Some("lab on loopback".into()),
            Far::Lab(_) => Some("lab".into()),
            Far::Host(agent) => agent.host().map(Into::into),
            Far::Unmanaged => Some(self.target.host.clone()).filter(|host| !host.is_empty()),
        }
    }

    /// Fails if the link can't be slowed.
    pub fn check_shaping(&mut self) -> Result<()> {
        let Far::Lab(lab) = &mut self.far else {
            return Err(Error::invalid("only the lab's link can be slowed."));
        };
        lab.shape(Some(1e9))?;
        lab.shape(None)
    }

    /// A run's own host and port go before the topology's.
    fn endpoint(&self, spec: Option<&RunSpec>) -> Endpoint {
        let own = spec.map(|spec| spec.target.clone()).unwrap_or_default();
        Endpoint {
            host: if own.host.is_empty() {
                self.target.host.clone()
            } else {
                own.host
            },
            port: own.port.or(self.target.port),
        }
    }

    pub fn target_ip(&self, spec: Option<&RunSpec>) -> Result<Option<IpAddr>> {
        let host = self.endpoint(spec).host;
        if host.is_empty() {
            return Ok(None);
        }
        let family = spec.map(|spec| spec.family).unwrap_or_default();
        Ok(Some(resolve(&host, 0, family)?.ip()))
    }

    pub fn fallback_note(&self) -> Option<String> {
        if let Far::Lab(lab) = &self.far {
            lab.fallback_note()
        } else {
            None
        }
    }

    /// The agent of `--ssh` or `--exec`. The lab's agent is [`Lab::agent`].
    pub fn remote_agent(&mut self) -> Option<&mut Agent> {
        if let Far::Host(agent) = &mut self.far {
            Some(agent)
        } else {
            None
        }
    }

    /// Starts the server, where that is our job, and returns the address to measure.
    fn start_server(&mut self, spec: &mut RunSpec) -> Result<SocketAddr> {
        let Endpoint { host, mut port } = self.endpoint(Some(spec));
        if let Some(server) = &mut spec.server {
            server.listen.port = server.listen.port.or(port);
            port = port.or(server.listen.port);
        }
        if let Far::Lab(lab) = &mut self.far {
            spec.lab_rate = spec.lab_rate.or(self.lab_rate);
            return start_in_lab(lab, spec, port);
        }
        let port = port.unwrap_or(spec.client.default_port());
        let target = resolve(&host, port, spec.family)?;
        if let Some(agent) = self.remote_agent() {
            start_on_host(agent, spec, target)?;
        }
        Ok(target)
    }

    /// Returns where the bulk traffic goes. `None` stands for the measured server.
    fn start_sink(&mut self, spec: &RunSpec, mut target: SocketAddr) -> Result<Option<SocketAddr>> {
        let common = &spec.client.common;
        let protocol = spec.client.protocol.protocol();
        if let Some(to) = &spec.background_to {
            let port = to.port.unwrap_or(Protocol::Native.facts().port);
            return resolve(&to.host, port, spec.family).map(Some);
        }
        match &mut self.far {
            Far::Lab(lab) => lab.start_sink(common.transport).map(Some),
            Far::Host(agent) => {
                let host = match &spec.server {
                    Some(server) => server.listen.host.clone(),
                    None => far_server::listening_host(agent, target.ip())?,
                };
                let port =
                    far_server::start_sink(agent, host, far_server::SINK_PORT, common.transport)?;
                target.set_port(port);
                Ok(Some(target))
            }
            Far::Unmanaged if protocol == Protocol::Native => Ok(None),
            Far::Unmanaged => Err(Error::invalid(format!(
                "bulk traffic would swamp a {protocol} server. Name a `shortwire serve` with \
                 {BACKGROUND_TO}, or use {SSH}."
            ))),
        }
    }

    /// Starts what the run needs at the far end.
    pub fn prepare(&mut self, spec: &RunSpec) -> Result<Ready> {
        let mut spec = spec.clone();
        let is_on_sockets = spec
            .server
            .as_ref()
            .is_some_and(|server| !server.common.io.is_bypass());
        let has_socket_server = is_on_sockets && !matches!(self.far, Far::Unmanaged);
        // An IPv6 address may have a scope, so it is taken from the resolved target.
        let host = self.endpoint(Some(&spec)).host;
        if let Some(tls) = &mut spec.client.tls
            && !host.is_empty()
            && !host.contains(':')
        {
            tls.server_name.get_or_insert(host);
        }
        let target = self.start_server(&mut spec)?;
        if let Some(mut background) = spec.client.background {
            background.to = self.start_sink(&spec, target)?;
            spec.client.background = Some(background);
        }
        let client = if self.generators.is_empty() {
            spec.check()
        } else {
            spec.check_for_generators()
        }?;
        client.check_target(target)?;
        Ok(Ready {
            client,
            config: spec.client,
            target,
            has_socket_server,
        })
    }

    /// Follow it with [`Self::finish`].
    pub fn measure(
        &mut self,
        ready: Ready,
        stop: &Stop,
        hooks: Hooks<'_>,
        observe: impl FnMut(&Interval, &Samples<'_>),
    ) -> Result<Outcome> {
        if let Some(agent) = self.remote_agent() {
            agent.raise_on_loss(Some(stop));
        }
        let Ready {
            client,
            config,
            target,
            ..
        } = ready;
        if self.generators.is_empty() {
            client.run_with(target, stop, hooks, observe)
        } else {
            generators::run(&mut self.generators, &config, &client, target, stop)
        }
    }

    /// Stops the server that we started, and adds its report to `run`.
    pub fn finish(&mut self, run: &mut Run) {
        match &mut self.far {
            Far::Unmanaged => {}
            Far::Lab(lab) => lab.finish(run),
            Far::Host(agent) => far_server::stop_serving(agent, run),
        }
    }

    /// Starts the server, measures, and stops the server. It prints nothing.
    pub fn run(&mut self, spec: &RunSpec, stop: &Stop) -> Result<Outcome> {
        let ready = self.prepare(spec)?;
        let mut outcome = self.measure(ready, stop, Hooks::default(), |_, _| {})?;
        self.finish(&mut outcome.run);
        Ok(outcome)
    }
}
