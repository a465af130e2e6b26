use proptest::prelude::*;

use shortwire_sys::trace::Count;

use super::*;
use crate::step::{Leg, Step};

/// A server's events, on virtual time, with a queue like the kernel's.
#[derive(Default)]
struct Script {
    events: Vec<Event>,
    now: u64,
    queue: std::collections::VecDeque<u64>,
    sleeps: u32,
}

impl Script {
    fn push(&mut self, point: Point, event: Event) {
        self.now += 100;
        self.events.push(Event {
            point,
            ns: self.now,
            at_server: true,
            socket: 5,
            sleeps: self.sleeps,
            ..event
        });
    }

    fn arrive(&mut self, id: u32) {
        let buffer = self.now + 1;
        self.queue.push_back(buffer);
        self.push(
            Point::Arrive,
            Event {
                buffer,
                id,
                digest: buffer as u32,
                ..Event::default()
            },
        );
        self.push(
            Point::Enqueue,
            Event {
                buffer,
                ..Event::default()
            },
        );
    }

    fn read(&mut self) {
        self.queue.pop_front();
        self.push(
            Point::Read,
            Event {
                buffer: self.queue.front().copied().unwrap_or(0),
                thread: 9,
                ..Event::default()
            },
        );
    }

    fn sleep(&mut self, ns: u64) {
        self.now += ns;
        self.sleeps += 1;
        let wake = shortwire_sys::trace::Wake {
            slept: true,
            ..Default::default()
        };
        self.push(
            Point::Run,
            Event {
                thread: 9,
                since_ns: self.now + 100,
                wake,
                ..Event::default()
            },
        );
    }

    fn reply(&mut self, id: u32) {
        self.push(
            Point::Queue,
            Event {
                buffer: 3,
                id,
                thread: 9,
                since_ns: self.now,
                ..Event::default()
            },
        );
        self.push(
            Point::Transmit,
            Event {
                buffer: 3,
                ..Event::default()
            },
        );
    }

    fn follow(&self) -> Follower {
        let mut follower = Follower::new(false, true);
        for event in &self.events {
            follower.take(event, u64::MAX);
        }
        follower.start_over();
        follower
    }
}

fn times(follower: &Follower, step: Step) -> Vec<u64> {
    follower
        .found
        .whole
        .samples
        .iter()
        .map(|sample| sample.ns[Leg::Server.at(step).0])
        .collect()
}

#[test]
fn a_batch_with_skipped_requests_pairs_by_id() {
    let mut script = Script::default();
    (1..=3).for_each(|id| script.arrive(id));
    (1..=3).for_each(|_| script.read());
    [3, 1].into_iter().for_each(|id| script.reply(id));
    let follower = script.follow();
    assert_eq!(
        (
            times(&follower, Step::Copy),
            times(&follower, Step::Application)
        ),
        (vec![300, 500], vec![0, 400])
    );
    let totals = Totals {
        counts: vec![Count {
            read: 3,
            sent: 2,
            ..Count::default()
        }],
        ..Totals::default()
    };
    assert_eq!(summary::unanswered(&follower, &totals, 1.0), Some(1));
}

#[test]
fn what_the_socket_held_before_we_began_shifts_nothing() {
    let mut script = Script::default();
    (1..=5).for_each(|id| script.arrive(id));
    script.events.clear();
    script.arrive(6);
    for id in 1..=6 {
        script.read();
        script.reply(id);
    }
    let follower = script.follow();
    assert_eq!(
        (times(&follower, Step::Copy), summary::is_paired(&follower)),
        (vec![1600], true)
    );
}

#[test]
fn an_ignored_request_without_an_id_does_not_take_the_next_reply() {
    let mut script = Script::default();
    for round in 0..50 {
        script.sleep(1_000_000);
        script.arrive(7);
        script.read();
        if round % 10 != 0 {
            script.reply(8);
        }
    }
    let follower = script.follow();
    assert_eq!(
        (
            times(&follower, Step::Application),
            follower.found.unanswered
        ),
        (vec![0; 45], 5)
    );
}

#[test]
fn a_server_that_sends_on_a_tick_is_not_paired() {
    for (inputs, updates, update_id, reads_on_tick) in [
        (3, 1, 8, false),
        (3, 1, 8, true),
        (3, 1, 7, true),
        (3, 1, 7, false),
        (1, 3, 8, false),
    ] {
        let mut script = Script::default();
        for _ in 0..50 {
            for _ in 0..inputs {
                script.arrive(7);
                if !reads_on_tick {
                    script.read();
                }
                script.sleep(5_000_000);
            }
            (0..script.queue.len()).for_each(|_| script.read());
            (0..updates).for_each(|_| script.reply(update_id));
        }
        let follower = script.follow();
        assert!(
            !summary::is_paired(&follower),
            "{inputs} {updates} {update_id} {reads_on_tick}"
        );
        assert_eq!(follower.found.receiving.offered, 50 * inputs);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_events_give_samples_that_add_up(
        is_tcp: bool,
        sees_reads: bool,
        steps in prop::collection::vec((0..7usize, 0..3u32, 0..4u64, 0..900u64), 0..200),
    ) {
        let points = [
            Point::Arrive,
            Point::Enqueue,
            Point::Read,
            Point::Queue,
            Point::Transmit,
            Point::Run,
            Point::Drop,
        ];
        let mut follower = Follower::new(is_tcp, sees_reads);
        let mut ns = 1000;
        for (point, id, buffer, gap) in steps {
            ns += gap;
            let event = Event {
                point: points[point],
                ns,
                id,
                buffer,
                datagrams: buffer as u16,
                length: id,
                thread: id,
                since_ns: ns - 300 * buffer,
                at_server: id > 0,
                ..Event::default()
            };
            follower.take(&event, 50_000);
        }
        follower.start_over();
        let found = &follower.found;
        for reservoir in [&found.whole, &found.receiving, &found.sending] {
            for sample in &reservoir.samples {
                prop_assert_eq!(sample.ns.iter().sum::<u64>(), sample.total_ns);
            }
        }
    }
}
