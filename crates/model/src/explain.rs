//! The document of `explain`. docs/explain.md defines each field.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::counts::Counts;
use crate::drops::KernelDrop;
use crate::latency::{Bin, Latency};
use crate::names::{Group, Method, Side, StallCause, Transport};
use crate::run::Run;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Explain {
    pub version: u32,
    pub method: Method,
    pub probes: Vec<String>,
    pub transport: Transport,
    pub started_at: String,
    /// These four are `None` with `--port`.
    pub counts: Option<Counts>,
    pub rtt_ns: Option<Latency>,
    pub unprobed_rtt_ns: Option<Latency>,
    /// The share that the probes add to the median round trip.
    pub overhead: Option<f64>,
    /// The share of the probed messages that were followed through every stage.
    pub matched: Option<f64>,
    /// The number of messages that the stages are taken from.
    pub samples: u64,
    pub stages: Vec<Stage>,
    /// The sums of the stages' two columns.
    pub typical_ns: Option<u64>,
    pub tail_ns: Option<u64>,
    /// How often a message moved to another CPU within a host, on average.
    pub cpu_changes: Option<f64>,
    pub tail: Option<Tail>,
    /// The server's longest stalls, over the whole time. `None` where they could not be looked
    /// for.
    #[serde(default)]
    pub stalls: Option<Vec<Stall>>,
    pub kernel_drops: Vec<KernelDrop>,
    pub port: Option<Port>,
    /// Probed and unprobed round trips together.
    pub run: Option<Run>,
    pub host: Host,
    pub error: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stage {
    pub name: String,
    pub side: Side,
    pub group: Group,
    /// The finest steps that it is made of.
    pub covers: Vec<String>,
    /// Its mean over the messages around the median, and around p99.
    pub typical_ns: u64,
    pub tail_ns: u64,
    /// The CPU that it most often ended on, and the share of messages that had been on another
    /// just before.
    pub cpu: Option<usize>,
    pub cpu_change: Option<f64>,
    /// The stage's own distribution.
    pub time_ns: Option<Latency>,
    pub histogram: Vec<Bin>,
}

/// The stage that grows most from the typical message to the p99 one, or in which stalls take over
/// 1% of the time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tail {
    pub stage: String,
    pub side: Side,
    pub excess_ns: u64,
    /// Who had the CPU, where the stage is a wait for it.
    pub holder: Option<Process>,
    pub summary: String,
    pub fix: String,
}

/// A stretch in which a request waited for a thread that did nothing else for the port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stall {
    /// Since the watch began.
    pub start_ns: u64,
    pub duration_ns: u64,
    /// What the thread did for most of it.
    pub cause: StallCause,
    /// The task that had its CPU for longest. For a thread that slept, one of its own process that
    /// ran meanwhile.
    pub holder: Option<Process>,
    /// The thread that was waited for.
    pub reader: Option<Process>,
    /// Whether it still lasted when the watch ended.
    pub is_ongoing: bool,
    pub summary: String,
    pub fix: String,
}

#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Process {
    pub name: String,
    pub pid: u32,
    pub cgroup: Option<String>,
}

/// A server that was running already.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    pub number: u16,
    pub duration_ns: u64,
    /// Every packet is in these, sampled or not.
    pub arrived: u64,
    pub read: Option<u64>,
    pub sent: u64,
    pub unanswered: Option<u64>,
    /// The share of the time for which messages were followed.
    pub sampled: f64,
    pub is_paired: bool,
    /// From a request's arrival until the driver gets its reply.
    pub time_ns: Option<Latency>,
    pub sockets: Vec<Socket>,
    pub cpus: Vec<Cpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Socket {
    /// `None` for TCP, whose connections count as one.
    pub inode: Option<u64>,
    pub readers: Vec<Process>,
    pub read: Option<u64>,
    pub sent: u64,
    pub stages: Vec<StageTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cpu {
    pub id: usize,
    pub arrived: u64,
    pub read: Option<u64>,
    pub sent: u64,
    /// Of the requests that arrived on it.
    pub stages: Vec<StageTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageTime {
    pub name: String,
    pub typical_ns: u64,
    pub tail_ns: u64,
}

impl Explain {
    /// The runs of stages that one message goes through, each with the name of its total. Where
    /// requests can't be paired with replies there are two, and their sum means nothing.
    pub fn paths(&self) -> Vec<(&[Stage], &'static str)> {
        let sending = self
            .stages
            .iter()
            .position(|stage| stage.group == Group::Send);
        let (inward, outward) = self.stages.split_at(sending.unwrap_or(self.stages.len()));
        let mut paths = match &self.port {
            None => vec![(&self.stages[..], "Round trip")],
            Some(port) if port.is_paired => vec![(&self.stages[..], "Arrival to reply")],
            Some(_) => vec![(inward, "Arrival to read"), (outward, "Call to driver")],
        };
        paths.retain(|(stages, _)| !stages.is_empty());
        paths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stages_of_unpaired_messages_are_not_added_up() {
        let stages = [Group::Receive, Group::Wakeup, Group::Send].map(|group| Stage {
            group,
            ..Stage::default()
        });
        let lengths = |is_paired| {
            let port = Some(Port {
                is_paired,
                ..Port::default()
            });
            let explain = Explain {
                stages: stages.to_vec(),
                port,
                ..Explain::default()
            };
            explain
                .paths()
                .iter()
                .map(|(stages, _)| stages.len())
                .collect::<Vec<_>>()
        };
        assert_eq!((lengths(true), lengths(false)), (vec![3], vec![2, 1]));
    }
}
