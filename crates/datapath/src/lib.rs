//! Internal to shortwire: moves batches of messages, for the server and the client alike.
//!
//! [`seam`] holds the traits that every datapath implements, and [`open`] chooses one.

#![forbid(unsafe_code)]

mod bulk;
mod bypass;
mod echo_loop;
pub mod open;
mod options;
mod outbox;
mod release;
mod report;
pub mod seam;
mod sockets;
pub mod sources;
mod stamps;
pub mod stream;
mod udp;
mod waiter;

pub use bulk::Bulk;
pub use bypass::{Attached, CpuCounts, FrameServer, Nic, Reflector, bind_queue, wire};
pub use options::{
    DSCP_BITS, Flows, Io, Listen, MAX_BATCH, MAX_DATAGRAM, Options, Reuse, Steer, XdpMode,
    max_udp_payload,
};
pub use report::{Reasons, Report};
pub use stamps::Stamps;
