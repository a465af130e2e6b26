//! The command line.

mod accelerate;
mod client;
mod compare;
mod content;
mod far;
mod help;
mod host;
mod load;
mod server;
mod syntax;
mod tls;
mod trace;
pub mod tune;
mod watch;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use shortwire_base::Error;
use shortwire_base::parameter::Parameter;
use shortwire_measure::Common;
use shortwire_model::ParseError;
use shortwire_model::names::{Io, Switch, Transport, XdpMode};
use shortwire_model::units::{Cpus, parse_count, parse_duration};
use shortwire_protocols::Protocol;

pub use accelerate::AccelerateArgs;
pub use client::{ClientArgs, PingArgs};
pub use compare::{CompareArgs, ProveArgs, ReportArgs};
pub use far::FarArgs;
pub use help::definition;
pub use host::{DoctorArgs, SnapshotArgs, TopArgs};
pub use load::LoadArgs;
pub use server::{ServeArgs, ServerArgs};
pub use syntax::CommandLines;
pub use trace::{BudgetArgs, ExplainArgs, ProfileArgs};
pub use watch::{HistoryArgs, WatchArgs};

pub const STATE_DIR: &str = "/var/lib/shortwire";

const EXIT_STATUS: &str = "Exit status: 0 done, 1 could not do it or got no reply, 2 bad \
                           arguments, 3 a --fail-if condition holds.";

/// Measures, explains, tunes and proves the performance of small UDP and TCP messages.
#[derive(Debug, Parser)]
#[command(
    name = "shortwire",
    version,
    args_override_self = true,
    max_term_width = 110,
    after_help = format!("Start with `shortwire demo`.\n{EXIT_STATUS}")
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Answer requests, with one pinned worker on each CPU
    Serve(ServeArgs),
    /// Measure round trips, with one request in flight
    Ping(PingArgs),
    /// Measure transactions per second, and round trips under load
    Load(LoadArgs),
    /// Show which kernel stage takes the time: of our own round trips, or inside a running server
    Explain(ExplainArgs),
    /// Show where the CPU time of the packet path goes
    Profile(ProfileArgs),
    /// Work out the packet rate and the time for each packet that a link allows
    Budget(BudgetArgs),
    /// Find where this host loses packets and time, with the evidence and the fix
    Doctor(DoctorArgs),
    /// Show queues, IRQs, CPUs and sockets live
    Top(TopArgs),
    /// Record a server's requests, times, drops and incidents, until it is stopped
    Watch(WatchArgs),
    /// Show what `watch` has recorded: the incidents, with their causes, and a timeline
    History(HistoryArgs),
    /// Read a host's CPUs, NICs, sockets and counters
    Snapshot(SnapshotArgs),
    /// Plan, apply and revert a host's settings
    Tune(tune::TuneArgs),
    /// Give a running SO_REUSEPORT server a socket for each CPU
    Steer(tune::SteerArgs),
    /// Run an unchanged program with its UDP sockets on AF_XDP, past the kernel
    Accelerate(AccelerateArgs),
    /// Run the variants of an experiment in turn, and say which really differ
    Compare(CompareArgs),
    /// Make one HTML page of charts from saved results
    Report(ReportArgs),
    /// Measure, plant a fault, find it, fix it and prove that, with no root and no set-up
    #[command(
        after_help = "Examples:\n  shortwire demo            takes 30 s, and writes its report in \
                      the current folder"
    )]
    Demo(OutputArgs),
    #[command(hide = true)]
    Agent,
    #[command(hide = true)]
    WriteManuals { share: PathBuf },
}

/// The flag that sets a parameter.
pub fn flag(parameter: Parameter) -> String {
    format!("--{}", parameter.name().replace('_', "-"))
}

/// What clap says of a bad command line, without its usage text.
pub fn clap_cause(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text
        .lines()
        .take_while(|line| !line.starts_with("Usage") && !line.starts_with("For more"))
        .map(str::trim)
        .filter(|line| !line.is_empty());
    lines
        .collect::<Vec<_>>()
        .join("; ")
        .trim_start_matches("error: ")
        .into()
}

/// Fails with the first of `problems` that applies.
fn refuse(problems: &[(bool, &str)]) -> Result<(), Error> {
    match problems.iter().find(|(applies, _)| *applies) {
        Some((_, problem)) => Err(Error::invalid(*problem)),
        None => Ok(()),
    }
}

fn parse_quantity(text: &str) -> Result<usize, ParseError> {
    parse_count(text).map(|count| count.try_into().unwrap_or(usize::MAX))
}

pub fn not_zero(duration: Duration, flag: &str) -> Result<Duration, Error> {
    if duration.is_zero() {
        Err(Error::invalid(format!("{flag} must be more than 0.")))
    } else {
        Ok(duration)
    }
}

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Print one JSON document, and nothing else, on stdout
    #[arg(long)]
    pub json: bool,
    /// Save the JSON document
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Print no progress
    #[arg(long, short)]
    pub quiet: bool,
}

/// The flags of `serve`, `ping` and `load` alike.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Network and CPU")]
pub struct CommonArgs {
    /// Use TCP instead of UDP
    #[arg(long)]
    tcp: bool,
    /// native, echo or sockperf; for ping and load also dns, ntp, radius, snmp, redis, memcached
    /// and payload
    #[arg(long, value_name = "NAME", default_value_t)]
    protocol: Protocol,
    /// The datapath: auto, socket, mmsg, io-uring, af-packet or af-xdp; for serve also xdp
    #[arg(long, value_name = "NAME", default_value_t)]
    io: Io,
    /// Use only this network interface
    #[arg(long, value_name = "IF")]
    interface: Option<String>,
    /// Pin workers to these CPUs, as in 0-3,8, or `none` to leave them unpinned
    #[arg(long, value_name = "LIST", default_value = "auto")]
    cpus: Cpus,
    /// Poll without sleeping: lower latency for a fully busy CPU
    #[arg(long)]
    spin: bool,
    /// Have the kernel poll the device for this long before sleeping, as in 50us
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    busy_poll: Option<Duration>,
    /// The priority in this host's own queues (SO_PRIORITY). It doesn't travel, so give it to each
    /// end
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u32).range(..=i64::from(i32::MAX))
    )]
    priority: Option<u32>,
    /// TCP's congestion control: a name such as cubic, or `system` [default: reno with --spin,
    /// otherwise system]
    #[arg(long, value_name = "NAME")]
    congestion: Option<String>,
    /// Where the program of af-xdp and xdp runs: auto, native (in the driver) or generic
    #[arg(long, value_name = "MODE", default_value_t)]
    xdp_mode: XdpMode,
    /// With af-xdp, let the device use our frames directly: auto, on or off
    #[arg(
        long,
        value_name = "STATE",
        default_value_t,
        help_heading = "Optimisations"
    )]
    zero_copy: Switch,
    /// With af-packet, hand frames straight to the driver: auto, on or off
    #[arg(
        long,
        value_name = "STATE",
        default_value_t,
        help_heading = "Optimisations"
    )]
    qdisc_bypass: Switch,
}

/// The flags of the commands that move batches: `serve` and `load`.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Optimisations")]
pub struct BatchArgs {
    /// The most messages in one system call [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_quantity)]
    batch: Option<usize>,
    /// Send a run of datagrams to one peer as one buffer: auto, on or off
    #[arg(long, value_name = "STATE", default_value_t)]
    gso: Switch,
    /// Receive a run of datagrams from one peer as one buffer: auto, on or off
    #[arg(long, value_name = "STATE", default_value_t)]
    gro: Switch,
}

impl CommonArgs {
    pub fn transport(&self) -> Transport {
        if self.tcp {
            Transport::Tcp
        } else {
            Transport::Udp
        }
    }

    fn config(&self, workers: Option<usize>, batching: &BatchArgs) -> Common {
        Common {
            transport: self.transport(),
            io: self.io,
            interface: self.interface.clone(),
            cpus: self.cpus.clone(),
            workers,
            spin: self.spin,
            busy_poll: self.busy_poll,
            batch: batching.batch,
            gso: batching.gso,
            gro: batching.gro,
            xdp_mode: self.xdp_mode,
            zero_copy: self.zero_copy,
            qdisc_bypass: self.qdisc_bypass,
            congestion: self.congestion.clone(),
            priority: self.priority,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags_of(command: &clap::Command) -> Vec<String> {
        let names = command.get_arguments().filter_map(clap::Arg::get_long);
        let own = names.map(|name| format!("--{name}"));
        own.chain(command.get_subcommands().flat_map(flags_of))
            .collect()
    }

    #[test]
    fn every_parameter_that_a_message_can_mention_is_a_flag() {
        let flags = flags_of(&definition());
        for &parameter in shortwire_base::parameter::ALL {
            assert!(flags.contains(&flag(parameter)), "{parameter:?}");
        }
    }
}
