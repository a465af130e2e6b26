//! `serve`: the engine with one of our protocols as its handler.

mod handlers;
mod sessions;

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use shortwire_datapath::stream::{Framing, MAX_MESSAGE};
use shortwire_datapath::{self as datapath, Error, Options, Reasons, Result};
use shortwire_engine::internal::{self, Settings};
use shortwire_engine::{Server, WorkerStats};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::{Protocol, Steer, Switch, Transport};
use shortwire_model::serve::{Serve, Served, Setup, Worker};
use shortwire_model::units::show_count;
use shortwire_sys::{clock, limits, stop::Stop};

use crate::common::{self, Common, Family, breakdown, nanos};
use crate::protocol::{native, sockperf};
use sessions::Sessions;

/// A worker can't be stopped in the middle of a request.
const MAX_WORK: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub common: Common,
    /// An empty host means all addresses, and no port the protocol's own.
    pub listen: Endpoint,
    pub steer: Steer,
    pub work: Duration,
    pub max_reply: Option<usize>,
    pub ip_id_shortcut: Switch,
    pub stall_timeout: Option<Duration>,
}

impl Config {
    /// Finds what is wrong with the settings on any host.
    pub fn check(&self) -> Result<()> {
        self.options().map(drop)
    }

    fn options(&self) -> Result<Options> {
        let Common { protocol, transport, .. } = self.common;
        let framing = match protocol {
            Protocol::Native => native::FRAMING,
            Protocol::Echo => Framing::Any,
            Protocol::Sockperf => sockperf::FRAMING,
            Protocol::Dns => {
                return Err(Error::invalid(
                    "shortwire has no DNS server: --protocol dns is for measuring yours. It serves native, echo and sockperf.",
                ));
            }
        };
        let is_tcp = transport == Transport::Tcp;
        let problems = [
            (self.work > MAX_WORK, "--work can be 1s at most."),
            (
                self.max_reply.is_some() && protocol != Protocol::Native,
                "--max-reply needs --protocol native: other replies are as long as their requests.",
            ),
            (self.max_reply > Some(MAX_MESSAGE), "--max-reply can be 1MiB at most."),
            (
                self.stall_timeout.is_some() && !is_tcp,
                "--stall-timeout applies to connections, so it needs --tcp.",
            ),
            (
                self.stall_timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)),
                "--stall-timeout must be at least 1ms.",
            ),
            (self.ip_id_shortcut == Switch::On && is_tcp, "--ip-id-shortcut applies only to UDP."),
        ];
        if let Some((_, problem)) = problems.iter().find(|(applies, _)| *applies) {
            return Err(Error::invalid(*problem));
        }
        // In a batch, each reply would wait for the work on all the others.
        let batch = if self.work.is_zero() { Options::default().batch } else { 1 };
        let options = self.common.options(framing, batch)?;
        Ok(Options {
            ip_id_shortcut: self.ip_id_shortcut != Switch::Off,
            stall_timeout: self.stall_timeout.unwrap_or(options.stall_timeout),
            ..options
        })
    }

    fn address(&self) -> Result<SocketAddr> {
        let port = self.listen.port.unwrap_or(self.common.protocol.default_port());
        match self.listen.host.as_str() {
            "" => Ok((Ipv6Addr::UNSPECIFIED, port).into()),
            host => common::resolve(host, port, Family::Any),
        }
    }
}

/// A server that is answering.
pub struct Serving {
    server: Server,
    config: Config,
    options: Options,
    cpus: Vec<Option<usize>>,
    started: (SystemTime, u64),
}

/// Starts a server. It runs until `stop` is raised, and raises `stop` if a worker fails.
pub fn start(config: &Config, stop: &Stop) -> Result<Serving> {
    limits::raise_descriptor_limit();
    let common = &config.common;
    let options = config.options()?;
    let cpus = common.pinning().assign(common.workers)?;
    let (work_ns, max_reply) = (nanos(config.work), config.max_reply.unwrap_or(0));
    let settings = Settings {
        workers: Some(cpus.len()),
        pinning: common.pinning(),
        steer: match config.steer {
            Steer::Shared => datapath::Steer::Shared,
            Steer::Hash => datapath::Steer::Hash,
            Steer::Cpu => datapath::Steer::Cpu,
        },
        spin: common.spin,
        max_reply,
        options: options.clone(),
        stop: Some(stop.clone()),
        ..Settings::new(config.address()?)
    };
    let server = match common.protocol {
        Protocol::Echo => {
            let guards_against_loops = common.transport == Transport::Udp;
            internal::start(&settings, |_| handlers::Echo { guards_against_loops, work_ns })
        }
        Protocol::Sockperf => internal::start(&settings, |_| handlers::Sockperf { work_ns }),
        _ => {
            let sessions = Arc::new(Sessions::new(cpus.len()));
            internal::start(&settings, |worker| handlers::Native {
                sessions: Arc::clone(&sessions),
                worker,
                max_reply,
                work_ns,
            })
        }
    }?;
    Ok(Serving {
        server,
        config: config.clone(),
        options,
        cpus,
        started: (SystemTime::now(), clock::now_ns()),
    })
}

impl Serving {
    pub fn address(&self) -> SocketAddr {
        self.server.local_addr()
    }

    pub fn io(&self) -> shortwire_model::names::Io {
        common::io_name(self.options.io)
    }

    /// The CPU of each worker.
    pub fn cpus(&self) -> &[Option<usize>] {
        &self.cpus
    }

    /// Stops the server, and returns its report.
    pub fn finish(self) -> Result<Serve> {
        let (listen, io) = (self.address().to_string(), self.io());
        let Self { server, config, options, started, .. } = self;
        let workers = server.stop().map_err(|error| Error::failed(error.to_string()))?;
        let common = &config.common;
        let mut report = internal::details(&workers[0]).report.clone();
        for other in workers.iter().map(|worker| &internal::details(worker).report) {
            report.gso &= other.gso;
            report.can_busy_poll |= other.can_busy_poll;
        }
        let total = served(&workers, common);
        let mut notes = common.notes(&report, total.request_bytes > 0);
        if let Some(refused) =
            total.connections_closed.as_ref().and_then(|closed| closed.get("descriptor_limit"))
        {
            notes.push(format!(
                "{} connections were closed at once, because this process may have only {} descriptors open. Raise the limit with `ulimit -n`.",
                show_count(*refused),
                limits::descriptor_limit()
            ));
        }
        Ok(Serve {
            version: DOCUMENT_VERSION,
            listen,
            transport: common.transport,
            protocol: common.protocol,
            io,
            started_at: common::timestamp(started.0),
            duration_ns: clock::now_ns() - started.1,
            total,
            workers: workers
                .chunks(1)
                .map(|one| Worker { cpu: one[0].cpu(), served: served(one, common) })
                .collect(),
            setup: Setup {
                steer: config.steer,
                spin: common.spin,
                busy_poll_ns: options.busy_poll.map(nanos),
                work_ns: nanos(config.work),
                batch: options.batch,
                gso: report.gso,
                gro: report.gro,
                ip_id_shortcut: report.ip_id_shortcut,
                max_reply_bytes: config.max_reply,
                interface: options.interface,
                receive_buffer_bytes: report.receive_buffer_bytes,
                congestion: report.congestion.clone(),
            },
            host: common::this_host(),
            notes,
        })
    }
}

fn served(workers: &[WorkerStats], common: &Common) -> Served {
    let sum = |count: fn(&WorkerStats) -> u64| workers.iter().map(count).sum();
    let (mut drops, mut closed, mut icmp) = (Reasons::default(), Reasons::default(), Reasons::default());
    for worker in workers {
        worker.drops().for_each(|(reason, count)| drops.add(reason, count));
        closed.merge(&internal::details(worker).report.closed);
        icmp.merge(&internal::details(worker).report.icmp);
    }
    let is_tcp = common.transport == Transport::Tcp;
    let has_messages = !(is_tcp && common.protocol == Protocol::Echo);
    Served {
        requests: has_messages.then(|| sum(WorkerStats::requests)),
        replies: has_messages.then(|| sum(WorkerStats::replies)),
        request_bytes: sum(|worker| internal::details(worker).request_bytes),
        dropped: drops.total(),
        drops: breakdown(&drops),
        connections: is_tcp.then(|| sum(|worker| internal::details(worker).report.connections)),
        connections_closed: is_tcp.then(|| breakdown(&closed)),
        icmp_errors: breakdown(&icmp),
        cpu_ns: Some(sum(|worker| internal::details(worker).cpu_ns)),
    }
}
