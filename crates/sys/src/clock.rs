//! Clocks, as plain nanoseconds.

use std::{fs, io, num::NonZeroU64};

use rustix::time::{ClockId, clock_gettime};

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// `CLOCK_MONOTONIC`, which times every round trip.
#[inline]
pub fn now_ns() -> u64 {
    read(ClockId::Monotonic)
}

/// `CLOCK_REALTIME`, the clock of the kernel's packet stamps.
#[inline]
pub fn wall_ns() -> u64 {
    read(ClockId::Realtime)
}

/// How far [`wall_ns`] is ahead of [`now_ns`].
pub fn wall_offset_ns() -> u64 {
    // An interrupt between two readings would spoil it, so the quickest of a few tries is taken.
    let attempt = |_| {
        let before = now_ns();
        let wall = wall_ns();
        let after = now_ns();
        (after - before, wall.wrapping_sub(before.midpoint(after)))
    };
    (0..3).map(attempt).min().map_or(0, |(_, offset)| offset)
}

/// User and system time of the calling thread.
pub fn thread_cpu_ns() -> u64 {
    read(ClockId::ThreadCPUTime)
}

/// The same for all threads of this process, also those that have ended.
pub fn process_cpu_ns() -> u64 {
    read(ClockId::ProcessCPUTime)
}

/// Stops the kernel from adding its default 50 µs of slack to this thread's timers.
pub fn sharpen_timers() -> io::Result<()> {
    Ok(rustix::thread::set_current_timer_slack(NonZeroU64::new(1))?)
}

/// The hardware source behind the clocks, such as `tsc`.
pub fn source() -> Option<String> {
    let name =
        fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource")
            .ok()?;
    Some(name.trim().to_owned())
}

/// The time since boot, which /proc/uptime gives only to a hundredth of a second.
pub fn uptime_ns() -> u64 {
    read(ClockId::Boottime)
}
