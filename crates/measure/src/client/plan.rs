//! Checks a configuration, fills in its defaults and divides it among the workers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use shortwire_base::parameter::{
    BACKGROUND, DURATION, FLOWS, IO, MULTICAST_TTL, ONE_WAY, SOURCE, SOURCE_PORT, TCP, TIMEOUT,
    WINDOW,
};
use shortwire_base::{Context as _, Result, require};
use shortwire_datapath::{Flows, MAX_BATCH, Options, Reuse, max_udp_payload, open};
use shortwire_engine::internal::Pinning;
use shortwire_model::names::{Io, Pacing, Switch, Transport};
use shortwire_model::units::Cpus;
use shortwire_protocols::{Codec, Context, IdSpace, Matching, Protocol, Request, session};
use shortwire_sys::{cpu, limits};

use super::checks;
use super::config::{Config, Exchange, Mode};
use super::workload::{Ordinals, Pace, Workload};
use crate::ids::Ids;
use crate::ledger::{HORIZON_TIMEOUTS, MAX_IN_FLIGHT};
use crate::nanos;
use crate::pacer::Spacing;
use crate::tally::Shape;

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// For each worker: two batches, so that one is with the server while the client handles the other.
const DEFAULT_WINDOW: usize = 128;
/// With this many in flight for each worker, replies queue up anyway, so noticing one sooner gains
/// nothing.
const BUSY_WINDOW: usize = 32;
/// At a rate, there is room for the replies of this long, and as many again.
const UNREAD_S: f64 = 0.005;
const DEFAULT_SOURCES: usize = 256;
const MAX_FLOWS: usize = 65_535;
/// The rates that a worker in a closed loop gets ids for: with a window, and for a ping or RADIUS.
const CEILING_PER_S: f64 = 2e6;
const SLOW_CEILING_PER_S: f64 = 150e3;
/// Ids are released in steps, and an open loop that catches up goes above its rate.
const ID_MARGIN: f64 = 1.25;
const MAX_SPARE_PORTS: usize = 8192;
/// With a connection for each request at a rate, how many a worker may have open.
const DEFAULT_CONNECTIONS: usize = 1000;
const TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_micros(1)..=Duration::from_secs(600);
/// Under load, one request in this many asks for the server's time. A prime never falls in step
/// with the batches.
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
    /// The flows take these in turn. It is empty if the kernel picks the address.
    pub sources: Vec<IpAddr>,
    /// Set in a closed loop.
    pub window: Option<usize>,
    pub duration_ns: Option<u64>,
    pub timeout_ns: u64,
    pub max_lag_ns: u64,
}

/// Without a list, workers take the allowed CPUs from the one that we are on: the scheduler put us
/// where there was room, and so away from a busy server or another client on this host.
fn cpus(config: &Config) -> Result<Vec<Option<usize>>> {
    let common = &config.common;
    let (pinning, default_workers) = match &common.cpus {
        Cpus::Auto => {
            let mut allowed = cpu::allowed().doing("read the CPU affinity")?;
            let here = allowed
                .iter()
                .position(|&cpu| cpu == cpu::current())
                .unwrap_or(0);
            allowed.rotate_left(here);
            (Pinning::To(allowed), 1)
        }
        Cpus::List(list) if !config.is_ping() => (common.pinning(), list.len()),
        _ => (common.pinning(), 1),
    };
    pinning.assign(Some(common.workers.unwrap_or(default_workers)))
}

fn usual_flows(config: &Config) -> usize {
    let facts = config.protocol.protocol().facts();
    let for_protocol = facts.default_flows(config.common.transport).unwrap_or(1);
    let for_sources = config
        .sources
        .map_or(1, |prefix| prefix.usable().min(DEFAULT_SOURCES));
    let descriptors = limits::raise_descriptor_limit() as usize / 2;
    for_protocol.max(for_sources).min(descriptors).max(1)
}

fn count_flows(config: &Config, workers: usize) -> Result<usize> {
    let ports = config.source_ports.as_ref().map(ExactSizeIterator::len);
    let default_flows = match (config.exchange, config.mode) {
        (Exchange::ConnectionPerRequest, Mode::Window(Some(window))) => window,
        (Exchange::ConnectionPerRequest, Mode::Rate { .. }) => DEFAULT_CONNECTIONS * workers,
        (Exchange::RequestsPerConnection(requests), Mode::Window(Some(window))) => {
            usual_flows(config)
                .max(window.div_ceil(requests as usize))
                .next_multiple_of(workers)
        }
        _ => usual_flows(config).next_multiple_of(workers),
    };
    let flows = if config.is_ping() {
        1
    } else {
        config.flows.or(ports).unwrap_or(default_flows)
    };
    require!(
        flows <= MAX_FLOWS,
        "{FLOWS} can be {MAX_FLOWS} at most: each needs a source port."
    );
    require!(
        flows >= workers,
        "each worker needs a flow of its own: use at least {workers} flows, or fewer workers."
    );
    require!(
        ports.is_none_or(|ports| ports >= flows),
        "{flows} flows need {flows} source ports: widen {SOURCE_PORT}."
    );
    Ok(flows)
}

fn window(config: &Config, flows: usize, workers: usize) -> Option<usize> {
    match config.mode {
        Mode::Ping { .. } => Some(1),
        Mode::Window(_) if config.has_connection_per_request() => Some(flows),
        Mode::Window(window) => {
            let each = config.requests_per_connection().unwrap_or(u64::MAX) as usize;
            Some(
                window
                    .unwrap_or(DEFAULT_WINDOW * workers)
                    .min(flows.saturating_mul(each)),
            )
        }
        Mode::Rate { .. } => None,
    }
}

/// The shares of all `parts` add up exactly.
pub fn even_share(total: u64, part: usize, parts: usize) -> u64 {
    total / parts as u64 + u64::from((part as u64) < total % parts as u64)
}

impl Plan {
    pub fn new(config: &Config) -> Result<Self> {
        checks::check(config)?;
        let cpus = cpus(config)?;
        let workers = cpus.len();
        let flows = count_flows(config, workers)?;
        require!(
            TIMEOUTS.contains(&config.timeout),
            "{TIMEOUT} must be between 1us and 10m."
        );
        require!(
            config.duration != Some(Duration::ZERO),
            "{DURATION} must be more than 0."
        );

        let timeout_ns = nanos(config.timeout);
        let duration = match (config.duration, config.count) {
            (None, None) => Some(DEFAULT_DURATION),
            (duration, _) => duration,
        };
        let mut plan = Self {
            config: config.clone(),
            sources: config
                .sources
                .map(|prefix| prefix.spread(flows))
                .unwrap_or_default(),
            options: Options::default(),
            shape: Shape {
                highest_ns: timeout_ns.max(1 << 32),
                has_response: config.is_paced(),
                has_server_time: config.protocol.protocol() == Protocol::Native,
                has_receive_delay: config.timestamps,
                answer_kinds: &[],
                usual_answers: &[],
                percentiles: config.percentiles.clone(),
            },
            cpus,
            flows,
            ports_per_flow: 1,
            window: window(config, flows, workers),
            duration_ns: duration.map(nanos),
            timeout_ns,
            max_lag_ns: nanos(MIN_MAX_LAG).max(HORIZON_TIMEOUTS * timeout_ns),
        };
        let codec = plan.codec();
        plan.shape.answer_kinds = codec.answer_kinds();
        plan.shape.usual_answers = codec.usual_answers();
        if let Matching::ById(IdSpace::Scarce(bits)) = codec.matching() {
            plan.ports_per_flow = plan.ports_for_ids(bits);
        }
        plan.options = plan.datapath_options(&*codec)?;
        plan.check_window(codec.matching())?;
        Ok(plan)
    }

    fn datapath_options(&self, codec: &dyn Codec) -> Result<Options> {
        let config = &self.config;
        let usual_batch = Options::default().batch;
        let batch = match (self.window, codec.matching()) {
            _ if config.is_ping() => 1,
            // A whole pipeline leaves in one write.
            (Some(window), Matching::InOrder) => {
                window.div_ceil(self.flows).clamp(usual_batch, MAX_BATCH)
            }
            _ => usual_batch,
        };
        let mut options = open::resolve_for_workers(&Options {
            timestamps: config.timestamps,
            request_tos: config.dscp.unwrap_or(0) << 2,
            multicast_ttl: config.multicast_ttl.unwrap_or(1),
            ..config.common.options(codec.framing(), batch)?
        })?;
        // With one request in flight on each flow there is nothing to join, and GRO makes each read
        // dearer.
        let may_join = self.window.is_none_or(|window| window > self.flows);
        options.gro &= may_join || config.common.gro == Switch::On;
        // Nor can `sendmmsg` carry more than one, where a ring sends on all flows in one call.
        options.prefers_ring = config.common.io == Io::Auto
            && options.batch > 1
            && !may_join
            && self.keeps_flows_busy()
            && options.busy_poll.is_none();
        Ok(options)
    }

    /// Whether a good share of the flows has a request in flight at all times.
    fn keeps_flows_busy(&self) -> bool {
        let is_wide =
            |window: usize| window >= BUSY_WINDOW * self.cpus.len() && 4 * window >= self.flows;
        self.ports_per_flow == 1 && self.window.is_some_and(is_wide)
    }

    fn check_window(&self, matching: Matching) -> Result<()> {
        let Some(window) = self.window else {
            return Ok(());
        };
        let workers = self.cpus.len();
        let ports_per_worker = self.flows / workers * self.ports_per_flow;
        let most = Ids::capacity(matching, ports_per_worker).min(MAX_IN_FLIGHT) * workers;
        require!(
            window >= workers,
            "{WINDOW} must be at least the number of workers, {workers}."
        );
        require!(
            window <= most,
            "with this protocol, size and number of flows, only {most} requests in flight can be \
             told apart. Lower {WINDOW}."
        );
        Ok(())
    }

    /// Checks what depends on the target.
    pub fn check_target(&self, target: SocketAddr) -> Result<()> {
        let (config, ip) = (&self.config, target.ip());
        require!(
            target.port() != 0,
            "port 0 can't be a target: give the server's port."
        );
        if ip.is_multicast() {
            require!(
                !self.is_tcp() && matches!(config.common.io, Io::Auto | Io::Socket | Io::Mmsg),
                "a multicast group needs UDP, and {IO} socket or mmsg."
            );
            require!(
                !config.is_one_way() && config.background.is_none(),
                "{ONE_WAY} and {BACKGROUND} need one host, not a multicast group."
            );
        } else {
            require!(
                config.multicast_ttl.is_none(),
                "{MULTICAST_TTL} needs a multicast group as the TARGET."
            );
        }
        require!(
            ip != Ipv4Addr::BROADCAST && !ip.is_unspecified(),
            "{ip} is not the address of one host."
        );
        if let Some(prefix) = config.sources {
            require!(
                !ip.is_multicast(),
                "{SOURCE} needs one host as the TARGET, not a multicast group."
            );
            require!(
                prefix.network().is_ipv4() == ip.is_ipv4(),
                "{SOURCE} {prefix} and the target {ip} must both be IPv4, or both IPv6."
            );
        }
        let most = max_udp_payload(target);
        require!(
            self.is_tcp() || self.largest_message() <= most,
            "a UDP datagram holds {most} bytes at most. Use {TCP} for larger messages."
        );
        Ok(())
    }

    /// As far as it is known before the run.
    fn largest_message(&self) -> usize {
        match self.config.protocol.sizes() {
            Some(sizes) => sizes.request.max(sizes.reply),
            None => self.codec().request_len(Request::numbered(0)),
        }
    }

    pub fn is_tcp(&self) -> bool {
        self.config.common.transport == Transport::Tcp
    }

    pub fn gso_is_automatic(&self) -> bool {
        self.config.common.gso == Switch::Auto
    }

    pub fn codec_context(&self) -> Context {
        let is_slow = matches!(self.config.mode, Mode::Rate { per_s, .. } if per_s <= TIMED_RATE);
        let is_light = is_slow || self.window == Some(1);
        let timed_every = if is_light { 1 } else { TIMED_EVERY };
        Context {
            transport: self.config.common.transport,
            is_http: self
                .config
                .tls
                .as_ref()
                .is_some_and(|tls| tls.https.is_some()),
            timed_every,
        }
    }

    /// For questions about the protocol. Each worker has its own.
    pub fn codec(&self) -> Box<dyn Codec> {
        self.config.protocol.boxed_codec(self.codec_context())
    }

    /// Makes requests of the warm-up's kind, to be sent before the run.
    pub fn probes(&self) -> impl Fn(u64) -> Vec<u8> + use<> {
        let codec = self.codec();
        move |number| {
            let request = Request {
                counted: false,
                ..Request::numbered(number)
            };
            let mut message = vec![0; codec.request_len(request)];
            codec.write(request, &mut message);
            message
        }
    }

    /// How long an id rests. The margin is for the moment between taking the id and sending.
    pub fn id_hold_ns(&self) -> u64 {
        HORIZON_TIMEOUTS * self.timeout_ns + 1_000_000
    }

    /// The most requests that a worker sends within one hold, with those that it was behind by. A
    /// capture's bursts can be far above its mean rate.
    fn most_per_hold(&self) -> Option<usize> {
        match self.config.mode {
            Mode::Rate { per_s, pacing } if pacing != Pacing::Captured => {
                let seconds = (self.id_hold_ns() + self.max_lag_ns) as f64 / 1e9;
                Some((ID_MARGIN * per_s * seconds) as usize / self.cpus.len())
            }
            _ => None,
        }
    }

    /// How many source ports each flow needs, so that ids of `bits` last for as long as they must
    /// rest.
    fn ports_for_ids(&self, bits: u32) -> usize {
        let config = &self.config;
        let ceiling = if self.window == Some(1) || bits <= 8 {
            SLOW_CEILING_PER_S
        } else {
            CEILING_PER_S
        };
        let per_s = match config.mode {
            Mode::Rate { per_s, .. } => per_s,
            Mode::Ping { interval } => ceiling.min(1.0 / interval.as_secs_f64()),
            Mode::Window(_) => ceiling * self.cpus.len() as f64,
        };

        // The ids that rest at once are those of one hold, or of the whole run if that is shorter.
        let warmup_s = config.warmup.as_secs_f64();
        let mut seconds = self.id_hold_ns() as f64 / 1e9;
        if let Some(duration_ns) = self.duration_ns {
            seconds = seconds.min(warmup_s + duration_ns as f64 / 1e9);
        }
        let mut resting = per_s * seconds;
        if let Some(count) = config.count {
            resting = resting.min(count as f64 + per_s * warmup_s);
        }

        let wanted = (ID_MARGIN * resting / (self.flows << bits) as f64).ceil() as usize;
        let most_ports = match &config.source_ports {
            Some(ports) => ports.len(),
            None => MAX_SPARE_PORTS.min(limits::raise_descriptor_limit() as usize / 2),
        };
        wanted.min(most_ports / self.flows).max(1)
    }

    /// One worker's share of `total`.
    pub fn share(&self, total: u64, worker: usize) -> u64 {
        even_share(total, worker, self.cpus.len())
    }

    /// A worker sends only while it has no more than this in flight.
    ///
    /// Past the kernel's stack a receive is free, so a worker would make a send call for nearly
    /// each reply. One that doesn't spin is to spare its CPU, and lets a few gather. Over TCP that
    /// would delay our ACKs too, for which a server with Nagle's algorithm waits.
    fn refill_at(&self, worker: usize) -> usize {
        let common = &self.config.common;
        match self.window {
            Some(window) if common.io.is_bypass() && !common.spin => {
                let own = self.share(window as u64, worker) as usize;
                own - (own / 16).min(self.options.batch / 8)
            }
            _ => usize::MAX,
        }
    }

    /// A flow gets several requests in a row only where the window holds that many for every flow
    /// anyway.
    fn requests_per_turn(&self) -> usize {
        if self.config.is_one_way() {
            return usize::MAX;
        }
        let count = self.config.count.unwrap_or(u64::MAX) as usize;
        self.window.unwrap_or(0).min(count) / self.flows
    }

    fn ordinals(&self, worker: usize) -> Ordinals {
        let stride = self.config.queries_between + 1;
        Ordinals {
            first: self.config.first_query + stride * worker as u64,
            step: stride * self.cpus.len() as u64,
        }
    }

    /// A worker's gaps, and how many of the run's mean gaps it starts after the first worker.
    fn spacing(&self, pacing: Pacing, worker: usize) -> (Spacing, f64) {
        match (pacing, self.config.timing()) {
            (Pacing::Captured, Some(timing)) => {
                let Ordinals { first, step } = self.ordinals(worker);
                let gaps = timing.gaps_between(0, first) / (self.config.queries_between + 1) as f64;
                (
                    Spacing::Captured {
                        timing: timing.clone(),
                        next: first,
                        step,
                    },
                    gaps,
                )
            }
            (Pacing::Poisson, _) => (Spacing::Poisson, worker as f64),
            _ => (Spacing::Even, worker as f64),
        }
    }

    fn pace(&self, worker: usize) -> Pace {
        let workers = self.cpus.len();
        match self.config.mode {
            Mode::Ping { interval } => Pace::Closed {
                window: 1,
                gap_ns: nanos(interval),
            },
            Mode::Window(_) => {
                let window = self.share(self.window.unwrap_or(1) as u64, worker);
                Pace::Closed {
                    window: window as usize,
                    gap_ns: 0,
                }
            }
            Mode::Rate { per_s, pacing } => {
                let gaps_ns = |gaps: f64| (gaps * 1e9 / per_s) as u64;
                let (spacing, gaps_before) = self.spacing(pacing, worker);
                Pace::Open {
                    per_s: per_s / workers as f64,
                    spacing,
                    offset_ns: gaps_ns(gaps_before),
                    excess_ns: gaps_ns((workers - 1) as f64),
                }
            }
        }
    }

    pub fn workload(&self, worker: usize) -> Workload {
        let config = &self.config;
        Workload {
            pace: self.pace(worker),
            is_one_way: config.is_one_way(),
            warmup_ns: nanos(config.warmup),
            duration_ns: self.duration_ns,
            count: config.count.map(|count| self.share(count, worker)),
            timeout_ns: self.timeout_ns,
            max_lag_ns: self.max_lag_ns,
            id_hold_ns: self.id_hold_ns(),
            most_per_hold: self.most_per_hold(),
            flows: self.share(self.flows as u64, worker) as usize,
            ports_per_flow: self.ports_per_flow,
            requests_per_turn: self.requests_per_turn(),
            refill_at: self.refill_at(worker),
            ordinals: self.ordinals(worker),
            is_probe: config.is_probe,
            reconnects: !config.has_connection_per_request(),
            is_datagram: !self.is_tcp(),
            has_handshakes: config.tls.is_some(),
            spins: config.common.spin,
            shape: self.shape.clone(),
        }
    }

    pub fn flows_before(&self, worker: usize) -> u64 {
        (0..worker)
            .map(|other| self.share(self.flows as u64, other))
            .sum()
    }

    pub fn flows_of(&self, worker: usize, target: SocketAddr) -> Result<Flows> {
        let config = &self.config;
        let earlier_ports = (self.flows_before(worker) as usize * self.ports_per_flow) as u16;
        let own_flows = self.share(self.flows as u64, worker) as usize;
        let own_sources = self
            .sources
            .iter()
            .cycle()
            .skip(self.flows_before(worker) as usize)
            .take(own_flows);
        Ok(Flows {
            target,
            count: own_flows * self.ports_per_flow,
            sources: own_sources.copied().collect(),
            first_port: config
                .source_ports
                .as_ref()
                .map(|ports| ports.start() + earlier_ports),
            reuse: match config.exchange {
                Exchange::ConnectionPerRequest => Reuse::Never,
                Exchange::RequestsPerConnection(requests) => Reuse::UpTo(requests),
                _ => Reuse::Unlimited,
            },
            sessions: session::layers(config.tls.as_ref(), self.codec().greeting(), target)?,
            largest_message: self.largest_message(),
            are_busy: self.keeps_flows_busy(),
            most_in_flight: match config.mode {
                Mode::Rate { per_s, .. } => Some((per_s * UNREAD_S) as usize / self.cpus.len()),
                _ => self.window,
            },
            depth: self
                .window
                .filter(|_| own_flows > 1)
                .map(|window| window.div_ceil(self.flows)),
            connect_timeout: config.timeout.max(MIN_CONNECT_TIMEOUT),
            request_timeout: config.timeout,
        })
    }
}
