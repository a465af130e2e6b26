//! What a running `watch` has counted since it began, for its metrics.

use std::collections::BTreeMap;

use crate::doctor::Doctor;
use crate::history::Service;
use crate::snapshot::Snapshot;
use crate::tally::Tally;

/// Every cause that an incident of kind `loss` can have.
pub const LOSS_CAUSES: [&str; 8] = [
    "socket_buffer",
    "accept_queue",
    "firewall",
    "no_listener",
    "restart",
    "backlog",
    "qdisc",
    "other",
];

/// The cause of a slow spell in which the hypervisor withheld the CPU.
pub const STEAL: &str = "steal";

#[derive(Clone, Debug, Default)]
pub struct PortTotals {
    pub service: Service,
    pub tally: Tally,
    /// `None` where the sockets can't be listed.
    pub is_listening: Option<bool>,
    /// By cause: how many stalls there were, and their time.
    pub stalls: BTreeMap<String, (u64, u64)>,
    /// By kind and cause.
    pub incidents: BTreeMap<(String, String), u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// When the last second ended, since 1970.
    pub updated_ns: u64,
    pub sees_messages: bool,
    pub is_storing: bool,
    pub ports: Vec<PortTotals>,
    /// The last check of the host.
    pub check: Option<(Doctor, Snapshot)>,
}
