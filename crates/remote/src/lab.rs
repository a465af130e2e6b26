//! A private network on one machine: this process at one end of a veth pair, and an agent at the
//! other.
//!
//! The agent is a child process, and the server runs inside it. The namespaces have no names, so
//! they vanish with their processes however those end. Where a host forbids namespaces, the lab
//! falls back to loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use shortwire_base::parameter::{LAB_RATE, SOURCE};
use shortwire_base::{Context, Error, Result, require};
use shortwire_measure::client::{self, Client, Mode};
use shortwire_measure::{Common, serve};
use shortwire_model::names::{Io, Napi, Transport, XdpMode};
use shortwire_model::prefix::Prefix;
use shortwire_model::run::{self, LabKind, Run};
use shortwire_model::units::Cpus;
use shortwire_sys::{cpu, namespace};

use crate::agent::{Agent, Greeted, Request};
use crate::server;
use crate::veth::{self, CLIENT, Preparation, SERVER};

/// The thread that does the receive work of the server's end, once NAPI is threaded.
#[derive(Clone, Copy)]
struct NapiThread {
    /// The CPU that it is pinned to.
    cpu: Option<usize>,
}

/// The ends whose GRO was turned on for one run, because XDP or threaded NAPI needs it on veth.
#[derive(Clone, Copy, Default)]
struct TemporaryGro {
    client: bool,
    server: bool,
}

#[derive(Clone, Copy)]
struct PacketCounts {
    sent: u64,
    received: u64,
}

pub struct Lab {
    agent: Agent,
    server_ip: IpAddr,
    /// Why there are no namespaces, if the lab had to use loopback.
    fallback: Option<String>,
    /// The client interface's packet counters when the server started.
    packets_at_start: Option<PacketCounts>,
    napi: Option<NapiThread>,
    link_bits_per_s: Option<f64>,
    temporary_gro: TemporaryGro,
}

/// Starts the agent, and gives it and this process a network namespace each. The agent goes first,
/// because a refusal can leave a process in a namespace that is of no use.
fn isolate_both() -> Result<Agent> {
    let mut agent = Greeted::local()?;
    let mut isolate = || {
        let has_user_namespace = agent.hello(true)?;
        if has_user_namespace {
            namespace::join_user_of(agent.pid()).doing("join the lab's user namespace")?;
        }
        namespace::create_network().doing("create a second network namespace")
    };
    match isolate() {
        Ok(()) => agent.start(),
        Err(refusal) => {
            agent.dismiss();
            Err(refusal)
        }
    }
}

/// Refuses a speed that the lab's link can't be slowed to.
pub fn check_rate(bits_per_s: f64) -> std::result::Result<f64, &'static str> {
    if (1e5..=3e10).contains(&bits_per_s) {
        Ok(bits_per_s)
    } else {
        Err("write a speed from 100k to 30G")
    }
}

/// The first `workers` CPUs that the process may use, so that runs in the lab are alike.
pub fn client_cpus(workers: usize) -> Result<Cpus> {
    let mut cpus = cpu::allowed().doing("read the CPU affinity")?;
    cpus.truncate(workers);
    Ok(Cpus::List(cpus))
}

/// Unless told otherwise, the lab's server has one worker, and keeps off the client's CPUs while it
/// can.
fn choose_server_cpus(common: &mut Common, client_cpus: &[Option<usize>]) -> Result<()> {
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

fn spins_on_shared_cpu(run: &Run) -> bool {
    let (Some(server), Some(client_cpus)) = (&run.server, &run.setup.cpus) else {
        return false;
    };
    let spins = run.setup.datapath.spin || server.setup.datapath.spin;
    let mut server_cpus = server.workers.iter().filter_map(|worker| worker.cpu);
    spins && server.io != Io::Xdp && server_cpus.any(|cpu| client_cpus.contains(&cpu))
}

impl Lab {
    fn new(agent: Agent, server_ip: IpAddr, fallback: Option<String>) -> Self {
        Self {
            agent,
            server_ip,
            fallback,
            packets_at_start: None,
            napi: None,
            link_bits_per_s: None,
            temporary_gro: TemporaryGro::default(),
        }
    }

    /// Moves this process into the lab for the rest of its life. It must not have started a thread
    /// yet.
    pub fn enter(ipv6: bool) -> Result<Self> {
        let mut agent = match isolate_both() {
            Ok(agent) => agent,
            Err(refusal) => {
                let server_ip = if ipv6 {
                    Ipv6Addr::LOCALHOST.into()
                } else {
                    Ipv4Addr::LOCALHOST.into()
                };
                return Ok(Self::new(
                    Agent::here()?,
                    server_ip,
                    Some(refusal.to_string()),
                ));
            }
        };
        namespace::mount_own_sysfs().doing("mount a sysfs for the lab")?;
        agent.ask::<()>(&Request::Connect {
            client_pid: std::process::id(),
            ipv6,
        })?;
        CLIENT.configure(&SERVER, ipv6)?;
        CLIENT.await_link()?;
        agent.ask::<()>(&Request::AwaitLink)?;
        Ok(Self::new(agent, SERVER.ip(ipv6), None))
    }

    /// The process that the server runs in.
    pub fn server_pid(&self) -> u32 {
        self.agent.pid()
    }

    pub fn server_ip(&self) -> IpAddr {
        self.server_ip
    }

    /// The names of the server's interface and the client's.
    pub fn interfaces() -> [&'static str; 2] {
        [SERVER.name, CLIENT.name]
    }

    pub fn agent(&mut self) -> &mut Agent {
        &mut self.agent
    }

    /// Slows the client's end of the link, or gives it its full speed back.
    pub fn shape(&mut self, bits_per_s: Option<f64>) -> Result<()> {
        if bits_per_s != self.link_bits_per_s {
            self.require_veth(&LAB_RATE.to_string())?;
            CLIENT.shape(bits_per_s)?;
            self.link_bits_per_s = bits_per_s;
        }
        Ok(())
    }

    /// Gives the client these addresses, and the server a route to them.
    pub fn route_sources(&mut self, sources: Prefix) -> Result<()> {
        self.require_veth(&SOURCE.to_string())?;
        require!(
            !sources.contains(self.server_ip)
                && sources.network().is_ipv6() == self.server_ip.is_ipv6(),
            "the lab's server is {}. Give {SOURCE} a prefix beside it, such as 198.19.0.0/16, or \
             2001:2:0:1::/64 in an IPv6 lab.",
            self.server_ip
        );
        veth::own_sources(sources)?;
        self.agent.ask(&Request::RouteSources(sources))
    }

    pub fn require_veth(&self, what: &str) -> Result<()> {
        match &self.fallback {
            None => Ok(()),
            Some(cause) => Err(Error::failed(format!(
                "{what} needs the lab's veth pair, but {cause}"
            ))),
        }
    }

    /// Returns the address for bulk traffic.
    pub fn start_sink(&mut self, transport: Transport) -> Result<SocketAddr> {
        let port = if self.fallback.is_some() {
            0
        } else {
            server::SINK_PORT
        };
        let host = self.server_ip.to_string();
        let port = server::start_sink(&mut self.agent, host, port, transport)?;
        Ok(SocketAddr::new(self.server_ip, port))
    }

    pub fn kind(&self) -> LabKind {
        if self.fallback.is_some() {
            LabKind::Loopback
        } else {
            LabKind::Namespaces
        }
    }

    /// Says that the lab fell back to loopback, and why, if it did.
    pub fn fallback_note(&self) -> Option<String> {
        self.fallback
            .as_ref()
            .map(|cause| format!("The lab used loopback instead of a veth pair: {cause}"))
    }

    fn packets(&self) -> Option<PacketCounts> {
        if self.fallback.is_some() {
            return None;
        }
        let link = CLIENT.link().ok()?;
        Some(PacketCounts {
            sent: link.packets_sent,
            received: link.packets_received,
        })
    }

    /// Sets the veth pair up for the datapaths of both ends, and says whether NAPI is to be
    /// threaded.
    fn prepare_veth(
        &mut self,
        server: &mut Common,
        client: &client::Config,
        napi: Napi,
    ) -> Result<bool> {
        // An xdp server has no thread of its own, so the client's CPU would do its work too.
        let is_threaded = napi == Napi::Threaded
            || (napi == Napi::Auto
                && server.io == Io::Xdp
                && matches!(client.mode, Mode::Window(_)));
        let finish_checksums = server.io.is_bypass() || client.common.io.is_bypass();
        if self.fallback.is_some() {
            if is_threaded || finish_checksums {
                self.require_veth("this run")?;
            }
            return Ok(false);
        }
        if is_threaded && server.io.uses_xdp() && server.xdp_mode == XdpMode::Auto {
            server.xdp_mode = XdpMode::Native;
        }
        let is_native = server.xdp_mode == XdpMode::Native;
        self.temporary_gro = TemporaryGro {
            client: is_native && server.io == Io::Xdp,
            server: is_threaded && !is_native,
        };
        self.set_offloads(finish_checksums, true)?;
        Ok(is_threaded)
    }

    fn unthread(&mut self) -> Result<()> {
        match self.napi.take() {
            Some(_) => self.agent.ask(&Request::UnthreadNapi),
            None => Ok(()),
        }
    }

    fn restore_gro(&mut self) -> Result<()> {
        if self.temporary_gro.client || self.temporary_gro.server {
            self.set_offloads(false, false)?;
            self.temporary_gro = TemporaryGro::default();
        }
        Ok(())
    }

    /// Undoes [`Self::serve`] for a run that failed before [`Self::finish`].
    pub fn abandon(&mut self) -> Result<()> {
        let unthreaded = self.unthread();
        server::stop_serving(&mut self.agent, &mut Run::default());
        unthreaded.and(self.restore_gro())
    }

    fn set_offloads(&mut self, finish_checksums: bool, gro: bool) -> Result<()> {
        let preparation = |sets_gro: bool| Preparation {
            finish_checksums,
            gro: sets_gro.then_some(gro),
        };
        let TemporaryGro { client, server } = self.temporary_gro;
        CLIENT.prepare(preparation(client))?;
        self.agent.ask(&Request::Prepare(preparation(server)))
    }

    /// Keeps a server to the lab's far end.
    pub fn confine(&self, config: &mut serve::Config) {
        if self.fallback.is_none() && config.common.io.is_bypass() {
            config
                .common
                .interface
                .get_or_insert_with(|| SERVER.name.into());
        }
        // On loopback we share the host's addresses and ports, so we take only what is ours alone.
        if config.listen.host.is_empty() || self.fallback.is_some() {
            config.listen.host = self.server_ip.to_string();
        }
    }

    /// Has the agent start a server for `client`, and returns the address to measure. `config` is
    /// `None` where the user's `setup` starts one. For multicast, `client_config` gets its
    /// interface.
    pub fn serve(
        &mut self,
        config: Option<serve::Config>,
        client: &Client,
        napi: Napi,
        client_config: &mut client::Config,
    ) -> Result<SocketAddr> {
        let Some(mut config) = config else {
            self.prepare_veth(&mut Common::default(), client.config(), Napi::Inline)?;
            self.packets_at_start = self.packets();
            let port = client_config.default_port();
            return Ok(SocketAddr::new(self.server_ip, port));
        };
        let group = config
            .listen
            .host
            .parse::<IpAddr>()
            .ok()
            .filter(IpAddr::is_multicast);
        if group.is_some() {
            self.require_veth("multicast")?;
            config
                .common
                .interface
                .get_or_insert_with(|| SERVER.name.into());
            client_config
                .common
                .interface
                .get_or_insert_with(|| CLIENT.name.into());
        }
        let is_threaded = self.prepare_veth(&mut config.common, client.config(), napi)?;
        let mut placed = config.common.clone();
        choose_server_cpus(&mut placed, client.cpus())?;
        let server_cpu = if let Cpus::List(cpus) = &placed.cpus {
            cpus.first().copied()
        } else {
            None
        };
        match config.common.io {
            // It has no workers to place. With threaded NAPI, its CPU is that of the thread.
            Io::Xdp if is_threaded => config.common.cpus = Cpus::Auto,
            Io::Xdp => {}
            _ => config.common = placed,
        }
        self.confine(&mut config);
        if self.fallback.is_some() {
            config.listen.port.get_or_insert(0);
        }
        let listening = server::serve(&mut self.agent, config)?;
        self.napi = None;
        if is_threaded {
            let cpu = self.agent.ask(&Request::ThreadNapi { cpu: server_cpu })?;
            self.napi = Some(NapiThread { cpu });
        }
        self.packets_at_start = self.packets();
        Ok((group.unwrap_or(self.server_ip), listening.port()).into())
    }

    /// Stops the server, and adds its report and the lab's facts to `run`.
    pub fn finish(&mut self, run: &mut Run) {
        let packets = self.packets().zip(self.packets_at_start);
        run.lab = Some(run::Lab {
            network: self.kind(),
            packets_sent: packets.map(|(now, then)| now.sent - then.sent),
            packets_received: packets.map(|(now, then)| now.received - then.received),
            threaded_napi: self.napi.is_some(),
            napi_cpu: self.napi.and_then(|thread| thread.cpu),
            link_bits_per_s: self.link_bits_per_s,
        });
        run.notes.extend(self.fallback_note());
        let unthreaded = self.unthread();
        server::stop_serving(&mut self.agent, run);
        let restored = self.restore_gro();
        if let Err(error) = unthreaded.and(restored) {
            run.error.get_or_insert(error.to_string());
        }
        if spins_on_shared_cpu(run) {
            run.notes.push(
                "Client and server share a CPU while one spins, so they mostly wait for each \
                 other's time slices."
                    .into(),
            );
        }
    }
}
