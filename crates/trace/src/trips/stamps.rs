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
    // A stamp outside the round trip is another's, or the wall clock was set.
    let convert = |stamp: Option<u64>| {
        Some(stamp?.wrapping_sub(wall_offset_ns)).filter(|ns| (sent_ns..=received_ns).contains(ns))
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
    marks
        .into_iter()
        .for_each(|(slot, ns)| ns.into_iter().for_each(|ns| timeline.mark(slot, ns, None)));
    if let Some((first, last)) = convert(first).zip(convert(last)) {
        timeline.carve(first, last, Leg::Request.at(Step::Retransmission));
    }
    // The NIC has its own clock, so only the time between its two stamps can be used. The rest of
    // the remainder was spent in our driver and NIC, going out and coming in.
    let (remainder, driver) = (Leg::Reply.at(Step::Softirq), Leg::Request.at(Step::Driver));
    let on_wire = stamps
        .received
        .hardware_ns
        .zip(stamps.sent.hardware_ns)
        .and_then(|(back, out)| back.checked_sub(out));
    if let Some(ours) = on_wire.and_then(|ns| timeline.sample.ns[remainder.0].checked_sub(ns)) {
        timeline.transfer(ours, remainder, driver);
        timeline.sample.seen.add(driver);
    }
    timeline
}
