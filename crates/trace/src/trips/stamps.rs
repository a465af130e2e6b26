//! Lays one round trip out from the socket's timestamps, which need no privilege.

use shortwire_measure::Stamps;

use crate::step::{LAST, Leg, Step};
use crate::timeline::Timeline;

/// `wall_offset_ns` is how far the stamps' clock is ahead of the round trip's. `devices` is how
/// many the request passes on its way out.
pub fn follow(
    sent_ns: u64,
    received_ns: u64,
    stamps: &Stamps,
    devices: usize,
    wall_offset_ns: u64,
) -> Timeline {
    // A stamp outside the round trip belongs to another message, or the wall clock was set.
    let convert = |stamp: Option<u64>| {
        let ns = stamp?.wrapping_sub(wall_offset_ns);
        (sent_ns..=received_ns).contains(&ns).then_some(ns)
    };
    let first = stamps.scheduled_ns;
    let resent = stamps
        .rescheduled_ns
        .get(devices.saturating_sub(1))
        .filter(|_| stamps.times_scheduled > devices);
    let last = resent.copied().or(first);
    let marks = [
        (Leg::Request.at(Step::IpOutput), convert(last)),
        (
            Leg::Request.at(Step::Qdisc),
            convert(stamps.sent.software_ns),
        ),
        (
            Leg::Reply.at(Step::Softirq),
            convert(stamps.received.software_ns),
        ),
        (LAST, Some(received_ns)),
    ];
    let mut timeline = Timeline::new(sent_ns);
    for (slot, ns) in marks {
        if let Some(ns) = ns {
            timeline.mark(slot, ns, None);
        }
    }
    if let Some((first, last)) = convert(first).zip(convert(last)) {
        timeline.carve(first, last, Leg::Request.at(Step::Retransmission));
    }
    // The NIC has its own clock, so only the time between its two stamps can be used. The rest of
    // the remainder was spent in our driver and NIC, going out and coming in.
    let remainder = Leg::Reply.at(Step::Softirq);
    let driver = Leg::Request.at(Step::Driver);
    if let Some(out_ns) = stamps.sent.hardware_ns
        && let Some(back_ns) = stamps.received.hardware_ns
        && let Some(on_wire_ns) = back_ns.checked_sub(out_ns)
        && let Some(in_driver_ns) = timeline.sample.ns[remainder.0].checked_sub(on_wire_ns)
    {
        timeline.transfer(in_driver_ns, remainder, driver);
        timeline.sample.seen.add(driver);
    }
    timeline
}
