//! The flags of `watch` and `history`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, value_parser};
use jiff::ZonedDateTime;
use shortwire_base::{Error, Result};
use shortwire_model::ParseError;
use shortwire_model::history::Service;
use shortwire_model::moment::TypedTime;
use shortwire_model::names::Transport;
use shortwire_model::units::{parse_disk_size, parse_duration};
use shortwire_monitor::recorder::{Config, MOST_PORTS};
use shortwire_monitor::store::{Limits, Query, SMALLEST_SIZE};

use super::trace::PlaceArgs;
use super::{FarArgs, OutputArgs, not_zero};
use crate::output::say;

const STORE: &str = "/var/lib/shortwire/history";

const WATCH_EXAMPLES: &str = "Examples:
  shortwire watch --port 53 --tcp-port 6379         until Ctrl-C. Its probes need root
  shortwire watch --port 53 --pid 4242              in the container of that process
  shortwire watch --port 53 --metrics-listen 127.0.0.1:9953";

const HISTORY_EXAMPLES: &str = "Examples:
  shortwire history                                 the last 24 hours
  shortwire history --since 03:00 --until 03:10
  shortwire history --since 7d --out week.json      for `shortwire report week.json`
  shortwire history --ssh dns1 --since 2h --port 53";

fn parse_max_size(text: &str) -> std::result::Result<u64, ParseError> {
    match parse_disk_size(text)? {
        ..SMALLEST_SIZE => Err(ParseError(format!(
            "a store needs {}MB or more",
            SMALLEST_SIZE / 1_000_000
        ))),
        size => Ok(size),
    }
}

fn parse_listen(text: &str) -> std::result::Result<SocketAddr, ParseError> {
    let example =
        "write an IP address and a port, as in 127.0.0.1:9953, or 0.0.0.0:9953 for every address";
    text.trim().parse().map_err(|_| ParseError(example.into()))
}

#[derive(Debug, Args)]
#[command(after_help = WATCH_EXAMPLES)]
#[command(group = ArgGroup::new("ports").args(["port", "tcp_port"]).required(true).multiple(true))]
pub struct WatchArgs {
    /// Watch the UDP server on this port. May be repeated
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    port: Vec<u16>,
    /// Watch the TCP server on this port. May be repeated
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    tcp_port: Vec<u16>,
    #[command(flatten)]
    place: PlaceArgs,
    /// The folder to record in
    #[arg(long, value_name = "DIR", default_value = STORE)]
    pub store: PathBuf,
    /// Keep this much recorded time
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "14d")]
    keep: Duration,
    /// Remove the oldest to stay under this size
    #[arg(long, value_name = "SIZE", value_parser = parse_max_size, default_value = "500MB")]
    max_size: u64,
    /// Stop after this long
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Keep the metrics in this file, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub prometheus: Option<PathBuf>,
    /// Serve the metrics over HTTP on this address, as in 127.0.0.1:9953
    #[arg(long, value_name = "ADDR", value_parser = parse_listen, help_heading = "Output")]
    pub metrics_listen: Option<SocketAddr>,
}

impl WatchArgs {
    fn services(&self) -> Result<Vec<Service>> {
        let mut services = Vec::new();
        for (ports, transport) in [
            (&self.port, Transport::Udp),
            (&self.tcp_port, Transport::Tcp),
        ] {
            for service in ports.iter().map(|&port| Service { port, transport }) {
                if !services.contains(&service) {
                    services.push(service);
                }
            }
        }
        if services.len() > MOST_PORTS {
            return Err(Error::invalid(format!(
                "one `watch` takes up to {MOST_PORTS} ports. Give the others to a second, with a \
                 --store of its own."
            )));
        }
        Ok(services)
    }

    pub fn config(&self) -> Result<Config> {
        if let Some(duration) = self.duration {
            not_zero(duration, "--duration")?;
        }
        let scope = self.place.scope();
        Ok(Config {
            services: self.services()?,
            network: scope.network()?,
            pid: scope.pid,
            netns: scope.netns,
            store: self.store.clone(),
            limits: Limits {
                keep: not_zero(self.keep, "--keep")?,
                max_size: self.max_size,
            },
            say,
        })
    }
}

#[derive(Debug, Args)]
#[command(after_help = HISTORY_EXAMPLES)]
pub struct HistoryArgs {
    /// The folder that `watch` records in
    #[arg(long, value_name = "DIR", default_value = STORE)]
    pub store: PathBuf,
    /// From this time: 2h (ago), 03:00, or '2026-12-30 03:00', in your time zone [default: a day
    /// before the end]
    #[arg(long, value_name = "TIME")]
    since: Option<TypedTime>,
    /// Up to this time [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<TypedTime>,
    /// Only this port
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    port: Option<u16>,
    #[command(flatten)]
    pub far: FarArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

impl HistoryArgs {
    pub fn query(&self, now: &ZonedDateTime) -> Result<Query> {
        let out_of_range =
            |error: jiff::Error| Error::invalid(format!("there is no such time: {error}."));
        let now_ns = TypedTime::Ago { ns: 0 }.before(now).map_err(out_of_range)?;
        let since_ns = self
            .since
            .map(|since| since.before(now))
            .transpose()
            .map_err(out_of_range)?;
        let until_ns = match (self.until, since_ns) {
            (None, _) => Ok(now_ns),
            (Some(until), None) => until.before(now),
            (Some(until), Some(since_ns)) => until.after(since_ns, now),
        };
        // What lies ahead is no gap.
        let until_ns = until_ns.map_err(out_of_range)?.min(now_ns);
        if since_ns.is_some_and(|since_ns| since_ns >= until_ns) {
            return Err(Error::invalid(
                "--since must be in the past, and before --until. A length such as 2h means that \
                 long ago.",
            ));
        }
        Ok(Query {
            store: self.store.clone(),
            since_ns,
            until_ns,
            port: self.port,
        })
    }
}
