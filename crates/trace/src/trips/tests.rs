use shortwire_measure::Stamps;
use shortwire_model::names::Side;
use shortwire_sys::message::Stamp;
use shortwire_sys::trace::{Task, Wake};

use super::*;

const CLIENT: u32 = 1;
const SERVER: u32 = 2;

fn event(ns: u64, point: Point, at_server: bool) -> Event {
    Event {
        ns,
        point,
        at_server,
        ..Event::default()
    }
}

fn queue(ns: u64, since_ns: u64, thread: u32) -> Event {
    Event {
        since_ns,
        thread,
        ..event(ns, Point::Queue, thread == SERVER)
    }
}

fn run(ns: u64, since_ns: u64, thread: u32, slept: bool) -> Event {
    let task = Task {
        process: 77,
        name: *b"hog\0\0\0\0\0\0\0\0\0\0\0\0\0",
    };
    Event {
        since_ns,
        thread,
        task,
        wake: Wake {
            slept,
            ..Wake::default()
        },
        ..event(ns, Point::Run, false)
    }
}

/// From 1000 to 9000, with both ends asleep when their message comes.
fn round_trip() -> Vec<Event> {
    vec![
        queue(1300, 1100, CLIENT),
        event(1350, Point::Transmit, false),
        event(1500, Point::Arrive, true),
        event(1900, Point::Enqueue, true),
        run(3000, 1950, SERVER, true),
        event(3200, Point::Read, true),
        queue(6500, 6200, SERVER),
        event(6560, Point::Transmit, true),
        event(6700, Point::Arrive, false),
        event(7200, Point::Enqueue, false),
        run(8700, 7210, CLIENT, true),
        event(8950, Point::Read, false),
    ]
}

fn stages(timeline: Timeline, sees_waits: &[Leg]) -> String {
    let samples = [timeline.sample];
    let layout = Layout::new(FIRST..=LAST, &carved(sees_waits, false, false), &samples);
    assert!(layout.fits(&samples[0]));
    let show = |column: &crate::layout::Column| {
        let side = if column.side == Side::Server {
            "S."
        } else {
            ""
        };
        format!("{side}{} {}", column.name, column.ns(&samples[0]))
    };
    layout
        .columns
        .iter()
        .map(show)
        .collect::<Vec<_>>()
        .join(", ")
}

fn traced(mut events: Vec<Event>, is_tcp: bool) -> String {
    events.sort_by_key(|event| event.ns);
    stages(
        path::follow(1000, 9000, &events, is_tcp),
        &[Leg::Server, Leg::Reply],
    )
}

#[test]
fn each_stage_is_the_time_between_two_probes() {
    assert_eq!(
        traced(round_trip(), false),
        "application 150, send 200, qdisc 50, network 290, S.receive 400, S.wakeup 1100, S.copy \
         200, S.application 3000, S.send 300, S.qdisc 60, receive 500, wakeup 1500, copy 250"
    );
}

#[test]
fn being_preempted_in_the_application_is_a_wait_for_the_cpu() {
    let events = [round_trip(), vec![run(6000, 4000, SERVER, false)]].concat();
    assert!(traced(events, false).contains("S.wakeup 3100, S.copy 200, S.application 1000"));
}

#[test]
fn missing_tracepoints_merge_their_stages_and_keep_the_wakeup() {
    let mut events = round_trip();
    events.retain(|event| !matches!(event.point, Point::Enqueue | Point::Read));
    assert_eq!(
        traced(events, false),
        "application 100, send 200, qdisc 50, network 290, S.application 3650, S.wakeup 1050, \
         S.send 300, S.qdisc 60, receive 810, wakeup 1490"
    );
}

#[test]
fn a_resent_segment_is_neither_sending_nor_queueing() {
    let events = [
        round_trip(),
        vec![queue(1450, 0, 0), event(1460, Point::Transmit, false)],
    ]
    .concat();
    assert!(
        traced(events, true)
            .starts_with("application 150, send 200, retransmission 150, qdisc 10, network 180")
    );
}

#[test]
fn the_qdisc_of_a_lower_device_is_still_the_qdisc() {
    let lower = vec![
        Event {
            device: 2,
            ..queue(1360, 1100, CLIENT)
        },
        event(1480, Point::Transmit, false),
    ];
    assert!(
        traced([round_trip(), lower].concat(), false)
            .starts_with("application 150, send 200, qdisc 180")
    );
}

#[test]
fn hardware_stamps_split_the_remainder_without_mixing_clocks() {
    let stamp = |software_ns, hardware_ns| Stamp {
        software_ns: Some(software_ns),
        hardware_ns,
    };
    let follow = |out, back| {
        let stamps = Stamps {
            scheduled_ns: Some(51_300),
            times_scheduled: 2,
            rescheduled_ns: [51_350, 51_300, 0, 0],
            sent: stamp(51_400, out),
            received: stamp(58_000, back),
        };
        stages(stamps::follow(1000, 9000, &stamps, 2, 50_000), &[])
    };
    assert_eq!(
        follow(None, None),
        "send 300, qdisc 100, network 6600, receive 1000"
    );
    assert_eq!(
        follow(Some(7), Some(4007)),
        "send 300, qdisc 100, driver 2600, network 4000, receive 1000"
    );
}
