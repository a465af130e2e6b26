//! Events for what has not ended. The probes report a hold, a span or a stall only at its end.

use std::io;

use shortwire_sys::trace::{Activity, Event, Point, StallMaps};

use crate::{processes, server};

/// As in bpf/stalls.h.
const SHORTEST_STALL_NS: u64 = 20_000_000;

/// A `Held` for the task that has each CPU.
pub fn holds(maps: &StallMaps<'_>, now: u64) -> io::Result<Vec<Event>> {
    let mut holds = Vec::new();
    for (cpu, thread, since_ns) in maps.running()? {
        if since_ns < now
            && let Some(task) = processes::task(thread)
        {
            holds.push(Event {
                point: Point::Held,
                ns: now,
                since_ns,
                cpu,
                thread,
                task,
                ..Event::default()
            });
        }
    }
    Ok(holds)
}

/// A `Span` for what a thread is doing.
pub fn span(maps: &StallMaps<'_>, thread: u32, now: u64) -> Option<Event> {
    let state = maps.thread(thread)?;
    // A thread that was stopped in its sleep has not been seen since.
    let activity = match server::activity(thread) {
        Activity::Stopped => Activity::Stopped,
        _ => state.activity,
    };
    Some(Event {
        point: Point::Span,
        ns: now,
        since_ns: state.since_ns,
        thread,
        task: processes::task(thread).unwrap_or_default(),
        activity,
        cpu: state.left_cpu,
        left_cpu: state.left_cpu,
        ..Event::default()
    })
}

/// The `Span` and the `Stall` of a thread for which data has waited since `unread_ns`, unless it
/// has been serving other sockets.
pub fn stall(maps: &StallMaps<'_>, thread: u32, unread_ns: u64, now: u64) -> Option<[Event; 2]> {
    let since_ns = unread_ns.max(maps.thread(thread)?.progress_ns);
    if now < since_ns + SHORTEST_STALL_NS {
        return None;
    }
    let span = span(maps, thread, now)?;
    let stall = Event {
        point: Point::Stall,
        since_ns,
        running_since_ns: now,
        ..span
    };
    Some([span, stall])
}
