//! Internal to shortwire: network namespaces, a QEMU guest and child processes for tests and
//! benchmarks.
//!
//! It builds its networks with iproute2 and util-linux rather than with the code under test, and
//! panics on any failure.

#![forbid(unsafe_code)]

mod bed;
mod caches;
mod certificates;
mod dns_server;
mod guest;
mod large_host;
mod nginx;
mod nsd;
mod process;
mod services;
mod sshd;
mod steal;
mod unbound;

use std::io::Write;
use std::time::{Duration, Instant};

pub use bed::{Bed, CLIENT_IP, CLIENT_IPV6, Host, SERVER_IP, SERVER_IPV6};
pub use caches::{Memcached, Redis};
pub use certificates::Certificates;
pub use dns_server::{DnsProgram, DnsServer};
pub use guest::{E1000E_IP, Guest, IGB_IP, VIRTIO_IP};
pub use large_host::write_large_host;
pub use nginx::Nginx;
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
    let line = format!("SKIPPED {test}: {reason}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub fn is_installed(program: &str) -> bool {
    std::env::split_paths(&process::search_path()).any(|folder| folder.join(program).is_file())
}

/// Whether all `programs` are installed. If not, the test is reported as skipped.
pub fn require(programs: &[&str]) -> bool {
    for program in programs {
        if !is_installed(program) {
            skip(&format!("{program} is not installed"));
            return false;
        }
    }
    true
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

/// Polls until `is_done`.
fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    wait_for(what, || is_done().then_some(()));
}

/// The number that comes next on the line of `text` that starts with `name` and then `separator`.
/// Blanks around each part are ignored.
fn named_number(text: &str, name: &str, separator: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let after_name = line.trim_start().strip_prefix(name)?;
        let value = after_name.trim_start().strip_prefix(separator)?;
        value.split_whitespace().next()?.parse().ok()
    })
}
