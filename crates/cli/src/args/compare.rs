//! The flags of `compare`, `tune prove` and `report`.

use std::path::PathBuf;

use clap::Args;
use shortwire_experiment::compare::Overrides;
use shortwire_experiment::compare::file::parse_rounds;
use shortwire_model::endpoint::Endpoint;
use shortwire_model::gate::Gate;
use shortwire_model::names::{Better, Weakening};
use shortwire_model::units::parse_margin;

use super::{FarArgs, OutputArgs};

const COMPARE_EXAMPLES: &str = "Examples:
  shortwire compare --list                                 the built-in experiments
  shortwire compare latency-ladder --lab
  shortwire compare --print coalescing > mine.toml         edit it, then:
  shortwire compare mine.toml --ssh server1 --ssh-sudo --out result.json
  shortwire compare before/ after/ --metric rtt.p99        saved runs, a folder for each variant
  shortwire compare before/ after/ --fail-if 'ratio>1.05'  stop a regression in CI

Exit status: 0 done, whatever the verdicts; 1 could not do it; 2 bad arguments or a mistake in the \
                                file; 3 a --fail-if condition holds.";

const PROVE_EXAMPLES: &str = "Examples:
  shortwire tune prove plan.json --workload 'ping server1' --out proven.json
  shortwire tune prove plan.json --ssh ns1 --ssh-sudo --workload 'load --protocol dns --queries \
                              queries.txt'
  shortwire tune prove plan.json --workload 'explain --port 53 --duration 10s'
  shortwire tune prove plan.json --workload ./score.sh --better higher";

const REPORT_EXAMPLES: &str = "Examples:
  shortwire report result.json
  shortwire report doctor.json explain.json proven.json --out ns1.html
  shortwire report result.json --csv result.csv";

/// The flags that mean nothing when experiments are only shown.
const RUN_ONLY: [&str; 19] = [
    "fail_if",
    "lab",
    "target",
    "stages",
    "interface",
    "client_interface",
    "state_dir",
    "rounds",
    "metric",
    "better",
    "margin",
    "allow",
    "ssh",
    "exec",
    "ssh_copy",
    "ssh_sudo",
    "ssh_path",
    "ssh_command",
    "csv",
];

/// How an experiment is judged. Each overrides the file's own.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Judging")]
pub struct JudgeArgs {
    /// How often each variant runs [default: 10]
    #[arg(long, value_name = "N", value_parser = parse_rounds)]
    pub rounds: Option<usize>,
    /// A field of the client's result, as in rtt.p99, transactions or loss [default: rtt.p50, or
    /// what a load is for]
    #[arg(long, value_name = "NAME")]
    pub metric: Option<String>,
    /// lower or higher, for a metric whose name doesn't say
    #[arg(long, value_name = "WAY")]
    pub better: Option<Better>,
    /// A change within this counts as none [default: 5%, or 2% for tune prove]
    #[arg(long, value_name = "PERCENT", value_parser = parse_margin)]
    pub margin: Option<f64>,
    /// Allow these, which weaken security: no-source-validation, conntrack-bypass, module-unload
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        action = clap::ArgAction::Set,
        help_heading = None
    )]
    pub allow: Vec<Weakening>,
}

impl JudgeArgs {
    pub fn overrides(&self) -> Overrides {
        Overrides {
            rounds: self.rounds,
            metric: self.metric.clone(),
            better: self.better,
            margin: self.margin,
        }
    }
}

#[derive(Debug, Args)]
#[command(after_help = COMPARE_EXAMPLES)]
pub struct CompareArgs {
    /// An experiment's file or a built-in's name. Or else saved runs: a file or a folder for each
    /// variant
    #[arg(value_name = "EXPERIMENT", required_unless_present_any = ["list", "print"])]
    pub inputs: Vec<PathBuf>,
    /// Run both ends in a private network on this machine
    #[arg(
        long,
        conflicts_with_all = ["ssh", "exec", "target", "interface", "client_interface", "state_dir"]
    )]
    pub lab: bool,
    /// A server that is running already. With --ssh, the address to measure
    #[arg(long)]
    pub target: Option<Endpoint>,
    /// Also show which stage of the round trip changed
    #[arg(long)]
    pub stages: bool,
    /// Exit with status 3 if this holds for a variant's whole interval, as in 'ratio>1.05',
    /// 'difference>20us' or 'verdict=worse'. May be repeated
    #[arg(long, value_name = "COND")]
    pub fail_if: Vec<Gate>,
    /// List the built-in experiments
    #[arg(long, conflicts_with_all = ["inputs", "print"], conflicts_with_all = RUN_ONLY)]
    pub list: bool,
    /// Print a built-in experiment's file, to edit it
    #[arg(long, value_name = "NAME", conflicts_with = "inputs", conflicts_with_all = RUN_ONLY)]
    pub print: Option<String>,
    /// The interface that `settings` are about [default: the one with the target's address]
    #[arg(long, value_name = "IF")]
    pub interface: Option<String>,
    /// The interface that `client_settings` are about [default: the one that leads to the target]
    #[arg(long, value_name = "IF")]
    pub client_interface: Option<String>,
    /// The folder of the journal, on each host [default: /var/lib/shortwire]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub judge: JudgeArgs,
    #[command(flatten)]
    pub far: FarArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Write a CSV row for each variant (- for stdout)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub csv: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(after_help = PROVE_EXAMPLES)]
pub struct ProveArgs {
    /// A file that `tune plan --out` saved
    pub plan: PathBuf,
    /// A ping, a load or an `explain --port` with its arguments, or any shell command that prints
    /// a number
    #[arg(long, value_name = "COMMAND")]
    pub workload: String,
    #[command(flatten)]
    pub judge: JudgeArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Debug, Args)]
#[command(after_help = REPORT_EXAMPLES)]
pub struct ReportArgs {
    /// Files that any command's --out or --jsonl saved (- for stdin)
    #[arg(value_name = "DOCUMENT", required = true)]
    pub documents: Vec<PathBuf>,
    /// The HTML file to write (- for stdout) [default: report.html, unless --csv is given]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Write every field as a row of CSV (- for stdout)
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// Print one JSON document, and nothing else, on stdout
    #[arg(long)]
    pub json: bool,
}
