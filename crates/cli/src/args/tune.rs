//! The flags of `tune` and `steer`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use shortwire_model::ParseError;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::{Goal, Weakening};
use shortwire_model::setting::Key;
use shortwire_model::tune::Change;
use shortwire_model::units::parse_duration;

use super::trace::PlaceArgs;
use super::{FarArgs, OutputArgs, ProveArgs, STATE_DIR};

const EXAMPLES: &str = "Examples:
  shortwire tune plan --interface eth0 --goal latency --out plan.json
  shortwire tune prove plan.json --workload 'ping server1' --out proven.json
  shortwire tune apply proven.json --revert-after 60s     then `shortwire tune confirm`
  shortwire tune apply --interface eth0 --set gro=off --set rps=0-3
  shortwire tune revert";

const PLAN_EXAMPLES: &str = "Examples:
  shortwire tune plan --interface eth0 --goal latency --cpus 2-3 --out plan.json
  shortwire tune plan --interface eth0 --goal throughput --port 53 --host-wide
  shortwire tune plan --interface eth0 --goal throughput --from sosreport-ns1/";

const APPLY_EXAMPLES: &str = "Examples:
  shortwire tune apply proven.json --revert-after 60s     then `shortwire tune confirm`
  shortwire tune apply --interface eth0 --set gro=off --set rps=0-3 --yes";

const CONFIRM_EXAMPLES: &str = "Examples:
  shortwire tune confirm --ssh server1 --ssh-sudo         after `tune apply --revert-after` there";

const STATUS_EXAMPLES: &str = "Examples:
  shortwire tune status
  shortwire tune status --ssh server1 --ssh-sudo --json";

const REVERT_EXAMPLES: &str = "Examples:
  shortwire tune revert
  shortwire tune revert --force                           also what has drifted";

const EXPORT_EXAMPLES: &str = "Examples:
  shortwire tune export proven.json --format shell > tune.sh
  shortwire tune export /etc/shortwire/eth0.json --format systemd";

const SELFTEST_EXAMPLES: &str = "Examples:
  shortwire tune selftest --interface eth1 --out selftest.json
  shortwire tune selftest --interface eth1 --target 192.0.2.7     where `shortwire serve` runs";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct TuneArgs {
    #[command(subcommand)]
    pub action: Action,
    /// The folder of the journal
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, global = true)]
    pub state_dir: PathBuf,
    #[command(flatten)]
    pub far: FarArgs,
}

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Work out the changes for a goal, and change nothing
    #[command(after_help = PLAN_EXAMPLES)]
    Plan(PlanArgs),
    /// Try a plan's changes against a workload, and keep those that help
    Prove(ProveArgs),
    /// Make a plan's changes, all or none, and journal the old values
    #[command(after_help = APPLY_EXAMPLES)]
    Apply(ApplyArgs),
    /// Keep a change that was applied with --revert-after
    #[command(after_help = CONFIRM_EXAMPLES)]
    Confirm(OutputArgs),
    /// Show what is applied, and what has drifted
    #[command(after_help = STATUS_EXAMPLES)]
    Status(OutputArgs),
    /// Restore everything that was applied
    #[command(after_help = REVERT_EXAMPLES)]
    Revert(RevertArgs),
    /// Print a plan as a shell script or a systemd unit
    #[command(after_help = EXPORT_EXAMPLES)]
    Export(ExportArgs),
    /// Try each setting and datapath on a spare port, and undo it. The link may go down
    #[command(after_help = SELFTEST_EXAMPLES)]
    Selftest(SelftestArgs),
    #[command(hide = true)]
    Watch { transaction: u64 },
}

#[derive(Debug, Args)]
pub struct PlanArgs {
    /// The interface to tune
    #[arg(long, value_name = "IF")]
    pub interface: String,
    /// throughput or latency
    #[arg(long, value_name = "GOAL")]
    pub goal: Goal,
    /// The application's CPUs: packets are kept to them for throughput, and off them for latency
    #[arg(long, value_name = "LIST")]
    pub cpus: Option<CpuSet>,
    /// The service's UDP port, to check that its sockets can take the load of more CPUs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub port: Option<u16>,
    /// Also change sysctls and CPU settings, which affect the whole host
    #[arg(long)]
    pub host_wide: bool,
    /// Also plan these, which weaken security: no-source-validation, conntrack-bypass,
    /// module-unload
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub allow: Vec<Weakening>,
    /// Plan for a sosreport, a saved folder or a snapshot
    #[arg(long, value_name = "DIR|FILE")]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub output: OutputArgs,
}

fn parse_change(text: &str) -> Result<Change, ParseError> {
    let (key, value) = text
        .split_once('=')
        .ok_or_else(|| ParseError("write KEY=VALUE, as in gro=off".into()))?;
    let key: Key = key.parse()?;
    key.value(value).map(|value| Change::new(key, value))
}

#[derive(Debug, Args)]
pub struct ApplyArgs {
    /// A file that `tune plan --out` saved (- for stdin)
    #[arg(required_unless_present = "set", conflicts_with_all = ["set", "interface"])]
    pub plan: Option<PathBuf>,
    /// The interface that --set is about
    #[arg(long, value_name = "IF")]
    pub interface: Option<String>,
    /// One change, as in gro=off, rps=0-3, channels=8 or sysctl.net.core.rmem_max=8388608. May be
    /// repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_change)]
    pub set: Vec<Change>,
    /// Don't ask first
    #[arg(long, short)]
    pub yes: bool,
    /// Undo it after this long, unless `tune confirm` is run [default: over SSH, undo it if the
    /// host can't be reached within 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub revert_after: Option<Duration>,
    /// Allow these, which weaken security: no-source-validation, conntrack-bypass, module-unload
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub allow: Vec<Weakening>,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Debug, Args)]
pub struct SelftestArgs {
    /// The interface to test
    #[arg(long, value_name = "IF")]
    pub interface: String,
    /// A `shortwire serve` beyond it, for the datapaths to exchange packets with
    #[arg(long, value_name = "TARGET")]
    pub target: Option<Endpoint>,
    /// Don't ask first
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Debug, Args)]
pub struct RevertArgs {
    /// Also restore the values that someone else has changed since
    #[arg(long)]
    pub force: bool,
    /// Drop from the journal what can't be restored
    #[arg(long)]
    pub forget: bool,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    /// Plain ethtool and sysfs commands, with no journal
    Shell,
    /// A unit that applies the plan's file when the device appears
    Systemd,
}

#[derive(Debug, Args)]
pub struct ExportArgs {
    /// A file that `tune plan --out` saved (- for stdin)
    pub plan: PathBuf,
    /// What to print
    #[arg(long, ignore_case = true)]
    pub format: Format,
    /// Take the script's CPUs and queues from a saved folder or snapshot [default: this host]
    #[arg(long, value_name = "DIR|FILE")]
    pub from: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  shortwire steer --port 53 --pin\n  shortwire steer --port 53 --undo"
)]
pub struct SteerArgs {
    /// The port of a running server that uses SO_REUSEPORT
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// Its TCP listeners instead of its UDP sockets
    #[arg(long)]
    pub tcp: bool,
    /// Also pin the threads that read each socket to that socket's CPUs
    #[arg(long, conflicts_with = "undo")]
    pub pin: bool,
    /// Remove our steering program, and our pinning
    #[arg(long)]
    pub undo: bool,
    /// Also take the place of a program that isn't ours, or with --undo remove it. That can't be
    /// undone
    #[arg(long)]
    pub replace: bool,
    #[command(flatten)]
    pub place: PlaceArgs,
    /// The folder of the journal, which records the pinning
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    pub state_dir: PathBuf,
    #[command(flatten)]
    pub output: OutputArgs,
}
