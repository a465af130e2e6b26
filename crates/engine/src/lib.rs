//! A thread-per-core UDP server engine for Linux.
//!
//! A server is a [`Handler`], which turns a request's bytes into a reply's and does no I/O. The
//! engine pins a worker to each CPU, gives each its own socket and its own handler, and moves
//! datagrams in batches without allocating or locking.
//!
//! ```
//! use shortwire_engine::{Request, Server, Verdict};
//!
//! fn shout(request: &Request<'_>, reply: &mut [u8]) -> Verdict {
//!     let reply = &mut reply[..request.payload().len()];
//!     reply.copy_from_slice(request.payload());
//!     reply.make_ascii_uppercase();
//!     Verdict::Reply(reply.len())
//! }
//!
//! let server = Server::builder("127.0.0.1:0".parse()?).start(|_worker| shout)?;
//!
//! let client = std::net::UdpSocket::bind("127.0.0.1:0")?;
//! client.send_to(b"hello", server.local_addr())?;
//! let mut reply = [0; 5];
//! client.recv(&mut reply)?;
//! assert_eq!(&reply, b"HELLO");
//! assert_eq!(server.stop()?.iter().map(|worker| worker.replies()).sum::<u64>(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod builder;
mod error;
mod handler;
#[doc(hidden)]
pub mod internal;
mod server;
mod settings;
mod worker;

pub use builder::{Builder, Gro, Io, Steer, XdpMode};
pub use error::Error;
pub use handler::{Handler, Request, Verdict};
pub use server::Server;
pub use worker::WorkerStats;
