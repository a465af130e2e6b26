//! The flags of `snapshot`, `doctor` and `top`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use shortwire_model::ParseError;
use shortwire_model::condition::Condition;
use shortwire_model::doctor::Doctor;
use shortwire_model::names::Goal;
use shortwire_model::units::{parse_count, parse_duration};
use shortwire_remote::jobs::Scope;

use super::trace::PlaceArgs;
use super::{FarArgs, OutputArgs};

const SNAPSHOT_EXAMPLES: &str = "Examples:
  shortwire snapshot                            an outline of this host
  shortwire snapshot --out before.json          all of it, for `doctor --from`
  shortwire snapshot --from sosreport.tar.xz    another host, from its saved /proc and /sys";

const DOCTOR_EXAMPLES: &str = "Examples:
  shortwire doctor                              this host, for 3 s. Run it while the trouble is on
  shortwire doctor --goal latency --interface eth0 --profile
  shortwire doctor --pid 4242                   that process's container, and its way out
  shortwire doctor --from before.json after.json
  shortwire doctor --fail-if 'counts.problems>0' --prometheus /var/lib/node_exporter/shortwire.prom

Exit status: 0 done, whatever was found; 1 could not do it; 2 bad arguments; \
      3 a --fail-if condition holds.";

const TOP_EXAMPLES: &str = "Examples:
  shortwire top                                 q or Ctrl-C leaves
  shortwire top --interface eth0 --count 60 > minute.txt";

#[derive(Debug, Args)]
pub struct ScopeArgs {
    /// Only this interface, and those under it
    #[arg(long, value_name = "IF")]
    pub interface: Option<String>,
    #[command(flatten)]
    place: PlaceArgs,
}

impl ScopeArgs {
    pub fn scope(&self) -> Scope {
        Scope {
            interface: self.interface.clone(),
            ..self.place.scope()
        }
    }
}

#[derive(Debug, Args)]
#[command(after_help = SNAPSHOT_EXAMPLES)]
pub struct SnapshotArgs {
    /// Read a sosreport, packed or not, a folder with a copy of /proc and /sys, or a saved
    /// snapshot
    #[arg(long, value_name = "DIR|FILE", conflicts_with_all = ["pid", "netns", "ssh", "exec"])]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    pub far: FarArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

/// The kernel counts CPU time in steps of 10 ms.
fn parse_sample(text: &str) -> std::result::Result<Duration, ParseError> {
    let duration = parse_duration(text)?;
    if duration < Duration::from_millis(10) {
        Err(ParseError("a sample takes 10ms or more".into()))
    } else {
        Ok(duration)
    }
}

fn parse_condition(text: &str) -> std::result::Result<Condition, ParseError> {
    Condition::on(
        text,
        &Doctor::default(),
        "counts.problems, counts.critical, lost.total, lost.socket_buffer",
    )
}

#[derive(Debug, Args)]
#[command(after_help = DOCTOR_EXAMPLES)]
pub struct DoctorArgs {
    /// Sample for this long
    #[arg(long, value_name = "D", value_parser = parse_sample, default_value = "3s")]
    pub duration: Duration,
    /// What the host is for: throughput or latency
    #[arg(long, value_name = "GOAL", default_value_t)]
    pub goal: Goal,
    #[command(flatten)]
    pub scope: ScopeArgs,
    /// Read a sosreport, a saved folder or a snapshot instead. Rates and losses need a later one
    /// too
    #[arg(
        long,
        value_names = ["DIR|FILE", "LATER"],
        num_args = 1..=2,
        action = clap::ArgAction::Set,
        conflicts_with_all = ["pid", "netns", "duration", "profile", "ssh", "exec"]
    )]
    pub from: Vec<PathBuf>,
    /// Also sample kernel stacks, and use their shares as evidence
    #[arg(long)]
    pub profile: bool,
    /// Exit with status 3 if this holds, as in 'counts.problems>0' or 'lost.total>100'. May be
    /// repeated
    #[arg(long, value_name = "COND", value_parser = parse_condition)]
    pub fail_if: Vec<Condition>,
    #[command(flatten)]
    pub far: FarArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Write the counters and findings for node_exporter's textfile collector (- for stdout)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub prometheus: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(after_help = TOP_EXAMPLES)]
pub struct TopArgs {
    /// The time between two frames
    #[arg(long, value_name = "D", value_parser = parse_sample, default_value = "1s")]
    pub interval: Duration,
    /// Stop after this many frames [default: go on, or 1 with --json]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "D", value_parser = parse_sample)]
    pub duration: Option<Duration>,
    /// What the host is for: throughput or latency
    #[arg(long, value_name = "GOAL", default_value_t)]
    pub goal: Goal,
    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}
