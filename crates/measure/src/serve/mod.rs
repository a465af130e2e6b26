//! `serve`: the engine with one of our protocols as its handler, or the same protocols inside the kernel.

mod config;
mod document;
mod handlers;
mod sessions;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use shortwire_base::{Error, Result};
use shortwire_datapath::{self as datapath, CpuCounts, Options, Reflector, Report};
use shortwire_engine::Server;
use shortwire_engine::internal::{self, Details, Settings};
use shortwire_model::names::{Io, Protocol, Steer, Switch, Transport};
use shortwire_model::serve::Serve;
use shortwire_sys::{clock, limits, stop::Stop, xdp};

pub use config::Config;

use crate::common;
use crate::egress;
use crate::nanos;
use sessions::Sessions;

enum Answering {
    Workers(Server),
    Kernel(Reflector),
}

/// A server that is answering.
pub struct Serving {
    answering: Answering,
    config: Config,
    options: Options,
    cpus: Vec<Option<usize>>,
    started: (SystemTime, u64),
}

/// The native protocol's handler for each of `workers`.
pub fn native_handlers(workers: usize, max_reply: usize, work_ns: u64) -> impl Fn(usize) -> handlers::Native {
    let sessions = Arc::new(Sessions::new(workers));
    move |worker| handlers::Native { sessions: Arc::clone(&sessions), worker, max_reply, work_ns }
}

fn start_workers(config: &Config, options: &Options, stop: &Stop) -> Result<(Server, Vec<Option<usize>>)> {
    let common = &config.common;
    let (work_ns, max_reply) = (nanos(config.work), config.max_reply.unwrap_or(0));
    let address = config.address()?;
    let gso = match common.gso {
        Switch::Auto => !egress::replies_may_stay_joined(address.ip(), common.interface.as_deref()),
        _ => options.gso,
    };
    let settings = Settings {
        workers: common.workers,
        pinning: common.pinning(),
        steer: match config.steer {
            Steer::Shared => datapath::Steer::Shared,
            Steer::Hash => datapath::Steer::Hash,
            Steer::Cpu => datapath::Steer::Cpu,
        },
        spin: common.spin,
        max_reply,
        options: Options { gso, ..options.clone() },
        stop: Some(stop.clone()),
        ..Settings::new(address)
    };
    let cpus = settings.cpus()?;
    crate::refuse(&[(
        config.peer_socket == Switch::On && (cpus.len() > 1 || address.ip().is_multicast()),
        "--peer-socket needs --workers 1, and no multicast group.",
    )])?;
    let settings = Settings { workers: Some(cpus.len()), ..settings };
    let guards_against_loops = common.transport == Transport::Udp;
    let server = match common.protocol {
        Protocol::Echo => internal::start(&settings, |_| handlers::Echo { guards_against_loops, work_ns }),
        Protocol::Sockperf => internal::start(&settings, |_| handlers::Sockperf { work_ns }),
        _ => internal::start(&settings, native_handlers(cpus.len(), max_reply, work_ns)),
    };
    Ok((server?, cpus))
}

fn start_in_kernel(config: &Config, options: &Options) -> Result<Reflector> {
    let protocol = match config.common.protocol {
        Protocol::Echo => xdp::Protocol::Echo,
        Protocol::Sockperf => xdp::Protocol::Sockperf,
        _ => xdp::Protocol::Native,
    };
    Reflector::start(config.address()?, options, protocol, config.max_reply.unwrap_or(0))
}

/// Starts a server. Its workers run until `stop` is raised, and raise it if one of them fails.
pub fn start(config: &Config, stop: &Stop) -> Result<Serving> {
    limits::raise_descriptor_limit();
    let options = config.options()?;
    let (answering, cpus) = match config.common.io {
        Io::Xdp => (Answering::Kernel(start_in_kernel(config, &options)?), Vec::new()),
        _ => {
            start_workers(config, &options, stop).map(|(server, cpus)| (Answering::Workers(server), cpus))?
        }
    };
    Ok(Serving {
        answering,
        config: config.clone(),
        options,
        cpus,
        started: (SystemTime::now(), clock::now_ns()),
    })
}

impl Serving {
    pub fn address(&self) -> SocketAddr {
        match &self.answering {
            Answering::Workers(server) => server.local_addr(),
            Answering::Kernel(reflector) => reflector.address(),
        }
    }

    pub fn io(&self) -> Io {
        common::io_name(self.options.io)
    }

    /// The CPU of each worker. A server inside the kernel has none.
    pub fn cpus(&self) -> &[Option<usize>] {
        &self.cpus
    }

    /// Stops the server, and returns its report.
    pub fn finish(self) -> Result<Serve> {
        let address = self.address();
        let (report, workers): (Report, Vec<Details>) = match self.answering {
            Answering::Workers(server) => {
                let stats = server.stop().map_err(|error| Error::failed(error.to_string()))?;
                let workers: Vec<Details> = stats.into_iter().map(internal::details).collect();
                (common::merged(workers.iter().map(|worker| &worker.report)).unwrap_or_default(), workers)
            }
            Answering::Kernel(reflector) => {
                let (report, cpus) = reflector.finish()?;
                let as_worker = |CpuCounts { cpu, requests, request_bytes, replies, drops }| Details {
                    cpu: Some(cpu),
                    requests,
                    request_bytes,
                    answered: replies,
                    declined: drops,
                    ..Details::default()
                };
                (report, cpus.into_iter().map(as_worker).collect())
            }
        };
        Ok(Serve {
            listen: address.to_string(),
            started_at: crate::timestamp(self.started.0),
            duration_ns: clock::now_ns() - self.started.1,
            ..document::describe(&self.config, &self.options, &report, &workers)
        })
    }
}
