//! Checks a configuration, fills in its defaults and divides it among the workers.

use std::net::SocketAddr;
use std::time::Duration;

use shortwire_datapath::stream::MAX_MESSAGE;
use shortwire_datapath::{Context, Error, Flows, Options, Result, max_udp_payload, open};
use shortwire_engine::internal::Pinning;
use shortwire_model::names::{Io, Protocol as Name, Switch, Transport};
use shortwire_model::units::Cpus;
use shortwire_sys::cpu;

use super::{Config, Mode};
use crate::common::nanos;
use crate::ids::Ids;
use crate::ledger::{HORIZON_TIMEOUTS, MAX_IN_FLIGHT};
use crate::protocol::{Protocol, dns, echo, native, sockperf};
use crate::tally::Shape;

pub const DEFAULT_SIZE: usize = 32;
const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// For each worker: two batches, so that one is with the server while the client handles the other.
const DEFAULT_WINDOW: usize = 128;
/// With this many in flight for each worker, replies queue up anyway, so noticing one sooner gains nothing.
const BUSY_WINDOW: usize = 32;
const MAX_FLOWS: usize = 65_535;
const TIMEOUTS: std::ops::RangeInclusive<Duration> = Duration::from_micros(1)..=Duration::from_secs(600);
/// Under load, one request in this many asks for the server's time. A prime never falls in step with the batches.
const TIMED_EVERY: u64 = 61;
/// Below this rate the server can afford to time them all.
const TIMED_RATE: f64 = 50e3;
/// A sender that is further behind than this, and than the horizon, skips requests.
const MIN_MAX_LAG: Duration = Duration::from_secs(5);
/// Long enough for one lost SYN, which the kernel repeats after a second.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// One protocol client, for `with_protocol!` to unpack so that each worker's loop is compiled for its protocol.
pub enum AnyProtocol {
    Native(native::Client),
    Echo(echo::Client),
    Sockperf(sockperf::Client),
    Dns(dns::Client),
}

macro_rules! with_protocol {
    ($any:expr, $protocol:ident => $body:expr) => {
        match $any {
            AnyProtocol::Native($protocol) => $body,
            AnyProtocol::Echo($protocol) => $body,
            AnyProtocol::Sockperf($protocol) => $body,
            AnyProtocol::Dns($protocol) => $body,
        }
    };
}
pub(super) use with_protocol;

#[derive(Clone, Debug)]
pub struct Plan {
    pub config: Config,
    pub options: Options,
    pub shape: Shape,
    pub cpus: Vec<Option<usize>>,
    pub flows: usize,
    /// Set in a closed loop.
    pub window: Option<usize>,
    /// The sizes of requests and replies, where the protocol lets us choose them.
    pub sizes: Option<(usize, usize)>,
    pub duration_ns: Option<u64>,
    pub timeout_ns: u64,
    pub max_lag_ns: u64,
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(problem())) }
}

fn sizes(config: &Config) -> Result<Option<(usize, usize)>> {
    let name = config.common.protocol;
    require(config.queries.is_some() == (name == Name::Dns), || match name {
        Name::Dns => "--protocol dns needs --queries FILE, with a name and a type on each line.".into(),
        _ => "--queries needs --protocol dns.".into(),
    })?;
    let smallest = match name {
        Name::Native => native::HEADER,
        Name::Echo => 1,
        Name::Sockperf => sockperf::HEADER,
        Name::Dns => {
            let has_no_size = config.size.or(config.reply_size).is_none();
            return require(has_no_size, || {
                "a DNS query's size follows from its name: drop --size and --reply-size.".into()
            })
            .map(|()| None);
        }
    };
    let size = config.size.unwrap_or(DEFAULT_SIZE);
    let reply_size = config.reply_size.unwrap_or(size);
    require(reply_size == size || name == Name::Native, || {
        format!("{name} replies are as long as their requests: --reply-size needs --protocol native.")
    })?;
    require(size.min(reply_size) >= smallest, || match name {
        Name::Echo => "--size must be at least 1.".into(),
        _ => format!("a {name} message is at least {smallest} bytes. --protocol echo goes down to 1."),
    })?;
    require(size.max(reply_size) <= MAX_MESSAGE, || {
        "a message can be 1MiB at most over TCP, and 65507 bytes over UDP.".into()
    })?;
    Ok(Some((size, reply_size)))
}

/// Without a list, workers take the allowed CPUs from the one that we are on: the scheduler put us where there was
/// room, and so away from a busy server or another client on this host.
fn cpus(config: &Config) -> Result<Vec<Option<usize>>> {
    let common = &config.common;
    let (pinning, default_workers) = match &common.cpus {
        Cpus::Auto => {
            let mut allowed = cpu::allowed().doing("read the CPU affinity")?;
            let here = allowed.iter().position(|&cpu| cpu == cpu::current()).unwrap_or(0);
            allowed.rotate_left(here);
            (Pinning::To(allowed), 1)
        }
        Cpus::List(list) if !matches!(config.mode, Mode::Ping { .. }) => (common.pinning(), list.len()),
        _ => (common.pinning(), 1),
    };
    pinning.assign(Some(common.workers.unwrap_or(default_workers)))
}

impl Plan {
    pub fn new(config: &Config) -> Result<Self> {
        let sizes = sizes(config)?;
        let cpus = cpus(config)?;
        let workers = cpus.len();
        let is_ping = matches!(config.mode, Mode::Ping { .. });
        let ports = config.source_ports.as_ref().map(ExactSizeIterator::len);
        let flows = if is_ping { 1 } else { config.flows.or(ports).unwrap_or(workers) };
        require(workers == 1 || config.common.io != Io::AfXdp, || {
            "an af-xdp client has one worker, since a reply may come in on any queue. Give one CPU.".into()
        })?;
        require(flows <= MAX_FLOWS, || {
            format!("--flows can be {MAX_FLOWS} at most: each needs a source port.")
        })?;
        require(flows >= workers, || {
            format!("each worker needs a flow of its own: use at least {workers} flows, or fewer workers.")
        })?;
        require(ports.is_none_or(|ports| ports >= flows), || {
            format!("{flows} flows need {flows} source ports: widen --source-port.")
        })?;
        require(TIMEOUTS.contains(&config.timeout), || "--timeout must be between 1us and 10m.".into())?;
        require(config.duration != Some(Duration::ZERO), || "--duration must be more than 0.".into())?;

        let timeout_ns = nanos(config.timeout);
        let max_lag_ns = nanos(MIN_MAX_LAG).max(HORIZON_TIMEOUTS * timeout_ns);
        let has_response = matches!(config.mode, Mode::Rate { .. });
        let mut plan = Self {
            config: config.clone(),
            options: Options::default(),
            shape: Shape {
                // One request can be later than the limit on lag: the one whose send shows that we are behind.
                highest_ns: if has_response { 1 << 44 } else { timeout_ns.max(1 << 32) },
                has_response,
                has_server_time: config.common.protocol == Name::Native,
                answer_kinds: &[],
                percentiles: config.percentiles.clone(),
            },
            cpus,
            flows,
            window: match config.mode {
                Mode::Ping { .. } => Some(1),
                Mode::Window(window) => Some(window.unwrap_or(DEFAULT_WINDOW * workers)),
                Mode::Rate { .. } => None,
            },
            sizes,
            duration_ns: config.duration.or(config.count.is_none().then_some(DEFAULT_DURATION)).map(nanos),
            timeout_ns,
            max_lag_ns,
        };
        let (framing, space, kinds) = with_protocol!(plan.protocol(), client => (client.framing(), client.id_space(), client.answer_kinds()));
        plan.shape.answer_kinds = kinds;
        plan.options = config.common.options(framing, if is_ping { 1 } else { Options::default().batch })?;
        plan.options = open::resolve_for_workers(&Options { timestamps: config.timestamps, ..plan.options })?;
        // With one request in flight on each flow there is nothing to join, and GRO makes each read dearer.
        plan.options.gro &=
            config.common.gro == Switch::On || plan.window.is_none_or(|window| window > flows);
        if let Some(window) = plan.window {
            let most = Ids::capacity(space, flows / workers).min(MAX_IN_FLIGHT) * workers;
            require(window >= workers, || {
                format!("--window must be at least the number of workers, {workers}.")
            })?;
            require(window <= most, || {
                format!(
                    "with this protocol, size and number of flows, only {most} requests in flight can be told apart. Lower --window."
                )
            })?;
        }
        Ok(plan)
    }

    /// Checks what depends on the target.
    pub fn check_target(&self, target: SocketAddr) -> Result<()> {
        require(target.port() != 0, || "port 0 can't be a target: give the server's port.".into())?;
        let is_group = target.ip().is_multicast() || target.ip() == std::net::Ipv4Addr::BROADCAST;
        require(!is_group && !target.ip().is_unspecified(), || {
            format!("{} is not the address of one host.", target.ip())
        })?;
        let (largest, most) =
            (self.sizes.map_or(0, |(size, reply_size)| size.max(reply_size)), max_udp_payload(target));
        require(self.is_tcp() || largest <= most, || {
            format!("a UDP datagram holds {most} bytes at most. Use --tcp for larger messages.")
        })
    }

    pub fn is_tcp(&self) -> bool {
        self.config.common.transport == Transport::Tcp
    }

    pub fn gso_is_automatic(&self) -> bool {
        self.config.common.gso == Switch::Auto
    }

    /// A new protocol client. Each worker has its own, with its own session and ids.
    pub fn protocol(&self) -> AnyProtocol {
        let (size, reply_size) = self.sizes.unwrap_or_default();
        match (&self.config.queries, self.config.common.protocol) {
            (Some(queries), _) => AnyProtocol::Dns(dns::Client::new(queries.clone(), self.is_tcp())),
            (None, Name::Echo) => AnyProtocol::Echo(echo::Client::new(size)),
            (None, Name::Sockperf) => AnyProtocol::Sockperf(sockperf::Client::new(size)),
            (None, _) => {
                let is_light = self.window == Some(1)
                    || matches!(self.config.mode, Mode::Rate { per_s, .. } if per_s <= TIMED_RATE);
                let timed_every = if is_light { 1 } else { TIMED_EVERY };
                AnyProtocol::Native(native::Client::new(size, reply_size, timed_every))
            }
        }
    }

    /// One worker's share of `total`. The shares add up exactly.
    pub fn share(&self, total: u64, worker: usize) -> u64 {
        let workers = self.cpus.len() as u64;
        total / workers + u64::from((worker as u64) < total % workers)
    }

    pub fn flows_of(&self, worker: usize, target: SocketAddr) -> Flows {
        let earlier: u64 = (0..worker).map(|other| self.share(self.flows as u64, other)).sum();
        Flows {
            target,
            count: self.share(self.flows as u64, worker) as usize,
            first_port: self.config.source_ports.as_ref().map(|ports| ports.start() + earlier as u16),
            largest_message: self.sizes.map_or(0, |(size, reply_size)| size.max(reply_size)),
            are_busy: self
                .window
                .is_some_and(|window| window >= BUSY_WINDOW * self.cpus.len() && 4 * window >= self.flows),
            most_in_flight: self.window,
            connect_timeout: self.config.timeout.max(MIN_CONNECT_TIMEOUT),
        }
    }
}
