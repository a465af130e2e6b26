//! The calls that wait for descriptors.

use core::ffi::{c_int, c_ulong};
use core::ptr::null;
use core::slice;

use super::returned;
use crate::ffi::abi::*;
use crate::ffi::{os, real};
use crate::wait::Deadline;
use crate::{epoll, lanes, poll};

/// More than any process may have open.
const MOST_POLLED: c_ulong = 1 << 24;

fn from_ms(timeout_ms: c_int) -> Option<u64> {
    u64::try_from(timeout_ms).ok().map(|ms| ms * 1_000_000)
}

/// `Err` for a time that is not valid, which libc should refuse.
fn timeout_of<const PER_SECOND: u64>(time: Option<&Time<PER_SECOND>>) -> Result<Option<u64>> {
    time.map(|time| time.to_ns().ok_or(Errno(EINVAL)))
        .transpose()
}

/// # Safety
/// That of `ppoll`.
unsafe fn poll_ours(
    fds: *mut PollFd,
    count: c_ulong,
    timeout_ns: Result<Option<u64>>,
    mask: *const SignalSet,
) -> Option<c_int> {
    lanes::flush();
    if fds.is_null() || count > MOST_POLLED {
        return None;
    }
    // SAFETY: the caller's conditions.
    let (list, mask) = unsafe {
        (
            slice::from_raw_parts_mut(fds, count as usize),
            mask.as_ref(),
        )
    };
    Some(returned(poll::poll(list, Deadline::after(timeout_ns.ok()?), mask)?) as c_int)
}

/// # Safety
/// That of `pselect`.
unsafe fn select_ours(
    count: c_int,
    sets: [*mut u64; 3],
    deadline: Deadline,
    mask: *const SignalSet,
) -> Option<c_int> {
    lanes::flush();
    let count = usize::try_from(count).ok()?;
    let [read, write, except] = sets;
    // Some programs pass their descriptor limit with sets of the usual size, which the kernel
    // forgives.
    if count > 1024
        || read.is_null()
        || read == write
        || read == except
        || (write == except && !write.is_null())
    {
        return None;
    }
    // SAFETY: the caller's conditions, and no two sets are the same.
    unsafe {
        let sets = sets.map(|set| {
            if set.is_null() {
                &mut []
            } else {
                slice::from_raw_parts_mut(set, count.div_ceil(64))
            }
        });
        Some(returned(poll::select(count, sets, deadline, mask.as_ref())?) as c_int)
    }
}

/// # Safety
/// That of `epoll_pwait`. `sleep` is the call itself.
#[inline]
unsafe fn wait_for_events(
    set: c_int,
    events: *mut EpollEvent,
    most: c_int,
    timeout_ns: Result<Option<u64>>,
    mask: *const SignalSet,
    sleep: impl FnOnce() -> c_int,
) -> c_int {
    lanes::flush();
    let (Ok(most @ 1..), Ok(timeout_ns), false) =
        (usize::try_from(most), timeout_ns, events.is_null())
    else {
        return sleep();
    };
    let deadline = Deadline::after(timeout_ns);
    let mut sleep = Some(sleep);
    // SAFETY: the caller's conditions. No slice is alive while the kernel writes to the events.
    unsafe {
        loop {
            let first = sleep.take();
            let left_ns = if first.is_some() {
                timeout_ns
            } else {
                deadline.left_ns()
            };
            let sleep_again =
                || real::epoll_pwait(set, events, most as c_int, to_ms(left_ns), mask);
            let spun = epoll::spin(
                set,
                slice::from_raw_parts_mut(events, most),
                left_ns,
                mask.as_ref(),
            );
            let found =
                spun.unwrap_or_else(|| os::check(first.map_or_else(sleep_again, |sleep| sleep())));
            let Ok(count @ 1..) = found else {
                return returned(found) as c_int;
            };
            let count = epoll::merge(slice::from_raw_parts_mut(events, count));
            if let count @ 1.. =
                epoll::drop_false_alarms(set, slice::from_raw_parts_mut(events, count))
            {
                return count as c_int;
            }
        }
    }
}

fn to_ms(timeout_ns: Option<u64>) -> c_int {
    timeout_ns.map_or(-1, |ns| {
        ns.div_ceil(1_000_000).try_into().unwrap_or(c_int::MAX)
    })
}

fn check_room(count: c_ulong, room: usize) {
    if count as usize > room / size_of::<PollFd>() {
        // SAFETY: it ends the program.
        unsafe { real::__chk_fail() };
    }
}

export! {
    fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int {
        let ours = poll_ours(fds, count, Ok(from_ms(timeout_ms)), null());
        ours.unwrap_or_else(|| real::poll(fds, count, timeout_ms))
    }

    fn ppoll(
        fds: *mut PollFd,
        count: c_ulong,
        timeout: *const TimeSpec,
        mask: *const SignalSet,
    ) -> c_int {
        let ours = poll_ours(fds, count, timeout_of(timeout.as_ref()), mask);
        ours.unwrap_or_else(|| real::ppoll(fds, count, timeout, mask))
    }

    fn __poll_chk(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int, room: usize) -> c_int {
        check_room(count, room);
        poll(fds, count, timeout_ms)
    }

    fn __ppoll_chk(
        fds: *mut PollFd,
        count: c_ulong,
        timeout: *const TimeSpec,
        mask: *const SignalSet,
        room: usize,
    ) -> c_int {
        check_room(count, room);
        ppoll(fds, count, timeout, mask)
    }

    fn select(
        count: c_int,
        read: *mut u64,
        write: *mut u64,
        except: *mut u64,
        timeout: *mut TimeVal,
    ) -> c_int {
        // Unlike the others, it takes more than a second in the fraction.
        let deadline = Deadline::after(timeout.as_ref().map(|timeout| timeout.to_ns_leniently()));
        let is_sound = timeout.as_ref().is_none_or(|timeout| !timeout.is_negative());
        let sets = [read, write, except];
        let Some(found) = is_sound.then(|| select_ours(count, sets, deadline, null())).flatten() else {
            return real::select(count, read, write, except, timeout);
        };
        if let Some(left_ns) = deadline.left_ns() {
            *timeout = TimeVal::from_ns(left_ns);
        }
        found
    }

    fn pselect(
        count: c_int,
        read: *mut u64,
        write: *mut u64,
        except: *mut u64,
        timeout: *const TimeSpec,
        mask: *const SignalSet,
    ) -> c_int {
        let deadline = timeout_of(timeout.as_ref()).ok().map(Deadline::after);
        let sets = [read, write, except];
        let ours = deadline.and_then(|deadline| select_ours(count, sets, deadline, mask));
        ours.unwrap_or_else(|| real::pselect(count, read, write, except, timeout, mask))
    }

    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut EpollEvent) -> c_int {
        let outcome = real::epoll_ctl(set, operation, fd, event);
        if outcome == 0 {
            let event = match operation {
                EPOLL_CTL_DEL => EpollEvent::default(),
                _ => event.read_unaligned(),
            };
            epoll::controlled(set, operation, fd, event);
        }
        outcome
    }

    fn epoll_wait(set: c_int, events: *mut EpollEvent, most: c_int, timeout_ms: c_int) -> c_int {
        let sleep = || real::epoll_wait(set, events, most, timeout_ms);
        wait_for_events(set, events, most, Ok(from_ms(timeout_ms)), null(), sleep)
    }

    fn epoll_pwait(
        set: c_int,
        events: *mut EpollEvent,
        most: c_int,
        timeout_ms: c_int,
        mask: *const SignalSet,
    ) -> c_int {
        let sleep = || real::epoll_pwait(set, events, most, timeout_ms, mask);
        wait_for_events(set, events, most, Ok(from_ms(timeout_ms)), mask, sleep)
    }

    fn epoll_pwait2(
        set: c_int,
        events: *mut EpollEvent,
        most: c_int,
        timeout: *const TimeSpec,
        mask: *const SignalSet,
    ) -> c_int {
        let sleep = || real::epoll_pwait2(set, events, most, timeout, mask);
        wait_for_events(set, events, most, timeout_of(timeout.as_ref()), mask, sleep)
    }
}
