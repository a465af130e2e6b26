//! Times and this host, as documents state them.

use std::time::{Duration, SystemTime};

use shortwire_model::Host;
use shortwire_sys::{clock, text};

pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

pub fn this_host() -> Host {
    Host {
        shortwire: env!("CARGO_PKG_VERSION").into(),
        kernel: shortwire_sys::kernel_release(),
        clock: "CLOCK_MONOTONIC".into(),
        clock_source: clock::source(),
        hostname: std::fs::read_to_string("/proc/sys/kernel/hostname")
            .ok()
            .map(|name| name.trim().to_owned()),
        command_line: std::env::args_os().map(text::from_os).collect(),
    }
}
