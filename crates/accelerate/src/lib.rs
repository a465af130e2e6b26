//! Internal to shortwire: the launcher and the helper of `accelerate`.
//!
//! The launcher prepares the interface, leaves the helper behind, and becomes the program, with
//! `shortwire-preload` loaded into it. The helper keeps all the privilege. It learns of sockets
//! from the library, gives each its *lanes* (AF_XDP sockets, one on each queue that it serves), and
//! takes them away whenever the kernel might treat a packet in another way than we would.

#![forbid(unsafe_code)]

mod demux;
mod device;
mod facts;
mod firewall;
mod hand_back;
mod helper;
mod lanes;
mod launch;
mod program;
mod routes;
mod tables;

use std::ffi::OsString;

use shortwire_model::names::XdpMode;

pub use helper::Finished;
pub use launch::run;

#[derive(Clone, Debug)]
pub struct Options {
    pub interface: String,
    /// With none, every port.
    pub ports: Vec<u16>,
    pub spin: bool,
    pub xdp_mode: XdpMode,
    pub zero_copy: bool,
    pub may_bypass_firewall: bool,
    pub program: OsString,
    pub arguments: Vec<OsString>,
}
