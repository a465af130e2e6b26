//! The flags of `serve`, which `--server-args` takes too.

use std::time::Duration;

use clap::{Args, Command, FromArgMatches};
use shortwire_base::{Error, Result};
use shortwire_measure::serve;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::{Steer, Switch};
use shortwire_model::units::{parse_bytes, parse_duration};

use super::{BatchArgs, CommonArgs, OutputArgs, parse_quantity};

const EXAMPLES: &str = "Examples:
  shortwire serve                               all addresses, port 4321, a worker on each CPU
  shortwire serve --spin --cpus 2               lowest latency
  shortwire serve --steer cpu --cpus 0-7        highest throughput, with one RX queue for each CPU
  shortwire serve --io xdp --interface eth0     answer inside the kernel
  shortwire serve --tcp --protocol sockperf     for sockperf's client";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct ServeArgs {
    /// Stop after this long [default: run until SIGINT, SIGTERM or SIGHUP]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    #[command(flatten)]
    pub server: ServerArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Debug, Args)]
pub struct ServerArgs {
    /// host, host:port, [v6]:port, :port or a multicast group [default: all addresses, on port
    /// 4321 or the protocol's own]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Endpoint>,
    /// The number of workers [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = parse_quantity)]
    workers: Option<usize>,
    /// Which worker gets a request: shared (one socket), hash (of the flow) or cpu (where the
    /// packet arrived)
    #[arg(long, value_name = "HOW", default_value_t)]
    steer: Steer,
    /// Stay busy for this long on each request, as an application would
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "0")]
    work: Duration,
    /// Allow replies of up to this size to shorter requests. Over UDP, forged requests can then
    /// amplify a flood
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    max_reply: Option<usize>,
    /// Close a TCP connection that holds half a message, or reads no replies, for this long
    /// [default: 10s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    stall_timeout: Option<Duration>,
    #[command(flatten)]
    common: CommonArgs,
    #[command(flatten)]
    batching: BatchArgs,
    /// Skip the kernel's shared IP ID counter by sending with don't-fragment: auto, on or off
    #[arg(
        long,
        value_name = "STATE",
        default_value_t,
        help_heading = "Optimisations"
    )]
    ip_id_shortcut: Switch,
    /// With --spin and one worker, connect a socket to a client that sends alone: auto, on or off
    #[arg(
        long,
        value_name = "STATE",
        default_value_t,
        help_heading = "Optimisations"
    )]
    peer_socket: Switch,
    /// Give each reply the DSCP of its request: auto, on or off
    #[arg(
        long,
        value_name = "STATE",
        default_value_t,
        help_heading = "Network and CPU"
    )]
    keep_dscp: Switch,
}

impl ServerArgs {
    /// Reads `inherited` flags, then the user's `--server-args`, which can override them.
    pub fn parse_after(inherited: Vec<String>, text: &str) -> Result<Self> {
        let words = shlex::split(text)
            .ok_or_else(|| Error::invalid("--server-args has an unfinished quote."))?;
        let command = Command::new("serve")
            .no_binary_name(true)
            .args_override_self(true)
            .disable_help_flag(true);
        let matches =
            Self::augment_args(command).try_get_matches_from(inherited.into_iter().chain(words));
        matches
            .and_then(|matches| Self::from_arg_matches(&matches))
            .map_err(|error| {
                let problem = format!(
                    "{}. `shortwire serve --help` lists the flags.",
                    super::clap_cause(&error)
                );
                Error::invalid(problem).at("in --server-args")
            })
    }

    pub fn config(&self) -> Result<serve::Config> {
        let config = serve::Config {
            common: self.common.config(self.workers, &self.batching),
            protocol: self.common.protocol,
            listen: self.listen.clone().unwrap_or_default(),
            steer: self.steer,
            work: self.work,
            max_reply: self.max_reply,
            ip_id_shortcut: self.ip_id_shortcut,
            peer_socket: self.peer_socket,
            keep_dscp: self.keep_dscp,
            stall_timeout: self.stall_timeout,
        };
        config.check().map(|()| config)
    }
}
