//! The hidden `shortwire agent`, which acts for us at the far end.
//!
//! It speaks JSON lines on stdio: a greeting, then one response to each request. At the end of its input it stops
//! what it started and exits, so it can't outlive the process that it works for.

mod link;
mod service;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use shortwire_measure::serve;
use shortwire_model::serve::Serve;

use crate::lab::network::Preparation;
pub(crate) use link::Agent;
pub use service::run;

const PROTOCOL_VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Greeting {
    agent_protocol: u32,
    shortwire: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Move into new namespaces, and create the lab's veth pair there.
    Isolate,
    /// Hand the client's end of the pair to the process `client_pid`, and set up the server's end.
    Connect {
        client_pid: u32,
        ipv6: bool,
    },
    AwaitLink,
    Prepare(Preparation),
    /// Move the receive work to threads, once the server has attached its program.
    ThreadNapi {
        cpu: Option<usize>,
    },
    Serve(Box<serve::Config>),
    StopServing,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Response {
    Isolated { in_user_namespace: bool },
    Done,
    Threaded { cpu: Option<usize> },
    Listening(SocketAddr),
    Served(Box<Serve>),
    Error { is_invalid: bool, message: String },
}
