//! Runs the real binary against real peers, planted faults and a real kernel.

mod accounting;
mod arguments;
mod bypass;
mod datapaths;
mod frames;
mod lab;
mod local_drops;
mod outputs;
mod pacing;
mod peers;
mod server_tcp;
mod server_udp;
mod silence;
mod support;
