//! `serve`: the engine with one of our protocols as its handler, or the same protocols inside the
//! kernel.

mod builder;
mod config;
mod document;
mod handlers;
mod sessions;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use shortwire_base::parameter::{PEER_SOCKET, WORKERS};
use shortwire_base::{Result, require};
use shortwire_datapath::{CpuCounts, Options, Reflector, Report};
use shortwire_engine::Server;
use shortwire_engine::internal::{self, Details};
use shortwire_model::names::{Io, Switch, Transport};
use shortwire_model::serve::Serve;
use shortwire_protocols::Protocol;
use shortwire_sys::{clock, limits, stop::Stop, xdp};

pub use config::Config;

use crate::common;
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
    started_at: SystemTime,
    started_ns: u64,
}

/// The native protocol's handler for each of `workers`.
pub fn native_handlers(
    workers: usize,
    max_reply: usize,
    work_ns: u64,
) -> impl Fn(usize) -> handlers::Native {
    let sessions = Arc::new(Sessions::new(workers));
    move |worker| handlers::Native {
        sessions: Arc::clone(&sessions),
        worker,
        max_reply,
        work_ns,
    }
}

fn start_workers(
    config: &Config,
    options: &Options,
    stop: &Stop,
) -> Result<(Server, Vec<Option<usize>>)> {
    let address = config.address()?;
    let stop = stop.clone();
    let builder = builder::of(config, options, address).on_exit(move || stop.raise());
    let cpus = builder.planned_cpus().map_err(internal::cause)?;
    require!(
        config.peer_socket != Switch::On || (cpus.len() == 1 && !address.ip().is_multicast()),
        "{PEER_SOCKET} needs {WORKERS} 1, and no multicast group."
    );

    let builder = builder.workers(cpus.len());
    let work_ns = nanos(config.work);
    let guards_against_loops = config.common.transport == Transport::Udp;
    let server = match config.protocol {
        Protocol::Echo => builder.start(|_| handlers::Echo {
            guards_against_loops,
            work_ns,
        }),
        Protocol::Sockperf => builder.start(|_| handlers::Sockperf { work_ns }),
        _ => builder.start(native_handlers(
            cpus.len(),
            config.max_reply.unwrap_or(0),
            work_ns,
        )),
    };
    Ok((server.map_err(internal::cause)?, cpus))
}

fn start_in_kernel(config: &Config, options: &Options) -> Result<Reflector> {
    let protocol = match config.protocol {
        Protocol::Echo => xdp::Protocol::Echo,
        Protocol::Sockperf => xdp::Protocol::Sockperf,
        _ => xdp::Protocol::Native,
    };
    Reflector::start(
        config.address()?,
        options,
        protocol,
        config.max_reply.unwrap_or(0),
    )
}

/// A server inside the kernel has no workers, so each CPU is reported as one.
fn as_worker(counts: CpuCounts) -> Details {
    Details {
        cpu: Some(counts.cpu),
        requests: counts.requests,
        request_bytes: counts.request_bytes,
        answered: counts.replies,
        declined: counts.drops,
        ..Details::default()
    }
}

/// Starts a server. It runs until it is finished or dropped, and raises `stop` if a worker fails.
pub fn start(config: &Config, stop: &Stop) -> Result<Serving> {
    limits::raise_descriptor_limit();
    let options = config.options()?;
    let (answering, cpus) = match config.common.io {
        Io::Xdp => (
            Answering::Kernel(start_in_kernel(config, &options)?),
            Vec::new(),
        ),
        _ => {
            let (server, cpus) = start_workers(config, &options, stop)?;
            (Answering::Workers(server), cpus)
        }
    };
    Ok(Serving {
        answering,
        config: config.clone(),
        options,
        cpus,
        started_at: SystemTime::now(),
        started_ns: clock::now_ns(),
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
                let stats = server.stop().map_err(internal::cause)?;
                let workers: Vec<Details> = stats.into_iter().map(internal::details).collect();
                let report = common::merged(workers.iter().map(|worker| &worker.report));
                (report.unwrap_or_default(), workers)
            }
            Answering::Kernel(reflector) => {
                let (report, cpus) = reflector.finish()?;

                (report, cpus.into_iter().map(as_worker).collect())
            }
        };
        Ok(Serve {
            listen: address.to_string(),
            started_at: crate::timestamp(self.started_at),
            duration_ns: clock::now_ns() - self.started_ns,
            ..document::describe(&self.config, &self.options, &report, &workers)
        })
    }
}
