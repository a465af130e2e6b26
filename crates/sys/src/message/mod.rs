//! Sending and receiving on sockets, one message or a batch at a time, with no allocation after
//! set-up.

mod address;
mod control;
mod receive;
mod send;
mod uring;

pub use control::{Ancillary, Stamp};
pub use receive::{Incoming, Queued, Receiver, Take, receive_into, take_queued_error};
pub use send::{Outgoing, Sender, send_bytes};
pub use uring::{RingReceiver, RingSender};

/// `mmsghdr` has private padding on some C libraries, so it can't be built field by field.
fn blank_header() -> libc::mmsghdr {
    // SAFETY: all zeros is a valid mmsghdr: null pointers and zero lengths.
    unsafe { std::mem::zeroed() }
}

const BLANK_IOVEC: libc::iovec = libc::iovec {
    iov_base: std::ptr::null_mut(),
    iov_len: 0,
};
