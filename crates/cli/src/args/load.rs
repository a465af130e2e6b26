//! The flags that only `load` has.

use clap::Args;
use shortwire_base::Result;
use shortwire_experiment::topology::Search;
use shortwire_measure::client::{Config, Exchange, Mode, check_pacing};
use shortwire_model::condition::Condition;
use shortwire_model::names::Pacing;
use shortwire_model::units::{parse_factor, parse_rate};

use super::{BatchArgs, ClientArgs, EXIT_STATUS, parse_quantity, refuse};

const LOAD_EXAMPLES: &str = "Examples:
  shortwire load server1 --flows 256 --size 100           as fast as the server answers
  shortwire load server1 --rate 100k --pacing poisson --fail-if 'response.p99>1ms'
  shortwire load ns1 --protocol dns --queries queries.txt --rate 50k
  shortwire load ns1 --protocol dns --queries queries.txt --find-max --slo 'response.p99<1ms'
  shortwire load ns1 --protocol dns --queries monday.pcap --speed 10 --source 198.19.0.0/16
  shortwire load ns1 --protocol dns --queries queries.txt --tls --ca-file ca.pem
  shortwire load cache1 --protocol redis --writes 20% --fail-if 'answers.ERROR>0'
  shortwire load server1 --generators gen1,gen2 --rate 2M --flows 256
  shortwire load --lab --spin --server-args --spin        no second host needed";

#[derive(Debug, Args)]
#[command(after_help = format!("{LOAD_EXAMPLES}\n\n{EXIT_STATUS}"))]
pub struct LoadArgs {
    /// Keep this many requests in flight, over all flows [default: 128 for each worker]
    #[arg(long, value_name = "N", value_parser = parse_quantity, conflicts_with = "rate")]
    window: Option<usize>,
    /// Send this many requests a second whatever the replies do, as in 10k or 1.5M
    #[arg(long, value_name = "R", value_parser = parse_rate)]
    rate: Option<f64>,
    /// Search for the highest rate that meets every --slo. --duration is then one trial's, 2s by
    /// default
    #[arg(long, conflicts_with_all = ["window", "rate", "count", "one_way", "hdr_log", "raw_log"])]
    pub find_max: bool,
    /// What a rate must meet, as in 'response.p99<1ms'. May be repeated. 'failure<0.1%' applies
    /// unless replaced
    #[arg(long, value_name = "COND", conflicts_with_all = ["window", "rate"])]
    pub slo: Vec<Condition>,
    /// The spacing of --rate and --find-max: even, poisson, or captured for that of --queries
    /// [default: even]
    #[arg(long, value_name = "HOW", conflicts_with = "window")]
    pub pacing: Option<Pacing>,
    /// Replay the capture of --queries with its own timing, this many times as fast. It plays
    /// once, or loops until --duration or --count
    #[arg(long, value_name = "FACTOR", value_parser = parse_factor, conflicts_with_all = ["window", "rate", "find_max", "pacing"])]
    speed: Option<f64>,
    /// The number of source ports or connections [default: 256 for a service over UDP or with
    /// --source, 8 over TCP, 32 for a cache, and otherwise one for each worker]
    #[arg(long, value_name = "N", value_parser = parse_quantity)]
    flows: Option<usize>,
    /// The number of sending threads [default: 1, or one for each of --cpus]
    #[arg(long, value_name = "N", value_parser = parse_quantity)]
    workers: Option<usize>,
    /// Ask for no replies, and have `shortwire serve` count what arrives
    #[arg(long, conflicts_with_all = ["window", "hdr_log", "raw_log", "percentiles"])]
    one_way: bool,
    /// Send from these hosts over SSH, as in gen1,gen2. They share --rate, --window and --count
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        action = clap::ArgAction::Set,
        conflicts_with_all = ["lab", "hdr_log", "raw_log", "background"],
        help_heading = "Another host"
    )]
    pub generators: Vec<String>,
    #[command(flatten)]
    pub client: ClientArgs,
    #[command(flatten)]
    batching: BatchArgs,
}

impl LoadArgs {
    pub fn search(&self) -> Option<Search> {
        self.find_max.then(|| Search {
            objectives: self.slo.clone(),
            pacing: self.pacing.unwrap_or_default(),
        })
    }

    /// Keeps a capture's timing, and goes through it once unless the user said when to end.
    fn replay(&self, config: &mut Config) {
        if let Some(timing) = config.timing() {
            let per_s = self
                .rate
                .unwrap_or(self.speed.unwrap_or(1.0) * 1e9 / timing.mean_gap_ns());
            config.mode = Mode::Rate {
                per_s,
                pacing: Pacing::Captured,
            };
        }
        if config.duration.is_none() && config.count.is_none() {
            config.count = config.protocol.queries().map(|queries| queries.count());
        }
    }

    pub fn config(&self) -> Result<Config> {
        let common = self.client.common.config(self.workers, &self.batching);
        refuse(&[
            (
                matches!(self.pacing, Some(Pacing::Even | Pacing::Poisson))
                    && self.rate.is_none()
                    && !self.find_max,
                "--pacing needs --rate or --find-max.",
            ),
            (
                !self.slo.is_empty() && !self.find_max,
                "--slo needs --find-max. To judge one run, use --fail-if.",
            ),
        ])?;
        let mode = match self.rate {
            Some(per_s) => Mode::Rate {
                per_s,
                pacing: self.pacing.unwrap_or_default(),
            },
            None => Mode::Window(self.window),
        };
        let content = &self.client.content;
        let mut config = self.client.config(common, mode, content.size)?;
        config.flows = self.flows;
        if self.speed.is_some() || self.pacing == Some(Pacing::Captured) {
            refuse(&[
                (
                    config.timing().is_none() && self.speed.is_some(),
                    "--speed needs a pcap or pcapng file in --queries.",
                ),
                (
                    self.find_max,
                    "each trial of --find-max would get another stretch of the capture, with \
                     another rate. Use --pacing poisson.",
                ),
            ])?;
            check_pacing(&config, Pacing::Captured)?;
            self.replay(&mut config);
        }
        if self.one_way {
            refuse(&[
                (
                    config.has_connection_per_request(),
                    "--one-way sends datagrams: drop --connection-per-request.",
                ),
                (
                    content.reply_size.is_some(),
                    "--one-way gets no replies: drop --reply-size.",
                ),
            ])?;
            config.exchange = Exchange::OneWay;
        }
        Ok(config)
    }
}
