//! The flags of `ping`, most of which `load` has too.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use shortwire_base::parameter::WRITES;
use shortwire_base::{Error, Result};
use shortwire_experiment::topology::RunSpec;
use shortwire_measure::client::{Background, Config, Exchange, Mode};
use shortwire_measure::{Common, Family, serve};
use shortwire_model::ParseError;
use shortwire_model::condition::Condition;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::latency::Percentile;
use shortwire_model::names::{Napi, Transport};
use shortwire_model::prefix::Prefix;
use shortwire_model::units::{
    parse_count, parse_dscp, parse_duration, parse_link_speed, parse_ports, parse_sizes,
};
use shortwire_protocols::ProtocolSpec;

use super::content::ContentArgs;
use super::server::ServerArgs;
use super::tls::TlsArgs;
use super::{BatchArgs, CommonArgs, EXIT_STATUS, FarArgs, OutputArgs, refuse};

const PING_EXAMPLES: &str = "Examples:
  shortwire ping server1                                  10 s of back-to-back round trips
  shortwire ping server1 --spin --cpus 2 --timestamps
  shortwire ping server1 --count 1000 --fail-if 'rtt.p99>200us'
  shortwire ping --ssh server1 --sizes 32-8192            start the server there, and sweep the \
                             size
  shortwire ping time1 --protocol ntp --interval 100ms
  shortwire ping --lab --tcp --server-args '--work 50us'  no second host needed";

#[derive(Debug, Args)]
#[command(after_help = format!("{PING_EXAMPLES}\n\n{EXIT_STATUS}"))]
pub struct PingArgs {
    /// Send one request in each interval of this length [default: back to back]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    interval: Option<Duration>,
    /// Also time each reply from the kernel's receive stamp to the application
    #[arg(long)]
    timestamps: bool,
    /// Run once for each size, for 1s by default: a list such as 32,100, a range that doubles
    /// (64-8192), or one with a step (100-1500:200)
    #[arg(
        long,
        value_name = "LIST",
        value_parser = parse_sizes,
        conflicts_with_all = ["size", "hdr_log", "raw_log"]
    )]
    pub sizes: Option<std::vec::Vec<usize>>,
    /// With --sizes, write NetPIPE's three columns: bytes, Mbit/s and half the round trip in
    /// seconds
    #[arg(
        long,
        value_name = "FILE",
        conflicts_with = "reply_size",
        help_heading = "Output"
    )]
    pub netpipe: Option<PathBuf>,
    #[command(flatten)]
    pub client: ClientArgs,
}

#[derive(Debug, Args)]
pub struct ClientArgs {
    /// host, host:port or [v6]:port. The port defaults to 4321, or to the protocol's own
    #[arg(conflicts_with = "lab")]
    pub target: Option<Endpoint>,
    /// Start a server too, in a private network on this machine. Takes no TARGET
    #[arg(long, conflicts_with_all = ["ssh", "exec"])]
    pub lab: bool,
    /// Flags for the server of --lab or --ssh, as in '--spin --work 50us'
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    pub server_args: Option<String>,
    /// With --ssh, start no server: one is running there already. That is so anyway for TLS, and
    /// for the services that `serve` doesn't speak
    #[arg(long = "no-server", conflicts_with = "server_args")]
    pub uses_own_server: bool,
    /// Where the lab's server end receives: inline (on the client's CPU) or threaded (on the
    /// server's) [default: threaded for a window against xdp, otherwise inline]
    #[arg(
        long,
        value_name = "HOW",
        conflicts_with_all = ["target", "ssh", "exec"],
        help_heading = "Surroundings"
    )]
    pub lab_napi: Option<Napi>,
    /// Slow the lab's link from the client to this many bits a second, as in 100M
    #[arg(
        long,
        value_name = "SPEED",
        value_parser = parse_lab_rate,
        conflicts_with_all = ["target", "ssh", "exec"],
        help_heading = "Surroundings"
    )]
    pub lab_rate: Option<f64>,
    /// Attempt exactly this many requests after the warm-up
    #[arg(long, value_name = "N", value_parser = parse_count)]
    count: Option<u64>,
    /// Send for this long after the warm-up [default: 10s, or until --count is reached]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// A request is lost if its reply takes longer
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "1s")]
    pub timeout: Duration,
    /// Send without counting for this long first
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "200ms")]
    warmup: Duration,
    /// Exit with status 3 if this holds, as in 'rtt.p99>200us' or 'loss>0.1%'. May be repeated
    #[arg(long, value_name = "COND")]
    pub fail_if: Vec<Condition>,
    /// With --tcp, open a new connection for each request. The round trip includes the handshake,
    /// unless there is TLS or a login
    #[arg(long, help_heading = "Surroundings")]
    connection_per_request: bool,
    /// Replace each connection after this many requests. No round trip includes a handshake
    #[arg(long, value_name = "N", value_parser = parse_count, conflicts_with = "connection_per_request", help_heading = "Surroundings")]
    requests_per_connection: Option<u64>,
    /// Send bulk traffic beside the requests, as fast as the link takes it
    #[arg(long, help_heading = "Surroundings")]
    background: bool,
    /// Limit the bulk traffic to this many bits a second, as in 500M
    #[arg(
        long,
        value_name = "SPEED",
        value_parser = parse_link_speed,
        help_heading = "Surroundings"
    )]
    background_rate: Option<f64>,
    /// The `shortwire serve` that takes the bulk traffic [default: one that --lab or --ssh starts,
    /// or else the TARGET]
    #[arg(long, value_name = "TARGET", help_heading = "Surroundings")]
    pub background_to: Option<Endpoint>,
    #[command(flatten)]
    pub content: ContentArgs,
    #[command(flatten)]
    tls: TlsArgs,
    #[command(flatten)]
    pub common: CommonArgs,
    /// Mark the requests, as in 46, ef or af41. `shortwire serve` gives its replies the same mark
    #[arg(long, value_name = "DSCP", value_parser = parse_dscp, help_heading = "Network and CPU")]
    dscp: Option<u8>,
    /// The TTL of requests to a multicast TARGET [default: 1]
    #[arg(long, value_name = "N", help_heading = "Network and CPU")]
    multicast_ttl: Option<u8>,
    /// Spread the flows over these source addresses, as in 198.19.0.0/16. They must be this host's
    #[arg(long, value_name = "PREFIX", help_heading = "Network and CPU")]
    source: Option<Prefix>,
    /// Send from this port, or one flow from each port of a range such as 5000-5255
    #[arg(long, value_name = "PORTS", value_parser = parse_ports, help_heading = "Network and CPU")]
    source_port: Option<RangeInclusive<u16>>,
    /// Use IPv4
    #[arg(
        long,
        short = '4',
        overrides_with = "ipv6",
        help_heading = "Network and CPU"
    )]
    ipv4: bool,
    /// Use IPv6, also in the lab
    #[arg(long, short = '6', help_heading = "Network and CPU")]
    ipv6: bool,
    #[command(flatten)]
    pub far: FarArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Report these percentiles too, as in 75,99.99
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        action = clap::ArgAction::Set,
        help_heading = "Output"
    )]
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
    /// Write a CSV row for each request (- for stdout)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub raw_log: Option<PathBuf>,
}

fn parse_lab_rate(text: &str) -> std::result::Result<f64, ParseError> {
    shortwire_remote::lab::check_rate(parse_link_speed(text)?)
        .map_err(|problem| ParseError(problem.into()))
}

// What one flag needs of another is checked by hand: clap waives `requires` when a conflicting flag
// is given.
impl PingArgs {
    pub fn config(&self) -> Result<Config> {
        self.config_with_size(self.client.content.size)
    }

    pub fn config_with_size(&self, size: Option<usize>) -> Result<Config> {
        refuse(&[(
            self.netpipe.is_some() && self.sizes.is_none(),
            "--netpipe needs --sizes.",
        )])?;
        let common = self.client.common.config(None, &BatchArgs::default());
        let mode = Mode::Ping {
            interval: self.interval.unwrap_or_default(),
        };
        Ok(Config {
            timestamps: self.timestamps,
            ..self.client.config(common, mode, size)?
        })
    }
}

impl ClientArgs {
    /// Refuses a run that has no server to go to.
    pub fn check_place(&self) -> Result<()> {
        let has_far_end = self.lab || self.far.is_given();
        let has_target = self
            .target
            .as_ref()
            .is_some_and(|target| !target.host.is_empty());
        refuse(&[
            (
                !has_far_end && !has_target,
                "give a TARGET, such as server1 or 127.0.0.1:4321, or use --lab or --ssh to start \
                 a server too.",
            ),
            (
                self.far.exec.is_some() && !has_target,
                "with --exec, give the far side's address as the TARGET.",
            ),
            (
                self.uses_own_server && !self.far.is_given(),
                "--no-server needs --ssh.",
            ),
            (
                !has_far_end && self.server_args.is_some(),
                "--server-args needs --lab or --ssh.",
            ),
        ])?;
        refuse(&[(
            self.tls.is_on() && (self.lab || self.server_args.is_some()),
            "shortwire's own server has no TLS. Give your server's TARGET, and no --lab or \
             --server-args.",
        )])?;
        let protocol = self.common.protocol;
        if protocol.facts().served_as.is_none() && (self.lab || self.server_args.is_some()) {
            return Err(Error::invalid(format!(
                "shortwire has no {} server: --protocol {protocol} is for measuring yours. Give \
                 its TARGET, and no --lab or --server-args.",
                protocol.to_string().to_uppercase()
            )));
        }
        Ok(())
    }

    pub fn spec(&self, client: Config) -> Result<RunSpec> {
        Ok(RunSpec {
            server: self.server_config(&client)?,
            client,
            target: self.target.clone().unwrap_or_default(),
            family: self.family(),
            background_to: self.background_to.clone(),
            lab_rate: self.lab_rate,
            lab_napi: self.lab_napi,
        })
    }

    pub(super) fn config(
        &self,
        mut common: Common,
        mode: Mode,
        size: Option<usize>,
    ) -> Result<Config> {
        let shapes_background = self.background_rate.is_some() || self.background_to.is_some();
        refuse(&[(
            shapes_background && !self.background,
            "--background-rate and --background-to need --background.",
        )])?;
        if self.tls.is_on() || self.common.protocol.facts().udp_flows.is_none() {
            common.transport = Transport::Tcp;
        }
        let mut inputs = self.content.load(self.common.protocol, common.transport)?;
        inputs.size = size;
        let is_cache = self.common.protocol.facts().takes.contains(&WRITES);
        if is_cache && matches!(mode, Mode::Ping { .. }) {
            inputs.cache.only_read_by_default();
        }
        let has_session =
            self.tls.is_on() || (inputs.secret.is_some() && common.transport == Transport::Tcp);
        let exchange = match self.requests_per_connection {
            Some(requests) => Exchange::RequestsPerConnection(requests),
            None if self.connection_per_request && has_session => {
                Exchange::RequestsPerConnection(1)
            }
            None if self.connection_per_request => Exchange::ConnectionPerRequest,
            None => Exchange::RoundTrip,
        };
        Ok(Config {
            protocol: ProtocolSpec::new(self.common.protocol, inputs)?,
            exchange,
            tls: self.tls.load()?,
            sources: self.source,
            common,
            mode,
            source_ports: self.source_port.clone(),
            count: self.count,
            duration: self.duration,
            warmup: self.warmup,
            timeout: self.timeout,
            percentiles: self.percentiles.clone(),
            dscp: self.dscp,
            multicast_ttl: self.multicast_ttl,
            background: self.background.then_some(Background {
                to: None,
                bits_per_s: self.background_rate,
            }),
            ..Config::default()
        })
    }

    pub fn family(&self) -> Family {
        match (self.ipv4, self.ipv6, self.source.map(Prefix::network)) {
            (true, ..) | (_, false, Some(IpAddr::V4(_))) => Family::V4,
            (_, true, _) | (.., Some(IpAddr::V6(_))) => Family::V6,
            _ => Family::Any,
        }
    }

    /// The settings of the server that `--lab` or `--ssh` starts for a run. `None` where that is
    /// the user's own.
    fn server_config(&self, run: &Config) -> Result<Option<serve::Config>> {
        if self.uses_own_server || self.tls.is_on() {
            return Ok(None);
        }
        let Some(protocol) = self.common.protocol.facts().served_as else {
            return Ok(None);
        };
        let mut inherited = vec![format!("--protocol={protocol}")];
        if self.common.tcp {
            inherited.push("--tcp".into());
        }
        if let Some(sizes) = run.protocol.sizes()
            && sizes.reply > sizes.request
        {
            inherited.push(format!("--max-reply={}", sizes.reply));
        }
        ServerArgs::parse_after(inherited, self.server_args.as_deref().unwrap_or_default())?
            .config()
            .map(Some)
    }
}
