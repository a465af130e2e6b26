//! TCP: cuts byte streams into messages, so that workers treat them as they treat datagrams.

mod backlog;
mod client;
mod connection;
mod dial;
mod framing;
mod reader;
mod reconnect;
mod server;
pub mod session;

pub(crate) use client::StreamClient;
pub(crate) use dial::DialClient;
pub use framing::{Frame, Framing};
pub(crate) use server::StreamServer;

/// The largest message on a TCP connection.
pub const MAX_MESSAGE: usize = 1 << 20;
/// Why a request failed that was queued for a connection which then ended.
pub const CONNECTION_CLOSED: &str = "connection_closed";
/// A connection's emptied buffers keep their memory up to this size, so steady traffic allocates
/// nothing.
const KEPT_BYTES: usize = 4096;

/// The name under which a request is counted whose connection could not be made.
fn connect_failure(error: std::io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => "connection_refused",
        Some(libc::ETIMEDOUT) => "connection_timed_out",
        Some(libc::EADDRNOTAVAIL | libc::EADDRINUSE | libc::EMFILE | libc::ENFILE) => {
            "no_free_socket"
        }
        _ => crate::udp::send_failure(&error),
    }
}

/// The name under which a request is counted whose socket could not be opened.
fn open_failure(error: &shortwire_base::Error) -> &'static str {
    let errno = error.os_error.unwrap_or(libc::EINVAL);
    connect_failure(std::io::Error::from_raw_os_error(errno))
}

/// The name under which a connection that failed with `error` is counted.
fn close_reason(error: &std::io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::ECONNRESET | libc::EPIPE) => "reset",
        Some(libc::ETIMEDOUT) => "timed_out",
        _ => "error",
    }
}
