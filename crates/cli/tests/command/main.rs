//! Runs the real binary against real peers, planted faults and a real kernel.

mod accounting;
mod arguments;
mod budget;
mod bypass;
mod datapaths;
mod doctor;
mod doctor_saved;
mod explain;
mod explain_port;
mod frames;
mod guest;
mod lab;
mod local_drops;
mod outputs;
mod pacing;
mod peers;
mod profile;
mod server_tcp;
mod server_udp;
mod silence;
mod support;
mod top;
mod tune;
mod tune_guest;
