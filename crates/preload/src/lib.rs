//! Internal to shortwire: the library that `accelerate` loads into a program.
//!
//! It stands in for libc's socket calls. Each UDP socket keeps its kernel socket, which carries all
//! that the library doesn't. Beside it the socket has *lanes*: AF_XDP sockets, on one NIC queue
//! each, which get only that socket's packets. A privileged helper makes the lanes, and decides in
//! the XDP program which packets go there. The two share the memory that [`shared`] describes.
//!
//! It runs in signal handlers and after `fork`, so it allocates nothing, and waits for no lock
//! without a bound. `build.rs` compiles it as the shared library. As an ordinary crate it exports
//! no C symbol, and gives the helper the same view of the shared memory.

#![cfg_attr(not(test), no_std)]
#![deny(unsafe_code)]
#![cfg_attr(
    not(as_library),
    allow(dead_code, reason = "only the shared library calls most of it")
)]

mod control;
mod descriptors;
mod epoll;
#[allow(unsafe_code)]
mod ffi;
pub mod lane;
mod lanes;
mod lifecycle;
mod poll;
mod process;
pub mod protocol;
mod receive;
pub mod routing;
mod send;
pub mod shared;
mod wait;

pub use ffi::abi::Errno;
pub use ffi::memory::map_shared;
pub use ffi::os::coarse_now_ns;

/// The shared library itself.
#[cfg(not(as_library))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library.so"));

/// The architectures whose structures and calling convention `ffi` has been checked against.
pub const IS_SUPPORTED: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
