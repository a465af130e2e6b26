//! Internal to shortwire: network namespaces, a QEMU guest and child processes for tests and
//! benchmarks.
//!
//! It builds its networks with iproute2 and util-linux rather than with the code under test, and
//! panics on any failure.

#![forbid(unsafe_code)]

mod bed;
mod guest;
mod large_host;
mod nsd;
mod process;
mod services;
mod sshd;
mod steal;
mod unbound;

use std::time::{Duration, Instant};

pub use bed::{Bed, CLIENT_IP, CLIENT_IPV6, Host, SERVER_IP, SERVER_IPV6};
pub use guest::{E1000E_IP, Guest, IGB_IP, VIRTIO_IP};
pub use large_host::write_large_host;
pub use nsd::Nsd;
pub use process::{Finished, Process, command, words};
pub use rustix::process::Signal;
pub use services::{RADIUS_PASSWORD, RADIUS_SECRET, SNMP_COMMUNITY, Service};
pub use sshd::Sshd;
pub use steal::{despite_steal, fail_timing};
pub use unbound::Unbound;

/// The longest that anything is waited for.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Reports that a test can't run here. With `SHORTWIRE_NO_SKIP` set, as in CI, that is a failure.
pub fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(
        std::env::var_os("SHORTWIRE_NO_SKIP").is_none(),
        "{test} would be skipped: {reason}"
    );
    // Written past the test harness, which hides what a passing test prints.
    let _ = std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("SKIPPED {test}: {reason}\n").as_bytes(),
    );
}

pub fn is_installed(program: &str) -> bool {
    std::env::split_paths(&process::search_path()).any(|folder| folder.join(program).is_file())
}

/// Whether all `programs` are installed. If not, the test is reported as skipped.
pub fn require(programs: &[&str]) -> bool {
    let missing = programs.iter().find(|program| !is_installed(program));
    missing
        .inspect(|program| skip(&format!("{program} is not installed")))
        .is_none()
}

/// Polls until `probe` gives something.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
