//! One frame of `top`: rates along the path, busiest first.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::doctor::{Finding, Lost};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Top {
    pub version: u32,
    pub hostname: Option<String>,
    pub taken_at: Option<String>,
    pub duration_ns: Option<u64>,
    pub received_per_s: Option<f64>,
    pub sent_per_s: Option<f64>,
    pub lost: Lost,
    /// The drivers' own counters of lost packets that rose.
    #[serde(default)]
    pub driver_drops: Vec<DriverDrop>,
    pub queues: Vec<Queue>,
    /// In the order of their ids.
    pub cpus: Vec<Cpu>,
    pub sockets: Vec<Socket>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DriverDrop {
    pub interface: String,
    pub counter: String,
    pub drops_per_s: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Queue {
    pub interface: String,
    /// `None` for the whole interface, whose driver doesn't count by queue.
    pub index: Option<usize>,
    pub received_per_s: Option<f64>,
    pub sent_per_s: Option<f64>,
    pub irq: Option<u32>,
    pub interrupts_per_s: Option<f64>,
    pub cpu: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cpu {
    pub id: usize,
    pub packets_per_s: Option<f64>,
    pub drops_per_s: Option<f64>,
    /// Shares of its time.
    pub softirq: Option<f64>,
    pub busy: Option<f64>,
    pub steal: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Socket {
    pub name: String,
    pub inode: u64,
    pub process: Option<String>,
    pub queued: u64,
    pub drops_per_s: Option<f64>,
    /// The CPUs that its processes keep busy.
    pub busy_cpus: Option<f64>,
    /// Its queue and its drops are then only those of what still goes through the kernel.
    #[serde(default)]
    pub is_accelerated: bool,
}
