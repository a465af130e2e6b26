//! The documents of `ping` and `load`. docs/formats.md defines each field.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::checked::Checked;
use crate::counts::Counts;
use crate::doctor::{Finding, Lost};
use crate::latency::{Bin, Latency, Quantile};
use crate::names::{Io, Limiter, Pacing, Transport};
use crate::search::Search;
use crate::serve::Serve;
use crate::snapshot::Snapshot;
use crate::workload::{AnswerTimes, Cache, Capture, HandshakeTimes, Handshakes, Sources, Tls};
use crate::{Breakdown, DatapathSetup, Host};

/// What a whole run and each of its intervals have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    pub duration_ns: u64,
    pub counts: Counts,
    pub loss: Option<f64>,
    pub failure: Option<f64>,
    pub offered_per_s: Option<f64>,
    pub transactions_per_s: Option<f64>,
    pub rtt_ns: Option<Latency>,
    pub response_ns: Option<Latency>,
    pub server_time_ns: Option<Latency>,
    pub receive_delay_ns: Option<Latency>,
    pub answers: Option<Breakdown>,
}

impl Figures {
    /// Each distribution of times, by its field's name without the unit.
    pub fn latencies(&self) -> [(&'static str, Option<&Latency>); 4] {
        [
            ("rtt", self.rtt_ns.as_ref()),
            ("response", self.response_ns.as_ref()),
            ("server_time", self.server_time_ns.as_ref()),
            ("receive_delay", self.receive_delay_ns.as_ref()),
        ]
    }
}

/// About a second of a run. A request belongs to the interval in which its fate was decided.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interval {
    pub version: u32,
    /// From the end of the warm-up.
    pub start_ns: u64,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    #[default]
    Completed,
    Interrupted,
    /// Every TCP connection of a worker was closed, and no new one could be made.
    Disconnected,
    /// Nothing had ever answered.
    NoAnswer,
    /// An error cut it short, or left it without a result.
    Failed,
}

/// What really ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Setup {
    pub size_bytes: Option<usize>,
    pub reply_size_bytes: Option<usize>,
    pub flows: usize,
    /// More than `flows` where the protocol has too few ids for one port.
    pub source_ports: usize,
    pub workers: usize,
    pub window: Option<usize>,
    pub rate_per_s: Option<f64>,
    pub pacing: Option<Pacing>,
    pub interval_ns: Option<u64>,
    pub timeout_ns: u64,
    pub horizon_ns: u64,
    pub warmup_ns: u64,
    pub dscp: Option<u8>,
    pub connection_per_request: bool,
    pub requests_per_connection: Option<u64>,
    pub sources: Option<Sources>,
    /// Requests that were sent before the run, to see where their replies come. They are in no
    /// other count.
    #[serde(default)]
    pub probes: u64,
    pub tls: Option<Tls>,
    pub cache: Option<Cache>,
    /// If so, `received` is what the server counted, and nothing is timed.
    pub one_way: bool,
    pub cpus: Option<Vec<usize>>,
    #[serde(flatten)]
    pub datapath: DatapathSetup,
}

/// How the client itself fared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Generator {
    pub is_bottleneck: bool,
    /// The share of its time that the busiest worker spent working.
    pub busy: Option<f64>,
    /// With a rate: requests that were due but never attempted.
    pub missed: Option<u64>,
    /// Replies that reached this host and were dropped before the client read them.
    pub drops: Breakdown,
    /// Replies that came to the queue of another `af-xdp` worker than their own, warm-up included.
    #[serde(default)]
    pub handed_over: u64,
    /// The kernel's counters for the rings of `af-packet` and `af-xdp`.
    pub rings: Option<Breakdown>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LabKind {
    #[default]
    Namespaces,
    Loopback,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Lab {
    pub network: LabKind,
    /// From the counters of the client's interface, warm-up included.
    pub packets_sent: Option<u64>,
    pub packets_received: Option<u64>,
    /// Whether the server's end received on a NAPI thread, and the CPU that this was pinned to.
    pub threaded_napi: bool,
    pub napi_cpu: Option<usize>,
    pub link_bits_per_s: Option<f64>,
}

/// Bulk traffic that ran beside the requests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Background {
    pub target: String,
    /// Of the payload that this host's kernel took.
    pub bits_per_s: f64,
}

/// What the host at the other end of `--ssh` saw during the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Remote {
    pub destination: String,
    /// The kernel's counters that grew, by how much.
    pub counters: Breakdown,
    pub lost: Lost,
    pub findings: Vec<Finding>,
    pub snapshot: Option<Snapshot>,
}

/// One of the hosts of `--generators`. One that died has only its `error`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Contribution {
    pub destination: String,
    pub counts: Option<Counts>,
    pub transactions_per_s: Option<f64>,
    pub rtt_ns: Option<Latency>,
    pub io: Option<Io>,
    pub host: Option<Host>,
    pub error: Option<String>,
}

/// A stretch of a run: a second at first, and longer as a long run goes on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moment {
    pub start_ns: u64,
    pub duration_ns: u64,
    pub transactions_per_s: Option<f64>,
    pub failure: Option<f64>,
    pub p50_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    pub max_ns: Option<u64>,
}

/// Stands for every kind of answer in [`Run::specimen`].
pub(crate) const ANY_ANSWER: &str = "kind";

/// A document lists this many stalls at most.
pub const MOST_STALLS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Staller {
    /// It was stopped, or kept from its CPU.
    Client,
    /// By its own account of the time that it took.
    Server,
    /// The client was looking, and nothing came.
    ServerOrNetwork,
    #[default]
    Unknown,
}

/// A stretch in which requests waited and nothing was answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Stall {
    /// From the end of the warm-up.
    pub start_ns: u64,
    pub duration_ns: u64,
    pub lost: u64,
    pub stalled: Staller,
    /// How many of the client's workers saw it.
    pub workers: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    pub version: u32,
    pub command: String,
    pub target: String,
    pub transport: Transport,
    pub protocol: String,
    pub io: Io,
    pub started_at: String,
    pub ended: Ending,
    #[serde(flatten)]
    pub figures: Figures,
    /// For each kind in `answers`.
    pub by_answer: Option<BTreeMap<String, AnswerTimes>>,
    pub handshakes: Option<Handshakes>,
    pub capture: Option<Capture>,
    /// The share of the time in which requests went unanswered one after another, and the number
    /// of those.
    pub outage: Option<f64>,
    #[serde(default)]
    pub failed_in_outages: u64,
    /// Longest first.
    #[serde(default)]
    pub stalls: Vec<Stall>,
    pub lost_outbound: Option<u64>,
    pub lost_inbound: Option<u64>,
    /// In flight when an interrupted run ended, before their timeout. They are in no other count.
    pub abandoned: u64,
    pub send_errors_by_reason: Breakdown,
    pub invalid_by_reason: Breakdown,
    pub icmp_errors: Breakdown,
    pub connections_closed: Breakdown,
    /// Connections that took the place of one that had ended, and queries that were asked again on
    /// them.
    #[serde(default)]
    pub reconnects: u64,
    #[serde(default)]
    pub resent: u64,
    pub cpu_ns_per_transaction: Option<f64>,
    pub incoming_cpu: Option<usize>,
    pub generator: Generator,
    pub rtt_histogram: Vec<Bin>,
    pub rtt_curve: Vec<Quantile>,
    pub timeline: Vec<Moment>,
    /// These three come with `--find-max`. The run's other figures are then those of its last
    /// confirming trial.
    pub max_rate_per_s: Option<f64>,
    pub limited_by: Option<Limiter>,
    pub search: Option<Search>,
    pub background: Option<Background>,
    pub generators: Option<Vec<Contribution>>,
    /// Whether a generator died, so that the figures cover only the others.
    pub partial: bool,
    pub setup: Setup,
    pub host: Host,
    pub lab: Option<Lab>,
    pub remote: Option<Remote>,
    /// The server's own report, where we started it.
    pub server: Option<Serve>,
    pub conditions: Vec<Checked>,
    /// Why the run failed, if it did.
    pub error: Option<String>,
    /// What a reader should know before trusting the figures.
    pub notes: Vec<String>,
}

impl Run {
    /// The share of `failed` in `total`, with an outage weighed by its time. A closed loop sends
    /// almost nothing during one, so its counts alone would make little of it.
    pub fn weigh(&self, failed: u64, total: u64) -> Option<f64> {
        if total == 0 || !self.figures.counts.is_settled() {
            return None;
        }
        let by_count = failed as f64 / total as f64;
        let outage = self.outage.unwrap_or(0.0);
        if outage == 0.0 {
            return Some(by_count);
        }
        let in_outages = self.failed_in_outages.min(failed);
        let otherwise =
            (failed - in_outages) as f64 / total.saturating_sub(in_outages).max(1) as f64;
        Some(by_count.max(outage + (1.0 - outage) * otherwise))
    }

    pub fn weighted_failure(&self) -> Option<f64> {
        self.weigh(
            self.figures.counts.failures(),
            self.figures.counts.attempts(),
        )
    }

    pub fn weighted_loss(&self) -> Option<f64> {
        self.weigh(self.figures.counts.lost, self.figures.counts.sent)
    }

    /// As [`Self::weighted_failure`], with the requests that were due and never attempted.
    pub fn weighted_failure_of_due(&self) -> Option<f64> {
        let counts = self.figures.counts;
        let missed = self.generator.missed.unwrap_or(0);
        self.weigh(
            counts.failures().saturating_add(missed),
            counts.attempts().saturating_add(missed),
        )
    }

    /// A run with every optional part present, against which a metric's name can be checked before
    /// running.
    pub fn specimen() -> Self {
        let latency = || Some(Latency::default());
        let figures = Figures {
            rtt_ns: latency(),
            response_ns: latency(),
            server_time_ns: latency(),
            receive_delay_ns: latency(),
            answers: Some(Breakdown::new()),
            ..Figures::default()
        };
        let handshakes = || HandshakeTimes {
            count: 0,
            time_ns: latency(),
        };
        Self {
            figures,
            by_answer: Some([(ANY_ANSWER.into(), AnswerTimes::default())].into()),
            handshakes: Some(Handshakes {
                full: handshakes(),
                resumed: handshakes(),
                ..Handshakes::default()
            }),
            capture: Some(Capture::default()),
            background: Some(Background::default()),
            remote: Some(Remote::default()),
            lab: Some(Lab::default()),
            server: Some(Serve::default()),
            ..Self::default()
        }
    }
}
