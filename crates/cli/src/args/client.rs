//! The flags of `ping` and `load`.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use shortwire_measure::client::{Config, DEFAULT_SIZE, Mode};
use shortwire_measure::{Common, Error, Family, Queries, Result, serve};
use shortwire_model::condition::Condition;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::latency::Percentile;
use shortwire_model::names::{Napi, Pacing};
use shortwire_model::units::{parse_bytes, parse_count, parse_duration, parse_ports, parse_rate};

use super::server::ServerArgs;
use super::{BatchArgs, CommonArgs, EXIT_STATUS, OutputArgs, parse_quantity};

const PING_EXAMPLES: &str = "Examples:
  shortwire ping server1                                  10 s of back-to-back round trips
  shortwire ping server1 --spin --cpus 2 --timestamps
  shortwire ping server1 --count 1000 --fail-if 'rtt.p99>200us'
  shortwire ping --lab --tcp --server-args '--work 50us'  no second host needed";

const LOAD_EXAMPLES: &str = "Examples:
  shortwire load server1 --flows 256 --size 100           as fast as the server answers
  shortwire load server1 --rate 100k --pacing poisson --fail-if 'response.p99>1ms'
  shortwire load ns1 --protocol dns --queries queries.txt --rate 50k
  shortwire load --lab --spin --server-args --spin        no second host needed";

#[derive(Debug, Args)]
#[command(after_help = format!("{PING_EXAMPLES}\n\n{EXIT_STATUS}"))]
pub struct PingArgs {
    /// Send one request in each interval of this length [default: back to back]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    interval: Option<Duration>,
    /// Also time each reply from the kernel's receive stamp to the application
    #[arg(long)]
    timestamps: bool,
    #[command(flatten)]
    pub client: ClientArgs,
}

#[derive(Debug, Args)]
#[command(after_help = format!("{LOAD_EXAMPLES}\n\n{EXIT_STATUS}"))]
pub struct LoadArgs {
    /// Keep this many requests in flight, over all flows [default: 128 for each worker]
    #[arg(long, value_name = "N", value_parser = parse_quantity, conflicts_with = "rate")]
    window: Option<usize>,
    /// Send this many requests a second whatever the replies do, as in 10k or 1.5M
    #[arg(long, value_name = "R", value_parser = parse_rate)]
    rate: Option<f64>,
    /// The spacing of --rate: even or poisson [default: even]
    #[arg(long, value_name = "HOW", requires = "rate", conflicts_with = "window")]
    pacing: Option<Pacing>,
    /// The number of source ports or connections [default: one for each worker]
    #[arg(long, value_name = "N", value_parser = parse_quantity)]
    flows: Option<usize>,
    /// The number of sending threads [default: 1, or one for each of --cpus]
    #[arg(long, value_name = "N", value_parser = parse_quantity)]
    workers: Option<usize>,
    #[command(flatten)]
    pub client: ClientArgs,
    #[command(flatten)]
    batching: BatchArgs,
}

#[derive(Debug, Args)]
pub struct ClientArgs {
    /// host, host:port or [v6]:port. The port defaults to 4321, or to the protocol's own
    #[arg(conflicts_with = "lab")]
    pub target: Option<Endpoint>,
    /// Start a server too, in a private network on this machine. Takes no TARGET
    #[arg(long)]
    pub lab: bool,
    /// Flags for the lab's server, as in '--spin --work 50us'
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, conflicts_with = "target")]
    server_args: Option<String>,
    /// Where the lab's server end receives: inline (on the client's CPU) or threaded (on the server's) [default:
    /// threaded for a window against xdp, otherwise inline]
    #[arg(long, value_name = "HOW", conflicts_with = "target")]
    pub lab_napi: Option<Napi>,
    /// Attempt exactly this many requests after the warm-up
    #[arg(long, value_name = "N", value_parser = parse_count)]
    count: Option<u64>,
    /// Send for this long after the warm-up [default: 10s, or until --count is reached]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// The UDP or TCP payload of a request [default: 32]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    size: Option<usize>,
    /// The payload of a reply, with the native protocol [default: as --size]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    reply_size: Option<usize>,
    /// For --protocol dns: a name and a type on each line, as dnsperf reads them
    #[arg(long, value_name = "FILE")]
    pub queries: Option<PathBuf>,
    /// A request is lost if its reply takes longer
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "1s")]
    pub timeout: Duration,
    /// Send without counting for this long first
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "200ms")]
    warmup: Duration,
    /// Exit with status 3 if this holds, as in 'rtt.p99>200us' or 'loss>0.1%'. May be repeated
    #[arg(long, value_name = "COND")]
    pub fail_if: Vec<Condition>,
    #[command(flatten)]
    pub common: CommonArgs,
    /// Send from this port, or one flow from each port of a range such as 5000-5255
    #[arg(long, value_name = "PORTS", value_parser = parse_ports, help_heading = "Network and CPU")]
    source_port: Option<RangeInclusive<u16>>,
    /// Use IPv4
    #[arg(long, short = '4', overrides_with = "ipv6", help_heading = "Network and CPU")]
    ipv4: bool,
    /// Use IPv6, also in the lab
    #[arg(long, short = '6', help_heading = "Network and CPU")]
    ipv6: bool,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Report these percentiles too, as in 75,99.99
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = clap::ArgAction::Set, help_heading = "Output")]
    pub percentiles: Vec<Percentile>,
    /// Write a CSV row each second, then one for the run (- for stdout)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub csv: Option<PathBuf>,
    /// Write a JSON line each second, then the run's document (- for stdout)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub jsonl: Option<PathBuf>,
    /// Write the round trips as an HdrHistogram interval log (- for stdout)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub hdr_log: Option<PathBuf>,
}

impl PingArgs {
    pub fn config(&self) -> Result<Config> {
        let common = self.client.common.config(None, &BatchArgs::default());
        let mode = Mode::Ping { interval: self.interval.unwrap_or_default() };
        Ok(Config { timestamps: self.timestamps, ..self.client.config(common, mode)? })
    }
}

impl LoadArgs {
    pub fn config(&self) -> Result<Config> {
        let common = self.client.common.config(self.workers, &self.batching);
        let mode = match self.rate {
            Some(per_s) => Mode::Rate { per_s, pacing: self.pacing.unwrap_or_default() },
            None => Mode::Window(self.window),
        };
        Ok(Config { flows: self.flows, ..self.client.config(common, mode)? })
    }
}

impl ClientArgs {
    fn config(&self, common: Common, mode: Mode) -> Result<Config> {
        if !self.lab && self.target.as_ref().is_none_or(|target| target.host.is_empty()) {
            return Err(Error::invalid(
                "give a TARGET, such as server1 or 127.0.0.1:4321, or use --lab to start a server too.",
            ));
        }
        Ok(Config {
            common,
            mode,
            flows: None,
            source_ports: self.source_port.clone(),
            size: self.size,
            reply_size: self.reply_size,
            queries: self.queries.as_deref().map(Queries::load).transpose()?.map(Arc::new),
            count: self.count,
            duration: self.duration,
            warmup: self.warmup,
            timeout: self.timeout,
            timestamps: false,
            percentiles: self.percentiles.clone(),
        })
    }

    pub fn family(&self) -> Family {
        match (self.ipv4, self.ipv6) {
            (true, _) => Family::V4,
            (_, true) => Family::V6,
            _ => Family::Any,
        }
    }

    /// The settings of the lab's server.
    pub fn server_config(&self) -> Result<serve::Config> {
        let mut inherited = vec![format!("--protocol={}", self.common.protocol)];
        inherited.extend(self.common.tcp.then(|| "--tcp".into()));
        let larger_reply = self.reply_size.filter(|&size| size > self.size.unwrap_or(DEFAULT_SIZE));
        inherited.extend(larger_reply.map(|size| format!("--max-reply={size}")));
        ServerArgs::parse_after(inherited, self.server_args.as_deref().unwrap_or_default())?.config()
    }
}
