//! The flags of `explain`, `profile` and `budget`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use shortwire_base::{Error, Result};
use shortwire_model::ParseError;
use shortwire_model::units::{Cpus, parse_bytes, parse_duration, parse_link_speed, parse_rate};
use shortwire_remote::jobs::{Scope, Watching};
use shortwire_trace::budget::Size;
use shortwire_trace::profile;

use super::{EXIT_STATUS, OutputArgs, PingArgs};

const EXPLAIN_EXAMPLES: &str = "Examples:
  shortwire explain server1                            this host's part of each round trip
  shortwire explain --ssh server1 --ssh-sudo           both hosts, each on its own clock
  shortwire explain --lab --detail                     both ends, on this machine
  shortwire explain --lab --tcp --server-args '--work 200us'
  shortwire explain --port 53 --duration 30s           \
      inside a running server, under its real traffic
  shortwire explain --port 6379 --tcp --pid 4242       the same, in the container of that process";

const PROFILE_EXAMPLES: &str = "Examples:
  shortwire profile                                    the whole host, for 10 s
  shortwire profile --pid 4242 --svg server.svg        \
      one server and its workers, with a flame graph";

const BUDGET_EXAMPLES: &str = "Examples:
  shortwire budget --link 10G --frame 64
  shortwire budget --link 25G --payload 100 --ipv6 --vlan
  shortwire budget --link 10G --payload 100 --measure  with this host's costs and datapaths";

/// The flags of a ping, which mean nothing for a server that is only watched.
const PING_ONLY: [&str; 50] = [
    "netpipe",
    "lab_rate",
    "uses_own_server",
    "connection_per_request",
    "background",
    "background_rate",
    "background_to",
    "edns",
    "edns_size",
    "dnssec",
    "secret_file",
    "user",
    "password_file",
    "oid",
    "payload",
    "id_offset",
    "id_size",
    "reply_id_offset",
    "dscp",
    "priority",
    "multicast_ttl",
    "raw_log",
    "sizes",
    "target",
    "lab",
    "server_args",
    "lab_napi",
    "count",
    "size",
    "reply_size",
    "queries",
    "warmup",
    "fail_if",
    "protocol",
    "io",
    "interface",
    "cpus",
    "spin",
    "busy_poll",
    "congestion",
    "xdp_mode",
    "zero_copy",
    "qdisc_bypass",
    "source_port",
    "ipv4",
    "ipv6",
    "percentiles",
    "interval",
    "timestamps",
    "detail",
];

/// Chooses a container.
#[derive(Clone, Debug, Default, Args)]
pub struct PlaceArgs {
    /// Look in the network namespace of this process, as in a container
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
    /// Look in this network namespace, as `ip netns` names it
    #[arg(long, value_name = "NAME", conflicts_with = "pid")]
    pub netns: Option<String>,
}

impl PlaceArgs {
    pub fn scope(&self) -> Scope {
        Scope {
            pid: self.pid,
            netns: self.netns.clone(),
            interface: None,
        }
    }
}

#[derive(Debug, Args)]
#[command(after_help = format!("{EXPLAIN_EXAMPLES}\n\n{EXIT_STATUS}"))]
pub struct ExplainArgs {
    /// Watch the server that runs on this port, and send nothing. It takes --tcp, --duration and
    /// --timeout
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..),
        conflicts_with_all = PING_ONLY,
        conflicts_with_all = ["csv", "jsonl", "hdr_log"]
    )]
    pub port: Option<u16>,
    #[command(flatten)]
    pub place: PlaceArgs,
    /// Use more probes for finer stages, at a higher overhead
    #[arg(long)]
    pub detail: bool,
    #[command(flatten)]
    pub ping: PingArgs,
}

impl ExplainArgs {
    /// What `--port` asks for, if it is given.
    pub fn watching(&self, usual_duration: Duration) -> Result<Option<Watching>> {
        let client = &self.ping.client;
        let Some(port) = self.port else {
            if self.place.pid.is_some() || self.place.netns.is_some() {
                return Err(Error::invalid(
                    "--pid and --netns need --port. To send from a namespace, use `ip netns exec` \
                     or `nsenter`.",
                ));
            }
            return Ok(None);
        };
        let duration = super::not_zero(client.duration.unwrap_or(usual_duration), "--duration")?;
        let timeout = super::not_zero(client.timeout, "--timeout")?;
        Ok(Some(Watching {
            scope: self.place.scope(),
            port,
            transport: client.common.transport(),
            duration,
            timeout,
        }))
    }
}

fn parse_frequency(text: &str) -> std::result::Result<f64, ParseError> {
    let frequency = parse_rate(text.to_lowercase().trim_end().trim_end_matches("hz")).ok();
    let allowed = frequency.filter(|frequency| (1.0..=profile::MAX_FREQUENCY).contains(frequency));
    allowed.ok_or_else(|| ParseError("write 1 to 20k samples a second".into()))
}

#[derive(Debug, Args)]
#[command(after_help = PROFILE_EXAMPLES)]
pub struct ProfileArgs {
    /// Only this process and its descendants [default: the whole host]
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Sample for this long
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "10s")]
    duration: Duration,
    /// Sample only these CPUs, as in 0-3,8 [default: all]
    #[arg(long, value_name = "LIST")]
    cpus: Option<Cpus>,
    /// Samples a second on each CPU
    #[arg(long, value_name = "R", value_parser = parse_frequency, default_value = "997")]
    frequency: f64,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Draw a flame graph
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub svg: Option<PathBuf>,
    /// Write the stacks folded, one on each line with its count
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub folded: Option<PathBuf>,
}

impl ProfileArgs {
    pub fn config(&self) -> Result<profile::Config> {
        let cpus = match &self.cpus {
            Some(Cpus::List(cpus)) => Some(cpus.clone()),
            Some(Cpus::None) => {
                return Err(Error::invalid(
                    "--cpus none leaves nothing to sample. Give a list, or drop it.",
                ));
            }
            Some(Cpus::Auto) | None => None,
        };
        Ok(profile::Config {
            pid: self.pid,
            cpus,
            duration: super::not_zero(self.duration, "--duration")?,
            frequency: self.frequency,
        })
    }
}

#[derive(Debug, Args)]
#[command(after_help = BUDGET_EXAMPLES, group(ArgGroup::new("size").required(true)))]
pub struct BudgetArgs {
    /// The link's speed in bits a second, as in 10G or 100M
    #[arg(long, value_name = "SPEED", value_parser = parse_link_speed)]
    pub link: f64,
    /// The Ethernet frame, from its header to its checksum: 64 to 1518 on most networks
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, group = "size")]
    frame: Option<usize>,
    /// The UDP payload
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, group = "size")]
    payload: Option<usize>,
    /// The payload is TCP's, with the timestamp option
    #[arg(long, conflicts_with_all = ["frame", "measure"])]
    tcp: bool,
    /// The payload goes over IPv4
    #[arg(long, short = '4', overrides_with = "ipv6", conflicts_with = "frame")]
    ipv4: bool,
    /// The payload goes over IPv6
    #[arg(long, short = '6', conflicts_with = "frame")]
    pub ipv6: bool,
    /// The payload's frame has a VLAN tag
    #[arg(long, conflicts_with = "frame")]
    vlan: bool,
    /// Set this host's costs against the budget, and run each datapath in the lab
    #[arg(long)]
    pub measure: bool,
    #[command(flatten)]
    pub output: OutputArgs,
}

impl BudgetArgs {
    pub fn size(&self) -> Size {
        let payload = |bytes| Size::Payload {
            bytes,
            is_ipv6: self.ipv6,
            is_tcp: self.tcp,
            has_vlan: self.vlan,
        };
        self.frame
            .map_or_else(|| payload(self.payload.unwrap_or(0)), Size::Frame)
    }
}
