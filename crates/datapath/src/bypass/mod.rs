//! The datapaths that go past the kernel's UDP stack: `af-packet`, `af-xdp` and `xdp`.
//!
//! The first two differ only in how frames reach the device, which is the [`wire`] seam. One server
//! and one client turn those frames into messages.

mod af_packet;
mod af_xdp;
mod attach_guard;
mod client;
mod connect;
mod handover;
mod nic;
mod open;
mod placement;
mod port;
mod program;
mod reflector;
mod server;
pub mod wire;

pub(crate) use af_packet::PacketWire;
pub(crate) use af_xdp::XdpWire;
pub use af_xdp::bind_queue;
pub(crate) use client::FrameClient;
pub(crate) use connect::connect;
pub use nic::Nic;
pub(crate) use open::{listen, receive_queues};
pub use program::Attached;
pub use reflector::{CpuCounts, Reflector};
pub use server::FrameServer;
