//! The flags of `accelerate`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use shortwire_accelerate::Options;
use shortwire_model::names::XdpMode;

const EXAMPLES: &str = "Examples:
  shortwire accelerate --interface eth0 -- unbound -d
  shortwire accelerate --interface eth0 --port 53 --out nsd.json -- nsd -d
  shortwire accelerate --interface eth0 --spin -- ./feed-handler

It needs root. PROGRAM keeps this process's id, stdin, stdout and exit status.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Risk {
    /// Accelerate a socket although a rule or a filter could apply to its packets
    FirewallBypass,
}

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct AccelerateArgs {
    /// The interface whose packets go past the kernel
    #[arg(long, value_name = "IF")]
    interface: String,
    /// Accelerate only the sockets on this local port. It can be given again
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    port: Vec<u16>,
    /// Where the program would sleep until a packet comes, poll instead: lower latency for a fully
    /// busy CPU
    #[arg(long)]
    spin: bool,
    /// Accept a risk
    #[arg(long, value_name = "RISK", ignore_case = true)]
    allow: Vec<Risk>,
    /// Where the XDP program runs: auto, native (in the driver) or generic
    #[arg(long, value_name = "MODE", default_value_t)]
    xdp_mode: XdpMode,
    /// Let the NIC write to the program's memory, which can then read all that the interface
    /// receives
    #[arg(long)]
    zero_copy: bool,
    /// At the end, save the JSON document
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub out: Option<PathBuf>,
    /// The program to run
    #[arg(value_name = "PROGRAM")]
    program: OsString,
    /// Its arguments
    #[arg(
        value_name = "ARGS",
        trailing_var_arg = true,
        allow_hyphen_values = true
    )]
    arguments: Vec<OsString>,
}

impl AccelerateArgs {
    pub fn options(&self) -> Options {
        Options {
            interface: self.interface.clone(),
            ports: self.port.clone(),
            spin: self.spin,
            xdp_mode: self.xdp_mode,
            zero_copy: self.zero_copy,
            may_bypass_firewall: self.allow.contains(&Risk::FirewallBypass),
            program: self.program.clone(),
            arguments: self.arguments.clone(),
        }
    }
}
