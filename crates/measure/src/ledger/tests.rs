use proptest::prelude::*;

use super::*;

const TIMEOUT: u64 = 1000;

/// A ledger on virtual time.
struct Run {
    ledger: Ledger,
    counts: Counts,
}

impl Run {
    fn new() -> Self {
        let mut ledger = Ledger::new(3, 0, TIMEOUT);
        ledger.start_counting();
        Self {
            ledger,
            counts: Counts::default(),
        }
    }

    fn send(&mut self, flow: usize, now: u64) -> u64 {
        self.ledger.expire(now, &mut self.counts);
        self.ledger.issue(flow, now);
        self.ledger.depart(now);
        self.ledger.next_seq() - 1
    }

    fn reply(&mut self, seq: u64, flow: usize, now: u64) -> Fate {
        self.ledger.expire(now, &mut self.counts);
        self.ledger.reply(seq, flow, now, &mut self.counts)
    }
}

#[test]
fn a_reply_is_in_time_up_to_the_timeout_then_late_then_unknown() {
    let mut run = Run::new();
    (0..3).for_each(|_| _ = run.send(0, 0));
    assert_eq!(run.ledger.next_expiry(), Some(TIMEOUT + 1));
    assert_eq!(
        run.reply(0, 0, TIMEOUT),
        Fate::Received {
            rtt_ns: TIMEOUT,
            response_ns: TIMEOUT
        }
    );
    assert_eq!(run.reply(1, 0, 5 * TIMEOUT), Fate::Noted);
    assert_eq!(run.reply(1, 0, 5 * TIMEOUT), Fate::Noted);
    assert_eq!(
        run.reply(2, 0, 5 * TIMEOUT + 1),
        Fate::Unmatched("past_horizon")
    );
    assert_eq!(
        run.counts,
        Counts {
            sent: 3,
            received: 1,
            lost: 2,
            late: 1,
            duplicated: 1,
            ..Counts::default()
        }
    );
}

#[test]
fn the_response_time_starts_when_the_request_was_due() {
    let mut run = Run::new();
    run.ledger.issue(0, 100);
    run.ledger.depart(700);
    assert_eq!(
        run.reply(0, 0, 750),
        Fate::Received {
            rtt_ns: 50,
            response_ns: 650
        }
    );
}

#[test]
fn a_reply_must_come_on_its_own_flow_to_a_request_that_left() {
    let mut run = Run::new();
    let (sent, unsent) = (run.send(1, 0), run.send(1, 0));
    run.ledger.fail(unsent, &mut run.counts);
    for (seq, flow) in [(sent, 2), (unsent, 1), (99, 1), (u64::MAX, 1)] {
        assert_eq!(run.reply(seq, flow, 10), Fate::Unmatched("unknown_id"));
    }
    assert_eq!(
        (run.counts, run.ledger.in_flight()),
        (
            Counts {
                send_errors: 1,
                ..Counts::default()
            },
            1
        )
    );
}

#[test]
fn the_warm_up_leaves_no_trace() {
    let mut run = Run {
        ledger: Ledger::new(1, 0, TIMEOUT),
        counts: Counts::default(),
    };
    (0..3).for_each(|_| _ = run.send(0, 0));
    run.ledger.start_counting();
    run.ledger.fail(2, &mut run.counts);
    for (seq, now) in [(0, 10), (0, 11), (1, 2 * TIMEOUT)] {
        assert_eq!(run.reply(seq, 0, now), Fate::Noted);
    }
    assert_eq!(run.counts, Counts::default());
}

#[test]
fn one_lost_request_costs_one_entry_however_many_follow() {
    let mut run = Run::new();
    let lost = run.send(0, 0);
    for _ in 0..1_000_000 {
        let seq = run.send(0, 1);
        run.reply(seq, 0, 1);
    }
    assert_eq!(
        (run.ledger.stragglers.len(), run.ledger.counted_in_flight()),
        (1, 1)
    );
    assert!(run.ledger.awaits(lost));
    assert_eq!(
        run.reply(lost, 0, 2),
        Fate::Received {
            rtt_ns: 2,
            response_ns: 2
        }
    );
    assert_eq!((run.counts.received, run.counts.reordered), (1_000_001, 1));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..crate::seeded() })]

    /// The model keeps every request and applies the definitions as they are written.
    #[test]
    fn counts_agree_with_a_plain_model(seed in any::<u64>(), per_tick in 1u64..20) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let requests: Vec<(u64, usize)> = (0..12_000)
            .map(|seq| (seq / per_tick, rng.usize(..3)))
            .collect();
        let mut events = Vec::new();
        for (seq, &(sent, _)) in requests.iter().enumerate() {
            events.push((sent, false, seq));
            for _ in 0..[1, 1, 1, 1, 1, 0, 2][rng.usize(..7)] {
                let longest = [3, 3, TIMEOUT + 2, 5 * TIMEOUT][rng.usize(..4)];
                events.push((sent + rng.u64(..=longest), true, seq));
            }
        }
        events.sort_unstable();

        let (mut run, mut model) = (Run::new(), Counts::default());
        let (mut answered, mut latest) = (vec![false; requests.len()], [0; 3]);
        for (now, is_reply, seq) in events {
            let (sent, flow) = requests[seq];
            if !is_reply {
                run.send(flow, now);
                continue;
            }
            prop_assert!(!matches!(run.reply(seq as u64, flow, now), Fate::Unmatched(_)));
            if std::mem::replace(&mut answered[seq], true) {
                model.duplicated += 1;
            } else if now - sent > TIMEOUT {
                model.late += 1;
            } else {
                model.received += 1;
                model.reordered += u64::from(seq < latest[flow]);
                latest[flow] = seq.max(latest[flow]);
            }
            prop_assert_eq!(run.counts.sent, run.counts.received + run.counts.lost);
        }
        run.ledger.expire(u64::MAX, &mut run.counts);
        (model.sent, model.lost) = (12_000, 12_000 - model.received);
        prop_assert_eq!(run.counts, model);
    }
}

#[test]
fn answered_requests_do_not_pile_up_behind_a_lost_one() {
    let (mut ledger, mut counts, window) = (
        Ledger::new(1, 0, u64::MAX / 8),
        Counts::default(),
        2 * LEAST_RING as u64,
    );
    ledger.start_counting();
    for seq in 0..50 * window {
        ledger.issue(0, seq);
        ledger.depart(seq);
        if seq > window {
            assert!(matches!(
                ledger.reply(seq - window, 0, seq, &mut counts),
                Fate::Received { .. }
            ));
        }
    }
    assert!(
        ledger.stragglers.len() < 8 * LEAST_RING,
        "{}",
        ledger.stragglers.len()
    );
    assert!(ledger.awaits(0));
}

/// A ping on virtual time, whose answers take 10. Returns its outages and its length.
fn ping(count: u64, is_lost: impl Fn(u64) -> bool) -> (outages::Summary, u64) {
    const LONG_TIMEOUT: u64 = 1_000_000_000;
    let mut run = Run {
        ledger: Ledger::new(1, 0, LONG_TIMEOUT),
        counts: Counts::default(),
    };
    run.ledger.start_counting();
    let mut now = 0;
    for seq in 0..count {
        run.send(0, now);
        if is_lost(seq) {
            now += LONG_TIMEOUT + 1000;
        } else {
            now += 10_000;
            run.reply(seq, 0, now);
        }
    }
    run.ledger.expire(now, &mut run.counts);
    (run.ledger.outages.finish(now, run.counts.received), now)
}

#[test]
fn an_outage_lasts_until_the_next_request_that_is_answered() {
    assert_eq!(
        ping(100, |seq| seq == 50 || seq == 99).0,
        outages::Summary::default()
    );
    let three = outages::Outage {
        duration_ns: 3_000_003_000,
        requests: 3,
    };
    assert_eq!(
        ping(100, |seq| (50..53).contains(&seq)).0,
        outages::Summary {
            total: three,
            last: None
        }
    );
    assert_eq!(
        ping(100, |seq| seq >= 97).0,
        outages::Summary {
            total: three,
            last: Some(three)
        }
    );
}

#[test]
fn random_loss_is_no_outage_and_hides_none() {
    let mut random = fastrand::Rng::with_seed(1);
    for percent in [1, 10, 50] {
        let lost: Vec<bool> = (0..20_000).map(|_| random.u8(..100) < percent).collect();
        assert_eq!(
            ping(20_000, |seq| lost[seq as usize]).0.total.requests,
            0,
            "{percent}%"
        );
        let with_outage = ping(20_000, |seq| {
            lost[seq as usize] || (900..930).contains(&seq)
        })
        .0;
        assert!((30..40).contains(&with_outage.total.requests), "{percent}%");
    }
}
