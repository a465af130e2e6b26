//! Where runs take place: against a server that is there already, in the lab, or with other hosts over SSH.

mod probing;
mod search;

use std::net::{IpAddr, SocketAddr};

use shortwire_experiment::agent::{Agent, Site};
use shortwire_experiment::lab::{self, Lab};
use shortwire_experiment::{generators, remote};
use shortwire_measure::client::{Client, Config, Hooks, Outcome, Samples};
use shortwire_measure::{Error, Family, Result, resolve};
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::Protocol;
use shortwire_model::run::{Interval, Run};
use shortwire_model::units::Cpus;
use shortwire_sys::stop::Stop;

pub use probing::{Probing, explain};
pub use search::{TRIAL_DURATION, search};

use crate::args::{ClientArgs, SshArgs};

pub enum Far {
    Nothing,
    Lab(Lab),
    Host(Agent),
}

pub struct Stage {
    pub far: Far,
    target: Endpoint,
    /// For the runs that have no `--lab-rate` of their own.
    pub lab_rate: Option<f64>,
    generators: Vec<Agent>,
}

/// A run whose arguments are checked, and whose server is ready.
pub struct Ready {
    /// With generators, it only merges their results.
    pub client: Client,
    config: Config,
    pub target: SocketAddr,
    /// Whether we started a server on the kernel's sockets.
    pub has_socket_server: bool,
}

/// Checks a run as far as that needs no server.
pub fn check(args: &ClientArgs, config: &Config, is_here: bool) -> Result<Client> {
    let mut config = config.clone();
    if !is_here && let Cpus::List(cpus) = std::mem::take(&mut config.common.cpus) {
        config.common.workers.get_or_insert(cpus.len());
    }
    let client = Client::new(&config)?;
    args.fail_if.iter().try_for_each(|condition| client.check_metric(&condition.metric))?;
    Ok(client)
}

impl Stage {
    /// Without a `target`, each run brings its own.
    pub fn open(target: Option<&Endpoint>, ssh: &SshArgs, generators: &[String]) -> Result<Self> {
        if generators.is_empty() {
            ssh.refuse_if_unused()?;
        }
        let (settings, mut target, mut far) =
            (ssh.settings()?, target.cloned().unwrap_or_default(), Far::Nothing);
        if let Some(destination) = ssh.ssh.as_deref().map(str::trim) {
            if target.host.is_empty() {
                target.host = settings.host_name(destination)?;
            }
            far = Far::Host(settings.connect(destination)?);
        }
        let generators = generators
            .iter()
            .map(|destination| settings.connect(destination.trim()))
            .collect::<Result<_>>()?;
        Ok(Self { far, target, generators, lab_rate: None })
    }

    /// Moves this process into the lab.
    pub fn lab(family: Family) -> Result<Self> {
        let lab = Lab::enter(family == Family::V6)?;
        let target = Endpoint { host: lab.server_ip().to_string(), port: None };
        Ok(Self { far: Far::Lab(lab), target, generators: Vec::new(), lab_rate: None })
    }

    pub fn generators(&self) -> usize {
        self.generators.len()
    }

    pub fn is_lab(&self) -> bool {
        matches!(self.far, Far::Lab(_))
    }

    /// For a document.
    pub fn place(&self) -> Option<String> {
        match &self.far {
            Far::Lab(lab) => {
                Some(if lab.fallback_note().is_some() { "lab on loopback" } else { "lab" }.into())
            }
            Far::Host(agent) => agent.host().map(Into::into),
            Far::Nothing => Some(self.target.host.clone()).filter(|host| !host.is_empty()),
        }
    }

    pub fn can_shape(&mut self) -> Result<()> {
        let Far::Lab(lab) = &mut self.far else {
            return Err(Error::invalid("only the lab's link can be slowed."));
        };
        lab.shape(Some(1e9)).and_then(|()| lab.shape(None))
    }

    /// A run's own host and port go before the stage's.
    fn endpoint(&self, args: Option<&ClientArgs>) -> Endpoint {
        let own = args.and_then(|args| args.target.clone()).unwrap_or_default();
        Endpoint {
            host: if own.host.is_empty() { self.target.host.clone() } else { own.host },
            port: own.port.or(self.target.port),
        }
    }

    pub fn target_ip(&self, args: Option<&ClientArgs>) -> Result<Option<IpAddr>> {
        let (host, family) = (self.endpoint(args).host, args.map(ClientArgs::family).unwrap_or_default());
        (!host.is_empty()).then(|| resolve(&host, 0, family).map(|address| address.ip())).transpose()
    }

    pub fn fallback_note(&self) -> Option<String> {
        if let Far::Lab(lab) = &self.far { lab.fallback_note() } else { None }
    }

    pub fn host(&mut self) -> Option<&mut Agent> {
        if let Far::Host(agent) = &mut self.far { Some(agent) } else { None }
    }

    /// Starts the server, where that is our job.
    pub fn prepare(&mut self, args: &ClientArgs, mut config: Config) -> Result<Ready> {
        let (protocol, transport) = (config.common.protocol, config.common.transport);
        let mut server = args.server_config(&config)?;
        let has_socket_server = !matches!(self.far, Far::Nothing)
            && server.as_ref().is_some_and(|server| !server.common.io.is_bypass());
        let Endpoint { host, port } = self.endpoint(Some(args));
        server.iter_mut().for_each(|server| server.listen.port = server.listen.port.or(port));
        let port = port.or(server.as_ref().and_then(|server| server.listen.port));
        let mut listening_host = None;
        let target = if let Far::Lab(lab) = &mut self.far {
            if config.common.cpus == Cpus::Auto {
                config.common.cpus = lab::client_cpus(config.common.workers.unwrap_or(1))?;
            }
            let client = check(args, &config, true)?;
            lab.shape(args.lab_rate.or(self.lab_rate))?;
            let mut target = lab.serve(server, &client, args.lab_napi.unwrap_or_default(), &mut config)?;
            target.set_port(port.filter(|&port| port != 0).unwrap_or(target.port()));
            target
        } else {
            let port = port.unwrap_or(protocol.default_port());
            let target = resolve(&host, port, args.family())?;
            if let Some((agent, mut server)) = self.host().zip(server.take()) {
                server.listen.port.get_or_insert(port);
                if target.ip().is_multicast() {
                    server.listen.host = target.ip().to_string();
                }
                remote::confine(agent, &mut server, target.ip())?;
                listening_host = Some(server.listen.host.clone());
                if server.common.io.is_bypass() && server.common.interface.is_none() {
                    server.common.interface = Site(Some(agent)).find_interface(target.ip()).ok();
                }
                remote::serve(agent, server)?;
            }
            target
        };
        if let Some(background) = &mut config.background {
            background.to = match (&args.background_to, &mut self.far) {
                (Some(to), _) => Some(resolve(
                    &to.host,
                    to.port.unwrap_or(Protocol::Native.default_port()),
                    args.family(),
                )?),
                (None, Far::Lab(lab)) => Some(lab.start_sink(transport)?),
                (None, Far::Host(agent)) => {
                    let host =
                        listening_host.map_or_else(|| remote::listening_host(agent, target.ip()), Ok)?;
                    let mut sink = target;
                    sink.set_port(remote::start_sink(agent, host, remote::SINK_PORT, transport)?);
                    Some(sink)
                }
                (None, Far::Nothing) if protocol == Protocol::Native => None,
                (None, Far::Nothing) => {
                    return Err(Error::invalid(format!(
                        "bulk traffic would swamp a {protocol} server. Name a `shortwire serve` with --background-to, or use --ssh."
                    )));
                }
            };
        }
        let client = check(args, &config, self.generators.is_empty())?;
        client.check_target(target)?;
        Ok(Ready { client, config, target, has_socket_server })
    }

    /// Follow it with [`Self::finish`].
    pub fn measure(
        &mut self,
        ready: Ready,
        stop: &Stop,
        hooks: Hooks<'_>,
        observe: impl FnMut(&Interval, &Samples<'_>),
    ) -> Result<Outcome> {
        self.host().into_iter().for_each(|agent| agent.raise_on_loss(Some(stop)));
        match self.generators.is_empty() {
            true => ready.client.run_with(ready.target, stop, hooks, observe),
            false => generators::run(&mut self.generators, &ready.config, &ready.client, ready.target, stop),
        }
    }

    /// Stops the server that we started, and adds its report to `run`.
    pub fn finish(&mut self, run: &mut Run) {
        match &mut self.far {
            Far::Nothing => {}
            Far::Lab(lab) => lab.finish(run),
            Far::Host(agent) => remote::stop_serving(agent, run),
        }
    }

    /// One run among several, with no output of its own.
    pub fn run(&mut self, args: &ClientArgs, config: Config, stop: &Stop) -> Result<Outcome> {
        let ready = self.prepare(args, config)?;
        let mut outcome = self.measure(ready, stop, Hooks::default(), |_, _| {})?;
        self.finish(&mut outcome.run);
        Ok(outcome)
    }
}
