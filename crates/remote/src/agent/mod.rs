//! The hidden `shortwire agent`, which acts for us at the far end.
//!
//! It speaks JSON lines on stdio: a greeting, then the answers to each request in turn. At the end
//! of its input, or when the heartbeats stop, it stops what it started and restores what it set. So
//! it can't outlive its client.

mod link;
mod requests;
mod service;
mod wire;

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shortwire_base::Error;
use shortwire_measure::{client, serve};
use shortwire_model::prefix::Prefix;
use shortwire_monitor::store::Query;

use crate::claims::Claim;
use crate::jobs::{Sampling, Scope, Tune, Watching};
use crate::shell::Script;
use crate::trial_setup::TrialSetup;
use crate::veth::Preparation;

pub use link::Agent;
pub(crate) use link::{FarEnd, Greeted};
pub use service::run;

const PROTOCOL_VERSION: u32 = 2;

/// It is the same in every version.
#[derive(Debug, Serialize, Deserialize)]
struct Greeting {
    agent_protocol: u32,
    shortwire: String,
}

/// The client's first line. It is answered before any thread starts, which a new user namespace
/// needs.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Hello {
    /// Move into new namespaces, and create the lab's veth pair there. The answer says if that
    /// took a user namespace.
    isolates: bool,
    /// Set where a connection can die in silence: each end gives up after this long without a
    /// line.
    patience: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Hand the client's end of the pair to the process `client_pid`, and set up the server's end.
    Connect {
        client_pid: u32,
        ipv6: bool,
    },
    AwaitLink,
    Prepare(Preparation),
    RouteSources(Prefix),
    /// Move the receive work to threads, once the server has attached its program.
    ThreadNapi {
        cpu: Option<usize>,
    },
    UnthreadNapi,
    /// Start a server in the agent's own process.
    Serve(Box<serve::Config>),
    /// A second server, for bulk traffic.
    Sink(Box<serve::Config>),
    StopServing,
    Snapshot(Scope),
    History(Query),
    Tune(Box<Tune>),
    /// The interface that has this address, or else the one that leads to it.
    FindInterface(std::net::IpAddr),
    /// What to listen on, for what is sent to this address.
    ListeningHost(std::net::IpAddr),
    /// It lasts until the agent ends.
    Claim(Claim),
    /// Apply a trial's settings and run its setup. Even if that fails halfway, what was done lasts
    /// until `Leave` or the agent's end.
    Enter(Box<TrialSetup>),
    Leave,
    /// Run the user's command, and answer with what it printed.
    Shell(Script),
    /// These three are answered twice: when they are ready, and with their result. A load waits for
    /// [`GO`] in between.
    Sample(Sampling),
    Watch(Watching),
    Load {
        config: Box<client::Config>,
        target: SocketAddr,
    },
}

/// Lines that belong to the request that is being worked on.
const GO: &str = "go";
const INTERRUPT: &str = "interrupt";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Response {
    Done(Box<RawValue>),
    Error(Error),
}
