//! Checks a configuration, fills in its defaults and divides it among the workers.

use std::net::SocketAddr;
use std::time::Duration;

use shortwire_base::{Context, Result};
use shortwire_datapath::{Flows, Options, max_udp_payload, open};
use shortwire_engine::internal::Pinning;
use shortwire_model::names::{Io, Protocol as Name, Switch, Transport};
use shortwire_model::units::Cpus;
use shortwire_sys::{cpu, limits};

use super::content::{AnyProtocol, with_protocol};
use super::{Config, Mode};
use crate::ids::Ids;
use crate::ledger::{HORIZON_TIMEOUTS, MAX_IN_FLIGHT};
use crate::protocol::{IdSpace, Protocol};
use crate::tally::Shape;
use crate::{nanos, refuse, require};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// For each worker: two batches, so that one is with the server while the client handles the other.
const DEFAULT_WINDOW: usize = 128;
/// With this many in flight for each worker, replies queue up anyway, so noticing one sooner gains nothing.
const BUSY_WINDOW: usize = 32;
const MAX_FLOWS: usize = 65_535;
/// The rates that a worker in a closed loop gets ids for: with a window, and for a ping or RADIUS.
const CEILING_PER_S: f64 = 2e6;
const SLOW_CEILING_PER_S: f64 = 150e3;
/// Ids are released in steps, and an open loop that catches up goes above its rate.
const ID_MARGIN: f64 = 1.25;
const MAX_SPARE_PORTS: usize = 8192;
/// With a connection for each request at a rate, how many a worker may have open.
const DEFAULT_CONNECTIONS: usize = 1000;
const TIMEOUTS: std::ops::RangeInclusive<Duration> = Duration::from_micros(1)..=Duration::from_secs(600);
/// Under load, one request in this many asks for the server's time. A prime never falls in step with the batches.
const TIMED_EVERY: u64 = 61;
/// Below this rate the server can afford to time them all.
const TIMED_RATE: f64 = 50e3;
/// A sender that is further behind than this, and than the horizon, skips requests.
const MIN_MAX_LAG: Duration = Duration::from_secs(5);
/// Long enough for one lost SYN, which the kernel repeats after a second.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Plan {
    pub config: Config,
    pub options: Options,
    pub shape: Shape,
    pub cpus: Vec<Option<usize>>,
    pub flows: usize,
    pub ports_per_flow: usize,
    /// Set in a closed loop.
    pub window: Option<usize>,
    /// The sizes of requests and replies, where the protocol lets us choose them.
    pub sizes: Option<(usize, usize)>,
    pub duration_ns: Option<u64>,
    pub timeout_ns: u64,
    pub max_lag_ns: u64,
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

/// Refuses the ways of sending that don't go together.
fn check_kind(config: &Config) -> Result<()> {
    let (is_tcp, dials) = (config.common.transport == Transport::Tcp, config.connection_per_request);
    refuse(&[
        (dials && !is_tcp, "--connection-per-request needs --tcp."),
        (
            dials && config.source_ports.is_some(),
            "--connection-per-request takes a new source port each time: drop --source-port.",
        ),
        (
            dials
                && matches!(config.mode, Mode::Window(Some(window)) if config.flows.is_some_and(|flows| flows != window)),
            "with --connection-per-request a flow has one request in flight: give --window or --flows.",
        ),
        (
            config.one_way && (is_tcp || config.common.protocol != Name::Native),
            "--one-way needs the native protocol over UDP, since `shortwire serve` does the counting.",
        ),
        (
            config.one_way && config.content.reply_size.is_some(),
            "--one-way gets no replies: drop --reply-size.",
        ),
    ])
}

/// The shares of all `parts` add up exactly.
pub fn even_share(total: u64, part: usize, parts: usize) -> u64 {
    total / parts as u64 + u64::from((part as u64) < total % parts as u64)
}

impl Plan {
    pub fn new(config: &Config) -> Result<Self> {
        check_kind(config)?;
        let sizes = config.content.check(&config.common)?;
        let cpus = cpus(config)?;
        let workers = cpus.len();
        let is_ping = matches!(config.mode, Mode::Ping { .. });
        let ports = config.source_ports.as_ref().map(ExactSizeIterator::len);
        let dials = config.connection_per_request;
        let default_flows = match config.mode {
            Mode::Window(Some(window)) if dials => window,
            Mode::Rate { .. } if dials => DEFAULT_CONNECTIONS * workers,
            _ => workers,
        };
        let flows = if is_ping { 1 } else { config.flows.or(ports).unwrap_or(default_flows) };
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
                highest_ns: timeout_ns.max(1 << 32),
                has_response,
                has_server_time: config.common.protocol == Name::Native,
                has_receive_delay: config.timestamps,
                answer_kinds: &[],
                percentiles: config.percentiles.clone(),
            },
            cpus,
            flows,
            ports_per_flow: 1,
            window: match config.mode {
                Mode::Ping { .. } => Some(1),
                Mode::Window(_) if dials => Some(flows),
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
        if let IdSpace::Scarce(bits) = space {
            plan.ports_per_flow = plan.ports_for_ids(bits);
        }
        plan.options = config.common.options(framing, if is_ping { 1 } else { Options::default().batch })?;
        plan.options = open::resolve_for_workers(&Options {
            timestamps: config.timestamps,
            request_tos: config.dscp.unwrap_or(0) << 2,
            multicast_ttl: config.multicast_ttl.unwrap_or(1),
            ..plan.options
        })?;
        // With one request in flight on each flow there is nothing to join, and GRO makes each read dearer.
        plan.options.gro &=
            config.common.gro == Switch::On || plan.window.is_none_or(|window| window > flows);
        if let Some(window) = plan.window {
            let most =
                Ids::capacity(space, flows / workers * plan.ports_per_flow).min(MAX_IN_FLIGHT) * workers;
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
        let is_group = target.ip().is_multicast();
        let is_on_udp_sockets =
            !self.is_tcp() && matches!(self.config.common.io, Io::Auto | Io::Socket | Io::Mmsg);
        refuse(&[
            (is_group && !is_on_udp_sockets, "a multicast group needs UDP, and --io socket or mmsg."),
            (
                is_group && (self.config.one_way || self.config.background.is_some()),
                "--one-way and --background need one host, not a multicast group.",
            ),
            (
                !is_group && self.config.multicast_ttl.is_some(),
                "--multicast-ttl needs a multicast group as the TARGET.",
            ),
        ])?;
        require(target.ip() != std::net::Ipv4Addr::BROADCAST && !target.ip().is_unspecified(), || {
            format!("{} is not the address of one host.", target.ip())
        })?;
        let (largest, most) = (self.largest_message(), max_udp_payload(target));
        require(self.is_tcp() || largest <= most, || {
            format!("a UDP datagram holds {most} bytes at most. Use --tcp for larger messages.")
        })
    }

    /// As far as it is known before the run.
    fn largest_message(&self) -> usize {
        let first_request = || with_protocol!(self.protocol(), client => client.request_len(0));
        self.sizes.map_or_else(first_request, |(size, reply_size)| size.max(reply_size))
    }

    pub fn is_tcp(&self) -> bool {
        self.config.common.transport == Transport::Tcp
    }

    pub fn gso_is_automatic(&self) -> bool {
        self.config.common.gso == Switch::Auto
    }

    /// A new protocol client. Each worker has its own, with its own session and ids.
    pub fn protocol(&self) -> AnyProtocol {
        let is_light = self.window == Some(1)
            || matches!(self.config.mode, Mode::Rate { per_s, .. } if per_s <= TIMED_RATE);
        self.config.content.protocol(&self.config.common, if is_light { 1 } else { TIMED_EVERY })
    }

    /// How long an id rests. The margin is for the moment between taking the id and sending.
    pub fn id_hold_ns(&self) -> u64 {
        HORIZON_TIMEOUTS * self.timeout_ns + 1_000_000
    }

    /// How many source ports each flow needs, so that ids of `bits` last for as long as they must rest.
    fn ports_for_ids(&self, bits: u32) -> usize {
        let (config, workers) = (&self.config, self.cpus.len() as f64);
        let ceiling = if self.window == Some(1) || bits <= 8 { SLOW_CEILING_PER_S } else { CEILING_PER_S };
        let per_s = match config.mode {
            Mode::Rate { per_s, .. } => per_s,
            Mode::Ping { interval } => ceiling.min(1.0 / interval.as_secs_f64()),
            Mode::Window(_) => ceiling * workers,
        };
        let warmup_s = config.warmup.as_secs_f64();
        let seconds = (self.id_hold_ns() as f64 / 1e9)
            .min(self.duration_ns.map_or(f64::MAX, |ns| warmup_s + ns as f64 / 1e9));
        let requests =
            (per_s * seconds).min(config.count.map_or(f64::MAX, |count| count as f64 + per_s * warmup_s));
        let wanted = (ID_MARGIN * requests / (self.flows << bits) as f64).ceil() as usize;
        let most = config.source_ports.as_ref().map_or_else(
            || MAX_SPARE_PORTS.min(limits::raise_descriptor_limit() as usize / 2),
            ExactSizeIterator::len,
        );
        wanted.min(most / self.flows).max(1)
    }

    /// One worker's share of `total`.
    pub fn share(&self, total: u64, worker: usize) -> u64 {
        even_share(total, worker, self.cpus.len())
    }

    /// A worker sends only while it has no more than this in flight.
    ///
    /// Past the kernel's stack a receive is free, so a worker would make a send call for nearly each reply. One that
    /// doesn't spin is to spare its CPU, and lets a few gather.
    pub fn refill_at(&self, worker: usize) -> usize {
        let gathers = self.config.common.io.is_bypass() && !self.config.common.spin;
        let window = self.window.filter(|_| gathers).map(|window| self.share(window as u64, worker) as usize);
        window.map_or(usize::MAX, |window| window - (window / 16).min(self.options.batch / 8))
    }

    pub fn flows_before(&self, worker: usize) -> u64 {
        (0..worker).map(|other| self.share(self.flows as u64, other)).sum()
    }

    pub fn flows_of(&self, worker: usize, target: SocketAddr) -> Flows {
        let earlier = self.flows_before(worker);
        Flows {
            target,
            count: self.share(self.flows as u64, worker) as usize * self.ports_per_flow,
            first_port: self
                .config
                .source_ports
                .as_ref()
                .map(|ports| ports.start() + (earlier as usize * self.ports_per_flow) as u16),
            connection_lifetime: self.config.connection_per_request.then_some(self.config.timeout),
            largest_message: self.largest_message(),
            are_busy: self.ports_per_flow == 1
                && self.window.is_some_and(|window| {
                    window >= BUSY_WINDOW * self.cpus.len() && 4 * window >= self.flows
                }),
            most_in_flight: self.window,
            connect_timeout: self.config.timeout.max(MIN_CONNECT_TIMEOUT),
        }
    }
}
